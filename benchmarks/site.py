"""A view under gunicorn, with and without one enqueue."""

import os
import socket
import subprocess
import sys
import time

from django.http import HttpResponse
from django.urls import path

from . import contenders, work

_MIDDLEWARE = [  # The defaults of `startproject`.
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
_APPS = ("django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions")

urlpatterns = []


def create_application():
    from django.core.handlers.wsgi import WSGIHandler

    from ordoq_django import ordoq_task

    contenders.set_up_django(
        *_APPS, "ordoq_django", ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], MIDDLEWARE=_MIDDLEWARE
    )
    task, pool = ordoq_task(work.run_job), contenders.ThreadPoolExecutor(4)
    action = {
        "no enqueue": lambda: None,
        "ordoq": lambda: task.enqueue(1),
        "bare_pool": lambda: pool.submit(work.run_job, 1),
    }[os.environ["CONTENDER"]]

    def handle_request(request):
        action()
        return HttpResponse("ok")

    urlpatterns.append(path("", handle_request))
    return WSGIHandler()


def measure_view(contender, scale):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = ["gunicorn", "--no-control-socket", "--log-level=error"]
        command += ["--bind", f"fd://{listener.fileno()}", f"{__name__}:create_application()"]
        server = subprocess.Popen(
            [sys.executable, "-m", *command],
            pass_fds=[listener.fileno()],
            env=os.environ | {"CONTENDER": contender},
        )
        try:
            _measure_request_rate(listener.getsockname(), 50)
            return {
                "requests/s": _measure_request_rate(
                    listener.getsockname(), max(int(1000 * scale), 10)
                )
            }
        finally:
            server.terminate()
            server.wait()


def _measure_request_rate(address, batches):
    """Return requests per second. Eight are in flight, so that the worker is never idle."""

    def send_request():
        client = socket.create_connection(address, timeout=30)
        client.sendall(b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n")
        return client

    started = time.perf_counter()
    clients = [send_request() for _ in range(8)]
    for remaining_count in range(batches * 8, 0, -1):
        with clients.pop(0) as client, client.makefile("rb") as reply:
            if not reply.read().endswith(b"ok"):
                raise RuntimeError("The view failed.")
        if remaining_count > 8:
            clients.append(send_request())
    return batches * 8 / (time.perf_counter() - started)

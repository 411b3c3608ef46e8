"""Real work: queries, cache calls, waits, stored jobs and mail, with the store migrated."""

import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time

from django.core.management import call_command
from django.db import connection, transaction

from . import contenders, work
from .measures import measure_burst_rate


@contextlib.contextmanager
def start_servers():
    """Start the servers in the parent. Children read their addresses from the environment."""
    from tests.support import wait_until
    from tests.support.services import Postgres, find_free_port, is_listening, run_redis_server

    port = find_free_port()
    smtp = [
        sys.executable,
        "-m",
        "aiosmtpd",
        "-nl",
        f"127.0.0.1:{port}",
        "-c",
        "aiosmtpd.handlers.Sink",
    ]
    with (
        Postgres(password="benchmark") as postgres,
        run_redis_server() as redis,
        subprocess.Popen(smtp) as sink,
    ):

        def prepare_child():
            addresses = {"database": postgres.create_database(), "redis": redis, "smtp": port}
            os.environ["SERVERS"] = json.dumps(addresses)

        try:
            wait_until(lambda: is_listening(port))
            yield prepare_child
        finally:
            sink.kill()


def _get_server_addresses():
    return json.loads(os.environ["SERVERS"])


def set_up_on_postgres(contender, max_age=0, **overrides):
    contenders.shared_settings.update(
        DATABASES={"default": _get_server_addresses()["database"] | {"CONN_MAX_AGE": max_age}},
        **overrides,
    )
    submit = contender(4)
    call_command("migrate", verbosity=0)
    return submit


def measure_one_query(contender, scale):
    submit = set_up_on_postgres(contenders.get_factory(contender))
    from django.contrib.contenttypes.models import ContentType

    work.action = lambda: ContentType.objects.filter(pk=1).first()
    return {"jobs/s, one query": measure_burst_rate(submit, int(500 * scale), 4)}


def measure_one_cache_call(contender, scale):
    from django.core.cache import cache

    location = f"redis://127.0.0.1:{_get_server_addresses()['redis']}"
    redis = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": location}
    submit = set_up_on_postgres(contenders.get_factory(contender), CACHES={"default": redis})
    work.action = lambda: cache.get("key")
    return {"jobs/s, one Redis call": measure_burst_rate(submit, int(500 * scale), 6)}


def measure_connected_workers(contender, scale):
    submit = set_up_on_postgres(contenders.get_factory(contender), max_age=None)
    work.action = lambda: (connection.ensure_connection(), time.sleep(0.05))
    measure_burst_rate(submit, 8, 1)
    work.action = None
    return {"no-op jobs/s, workers connected": measure_burst_rate(submit, int(10_000 * scale), 12)}


# Async jobs, enqueued from async code


def _measure_async_rate(contender, size, repeats, slots=100):
    if contender.startswith("ordoq"):
        from ordoq_django import ordoq_task

        set_up_on_postgres(
            lambda workers: contenders.set_up_ordoq(workers, ORDOQ_ASYNC_WORKERS=slots)
        )
        work.run_async_job = ordoq_task(work.run_async_job)  # Importable, so that it is storable.
        submit = work.run_async_job.aenqueue
    else:
        from taskiq import InMemoryBroker

        submit = InMemoryBroker(cast_types=False).task(work.run_async_job).kiq

    async def time_burst(size):
        work.expect_jobs(size)
        started = time.perf_counter()
        for index in range(size):
            await submit(index)
        enqueued = time.perf_counter()
        await asyncio.to_thread(work.wait_for_jobs)
        return enqueued - started, time.perf_counter() - started

    async def run_bursts():
        await time_burst(8)
        return [await time_burst(size) for _ in range(repeats)]

    enqueueing, total = map(sum, zip(*asyncio.run(run_bursts()), strict=True))
    return size * repeats / total, enqueueing / size / repeats * 1e6


def measure_async_waits(contender, scale):
    work.sleep_seconds, slots = 0.2, 100 if contender == "ordoq, 100 slots" else 2000
    return {
        "jobs/s that wait 200 ms": _measure_async_rate(contender, int(2000 * scale), 1, slots)[0]
    }


def measure_async_noop(contender, scale):
    rate, enqueue = _measure_async_rate(contender, int(5000 * scale), 10)
    return {"async no-op jobs/s": rate, "µs to enqueue from async code": enqueue}


# Stored jobs

_ENGINES = {
    "django-ox": ("django_ox", "django_ox.backend.OxBackend", "ox_worker --batch --concurrency=4"),
    "django-tasks-db": (
        "django_tasks_db",
        "django_tasks_db.DatabaseBackend",
        "db_worker --batch --no-startup-delay --no-reload",
    ),
}


def _set_up_stored_queue(contender, preset):
    """Return the enqueue function, and the worker command that drains the backlog."""
    if contender == "ordoq":
        submit = set_up_on_postgres(
            lambda index: contenders.set_up_ordoq(index, ORDOQ_PRESETS={"default": preset})
        )
        work.run_job = submit.__self__  # So that a worker finds the task at its path.
        return submit, "ordoq_worker --burst"
    app, backend, command = _ENGINES[contender]
    tasks = {"BACKEND": backend}
    submit = set_up_on_postgres(lambda _: contenders.set_up_tasks_backend(tasks, app), max_age=None)
    work.run_job = submit.__self__
    return submit, command


def measure_stored_backlog(contender, scale):
    size, (submit, command) = (
        int(10_000 * scale),
        _set_up_stored_queue(contender, {"dedicated": True}),
    )
    with transaction.atomic():
        for index in range(size):
            submit(index)
    connection.cursor().execute("ANALYZE")
    work.expect_jobs(size)
    work.start_times, started = [], time.perf_counter()
    with contextlib.suppress(SystemExit):
        call_command(*command.split(), verbosity=0, skip_checks=True)
    work.wait_for_jobs()
    return {"stored jobs/s": size / (work.start_times[-1] - started)}


def measure_stored_enqueue(contender, scale):
    submit, _ = _set_up_stored_queue(contender, {"store": "always"})
    work.start_times, enqueues = [], []
    for index in range(max(int(500 * scale), 20)):
        time.sleep(0.004)  # Long enough for the previous job to finish.
        started = time.perf_counter()
        submit(index)
        enqueues.append(time.perf_counter() - started)
    return {"µs for a stored enqueue": statistics.median(enqueues) * 1e6}


def measure_stored_start(contender, scale):
    submit, _ = _set_up_stored_queue(contender, {"store": "always"})
    work.start_times, waits = [], []
    for index in range(max(int(500 * scale), 20)):
        time.sleep(0.004)
        work.expect_jobs(1)
        with transaction.atomic():
            submit(index)
            committing = time.perf_counter()
        work.wait_for_jobs()
        waits.append(work.start_times[-1] - committing)
    return {"µs from commit to start, p50": statistics.median(waits) * 1e6}


def measure_mail(contender, scale):
    from django.core.mail import send_mass_mail

    import ordoq_django

    package = {"ordoq": "ordoq_django.contrib.mail", "django": "django.core.mail.backends.smtp"}
    options = {"host": "127.0.0.1", "port": _get_server_addresses()["smtp"]}
    mailer = {"BACKEND": f"{package[contender]}.EmailBackend", "OPTIONS": options}
    set_up_on_postgres(contenders.set_up_ordoq, MAILERS={"default": mailer})
    body = "Thank you for your order. It is on its way.\n" * 20
    mails = [
        (f"Order {index}", body, "Shop <shop@example.com>", [f"{index}@example.com"])
        for index in range(1000)
    ]
    for size in (2, int(1000 * scale)):
        started = time.perf_counter()
        send_mass_mail(mails[:size])
        returned = time.perf_counter()
        ordoq_django.wait_idle()
    rate = size / (time.perf_counter() - started)
    return {"mails/s": rate, "µs a mail until the call returns": (returned - started) / size * 1e6}

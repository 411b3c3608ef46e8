"""Platforms that cannot run background threads, or that skip Python's exit hooks."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support import TEST_TIMEOUT
from tests.support.project import GUNICORN, WSGI


def test_lambda_defaults_to_eager_mode_with_one_warning_unless_configured(project):
    project.environment["AWS_LAMBDA_FUNCTION_NAME"] = "site"
    project.run_scenario("hosts.log_job_thread_name")
    for is_eager in (True, False):
        project.configure(ORDOQ_EAGER=is_eager)
        project.run_scenario("hosts.log_job_thread_name")
    assert project.completed_labels == ["MainThread", "MainThread", "ordoq-worker"]
    assert project.log.count('queue.eager reason="AWS Lambda') == 1


def test_mod_wsgi_shutdown_hook_drains_with_short_timeout(project):
    """The `mod_wsgi` module is a stub, because the real one needs libpython to build."""
    project.write(
        "mod_wsgi.py", "process_group = ''; hooks = []; subscribe_shutdown = hooks.append"
    )
    project.configure(ORDOQ_WORKERS=2)
    project.write("sitecustomize.py", "import mod_wsgi")
    project.run_scenario("hosts.call_mod_wsgi_shutdown_hook")
    assert project.completed_labels == ["quick"]
    assert len(project.get_logged_ids("task.dropped")) == 1
    assert float(re.search(r"queue.draining .* timeout=(\S+)", project.log)[1]) <= 1.5


def test_gunicorn_dirty_worker_drains_on_sigterm(project):
    project.copy_file("hosts_dirty_app.py", "dirty.py")
    server = project.serve(f"{GUNICORN} --dirty-app dirty:App --dirty-workers 1 {WSGI}")
    project.wait_for_text("started dirty")
    server.terminate()
    project.wait_for_text("queue.draining outstanding=1")
    project.write("go")
    server.wait(TEST_TIMEOUT)
    assert project.completed_labels == ["dirty"]


def test_default_sqlite_settings_support_concurrent_writes_from_requests_and_jobs(project):
    del project.environment["DJANGO_SETTINGS_MODULE"]
    os.remove(project.directory / "manage.py")
    project.run(sys.executable, "-m", "django", "startproject", "mysite", ".")
    with open(project.directory / "mysite/settings.py", "a") as settings:
        settings.write(
            f"INSTALLED_APPS += ['ordoq_django']\nORDOQ_RUNTIME_DIR = '{project.directory}'\n"
        )
    project.copy_file("hosts_urls.py", "mysite/urls.py")
    project.manage("migrate")
    server = project.serve(f"{GUNICORN} -w 2 -k gthread --threads 2 mysite.wsgi", path=None)
    with ThreadPoolExecutor(4) as clients:
        list(clients.map(project.get, [f"/{index}" for index in range(1000)]))
    server.terminate()
    server.wait(TEST_TIMEOUT * 2)
    count_code = "from django.contrib.auth.models import Group; print(Group.objects.count())"
    assert project.manage("shell", "-c", count_code).stdout.split()[-1] == "2000"
    assert "Error" not in project.output

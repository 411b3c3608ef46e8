"""Mail that one process persists in the store and another process sends.

python -m tests.e2e.test_stored_mail     # Runs an SMTP outage of ten minutes.
"""

import contextlib
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import django
import pytest

from tests.support import wait_until
from tests.support.mail_server import SmtpServer
from tests.support.project import SubprocessProject
from tests.support.store import SERVER, fetch_job_rows, run_burst_worker, use_store

BACKEND = "ordoq_django.contrib.mail.EmailBackend"


@contextlib.contextmanager
def configure_mail_server(project):
    server = SmtpServer()
    use_store(project, EMAIL_BACKEND=BACKEND, EMAIL_HOST="127.0.0.1", EMAIL_PORT=server.port)
    try:
        yield server
    finally:
        server.stop()


@pytest.fixture
def smtp(project):
    with configure_mail_server(project) as server:
        yield server


def get_received_subjects(smtp):
    return sorted(message["Subject"] for message in smtp.received)


def test_stored_mail_is_delivered_after_sigkill(project, smtp):
    project.configure(ORDOQ_MAX_QUEUED=4)
    project.run_scenario("stored_mail.send_and_kill_process", status=-signal.SIGKILL)
    smtp.start()
    project.run_scenario("stored_mail.make_jobs_available")
    run_burst_worker(project)
    assert get_received_subjects(smtp) == list("123456")


def test_rollback_discards_stored_mail(project, smtp):
    smtp.start()
    project.run_scenario("stored_mail.send_and_roll_back")
    assert (get_received_subjects(smtp), fetch_job_rows(project)) == ([], {})


@pytest.mark.parametrize("subjects_sent", ["1", "12"])
def test_mail_is_sent_directly_when_database_is_unavailable(project, smtp, subjects_sent):
    smtp.start()
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "/nowhere/db"}
    project.configure(DATABASES={"default": database})
    project.run_scenario("stored_mail.send_while_paused", *subjects_sent)
    assert get_received_subjects(smtp) == list(subjects_sent)


def test_transaction_marked_for_rollback_sends_no_mail(project, smtp):
    smtp.start()
    project.run_scenario("stored_mail.send_after_set_rollback")
    assert get_received_subjects(smtp) == []


@pytest.mark.parametrize(("store", "event"), [("default", "handed_off"), (False, "retry_failed")])
def test_script_exit_does_not_wait_for_mail_retries(project, smtp, store, event):
    project.configure(ORDOQ_STORE=store, ORDOQ_SHUTDOWN_TIMEOUT=1)
    project.run_scenario("stored_mail.send_mails", "1")
    assert len(project.get_logged_ids(f"task.{event}")) == 1


def test_mail_is_delivered_when_queue_is_at_capacity(project, smtp):
    smtp.start()
    project.configure(ORDOQ_MAX_QUEUED=10, ORDOQ_POLL_INTERVAL=3600)
    project.serve(SERVER)
    project.enqueue("record", *"0123456789", options={"delay": 3600})
    project.get("/mail/reset")
    wait_until(lambda: get_received_subjects(smtp) == ["reset"])


def send_mail_during_outage(project, smtp, seconds):
    """Return the seconds between the end of the outage and the arrival of the last mail."""
    sent = []
    for deploy_index in range(2):
        server = project.serve(f"{SERVER} -w 2")
        for index in range(30):
            sent.append(f"{deploy_index}-{index:02}")
            project.get(f"/mail/{sent[-1]}")
            time.sleep(seconds / 60)
        if deploy_index == 0:
            server.terminate()
            server.wait()
    smtp.start()
    recovered_at = time.monotonic()
    while len(smtp.received) < len(sent) and time.monotonic() < recovered_at + seconds + 60:
        time.sleep(0.1)
    elapsed_seconds = time.monotonic() - recovered_at
    wait_until(lambda: all(row["state"] == "succeeded" for row in fetch_job_rows(project).values()))
    assert get_received_subjects(smtp) == sent
    return elapsed_seconds


def test_smtp_outage_with_restart_delivers_each_mail_once(project, smtp):
    send_mail_during_outage(project, smtp, 3)


def test_backend_passes_django_smtp_test_suite(project):
    requirement = f"django=={django.__version__}"
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary=django"]
    subprocess.run([*pip, requirement], cwd=project.directory, check=True, capture_output=True)
    with tarfile.open(next(project.directory.glob("*.tar.gz"))) as source:
        members = [member for member in source if "/tests/mail/" in member.name]
        source.extractall(project.directory, members, filter="data")
    shutil.move(next(project.directory.glob("*/tests/mail")), project.directory)
    project.configure(ORDOQ_EAGER=False)
    output = project.manage("test", "tests.e2e.django_mail_suite").stderr
    print(output)
    assert int(output.partition("Ran ")[2].split()[0]) >= 35


def main():
    with (
        tempfile.TemporaryDirectory(prefix="ordoq-") as directory,
        contextlib.redirect_stdout(None),
        SubprocessProject(Path(directory)) as project,
        configure_mail_server(project) as smtp,
    ):
        elapsed_seconds = send_mail_during_outage(project, smtp, 600)
    print(f"{len(smtp.received)} mails arrived, the last {elapsed_seconds:.0f}s after the outage.")


if __name__ == "__main__":
    main()

"""What a process does to produce each fixture. Tests repeat these steps on the current code."""

import os
import signal
from datetime import UTC, datetime

from django.core.mail import send_mail
from django.tasks import TaskResultStatus

import ordoq_django as ordoq
from tests.compatibility.shop.timeouts import time_out_first_attempt
from tests.project.tasks import append_log_line, wait_for_file
from tests.support import task_backends, wait_until
lazy from ordoq_django.models import StoredJob
lazy from tests.compatibility.shop import tasks

FAR_FUTURE = datetime(2200, 1, 1, tzinfo=UTC)
ERROR_CLASSES = [
    value
    for value in map(vars(ordoq).get, ordoq.__all__)
    if isinstance(value, type) and issubclass(value, BaseException)
]
ORDOQ_VALUES = (
    ordoq.Priority.HIGH,
    ordoq.JobState.FAILED,
    ordoq.QueueState.RUNNING,
    ordoq.JobSnapshot("id", ordoq.JobState.QUEUED, 1, None, None),
)


def store_terminal_jobs():
    tasks.record_after_timeout.using(name="failed").enqueue("failed")
    tasks.time_out.enqueue()
    ordoq.wait_idle()
    ordoq.pause()
    result = tasks.double.enqueue(21)
    wait_until(lambda: StoredJob.objects.filter(pk=result.id).exists())
    ordoq.resume()


def store_waiting_jobs():
    ordoq.pause()
    tasks.record.using(name="waiting", priority="low").enqueue("waiting", *ORDOQ_VALUES)
    tasks.record.using(name="delayed", delay=FAR_FUTURE).enqueue("delayed")
    tasks.record.using(name="paused", preset="reports", retry_on=ERROR_CLASSES).enqueue("paused")
    tasks.record.using(name="locked", store="always").enqueue("locked")
    ordoq.lock("locked")
    retried = tasks.record_after_timeout.using(name="retried", retry_on=ordoq.JobTimedOut)
    retried.enqueue("retried")
    send_mail("Receipt", "Thank you.", "shop@example.com", ["ada@example.com"])
    ordoq.drain(finish_queued=False)


def store_running_job_and_die():
    tasks.record_when_released.using(name="running", retry=1).enqueue("running")
    running = StoredJob.objects.filter(state="running")
    wait_until(running.exists)
    os.kill(os.getpid(), signal.SIGKILL)


def forward_jobs():
    """Return a payload of each version, as the other engine receives it."""
    task = time_out_first_attempt.using(preset="durable", retry=1)
    task.enqueue()
    task.using(retry_on=ordoq.JobTimedOut).enqueue()
    ordoq.wait_idle()
    return [result.args[0] for result in task_backends.stored]


def serve_socket_requests():
    """Hold a job in each state that a reply describes, and log the ids that requests need."""
    result = tasks.double.enqueue(21)
    wait_until(lambda: result.refresh() or result.status == TaskResultStatus.SUCCESSFUL)
    tasks.record_after_timeout.enqueue("failed")
    ordoq.wait_idle()
    running = tasks.record_when_released.using(name="running").enqueue("running")
    tasks.record.using(name="delayed", delay=3600).enqueue("delayed")
    wait_until(lambda: ordoq.lookup(running).progress)
    append_log_line(f"ready {running.id} {result.id}")
    wait_for_file("released")

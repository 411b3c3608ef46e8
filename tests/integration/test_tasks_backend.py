"""Tests `OrdoqBackend` against the documented behavior of Django's Tasks API."""

import asyncio
import logging
import sys
from datetime import datetime, timedelta
from functools import partial

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.tasks import default_task_backend, signals, task, task_backends
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.utils import timezone, translation
from django.utils.log import RequireDebugTrue

import ordoq_django as ordoq
from ordoq_django._internals.django import has_only_receiver
from ordoq_django.django_tasks import results
from ordoq_django.telemetry.logs import has_active_handler
from ordoq_django.testing import hold_jobs
from tests.project.models import Row
from tests.support import TEST_TIMEOUT
from tests.support.task_backends import (
    ENGINE,
    ORDOQ,
    stored,
)


@task
def echo_arguments(*args, **kwargs):
    return [args, kwargs]


@task
async def echo_arguments_async(*args, **kwargs):
    await asyncio.sleep(0)
    return (args, kwargs)


@task
def fail_with_mode(failure_mode):
    actions = {
        "raise": lambda: int("x"),
        "exit": sys.exit,
        "return": object,
        "hang": lambda: ordoq.sleep(TEST_TIMEOUT),
    }
    return actions[failure_mode]()


@task(takes_context=True)
def succeed_on_attempt(context, attempt):
    assert context.attempt == attempt
    return context.task_result.id, translation.get_language()


@task
def build_dict_with_key(key):
    return {key: 1}


@task
def count_rows():
    return Row.objects.count()


@pytest.fixture(autouse=True)
def backend(settings):
    settings.ORDOQ_TIMEOUT_RANGE = (0.1, 120)
    settings.ORDOQ_PRESETS = {
        "flaky": {"retry": 2},
        "short_timeout": {"timeout": 0.1},
        "urgent": {"priority": 1},
    }
    settings.TASKS = {"default": ORDOQ, "durable": ENGINE}


def wait_until_finished(result):
    assert ordoq.wait_idle(TEST_TIMEOUT)
    result.refresh()
    assert result.is_finished
    return result


@pytest.mark.parametrize("echo_task", [echo_arguments, echo_arguments_async])
def test_result_is_snapshot_until_refreshed(echo_task):
    result = echo_task.enqueue((1, b"2"), three=3)
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    with pytest.raises(ValueError, match="not finished"):
        result.return_value  # noqa: B018
    assert wait_until_finished(result).return_value == [[[1, "2"]], {"three": 3}]
    assert (result.status, result.attempts, result.errors) == ("SUCCESSFUL", 1, [])
    assert (result.task, result.backend, result.args) == (echo_task, "default", [[1, "2"]])
    assert result.enqueued_at <= result.started_at <= result.last_attempted_at <= result.finished_at
    assert len(result.id) <= 64
    assert echo_task.get_result(result.id) == default_task_backend.get_result(result.id) == result


def test_async_api_enqueues_refreshes_and_gets_result():
    async def enqueue_and_fetch_result():
        result = await echo_arguments.aenqueue(1)
        await asyncio.to_thread(ordoq.wait_idle, TEST_TIMEOUT)
        await result.arefresh()
        return result.return_value, (await echo_arguments.aget_result(result.id)).status

    assert asyncio.run(enqueue_and_fetch_result()) == ([[1], {}], "SUCCESSFUL")


def test_get_result_with_unknown_or_mismatched_id_raises():
    for result_id in ("123", 123, "", "1-abcdef-1-" + "0" * 16):
        with pytest.raises(TaskResultDoesNotExist):
            echo_arguments.get_result(result_id)
    with pytest.raises(TaskResultMismatch):
        fail_with_mode.get_result(echo_arguments.enqueue().id)


def test_arguments_are_normalized_through_json():
    with pytest.raises(TypeError):
        echo_arguments.enqueue(datetime.now())
    assert (
        "unhashable type: 'list'"
        in wait_until_finished(build_dict_with_key.enqueue((1, 2))).errors[0].traceback
    )


@pytest.mark.parametrize(
    ("failure_mode", "error"),
    [
        ("raise", ValueError),
        ("exit", SystemExit),
        ("return", TypeError),
        ("hang", ordoq.JobTimedOut),
    ],
)
def test_failure_records_class_and_traceback_and_is_logged_by_django(caplog, failure_mode, error):
    queue_name = "short_timeout" if failure_mode == "hang" else "default"
    result = wait_until_finished(fail_with_mode.using(queue_name=queue_name).enqueue(failure_mode))
    assert (result.status, [task_error.exception_class for task_error in result.errors]) == (
        "FAILED",
        [error],
    )
    assert error.__name__ in result.errors[0].traceback
    (record,) = [
        record
        for record in caplog.records
        if (record.name, record.levelname) == ("django.tasks", "ERROR")
    ]
    assert record.exc_info[0] is error


def test_django_logs_each_transition_when_handler_is_enabled(caplog):
    caplog.set_level("DEBUG", "django.tasks")
    wait_until_finished(echo_arguments.enqueue())
    levels = [record.levelname for record in caplog.records if record.name == "django.tasks"]
    assert levels == [
        "DEBUG",
        "INFO",
        "INFO",
    ]


def test_builtin_receiver_without_log_output_is_detected(settings):
    assert has_only_receiver(signals.task_started, signals.log_task_started)
    logger = logging.Logger("standalone", logging.INFO)
    logger.addHandler(console := logging.NullHandler())
    console.addFilter(RequireDebugTrue())
    for settings.DEBUG in (False, True):
        assert has_active_handler(logger, logging.INFO) is settings.DEBUG


def test_queue_name_applies_preset_retries_and_context_counts_attempts():
    with translation.override("fr"):
        result = wait_until_finished(succeed_on_attempt.using(queue_name="flaky").enqueue(3))
    assert (result.return_value, result.attempts, len(result.errors)) == ([result.id, "fr"], 3, 2)


def test_queue_name_must_be_preset_unless_queues_is_set(settings):
    with pytest.raises(InvalidTask):
        echo_arguments.using(queue_name="emails")
    settings.TASKS = {"default": ORDOQ | {"QUEUES": ["emails"]}}
    assert (
        wait_until_finished(echo_arguments.using(queue_name="emails", priority=2).enqueue()).status
        == "SUCCESSFUL"
    )
    with pytest.raises(InvalidTask):
        echo_arguments.enqueue()


def test_task_priority_orders_jobs_within_preset_priority():
    with hold_jobs() as jobs:
        ids = [
            echo_arguments.using(priority=priority).enqueue().id for priority in range(-100, 101)
        ]
        ids.append(echo_arguments.using(queue_name="urgent", priority=-100).enqueue().id)
        assert jobs.assert_enqueued(echo_arguments).priority is ordoq.Priority.NORMAL
        assert [job.id for job in jobs.run()] == ids[::-1]


def test_run_after_delays_start():
    due_at = timezone.now() + timedelta(milliseconds=200)
    assert (
        wait_until_finished(echo_arguments.using(run_after=due_at).enqueue()).started_at >= due_at
    )


def test_task_signals_are_sent_in_order_despite_receiver_errors():
    received_signals = []

    def record_signal(sender, task_result, **kwargs):
        received_signals.append((sender, task_result.id, task_result.status))
        raise RuntimeError

    task_signals = (signals.task_enqueued, signals.task_started, signals.task_finished)
    for signal in task_signals:
        signal.connect(record_signal)
    result = wait_until_finished(echo_arguments.enqueue())
    for signal in task_signals:
        signal.disconnect(record_signal)
    sender = type(task_backends["default"])
    assert received_signals == [
        (sender, result.id, status) for status in ("READY", "RUNNING", "SUCCESSFUL")
    ]


def test_enqueue_in_transaction_waits_for_commit(use_database):
    use_database(None)
    enqueued = []
    with transaction.atomic():
        enqueued.append(count_rows.enqueue())
        with transaction.atomic():
            rolled_back_result = count_rows.enqueue()
            transaction.set_rollback(True)
        transaction.on_commit(partial(lambda: enqueued.append(count_rows.enqueue())))
        Row.objects.create()
    assert [wait_until_finished(result).return_value for result in enqueued] == [1, 1]
    assert wait_until_finished(rolled_back_result).errors[0].exception_class is ordoq.JobCancelled


def test_eager_result_is_finished_at_enqueue(settings):
    settings.ORDOQ_EAGER = None
    assert echo_arguments.enqueue(1).return_value == [[1], {}]


def test_retained_results_are_bounded_by_count_and_size():
    def is_retained(result):
        assert ordoq.wait_idle(TEST_TIMEOUT)
        return result.id in results.results.get().records

    first, *_, last = [echo_arguments.enqueue() for _ in range(results.MAX_COUNT + 100)]
    assert (is_retained(first), is_retained(last)) == (False, True)
    oversized_result = echo_arguments.enqueue("x" * results.MAX_RESULT_BYTES)
    assert not is_retained(oversized_result)
    with pytest.raises(TaskResultDoesNotExist, match="4 MB each"):
        oversized_result.refresh()
    first, *_, last = [
        wait_until_finished(echo_arguments.enqueue("x" * 1024 * 1024)) for _ in range(17)
    ]
    assert (is_retained(first), is_retained(last)) == (False, True)


def test_fallback_forwards_original_task_and_result_stays_ready(settings):
    settings.ORDOQ_PRESETS = {"default": {"fallback": "durable"}}
    ordoq.pause()
    result = echo_arguments.using(priority=5).enqueue(1)
    ordoq.drain()
    (forwarded_result,) = stored
    assert (forwarded_result.task.func, forwarded_result.task.priority, forwarded_result.args) == (
        echo_arguments.func,
        5,
        [1],
    )
    result.refresh()
    assert (result.status, result.finished_at) == ("READY", None)


def test_result_is_readable_from_another_process(project):
    project.configure(TASKS={"default": ORDOQ})
    project.start_scenario("integration_task_results.publish_results")
    project.wait_for_text(" ready")
    successful_id, failed_id, _ = project.execution_log[0].split()
    project.run_scenario("integration_task_results.check_results", successful_id, failed_id)


def test_backport_signals_and_exceptions_are_supported():
    from django_tasks import exceptions
    from django_tasks.signals import task_finished

    received_signals = []

    def record_signal(task_result, **kwargs):
        received_signals.append(task_result.id)

    task_finished.connect(record_signal)
    result = wait_until_finished(echo_arguments.enqueue())
    task_finished.disconnect(record_signal)
    assert received_signals == [result.id]
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        echo_arguments.get_result("unknown")


def test_preset_option_applies_to_tasks_without_queue_name(settings):
    settings.TASKS = {"default": ORDOQ | {"OPTIONS": {"PRESET": "flaky"}}}
    assert wait_until_finished(succeed_on_attempt.enqueue(3)).attempts == 3
    settings.TASKS = {"default": ORDOQ | {"OPTIONS": {"PRESET": "flakey"}}}
    with pytest.raises(ImproperlyConfigured, match="Did you mean 'flaky'"):
        echo_arguments.enqueue()

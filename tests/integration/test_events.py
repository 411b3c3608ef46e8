"""Tests the log records and signals that events produce."""

import logging
import re
import sys
import traceback

import pytest
import structlog

import ordoq_django as ordoq
from ordoq_django import signals
from tests.support import (
    TEST_TIMEOUT,
    RecordingHandler,
    call_function,
    do_nothing,
    raise_error,
    wait_until,
)

TAGS = {"preset": "default", "task": "tests.support.call_function"}


def flush_signals(job):
    assert ordoq.wait_idle(TEST_TIMEOUT)
    return job


def format_record(record):
    return logging.Formatter().format(record)


def test_success_logs_one_line_with_fields_as_attributes(log):
    job = flush_signals(call_function.enqueue(str, "secret"))
    record = log.get_single_record("task.completed")
    expected_pattern = (
        rf"task.completed id={job.id} task=\S+call_function "
        r"preset=default retry_times=0 elapsed_ms=\d+"
    )
    assert re.fullmatch(expected_pattern, format_record(record))
    assert (record.name, record.levelname, record.id) == ("ordoq", "INFO", job.id)
    assert job.id not in record.msg  # Error trackers group records by `msg`.
    assert log.get_single_record("task.enqueued").levelname == "DEBUG"
    assert not any("secret" in repr(vars(record)) for record in log.records)


@pytest.mark.parametrize(("retry", "event"), [(0, "task.failed"), (2, "task.exhausted")])
def test_failure_log_includes_error_and_traceback(log, retry, event):
    job = flush_signals(call_function.using(retry=retry).enqueue(raise_error))
    assert log.get_event_names(job) == ["task.retrying"] * retry + [event]
    record = log.get_single_record(event)
    assert (record.error, record.retry_times, record.retry_max) == (
        "ValueError: boom",
        retry,
        retry,
    )
    assert 'raise ValueError("boom")' in format_record(record)


def test_blocked_handler_does_not_delay_retries_or_reorder_events(log, blocker):
    def block_on_retry(record):
        return record.event != "task.retrying" or blocker() or True

    log.addFilter(block_on_retry)
    job = call_function.using(retry=2).enqueue(raise_error)
    wait_until(lambda: job.state == "failed")
    blocker.release()
    assert log.get_event_names(flush_signals(job)) == [
        "task.retrying",
        "task.retrying",
        "task.exhausted",
    ]


def test_timeout_logs_error_with_duration(log):
    flush_signals(call_function.using(timeout=0.05).enqueue(ordoq.sleep, TEST_TIMEOUT))
    assert log.get_single_record("task.timeout_triggered").levelname == "DEBUG"
    assert log.get_single_record("task.failed").error == "task timeout after 0.05s"


def test_duplicate_name_rejection_logs_at_debug_level(log):
    call_function.using(name="n", delay=60).enqueue(do_nothing)
    with pytest.raises(ordoq.DuplicateName):
        call_function.using(name="n").enqueue(do_nothing)
    assert log.get_single_record("task.rejected").levelname == "DEBUG"


def test_control_characters_in_user_text_are_escaped(log):
    text = 'a" b=c\r\ntask.completed id=1\x1b[2J\u2028%s'

    def raise_error():
        raise RuntimeError("harmless") from ValueError(text)

    flush_signals(call_function.using(name=text).enqueue(raise_error))
    first_line, *other_lines = format_record(log.get_single_record("task.failed")).split("\n")
    assert r'job_name="a\" b=c\r\ntask.completed id=1\x1b[2J\u2028%s"' in first_line
    assert all(line.isprintable() and line.startswith("  ") for line in other_lines)


def test_falsy_unprintable_error_is_logged(log):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

        def __len__(self):
            return 0

    def raise_error():
        raise Unprintable

    flush_signals(call_function.enqueue(raise_error))
    assert "Unprintable" in format_record(log.get_single_record("task.failed"))


def test_bound_context_with_reserved_record_names_is_logged(log):
    bound_values = {
        "request_id": "r1",
        "name": "n",
        "args": 1,
        "id": "bound id",
        "100%": 2,
        "event": "e",
    }
    with structlog.contextvars.bound_contextvars(**bound_values):
        job = flush_signals(call_function.using(timeout=0.05).enqueue(ordoq.sleep, TEST_TIMEOUT))
    record = log.get_single_record("task.failed")
    assert (record.request_id, record.name_, record.id) == ("r1", "n", job.id)
    assert "request_id=r1" in format_record(record)


def test_project_structlog_configuration_is_not_used_or_changed(log):
    structlog.configure(processors=[raise_error])
    try:
        assert log.get_event_names(flush_signals(call_function.enqueue(do_nothing))) == [
            "task.completed"
        ]
        assert structlog.get_config()["processors"] == [raise_error]
    finally:
        structlog.reset_defaults()


@pytest.mark.parametrize("listener_action", [raise_error, sys.exit, ordoq.stats])
def test_handlers_and_receivers_run_outside_lock_and_cannot_fail_job(
    log, settings, listener_action
):
    settings.ORDOQ_WORKERS = 1

    class Handler(RecordingHandler):
        def emit(self, record):
            if record.event.startswith("task.") and record.levelname != "DEBUG":
                listener_action()

    def run_listener_action(**kwargs):
        listener_action()

    logging.getLogger("ordoq").addHandler(handler := Handler())
    signals.job_execute_start.connect(run_listener_action)
    signals.job_terminal.connect(run_listener_action)
    try:
        jobs = [call_function.enqueue(func) for func in (raise_error, do_nothing)]
        assert [flush_signals(job).state for job in jobs] == ["failed", "succeeded"]
    finally:
        logging.getLogger("ordoq").removeHandler(handler)
        signals.job_execute_start.disconnect(run_listener_action)
        signals.job_terminal.disconnect(run_listener_action)


@pytest.fixture
def received_signals():
    names = {
        signal: name
        for name, signal in vars(signals).items()
        if isinstance(signal, signals.TelemetrySignal)
    }
    received_signals = {name: [] for name in names.values()}

    def record_signal(signal, measurements, metadata, **kwargs):
        received_signals[names[signal]].append((measurements, metadata))

    for signal in names:
        signal.connect(record_signal)
    yield received_signals
    for signal in names:
        signal.disconnect(record_signal)


def test_signals_report_job_lifecycle_without_sensitive_tags(received_signals):
    def fail_first_attempt():
        assert ordoq.current_job().attempts == 2, "secret"

    ordoq.pause()
    call_function.using(retry=1, name="secret").enqueue(fail_first_attempt)
    with pytest.raises(ordoq.DuplicateName):
        call_function.using(name="secret").enqueue(fail_first_attempt)
    ordoq.resume()
    assert ordoq.wait_idle(TEST_TIMEOUT)

    def get_metadata(name):
        return [metadata for _, metadata in received_signals[name]]

    assert get_metadata("job_enqueue") == [
        TAGS | {"result": result} for result in ("accepted", "duplicate_name")
    ]
    assert sorted(metadata["attempt"] for metadata in get_metadata("job_execute_start")) == [1, 2]
    assert get_metadata("job_execute_exception") == [TAGS | {"attempt": 1}]
    assert get_metadata("job_execute_stop") == [TAGS | {"attempt": 2}]
    assert received_signals["job_execute_stop"][0][0].keys() == {"wait", "duration"}
    assert received_signals["job_retry"] == [({"count": 1}, TAGS | {"reason": "error"})]
    assert received_signals["job_terminal"] == [({"count": 1}, TAGS | {"result": "ok"})]
    assert get_metadata("job_control") == [
        {"operation": operation, "result": "ok"} for operation in ("pause", "resume")
    ]
    for gauge in ("queue_depth", "queue_in_flight"):
        assert {measurements["value"] for measurements, _ in received_signals[gauge]} == {0, 1}
    assert "secret" not in repr(received_signals)


def test_terminal_signal_reports_result_for_each_outcome(received_signals):
    call_function.enqueue(raise_error)
    call_function.using(timeout=0.05).enqueue(ordoq.sleep, TEST_TIMEOUT)
    call_function.using(delay=3600).enqueue(do_nothing).cancel()
    call_function.using(delay=3600).enqueue(do_nothing)
    ordoq.drain()
    results = sorted(metadata["result"] for _, metadata in received_signals["job_terminal"])
    assert results == ["cancelled", "dropped", "error", "timeout"]


def raise_long_chain():
    error = ValueError("root cause")
    for index in range(500):
        cause, error = error, ValueError(index)
        error.__cause__ = cause
    raise error


def raise_large_message():
    raise ValueError("x" * 10_000_000)


def raise_large_note():
    error = ValueError("harmless")
    error.add_note("x" * 10_000_000)
    raise RuntimeError from error


def raise_large_group():
    raise ExceptionGroup("many", [ValueError("x" * 1000) for _ in range(10_000)])


@pytest.mark.parametrize(
    "raise_error", [raise_long_chain, raise_large_message, raise_large_note, raise_large_group]
)
def test_oversized_error_is_logged_with_bounded_size(log, raise_error):
    flush_signals(call_function.enqueue(raise_error))
    record = log.get_single_record("task.failed")
    for text in (
        format_record(record),
        record.error,
        "".join(traceback.format_exception(*record.exc_info)),
    ):
        assert len(text) < 100_000
    assert f"in {raise_error.__name__}" in format_record(record)


def test_shutdown_logs_drop_summary_and_first_ten_drops_as_errors(log):
    for _ in range(15):
        call_function.using(delay=3600).enqueue(do_nothing)
    ordoq.drain()
    summary = log.get_single_record("queue.gave_up")
    assert (summary.levelname, summary.jobs, summary.tasks) == (
        "ERROR",
        15,
        f"{call_function.path}:15",
    )
    levels = [record.levelname for record in log.filter_records("task.dropped")]
    assert levels == ["ERROR"] * 10 + ["WARNING"] * 5

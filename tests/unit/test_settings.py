"""Tests the accepted values and error messages of settings, options and system checks."""

import weakref
from datetime import datetime, timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured

from ordoq_django import InvalidJob, JobTimedOut, Priority, checks, ordoq_task, sleep
from ordoq_django.config import settings as conf
from ordoq_django.task import registry
from tests.support import TEST_TIMEOUT, call_function, do_nothing
from tests.support.task_backends import IMMEDIATE


def test_defaults_are_exposed_on_django_settings(settings):
    assert (settings.ORDOQ_WORKERS, settings.ORDOQ_TIMEOUT_RANGE) == (4, (15, 120))


@pytest.mark.parametrize(
    ("name", "raw_value", "expected"),
    [
        *[("workers", raw_value, 8) for raw_value in ("8", " 8\r\n", 8.0, "8.0")],
        ("max_queued", "10_000", 10_000),
        *[
            ("timeout", raw_value, 90)
            for raw_value in ("90", "90s", "1.5 min", timedelta(seconds=90))
        ],
        *[("timeout_range", raw_value, (5, 60)) for raw_value in ("5,60", "(5, 60)", ["5", "1m"])],
        *[("autostart", raw_value, False) for raw_value in ("false", "False", "0", "no", "OFF", 0)],
        *[("eager", raw_value, None) for raw_value in ("", "None")],
        ("eager", "TRUE", True),
        ("health_gate", " tests.support.do_nothing", do_nothing),
        *[
            ("context", raw_value, (do_nothing,))
            for raw_value in ("tests.support.do_nothing", ["tests.support.do_nothing"])
        ],
        ("presets", '{"a": {"retry": true}}', {"a": {"retry": 3}}),
        (
            "presets",
            {"a": {"Priority": "HIGH", "Timeout": "2m", "On-Commit": "no", "retry": "1"}},
            {"a": {"priority": 1, "timeout": 120, "on_commit": False, "retry": 1}},
        ),
    ],
)
def test_setting_in_alternative_format_is_parsed(settings, name, raw_value, expected):
    setattr(settings, f"ORDOQ_{name.upper()}", raw_value)
    config = conf.load()
    section = config if hasattr(config, name) else config.limits
    carriers = tuple(carrier.func for carrier in config.carriers)
    assert (carriers if name == "context" else getattr(section, name)) == expected


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("WORKERS", "many", "ORDOQ_WORKERS must be an integer from 1 to 1000, got 'many'."),
        *[("WORKERS", value, f"got {value!r}") for value in (0, 2.5, True, None, 10**30)],
        *[("TIMEOUT", value, "a duration above zero") for value in (0, -1, "nan", "inf", "5 pm")],
        ("TIMEOUT_RANGE", (120, 15), "the shorter first"),
        ("AUTOSTART", "flase", "Did you mean 'false'?"),
        ("HEALTH_GATE", "tests.nothing.here", "No module named 'tests.nothing'"),
        ("CONTEXT", ["tests.support.TEST_TIMEOUT"], "the dotted path of a function"),
        ("EMAIL_BACKEND", "django.core.mail.backends.smpt.EmailBackend", "No module named"),
        ("RUNTIME_DIR", "run", "an absolute path"),
        ("PRESETS", {"priority": "high"}, "a dict from names to options"),
        ("PRESETS", {"a": {"retries": 3}}, "got 'retries'. Did you mean 'retry'?"),
        ("PRESETS", {"a": {"priority": "hihg"}}, "got 'hihg'. Did you mean 'high'?"),
        ("PRESETS", {"a": {"priority": 101}}, "ORDOQ_PRESETS['a']: 'priority' must be one of"),
        ("PRESETS", {"a": {"retry": 1, "Retry": 2}}, "sets 'retry' twice"),
        ("PRESETS", {"a": {"on_commit": "otter"}}, "Did you mean 'other'?"),
        ("PRESETS", {"a": {"delay": 1}}, "task.using(delay=...)"),
        ("PRESETS", {"a": {"backend": "x", "fallback": "y"}}, "got both"),
    ],
)
def test_invalid_setting_raises_with_cause_and_fix(settings, name, value, message):
    setattr(settings, f"ORDOQ_{name}", value)
    with pytest.raises(ImproperlyConfigured, match=f"ORDOQ_{name}") as raised:
        conf.load()
    assert message in str(raised.value)


def yield_once():
    yield


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: ordoq_task(timout=5), "Did you mean 'timeout'?"),
        (lambda: ordoq_task(concurrency=2), "It belongs on a preset"),
        (lambda: ordoq_task(name="n"), "task.using(name=...)"),
        (lambda: ordoq_task("email"), "preset='email'"),
        (lambda: ordoq_task(yield_once), "is a generator"),
        (lambda: call_function.using(delay=datetime(2030, 1, 1)), "an aware datetime"),
        (lambda: call_function.using(name="n" * 1001), "1 to 1000 characters"),
        (lambda: call_function.using(callback="a.b"), "a function"),
        (lambda: call_function.enqueue(), "missing a required argument: 'func'"),
        (lambda: call_function.enqueue(do_nothing, delay=1), "task.using(delay=...)"),
        (lambda: call_function.using(countdown=1), "'delay'"),
        (lambda: call_function.using(timeout=3601).enqueue(do_nothing), "ORDOQ_MAX_TIMEOUT"),
        (
            lambda: call_function.using(on_commit="otter").enqueue(do_nothing),
            "Did you mean 'other'?",
        ),
    ],
)
def test_invalid_option_raises_invalid_job(invalid_call, message):
    with pytest.raises(InvalidJob) as raised:
        invalid_call()
    assert message in str(raised.value)


def test_option_precedence_is_using_then_decorator_then_preset(settings):
    settings.ORDOQ_PRESETS = {"default": {"priority": "low"}, "a": {"priority": 0, "timeout": 100}}

    def resolve_priority_and_timeout(task):
        job = task.using(delay=60).enqueue()
        return job.priority, job.timeout

    high_priority_task = ordoq_task(preset="a", priority="high")(do_nothing)
    assert resolve_priority_and_timeout(ordoq_task(do_nothing)) == (Priority.LOW, 60)
    assert resolve_priority_and_timeout(ordoq_task(preset="undefined")(do_nothing)) == (
        Priority.NORMAL,
        30,
    )
    assert resolve_priority_and_timeout(ordoq_task(preset="a")(do_nothing)) == (
        Priority.IMMEDIATE,
        25,
    )
    assert resolve_priority_and_timeout(high_priority_task.using(priority=50).using(timeout=1)) == (
        50,
        1,
    )
    assert resolve_priority_and_timeout(high_priority_task) == (Priority.HIGH, 50)


def test_task_preserves_function_metadata_and_forwards_all_keyword_arguments():
    @ordoq_task
    def echo_arguments(self, name, delay):
        """Return the arguments."""
        return self, name, delay

    assert (echo_arguments.__name__, echo_arguments.__doc__, echo_arguments(1, 2, 3)) == (
        "echo_arguments",
        "Return the arguments.",
        (1, 2, 3),
    )
    assert echo_arguments.enqueue(self=1, name=2, delay=3).result(TEST_TIMEOUT) == (1, 2, 3)


def test_method_task_is_bound_to_instance():
    class Greeter:
        shared_task = call_function

        @ordoq_task
        def get_self(self):
            return self

    first, second = Greeter(), Greeter()
    assert first.shared_task is call_function
    assert first.get_self() is first.get_self.enqueue().result(TEST_TIMEOUT) is first
    assert second.get_self.using(name="n").enqueue().result(TEST_TIMEOUT) is second


def test_clamped_timeout_error_lists_ways_to_extend_timeout(settings):
    settings.ORDOQ_TIMEOUT_RANGE = (0.01, 0.05)
    with pytest.raises(JobTimedOut, match=r"after 0\.05s\. .*timeout=.*touch\(\).*_RANGE"):
        call_function.enqueue(sleep, TEST_TIMEOUT).result(TEST_TIMEOUT)


@pytest.fixture
def empty_task_registry():
    checks.check()  # This imports the project's tasks before the registry is cleared.
    previous_registry = registry.copy()
    registry.clear()
    yield
    registry.clear()
    registry.update(previous_registry)


def test_system_checks_report_each_misconfiguration(settings, empty_task_registry):
    assert checks.check() == []
    settings.ORDOQ_WORKER = 2
    settings.TASKS = {"db": IMMEDIATE}
    settings.ORDOQ_CONTEXT = [do_nothing]
    settings.ORDOQ_PRESETS = {"email": {"timeout": 300, "fallback": "db"}}
    ordoq_task(preset="emial", timeout=9999)(do_nothing)
    messages_by_id = {message.id: f"{message.msg} {message.hint}" for message in checks.check()}
    assert "Did you mean 'ORDOQ_WORKERS'?" in messages_by_id.pop("ordoq.W001")
    assert "Did you mean 'email'?" in messages_by_id.pop("ordoq.W002")
    assert "['timeout'] is 300s" in messages_by_id.pop("ordoq.W003")
    assert "is not propagated" in messages_by_id.pop("ordoq.W004")
    assert "does not store them" in messages_by_id.pop("ordoq.W005")
    assert "ORDOQ_MAX_TIMEOUT" in messages_by_id.pop("ordoq.E001")
    assert not messages_by_id


def test_task_copy_is_freed_without_garbage_collector():
    references = [
        weakref.ref(call_function.using(**options)) for options in ({"priority": 1}, {"name": "n"})
    ]
    assert [reference() for reference in references] == [None, None]

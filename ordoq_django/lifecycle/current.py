"""Manages this process's `Runtime`. Each forked child and each test gets a new one."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from django.core.exceptions import ImproperlyConfigured

from .._internals.django import has_setup_started, is_app_missing
from .._internals.testing import MODULE as TEST_UTILS_MODULE
from .._internals.testing import get_test_environment
from ..config.resolution import Config
from ..core.forks import PerProcess
from ..core.inline import EagerQueue, ManualQueue, TestingQueue
from ..core.status import QueueState
from ..core.threaded import ThreadedQueue
from ..execution import connections
from ..execution.enqueue import Enqueuer
from . import server_detection, signal_guard, testenv, uwsgi
from .runtime import QueueClass, Runtime

# Lazy: it reads Django's settings, which `import ordoq_django` must not require.
lazy from ..config.settings import load as load_config


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # Reentrant: a log handler may enqueue during startup.
        self.runtime: Runtime | None = None


@dataclass(frozen=True, slots=True)
class _ReadyRuntime:
    """A prepared runtime, which is valid while `test_environment` is unchanged."""

    runtime: Runtime
    test_environment: object


_process = PerProcess(_Process)
_ready: _ReadyRuntime | None = None
# A task reads these two variables directly, which saves a `get_runtime()` call per job. An import
# invalidates them, since it may load Django's test tools or a library whose state is propagated.
ready_enqueuer: Enqueuer | None = None
module_count_seen = 0
_config: Config | None = None
_can_start = False  # False before `ready()`, and in processes that must not run jobs.
_started_manually = False


def get_runtime() -> Runtime:
    global ready_enqueuer, module_count_seen
    ready = _ready
    is_ready = ready is not None and ready.test_environment is get_test_environment()
    runtime = ready.runtime if ready is not None and is_ready else _prepare_runtime(visible=True)
    if module_count_seen != (module_count := len(sys.modules)):
        runtime.enqueuer.context_capturer.detect_libraries()
        if TEST_UTILS_MODULE in sys.modules:
            ready_enqueuer = None
        module_count_seen = module_count
    return runtime


def _set_ready(ready: _ReadyRuntime | None) -> None:
    global _ready, ready_enqueuer
    # Once Django's test tools are imported, a test can begin at any time without notification.
    is_cacheable = ready is not None and TEST_UTILS_MODULE not in sys.modules
    _ready, ready_enqueuer = ready, ready.runtime.enqueuer if ready and is_cacheable else None


def get_existing_runtime() -> Runtime | None:
    """Return this process's runtime, or None if none has been created."""
    return _process.get().runtime


def get_config() -> Config:
    global _config
    if _config is None:
        _config = load_config()
    return _config


def _prepare_runtime(*, visible: bool) -> Runtime:
    if not has_setup_started() or is_app_missing("ordoq_django"):
        raise ImproperlyConfigured(
            "Ordoq requires 'ordoq_django' in INSTALLED_APPS and a prior call to django.setup()."
        )
    runtime = signal_guard.run_with_signals_deferred(_get_configured_runtime)
    should_run = (_can_start or runtime.testing) and (runtime.config.autostart or _started_manually)
    if uwsgi.is_master() and isinstance(runtime.queue, ThreadedQueue):
        if should_run and runtime.queue.state is QueueState.CREATED and not uwsgi.is_waiting():
            uwsgi.call_after_forking(runtime.queue.start)
        return runtime
    uwsgi.notify_master()
    if should_run:
        runtime.queue.start()
    signal_guard.run_with_signals_deferred(lambda: _start_runtime_threads(runtime, visible))
    return runtime


def _get_configured_runtime() -> Runtime:
    process = _process.get()
    with process.lock:
        testing, config = watch_tests(), get_config()
        eager = config.eager
        if eager is None:
            eager = testing or server_detection.get_thread_restriction() is not None
        queue_class: QueueClass = ThreadedQueue
        if eager:
            queue_class = TestingQueue if testing else EagerQueue
        runtime = process.runtime
        if runtime is not None and (runtime.testing, type(runtime.queue)) != (testing, queue_class):
            end_test()
            runtime = process.runtime
        if runtime is None:
            connections.refresh_connections()
            runtime = process.runtime = Runtime(config, queue_class, testing=testing)
        elif runtime.config is not config:
            runtime.configure(config)
        return runtime


def _start_runtime_threads(runtime: Runtime, visible: bool) -> None:
    process = _process.get()
    with process.lock:
        runtime.start_threads(visible=visible and _can_start)
        is_current = runtime is process.runtime and runtime.config is _config
        if visible and is_current and not uwsgi.is_master():
            _set_ready(_ReadyRuntime(runtime, get_test_environment()))


def allow_start() -> None:
    global _can_start
    _can_start = True
    _set_ready(None)


def start_without_socket() -> None:
    """Start the queue, but stay hidden from `ordoq_status` until the queue is first used."""
    _prepare_runtime(visible=False)


def start_queue() -> bool:
    global _started_manually
    runtime = get_runtime()
    started = runtime.queue.start()
    if started and not runtime.testing:
        _started_manually = True  # Forked children inherit this flag and start their queues too.
    _set_ready(None)
    get_runtime()
    return started


def handle_fork() -> Runtime | None:
    """Detach a forked child from its parent's runtime, and return that runtime."""
    _set_ready(None)
    parent_state = _process.get_inherited()
    if parent_state is None or parent_state.runtime is None:
        return None
    parent_state.runtime.queue.reset_after_fork()
    return parent_state.runtime


def invalidate_config() -> None:
    global _config
    _config = None
    _set_ready(None)


def stop_idle_threads() -> None:
    """Stop an idle queue's threads until the queue is next used."""
    if runtime := get_existing_runtime():
        with _process.get().lock:
            _set_ready(None)
            runtime.stop_idle_threads()


# Tests


def watch_tests() -> bool:
    """Return True if Django's test environment is set up, and if so register `end_test()`."""
    return testenv.watch_test_environment(end_test)


def end_test() -> None:
    runtime = get_existing_runtime()
    if runtime is not None and not isinstance(runtime.queue, ManualQueue):
        discard_runtime()


def discard_runtime() -> None:
    """Cancel every job and discard the runtime, so that the next test creates a new one."""
    process = _process.get()
    runtime, process.runtime = process.runtime, None
    _set_ready(None)
    if runtime is not None:
        runtime.discard()


@contextmanager
def use_manual_runtime() -> Iterator[Runtime]:
    """Temporarily replace the runtime with one whose queue runs jobs only on request."""
    process = _process.get()
    manual_runtime = Runtime(get_config(), ManualQueue, testing=watch_tests())
    previous, process.runtime = process.runtime, manual_runtime
    _set_ready(None)
    manual_runtime.queue.start()
    try:
        yield manual_runtime
    finally:
        discard_runtime()
        process.runtime = previous

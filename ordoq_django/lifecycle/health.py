"""The thread that polls `ORDOQ_HEALTH_GATE` and closes or opens the health gate."""

import threading
from collections.abc import Callable
from contextvars import Context

from django.core.cache import caches

from ..core.queue import Queue
from ..core.threads import start_thread
from ..execution.runner import Runner, call_and_await
from ..telemetry.dispatcher import call_suppressing_errors
from ..telemetry.tracebacks import describe_error


class HealthCheck:
    def __init__(
        self, queue: Queue, runner: Runner, check: Callable[[], object], interval: float
    ) -> None:
        self._stopped = threading.Event()
        self.thread = start_thread(
            "ordoq-health", lambda: self._poll_health(queue, runner, check, interval)
        )

    def stop(self) -> None:
        self._stopped.set()

    def _poll_health(
        self, queue: Queue, runner: Runner, check: Callable[[], object], interval: float
    ) -> None:
        runner.wait_until_ready()
        with runner.enter_thread_scope():
            while not (self._stopped.is_set() or queue.is_finished):
                reason = Context().run(_run_health_check, check)
                runner.reset_connections()
                if reason != queue.get_gate_reason("health") and not self._stopped.is_set():
                    queue.set_gate("health", reason)
                self._stopped.wait(min(interval, threading.TIMEOUT_MAX))


def _run_health_check(check: Callable[[], object]) -> str | None:
    try:
        return None if call_and_await(check) else "the health check returned False"
    except BaseException as error:
        return f"the health check raised {describe_error(error)}"
    finally:
        call_suppressing_errors(caches.close_all)

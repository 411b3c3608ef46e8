"""A queue together with its runner, store, peers and event dispatcher."""

import inspect
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from django.apps import apps

from ..config.resolution import Config
from ..context.propagation import ContextCapturer
from ..core.inline import EagerQueue, ManualQueue
from ..core.policy import Rate
from ..core.queue import Queue
from ..core.records import TASK, TaskSpec
from ..core.status import QueueState
from ..core.threaded import ThreadedQueue
from ..core.values import suggest_name
from ..execution import queries
from ..execution.enqueue import Enqueuer
from ..execution.loops import is_under_gevent, loops
from ..execution.runner import Runner
from ..ipc.peers import Peers
from ..monitoring.job_service import JobService
from ..monitoring.peer_source import handle_request
from ..store.store import Store
from ..store.transactional_enqueuer import TransactionalEnqueuer
from ..telemetry.dispatcher import EventDispatcher
from . import signal_guard, sigterm, uwsgi
from .health import HealthCheck

type QueueClass = type[ThreadedQueue | EagerQueue | ManualQueue]

_JOIN_TIMEOUT = 1.0
_TEST_TEARDOWN_TIMEOUT = 2.0  # Time for interrupted attempts to release the test database.
_MAX_PRESET_WARNINGS = 1000


class Runtime:
    def __init__(self, config: Config, queue_class: QueueClass, *, testing: bool) -> None:
        self.testing = testing
        self.dispatcher = EventDispatcher()
        self.runner = Runner(self.dispatcher, lambda: apps.ready and not uwsgi.is_waiting())
        guard = signal_guard.run_unguarded if testing else signal_guard.run_with_signals_deferred
        self.queue: Queue = queue_class(config.limits, self.runner, self.dispatcher, guard)
        self.peers = Peers(self.queue, self.dispatcher, handle_request)
        self.has_threads = queue_class is ThreadedQueue
        self.supports_delays = not issubclass(queue_class, EagerQueue)
        self.store: Store | None = None
        if config.store is not None and self.has_threads:
            self.store = Store(
                self.queue,
                self.runner,
                config.store,
                self._get_context_capturer,
                partial(self.peers.send_to_all, "look"),
                config.store_intervals,
            )
        self.job_service = JobService(self.peers, self.store)
        self.transactional_enqueuer = TransactionalEnqueuer(self.queue, self.store)
        self._health_check: HealthCheck | None = None
        self._checked_presets = {"default"}
        self._warned_rate_presets = set[str]()
        self.configure(config)

    def _get_context_capturer(self) -> ContextCapturer:
        return self.enqueuer.context_capturer

    def configure(self, config: Config) -> None:
        self.config = self.peers.config = config
        if self.store is not None:
            self.store.config = config
        self.enqueuer = Enqueuer(
            self.queue,
            self.dispatcher,
            ContextCapturer(config.carriers),
            self.transactional_enqueuer,
            testing=self.testing,
            can_delay=self.testing or self.supports_delays,
            # Never forward an eager test's job to a real worker.
            can_forward=self.has_threads or not self.testing,
        )
        self.queue.reconfigure(config.limits)
        if self._health_check is not None:
            self._health_check.stop()
            self._health_check = None
            if config.health_gate is None:
                self.queue.set_gate("health", None)

    # Threads

    def start_threads(self, *, visible: bool) -> None:
        """Start each background thread that is not already running."""
        if not self.has_threads or self.queue.is_finished:
            return
        self.queue.dispatch()
        if self.store is not None:
            self.store.start()
        check, interval = self.config.health_gate, self.config.health_interval
        if (
            check is not None
            and self._health_check is None
            and self.queue.state is QueueState.RUNNING
        ):
            with suppress(RuntimeError):  # The queue reports thread start failures itself.
                self._health_check = HealthCheck(self.queue, self.runner, check, interval)
        if not self.testing:
            sigterm.start_watcher()
            if visible:
                self.peers.listen()

    def enter_server_mode(self) -> None:
        """Enter server mode, in which the store claims jobs that other processes released."""
        if self.store is not None:
            self.store.start_serving(fires_schedules=not self.testing)

    def stop_idle_threads(self) -> None:
        """Stop the threads if the queue is idle. Each closes its connections on exit."""
        if not (self.queue.is_finished or self.queue.wait_until_idle(_JOIN_TIMEOUT)):
            return
        threads = (
            self.queue.stop_threads() + queries.canceller.get().stop_threads() + self.peers.close()
        )
        threads += [] if self.store is None else self.store.stop_threads()
        if self._health_check is not None:
            self._health_check.stop()
            threads.append(self._health_check.thread)
            self._health_check = None
        if self.has_threads:
            threads += sigterm.stop_watcher()
            loops.get().stop_threads(_JOIN_TIMEOUT)
        deadline = time.monotonic() + _JOIN_TIMEOUT
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def discard(self) -> None:
        """Cancel all jobs and stop the threads at the end of a test."""
        self.queue.discard(_TEST_TEARDOWN_TIMEOUT)
        self.stop_idle_threads()

    # Tasks

    def resolve_spec(
        self, func: Callable[..., Any], path: str, options: Mapping[str, Any], **fields: Any
    ) -> TaskSpec:
        """Resolve a task's options, and prepare the process before the task's first job."""
        spec = self.config.resolve_spec(func, path, options, **fields)
        self.warn_if_misspelled(spec.preset)
        if spec.rate is not None:
            spec = replace(spec, rate=self._get_effective_rate(spec.preset, spec.rate))
        if not (self.testing or sigterm.state.get().is_armed):
            signal_guard.run_with_signals_deferred(self._enable_sigterm_handling)
        if self.has_threads and inspect.iscoroutinefunction(func):
            loops.get().sync_threads.limits = self.config.limits
            # Under gevent, the loop runs on a native thread, which must not take the queue's lock.
            needs_worker = is_under_gevent() or any(
                carrier.needs_worker for carrier in self.config.carriers
            )
            if spec.kind == TASK and not needs_worker:
                spec = replace(spec, on_loop=True)
        return spec

    def _get_effective_rate(self, preset: str, rate: Rate) -> Rate | None:
        if isinstance(self.queue, ManualQueue):
            return replace(rate, margin=0)  # A virtual clock has no jitter.
        if self.store is None and not self.testing and preset not in self._warned_rate_presets:
            self._warned_rate_presets.add(preset)
            scope = "enforced per process" if self.has_threads else "not enforced in eager mode"
            advice = f"Without the store, the rate limit is {scope}."
            self.dispatcher.dispatch_queue_event(
                "queue.rate_unshared", preset=preset, advice=advice
            )
        return rate if self.has_threads else None

    def _enable_sigterm_handling(self) -> None:
        sigterm.install_handler()
        if self.has_threads:
            sigterm.start_watcher()

    def warn_if_misspelled(self, preset: str) -> None:
        """Warn if `preset` is undefined, which is allowed, but resembles a defined name."""
        if (
            preset not in self._checked_presets
            and len(self._checked_presets) < _MAX_PRESET_WARNINGS
        ):
            self._checked_presets.add(preset)
            if preset not in self.config.presets and (
                advice := suggest_name(preset, self.config.presets)
            ):
                self.dispatcher.dispatch_queue_event(
                    "queue.preset_undefined", preset=preset, advice=advice.strip()
                )

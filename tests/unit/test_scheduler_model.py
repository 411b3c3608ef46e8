"""Compares the scheduler with a reference model that sorts plain lists on demand."""

import itertools
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ordoq_django import DuplicateName, GateClosed, Overloaded
from ordoq_django.core import shutdown_policy
from ordoq_django.core.events import TERMINAL_EVENTS
from tests.support.scheduler_driver import SchedulerDriver

WORKERS, CAPACITY, TIMEOUT = 3, 6, 40
indexes = st.integers(0, 20)
presets = st.sampled_from(["unlimited", "limited"])


@dataclass(eq=False)
class JobModel:
    job: object
    priority: int
    ready_at: float
    queue_sequence: int
    retries: int
    in_transaction: bool
    is_locked: bool = False
    attempt: object = None  # This is set while the job is running.
    timed_out_attempt: object = None  # This is set until the next attempt starts.


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.driver = SchedulerDriver(
            workers=WORKERS, max_queued=CAPACITY, concurrency={"limited": 1}
        )
        self.scheduler = self.driver.scheduler
        self.active_models, self.admitted_jobs, self.stuck_attempts = [], [], []
        self.paused_presets, self.is_gate_closed = set(), False
        self.queue_sequences = itertools.count()
        self.last_promoted_from = -1

    @property
    def running_models(self):
        return [model for model in self.active_models if model.attempt]

    def get_effective_priority(self, model):
        wait_seconds = self.driver.now - model.ready_at
        if model.priority in (3, 4) and wait_seconds >= 60:
            return 1
        return 3 if model.priority == 4 and wait_seconds >= 30 else model.priority

    def get_promoted_from(self, model):
        return model.priority if self.get_effective_priority(model) != model.priority else -1

    def select_next_job(self, ready_models):
        ready_models = sorted(
            ready_models,
            key=lambda model: (
                self.get_effective_priority(model),
                model.ready_at,
                model.queue_sequence,
            ),
        )
        highest_priority_model = min(ready_models, key=lambda model: model.priority)
        if highest_priority_model.priority < min(
            self.get_promoted_from(ready_models[0]), self.last_promoted_from
        ):
            return highest_priority_model
        return ready_models[0]

    def requeue_job(self, model, ready_at):
        model.ready_at, model.queue_sequence = ready_at, next(self.queue_sequences)

    def fail_attempt(self, model, due_at):
        model.attempt = None
        if model.retries:
            model.retries, model.priority = model.retries - 1, 2
            self.requeue_job(model, due_at)
        else:
            self.active_models.remove(model)

    @rule(
        priority=st.sampled_from([0, 1, 3, 3, 4, 4, 9]),
        preset=presets,
        name=st.sampled_from([None, None, "a", "b"]),
        delay=st.sampled_from([0, 0, 0, 10, 45]),
        retries=st.integers(0, 2),
        in_transaction=st.sampled_from([False, False, True]),
    )
    def enqueue_job(self, priority, preset, name, delay, retries, in_transaction):
        def add_job():
            options = {"preset": preset, "retries": retries, "timeout": TIMEOUT}
            return self.driver.add_job(
                priority, name=name, delay=delay, in_transaction=in_transaction, **options
            )

        rejections = [
            (self.is_gate_closed, GateClosed),
            (name and any(model.job.name == name for model in self.active_models), DuplicateName),
            (len(self.active_models) - len(self.running_models) >= CAPACITY, Overloaded),
        ]
        if expected := next((error for applies, error in rejections if applies), None):
            with pytest.raises(expected):
                add_job()
            return
        self.admitted_jobs.append(add_job())
        ready_at = self.driver.now + delay
        self.active_models.append(
            JobModel(
                self.admitted_jobs[-1],
                priority,
                ready_at,
                next(self.queue_sequences),
                retries,
                in_transaction,
            )
        )

    @rule()
    def start_attempt(self):
        active_attempts = [model.attempt for model in self.running_models] + self.stuck_attempts
        is_limited_preset_saturated = any(
            attempt.job.spec.preset == "limited" for attempt in active_attempts
        )
        blocked_presets = self.paused_presets | (
            {"limited"} if is_limited_preset_saturated else set()
        )
        ready_models = [
            model
            for model in self.active_models
            if not (model.attempt or model.in_transaction or model.is_locked)
            and model.ready_at <= self.driver.now
            and model.job.spec.preset not in blocked_presets
        ]
        can_start = (
            bool(ready_models) and not self.is_gate_closed and len(self.running_models) < WORKERS
        )
        assert (self.scheduler.tasks.find_next_job() is not None) == can_start
        attempt = self.driver.start_attempt()
        assert (attempt is not None) == can_start
        if attempt:
            expected_model = self.select_next_job(ready_models)
            assert attempt.job is expected_model.job
            expected_model.attempt, expected_model.timed_out_attempt = attempt, None
            self.last_promoted_from = self.get_promoted_from(expected_model)

    @precondition(lambda self: self.running_models)
    @rule(index=indexes, succeeds=st.booleans())
    def finish_attempt(self, index, succeeds):
        model = self.running_models[index % len(self.running_models)]
        self.driver.finish_attempt(model.attempt, None if succeeds else ValueError())
        self.active_models.remove(model) if succeeds else self.fail_attempt(model, self.driver.now)

    @rule(seconds=st.sampled_from([1, 9, 20, 30, 41, 61]))
    def advance_clock(self, seconds):
        self.driver.advance_clock(seconds)
        for model in sorted(
            self.running_models,
            key=lambda model: (model.attempt.started_at, model.job.sequence_number),
        ):
            if self.driver.now - model.attempt.started_at >= TIMEOUT:
                self.stuck_attempts.append(model.attempt)
                model.timed_out_attempt = model.attempt
                self.fail_attempt(model, self.driver.now + TIMEOUT)

    @precondition(lambda self: self.stuck_attempts)
    @rule(index=indexes, succeeds=st.booleans())
    def finish_stuck_attempt(self, index, succeeds):
        attempt = self.stuck_attempts.pop(index % len(self.stuck_attempts))
        self.driver.finish_attempt(attempt, None if succeeds else ValueError())
        for model in [model for model in self.active_models if model.timed_out_attempt is attempt]:
            if succeeds:
                self.active_models.remove(model)
            elif model.ready_at > self.driver.now:
                self.requeue_job(model, self.driver.now)

    @precondition(lambda self: self.active_models)
    @rule(index=indexes, action=st.sampled_from(["cancel", "commit", "commit", "lock", "unlock"]))
    def control_job(self, index, action):
        model, now = self.active_models[index % len(self.active_models)], self.driver.now
        if action == "cancel":
            assert self.scheduler.cancel(model.job, "reason", now)
            self.stuck_attempts += [model.attempt] if model.attempt else []
            self.active_models.remove(model)
        elif action == "commit" and model.in_transaction:
            self.driver.commit_job(model.job)
            model.in_transaction = False
            self.requeue_job(model, max(model.ready_at, now))
        elif action in ("lock", "unlock") and not model.attempt:
            model.is_locked = action == "lock"
            self.scheduler.set_lock(model.job, model.is_locked, now)

    @rule(
        scope=st.sampled_from(["gate", "unlimited", "limited"]),
        is_blocked=st.sampled_from([False, False, True]),
    )
    def set_gate_or_pause(self, scope, is_blocked):
        if scope == "gate":
            self.is_gate_closed = is_blocked
            self.scheduler.set_gate("manual", "reason" if is_blocked else None, self.driver.now)
        else:
            self.paused_presets = self.paused_presets - {scope} | ({scope} if is_blocked else set())
            self.scheduler.set_paused(scope, is_blocked, self.driver.now)

    @invariant()
    def check_state_matches_model(self):
        assert self.scheduler.list_live_jobs() == [model.job for model in self.active_models]
        assert len(self.scheduler.list_attempts()) == len(self.running_models) <= WORKERS
        assert len(self.scheduler.admission.waiting) <= CAPACITY + WORKERS
        for model in self.active_models:
            if model.job.state == "queued":
                assert model.job.priority == self.get_effective_priority(model)

    def teardown(self):
        scheduler = self.scheduler
        shutdown_policy.abort_remaining_jobs(
            scheduler, self.driver.forwarder, "shutdown", None, self.driver.now
        )
        for attempt in list(scheduler.tasks.stuck):
            self.driver.finish_attempt(attempt)
        terminal_event_counts = Counter(
            event.job for event in self.driver.emitted_events if event.name in TERMINAL_EVENTS
        )
        assert terminal_event_counts == Counter(self.admitted_jobs)
        containers = (
            scheduler.admission.names,
            scheduler.tasks.stuck,
            scheduler.blocked_jobs.counts,
        )
        assert scheduler.is_idle()
        assert not any((*containers, *scheduler.tasks.ready_queue, *scheduler.blocked_jobs.delayed))
        assert all(preset_state.running == 0 for preset_state in scheduler.preset_states)


TestSchedulerAgainstModel = SchedulerMachine.TestCase
TestSchedulerAgainstModel.settings = settings(max_examples=150, stateful_step_count=80)

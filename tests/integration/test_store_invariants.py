"""Hypothesis interleaves three simulated processes on one database and a fake clock."""

import contextlib
import json
from collections import Counter

import hypothesis
import pytest
from django.db import OperationalError, connection
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from ordoq_django import ordoq_task
from ordoq_django.config.intervals import StoreIntervals
from ordoq_django.core.inline import ManualQueue
from ordoq_django.execution.enqueue import EnqueueOptions
from ordoq_django.lifecycle import current
from ordoq_django.lifecycle.runtime import Runtime
from ordoq_django.models import Controls, Lease, StoredJob
from ordoq_django.store.clock import Clock
from ordoq_django.store.store import Store
from ordoq_django.store.transactional_enqueuer import TransactionalEnqueuer

LEASE_SECONDS = StoreIntervals().lease
indexes = st.integers(0, 2)
simulation = None


@ordoq_task
def record_start(label):
    simulation.start_counts[label] += 1
    simulation.on_start(label)


class Process:
    def __init__(self):
        self.runtime = runtime = Runtime(current.get_config(), ManualQueue, testing=True)
        self.queue, self.fault, self.is_dead = runtime.queue, None, False
        clock = Clock(lambda: simulation.now, lambda: simulation.now)
        self.store = Store(
            self.queue,
            runtime.runner,
            "default",
            runtime._get_context_capturer,
            tuple,
            StoreIntervals(),
            clock,
        )
        runtime.store, runtime.transactional_enqueuer = (
            self.store,
            TransactionalEnqueuer(self.queue, self.store),
        )
        runtime.configure(current.get_config())
        self.store._is_serving, self.store.writer._wake = True, self._process_pending_starts
        self._atomic, self.store.repository.atomic = (
            self.store.repository.atomic,
            self._run_atomic_with_fault,
        )
        self.queue.advance_to(simulation.now)
        self.queue.start()

    def _process_pending_starts(self):
        if self.store.writer._start_requests:
            self.run_store_step()

    def run_store_step(self):
        if not self.is_dead:
            previous, simulation.active_process = simulation.active_process, self
            self.store.run_step()
            simulation.active_process = previous

    def get_labels(self):
        return {job.args[0] for job in self.queue.list_live_jobs()}

    @contextlib.contextmanager
    def _run_atomic_with_fault(self):
        with self._atomic():
            yield
            if self.fault == "commit fails":
                raise OperationalError
        if self.fault == "reply is lost":
            simulation.in_doubt_labels |= self.get_labels()
            raise OperationalError


class Simulation(RuleBasedStateMachine):
    def __init__(self):
        global simulation
        super().__init__()
        execute_sql("DELETE FROM ordoq_job")
        execute_sql("DELETE FROM ordoq_lease")
        simulation, self.now, self.active_process = self, 1000.0, None
        self.start_counts, self.retries, self.labels_by_id = Counter(), {}, {}
        self.persisted_ids = set()
        self.in_doubt_labels = set()  # These jobs were active when a commit's reply was lost.
        self.error_counts = Counter()  # This counts the attempts that raised, by label.
        self.processes = [Process() for _ in range(3)]
        self.on_start = str

    @rule(
        index=indexes,
        retry=st.integers(0, 1),
        delay=st.sampled_from([0, 5]),
        is_always_stored=st.booleans(),
    )
    def enqueue_job(self, index, retry, delay, is_always_stored):
        process, label = self.processes[index], len(self.retries)
        self.retries[label] = retry
        task = record_start.using(retry=retry, store="always" if is_always_stored else "auto")
        with contextlib.suppress(OperationalError):
            enqueue_arguments = (
                task._build_spec(process.runtime),
                (label,),
                {},
                EnqueueOptions(delay=delay),
            )
            self.labels_by_id[process.runtime.enqueuer.enqueue(*enqueue_arguments).id] = label

    @rule(
        seconds=st.sampled_from([0.3, 1, 6, LEASE_SECONDS + 10]),
        responsive_indexes=st.sets(indexes),
    )
    def advance_clock(self, seconds, responsive_indexes):
        self.now += seconds
        execute_sql("UPDATE ordoq_lease SET expires_at = expires_at - %s", seconds)
        for index in responsive_indexes:
            self.processes[index].queue.advance_to(self.now)
            self.processes[index].run_store_step()

    @rule(index=indexes)
    def persist_jobs(self, index):
        for seconds in (0.3, 0.3, 1):
            self.advance_clock(seconds, [index])

    @rule(index=indexes, fault=st.sampled_from([None, None, "commit fails", "reply is lost"]))
    def set_fault(self, index, fault):
        self.processes[index].fault = fault

    @rule(index=indexes)
    def kill_process(self, index):
        self.processes[index].is_dead = True
        self.processes[index] = Process()

    @rule(
        index=indexes, event=st.sampled_from(["returns", "raises", "is killed", "is unresponsive"])
    )
    def run_job(self, index, event):
        def inject_event(label):
            self.on_start = str
            if event == "raises":
                self.error_counts[label] += 1
                raise ValueError
            if event == "is killed":
                self.kill_process(index)
            if event == "is unresponsive":
                for _ in range(2):
                    self.advance_clock(LEASE_SECONDS + 10, [(index + 1) % 3])
                    self.run_job((index + 1) % 3, "returns")

        self.on_start = inject_event
        self.processes[index].queue.run_next()
        self.on_start = str

    @invariant()
    def check_start_counts(self):
        for label, start_count in self.start_counts.items():
            # A job whose row is in doubt uses its retries in memory, and then those of the row.
            retry_budgets = 2 if label in self.in_doubt_labels else 1
            assert start_count <= self.retries[label] * retry_budgets + 1
        self.persisted_ids.update(job_id for (job_id,) in execute_sql("SELECT id FROM ordoq_job"))

    def teardown(self):
        for process in self.processes:
            process.fault = None
        for _ in range(8):
            self.advance_clock(16, range(3))
            for process in self.processes:
                while process.queue.run_next():
                    pass
        self.check_start_counts()
        rows = StoredJob.objects.in_bulk()
        for job_id in self.persisted_ids & self.labels_by_id.keys():
            self.check_outcome(rows[job_id], self.labels_by_id[job_id])

    def check_outcome(self, row, label):
        if row.state == "succeeded":
            assert self.start_counts[label] > self.error_counts[label]
            return
        assert row.state == "failed"
        assert row.attempts > self.retries[label], f"Job {label} failed with retries remaining."
        error_type = json.loads(row.errors)[-1]["type"]
        if error_type == "builtins.ValueError":
            assert self.error_counts[label]
        else:
            assert error_type == "ordoq_django.core.errors.ProcessDied"
            assert self.start_counts[label] or label in self.in_doubt_labels, (
                f"Job {label} never started."
            )


def execute_sql(sql, *params):
    """Bypass the ORM, which would take most of this test's time."""
    with connection.cursor() as cursor:
        return cursor.execute(sql, params).fetchall()


@pytest.fixture(autouse=True)
def store_tables(use_database, monkeypatch):
    use_database(
        None, OPTIONS={"init_command": "PRAGMA synchronous=OFF; PRAGMA journal_mode=MEMORY"}
    )
    with connection.schema_editor() as editor:
        for model in (StoredJob, Lease, Controls):
            editor.create_model(model)
    monkeypatch.setattr(current, "get_runtime", lambda: simulation.active_process.runtime)


@pytest.mark.parametrize("example_count", [20, pytest.param(100, marks=pytest.mark.slow)])
def test_persisted_jobs_are_not_lost_and_do_not_exceed_retry_limit(example_count):
    settings = hypothesis.settings(max_examples=example_count, stateful_step_count=40)
    run_state_machine_as_test(Simulation, settings=settings)


@pytest.mark.parametrize("fault", ["commit fails", "reply is lost"])
@pytest.mark.parametrize("event", ["returns", "is killed"])
def test_job_with_insert_during_outage_runs_once(fault, event):
    machine = Simulation()
    machine.enqueue_job(0, retry=0, delay=0, is_always_stored=False)
    machine.set_fault(0, fault)
    machine.persist_jobs(0)
    machine.run_job(0, event)
    assert machine.start_counts == {0: 1}
    machine.teardown()


@pytest.mark.parametrize(
    ("retry", "event", "expected_state", "expected_start_count"),
    [(0, None, "succeeded", 1), (0, "is killed", "failed", 1), (1, "is killed", "succeeded", 2)],
)
def test_persisted_job_of_dead_process_is_recovered(
    retry, event, expected_state, expected_start_count
):
    machine = Simulation()
    machine.enqueue_job(0, retry=retry, delay=0, is_always_stored=False)
    machine.persist_jobs(0)
    if event is None:
        machine.kill_process(0)
    else:
        machine.run_job(0, event)
    machine.teardown()
    assert StoredJob.objects.get().state == expected_state
    assert machine.start_counts == {0: expected_start_count}

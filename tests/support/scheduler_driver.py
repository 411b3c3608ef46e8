"""Runs a `Scheduler` without threads, on a fake clock that the test advances."""

from dataclasses import replace

from ordoq_django.core.forwarder import Forwarder
from ordoq_django.core.ids import Ids
from ordoq_django.core.job import Job
from ordoq_django.core.policy import Limits
from ordoq_django.core.records import JobRecord, Success, TaskSpec
from ordoq_django.core.retries import classify_exception
from ordoq_django.core.scheduler import Scheduler

DEFAULT_LIMITS = Limits(4, 10_000, 30, (15, 120), 3600, 20, 16, {})
COMMIT = sentinel("COMMIT")


class SchedulerDriver:
    def __init__(self, **limits):
        self.now = 0.0
        self.ids = Ids()
        self.limits = replace(DEFAULT_LIMITS, **limits)
        self.scheduler = Scheduler(
            self.limits, self.clock, print, lambda: self.is_follow_up, lambda _: ()
        )
        self.outbound = self.scheduler.admission.outbound
        self.forwarder = Forwarder(self.scheduler)
        self.scheduler.set_dispatching(True, self.now)
        self._emitted_events = []

    def clock(self):
        return self.now

    def flush_commands(self):
        pass

    def add_job(
        self, priority=3, *, name=None, delay=0, in_transaction=False, is_follow_up=False, **options
    ):
        options = {"preset": "default", "timeout": 30} | options
        spec = TaskSpec(func=print, path="task", priority=priority, **options)
        job = JobRecord(self, spec, (), self.now + delay)
        job.name, job.pending_commits = name, (COMMIT,) if in_transaction else ()
        self.is_follow_up = is_follow_up
        admission = self.scheduler.admission
        job.sequence_number = job.queue_sequence = next(admission.sequence_numbers)
        admission.waiting[job.sequence_number] = job
        admission.check_job(job)
        self.scheduler.schedule_job(job, self.now)
        return job

    def commit_job(self, job):
        self.scheduler.release_hold(job, COMMIT, self.now)

    def advance_clock(self, seconds):
        """Add `seconds` to `now`. Like the timer thread, call the scheduler only at `wake_at`."""
        self.now += seconds
        if self.now >= self.scheduler.effects.wake_at:
            self.scheduler.advance_time(self.now)

    def start_attempt(self):
        return self.scheduler.tasks.start_next(self.now, 0)

    def finish_attempt(self, attempt, error=None):
        outcome = Success("done", True) if error is None else classify_exception(attempt, error)
        self.scheduler.tasks.finish(attempt, outcome, self.now)

    def run_all(self, max_count=None):
        started_jobs = []
        while len(started_jobs) != max_count and (attempt := self.start_attempt()):
            started_jobs.append(attempt.job)
            self.finish_attempt(attempt)
        return started_jobs

    def get_result(self, job):
        return Job(job)._get_result()

    @property
    def emitted_events(self):
        self._emitted_events += self.scheduler.event_emitter.take_backlog(self.now)
        return self._emitted_events

    def get_event_names(self, job):
        return [event.name for event in self.emitted_events if event.job is job]

"""Uses every feature at once, from many threads. Run `python -m tests.stress --help`.

It fails unless each accepted job ends exactly once, none runs more often than its retries allow,
and threads, memory and connections return to where they started.
"""

import argparse
import asyncio
import contextlib
import gc
import logging
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from structlog.contextvars import bound_contextvars

import ordoq_django as ordoq
from ordoq_django.core.events import TERMINAL_EVENTS
from ordoq_django.lifecycle import current
from tests.support import TEST_TIMEOUT, wait_until
from tests.support.services import Postgres

PRODUCERS, WORKERS, SLOTS, CAPACITY = 8, 6, 20, 300
KINDS = {"ok": 85, "query": 3, "awaited": 1, "error": 6, "timeout": 1, "hang": 0.2, "parent": 2}


class JobCounters(logging.Handler):
    """Counts events in a few bytes per job, so that its own memory hides no leak."""

    def __init__(self, size):
        super().__init__()
        self.accepted, self.ends, self.retries, self.runs = (bytearray(size) for _ in range(4))
        self.rolled_back = bytearray(size)
        self.events = Counter()
        self.running = threading.Lock()

    def emit(self, record):
        self.events[record.event] += 1
        if record.event in TERMINAL_EVENTS or record.event == "task.retrying":
            counts = self.retries if record.event == "task.retrying" else self.ends
            counts[record.job_index] += 1

    def count_run(self, job_index):
        with self.running:
            self.runs[job_index] += 1


@ordoq.ordoq_task
def run_job(counters, job_index, kind):
    counters.count_run(job_index)
    if kind == "query":
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    elif kind == "awaited":
        return asyncio.sleep(0)
    elif kind == "error":
        raise ValueError
    elif kind == "timeout":
        ordoq.sleep(60)
    elif kind == "hang":
        time.sleep(0.05)
    elif kind == "parent" and ordoq.current_job().attempts == 1:
        try_enqueue(counters, run_job, job_index + 1, "ok")
    return None


@ordoq.ordoq_task
async def run_async_job(counters, job_index, kind):
    if kind == "timeout":
        counters.count_run(job_index)
        await asyncio.sleep(60)
    elif kind in ("query", "hang", "parent"):
        await sync_to_async(run_job.func)(counters, job_index, kind)
    else:
        await (run_job(counters, job_index, kind) or asyncio.sleep(0))


def try_enqueue(counters, task, job_index, kind):
    rejections = (ordoq.Overloaded, ordoq.GateClosed, ordoq.DuplicateName, ordoq.ShuttingDown)
    with contextlib.suppress(*rejections), bound_contextvars(job_index=job_index):
        job = task.enqueue(counters, job_index, kind)
        counters.accepted[job_index] = 1
        return job
    return None


def produce_jobs(counters, indexes, rng):
    for job_index in indexes:
        (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
        name = f"name-{rng.randrange(200)}" if rng.random() < 0.1 else None
        task = rng.choice((run_job, run_job, run_async_job)).using(
            priority=rng.choice((0, 1, 3, 4, 9)),
            preset=rng.choice(("default", "default", "narrow")),
            retry=rng.choice((0, 0, 2)),
            backoff=rng.choice((0, 0.002)),
            delay=0.01 * (rng.random() < 0.05),
            timeout=0.005 if kind in ("timeout", "hang") else 60,
            callback=len if rng.random() < 0.02 else None,
            name=name,
            wait=0.5,
        )
        sample = rng.random()
        with transaction.atomic() if sample < 0.04 else contextlib.nullcontext():
            job = try_enqueue(counters, task, job_index, kind)
            if sample < 0.02:
                counters.rolled_back[job_index] = 1
                transaction.set_rollback(True)
        if job is None:
            time.sleep(0.001)
        elif sample > 0.97:
            job.cancel()
        elif name:
            with contextlib.suppress(ordoq.JobNotFound, ordoq.InvalidJob):
                ordoq.lock(name)
                ordoq.unlock(name)
    connection.close()


def toggle_controls(stop, rng, problems):
    while not stop.wait(rng.uniform(0, 0.1)):
        hold, release = rng.choice(
            ((ordoq.close_gate, ordoq.open_gate), (ordoq.pause, ordoq.resume))
        )
        hold()
        time.sleep(0.001)
        release()
        stats = ordoq.stats()
        running = stats.in_flight - stats.async_in_flight
        if (
            running > WORKERS
            or stats.async_in_flight > SLOTS
            or stats.queued > CAPACITY + WORKERS + SLOTS
        ):
            problems.append(stats)


def run_stress_test(jobs, seed, count_connections):
    counters = JobCounters(jobs * 2)  # Each job's child uses the next index.
    logger = logging.getLogger("ordoq")
    logger.addHandler(counters)
    logger.setLevel(logging.INFO)

    def measure_resources():
        gc.collect()
        return len(sys._current_frames()), count_connections(), sys.getallocatedblocks()

    def run_phase(indexes, *, drain):
        stop, problems = threading.Event(), []
        with ThreadPoolExecutor(PRODUCERS + 1) as pool:
            toggler = pool.submit(toggle_controls, stop, random.Random(seed), problems)
            producers = [
                pool.submit(
                    produce_jobs,
                    counters,
                    indexes[n::PRODUCERS],
                    random.Random(f"{seed}{indexes}{n}"),
                )
                for n in range(PRODUCERS)
            ]
            try:
                if drain:  # Drain while producers are still enqueueing.
                    while not any(producer.done() for producer in producers):
                        time.sleep(0.01)
                    with contextlib.suppress(ordoq.DrainTimeout):
                        ordoq.drain(0.02)
                for producer in producers:
                    producer.result()
            finally:
                stop.set()
            toggler.result()
        assert not problems, problems
        assert ordoq.wait_idle(TEST_TIMEOUT * 3), ordoq.stats()
        wait_until(lambda: not ordoq.stats().stuck)
        store_writer = current.get_runtime().store.writer
        wait_until(
            lambda: not (store_writer.has_work or store_writer.is_writing),
            "the failures to be saved",
        )

    indexes = range(0, jobs * 2, 2)
    tail = min(jobs // 5, 5000)
    run_phase(indexes[:tail], drain=False)  # Fills the caches and the history.
    threads, _, blocks = measure_resources()
    run_phase(indexes[tail:-tail], drain=False)
    # The async jobs have as many threads for sync calls as there are workers. Each of these, and
    # the store, may keep a connection.
    limits = threads + WORKERS, 2 * WORKERS + 1
    wait_until(
        lambda: measure_resources()[0] <= limits[0] and measure_resources()[1] <= limits[1],
        "the baseline",
    )
    growth = measure_resources()[2] - blocks
    assert growth < 10_000, f"{growth} more blocks of memory are in use"
    run_phase(indexes[-tail:], drain=True)
    wait_until(lambda: count_connections() == 0, "every connection to close")

    for job_index, accepted in enumerate(counters.accepted):
        assert counters.ends[job_index] == accepted, (
            f"Job {job_index} ended {counters.ends[job_index]} times."
        )
        allowed = 0 if counters.rolled_back[job_index] else accepted + counters.retries[job_index]
        assert counters.runs[job_index] <= allowed, (
            f"Job {job_index} ran {counters.runs[job_index]} times."
        )
    print(f"{sum(counters.accepted):,} jobs accepted and {sum(counters.ends):,} ended.")
    print(f"Memory grew by {growth} blocks.", dict(counters.events))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with Postgres() as postgres, tempfile.TemporaryDirectory() as directory:
        database = postgres.create_database() | {"CONN_MAX_AGE": None}
        settings.configure(
            INSTALLED_APPS=["ordoq_django"],
            DATABASES={"default": database},
            ORDOQ_WORKERS=WORKERS,
            ORDOQ_ASYNC_WORKERS=SLOTS,
            ORDOQ_MAX_QUEUED=CAPACITY,
            ORDOQ_PRESETS={"narrow": {"concurrency": 2}},
            ORDOQ_RUNTIME_DIR=Path(directory),
        )
        django.setup()
        call_command("migrate", verbosity=0)
        connection.close()
        sys.setswitchinterval(1e-5)
        run_stress_test(
            options.jobs, options.seed, lambda: len(postgres.list_sessions(database["NAME"]))
        )
    print("The GIL was", "on." if sys._is_gil_enabled() else "off.")


if __name__ == "__main__":
    main()

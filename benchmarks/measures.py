"""In-memory measurements. Each `measure_*` function runs in a new process."""

import gc
import importlib
import logging
import random
import statistics
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

from . import contenders, work


def measure_burst_rate(submit, size, repeats):
    """Return jobs per second, from the first enqueue of a burst to the end of its last job."""

    def time_burst(size):
        work.expect_jobs(size)
        started = time.perf_counter()
        for index in range(size):
            submit(index)
        work.wait_for_jobs()
        return time.perf_counter() - started

    time_burst(min(size, 500))
    return size * repeats / sum(time_burst(size) for _ in range(repeats))


def measure_burst(contender, scale):
    submit = contenders.get_factory(contender)(4)
    return {
        "jobs/s, bursts of 10,000": measure_burst_rate(submit, int(10_000 * scale), 12),
        "jobs/s, bursts of 100": measure_burst_rate(submit, 100, max(int(400 * scale), 1)),
    }


def measure_logging(contender, scale):
    submit = contenders.get_factory(contender)(4)
    with tempfile.TemporaryDirectory() as directory:
        logger = logging.getLogger("ordoq")
        logger.addHandler(logging.FileHandler(Path(directory, "log")))
        logger.setLevel(logging.INFO)
        return {"jobs/s, INFO to a file": measure_burst_rate(submit, int(10_000 * scale), 2)}


def measure_latency(contender, scale):
    submit = contenders.get_factory(contender)(4)
    work.start_times, waits = [], []
    for index in range(max(int(2000 * scale), 100)):
        time.sleep(0.0005)  # Long enough for the worker to become idle.
        work.expect_jobs(1)
        started = time.perf_counter()
        submit(index)
        work.wait_for_jobs()
        waits.append((work.start_times[-1] - started) * 1e6)
    percentiles = statistics.quantiles(waits, n=100)
    return {"µs to start, p50": percentiles[49], "µs to start, p99": percentiles[98]}


def measure_io_jobs(contender, scale):
    submit = contenders.get_factory(contender)(64)
    work.sleep_seconds = 0.005
    return {
        "% of ideal, 5 ms jobs, 64 workers": measure_burst_rate(submit, int(10_000 * scale), 1)
        / 128
    }


def measure_memory(contender, scale):
    submit = contenders.get_factory(contender)(4)
    work.sleep_seconds = 600  # Each worker takes one job and keeps it.
    for index in range(4):
        submit(index)
    time.sleep(0.1)
    jobs = int(9_000 * scale)
    tracemalloc.start()
    for index in range(1000, 1000 + jobs):
        submit(index)
    return {"bytes a waiting job": tracemalloc.get_traced_memory()[0] / jobs}


def measure_backlog(contender, scale):
    """Measure the cost per job at a constant queue depth, on a virtual clock."""
    depth = {"1,000 waiting": 1000, "100,000 waiting": max(int(100_000 * scale), 1000)}[contender]
    task = contenders.set_up_ordoq(4, ORDOQ_MAX_QUEUED=200_000).__self__
    from ordoq_django.testing import hold_jobs

    rng = random.Random(1)
    tasks = [task.using(priority=priority) for priority in (1, 3, 3, 4, 4)]
    handles = [None] * depth

    def enqueue_random_job(index):
        chosen, sample = rng.choice(tasks), rng.random()
        if sample < 0.2:
            chosen = chosen.using(name=f"job-{index}")
        elif sample < 0.3:
            chosen = chosen.using(delay=rng.uniform(1, 30))
        handles[index % depth] = chosen.enqueue(index)

    def run_step(index):
        enqueue_random_job(index)
        if not (rng.random() < 0.1 and rng.choice(handles).cancel()):
            held.run_next()
        if index % 10 == 0:
            held.advance(600 / depth)  # A job waits a minute on average, so many are promoted.

    with hold_jobs() as held:
        for index in range(depth):
            enqueue_random_job(index)
        steps = int(100_000 * scale)
        for index in range(depth, depth + steps):
            run_step(index)
        started = time.perf_counter()
        for index in range(depth + steps, depth + 2 * steps):
            run_step(index)
        return {"µs a job": (time.perf_counter() - started) / steps * 1e6}


def measure_idle_process(contender, scale):
    # Exclude the import time of Django and of Ordoq's other dependencies.
    for module in ("appconf", "structlog.stdlib", "django.db.models", "django.core.handlers.wsgi"):
        importlib.import_module(module)
    gc.collect()
    started = time.perf_counter()
    if contender == "ordoq":
        contenders.set_up_ordoq(4)
    else:
        contenders.set_up_django()
    figures = {"ms to import and set up": (time.perf_counter() - started) * 1000}

    def count_context_switches():
        main_thread_id = str(threading.get_native_id())
        return sum(
            int(line.split()[1])
            for thread in Path("/proc/self/task").glob("*")
            if thread.name != main_thread_id
            for line in (thread / "status").read_text().splitlines()
            if "ctxt_switches" in line
        )

    if Path("/proc/self/task").exists():
        time.sleep(0.2)
        before = count_context_switches()
        time.sleep(2 * scale)
        figures["wake-ups in 2 idle seconds"] = count_context_switches() - before
    return figures


def measure_persistence(contender, scale):
    """Persist a paused backlog to a migrated SQLite file, and then run it."""
    from django.core.management import call_command

    import ordoq_django
    from ordoq_django.lifecycle import current

    size = max(int({"10,000 jobs": 10_000, "1,000 jobs": 1000}[contender] * scale), 1)
    with tempfile.TemporaryDirectory() as directory:
        contenders.set_up_django("ordoq_django", database=Path(directory, "db"))
        call_command("migrate", verbosity=0)
        from .paths import do_nothing

        ordoq_django.pause()
        for index in range(size):
            do_nothing.enqueue(index)
        started = time.perf_counter()
        current.get_runtime().store.flush(60)
        saved = time.perf_counter()
        ordoq_django.resume()
        ordoq_django.wait_idle()
        ran = time.perf_counter()
        ordoq_django.drain()  # The store must stop writing before its directory is deleted.
    return {"ms to save": (saved - started) * 1e3, "saved jobs/s": size / (ran - saved)}

"""Signals at random instants. Run `python -m tests.interruptions --help`.

`signals` interrupts a script that enqueues, cancels and waits, in and out of transactions. It fails
unless each job ends exactly once, none runs twice, and the script dies promptly by the signal.
`pools` terminates process pools, and fails if one hangs or loses a job.
"""

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import django
from django.conf import settings
from django.db import transaction

import ordoq_django as ordoq

EXIT_TIMEOUT = 30
TERMINAL_EVENTS = ("completed", "failed", "exhausted", "retry_failed", "cancelled", "dropped")
log_descriptor = None  # A signal cannot split a write to a descriptor.


def append_log_line(*words):
    os.write(log_descriptor, f"{' '.join(map(str, words))}\n".encode())


class EventRecorder(logging.Handler):
    def emit(self, record):
        if record.event.removeprefix("task.") in TERMINAL_EVENTS:
            append_log_line("ended", record.id)
        elif record.event == "queue.drained" and not record.in_time:
            append_log_line("late", "drain")


@ordoq.ordoq_task
def run_job(sleep_seconds):
    append_log_line("ran", ordoq.current_job().id)
    ordoq.sleep(sleep_seconds)


def run_random_operations(rng):
    for n in itertools.count():
        sample = rng.random()
        with transaction.atomic() if sample < 0.4 else contextlib.nullcontext():
            task = run_job.using(name=f"job-{n}") if rng.random() < 0.3 else run_job
            job = task.enqueue(rng.choice((0, 0, 0.002)))
            append_log_line("accepted", job.id)
            if sample < 0.2:
                transaction.set_rollback(True)
        with contextlib.suppress(ordoq.JobCancelled):
            rng.choice((job.cancel, job.cancel, job.result, ordoq.stats, int))()


def find_problems(path):
    lines = [line.split() for line in path.read_text().splitlines()]
    seen = {
        word: Counter(i for w, i in lines if w == word) for word in ("accepted", "ran", "ended")
    }
    jobs = {job for counts in seen.values() for job in counts}
    found = [f"{job} ended {seen['ended'][job]} times" for job in jobs if seen["ended"][job] != 1]
    found += [f"{job} ran {runs} times" for job, runs in seen["ran"].items() if runs > 1]
    if ["late", "drain"] in lines:
        found.append("the drain reached its deadline")
    return found, len(jobs)


def wait_for_exit(pid):
    deadline = time.monotonic() + EXIT_TIMEOUT
    while time.monotonic() < deadline:
        if (status := os.waitpid(pid, os.WNOHANG))[0]:
            return os.waitstatus_to_exitcode(status[1])
        time.sleep(0.002)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return "a hang"


def interrupt_scripts(runs, seed, path):
    jobs = 0
    for run in range(runs):
        rng, signum = random.Random(f"{seed}-{run}"), (signal.SIGTERM, signal.SIGINT)[run % 2]
        os.ftruncate(log_descriptor, 0)
        ready_reader, ready_writer = os.pipe()
        errors = path.with_name("stderr")
        if (pid := os.fork()) == 0:  # The child exits through every exit hook.
            os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with transaction.atomic():  # So that no import is under way when the signal comes.
                run_job.enqueue(0)
            os.write(ready_writer, b".")
            run_random_operations(rng)
        os.read(ready_reader, 1)
        os.close(ready_reader)
        os.close(ready_writer)
        time.sleep(rng.uniform(0, 0.01))
        os.kill(pid, signum)
        status = wait_for_exit(pid)
        problems, count = find_problems(path)
        jobs += count
        if status != -signum:
            problems.append(f"the process ended with {status}")
        if "Exception ignored" in errors.read_text():
            problems.append("the signal was ignored")
        assert not problems, f"Run {run}, {signum.name}: {problems}\n{errors.read_text()}"
    print(f"{runs:,} runs and {jobs:,} jobs.")


def enqueue_in_child(sleep_seconds):
    append_log_line("accepted", run_job.enqueue(sleep_seconds).id)


def terminate_pools(rounds, seed, path):
    rng, context = random.Random(seed), multiprocessing.get_context("fork")
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("A pool hangs."))
    for round_ in range(rounds):
        if round_ == rounds // 2:  # From here on, the parent has the handler too.
            run_job.enqueue(0).result()
        signal.alarm(EXIT_TIMEOUT)
        with context.Pool(2) as pool:
            if round_ % 2:
                pool.map(enqueue_in_child, [rng.choice((0, 0.002)) for _ in range(4)])
    signal.alarm(0)
    ordoq.wait_idle()
    problems, jobs = find_problems(path)
    assert not problems, problems[:10]
    print(f"{rounds:,} rounds and {jobs:,} jobs.")


def main():
    global log_descriptor
    parser = argparse.ArgumentParser(prog="python -m tests.interruptions", description=__doc__)
    parser.add_argument("kind", choices=("signals", "pools"))
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--eager", action="store_true", help="run the jobs in the caller")
    options = parser.parse_args()
    parent, directory = os.getpid(), Path(tempfile.mkdtemp(prefix="ordoq-"))
    log_descriptor = os.open(directory / "execution_log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    settings.configure(
        INSTALLED_APPS=["ordoq_django"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
        ORDOQ_RUNTIME_DIR=directory,
        ORDOQ_SHUTDOWN_TIMEOUT=10,
        ORDOQ_EAGER=options.eager,
    )
    django.setup()
    logger = logging.getLogger("ordoq")
    logger.addHandler(EventRecorder())
    logger.setLevel(logging.INFO)
    try:
        {"signals": interrupt_scripts, "pools": terminate_pools}[options.kind](
            options.runs, options.seed, directory / "execution_log"
        )
    finally:
        if os.getpid() == parent:
            shutil.rmtree(directory)


if __name__ == "__main__":
    main()

"""Microseconds per job for each way of enqueueing, in a small and a large batch."""

import asyncio
import threading
import time
from contextlib import contextmanager

from django.db import transaction
from django.utils import timezone, translation

import ordoq_django as ordoq
from ordoq_django import ordoq_task, signals

from . import contenders

NULL_LOGGING = {  # Records are created and then discarded.
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"nothing": {"class": "logging.NullHandler"}},
    "loggers": {"ordoq": {"handlers": ["nothing"]}},
}


@ordoq_task
def do_nothing(index):
    pass


@ordoq_task
async def do_nothing_async(index):
    pass


@ordoq_task
def raise_error(index):
    raise ValueError(index)


@ordoq_task(retry=1)
def fail_once(index):
    if ordoq.current_job().attempts == 1:
        raise ValueError(index)


def make_batch(enqueue):
    def run_batch(size):
        for index in range(size):
            enqueue(index)

    return run_batch


def enqueue_in_transaction(size):
    with transaction.atomic():
        make_batch(do_nothing.enqueue)(size)


def enqueue_with_locale(size):
    with translation.override("fr"), timezone.override("Asia/Tokyo"):
        make_batch(do_nothing.enqueue)(size)


def enqueue_from_coroutine(size):
    async def run_batch():
        for index in range(size):
            await do_nothing.aenqueue(index)

    asyncio.run(run_batch())


def enqueue_from_threads(size):
    threads = [
        threading.Thread(target=make_batch(do_nothing.enqueue), args=(size // 8,)) for _ in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def enqueue_with_receivers(size):
    def ignore_signal(**kwargs):
        pass

    for signal in vars(signals).values():
        if isinstance(signal, signals.TelemetrySignal):
            signal.connect(ignore_signal)
    make_batch(do_nothing.enqueue)(size)
    ordoq.wait_idle()


BATCHES = {
    "enqueue()": make_batch(do_nothing.enqueue),
    "using(name=)": make_batch(lambda index: do_nothing.using(name=f"job-{index}").enqueue(index)),
    "using(priority=)": make_batch(lambda index: do_nothing.using(priority="high").enqueue(index)),
    "in a transaction": enqueue_in_transaction,
    "with a language and zone": enqueue_with_locale,
    "aenqueue()": enqueue_from_coroutine,
    "async task": make_batch(do_nothing_async.enqueue),
    "failing": make_batch(raise_error.enqueue),
    "retried once": make_batch(fail_once.enqueue),
    "with a callback": make_batch(do_nothing.using(callback=len).enqueue),
    "eight producers": enqueue_from_threads,
    "with nine receivers": enqueue_with_receivers,  # Last, because signals stay enabled afterwards.
}


@contextmanager
def record_duration(figures, name, count):
    started = time.perf_counter()
    yield
    figures[f"µs, {name}"] = (time.perf_counter() - started) / count * 1e6


def time_batches(figures, name, run_batch, size, repeats):
    run_batch(8)
    ordoq.wait_idle()
    with record_duration(figures, name, size * repeats):
        for _ in range(repeats):
            run_batch(size)
            ordoq.wait_idle()


def measure_paths(contender, scale):
    size = max(int({"96 jobs": 96, "8,000 jobs": 8000 * scale}[contender]) // 8 * 8, 8)
    repeats = max(int(2000 * scale) // size, 1)
    contenders.set_up_django("ordoq_django", LOGGING=NULL_LOGGING)
    figures = {}
    for name, run in BATCHES.items():
        if run is enqueue_with_receivers:
            figures |= _measure_control_calls(size)
        time_batches(figures, name, run, size, repeats)

    ordoq.pause()
    make_batch(do_nothing.enqueue)(size)
    with record_duration(figures, "drain(), with receivers", size):
        ordoq.resume()
        ordoq.drain()
    return figures


def _measure_control_calls(size):
    figures = {}
    ordoq.pause()
    jobs = [do_nothing.enqueue(index) for index in range(size)]
    with record_duration(figures, "stats()", 1000):
        for _ in range(1000):
            ordoq.stats()
    with record_duration(figures, "lookup(), waiting job", size):
        for job in jobs:
            ordoq.lookup(job.id)
    with record_duration(figures, "cancel()", size):
        for job in jobs[1::2] + jobs[::2]:
            job.cancel()
    oldest = jobs[::2][-500:][0]
    with record_duration(figures, "lookup(), finished job", 1000):
        for _ in range(1000):
            ordoq.lookup(oldest.id)
    ordoq.resume()
    return figures

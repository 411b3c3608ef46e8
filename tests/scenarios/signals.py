"""Scenarios of `tests/e2e/test_signals.py`."""

import _thread
import collections
import logging
import os
import random
import re
import signal
import threading
import time
from pathlib import Path
lazy import code
lazy import multiprocessing
lazy from concurrent.futures import ProcessPoolExecutor

import ordoq_django as ordoq
from tests.project import tasks


class SlowHandler(logging.Handler):
    def __init__(self, delay_seconds):
        super().__init__()
        self.delay_seconds = delay_seconds

    def emit(self, record):
        if record.event in ("task.dropped", "queue.gave_up"):
            tasks.append_log_line(f"mailed {record.event}")
            time.sleep(self.delay_seconds)


def is_sigterm_caught():
    mask = re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())[1]
    return bool(int(mask, 16) >> (signal.SIGTERM - 1) & 1)


def check_sigterm_disposition():
    assert not is_sigterm_caught()
    thread = threading.Thread(target=tasks.record.enqueue, args=["a"])
    thread.start()
    thread.join()
    assert is_sigterm_caught()
    if (child_pid := os.fork()) == 0:
        os._exit(is_sigterm_caught())
    assert os.waitpid(child_pid, 0)[1] == 0


def raise_sigterm_in_other_thread():
    tasks.record.using(delay=3600).enqueue("a")
    threading.Timer(0.2, lambda: signal.raise_signal(signal.SIGTERM)).start()
    time.sleep(600)


def raise_sigterm_during_child_exit():
    def enqueue_in_child():
        tasks.record.enqueue("child", sleep_seconds=0.3)
        threading._register_atexit(signal.raise_signal, signal.SIGTERM)

    process = multiprocessing.get_context("fork").Process(target=enqueue_in_child)
    process.start()
    process.join()


def raise_sigterm_in_finalizer():
    class SignalingFinalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    tasks.record.enqueue("a")
    SignalingFinalizer()
    tasks.wait_for_file("never")


def interrupt_cancel_repeatedly():
    run_counts = collections.Counter()

    @ordoq.ordoq_task
    def count_run(index, started):
        run_counts[index] += 1
        started.release()
        ordoq.sleep(0.005)

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    rng = random.Random(1)
    for index in range(500):
        started = threading.Semaphore(0)
        job = count_run.enqueue(index, started)
        assert started.acquire(timeout=20)
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 1e-4))
            job.cancel()
            while True:
                pass
        except KeyboardInterrupt:
            pass
    assert ordoq.wait_idle(20), ordoq.stats()
    assert set(run_counts.values()) == {1}
    stats = ordoq.stats()
    assert stats.completed + stats.cancelled == 500, stats


def block_with_thread_start_failing():
    def raise_start_error(*_):
        raise RuntimeError("can't start new thread")

    tasks.record.using(delay=3600).enqueue("a")
    _thread.start_new_thread = raise_start_error
    while True:
        try:
            tasks.append_log_line("ready")
            time.sleep(600)
        except Exception:
            pass


def exit_from_custom_sigterm_handler():
    received_signals = []
    signal.signal(signal.SIGTERM, lambda signum, _: received_signals.append(signum))
    tasks.record.using(timeout=600).enqueue("a", after="never")
    while not received_signals:
        time.sleep(0.1)


def block_with_slow_log_handler(level, delay_seconds):
    handler = SlowHandler(delay_seconds)
    handler.setLevel(level)
    logging.getLogger("ordoq").handlers.insert(0, handler)
    for index in range(500):
        tasks.record.using(delay=3600).enqueue(index)
    tasks.append_log_line("ready")
    tasks.wait_for_file("never")


def exit_with_hung_log_handler():
    logging.getLogger("ordoq").addHandler(SlowHandler(600))
    tasks.record.using(delay=3600).enqueue(1)


def enqueue_from_signal_handler():
    task, jobs = ordoq.ordoq_task(int), []

    def handle_alarm(*_):
        jobs.append(task.enqueue())
        if len(jobs) < 1000:
            signal.setitimer(signal.ITIMER_REAL, 1e-4)

    signal.signal(signal.SIGALRM, handle_alarm)
    handle_alarm()
    while len(jobs) < 1000:
        task.enqueue()
    assert ordoq.wait_idle(20)
    assert {job.state for job in jobs} == {"succeeded"}


def enqueue_after_console_interrupt():
    code.InteractiveConsole().push("raise KeyboardInterrupt")
    tasks.record.enqueue("a", sleep_seconds=0.3)


def enqueue_and_send_sigterm():
    tasks.record.enqueue("child", sleep_seconds=1.5)
    os.kill(os.getpid(), signal.SIGTERM)


def terminate_process_pool_child():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    pool.submit(enqueue_and_send_sigterm).exception()
    (process,) = multiprocessing.active_children()
    # Reading `exitcode` would race with the pool's manager thread, which reaps the child.
    assert multiprocessing.connection.wait([process.sentinel], 20)

"""Scenarios of `tests/e2e/test_scripts.py`."""

import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ordoq_django as ordoq
from tests.project import tasks
from tests.support import wait_until

# This is global so that its idle thread is still alive when the interpreter exits.
executor = ThreadPoolExecutor(1)


def enqueue_retried_delayed_and_paused_jobs():
    tasks.explode.using(retry=1, backoff=0.5).enqueue("no")
    tasks.record.using(delay=3600).enqueue("later")
    ordoq.pause("held")
    tasks.record.using(preset="held").enqueue("paused")


def block_callback_and_worker():
    tasks.record.using(callback=lambda _: tasks.wait_for_file("never")).enqueue("a")
    tasks.record.using(timeout=0.1).enqueue("b", after="never")
    tasks.record.enqueue("c")


def block_job_in_executor():
    tasks.record_in_thread_pool.using(timeout=0.5).enqueue("a", after="never")
    ordoq.wait_idle()


def enqueue_quick_and_hung_jobs(should_block):
    tasks.record.enqueue("quick", after="go")
    tasks.record.enqueue("hung", after="never")
    tasks.append_log_line("enqueued")
    if should_block:
        tasks.wait_for_file("never")


def suppress_system_exit():
    while True:
        try:
            tasks.record.enqueue("a", after="never")
            tasks.wait_for_file("never")
        except BaseException:
            pass


def fork_with_idle_queue():
    tasks.record_async.using(callback=len).enqueue("before")
    ordoq.wait_idle()
    if os.fork() == 0:
        os._exit(0)
    assert threading.active_count() == 1, threading.enumerate()
    tasks.record.enqueue("after").result(20)


def enqueue_during_app_loading():
    tasks.record.enqueue("early")
    time.sleep(0.3)
    tasks.append_log_line("ready")


def check_optional_modules():
    tasks.record.enqueue("a").result()
    optional = "ordoq_django.contrib ordoq_django.durable ordoq_django.forwarding"
    optional += " ordoq_django.django_tasks ordoq_django.testing django.test"
    optional += " django.tasks django_tasks prometheus_client opentelemetry pytest"
    assert not sys.modules.keys() & set(optional.split())


def enqueue_eager_and_delayed_jobs():
    assert tasks.record.enqueue("a").state == "succeeded"
    assert threading.active_count() == 1
    tasks.record.using(delay=5).enqueue("b")


def block_async_job_in_thread():
    tasks.record_async.using(timeout=0.2).enqueue("a", after="never")
    ordoq.wait_idle()


def interrupt_enqueue_repeatedly():
    task = ordoq.ordoq_task(lambda: None)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    rng = random.Random(1)
    for _ in range(1000):
        try:
            task.enqueue()
            ordoq.wait_idle()
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-4))
            while True:
                task.enqueue()
        except KeyboardInterrupt:
            pass
    assert ordoq.wait_idle(20), ordoq.stats()
    barrier = threading.Barrier(4)
    for job in [ordoq.ordoq_task(barrier.wait).enqueue(20) for _ in range(4)]:
        job.result()


def fork_inside_job():
    @ordoq.ordoq_task
    def fork_child():
        child_pid = os.fork() or sys.exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])

    ordoq.pause()
    job = fork_child.enqueue()
    tasks.record.enqueue("once")
    ordoq.resume()
    assert job.result() == 7


def enqueue_after_main_thread_exit():
    def enqueue_late_job():
        threading.main_thread().join()
        tasks.record.enqueue("late", sleep_seconds=0.1)

    threading.Thread(target=enqueue_late_job).start()
    tasks.record.enqueue("backlog", sleep_seconds=0.1)


def submit_to_idle_executor():
    executor.submit(int).result()
    ordoq.ordoq_task(executor.submit).using(delay=0.3).enqueue(tasks.append_log_line, "ran pooled")


def enqueue_child_job_during_drain():
    @ordoq.ordoq_task
    def enqueue_child_job():
        wait_until(lambda: ordoq.state() == "closed")
        tasks.record.using(delay=0.2).enqueue("follow-up")

    enqueue_child_job.enqueue()

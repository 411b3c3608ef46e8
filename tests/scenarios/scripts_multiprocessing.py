"""Enqueues a job in a parent and in a child process. The argument is the start method.

This must be the main module, which a spawned child imports again to set up Django.
"""

import multiprocessing
import sys

import django

lazy import ordoq_django as ordoq
lazy from tests.project import tasks

django.setup()


def enqueue_in_child():
    assert ordoq.stats().queued == 0
    tasks.record.enqueue("child", sleep_seconds=0.2)


if __name__ == "__main__":
    ordoq.pause()
    tasks.record.enqueue("parent")
    process = multiprocessing.get_context(sys.argv[1]).Process(target=enqueue_in_child)
    process.start()
    process.join()
    assert process.exitcode == 0
    ordoq.resume()

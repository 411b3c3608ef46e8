"""Removes the APIs that Windows lacks before it imports `ordoq_django`, and then runs jobs."""

# The unused modules need the POSIX APIs at import time on this platform, so they load first.
import asyncio  # noqa: F401
import os
import signal
import socket
import subprocess  # noqa: F401
import sys

import django.core.files.locks
import django.core.management

lazy import ordoq_django as ordoq
lazy from tests.project import tasks

del os.fork, os.register_at_fork, os.geteuid, socket.AF_UNIX, signal.SIGQUIT
sys.modules["fcntl"] = None
django.setup()

job = tasks.record.enqueue("a")
job.result()
assert ordoq.lookup(job.id).state == "succeeded"
tasks.record.enqueue("b", sleep_seconds=0.1)

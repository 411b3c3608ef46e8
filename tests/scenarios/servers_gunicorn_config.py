"""A gunicorn configuration that prints the master's thread count at each fork."""

import os
import threading


def when_ready(server):
    os.register_at_fork(after_in_parent=lambda: print("threads:", threading.active_count()))

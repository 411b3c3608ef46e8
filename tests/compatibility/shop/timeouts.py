"""Separate from `tasks`, whose import registers a schedule."""

import ordoq_django as ordoq


@ordoq.ordoq_task
def time_out_first_attempt():
    if ordoq.current_job().attempts == 1:
        ordoq.touch(0.05)
        ordoq.sleep(60)

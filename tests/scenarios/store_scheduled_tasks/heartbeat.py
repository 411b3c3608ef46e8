from ordoq_django import ordoq_task
from tests.project.tasks import append_log_line


# A heartbeat shows that the worker has checked every schedule defined before this one.
@ordoq_task(every=1)
def log_heartbeat():
    append_log_line("heartbeat")

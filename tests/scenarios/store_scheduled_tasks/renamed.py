from ordoq_django import ordoq_task
from tests.project.tasks import append_log_line


def run_billing():
    append_log_line(f"ran {__name__}")


renamed = ordoq_task(every=1)(run_billing)

from ordoq_django import ordoq_task
from tests.project.tasks import append_log_line


@ordoq_task(retry=1)
@ordoq_task(every=1)
def run_billing():
    append_log_line(f"ran {__name__}")

from ordoq_django import ordoq_task
from tests.project.tasks import append_log_line


@ordoq_task(cron="@yearly")
def run_billing():
    append_log_line(f"ran {__name__}")

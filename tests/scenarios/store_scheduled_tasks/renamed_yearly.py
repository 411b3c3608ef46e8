from ordoq_django import ordoq_task
from tests.project.tasks import append_log_line


@ordoq_task(cron="@yearly", aliases=["billing.tasks.run_billing"])
def run_invoicing():
    append_log_line("ran invoicing")

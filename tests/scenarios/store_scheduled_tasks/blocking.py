from ordoq_django import ordoq_task
from tests.project.tasks import append_log_line, wait_for_file


@ordoq_task(every=1)
def run_billing():
    append_log_line("started")
    wait_for_file("never")

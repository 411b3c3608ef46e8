import threading

from ordoq_django import ordoq_task
from tests.project.tasks import append_log_line, wait_for_file


@ordoq_task(every=1)
def run_billing():
    append_log_line(f"ran {__name__}")


def restore_task():
    global run_billing
    wait_for_file("repaired")
    run_billing = scheduled_task


scheduled_task, run_billing = run_billing, None
threading.Thread(target=restore_task, daemon=True).start()

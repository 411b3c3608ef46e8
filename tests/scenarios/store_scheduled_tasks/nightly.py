from nightly.options import SCHEDULE_OPTIONS

from ordoq_django import current_job, ordoq_task
from tests.project.tasks import append_log_line


@ordoq_task(**SCHEDULE_OPTIONS)
def log_job_id():
    append_log_line(f"ran {current_job().id}")

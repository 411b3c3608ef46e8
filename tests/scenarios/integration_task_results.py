"""One process holds task results in memory, and another process reads them."""

import ordoq_django as ordoq
from tests.integration.test_tasks_backend import echo_arguments, fail_with_mode
from tests.project import tasks


def publish_results():
    successful_id = echo_arguments.using(priority=7).enqueue("é", n=1).id
    failed_id = fail_with_mode.enqueue("raise").id
    ordoq.wait_idle()
    tasks.append_log_line(f"{successful_id} {failed_id} ready")
    tasks.wait_for_file("never")


def check_results(successful_id, failed_id):
    result = echo_arguments.get_result(successful_id)
    assert result.return_value == [["é"], {"n": 1}] and result.task.priority == 7
    assert result.enqueued_at <= result.finished_at
    assert fail_with_mode.get_result(failed_id).errors[0].exception_class is ValueError

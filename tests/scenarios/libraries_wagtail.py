"""The scenario for tests/e2e/libraries/test_wagtail.py. It runs in a generated Wagtail project."""

import django_tasks.exceptions
import django_tasks.signals
from home.models import HomePage
from wagtail.search.backends import get_search_backend
from wagtail.tasks import update_reference_index_task

import ordoq_django as ordoq


def publish_and_search_pages():
    statuses = []
    django_tasks.signals.task_finished.connect(
        lambda task_result, **_: statuses.append(task_result.status), weak=False
    )
    home_page = HomePage.objects.get()
    for index in range(10):
        page = home_page.add_child(instance=HomePage(title=f"Draft {index}"))
        for title in ("Revised draft", f"Kumquat {index}"):
            page.title = title
            page.save_revision().publish()
    assert ordoq.wait_idle(200)
    assert len(statuses) == ordoq.stats().completed > 30, statuses
    assert set(statuses) == {"SUCCESSFUL"}, statuses
    assert ordoq.stats().failed == 0
    assert len(get_search_backend().search("Kumquat", HomePage)) == 10
    try:
        update_reference_index_task.get_result("unknown")
    except django_tasks.exceptions.TaskResultDoesNotExist:
        print("raised TaskResultDoesNotExist")

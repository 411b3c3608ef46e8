"""Each version of the store payload, with arguments of many types and a context."""

import pytest

from ordoq_django.models import StoredJob
from tests.catalog import data, samples
from tests.catalog.values import describe_value
from tests.compatibility import load_fixture
from tests.support.store import (
    persist_jobs_and_exit,
    run_burst_worker,
    run_store_script,
    run_stored_jobs,
    use_store,
)

ENQUEUE_SAMPLE = """
    import datetime, decimal, structlog, uuid
    from django.utils import timezone, translation
    from tests.store import jobs
    row = Row.objects.create(label="first")
    jobs.show.enqueue(
        row, (1, {2}), b"\\0", "\\0", decimal.Decimal("1.50"), jobs.Point(jobs.Colour.RED),
        when={datetime.date(2020, 1, 2): uuid.UUID(int=7)},
    )
    jobs.shop.set("blue")
    structlog.contextvars.bind_contextvars(request_id=7)
    with translation.override("fr"), timezone.override("Asia/Tokyo"), jobs.in_region("eu"):
        jobs.look_around.using(name="it", timeout=7, priority="low").enqueue()
"""
EXPECTED_LOG = [
    "(<Row: renamed>, (1, {2}), b'\\x00', '\\x00', Decimal('1.50'), Point(x=<Colour.RED: 'red'>, "
    "y=0)) {'when': {datetime.date(2020, 1, 2): UUID('00000000-0000-0000-0000-000000000007')}}",
    "it 7.0 4 ('fr', 'Asia/Tokyo') blue {'request_id': 7} ['eu']",
]
SETTINGS = {"ORDOQ_CONTEXT": ["tests.store.jobs.carry_region"], "ORDOQ_WORKERS": 1}


def test_version_1_rows_run(project):
    use_store(project, **SETTINGS)
    rows = load_fixture("store_payload_1.json")
    run_store_script(
        project,
        f"""
        Row.objects.create(label="renamed")
        StoredJob.objects.bulk_create(StoredJob(**row) for row in {rows})
        """,
    )
    run_burst_worker(project)
    assert sorted(project.execution_log) == EXPECTED_LOG


def test_version_2_rows_run(enable_store):
    data.create_catalog(enable_store())
    StoredJob.objects.bulk_create(StoredJob(**row) for row in load_fixture("store_payload_2.json"))
    run_stored_jobs()
    expected_values = samples.build_sample_values()
    expected_values |= {"delayed": data.INSTANCE_LOADERS["annotated"](), "options": None}
    assert {label: call[0] for label, call in samples.calls.items()} == {
        label: describe_value(value) for label, value in expected_values.items()
    }
    assert samples.calls["options"][1:] == (
        ("it", 7, 2),
        ("fr", "Asia/Tokyo", "eu", {"request_id": 7}),
    )


@pytest.mark.slow
def test_current_rows_give_the_same_result(project, database_settings):
    use_store(project, database_settings, **SETTINGS)
    persist_jobs_and_exit(project, ENQUEUE_SAMPLE)
    project.query("UPDATE project_row SET label = 'renamed'")
    run_burst_worker(project)
    assert sorted(project.execution_log) == EXPECTED_LOG

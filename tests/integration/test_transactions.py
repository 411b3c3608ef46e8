import gc
import threading
from contextlib import contextmanager, suppress

import pytest
from asgiref.sync import async_to_sync
from django.db import IntegrityError, connection, transaction
from django.db.models.signals import post_save
from django.http import HttpResponse
from django.urls import path

import ordoq_django as ordoq
from tests.project.models import Row
from tests.support import TEST_TIMEOUT, call_function, do_nothing, raise_error, wait_until

pytestmark = pytest.mark.usefixtures("database")


@contextmanager
def roll_back_on_exit(using=None):
    with transaction.atomic(using):
        yield
        transaction.set_rollback(True, using)


def create_row(request, label):
    Row.objects.create(label=label)
    return raise_error() if label == "failing" else HttpResponse()


urlpatterns = [path("<label>", create_row)]


def test_job_under_atomic_requests_runs_only_after_commit(client, settings):
    settings.ROOT_URLCONF = __name__
    connection.settings_dict["ATOMIC_REQUESTS"] = True
    jobs = []

    def enqueue_row_lookup(instance, **kwargs):
        jobs.append(call_function.enqueue(lambda: Row.objects.get(pk=instance.pk).label))
        assert jobs[-1].state == "uncommitted"

    post_save.connect(enqueue_row_lookup, Row)
    client.get("/committed")
    with pytest.raises(ValueError, match="boom"):
        client.get("/failing")
    post_save.disconnect(enqueue_row_lookup, Row)
    assert jobs[0].result(TEST_TIMEOUT) == "committed"
    assert (jobs[1].state, jobs[1].attempts) == ("cancelled", 0)


def test_rejection_raises_before_commit_and_rolls_back_transaction(settings):
    settings.ORDOQ_MAX_QUEUED = 1
    call_function.using(delay=60).enqueue(do_nothing)
    Row.objects.create(label="new")
    with pytest.raises(ordoq.Overloaded), transaction.atomic():
        Row.objects.update(label="notified")
        call_function.enqueue(do_nothing)
    assert Row.objects.get().label == "new"


def test_capacity_and_name_are_reserved_at_enqueue_and_released_on_rollback(settings):
    settings.ORDOQ_MAX_QUEUED = 1
    named_task = call_function.using(name="n", wait=TEST_TIMEOUT * 10)
    for _ in range(50):
        with roll_back_on_exit():
            named_task.enqueue(do_nothing)
            with pytest.raises(ordoq.DuplicateName):
                named_task.enqueue(do_nothing)
            with pytest.raises(ordoq.Overloaded):  # Only this thread could free capacity.
                named_task.using(name=None).enqueue(do_nothing)
    assert (ordoq.stats().queued, ordoq.stats().cancelled) == (0, 50)


def test_rollback_logs_cancellation_without_polling(log):
    with roll_back_on_exit():
        call_function.enqueue(do_nothing)
    assert log.get_single_record("task.cancelled").reason == "its transaction was rolled back"


def test_savepoint_rollback_cancels_only_its_jobs():
    with transaction.atomic():
        before = call_function.enqueue(do_nothing)
        with roll_back_on_exit(), transaction.atomic():
            inside = call_function.enqueue(do_nothing)
        with transaction.atomic():
            after = call_function.enqueue(do_nothing)
        assert [job.state for job in (inside, after)] == ["cancelled", "uncommitted"]
    assert before.result(TEST_TIMEOUT) is after.result(TEST_TIMEOUT) is None


@pytest.mark.parametrize("outer", [transaction.atomic, roll_back_on_exit])
@pytest.mark.parametrize("inner", [transaction.atomic, roll_back_on_exit])
def test_job_waits_for_commit_on_every_database(outer, inner):
    with outer("default"):
        with inner("other"):
            job = call_function.enqueue(do_nothing)
        assert job.state == ("cancelled" if inner is roll_back_on_exit else "uncommitted")
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert job.state == ("cancelled" if roll_back_on_exit in (outer, inner) else "succeeded")


def test_on_commit_option_disables_wait_or_selects_database():
    with roll_back_on_exit("default"):
        call_function.using(on_commit=False).enqueue(do_nothing).result(TEST_TIMEOUT)
        with transaction.atomic("other"):
            job = call_function.using(on_commit="other").enqueue(do_nothing)
            assert job.state == "uncommitted"
        job.result(TEST_TIMEOUT)


def test_job_runs_when_earlier_commit_hook_raises():
    with pytest.raises(ValueError, match="boom") as raised, transaction.atomic():
        transaction.on_commit(raise_error)
        job = call_function.enqueue(int, "7")
    assert raised.traceback
    assert job.result(TEST_TIMEOUT) == 7


def test_failed_commit_cancels_job():
    with connection.cursor() as cursor:
        cursor.execute(
            "CREATE TABLE child (id int REFERENCES project_row DEFERRABLE INITIALLY DEFERRED)"
        )
        with pytest.raises(IntegrityError), transaction.atomic():
            cursor.execute("INSERT INTO child VALUES (404)")
            job = call_function.enqueue(do_nothing)
    assert job.state == "cancelled"


def test_commit_succeeds_after_cancel_gate_close_or_drain():
    with transaction.atomic():
        cancelled, gated = call_function.enqueue(do_nothing), call_function.enqueue(do_nothing)
        cancelled.cancel()
        ordoq.close_gate("down")
    assert (cancelled.state, gated.state) == ("cancelled", "queued")
    ordoq.open_gate()
    with transaction.atomic():
        dropped = call_function.enqueue(do_nothing)
        ordoq.drain(TEST_TIMEOUT * 10)  # The drain must not wait for this transaction.
    assert dropped.state == "dropped"


def test_drain_waits_for_commit_in_other_thread(blocker):
    jobs = []

    def enqueue_in_transaction():
        with transaction.atomic():
            jobs.append(call_function.enqueue(do_nothing))
            blocker()
        connection.close()

    thread = threading.Thread(target=enqueue_in_transaction)
    thread.start()
    blocker.wait()
    call_function.enqueue(
        lambda: wait_until(lambda: ordoq.state() == "closed") and blocker.release()
    )
    ordoq.drain()
    thread.join()
    assert jobs[0].state == "succeeded"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_thread_exit_in_transaction_cancels_its_jobs():
    def leave_transaction_open():
        transaction.atomic().__enter__()
        call_function.enqueue(do_nothing)

    thread = threading.Thread(target=leave_transaction_open)
    thread.start()
    thread.join()
    wait_until(lambda: gc.collect() >= 0 and ordoq.stats().cancelled)


async def await_job(job):
    await job


@pytest.mark.parametrize(
    "wait", [ordoq.Job.result, async_to_sync(await_job), lambda job: ordoq.wait_idle()]
)
def test_waiting_for_job_inside_its_transaction_raises(wait):
    with transaction.atomic(), pytest.raises(ordoq.InvalidJob, match="on_commit=False"):
        wait(call_function.enqueue(do_nothing))


def test_enqueue_with_autocommit_off_raises_with_fix():
    transaction.set_autocommit(False)
    for block in (suppress, transaction.atomic):
        with block(), pytest.raises(ordoq.InvalidJob, match="on_commit=False"):
            call_function.enqueue(do_nothing)
    call_function.using(on_commit=False).enqueue(do_nothing).result(TEST_TIMEOUT)


def test_aenqueue_uses_transaction_of_sync_caller():
    with roll_back_on_exit():
        job = async_to_sync(call_function.aenqueue)(do_nothing)
    assert job.state == "cancelled"


def test_manual_savepoint_rollback_cancels_its_jobs():
    with transaction.atomic():
        before = call_function.enqueue(do_nothing)
        savepoint = connection.savepoint()
        inside = call_function.enqueue(do_nothing)
        transaction.savepoint_rollback(savepoint)
        after = call_function.enqueue(do_nothing)
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert [job.state for job in (before, inside, after)] == ["succeeded", "cancelled", "succeeded"]


def test_earlier_commit_hook_can_wait_for_job():
    results = []
    with transaction.atomic():
        transaction.on_commit(lambda: results.append(job.result(TEST_TIMEOUT)))
        job = call_function.enqueue(int, "7")
    assert results == [7]


def test_savepoint_rollback_with_reused_id_cancels_only_its_jobs():
    with transaction.atomic():
        with transaction.atomic():
            committed_job = call_function.enqueue(do_nothing)
        transaction.clean_savepoints()
        with roll_back_on_exit():
            rolled_back_job = call_function.enqueue(do_nothing)
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert (committed_job.state, rolled_back_job.state) == ("succeeded", "cancelled")

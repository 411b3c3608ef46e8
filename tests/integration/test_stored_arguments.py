"""A job's arguments are the same from memory and after a round trip through the store."""

import json
import threading
from unittest import mock

import hypothesis
import pytest
from django.contrib.contenttypes.models import ContentType
from django.db import OperationalError, connection, transaction
from django.db.models import F, Model, Prefetch
from django.db.models.signals import post_delete, pre_delete
from django.test.utils import CaptureQueriesContext
from hypothesis import strategies as st

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from ordoq_django.checks import check_stored_jobs
from ordoq_django.execution.arguments import check_arguments
from ordoq_django.lifecycle import current
from ordoq_django.models import StoredJob
from ordoq_django.serialization import references
from ordoq_django.testing import hold_jobs
from tests.catalog import data, values
from tests.catalog.models import Book, Product, StockLevel, Tag, Vendor
from tests.support import TEST_TIMEOUT, call_function, wait_until
from tests.support.store import replace_process, run_stored_jobs

received = []
hook_calls = []


def record_failure(error, *args, **kwargs):
    hook_calls.append((error, *args))


@ordoq_task(on_failure=record_failure)
def receive(value, **kwargs):
    received.append((value, kwargs) if kwargs else value)


@ordoq_task
async def receive_vendor_name(product):
    received.append((product.status, product.vendor.name))


@ordoq_task(on_failure=record_failure)
def mutate_and_fail(invoice):
    invoice.summary.append("changed")
    raise ValueError


@ordoq_task(retry=1)
def publish(product):
    received.append((product.status, [*product.details["colors"]]))
    product.status = "live"
    product.save(update_fields=["status"])
    product.details["colors"].append("unsaved")
    while len(received) == 1:
        ordoq.sleep(0.01)


@pytest.fixture(autouse=True)
def clear_calls():
    received.clear()
    hook_calls.clear()
    yield
    ContentType.objects.clear_cache()


@pytest.fixture
def product(enable_store):
    return data.create_catalog(enable_store())


def store_job(task, *args, **kwargs):
    replace_process()
    ordoq.pause()
    task.enqueue(*args, **kwargs)
    replace_process()


def pass_through_store(value):
    store_job(receive, value)
    run_stored_jobs()
    return received.pop()


@st.composite
def draw_instance(draw):
    instance = data.INSTANCE_LOADERS[draw(st.sampled_from(sorted(data.INSTANCE_LOADERS)))]()
    if isinstance(instance, Product):
        for name in draw(st.sets(st.sampled_from(sorted(data.FIELD_VALUES)))):
            setattr(instance, name, draw(data.FIELD_VALUES[name]))
    if draw(st.booleans()):
        instance._extra = draw(values.build_values())
    return instance


def test_nested_values_and_instances_equal_those_in_memory(enable_store, database_settings):
    data.create_catalog(enable_store(database_settings))
    strategy = values.build_values(values.scalar_values | draw_instance())

    @hypothesis.settings(max_examples=20, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(strategy, draw_instance(), st.lists(values.build_values(), min_size=5))
    def check_round_trip(value, instance, others):
        expected = values.describe_value((value, {"instance": instance, "others": others}))
        store_job(receive, value, instance=instance, others=others)
        run_stored_jobs()
        assert values.describe_value(received.pop()) == expected

    check_round_trip()


def test_each_way_of_loading_an_instance_survives_with_each_field_changed(
    enable_store, database_settings
):
    data.create_catalog(enable_store(database_settings))
    instances = [load() for load in data.INSTANCE_LOADERS.values()]
    for name, strategy in data.FIELD_VALUES.items():
        instances.append(instance := data.fetch_product())
        setattr(instance, name, hypothesis.find(strategy, lambda value: True))
    assert values.describe_value(pass_through_store(instances)) == values.describe_value(instances)


def test_filtered_prefetch_applies_to_further_queries_and_omits_deleted_members(product):
    product.tags.add(Tag.objects.create(code="old"))
    store_job(receive, data.INSTANCE_LOADERS["filtered prefetch"]())
    Tag.objects.filter(code="old").delete()
    run_stored_jobs()
    assert [tag.code for tag in received[0].tags.all()] == ["new"]
    assert list(received[0].tags.values_list("code", flat=True)) == ["new"]


def test_async_task_reads_selected_relation_without_query(product):
    store_job(receive_vendor_name, data.fetch_product(Product.objects.select_related("vendor")))
    run_stored_jobs()
    assert received == [("draft", "Acme")]


def test_payload_has_only_values_that_differ_from_row(product):
    product.title, product._password = "Unsaved", "raw password"
    store_job(receive, product)
    assert json.loads(StoredJob.objects.get().payload)["instances"] == [
        {"row": ["catalog.product", str(product.pk)], "attributes": {"title": "Unsaved"}}
    ]
    Product.objects.update(stock=9, title="Saved")
    run_stored_jobs()
    assert (received[0].title, received[0].stock) == ("Unsaved", 9)


@pytest.mark.parametrize("details", [{"flags": [True, 0]}, {"flags": [1, False]}])
def test_unsaved_change_between_number_and_boolean_in_json_is_kept(product, details):
    Product.objects.update(details={"flags": [1, 0]})
    product.details = details
    assert repr(pass_through_store(product).details) == repr(details)


def test_relation_is_dropped_if_foreign_key_has_changed(product):
    store_job(receive, data.fetch_product(Product.objects.select_related("vendor")))
    Product.objects.update(vendor=Vendor.objects.create(name="Other"))
    run_stored_jobs()
    assert received[0].vendor.name == "Other"


def test_retry_after_restart_sees_what_the_interrupted_attempt_saved(product):
    publish.enqueue(product)
    wait_until(lambda: StoredJob.objects.filter(state="running").exists())
    with pytest.raises(ordoq.DrainTimeout):
        ordoq.drain(0)
    current.discard_runtime()
    run_stored_jobs()
    assert received[1] == ("live", ["red"])


def test_rows_of_many_jobs_are_compared_in_one_query_for_each_model(product, settings):
    settings._ORDOQ_STORE_INTERVALS = {"persist_after": 3600}
    queryset = Product.objects.select_related("vendor").prefetch_related("tags")
    ordoq.pause()
    for _ in range(50):
        receive.enqueue({"product": data.fetch_product(queryset)})
    with mock.patch.object(references, "fetch_rows", wraps=references.fetch_rows) as fetch_rows:
        replace_process()
    assert (fetch_rows.call_count, StoredJob.objects.count()) == (3, 50)


def test_deletion_compares_no_instances_to_find_the_enqueued_one(product):
    def enqueue_job(instance, **kwargs):
        receive.enqueue(instance)

    Vendor.objects.bulk_create(Vendor(name="Unused") for _ in range(100))
    ordoq.pause()
    post_delete.connect(enqueue_job, Vendor)
    with mock.patch.object(Vendor, "__eq__", autospec=True, side_effect=Model.__eq__) as compare:
        Vendor.objects.filter(name="Unused").delete()
    assert post_delete.disconnect(enqueue_job, Vendor) and compare.call_count < 100


def test_query_on_prefetch_keeps_its_ordering(product):
    levels = Prefetch("stock_levels", StockLevel.objects.order_by("-quantity"))
    restored = pass_through_store(data.fetch_product(Product.objects.prefetch_related(levels)))
    assert restored.stock_levels.filter(quantity__gt=0).first().quantity == 2


def test_unsaved_expression_is_rejected_with_its_field(product):
    product.stock = F("stock") + 1
    with pytest.raises(ordoq.InvalidJob, match=r"CombinedExpression, in catalog\.Product\.stock"):
        receive.using(store="always").enqueue(product)


@pytest.mark.parametrize("signal", [pre_delete, post_delete])
@pytest.mark.parametrize("options", [{}, {"delay": 0.01}, {"store": "always"}])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_instance_enqueued_during_its_deletion_keeps_key_and_values(
    product, signal, options, is_restarted
):
    def enqueue_job(instance, **kwargs):
        receive.using(**options).enqueue(values.Invoice(instance))

    ordoq.pause()
    key = product.pk
    signal.connect(enqueue_job, Product)
    try:
        Book.objects.all().delete()
        product.delete()
    finally:
        signal.disconnect(enqueue_job, Product)
    replace_process() if is_restarted else ordoq.resume()
    run_stored_jobs(until=lambda: len(received) == 2)
    restored = {invoice.content.title: invoice.content for invoice in received}["Lamp"]
    assert (product.pk, restored.pk, restored.price) == (None, key, product.price)


@pytest.mark.parametrize("is_restarted", [False, True])
def test_instance_deleted_after_enqueue_keeps_its_key(product, is_restarted):
    key = product.pk
    ordoq.pause()
    with transaction.atomic():
        receive.enqueue([product])
        product.delete()
    replace_process() if is_restarted else ordoq.resume()
    run_stored_jobs(until=lambda: received)
    assert (received[0][0].pk, received[0][0].title) == (key, "Lamp")


def test_running_job_keeps_key_when_caller_deletes_instance(product, blocker):
    def read_key_later(instance, results):
        blocker()
        results.append((instance.pk, instance.title))

    key, results = product.pk, []
    with transaction.atomic():
        job = call_function.enqueue(read_key_later, product, results)
        product.title = "Changed before the commit"
    blocker.wait()
    product.delete()
    blocker.release()
    job.result(TEST_TIMEOUT)
    assert results == [(key, "Changed before the commit")]


def test_retry_gets_the_instance_of_the_previous_attempt(product):
    def fail_once(instance):
        received.append(instance)
        assert len(received) == 2

    call_function.using(retry=1).enqueue(fail_once, product).result(TEST_TIMEOUT)
    assert received[0] is received[1]


def test_eager_job_gets_the_very_instance(product, settings):
    settings.ORDOQ_EAGER = True
    receive.enqueue(product)
    assert received[0] is product


@pytest.mark.parametrize("wrap", [values.Invoice, lambda item: frozendict(key=item)])
def test_key_is_captured_inside_records_and_other_containers(product, wrap):
    assert check_arguments([wrap(product)], inspect_objects=False)[0] is product


@pytest.mark.parametrize("error", [OperationalError, ValueError])
def test_failed_comparison_stores_all_jobs_and_overwrites_no_deferred_field(
    product, monkeypatch, error
):
    instance = data.fetch_product(Product.objects.only("title"))
    instance.title = "Unsaved"
    with monkeypatch.context() as patch:
        patch.setattr(Product, "from_db", mock.Mock(side_effect=error))
        ordoq.pause()
        receive.enqueue(instance)
        receive.enqueue(7)
        replace_process()
    run_stored_jobs()
    received.remove(7)
    assert (received[0].title, received[0].stock) == ("Unsaved", 3)


@pytest.mark.slow
def test_locked_table_of_argument_does_not_block_store(enable_store, postgres):
    product = data.create_catalog(enable_store(postgres.create_database()))
    product.title = "Unsaved"
    ordoq.pause()
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("LOCK TABLE catalog_product")
        for count, value in enumerate((product, product, 7), 1):
            receive.using(on_commit=False).enqueue(value)
            wait_until(lambda count=count: StoredJob.objects.count() == count)
    replace_process()
    run_stored_jobs()
    received.remove(7)
    assert [instance.title for instance in received] == ["Unsaved"] * 2


def test_deferred_field_of_deleted_instance_gets_no_default(product):
    instance = data.fetch_product(Product.objects.only("title"))
    Product.objects.all().delete()
    assert "stock" in pass_through_store(instance).get_deferred_fields()


def test_falsy_instance_is_fetched_again(product, monkeypatch):
    monkeypatch.setattr(Product, "__len__", lambda self: 0, raising=False)
    store_job(receive, [product])
    Product.objects.update(status="live")
    run_stored_jobs()
    assert received[0][0].status == "live"


def test_set_of_instances_is_loaded_without_hashing_them(product, monkeypatch):
    monkeypatch.setattr(Product, "__hash__", lambda self: hash(self.title))
    store_job(receive, {product})
    with CaptureQueriesContext(connection) as queries:
        assert check_stored_jobs(["default"]) == []
    assert not any("catalog_product" in query["sql"] for query in queries)


def test_query_on_unfiltered_prefetch_sees_new_members(product):
    restored = pass_through_store(
        data.fetch_product(Product.objects.prefetch_related("tags", "stock_levels", "notes"))
    )
    Product.tags.through.objects.create(product=product, tag=Tag.objects.create(code="later"))
    product.stock_levels.create(counted_on="2021-01-01", quantity=5)
    assert (len(restored.tags.all()), restored.tags.filter(is_public=True).count()) == (2, 2)
    assert restored.stock_levels.filter(quantity=5).count() == 1


@pytest.fixture(params=["memory", "store", "no store", "held"])
def run_delayed_job(request, product, settings):
    """Return a function that enqueues a delayed job, calls `change_rows`, and then runs the job."""

    def run_job(task, argument, change_rows):
        if request.param == "held":
            with hold_jobs() as jobs:
                task.using(delay=60).enqueue(argument)
                change_rows()
                try:
                    jobs.run_all()
                except Product.DoesNotExist:
                    assert hook_calls
            return
        settings.ORDOQ_STORE = request.param != "no store" and "default"
        current.discard_runtime()
        ordoq.pause()
        task.using(delay=0.01).enqueue(argument)
        if request.param == "store":
            replace_process()
        change_rows()
        ordoq.resume()
        if request.param == "store":
            run_stored_jobs(until=lambda: received or hook_calls)
        assert ordoq.wait_idle(TEST_TIMEOUT)

    return run_job


def test_delayed_job_gets_current_field_values(run_delayed_job):
    product = data.INSTANCE_LOADERS["annotated"]()
    assert (product.is_live, product.vendor.name) == (False, "Acme")
    product._perm_cache = {"revoked"}

    def change_rows():
        Product.objects.update(status="live")
        Vendor.objects.update(name="Renamed")

    run_delayed_job(receive, {"product": product}, change_rows)
    restored = received[0]["product"]
    assert (restored.is_live, restored.vendor.name, restored.n) == (True, "Renamed", 2)
    assert product.status == "draft" and not hasattr(restored, "_perm_cache")


def test_delayed_job_gets_current_row_beside_unstorable_value(product):
    with hold_jobs() as jobs:
        receive.using(delay=60).enqueue({"product": product, "lock": (lock := threading.Lock())})
        Product.objects.update(status="live")
        jobs.run_all()
    assert (received[0]["product"].status, received[0]["lock"]) == ("live", lock)


def test_delayed_async_job_gets_current_field_values(run_delayed_job):
    product = data.fetch_product(Product.objects.select_related("vendor"))
    run_delayed_job(receive_vendor_name, product, lambda: Product.objects.update(status="live"))
    assert received == [("live", "Acme")]


def test_delayed_job_of_deleted_row_fails_and_calls_hook_with_key(run_delayed_job, product):
    run_delayed_job(receive, product, Product.objects.all().delete)
    ((error, restored),) = hook_calls
    assert (type(error), restored.pk, received) == (Product.DoesNotExist, product.pk, [])


def test_stored_job_of_deleted_row_fails_and_calls_hook_with_key(product):
    store_job(receive, product)
    Product.objects.all().delete()
    run_stored_jobs()
    ((error, restored),) = hook_calls
    assert (str(error), restored.pk) == (
        f"The job's catalog.Product with the primary key {product.pk} has been deleted.",
        product.pk,
    )


def test_held_delayed_job_gets_decoded_copies_and_unstorable_arguments_unchanged():
    items, lock = [1], threading.Lock()
    with hold_jobs() as jobs:
        receive.using(delay=60).enqueue(items, lock=lock)
        jobs.run_all()
    assert received == [([1], {"lock": lock})] and received[0][0] is not items


@pytest.mark.parametrize("mode", ["eager", "auto", "always", "restarted"])
def test_failure_hook_gets_original_arguments_with_all_attributes(product, settings, mode):
    settings.ORDOQ_EAGER = mode == "eager"
    task = mutate_and_fail.using(store="always" if mode == "always" else "auto")
    if mode == "restarted":
        store_job(task, values.Invoice(1))
        run_stored_jobs()
    else:
        task.enqueue(values.Invoice(1))
    wait_until(lambda: hook_calls)
    assert hook_calls[0][1].summary == [1]

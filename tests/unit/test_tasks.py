"""A task behaves like the function that it wraps."""

import contextlib
import copy
import functools
import inspect
import pickle
from unittest import mock

import pytest

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from ordoq_django.testing import hold_jobs
from tests.support import TEST_TIMEOUT, call_function


class Shop:
    @ordoq_task
    def echo_from_instance(self, n):
        return self, n

    @ordoq_task
    @classmethod
    def wrap_classmethod(cls, n):
        return cls, n

    @classmethod
    @ordoq_task(priority="high")
    def wrap_in_classmethod(cls, n):
        return cls, n

    @ordoq_task
    @staticmethod
    def wrap_staticmethod(n):
        return None, n

    @staticmethod
    @ordoq_task
    def wrap_in_staticmethod(n):
        return None, n

    def __eq__(self, other):
        return type(other) is type(self)


class ShopSubclass(Shop):
    pass


@pytest.mark.parametrize(
    "owner",
    [Shop, ShopSubclass, Shop(), ShopSubclass()],
    ids=["class", "subclass", "instance", "subclass instance"],
)
@pytest.mark.parametrize(
    "name", ["wrap_classmethod", "wrap_in_classmethod", "wrap_staticmethod", "wrap_in_staticmethod"]
)
def test_class_and_static_method_tasks_bind_like_direct_calls(owner, name):
    expected_class = None if "static" in name else owner if isinstance(owner, type) else type(owner)
    task = getattr(owner, name)
    assert task(1) == task.enqueue(1).result(TEST_TIMEOUT) == (expected_class, 1)
    assert task.using(name="n").enqueue(n=1).result(TEST_TIMEOUT) == (expected_class, 1)
    assert (task.path, str(inspect.signature(task))) == (f"{__name__}.Shop.{name}", "(n)")


def test_method_decoration_adds_no_class_attributes():
    assert not [name for name in vars(Shop) if "ordoq" in name]
    assert Shop.wrap_in_classmethod.enqueue(1).priority is ordoq.Priority.HIGH


def test_bound_tasks_compare_and_match_by_instance(ordoq):
    first, second = Shop(), ShopSubclass()
    assert first.echo_from_instance == first.echo_from_instance != second.echo_from_instance
    job = first.echo_from_instance.enqueue(1)
    assert (
        ordoq.assert_enqueued(first.echo_from_instance, 1)
        == ordoq.assert_enqueued(Shop.echo_from_instance, n=1)
        == job
    )
    ordoq.assert_not_enqueued(second.echo_from_instance)


def add_numbers(a, b):
    return a + b


increment = ordoq_task(functools.partial(add_numbers, 1))


def test_partial_task_uses_path_of_wrapped_function():
    assert (increment.path, increment.enqueue(2).result(TEST_TIMEOUT)) == (
        f"{__name__}.add_numbers",
        3,
    )


def test_task_pickles_and_copies_like_function():
    def round_trip_pickle(task):
        return pickle.loads(pickle.dumps(task))

    assert round_trip_pickle(call_function) is copy.deepcopy(call_function) is call_function
    job = round_trip_pickle(call_function.using(priority="high", name="n")).enqueue(int, "7")
    assert (job.result(TEST_TIMEOUT), job.name, job.timeout) == (7, "n", 15)
    assert round_trip_pickle(increment)(2) == 3
    assert round_trip_pickle(ShopSubclass.wrap_in_classmethod)(1) == (ShopSubclass, 1)
    assert round_trip_pickle(ShopSubclass().echo_from_instance).enqueue(1).result(TEST_TIMEOUT) == (
        ShopSubclass(),
        1,
    )


def test_task_preserves_function_attributes_and_coroutine_flag():
    async def do_nothing():
        pass

    do_nothing.alters_data = True
    assert ordoq_task(do_nothing).alters_data
    assert inspect.iscoroutinefunction(ordoq_task(do_nothing)) and not inspect.iscoroutinefunction(
        call_function
    )


def yield_once():
    yield


async def yield_once_async():
    yield


async def return_generator():
    return yield_once()


@pytest.mark.parametrize(
    "func",
    [
        yield_once,
        yield_once_async,
        return_generator,
        contextlib.contextmanager(yield_once),
        contextlib.asynccontextmanager(yield_once_async),
    ],
)
def test_job_returning_unstarted_generator_fails(func):
    with pytest.raises(ordoq.InvalidJob, match="has not run"):
        call_function.enqueue(func).result(TEST_TIMEOUT)


def test_coroutine_returned_by_async_task_is_awaited():
    async def return_value():
        return 7

    async def return_coroutine():
        return return_value()

    assert call_function.enqueue(return_coroutine).result(TEST_TIMEOUT) == 7
    assert list(call_function.enqueue(lambda: (n for n in (1, 2))).result(TEST_TIMEOUT)) == [1, 2]


@pytest.mark.parametrize(
    "get_task", [lambda: Shop.wrap_classmethod, lambda: Shop().echo_from_instance]
)
def test_method_task_enqueue_can_be_mocked(get_task):
    with mock.patch.object(get_task(), "enqueue") as enqueue:
        get_task().enqueue(1)
    enqueue.assert_called_once_with(1)
    assert get_task().enqueue(1).result(TEST_TIMEOUT)[1] == 1


def test_annotation_with_undefined_name_is_not_evaluated():
    class Mailer:
        @ordoq_task
        def send_mail(self, user: OnlyImportedForTypeChecking):  # noqa: F821
            return user

    mailer = Mailer()
    with hold_jobs() as jobs:
        job = mailer.send_mail.enqueue("ada")
        jobs.assert_enqueued(mailer.send_mail, user="ada")
        jobs.run()
    assert job.result() == "ada"
    assert list(inspect.signature(mailer.send_mail).parameters) == ["user"]

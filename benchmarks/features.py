"""Each option through `using()`, on PostgreSQL: microseconds a job, from its enqueue to its end."""

import ordoq_django as ordoq
from ordoq_django import Retry, ordoq_task

from . import contenders
from .paths import NULL_LOGGING, do_nothing, make_batch, time_batches
from .real import set_up_on_postgres


@ordoq_task
def defer_once(index):
    if ordoq.current_job().attempts == 1:
        raise Retry(after=0)


@ordoq_task
async def run_async_query(index):
    from django.contrib.contenttypes.models import ContentType

    await ContentType.objects.filter(pk=index).aexists()


@ordoq_task
async def do_nothing_async(index):
    pass


def ignore_failure(error, index):
    pass


@ordoq_task(on_failure=ignore_failure)
def raise_error(index):
    raise ValueError(index)


def make_batch_with_options(task, **options):
    return make_batch(lambda index: task.using(**options).enqueue(index))


def enqueue_replacing(size):
    make_batch_with_options(do_nothing, name="one", on_duplicate="replace", delay=60)(size)
    ordoq.cancel("one")


def enqueue_ignored(size):
    make_batch_with_options(do_nothing, name="one", on_duplicate="ignore", delay=60)(size)
    ordoq.cancel("one")


BATCHES = {
    "retry, backoff and timeout": make_batch_with_options(
        do_nothing, retry=3, backoff="2s", timeout=9
    ),
    "retry_on": make_batch_with_options(do_nothing, retry_on=(OSError, KeyError)),
    "one Retry": make_batch(defer_once.enqueue),
    "failing, kept, with on_failure": make_batch(raise_error.enqueue),
    "ignored": enqueue_ignored,
    "replaced": enqueue_replacing,
    "replacing, and run": make_batch(
        lambda index: do_nothing.using(name=f"{index}", on_duplicate="replace").enqueue(index)
    ),
    "under a rate": make_batch_with_options(do_nothing, preset="limited"),
    "always stored": make_batch_with_options(do_nothing, store="always"),
    "always stored, async": make_batch_with_options(do_nothing_async, store="always"),
    "async, one query": make_batch(run_async_query.enqueue),
}


def measure_features(contender, scale):
    size = max(int({"40 jobs": 40, "2,000 jobs": 2000 * scale}[contender]), 8)
    presets = {"limited": {"rate": "100000/s"}}
    set_up_on_postgres(
        lambda workers: contenders.set_up_ordoq(
            workers, ORDOQ_PRESETS=presets, LOGGING=NULL_LOGGING
        )
    )
    figures, repeats = {}, max(int(200 * scale) // size, 1)
    for name, run in BATCHES.items():
        time_batches(figures, name, run, size, repeats)
    return figures

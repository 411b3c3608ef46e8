"""The jobs that `store_payload_2.json` pins."""

import collections
import contextvars
import datetime
import decimal
import pathlib
import uuid
import zoneinfo

import structlog
from django.utils import timezone, translation
from django.utils.functional import lazystr
from django.utils.safestring import mark_safe

import ordoq_django as ordoq
from tests.catalog import data, values
from tests.catalog.models import Product, Size, Vendor

region = contextvars.ContextVar("region", default=None)
calls = {}


@ordoq.ordoq_task(aliases=["tests.catalog.samples.old_name"])
def record_call(label, value):
    job = ordoq.current_job()
    locale = translation.get_language(), timezone.get_current_timezone_name()
    context = (*locale, region.get(), structlog.contextvars.get_contextvars())
    calls[label] = values.describe_value(value), (job.name, job.timeout, job.retries_left), context


def build_sample_values():
    product = data.fetch_product()
    product.title, product.size, product.score = "Unsaved", Size("XL"), 0.5
    tokyo = zoneinfo.ZoneInfo("Asia/Tokyo")
    return {
        "scalars": [
            *(None, True, 1.5, "\0", 7**99, b"\0", bytearray(b"a"), uuid.UUID(int=7), Product),
            *(decimal.Decimal("1.50"), pathlib.Path("a/b"), mark_safe("<b>"), lazystr("<i>")),
            *(mark_safe(lazystr("<b>")), tokyo, datetime.UTC, datetime.timedelta(1, 2, 3)),
            *(datetime.datetime(2020, 1, 2, tzinfo=tokyo), datetime.time(1), datetime.date.max),
        ],
        "containers": [
            *((1,), {2}, frozenset({3}), {"a": 1}, {1: 2}, frozendict(a=1)),
            *(collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1])),
            *(collections.Counter("aab"), collections.deque([1], 5)),
        ],
        "classes": [
            *(values.Channel.PAIR, ordoq.Priority.LOW, values.Invoice(1), values.Line(2)),
            *(values.Parcel(3), values.build_address(4), values.FrozenInvoice(5)),
        ],
        "changed instance": product,
        "unsaved instance": Vendor(id=uuid.UUID(int=9), name="New"),
        **{
            name: data.INSTANCE_LOADERS[name]()
            for name in ("child", "filtered prefetch", "composite key", "generic foreign key")
        },
    }


def enqueue_samples():
    for label, value in build_sample_values().items():
        record_call.enqueue(label, value=value)
    record_call.using(delay=60).enqueue("delayed", data.INSTANCE_LOADERS["annotated"]())
    region.set("eu")
    structlog.contextvars.bind_contextvars(request_id=7)
    options = {"timeout": 7, "retry": 2, "backoff": 1, "retry_on": ordoq.JobTimedOut}
    with translation.override("fr"), timezone.override("Asia/Tokyo"):
        record_call.using(name="it", priority="low", preset="default", **options).enqueue(
            "options", None
        )

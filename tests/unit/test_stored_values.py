import collections
import dataclasses
import datetime
import functools
import json
import sys
import threading
import tracemalloc

import pydantic
import pytest
from django.utils.functional import SimpleLazyObject
from hypothesis import given

from ordoq_django.core.errors import SerializationError
from ordoq_django.serialization import codec, imports
from ordoq_django.serialization.originals import copy_arguments
from ordoq_django.serialization.validation import NotLoadableError
from tests import fuzz
from tests.catalog import values
from tests.catalog.values import build_values, describe_value
from tests.project.models import Row
from tests.support import raise_error


@dataclasses.dataclass
class Report:
    title: str

    @functools.cached_property
    def lock(self):
        return threading.Lock()


@dataclasses.dataclass
class ReportError(Exception):
    code: int


@dataclasses.dataclass
class Draft:
    reviewer: str = dataclasses.field(init=False)


class Page[T](pydantic.BaseModel):
    item: T


def round_trip_value(value):
    return codec.load(json.loads(json.dumps(codec.dump(value))), lazily=False)


@given(build_values())
def test_value_round_trips_with_equal_types_and_attributes(value):
    assert describe_value(round_trip_value(value)) == describe_value(value)


@given(build_values())
def test_copy_of_arguments_has_equal_types_and_attributes(value):
    assert describe_value(copy_arguments(((value,), {}))[0][0]) == describe_value(value)


@pytest.mark.parametrize(
    "wrap",
    [values.Invoice, values.Line, values.Parcel, values.build_address, values.FrozenInvoice],
)
def test_copy_of_arguments_shares_no_nested_list(wrap):
    nested = collections.OrderedDict(key=frozendict(key=collections.deque([items := []])))
    ((duplicate,), _) = copy_arguments(((wrap(nested),), {}))
    items.append("changed")
    assert duplicate.content["key"]["key"][0] == []


@pytest.mark.parametrize(
    "value",
    [
        *(Row(), Row.objects.all, [SimpleLazyObject(raise_error)], iter([]), Report),
        *(ReportError(1), collections.defaultdict(lambda: 1), values.Invoice(threading.Lock())),
        dataclasses.make_dataclass("Unnamed", [])(),
    ],
)
def test_unserializable_value_raises(value):
    with pytest.raises(SerializationError):
        codec.dump([value])


def test_unserializable_cached_property_is_computed_again():
    report = Report("title")
    assert report.lock and vars(round_trip_value(report)) == {"title": "title"}


def test_datetime_whose_custom_zone_has_no_fixed_offset_raises():
    class SeasonalZone(datetime.tzinfo):
        def utcoffset(self, value):
            return value and datetime.timedelta(hours=1)

    with pytest.raises(SerializationError, match="SeasonalZone"):
        codec.dump(datetime.datetime(2020, 1, 2, tzinfo=SeasonalZone()))


def test_generic_pydantic_model_with_parsed_datetime_round_trips():
    page = Page[datetime.datetime](item="2026-01-01T00:00:00+02:00")
    assert round_trip_value(page) == page


def test_unassigned_field_is_kept_apart_from_added_field():
    assert not hasattr(round_trip_value(Draft()), "reviewer")
    with pytest.raises(NotLoadableError, match="lacks the field 'reviewer'"):
        codec.load({"type": "dataclass", "value": [f"{__name__}:Draft", {}]})


@pytest.mark.parametrize(
    ("tag", "name", "expected"),
    [
        ("dataclass", "Invoice", {"currency": "EUR"}),
        ("namedtuple", "Line", {"quantity": 1}),
        ("attrs", "Parcel", {"_route": ()}),
        ("pydantic", "Address", {"country": "FR", "_lookup_count": 0}),
    ],
)
def test_added_field_gets_its_default_and_removed_field_is_accepted(tag, name, expected):
    attributes = {"content": 1, "removed": 2}
    if tag == "pydantic":
        attributes["__pydantic_fields_set__"] = codec.dump({"content"})
    record = codec.load({"type": tag, "value": [f"{values.__name__}:{name}", attributes]})
    assert {name: getattr(record, name) for name in expected} == expected


def test_class_can_change_between_pydantic_and_dataclass():
    text = json.dumps(codec.dump([values.Address(content=1), values.Invoice(2)]))
    swapped = text.replace("Address", "?").replace("Invoice", "Address").replace("?", "Invoice")
    invoice, address = codec.load(json.loads(swapped))
    assert (invoice.content, address.model_dump()["content"]) == (1, 2)


def nest_lists(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


def test_depth_is_limited_when_writing_but_not_when_reading():
    assert round_trip_value(nest_lists(codec.MAX_DEPTH)) == nest_lists(codec.MAX_DEPTH)
    with pytest.raises(SerializationError, match="100 levels"):
        codec.dump(nest_lists(codec.MAX_DEPTH + 1))
    assert codec.load(nest_lists(700)) == nest_lists(700)  # An earlier release could write this.


@pytest.mark.parametrize(
    "build_value",
    [
        lambda: bytes(30_000_000),
        lambda: [0] * 15_000_000,
        lambda: ["x" * 1_000_000] * 10_000,
        lambda: functools.reduce(lambda inner, _: (inner, inner), range(60), "x" * 100_000),
    ],
)
def test_oversized_value_is_rejected_without_being_encoded(build_value):
    value = build_value()
    tracemalloc.start()
    try:
        with pytest.raises(SerializationError, match="25 MB"):
            codec.dump(value)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_value_just_below_size_limit_is_encoded():
    value = [["x" * 1000] * 100] * 260
    assert len(json.dumps(codec.dump(value), separators=(",", ":"))) > 0.99 * codec.MAX_BYTES


@pytest.mark.parametrize("type_tag", ["enum", "dataclass"])
@pytest.mark.parametrize("path", ["threading:Thread", "subprocess:Popen", "os:system", "this:s"])
def test_load_builds_no_other_class_and_imports_no_standard_module(type_tag, path):
    value = {} if type_tag == "dataclass" else 1
    with pytest.raises(NotLoadableError):
        codec.load({"type": type_tag, "value": [path, value]})
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "path", ["pip.__main__.main", "json.__loader__", "django.conf:settings.DEBUG", "pip.main", ""]
)
def test_path_resolves_only_through_modules_and_classes_in_use(path):
    with pytest.raises(NotLoadableError):
        imports.resolve_path(path)
    assert "pip" not in sys.modules


def test_request_copy_round_trips_with_host_and_without_secrets(rf, settings):
    settings.ALLOWED_HOSTS = ["*"]
    request = rf.get("/a?token=secret", secure=True, HTTP_HOST="blue.test", HTTP_COOKIE="secret")
    request.ordoq_is_a_copy = True
    assert round_trip_value(request).build_absolute_uri("b") == "https://blue.test/b"
    assert "secret" not in json.dumps(codec.dump(request))


def test_seeded_fuzz_run_finds_no_fault():
    assert "No fault" in fuzz.run_in_subprocess("--cases", "5000", "--seed", "1")

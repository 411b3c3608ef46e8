"""Classes of each storable kind, Hypothesis strategies for values, and a deep comparison."""

import collections
import dataclasses
import datetime
import enum
import functools
import pathlib
import typing
import zoneinfo

import attrs
import pydantic
from django.db.models import Model
from django.db.models.fields.files import FieldFile
from django.utils.functional import Promise, lazystr
from django.utils.html import conditional_escape
from django.utils.safestring import mark_safe
from hypothesis import strategies as st

from ordoq_django import Priority
from tests.catalog.models import Product


class Channel(enum.Enum):
    MAIL = "mail"
    PAIR = (1, 2)


class Permission(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Invoice:
    content: object
    currency: str = "EUR"

    def __post_init__(self):
        self.summary = [self.content]


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenInvoice:
    content: object


class Line(typing.NamedTuple):
    content: object
    quantity: int = 1


@attrs.frozen(cache_hash=True)
class Parcel:
    content: object
    _route: tuple = attrs.Factory(tuple)


class Address(pydantic.BaseModel, extra="allow"):
    content: typing.Any
    country: str = "FR"
    _lookup_count: int = 0


@pydantic.dataclasses.dataclass
class Coupon:
    content: typing.Any


def build_address(content):
    address = Address(content=content, floor=3)
    address._lookup_count = 2
    return address


zones = st.sampled_from(
    [datetime.UTC, datetime.timezone(datetime.timedelta(hours=-3)), zoneinfo.ZoneInfo("Asia/Tokyo")]
)
hashable_values = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.binary(), st.uuids()),
    *(st.text(st.characters()), st.decimals(allow_nan=False), st.dates(), st.timedeltas(), zones),
    *(st.datetimes(timezones=st.none() | zones), st.times()),
    st.sampled_from([*Channel, Permission.READ | Permission.WRITE, Priority.LOW, Product]),
    st.sampled_from([pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/a"), mark_safe("<b>")]),
    st.sampled_from(["type", "\0", "\ud800", 7**999]),
)
scalar_values = hashable_values | st.sampled_from(
    [lazystr("<i>"), mark_safe(lazystr("<b>")), float("nan"), bytearray(b"\xff")]
)


def build_containers(children):
    lists = st.lists(children, max_size=3)
    mappings = st.dictionaries(hashable_values, children, max_size=3)
    sets = st.sets(hashable_values, max_size=3)
    records = (Invoice, FrozenInvoice, Line, Parcel, build_address, Coupon)
    return st.one_of(
        *(lists, lists.map(tuple), sets, sets.map(frozenset)),
        lists.map(functools.partial(collections.deque, maxlen=5)),
        *(mappings, mappings.map(collections.OrderedDict), mappings.map(frozendict)),
        mappings.map(functools.partial(collections.defaultdict, list)),
        st.dictionaries(st.sampled_from(["type", "value", "x"]), children),
        st.lists(hashable_values, max_size=3).map(collections.Counter),
        *(children.map(record) for record in records),
    )


def build_values(leaves=scalar_values):
    return st.recursive(leaves, build_containers, max_leaves=8)


def describe_value(value, ancestors=()):
    """Return the types and attributes of `value` in a form that `==` can compare.

    This is written independently of the codec, and reads models through their public interface.
    """
    describe = functools.partial(describe_value, ancestors=(*ancestors, id(value)))
    if id(value) in ancestors:
        return "ancestor", ancestors.index(id(value))
    if isinstance(value, Promise):
        return "lazy", conditional_escape(value)
    if isinstance(value, Model):
        content = _describe_instance(value, describe)
    elif isinstance(value, FieldFile):
        content = value.name
    elif isinstance(value, pydantic.BaseModel):
        content = describe(value.__getstate__())
    elif attrs.has(type(value)):
        content = describe(attrs.asdict(value, recurse=False))
    elif dataclasses.is_dataclass(value):
        content = describe(getattr(value, "__dict__", None) or value.content)
    elif isinstance(value, collections.abc.Mapping):
        pairs = [(describe(key), describe(item)) for key, item in value.items()]
        content = pairs, getattr(value, "default_factory", None)
    elif isinstance(value, set | frozenset):
        content = sorted(repr(describe(item)) for item in value)
    elif isinstance(value, list | tuple | collections.deque):
        content = [*map(describe, value)], getattr(value, "maxlen", None)
    else:
        content = repr(value)
    return type(value), content


def _describe_instance(instance, describe):
    ignored_names = {"_state", "_prefetched_objects_cache", "_django_version"}
    names = vars(instance).keys() - ignored_names
    prefetched = getattr(instance, "_prefetched_objects_cache", {})
    return (
        instance._state.adding,
        instance._state.db,
        {name: describe(getattr(instance, name)) for name in names},
        {name: describe(related) for name, related in instance._state.fields_cache.items()},
        {name: [*map(describe, members)] for name, members in prefetched.items()},
    )

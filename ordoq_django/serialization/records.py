"""Reads and restores the attributes of dataclass, attrs, pydantic and `NamedTuple` instances.

No constructor or validator runs when an instance is restored, because it ran for the original.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from types import MemberDescriptorType
from typing import Any, Literal, NamedTuple

from .validation import MalformedDataError, NotLoadableError

type RecordKind = Literal["dataclass", "attrs", "pydantic", "namedtuple"]
type Attributes = dict[str, Any]

_PYDANTIC_SLOTS = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
UNSET = sentinel("UNSET")  # The value of a field that has not been assigned.

_ATTRS_HASH_CACHE = "_attrs_cached_hash"


class _Field(NamedTuple):
    name: str
    is_required: bool
    create_default: Callable[[Any], object] | None = None  # Receives the instance.


def cache_by_class[T](func: Callable[[Any], T]) -> Callable[[Any], T]:
    return lru_cache(maxsize=1000)(func)


@cache_by_class
def get_record_kind(cls: type) -> RecordKind | None:
    if issubclass(cls, tuple):
        return "namedtuple" if hasattr(cls, "_field_defaults") else None
    if any(base.__module__ == "builtins" for base in cls.__mro__[:-1]):
        return None  # A base such as `dict` or `Exception` has state outside the attributes.
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    if hasattr(cls, "__attrs_attrs__"):
        return "attrs"
    pydantic = sys.modules.get("pydantic.main")
    return "pydantic" if issubclass(cls, getattr(pydantic, "BaseModel", ())) else None


def get_importable_class(cls: type) -> type:
    """Return the generic class for a parametrized pydantic model, whose instances compare equal."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def is_cached_property(cls: type, name: str) -> bool:
    """Return True for the cached properties of Python, Django and libraries with that name."""
    descriptor = inspect.getattr_static(cls, name, None)
    return isinstance(descriptor, cached_property) or type(descriptor).__name__ == "cached_property"


def get_attributes(record: Any) -> Attributes:
    """Return the attributes of `record`, including those that are not fields."""
    cls = type(record)
    attributes = dict(zip(record._fields, record, strict=True)) if issubclass(cls, tuple) else {}
    for name, slot in _get_slots(cls).items():
        with suppress(AttributeError):  # The slot is not set.
            attributes[name] = slot.__get__(record)
    if cls.__dictoffset__:
        attributes |= {key: item for key, item in vars(record).items() if not key.endswith("__")}
    for field in _get_fields(cls):
        attributes.setdefault(field.name, UNSET)
    if _ATTRS_HASH_CACHE in attributes:  # A hash is valid only in one process.
        attributes[_ATTRS_HASH_CACHE] = None
    return attributes


def build_record(cls: Any, attributes: Attributes) -> Any:
    """Create an instance of `cls`. A field that `attributes` lacks gets its default."""
    attributes = attributes.copy()
    fields = _get_fields(cls)
    missing_fields = [field for field in fields if field.name not in attributes]
    for field in missing_fields:
        if field.is_required:
            raise NotLoadableError(f"a stored {cls.__qualname__} lacks the field {field.name!r}")
    if issubclass(cls, tuple):
        values = [attributes.pop(name, cls._field_defaults.get(name)) for name in cls._fields]
        record: Any = tuple.__new__(cls, values)
    else:
        record = object.__new__(cls)
    for name, value in attributes.items():
        _set_attribute(record, name, value)
    for field in missing_fields:
        if field.create_default is not None:
            _set_attribute(record, field.name, field.create_default(record))
    for name, private in getattr(cls, "__private_attributes__", {}).items():
        private_values = record.__pydantic_private__ or {}
        _set_attribute(record, "__pydantic_private__", private_values)
        if name not in private_values:
            default = private.get_default(call_default_factory=True, validated_data=vars(record))
            if default is not sys.modules["pydantic_core"].PydanticUndefined:
                private_values[name] = default
    return record


def _set_attribute(record: Any, name: str, value: object) -> None:
    """Write to a slot or to `__dict__`, so that no property setter runs."""
    if value is UNSET:
        return
    if (slot := _get_slots(type(record)).get(name)) is not None:
        slot.__set__(record, value)
    elif name in _PYDANTIC_SLOTS:  # The class is no longer a pydantic model.
        return
    elif name.endswith("__"):
        raise MalformedDataError(f"an attribute is named {name[:80]!r}")
    elif type(record).__dictoffset__:  # Otherwise this release has removed the field.
        vars(record)[name] = value


@cache_by_class
def _get_slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
        and (not name.endswith("__") or name in _PYDANTIC_SLOTS)
    }


@cache_by_class
def _get_fields(cls: Any) -> tuple[_Field, ...]:
    return tuple(_iter_fields(cls))


def _iter_fields(cls: Any) -> Iterator[_Field]:
    match get_record_kind(cls):
        case "namedtuple":
            yield from (_Field(name, name not in cls._field_defaults) for name in cls._fields)
        case "dataclass":
            for field in dataclasses.fields(cls):
                if field.default_factory is not dataclasses.MISSING:
                    yield _Field(field.name, False, partial(_call, field.default_factory))
                elif field.default is not dataclasses.MISSING:
                    yield _Field(field.name, False, partial(_get_constant, field.default))
                else:
                    yield _Field(field.name, True)
        case "attrs":
            for attribute in cls.__attrs_attrs__:
                name, default = attribute.name, attribute.default
                if default is sys.modules["attr"].NOTHING:
                    yield _Field(name, True)
                elif not isinstance(default, sys.modules["attr"].Factory):
                    yield _Field(name, False, partial(_get_constant, default))
                else:
                    factory = default.factory
                    yield _Field(
                        name, False, factory if default.takes_self else partial(_call, factory)
                    )
        case "pydantic":
            # These are missing if the class was not a pydantic model when it was stored.
            for name, factory in zip(_PYDANTIC_SLOTS, (set, dict, dict), strict=True):
                yield _Field(name, False, partial(_call, factory))
            for name, info in cls.model_fields.items():
                yield _Field(name, info.is_required(), partial(_get_pydantic_default, info))


def _call(factory: Callable[[], object], record: object) -> object:
    return factory()


def _get_constant(value: object, record: object) -> object:
    return value


def _get_pydantic_default(field_info: Any, record: object) -> object:
    return field_info.get_default(call_default_factory=True, validated_data=vars(record))

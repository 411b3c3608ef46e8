"""Encodes values as JSON, such that decoding returns an equal value of the same type.

This is a stored format. JSON scalars and lists are encoded as themselves. Every other value,
including a dict, is encoded as `{"type": tag, "value": ...}`, so the encoding is unambiguous.
Decoding constructs only the types that this package lists.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any

from django.conf import settings
from django.core.exceptions import ObjectDoesNotExist
from django.db.models import Model
from django.db.models.base import ModelBase
from django.http import HttpRequest
from django.utils.functional import Promise, SimpleLazyObject, lazystr
from django.utils.module_loading import import_string
from django.utils.safestring import SafeData, mark_safe

from .._internals import django as internals
from ..core.errors import SerializationError
from . import imports, records, references
from .class_paths import STORED_CLASSES, get_stored_path
from .references import RowReference
from .scalars import SCALAR_CODECS, SCALAR_CODECS_BY_TAG
from .validation import MalformedDataError, NotLoadableError, expect_type

MAX_BYTES = 25 * 1024 * 1024
MAX_DEPTH = 100

_MAX_DECIMAL_INT = 2**63
_TAG_SIZE = len('{"type":"","value":}')
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "pairs": dict,
    "frozendict": frozendict,
    "ordered-dict": OrderedDict,
    "counter": Counter,
}
_TAGS = {cls: tag for tag, cls in (_SEQUENCES | _MAPPINGS).items()}
_DEFAULT_FACTORIES = {
    factory.__name__: factory
    for factory in (bool, int, float, str, bytes, bytearray, list, deque, Decimal, *_TAGS)
}
_UNSET = {"type": "unset", "value": None}
_RECORD_KINDS = ("dataclass", "attrs", "pydantic", "namedtuple")
_REQUEST_ADDRESS = ("method", "path", "path_info", "scheme")
_REQUEST_IDENTITY = ("user", "tenant")
_META_KEYS = ("HTTP_HOST", "HTTP_X_FORWARDED_HOST", "SERVER_NAME", "SERVER_PORT", "REMOTE_ADDR")

# While this is set, encoding runs no query, and its result serves only to detect errors.
is_validating_only = ContextVar("ordoq.is_validating_only", default=False)


class Encoder:
    """Encodes values until together they exceed `MAX_BYTES`."""

    def __init__(
        self,
        add_instance: Callable[[Model], int] | None = None,
        *,
        is_limited: bool = True,
        keeps_unsupported: bool = False,
    ) -> None:
        """Without `add_instance`, a model instance is encoded as a reference to its row.

        With `keeps_unsupported`, a value of an unsupported type is left as it is.
        """
        self._keeps_unsupported = keeps_unsupported
        self._add_instance = add_instance
        self._max_depth = MAX_DEPTH if is_limited else math.inf
        self._remaining_bytes = MAX_BYTES if is_limited else math.inf

    def count_bytes(self, size: int) -> None:
        """`size` is a lower bound, so that no value within the limit is rejected."""
        if size > self._remaining_bytes:
            raise SerializationError(f"more data than the limit of {MAX_BYTES >> 20} MB")
        self._remaining_bytes -= size

    def encode(self, value: Any, depth: int = 0) -> object:
        cls = type(value)
        if cls is str:
            self.count_bytes(len(value) + 2)
        elif cls is int and -_MAX_DECIMAL_INT < value < _MAX_DECIMAL_INT:
            self.count_bytes(value.bit_length() // 4)
        elif cls is float or cls is bool or value is None:
            self.count_bytes(2)
        elif depth >= self._max_depth:
            raise SerializationError(f"itself, or more than {MAX_DEPTH} levels of nesting")
        elif cls is list:
            self.count_bytes(2 * len(value) or 1)
            return [self.encode(item, depth + 1) for item in value]
        elif cls is SimpleLazyObject:
            if not internals.is_safe_to_evaluate(value):
                raise SerializationError("a lazy object that has not been evaluated")
            return None if is_validating_only.get() else self.encode(_evaluate(value), depth + 1)
        else:
            self.count_bytes(_TAG_SIZE)
            tag, encoded = self._encode_tagged(value, cls, depth + 1)
            return {"type": tag, "value": encoded} if tag else value
        return value

    def _encode_tagged(self, value: Any, cls: type, depth: int) -> tuple[str, object]:
        if cls is dict:
            self.count_bytes(2 * len(value))
            if all(type(key) is str for key in value):
                self.count_bytes(sum(map(len, value)))
                return "dict", {key: self.encode(item, depth) for key, item in value.items()}
        if codec := SCALAR_CODECS.get(cls):
            if issubclass(cls, bytes | bytearray | str):
                self.count_bytes(len(value))
            elif cls is int:
                self.count_bytes(value.bit_length() // 4)
            return codec.tag, codec.encode(value)
        if tag := _TAGS.get(cls):
            is_mapping = tag in _MAPPINGS
            return tag, (self._encode_pairs if is_mapping else self._encode_items)(value, depth)
        if cls is deque:
            return "deque", [self._encode_items(value, depth), value.maxlen]
        if cls is defaultdict:
            return "defaultdict", [_dump_factory(value), self._encode_pairs(value, depth)]
        return self._encode_object(value, cls, depth)

    def _encode_items(self, items: Collection[object], depth: int) -> list[object]:
        self.count_bytes(2 * len(items))
        return [self.encode(item, depth) for item in items]

    def _encode_pairs(self, mapping: Mapping[object, object], depth: int) -> list[object]:
        self.count_bytes(4 * len(mapping))
        return [[self.encode(part, depth) for part in pair] for pair in mapping.items()]

    def _encode_object(self, value: Any, cls: type, depth: int) -> tuple[str, object]:
        if issubclass(cls, Model):
            if self._add_instance is None:
                return "row", references.dump_reference(value)
            return "instance", self._add_instance(value)
        if issubclass(cls, Enum):
            return "enum", [dump_class(cls), self.encode(value.value, depth)]
        if kind := records.get_record_kind(cls):
            return kind, [
                dump_class(records.get_importable_class(cls)),
                self._encode_attributes(value, depth),
            ]
        if issubclass(cls, Promise) and hasattr(cls, "upper"):
            text = str(value)
            self.count_bytes(len(text))
            return "safe-lazy" if isinstance(text, SafeData) else "lazy", text[:]
        if issubclass(cls, HttpRequest) and vars(value).get("ordoq_is_a_copy"):
            return "request", self.encode(_get_request_attributes(value), depth)
        if issubclass(cls, ModelBase):  # This is the `cls` argument of a class method.
            return "model", value._meta.label_lower  # noqa: SLF001
        if cls.__module__ == "django.contrib.auth.models" and cls.__name__ == "AnonymousUser":
            return "anonymous", None
        if value is records.UNSET:
            return "unset", None
        if self._keeps_unsupported:
            return "", None
        raise SerializationError(f"a value of the type {cls.__name__}")

    def _encode_attributes(self, record: object, depth: int) -> dict[str, object]:
        encoded = {}
        for name, value in records.get_attributes(record).items():
            self.count_bytes(len(name))
            try:
                encoded[name] = self.encode(value, depth)
            except SerializationError:
                if not records.is_cached_property(type(record), name):
                    raise
        return encoded


class Decoder:
    """Raises `NotLoadableError` for missing code. Any other exception means malformed data."""

    def __init__(
        self,
        load_row: Callable[[RowReference], object],
        get_instance: Callable[[int], object] | None = None,
    ) -> None:
        self._load_row = load_row
        self._get_instance = get_instance

    def decode(self, data: Any) -> Any:
        if type(data) is list:
            return [self.decode(item) for item in data]
        if type(data) is not dict:
            return data
        if data.keys() != {"type", "value"}:
            raise MalformedDataError("a tagged value must have exactly 'type' and 'value'")
        tag, encoded = expect_type(data["type"], str, "a type tag"), data["value"]
        if tag == "dict":
            items = expect_type(encoded, dict, "a dict").items()
            return {key: self.decode(item) for key, item in items}
        if codec := SCALAR_CODECS_BY_TAG.get(tag):
            return codec.decode(expect_type(encoded, codec.json_type, f"a value of {tag!r}"))
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.decode(expect_type(encoded, list, f"a value of {tag!r}")))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](self._decode_pairs(encoded))
        return self._decode_object(tag, encoded)

    def _decode_pairs(self, pairs: object) -> dict[object, object]:
        return {
            self.decode(key): self.decode(item)
            for key, item in (
                expect_type(pair, list, "a pair") for pair in expect_type(pairs, list, "a mapping")
            )
        }

    def _decode_object(self, tag: str, encoded: Any) -> object:
        match tag, encoded:
            case "deque", [list(items), int() | None as max_length]:
                return deque(self.decode(items), max_length)
            case "defaultdict", [str() | None as factory, pairs]:
                return defaultdict(
                    None if factory is None else _DEFAULT_FACTORIES[factory],
                    self._decode_pairs(pairs),
                )
            case "row", _:
                return self._load_row(references.load_reference(encoded))
            case "instance", int(index) if self._get_instance is not None:
                return self._get_instance(index)
            case "enum", [str(path), value]:
                return _load_enum_member(path, self.decode(value))
            case _, [str(path), dict(attributes)] if tag in _RECORD_KINDS:
                # A release may convert a class from one kind of record to another.
                cls = load_class(path, lambda cls: records.get_record_kind(cls) is not None)
                decoded = {
                    name: records.UNSET
                    if type(value) is dict and value == _UNSET
                    else self.decode(value)
                    for name, value in attributes.items()
                }
                return records.build_record(cls, decoded)
            case "lazy", str(text):
                return lazystr(text)
            case "safe-lazy", str(text):
                return mark_safe(lazystr(text))
            case "request", _:
                return _StoredRequest(expect_type(self.decode(encoded), dict, "a request"))
            case "model", _:
                return references.load_model(encoded)
            case "anonymous", None:
                return _create_anonymous_user()
        raise MalformedDataError(f"the type tag {tag[:80]!r} is unknown, or its value is invalid")


def dump(value: Any, *, is_limited: bool = True) -> object:
    """Encode one value. A model instance is only a reference to its row."""
    return Encoder(is_limited=is_limited).encode(value)


def load(data: Any, *, lazily: bool = True) -> Any:
    """Decode one value. If `lazily` is True, a model instance is fetched on first use."""
    return Decoder(_load_row_lazily if lazily else references.fetch_row).decode(data)


def _dump_factory(mapping: defaultdict[object, object]) -> str | None:
    factory: Any = mapping.default_factory
    if factory is not None and not any(factory is known for known in _DEFAULT_FACTORIES.values()):
        raise SerializationError("a defaultdict whose factory is not a built-in type")
    return None if factory is None else factory.__name__


@records.cache_by_class
def dump_class(cls: type) -> str:
    """Return the stored path of `cls` in the form `module:name`."""
    module = get_stored_path(cls).removesuffix(f".{cls.__qualname__}")
    path = f"{module}:{cls.__qualname__}"
    try:
        load_class(path, lambda found: found.__qualname__ == cls.__qualname__)
    except NotLoadableError:
        message = f"a {cls.__name__}, whose class another process cannot import"
        raise SerializationError(message) from None
    return path


def load_class(path: str, is_allowed: Callable[[type], bool]) -> Any:
    cls: Any = STORED_CLASSES.get(path.replace(":", ".")) or imports.resolve_path(path)
    if not (issubclass(type(cls), type) and is_allowed(cls)):
        raise NotLoadableError(f"{path} is not a class of the stored kind")
    return cls


def _load_enum_member(path: str, value: object) -> object:
    cls = load_class(path, lambda cls: issubclass(cls, Enum))
    try:
        return cls(value)
    except ValueError, TypeError:
        # The message omits `value`, because arguments are shown nowhere.
        raise NotLoadableError(f"{path} lacks the stored member") from None


def _evaluate(lazy: SimpleLazyObject[Any]) -> object:
    isinstance(lazy, str)  # This forces evaluation.
    return internals.get_wrapped_value(lazy)


def _get_request_attributes(request: HttpRequest) -> dict[str, object]:
    """Return the request's user, tenant and address. Cookies, query and body may hold secrets."""
    address = {name: getattr(request, name) for name in _REQUEST_ADDRESS}
    address["META"] = {key: request.META[key] for key in _META_KEYS if key in request.META}
    return address | {
        name: vars(request)[name] for name in _REQUEST_IDENTITY if name in vars(request)
    }


class _StoredRequest(HttpRequest):
    # This overrides Django's property, which needs the server's environment.
    scheme = "http"

    def __init__(self, attributes: dict[str, object]) -> None:
        if attributes.keys() - {*_REQUEST_ADDRESS, *_REQUEST_IDENTITY, "META"}:
            raise MalformedDataError("a request has an unknown attribute")
        super().__init__()
        vars(self).update(attributes, ordoq_is_a_copy=True)


def _load_row_lazily(reference: RowReference) -> object:
    return SimpleLazyObject(partial(_fetch_for_context, reference))


def _fetch_for_context(reference: RowReference) -> object:
    try:
        return references.fetch_row(reference)
    except ObjectDoesNotExist:
        # The job must still run if its user has been deleted.
        if reference.model._meta.label_lower == settings.AUTH_USER_MODEL.lower():  # noqa: SLF001
            return _create_anonymous_user()
        raise


def fetch_lazy_rows(value: Any) -> None:
    """Fetch the lazy model instances in `value`, since async code cannot run their queries."""
    cls = type(value)
    if cls is SimpleLazyObject:
        _evaluate(value)
    elif cls is _StoredRequest:
        fetch_lazy_rows(vars(value))
    elif cls in (dict, list, tuple):
        for item in value.values() if cls is dict else value:
            fetch_lazy_rows(item)


def _create_anonymous_user() -> object:
    # Not a lazy import: a tool that reads every module attribute would resolve it, which raises
    # `RuntimeError` in a project without `django.contrib.auth`.
    return import_string("django.contrib.auth.models.AnonymousUser")()

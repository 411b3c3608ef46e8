"""Rejects job arguments that become invalid when the request ends."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from django.core.exceptions import SuspiciousOperation
from django.core.files.uploadedfile import UploadedFile
from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import LazyObject

from .._internals import django as internals
from ..core.errors import InvalidJob
from ..serialization import records
from ..serialization.saved_rows import IMMUTABLE_TYPES

_CONTAINERS: dict[type, Any] = {
    dict: dict.values,
    list: list.__iter__,
    tuple: tuple.__iter__,
    set: set.__iter__,
    frozenset: frozenset.__iter__,
    frozendict: frozendict.values,
    deque: deque.__iter__,
}
# These limits reach a form's files inside a dict, and keep the scan of a large object cheap.
_MAX_DEPTH = 5
_MAX_ITEMS = 50
_MAX_OBJECTS = 300

# The thread ids of in-flight requests that have a body. While this set is empty, no argument can
# reference a request body.
requests_with_bodies: set[int] = set()


def check_arguments(values: Iterable[object], *, inspect_objects: bool) -> list[Model]:
    """Raise for an argument that becomes invalid. Return the model instances that were found."""
    pending, remaining_count = list(values), _MAX_OBJECTS
    instances = []
    for _ in range(_MAX_DEPTH + 1):
        pending = [value for value in pending if type(value) not in IMMUTABLE_TYPES]
        for value in pending:
            if issubclass(type(value), Model):
                instances.append(value)
            else:
                _validate_request_argument(value)
        child_iterators = (_iter_children(value, inspect_objects) for value in pending)
        pending = list(
            islice((item for children in child_iterators for item in children), remaining_count)
        )
        remaining_count -= len(pending)
        if not pending:
            break
    return instances  # type: ignore[return-value]


def _validate_request_argument(value: object) -> None:
    value_type = type(value)  # isinstance() would evaluate a lazy object such as `request.user`.
    if issubclass(value_type, UploadedFile) or internals.is_request_stream(value_type):
        raise _make_request_body_error()
    if issubclass(value_type, HttpRequest):
        _read_body(value)  # type: ignore[arg-type]


def _make_request_body_error() -> InvalidJob:
    return InvalidJob(
        "An argument is or contains an UploadedFile or a request body, and Django closes it with "
        "the response. Save it first, and pass its path or its model's primary key."
    )


def _read_body(request: HttpRequest) -> None:
    """Buffer the body while the client is connected, so that the job can use `request`."""
    try:
        if request.content_type != "multipart/form-data" and not internals.is_body_read(request):
            request.body  # noqa: B018
        if request.content_type == "multipart/form-data" and request.FILES:
            raise _make_request_body_error()
    except SuspiciousOperation as error:  # The body is too large to buffer in memory.
        raise _make_request_body_error() from error


def _iter_children(value: object, inspect_objects: bool) -> Iterator[object]:
    """Yield the objects that `value` references, without calling any of its methods."""
    value_type = type(value)
    for container, iter_items in _CONTAINERS.items():
        if issubclass(value_type, container):
            yield from islice(iter_items(value), _MAX_ITEMS)
            return
    if records.get_record_kind(value_type):
        yield from records.get_attributes(value).values()
    elif value_type is FunctionType:
        yield from value.__closure__ or ()  # type: ignore[attr-defined]
    # Skip the lazy object's factory: the factory of `request.user` references the request.
    elif issubclass(value_type, LazyObject):
        yield internals.get_wrapped_value(value)  # type: ignore[arg-type]
    elif inspect_objects and not issubclass(value_type, (type, ModuleType, HttpRequest)):
        yield from gc.get_referents(value)

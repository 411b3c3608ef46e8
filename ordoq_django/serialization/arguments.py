"""Encodes and decodes all the arguments of one job."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from django.db import Error
from django.db.models import Model

from ..core.errors import SerializationError
from . import references
from .codec import Decoder
from .instances import InstanceEntry, InstanceReader, InstanceWriter
from .references import RowReference, Rows
from .saved_rows import SavedRows

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class EncodedArguments(NamedTuple):
    args: list[object]
    kwargs: dict[str, object]
    instances: Sequence[InstanceEntry] = ()


def dump_arguments(
    args: Sequence[object],
    kwargs: Mapping[str, object],
    *,
    is_delayed: bool = False,
    is_limited: bool = True,
    rows: SavedRows | None = None,
) -> EncodedArguments:
    """Encode the arguments, comparing each model instance with its row in `rows`."""
    writer = InstanceWriter(is_delayed=is_delayed, is_limited=is_limited)

    def dump_argument(label: int | str, value: object) -> object:
        try:
            return writer.encoder.encode(value)
        except SerializationError as error:
            raise SerializationError(f"argument {label!r} is or contains {error}") from None
        except RecursionError:
            raise SerializationError(f"argument {label!r} is nested too deeply") from None

    encoded_args = [dump_argument(position, value) for position, value in enumerate(args, 1)]
    encoded_kwargs = {name: dump_argument(name, value) for name, value in kwargs.items()}
    try:
        entries = writer.build_entries(rows)
    except SerializationError as error:
        raise SerializationError(f"an argument contains {error}") from None
    return EncodedArguments(encoded_args, encoded_kwargs, entries)


def load_placeholders(arguments: EncodedArguments) -> tuple[Arguments, bool]:
    """Decode `arguments` without a query, and return whether they contain model instances.

    Each instance is replaced by a bare object, because a model's `__hash__()` may read a field.
    """
    row_references = []

    def replace_row(reference: RowReference) -> object:
        row_references.append(reference)
        return object()

    def replace_instance(index: int) -> object:
        reader.get_instance(index)  # This validates `index`.
        return object()

    reader = InstanceReader(arguments.instances, None)
    decoded = _decode(arguments, Decoder(replace_row, replace_instance))
    return decoded, bool(arguments.instances or row_references)


def load_arguments(arguments: EncodedArguments) -> Arguments:
    """Decode `arguments` and fetch their instances. Raise `DoesNotExist` if one was deleted."""
    rows = references.fetch_rows(InstanceReader.list_references(arguments.instances))
    reader = InstanceReader(arguments.instances, rows)
    return _decode(arguments, Decoder(references.fetch_row, reader.get_existing_instance))


def load_hook_arguments(arguments: EncodedArguments) -> Arguments:
    """Like `load_arguments()`, but an instance that cannot be fetched has only its primary key."""

    def fetch_rows(row_references: list[RowReference]) -> Rows:
        with suppress(Error):
            return references.fetch_rows(row_references)
        return {}

    def load_row(reference: RowReference) -> Model:
        row = fetch_rows([reference]).get(reference)
        return references.build_placeholder(reference) if row is None else row

    rows = fetch_rows(InstanceReader.list_references(arguments.instances))
    reader = InstanceReader(arguments.instances, rows)
    return _decode(arguments, Decoder(load_row, reader.get_instance))


def _decode(arguments: EncodedArguments, decoder: Decoder) -> Arguments:
    kwargs = {name: decoder.decode(value) for name, value in arguments.kwargs.items()}
    return tuple(decoder.decode(arguments.args)), kwargs


def reload_arguments(
    arguments: Arguments, load: Callable[[EncodedArguments], Arguments], *, is_testing: bool
) -> Arguments:
    """Return the arguments of a delayed job in memory, as `load` would read them from the store.

    A value that cannot be stored is unchanged. So are all arguments if there is no instance to
    fetch, unless `is_testing`.
    """
    args, kwargs = arguments
    values = [*args, *kwargs.values()]
    writer, encoded = InstanceWriter(is_delayed=True, keeps_unsupported=True), {}
    for index, value in enumerate(values):
        with suppress(SerializationError, RecursionError):
            encoded[index] = writer.encoder.encode(value)
    try:
        entries = writer.build_entries(None)
    except SerializationError:
        return arguments
    if entries or is_testing:
        loaded, _ = load(EncodedArguments(list(encoded.values()), {}, entries))
        for index, value in zip(encoded, loaded, strict=True):
            values[index] = value
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

"""Finds the model instances in a job's arguments, and fetches the rows to compare them with."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

from django.db import Error, connections
from django.db.models import Model
from django.utils.functional import SimpleLazyObject

from .._internals import db, orm
from .._internals.django import get_wrapped_value
from . import records, references
from .references import RowReference
from .validation import NotLoadableError

IMMUTABLE_TYPES = frozenset((int, str, float, bool, bytes, type(None)))
IS_DELETED = "ordoq_is_deleted"  # `Model._state` has this on a copy of an instance being deleted.

# The value is None if the row does not exist. A reference is absent if its row is unknown.
type SavedRows = dict[RowReference, Model | None]


def get_reference(instance: Model) -> RowReference | None:
    """Return None if `instance` has no row to fetch."""
    if not references.is_saved(instance) or hasattr(instance._state, IS_DELETED):  # noqa: SLF001
        return None
    try:
        return references.load_reference(references.dump_reference(instance))
    except NotLoadableError:  # The key is invalid, or the model or its database is not installed.
        return None


def find_references(root: object) -> set[RowReference]:
    """Return the references of the saved instances in `root`, and of their related instances."""
    found, seen, pending = set(), {}, [root]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value  # Holding `value` keeps its id from being reused.
            if issubclass(type(value), Model) and (reference := get_reference(value)):  # type: ignore[arg-type]
                found.add(reference)
            children = _list_children(value)
            if not IMMUTABLE_TYPES.issuperset(map(type, children)):
                pending += [child for child in children if type(child) not in IMMUTABLE_TYPES]
    return found


def _list_children(value: Any) -> list[Any]:
    cls = type(value)
    if cls in (list, tuple, set, frozenset, deque):
        return list(value)
    if cls in (dict, frozendict, OrderedDict, defaultdict, Counter):
        return [*value, *value.values()]
    if cls is SimpleLazyObject:
        return [get_wrapped_value(value)]
    if issubclass(cls, Model):
        related = [*orm.get_related_objects(value).values(), *orm.list_prefetched_members(value)]
        return [*orm.get_instance_attributes(value).values(), *related]
    return [*records.get_attributes(value).values()] if records.get_record_kind(cls) else []


def fetch_saved_rows(row_references: Iterable[RowReference], rows: SavedRows) -> None:
    """Add to `rows` with one query for each model. After an error, those rows stay unknown."""
    groups = defaultdict[object, list[RowReference]](list)
    for reference in row_references:
        groups[reference.model, reference.database].append(reference)
    for group in groups.values():
        try:
            rows.update(dict.fromkeys(group) | references.fetch_rows(group))
        except Exception as error:
            # The error may have aborted the caller's transaction, which must not go unnoticed.
            if isinstance(error, Error) and db.is_in_atomic_block(connections[group[0].database]):
                raise

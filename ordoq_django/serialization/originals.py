"""Copies a job's arguments, so that neither the job nor its enqueuer can change what is stored."""

import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from django.db.models import Model

from .._internals import orm
from . import records, references
from .arguments import Arguments
from .instances import SOURCE
from .saved_rows import IMMUTABLE_TYPES, IS_DELETED

# Django documents `_state`.
# ruff: noqa: SLF001

type CapturedKeys = Sequence[tuple[weakref.ref[Model], Any]]


class _Copier:
    """Copies the serializable parts of a value.

    If `should_copy` is given, it copies only the instances that this selects and their containers.
    """

    def __init__(self, should_copy: Callable[[Model], bool] | None = None) -> None:
        self._replacement_count = 0
        self.instances: list[tuple[Model, Model]] = []  # Each original with its copy.
        self._should_copy = should_copy
        self._copies: dict[int, Any] = {}  # By `id(original)`.

    def copy(self, value: Any) -> Any:
        cls = type(value)
        if cls in IMMUTABLE_TYPES:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # This ends the recursion on a cycle.
            counts = self._replacement_count, len(self.instances)
            duplicate = self._copy_value(value, cls)
            if self._should_copy is None or counts != (
                self._replacement_count,
                len(self.instances),
            ):
                self._copies[id(value)] = duplicate
        if self._copies[id(value)] is not value:
            self._replacement_count += 1
        return self._copies[id(value)]

    def _copy_value(self, value: Any, cls: type) -> Any:
        if cls in (list, tuple, set, frozenset):
            return cls(self._copy_items(value))
        if cls in (dict, OrderedDict, defaultdict, Counter):
            duplicate = value.copy()
            if not IMMUTABLE_TYPES.issuperset(map(type, value.values())):
                for key, item in value.items():
                    duplicate[key] = self.copy(item)
            return duplicate
        if cls is bytearray:
            return value.copy()
        if cls is deque:
            return deque(self._copy_items(value), value.maxlen)
        if cls is frozendict:
            return frozendict(zip(value, self._copy_items(value.values()), strict=True))
        if issubclass(cls, Model):
            is_selected = self._should_copy is None or self._should_copy(value)
            return self._copy_instance(value) if is_selected else value
        if records.get_record_kind(cls):
            return records.build_record(cls, self._copy_attributes(records.get_attributes(value)))
        return value

    def _copy_items(self, items: Iterable[Any]) -> Iterable[Any]:
        is_flat = IMMUTABLE_TYPES.issuperset(map(type, items))
        return list(items) if is_flat else [self.copy(item) for item in items]

    def _copy_attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {name: self.copy(value) for name, value in attributes.items()}

    def _copy_instance(self, instance: Model) -> Model:
        duplicate = self._copies[id(instance)] = orm.copy_instance(instance)
        self.instances.append((instance, duplicate))
        vars(duplicate).update(self._copy_attributes(orm.get_instance_attributes(instance)))
        related_objects = orm.get_related_objects(duplicate)
        related_objects.update(self._copy_attributes(related_objects))
        return duplicate


def copy_arguments(arguments: Arguments) -> Arguments:
    """Return a snapshot of `arguments`, before a job that may mutate them starts."""
    copier = _Copier()
    snapshot: Arguments = copier.copy(arguments)
    for instance, duplicate in copier.instances:
        vars(duplicate._state)[SOURCE] = instance
    return snapshot


def detach_deleted_instances(arguments: Arguments) -> Arguments:
    """Replace the instances that the calling thread is deleting with copies.

    `Model.delete()` sets the primary key to None after its commit, when the job may have started.
    """
    if (is_being_deleted := orm.find_deletion_in_progress()) is None:
        return arguments
    copier = _Copier(is_being_deleted)
    detached: Arguments = copier.copy(arguments)
    for _, duplicate in copier.instances:
        vars(duplicate._state)[IS_DELETED] = True
    return detached


def capture_keys(instances: Iterable[Model]) -> CapturedKeys:
    return [(weakref.ref(item), item.pk) for item in instances if references.is_saved(item)]


def restore_keys(
    arguments: Arguments, keys: CapturedKeys, *, copies_all: bool = False
) -> Arguments:
    """Replace each instance whose primary key has changed with a copy that has the captured one.

    With `copies_all`, the others in `keys` are copied too, so that a later change has no effect.
    """
    original_keys = {
        id(instance): pk
        for reference, pk in keys
        if (instance := reference()) is not None and (copies_all or instance.pk != pk)
    }
    if not original_keys:
        return arguments
    copier = _Copier(lambda instance: id(instance) in original_keys)
    restored: Arguments = copier.copy(arguments)
    for instance, duplicate in copier.instances:
        if duplicate.pk != original_keys[id(instance)]:
            duplicate.pk, duplicate._state.adding = original_keys[id(instance)], False
    return restored

"""Access to the private state of model instances, prefetched querysets and deletions."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from django.core.exceptions import FieldError
from django.db.models import Model
from django.db.models.base import ModelState
from django.db.models.deletion import Collector
from django.db.models.fields.files import FieldFile

_PREFETCH_CACHE = "_prefetched_objects_cache"
RESERVED_ATTRIBUTES = frozenset(("_state", _PREFETCH_CACHE, "_django_version"))
_DELETE_CODE = Collector.delete.__code__

_deleted_keys = WeakKeyDictionary[Collector, set[object]]()


class PrefetchedObjects(NamedTuple):
    model: type[Model]
    members: list[Model]
    is_filtered: bool
    ordering: list[str]


def get_instance_attributes(instance: Model) -> dict[str, Any]:
    """Return the loaded field values, the annotations and any other attributes of `instance`."""
    attributes = vars(instance).copy()
    for name in RESERVED_ATTRIBUTES:
        attributes.pop(name, None)
    return attributes


def allocate_instance(model: type[Model]) -> Model:
    """Return an instance without field values. Guarantees that loading a row runs no model code."""
    instance = object.__new__(model)
    instance._state = ModelState()
    return instance


def copy_instance[M: Model](instance: M) -> M:
    """Return a copy that shares its values, but not its caches, with `instance`.

    `copy.copy()` would share the prefetch cache, from which changing a relation removes an entry.
    """
    duplicate = object.__new__(type(instance))
    attributes, state = vars(duplicate), ModelState()
    vars(state).update(vars(instance._state), fields_cache=get_related_objects(instance).copy())
    attributes.update(vars(instance), _state=state)
    if _PREFETCH_CACHE in attributes:
        attributes[_PREFETCH_CACHE] = attributes[_PREFETCH_CACHE].copy()
    return duplicate


def get_related_objects(instance: Model) -> dict[str, Model | None]:
    """Return the cache, by relation name, that `select_related()` or an access has filled."""
    return instance._state.fields_cache


def is_file_saved(file: FieldFile) -> bool:
    return bool(file._committed)  # type: ignore[attr-defined]


def get_prefetched_objects(instance: Model) -> dict[str, PrefetchedObjects]:
    relations = {}
    for name, queryset in vars(instance).get(_PREFETCH_CACHE, {}).copy().items():
        if (members := getattr(queryset, "_result_cache", None)) is not None:
            complete = _get_relation_queryset(instance, name)
            is_filtered = complete is None or complete.query.where != queryset.query.where
            ordering = [key for key in queryset.query.order_by if isinstance(key, str)]
            relations[name] = PrefetchedObjects(queryset.model, members, is_filtered, ordering)
    return relations


def list_prefetched_members(instance: Model) -> list[Model]:
    querysets = [*vars(instance).get(_PREFETCH_CACHE, {}).values()]
    return [
        item for queryset in querysets for item in getattr(queryset, "_result_cache", None) or ()
    ]


def _get_relation_queryset(instance: Model, cache_name: str) -> Any:
    """Return the unprefetched queryset of the relation that has `cache_name`, or None."""
    if (accessor := _find_accessor(type(instance), cache_name)) is None:
        return None
    bare_instance = copy_instance(instance)
    vars(bare_instance).pop(_PREFETCH_CACHE, None)
    try:
        return getattr(bare_instance, accessor).get_queryset()
    except ValueError:  # The instance has lost its primary key.
        return None


def _find_accessor(model: type[Model], cache_name: str) -> str | None:
    field: Any
    for field in model._meta.get_fields():
        if field.one_to_many or field.many_to_many:
            accessor: str = getattr(field, "accessor_name", field.name)
            if cache_name in (field.name, accessor):
                return accessor
    return None


def set_prefetched_objects(instance: Model, name: str, relation: PrefetchedObjects) -> None:
    """Guarantees that a stored job sees only the members that a filtered `Prefetch` selected, also
    in a further query such as `values_list()`."""
    model, members, is_filtered, ordering = relation
    if is_filtered or (queryset := _get_relation_queryset(instance, name)) is None:
        manager = model._default_manager.db_manager(instance._state.db)
        queryset = manager.filter(pk__in=[member.pk for member in members])
    with suppress(FieldError):  # The ordering may name an annotation, which is not restored.
        queryset = queryset.order_by(*ordering) if ordering else queryset
    queryset._result_cache, queryset._prefetch_done = members, True
    vars(instance).setdefault(_PREFETCH_CACHE, {})[name] = queryset


def find_deletion_in_progress() -> Callable[[Model], bool] | None:
    """Return a test for the instances that a `delete()` up the stack is deleting, or None.

    A `pre_delete` receiver could detect this too, but would disable Django's fast deletes.
    """
    key_sets = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _DELETE_CODE:
            key_sets.append(_get_deleted_keys(frame.f_locals["self"]))
        frame = frame.f_back
    if not key_sets:
        return None
    return lambda instance: any(_get_key(instance) in keys for keys in key_sets)


def _get_deleted_keys(collector: Collector) -> set[object]:
    # The cache keeps a deletion that enqueues a job for each row from taking quadratic time.
    if collector not in _deleted_keys:
        groups = collector.data.values()
        _deleted_keys[collector] = {_get_key(item) for group in groups for item in group}
    return _deleted_keys[collector]


def _get_key(instance: Model) -> object:
    return instance._meta.concrete_model, instance.pk

"""Encodes the model instances in a job's arguments, with what a fetch would not restore.

The instances form one flat table, and values refer to them by index. So a cycle between related
instances needs no special case, and each model costs one query.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypedDict

from django.db.models import Field, Model
from django.db.models.expressions import DatabaseDefault
from django.db.models.fields.files import FieldFile

from .._internals import orm
from ..core.errors import SerializationError
from . import records, references
from .codec import Decoder, Encoder
from .credentials import is_credential_name
from .references import RowReference, Rows
from .saved_rows import SavedRows, get_reference
from .validation import (
    MalformedDataError,
    expect_fields,
    expect_strings,
    expect_type,
)

# Django documents `_meta` and `_state`.
# ruff: noqa: SLF001

# On a snapshot's `_state`: the instance that the running job uses, and may have saved.
SOURCE = "ordoq_source"

_ENTRY_SIZE = len('{"row":["a.b","1"]}')
_ABSENT = sentinel("ABSENT")
_UNKNOWN = sentinel("UNKNOWN")


class InstanceEntry(TypedDict, total=False):
    """The keys are part of the store's payload."""

    row: list[str]  # A reference. The instance is fetched.
    model: str  # Without `row`, the instance is built from its attributes alone.
    database: str | None
    is_new: bool
    is_current: bool  # Attributes of the fetched instance take precedence over `attributes`.
    attributes: dict[str, object]  # Field values and other attributes.
    field_strings: dict[str, str]  # Field values that only their field can serialize.
    related: dict[str, object]  # What `select_related()` or an access has cached.
    prefetched: dict[str, list[Any]]  # The fields of `orm.PrefetchedObjects`, by relation.


_ENTRY_TYPES: dict[str, Any] = {
    "row": list,
    "model": str,
    "database": str | None,
    **dict.fromkeys(("is_new", "is_current"), bool),
    **dict.fromkeys(("attributes", "field_strings", "related", "prefetched"), dict),
}


class InstanceWriter:
    def __init__(self, *, is_delayed: bool, **encoder_options: bool) -> None:
        """If `is_delayed`, the job gets the current field values, so none are encoded."""
        self.encoder = Encoder(self._add_instance, **encoder_options)
        self._is_delayed = is_delayed
        self._instances: list[Model] = []
        self._indexes: dict[int, int] = {}  # By `id(instance)`.

    def _add_instance(self, instance: Model) -> int:
        if id(instance) not in self._indexes:
            self.encoder.count_bytes(_ENTRY_SIZE)
            self._indexes[id(instance)] = len(self._instances)
            self._instances.append(instance)
        return self._indexes[id(instance)]

    def build_entries(self, rows: SavedRows | None) -> list[InstanceEntry]:
        """Encode the instances added so far, and those that they refer to.

        Field values that equal those in `rows` are left out. If `rows` is None, all of them are.
        """
        entries: list[InstanceEntry] = []
        while len(entries) < len(self._instances):
            entries.append(self._build_entry(self._instances[len(entries)], rows))
        return entries

    def _build_entry(self, instance: Model, rows: SavedRows | None) -> InstanceEntry:
        entry: InstanceEntry
        reference = get_reference(instance)
        is_current = reference is not None and (self._is_delayed or rows is None)
        row = None if reference is None else (rows or {}).get(reference, _UNKNOWN)
        if is_current or row is not None:
            entry = {"row": references.dump_reference(instance), "is_current": is_current}
        else:
            entry = {"model": instance._meta.label_lower, "database": instance._state.db}
            entry["is_new"] = instance._state.adding
        attributes = entry["attributes"] = {}
        field_strings = entry["field_strings"] = {}
        fields = {field.attname: field for field in instance._meta.concrete_fields}
        for name, value in orm.get_instance_attributes(instance).items():
            if isinstance(row, Model) and _is_restored_by_fetch(instance, name, row, is_current):
                continue
            if name not in fields:
                if _should_keep_attribute(instance, name, is_current):
                    with suppress(SerializationError):
                        attributes[name] = self.encoder.encode(value, 1)
            # Without the row, every loaded value is stored in case it differs, except credentials.
            elif not (
                is_current
                or isinstance(value, DatabaseDefault)
                or (row is _UNKNOWN and is_credential_name(name))
            ):
                try:
                    attributes[name] = self.encoder.encode(_get_field_value(value), 1)
                except SerializationError as error:
                    field_strings[name] = self._dump_field(instance, fields[name], error)
        entry["related"] = {}
        for name, related in orm.get_related_objects(instance).copy().items():
            with suppress(SerializationError):
                entry["related"][name] = self.encoder.encode(related, 1)
        entry["prefetched"] = {
            name: [model._meta.label_lower, self.encoder.encode(members, 1), *query]
            for name, (model, members, *query) in orm.get_prefetched_objects(instance).items()
        }
        return {key: value for key, value in entry.items() if value}  # type: ignore[return-value]

    def _dump_field(self, instance: Model, field: Field[Any, Any], error: Exception) -> str:
        """Return the field's own serialization, if it gives back an equal value."""
        value = vars(instance)[field.attname]
        with suppress(Exception):
            text = field.value_to_string(instance)
            if type(restored := field.to_python(text)) is type(value) and restored == value:
                self.encoder.count_bytes(len(expect_type(text, str, "text")))
                return text
        raise SerializationError(f"{error}, in {instance._meta.label}.{field.name}")


def _get_field_value(value: object) -> object:
    if isinstance(value, FieldFile) and orm.is_file_saved(value):
        return value.name  # The field's descriptor wraps the name again.
    return bytes(value) if isinstance(value, memoryview) else value


def _is_restored_by_fetch(instance: Model, name: str, row: Model, is_current: bool) -> bool:
    if (fetched_value := vars(row).get(name, _ABSENT)) is _ABSENT:
        return False
    # If the running job has saved another value, the old one must not come back with a retry.
    sources = (instance, getattr(instance._state, SOURCE, instance))
    with suppress(Exception):  # A value such as an array has no truth value.
        values = [_get_field_value(vars(source).get(name, _ABSENT)) for source in sources]
        if is_current or any(_is_equal(_get_field_value(fetched_value), value) for value in values):
            return True
        # A field's descriptor may have converted the instance's value on first access.
        return any(_is_equal(getattr(row, name), value) for value in values)
    return False


def _is_equal(left: Any, right: Any) -> bool:
    """Like `==`, but a boolean differs from a number at any depth, as it does in JSON."""
    if left is not right and left != right:
        return False
    if type(left) is dict:
        return all(_is_equal(item, right[key]) for key, item in left.items())
    if type(left) is list:
        return all(map(_is_equal, left, right, strict=True))
    return isinstance(left, bool) == isinstance(right, bool)


def _should_keep_attribute(instance: Model, name: str, is_current: bool) -> bool:
    if name.startswith("_") and is_credential_name(name):  # `set_password()` keeps the raw text.
        return False
    # The pattern matches caches such as Django's `_perm_cache`.
    is_cache = records.is_cached_property(type(instance), name) or re.fullmatch("_.*_cache", name)
    return not (is_current and is_cache)


class InstanceReader:
    """Builds the instances of `entries`. If `rows` is None, each has only its primary key."""

    def __init__(self, entries: Sequence[InstanceEntry], rows: Rows | None) -> None:
        self._instances: list[Model] = []
        self._missing_ids: set[int] = set()
        for entry in entries:
            self._instances.append(self._build_instance(entry, rows))
        self._decoder = Decoder(references.build_placeholder, self.get_instance)
        # Attributes come first, because an instance that has no row gets its primary key from them.
        for restore in (self._restore_attributes, self._restore_relations):
            for instance, entry in zip(self._instances, entries, strict=True):
                restore(instance, entry, rows is not None)

    @staticmethod
    def list_references(entries: Sequence[InstanceEntry]) -> list[RowReference]:
        return [references.load_reference(entry["row"]) for entry in entries if "row" in entry]

    def get_instance(self, index: int) -> Model:
        if not 0 <= index < len(self._instances):
            raise MalformedDataError(f"there is no instance with the index {index}")
        return self._instances[index]

    def get_existing_instance(self, index: int) -> Model:
        if id(instance := self.get_instance(index)) in self._missing_ids:
            raise references.make_missing_row_error(type(instance), instance.pk)
        return instance

    def _build_instance(self, entry: InstanceEntry, rows: Rows | None) -> Model:
        if "row" not in expect_fields(entry, _ENTRY_TYPES, "an instance"):
            model = references.load_model(entry.get("model"))
            placeholder = RowReference(model, None, "")
            instance = references.build_placeholder(placeholder) if rows is None else model()
            instance._state.adding = entry.get("is_new", False)
            instance._state.db = entry.get("database")
            # A default in a deferred field would overwrite the row if the job saved the instance.
            for field in () if instance._state.adding else model._meta.concrete_fields:
                vars(instance).pop(field.attname, None)
            return instance
        reference = references.load_reference(entry["row"])
        if rows is None or (row := rows.get(reference)) is None:
            self._missing_ids.add(id(instance := references.build_placeholder(reference)))
            return instance
        rows[reference] = orm.copy_instance(row)  # Several entries can have the same row.
        return row

    def _restore_attributes(self, instance: Model, entry: InstanceEntry, is_fetched: bool) -> None:
        attributes = vars(instance)
        fields = {field.attname: field for field in instance._meta.concrete_fields}
        # The key comes first, because an attribute may be a set that contains `instance`.
        stored = entry.get("attributes", {})
        for name in sorted(stored, key=lambda name: name not in fields):
            if name in orm.RESERVED_ATTRIBUTES or name.endswith("__"):
                raise MalformedDataError(f"an instance has the attribute {name[:80]!r}")
            value = self._decoder.decode(stored[name])
            if not (entry.get("is_current") and name in attributes):
                attributes[name] = self._omit_missing(value) if type(value) is list else value
        for name, text in entry.get("field_strings", {}).items():
            expect_type(text, str, "a field's value")
            if name in fields and is_fetched:
                attributes[name] = fields[name].to_python(text)

    def _restore_relations(self, instance: Model, entry: InstanceEntry, is_fetched: bool) -> None:
        for name, encoded in entry.get("related", {}).items():
            related = expect_type(self._decoder.decode(encoded), Model | None, "a relation")
            is_usable = is_fetched and not {id(instance), id(related)} & self._missing_ids
            if is_usable and _is_still_related(instance, name, related, entry):
                orm.get_related_objects(instance)[name] = related
        for name, relation in entry.get("prefetched", {}).items():
            label, encoded, is_filtered, ordering = expect_type(relation, list, "a relation")
            expect_strings(expect_type(ordering, list, "an ordering"), "an ordering")
            model = references.load_model(label)
            members = self._decoder.decode(expect_type(encoded, list, "a relation's members"))
            for member in members:
                expect_type(member, Model, "a prefetched object")
            if is_fetched:
                existing = self._omit_missing(members)
                prefetched = orm.PrefetchedObjects(model, existing, bool(is_filtered), ordering)
                orm.set_prefetched_objects(instance, name, prefetched)

    def _omit_missing(self, items: list[Any]) -> list[Any]:
        return [item for item in items if id(item) not in self._missing_ids]


def _is_still_related(
    instance: Model, name: str, related: Model | None, entry: InstanceEntry
) -> bool:
    """Return False if the fetched `instance` may no longer refer to `related`."""
    fields = {field.name: field for field in instance._meta.concrete_fields if field.is_relation}
    field: Any = fields.get(name)
    if field is None:  # The relation is reverse or generic.
        return related is not None or not entry.get("is_current")
    expected = None if related is None else vars(related).get(field.target_field.attname)
    return bool(vars(instance).get(field.attname) == expected)

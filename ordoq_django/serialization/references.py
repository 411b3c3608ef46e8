"""References to the rows of model instances, and the queries that resolve them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from django.apps import apps
from django.conf import settings
from django.db.models import Model

from .._internals import orm
from ..core.errors import SerializationError
from .validation import NotLoadableError, expect_type

# Django documents `_meta`, `_state` and `_base_manager`.
# ruff: noqa: SLF001


class RowReference(NamedTuple):
    model: type[Model]
    pk: Any
    database: str


type Rows = dict[RowReference, Model]


def is_saved(instance: Model) -> bool:
    key = instance.pk
    has_key = None not in key if isinstance(key, tuple) else key is not None
    return has_key and not instance._state.adding


def dump_reference(instance: Model) -> list[str]:
    if not is_saved(instance):
        raise SerializationError(f"an unsaved {type(instance).__name__}")
    options, database = instance._meta, instance._state.db
    reference = [options.label_lower, options.pk.value_to_string(instance)]
    return reference if database in (None, "default") else [*reference, str(database)]


def load_reference(data: object) -> RowReference:
    parts = [expect_type(part, str, "a row's key") for part in expect_type(data, list, "a row")]
    label, key, database = parts if len(parts) == 3 else [*parts, "default"]
    model = load_model(label)
    if database not in settings.DATABASES:  # Another database may have another row with this key.
        raise NotLoadableError(f"DATABASES lacks {database[:80]!r}")
    try:
        pk = model._meta.pk.to_python(key)
    except Exception:
        raise NotLoadableError(f"the primary key of {label} has another type") from None
    return RowReference(model, tuple(pk) if isinstance(pk, list) else pk, database)


def load_model(label: object) -> type[Model]:
    app_label, model_name = expect_type(label, str, "a model's label").split(".")
    try:
        return apps.get_model(app_label, model_name)
    except LookupError:
        raise NotLoadableError(f"the model {str(label)[:150]} does not exist") from None


def fetch_rows(references: Iterable[RowReference]) -> Rows:
    """Return the rows that exist, with one query for each model and database."""
    keys = defaultdict[tuple[type[Model], str], list[Any]](list)
    for reference in set(references):
        keys[reference.model, reference.database].append(reference.pk)
    rows: Rows = {}
    for (model, database), pks in keys.items():
        # Bypass the router, because a replica may not have the row yet.
        query = model._base_manager.using(database)
        # Only the database can match a key under its collation, which may ignore case.
        if len(pks) == 1:
            found = dict(zip(pks, query.filter(pk=pks[0]).order_by(), strict=False))
        else:
            found = query.order_by().in_bulk(pks)
        rows |= {RowReference(model, pk, database): row for pk, row in found.items()}
    return rows


def fetch_row(reference: RowReference) -> Model:
    if (row := fetch_rows([reference]).get(reference)) is None:
        raise make_missing_row_error(reference.model, reference.pk)
    return row


def make_missing_row_error(model: type[Model], pk: object) -> Exception:
    message = f"The job's {model._meta.label} with the primary key {pk!r} has been deleted."
    return model.DoesNotExist(message)


def build_placeholder(reference: RowReference) -> Model:
    """Return an instance that has only its primary key. No code of the model runs."""
    instance = orm.allocate_instance(reference.model)
    instance._state.adding, instance._state.db = False, reference.database
    if reference.pk is not None:
        instance.pk = reference.pk
    return instance

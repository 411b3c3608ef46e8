"""System checks for configuration errors that do not prevent start-up."""

from collections.abc import Collection, Iterator
from typing import Any

from django.conf import settings
from django.core.checks import CheckMessage, Error, Info, Tags, Warning, register
from django.db import DatabaseError
from django.utils.module_loading import autodiscover_modules
lazy from django.urls import get_resolver

from ._internals.django import is_development_mail_backend
from .config import settings as conf
from .config.resolution import TIMEOUT_CLAMP_HINT, Config
from .context.carriers import Carrier
from .context.propagation import ContextCapturer
from .core.errors import InvalidJob
from .core.text import escape_unprintable
from .core.values import suggest_name
from .execution.schedule_registry import find_schedule_error, get_schedules
from .lifecycle import server_detection
from .store.loader import JobLoader
from .task import registry
lazy from .backend import OrdoqBackend
lazy from .durable.worker import run_job
lazy from .forwarding.aliases import check_alias
lazy from .store.audit import MAX_CHECKED_JOBS, find_unloadable_jobs


@register("ordoq")
def check(**kwargs: Any) -> list[CheckMessage]:
    config = conf.load()
    return [
        *_check_setting_names(),
        *_check_tasks(config),
        *_check_aliases(),
        *_check_schedules(),
        *_check_timeouts(config),
        *_check_forwarding(config),
        *_check_store(config),
    ]


@register(Tags.mail, deploy=True)
def check_wrapped_mail_backend(**kwargs: Any) -> list[CheckMessage]:
    """Apply Django's `mail.E001` to the backend that Ordoq's wraps, which Django does not see."""
    mailer = getattr(settings, "MAILERS", {}).get("default", {})
    if mailer.get("BACKEND") != conf.MAIL_BACKEND:
        return []
    backend = mailer.get("OPTIONS", {}).get("backend") or conf.load().email_backend
    if not is_development_mail_backend(backend):
        return []
    message = f"The 'default' entry of MAILERS queues mail for a development backend ({backend})."
    hint = "Set its 'backend' option, or ORDOQ_EMAIL_BACKEND, to a backend that delivers mail."
    return [Error(message, hint=hint, id="mail.E001")]


@register("ordoq", Tags.database)
def check_stored_jobs(
    databases: Collection[str] | None = None, **kwargs: Any
) -> list[CheckMessage]:
    """Report the stored jobs that this release cannot load. `migrate` runs this too."""
    config = conf.load()
    if config.store is None or config.store not in (databases or ()):
        return []
    _import_tasks()
    loader = JobLoader(config, ContextCapturer(config.carriers))
    try:
        report = find_unloadable_jobs(config.store, loader)
    except DatabaseError:  # The tables have not been created yet.
        return []
    hint = "Restore the code, set aliases= on a renamed task, or cancel the jobs."
    messages: list[CheckMessage] = []
    for cause, ids in report.ids_by_cause.items():
        text = f"{len(ids):,} stored job(s) cannot be loaded, such as {ids[0]}: {cause}."
        messages.append(Warning(escape_unprintable(text), hint=hint, id="ordoq.W010"))
    for task in report.sampled_tasks:
        text = f"Only {MAX_CHECKED_JOBS:,} of the stored jobs of {task} were checked."
        messages.append(Info(escape_unprintable(text), id="ordoq.I001"))
    return messages


def check_forwarding_targets(config: Config) -> None:
    """Fail at start-up for an invalid backend alias, which would otherwise fail mid-deploy."""
    for preset in filter(config.get_forwarding_alias, config.presets):
        check_alias(preset, config.presets[preset], OrdoqBackend, run_job.func)


def _check_setting_names() -> Iterator[CheckMessage]:
    for name in dir(settings):
        if name.partition("_")[0] == "ORDOQ" and name not in conf.DEFAULTS:
            hint = suggest_name(name, conf.DEFAULTS).strip() or None
            yield Warning(f"{name} is not one of Ordoq's settings.", hint, id="ordoq.W001")


def _import_tasks() -> None:
    # A task is registered only when its module is imported.
    autodiscover_modules("tasks")
    if getattr(settings, "ROOT_URLCONF", None):
        get_resolver().url_patterns  # noqa: B018


def _check_aliases() -> Iterator[CheckMessage]:
    owners = dict(registry)
    for path, task in sorted(registry.items()):
        for alias in task.aliases:
            if (owner := owners.setdefault(alias, task)) is not task:
                message = f"The alias {alias!r} also refers to {owner.path}."
                hint = "Remove it from aliases=, so that each path refers to one task."
                yield Error(message, hint=hint, obj=path, id="ordoq.E005")


def _check_tasks(config: Config) -> Iterator[CheckMessage]:
    _import_tasks()
    for path, task in sorted(registry.items()):
        preset = task.options.get("preset", "default")
        if preset != "default" and preset not in config.presets:
            yield Warning(
                f"The preset {preset!r} is not defined, so this task gets Normal priority, the "
                "base timeout and no retries.",
                hint=f"Add it to ORDOQ_PRESETS.{suggest_name(preset, config.presets)}",
                obj=path,
                id="ordoq.W002",
            )
        try:
            config.resolve_spec(task.func, path, task.options)
        except InvalidJob as error:
            yield Error(str(error), id="ordoq.E001")


def _check_schedules() -> Iterator[CheckMessage]:
    for path, task in sorted(get_schedules().items()):
        if message := find_schedule_error(task):
            yield Error(message, obj=path, id="ordoq.E004")


def _check_timeouts(config: Config) -> Iterator[CheckMessage]:
    for message in config.describe_clamped_timeouts():
        yield Warning(message, hint=TIMEOUT_CLAMP_HINT, id="ordoq.W003")


def _find_unserializable_carriers(config: Config) -> list[Carrier]:
    return [
        carrier for carrier in config.carriers if not (carrier.can_store or carrier.is_recreated)
    ]


def _check_store(config: Config) -> Iterator[CheckMessage]:
    if config.store is None:
        for name, preset in config.presets.items():
            if preset.get("dedicated") or preset.get("store") == "always":
                message = f"The preset {name!r} needs the store, so its jobs stay in memory."
                yield Warning(message, hint="Set ORDOQ_STORE to a database.", id="ordoq.W006")
            if preset.get("rate"):
                message = f"The rate limit of the preset {name!r} is enforced per process."
                yield Warning(message, hint="Set ORDOQ_STORE to a database.", id="ordoq.W008")
        for path in sorted(get_schedules()):
            message = "A schedule needs the store, so this schedule will never fire."
            yield Error(message, hint="Set ORDOQ_STORE to a database.", obj=path, id="ordoq.E003")
        return
    if config.eager or (config.eager is None and server_detection.get_thread_restriction()):
        for path in sorted(get_schedules()):
            message = "Jobs run in the caller here (see ORDOQ_EAGER), so no schedule will fire."
            hint = "Have your host's scheduler call a view or a command that enqueues the task."
            yield Warning(message, hint=hint, obj=path, id="ordoq.W009")
    for carrier in _find_unserializable_carriers(config):
        yield Warning(
            f"The carrier {carrier.name} cannot be serialized, so no job is persisted.",
            hint="Give it a 'resume' attribute, or name the thread-local itself in ORDOQ_CONTEXT.",
            id="ordoq.W007",
        )
    if "ordoq_django" in getattr(settings, "TENANT_APPS", ()):
        yield Error(
            "No process would claim jobs from a tenant's own copy of Ordoq's tables.",
            hint="List 'ordoq_django' in SHARED_APPS, and not in TENANT_APPS.",
            id="ordoq.E002",
        )


def _check_forwarding(config: Config) -> Iterator[CheckMessage]:
    carriers = _find_unserializable_carriers(config)
    for preset in filter(config.get_forwarding_alias, config.presets):
        if carriers:
            yield Warning(
                f"The carrier {carriers[0].name} is not propagated to jobs that the preset "
                f"{preset!r} forwards.",
                hint="Name the thread-local itself in ORDOQ_CONTEXT, or pass it as an argument.",
                id="ordoq.W004",
            )
        backend = settings.TASKS.get(config.get_forwarding_alias(preset), {}).get("BACKEND", "")
        if backend.endswith((".ImmediateBackend", ".DummyBackend")):
            yield Warning(
                f"The preset {preset!r} forwards jobs to {backend}, which does not store them.",
                hint="Name a durable backend in TASKS before you deploy.",
                id="ordoq.W005",
            )

"""The tasks that have a `cron` or `every` option."""

import os
import sys

from django.apps import apps

from . import definition
from .definition import TaskDefinition

# Keyed by source file and qualified name, then by dotted path, because one file can be imported
# under two module names.
schedules_by_source: dict[tuple[str, str], dict[str, TaskDefinition]] = {}
revision = object()  # Replaced whenever a schedule is registered.


def register_schedule(task: TaskDefinition) -> None:
    global revision
    module_name = task.__module__
    filename = getattr(sys.modules.get(module_name), "__file__", None)
    source = os.path.realpath(filename) if filename else module_name
    key = source, task.path.removeprefix(module_name)
    schedules_by_source.setdefault(key, {})[task.path] = task
    revision = object()


def get_schedules() -> dict[str, TaskDefinition]:
    """Return each scheduled task once, by dotted path."""
    all_aliases = [list(aliases.values()) for aliases in list(schedules_by_source.values())]
    tasks = map(_select_canonical_task, filter(None, all_aliases))
    return {task.path: task for task in tasks}


def _select_canonical_task(aliases: list[TaskDefinition]) -> TaskDefinition:
    """Prefer the module name of an installed app, because every server imports that one."""
    if len(aliases) > 1:
        aliases.sort(key=lambda task: apps.get_containing_app_config(task.__module__) is None)
    return aliases[0]


def find_schedule_error(task: TaskDefinition) -> str | None:
    """Return why a schedule of `task` cannot fire, or None."""
    if isinstance(task.func, TaskDefinition) and task.func.trigger is not None:
        return (
            f"{task.path} has two schedule decorators, and only the outer one fires. Define a "
            "separate task for each schedule."
        )
    if not definition.is_importable(task):
        return (
            f"The schedule of {task.path} cannot fire, because importing that path does not give "
            "the scheduled task. Make @ordoq_task the outermost decorator, and do not assign the "
            "task to another name."
        )
    return None

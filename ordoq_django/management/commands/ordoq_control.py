import time
from argparse import ArgumentParser
from contextlib import suppress
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from ...core import values
from ...core.errors import OrdoqError
from ...core.ids import parse_process_id
from ...core.records import STORE
from ...core.text import escape_unprintable
from ...lifecycle import current
from ...monitoring.database_source import BULK_ACTION_STATES
from ...monitoring.diagnostics import format_job_count
from ...monitoring.job_info import ACTIVE_FILTER_STATES, JobFilter
from ...monitoring.protocol import Action, ActionResult


class Command(BaseCommand):
    help = "Control the project's queues and the jobs in its store."
    requires_system_checks = ()

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "action",
            type=lambda text: values.normalize_text(text).replace("_", "-"),
            choices=[action.value for action in Action],
        )
        parser.add_argument(
            "target",
            nargs="*",
            help="pause, resume: a preset (default: all). cancel: jobs' ids, or a name. "
            "lock, unlock: a job's name. retry, discard: failed jobs' ids. "
            "close-gate: the reason. run: a scheduled task's dotted path.",
        )
        bulk_group = parser.add_argument_group("To cancel, retry or discard many persisted jobs")
        bulk_group.add_argument(
            "--all",
            type=values.normalize_text,
            choices=(*ACTIVE_FILTER_STATES, "failed"),
            help="Select all jobs in this state, after a confirmation prompt.",
        )
        bulk_group.add_argument("--task", default="", help="Filter by the task's dotted path.")
        bulk_group.add_argument("--preset", default="", help="Filter by preset.")
        bulk_group.add_argument(
            "--no-input", "--noinput", action="store_true", help="Do not prompt."
        )

    def handle(self, *args: Any, target: list[str], **options: Any) -> None:
        action = Action(options["action"])
        job_filter = JobFilter(options["all"] or "", options["task"], options["preset"])
        try:
            if any(job_filter):
                self._apply_bulk_action(action, job_filter, target, not options["no_input"])
            elif len(target) > 1 and all(map(parse_process_id, target)):
                self._apply_to_job_ids(action, target)
            else:
                self._apply_action(action, " ".join(target))
        except OrdoqError as error:
            raise CommandError(escape_unprintable(str(error))) from None

    def _apply_to_job_ids(self, action: Action, job_ids: list[str]) -> None:
        error_messages = []
        for job_id in job_ids:
            try:
                self._apply_action(action, job_id)
            except (CommandError, OrdoqError) as error:
                error_messages.append(escape_unprintable(f"{job_id}: {error}"))
        if error_messages:
            raise CommandError("\n".join(error_messages))

    def _apply_action(self, action: Action, target: str) -> None:
        job_service = current.get_runtime().job_service
        results = job_service.broadcast_action(action, target or None, of_all_users=True)
        for result in results:
            style = self.style.ERROR if result.is_failure else None
            line = f"{result.source}: {escape_unprintable(result.text)}"
            self.stdout.write(line, self.style.SUCCESS if result.changed else style)
        if not results:
            raise CommandError("No process of this project is running Ordoq on this host.")
        if any(result.is_failure for result in results):
            raise CommandError(f"{action} failed in {_describe_failed_sources(results)}.")
        if not any(result.changed for result in results):
            raise CommandError(f"No active job has the id or name {target[:200]!r}.")

    def _apply_bulk_action(
        self, action: Action, job_filter: JobFilter, target: list[str], should_confirm: bool
    ) -> None:
        allowed_states = ACTIVE_FILTER_STATES if action is Action.CANCEL else ("failed",)
        if target or action not in BULK_ACTION_STATES or job_filter.state not in allowed_states:
            raise CommandError(
                "A bulk action takes no target. Use cancel with --all waiting, delayed or running, "
                "or retry or discard with --all failed."
            )
        database = current.get_runtime().job_service.database
        rows = database.select_rows(job_filter)
        counted_at = time.time()
        if should_confirm and (row_count := rows.count()):
            _require_confirmation(f"{action} {format_job_count(row_count)}")
        changed_count = database.apply_bulk_action(action, rows, counted_at)
        summary = action.format_summary(jobs=format_job_count(changed_count))
        self.stdout.write(summary, self.style.SUCCESS)


def _describe_failed_sources(results: list[ActionResult]) -> str:
    processes = [result for result in results if result.source != STORE]
    sources = []
    if failure_count := sum(result.is_failure for result in processes):
        sources.append(f"{failure_count} of {len(processes)} processes")
    if any(result.is_failure and result.source == STORE for result in results):
        sources.append("the store")
    return " and in ".join(sources)


def _require_confirmation(description: str) -> None:
    with suppress(EOFError):
        if values.normalize_text(input(f"Really {description}? [y/N] ")) in ("y", "yes"):
            return
    raise CommandError("Nothing was changed. Answer yes, or pass --no-input.")

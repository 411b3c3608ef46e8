import json
import shutil
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from ...core import values
from ...core.errors import OrdoqError, SourceUnavailable
from ...core.text import escape_unprintable
from ...ipc import address
from ...lifecycle import current
from ...monitoring import display
from ...monitoring.diagnostics import Diagnostic, collect_diagnostics
from ...monitoring.job_info import FILTER_STATES, JobFilter, JobList, merge_job_lists
from ...monitoring.process_status import describe_configured_presets
from ...monitoring.status import StatusReport
from ..terminal import draw_diagnostic, draw_table

_NO_PROCESS_MESSAGE = """\
No process of this project is running Ordoq on this host.
If you expect one, run this as the server's user or as root, with the server's
settings module, SECRET_KEY, ALLOWED_HOSTS and database. Under systemd's
PrivateTmp, set ORDOQ_RUNTIME_DIR."""


class Command(BaseCommand):
    help = "Show the status of the project's processes on this host and of its store, or list jobs."
    requires_system_checks = ()

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print JSON, one report per line.")
        mode = parser.add_mutually_exclusive_group()
        mode.add_argument("--check", action="store_true", help="Exit with 1 if there is an error.")
        mode.add_argument(
            "--watch", nargs="?", const="2", metavar="SECONDS", help="Refresh until Ctrl-C."
        )
        mode.add_argument(
            "--jobs",
            type=values.normalize_text,
            choices=FILTER_STATES,
            help="List the jobs in a state.",
        )
        mode.add_argument("--job", metavar="ID_OR_NAME", help="Show a job and its tracebacks.")
        parser.add_argument("--task", default="", help="Filter --jobs by a task's dotted path.")
        parser.add_argument("--preset", default="", help="Filter --jobs by preset.")

    def handle(self, *args: Any, **options: Any) -> None:
        as_json = options["json"]
        if (options["task"] or options["preset"]) and not options["jobs"]:
            raise CommandError("--task and --preset require --jobs, such as --jobs failed.")
        try:
            if options["jobs"]:
                job_filter = JobFilter(options["jobs"], options["task"], options["preset"])
                self._list_jobs(job_filter, as_json)
            elif options["job"] is not None:
                self._show_job(options["job"].strip(), as_json)
            elif options["watch"] is not None:
                self._watch_status(options["watch"], as_json)
            else:
                self._print_status(as_json, check=options["check"])
        except OrdoqError as error:
            raise CommandError(escape_unprintable(str(error))) from None

    def _watch_status(self, interval: str, as_json: bool) -> None:
        interval_seconds = values.parse_value("--watch", values.parse_positive_duration, interval)
        with suppress(KeyboardInterrupt):
            while True:
                self._print_status(as_json, clear=self.stdout.isatty())
                self.stdout.flush()
                time.sleep(interval_seconds)

    def _print_status(self, as_json: bool, *, clear: bool = False, check: bool = False) -> None:
        job_service = current.get_runtime().job_service
        status = job_service.get_status(of_all_users=True, checks_writability=check)
        diagnostics = collect_diagnostics(status)
        if as_json:
            self.stdout.write(json.dumps(status.to_dict()))
        else:
            prefix = "\x1b[H\x1b[2J" if clear else ""
            self.stdout.write(prefix + "\n\n".join(self._render_sections(status, diagnostics)))
        errors = [diagnostic.text for diagnostic in diagnostics if diagnostic.severity == "error"]
        if check and errors:
            raise CommandError(escape_unprintable("; ".join(errors)))

    def _render_sections(
        self, status: StatusReport, diagnostics: list[Diagnostic]
    ) -> Iterator[str]:
        if not address.SUPPORTED:
            yield "This system has no Unix sockets, so other processes are not visible."
        elif not status.has_processes:
            yield _NO_PROCESS_MESSAGE
        width = shutil.get_terminal_size().columns
        lines = [
            line
            for diagnostic in diagnostics
            for line in draw_diagnostic(diagnostic, width, self.style)
        ]
        yield "\n".join(lines) or self.style.SUCCESS("No problems found.")
        if counts := status.store.counts:
            yield "In the store: " + ", ".join(
                f"{jobs:,} {state}" for state, jobs in counts.items()
            )
        if not status.totals["presets"]:
            status.totals["presets"] = describe_configured_presets(current.get_config())
        yield from map(self._render_table, display.build_tables(status))

    def _render_table(self, table: display.Table) -> str:
        return "\n".join(draw_table(table, shutil.get_terminal_size().columns, self.style))

    def _list_jobs(self, job_filter: JobFilter, as_json: bool) -> None:
        job_service = current.get_runtime().job_service
        job_list = job_service.list_unpersisted_jobs(job_filter, of_all_users=True)
        try:
            job_list = merge_job_lists([job_list, job_service.database.list_jobs(job_filter)])
        except SourceUnavailable:
            if job_list.jobs:
                self._print_jobs(job_filter, job_list, as_json)
            raise
        self._print_jobs(job_filter, job_list, as_json)

    def _print_jobs(self, job_filter: JobFilter, job_list: JobList, as_json: bool) -> None:
        if as_json:
            self.stdout.write(json.dumps(job_list.to_dict()))
        elif job_list.jobs:
            table = display.build_job_table(f"Jobs: {job_filter.state}", job_list)
            self.stdout.write(self._render_table(table))
        else:
            self.stdout.write("No jobs match.")

    def _show_job(self, id_or_name: str, as_json: bool) -> None:
        job = current.get_runtime().job_service.get_job(id_or_name, of_all_users=True)
        if as_json:
            self.stdout.write(json.dumps(job.to_dict()))
            return
        for name, value in display.build_job_details(job):
            self.stdout.write(f"{name:16} {value}")
        for heading, lines in display.build_attempt_list(job):
            self.stdout.write(f"\n{heading}", self.style.ERROR)
            for line in lines:
                self.stdout.write(f"  {line}")

import time
from argparse import ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from ...core.status import QueueState
from ...core.values import suggest_name
from ...lifecycle import current, sigterm


class Command(BaseCommand):
    help = "Run stored jobs, those of dedicated presets included. It serves no HTTP."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--preset", action="append", default=[], help="Run only this preset's jobs. Repeatable."
        )
        parser.add_argument("--burst", action="store_true", help="Exit once no job is due.")

    def handle(self, *args: Any, preset: list[str], burst: bool, **options: Any) -> None:
        runtime = current.get_runtime()
        store, queue = runtime.store, runtime.queue
        if store is None:
            raise CommandError("There is no store: ORDOQ_STORE is False, or ORDOQ_EAGER is True.")
        known_presets = {"default", *runtime.config.presets}
        for name in set(preset) - known_presets:
            raise CommandError(f"There is no preset {name!r}.{suggest_name(name, known_presets)}")
        if not store.repository.has_tables():
            raise CommandError("The store's tables are missing. Run manage.py migrate.")
        if queue.state is QueueState.CREATED:
            current.start_queue()
        sigterm.install_handler()
        sigterm.start_watcher()
        store.start_serving(preset, fires_schedules=not burst)
        while not (
            burst and store.is_exhausted and not store.scheduler_adapter.has_runnable_jobs()
        ):
            time.sleep(0.05 if burst else 1)

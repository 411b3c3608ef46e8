"""Builds the status of this process. It never includes job arguments or results."""

import os
import sysconfig
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from types import FrameType
from typing import cast

from .._internals.python import get_frames_by_thread
from ..config.resolution import MAIL_PRESET, Config
from ..core import history
from ..core.calls import Call
from ..core.events import TERMINAL_EVENTS
from ..core.policy import get_priority_name
from ..core.records import Attempt
from ..core.status import PresetUsage
from ..core.text import truncate_text
from ..ipc.peers import Peers
from .job_info import MAX_LISTED
from .status import AttemptStatus, PresetStatus, ProcessStatus, RecentFailure

_EMPTY_USAGE = PresetUsage(0, False, dict.fromkeys(TERMINAL_EVENTS, 0))
MAX_PRESETS = 1000  # In addition to the presets that the settings define.
_LIBRARY_PATHS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


def build_process_status(peers: Peers) -> ProcessStatus:
    queue, config = peers.queue, peers.config
    status = queue.get_status()
    now, oldest = status.now, status.oldest_ready_at
    by_priority, by_preset = Counter[int](), Counter[str]()
    for depth_key, count in status.depth.items():
        by_priority[depth_key.priority] += count
        by_preset[depth_key.preset] += count
    names = list(dict.fromkeys(("default", *config.presets, *status.presets, *by_preset)))
    executed = [
        entry for entry in history.read_entries(status.history) if entry.run_seconds is not None
    ]
    frames = get_frames_by_thread() if status.stuck or status.stuck_calls else {}
    return {
        **cast(ProcessStatus, asdict(status.stats)),
        "pid": os.getpid(),
        "slot": peers.process_index,
        "origin": queue.ids.origin,
        "responsive": True,
        "problems": status.problems,
        "store_problem": queue.store.problem if queue.store else None,
        "oldest_wait": None if oldest is None else round(now - oldest, 3),
        "by_priority": {get_priority_name(key): by_priority[key] for key in sorted(by_priority)},
        "presets": {
            name: _describe_preset(
                config, name, by_preset[name], status.presets.get(name, _EMPTY_USAGE)
            )
            for name in names[: len(config.presets) + MAX_PRESETS]
        },
        "running": [_describe_attempt(attempt, now) for attempt in _select_oldest(status.running)],
        "stuck_threads": [
            _describe_attempt(attempt, now) | {"at": _format_location(frames.get(attempt.thread))}
            for attempt in _select_oldest(status.stuck)
        ]
        + [
            _describe_call(name, call, now) | {"at": _format_location(frames.get(call.thread))}
            for name, call in status.stuck_calls[:MAX_LISTED]
        ],
        "recent_failures": cast(list[RecentFailure], list(peers.dispatcher.recent_failures)),
        "refusals": dict(status.rejections),
        "wait_time": _compute_percentiles([entry.wait_seconds or 0.0 for entry in executed]),
        "run_time": _compute_percentiles([entry.run_seconds or 0.0 for entry in executed]),
    }


def describe_configured_presets(config: Config) -> dict[str, PresetStatus]:
    """Describe the configured presets, with all counters at zero."""
    return {
        name: _describe_preset(config, name, 0, _EMPTY_USAGE)
        for name in ("default", *config.presets)
    }


def _describe_preset(config: Config, name: str, queued: int, usage: PresetUsage) -> PresetStatus:
    is_mail = config.queues_mail and name == MAIL_PRESET
    # Resolve the options of a task that sets only its preset.
    spec = config.resolve_spec(
        print, name, config.get_mail_options() if is_mail else {"preset": name}
    )
    preset_options = config.presets.get(name, {})
    return {
        "priority": get_priority_name(spec.priority),
        "timeout": spec.timeout,
        "retry": spec.retries,
        "concurrency": preset_options.get("concurrency"),
        "backend": preset_options.get("backend"),
        "fallback": preset_options.get("fallback"),
        "rate": str(spec.rate) if spec.rate else None,
        "queued": queued,
        "in_flight": usage.in_flight,
        "paused": usage.paused,
        "ended": {
            event.removeprefix("task."): count for event, count in usage.terminal_counts.items()
        },
    }


def _select_oldest(attempts: Sequence[Attempt]) -> list[Attempt]:
    return sorted(attempts, key=lambda attempt: attempt.started_at)[:MAX_LISTED]


def _describe_attempt(attempt: Attempt, now: float) -> AttemptStatus:
    job = attempt.job
    return {
        "id": job.id,
        "name": job.name and truncate_text(job.name, 200),
        "task": job.spec.path,
        "preset": job.spec.preset,
        "attempt": attempt.number,
        "elapsed": round(now - attempt.started_at, 3),
        "timeout": attempt.timeout,
        "progress": job.progress,
    }


def _describe_call(queue_name: str, call: Call, now: float) -> AttemptStatus:
    return {
        "id": "",
        "name": None,
        "task": "(a log handler or a receiver)" if queue_name == "report" else f"(a {queue_name})",
        "preset": "",
        "attempt": 1,
        "elapsed": round(now - call.started_at, 3),
        "timeout": round(call.deadline - call.started_at, 3),
        "progress": None,
    }


def _format_location(innermost: FrameType | None) -> str | None:
    """Locate the innermost frame in project code, which is more useful than a library's frame."""
    frame = innermost
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_PATHS):
        frame = frame.f_back
    frame = frame or innermost
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


def _compute_percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    seconds.sort()
    quantiles = {"p50": 0.5, "p95": 0.95, "max": 1.0}
    return {
        name: round(seconds[round(quantile * (len(seconds) - 1))], 6)
        for name, quantile in quantiles.items()
    }

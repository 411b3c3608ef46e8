"""The validated settings, and how a task's options combine with them into a `TaskSpec`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..context.carriers import Carrier
from ..core.errors import InvalidJob
from ..core.policy import Limits, Priority
from ..core.records import TaskSpec
from ..core.retries import build_retry_fields
from ..core.values import DEFAULT_RETRIES
from .intervals import StoreIntervals
from .options import SPEC_FIELDS, UnsetRetryOn, check_database

TIMEOUT_CLAMP_HINT = "Set timeout= on the task, which is exact, or widen ORDOQ_TIMEOUT_RANGE."
EXTEND_TIMEOUT_HINT = (
    "For more time, set timeout= on the task, call touch() as it works, or widen "
    "ORDOQ_TIMEOUT_RANGE."
)

MAIL_PRESET = "email"
# Defaults for mail jobs, which the preset can override. The retries span more than an hour.
_MAIL_OPTIONS = {"priority": int(Priority.HIGH), "retry": 24, "backoff": 2.0, "store": "always"}


@dataclass(frozen=True, slots=True)
class Config:
    limits: Limits
    presets: Mapping[str, Mapping[str, Any]]
    databases: frozenset[str]
    health_gate: Callable[[], Any] | None
    health_interval: float
    carriers: tuple[Carrier, ...]
    listed_variables: frozenset[object]  # These are stored even if their names suggest credentials.
    autostart: bool
    eager: bool | None
    runtime_dir: Path | None
    email_backend: str
    queues_mail: bool  # Whether the settings use Ordoq's mail backend.
    store: str | None  # The alias of the store's database.
    max_stored: int
    keep_failed: float
    poll_interval: float
    store_intervals: StoreIntervals

    def resolve_spec(
        self, func: Callable[..., Any], path: str, options: Mapping[str, Any], **fields: Any
    ) -> TaskSpec:
        """Build a `TaskSpec` from `options`, falling back to the preset and then to the defaults.

        `fields` holds the `TaskSpec` fields that no option sets.
        """
        limits = self.limits
        name = options.get("preset", "default")
        preset = self.presets.get(name, {})
        merged = {"preset": name, "priority": int(Priority.NORMAL), **preset, **options}
        timeout, advice = options.get("timeout"), ""
        if timeout is None:
            base_timeout = preset.get("timeout") or limits.timeout
            timeout = limits.derive_timeout(base_timeout, merged["priority"])
            if self._is_clamped(base_timeout):
                advice = f". {EXTEND_TIMEOUT_HINT}"
        elif timeout > limits.max_timeout:
            raise InvalidJob(
                f"{path}: 'timeout' must not exceed ORDOQ_MAX_TIMEOUT ({limits.max_timeout:g}s), "
                f"got {timeout:g}s. Lower 'timeout', or raise ORDOQ_MAX_TIMEOUT."
            )
        check_database(path, options, self.databases)
        resolved = {SPEC_FIELDS[key]: value for key, value in merged.items() if key in SPEC_FIELDS}
        if "retry_on" in merged:
            resolved |= build_retry_fields(merged["retry_on"])
            if not isinstance(merged["retry_on"], UnsetRetryOn):
                resolved.setdefault("retries", DEFAULT_RETRIES)
        resolved |= {"timeout": timeout, "timeout_advice": advice}
        resolved["listed_variables"] = self.listed_variables
        resolved["runs_locally"] = not preset.get("backend")
        if merged.get("store") == "never" and (options.get("cron") or options.get("every")):
            raise InvalidJob(
                f"{path}: store='never' is incompatible with a schedule, whose occurrences are "
                "stored jobs. Remove one of the two options."
            )
        if preset.get("dedicated"):
            if merged.get("store") == "never":
                raise InvalidJob(
                    f"{path}: store='never' is incompatible with the dedicated preset {name!r}, "
                    "whose jobs reach a worker through the store. Remove one of the two options."
                )
            resolved["store"] = "always"
        return TaskSpec(func=func, path=path, **resolved | fields)

    def get_mail_options(self) -> dict[str, Any]:
        preset = self.presets.get(MAIL_PRESET, {})
        options = {key: preset.get(key, value) for key, value in _MAIL_OPTIONS.items()}
        if preset.get("backend"):  # The Tasks backend persists the jobs itself.
            options["store"] = preset.get("store", "auto")
        return options | {"preset": MAIL_PRESET}

    def get_forwarding_alias(self, preset: str) -> str | None:
        options = self.presets.get(preset, {})
        return options.get("backend") or options.get("fallback")

    def _is_clamped(self, base_timeout: float) -> bool:
        low, high = self.limits.timeout_range
        return not low <= base_timeout <= high

    def describe_clamped_timeouts(self) -> Iterator[str]:
        """Yield a message for each configured timeout that is outside `ORDOQ_TIMEOUT_RANGE`."""
        low, high = self.limits.timeout_range
        base_timeouts = {"ORDOQ_TIMEOUT": self.limits.timeout} | {
            f"ORDOQ_PRESETS[{name!r}]['timeout']": preset["timeout"]
            for name, preset in self.presets.items()
            if preset.get("timeout")
        }
        for setting, base_timeout in base_timeouts.items():
            if self._is_clamped(base_timeout):
                yield (
                    f"{setting} is {base_timeout:g}s, but derived timeouts are clamped to "
                    f"ORDOQ_TIMEOUT_RANGE ({low:g}s to {high:g}s)."
                )

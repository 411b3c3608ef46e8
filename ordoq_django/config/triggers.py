"""The triggers that determine when a scheduled task is due: `cron` and `every`."""

import math
import time
from dataclasses import dataclass
from datetime import UTC, tzinfo

from django.utils import timezone
lazy from cronsim import CronSimError

from ..core import values
from ..core.values import ParseError
from .cron import find_next_occurrence

_CRON_ALIASES = {
    "hourly": "0 * * * *",
    "daily": "0 0 * * *",
    "midnight": "0 0 * * *",
    "weekly": "0 0 * * 0",
    "monthly": "0 0 1 * *",
    "yearly": "0 0 1 1 *",
    "annually": "0 0 1 1 *",
}


@dataclass(frozen=True)
class Cron:
    expression: str

    def __str__(self) -> str:
        return self.expression

    @property
    def zone_name(self) -> str | None:
        return timezone.get_default_timezone_name()

    def get_next_occurrence(self, timestamp: float, zone: tzinfo | None = None) -> float:
        return find_next_occurrence(
            self.expression, timestamp, zone or timezone.get_default_timezone()
        )


@dataclass(frozen=True)
class Every:
    """Intervals are counted from the Unix epoch, so a restart does not shift the occurrences."""

    seconds: float
    zone_name = None

    def __str__(self) -> str:
        for unit_seconds, unit in ((86400, "d"), (3600, "h"), (60, "m")):
            if not self.seconds % unit_seconds:
                return f"every {self.seconds / unit_seconds:g}{unit}"
        return f"every {self.seconds:g}s"

    def get_next_occurrence(self, timestamp: float) -> float:
        count = math.floor(timestamp / self.seconds) + 1
        if count * self.seconds <= timestamp:  # The float division can round down.
            count += 1
        return count * self.seconds


type Trigger = Cron | Every


def parse_cron(value: object) -> Cron:
    expected = "a cron expression, such as '0 3 * * *'"
    text = " ".join(values.normalize_text(value).split())
    trigger = Cron(_CRON_ALIASES.get(text.removeprefix("@"), text))
    try:
        if len(text) <= 200 and trigger.get_next_occurrence(time.time(), UTC) < math.inf:
            return trigger
    except CronSimError as error:
        raise ParseError(expected, f" {error}.") from None
    raise ParseError(expected, " It would never fire.")


def parse_interval(value: object) -> Every:
    if (seconds := values.parse_positive_duration(value)) < 1:
        raise ParseError("a duration of a second or more")
    return Every(seconds)

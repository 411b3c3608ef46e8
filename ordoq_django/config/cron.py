"""Cron expressions: cronsim, with wrapping ranges and with the DST rule for six fields too."""

import math
import re
from datetime import UTC, datetime, tzinfo
from functools import partial

lazy from cronsim import CronSim

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
# The values and names of each field, from seconds to weekdays.
_FIELDS: tuple[tuple[range, tuple[str, ...]], ...] = (
    (range(60), ()),
    (range(60), ()),
    (range(24), ()),
    (range(1, 32), ()),
    (range(1, 13), _MONTHS),
    (range(7), _WEEKDAYS),
)
_RANGE = re.compile(r"(?<![^,])(\w+)-(\w+)(?:/([1-9][0-9]*))?(?![^,])", re.ASCII)


def find_next_occurrence(expression: str, timestamp: float, zone: tzinfo) -> float:
    """Return the first occurrence after `timestamp`, or infinity. Raise `CronSimError`."""
    fields = _expand_wrapping_ranges(expression.split())
    if len(fields) != 6:
        return _find_next_match(" ".join(fields), timestamp, zone)
    # cronsim handles skipped and repeated times only for five fields, so match seconds separately.
    seconds, minutes = f"{fields[0]} * * * * *", " ".join(fields[1:])
    minute = timestamp - 60
    while (minute := _find_next_match(minutes, minute, zone)) < math.inf:
        occurrence = _find_next_match(seconds, max(timestamp, minute - 1), UTC)
        if occurrence < minute + 60:
            return occurrence
    return math.inf


def _find_next_match(expression: str, timestamp: float, zone: tzinfo) -> float:
    matches = map(datetime.timestamp, CronSim(expression, datetime.fromtimestamp(timestamp, zone)))
    # During the second pass of a repeated DST hour, cronsim returns the first pass's match again.
    return next((match for match in matches if match > timestamp), math.inf)


def _expand_wrapping_ranges(fields: list[str]) -> list[str]:
    """Rewrite each range whose end is below its start, such as `FRI-SUN`, as a list."""
    if len(fields) not in (5, 6):
        return fields
    return [
        _RANGE.sub(partial(_expand_range, values, names), field)
        for field, (values, names) in zip(fields, _FIELDS[-len(fields) :], strict=True)
    ]


def _expand_range(values: range, names: tuple[str, ...], match: re.Match[str]) -> str:
    indexes = {f"{value:0{width}}": values.index(value) for value in values for width in (1, 2)}
    indexes |= {name: index for index, name in enumerate(names)}
    start, end = indexes.get(match[1].lower()), indexes.get(match[2].lower())
    if start is None or end is None or start <= end:
        return match[0]
    return ",".join(map(str, [*values[start:], *values[: end + 1]][:: int(match[3] or 1)]))

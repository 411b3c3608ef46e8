"""The encodings of the types whose values contain no other values."""

import base64
import pathlib
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from django.utils.safestring import SafeString

from ..core.errors import SerializationError
from .validation import NotLoadableError, expect_type


class ScalarCodec(NamedTuple):
    tag: str
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]
    json_type: Any = str


def dump_zone(zone: tzinfo | None) -> str | float | None:
    """Return the name of `zone`, or its fixed offset in seconds east of UTC."""
    if zone is None:
        return None
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    if (offset := zone.utcoffset(None)) is None:
        raise SerializationError(f"a time zone of the type {type(zone).__name__}")
    seconds = offset.total_seconds()
    return int(seconds) if seconds.is_integer() else seconds


def load_zone(zone: object) -> tzinfo | None:
    if zone is None:
        return None
    if not isinstance(zone, str):
        return timezone(timedelta(seconds=expect_type(zone, int | float, "a UTC offset")))
    try:
        return ZoneInfo(zone)
    except ZoneInfoNotFoundError:
        raise NotLoadableError(f"the time zone {zone[:80]!r} is not installed") from None


def _dump_time_value(value: datetime | time) -> object:
    # Any fixed offset, such as pydantic's `TzInfo`, loads as a `timezone`.
    return [value.replace(tzinfo=None).isoformat(), dump_zone(value.tzinfo), value.fold]


def _load_time_value(cls: type[datetime | time], parts: list[Any]) -> object:
    text, zone, fold = parts
    return cls.fromisoformat(text).replace(tzinfo=load_zone(zone), fold=fold)


def _dump_duration(delta: timedelta) -> object:
    return [delta.days, delta.seconds, delta.microseconds]


def _dump_bytes(data: bytes) -> str:
    return base64.b64encode(data).decode()


_load_bytes = partial(base64.b64decode, validate=True)

SCALAR_CODECS: dict[type, ScalarCodec] = {
    # Only large integers use this, because Python limits the length of decimal conversions.
    int: ScalarCodec("int", hex, partial(int, base=16)),
    bytes: ScalarCodec("bytes", _dump_bytes, _load_bytes),
    bytearray: ScalarCodec("bytearray", _dump_bytes, lambda text: bytearray(_load_bytes(text))),
    SafeString: ScalarCodec("safe", lambda text: text[:], SafeString),
    Decimal: ScalarCodec("decimal", str, Decimal),
    UUID: ScalarCodec("uuid", str, UUID),
    date: ScalarCodec("date", date.isoformat, date.fromisoformat),
    datetime: ScalarCodec("datetime", _dump_time_value, partial(_load_time_value, datetime), list),
    time: ScalarCodec("time", _dump_time_value, partial(_load_time_value, time), list),
    timedelta: ScalarCodec("timedelta", _dump_duration, lambda parts: timedelta(*parts), list),
    ZoneInfo: ScalarCodec("zone", dump_zone, load_zone),
    timezone: ScalarCodec("offset", dump_zone, load_zone, int | float),
    type(pathlib.Path()): ScalarCodec("path", str, pathlib.Path),
    pathlib.PurePosixPath: ScalarCodec("posix-path", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: ScalarCodec("windows-path", str, pathlib.PureWindowsPath),
}
SCALAR_CODECS_BY_TAG = {codec.tag: codec for codec in SCALAR_CODECS.values()}

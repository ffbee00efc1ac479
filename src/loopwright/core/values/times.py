"""Lengths of time and moments, as users give them."""

from __future__ import annotations

import math
from datetime import UTC, datetime, timedelta
from typing import Any

from .errors import ConfigError

_LONGEST = timedelta(days=365_000).total_seconds()  # beyond it, a deadline is no `datetime`


def seconds_in(name: str, length: Any) -> float:
    """Return a number of seconds or a `timedelta` as seconds. A negative one counts as none."""
    seconds = length.total_seconds() if isinstance(length, timedelta) else length
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not is_number or math.isnan(seconds) or seconds > _LONGEST:
        raise ConfigError(
            f"{name} must be a number of seconds or a timedelta, of at most 1,000 years, "
            f"not {length!r}."
        )
    return max(float(seconds), 0.0)


def timestamp_of(name: str, moment: Any) -> float:
    """Return a `datetime` as seconds since 1970. It must have a time zone."""
    if not isinstance(moment, datetime):
        raise ConfigError(
            f"{name} must be a datetime, such as datetime(2030, 1, 1, 9, tzinfo=UTC), "
            f"not {moment!r}."
        )
    if moment.utcoffset() is None:
        raise ConfigError(
            f"{name}={moment.isoformat()} has no time zone, so two machines could read it "
            "differently. Use .replace(tzinfo=UTC) if it is in UTC, or .astimezone() if it is "
            "this machine's local time."
        )
    return min(moment.timestamp(), datetime.now(UTC).timestamp() + _LONGEST)


def moment_at(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC)


def format_moment(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"

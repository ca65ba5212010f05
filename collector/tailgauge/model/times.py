"""Instants and time ranges.

An instant is a whole number of microseconds since 1970 in UTC, and a name that holds one ends in `_us`.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from tailgauge_agent.shared.errors import TailgaugeError

SECOND_US = 1_000_000
MINUTE_US = 60 * SECOND_US
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_PLAUSIBLE_AHEAD_US = 366 * DAY_US
_MAX_QUOTED_CHARACTERS = 60  # How much of an invalid time an error message repeats.


class TimeRange(NamedTuple):
    """A range of time that includes its start and excludes its end."""

    start_us: int
    end_us: int

    @property
    def length_us(self) -> int:
        return self.end_us - self.start_us

    def clip_to(self, other: "TimeRange") -> "TimeRange":
        """Returns the part that lies inside the other range. It has no length if they do not overlap."""
        start_us = max(self.start_us, other.start_us)
        end_us = min(self.end_us, other.end_us)
        return TimeRange(start_us, max(end_us, start_us))

    def extend_to(self, other: "TimeRange") -> "TimeRange":
        """Returns the shortest range that contains both."""
        return TimeRange(min(self.start_us, other.start_us), max(self.end_us, other.end_us))

    def overlaps(self, other: "TimeRange") -> bool:
        return self.start_us < other.end_us and other.start_us < self.end_us

    def widen(self, margin_us: int) -> "TimeRange":
        """Returns the range with a margin added at both ends."""
        return TimeRange(self.start_us - margin_us, self.end_us + margin_us)

    def align_inward(self, step_us: int) -> "TimeRange":
        """Shrinks the range to the whole steps inside it, such as whole minutes.

        If it holds no whole step, the result is an empty range at its end.
        """
        start_us = ceil_to(self.start_us, step_us)
        end_us = floor_to(self.end_us, step_us)
        if start_us < end_us:
            return TimeRange(start_us, end_us)
        return TimeRange(self.end_us, self.end_us)

    def align_outward(self, step_us: int) -> "TimeRange":
        """Grows the range to cover every step that it touches, such as whole minutes."""
        return TimeRange(floor_to(self.start_us, step_us), ceil_to(self.end_us, step_us))

    def split_around(self, inner: "TimeRange") -> tuple["TimeRange", "TimeRange"]:
        """Returns the parts before and after a range that lies inside this one. Either may be empty."""
        return TimeRange(self.start_us, inner.start_us), TimeRange(inner.end_us, self.end_us)


def to_datetime(unix_us: int) -> datetime:
    return _EPOCH + timedelta(microseconds=int(unix_us))


def to_unix_us(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1)


def floor_to(unix_us: int, step_us: int) -> int:
    """Rounds an instant down to a multiple of the step."""
    return unix_us // step_us * step_us


def ceil_to(unix_us: int, step_us: int) -> int:
    """Rounds an instant up to a multiple of the step."""
    return -floor_to(-unix_us, step_us)


# A time outside this range comes from an unset clock or a wrong unit. Since all stored data lies inside it,
# queries also use it to mean "all time".
PLAUSIBLE_TIMES = TimeRange(
    to_unix_us(datetime(2015, 1, 1, tzinfo=UTC)), to_unix_us(datetime(2100, 1, 1, tzinfo=UTC))
)


def get_plausible_times(now_us: int) -> TimeRange:
    """Returns the times that arriving data could have: from 2015 until about a year from now."""
    return TimeRange(PLAUSIBLE_TIMES.start_us, now_us + _MAX_PLAUSIBLE_AHEAD_US)


def format_rfc3339(moment: datetime) -> str:
    """Formats a time in UTC, such as 2026-12-21T14:00:00Z."""
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")


def parse_rfc3339(text: str, name: str) -> datetime:
    """Parses a time that has a zone, and returns it in UTC.

    `name` is the flag or parameter that held the text, for the error message.
    """
    # An unescaped "+" in a URL arrives as a space, so put it back in front of the zone's offset.
    normalized = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:\d\d)$", r"\1+\2", text.strip().upper())
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(normalized)
        if moment.tzinfo:
            return moment.astimezone(UTC)
    quoted = text[:_MAX_QUOTED_CHARACTERS]
    raise TailgaugeError(
        f"'{name}' must be a time with its zone, such as 2026-12-21T14:00:00Z, not {quoted!r}"
    )


def subtract_ranges(time_range: TimeRange, others: Iterable[TimeRange]) -> list[TimeRange]:
    """Returns the parts of a range that none of the other ranges covers, in order."""
    overlaps = (other.clip_to(time_range) for other in others if other.overlaps(time_range))
    uncovered = []
    start_us = time_range.start_us
    for covered in merge_ranges(overlaps, 0):
        uncovered.append(TimeRange(start_us, covered.start_us))
        start_us = covered.end_us
    uncovered.append(TimeRange(start_us, time_range.end_us))
    return [part for part in uncovered if part.length_us]


def merge_ranges(ranges: Iterable[TimeRange], max_gap_us: int) -> list[TimeRange]:
    """Sorts ranges, and merges those that overlap or are at most `max_gap_us` apart."""
    merged: list[TimeRange] = []
    for time_range in sorted(ranges):
        if merged and time_range.start_us <= merged[-1].end_us + max_gap_us:
            merged[-1] = TimeRange(merged[-1].start_us, max(merged[-1].end_us, time_range.end_us))
        else:
            merged.append(time_range)
    return merged

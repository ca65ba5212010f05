"""Instants are whole microseconds since 1970, UTC. Ranges are half-open."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from tailgauge_agent.errors import TailgaugeError

SECOND_US = 1_000_000
MINUTE_US = 60 * SECOND_US
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Range(NamedTuple):
    start_us: int
    end_us: int

    @property
    def length_us(self) -> int:
        return self.end_us - self.start_us

    def cut_to(self, other: "Range") -> "Range":
        """Empty if they do not overlap."""
        start_us = max(self.start_us, other.start_us)
        return Range(start_us, max(min(self.end_us, other.end_us), start_us))

    def overlaps(self, other: "Range") -> bool:
        return self.start_us < other.end_us and other.start_us < self.end_us

    def widened(self, margin_us: int) -> "Range":
        return Range(self.start_us - margin_us, self.end_us + margin_us)

    def inner(self, step_us: int) -> "Range":
        """The whole steps inside. Empty, and placed at the end, if there are none."""
        start_us, end_us = ceil_to(self.start_us, step_us), floor_to(self.end_us, step_us)
        return Range(start_us, end_us) if start_us < end_us else Range(self.end_us, self.end_us)

    def around(self, inner: "Range") -> tuple["Range", "Range"]:
        """What lies before and after a part of it."""
        return Range(self.start_us, inner.start_us), Range(inner.end_us, self.end_us)

    def outer(self, step_us: int) -> "Range":
        return Range(floor_to(self.start_us, step_us), ceil_to(self.end_us, step_us))


def to_datetime(unix_us: int) -> datetime:
    return _EPOCH + timedelta(microseconds=int(unix_us))


def to_unix_us(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1)


def floor_to(unix_us: int, step_us: int) -> int:
    return unix_us // step_us * step_us


def ceil_to(unix_us: int, step_us: int) -> int:
    return -floor_to(-unix_us, step_us)


# A time outside these comes from an unset clock or a wrong unit.
PLAUSIBLE = Range(to_unix_us(datetime(2015, 1, 1, tzinfo=UTC)), to_unix_us(datetime(2100, 1, 1, tzinfo=UTC)))


def plausible_at(now_us: int) -> Range:
    return Range(PLAUSIBLE.start_us, now_us + 366 * DAY_US)


def rfc3339(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")


def parse_rfc3339(text: str, name: str) -> datetime:
    # An unescaped + in a URL arrives as a space.
    mended = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:\d\d)$", r"\1+\2", text.strip().upper())
    try:
        moment = datetime.fromisoformat(mended)
        if moment.tzinfo:
            return moment.astimezone(UTC)
    except (ValueError, OverflowError):
        pass
    raise TailgaugeError(
        f"'{name}' must be a time with its zone, such as 2026-12-21T14:00:00Z, not {text[:60]!r}"
    )


def without(span: Range, others: Iterable[Range]) -> list[Range]:
    """Its parts that none of the others covers, in order."""
    covered = join_ranges((one.cut_to(span) for one in others if one.overlaps(span)), 0)
    edges_us = [span.start_us, *(edge_us for one in covered for edge_us in one), span.end_us]
    return [part for part in map(Range, edges_us[::2], edges_us[1::2]) if part.length_us]


def join_ranges(ranges: Iterable[Range], gap_us: int) -> list[Range]:
    """In order, with those that lie within `gap_us` of each other made one."""
    joined: list[Range] = []
    for span in sorted(ranges):
        if joined and span.start_us <= joined[-1].end_us + gap_us:
            joined[-1] = Range(joined[-1].start_us, max(joined[-1].end_us, span.end_us))
        else:
            joined.append(span)
    return joined

"""When each row of an nvidia-smi log was taken. The logs have no zone, and often no clock at all."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import count

from tailgauge.model.times import PLAUSIBLE, SECOND_US, rfc3339

ZONE_ASSUMED = "its times have no zone and were read in this machine's; --zone gives another"

_CLOCK = re.compile(r"\d\d?:\d\d:\d\d(\.\d+)?")
_SECONDS = re.compile(r"\d+(\.\d+)?(e[-+]?\d\d?)?", re.IGNORECASE)
_DAY_SECONDS = 86400


@dataclass(frozen=True)
class LogFacts:
    """What the user says of a log or a benchmark's results, as it does not say so itself."""

    node: str | None = None
    deployment: str | None = None
    zone: tzinfo | None = None  # None is this machine's.
    start: datetime | None = None


def row_times(
    rows: Sequence[Mapping[str, str]], gpus: Sequence[str], facts: LogFacts, modified: datetime
) -> tuple[list[float | None], str | None]:
    """Unix seconds, None where a row's is unreadable, and whatever had to be assumed."""
    dated = next((name for name in ("timestamp", "date") if name in rows[0]), None)
    if dated:
        texts = [
            row["timestamp"] if dated == "timestamp" else f"{row['date']} {row.get('time', '')}"
            for row in rows
        ]
        moments = [_moment(text) for text in texts]
        zoneless = any(moment and not moment.tzinfo for moment in moments)
        return [
            _unix_seconds(moment, facts.zone) if moment else None for moment in moments
        ], ZONE_ASSUMED if zoneless and not facts.zone else None

    if "time" in rows[0]:
        offsets = _offsets([row["time"] for row in rows])
        assumed = "its rows have no date"
    else:
        counters = {gpu: count(0.0) for gpu in gpus}
        offsets = [next(counters[gpu]) for gpu in gpus]
        assumed = "its rows have no time, and were taken as a second apart"
    known = [offset for offset in offsets if offset is not None]
    if not known or min(known) * SECOND_US >= PLAUSIBLE.start_us:
        return offsets, None
    origin = facts.start.timestamp() - min(known) if facts.start else modified.timestamp() - max(known)
    if not facts.start:
        assumed += f"; it was placed to end at the file's own time, {rfc3339(modified)}"
        assumed += ", and --start gives its true beginning"
    times = [None if offset is None else origin + offset for offset in offsets]
    return times, None if facts.start and "time" in rows[0] else assumed


def _moment(text: str) -> datetime | None:
    if _SECONDS.fullmatch(text) and PLAUSIBLE.start_us <= float(text) * SECOND_US < PLAUSIBLE.end_us:
        return datetime.fromtimestamp(float(text), UTC)
    try:
        # Only the year first: 07/08/2026 could be either of two days. A date alone is no time.
        return datetime.fromisoformat(text.replace("/", "-")) if _CLOCK.search(text) else None
    except ValueError:
        return None


def _unix_seconds(moment: datetime, zone: tzinfo | None) -> float | None:
    try:
        return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp()
    except (ValueError, OverflowError):
        return None


def _offsets(cells: Sequence[str]) -> list[float | None]:
    """From seconds, or from a clock that may pass midnight."""
    offsets: list[float | None] = []
    days, last = 0, 0.0
    for cell in cells:
        if not _CLOCK.fullmatch(cell):
            offsets.append(float(cell) if _SECONDS.fullmatch(cell) else None)
            continue
        hours, minutes, seconds = map(float, cell.split(":"))
        since_midnight = timedelta(hours=hours, minutes=minutes, seconds=seconds).total_seconds()
        days += since_midnight < last - _DAY_SECONDS / 2
        last = since_midnight
        offsets.append(since_midnight + days * _DAY_SECONDS)
    return offsets

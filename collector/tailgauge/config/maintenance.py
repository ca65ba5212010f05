"""`[[maintenance]]`."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time
from zoneinfo import ZoneInfo

from tailgauge.config import values
from tailgauge.config.mistakes import UnfitError
from tailgauge.config.table import Reader, Table
from tailgauge.model.objectives import EACH, Maintenance, Weekly
from tailgauge.model.times import PLAUSIBLE, to_datetime

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")

_EARLIEST, _LATEST = map(to_datetime, PLAUSIBLE)


def read_maintenance(top: Table, zone: ZoneInfo) -> tuple[Maintenance, ...]:
    windows = []
    for table in top.tables("maintenance"):
        table.allow(("reason", "deployment", "weekdays", "start", "end"))
        reason = table.need("reason", values.text, '"driver upgrade"')
        deployment = table.get("deployment", values.name)
        when = _weekly(table) if table.mentions("weekdays") else _once(table, zone)
        if reason and when:
            scope = {"reason": reason, "deployment": None if deployment == EACH else deployment}
            windows.append(Maintenance.model_validate(scope | when))
    return tuple(windows)


def _once(table: Table, zone: ZoneInfo) -> dict[str, object]:
    start, end = (table.need(key, _moment(zone), "2026-12-21T02:00:00") for key in ("start", "end"))
    if start and end and end <= start:
        table.fault("end", "is not after start", "Make it later")
    return {"start": start, "end": end} if start and end else {}


def _weekly(table: Table) -> dict[str, object]:
    weekdays = tuple(sorted(table.each("weekdays", _weekday)))
    start, end = (table.need(key, _time_of_day, '"02:00"') for key in ("start", "end"))
    return {"weekly": Weekly(weekdays=weekdays, start=start, end=end)} if start and end else {}


def _weekday(value: object) -> int:
    word = value.strip().lower() if isinstance(value, str) else value
    if word in WEEKDAYS:
        return WEEKDAYS.index(word)
    return values.choice({day[:3]: number for number, day in enumerate(WEEKDAYS)})(word)


def _moment(zone: ZoneInfo) -> Reader[datetime]:
    def read(value: object) -> datetime:
        # A date alone is refused: an end may mean that day's start or its close.
        if isinstance(value, str) and re.match(r"\s*\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d", value):
            with suppress(ValueError):
                value = datetime.fromisoformat(value.strip().upper())
        if not isinstance(value, datetime):
            raise UnfitError(
                "is not a date with a time",
                "Write one such as 2026-12-21T02:00:00, or add weekdays for a weekly window",
            )
        if not _EARLIEST.year <= value.year < _LATEST.year:
            raise UnfitError(f"is not between {_EARLIEST.year} and {_LATEST.year}", "Check the year")
        moment = (value if value.tzinfo else _on_the_clock_of(zone, value)).astimezone(UTC)
        _check_whole_minute(moment)
        return moment

    return read


def _on_the_clock_of(zone: ZoneInfo, wall: datetime) -> datetime:
    first, second = wall.replace(tzinfo=zone), wall.replace(tzinfo=zone, fold=1)
    if first.timestamp() > second.timestamp():
        raise UnfitError(f"does not exist in {zone}, where the clocks skip it", "Choose a time that does")
    if first.timestamp() < second.timestamp():
        offsets = " or ".join(one.isoformat()[-6:] for one in (first, second))
        raise UnfitError(f"comes twice in {zone}, where the clocks go back", f"Add the offset, {offsets}")
    return first


def _time_of_day(value: object) -> time:
    if isinstance(value, str) and re.fullmatch(r"\d?\d:\d\d(:\d\d)?", written := value.strip()):
        with suppress(ValueError):
            hours, _, rest = re.sub("^24:00", "00:00", written).partition(":")
            value = time.fromisoformat(f"{hours:0>2}:{rest}")
    if not isinstance(value, time):
        raise UnfitError(
            "is not a time of day", 'Write one such as "02:00", or remove weekdays for a single window'
        )
    _check_whole_minute(value)
    return value


def _check_whole_minute(moment: datetime | time) -> None:
    if moment.second or moment.microsecond:
        raise UnfitError(
            "is not a whole minute, and requests are counted by the minute", "Make its seconds 00"
        )

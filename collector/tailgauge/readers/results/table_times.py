"""A column of times: dates as programs and spreadsheets write them, epoch times, or a running clock."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple

import pandas as pd

from tailgauge.model.times import to_unix_us
from tailgauge.readers.results.placing import plausible_ns
from tailgauge.readers.results.table_columns import Column
from tailgauge.readers.results.table_numbers import AmbiguousError, quantity
from tailgauge.readers.results.values import UNIT_SECONDS
from tailgauge.readers.smi_times import ZONE_ASSUMED

_YEAR_LAST = re.compile(r"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?!\d),?(.*)")
_YEAR_FIRST = re.compile(r"(\d{4})([./])(\d\d?)\2(\d\d?)(?!\d),?(.*)")
_NAMED_MONTH = re.compile(
    r"(?=.*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)).*\d.*\W\d\d", re.IGNORECASE
)
_CLOCK = re.compile(r"(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)")
_OFFSET_NAME = re.compile(r"\s*(?:GMT|UTC)(?=[-+]\d)")  # The parser would turn the sign round.
_SHEET_EPOCH = datetime.fromisoformat("1899-12-30")  # In the zone of the sheet.
_SHEET_DAYS = (42005, 73051)  # 2015 to 2099.
_DAY_SECONDS = 86400
_LONGEST = 60


class Time(NamedTuple):
    ns: int
    is_dated: bool = True  # Since 1970. Otherwise, since midnight or the start of the run.


class Clock:
    """Reads the cells of a table's time columns, in the order of its rows."""

    def __init__(self, cells: Sequence[str], zone: tzinfo | None) -> None:
        self.assumed: dict[str, None] = {}
        self._zone = zone
        self._days, self._last_seconds = 0, 0.0
        dates = [parts for cell in cells if (parts := _YEAR_LAST.fullmatch(cell))]
        # Nobody writes the month first with dots.
        day_first = any(int(parts[1]) > 12 or parts[2] == "." for parts in dates)
        month_first = any(int(parts[3]) > 12 for parts in dates)
        self._day_first = None if day_first == month_first else day_first

    def read(self, cell: str, column: Column, decimal_mark: str | None) -> Time:
        """Raises ValueError if it is no time."""
        zone = UTC if column.is_utc else self._zone
        if len(cell) > _LONGEST:
            raise ValueError
        if parts := _CLOCK.fullmatch(cell):
            return self._running(
                int(parts[1]) * 3600 + int(parts[2]) * 60 + float(parts[3].replace(",", "."))
            )
        try:
            size, unit = quantity(cell, decimal_mark)
        except ValueError:
            return self._dated(self._moment(cell), zone)
        # The plausible years are less than a thousandfold apart, so the size tells the unit.
        for per_unit_ns in (10**9, 10**6, 10**3, 1):
            if plausible_ns(size * per_unit_ns):
                return Time(round(size * per_unit_ns / 1000) * 1000)
        if unit := unit or column.unit:
            if not 0 <= size * UNIT_SECONDS[unit] < 1e9:
                raise ValueError
            return Time(round(size * UNIT_SECONDS[unit] * 1e9), is_dated=False)
        if _SHEET_DAYS[0] <= size < _SHEET_DAYS[1]:
            self.assumed[f"column {column.heading!r} was read as a spreadsheet's count of days"] = None
            return self._dated(_SHEET_EPOCH + timedelta(milliseconds=round(size * _DAY_SECONDS * 1000)), zone)
        raise UnitlessTimeError

    def _running(self, since_midnight: float) -> Time:
        self._days += since_midnight < self._last_seconds - _DAY_SECONDS / 2
        self._days -= since_midnight > self._last_seconds + _DAY_SECONDS / 2 and self._days > 0
        self._last_seconds = since_midnight
        return Time(round((since_midnight + self._days * _DAY_SECONDS) * 1e9), is_dated=False)

    def _moment(self, cell: str) -> datetime:
        if parts := _YEAR_LAST.fullmatch(cell):
            first, second, year = int(parts[1]), int(parts[3]), int(parts[4])
            if self._day_first is None and first != second:
                raise AmbiguousError("may have the day or the month first; save the dates as 2026-12-21")
            day, month = (first, second) if self._day_first else (second, first)
            cell = f"{year + 2000 * (year < 100)}-{month:02}-{day:02}{parts[5]}"
        elif parts := _YEAR_FIRST.fullmatch(cell):
            cell = f"{parts[1]}-{parts[3]:0>2}-{parts[4]:0>2}{parts[5]}"
        elif not (re.match(r"\d{4}-\d\d?-\d|\d{8}T", cell) or _NAMED_MONTH.match(cell)):
            raise ValueError  # The parser below would take what is missing from today.
        try:
            return datetime.fromisoformat(cell)
        except ValueError:
            return pd.Timestamp(_OFFSET_NAME.sub("", cell).replace(" @ ", " ")).to_pydatetime(warn=False)

    def _dated(self, moment: datetime, zone: tzinfo | None) -> Time:
        if not 2000 < moment.year < 2200:
            raise ValueError
        if not moment.tzinfo:
            if not zone:
                self.assumed[ZONE_ASSUMED] = None
            moment = moment.replace(tzinfo=zone).astimezone(UTC)
        if not (unix_ns := plausible_ns(to_unix_us(moment) * 1000)):
            raise ValueError
        return Time(unix_ns)


class UnitlessTimeError(ValueError):
    """A number that is too small for a date. It could be counted from the start of the run."""

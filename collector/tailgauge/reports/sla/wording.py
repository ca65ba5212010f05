"""The words and figures that the formats have in common."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from tailgauge.model import units
from tailgauge.model.requests import Vantage
from tailgauge.model.sla_report import Report

UNKNOWN = "unknown"
TO_COME = "to come"
SIMULATED = "Simulated data"


class Wording:
    def __init__(self, report: Report) -> None:
        self._zone = ZoneInfo(report.zone)
        self._start, self._end = report.start.astimezone(self._zone), report.end.astimezone(self._zone)
        self.scope = "Whole fleet" if report.tenant is None else report.tenant
        self.edition = "Preview" if report.revision is None else f"Revision {report.revision}"
        self.dates = self.between(report.start, report.end)
        self.period = f"Week {report.week}" if report.week else self.dates
        self.this, self.previous = (
            ("This week", "Last week") if report.week else ("This period", "Period before")
        )
        self.title = f"SLA report, {self.scope}, {self.period}"

        simulated = [each.simulated for each in report.deployments]
        self._is_mixed = any(simulated) and not all(simulated)
        self.simulated: str | None = None
        if self._is_mixed:
            self.simulated = f"{SIMULATED} in part. What is marked so did not happen on any real machine."
        elif report.simulated or any(simulated):
            self.simulated = f"{SIMULATED}. This did not happen on any real machine."

    @property
    def days(self) -> list[date]:
        first, last = self._start.date(), (self._end - timedelta(microseconds=1)).date()
        return [first + timedelta(days) for days in range((last - first).days + 1)]

    def marked(self, name: str, simulated: bool) -> str:
        return f"{name} (simulated)" if simulated and self._is_mixed else name

    def moment(self, moment: datetime) -> str:
        local = moment.astimezone(self._zone)
        return f"{_date(local)}, {self.clock(local)}"

    def day_of(self, moment: datetime) -> str:
        return day_label(moment.astimezone(self._zone))

    def clock(self, moment: datetime) -> str:
        """With the zone's short name, as an hour comes twice when the clocks go back."""
        local = moment.astimezone(self._zone)
        return f"{local:%H:%M:%S %Z}" if local.second else f"{local:%H:%M %Z}"

    def between(self, start: datetime, end: datetime) -> str:
        start, end = start.astimezone(self._zone), end.astimezone(self._zone)
        if start.time() != time.min or end.time() != time.min:
            return f"{self.moment(start)} to {self.moment(end)}"
        first, last = start.date(), end.date() - timedelta(1)
        if first >= last:
            return _date(first)
        return f"{_date(first).removesuffix(f' {last.year}')} to {_date(last)}"


def known(text: str) -> str:
    """A customer reads "n/a" as "does not apply"."""
    return UNKNOWN if text == units.UNKNOWN else text


def number(value: float | None, digits: int = 0) -> str:
    """A small figure keeps three digits, so that it never reads as 0."""
    if value is None:
        return UNKNOWN
    while digits and 0 < abs(value) < 10 ** (2 - digits) and digits < 9:
        digits += 1
    return f"{value:,.{digits}f}"


def share(ratio: float | None) -> str:
    """Rounded down, as coverage is."""
    return UNKNOWN if ratio is None else f"{int(round(ratio * 100, 6))}%"


def lasting(seconds: float) -> str:
    """Finer than `format_duration`, since a customer may check it against their own records."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "min")) if hours else ((minutes, "min"), (rest, "s"))
    return " ".join(f"{count:,} {unit}" for count, unit in parts if count) or "0 s"


def seconds_between(start: datetime, end: datetime) -> float:
    # Subtracting two times of one zone would go by the wall clock.
    return end.timestamp() - start.timestamp()


def vantage(measured_at: Vantage | None) -> str:
    return UNKNOWN if measured_at is None else measured_at.value


def day_label(day: date) -> str:
    return f"{day:%a} {day.day} {day:%b}"


def _date(day: date) -> str:
    return f"{day.day} {day:%b %Y}"

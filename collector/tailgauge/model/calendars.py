"""Days, weeks and months on a zone's wall clock. Across daylight saving a day has 23 or 25 hours."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from tailgauge.model.objectives import Period
from tailgauge.model.times import (
    DAY_US,
    HOUR_US,
    MINUTE_US,
    PLAUSIBLE,
    Range,
    parse_rfc3339,
    to_datetime,
    to_unix_us,
)
from tailgauge_agent.errors import TailgaugeError


def zone_named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name.strip())
    except (KeyError, ValueError, OSError):
        raise TailgaugeError(f"{name[:60]!r} is not a time zone; give one such as Europe/Berlin") from None


def local(unix_us: int, zone: ZoneInfo) -> datetime:
    return to_datetime(unix_us).astimezone(zone)


def on_the_clock(day: date, zone: ZoneInfo, at: time = time.min) -> int:
    return to_unix_us(datetime.combine(day, at, zone))


def days_in(span: Range, zone: ZoneInfo) -> dict[date, Range]:
    """Each cut to the range."""
    first, last = (local(unix_us, zone).date() for unix_us in (span.start_us, span.end_us - 1))
    days = (first + timedelta(days=number) for number in range((last - first).days + 1))
    cut = {day: _between(day, day + timedelta(days=1), zone).cut_to(span) for day in days}
    return {day: part for day, part in cut.items() if part.length_us}


def week_of(unix_us: int, zone: ZoneInfo) -> str:
    return f"{local(unix_us, zone):%G-W%V}"


def week_named(text: str) -> str:
    """In its one spelling."""
    return f"{_monday(text):%G-W%V}"


def week_range(week: str, zone: ZoneInfo) -> Range:
    monday = _monday(week)
    return _between(monday, monday + timedelta(days=7), zone)


def month_range(text: str, zone: ZoneInfo) -> Range:
    if not (match := re.fullmatch(r"(20\d\d)-(0[1-9]|1[0-2])", text.strip(), re.ASCII)):
        raise TailgaugeError(f"a month is written like 2026-12, not {text[:60]!r}")
    return _months(date(int(match[1]), int(match[2]), 1), 1, zone)


def range_named(text: str, zone: ZoneInfo, now_us: int) -> Range:
    """A week, month or day, a length up to now, or two times."""
    first, dots, last = (text := text.strip()).partition("..")
    if dots:
        return Range(
            to_unix_us(parse_rfc3339(first, "its start")), to_unix_us(parse_rfc3339(last, "its end"))
        )
    if match := re.fullmatch(r"(\d{1,3})([mhd])", text, re.ASCII):
        return Range(now_us - int(match[1]) * {"m": MINUTE_US, "h": HOUR_US, "d": DAY_US}[match[2]], now_us)
    if "W" in text.upper():
        return week_range(text, zone)
    with suppress(ValueError, TailgaugeError):
        if len(text) <= len("2026-12"):
            return month_range(text, zone)
        if 2000 < (day := date.fromisoformat(text)).year < 2100:
            return _between(day, day + timedelta(days=1), zone)
    forms = "24h, 2026-12-21, 2026-W51, 2026-12 or two RFC 3339 times with .. between them"
    raise TailgaugeError(f"a period is written like {forms}, not {text[:60]!r}")


def period_ending(period: Period, end_us: int, zone: ZoneInfo) -> Range:
    """A calendar period is given whole, so it may go on past `end_us`."""
    if isinstance(period, int):
        # On the wall clock, so that seven days are the week even when it has 169 hours.
        start_us = to_unix_us(local(end_us, zone) - timedelta(days=period))
        return Range(start_us, end_us)
    if period == "week":
        return week_range(week_of(end_us - 1, zone), zone)
    today, months = local(end_us - 1, zone).date(), 1 if period == "month" else 3
    return _months(date(today.year, today.month - (today.month - 1) % months, 1), months, zone)


def _monday(week: str) -> date:
    if not (match := re.fullmatch(r"(\d{4})-?W(\d\d?)", week.strip().upper(), re.ASCII)):
        raise TailgaugeError(f"a week is written like 2026-W51, not {week[:60]!r}")
    year, number = int(match[1]), int(match[2])
    if not to_datetime(PLAUSIBLE.start_us).year <= year <= to_datetime(PLAUSIBLE.end_us - DAY_US).year:
        raise TailgaugeError(f"no data can be from the year {year}")
    try:
        return date.fromisocalendar(year, number, 1)
    except ValueError:
        raise TailgaugeError(f"{year} has weeks 1 to {date(year, 12, 28):%V}, and no week {number}") from None


def _months(first: date, count: int, zone: ZoneInfo) -> Range:
    return _between(first, (first + timedelta(days=31 * count)).replace(day=1), zone)


def _between(first: date, after: date, zone: ZoneInfo) -> Range:
    return Range(on_the_clock(first, zone), on_the_clock(after, zone))

"""The time axis that charts share. Vega knows no zone but UTC and the browser's, so ticks are made here."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from functools import cached_property
from typing import Any
from zoneinfo import ZoneInfo

import altair as alt

from tailgauge.charts.colours import CAUSE_COLOURS, CAUSE_SIGNS
from tailgauge.charts.figures import TIP, Key, Rows, given, of, own_colour
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Incident
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, SECOND_US, ceil_to, to_datetime, to_unix_us

UTC_ZONE = ZoneInfo("UTC")

_TICKS_SECONDS = (
    0.25,
    0.5,
    1,
    2,
    5,
    10,
    15,
    30,
    60,
    120,
    300,
    600,
    900,
    1800,
    3600,
    7200,
    10800,
    21600,
    43200,
)
_MOST_TICKS = 9
_MOST_NAMED = 4
_MOST_SIGNED = 40
_MOST_MARKED = 500


def to_ms(moment: datetime) -> int:
    return to_unix_us(moment) // 1000


@dataclass(frozen=True)
class TimeAxis:
    """The range, and the incidents that every chart marks."""

    start: datetime
    end: datetime
    incidents: Sequence[Incident] = ()
    zone: ZoneInfo = UTC_ZONE

    @cached_property
    def values(self) -> dict[str, object]:
        """For `x`."""
        start_us, end_us = to_unix_us(self.start), to_unix_us(self.end)
        needed_us = max((end_us - start_us) // _MOST_TICKS, 1)
        fitting = (round(seconds * SECOND_US) for seconds in _TICKS_SECONDS)
        step_us = next((one for one in fitting if one >= needed_us), ceil_to(needed_us, DAY_US))
        if step_us < HOUR_US:
            ticks_us = list(range(ceil_to(start_us, step_us), end_us + 1, step_us))
        else:  # On the wall clock, so that they stay round across daylight saving.
            midnight = datetime.combine(self.start.astimezone(self.zone), time.min, self.zone)
            later = range(0, end_us - start_us + 2 * DAY_US, step_us)
            on_the_clock = {to_unix_us(midnight + timedelta(microseconds=one)) for one in later}
            ticks_us = sorted(one for one in on_the_clock if start_us <= one <= end_us)
        return {
            "span": [start_us // 1000, end_us // 1000],
            "ticks": [one // 1000 for one in ticks_us],
            "labels": [self._label(to_datetime(one).astimezone(self.zone), step_us) for one in ticks_us],
            "across": self.end.astimezone(self.zone).tzname(),
        }

    def when(self, unix_ms: int) -> str:
        return f"{to_datetime(unix_ms * 1000).astimezone(self.zone):%b %d %H:%M:%S %Z}"

    @property
    def keys(self) -> list[Key]:
        causes = dict.fromkeys(one.cause for one in self.incidents)
        return [
            Key(f"{CAUSE_SIGNS[one]} {one.label}", CAUSE_COLOURS[one], "area", opacity=0.45) for one in causes
        ]

    def marks(self, named: bool) -> dict[str, Rows]:
        """For `incident_layers`."""
        shown = [one for one in self.incidents if one.start < self.end and (one.end or self.end) > self.start]
        rows = [
            {
                "start": to_ms(max(one.start, self.start)),
                "end": to_ms(min(one.end or self.end, self.end)),
                "colour": CAUSE_COLOURS[one.cause],
                "text": CAUSE_SIGNS[one.cause] + f" {one.headline}" * (len(shown) <= _MOST_NAMED),
                "late": one.start > self.start + (self.end - self.start) * 0.6,
                "dy": 14 * place if len(shown) <= _MOST_NAMED else 0,
            }
            for place, one in enumerate(shown[:_MOST_MARKED])
        ]
        is_named = named and len(rows) <= _MOST_SIGNED
        return {
            "incidents": rows,
            "names": [row | {"at": row["end" if row["late"] else "start"]} for row in rows if is_named],
        }

    def tips(self, start_ms: int, end_ms: int, lines: Sequence[str]) -> dict[str, object]:
        """A row for `tip_layer`."""
        during = [
            f"{CAUSE_SIGNS[cause]} {headline}"
            for first_ms, last_ms, cause, headline in self._spans_ms
            if first_ms < end_ms and last_ms > start_ms
        ]
        return {
            "start": start_ms,
            "end": end_ms,
            "tip": "\n".join([self.when(start_ms), *lines, *during[:3]]),
        }

    @cached_property
    def _spans_ms(self) -> list[tuple[int, int, Cause, str]]:
        return [
            (to_ms(one.start), to_ms(one.end or self.end), one.cause, one.headline)
            for one in self.incidents[:_MOST_MARKED]
        ]

    def _label(self, moment: datetime, step_us: int) -> str:
        if step_us >= DAY_US or (step_us >= HOUR_US and moment.time() == time.min):
            return f"{moment:%a %b %d}" if step_us < 28 * DAY_US else f"{moment:%Y-%m-%d}"
        if step_us < SECOND_US:
            return f"{moment:%H:%M:%S.%f}"[:-4]
        return f"{moment:%H:%M:%S}" if step_us < MINUTE_US else f"{moment:%H:%M}"


def x(field: str) -> alt.X:
    axis = alt.Axis(
        values=given("ticks"),
        labelExpr="labels[indexof(ticks, datum.value)]",
        labelOverlap=True,
        labelSeparation=10,
        labelFlush=True,
        labelPadding=4,
        grid=False,
        # The zone goes in the corner, where it takes no height.
        titleX=-20,
        titleY=4,
        titleAlign="right",
    )
    return alt.X(field, type="quantitative", scale=alt.Scale(domain=given("span"), nice=False), axis=axis)


def incident_layers() -> list[alt.Chart]:
    """The stroke keeps a minute visible in a week."""
    bands = of("incidents").mark_rect(opacity=0.16, strokeWidth=1.5)
    names = of("names").mark_text(
        align=given("datum.late ? 'right' : 'left'"),
        dx=given("datum.late ? -3 : 3"),
        dy=given("datum.dy"),
        baseline="top",
        fontWeight="bold",
        limit=190,
    )
    return [
        bands.encode(
            x=x("start"), x2="end", color=own_colour(), stroke=alt.Stroke("colour:N", scale=None, legend=None)
        ),
        names.encode(x=x("at"), y=alt.value(2), text="text:N", color=own_colour()),
    ]


def tip_layer() -> Any:
    return of("tips").mark_rect(fill="transparent", clip=True).encode(x=x("start"), x2="end", tooltip=TIP)

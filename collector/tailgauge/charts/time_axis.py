"""The time axis that charts share. Vega knows no zone but UTC and the browser's, so ticks are made here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from functools import cached_property
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import altair as alt

from tailgauge.charts.colours import CAUSE_COLOURS, CAUSE_SIGNS
from tailgauge.charts.figures import TIP, Key, Rows, given, of, own_colour
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Incident, Mark
from tailgauge.model.times import (
    DAY_US,
    HOUR_US,
    MINUTE_US,
    SECOND_US,
    Range,
    ceil_to,
    join_ranges,
    to_datetime,
    to_unix_us,
)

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
_PIXELS = 600


class _Band(NamedTuple):
    start_ms: int
    end_ms: int
    cause: Cause
    headline: str


def to_ms(moment: datetime) -> int:
    return to_unix_us(moment) // 1000


@dataclass(frozen=True)
class TimeAxis:
    """The range, and the incidents that every chart marks."""

    start: datetime
    end: datetime
    incidents: Sequence[Incident | Mark] = ()
    zone: ZoneInfo = UTC_ZONE
    _told: dict[tuple[int, int], list[str]] = field(default_factory=dict, init=False)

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
        alike: dict[tuple[str, str], list[str]] = {}
        for cause in dict.fromkeys(one.cause for one in self._bands):
            alike.setdefault((CAUSE_SIGNS[cause], CAUSE_COLOURS[cause]), []).append(cause.label)
        return [
            Key(f"{sign} {', '.join(labels)}", colour, "area", opacity=0.45)
            for (sign, colour), labels in alike.items()
        ]

    def marks(self, named: bool) -> dict[str, Rows]:
        """For `incident_layers`."""
        bands, late_ms = self._bands, to_ms(self.start + (self.end - self.start) * 0.6)

        def text(one: _Band) -> str:
            words = [CAUSE_SIGNS[one.cause], *[one.headline] * (len(bands) <= _MOST_NAMED)]
            return " ".join(words[::-1] if one.start_ms > late_ms else words)  # The sign stays on its band.

        names = [
            {
                "at": one.end_ms if one.start_ms > late_ms else one.start_ms,
                "late": one.start_ms > late_ms,
                "colour": CAUSE_COLOURS[one.cause],
                "text": text(one),
                "dy": 14 * (place if len(bands) <= _MOST_NAMED else 0),
            }
            for place, one in enumerate(bands if named and len(bands) <= _MOST_SIGNED else [])
        ]
        rows = [
            {"start": one.start_ms, "end": one.end_ms, "colour": CAUSE_COLOURS[one.cause]} for one in bands
        ]
        # So many would hide the lines, so they become a strip along the top.
        return {"incidents" if len(bands) <= _MOST_SIGNED else "crowded": rows, "names": names}

    def tips(self, start_ms: int, end_ms: int, lines: Sequence[str]) -> dict[str, object]:
        """A row for `tip_layer`."""
        if (start_ms, end_ms) not in self._told:
            during = dict.fromkeys(
                f"{CAUSE_SIGNS[one.cause]} {one.headline}"
                for one in self._bands
                if one.start_ms < end_ms and one.end_ms > start_ms
            )
            self._told[start_ms, end_ms] = [self.when(start_ms), *list(during)[:_MOST_NAMED]]
        return {"start": start_ms, "end": end_ms, "tip": "\n".join([*self._told[start_ms, end_ms], *lines])}

    @cached_property
    def _bands(self) -> list[_Band]:
        """Like incidents that lie within a pixel or two are one."""
        near_us, spans = (
            (self.end - self.start) // timedelta(microseconds=_PIXELS),
            dict[tuple[Cause, str], list[Range]](),
        )
        whole = Range(to_unix_us(self.start), to_unix_us(self.end))
        for one in self.incidents:
            if (
                span := Range(to_unix_us(one.start), to_unix_us(one.end or self.end)).cut_to(whole)
            ).length_us:
                spans.setdefault((one.cause, one.headline), []).append(span)
        return sorted(
            _Band(span.start_us // 1000, span.end_us // 1000, *key)
            for key, own in spans.items()
            for span in join_ranges(own, near_us)
        )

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
    shared = {
        "x": x("start"),
        "x2": "end",
        "color": own_colour(),
        "stroke": alt.Stroke("colour:N", scale=None),
    }
    names = of("names").mark_text(
        align=given("datum.late ? 'right' : 'left'"),
        dx=given("datum.late ? -3 : 3"),
        dy=given("datum.dy"),
        baseline="top",
        fontWeight="bold",
        limit=190,
    )
    return [
        of("incidents").mark_rect(opacity=0.16, strokeWidth=1.5).encode(**shared),
        of("crowded").mark_rect(strokeWidth=1).encode(y=alt.value(0), y2=alt.value(4), **shared),
        names.encode(x=x("at"), y=alt.value(2), text="text:N", color=own_colour()),
    ]


def tip_layer() -> Any:
    return of("tips").mark_rect(fill="transparent", clip=True).encode(x=x("start"), x2="end", tooltip=TIP)

"""Latency by prompt length, by concurrency, and by the hour of the week."""

import calendar
from collections.abc import Sequence

import altair as alt

from tailgauge.charts.colours import BLUE, GREY
from tailgauge.charts.figures import (
    TIP,
    Figure,
    Key,
    Rows,
    given,
    latency_unit,
    of,
    own_colour,
    template,
    y_up_to_top,
)
from tailgauge.model.pages.deployment import AtConcurrency, PromptBand, WeekHour
from tailgauge.model.summary import Percentiles
from tailgauge.model.units import counted, format_seconds

_HEIGHT = 210
_DAYS = [day[:3] for day in calendar.day_name]


@template
def _ranges() -> list[alt.Chart]:
    axis = alt.Axis(labelAngle=0, labelOverlap=True, labelExpr="names[datum.value]")
    shared = {"x": alt.X("place:O", axis=axis), "tooltip": TIP}
    size = given("min(26, 0.6 * width / length(names))")
    return [
        of("ranges")
        .mark_bar(color=BLUE, opacity=0.3, size=size)
        .encode(y=y_up_to_top("p50"), y2="high", **shared),
        of("ranges")
        .mark_tick(color=BLUE, thickness=2.5, opacity=1, size=size)
        .encode(y=y_up_to_top("p50"), **shared),
        of("expected")
        .mark_line(color=GREY, strokeDash=[5, 3], strokeWidth=1.6)
        .encode(x=shared["x"], y=y_up_to_top("expected")),
    ]


def _ranges_figure(title: str, names: list[str], rows: Rows, across: str, high: str, note: str) -> Figure:
    """Each row has seconds as `p50`, `high` and `expected`, and a `tip`."""
    seconds = [{key: value for key, value in row.items() if isinstance(value, float)} for row in rows]
    highest = max(value for own in seconds for value in own.values())
    unit, scale = latency_unit(highest)
    scaled = [
        {"place": place, "tip": row["tip"]} | {key: value * scale for key, value in own.items()}
        for place, (row, own) in enumerate(zip(rows, seconds, strict=True))
    ]
    data = {"ranges": scaled, "expected": [row for row in scaled if "expected" in row]}
    keys = [Key("P50", BLUE), Key(high, BLUE, "area", opacity=0.3)]
    keys += [Key("expected", GREY, dash=1)] * bool(data["expected"])
    spec = _ranges(
        _HEIGHT, data, names=names, across=across, unit=unit, bottom=0, top=highest * scale * 1.08 or 1
    )
    return Figure(title, spec, keys, note)


def prompt_figure(bands: Sequence[PromptBand]) -> Figure:
    title = "TTFT by prompt length"
    rows = [
        {
            "p50": one.ttft_seconds.p50,
            "high": one.ttft_seconds.p99,
            "tip": _tip(f"{one.label} tokens", one.ttft_seconds),
        }
        for one in bands
    ]
    names = [one.label.replace(" to ", "\u2013") for one in bands]
    return _ranges_figure(title, names, rows, "prompt tokens", "to P99", "") if bands else Figure(title, None)


def concurrency_figure(levels: Sequence[AtConcurrency]) -> Figure:
    title = "TPOT by concurrency"
    rows = [
        {
            "p50": one.p50_seconds,
            "high": one.slowest_seconds,
            "expected": one.expected_seconds,
            "tip": f"{counted(one.requests, 'request')} at once\nP50: {format_seconds(one.p50_seconds)}"
            f"\nSlowest of {counted(one.windows, 'window')}: {format_seconds(one.slowest_seconds)}",
        }
        for one in levels
    ]
    names, across = [str(one.requests) for one in levels], "requests decoding at once on a replica"
    return _ranges_figure(title, names, rows, across, "to the slowest", "") if levels else Figure(title, None)


@template
def _week() -> list[alt.Chart]:
    hours = alt.Axis(
        labelAngle=0,
        values=list(range(0, 24, 3)),
        labelExpr="pad(datum.value, 2, '0', 'left') + ':00'",
    )
    return [
        of("cells")
        .mark_rect(cornerRadius=2)
        .encode(
            x=alt.X("hour:O", scale=alt.Scale(domain=list(range(24)), paddingInner=0.08), axis=hours),
            y=alt.Y(
                "day:O",
                scale=alt.Scale(domain=_DAYS, paddingInner=0.1),
                axis=alt.Axis(grid=False, labelOverlap=False),
            ),
            color=own_colour(),
            opacity=alt.Opacity("strength:Q", scale=None, legend=None),
            tooltip=TIP,
        )
    ]


def week_figure(title: str, hours: Sequence[WeekHour], zone: str) -> Figure:
    if not hours:
        return Figure(title, None)
    tails = [one.seconds.p99 for one in hours if one.judged]
    # A week that is nearly even must look so.
    low = min(tails, default=0)
    high = max([1.5 * low, *tails])
    cells = [
        {
            "day": _DAYS[one.weekday],
            "hour": one.hour,
            "colour": BLUE if one.judged else GREY,
            "strength": 0.15 + 0.85 * (one.seconds.p99 - low) / (high - low or 1) if one.judged else 0.35,
            "tip": _tip(f"{_DAYS[one.weekday]} {one.hour:02}:00", one.seconds),
        }
        for one in hours
    ]
    known = {(one.weekday, one.hour) for one in hours}
    cells += [
        {"day": day, "hour": hour, "colour": GREY, "strength": 0.05, "tip": f"{day} {hour:02}:00: no data"}
        for weekday, day in enumerate(_DAYS)
        for hour in range(24)
        if (weekday, hour) not in known
    ]
    keys = [
        Key(format_seconds(low), BLUE, "area", opacity=0.15),
        Key(format_seconds(high), BLUE, "area"),
    ] * bool(tails)
    keys += [Key("too little data", GREY, "area", opacity=0.35)] * (len(tails) < len(hours))
    return Figure(title, _week(_HEIGHT, {"cells": cells}, across=f"hour of the day, {zone}", unit=None), keys)


def _tip(heading: str, values: Percentiles) -> str:
    p50, p99 = map(format_seconds, (values.p50, values.p99))
    return f"{heading}\nP50: {p50}\nP99: {p99}\nOf {values.count:,} values"

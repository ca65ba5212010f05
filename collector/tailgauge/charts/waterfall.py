"""A request's queue, prefill and decode, among those of its company."""

from collections.abc import Sequence
from datetime import datetime

import altair as alt

from tailgauge.charts.colours import BLUE, GREY, PURPLE
from tailgauge.charts.figures import TIP, Figure, Key, of, own_colour, template, y_axis
from tailgauge.charts.time_axis import TimeAxis, incident_layers, to_ms, x
from tailgauge.model.pages.requests import Companion
from tailgauge.model.units import format_seconds

# Each is also known by its thickness.
_PHASES = {
    "queue": (GREY, 2),
    "prefill": (PURPLE, 12),
    "queue and prefill": (PURPLE, 4),
    "decode": (BLUE, 7),
    "not split by its span": (GREY, 7),
}
_ROW_PIXELS = 16


@template
def _bars() -> list[alt.Chart]:
    axis = y_axis(labelExpr="names[datum.value]", labelOverlap=False, grid=False)
    y = alt.Y("row:O", axis=axis)
    return [
        incident_layers()[0],
        of("subject").mark_rect(color=GREY, opacity=0.2).encode(x=x("start"), x2="end", y=y),
        of("phases")
        .mark_bar(clip=True, minBandSize=1.5)
        .encode(
            x=x("start"),
            x2="end",
            y=y,
            color=own_colour(),
            size=alt.Size("pixels:Q", scale=None, legend=None),
            opacity=alt.Opacity("strength:Q", scale=None, legend=None),
            tooltip=TIP,
        ),
    ]


def _phases_of(one: Companion) -> list[tuple[str, datetime, datetime]]:
    if not one.first_token:
        return [("not split by its span", one.arrival, one.end)]
    decode = ("decode", one.first_token, one.end)
    if not one.scheduled:
        return [("queue and prefill", one.arrival, one.first_token), decode]
    return [("queue", one.arrival, one.scheduled), ("prefill", one.scheduled, one.first_token), decode]


def waterfall_figure(company: Sequence[Companion], axis: TimeAxis) -> Figure:
    phases: list[dict[str, object]] = []
    drawn = set()
    for row, one in enumerate(company):
        for phase, start, end in _phases_of(one):
            if end > start or end == one.end:
                drawn.add(phase)
                colour, pixels = _PHASES[phase]
                took = format_seconds((end - start).total_seconds())
                tip = f"{one.request_id or one.trace_id}\n{phase}: {took}"
                where: dict[str, object] = {
                    "row": row,
                    "start": start.timestamp() * 1000,
                    "end": end.timestamp() * 1000,
                }
                phases.append(
                    where
                    | {
                        "colour": colour,
                        "pixels": pixels,
                        "strength": 1 if one.is_subject else 0.55,
                        "tip": tip,
                    }
                )
    subject = [
        {"row": row, "start": to_ms(axis.start), "end": to_ms(axis.end)}
        for row, one in enumerate(company)
        if one.is_subject
    ]
    names = ["this" if one.is_subject else f"#{row}" for row, one in enumerate(company, 1)]
    rows = axis.marks(named=False) | {"subject": subject, "phases": phases}
    spec = _bars(_ROW_PIXELS * len(company) + 34, rows, **axis.values, names=names, unit="request")
    keys = [
        Key(phase, colour, "line" if phase == "queue" else "area")
        for phase, (colour, _) in _PHASES.items()
        if phase in drawn
    ]
    return Figure("Among the requests on its replica", spec, keys)

"""A track as lines, each shaded out to its peaks."""

import altair as alt

from tailgauge.charts.colours import BLUE, GREEN, GREY, PURPLE, RED
from tailgauge.charts.figures import BREAKS, DASHES, Figure, Key, of, own_colour, template, y_up_to_top
from tailgauge.charts.time_axis import TimeAxis, incident_layers, tip_layer, x
from tailgauge.model.tracks import Track
from tailgauge.model.units import format_amount

_COLOURS = (BLUE, PURPLE, GREY, GREEN, "#a6761d", "#3fb8c4", GREY)


@template
def _lines() -> list[alt.Chart]:
    shared = {"x": x("at"), "y": y_up_to_top("mean"), "color": own_colour(), "detail": "line:N"}
    dashes = alt.Scale(domain=list(range(len(DASHES))), range=[list(one) for one in DASHES])
    return [
        *incident_layers(),
        of("peaks").mark_area(clip=True, opacity=0.22, invalid=BREAKS).encode(y2="peak", **shared),
        of("lines")
        .mark_line(clip=True, strokeWidth=1.6, strokeJoin="round", invalid=BREAKS)
        .encode(strokeDash=alt.StrokeDash("dash:N", scale=dashes, legend=None), **shared),
        tip_layer(),
    ]


def track_figure(track: Track, axis: TimeAxis, height: int, named: bool = False) -> Figure:
    if not track.lines:
        return Figure(track.title, None, note=track.note)
    keys, rows, peaks = [], list[dict[str, object]](), list[dict[str, object]]()
    for place, line in enumerate(track.lines):
        colour = {"expected": GREY, "culprit": RED}.get(line.role, _COLOURS[place % len(_COLOURS)])
        keys.append(key := Key(line.label, colour, dash=0 if line.role == "culprit" else place % len(DASHES)))
        own: list[dict[str, object]] = [
            {"at": at_ms, "mean": mean, "peak": peak, "line": place, "colour": colour, "dash": key.dash}
            for at_ms, mean, peak in _points(track, line.means, line.peaks or line.means)
        ]
        rows += own
        peaks += own if line.peaks else []
    tips = [
        axis.tips(at_ms, at_ms + track.step_ms, lines)
        for step in range(len(track.lines[0].means))
        for at_ms, lines in [(track.start_unix_ms + step * track.step_ms, _readings(track, step))]
        if lines
    ]
    highest = max(value for line in track.lines for value in line.peaks or line.means if value is not None)
    highest = max(highest, *(value for line in track.lines for value in line.means if value is not None))
    spec = _lines(
        height,
        axis.marks(named) | {"peaks": peaks, "lines": rows, "tips": tips},
        **axis.values,
        unit=track.unit,
        bottom=0,
        top=max(track.full_scale or 0, highest)
        if track.full_scale
        else highest * (1.3 if named else 1.1) or 1,
    )
    return Figure(
        track.title,
        spec,
        [*keys, *[Key("worst moment", BLUE, "area", opacity=0.3)] * (named and bool(peaks))],
        track.note,
    )


def _points(
    track: Track, means: list[float | None], peaks: list[float | None]
) -> list[tuple[int, float | None, float | None]]:
    """A line runs to the edges of its steps, so that a lone one shows. A null breaks it."""
    points: list[tuple[int, float | None, float | None]] = []
    for step, (mean, peak) in enumerate(zip(means, peaks, strict=True)):
        start_ms = track.start_unix_ms + step * track.step_ms
        if mean is None:
            continue
        if step == 0 or means[step - 1] is None:
            points.append((start_ms, mean, peak))
        points.append((start_ms + track.step_ms // 2, mean, peak))
        if step == len(means) - 1 or means[step + 1] is None:
            points += [(start_ms + track.step_ms, mean, peak), (start_ms + track.step_ms + 1, None, None)]
    return points


def _readings(track: Track, step: int) -> list[str]:
    found = []
    for line in track.lines:
        if (mean := line.means[step]) is not None:
            peak = line.peaks[step] if line.peaks else mean
            worst = f", at worst {format_amount(peak, 'count')}" if peak is not None and peak != mean else ""
            found.append(f"{line.label}: {format_amount(mean, 'count')} {track.unit}{worst}")
    return found

"""Charts latency by prompt length, by concurrency, and by the hour of the week."""

import calendar
from collections.abc import Sequence
from typing import NamedTuple

import altair as alt

from tailgauge.charts.colors import BLUE, GRAY
from tailgauge.charts.figures import (
    DASHED,
    TOOLTIP,
    ChartFigure,
    ChartTemplate,
    DataRow,
    LegendEntry,
    choose_latency_unit,
    encode_row_color,
    encode_row_opacity,
    encode_y,
    expression,
    use_dataset,
)
from tailgauge.model.latency.captions import format_mean, format_percentile
from tailgauge.model.latency.summary import Latency
from tailgauge.model.pages.deployment import ConcurrencyLevel, PromptLengthBand, WeekHour
from tailgauge.model.units import format_count, format_seconds

_HEIGHT_PIXELS = 210
_HEADROOM_RATIO = 1.08  # The bars' axis reaches this many times the highest value.
_DAY_NAMES = [day[:3] for day in calendar.day_name]
# The week's darkest color stands for at least this many times its lightest, so that an even week looks even.
_MIN_WEEK_SPREAD_RATIO = 1.5
_LOWEST_HOUR_OPACITY = 0.15
_SPARSE_HOUR_OPACITY = 0.35  # For an hour with too few values.
_EMPTY_HOUR_OPACITY = 0.05


class _RangeBar(NamedTuple):
    """A bar from a group's median latency up to a high value, such as its P99."""

    label: str
    p50_seconds: float
    high_seconds: float
    expected_seconds: float | None
    tooltip: str


@ChartTemplate
def _range_bars_template() -> list[alt.Chart]:
    axis = alt.Axis(labelAngle=0, labelOverlap=True, labelExpr="names[datum.value]")
    x = alt.X("index:O", axis=axis)
    width = expression("min(26, 0.6 * width / length(names))")
    bars = use_dataset("ranges").mark_bar(color=BLUE, opacity=0.3, size=width)
    medians = use_dataset("ranges").mark_tick(color=BLUE, thickness=2.5, opacity=1, size=width)
    expected = use_dataset("expected").mark_line(color=GRAY, strokeDash=[5, 3], strokeWidth=1.6)
    return [
        bars.encode(x=x, y=encode_y("p50"), y2="high", tooltip=TOOLTIP),
        medians.encode(x=x, y=encode_y("p50"), tooltip=TOOLTIP),
        expected.encode(x=x, y=encode_y("expected")),
    ]


def _build_range_bars_figure(
    title: str, bars: Sequence[_RangeBar], x_title: str, high_label: str
) -> ChartFigure:
    """Charts the bars side by side. `high_label` tells the legend what their tops stand for."""
    if not bars:
        return ChartFigure(title, None)
    highest_seconds = max(max(bar.p50_seconds, bar.high_seconds, bar.expected_seconds or 0) for bar in bars)
    unit, scale = choose_latency_unit(highest_seconds)
    rows = []
    for index, bar in enumerate(bars):
        row = {
            "index": index,
            "tip": bar.tooltip,
            "p50": bar.p50_seconds * scale,
            "high": bar.high_seconds * scale,
        }
        if bar.expected_seconds is not None:
            row["expected"] = bar.expected_seconds * scale
        rows.append(row)
    rows_with_expected = [row for row in rows if "expected" in row]
    legend = [LegendEntry("P50", BLUE), LegendEntry(high_label, BLUE, "area", opacity=0.3)]
    if rows_with_expected:
        legend.append(LegendEntry("expected", GRAY, dash=DASHED))
    spec = _range_bars_template.fill(
        _HEIGHT_PIXELS,
        {"ranges": rows, "expected": rows_with_expected},
        x_title=x_title,
        y_title=unit,
        names=[bar.label for bar in bars],
        bottom=0,
        top=highest_seconds * scale * _HEADROOM_RATIO or 1,
    )
    return ChartFigure(title, spec, legend)


def build_prompt_figure(bands: Sequence[PromptLengthBand]) -> ChartFigure:
    """Charts TTFT from P50 to P99 for each range of prompt lengths."""
    bars = [
        _RangeBar(
            label=band.label.replace(" to ", "\N{EN DASH}"),
            p50_seconds=band.ttft_seconds.p50,
            high_seconds=band.ttft_seconds.p99,
            expected_seconds=None,
            tooltip=_format_tooltip(f"{band.label} tokens", band.ttft_seconds),
        )
        for band in bands
    ]
    return _build_range_bars_figure("TTFT by prompt length", bars, "prompt tokens", "to P99")


def build_concurrency_figure(levels: Sequence[ConcurrencyLevel]) -> ChartFigure:
    """Charts TPOT from P50 to the slowest window for each level of concurrency, beside the expected TPOT."""
    bars = [
        _RangeBar(
            label=str(level.concurrent_requests),
            p50_seconds=level.p50_seconds,
            high_seconds=level.slowest_seconds,
            expected_seconds=level.expected_seconds,
            tooltip=(
                f"{format_count(level.concurrent_requests, 'request')} at once\n"
                f"P50: {format_seconds(level.p50_seconds)}\n"
                f"Slowest of {format_count(level.window_count, 'window')}:"
                f" {format_seconds(level.slowest_seconds)}"
            ),
        )
        for level in levels
    ]
    x_title = "requests decoding at once on a replica"
    return _build_range_bars_figure("TPOT by concurrency", bars, x_title, "to the slowest")


@ChartTemplate
def _week_template() -> list[alt.Chart]:
    hour_axis = alt.Axis(
        labelAngle=0, values=list(range(0, 24, 3)), labelExpr="pad(datum.value, 2, '0', 'left') + ':00'"
    )
    day_axis = alt.Axis(grid=False, labelOverlap=False)
    x = alt.X("hour:O", scale=alt.Scale(domain=list(range(24)), paddingInner=0.08), axis=hour_axis)
    y = alt.Y("day:O", scale=alt.Scale(domain=_DAY_NAMES, paddingInner=0.1), axis=day_axis)
    cells = use_dataset("cells").mark_rect(cornerRadius=2)
    return [cells.encode(x=x, y=y, color=encode_row_color(), opacity=encode_row_opacity(), tooltip=TOOLTIP)]


def build_week_figure(title: str, hours: Sequence[WeekHour], zone_name: str) -> ChartFigure:
    """Charts a grid of weekdays and hours, in which a cell is darker the higher its latency is."""
    if not hours:
        return ChartFigure(title, None)
    levels_seconds = [hour.charted_seconds for hour in hours if hour.has_enough_data]
    low_seconds = min(levels_seconds, default=0)
    high_seconds = max([_MIN_WEEK_SPREAD_RATIO * low_seconds, *levels_seconds])
    cells = [_build_hour_cell(hour, low_seconds, high_seconds) for hour in hours]
    cells += _build_empty_cells(hours)

    legend = []
    if levels_seconds:
        legend.append(LegendEntry(format_seconds(low_seconds), BLUE, "area", opacity=_LOWEST_HOUR_OPACITY))
        legend.append(LegendEntry(format_seconds(high_seconds), BLUE, "area"))
    if len(levels_seconds) < len(hours):
        legend.append(LegendEntry("too little data", GRAY, "area", opacity=_SPARSE_HOUR_OPACITY))
    x_title = f"hour of the day, {zone_name}"
    spec = _week_template.fill(_HEIGHT_PIXELS, {"cells": cells}, x_title=x_title, y_title=None)
    return ChartFigure(title, spec, legend)


def _build_hour_cell(hour: WeekHour, low_seconds: float, high_seconds: float) -> DataRow:
    day_name = _DAY_NAMES[hour.weekday]
    if hour.has_enough_data:
        excess_seconds = hour.charted_seconds - low_seconds
        spread_seconds = high_seconds - low_seconds or 1
        opacity = _LOWEST_HOUR_OPACITY + (1 - _LOWEST_HOUR_OPACITY) * excess_seconds / spread_seconds
    else:
        opacity = _SPARSE_HOUR_OPACITY
    return {
        "day": day_name,
        "hour": hour.hour,
        "color": BLUE if hour.has_enough_data else GRAY,
        "opacity": opacity,
        "tip": _format_tooltip(f"{day_name} {hour.hour:02}:00", hour.seconds),
    }


def _build_empty_cells(hours: Sequence[WeekHour]) -> list[DataRow]:
    """Returns a faint cell for each hour of the week that has no data, so that the grid is complete."""
    hours_with_data = {(hour.weekday, hour.hour) for hour in hours}
    return [
        {
            "day": day_name,
            "hour": hour,
            "color": GRAY,
            "opacity": _EMPTY_HOUR_OPACITY,
            "tip": f"{day_name} {hour:02}:00: no data",
        }
        for weekday, day_name in enumerate(_DAY_NAMES)
        for hour in range(24)
        if (weekday, hour) not in hours_with_data
    ]


def _format_tooltip(heading: str, percentiles: Latency) -> str:
    p50 = format_percentile(percentiles, "p50")
    p99 = format_percentile(percentiles, "p99")
    mean = f"\nMean: {mean_text}" if (mean_text := format_mean(percentiles)) else ""
    return f"{heading}{mean}\nP50: {p50}\nP99: {p99}\nOf {percentiles.count:,} values"

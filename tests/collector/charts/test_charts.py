from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import altair as alt
import pytest

from tailgauge.charts.colours import CAUSE_COLOURS, CAUSE_SIGNS
from tailgauge.charts.latency import bands_figure, heatmap_figure
from tailgauge.charts.patterns import concurrency_figure, prompt_figure, week_figure
from tailgauge.charts.time_axis import TimeAxis, to_ms
from tailgauge.charts.tracks import track_figure
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Incident
from tailgauge.model.pages.deployment import AtConcurrency, Band, Heatmap, PromptBand, WeekHour
from tailgauge.model.summary import Percentiles
from tailgauge.model.tracks import Line, Track

START = datetime(2026, 10, 24, 22, tzinfo=UTC)  # Berlin's clocks go back three hours later.
MINUTE = timedelta(minutes=1)
INCIDENT = Incident(
    deployment="chat",
    replica="a",
    node=None,
    start=START,
    end=None,
    cause="own_load",
    slowdown=1,
    culprit=None,
    summary="",
    simulated=True,
)
AXIS = TimeAxis(START, START + 5 * MINUTE, [INCIDENT])
VALUES = Percentiles(count=200, p50=0.02, p90=0.03, p95=0.04, p99=0.05)


def track(means, peaks=None):
    lines = [Line(label="a", means=means, peaks=peaks)]
    return Track(title="T", unit="ms", start_unix_ms=to_ms(START), step_ms=60_000, lines=lines)


def band(minute):
    start = START + minute * MINUTE
    return Band(
        start=start,
        end=start + MINUTE,
        seconds=VALUES,
        longest_seconds=1,
        limit_seconds=0.023,
        verdict="breached",
    )


def test_ticks_stay_on_the_zones_round_hours_across_daylight_saving():
    values = TimeAxis(START, START + timedelta(hours=20), zone=ZoneInfo("Europe/Berlin")).values

    assert values["labels"] == ["Sun Oct 25", "03:00", "06:00", "09:00", "12:00", "15:00", "18:00"]
    assert [(tick - to_ms(START)) / 3600_000 for tick in values["ticks"]] == [0, 4, 7, 10, 13, 16, 19]
    assert values["across"] == "CET"


def test_a_step_without_data_breaks_the_line_and_a_lone_one_has_width():
    rows = track_figure(track([1, None, 3, None, None]), AXIS, 100).spec["datasets"]["lines"]

    seconds = [(round((row["at"] - to_ms(START)) / 1000), row["mean"]) for row in rows]
    assert seconds == [(0, 1), (30, 1), (60, 1), (60, None), (120, 3), (150, 3), (180, 3), (180, None)]


def test_bands_break_between_windows_that_do_not_touch():
    steps = bands_figure("T", [band(0), band(1), band(3)], 1.15, AXIS).spec["datasets"]["steps"]

    assert [row["p99"] for row in steps] == [50] * 4 + [None] + [50] * 2 + [None]


def test_the_scale_reaches_the_highest_peak():
    spec = track_figure(track([1, 2], [1, 900]), AXIS, 100).spec

    assert {one["name"]: one["value"] for one in spec["params"]}["top"] >= 900


@pytest.mark.parametrize(
    "figure",
    [
        lambda: track_figure(track([1, 2], [1, 3]), AXIS, 100, named=True),
        lambda: bands_figure("T", [band(0)], 1.15, AXIS),
        lambda: heatmap_figure("T", Heatmap(step_ms=5000, edges_seconds=[1, 2, 4], cells=[(0, 1, 5)]), AXIS),
        lambda: prompt_figure([PromptBand(label="0 to 512", ttft_seconds=VALUES)]),
        lambda: concurrency_figure(
            [AtConcurrency(requests=1, windows=9, p50_seconds=1, slowest_seconds=2, expected_seconds=1)]
        ),
        lambda: week_figure("T", [WeekHour(weekday=0, hour=3, seconds=VALUES, judged=True)], "UTC"),
    ],
)
def test_each_chart_is_valid_vega_lite_with_a_title_on_its_time_and_figures(figure):
    spec = figure().spec

    alt.LayerChart.validate(spec)
    axes = [
        one
        for layer in spec["layer"]
        for key, one in layer["encoding"].items()
        if key in "xy" and "field" in one
    ]
    assert axes
    assert all(one["title"] or one["field"] == "day" for one in axes)


def test_causes_that_differ_in_colour_differ_in_sign():
    assert (
        len({(CAUSE_COLOURS[one], CAUSE_SIGNS[one]) for one in Cause}) == len(set(CAUSE_SIGNS.values())) == 6
    )

"""Tests the charts' time axis, their gaps and scales, and that each is valid Vega-Lite."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import altair as alt
import pytest

from tailgauge.analysis.diagnosis.baseline.rollouts import find_rollouts
from tailgauge.charts.colors import CAUSE_COLORS, CAUSE_SIGNS, PURPLE
from tailgauge.charts.latency import build_bands_figure, build_heatmap_figure, build_stall_heatmap_figure
from tailgauge.charts.patterns import build_concurrency_figure, build_prompt_figure, build_week_figure
from tailgauge.charts.time_axis import TimeAxis, to_unix_ms
from tailgauge.charts.tracks import build_track_figure
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.diagnosis.rollouts import EngineRecord
from tailgauge.model.latency.summary import Percentiles
from tailgauge.model.pages.deployment import (
    ConcurrencyLevel,
    Heatmap,
    PercentileBand,
    PromptLengthBand,
    WeekHour,
)
from tailgauge.model.pages.tracks import Track, TrackLine
from tailgauge.model.times import TimeRange, to_unix_us
from tests.support.incidents import make_stalls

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
PERCENTILES = Percentiles(count=200, p50=0.02, p90=0.03, p95=0.04, p99=0.05)


def make_track(means, peaks=None):
    lines = [TrackLine(label="a", means=means, peaks=peaks, role="culprit")]
    return Track(title="T", unit="ms", start_unix_ms=to_unix_ms(START), step_ms=60_000, lines=lines)


def make_band(minute):
    start = START + minute * MINUTE
    return PercentileBand(
        start=start,
        end=start + MINUTE,
        seconds=PERCENTILES,
        longest_seconds=1,
        limit_seconds=0.023,
        verdict="breached",
    )


def test_ticks_stay_on_the_zones_round_hours_across_daylight_saving():
    parameters = TimeAxis(START, START + timedelta(hours=20), zone=ZoneInfo("Europe/Berlin")).parameters

    assert parameters["labels"] == ["Sun Oct 25", "03:00", "06:00", "09:00", "12:00", "15:00", "18:00"]
    assert [(tick - to_unix_ms(START)) / 3600_000 for tick in parameters["ticks"]] == [
        0,
        4,
        7,
        10,
        13,
        16,
        19,
    ]
    assert parameters["x_title"] == "CET"


def test_a_step_without_data_breaks_the_line_and_a_lone_step_is_still_drawn():
    rows = build_track_figure(make_track([1, None, 3, None, None]), AXIS, 100).spec["datasets"]["lines"]

    points = [(round((row["at"] - to_unix_ms(START)) / 1000), row["mean"]) for row in rows]
    assert points == [(0, 1), (30, 1), (60, 1), (60, None), (120, 3), (150, 3), (180, 3), (180, None)]


def test_bands_break_between_windows_that_do_not_touch():
    steps = build_bands_figure("T", [make_band(0), make_band(1), make_band(3)], 1.15, AXIS).spec["datasets"][
        "steps"
    ]

    assert [row["p99"] for row in steps] == [50] * 4 + [None] + [50] * 2 + [None]


def test_a_single_stall_is_drawn_at_full_strength_among_thousands_of_ordinary_gaps():
    heatmap = Heatmap(
        step_ms=5000, edges_seconds=[0.1, 0.2, 0.3, 0.5], cells=[(0, 0, 9000), (0, 1, 1), (0, 2, 1)]
    )

    spec = build_stall_heatmap_figure(heatmap, make_stalls(), AXIS).spec

    _, slightly_long, stalled = spec["datasets"]["cells"]
    assert (stalled["color"], stalled["opacity"]) == (PURPLE, 1)
    assert slightly_long["color"] != PURPLE


def test_the_scale_reaches_the_highest_peak():
    spec = build_track_figure(make_track([1, 2], [1, 900]), AXIS, 100).spec

    parameters = {parameter["name"]: parameter["value"] for parameter in spec["params"]}
    assert parameters["top"] >= 900


@pytest.mark.parametrize(
    "build_figure",
    [
        lambda: build_track_figure(make_track([1, 2], [1, 3]), AXIS, 100, name_incidents=True),
        lambda: build_bands_figure("T", [make_band(0)], 1.15, AXIS),
        lambda: build_heatmap_figure(
            "T", Heatmap(step_ms=5000, edges_seconds=[1, 2, 4], cells=[(0, 1, 5)]), AXIS
        ),
        lambda: build_prompt_figure([PromptLengthBand(label="0 to 512", ttft_seconds=PERCENTILES)]),
        lambda: build_concurrency_figure(
            [
                ConcurrencyLevel(
                    concurrent_requests=1,
                    window_count=9,
                    p50_seconds=1,
                    slowest_seconds=2,
                    expected_seconds=1,
                )
            ]
        ),
        lambda: build_week_figure(
            "T", [WeekHour(weekday=0, hour=3, seconds=PERCENTILES, has_enough_data=True)], "UTC"
        ),
    ],
)
def test_each_chart_is_valid_vega_lite_and_has_titled_axes(build_figure):
    spec = build_figure().spec

    alt.LayerChart.validate(spec)
    axes = [
        encoding
        for layer in spec["layer"]
        for channel, encoding in layer["encoding"].items()
        if channel in ("x", "y") and "field" in encoding
    ]
    assert axes
    assert all(axis["title"] or axis["field"] == "day" for axis in axes)


def test_causes_that_differ_in_color_also_differ_in_sign():
    styles = {(CAUSE_COLORS[cause], CAUSE_SIGNS[cause]) for cause in Cause}

    assert len(styles) == len(set(CAUSE_SIGNS.values())) == 6


def test_a_rollout_is_marked_and_named_where_it_began():
    def make_engine(version, start, end):
        labels = {"deployment": "chat", "version": version}
        return EngineRecord("gpu-07", labels, TimeRange(to_unix_us(start), to_unix_us(end)))

    at = START + 1.5 * MINUTE
    rollouts = find_rollouts(
        [make_engine("1", START - 9 * MINUTE, at), make_engine("2", at, at + MINUTE)], []
    )
    axis = TimeAxis(START, START + 5 * MINUTE, rollouts=rollouts)

    datasets = build_track_figure(make_track([1, 2]), axis, 100, name_incidents=True).spec["datasets"]

    assert [(row["at"], row["text"]) for row in datasets["rollouts"]] == [(to_unix_ms(at), "version 1 to 2")]
    assert ["Rollout: version 1 to 2" in row["tip"] for row in datasets["tooltips"]] == [False, True]

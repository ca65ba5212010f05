"""Covers each page's data, and its charts, for a deployment that has only its engines' metrics."""

from zoneinfo import ZoneInfo

import altair as alt
import pytest

from tailgauge.charts.latency import build_bands_figure, build_heatmap_figure
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.model.diagnosis.baselines import Baseline, Redeploy
from tailgauge.model.pages.deployment import DeploymentPage
from tailgauge.model.times import SECOND_US, to_datetime
from tailgauge.store.diagnosis.baselines import save_baselines
from tailgauge.store.prometheus.sources import SourceProgress, claim_source
from tailgauge.store.telemetry.dimensions import load_replicas
from tests.support.counted_requests import CountedEngine
from tests.support.payloads import T0, batch, series

AXIS = TimeAxis(to_datetime(T0 * SECOND_US), to_datetime((T0 + 600) * SECOND_US), [], ZoneInfo("UTC"))


def start_with(pages, *engines, now=610):
    harness = pages("", T0 + now)
    for engine in engines:
        harness.ingest.accept_samples(engine.make_samples())
    harness.run("counting")
    return harness


def test_every_page_has_the_deployment_and_says_what_needs_spans(pages):
    slow = CountedEngine(node="gpu-08", last_gap_seconds=0.5, failing_ratio=0.2)
    harness = start_with(pages, CountedEngine(failing_ratio=0), slow)

    fleet = harness.page("fleet", 0, 600)
    latencies = harness.page("deployment", 0, 600, name="chat")["latencies"]
    breakdowns = harness.page("breakdowns", 0, 600, name="chat", metric="token_gap", zone="UTC")

    assert fleet["headline"].startswith("chat failed 10% of its latest requests.")
    assert [(row["summary"]["requests"], row["is_silent"]) for row in fleet["rows"]] == [(2400, False)]
    assert (latencies["metric"], {band["verdict"] for band in latencies["bands"]}) == (
        "token_gap",
        {"breached"},
    )
    assert latencies["heatmap"]["bucket_labels"] == ["10 to 25 ms", "25 to 75 ms", "over 75 ms"]
    assert sum(count for _, _, count in latencies["heatmap"]["cells"]) == 24_000
    assert set(latencies["failures"]["lines"][0]["means"]) == {10}
    assert [(row["replica"], row["requests"]) for row in breakdowns["replicas"]] == [
        ("gpu-08", 1200),
        ("gpu-07", 1200),
    ]
    assert "gpu-08 has the highest mean time between tokens: 68.0 ms" in breakdowns["replicas_finding"]
    assert [hour["seconds"]["mean"] for hour in breakdowns["week"]] == [pytest.approx(0.044)]
    assert breakdowns["by_prompt_finding"].startswith("This needs spans")
    assert harness.page("slowest", 0, 600)["headline"].startswith(
        "Listing a request needs its span, and chat"
    )
    assert [node["deployments"] for node in harness.page("gpus", 0, 600)["nodes"]] == [["chat"], ["chat"]]
    one_replica = harness.page("deployment", 0, 600, name="chat", replica="gpu-07")["latencies"]["summary"]
    assert (one_replica["requests"], one_replica["errors"]) == (1200, 0)


@pytest.mark.long
def test_a_chart_has_bounds_until_spans_start_and_percentiles_from_then_on(pages):
    engine = CountedEngine(requests_per_second=3)
    harness = start_with(pages, engine)
    harness.ingest.accept_traces(engine.make_spans(300))
    harness.run("counting")

    page = DeploymentPage(**harness.page("deployment", 0, 600, name="chat", metric="ttft"))
    figure = build_bands_figure("TTFT", page.latencies.bands, 1.15, AXIS)

    first, *_, last, _ = figure.spec["datasets"]["steps"]
    assert (first["p99"], first["p99_lower"], first["p99_upper"]) == (None, 100, 250)
    assert (first["mean"], last["mean"], last["p99"]) == (pytest.approx(200), None, pytest.approx(200))
    assert page.filter_choices["replica"] == ["gpu-07"]
    assert sum(count for _, _, count in page.latencies.heatmap.cells) == 1800
    for spec in (figure.spec, build_heatmap_figure("TTFT", page.latencies.heatmap, AXIS).spec):
        alt.LayerChart.validate(spec)


def test_a_node_from_prometheus_is_not_silent_while_its_scrapes_are_on_their_way(pages):
    labels = {"origin": "prometheus"}
    harness = start_with(pages, CountedEngine(scrape_seconds=60, labels=labels), now=750)
    gpu = series("gpu", "GPU-1", range(30, 601, 30), labels, gpu_busy_time_ratio=0.5)
    harness.ingest.accept_samples(batch(gpu) | {"interval_ms": 30_000})

    [row] = harness.page("fleet", 0, 750)["rows"]
    [node] = harness.page("gpus", 0, 750)["nodes"]

    assert (row["is_silent"], row["silent_node"], node["is_reporting"]) == (False, None, True)
    assert all(spot["fix"].startswith("Prometheus does not have this") for spot in node["blind_spots"])

    harness.now = T0 + 1000
    [row] = harness.page("fleet", 0, 1000)["rows"]
    [node] = harness.page("gpus", 0, 1000)["nodes"]
    assert (row["is_silent"], row["silent_node"], node["is_reporting"]) == (True, "gpu-07", False)

    with harness.database.transaction() as connection:
        claim_source(connection, SourceProgress("slow", 0, 600_000, 0, 0, 0), 0, 1)
    [row] = harness.page("fleet", 0, 1000)["rows"]
    [node] = harness.page("gpus", 0, 1000)["nodes"]
    assert (row["is_silent"], row["silent_node"], node["is_reporting"]) == (False, None, True)
    assert not harness.page("deployment", 0, 1000, name="chat")["latencies"]["is_silent"]
    assert not harness.page("fleet", 700, 1000)["rows"][0]["is_silent"]


def test_the_fleet_page_has_the_regressions_of_a_deployment_without_spans(pages):
    harness = start_with(pages, CountedEngine(scrape_seconds=60))
    slower = Redeploy(
        deployment="chat",
        replica="gpu-07",
        at=to_datetime((T0 + 300) * SECOND_US),
        before="a",
        after="b",
        tpot_ratio=1.3,
        tpot_ratio_interval=(1.2, 1.4),
        ttft_ratio=None,
        regression=True,
        summary="",
        simulated=False,
    )
    with harness.database.transaction() as connection:
        [replica_id] = load_replicas(connection)
        save_baselines(
            connection, replica_id, [Baseline(since_unix_us=(T0 + 300) * SECOND_US, redeploy=slower)]
        )

    assert [rollout["deployment"] for rollout in harness.page("fleet", 0, 600)["regressions"]] == ["chat"]

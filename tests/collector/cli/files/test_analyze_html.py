"""Tests the page that `tailgauge analyze --html` writes."""

import base64
import html
import json
import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tailgauge.analysis.pages import recording
from tailgauge.analysis.pages.failures import SERVER_FAILURES_PANEL
from tailgauge.cli.main import app
from tailgauge.readers.prometheus.raw_series import RawSeries
from tailgauge.reports import html_pages
from tailgauge_agent.shared.errors import TailgaugeError
from tests.support import cluster as simulated
from tests.support.cluster import Cluster, Event
from tests.support.payloads import CAPTURE_SAMPLES, CAPTURE_SPANS, T0, document, span, write_lines
from tests.support.prometheus import format_reply, running_prometheus

MARKUP = "<script>alert(1)</script>"


def analyze(*arguments):
    return CliRunner().invoke(app, ["analyze", *map(str, arguments)])


def write_page(folder, *arguments):
    result = analyze("--html", folder / "page.html", *arguments)
    assert result.exception is None, result.output
    return read_page(folder)


def read_page(folder):
    """Returns the page's HTML, its text, and the charts' SVG."""
    page = (folder / "page.html").read_text()
    text = " ".join(html.unescape(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.DOTALL)).split())
    charts = re.findall(r'</figcaption><img src="data:image/svg\+xml;base64,([^"]+)"', page)
    return page, text, [base64.b64decode(chart).decode() for chart in charts]


def rename(series: RawSeries, old, new):
    return replace(
        series, labels={name: new if value == old else value for name, value in series.labels.items()}
    )


@pytest.mark.long
def test_a_cluster_in_a_real_prometheus_gives_each_cause_its_culprit_and_the_rollout(tmp_path):
    fleet = Cluster()
    with running_prometheus(tmp_path, fleet.build_series()) as url:
        with_password = url.replace("//", "//reader:hunter2@")
        source = ["--prometheus", with_password, "--from=2026-09-21T15:00:00Z", "--to=2026-09-21T17:00:00Z"]
        summary = json.loads(analyze("--json", "--html", tmp_path / "page.html", *source).stdout)
    page, text, charts = read_page(tmp_path)

    found = [
        (incident["node"], incident["cause"], incident["culprit"] and incident["culprit"]["pod"])
        for incident in summary["incidents"]
    ]
    assert found == [
        ("gpu-00", "cpu_neighbor", simulated.CPU_NEIGHBOR_POD),
        ("gpu-03", "own_load", None),
        ("gpu-01", "gpu_neighbor", simulated.GPU_NEIGHBOR_POD),
        ("gpu-03", "cpu_quota", None),
        ("gpu-02", "gpu_throttling", None),
    ]
    assert "1 rollout made llm/chat slower." in text
    assert any("v0.11.0 to v0.12.0" in chart for chart in charts)
    assert f"Other pods that held its GPU embedder (pod {simulated.GPU_NEIGHBOR_POD}): the culprit" in text
    assert "Joined a GPU exporter, node_exporter, cAdvisor and kube-state-metrics to 8 of 8 replicas." in text
    assert "from the Prometheus at 127.0.0.1 " in text
    assert "hunter2" not in page


def test_the_page_of_a_cluster_leads_with_its_incident_and_keeps_names_as_text(tmp_path):
    fleet = Cluster(replicas=1, seconds=1200, cpus=2, events=(Event("cpu_neighbor", 0, 720, 960),))
    reply = tmp_path / "reply.json"
    reply.write_bytes(format_reply(rename(series, "reindex", MARKUP) for series in fleet.build_series()))
    page, text, charts = write_page(tmp_path, reply)

    assert "Simulated data." in text[:100]
    assert "1 incident in llm/chat: 1 from another workload on the node." in text[:400]
    assert f"{MARKUP} (pod {simulated.CPU_NEIGHBOR_POD}): the culprit" in text
    assert "Percentiles of TTFT" in text
    assert "Token gap" in text
    assert "10 to 25 ms" in text
    assert not any("<script" in markup for markup in (page, *charts))
    assert all(url.startswith(("data:", "#")) for url in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert str(tmp_path) not in page


@pytest.mark.long
def test_only_the_worst_incidents_get_charts_and_every_link_has_its_target(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MAX_CHARTED_INCIDENTS", 1)
    page, text, _ = write_page(tmp_path, CAPTURE_SPANS, CAPTURE_SAMPLES)

    assert "Simulated" not in text
    assert re.findall(r'<section id="(.*?)"', page) == re.findall(r'href="#(.*?)"', page) == ["incident-1"]
    assert "python (pid 202): the culprit" in text
    assert re.search(r"Own load unknown_service on cpu-node Dec 25 04:41 \d+ s from its load", text)
    assert "No GPU counters: unknown_service." in text


@pytest.mark.long
def test_too_little_data_is_not_shown_as_free_of_incidents(tmp_path):
    spans = write_lines(tmp_path / "spans.jsonl", [document([span(T0)], {"service.name": MARKUP})])
    page, text, _ = write_page(tmp_path, spans)

    assert "Not checked for incidents." in text
    assert f"Tail ratio: too little data for {MARKUP}." in text
    assert "<script" not in page


def test_the_page_replaces_no_input_and_needs_its_folder(tmp_path):
    spans = write_lines(tmp_path / "spans.jsonl", [document([span(T0)])])
    content = spans.read_bytes()
    for path, message in ((spans, "would overwrite"), (tmp_path / "none/page.html", "there is no folder")):
        result = analyze("--html", path, CAPTURE_SAMPLES)
        assert isinstance(result.exception, TailgaugeError)
        assert message in str(result.exception)
        assert not result.output
    assert spans.read_bytes() == content


@pytest.mark.long
def test_an_incident_in_a_long_range_is_drawn_as_one_line(tmp_path, monkeypatch):
    specs = []
    monkeypatch.setattr(html_pages, "render_svgs", lambda job: specs.extend(job) or ["<svg/>"] * len(job))
    event = Event("gpu_throttling", 0, 20_000, 20_600)
    fleet = Cluster(replicas=1, seconds=7 * 3600, scrape_seconds=60, cpus=1, events=(event,))
    reply = tmp_path / "reply.json"
    reply.write_bytes(format_reply(fleet.build_series()))
    write_page(tmp_path, reply)

    observed = [row["mean"] for row in specs[0]["datasets"]["lines"] if row["line"] == 0]
    assert observed.count(None) == 1  # The point that ends the line.
    assert max(observed[:-1]) > 1.4 * observed[0]


def test_failures_that_an_engine_counts_get_their_own_chart(tmp_path, monkeypatch):
    monkeypatch.setattr(html_pages, "render_svgs", lambda specs: ["<svg/>"] * len(specs))
    series = Cluster(replicas=1, seconds=900, cpus=1, events=()).build_series()
    [errors] = [each for each in series if each.labels.get("finished_reason") == "error"]
    errors.values[:] = (errors.time_unix_ms // 1000 - simulated.START_SECONDS - 600).clip(0, 180)
    reply = tmp_path / "reply.json"
    reply.write_bytes(format_reply(series))
    _, text, _ = write_page(tmp_path, reply)

    assert "1 incident in llm/chat: 1 of failing requests." in text
    assert "180 requests failed," in text
    assert "It also counts as breached if over 1% of the requests fail." in text
    assert SERVER_FAILURES_PANEL.title in text

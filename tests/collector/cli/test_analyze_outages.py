"""Failed requests in files, through `tailgauge analyze`."""

import json
import random

import pytest
from typer.testing import CliRunner

from tailgauge.cli.main import app
from tests.support.outages import (
    GATEWAY,
    TAP,
    UNREACHABLE,
    engine_span,
    gateway_span,
    seconds,
    tap_span,
    traffic,
)
from tests.support.payloads import T0, at, batch, document, series, span, write_lines


@pytest.fixture
def analyze(tmp_path):
    def incidents_in(*documents, samples=()):
        files = [write_lines(tmp_path / "spans.jsonl", documents)]
        files += [write_lines(tmp_path / "samples.jsonl", samples)] if samples else []
        result = CliRunner().invoke(app, ["analyze", *map(str, files), "--json"], catch_exceptions=False)
        return json.loads(result.stdout)["incidents"]

    return incidents_in


@pytest.mark.parametrize(
    ("make", "resource", "failure", "status", "error", "advice"),
    [
        (tap_span, TAP, UNREACHABLE, 502, "upstream_unreachable", "is running"),
        (
            tap_span,
            TAP,
            {"http.response.status_code": 200, "error.type": "cut_off"},
            None,
            "cut_off",
            "crash",
        ),
        (tap_span, TAP, {"http.response.status_code": 503, "error.type": "503"}, 503, None, "ready"),
        (gateway_span, GATEWAY, {"error.type": "openai.APITimeoutError"}, None, "timeout", "hung"),
        (gateway_span, GATEWAY, {"error.type": "Oops: Dear Bob"}, None, "unknown", "log"),
        (engine_span, {}, {"gen_ai.response.finish_reasons": "error"}, None, "server_error", "log"),
    ],
)
def test_each_kind_of_server_failure_is_one_incident(analyze, make, resource, failure, status, error, advice):
    [incident] = analyze(document(traffic(seconds(0, 200), 60, 120, failure, make=make), resource))

    assert (incident["cause"], incident["http_status"], incident["error"]) == (
        "request_failures",
        status,
        error,
    )
    assert (incident["start"], incident["end"], incident["requests"]) == (at(60), at(120), 60)
    assert advice in incident["next_step"] and "Bob" not in json.dumps(incident)


@pytest.mark.parametrize(
    ("times", "start", "end", "every", "failed", "is_open"),
    [
        pytest.param(seconds(0, 30), 0, 30, 1, 30, True, id="never a success"),
        pytest.param(seconds(0, 3000, 1 / 120), 1200, 2040, 1, 7, False, id="a request every two minutes"),
        pytest.param(seconds(0, 600), 60, 300, 10, 24, False, id="one in ten"),
        pytest.param(seconds(0, 900, 0.1), 300, 600, 2, 15, False, id="half of light traffic"),
    ],
)
def test_partial_and_sparse_outages_need_no_baseline(analyze, times, start, end, every, failed, is_open):
    [incident] = analyze(document(traffic(times, start, end, every=every), TAP))

    assert (incident["start"], incident["requests"], incident["end"] is None) == (at(start), failed, is_open)


@pytest.mark.parametrize(
    "failure",
    [
        {"http.response.status_code": 400, "error.type": "400"},
        {"http.response.status_code": 401, "error.type": "401"},
        {"error.type": "openai.BadRequestError"},
        {"error.type": "aborted"},
        {"error.type": "tap_stopped"},
    ],
)
def test_clients_mistakes_and_aborts_are_no_outage(analyze, failure):
    assert analyze(document(traffic(seconds(0, 120), 30, 90, failure), TAP)) == []


def test_stray_errors_are_no_incident_and_do_not_stretch_one(analyze):
    draw = random.Random(1)
    spans = [
        tap_span(second, UNREACHABLE if draw.random() < 0.01 or 600 <= second < 660 else None)
        for second in seconds(0, 1200, 2)
    ]
    blip = [tap_span(second, UNREACHABLE) for second in seconds(100, 102, 10)]

    [incident] = analyze(document(spans + blip, TAP))

    assert at(590) <= incident["start"] <= at(600) and at(660) <= incident["end"] <= at(670)


def test_an_outage_is_one_incident_however_many_sources_and_models_show_it(analyze):
    times = seconds(0, 300)
    # The engine reports errors for a while, and then dies.
    engine = traffic([second for second in times if not 80 <= second < 240], 60, 80, {}, make=engine_span)
    models = [{}, {"gen_ai.request.model": "adapter", "tailgauge.tenant": "acme"}]
    at_tap, at_gateway = (
        [span for names in models for span in traffic(times, 60, 240, failure, make=make, **names)]
        for make, failure in ((tap_span, UNREACHABLE), (gateway_span, {"http.response.status_code": 500}))
    )

    [incident] = analyze(
        document(engine, {"host.name": "gpu-07"}), document(at_tap, TAP), document(at_gateway, GATEWAY)
    )

    assert (
        incident["summary"] == "The tap saw 360 of 360 requests fail, with HTTP 502 (upstream_unreachable)."
    )
    assert incident["tenants"] == ["acme"]


def test_stray_errors_that_name_no_model_are_no_total_outage(analyze):
    nameless = traffic(seconds(0, 300, 0.05), 0, 300, **{"gen_ai.request.model": None})

    assert analyze(document(traffic(seconds(0, 300, 4), 0, 0) + nameless, TAP)) == []


@pytest.mark.parametrize(("last_request", "causes"), [(150, ["engine_stall"]), (240, [])])
def test_an_engine_whose_metrics_page_stops_answering_stalls_unless_it_serves(analyze, last_request, causes):
    labels = {"deployment": "chat"}
    engine = series("engine", "7:1", range(1, 151), labels, requests_running=1, output_tokens_per_second=22)
    process = series("process", "7:1", range(1, 241), labels | {"pid": "7", "name": "vllm"}, cpu_cores=1)
    spans = [span(T0 + second) for second in seconds(1, last_request, 2)]

    incidents = analyze(document(spans, {"host.name": "gpu-07"}), samples=[batch(engine, process)])

    assert [incident["cause"] for incident in incidents] == causes
    assert all(incident["start"] == at(150) and incident["end"] is None for incident in incidents)


def failing_at_random(times, ratio_at):
    draw = random.Random(2)
    return [tap_span(second, UNREACHABLE if draw.random() < ratio_at(second) else None) for second in times]


@pytest.mark.long
def test_a_steady_rate_of_errors_is_no_incident_and_hides_no_outage(analyze):
    spans = failing_at_random(seconds(0, 14400), lambda second: 1 if 12000 <= second < 12060 else 0.04)

    [incident] = analyze(document(spans, TAP))

    assert at(11700) <= incident["start"] <= at(12000) and at(12060) <= incident["end"] <= at(12360)


@pytest.mark.long
def test_a_lull_does_not_split_a_partial_outage(analyze):
    spans = failing_at_random(seconds(0, 1500, 10), lambda second: 0.07 * (120 <= second < 1400))

    [incident] = analyze(document(spans, TAP))

    assert incident["start"] <= at(180) and incident["requests"] > 800

"""The counters and histograms of requests at /metrics."""

import pytest

from tailgauge_agent.shared.token_gaps.encoding import GapHistogram
from tests.support.payloads import T0, export, other_span, span
from tests.support.service.correlation import CHAT_ATTRIBUTES, make_gap_spans

GATEWAY = {"service.name": "litellm"}


def scrape(collector):
    return [sample for family in collector.metrics.registry.collect() for sample in family.samples]


def settle(collector):
    """Runs what a collector does in the background, and returns its metrics after their first scrape."""
    collector.analyze()
    collector.run("export of requests")
    scrape(collector)
    return scrape(collector)


def add_up(samples, name, **labels):
    """Returns what PromQL's `sum` would, or None if no series matches."""
    values = [
        sample.value
        for sample in samples
        if sample.name == f"tailgauge_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


def count_by_tenant(samples):
    return {s.labels["tenant"]: s.value for s in samples if s.name == "tailgauge_requests_total"}


def make_spans(count, first=0, tenant=None, **sizes):
    return [span(T0 + first + second + 0.5, {"tailgauge.tenant": tenant}, **sizes) for second in range(count)]


def make_gateway_spans(engine_spans, first=0):
    attributes = CHAT_ATTRIBUTES | {"gen_ai.response.time_to_first_chunk": 0.3}
    return [
        other_span("chat m", attributes, first + second, first + second + 0.6, within=engine_span)
        for second, engine_span in enumerate(engine_spans)
    ]


def test_histograms_are_exact_at_their_edges_and_failures_are_unknown_for_vllm(start):
    collector = start("", T0 + 120)
    collector.send(make_spans(70, ttft=0.25) + make_spans(30, ttft=0.2501, tpot=0.035))
    collector.send(make_gap_spans([0.011, 0.011, 0.45], 5))

    samples = settle(collector)

    assert add_up(samples, "requests_total", deployment="chat", simulated="false", tenant="") == 100
    ttft_counts = [add_up(samples, "ttft_seconds_bucket", le=edge) for edge in ("0.2", "0.25", "0.3", "+Inf")]
    assert ttft_counts == [0, 70, 100, 100]
    assert add_up(samples, "ttft_seconds_sum") == pytest.approx(70 * 0.25 + 30 * 0.2501)
    assert [add_up(samples, "tpot_seconds_bucket", le=edge) for edge in ("0.03", "0.04")] == [70, 100]
    assert [add_up(samples, "e2e_seconds_bucket", le=edge) for edge in ("0.5", "0.75")] == [70, 100]
    assert [add_up(samples, "token_gap_seconds_bucket", le=edge) for edge in ("0.0125", "0.5")] == [100, 150]
    assert add_up(samples, "request_failures_total") is None


def test_a_requests_own_token_gaps_count_for_its_tenant(start):
    collector = start("", T0 + 120)
    gaps = {
        "tailgauge.token_gap_histogram": GapHistogram([0.022] * 10).to_base64(),
        "tailgauge.tenant": "acme",
    }
    collector.send([span(T0 + second, gaps) for second in range(3)])

    assert add_up(settle(collector), "token_gap_seconds_bucket", le="0.025", tenant="acme") == 30


def test_collectors_add_up_and_a_replay_counts_on_neither_even_after_a_restart(start):
    first, second = start("", T0 + 120), start("", T0 + 120)
    spans = make_spans(100)
    gap_spans = make_gap_spans([0.02], 1)
    first.send(spans[:60] + gap_spans)
    first.send(spans[:60])
    second.send(spans[40:90] + gap_spans)
    restarted = start("", T0 + 120)
    restarted.send(spans + gap_spans)

    scrapes = [settle(collector) for collector in (first, second, restarted)]

    assert [add_up(samples, "requests_total") for samples in scrapes] == [60, 30, 10]
    assert [add_up(samples, "token_gap_seconds_count") for samples in scrapes] == [10, None, None]


def test_a_copy_that_passed_an_agent_replaces_the_stored_one_without_counting_again(start, sql):
    collector = start("", T0 + 120)
    spans = make_spans(10)
    collector.send(spans)
    collector.send(spans + make_spans(2, 10), host_name="gpu-07", tailgauge_replica="blue")

    assert add_up(settle(collector), "requests_total") == 12
    assert sql("SELECT count(*) FROM requests JOIN replicas USING (replica_id) WHERE name = 'blue'") == [
        (12,)
    ]


def test_a_new_series_is_scraped_as_zero_first_unless_it_has_long_gone_unscraped(start):
    for wait_seconds, first_value in [(15, 0), (600, 10)]:
        collector = start("", T0 + 60)
        collector.send(make_spans(10))
        collector.run("export of requests")
        collector.now += wait_seconds

        assert [add_up(scrape(collector), "requests_total") for _ in range(2)] == [first_value, 10]


def test_known_traffic_is_counted_by_the_next_scrape(start):
    collector = start("", T0 + 60)
    collector.send(make_spans(10))
    settle(collector)

    collector.send(make_spans(5, 50))

    assert add_up(scrape(collector), "requests_total") == 15


def test_imported_history_is_no_burst_even_if_it_reaches_to_the_present(start):
    collector = start("", T0 + 1200)
    history = [span(T0 + second) for second in range(0, 1180, 10)]
    for position in range(0, len(history), 10):
        collector.send(history[position : position + 10])
        scrape(collector)
    collector.now += 60
    collector.send(make_spans(7, 1230))

    samples = settle(collector)

    assert add_up(samples, "requests_total") == 7
    assert add_up(samples, "late_requests_total") == len(history)


def test_a_request_that_two_collectors_see_in_two_views_counts_once_with_the_gateways_failures(start):
    at_engine, at_gateway = collectors = start("", T0 + 10), start("", T0 + 10)
    rejected = CHAT_ATTRIBUTES | {"error.type": "429"}

    def play(first, count):
        engine_spans = make_spans(count, first)
        for collector in collectors:
            collector.now = T0 + first + count
        at_engine.send(engine_spans)
        at_gateway.ingest.accept_traces(export(make_gateway_spans(engine_spans, first), GATEWAY))

    # The gateway is not filed under its deployment yet.
    play(0, 10)
    at_gateway.run("export of requests")
    play(10, 110)
    rejections = [other_span("chat m", rejected, second, second + 0.1) for second in range(100, 108)]
    at_gateway.ingest.accept_traces(export(rejections, GATEWAY))
    samples = settle(at_engine) + settle(at_gateway)

    assert add_up(samples, "requests_total") == add_up(samples, "requests_total", deployment="chat") == 128
    assert add_up(samples, "request_failures_total", outcome="rate_limited") == 8
    assert add_up(samples, "request_failures_total", outcome="error") == 0
    assert [add_up(samples, "ttft_seconds_bucket", le=edge) for edge in ("0.25", "0.3")] == [0, 120]


def test_the_first_failures_of_a_view_that_does_not_give_the_latencies_are_counted(start):
    collector = start("", T0 + 120)
    engine_spans = make_spans(120)
    untimed = [
        other_span("chat m", CHAT_ATTRIBUTES, second, second + 0.6, within=engine_span)
        for second, engine_span in enumerate(engine_spans)
    ]
    collector.send(engine_spans)
    collector.ingest.accept_traces(export(untimed, GATEWAY))
    settle(collector)

    rejection = other_span("chat m", CHAT_ATTRIBUTES | {"error.type": "429"}, 119, 119.1)
    collector.ingest.accept_traces(export([rejection], GATEWAY))
    scrape(collector)
    samples = settle(collector)

    assert (add_up(samples, "requests_total"), add_up(samples, "request_failures_total")) == (121, 1)
    assert add_up(samples, "ttft_seconds_count") == 120


def test_prefill_and_decode_legs_count_as_one_request(start):
    collector = start("", T0 + 290)
    prefills = [span(T0 + 2 * number + 1.2, ttft=1.1, tokens=1) for number in range(120)]
    decodes = [
        span(T0 + 2 * number + 1.5, fields={"traceId": prefill["traceId"]}, ttft=0.05)
        for number, prefill in enumerate(prefills)
    ]
    collector.send(prefills, host_name="p")
    collector.send(decodes, host_name="d")

    samples = settle(collector)

    assert add_up(samples, "requests_total") == 120
    assert [add_up(samples, "ttft_seconds_bucket", le=edge) for edge in ("1.0", "1.25")] == [0, 120]


def test_only_the_busiest_tenants_are_named_and_the_total_stays_whole(start):
    collector = start("[metrics]\nmax_tenants = 2", T0 + 60)
    for tenant, count in {"a": 3, "b": 20, "c": 10, "d": 4, None: 1}.items():
        collector.send(make_spans(count, tenant=tenant))
    assert count_by_tenant(settle(collector)) == {"b": 20, "c": 10, "(other)": 7, "": 1}

    collector.now = T0 + 330
    collector.send(make_spans(30, 300, tenant="a"))
    assert count_by_tenant(settle(collector)) == {"a": 30, "b": 20, "c": 10, "(other)": 7, "": 1}

    collector.now = T0 + 400
    collector.send(make_spans(2, 390, tenant="c"))
    assert count_by_tenant(settle(collector)) == {"a": 30, "b": 20, "(other)": 9, "": 1}


def test_no_tenant_is_named_if_the_limit_is_zero(start):
    collector = start("[metrics]\nmax_tenants = 0", T0 + 60)
    collector.send(make_spans(5, tenant="acme"))

    samples = settle(collector)

    assert count_by_tenant(samples) == {"(other)": 5}
    assert "acme" not in repr(samples)

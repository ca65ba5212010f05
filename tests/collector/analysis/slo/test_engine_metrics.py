"""Tests the verdicts that an engine's metrics give, alone and in turn with spans, without a database."""

import pytest

from tailgauge.analysis.slo.in_memory import evaluate_slos_in_memory
from tailgauge.model.slo.objectives import Objective, SloPolicy
from tests.collector.analysis.slo.test_verdicts import evaluate
from tests.support.counted_requests import CountedEngine, make_calls
from tests.support.payloads import T0, batch, export, read_batches, read_spans, series, span
from tests.support.service.harness import FAILED_SPAN_FIELDS

TENANT = {"host.name": "gpu-07", "tailgauge.replica": "gpu-07", "tailgauge.tenant": "acme"}


def limit(seconds, metric="ttft", **fields):
    return {"kind": "latency", "limits_seconds": {metric: seconds}, **fields}


def judge(objective, *spans, samples=None, **engine):
    """Returns the one status for an engine whose requests each have a TTFT of 200 ms and gaps of 20 ms."""
    [status] = evaluate(objective, *spans, samples=samples or [CountedEngine(**engine).make_samples()])
    return status


@pytest.mark.parametrize(
    ("objective", "verdict", "attainment"),
    [
        (limit(0.25), "met", "100%"),
        (limit(0.1), "breached", "0.00%"),
        (limit(0.3), "met", "100%"),
        (limit(0.22), "too_little_data", "0.00 to 100%"),
        (limit(0.025, "token_gap"), "met", "100%"),
        ({"kind": "tokens_per_second", "limits_seconds": {"tpot": 1 / 40}}, "met", "100%"),
        ({"kind": "goodput", "limits_seconds": {"ttft": 0.25, "tpot": 0.025}}, "met", "100%"),
        ({"kind": "goodput", "limits_seconds": {"ttft": 0.1, "e2e": 5}}, "breached", "0.00%"),
        ({"kind": "goodput", "limits_seconds": {"ttft": 0.25, "e2e": 5}}, "too_little_data", "0.00 to 100%"),
    ],
)
def test_a_verdict_needs_both_bounds_to_agree(objective, verdict, attainment):
    status = judge(objective | {"contractual": True})

    assert (status.verdict, status.attainment_label, status.withheld) == (verdict, attainment, False)
    assert (status.traced_requests, status.untraced_requests, status.coverage.ratio) == (0, 1200, 1)


def test_an_open_verdict_names_the_edge_and_the_flag_that_would_settle_it():
    status = judge(limit(0.22))

    assert (status.attainment_ratio, status.observed, status.observed_label) == (None, None, "100 to 250 ms")
    assert "has no bucket edge at 0.22 s" in status.reason
    assert """--custom-histogram-buckets '{"time_to_first_token":[0.1,0.22,0.25,""" in status.next_step
    assert judge(limit(0.22), edges_seconds={"ttft": (0.1, 0.22, 0.25)}).verdict == "met"


@pytest.mark.parametrize(
    ("engine", "verdict", "observed"),
    [
        ({}, "too_little_data", "1.00 to 2.50×"),
        ({"last_gap_seconds": 0.06}, "breached", "2.00 to 7.50×"),
        ({"last_gap_seconds": 0.2}, "breached", "at least 3.00×"),
        ({"edges_seconds": {"token_gap": (0.019, 0.021), "ttft": (1,)}}, "met", "1.00 to 1.11×"),
    ],
)
def test_a_tail_ratio_is_judged_by_its_bounds(engine, verdict, observed):
    status = judge({"kind": "tail_ratio"}, **engine)

    assert (status.verdict, status.observed_label, status.basis) == (verdict, observed, "token_gap")
    assert ("--custom-histogram-buckets" in (status.next_step or "")) == (verdict == "too_little_data")


@pytest.mark.parametrize(
    ("fields", "obstacle"),
    [
        ({"tenant": "acme"}, "do not tell tenants apart"),
        ({"tenant": "*", "deployment": "*"}, "do not tell tenants apart"),
        ({"prompt_tokens_below": 1024}, "do not tell prompt lengths apart"),
        ({"measured_at": "gateway"}, "are not measured at the gateway"),
    ],
)
def test_what_metrics_cannot_judge_says_so(fields, obstacle):
    status = judge(limit(0.25, contractual=True, **fields))

    assert (status.verdict, status.total) == ("too_little_data", 0)
    assert obstacle in status.reason


@pytest.mark.parametrize(("model", "total"), [("*", 1200), ("qwen", 1200), ("llama", 0)])
def test_metrics_count_toward_their_model(model, total):
    assert judge(limit(0.25, model=model)).total == total


@pytest.mark.parametrize(
    ("failing_ratio", "verdict", "reason"),
    [
        (None, "too_little_data", "do not count failures"),
        (0, "too_little_data", "miss requests that never reached it"),
        (0.1, "breached", "90.00% of 1,200 requests were good"),
    ],
)
def test_metrics_can_breach_availability_and_never_meet_it(failing_ratio, verdict, reason):
    status = judge({"kind": "availability"}, failing_ratio=failing_ratio)

    assert status.verdict == verdict
    assert reason in status.reason


def test_a_failed_request_that_the_histogram_holds_counts_once_and_is_bad():
    status = judge(limit(0.25), failing_ratio=0.1)

    assert (status.verdict, status.total, status.good, status.errors) == ("breached", 1200, 1080, 120)


def test_the_suggested_edges_keep_the_limits_of_other_objectives():
    objectives = [Objective(name=str(seconds), **limit(seconds)) for seconds in (0.22, 0.75)]
    engine_series = read_batches(CountedEngine().make_samples()).build_series()

    undecided, _ = evaluate_slos_in_memory(
        SloPolicy(objectives=objectives), read_spans().to_requests(), engine_series
    )

    assert ",0.75," in undecided.next_step


def test_requests_that_never_finished_are_mentioned_beside_met():
    samples = CountedEngine(failing_ratio=0).make_samples()
    [ttft] = [entry for entry in samples["series"] if entry["labels"].get("metric") == "ttft"]
    ttft["values"]["bucket_1"] = [count + 1 for count in ttft["values"]["bucket_1"]]

    status = judge(limit(0.025, "tpot"), samples=[samples])

    assert status.verdict == "met"
    assert "About 120 requests got a first token and never finished" in status.reason


def test_met_says_so_if_the_engine_counts_no_failures():
    assert "counts no failures" in judge(limit(0.25)).reason
    assert "counts no failures" not in judge(limit(0.25), failing_ratio=0).reason


def test_metrics_without_histograms_meet_nothing():
    status = judge(limit(0.25), edges_seconds={})

    assert (status.verdict, status.undecided) == ("too_little_data", 1200)
    assert "no histogram of TTFT" in status.reason


@pytest.mark.parametrize("others", [0, 1])
def test_missed_scrapes_are_not_compliance_even_if_other_replicas_report(others):
    engine = CountedEngine(seconds=1800)
    samples = [engine.make_samples(end=600), engine.make_samples(start=1200)]
    samples += [CountedEngine(seconds=1800, node="gpu-08").make_samples()] * others

    status = judge(limit(0.25), samples=samples)

    assert status.verdict == "too_little_data"
    assert ("not scraped for 10 min" if others else "unmonitored for 10 min") in status.reason


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ({"engine_up": 0}, "too_little_data"),
        (
            {"requests_running": 3, "requests_finished_per_second": 0, "output_tokens_per_second": 0},
            "too_little_data",
        ),
        ({"requests_running": 0, "requests_finished_per_second": 0, "output_tokens_per_second": 0}, "met"),
    ],
    ids=["down", "stuck", "idle"],
)
def test_an_engine_that_is_down_or_stuck_at_the_end_does_not_comply(values, verdict):
    labels = {"kind": "vllm", "model": "qwen", "deployment": "chat", "replica": "gpu-07"}
    later = batch(series("engine", "1:1", range(660, 7200, 60), labels, **values)) | {"interval_ms": 60_000}

    assert judge(limit(0.25), samples=[CountedEngine().make_samples(), later]).verdict == verdict


@pytest.mark.parametrize("traced", [(0, 930), (930, 1800), (400, 1300), (0, 1800)])
def test_spans_that_start_or_stop_count_nothing_twice_and_leave_no_gap(traced):
    engine = CountedEngine(seconds=1800)

    status = judge(limit(0.25, contractual=True), engine.make_spans(*traced), seconds=1800)

    assert (status.verdict, status.total, status.coverage.watched_ratio) == ("met", 3600, 1)
    assert status.traced_requests == 2 * (traced[1] - traced[0])


@pytest.mark.parametrize(
    ("traced", "verdict"),
    [((0, 900), "too_little_data"), ((900, 1800), "too_little_data"), ((0, 1800), "met")],
)
def test_a_tenants_objective_is_not_met_over_time_without_spans(traced, verdict):
    spans = CountedEngine(seconds=1800).make_spans(*traced, resource=TENANT)

    status = judge(limit(0.25, tenant="acme"), spans, seconds=1800)

    assert status.verdict == verdict
    assert ("For 1,800 requests that may belong here" in status.reason) == (verdict != "met")


def test_a_little_time_with_only_metrics_leaves_the_verdict_of_the_spans():
    spans = CountedEngine(seconds=1800, last_gap_seconds=0.06).make_spans(120)

    tail, gaps = (
        judge(objective, spans, seconds=1800, last_gap_seconds=0.06)
        for objective in ({"kind": "tail_ratio"}, limit(0.05, "token_gap"))
    )

    assert tail.basis == "tpot"
    assert gaps.verdict == "too_little_data"
    assert "The spans record no single token gaps" in gaps.reason


def test_a_canary_does_not_outvote_the_metrics_but_its_failures_count():
    canary = {"tailgauge.source": "canary", "tailgauge.vantage": "client"}
    calls = [
        span(T0 + second, fields={"name": "tailgauge.request"} | (FAILED_SPAN_FIELDS if second < 60 else {}))
        for second in range(0, 600, 30)
    ]

    status = judge(limit(0.25), export(calls, canary))

    assert (status.good, status.errors, status.traced_requests) == (1200, 2, 2)


def test_prefill_and_decode_engines_show_the_speed_of_decoding_but_not_the_first_token():
    samples = [CountedEngine().make_samples(), CountedEngine(node="gpu-08", is_prefill=True).make_samples()]

    speed = judge(limit(0.025, "tpot", contractual=True), samples=samples)
    first_token = judge(limit(0.25), samples=samples)

    assert (speed.verdict, speed.total, speed.untraced_requests, speed.coverage.ratio) == (
        "met",
        1200,
        1200,
        1,
    )
    assert (first_token.verdict, first_token.total) == ("too_little_data", 1200)
    assert "so TTFT needs spans" in first_token.reason


@pytest.mark.parametrize(("later_pod_uid", "verdict"), [("second", "met"), ("first", "too_little_data")])
def test_a_replica_that_was_scaled_down_has_missed_no_scrapes(later_pod_uid, verdict):
    before, after = (
        CountedEngine(seconds=1800, scrape_seconds=30, labels={"pod": "chat-1", "pod_uid": uid})
        for uid in ("first", later_pod_uid)
    )
    later = after.make_samples(start=1200)
    for entry in later["series"]:
        entry["id"] = entry["id"].replace("1:1", "2:2")
    steady = CountedEngine(seconds=1800, scrape_seconds=30, node="gpu-08")

    status = judge(limit(0.25), samples=[before.make_samples(end=600), later, steady.make_samples()])

    assert status.verdict == verdict


def test_a_reply_without_a_tpot_passes_that_limit_of_a_goodput():
    samples = CountedEngine().make_samples()
    [tpot] = [entry for entry in samples["series"] if entry["labels"].get("metric") == "tpot"]
    tpot["values"]["bucket_1"] = [count - 2 for count in tpot["values"]["bucket_1"]]

    status = judge({"kind": "goodput", "limits_seconds": {"ttft": 0.25, "tpot": 0.025}}, samples=[samples])

    assert (status.verdict, status.good) == ("met", 1200)


@pytest.mark.parametrize(("fronted", "verdict"), [(1, "too_little_data"), (2, "met")])
def test_a_gateway_meets_an_objective_only_if_it_fronts_all_engines(fronted, verdict):
    engines = [CountedEngine(), CountedEngine(node="gpu-08")]
    ends = [end for engine in engines[:fronted] for end in engine.ends]
    calls = make_calls(ends, {"tailgauge.vantage": "gateway", "tailgauge.source": "envoy"})

    status = judge(limit(0.25), calls, samples=[engine.make_samples() for engine in engines])

    assert (status.verdict, status.coverage.ratio) == (verdict, fronted / 2)

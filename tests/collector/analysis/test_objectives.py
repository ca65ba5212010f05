from datetime import UTC, datetime

import pytest
from scipy.stats import binomtest

from tailgauge.analysis.sla.recorded import judge_recorded
from tailgauge.model.objectives import DEFAULT_TAIL_RATIO, Maintenance, Objective, Terms
from tests.support.compliance import FAILED
from tests.support.payloads import T0, batch, export, read_batches, read_spans, series, span

TTFT = {"kind": "latency", "limits_seconds": {"ttft": 1}}


def requests(count, second=1, **more):
    return [span(T0 + second + n / 1000, **more) for n in range(count)]


def judged(objective, *exports, samples=(), **terms):
    objective = objective if isinstance(objective, Objective) else Objective(name="it", **objective)
    found = read_spans(*(export(one) if isinstance(one, list) else one for one in exports)).requests()
    return judge_recorded(Terms(objectives=(objective,), **terms), found, read_batches(*samples).series())


def engine_finishing(per_minute):
    labels = {"deployment": "chat"}
    return [batch(series("engine", "e", range(1, 61), labels, requests_finished_per_second=per_minute / 60))]


@pytest.mark.parametrize(
    ("good", "slow", "verdict"),
    [(99, 0, "too_little_data"), (0, 99, "too_little_data"), (198, 2, "met"), (197, 2, "breached")],
)
def test_the_verdict_goes_by_exact_counts(good, slow, verdict):
    [standing] = judged(TTFT, requests(good, ttft=1.0) + requests(slow, ttft=1.0001))

    assert (standing.verdict, standing.good, standing.total) == (verdict, good, good + slow)
    assert (standing.basis, standing.measured_at) == ("ttft", "engine")
    assert standing.attainment_interval == pytest.approx(tuple(binomtest(good, good + slow).proportion_ci()))


def test_too_few_requests_cannot_show_a_high_target():
    [standing] = judged(TTFT | {"target_ratio": 0.999}, requests(500))

    assert standing.verdict == "too_little_data"
    assert "it takes 1,000 to show 99.9%" in standing.reason


@pytest.mark.parametrize(("count", "verdict"), [(458, "too_little_data"), (459, "met")])
def test_mlperfs_confidence_needs_459_clean_requests(count, verdict):
    assert judged(TTFT | {"confidence_ratio": 0.99}, requests(count))[0].verdict == verdict


@pytest.mark.parametrize(
    "objective",
    [
        TTFT,
        {"kind": "goodput", "limits_seconds": {"ttft": 1, "tpot": 0.1}},
        {"kind": "tokens_per_second", "limits_seconds": {"tpot": 0.1}},
        {"kind": "tail_ratio", "ratio_metric": "tpot"},
        {"kind": "availability"},
    ],
    ids=lambda objective: objective["kind"],
)
def test_fast_errors_and_refusals_are_bad(objective):
    failures = requests(3, fields=FAILED) + requests(2, extra={"http.response.status_code": 429})

    [standing] = judged(objective, requests(195) + failures)

    assert (standing.verdict, standing.good, standing.errors, standing.total) == ("breached", 195, 5, 200)


def test_availability_from_engine_spans_is_unknown_and_not_100_percent():
    [standing] = judged({"kind": "availability"}, requests(2000))

    assert (standing.verdict, standing.attainment_ratio) == ("too_little_data", None)
    assert "miss refused and aborted requests" in standing.reason


@pytest.mark.parametrize(
    "objective", [DEFAULT_TAIL_RATIO, {"kind": "latency", "limits_seconds": {"token_gap": 1}}]
)
def test_perfect_tpot_never_meets_an_objective_on_gaps(objective):
    [standing] = judged(objective, requests(500))

    assert (standing.verdict, standing.attainment_ratio) == ("too_little_data", None)
    assert "cannot stand in" in standing.reason


@pytest.mark.parametrize(("contractual", "verdict"), [(False, "breached"), (True, "too_little_data")])
def test_tpot_flags_a_tail_but_decides_no_contract_on_gaps(contractual, verdict):
    objective = DEFAULT_TAIL_RATIO.model_copy(update={"contractual": contractual})

    [standing] = judged(objective, requests(190) + requests(10, tpot=0.03))

    assert (standing.verdict, standing.basis, standing.observed) == (verdict, "tpot", pytest.approx(1.5))


def test_a_tail_ratio_takes_any_metric_and_percentiles():
    rule = {"kind": "tail_ratio", "ratio_metric": "ttft", "ratio_limit": 2, "base_ratio": 0.25}
    spans = requests(60, ttft=0.1) + requests(130, ttft=0.19) + requests(10, ttft=0.5)

    standings = [judged(rule | {"target_ratio": target}, spans)[0] for target in (0.9, 0.99)]

    assert [(one.verdict, round(one.observed, 6)) for one in standings] == [("met", 1.9), ("breached", 5)]


def test_goodput_needs_every_limit_and_one_token_has_no_pace():
    spans = requests(100) + requests(20, tokens=1) + requests(3, ttft=2.0) + requests(4, tpot=0.2)

    [standing] = judged({"kind": "goodput", "limits_seconds": {"ttft": 1, "tpot": 0.1}}, spans)

    assert (standing.good, standing.total, standing.observed) == (120, 127, 2)


def test_requests_that_lack_the_figure_are_neither_good_nor_a_verdict():
    blank = {"gen_ai.latency.time_to_first_token": None}

    [standing] = judged(TTFT, requests(150) + requests(400, extra=blank))

    assert (standing.verdict, standing.total, standing.unmeasured) == ("too_little_data", 150, 400)


def test_failures_among_requests_without_the_figure_breach_by_the_best_case():
    [standing] = judged(
        {"kind": "latency", "limits_seconds": {"tpot": 1}},
        requests(490, tokens=1) + requests(10, fields=FAILED),
    )

    assert (standing.verdict, standing.attainment_ratio) == ("breached", 0.98)


def test_a_few_requests_over_a_minutes_edge_are_no_loss():
    [standing] = judged(TTFT, export(requests(17), {"host.name": "gpu-07"}), samples=engine_finishing(20.1))

    assert standing.coverage.ratio is None


def test_a_prompt_band_keeps_refusals_of_unknown_length():
    refused = requests(3, extra={"gen_ai.usage.prompt_tokens": None, "error.type": "429"})
    spans = [one for tokens in (511, 512, 2047, 2048) for one in requests(50, prompt=tokens)]

    [standing] = judged(TTFT | {"prompt_tokens_from": 512, "prompt_tokens_below": 2048}, spans + refused)

    assert (standing.good, standing.errors) == (100, 3)


def test_each_tenant_is_judged_alone_and_a_named_one_even_without_requests():
    spans = requests(100, extra={"tailgauge.tenant": "a"}) + requests(
        100, extra={"tailgauge.tenant": "b"}, ttft=3.0
    )

    found = [*judged(TTFT | {"tenant": "*"}, spans), *judged(TTFT | {"tenant": "c"}, spans)]

    assert [(one.tenant, one.verdict) for one in found] == [
        ("a", "met"),
        ("b", "breached"),
        ("c", "too_little_data"),
    ]


def test_another_vantage_is_not_judged_by_the_engines():
    [standing] = judged(TTFT | {"measured_at": "client"}, requests(200))

    assert (standing.verdict, standing.reason) == ("too_little_data", "No request was seen at the client.")


def test_maintenance_leaves_out_its_own_deployment_alone():
    start, end = (datetime.fromtimestamp(T0 + second, UTC) for second in (60, 120))
    window = Maintenance(reason="Driver", deployment="chat", start=start, end=end)
    exports = [
        export(requests(100) + requests(50, second=60, ttft=9.0), {"service.name": name})
        for name in ("chat", "code")
    ]

    found = judged(TTFT | {"deployment": "*"}, *exports, maintenance=(window,))

    assert [(one.verdict, one.total) for one in found] == [("met", 100), ("breached", 150)]


@pytest.mark.parametrize(
    ("contractual", "finished", "verdict"),
    [(True, 210, "met"), (True, 2000, "withheld"), (False, 2000, "met")],
)
def test_sampled_traces_withhold_a_contractual_verdict(contractual, finished, verdict):
    exported = export(requests(200), {"host.name": "gpu-07"})

    [standing] = judged(TTFT | {"contractual": contractual}, exported, samples=engine_finishing(finished))

    assert (standing.verdict_label, standing.coverage.ratio) == (verdict, pytest.approx(200 / finished))
    assert ("Only 10% of the requests" in standing.reason) == (finished == 2000)


def test_without_the_engines_count_coverage_is_unknown():
    assert judged(TTFT, requests(200))[0].coverage.ratio is None

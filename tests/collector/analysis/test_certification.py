import pytest

from tailgauge.analysis.capacity import capacities
from tailgauge.analysis.certification import judge_level
from tailgauge.analysis.certified_terms import choose_objectives, named_deployment, requests_needed
from tailgauge.model.certificates import Load, Measurement, SavedCall
from tailgauge.model.objectives import DEFAULT_TAIL_RATIO, Objective
from tailgauge.readers.results.certificate import level_export
from tailgauge.readers.spans import SpanReader
from tailgauge_agent.errors import TailgaugeError

START_NS = 1_790_000_000 * 10**9


def ttft(**more):
    return Objective(**{"name": "ttft", "kind": "latency", "limits_seconds": {"ttft": 1}} | more)


def served(count, ttft_seconds=0.5, gaps=(0.02,) * 4, prompt_tokens=2048, output_tokens=5):
    call = SavedCall(
        start_unix_ns=START_NS,
        ttft_seconds=ttft_seconds,
        decode_seconds=sum(gaps),
        e2e_seconds=ttft_seconds + sum(gaps),
        gaps_seconds=gaps,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        http_status=200,
    )
    return [call] * count


def refused(count):
    return [SavedCall(start_unix_ns=START_NS, e2e_seconds=0.001, http_status=429, error="429")] * count


def judge(calls, objectives=None, streams=10, prompt_tokens=2048, **measured):
    spans = SpanReader()
    spans.read(level_export("chat", "m", "level", calls))
    load = Load(concurrency=streams, prompt_tokens=prompt_tokens, output_tokens=5)
    measurement = Measurement(calls, **{"seconds": 10, "chunks_per_second": 50} | measured)
    return judge_level(load.label, load, measurement, spans.requests(), objectives or [ttft()], 0.002)


def test_figures_are_of_successful_requests_and_goodput_of_those_within_the_limits():
    level = judge([*served(75, output_tokens=10), *served(25, 2, output_tokens=10), *refused(20)])

    assert (level.requests, level.errors, level.verdict) == (120, {"429": 20}, "breached")
    assert (level.ttft_seconds.count, level.ttft_seconds.p50, level.ttft_seconds.p90) == (100, 0.5, 2)
    assert (level.token_gap_seconds.count, level.token_gap_seconds.p99) == (400, 0.02)
    assert level.tpot_seconds.p50 == pytest.approx(0.08 / 9)
    assert (level.tokens_per_chunk, level.output_tokens_per_second) == (2, 100)
    assert (level.requests_per_second, level.goodput_per_second) == (10, 7.5)
    assert "2.00 tokens on average" in level.warnings[0]


@pytest.mark.parametrize(
    ("calls", "measured", "verdict"),
    [
        (served(100), {}, "met"),
        (served(99), {}, "too_little_data"),
        ([], {"cut_off": True, "unfinished": 10}, "too_little_data"),
        (served(98) + refused(2), {}, "breached"),
        (refused(100), {}, "breached"),
        (served(100), {"cut_off": True, "unfinished": 1}, "too_little_data"),
        (served(98) + refused(2), {"cut_off": True, "unfinished": 100}, "too_little_data"),
        (served(50) + refused(50), {"cut_off": True, "unfinished": 100}, "breached"),
        (served(100), {"timing_errors_seconds": [0.001] * 500}, "met"),
        (served(100), {"timing_errors_seconds": [0.01] * 5}, "too_little_data"),
        (served(100), {"late_starts_seconds": [0.01] * 100}, "too_little_data"),
        (served(100), {"turnarounds_seconds": [0.1] * 100}, "too_little_data"),
        (served(100), {"unsent": 1}, "too_little_data"),
        (served(100, 1.05), {"late_starts_seconds": [0.1] * 100}, "too_little_data"),
        (served(100, 1.2), {"late_starts_seconds": [0.1] * 100}, "breached"),
        (served(50) + refused(50), {"timing_errors_seconds": [5] * 100}, "breached"),
    ],
)
def test_neither_a_cut_nor_a_slow_client_passes_or_accuses(calls, measured, verdict):
    assert judge(calls, **measured).verdict == verdict


@pytest.mark.parametrize(("error_seconds", "verdict"), [(0, "breached"), (0.0015, "too_little_data")])
def test_a_tail_ratio_within_the_clients_own_error_is_no_breach(error_seconds, verdict):
    calls = served(100, gaps=(0.01, 0.01, 0.01, 0.013))

    level = judge(calls, [DEFAULT_TAIL_RATIO], timing_errors_seconds=[error_seconds] * 500)

    assert (level.client.kept_up, level.verdict, level.standings[0].basis) == (True, verdict, "token_gap")


@pytest.mark.parametrize(("error_seconds", "verdict"), [(0.03, "breached"), (0.05, "too_little_data")])
def test_a_late_stamp_is_spread_over_the_tokens_of_a_tpot(error_seconds, verdict):
    objectives = [ttft(limits_seconds={"tpot": 0.01})]

    assert judge(served(100), objectives, timing_errors_seconds=[error_seconds] * 9).verdict == verdict


def test_contractual_objectives_decide():
    calls = served(100, gaps=(0.01, 0.01, 0.01, 0.05))

    assert judge(calls, [ttft(), DEFAULT_TAIL_RATIO]).verdict == "breached"
    assert judge(calls, [ttft(contractual=True), DEFAULT_TAIL_RATIO]).verdict == "met"


def test_an_engines_objective_is_not_breached_by_the_network():
    objectives, far = (
        [ttft(measured_at="engine", deployment="chat", tenant="acme")],
        {"connects_seconds": [0.1]},
    )

    assert judge(served(100), objectives, **far).verdict == "met"
    assert "network may explain" in judge(served(100, 1.05), objectives, **far).reason
    assert judge(served(100, 1.2), objectives, **far).verdict == "breached"


def test_a_band_goes_by_the_length_asked_or_in_a_trace_by_each_requests_own():
    objectives = [ttft(name="short", prompt_tokens_below=2048), ttft(name="long", prompt_tokens_from=2048)]
    mixed = served(100, prompt_tokens=100) + served(100, 3, prompt_tokens=4000)

    fixed = judge(served(100, prompt_tokens=2047), objectives).standings
    replayed = judge(mixed, objectives, prompt_tokens=None).standings

    assert [(one.objective, one.verdict) for one in fixed] == [("long", "met")]
    assert [(one.objective, one.verdict) for one in replayed] == [("short", "met"), ("long", "breached")]


def test_unknown_counts_are_not_zero_and_short_replies_are_named():
    uncounted = judge(served(100, output_tokens=None), [ttft(limits_seconds={"tpot": 1})])

    assert (uncounted.output_tokens_per_second, uncounted.goodput_per_second) == (None, None)
    assert (uncounted.requests_per_second, uncounted.verdict) == (10, "too_little_data")
    assert "Replies had 3 tokens" in judge(served(100, gaps=(0.02, 0.02), output_tokens=3)).warnings[0]


def test_the_highest_load_needs_every_lower_one_and_throughput_has_its_knee():
    steps = [(1, 0.5, 50), (10, 0.5, 400), (50, 2, 900), (200, 0.5, 950), (500, 0.5, 700)]
    levels = [
        judge(served(100, one), streams=streams, chunks_per_second=rate) for streams, one, rate in steps
    ]

    (whole,), (rising,), (late,) = capacities(levels), capacities(levels[:2]), capacities(levels[2:])

    assert (whole.highest_met.concurrency, whole.saturates_at.concurrency) == (10, 50)
    assert (rising.highest_met.concurrency, rising.saturates_at) == (10, None)
    assert late.highest_met is None


def test_objectives_for_others_are_left_out_aloud_and_never_replaced_by_the_tail_ratio():
    written = [ttft(name="ours", tenant="acme"), ttft(name="theirs", deployment="code"), DEFAULT_TAIL_RATIO]

    chosen = choose_objectives(written, "chat", "m", None, [2048])

    assert [one.name for one in chosen.objectives] == ["ours", "tail-ratio"]
    assert chosen.notes == ["Objective theirs is left out: it is for deployment code."]
    with pytest.raises(TailgaugeError, match=r"no objective applies.*tenant acme"):
        choose_objectives(written, "chat", "m", "globex", [2048])
    with pytest.raises(TailgaugeError, match="no contractual objective applies"):
        choose_objectives([*written, ttft(model="big", contractual=True)], "chat", "m", None, [2048])
    assert named_deployment(written, None) == "code"
    with pytest.raises(TailgaugeError, match="--deployment"):
        named_deployment([*written, ttft(deployment="chat")], None)


@pytest.mark.parametrize(
    ("more", "needed"), [({}, 100), ({"target_ratio": 0.999}, 1000), ({"confidence_ratio": 0.99}, 459)]
)
def test_levels_are_just_large_enough_for_a_verdict(more, needed):
    objectives = [ttft(**more)]

    assert requests_needed(objectives) == needed
    assert [judge(served(count), objectives).verdict for count in (needed - 1, needed)] == [
        "too_little_data",
        "met",
    ]

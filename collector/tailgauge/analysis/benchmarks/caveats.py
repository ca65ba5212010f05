"""Finds the reasons to distrust a comparison, and words them.

A doubt means that finding no difference would not show that B is as good as A, so it fails `compare --check`.
A caveat only tells the reader something, such as that the two sides had different prompts.
"""

from collections.abc import Iterator, Sequence

from tailgauge.analysis.benchmarks.failure_rates import rests_on_few_bursts
from tailgauge.model.benchmarks.comparisons import DifferenceFinding, MetricDifference, SideData, SideSummary
from tailgauge.model.latency.summary import MAX_FAILED_RATIO
from tailgauge.model.slo.objectives import MIN_VALUES_FOR_VERDICT, LatencyMetric
from tailgauge.model.units import format_count, format_duration, format_percent

# The sides are alike in length, load or unmonitored time while one is at most this multiple of the other.
_MAX_SIMILAR_RATIO = 1.2
# A larger rise in the share of failures is a doubt, even if chance could explain it.
_MAX_UNCLEAR_RISE_RATIO = 0.05


def list_doubts(
    a: SideData,
    b: SideData,
    latency_differences: Sequence[MetricDifference],
    error_difference: MetricDifference,
) -> list[str]:
    """Returns a sentence for each reason why the comparison cannot show that B is as good as A."""
    return [
        *_find_side_doubts("A", a),
        *_find_side_doubts("B", b),
        *_find_outage_doubts(a, b),
        *_find_latency_doubts(latency_differences),
        *_find_failure_doubts(error_difference),
    ]


def list_caveats(a: SideData, b: SideData, error_difference: MetricDifference) -> list[str]:
    """Returns a sentence for each thing that a reader of the comparison should keep in mind."""
    return [
        *_describe_different_conditions(a.side, b.side),
        *_describe_failures(a.side, b.side),
        *_describe_bursts(a, b, error_difference),
        *_describe_unmonitored_time("A", a),
        *_describe_unmonitored_time("B", b),
        *(f"Warning for A: {warning}" for warning in a.warnings),
        *(f"Warning for B: {warning}" for warning in b.warnings),
    ]


def _find_side_doubts(letter: str, side_data: SideData) -> Iterator[str]:
    side = side_data.side
    if side.requests and side.errors == side.requests:
        yield f"Every request of {letter} failed."
    elif side.requests < MIN_VALUES_FOR_VERDICT:
        requests = format_count(side.requests, "request")
        yield f"{letter} has {requests}, and a verdict needs {MIN_VALUES_FOR_VERDICT}."
    if side_data.is_unsound:
        yield f"{letter}'s run was cut off, or its client could not keep up."


def _find_outage_doubts(a: SideData, b: SideData) -> Iterator[str]:
    """Doubts B if it has clearly more time without requests than A.

    A pause that both sides have, such as a quiet night, is no sign of an outage.
    """
    a_ratio = a.unmonitored.ratio if a.unmonitored else 0
    b_ratio = b.unmonitored.ratio if b.unmonitored else 0
    if b_ratio > _MAX_SIMILAR_RATIO * a_ratio + MAX_FAILED_RATIO:
        yield f"B has no requests for {b_ratio:.0%} of its time, which may have been an outage."


def _find_latency_doubts(differences: Sequence[MetricDifference]) -> Iterator[str]:
    missing_in_b = dict.fromkeys(
        LatencyMetric(difference.metric).label
        for difference in differences
        if difference.has_a and not difference.has_b
    )
    if not any(difference.interval for difference in differences):
        yield "No latency could be compared."
    elif missing_in_b:
        yield f"B lacks what A has: {', '.join(missing_in_b)}."


def _find_failure_doubts(errors: MetricDifference) -> Iterator[str]:
    if errors.a is not None and errors.b is None:
        yield "B's source does not show failures, and A's does."
    elif errors.a is None and (errors.b or 0) > MAX_FAILED_RATIO:
        yield f"{errors.b:.1%} of B's requests failed, and A's source does not show failures."
    elif errors.finding is DifferenceFinding.UNCLEAR and (errors.change or 0) > _MAX_UNCLEAR_RISE_RATIO:
        yield f"{errors.b:.1%} of B's requests failed and {errors.a:.1%} of A's, which chance could explain."


def _describe_different_conditions(a: SideSummary, b: SideSummary) -> Iterator[str]:
    if "metrics" in (a.counted_from, b.counted_from):
        yield "Without spans, means are exact and percentiles are buckets, in which a change can hide."
    if a.vantage is not b.vantage:
        yield f"A was measured at the {a.vantage} and B at the {b.vantage}, so only one has the way between."
    for subject, a_tokens, b_tokens in (
        ("Prompts", a.mean_prompt_tokens, b.mean_prompt_tokens),
        ("Replies", a.mean_output_tokens, b.mean_output_tokens),
        ("Chunks", a.tokens_per_chunk, b.tokens_per_chunk),
    ):
        if _differ_clearly(a_tokens, b_tokens):
            lengths = f"{a_tokens:,.1f} tokens on average in A, and {b_tokens:,.1f} in B"
            yield f"{subject} differ in length: {lengths}."
    if _differ_clearly(a.requests_per_second, b.requests_per_second):
        rates = f"{a.requests_per_second:,.2f} requests a second in A, and {b.requests_per_second:,.2f} in B"
        yield f"The load differs: {rates}. At a set concurrency, that follows from their speed."


def _differ_clearly(a_value: float | None, b_value: float | None) -> bool:
    if not a_value or not b_value:
        return False
    return max(a_value / b_value, b_value / a_value) > _MAX_SIMILAR_RATIO


def _describe_failures(a: SideSummary, b: SideSummary) -> Iterator[str]:
    if a.errors is None and b.errors is None:
        yield "Neither side's source shows failures, so an outage would not show here."
    for letter, side in (("A", a), ("B", b)):
        if side.errors and MAX_FAILED_RATIO * side.requests < side.errors < side.requests:
            failed_share = format_percent(round(side.errors / side.requests, 3))
            yield f"{failed_share} of {letter}'s requests failed, and its latencies are of the rest alone."


def _describe_bursts(a: SideData, b: SideData, errors: MetricDifference) -> Iterator[str]:
    if errors.finding in (DifferenceFinding.WORSE, DifferenceFinding.BETTER) and rests_on_few_bursts(a, b):
        worse_side = "B" if errors.finding is DifferenceFinding.WORSE else "A"
        yield (
            f"{worse_side} failed more often in this run, but in one or a few bursts. That does not show that"
            " it would again, as the interval leaves out how often such bursts come. Compare longer runs to"
            " find out."
        )


def _describe_unmonitored_time(letter: str, side_data: SideData) -> Iterator[str]:
    if unmonitored := side_data.unmonitored:
        yield (
            f"{letter} has no requests for {format_duration(unmonitored.seconds)}, and nothing shows that"
            f" it was idle. The longest such period is from {unmonitored.longest_start:%Y-%m-%d %H:%M}"
            f" to {unmonitored.longest_end:%Y-%m-%d %H:%M} UTC."
        )

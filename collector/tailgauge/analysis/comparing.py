"""What differs between two sides, with intervals from a block bootstrap."""

from collections.abc import Iterator, Sequence

import numpy as np

from tailgauge.analysis.failure_rates import difference_interval, failed_ratio, rests_on_few_bursts
from tailgauge.model.arrays import Floats
from tailgauge.model.comparisons import Block, Comparison, Difference, Evidence, Finding, Side
from tailgauge.model.distribution import Distribution
from tailgauge.model.objectives import MIN_VALUES_TO_JUDGE, Latency
from tailgauge.model.summary import MAX_FAILED_RATIO
from tailgauge.model.units import counted, format_duration, format_percent
from tailgauge_agent.protocol import HISTOGRAM_GROWTH

PERCENTILES = (50, 90, 95, 99)

_DRAWS = 1000
_LEAST_BLOCKS = 8
_UNLIKE = 1.2
_MAX_UNCLEAR_RISE_RATIO = 0.05  # Of the share that failed.


def compare(a: Evidence, b: Evidence) -> Comparison:
    rng = np.random.default_rng(0)
    weights = [_resampled(len(one.blocks), rng) for one in (a, b)]
    differences = [one for metric in Latency for one in _of_latency(metric, a, b, weights)]
    differences.append(_of_errors(a, b))
    doubts = list(_doubts(a, b, differences))
    return Comparison(
        a=a.side,
        b=b.side,
        differences=differences,
        summary=" ".join([_summary(differences, bool(doubts)), *doubts]),
        caveats=[
            *_caveats(a.side, b.side),
            *_describe_bursts(a, b, differences[-1]),
            *_describe_unmonitored_time(a, b),
            *(
                f"Warning for {letter}: {text}"
                for letter, one in (("A", a), ("B", b))
                for text in one.warnings
            ),
        ],
        doubts=doubts,
    )


def _resampled(blocks: int, rng: np.random.Generator) -> Floats:
    """How often each block is drawn, in each draw."""
    return (
        rng.multinomial(blocks, np.ones(blocks) / blocks, _DRAWS).astype(float)
        if blocks
        else np.zeros((_DRAWS, 0))
    )


def _of_latency(metric: Latency, a: Evidence, b: Evidence, weights: Sequence[Floats]) -> Iterator[Difference]:
    figures = [getattr(one.side, metric.column) for one in (a, b)]
    drawn = [_drawn_percentiles(one.blocks, metric, own) for one, own in zip((a, b), weights, strict=True)]
    for place, percent in enumerate(PERCENTILES):
        ours, theirs = (getattr(one, f"p{percent}") if one else None for one in figures)
        ratio, ends, finding = theirs / ours if ours and theirs else None, None, Finding.TOO_LITTLE_DATA
        # A percentile needs a value beyond it.
        enough = ratio and min(one.count for one in figures) * (100 - percent) >= 100
        if ratio and enough and drawn[0] is not None and drawn[1] is not None:
            ratios = np.maximum(drawn[1][place], 1e-9) / np.maximum(drawn[0][place], 1e-9)
            low, high = np.nanquantile(ratios, [0.025, 0.975])
            # Each side's histograms can be out by half a bucket.
            ends = (min(float(low), ratio) / HISTOGRAM_GROWTH, max(float(high), ratio) * HISTOGRAM_GROWTH)
            finding = _finding(ends, 1)
        yield Difference(
            metric=metric, percentile=percent, a=ours, b=theirs, change=ratio, interval=ends, finding=finding
        )


def _drawn_percentiles(blocks: Sequence[Block], metric: Latency, weights: Floats) -> Floats | None:
    parts = [Distribution.from_histogram(one.histograms[metric]) for one in blocks]
    if sum(part.count > 0 for part in parts) < _LEAST_BLOCKS:
        return None
    values = np.unique(np.concatenate([part.values for part in parts]))
    counts = np.zeros((len(parts), len(values)))
    for row, part in zip(counts, parts, strict=True):
        row[np.searchsorted(values, part.values)] = part.counts
    reached = np.cumsum(weights @ counts, axis=1)
    found = [values[(reached >= reached[:, -1:] * percent / 100).argmax(axis=1)] for percent in PERCENTILES]
    return np.where(reached[:, -1] > 0, found, np.nan)


def _of_errors(a: Evidence, b: Evidence) -> Difference:
    ours, theirs = failed_ratio(a.side), failed_ratio(b.side)
    change, ends, finding = None, None, Finding.TOO_LITTLE_DATA
    if ours is not None and theirs is not None:
        change, ends = theirs - ours, difference_interval(a, b)
        finding = _finding(ends, 0)
    return Difference(
        metric="errors", percentile=None, a=ours, b=theirs, change=change, interval=ends, finding=finding
    )


def _finding(ends: tuple[float, float], equal: float) -> Finding:
    return Finding.WORSE if ends[0] > equal else Finding.BETTER if ends[1] < equal else Finding.UNCLEAR


def _doubts(a: Evidence, b: Evidence, differences: Sequence[Difference]) -> Iterator[str]:
    """Yields each reason why finding no difference would not show that B is as good as A."""
    *latencies, errors = differences
    for letter, evidence in (("A", a), ("B", b)):
        side = evidence.side
        if side.requests and side.errors == side.requests:
            yield f"Every request of {letter} failed."
        elif side.requests < MIN_VALUES_TO_JUDGE:
            size = counted(side.requests, "request")
            yield f"{letter} has {size}, and a verdict needs {MIN_VALUES_TO_JUDGE}."
        if evidence.is_unsound:
            yield f"{letter}'s run was cut off, or its client could not keep up."
    a_ratio, b_ratio = (one.unmonitored.ratio if one.unmonitored else 0 for one in (a, b))
    if b_ratio > _UNLIKE * a_ratio + MAX_FAILED_RATIO:  # Two days may have the same quiet night.
        yield f"B has no requests for {b_ratio:.0%} of its time, which may have been an outage."
    lacking = dict.fromkeys(
        Latency(row.metric).label for row in latencies if row.a is not None and row.b is None
    )
    if not any(row.interval for row in latencies):
        yield "No latency could be compared."
    elif lacking:
        yield f"B lacks what A has: {', '.join(lacking)}."
    if errors.a is not None and errors.b is None:
        yield "B's source does not show failures, and A's does."
    elif errors.a is None and (errors.b or 0) > MAX_FAILED_RATIO:
        yield f"{errors.b:.1%} of B's requests failed, and A's source does not show failures."
    elif errors.finding is Finding.UNCLEAR and (errors.change or 0) > _MAX_UNCLEAR_RISE_RATIO:
        yield f"{errors.b:.1%} of B's requests failed and {errors.a:.1%} of A's, which chance could explain."


def _summary(differences: Sequence[Difference], is_doubtful: bool) -> str:
    judged = [one for one in differences if one.finding is not Finding.TOO_LITTLE_DATA]
    parts = []
    for finding in (Finding.WORSE, Finding.BETTER):
        metrics = dict.fromkeys(one.metric for one in judged if one.finding is finding)
        names = [name if name == "errors" else Latency(name).label for name in metrics]
        parts += [f"{finding} in {', '.join(names)}"] if names else []
    if parts:
        return f"B is {'; and '.join(parts)}."
    return "There is too little data to compare." if is_doubtful else "No difference is clear."


def _caveats(a: Side, b: Side) -> Iterator[str]:
    if a.vantage is not b.vantage:
        yield f"A was measured at the {a.vantage} and B at the {b.vantage}, so only one has the way between."
    sizes = {"mean_prompt_tokens": "Prompts", "mean_output_tokens": "Replies", "tokens_per_chunk": "Chunks"}
    for name, what in sizes.items():
        if _are_unlike(ours := getattr(a, name), theirs := getattr(b, name)):
            yield f"{what} differ in length: {ours:,.1f} tokens on average in A, and {theirs:,.1f} in B."
    if _are_unlike(a.requests_per_second, b.requests_per_second):
        rates = f"{a.requests_per_second:,.2f} requests a second in A, and {b.requests_per_second:,.2f} in B"
        yield f"The load differs: {rates}. At a set concurrency, that follows from their speed."
    if a.errors is None and b.errors is None:
        yield "Neither side's source shows failures, so an outage would not show here."
    for letter, side in (("A", a), ("B", b)):
        if side.errors and MAX_FAILED_RATIO * side.requests < side.errors < side.requests:
            share = format_percent(round(side.errors / side.requests, 3))
            yield f"{share} of {letter}'s requests failed, and its latencies are of the rest alone."


def _describe_bursts(a: Evidence, b: Evidence, errors: Difference) -> Iterator[str]:
    if errors.finding in (Finding.WORSE, Finding.BETTER) and rests_on_few_bursts(a, b):
        yield (
            f"{'B' if errors.finding is Finding.WORSE else 'A'} failed more often in this run, but in one"
            " or a few bursts. That does not show that it would again, as the interval leaves out how often"
            " such bursts come. Compare longer runs to find out."
        )


def _describe_unmonitored_time(a: Evidence, b: Evidence) -> Iterator[str]:
    for letter, unmonitored in (("A", a.unmonitored), ("B", b.unmonitored)):
        if unmonitored:
            yield (
                f"{letter} has no requests for {format_duration(unmonitored.seconds)}, and nothing shows that"
                f" it was idle. The longest such period is from {unmonitored.longest_start:%Y-%m-%d %H:%M}"
                f" to {unmonitored.longest_end:%Y-%m-%d %H:%M} UTC."
            )


def _are_unlike(ours: float | None, theirs: float | None) -> bool:
    return bool(ours and theirs and max(ours / theirs, theirs / ours) > _UNLIKE)

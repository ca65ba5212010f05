"""What differs between two sides, with intervals from a block bootstrap."""

from collections.abc import Iterator, Sequence

import numpy as np

from tailgauge.analysis.sla.verdicts import interval
from tailgauge.model.arrays import Floats
from tailgauge.model.comparisons import Block, Comparison, Difference, Evidence, Finding, Side
from tailgauge.model.distribution import Distribution
from tailgauge.model.objectives import Latency
from tailgauge.model.units import format_percent
from tailgauge_agent.protocol import HISTOGRAM_GROWTH

PERCENTILES = (50, 90, 95, 99)

_DRAWS = 1000
_LEAST_BLOCKS = 8
_UNLIKE = 1.2


def compare(a: Evidence, b: Evidence) -> Comparison:
    rng = np.random.default_rng(0)
    weights = [_resampled(len(one.blocks), rng) for one in (a, b)]
    differences = [one for metric in Latency for one in _of_latency(metric, a, b, weights)]
    differences.append(_of_errors(a, b, weights))
    return Comparison(
        a=a.side,
        b=b.side,
        differences=differences,
        summary=_summary(differences),
        caveats=list(_caveats(a.side, b.side)),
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


def _of_errors(a: Evidence, b: Evidence, weights: Sequence[Floats]) -> Difference:
    ours, theirs = (
        None if one.errors is None or not one.requests else one.errors / one.requests
        for one in (a.side, b.side)
    )
    change, ends, finding = None, None, Finding.TOO_LITTLE_DATA
    if ours is not None and theirs is not None:
        shares = [
            (own @ [block.errors for block in one.blocks])
            / np.maximum(own @ [block.requests for block in one.blocks], 1)
            for one, own in zip((a, b), weights, strict=True)
        ]
        low, high = np.quantile(shares[1] - shares[0], [0.025, 0.975])
        # Resampling sees no spread where nothing failed, so Newcombe's interval is the least.
        (a_low, a_high), (b_low, b_high) = (
            interval(one.errors or 0, one.requests) or (0, 1) for one in (a.side, b.side)
        )
        change = theirs - ours
        ends = (
            float(min(low, change - np.hypot(theirs - b_low, a_high - ours))),
            float(max(high, change + np.hypot(b_high - theirs, ours - a_low))),
        )
        finding = _finding(ends, 0)
    return Difference(
        metric="errors", percentile=None, a=ours, b=theirs, change=change, interval=ends, finding=finding
    )


def _finding(ends: tuple[float, float], equal: float) -> Finding:
    return Finding.WORSE if ends[0] > equal else Finding.BETTER if ends[1] < equal else Finding.UNCLEAR


def _summary(differences: Sequence[Difference]) -> str:
    judged = [one for one in differences if one.finding is not Finding.TOO_LITTLE_DATA]
    if not judged:
        return "There is too little data to compare."
    parts = []
    for finding in (Finding.WORSE, Finding.BETTER):
        metrics = dict.fromkeys(one.metric for one in judged if one.finding is finding)
        names = [name if name == "errors" else Latency(name).label for name in metrics]
        parts += [f"{finding} in {', '.join(names)}"] if names else []
    return f"B is {'; and '.join(parts)}." if parts else "No difference is clear."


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
    for letter, side in (("A", a), ("B", b)):
        if side.errors and side.errors * 100 > side.requests:
            share = format_percent(round(side.errors / side.requests, 3))
            yield f"{share} of {letter}'s requests failed, and its latencies are of the rest alone."


def _are_unlike(ours: float | None, theirs: float | None) -> bool:
    return bool(ours and theirs and max(ours / theirs, theirs / ours) > _UNLIKE)

"""A deployment's traffic, made ready to be compared."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tailgauge.analysis.served import Served
from tailgauge.analysis.sla.pauses import Minutes, find_long_pauses
from tailgauge.analysis.summary import summarize
from tailgauge.model.arrays import Ints
from tailgauge.model.comparisons import BLOCKS_PER_SIDE, Block, Evidence, Side, UnmonitoredTime
from tailgauge.model.distribution import as_histogram, histogram_of, merge_histograms
from tailgauge.model.objectives import Latency
from tailgauge.model.requests import GAPS, Outcome, successful
from tailgauge.model.rollups import Rollup
from tailgauge.model.summary import Coverage
from tailgauge.model.times import MINUTE_US, SECOND_US, Range, to_datetime, to_unix_us
from tailgauge_agent.protocol import UNTIMED_SOURCE


def evidence_of(served: Served) -> Evidence:
    summary = summarize(served, Coverage())
    lead, with_gaps = (served.led_by(latency)[1] for latency in ("ttft_seconds", GAPS))
    rows, rollups = lead.successes
    longest_us = (
        (rows["e2e_seconds"].fillna(0) * SECOND_US - rows["end_unix_us"]).max() if len(rows) else np.nan
    )
    start_us = np.fmin(-longest_us, to_unix_us(summary.first_request))
    seconds = (to_unix_us(summary.last_request) - start_us) / SECOND_US
    if any(one.source == UNTIMED_SOURCE for one in served.replicas):
        seconds = 0
    served_count = summary.requests - (summary.errors or 0)
    prompt, output = (
        rows[name].sum() + sum(getattr(one, name) for one in rollups)
        for name in ("prompt_tokens", "output_tokens")
    )
    side = Side(
        **{name: value for name, value in summary if name in Side.model_fields},
        requests_per_second=summary.requests / seconds if seconds else None,
        output_tokens_per_second=output / seconds if seconds and output else None,
        mean_prompt_tokens=prompt / served_count if prompt else None,
        mean_output_tokens=output / served_count if output else None,
    )
    success_edges_us = _edges_us(rows, rollups)
    parts = zip(
        _cut(lead, _edges_us(lead.requests, [rollup for _, rollup in lead.rollups])),
        _cut(lead, success_edges_us),
        _cut(with_gaps, success_edges_us),
        strict=True,
    )
    blocks = [_block(*part) for part in parts]
    return Evidence(
        side=side,
        blocks=[one for one in blocks if one.requests or any(one.histograms.values())],
        unmonitored=sum_up_gaps(_find_gaps(lead), lead.ends) if seconds else None,
    )


def sum_up_gaps(gaps: Sequence[Range], time_range: Range) -> UnmonitoredTime | None:
    """Adds up the unmonitored periods of a side that covers the time range."""
    if not gaps:
        return None
    total_us, longest = sum(gap.length_us for gap in gaps), max(gaps, key=lambda gap: gap.length_us)
    return UnmonitoredTime(
        seconds=total_us / SECOND_US,
        ratio=total_us / time_range.length_us,
        longest_start=to_datetime(longest.start_us),
        longest_end=to_datetime(longest.end_us),
    )


def _find_gaps(served: Served) -> list[Range]:
    """Finds the unusual pauses between the first request and the last, by the rule that objectives use."""
    first_minute, last_minute = (end_us // MINUTE_US for end_us in served.ends)
    minutes = served.requests["end_unix_us"].to_numpy(np.int64) // MINUTE_US - first_minute
    requests = np.bincount(minutes, minlength=last_minute - first_minute + 1).astype(float)
    for _, rollup in served.rollups:
        first, last = (
            end_us // MINUTE_US - first_minute
            for end_us in (rollup.first_end_unix_us, rollup.last_end_unix_us)
        )
        requests[first : last + 1] += max(rollup.requests, 1) / (last + 1 - first)
    return [
        Range((first_minute + pause.start) * MINUTE_US, (first_minute + pause.end) * MINUTE_US)
        for pause in find_long_pauses(Minutes(requests, requests > 0, np.zeros(len(requests))))
    ]


Part = tuple[pd.DataFrame, Sequence[tuple[Outcome, Rollup]]]


def _edges_us(rows: pd.DataFrame, rollups: Sequence[Rollup]) -> Ints:
    """Returns the times that cut these requests into blocks of equal counts. Some may be the same."""
    ends_us = np.array(
        [*rows["end_unix_us"].tolist(), *(rollup.last_end_unix_us for rollup in rollups)] or [0]
    )
    # An engine's gaps come in roll-ups of no requests, and may be all that there is.
    counts = [*[1] * len(rows), *(rollup.requests for rollup in rollups)]
    shares = np.arange(1, BLOCKS_PER_SIDE) / BLOCKS_PER_SIDE
    edges_us: Ints = np.quantile(
        ends_us, shares, method="inverted_cdf", weights=counts if any(counts) else None
    )
    return edges_us


def _cut(served: Served, edges_us: Ints) -> list[Part]:
    of_rows = np.searchsorted(edges_us, served.requests["end_unix_us"].to_numpy())
    of_rollups = np.searchsorted(edges_us, [one.last_end_unix_us for _, one in served.rollups])
    return [
        (
            served.requests[of_rows == number],
            [served.rollups[at] for at in np.flatnonzero(of_rollups == number).tolist()],
        )
        for number in range(len(edges_us) + 1)
    ]


def _block(counted: Part, timed: Part, with_gaps: Part) -> Block:
    histograms = {}
    for metric in Latency:
        rows, rollups = with_gaps if metric is Latency.TOKEN_GAP else timed
        values = successful(rows)[metric.column]
        if metric is Latency.TOKEN_GAP:
            parts = list(map(as_histogram, values.dropna()))
        else:
            parts = [histogram_of(values.to_numpy())]
        parts += [getattr(one, metric.column) for outcome, one in rollups if not outcome.failed]
        histograms[metric] = merge_histograms(parts)
    rows, rollups = counted
    errors = (
        len(rows) - len(successful(rows)) + sum(one.requests for outcome, one in rollups if outcome.failed)
    )
    return Block(
        requests=len(rows) + sum(one.requests for _, one in rollups), errors=errors, histograms=histograms
    )

"""A deployment's latency over time, and replica by replica."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from tailgauge.analysis.served import Served, distribution_of
from tailgauge.analysis.summary import (
    all_percentiles,
    judge,
    judging_width_us,
    percentiles_of,
    window_width_us,
    windows_of,
)
from tailgauge.analysis.tracks import Steps
from tailgauge.model.objectives import MIN_VALUES_TO_JUDGE, Latency
from tailgauge.model.pages.deployment import Band, Heatmap, ReplicaRow
from tailgauge.model.times import Range, to_datetime
from tailgauge.model.units import format_seconds
from tailgauge.model.windows import WINDOW_US

MAX_WINDOWS = 96
SPARKLINE_WINDOWS = 30

_HEATMAP_ROWS = 20
_SHORTEST_SECONDS = 1e-4  # A log scale has no zero, so its first row takes all below.
_ALIKE = 1.15


def bands(served: Served, metric: Latency, count: int, is_judged: bool) -> list[Band]:
    width_us, found = judging_width_us(served, count, MAX_WINDOWS), []
    windows = served.by_window(metric.column, width_us)
    for (start_us, distribution), values in zip(
        windows.items(), all_percentiles(windows.values()), strict=True
    ):
        if values:
            found.append(
                Band(
                    start=to_datetime(start_us),
                    end=to_datetime(start_us + width_us),
                    seconds=values,
                    longest_seconds=distribution.values.max(),
                    limit_seconds=values.p50 * served.ratio_limit if is_judged else None,
                    verdict=judge(values, served.ratio_limit)[1] if is_judged else None,
                )
            )
    return found


def heatmap(served: Served, metric: Latency, span: Range) -> Heatmap | None:
    """Every value is in a cell, however rare."""
    if served.rollups:
        step_us = window_width_us(span.length_us / MAX_WINDOWS, served.grain_us)
    else:
        step_us = Steps.over(span, WINDOW_US, MAX_WINDOWS).step_us
    columns = {at_us: one for at_us, one in served.by_window(metric.column, step_us).items() if one.count}
    if not columns:
        return None
    lowest = max(min(one.values.min() for one in columns.values()), _SHORTEST_SECONDS)
    highest = max(1.5 * lowest, *(one.values.max() for one in columns.values()))
    edges, cells = np.geomspace(lowest, highest, _HEATMAP_ROWS + 1), []
    for start_us, one in columns.items():
        counts = np.bincount(np.searchsorted(edges[1:-1], one.values, "right"), one.counts)
        cells += [(start_us // 1000, row, int(counts[row])) for row in np.flatnonzero(counts).tolist()]
    return Heatmap(step_ms=step_us // 1000, edges_seconds=edges.tolist(), cells=cells)


def replica_rows(
    served: Served, metric: Latency, levels: pd.DataFrame, incidents: Mapping[int, int]
) -> list[ReplicaRow]:
    """The slowest first. `levels` and `incidents` are by replica id. A change of GPUs makes no new row."""
    by_label: dict[str, list[int]] = {}
    for replica in served.replicas:
        by_label.setdefault(replica.label, []).append(replica.id)
    nodes, rows = {one.label: one.node for one in served.replicas}, []
    width_us = window_width_us(served.ends.length_us / SPARKLINE_WINDOWS, served.grain_us)
    for label, ids in by_label.items():
        own = replace(
            served,
            requests=served.requests[served.requests["replica_id"].isin(ids)],
            rollups=[pair for pair in served.rollups if pair[1].replica_id in ids],
        )
        if not (len(own.requests) or own.rollups):
            continue
        means: Mapping[str, float] = levels.reindex(ids).mean().dropna().to_dict()  # type: ignore[assignment]
        expected = means.get("expected_tpot_seconds")
        rows.append(
            ReplicaRow(
                replica=label,
                node=nodes[label],
                requests=len(own.requests) + sum(one.requests for _, one in own.rollups),
                seconds=percentiles_of(distribution_of(metric.column, *own.successes)),
                ttft_seconds=percentiles_of(distribution_of(Latency.TTFT.column, *own.successes)),
                windows=list(windows_of(metric.column, own, width_us)),
                slowdown=means["observed_tpot_seconds"] / expected if expected else None,
                batch_size=means.get("batch_size"),
                incidents=sum(incidents.get(key, 0) for key in ids),
            )
        )
    return sorted(rows, key=lambda row: -row.seconds.p99 if row.seconds else 0)


def replicas_finding(rows: Sequence[ReplicaRow], metric: Latency) -> str:
    tails = {
        row.replica: row.seconds.p99
        for row in rows
        if row.seconds and row.seconds.count >= MIN_VALUES_TO_JUDGE
    }
    if len(tails) < 2:
        return "" if len(rows) < 2 else "Too few of them have enough requests to be compared."
    (worst, worst_seconds), *others = tails.items()
    usual_seconds = float(np.median([seconds for _, seconds in others]))
    if worst_seconds <= _ALIKE * usual_seconds:
        return f"No replica's P99 of {metric.label} stands out."
    rest = "the other" if len(others) == 1 else "the median of the others"
    return (
        f"{worst} has the highest P99 of {metric.label}: {format_seconds(worst_seconds)},"
        f" against {format_seconds(usual_seconds)} for {rest}."
    )

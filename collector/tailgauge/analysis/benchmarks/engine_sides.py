"""Makes a side of a comparison from engines' metrics, for a deployment that has no spans.

An engine's buckets are too wide to show most changes of a percentile. Its means are exact, so those are
compared, with the same block bootstrap as percentiles from spans are.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic
from tailgauge.analysis.latency.summary import summarize_deployment
from tailgauge.model.arrays import Floats
from tailgauge.model.benchmarks.comparisons import (
    BLOCKS_PER_SIDE,
    BootstrapBlock,
    SideData,
    SideSummary,
)
from tailgauge.model.latency.buckets import BucketHistogram
from tailgauge.model.latency.engine_rollups import EngineRollup, add_engine_rollups
from tailgauge.model.latency.summary import DiagnosisCoverage
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.histograms import Distribution
from tailgauge.model.times import MINUTE_US, SECOND_US, floor_to


def build_engine_side(traffic: DeploymentTraffic) -> SideData:
    """Returns a side with the requests that only the engines counted. There must be some."""
    summary = summarize_deployment(traffic.drop_spans(), DiagnosisCoverage(), max_windows=1)
    rollups = [rollup for rollup in traffic.engines.untraced if rollup.last_traffic_unix_us]
    total = add_engine_rollups(rollups)
    start_us = floor_to(total.first_end_unix_us - 1, MINUTE_US)  # The first sample covers time too.
    duration_seconds = min((total.last_traffic_unix_us - start_us) / SECOND_US, total.sampled_seconds)
    finished = total.finished_requests
    side = SideSummary(
        **{name: value for name, value in summary if name in SideSummary.model_fields},
        requests_per_second=total.requests / duration_seconds if duration_seconds else None,
        output_tokens_per_second=total.output_tokens / duration_seconds if duration_seconds else None,
        mean_prompt_tokens=total.prompt_tokens / finished if total.prompt_tokens and finished else None,
        mean_output_tokens=total.output_tokens / finished if total.output_tokens and finished else None,
    )
    return SideData(side=side, blocks=list(_build_blocks(rollups)))


def _build_blocks(rollups: Sequence[EngineRollup]) -> Iterator[BootstrapBlock]:
    """Cuts the roll-ups into blocks with about the same number of time steps."""
    starts_us = sorted({rollup.start_unix_us for rollup in rollups})
    for block_starts_us in np.array_split(starts_us, min(BLOCKS_PER_SIDE, len(starts_us))):
        first_us, last_us = block_starts_us[[0, -1]].tolist()
        total = add_engine_rollups(
            [rollup for rollup in rollups if first_us <= rollup.start_unix_us <= last_us]
        )
        histograms = {metric: total.get_histogram(metric) for metric in LatencyMetric}
        yield BootstrapBlock(
            requests=total.requests,
            errors=total.errors or 0,
            histograms=dict.fromkeys(LatencyMetric, b""),
            sums={
                metric: (histogram.value_count, histogram.sum_seconds)
                for metric, histogram in histograms.items()
            },
        )


def sum_blocks(blocks: Sequence[BootstrapBlock], metric: LatencyMetric) -> tuple[Floats, Floats]:
    """Returns each block's number of values of a latency, and their sum in seconds, from either source."""
    rows = []
    for block in blocks:
        traced = BucketHistogram.from_distribution(Distribution.from_histogram(block.histograms[metric]))
        rows.append(block.sums.get(metric, (traced.value_count, traced.sum_seconds)))
    counts, sums_seconds = np.array(rows, float).reshape(-1, 2).T
    return counts, sums_seconds

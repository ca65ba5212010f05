"""Finds the times in which an engine did not answer Prometheus because it was down.

A failed scrape alone may be the network's fault. So it is no outage if the engine counted tokens meanwhile,
or if its GPUs were busy. While the scrapes still fail, only idle GPUs show that it is one.

This has no `CauseDetector`, because a restart cuts a segment in two.
"""

from collections.abc import Iterator

import numpy as np

from tailgauge.analysis.array_math import find_quantile
from tailgauge.analysis.diagnosis.detection.runs import find_unbroken_runs
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Finding, Incident, Measurement
from tailgauge.model.telemetry.ranks import merge_ranks
from tailgauge.model.telemetry.samples import Samples
from tailgauge.model.times import MINUTE_US, SECOND_US, TimeRange, to_datetime
from tailgauge.model.units import format_count

# A pod that is stopped on purpose fails a scrape or two before Prometheus drops it.
_MIN_FAILED_SCRAPES = 3
_MIN_DOWNTIME_US = MINUTE_US
# A GPU that is busy for under the first share of the time is idle. From the second on, it may serve.
_MAX_IDLE_BUSY_RATIO = 0.05
_MIN_SERVING_BUSY_RATIO = 0.3

_NEXT_STEP = (
    "Find out why the engine stopped: read its log from before, and look for an out-of-memory kill or a"
    " failed liveness probe (kubectl describe pod). If it never stopped, check the network."
)


def find_downtime(replica_series: ReplicaSeries, node: str | None) -> Iterator[Finding]:
    """Yield an `engine_stall` for each time in which the replica's engine was down."""
    for engine in merge_ranks(replica_series.engines):
        samples = engine.samples
        if "engine_up" not in samples.values:
            continue
        for run in find_unbroken_runs(samples.values["engine_up"] == 0):
            failed = samples[run]
            start_us = int(failed.time_unix_ms[0]) * 1000
            time_range = TimeRange(start_us, int(failed.time_unix_ms[-1]) * 1000).align_outward(SECOND_US)
            if len(failed) < _MIN_FAILED_SCRAPES or time_range.length_us < _MIN_DOWNTIME_US:
                continue
            is_open = run.stop == len(samples)
            busy_ratio = _measure_gpu_use(replica_series, time_range)
            if busy_ratio < _MAX_IDLE_BUSY_RATIO:
                sign = "its GPUs were idle"
            elif not is_open and not busy_ratio >= _MIN_SERVING_BUSY_RATIO:
                sign = "nothing shows that it served meanwhile"
            else:
                continue
            if is_open or not _has_tokens(samples[run.stop : run.stop + 1]):
                yield _make_finding(replica_series, node, time_range, is_open, len(failed), sign)


def _has_tokens(next_sample: Samples) -> bool:
    """Whether the first good scrape counts tokens since the last one. After a restart, it has no counts."""
    return bool((next_sample.values.get("output_tokens_per_second", np.zeros(1)) > 0).any())


def _measure_gpu_use(replica_series: ReplicaSeries, time_range: TimeRange) -> float:
    """Return the share of the time in which its GPUs were busy, or NaN if that is unknown."""
    readings = [
        gpu.clip_to(time_range).samples.values.get("gpu_busy_time_ratio", np.zeros(0))
        for gpu in replica_series.gpus
    ]
    # The median leaves out the first readings, which can date from before the engine stopped.
    return find_quantile(np.concatenate([np.zeros(0), *readings]))


def _make_finding(
    replica_series: ReplicaSeries,
    node: str | None,
    time_range: TimeRange,
    is_open: bool,
    failed_count: int,
    sign: str,
) -> Finding:
    replica = replica_series.replica
    incident = Incident(
        deployment=replica.deployment,
        replica=replica.label,
        node=node,
        start=to_datetime(time_range.start_us),
        end=None if is_open else to_datetime(time_range.end_us),
        cause=Cause.ENGINE_STALL,
        slowdown=None,
        culprit=None,
        simulated=replica.simulated,
        summary=f"The engine failed {format_count(failed_count, 'scrape')} in a row, and {sign}.",
        next_step=_NEXT_STEP,
        evidence=[Measurement(what="Scrapes that failed", value=failed_count, normal=0, unit="count")],
        unseen=["the requests that were sent to it meanwhile, which only a gateway's spans show"],
    )
    return Finding(incident, time_range)

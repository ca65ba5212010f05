"""Requests and samples in, windows and incidents out. Files and the live service both come here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tailgauge.analysis.baseline import learn_baseline
from tailgauge.analysis.blame import Blame, assign_blame
from tailgauge.analysis.counters import Counters
from tailgauge.analysis.cpu_neighbor import CpuNeighbor
from tailgauge.analysis.gpu_neighbor import GpuProcess
from tailgauge.analysis.grid import Grid
from tailgauge.analysis.hidden_gpu_neighbor import UnaccountedGpuWork
from tailgauge.analysis.traffic import Traffic
from tailgauge.analysis.wording import describe
from tailgauge.model.incidents import Finding, Incident
from tailgauge.model.requests import Replica
from tailgauge.model.samples import Series
from tailgauge.model.times import HOUR_US, SECOND_US, Range, to_datetime
from tailgauge.model.windows import WINDOW_COLUMNS, WINDOW_SECONDS

_WINDOWS_TO_CLOSE = 2
_THROTTLED_RATIO = 0.05


@dataclass(frozen=True)
class Diagnosis:
    windows: pd.DataFrame
    findings: list[Finding]

    @property
    def learning(self) -> bool:
        return bool(self.windows["expected_tpot_seconds"].isna().all())


def diagnose(
    replica: Replica, node: str | None, requests: pd.DataFrame, node_series: Sequence[Series]
) -> Diagnosis:
    """`requests` are all of one replica's in some range, and at least one."""
    in_order = requests.sort_values(["end_unix_us", "span_key"], ignore_index=True)
    parts = [_diagnose_stretch(replica, node, stretch, node_series) for stretch in _stretches(in_order)]
    # The replica fell silent after each stretch but the last, so nothing in those is still open.
    findings = [finding.closed() for part in parts[:-1] for finding in part.findings] + parts[-1].findings
    windows = pd.concat([part.windows for part in parts]).drop_duplicates("start_unix_us", ignore_index=True)
    return Diagnosis(windows, findings)


def _stretches(requests: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """After an hour of silence the replica may be another thing altogether, so it gets a new baseline."""
    pauses = np.diff(requests["end_unix_us"].to_numpy(), prepend=0) > HOUR_US
    return (stretch for _, stretch in requests.groupby(np.cumsum(pauses)))


def _diagnose_stretch(
    replica: Replica, node: str | None, requests: pd.DataFrame, node_series: Sequence[Series]
) -> Diagnosis:
    ends_us = requests["end_unix_us"]
    lengths_us = requests[["e2e_seconds", "decode_seconds"]].max(axis=1).fillna(0) * SECOND_US
    grid = Grid.covering(Range(int((ends_us - lengths_us).min()), int(ends_us.max()) + 1))
    traffic, counters = Traffic(requests, grid), Counters(replica, node_series, grid)
    busy = traffic.window_tokens > 0
    cpu = CpuNeighbor(counters, busy)
    gpu = GpuProcess(counters, cpu, busy)
    suspects = [
        gpu,
        cpu,
        *(UnaccountedGpuWork(counters, traffic, device, gpu, busy) for device in counters.gpus),
    ]
    disturbed = [cpu.extra_throttling >= _THROTTLED_RATIO, *(suspect.contended for suspect in suspects)]
    baseline = learn_baseline(traffic, np.any(disturbed, axis=0))

    def finding(blame: Blame) -> Finding:
        seen = Range(grid.unix_us(blame.start_window), grid.unix_us(blame.end_window))
        is_open = (blame.period.run.stop + _WINDOWS_TO_CLOSE) * WINDOW_SECONDS > traffic.horizon
        incident = Incident(
            deployment=replica.deployment,
            replica=replica.label,
            node=node,
            start=to_datetime(seen.start_us),
            end=None if is_open else to_datetime(seen.end_us),
            cause=blame.cause,
            slowdown=round(blame.period.slowdown, 2),
            culprit=blame.evidence.culprit if blame.evidence else None,
            summary=describe(blame, counters, cpu, gpu),
            simulated=replica.simulated,
        )
        return Finding(incident, seen)

    columns = {
        "decoded_tokens": traffic.window_tokens,
        "observed_tpot_seconds": traffic.window_tpot_seconds,
        "expected_tpot_seconds": traffic.window_tpot_seconds / (baseline.slowdown if baseline else np.nan),
        "ttft_seconds": traffic.window_ttft_seconds,
        "batch_size": traffic.window_batch_size,
        "foreign_sm_active_ratio": gpu.measured,
        "runqueue_wait_ratio": cpu.wait,
        "cpu_pressure_ratio": counters.highest(counters.hosts, "cpu_pressure_ratio"),
    }
    columns |= {name: counters.average(counters.gpus, name) for name in WINDOW_COLUMNS if name not in columns}
    windows = pd.DataFrame(columns)
    windows.insert(0, "start_unix_us", grid.start_us + grid.edges[:-1].astype(np.int64) * SECOND_US)
    blames = assign_blame(traffic, baseline, suspects) if baseline else []
    return Diagnosis(windows, [finding(blame) for blame in blames])

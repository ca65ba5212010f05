"""Detects `hidden_contention` from other processes on the host that slow the engine without taking its CPU.

They can do so through shared caches, memory bandwidth, the other thread of a core, or a lower CPU clock. The
engine then hardly waits for a CPU, and each of its steps takes more CPU time. An engine that polls its GPU
shows that in any slowdown, so this is never proof, and the processes are only listed as suspects.

Most clusters' Prometheus does not have the engine's own wait for a CPU. The host's CPU pressure is then the
nearest sign. It shows that something waited, and not that the engine did, so it is no proof either.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tailgauge.analysis.array_math import average_known, divide_or_nan, find_quantile, widen_mask
from tailgauge.analysis.diagnosis.baseline.signals import WindowSignal, list_measurement
from tailgauge.analysis.diagnosis.causes.culprits import (
    POSSIBLE_CULPRITS_LEAD,
    CulpritCandidate,
    rank_candidates,
)
from tailgauge.analysis.diagnosis.causes.detector import CauseDetector, CauseEvidence
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.detection.runs import MIN_INCIDENT_WINDOWS, mark_runs
from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.analysis.diagnosis.replica.node_series import deduplicate_processes
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Measurement
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.units import format_seconds

# One busy thread can share a core with the engine. So a rise of this many cores keeps a CPU neighbor from
# being ruled out, unless it is under this share of the host's CPUs, by which a large host varies anyway.
_MIN_NOTABLE_RISE_CORES = 0.5
_MIN_NOTABLE_RISE_RATIO = 0.02
# To be suspected, the others must take this share of the host's CPUs. Small jobs come and go all the time.
_MIN_SUSPECT_RISE_RATIO = 0.1

# A period is compared with up to this many windows (two minutes) before it, or else after it.
_REFERENCE_WINDOWS = 24
# Of the windows near the period that had the slowdown or the rise, this share must have had both.
_TIMING_RADIUS_WINDOWS = 12
_MIN_TIMING_MATCH = 0.6
# A step's added time went to the CPU, or to the GPU, if that was at work for this share of it.
_MIN_ADDED_TIME_RATIO = 0.7

# A job is listed if it accounts for this share of the rise.
_MIN_SUSPECT_SHARE = 0.15
_MAX_LISTED_SUSPECTS = 3

# The host's CPU pressure is mentioned if it rose by this much, and to this many times its earlier level.
_MIN_PRESSURE_RISE_RATIO = 0.05
_MIN_PRESSURE_FACTOR = 2
# A job whose use rose by fewer cores than this is not listed beside that.
_MIN_SUSPECT_RISE_CORES = 0.15


@dataclass(frozen=True)
class ForeignLoad:
    """The cores that everything but the replica used on one host, during a period and around it."""

    node: NodeCounters  # The view of that one host.
    cores: WindowSignal  # Its baseline is the median in the reference windows.
    rise_cores: float  # NaN if either the period or the reference was not measured.

    @property
    def has_risen(self) -> bool:
        """Whether the rise is enough to have slowed the engine."""
        return bool(
            self.rise_cores >= np.fmax(_MIN_NOTABLE_RISE_CORES, _MIN_NOTABLE_RISE_RATIO * self.node.cpu_count)
        )


class BusyHostCheck(CauseDetector):
    """Checks whether a slow period came and went with the other work on one of the replica's hosts.

    This claims no periods by itself. It is asked about those that no measured cause explains.
    """

    def measure_foreign_loads(self, period: CandidatePeriod) -> list[ForeignLoad]:
        """Return the other work on each of the replica's hosts."""
        reference = _select_reference_windows(period)
        loads = []
        for node, cores in self._foreign_cores:
            label = "Cores used by others on its host"
            signal = WindowSignal(label, "count", cores, find_quantile(cores[reference]))
            rise_cores = signal.average(period.windows) - signal.baseline
            loads.append(ForeignLoad(node, signal, rise_cores))
        return loads

    def explain(self, period: CandidatePeriod) -> CauseEvidence | None:
        if period.basis != "tpot" or not period.is_slow:
            return None
        for load in sorted(
            self.measure_foreign_loads(period), key=lambda load: -np.nan_to_num(load.rise_cores)
        ):
            is_large = load.has_risen and not load.rise_cores < _MIN_SUSPECT_RISE_RATIO * load.node.cpu_count
            if (
                is_large
                and _is_in_step(load.cores, period)
                and (evidence := self._explain_by_load(load, period))
            ):
                return self.locate(evidence, load.node.nodes[0])
        return None

    def describe_pressure(self, period: CandidatePeriod) -> CauseEvidence | None:
        """Return an unexplained period's evidence, if CPU pressure rose and the engine's wait is unseen."""
        windows = period.windows
        reference = _select_reference_windows(period)
        for node in self.counters.split_by_node():
            if not np.isnan(node.read_max(node.replica_processes, "runqueue_wait_ratio")[windows]).all():
                continue
            ratios = node.read_max(node.hosts, "cpu_pressure_ratio")
            pressure = WindowSignal(
                "CPU pressure on its node", "ratio", ratios, find_quantile(ratios[reference])
            )
            min_pressure = max(
                pressure.baseline + _MIN_PRESSURE_RISE_RATIO, _MIN_PRESSURE_FACTOR * pressure.baseline
            )
            if pressure.average(windows) >= min_pressure and _is_in_step(pressure, period):
                return self.locate(self._word_pressure(node, pressure, period), node.nodes[0])
        return None

    def _word_pressure(
        self, node: NodeCounters, pressure: WindowSignal, period: CandidatePeriod
    ) -> CauseEvidence:
        windows = period.windows
        measurements = pressure.measure(windows)
        rise = f"from {pressure.baseline:.0%} to {measurements[0].value:.0%}"
        clause = f"while the node's CPU pressure rose {rise}"
        next_step = "Look at what else ran on the node, and give the engine cores of its own."
        processes = deduplicate_processes(node.foreign_processes)
        suspects = [
            job
            for job in rank_candidates(
                self.counters, processes, "cpu_cores", windows, _select_reference_windows(period)
            )
            if job.rise >= _MIN_SUSPECT_RISE_CORES
            and _is_in_step(WindowSignal("", "count", job.use, job.baseline_use), period)
        ][:_MAX_LISTED_SUSPECTS]
        if suspects:
            names = ", ".join(suspect.culprit.label for suspect in suspects)
            clause += f" and other work got busier, which is no proof, but {POSSIBLE_CULPRITS_LEAD}{names}"
            measurements += _measure_cores(suspects)
            next_step = (
                "Pause or move that work to see if tokens speed up, or give the engine cores of its own."
            )
        return CauseEvidence(Cause.UNEXPLAINED, clause, next_step, measurements)

    def _explain_by_load(self, load: ForeignLoad, period: CandidatePeriod) -> CauseEvidence | None:
        """Return the evidence, if the time that each step lost was spent on this host's CPUs."""
        counters = self.counters
        windows = period.windows
        reference = _select_reference_windows(period, ~np.isnan(self._count_steps(period)))
        workers = load.node.replica_processes
        # A step waits for the slowest of the workers, so it is the busiest one that counts.
        cpu_time = self._measure_per_step(
            "CPU time per step", counters.read_max(workers, "cpu_cores"), period
        )
        # GPUs that wait for one another look busy, so it is the least busy one that counts.
        gpu_time = self._measure_per_step(
            "GPU time per step", counters.read_min(counters.gpus, "sm_active_ratio"), period
        )
        added_seconds = period.tpot_seconds - find_quantile(self.data.tpot_seconds[reference])
        min_rise_seconds = _MIN_ADDED_TIME_RATIO * added_seconds
        did_cpu_time_rise = 0 < min_rise_seconds <= cpu_time.average(windows) - cpu_time.baseline
        if not did_cpu_time_rise or gpu_time.average(windows) - gpu_time.baseline >= min_rise_seconds:
            return None

        suspects = self._list_suspects(load, period)
        # The rest of the host includes the kernel's work for the engine, which grows with its traffic.
        is_within_engine_use = load.rise_cores < average_known(_sum_cores(load.node, workers)[windows])
        if not suspects and period.has_more_demand and is_within_engine_use:
            return None
        clause = (
            f"while other work on its host rose from {load.cores.baseline:.1f}"
            f" to {load.cores.average(windows):.1f} cores, and each step took"
            f" {format_seconds(cpu_time.average(windows))} of CPU time"
            f" (usually {format_seconds(cpu_time.baseline)}),"
            " which is consistent with a neighbor that shares its caches, memory or cores"
        )
        measurements = [*load.cores.measure(windows), *cpu_time.measure(windows)]
        if not suspects:
            next_step = "Run top on the host to see what got busier, and pause it to see if tokens speed up."
            return CauseEvidence(Cause.HIDDEN_CONTENTION, clause, next_step, measurements)
        measurements += _measure_cores(suspects)
        names = ", ".join(suspect.culprit.label for suspect in suspects)
        return CauseEvidence(
            Cause.HIDDEN_CONTENTION,
            f"{clause}, and {POSSIBLE_CULPRITS_LEAD}{names}",
            "Pause those processes one at a time. If tokens speed up, move that one to another host.",
            measurements,
        )

    def _measure_per_step(self, label: str, busy_ratio: Floats, period: CandidatePeriod) -> WindowSignal:
        """Convert a share of time, or a number of cores, to the seconds that it adds up to in one step."""
        steps = self._count_steps(period)
        seconds = divide_or_nan(busy_ratio * WINDOW_SECONDS, steps)
        reference = _select_reference_windows(period, ~np.isnan(steps))
        return WindowSignal(label, "seconds", seconds, average_known(seconds[reference]))

    def _count_steps(self, period: CandidatePeriod) -> Floats:
        """Return the engine's steps in each window, or NaN where it took far fewer than in the period."""
        steps = divide_or_nan(self.data.decoded_tokens, self.data.batch_size)
        # A window with few steps is mostly idle time, and would outweigh the others in a mean.
        return np.where(steps > find_quantile(steps[period.windows]) / 2, steps, np.nan)

    def _list_suspects(self, load: ForeignLoad, period: CandidatePeriod) -> list[CulpritCandidate]:
        processes = deduplicate_processes(load.node.foreign_processes)
        ranked = rank_candidates(
            self.counters, processes, "cpu_cores", period.windows, _select_reference_windows(period)
        )
        suspects = [job for job in ranked if job.rise >= _MIN_SUSPECT_SHARE * load.rise_cores]
        return suspects[:_MAX_LISTED_SUSPECTS]

    @cached_property
    def _foreign_cores(self) -> list[tuple[NodeCounters, Floats]]:
        return [(node, _read_foreign_cores(node)) for node in self.counters.split_by_node()]


def _measure_cores(jobs: Sequence[CulpritCandidate]) -> list[Measurement]:
    return [
        measurement
        for job in jobs
        for measurement in list_measurement(
            f"Cores used by {job.culprit.label}", job.use_during, job.baseline_use, "count"
        )
    ]


def _read_foreign_cores(node: NodeCounters) -> Floats:
    """Return the cores of the other processes that are seen, or the rest of the host if that is more."""
    workers = node.replica_processes
    busy_cores = node.read_max(node.hosts, "cpu_busy_ratio") * node.cpu_count
    remaining_cores = np.maximum(busy_cores - _sum_cores(node, workers), 0)
    seen_cores = _sum_cores(node, node.foreign_processes)
    if not any(host.labels.get("processes_visible") == "false" for host in node.hosts):
        # An agent reports every busy process, so where it reported none, none was busy.
        seen_cores = np.where(node.mark_reported(workers), np.nan_to_num(seen_cores), seen_cores)
    return np.asarray(np.fmax(remaining_cores, seen_cores))


def _sum_cores(node: NodeCounters, processes: Sequence[Series]) -> Floats:
    """Add up the cores of processes. Each counts once, by whichever of its series has a sample."""
    cores_by_process: dict[str, Floats] = {}
    for process in processes:
        cores = node.read(process, "cpu_cores")
        cores_by_process[process.key.id] = np.fmax(cores, cores_by_process.get(process.key.id, np.nan))
    all_cores = [node.grid.make_unknown(), *cores_by_process.values()]
    return np.where(np.isnan(all_cores).all(axis=0), np.nan, np.nansum(all_cores, axis=0))


def _select_reference_windows(period: CandidatePeriod, is_usable: Mask | bool = True) -> Mask:
    """Mark the last usable windows before the period that were not slow, or else the first ones after it."""
    candidates = np.flatnonzero(~period.anomalies.is_slow & is_usable)
    chosen = candidates[candidates < period.run.start][-_REFERENCE_WINDOWS:]
    if len(chosen) < MIN_INCIDENT_WINDOWS:
        chosen = candidates[candidates >= period.run.stop][:_REFERENCE_WINDOWS]
    return np.isin(np.arange(period.data.grid.size), chosen)


def _is_in_step(signal: WindowSignal, period: CandidatePeriod) -> bool:
    """Whether the signal rose and fell about when the slowdown began and ended."""
    slowdowns = period.anomalies.decode
    is_nearby = widen_mask(mark_runs([period.run], len(period.windows)), _TIMING_RADIUS_WINDOWS)
    is_telling = is_nearby & slowdowns.is_evaluated & ~np.isnan(signal.values)
    is_busier = signal.values >= (signal.baseline + signal.average(period.windows)) / 2
    is_slow = slowdowns.log_slowdown >= np.log(period.slowdown.value) / 2
    both_count = np.sum(is_telling & is_busier & is_slow)
    either_count = np.sum(is_telling & (is_busier | is_slow))
    return bool(both_count >= max(MIN_INCIDENT_WINDOWS, _MIN_TIMING_MATCH * either_count))

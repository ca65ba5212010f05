"""Detects `cpu_neighbor`: the engine waits for a CPU, which another process or the hypervisor has taken."""

from functools import reduce

import numpy as np

from tailgauge.analysis.array_math import average_known, coalesce, divide_or_nan
from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals, list_measurement, measure_signals
from tailgauge.analysis.diagnosis.causes.contention import ContentionDetector
from tailgauge.analysis.diagnosis.causes.culprits import (
    POSSIBLE_CULPRITS_LEAD,
    CulpritCandidate,
    name_culprit,
    rank_candidates,
)
from tailgauge.analysis.diagnosis.causes.detector import CauseEvidence
from tailgauge.analysis.diagnosis.causes.infrastructure.gpu_throttling import GpuThrottlingDetector
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.causes.workload.cpu_quota import CpuQuotaDetector
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.detection.runs import mark_runs
from tailgauge.analysis.diagnosis.jitter.bursts import count_bursts
from tailgauge.analysis.diagnosis.jitter.seconds import SecondCounters
from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.analysis.diagnosis.replica.coverage import RequiredReading
from tailgauge.analysis.diagnosis.replica.node_series import deduplicate_processes
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.causes import Cause, ResponsibleParty
from tailgauge.model.diagnosis.incidents import Measurement
from tailgauge.model.units import format_amount

# Steal is divided by the CPU time that the host wanted, which is taken to be at least this share.
_MIN_WANTED_CPU_RATIO = 0.005
# The hypervisor is not held responsible if the engine's wait was over this many times the steal.
_MAX_WAIT_TO_STEAL_FACTOR = 2

# On a host with less CPU pressure than this, a wait of exactly zero is believed.
_MAX_IDLE_PRESSURE_RATIO = 0.005

# A smaller use of CPUs, or a smaller rise in it, does not matter, unless it is this share of the engine's
# wait.
_MIN_NOTABLE_CORES = 0.15
_MIN_CORES_TO_WAIT_RATIO = 0.5
# A host that is this busy has no CPUs to spare.
_SATURATED_HOST_RATIO = 0.85
# The engine caused its wait if its use rose by over this much, and by this many times the rise of the others.
_MIN_ENGINE_RISE_CORES = 0.3
_ENGINE_RISE_FACTOR = 3

# A job's timing is compared with the contention's over the period and this many windows to each side.
_TIMING_RADIUS_WINDOWS = 12
# A job counts as active in a window if it reached one part in this many of its rise.
_ACTIVE_RISE_DIVISOR = 3
# A job can be the culprit if its timing matches at least this well, and within this much of the best match.
_MIN_TIMING_MATCH = 0.5
_TIMING_MATCH_TOLERANCE = 0.1
# Of the jobs whose timing matches, those with under this share of the largest rise are left out.
_MIN_RELATIVE_RISE = 1 / 3
# A job is kept all the same if its rise is within this factor of the engine's wait.
_SHARED_CORE_FACTOR = 1.5
_MAX_LISTED_CANDIDATES = 3

_RESERVE_CORES = "give the engine cores of its own"


class CpuNeighborDetector(ContentionDetector):
    """The level is the share of time that the engine waited for a CPU, or the CPU steal if higher."""

    cause = Cause.CPU_NEIGHBOR
    level_name = "cpu_taken"
    level_label = "Time that the engine waited for a CPU"
    ruled_out_label = "a CPU neighbor"
    unseen_label = "the engine's wait for a CPU"
    required_readings = (RequiredReading("process", ("runqueue_wait_ratio",)),)
    margin = 0.08  # Less waiting than this cannot cause the smallest slowdown that flags a window.
    faint_margin = 0.01
    min_steady_cost = 0.05  # Any busy process elsewhere on a host raises the engine's wait by less.
    max_baseline = 0.15  # A GPU may be shared by design, but nobody plans to wait longer than this for a CPU.
    measures_time_lost = True
    min_share_of_loss = 0.25

    def __init__(self, signals: SegmentSignals, detectors: SegmentDetectors) -> None:
        counters = signals.data.counters
        quota = detectors.get(CpuQuotaDetector)
        self._throttled_ratio = quota.level
        self.runqueue_wait_ratio = counters.read_max(counters.replica_processes, "runqueue_wait_ratio")
        nodes = counters.split_by_node()
        wait = reduce(np.fmax, map(_read_wait, nodes))
        self._wait = signals.make_signal("cpu_wait", self.level_label, "ratio", wait)

        host_busy = counters.read_max(counters.hosts, "cpu_busy_ratio")
        self._host_busy = signals.make_signal("cpu_busy", "The host's CPUs in use", "ratio", host_busy)
        steal = reduce(np.fmax, map(_read_steal, nodes))
        self._steal = signals.make_signal(
            "cpu_steal", "Wanted CPU time that the hypervisor gave to others", "ratio", steal
        )

        # Where the wait is unknown, high steal shows contention, but low steal does not rule it out.
        level = np.where(steal >= self.margin, np.fmax(wait, steal), np.maximum(wait, np.nan_to_num(steal)))
        other_losses = quota.excess_level + detectors.get(GpuThrottlingDetector).excess_level
        super().__init__(signals, detectors, level, other_losses)

    def rank_culprits(self, windows: Mask) -> list[CulpritCandidate]:
        processes = deduplicate_processes(self._select_node(windows).foreign_processes)
        return rank_candidates(self.counters, processes, "cpu_cores", windows, self.is_quiet)

    def read_level_by_second(self, counters: SecondCounters) -> Floats:
        processes = self.counters.replica_processes
        throttled_ratio = np.nan_to_num(counters.read_max(processes, "cpu_throttled_ratio"))
        wait = np.maximum(counters.read_max(processes, "runqueue_wait_ratio") - throttled_ratio, 0)
        steal_ratio = counters.read_max(self.counters.hosts, "cpu_steal_ratio")
        steal = _scale_steal(steal_ratio, counters.read_max(self.counters.hosts, "cpu_busy_ratio"))
        return np.asarray(np.maximum(wait, np.nan_to_num(steal)))

    def was_observed(self, windows: Mask) -> bool:
        # A kernel that keeps no scheduler statistics, as in some sandboxes, always reports zero. So does a
        # real one for an engine with idle cores, but that kernel also shows that next to nothing waited.
        pressure_ratio = average_known(
            self.counters.read_max(self.counters.hosts, "cpu_pressure_ratio")[windows]
        )
        is_sound = (self.runqueue_wait_ratio > 0).any() or 0 < pressure_ratio < _MAX_IDLE_PRESSURE_RATIO
        return bool(is_sound) and super().was_observed(windows)

    def count_bursts(self, run: slice) -> int:
        # Under a steady job the wait comes and goes too, as the engine needs less CPU during a long prefill.
        count = super().count_bursts(run)
        if not count or self._select_bursting_culprits(run):
            return count
        return 0 if self._select_steady_culprits(mark_runs([run], len(self.level)), run) else count

    def explain(self, period: CandidatePeriod) -> CauseEvidence | None:
        evidence = self._describe_contention(period)
        return evidence and self.locate(evidence, self._select_node(period.windows).nodes[0])

    def describe_unattributed_wait(self, period: CandidatePeriod) -> CauseEvidence | None:
        """Return an unexplained period's evidence, if the engine waited for a CPU under an unseen quota."""
        windows = period.windows
        if not self.was_present(windows) or not self._is_quota_hidden(windows):
            return None
        evidence = CauseEvidence(
            Cause.UNEXPLAINED,
            f"while the engine waited for a CPU {self._wait.describe(windows, ' of the time')}, either for"
            " other processes or for its own CPU quota, which the agent cannot see",
            "See whether nr_throttled rises in the cpu.stat of the engine's container or pod. If it does,"
            " raise its CPU limit. Run tailgauge-agent doctor on the node to make the quota visible.",
        )
        return self.locate(evidence, self._select_node(windows).nodes[0])

    def _is_quota_hidden(self, windows: Mask) -> bool:
        """Whether the agent said that it cannot see the quota of a process that waited in these windows."""
        node = self._select_node(windows)
        hidden = [
            process
            for process in node.replica_processes
            if process.labels.get("cpu_quota_visible") == "false"
        ]
        # A label is the series' latest, so the quota may still have been read in these windows.
        is_unread = np.isnan(node.read_max(hidden, "cpu_throttled_ratio"))
        hidden_wait = np.nansum(node.read_max(hidden, "runqueue_wait_ratio")[windows & is_unread])
        return bool(hidden_wait > np.nansum(_read_wait(node)[windows]) / 2)

    def _select_node(self, windows: Mask) -> NodeCounters:
        """Return the counters of the node on which the replica lost the most CPU time in these windows."""

        def measure_loss(node: NodeCounters) -> float:
            return float(np.nansum(np.fmax(_read_wait(node), _read_steal(node))[windows]))

        return max(self.counters.split_by_node(), key=measure_loss)

    def _describe_contention(self, period: CandidatePeriod) -> CauseEvidence | None:
        windows = period.windows
        measurements = measure_signals([self._wait, self._steal, self._host_busy], windows)
        steal = self._steal.average(windows)
        is_wait_beyond_steal = self._wait.average(windows) > _MAX_WAIT_TO_STEAL_FACTOR * steal
        min_steal = self.margin + (np.nan_to_num(self._steal.baseline) if self.is_sensitive else 0)
        if steal >= min_steal and not is_wait_beyond_steal:
            stolen = self._steal.describe(windows, " of the CPU time that this machine wanted to others")
            return CauseEvidence(
                self.cause,
                f"while the hypervisor gave {stolen}",
                "Send the evidence bundle to the provider, and move the replica to another instance.",
                measurements,
                ResponsibleParty.PROVIDER,
            )
        if self._is_quota_hidden(windows) or self._may_be_self_inflicted(windows):
            return None
        return self._describe_local_neighbor(period, measurements)

    def _describe_local_neighbor(
        self, period: CandidatePeriod, measurements: list[Measurement]
    ) -> CauseEvidence | None:
        """Word the evidence against processes on this host. A culprit is named only if exactly one fits."""
        waited = f"while the engine waited for a CPU {self._wait.describe(period.windows, ' of the time')}"
        candidates = self._select_likely_culprits(period)
        hosts = self._select_node(period.windows).hosts
        are_processes_hidden = any(host.labels.get("processes_visible") == "false" for host in hosts)
        if not candidates and self.is_sensitive and not are_processes_hidden:
            return None  # The engine's threads make each other wait that little, too.
        if not candidates:
            seen = (
                "container in Prometheus"
                if self.counters.has_only_prometheus
                else "process that the agent saw"
            )
            return CauseEvidence(
                self.cause,
                f"{waited}, which no single {seen} accounts for",
                f"Find what else runs on this host, or {_RESERVE_CORES}.",
                measurements,
            )
        if len(candidates) > 1:
            names = ", ".join(candidate.culprit.label for candidate in candidates[:_MAX_LISTED_CANDIDATES])
            return CauseEvidence(
                self.cause,
                f"{waited} and {POSSIBLE_CULPRITS_LEAD}{names}",
                f"Pause those processes one at a time, or {_RESERVE_CORES}.",
                measurements,
            )
        [candidate] = candidates
        name = candidate.culprit.label
        cores = list_measurement(
            f"Cores used by {name}", candidate.use_during, candidate.baseline_use, "count"
        )
        if self.count_bursts(period.run):
            activity = "ran in bursts at just those moments"
        else:
            activity = f"used {format_amount(candidate.use_during, 'count')} cores"
        evidence = CauseEvidence(
            self.cause,
            f"{waited} and {name} {activity}",
            f"Stop or move {name}, or {_RESERVE_CORES}.",
            measurements + cores,
        )
        return name_culprit(evidence, candidate)

    def _may_be_self_inflicted(self, windows: Mask) -> bool:
        """Whether the engine's threads, or a quota that cannot be seen, could explain its wait.

        An unknown figure is NaN, for which every comparison here is false.
        """
        counters = self._select_node(windows)
        notable_cores = self._compute_notable_cores(windows)
        host_busy = counters.read_max(counters.hosts, "cpu_busy_ratio")
        engine_cores = counters.read_sum(deduplicate_processes(counters.replica_processes), "cpu_cores")
        # Others' use is known in two ways: from the processes that the agent sees, and as the rest of the
        # host.
        foreign_cores = counters.read_sum(deduplicate_processes(counters.foreign_processes), "cpu_cores")
        remaining_cores = host_busy * counters.cpu_count - engine_cores
        if average_known(np.fmax(remaining_cores, foreign_cores)[windows]) < notable_cores:
            return True

        def measure_rise(cores: Floats) -> float:
            return average_known(cores[windows]) - average_known(cores[self.is_quiet])

        engine_rise = measure_rise(engine_cores)
        others_rise = max(measure_rise(np.nan_to_num(foreign_cores)), measure_rise(remaining_cores))
        is_others_rise_minor = others_rise < max(notable_cores, engine_rise / _ENGINE_RISE_FACTOR)
        if engine_rise > _MIN_ENGINE_RISE_CORES and is_others_rise_minor:
            return True
        is_quota_unknown = np.isnan(self._throttled_ratio[windows]).all()
        has_spare_cpus = average_known(host_busy[windows]) < _SATURATED_HOST_RATIO
        return bool(is_quota_unknown and has_spare_cpus and others_rise < notable_cores)

    def _compute_notable_cores(self, windows: Mask) -> float:
        """Return how many cores others must have used to account for the engine's wait in these windows."""
        return min(_MIN_NOTABLE_CORES, _MIN_CORES_TO_WAIT_RATIO * float(self.excess_level[windows].mean()))

    def _select_likely_culprits(self, period: CandidatePeriod) -> list[CulpritCandidate]:
        """Return the jobs whose use of CPUs rose in step with the engine's wait.

        Timing counts before size, because the heaviest process may run on other cores altogether.
        """
        if bursting := self._select_bursting_culprits(period.run):
            return bursting
        steady = self._select_steady_culprits(period.windows, period.run)
        # A job that only ran in the same minutes is not named while another's bursts may be the cause.
        return steady and steady + self._select_uncleared_bursting_jobs(period.run)

    def _select_bursting_culprits(self, run: slice) -> list[CulpritCandidate]:
        """Return the jobs that ran in just the seconds in which the engine waited."""
        return self._select_correlated(self._list_jobs_during_bursts(run), run)

    def _select_uncleared_bursting_jobs(self, run: slice) -> list[CulpritCandidate]:
        """Return the jobs with bursts that were not shown to come at other moments than the engine's wait."""
        bursts = self.bursts
        if not bursts:
            return []
        uncleared = []
        for job in self._list_jobs_during_bursts(run):
            use = np.nan_to_num(bursts.counters.read_sum(job.processes, "cpu_cores"))
            if count_bursts(use, run) and bursts.may_follow(use, run):
                uncleared.append(job)
        return uncleared

    def _list_jobs_during_bursts(self, run: slice) -> list[CulpritCandidate]:
        """Return the jobs that were large enough to cause the engine's wait, if that came in bursts."""
        windows = mark_runs([run], len(self.level))
        if not super().count_bursts(run) or not (windows & self.is_contended).any():
            return []
        notable_cores = self._compute_notable_cores(windows)
        ranked = self.rank_culprits(windows & self.is_contended)
        return [candidate for candidate in ranked if candidate.use_during >= notable_cores]

    def _select_steady_culprits(self, windows: Mask, run: slice) -> list[CulpritCandidate]:
        """Return the jobs that ran for about as long as the engine waited."""
        contended_windows = windows & self.is_contended
        if not average_known(self.expected_cost[contended_windows]) >= self.min_steady_cost:
            return []
        notable_cores = self._compute_notable_cores(windows)
        risen = [
            candidate
            for candidate in self.rank_culprits(contended_windows)
            if candidate.rise >= notable_cores
        ]
        if self.bursts and self.bursts.count_bursts(run):
            # A job with bursts of its own, at other moments than the engine's wait, is not what it waited
            # for.
            read_sum = self.bursts.counters.read_sum
            uses = [np.nan_to_num(read_sum(candidate.processes, "cpu_cores")) for candidate in risen]
            risen = [
                candidate for candidate, use in zip(risen, uses, strict=True) if not count_bursts(use, run)
            ]
        matches = [self._match_timing(candidate, run) for candidate in risen]
        min_match = max(_MIN_TIMING_MATCH, max(matches, default=0) - _TIMING_MATCH_TOLERANCE)
        in_step = [candidate for candidate, match in zip(risen, matches, strict=True) if match >= min_match]
        # A job that shares the engine's core uses about as much of it as the engine waits, however little
        # that is.
        wait = average_known(self.excess_level[contended_windows])
        likely = [
            candidate
            for candidate in in_step
            if candidate.rise >= _MIN_RELATIVE_RISE * in_step[0].rise
            or 1 / _SHARED_CORE_FACTOR <= candidate.rise / wait <= _SHARED_CORE_FACTOR
        ]
        if correlated := self._select_correlated(likely, run):
            return correlated
        # Whole windows can favor a job that only ran in the same minutes, over one that matches each second.
        return likely and self._select_correlated(risen, run) + likely

    def _select_correlated(self, candidates: list[CulpritCandidate], run: slice) -> list[CulpritCandidate]:
        """Return the jobs whose use follows the wait from second to second, or about as well as any does."""
        bursts = self.bursts
        if not bursts:
            return []
        correlations = [
            bursts.correlate_with(bursts.counters.read_sum(candidate.processes, "cpu_cores"), run)
            for candidate in candidates
        ]
        min_correlation = max(max(correlations, default=0) - _TIMING_MATCH_TOLERANCE, 0)
        return [
            candidate
            for candidate, correlation in zip(candidates, correlations, strict=True)
            if correlation > min_correlation
        ]

    def _match_timing(self, candidate: CulpritCandidate, run: slice) -> float:
        """Return the windows with both the job and contention, as a share of those with either."""
        nearby = slice(max(run.start - _TIMING_RADIUS_WINDOWS, 0), run.stop + _TIMING_RADIUS_WINDOWS)
        is_known = ((self.is_contended | self.is_quiet) & ~np.isnan(self.level))[nearby]
        min_active_use = candidate.baseline_use + candidate.rise / _ACTIVE_RISE_DIVISOR
        is_active = (candidate.use[nearby] >= min_active_use) & is_known
        is_contended = self.is_contended[nearby]
        return float(np.sum(is_active & is_contended) / np.sum(is_active | is_contended))


def _read_wait(node: NodeCounters) -> Floats:
    """Return the share of time that the replica waited for a CPU on one node."""
    waiting_ratio = node.read_max(node.replica_processes, "runqueue_wait_ratio")
    # The kernel counts a thread that its quota throttles as waiting too.
    throttled_ratio = node.read_max(node.replica_processes, "cpu_throttled_ratio")
    return np.asarray(np.maximum(waiting_ratio - np.nan_to_num(throttled_ratio), 0))


def _read_steal(node: NodeCounters) -> Floats:
    """Return the share of the CPU time that one node wanted which the hypervisor gave to others."""
    return _scale_steal(
        node.read_max(node.hosts, "cpu_steal_ratio"), node.read_max(node.hosts, "cpu_busy_ratio")
    )


def _scale_steal(steal_ratio: Floats, busy_ratio: Floats) -> Floats:
    """Return steal as a share of the wanted CPU time, since an idle CPU cannot be stolen from."""
    wanted_ratio = np.maximum(busy_ratio + steal_ratio, _MIN_WANTED_CPU_RATIO)
    return coalesce(divide_or_nan(steal_ratio, wanted_ratio), steal_ratio)

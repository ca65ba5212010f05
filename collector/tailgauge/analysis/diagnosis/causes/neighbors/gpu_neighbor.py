"""Detects `gpu_neighbor` where the agent can see it: another process is active on one of the replica's GPUs.

`gpu_neighbor_unseen.py` detects the same cause where processes are hidden.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.diagnosis.baseline.curves import MIN_CLEAN_WINDOWS
from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals, list_measurement, measure_signals
from tailgauge.analysis.diagnosis.causes.contention import ContentionDetector
from tailgauge.analysis.diagnosis.causes.culprits import CulpritCandidate, name_culprit, rank_candidates
from tailgauge.analysis.diagnosis.causes.detector import CauseEvidence
from tailgauge.analysis.diagnosis.causes.infrastructure.gpu_throttling import GpuThrottlingDetector
from tailgauge.analysis.diagnosis.causes.neighbors.cpu_neighbor import CpuNeighborDetector
from tailgauge.analysis.diagnosis.causes.neighbors.gpu_activity import (
    DRAW_SECONDS,
    is_chance,
    is_misattributed,
    remove_sampling_noise,
)
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.causes.workload.cpu_quota import CpuQuotaDetector
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.jitter.seconds import SecondCounters
from tailgauge.analysis.diagnosis.replica.blackouts import did_gpus_answer
from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.analysis.diagnosis.replica.coverage import covers_period
from tailgauge.analysis.diagnosis.replica.engine_runs import MAX_HANDOVER_US
from tailgauge.analysis.diagnosis.replica.node_series import is_from_prometheus
from tailgauge.analysis.diagnosis.replica.segment_data import SegmentData
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.windows import SHARED_GPU_RATIO, WINDOW_SECONDS
from tailgauge.model.telemetry.samples import Series
from tailgauge_agent.shared.protocol import DEFAULT_DEPLOYMENT

# The name of NVIDIA's MPS server process, as far as the kernel keeps it.
MPS_SERVER_NAME = "nvidia-cuda-mps"

# The summary adds "and others" unless the culprit accounts for this share of the foreign activity.
_MIN_SOLE_CULPRIT_RATIO = 0.9
# On a GPU that is this busy, some process must show activity.
_MIN_BUSY_RATIO = 0.1


class _GpuUsers(NamedTuple):
    """What the agent saw of the other users of one of the replica's GPUs."""

    foreign_processes: list[Series]  # Only those that are certainly not the engine or an MPS server.
    has_mps_server: bool
    foreign_activity: Floats  # In each window, the share of time that those processes used the GPU.
    is_fully_visible: Mask  # In each window, whether every process's activity could be seen.


class GpuNeighborDetector(ContentionDetector):
    """The level is the share of time that foreign processes used the most shared of the replica's GPUs."""

    cause = Cause.GPU_NEIGHBOR
    level_name = "gpu_shared"
    level_label = "Time that its GPU was busy with other processes"
    ruled_out_label = "a GPU neighbor"
    unseen_label = "who else used its GPUs"
    margin = SHARED_GPU_RATIO
    faint_margin = 0.01
    draw_seconds = DRAW_SECONDS
    measures_time_lost = True
    # It also runs between the engine's steps, which costs nothing.
    cost_factor = 0.9
    cost_factor_deviation = 0.2
    min_share_of_loss = 0.35
    can_hurt_prefill_alone = False

    def __init__(self, signals: SegmentSignals, detectors: SegmentDetectors) -> None:
        counters = signals.data.counters
        self._foreign_processes: list[Series] = []
        self.silent_users: list[Series] = []  # Foreign processes on its GPUs whose activity is unknown.
        self.is_fully_visible = np.full(counters.grid.size, not counters.unmonitored_node_count)
        self.is_visible_by_gpu: dict[tuple[str, str], Mask] = {}  # By node and GPU id.
        activity = np.zeros(counters.grid.size)
        for node_counters in counters.split_by_node():
            self.is_fully_visible &= bool(node_counters.gpu_ids)
            for gpu_id in sorted(node_counters.gpu_ids):
                users = _find_gpu_users(signals.data, node_counters, gpu_id)
                self._foreign_processes += users.foreign_processes
                # An MPS server is charged with its clients' work, and dcgm-exporter only lists a GPU's pods.
                self.silent_users += [
                    process
                    for process in users.foreign_processes
                    if users.has_mps_server or is_from_prometheus(process)
                ]
                self.is_fully_visible &= users.is_fully_visible
                self.is_visible_by_gpu[node_counters.nodes[0], gpu_id] = users.is_fully_visible
                activity = np.maximum(activity, users.foreign_activity)
        is_reported = counters.mark_reported(
            [*counters.gpus, *counters.replica_processes, *self._foreign_processes]
        )
        activity = remove_sampling_noise(np.where(is_reported, activity, np.nan))
        # Seeing no activity is a measurement only if all activity could have been seen.
        self.foreign_activity_ratio = np.where(self.is_fully_visible | (activity > 0), activity, np.nan)
        # A neighbor's share of the GPU grows by itself when the GPU's clock falls or the engine lacks CPU.
        self._cpu_losses = (
            detectors.get(CpuQuotaDetector).excess_level + detectors.get(CpuNeighborDetector).excess_level
        )
        other_losses = self._cpu_losses + detectors.get(GpuThrottlingDetector).excess_level
        # For the baseline, activity that could not be seen counts as zero. Otherwise a process that shows up
        # later would become the baseline.
        super().__init__(signals, detectors, activity, other_losses)
        self._context_signals = [
            signals.make_signal(metric, label, "ratio", counters.read_max(counters.gpus, metric))
            for metric, label in (
                ("hbm_bandwidth_ratio", "HBM bandwidth in use"),
                ("sm_occupancy_ratio", "SM occupancy"),
            )
        ]

    @property
    def lost_time_ratio(self) -> Floats:
        # While the engine waits for a CPU, the GPU is free for others anyway.
        return np.asarray(self.excess_level - self._cpu_losses.clip(max=self.excess_level / 2))

    def rank_culprits(self, windows: Mask) -> list[CulpritCandidate]:
        return rank_candidates(
            self.counters, self._foreign_processes, "sm_active_ratio", windows, self.is_quiet
        )

    def read_level_by_second(self, counters: SecondCounters) -> Floats | None:
        processes_by_gpu: dict[str | None, list[Series]] = {}
        for process in self._foreign_processes:
            processes_by_gpu.setdefault(process.key.gpu, []).append(process)
        activities = [counters.read_sum(users, "sm_active_ratio") for users in processes_by_gpu.values()]
        if not activities:
            return None
        # A process without a sample was idle, unless the agent sampled nothing in that second.
        processes = [*self.counters.replica_processes, *self._foreign_processes]
        is_sampled = ~np.isnan(counters.read_max(processes, "sm_active_ratio"))
        return np.where(is_sampled, np.nan_to_num(activities).max(axis=0), np.nan)

    def mark_observable(self) -> Mask:
        return ~np.isnan(self.foreign_activity_ratio)

    def was_observed(self, windows: Mask) -> bool:
        counters = self.counters
        # If the driver shows no activity even for an engine at work, that of the others means nothing.
        engine_activity = counters.read_max(counters.replica_processes, "sm_active_ratio")[windows]
        is_stuck = self.data.is_busy[windows].all() and not (engine_activity > 0).any()
        if is_stuck and counters.mark_reported(self._foreign_processes)[windows].any():
            return False
        return (
            covers_period(self.is_fully_visible, windows) and did_gpus_answer(counters, windows) is not False
        )

    def explain(self, period: CandidatePeriod) -> CauseEvidence | None:
        comes_in_bursts = self.count_bursts(period.run) > 0
        windows = period.windows if comes_in_bursts else period.windows & self.is_contended
        candidate = self.rank_culprits(windows)[0]
        if self._was_credited_with_engines_work(candidate, period.windows):
            return None
        name = candidate.culprit.label
        is_sole_culprit = candidate.use_during >= _MIN_SOLE_CULPRIT_RATIO * self.signal.average(windows)
        users = name if is_sole_culprit else f"{name} and others"
        if comes_in_bursts:
            users = f"bursts of {users}"
        evidence = CauseEvidence(
            self.cause,
            f"while its GPU was busy with {users} {self.signal.describe(windows, ' of the time')}",
            f"Stop {name} or move it to another GPU.",
            [
                *list_measurement(
                    f"GPU time of {name}", candidate.use_during, candidate.baseline_use, "ratio"
                ),
                *measure_signals([self.signal, *self._context_signals], windows),
            ],
        )
        return self.locate(name_culprit(evidence, candidate), candidate.node)

    def _was_credited_with_engines_work(self, candidate: CulpritCandidate, windows: Mask) -> bool:
        """Whether the job's activity is only an artifact of the driver, on each GPU that it is on."""
        if not self.bursts:
            return False
        counters = self.bursts.counters

        def is_artifact_on(gpu: str | None) -> bool:
            def read_activity(processes: Iterable[Series]) -> Floats:
                on_gpu = [process for process in processes if process.key.gpu == gpu]
                return counters.read_sum(on_gpu, "sm_active_ratio")

            engine_ratio = read_activity(self.counters.replica_processes)
            busy_ratio = engine_ratio + np.nan_to_num(read_activity(self._foreign_processes))
            use = np.nan_to_num(read_activity(candidate.processes))
            seconds = windows.repeat(WINDOW_SECONDS)
            engine_seconds = seconds & (engine_ratio > 0)
            return is_chance(use[seconds]) or is_misattributed(
                use[engine_seconds], busy_ratio[engine_seconds]
            )

        gpus = {process.key.gpu for process in candidate.processes}
        has_seconds = counters.read_sum(candidate.processes, "sm_active_ratio") > 0
        return bool(has_seconds.any()) and all(map(is_artifact_on, gpus))


def _find_gpu_users(data: SegmentData, counters: NodeCounters, gpu_id: str) -> _GpuUsers:
    """Work out which processes on one GPU are neighbors, how active they were, and where any could hide."""
    gpu_series = [gpu for gpu in counters.gpus if gpu.key.id == gpu_id]
    engine_processes = [process for process in counters.replica_processes if process.key.gpu == gpu_id]
    other_processes = [process for process in counters.foreign_processes if process.key.gpu == gpu_id]
    # An MPS server is charged with all its clients' work, including the engine's.
    mps_servers = [
        process for process in other_processes if process.labels.get("name", "").startswith(MPS_SERVER_NAME)
    ]
    possible_engines = [] if engine_processes else _list_possible_engines(data, gpu_series, other_processes)
    foreign_processes = [
        process
        for process in other_processes
        if process not in mps_servers and process not in possible_engines
    ]

    is_fully_visible = counters.mark_reported(engine_processes) & ~counters.mark_reported(mps_servers)
    if any(gpu.labels.get("processes_visible") == "false" for gpu in gpu_series):
        is_fully_visible[:] = False
    # Some drivers report zero for every process.
    busy_ratio = np.fmax(
        counters.read_max(gpu_series, "sm_active_ratio"), counters.read_max(gpu_series, "gpu_busy_time_ratio")
    )
    is_all_zero = counters.read_max([*engine_processes, *other_processes], "sm_active_ratio") == 0
    is_fully_visible &= ~(is_all_zero & (busy_ratio >= _MIN_BUSY_RATIO))
    for process in foreign_processes:
        is_activity_unknown = np.isnan(counters.read(process, "sm_active_ratio"))
        is_fully_visible &= ~(counters.mark_reported([process]) & is_activity_unknown)
    uses = [counters.read_use(process, "sm_active_ratio") for process in foreign_processes]
    activity = np.minimum(np.nansum([np.zeros(counters.grid.size), *uses], axis=0), 1)
    return _GpuUsers(foreign_processes, bool(mps_servers), activity, is_fully_visible)


def _list_possible_engines(
    data: SegmentData, gpu_series: list[Series], processes: list[Series]
) -> list[Series]:
    """Return the processes that may be the engine, on a GPU where the agent has labeled none as the engine.

    An agent that has never seen an engine's spans may not know its deployment. So any process without one may
    be the engine, unless it began to work while the replica was already serving without it.
    """
    unlabeled = [
        process
        for process in processes
        if process.labels.get("deployment", DEFAULT_DEPLOYMENT).startswith(DEFAULT_DEPLOYMENT)
        and not is_from_prometheus(process)
    ]
    if not unlabeled:
        return []
    is_serving = data.is_busy & data.counters.mark_reported(gpu_series)

    def joined_later(process: Series) -> bool:
        samples = process.samples
        is_active = samples.values.get("sm_active_ratio", np.zeros(len(samples))) >= SHARED_GPU_RATIO
        first_active_us = int(samples.time_unix_ms[is_active.argmax()]) * 1000
        is_earlier = data.grid.edges[1:] < data.grid.to_seconds(np.array([first_active_us]))
        did_serve_before = np.sum(is_earlier & is_serving) >= MIN_CLEAN_WINDOWS
        # If another process ended just then, this one may be the restarted engine.
        did_others_go_on = all(
            other.time_range.end_us > first_active_us + MAX_HANDOVER_US
            for other in unlabeled
            if other is not process
        )
        return bool(did_serve_before and did_others_go_on)

    return [process for process in unlabeled if not joined_later(process)]

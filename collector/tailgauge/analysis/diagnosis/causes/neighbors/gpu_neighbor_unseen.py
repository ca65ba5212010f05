"""Detects `gpu_neighbor` where the agent cannot see each process's activity, as in a container or under MPS.

The baseline has curves that predict a GPU's SM time and HBM traffic from the replica's work. Whatever the GPU
does beyond that is someone else's work.
"""

from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.array_math import average_known, coalesce, divide_or_nan
from tailgauge.analysis.diagnosis.baseline.curves import predict_seconds
from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals, list_measurement
from tailgauge.analysis.diagnosis.causes.contention import ContentionDetector
from tailgauge.analysis.diagnosis.causes.culprits import CulpritCandidate, name_culprit, rank_candidates
from tailgauge.analysis.diagnosis.causes.detector import CauseEvidence
from tailgauge.analysis.diagnosis.causes.neighbors.gpu_neighbor import GpuNeighborDetector
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.causes.workload.speculation_misses import SpeculationMissDetector
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.detection.runs import mark_runs
from tailgauge.analysis.diagnosis.replica.coverage import RequiredReading
from tailgauge.analysis.diagnosis.replica.node_series import is_from_prometheus
from tailgauge.analysis.diagnosis.replica.observations import LatencyObservations
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.telemetry.samples import Series

# A counter's excess over its prediction counts only if it is this share of the GPU's capacity, and this many
# of the curve's deviations. On a nearly idle GPU, a large relative excess can be next to nothing.
_MIN_EXCESS_RATIO = 0.04
_MIN_EXCESS_DEVIATIONS = 2

# The metrics that show how long a GPU worked, the best first, and what to call each. By default dcgm-exporter
# has only the second.
_TIME_LABELS_BY_METRIC = {"sm_active_ratio": "SM time", "graphics_active_ratio": "busy time"}

# A user of the GPU whose activity is hidden, such as an MPS client, is named
# if it was there for this share of the contention, and in at most this many quiet
# windows outside the period.
_MIN_CLIENT_PRESENCE_RATIO = 0.8
_MAX_CLIENT_STRAY_WINDOWS = 6


class _ReplicaWork(NamedTuple):
    """The replica's work in each window, according to one source."""

    source: str  # This is part of the name of a stored curve.
    terms: list[Floats]  # Its steps, its output tokens, the context that it read, and its prompt tokens.
    is_known: Mask


class _UnaccountedShares(NamedTuple):
    """In each window, the shares of one GPU's activity that the replica's work does not account for."""

    time: Floats
    hbm_traffic: Floats


class UnseenGpuNeighborDetector(ContentionDetector):
    """The level is the smaller of a GPU's two unaccounted shares, on the GPU where that is highest.

    Both must rise. A lower clock raises only the SM time per token, and so does waiting for a slower GPU.
    A lack of CPU raises neither.
    """

    cause = Cause.GPU_NEIGHBOR
    priority_override = 100  # This evidence is only inferred, so it comes after most that is measured.
    level_name = "gpu_unaccounted"
    level_label = "GPU work beyond what its own requests need"
    ruled_out_label = "work on its GPUs that is not its own"
    unseen_label = None
    required_readings = (
        RequiredReading("gpu", tuple(_TIME_LABELS_BY_METRIC), is_never_zero=True),
        RequiredReading("gpu", ("hbm_bandwidth_ratio",), is_never_zero=True),
    )
    margin = 0.1
    max_baseline = 0.03
    min_share_of_loss = 0.5  # More is asked of inferred evidence than of a visible neighbor.
    can_hurt_prefill_alone = False

    def __init__(self, signals: SegmentSignals, detectors: SegmentDetectors) -> None:
        visible_neighbors = detectors.get(GpuNeighborDetector)
        self._signals = signals
        self._is_visible_by_gpu = visible_neighbors.is_visible_by_gpu
        self._silent_users = visible_neighbors.silent_users
        self._is_hidden = signals.data.is_busy & ~visible_neighbors.is_fully_visible
        # With lower draft acceptance, the replica's own tokens need more of the GPU than the curves say.
        self._is_hidden &= ~detectors.get(SpeculationMissDetector).acceptance.has_fallen
        self._shares: dict[Series, _UnaccountedShares] = {}
        if self._is_hidden.any():
            is_disturbed = detectors.mark_disturbed(excluding=type(self))
            for position, gpu in enumerate(signals.data.counters.gpus):
                self._shares[gpu] = _UnaccountedShares(
                    self._compute_unaccounted_share(position, gpu, _select_time_metric(gpu), is_disturbed),
                    self._compute_unaccounted_share(position, gpu, "hbm_bandwidth_ratio", is_disturbed),
                )
        gpu_levels = (np.minimum(shares.time, shares.hbm_traffic) for shares in self._shares.values())
        level = reduce(np.fmax, gpu_levels, signals.data.grid.make_unknown())
        super().__init__(signals, detectors, level, visible_neighbors.other_losses)

    def explain(self, period: CandidatePeriod) -> CauseEvidence | None:
        if self._is_edge_of_other_slowdown(period):
            return None
        windows = period.windows
        mean_shares = {
            gpu: [average_known(share[windows]) for share in shares] for gpu, shares in self._shares.items()
        }
        shared_gpu = max(mean_shares, key=lambda gpu: float(np.nan_to_num(np.min(mean_shares[gpu]))))
        gpu_id = shared_gpu.key.id
        time_share, hbm_share = mean_shares[shared_gpu]
        time_label = _TIME_LABELS_BY_METRIC[_select_time_metric(shared_gpu)]
        new_user = self._find_new_user(gpu_id, period)

        # Aborts, preemptions and cache misses also load the GPU without showing in any span. To tell those
        # from a neighbor takes the engine's metrics, or a user of the GPU that was seen to arrive.
        lacks_engine_metrics = np.isnan(period.demand.output_token_rate.average(windows))
        if (lacks_engine_metrics and not new_user) or period.demand.preemption_rate.has_risen(period.run):
            return None
        if new_user:
            means = "" if is_from_prometheus(new_user.processes[0]) else " through MPS"
            source = f"just while {new_user.culprit.label} shared it{means}"
            next_step = f"Stop {new_user.culprit.label} or move it to another GPU."
        elif self.counters.has_only_prometheus:
            source = "from a process that Prometheus does not show"
            next_step = (
                "Run nvidia-smi on the host to see who shares the GPU. The agent would name the process."
            )
        else:
            source = "from a process that the agent cannot see"
            next_step = "Run nvidia-smi on the host to see who shares the GPU, or ask whoever runs it."
        time_figure = f"{time_label[0].upper()}{time_label[1:]} on {gpu_id} that is not its own"
        evidence = CauseEvidence(
            self.cause,
            f"while {time_share:.0%} of the {time_label} and {hbm_share:.0%} of the HBM traffic on {gpu_id}"
            f" were beyond what its own requests need, {source}",
            next_step,
            [
                *list_measurement(time_figure, time_share, 0, "ratio"),
                *list_measurement(f"HBM traffic on {gpu_id} that is not its own", hbm_share, 0, "ratio"),
            ],
        )
        return self.locate(name_culprit(evidence, new_user), shared_gpu.key.node)

    def _is_edge_of_other_slowdown(self, period: CandidatePeriod) -> bool:
        """Whether the period is short, and borders on a worse slowdown without any extra GPU work.

        A span spreads its tokens evenly. So just before and after a slowdown, the GPU does more than the
        spans show, and the spans look slow.
        """
        run = period.run
        blur = period.blur_windows
        if run.stop - run.start > blur:
            return False
        for side in (slice(max(run.start - blur, 0), run.start), slice(run.stop, run.stop + blur)):
            windows = mark_runs([side], len(period.windows)) & ~self.is_contended
            if period.anomalies.decode.estimate(windows).value > period.decode_slowdown.value:
                return True
        return False

    def _find_new_user(self, gpu_id: str, period: CandidatePeriod) -> CulpritCandidate | None:
        """Return the user of the GPU that came and went with the extra work, if exactly one job did."""
        contended_windows = period.windows & self.is_contended
        quiet_elsewhere = self.is_quiet & ~mark_runs([period.run], len(contended_windows))

        def came_and_went(client: Series) -> bool:
            is_present = self.counters.mark_reported([client])
            return bool(
                is_present[contended_windows].mean() >= _MIN_CLIENT_PRESENCE_RATIO
                and np.sum(is_present & quiet_elsewhere) <= _MAX_CLIENT_STRAY_WINDOWS
            )

        clients = [
            client for client in self._silent_users if client.key.gpu == gpu_id and came_and_went(client)
        ]
        candidates = rank_candidates(
            self.counters, clients, "gpu_memory_bytes", contended_windows, self.is_quiet
        )
        return candidates[0] if len(candidates) == 1 else None

    def _compute_unaccounted_share(
        self, position: int, gpu: Series, metric: str, is_disturbed: Mask
    ) -> Floats:
        """Return the share of a GPU counter that is beyond its prediction, by the first source that knows."""
        grid = self._signals.data.grid
        activity = self._signals.data.counters.read(gpu, metric)
        # A GPU on which every process can be seen has no hidden neighbor, whatever another node may have.
        is_hidden = self._is_hidden & ~self._is_visible_by_gpu[gpu.key.node, gpu.key.id]
        # Without spans, the work is known no better than the counter, and a few samples would fit any curve.
        traffic = self._signals.data.window_traffic
        gpu_windows = gpu.samples.find_usual_interval_ms(metric) / 1000 / WINDOW_SECONDS
        windows_per_sample = max(gpu_windows, traffic.windows_per_sample) if traffic.is_mostly_counted else 1
        shares = grid.make_unknown()
        for work in self._work_by_source:
            if not work.is_known.any():
                continue
            terms = np.column_stack([grid.smooth_like(gpu.samples, metric, term) for term in work.terms])
            is_usable = work.is_known & is_hidden & (activity > 0) & ~np.isnan(terms).any(axis=1)
            observations = LatencyObservations.from_windows(
                f"gpu{position}.{metric}.{work.source}",
                grid,
                observed=activity,
                units=np.ones(grid.size),
                terms=terms,
                is_usable=is_usable,
                is_final=is_usable,
                windows_per_sample=windows_per_sample,
            )
            curve = self._signals.learner.get_curve(observations, is_disturbed)
            if not curve:
                continue
            excess = activity - predict_seconds(curve, observations)
            expected = activity - excess
            min_excess = np.maximum(_MIN_EXCESS_RATIO, _MIN_EXCESS_DEVIATIONS * curve.deviation * expected)
            source_shares = divide_or_nan(np.where(excess >= min_excess, excess, 0), activity)
            shares = coalesce(shares, np.where(is_usable, source_shares, np.nan))
        return shares

    @cached_property
    def _work_by_source(self) -> list[_ReplicaWork]:
        """The replica's work by its spans and then, if they are frequent enough, by its engine's metrics."""
        data = self._signals.data
        traffic = data.traffic
        context_read = traffic.spread_over_decodes(
            traffic.gap_count * traffic.context_tokens, traffic.has_tpot
        )
        span_terms = [
            traffic.window_steps,
            traffic.window_tokens,
            context_read,
            traffic.window_prefill_tokens,
        ]
        from_spans = _ReplicaWork("spans", span_terms, data.observations.are_spans_complete)

        engine = data.engine
        # A gauge that is read twice a minute says too little about how many steps there were.
        if engine.windows_per_sample != 1 and np.isnan(engine.requests_decoding).all():
            return [from_spans]
        batch_size = coalesce(np.maximum(engine.requests_decoding, 1), engine.batch_size)
        step_rate = divide_or_nan(engine.output_token_rate, batch_size)
        rates = [
            step_rate,
            engine.output_token_rate,
            step_rate * np.nan_to_num(engine.context_ratio),
            np.nan_to_num(engine.prefill_token_rate),
        ]
        engine_terms = [engine.average_by_window(rate) for rate in rates]
        return [from_spans, _ReplicaWork("engine", engine_terms, data.observations.engine.is_final)]


def _select_time_metric(gpu: Series) -> str:
    """Return the best metric of a GPU's working time that it has any value of."""
    values = gpu.samples.values
    return max(_TIME_LABELS_BY_METRIC, key=lambda name: name in values and not np.isnan(values[name]).all())

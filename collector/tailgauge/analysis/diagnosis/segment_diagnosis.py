"""Diagnoses one segment of a replica's data against one baseline, to give its incidents and windows."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from tailgauge.analysis.array_math import coalesce, divide_or_nan
from tailgauge.analysis.diagnosis.baseline.curves import predict_seconds
from tailgauge.analysis.diagnosis.baseline.learner import TRAFFIC_LEVEL_PREFIX, BaselineLearner
from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals
from tailgauge.analysis.diagnosis.causes.contention import ContentionDetector
from tailgauge.analysis.diagnosis.causes.neighbors.cpu_neighbor import CpuNeighborDetector
from tailgauge.analysis.diagnosis.causes.neighbors.gpu_neighbor import GpuNeighborDetector
from tailgauge.analysis.diagnosis.causes.neighbors.hidden_contention import SiblingComparison
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.detection.anomalies import WindowAnomalies
from tailgauge.analysis.diagnosis.detection.demand import ReplicaDemand
from tailgauge.analysis.diagnosis.detection.runs import do_runs_overlap
from tailgauge.analysis.diagnosis.incidents.attribution import CauseAttributor
from tailgauge.analysis.diagnosis.incidents.claims import Attribution, Contribution
from tailgauge.analysis.diagnosis.incidents.description import describe_incident
from tailgauge.analysis.diagnosis.incidents.final_incidents import (
    NO_FINAL_INCIDENTS,
    FinalIncidents,
    find_lasting_contention,
)
from tailgauge.analysis.diagnosis.incidents.revisions import is_same_fault
from tailgauge.analysis.diagnosis.replica.segment_data import SegmentData
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.incidents import CauseShare, Finding, Incident, Symptom
from tailgauge.model.diagnosis.windows import WINDOW_COLUMNS, WINDOW_SECONDS
from tailgauge.model.times import SECOND_US, TimeRange, to_datetime

# An incident stays open until this many windows (25 s) of traffic have followed it.
_WINDOWS_TO_CLOSE = 5
# The engine's limit on running requests is learned as this quantile of their number while others queue.
_BATCH_LIMIT_QUANTILE = 0.9


class SegmentDiagnosis:
    """The diagnosis of one segment. `sibling_windows` has the windows of each sibling on another node.

    Creating it runs the detectors and flags the windows. That also makes `learner` learn all that it should,
    so a baseline can be learned without attributing any causes.
    """

    def __init__(
        self,
        data: SegmentData,
        learner: BaselineLearner,
        sibling_windows: Sequence[pd.DataFrame] = (),
        final_incidents: FinalIncidents = NO_FINAL_INCIDENTS,
    ) -> None:
        self.data = data
        self._final_incidents = final_incidents
        self._learner = learner
        self._siblings = SiblingComparison(sibling_windows)
        signals = SegmentSignals(data, learner)
        self._detectors = SegmentDetectors(signals)
        self.is_disturbed = self._detectors.mark_disturbed()
        self.anomalies = WindowAnomalies(signals, self.is_disturbed, self._mark_faint_contention())
        self._demand = ReplicaDemand(signals)

        self._requests_running = data.engine.average_by_window(data.engine.requests_running)
        self._has_queue = self._demand.requests_waiting.values >= 1
        self._batch_limit = learner.get_typical_level(
            f"{TRAFFIC_LEVEL_PREFIX}batch_limit",
            self._requests_running,
            self._has_queue,
            _BATCH_LIMIT_QUANTILE,
        )

    @cached_property
    def attributions(self) -> list[Attribution]:
        """The periods that are incidents, each with its cause, in order."""
        is_boundary = self.data.grid.mark_ranges(
            TimeRange(time_us, time_us + 1) for time_us in self._final_incidents.boundaries_us
        )
        attributor = CauseAttributor(
            self.data, self.anomalies, self._demand, self._detectors, self._siblings, is_boundary
        )
        return attributor.attribute_causes()

    def list_findings(self, node: str | None) -> list[Finding]:
        """Return the segment's incidents. They name `node`, unless their cause was on another."""
        findings = [self._make_finding(attribution, node) for attribution in self.attributions]
        for stored in self._final_incidents.open_minor:
            findings = self._add_continuation(stored, findings)
        return findings

    @cached_property
    def windows(self) -> pd.DataFrame:
        """One row for each window, with `start_unix_us` and the `WINDOW_COLUMNS`."""
        data = self.data
        counters = data.counters
        slowest_tpot, slowest_expected_tpot = self._find_slowest_requests()
        slowest_gap, slowest_expected_gap = self.anomalies.stalls.find_slowest_gaps()
        columns = {
            "start_unix_us": data.grid.start_us + data.grid.edges[:-1].astype(np.int64) * SECOND_US,
            "decoded_tokens": data.decoded_tokens,
            "observed_tpot_seconds": data.tpot_seconds,
            "expected_tpot_seconds": data.tpot_seconds / np.exp(self.anomalies.steps.overall.log_slowdown),
            "ttft_seconds": data.window_traffic.ttft_seconds,
            "batch_size": data.batch_size,
            "foreign_sm_active_ratio": self._detectors.get(GpuNeighborDetector).foreign_activity_ratio,
            "runqueue_wait_ratio": self._detectors.get(CpuNeighborDetector).runqueue_wait_ratio,
            "cpu_pressure_ratio": counters.read_max(counters.hosts, "cpu_pressure_ratio"),
            "requests_waiting": self._demand.requests_waiting.values,
            "kv_cache_ratio": self._demand.kv_cache_ratio.values,
            "headroom_ratio": self._compute_headroom(),
            "slowest_tpot_seconds": slowest_tpot,
            "slowest_expected_tpot_seconds": slowest_expected_tpot,
            "slowest_gap_seconds": slowest_gap,
            "slowest_expected_gap_seconds": slowest_expected_gap,
        }
        # Every other column is the GPU metric of the same name, averaged over the replica's GPUs.
        for name in WINDOW_COLUMNS:
            if name not in columns:
                columns[name] = counters.read_mean(counters.gpus, name)
        return pd.DataFrame(columns)

    def _add_continuation(self, stored: Finding, findings: list[Finding]) -> list[Finding]:
        """Let a minor incident last as long as its contention, in place of the parts found of it."""
        if not stored.time_range.overlaps(self.data.segment.time_range):
            return findings
        runs = (
            find_lasting_contention(stored, detector)
            for detector in self._detectors.in_priority_order
            if isinstance(detector, ContentionDetector) and detector.cause is stored.incident.cause
        )
        run = next(filter(None, runs), None)
        if run is None:
            return findings
        time_range = self.data.grid.to_time_range(run)
        parts = [
            finding
            for finding in findings
            if stored.incident.cause in finding.incident.cause_set and finding.time_range.overlaps(time_range)
        ]
        if any(
            part.time_range.end_us > time_range.end_us or not is_same_fault(stored, part) for part in parts
        ):
            return findings
        continuation = stored._replace(time_range=time_range)
        if not self._is_open(run):
            continuation = continuation.to_closed()
        return [continuation, *(finding for finding in findings if finding not in parts)]

    def _mark_faint_contention(self) -> Mask:
        is_contended = np.zeros(self.data.grid.size, bool)
        for detector in self._detectors.in_priority_order:
            if isinstance(detector, ContentionDetector) and detector.faint_margin is not None:
                is_contended |= detector.make_sensitive().is_contended
        return is_contended

    def _compute_headroom(self) -> Floats:
        """Return the free share of the KV cache or of the batch limit, whichever is less.

        It is 0 while requests queue.
        """
        batch_used_ratio = self._requests_running / (self._batch_limit or np.nan)
        used_ratio = np.fmax(self._demand.kv_cache_ratio.values, batch_used_ratio)
        return np.where(self._has_queue, 0, (1 - used_ratio).clip(0, 1))

    def _find_slowest_requests(self) -> tuple[Floats, Floats]:
        """Return the observed and the expected TPOT of the slowest request that ended in each window."""
        traffic = self.data.traffic
        grid = self.data.grid
        expected_tpot = np.full(len(traffic.end), np.nan)
        for observations in self.data.observations.decode:
            if curve := self._learner.curves.get(observations.name):
                predicted_tpot = divide_or_nan(predict_seconds(curve, observations), observations.units)
                expected_tpot = coalesce(
                    expected_tpot, np.where(observations.is_usable, predicted_tpot, np.nan)
                )

        # Write the requests into their windows from the fastest to the slowest, so that the slowest stays.
        fastest_first = np.flatnonzero(traffic.has_tpot)[np.argsort(traffic.tpot_seconds[traffic.has_tpot])]
        end_windows = grid.to_window_index(traffic.end[fastest_first])
        slowest_tpot = grid.make_unknown()
        slowest_tpot[end_windows] = traffic.tpot_seconds[fastest_first]
        slowest_expected_tpot = grid.make_unknown()
        slowest_expected_tpot[end_windows] = expected_tpot[fastest_first]
        return slowest_tpot, slowest_expected_tpot

    def _make_finding(self, attribution: Attribution, node: str | None) -> Finding:
        """Turn an attribution into an incident, with its times, its slowdown and its description."""
        grid = self.data.grid
        replica = self.data.counters.replica
        period = attribution.period
        evidence = attribution.evidence
        time_range = TimeRange(
            grid.to_unix_us(attribution.start_window), grid.to_unix_us(attribution.end_window)
        )
        concurrent = [
            other
            for other in self.attributions
            if other is not attribution and do_runs_overlap(other.period.run, period.run)
        ]
        description = describe_incident(attribution, self._detectors, self._siblings, concurrent)

        reported = attribution.report_slowdown()
        slowdown = None
        slowdown_interval = None
        if not attribution.is_outage and np.isfinite(reported.value):
            slowdown = round(reported.value, 2)
            slowdown_interval = (np.floor(reported.lowest * 100) / 100, np.ceil(reported.highest * 100) / 100)

        incident = Incident(
            deployment=replica.deployment,
            replica=replica.label,
            node=evidence.node or node,
            start=to_datetime(time_range.start_us),
            end=None if self._is_open(period.run, attribution.is_outage) else to_datetime(time_range.end_us),
            symptom=Symptom.JITTER if attribution.stalls else Symptom.SLOWDOWN,
            stalls=attribution.stalls,
            causes=[_to_cause_share(part, node) for part in attribution.parts],
            cause=evidence.cause,
            responsible=evidence.responsible,
            slowdown=slowdown,
            slowdown_interval=slowdown_interval,
            slowdown_basis=attribution.basis,
            requests=self.data.window_traffic.count_affected(period.run),
            tenants=sorted(self.data.segment.requests["tenant"][period.affected_requests].dropna().unique()),
            culprit=evidence.culprit,
            simulated=replica.simulated,
            summary=description.summary,
            next_step=description.next_step,
            evidence=description.evidence,
            ruled_out=description.exclusions.ruled_out,
            unseen=description.exclusions.unseen,
        )
        return Finding(incident, time_range, frozenset(description.exclusions.ruled_out_causes))

    def _is_open(self, run: slice, is_outage: bool = False) -> bool:
        """Whether too little data follows the run to show that it is over."""
        later_windows = slice(run.stop, int(self.data.known_until_seconds // WINDOW_SECONDS))
        is_paused = self.data.is_paused[later_windows]
        # A pause in the traffic does not show that a slowdown is over. An outage shows without any traffic.
        telling_windows = len(is_paused) if is_outage else int(np.sum(~is_paused))
        return telling_windows < _WINDOWS_TO_CLOSE


def _to_cause_share(contribution: Contribution, node: str | None) -> CauseShare:
    evidence = contribution.evidence
    interval = contribution.share_interval
    return CauseShare(
        cause=evidence.cause,
        # Rounding down keeps the sum of the shares from passing 1.
        share=math.floor(contribution.share * 1000) / 1000,
        share_interval=interval and (round(interval[0], 2), round(interval[1], 2)),
        culprit=evidence.culprit,
        responsible=evidence.responsible,
        node=evidence.node or node,
    )

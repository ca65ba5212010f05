"""Decides which periods of a segment are incidents, and attributes each to its causes.

Causes are tried from the strongest evidence to the weakest. A confirmed cause claims its windows, and later
causes get only the windows that are left. If the evidence is in doubt, the incident is `unexplained`. Each
incident is then searched for further causes, and for stalls.
"""

import math
from dataclasses import replace

import numpy as np

from tailgauge.analysis.array_math import find_quantile
from tailgauge.analysis.diagnosis.causes.confirmation import confirm_cause
from tailgauge.analysis.diagnosis.causes.contention import ContentionDetector
from tailgauge.analysis.diagnosis.causes.culprits import split_at_handovers
from tailgauge.analysis.diagnosis.causes.detector import (
    CauseEvidence,
    DetectedOutage,
    OutageDetector,
    PeriodDetector,
)
from tailgauge.analysis.diagnosis.causes.neighbors.busy_host import BusyHostCheck
from tailgauge.analysis.diagnosis.causes.neighbors.cpu_neighbor import CpuNeighborDetector
from tailgauge.analysis.diagnosis.causes.neighbors.hidden_contention import SiblingComparison
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.causes.traffic import TrafficDetector
from tailgauge.analysis.diagnosis.causes.workload.speculation_misses import SpeculationMissDetector
from tailgauge.analysis.diagnosis.detection.anomalies import WindowAnomalies
from tailgauge.analysis.diagnosis.detection.demand import ReplicaDemand
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.incidents.claims import UNEXPLAINED_EVIDENCE, Attribution, WindowClaims
from tailgauge.analysis.diagnosis.incidents.exclusions import was_node_observed
from tailgauge.analysis.diagnosis.incidents.high_latency import HighLatencyAttributor
from tailgauge.analysis.diagnosis.incidents.shares import divide_among_causes
from tailgauge.analysis.diagnosis.incidents.speculation_share import add_speculation_share
from tailgauge.analysis.diagnosis.incidents.spells import SpellAttributor
from tailgauge.analysis.diagnosis.incidents.stalls import claim_unexplained_stalls, find_stalls
from tailgauge.analysis.diagnosis.replica.segment_data import SegmentData
from tailgauge.model.arrays import Mask
from tailgauge.model.diagnosis.causes import CauseKind

# An outage is dropped unless more than this share of its windows is unclaimed. Otherwise it repeats another.
_MIN_UNCLAIMED_OUTAGE_RATIO = 0.5


class CauseAttributor:
    """Attributes the flagged windows of one segment to causes. Call `attribute_causes` only once."""

    def __init__(
        self,
        data: SegmentData,
        anomalies: WindowAnomalies,
        demand: ReplicaDemand,
        detectors: SegmentDetectors,
        siblings: SiblingComparison,
        is_boundary: Mask,
    ) -> None:
        self._data = data
        self._anomalies = anomalies
        self._demand = demand
        self._siblings = siblings
        self._segment_detectors = detectors
        self._detectors = detectors.in_priority_order
        self._traffic_detectors = [
            detector for detector in self._detectors if isinstance(detector, TrafficDetector)
        ]
        self._contention_detectors = [
            detector for detector in self._detectors if isinstance(detector, ContentionDetector)
        ]
        # These show how much time their cause took, so their contention could explain any slowdown.
        self._time_loss_detectors = [
            detector for detector in self._contention_detectors if detector.measures_time_lost
        ]
        self._speculation = detectors.get(SpeculationMissDetector)
        self._claims = WindowClaims(data, anomalies, demand, is_boundary)
        self._spells = SpellAttributor(self._claims, anomalies)

    def attribute_causes(self) -> list[Attribution]:
        """Return the segment's attributions, in order of their start."""
        outages = [
            outage
            for detector in self._detectors
            if isinstance(detector, OutageDetector)
            for outage in detector.outages
        ]
        for outage in outages:
            if not outage.evidence.cause.traits.is_independent:
                self._claim_outage(outage)
        if not self._anomalies.is_learning:
            self._attribute_slowdowns()
            HighLatencyAttributor(
                self._data, self._claims, self._anomalies, self._demand, self._traffic_detectors
            ).attribute()
            for detector in self._time_loss_detectors:
                self._spells.claim_standing_bursts(detector)
            claim_unexplained_stalls(self._claims, self._anomalies)
        attributions = [self._complete(attribution) for attribution in self._claims.attributions]
        # An independent cause claims no windows, and does not care which are claimed.
        for outage in outages:
            if outage.evidence.cause.traits.is_independent:
                attributions.append(self._to_attribution(outage))
        return sorted(attributions, key=lambda attribution: attribution.start_window)

    def _attribute_slowdowns(self) -> None:
        """Attribute the periods that were slower than their load explains."""
        for detector in self._detectors:
            if isinstance(detector, ContentionDetector):
                self._claim_contention(detector)
            elif isinstance(detector, PeriodDetector) and detector.slows_steps:
                self._claims.claim_periods(detector.select_windows(self._anomalies), detector.explain)
        for detector in self._time_loss_detectors:
            self._spells.claim_spells(detector)
        for detector in self._detectors:
            if isinstance(detector, PeriodDetector) and not detector.slows_steps:
                self._claims.claim_periods(detector.select_windows(self._anomalies), detector.explain)
        self._claims.claim_periods(self._anomalies.is_slow, self._explain_remaining_slowdown)

    def _complete(self, attribution: Attribution) -> Attribution:
        """Return an attribution of a slowdown with its stalls, if it was jitter, and with all its causes."""
        cause = attribution.evidence.cause
        if attribution.is_outage or cause.traits.follows_traffic:
            return attribution
        if cause is self._speculation.cause:
            return add_speculation_share(attribution, self._speculation)
        if not attribution.slowdown:
            attribution = replace(attribution, stalls=find_stalls(attribution, self._claims.is_unclaimed))
        if cause.kind in (CauseKind.UNKNOWN, CauseKind.SUSPECTED):
            return attribution
        attribution = divide_among_causes(attribution, self._contention_detectors)
        return add_speculation_share(attribution, self._speculation)

    def _claim_outage(self, outage: DetectedOutage) -> None:
        attribution = self._to_attribution(outage)
        if self._claims.is_unclaimed[attribution.period.run].mean() > _MIN_UNCLAIMED_OUTAGE_RATIO:
            self._claims.claim(attribution)

    def _claim_contention(self, detector: ContentionDetector) -> None:
        """Claim the slow periods for which the detector's contention is confirmed as the cause."""
        if detector.harmless_reason or not detector.is_contended.any():
            return
        is_present = detector.is_presumed_contended & self._claims.is_unclaimed
        is_slow = self._anomalies.decode.mark_slow(is_present)
        if detector.can_hurt_prefill_alone:
            is_slow |= self._anomalies.prefill.mark_slow(is_present)
        other_detectors = [other for other in self._time_loss_detectors if other is not detector]
        has_other_contention = np.any([other.is_contended for other in other_detectors], axis=0)

        # While the contention lasts, a window that is not slow does not end the period.
        for slow_period in self._claims.find_periods(
            is_slow, self._claims.is_unevaluated | is_present, is_present
        ):
            contended_windows = slow_period.windows & detector.is_contended
            candidates = detector.rank_culprits(contended_windows)
            for run in split_at_handovers(slow_period.run, contended_windows, candidates):
                period = self._claims.make_period(run, is_present)
                is_otherwise_unexplained = self._claims.is_unclaimed & ~has_other_contention
                if evidence := confirm_cause(period, detector, slow_period.run, is_otherwise_unexplained):
                    start_window, end_window = _estimate_contention_edges(period, detector)
                    self._claims.claim(
                        Attribution(period, evidence, start_window, end_window, contention_detector=detector)
                    )

    def _explain_remaining_slowdown(self, period: CandidatePeriod) -> CauseEvidence | None:
        """Explain a slowdown that no detector claimed, or return None if the traffic may explain it."""
        if period.basis != "tpot" or not period.is_slow or period.is_mostly_explained_by_load:
            return None
        if any(detector.can_explain_slowdown(period) for detector in self._traffic_detectors):
            return None
        if evidence := self._segment_detectors.get(CpuNeighborDetector).describe_unattributed_wait(period):
            return evidence
        busy_host = self._segment_detectors.get(BusyHostCheck)
        if evidence := busy_host.describe_pressure(period) or busy_host.explain(period):
            return evidence
        if self._is_node_ruled_out(period):
            return self._siblings.explain(period) or UNEXPLAINED_EVIDENCE
        return UNEXPLAINED_EVIDENCE

    def _is_node_ruled_out(self, period: CandidatePeriod) -> bool:
        """Whether the node was observed and showed nothing, so that the cause may lie outside it."""
        windows = period.windows
        was_observed = was_node_observed(period, self._segment_detectors)
        # Contention that has only just begun cannot be confirmed yet, but it is not ruled out either.
        had_contention = any(detector.was_present(windows) for detector in self._time_loss_detectors)
        # If prefill suffered far more than decode, a prefix cache that nobody reports on may have stopped
        # hitting.
        is_prefill_far_worse = period.prefill_slowdown.value > period.decode_slowdown.value**2
        may_miss_cache = is_prefill_far_worse and np.isnan(self._demand.cache_miss_ratio.average(windows))
        return bool(was_observed and not had_contention and not may_miss_cache)

    def _to_attribution(self, outage: DetectedOutage) -> Attribution:
        period = self._claims.make_period(slice(int(outage.start_window), math.ceil(outage.end_window)))
        return Attribution(period, outage.evidence, outage.start_window, outage.end_window, is_outage=True)


def _estimate_contention_edges(period: CandidatePeriod, detector: ContentionDetector) -> tuple[float, float]:
    """Return the start and end of the contention, to a fraction of a window.

    A window that was contended for only part of its length shows only that part of the full level.
    """
    run = period.run
    excess = detector.level - detector.baseline
    full_excess = find_quantile(excess[period.windows & detector.is_contended])
    first_share, last_share = np.nan_to_num(excess[[run.start, run.stop - 1]] / full_excess, nan=1).clip(0, 1)
    return run.start + 1 - first_share, run.stop - 1 + last_share

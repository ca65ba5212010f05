"""Attributes the periods with high latency in which no fault was found. The traffic may be the reason."""

from collections.abc import Sequence

import numpy as np

from tailgauge.analysis.diagnosis.baseline.bursts import MAX_BURST_WINDOWS
from tailgauge.analysis.diagnosis.causes.detector import CauseEvidence
from tailgauge.analysis.diagnosis.causes.traffic import TrafficDetector
from tailgauge.analysis.diagnosis.detection.anomalies import WindowAnomalies
from tailgauge.analysis.diagnosis.detection.backlog import BACKLOG_GAP_WINDOWS, mark_backlog
from tailgauge.analysis.diagnosis.detection.demand import ReplicaDemand
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.detection.runs import (
    MIN_INCIDENT_WINDOWS,
    find_flagged_runs,
    find_unbroken_runs,
    mark_runs,
)
from tailgauge.analysis.diagnosis.incidents.claims import UNEXPLAINED_EVIDENCE, Attribution, WindowClaims
from tailgauge.analysis.diagnosis.replica.segment_data import SegmentData
from tailgauge.model.arrays import Mask
from tailgauge.model.diagnosis.causes import Cause

# With no contention to point to, a slowdown of prefill alone must be this large to be an incident.
_MIN_PREFILL_ONLY_SLOWDOWN = 1.5
# Periods with the same cause in the traffic are one incident if they are at most this far apart (a minute).
_MAX_MERGED_GAP_WINDOWS = 12
# With this many requests waiting on average, even a backlog of a few seconds is more than chance.
_MIN_SHORT_BACKLOG_REQUESTS = 8
# A replica at three quarters of its capacity takes this many times an outage's length to catch up.
_MAX_DRAIN_FACTOR = 3


class HighLatencyAttributor:
    """Claims what is left of a segment's flagged windows once every fault has had its turn."""

    def __init__(
        self,
        data: SegmentData,
        claims: WindowClaims,
        anomalies: WindowAnomalies,
        demand: ReplicaDemand,
        traffic_detectors: Sequence[TrafficDetector],
    ) -> None:
        self._claims = claims
        self._anomalies = anomalies
        self._demand = demand
        self._windows_per_sample = data.window_traffic.windows_per_sample
        self._is_backlogged = mark_backlog(data)
        self._detectors_by_cause = {detector.cause: detector for detector in traffic_detectors}

    def attribute(self) -> None:
        """Claim the changes in the requests, then the surges of demand, and then whatever else stands out."""
        anomalies = self._anomalies
        self._dismiss_backlogs_of_outages()
        for detector in self._detectors_by_cause.values():
            self._claim_changes(detector)
        self._claim_demand_surges()
        self._claims.claim_periods(
            anomalies.prefill.mark_slow(self._claims.is_unclaimed), self._explain_slow_prefill
        )
        self._claims.claim_periods(anomalies.is_raised, self._explain_high_latency)
        # A long, mildly raised period can be no incident as a whole, and yet contain a sharp one.
        self._claims.claim_periods(anomalies.is_far_above, self._explain_high_latency)
        self._claim_short_backlogs()
        self._dismiss_usual_bursts()
        self._merge_nearby_periods()

    def _dismiss_backlogs_of_outages(self) -> None:
        """Set aside the high latency after each outage, if it is short enough to be the work that piled up.

        A hung engine counts nothing, so without spans those requests seem to arrive only as it recovers.
        """
        gap_windows = BACKLOG_GAP_WINDOWS + 2 * self._windows_per_sample
        is_high = (self._is_backlogged | self._anomalies.is_far_above) & self._claims.is_unclaimed
        high_runs = find_unbroken_runs(is_high)
        for outage in [claimed for claimed in self._claims.attributions if claimed.is_outage]:
            start = outage.period.run.stop
            max_windows = _MAX_DRAIN_FACTOR * (outage.end_window - outage.start_window + gap_windows)
            for run in high_runs:
                if 0 <= run.start - start <= gap_windows and run.stop - run.start <= max_windows:
                    period = self._claims.make_period(slice(start, run.stop))
                    if period.is_counted:
                        backlog = Attribution(period, UNEXPLAINED_EVIDENCE, start, run.stop)
                        self._claims.claim(backlog)
                        self._claims.dismiss(backlog)

    def _claim_changes(self, detector: TrafficDetector) -> None:
        """Claim the periods in which the requests were different and latency rose, each with its backlog."""
        is_unclaimed = self._claims.is_unclaimed
        for run in detector.find_changes(self._demand):
            for part in find_unbroken_runs(mark_runs([run], len(is_unclaimed)) & is_unclaimed):
                period = self._claims.make_period(part)
                is_long_enough = part.stop - part.start >= MIN_INCIDENT_WINDOWS
                if not (is_long_enough and period.has_enough_traffic and period.is_noticeable):
                    continue
                # If the change also filled the KV cache, the change is still the cause.
                if evidence := detector.explain(period):
                    is_backlog = (self._is_backlogged & is_unclaimed)[part.stop :]
                    stop = part.stop + int(np.append(is_backlog, False).argmin())
                    self._claims.claim(
                        Attribution(
                            self._claims.make_period(slice(part.start, stop)), evidence, part.start, stop
                        )
                    )

    def _claim_short_backlogs(self) -> None:
        """Claim the queues that many requests waited in, but that drained too soon to flag enough windows."""
        for run in find_unbroken_runs(self._is_backlogged & self._claims.is_unclaimed):
            backlog = self._claims.make_period(run)
            if backlog.waiting_requests < _MIN_SHORT_BACKLOG_REQUESTS or not backlog.is_far_above_baseline:
                continue
            start = max(min(backlog.run_since_arrivals.start, run.stop - MIN_INCIDENT_WINDOWS), 0)
            # A queue that began in or just after another incident belongs to that one.
            if not self._claims.is_unclaimed[max(start - BACKLOG_GAP_WINDOWS, 0) : run.stop].all():
                continue
            period = self._claims.make_period(slice(start, run.stop))
            if period.has_more_arrivals and (evidence := self._explain_by_traffic(period)):
                self._claims.claim(Attribution(period, evidence, backlog.run_since_arrivals.start, run.stop))

    def _dismiss_usual_bursts(self) -> None:
        for attribution in list(self._claims.attributions):
            detector = self._detectors_by_cause.get(attribution.evidence.cause)
            if detector and detector.is_usual(attribution.period):
                self._claims.dismiss(attribution)

    def _merge_nearby_periods(self) -> None:
        """Join the periods that have the same cause in the traffic, and follow each other closely."""
        previous = None
        for attribution in sorted(self._claims.attributions, key=lambda claimed: claimed.start_window):
            if previous and (joined := self._join(previous, attribution)):
                self._claims.withdraw([previous, attribution])
                self._claims.claim(joined)
                previous = joined
            else:
                previous = attribution

    def _join(self, first: Attribution, second: Attribution) -> Attribution | None:
        detector = self._detectors_by_cause.get(first.evidence.cause)
        is_near = second.start_window - first.end_window <= _MAX_MERGED_GAP_WINDOWS
        if not detector or second.evidence.cause is not detector.cause or not is_near:
            return None
        run = slice(first.period.run.start, second.period.run.stop)
        # The figures leave out the calm between the two.
        period = self._claims.make_period(run, first.period.windows | second.period.windows)
        return Attribution(period, detector.explain(period) or first.evidence, run.start, run.stop)

    def _claim_demand_surges(self) -> None:
        """Claim the periods in which demand surged and latency rose noticeably, even if not far."""
        demand = self._demand
        signals = (*demand.arrival_rates, *demand.work_rates, demand.cache_miss_ratio, demand.preemption_rate)
        is_surging: Mask = np.any([signal.is_surging for signal in signals], axis=0)
        is_flagged = (
            is_surging | self._anomalies.is_raised | self._anomalies.is_slow
        ) & self._claims.is_unclaimed
        is_undecided = self._claims.is_unevaluated & self._claims.is_unclaimed
        for run in find_flagged_runs(is_flagged, is_undecided, windows_per_sample=self._windows_per_sample):
            surge_offsets = np.flatnonzero(is_surging[run] & self._claims.is_unclaimed[run])
            if len(surge_offsets) < MIN_INCIDENT_WINDOWS:
                continue
            # The period begins with the surge, and lasts until the backlog is gone.
            start = run.start + int(surge_offsets[0])
            for part in find_unbroken_runs(self._claims.is_unclaimed[start : run.stop]):
                period = self._claims.make_period(slice(start + part.start, start + part.stop))
                if is_surging[period.run].sum() < MIN_INCIDENT_WINDOWS or self._is_backlog(period):
                    continue
                if period.is_counted and not period.has_enough_traffic:
                    continue
                evidence = self._explain_by_traffic(period) if period.is_noticeable else None
                if evidence and not _is_daily_cycle(period, evidence):
                    self._claims.claim(Attribution(period, evidence, period.run.start, period.run.stop))

    def _explain_slow_prefill(self, period: CandidatePeriod) -> CauseEvidence | None:
        if not period.prefill_slowdown.clearly_exceeds(_MIN_PREFILL_ONLY_SLOWDOWN):
            return None
        return self._explain_high_latency(period)

    def _explain_high_latency(self, period: CandidatePeriod) -> CauseEvidence | None:
        # Random arrivals bunch up now and then. That is no incident unless the whole period stands out.
        if not period.is_far_above_baseline or self._is_backlog(period):
            return None
        return self._explain_by_traffic(period) or UNEXPLAINED_EVIDENCE

    def _explain_by_traffic(self, period: CandidatePeriod) -> CauseEvidence | None:
        """Return the evidence of the most specific change in traffic, if there was any."""
        for detector in self._detectors_by_cause.values():
            if evidence := detector.explain(period):
                return evidence
        return None

    def _is_backlog(self, period: CandidatePeriod) -> bool:
        """Whether the period is an incident's backlog: it follows one, and arrivals did not surge."""
        just_before = slice(max(period.run.start - BACKLOG_GAP_WINDOWS, 0), period.run.start)
        follows_incident = not self._claims.is_unclaimed[just_before].all()
        return follows_incident and not any(
            rate.is_surging[period.run].any() for rate in self._demand.arrival_rates
        )


def _is_daily_cycle(period: CandidatePeriod, evidence: CauseEvidence) -> bool:
    """Whether this is only traffic that stays up and costs little, which is no incident."""
    is_lasting = period.run.stop - period.run.start > MAX_BURST_WINDOWS
    return evidence.cause is Cause.OWN_LOAD and is_lasting and not period.is_far_above_baseline

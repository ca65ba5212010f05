"""The entry point of diagnosis. It takes one replica's data, and gives its baselines, windows and incidents.

`tailgauge analyze` and the collector both use it in the same way:

    analyzer = ReplicaAnalyzer(replica, node, requests, node_series, stored_baselines)
    analyzer.learn()
    diagnosis = analyzer.diagnose()
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tailgauge.analysis.diagnosis.baseline.bursts import record_burst_delays
from tailgauge.analysis.diagnosis.baseline.comparison import (
    borrow_sibling_baseline,
    evaluate_redeploy,
    select_comparable_siblings,
)
from tailgauge.analysis.diagnosis.baseline.history import BaselineHistory, borrow_node_levels
from tailgauge.analysis.diagnosis.baseline.learner import BaselineLearner
from tailgauge.analysis.diagnosis.detection.backlog import mark_backlog
from tailgauge.analysis.diagnosis.detection.runs import mark_runs
from tailgauge.analysis.diagnosis.incidents.counted_failures import CountedOutcomes
from tailgauge.analysis.diagnosis.incidents.downtime import find_downtime
from tailgauge.analysis.diagnosis.incidents.final_incidents import NO_FINAL_INCIDENTS, FinalIncidents
from tailgauge.analysis.diagnosis.incidents.request_failures import find_source_failures
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries
from tailgauge.analysis.diagnosis.replica.segment_data import SegmentData
from tailgauge.analysis.diagnosis.replica.segments import find_segments
from tailgauge.analysis.diagnosis.segment_diagnosis import SegmentDiagnosis
from tailgauge.model.arrays import Mask
from tailgauge.model.correlation.views import DiagnosisDepth
from tailgauge.model.diagnosis.baselines import Baseline
from tailgauge.model.diagnosis.bundles import SiblingReplica
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Finding
from tailgauge.model.diagnosis.windows import WINDOW_COLUMNS, WINDOW_SECONDS
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.requests import REQUEST_COLUMNS, GapSpan, RequestSet
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import TimeRange

_MIN_SETTLED_SECONDS = 300
# With these causes the requests were different, so their delay says nothing about the usual bursts.
_REQUEST_CHANGE_CAUSES = (Cause.LONG_PREFILL, Cause.CACHE_MISSES)


def is_settled(baseline: Baseline) -> bool:
    """Whether the baseline has five clean minutes. Until then it is relearned as data arrives."""
    return baseline.clean_seconds >= _MIN_SETTLED_SECONDS


def make_no_requests() -> pd.DataFrame:
    """Return the requests of a replica that has no spans, in the form that `ReplicaAnalyzer` takes."""
    frame = pd.DataFrame({name: np.zeros(0, dtype) for name, dtype in REQUEST_COLUMNS.items()})
    return RequestSet(frame, {}, {}).to_named_frame()


@dataclass(frozen=True)
class ReplicaDiagnosis:
    """The result of analyzing one replica."""

    windows: pd.DataFrame  # With `start_unix_us` and the `WINDOW_COLUMNS`.
    findings: list[Finding]
    evaluated_ranges: list[TimeRange]  # Where there was data, and a baseline to compare it with.


class ReplicaAnalyzer:
    """Learns one replica's baselines from its data, and diagnoses that data with them.

    `requests` are all of the replica's requests in some range, with the columns `model`, `tenant` and
    `failure`. `node_series` are all series of its nodes for that range. `is_current` is false if another
    replica has replaced this one. `depth` is less than full if a source nearer to the engine sees the same
    requests. `gap_spans` are the replica's for the same range. If it spans several nodes, `node` is the head,
    and `worker_nodes` is the result of `find_worker_nodes`.

    `metrics_range` is the replica's entry in the result of `divide_engine_time`. In that range it is
    diagnosed from its engine's metrics wherever it has no spans. `requests` may be `make_no_requests()`.
    """

    def __init__(
        self,
        replica: Replica,
        node: str | None,
        requests: pd.DataFrame,
        node_series: Sequence[Series],
        stored_baselines: Sequence[Baseline] = (),
        is_current: bool = True,
        depth: DiagnosisDepth = DiagnosisDepth.FULL,
        gap_spans: Sequence[GapSpan] = (),
        worker_nodes: Mapping[str, TimeRange] | None = None,
        metrics_range: TimeRange | None = None,
    ) -> None:
        self.replica = replica
        self.node = node
        self.worker_nodes = dict(worker_nodes or {})
        self.depth = depth
        self.gap_spans = sorted(gap_spans, key=lambda span: span.end_unix_us)
        self.stored_baselines = stored_baselines
        self.baselines = BaselineHistory(stored_baselines)
        self._requests = requests.sort_values(["end_unix_us", "span_key"], ignore_index=True)
        resets_us = [baseline.since_unix_us for baseline in stored_baselines if baseline.from_reset]
        # Only the head shows a restart. A worker's series also come and go with the agent on its node.
        head_series = ReplicaSeries(replica, node_series, self.worker_nodes).restrict_to(None)
        segments = find_segments(self._requests, head_series, resets_us, is_current, metrics_range)
        self._downtime = [
            finding
            for finding in find_downtime(head_series, node)
            if metrics_range and depth is DiagnosisDepth.FULL and finding.time_range.overlaps(metrics_range)
        ]
        # Each segment's data, in order, with the key of its baseline in `baselines`.
        self.segments: dict[SegmentData, int] = {}
        for segment in segments:
            data = SegmentData(replica, segment, node_series, self.gap_spans, self.worker_nodes)
            self.segments[data] = self.baselines.assign_segment(segment)

    def learn(self, stored_findings: Sequence[Finding] = (), siblings: Sequence[SiblingReplica] = ()) -> None:
        """Update `baselines` from the data. The times of the stored incidents are not learned."""
        for data, key in self.segments.items():
            baseline = self.baselines[key]
            is_already_learned = (
                is_settled(baseline) and data.segment.time_range.end_us < baseline.learned_until_unix_us
            )
            if baseline.is_learning or not (baseline.pinned or is_already_learned):
                predecessor = self.baselines.get_predecessor(baseline)
                self.baselines[key] = _learn_baseline(data, baseline, predecessor, stored_findings)
        self.compare_redeploys(siblings)

    def compare_redeploys(self, siblings: Sequence[SiblingReplica]) -> None:
        """Set `redeploy` on each baseline in use, by comparing it with the baseline that it replaced."""
        if self.depth is not DiagnosisDepth.FULL:
            return
        siblings = select_comparable_siblings(self.replica, siblings)
        settled_keys = {baseline.since_unix_us for baseline in self.stored_baselines if is_settled(baseline)}
        for baseline in self.list_baselines_in_use():
            # Once stored with a settled baseline, the comparison is final. A later slowdown is no part of the
            # redeploy, and the replica that ran before may be out of sight by then.
            if baseline.redeploy and is_settled(baseline) and baseline.since_unix_us in settled_keys:
                continue
            redeploy = evaluate_redeploy(self.replica, baseline, list(self.baselines.values()), siblings)
            self.baselines[baseline.since_unix_us] = baseline.model_copy(update={"redeploy": redeploy})

    def list_baselines_in_use(self) -> list[Baseline]:
        """Return the baselines that the segments belong to, each once."""
        return [self.baselines[key] for key in dict.fromkeys(self.segments.values())]

    def select_baseline(self, data: SegmentData, siblings: Sequence[SiblingReplica] = ()) -> Baseline:
        """Return the baseline to evaluate a segment by.

        It may be borrowed from a predecessor or a sibling.
        """
        baseline = self.baselines[self.segments[data]]
        predecessor = self.baselines.get_predecessor(baseline)
        if predecessor and not baseline.setup.differs_from(predecessor.setup):
            # The engine restarted, perhaps unchanged. The old baseline serves until the new one is learned.
            return predecessor if baseline.is_learning else baseline
        siblings = select_comparable_siblings(self.replica, siblings)
        return borrow_sibling_baseline(baseline, data.segment.time_range, siblings) or baseline

    def diagnose_segment(
        self,
        data: SegmentData,
        siblings: Sequence[SiblingReplica] = (),
        final_incidents: FinalIncidents = NO_FINAL_INCIDENTS,
    ) -> SegmentDiagnosis:
        windows_on_other_nodes = [
            sibling.windows
            for sibling in select_comparable_siblings(self.replica, siblings)
            if sibling.node and self.node and sibling.node not in (self.node, *self.worker_nodes)
            if not sibling.windows.empty
        ]
        learner = BaselineLearner.from_baseline(self.select_baseline(data, siblings), data.grid.size)
        return SegmentDiagnosis(data, learner, windows_on_other_nodes, final_incidents)

    def diagnose(
        self, siblings: Sequence[SiblingReplica] = (), final_incidents: FinalIncidents = NO_FINAL_INCIDENTS
    ) -> ReplicaDiagnosis:
        """Diagnose all segments. This does not change the baselines."""
        diagnoses = [self.diagnose_segment(data, siblings, final_incidents) for data in self.segments]
        findings = []
        for diagnosis in diagnoses:
            for finding in diagnosis.list_findings(self.node):
                if self.depth is DiagnosisDepth.FULL or finding.incident.cause is Cause.RATE_LIMITED:
                    # An incident cannot outlast its segment, so only the last segment can have an open one.
                    findings.append(finding if diagnosis is diagnoses[-1] else finding.to_closed())
        findings += [
            outage.finding for outage in find_source_failures({self.replica: self._requests}, self.node)
        ]
        findings += self.find_counted_failures()
        outages = [found.time_range for found in findings if found.incident.cause.traits.is_outage]
        findings += [down for down in self._downtime if not any(map(down.time_range.overlaps, outages))]

        frames = [diagnosis.windows for diagnosis in diagnoses if self.depth is DiagnosisDepth.FULL]
        # Two segments can share the window in which one ends and the other begins.
        windows = pd.concat(frames or [_make_empty_windows()]).drop_duplicates(
            "start_unix_us", ignore_index=True
        )
        evaluated_ranges = [
            diagnosis.data.segment.time_range
            for diagnosis in diagnoses
            if not diagnosis.anomalies.is_learning
        ]
        return ReplicaDiagnosis(windows, findings, evaluated_ranges)

    def find_counted_failures(self) -> list[Finding]:
        """Return the incidents of failed requests that the engine's counters show where no spans came."""
        findings = []
        for number, data in enumerate(self.segments, 1):
            for finding in CountedOutcomes(data).find_incidents(self.node):
                findings.append(finding if number == len(self.segments) else finding.to_closed())
        return findings


def _make_empty_windows() -> pd.DataFrame:
    return pd.DataFrame({"start_unix_us": np.zeros(0, np.int64)} | dict.fromkeys(WINDOW_COLUMNS, np.zeros(0)))


def _learn_baseline(
    data: SegmentData, baseline: Baseline, predecessor: Baseline | None, stored_findings: Sequence[Finding]
) -> Baseline:
    """Return the baseline, updated from one segment.

    This takes two passes. The first diagnoses the segment with what is known so far. The second learns from
    the windows in which the first found nothing.
    """
    is_newly_restarted = False
    if predecessor and baseline.is_learning:
        is_newly_restarted = True
        baseline = borrow_node_levels(baseline, predecessor)
    # A long backlog can fill most of the data, and its wait must not become the usual TTFT.
    is_flowing = ~mark_backlog(data)
    # The first pass knows no usual bursts. So it finds them all, and the levels are those between bursts.
    without_bursts = baseline.model_copy(update={"burst_delays": {}})
    first_pass = SegmentDiagnosis(data, BaselineLearner(without_bursts, np.ones_like(is_flowing), is_flowing))
    is_healthy, is_typical = _mark_learnable_windows(first_pass, stored_findings, is_newly_restarted)
    is_established = is_settled(baseline) and not baseline.is_learning
    if not is_established and (is_typical & data.is_busy).sum() < (is_healthy & ~is_typical).sum():
        # Most of the traffic looks like a burst. So it was the first few requests that were the exception.
        is_typical = is_healthy

    learner = BaselineLearner(baseline, is_healthy, is_typical & is_flowing, relearn=True)
    anomalies = SegmentDiagnosis(data, learner).anomalies
    is_clean = anomalies.is_clean & is_healthy
    changed_runs = [
        attribution.period.run
        for attribution in first_pass.attributions
        if attribution.evidence.cause in _REQUEST_CHANGE_CAUSES
    ]
    has_other_cause = ~is_healthy | mark_runs(changed_runs, data.grid.size)
    is_new = ~data.grid.mark_ranges([TimeRange(0, baseline.learned_until_unix_us)])
    # Windows that were learned before are not counted twice, but late data may have made more of them clean.
    clean_seconds = max(
        baseline.clean_seconds + (is_clean & is_new).sum() * WINDOW_SECONDS, is_clean.sum() * WINDOW_SECONDS
    )
    return baseline.model_copy(
        update={
            "levels": learner.levels,
            "curves": learner.curves,
            "burst_delays": record_burst_delays(baseline.burst_delays, data, anomalies, has_other_cause),
            "clean_seconds": int(clean_seconds),
            "learned_until_unix_us": max(data.segment.time_range.end_us, baseline.learned_until_unix_us),
        }
    )


def _mark_learnable_windows(
    first_pass: SegmentDiagnosis, stored_findings: Sequence[Finding], is_newly_restarted: bool
) -> tuple[Mask, Mask]:
    """Mark the windows in which the replica was healthy, and those with typical traffic as well."""
    grid = first_pass.data.grid
    incidents = [
        (attribution.evidence.cause, grid.to_time_range(attribution.period.run))
        for attribution in first_pass.attributions
    ]
    data_end_us = first_pass.data.segment.time_range.end_us
    for stored in stored_findings:
        if not stored.incident.cause.traits.follows_traffic:
            # The first pass can miss a small cost that still goes on, which would then become the baseline.
            may_go_on = stored.incident.end is None and stored.incident.is_minor
            end_us = max(stored.time_range.end_us, data_end_us) if may_go_on else stored.time_range.end_us
            incidents.append((stored.incident.cause, TimeRange(stored.time_range.start_us, end_us)))
    fault_ranges = []
    traffic_ranges = []
    for cause, time_range in incidents:
        # Just after a restart, an unexplained slowdown may simply be the speed of the new setup.
        if cause.traits.is_independent or (is_newly_restarted and cause is Cause.UNEXPLAINED):
            continue
        if cause.traits.follows_traffic:
            traffic_ranges.append(time_range)
        else:
            fault_ranges.append(time_range)
    is_healthy = ~grid.mark_ranges(fault_ranges)
    if is_newly_restarted:
        # A neighbor that is there from the restart on makes no incident yet, and must still not be learned.
        is_healthy &= ~first_pass.is_disturbed
    return is_healthy, is_healthy & ~grid.mark_ranges(traffic_ranges)

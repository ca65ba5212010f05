"""Runs the whole analysis on a recording: requests and samples that are all in memory, as read from files.

`tailgauge analyze` and `tailgauge explain` use this. The collector runs the same analyzers on stored data.
"""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import pandas as pd

from tailgauge.analysis.correlation.tap_gaps import add_tap_gaps, list_taps_in_front, match_tap_gaps
from tailgauge.analysis.diagnosis.analyzer import ReplicaAnalyzer, ReplicaDiagnosis, make_no_requests
from tailgauge.analysis.diagnosis.baseline.rollouts import find_rollouts, list_engine_records
from tailgauge.analysis.diagnosis.incidents.groups import group_incidents
from tailgauge.analysis.diagnosis.incidents.request_failures import ReplicaFinding, find_deployment_failures
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries, infer_node, is_current_replica
from tailgauge.analysis.diagnosis.replica.ownership import divide_engine_time, find_unplaced_times
from tailgauge.analysis.diagnosis.replica.worker_nodes import find_worker_nodes
from tailgauge.analysis.diagnosis.screening.analyzer import (
    ScreenedAnalyzer,
    measure_scraped_time_us,
    select_windows,
    should_screen,
)
from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic, split_by_deployment
from tailgauge.analysis.latency.recorded_engines import find_recorded_engines
from tailgauge.analysis.latency.request_explanation import (
    explain_requests,
    has_only_wrapper_spans,
    merge_request_views,
    select_requests_by_id,
)
from tailgauge.analysis.latency.summary import summarize_deployment
from tailgauge.analysis.latency.tail_split import compute_tail_splits
from tailgauge.model.correlation.views import DiagnosisDepth, choose_diagnosis_depth
from tailgauge.model.diagnosis.bundles import BundleManifest, SiblingReplica
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.diagnosis.windows import COVERAGE_COLUMNS, WINDOW_SECONDS
from tailgauge.model.latency.explanations import RequestExplanations
from tailgauge.model.latency.summary import DeploymentSummary, DiagnosisCoverage, FleetSummary
from tailgauge.model.slo.objectives import TAIL_RATIO_LIMIT
from tailgauge.model.telemetry.replicas import Replica, make_engine_replica
from tailgauge.model.telemetry.requests import GapSpan, RequestSet
from tailgauge.model.telemetry.samples import Series, SeriesExtent
from tailgauge.model.telemetry.skips import Skip
from tailgauge.model.times import PLAUSIBLE_TIMES, TimeRange


@dataclass
class DiagnosedReplica:
    """One replica of a recording, with its requests and what the diagnosis found."""

    analyzer: ReplicaAnalyzer
    requests: pd.DataFrame
    diagnosis: ReplicaDiagnosis
    siblings: list[SiblingReplica] = field(default_factory=list)  # The replicas that it was compared with.


class RecordingObserver(Protocol):
    """Is shown the details behind a summary, which are too large to keep."""

    def add_replica(self, diagnosed: DiagnosedReplica) -> None:
        """Is called once for each replica, with its final findings."""

    def add_deployment(self, traffic: DeploymentTraffic, summary: DeploymentSummary) -> None:
        """Is called once for each deployment, after its replicas."""


def analyze_recording(
    requests: RequestSet,
    series: Sequence[Series],
    skips: Sequence[Skip],
    manifest: BundleManifest | None = None,
    ratio_limit: float = TAIL_RATIO_LIMIT,
    observer: RecordingObserver | None = None,
) -> FleetSummary:
    """Returns each deployment's percentiles and tail-ratio verdict, and all incidents and redeploys.

    `manifest` is given if the recording is an evidence bundle. `ratio_limit` is the limit on P99 over P50.
    """
    engines = find_recorded_engines(requests, series)
    if manifest:  # A bundle has all series of its node, and is about only one replica.
        engines = [
            engine for engine in engines if requests.frame.empty and engine.replica == manifest.replica
        ]
    all_traffic = list(split_by_deployment(requests, ratio_limit, engines))
    del engines  # Their sums by minute are large, and the diagnosis can reuse that memory.
    replicas_by_deployment = dict(diagnose_recording(requests, series, manifest))
    all_replicas = [diagnosed for replicas in replicas_by_deployment.values() for diagnosed in replicas]
    if observer:
        for diagnosed in all_replicas:
            observer.add_replica(diagnosed)
    deployments = []
    for traffic in all_traffic:
        deployments.append(_summarize_with_diagnosis(traffic, replicas_by_deployment.get(traffic.name, [])))
        if observer:
            observer.add_deployment(traffic, deployments[-1])

    redeploys = [
        baseline.redeploy
        for diagnosed in all_replicas
        for baseline in diagnosed.analyzer.baselines.values()
        if baseline.redeploy
    ]
    return FleetSummary(
        deployments=deployments,
        incidents=_collect_incidents(all_replicas),
        redeploys=sorted(redeploys, key=lambda redeploy: redeploy.at),
        rollouts=find_rollouts(list_engine_records(series), redeploys),
        skipped=Counter(skip.reason for skip in skips),
    )


def explain_recorded_request(
    request_or_trace_id: str,
    requests: RequestSet,
    series: Sequence[Series],
    manifest: BundleManifest | None = None,
) -> RequestExplanations:
    """Says where the time went for each request with this id. The result is empty if there is none."""
    if select_requests_by_id(requests.frame, request_or_trace_id).empty:
        return RequestExplanations(requests=[])
    all_replicas = []
    for _, replicas in diagnose_recording(requests, series, manifest, include_synthetic=True):
        all_replicas += replicas
    incidents = _collect_incidents(all_replicas)

    explanations = []
    for diagnosed in all_replicas:
        if has_only_wrapper_spans(diagnosed.analyzer):
            continue
        replica = diagnosed.analyzer.replica
        replica_incidents = [
            incident
            for incident in incidents
            if incident.deployment == replica.deployment and incident.replica == replica.label
        ]
        rows = select_requests_by_id(diagnosed.requests, request_or_trace_id)
        for explained in explain_requests(diagnosed.analyzer, diagnosed.siblings, rows, replica_incidents):
            explanations.append(explained.explanation)
    return RequestExplanations(requests=merge_request_views(explanations))


def diagnose_recording(
    requests: RequestSet,
    series: Sequence[Series],
    manifest: BundleManifest | None = None,
    include_synthetic: bool = False,
) -> Iterator[tuple[str, list[DiagnosedReplica]]]:
    """Yields each deployment's name and its diagnosed replicas, in the order of the names.

    Traffic such as a benchmark's or a canary's is normally not diagnosed. `include_synthetic` adds it, so
    that its requests can be explained too.
    """
    rows_by_deployment: dict[str, dict[Replica, pd.DataFrame]] = {}
    for _, rows in requests.to_named_frame().groupby("replica_id"):
        replica = requests.replicas[rows["replica_id"].iloc[0]]
        if replica.is_diagnosed or (include_synthetic and not replica.is_joined):
            rows_by_deployment.setdefault(replica.deployment, {})[replica] = rows
    span_lifetimes = {
        replica: _find_lifetime(rows)
        for rows_by_replica in rows_by_deployment.values()
        for replica, rows in rows_by_replica.items()
    }
    engine_replicas = dict.fromkeys(
        make_engine_replica(engine.key.node, engine.labels)
        for engine in series
        if engine.key.scope == "engine" and "deployment" in engine.labels and len(engine.samples)
    )
    metrics_ranges = divide_engine_time(engine_replicas, span_lifetimes, spans_take_over=True)
    # A file may also hold the time before spans that name no node, so only their own time is left out.
    traced_times = {} if manifest else find_unplaced_times(engine_replicas, span_lifetimes)
    metrics_ranges |= dict.fromkeys(traced_times, PLAUSIBLE_TIMES)
    if manifest:  # A bundle has all series of its node, and is about only one replica.
        metrics_ranges = {manifest.replica: PLAUSIBLE_TIMES}
    for replica in metrics_ranges:
        rows_by_deployment.setdefault(replica.deployment, {}).setdefault(replica, make_no_requests())
    gap_spans_by_replica: dict[int, list[GapSpan]] = {}
    for span in requests.gap_spans:
        gap_spans_by_replica.setdefault(span.replica_id, []).append(span)
    series_by_node: dict[str | None, list[Series]] = {}
    for node_series in series:
        series_by_node.setdefault(node_series.key.node, []).append(node_series)

    for deployment, rows_by_replica in sorted(rows_by_deployment.items()):
        rows_by_replica |= _borrow_tap_gaps(rows_by_replica, gap_spans_by_replica)
        replicas = _diagnose_separately(
            rows_by_replica,
            gap_spans_by_replica,
            series,
            series_by_node,
            manifest,
            metrics_ranges,
            traced_times,
        )
        _diagnose_with_siblings(replicas)
        _merge_failure_incidents(replicas)
        yield deployment, replicas


def _find_lifetime(rows: pd.DataFrame) -> TimeRange:
    return TimeRange(int(rows["end_unix_us"].min()), int(rows["end_unix_us"].max()))


def _borrow_tap_gaps(
    rows_by_replica: Mapping[Replica, pd.DataFrame], ids_with_gap_spans: Container[int]
) -> dict[Replica, pd.DataFrame]:
    """Returns the requests of a deployment's replicas that need a tap's gaps, with those gaps."""
    rows_by_replica = {replica: rows for replica, rows in rows_by_replica.items() if len(rows)}
    taps_by_replica = {replica: list_taps_in_front(replica, rows_by_replica) for replica in rows_by_replica}
    behind_taps = [replica for replica, taps in taps_by_replica.items() if taps]
    borrowers = [replica for replica in behind_taps if replica.id not in ids_with_gap_spans]
    if not borrowers:
        return {}
    gaps = match_tap_gaps(
        pd.concat([rows_by_replica[replica] for replica in behind_taps]),
        pd.concat([rows_by_replica[tap] for tap in taps_by_replica[borrowers[0]]]),
    )
    return {replica: add_tap_gaps(rows_by_replica[replica], gaps) for replica in borrowers}


def _diagnose_separately(
    rows_by_replica: Mapping[Replica, pd.DataFrame],
    gap_spans_by_replica: Mapping[int, list[GapSpan]],
    series: Sequence[Series],
    series_by_node: Mapping[str | None, list[Series]],
    manifest: BundleManifest | None,
    metrics_ranges: Mapping[Replica, TimeRange],
    traced_times: Mapping[Replica, TimeRange],
) -> list[DiagnosedReplica]:
    """Learns the baseline of each replica of one deployment, and diagnoses the replica against it."""
    lifetimes = {replica: _find_lifetime(rows) for replica, rows in rows_by_replica.items() if len(rows)}
    last_seen_us = {replica: lifetime.end_us for replica, lifetime in lifetimes.items()}
    total_scraped_us = measure_scraped_time_us(series)
    extents_by_name = _index_extents_by_name(series, next(iter(rows_by_replica)).deployment)
    replicas = []
    for replica, rows in rows_by_replica.items():
        metrics_range = metrics_ranges.get(replica)
        depth = choose_diagnosis_depth(replica, lifetimes if metrics_range else rows_by_replica)
        node = None
        if depth is DiagnosisDepth.FULL:
            node = infer_node(replica, ((candidate.key.node, candidate.labels) for candidate in series))
        worker_nodes = {}
        if manifest and manifest.replica == replica:
            worker_nodes = manifest.worker_nodes
        elif node and (name := ReplicaSeries(replica, series_by_node.get(node, [])).name):
            worker_nodes = find_worker_nodes(replica, node, extents_by_name.get(name, []), lifetimes)
        node_series = [
            member
            for replica_node in (node, *worker_nodes)
            for member in series_by_node.get(replica_node, [])
        ]
        if replica in traced_times:
            node_series = _leave_out(node_series, traced_times[replica])
        gap_spans = gap_spans_by_replica.get(replica.id, [])

        if manifest and manifest.replica == replica:
            # A bundle brings the baselines and sibling replicas that the collector used for its incident.
            analyzer = ReplicaAnalyzer(
                replica,
                node,
                rows,
                node_series,
                manifest.baselines,
                gap_spans=gap_spans,
                worker_nodes=worker_nodes,
                metrics_range=metrics_range,
            )
            siblings = [sibling.to_sibling() for sibling in manifest.siblings]
        elif rows.empty and metrics_range and should_screen(replica, node_series, total_scraped_us):
            screened = ScreenedAnalyzer(replica, node, rows, node_series, worker_nodes, metrics_range)
            screened.learn()
            # Its incidents are looked for only once, when its siblings are known.
            replicas.append(DiagnosedReplica(screened, rows, ReplicaDiagnosis(screened.windows, [], [])))
            continue
        else:
            is_current = rows.empty or is_current_replica(replica, last_seen_us)
            analyzer = ReplicaAnalyzer(
                replica,
                node,
                rows,
                node_series,
                (),
                is_current,
                depth,
                gap_spans,
                worker_nodes,
                metrics_range,
            )
            analyzer.learn()
            siblings = []
        replicas.append(DiagnosedReplica(analyzer, rows, analyzer.diagnose(siblings), siblings))
    return replicas


def _leave_out(series: Sequence[Series], time_range: TimeRange) -> list[Series]:
    """Returns the series without the samples that end in a range."""
    kept = []
    for member in series:
        ends_us = member.samples.time_unix_ms * 1000
        is_kept = (ends_us < time_range.start_us) | (ends_us >= time_range.end_us)
        if is_kept.any():
            kept.append(replace(member, samples=member.samples[is_kept]))
    return kept


def _index_extents_by_name(series: Sequence[Series], deployment: str) -> dict[str, list[SeriesExtent]]:
    """Returns the extents of a deployment's series, by the name of their replica."""
    extents_by_name: dict[str, list[SeriesExtent]] = {}
    for member in series:
        if member.labels.get("deployment") == deployment and "replica" in member.labels:
            extent = SeriesExtent(member.key.node, member.key.scope, member.time_range)
            extents_by_name.setdefault(member.labels["replica"], []).append(extent)
    return extents_by_name


def _diagnose_with_siblings(replicas: Sequence[DiagnosedReplica]) -> None:
    """Diagnoses each replica again, now that it can be compared with the others of its deployment."""
    siblings = [
        SiblingReplica(
            diagnosed.analyzer.replica,
            diagnosed.analyzer.node,
            list(diagnosed.analyzer.baselines.values()),
            diagnosed.diagnosis.windows,
        )
        for diagnosed in replicas
    ]
    has_screened = any(isinstance(diagnosed.analyzer, ScreenedAnalyzer) for diagnosed in replicas)
    if len(replicas) == 1 and not has_screened:
        return
    for diagnosed in replicas:
        others = siblings
        starts_us = diagnosed.diagnosis.windows["start_unix_us"]
        if has_screened and len(starts_us) and not isinstance(diagnosed.analyzer, ScreenedAnalyzer):
            lifetime = TimeRange(int(starts_us.min()), int(starts_us.max()) + 1)
            others = [
                replace(sibling, windows=select_windows(sibling.windows, lifetime)) for sibling in siblings
            ]
        diagnosed.siblings += others
        diagnosed.analyzer.compare_redeploys(diagnosed.siblings)
        diagnosed.diagnosis = diagnosed.analyzer.diagnose(diagnosed.siblings)


def _merge_failure_incidents(replicas: Sequence[DiagnosedReplica]) -> None:
    """Replaces each replica's failure incidents with the deployment's, so an outage counts once."""
    by_replica = {
        diagnosed.analyzer.replica: diagnosed
        for diagnosed in replicas
        if diagnosed.analyzer.replica.is_diagnosed
    }
    deployment_failures = find_deployment_failures(
        {replica: diagnosed.requests for replica, diagnosed in by_replica.items()},
        {replica: diagnosed.analyzer.node for replica, diagnosed in by_replica.items()},
        [
            ReplicaFinding(replica, finding)
            for replica, diagnosed in by_replica.items()
            for finding in diagnosed.analyzer.find_counted_failures()
        ],
    )
    for diagnosed in replicas:
        findings = [
            finding
            for finding in diagnosed.diagnosis.findings
            if finding.incident.cause is not Cause.REQUEST_FAILURES
        ]
        findings += [
            finding for replica, finding in deployment_failures if replica == diagnosed.analyzer.replica
        ]
        diagnosed.diagnosis = replace(diagnosed.diagnosis, findings=findings)


def _summarize_with_diagnosis(
    traffic: DeploymentTraffic, replicas: Sequence[DiagnosedReplica]
) -> DeploymentSummary:
    """Summarizes a deployment, with how much of it was diagnosed and what its tail latency is due to."""
    summary = summarize_deployment(traffic, _measure_coverage(replicas))
    replicas = [diagnosed for diagnosed in replicas if not isinstance(diagnosed.analyzer, ScreenedAnalyzer)]
    if not replicas:
        return summary
    windows = pd.concat(
        [
            diagnosed.diagnosis.windows.assign(replica_id=diagnosed.analyzer.replica.id)
            for diagnosed in replicas
        ]
    )
    findings = {diagnosed.analyzer.replica.id: diagnosed.diagnosis.findings for diagnosed in replicas}
    return compute_tail_splits(summary, windows, findings, windows)


def _measure_coverage(replicas: Sequence[DiagnosedReplica]) -> DiagnosisCoverage:
    """Adds up the busy time of the replicas for which each kind of data was available."""
    covered_seconds: Counter[str] = Counter()
    for diagnosed in replicas:
        if isinstance(diagnosed.analyzer, ScreenedAnalyzer):
            covered_seconds.update(dict(diagnosed.analyzer.coverage))
            continue
        windows = diagnosed.diagnosis.windows
        busy_windows = windows[windows["decoded_tokens"] > 0]
        for field_name, (column, min_value) in COVERAGE_COLUMNS.items():
            covered_seconds[field_name] += int((busy_windows[column] >= min_value).sum()) * WINDOW_SECONDS
    return DiagnosisCoverage(**covered_seconds)


def _collect_incidents(replicas: Sequence[DiagnosedReplica]) -> list[Incident]:
    """Returns the replicas' incidents, numbered from 1 by their start, with related ones grouped."""
    incidents = [finding.incident for diagnosed in replicas for finding in diagnosed.diagnosis.findings]
    incidents.sort(key=lambda incident: incident.start)
    numbered = [incident.model_copy(update={"id": number}) for number, incident in enumerate(incidents, 1)]
    return group_incidents(numbered)

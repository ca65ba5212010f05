"""Collects the charts of the page that `tailgauge analyze --html` writes.

A week of a fleet has far more windows than the page can show. So each replica is reduced as soon as it has
been diagnosed, and only the most harmful incidents keep their charts.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import pandas as pd

from tailgauge.analysis.diagnosis.detection.failure_runs import mark_server_failures
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries
from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic
from tailgauge.analysis.latency.recorded_engines import find_recorded_engines
from tailgauge.analysis.pages import counters, panels
from tailgauge.analysis.pages.failures import build_engine_outage_tracks, build_outage_tracks
from tailgauge.analysis.pages.latencies import build_bands
from tailgauge.analysis.pages.tracks import TimeSteps
from tailgauge.analysis.recording import DiagnosedReplica
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Finding, Incident, Symptom
from tailgauge.model.diagnosis.ranking import group_by_cause, sort_by_harm
from tailgauge.model.diagnosis.windows import WINDOW_US
from tailgauge.model.latency.summary import DeploymentSummary
from tailgauge.model.pages.deployment import PercentileBand
from tailgauge.model.pages.tracks import Track
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.requests import RequestSet
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import HOUR_US, MINUTE_US, PLAUSIBLE_TIMES, TimeRange, to_datetime, to_unix_us

MAX_CHARTED_INCIDENTS = 6

_COLUMNS = [
    "observed_tpot_seconds",
    "expected_tpot_seconds",
    "ttft_seconds",
    "batch_size",
    "requests_waiting",
]
_PEAK_COLUMNS = ["observed_tpot_seconds", "batch_size", "requests_waiting"]
# The windows of a replica that ran for longer than this are kept only by the minute.
_MAX_UNREDUCED_US = 3 * HOUR_US
_MAX_STEPS = 200
# An incident's charts begin and end this share of its length away from it, or else this far.
_CONTEXT_RATIO = 0.75
_MIN_CONTEXT_US = 3 * MINUTE_US
_MAX_CAUSE_TRACKS = 2


class DeploymentCharts(NamedTuple):
    """One deployment's latency and load over its whole time."""

    bands_by_metric: dict[LatencyMetric, list[PercentileBand]]
    tracks: list[Track]


class IncidentCharts(NamedTuple):
    """One replica's latency and load around an incident, and the counters that show its cause."""

    incident: Incident  # It has no id yet.
    time_range: TimeRange
    tracks: list[Track]


class RecordingCharts:
    """Give this to `analyze_recording` as its observer, and then read `deployments` and `find_incident`."""

    def __init__(self, series: Sequence[Series]) -> None:
        self.deployments: dict[str, DeploymentCharts] = {}
        self._series = series
        self._incidents: list[IncidentCharts] = []
        self._last_incident_end_us = PLAUSIBLE_TIMES.start_us
        self._windows_by_deployment: dict[str, list[pd.DataFrame]] = {}
        self._reduced_deployments: set[str] = set()

    def find_incident(self, incident: Incident) -> IncidentCharts | None:
        return next(
            (kept for kept in self._incidents if _identify(kept.incident) == _identify(incident)), None
        )

    def add_replica(self, diagnosed: DiagnosedReplica) -> None:
        deployment = diagnosed.analyzer.replica.deployment
        windows = diagnosed.diagnosis.windows.set_index("start_unix_us")[_COLUMNS]
        windows = windows.join(windows[_PEAK_COLUMNS].add_prefix("peak_"))
        self._keep_worst_incidents(diagnosed, windows)
        if len(windows) * WINDOW_US > _MAX_UNREDUCED_US or _get_row_length_us(diagnosed) > WINDOW_US:
            windows = _average_by_step(windows, MINUTE_US)
            self._reduced_deployments.add(deployment)
        if len(windows):
            self._windows_by_deployment.setdefault(deployment, []).append(windows)

    def add_deployment(self, traffic: DeploymentTraffic, summary: DeploymentSummary) -> None:
        """Call this after `add_replica` for all of the deployment's replicas."""
        judged = LatencyMetric(summary.jitter.basis)
        bands_by_metric = {}
        for metric in (judged, LatencyMetric.TTFT):
            if latency := summary.get_latency(metric):
                bands_by_metric[metric] = build_bands(traffic, metric, latency.count, metric is judged)
        tracks = []
        if all_windows := self._windows_by_deployment.pop(summary.name, None):
            time_range = TimeRange(to_unix_us(summary.first_request), to_unix_us(summary.last_request))
            resolution_us = MINUTE_US if summary.name in self._reduced_deployments else WINDOW_US
            steps = TimeSteps.covering(time_range, resolution_us, _MAX_STEPS)
            read_metric = steps.read_windows(_average_by_step(pd.concat(all_windows), steps.step_us))
            tracks = [steps.build_track(panel, read_metric) for panel in (panels.TPOT, panels.OWN_LOAD)]
            for track in tracks if len(all_windows) > 1 else ():
                track.note = "mean of its replicas"
        self.deployments[summary.name] = DeploymentCharts(bands_by_metric, tracks)

    def _keep_worst_incidents(self, diagnosed: DiagnosedReplica, windows: pd.DataFrame) -> None:
        findings = diagnosed.diagnosis.findings
        ends_us = [finding.time_range.end_us for finding in findings]
        self._last_incident_end_us = max([self._last_incident_end_us, *ends_us])
        candidates = [
            *(kept.incident for kept in self._incidents),
            *(finding.incident for finding in findings),
        ]
        worst = set(map(_identify, _select_worst(candidates, to_datetime(self._last_incident_end_us))))
        self._incidents = [kept for kept in self._incidents if _identify(kept.incident) in worst]
        self._incidents += [
            self._chart_incident(diagnosed, windows, finding)
            for finding in findings
            if _identify(finding.incident) in worst
        ]

    def _chart_incident(
        self, diagnosed: DiagnosedReplica, windows: pd.DataFrame, finding: Finding
    ) -> IncidentCharts:
        incident = finding.incident
        period = finding.time_range
        context_us = max(round(_CONTEXT_RATIO * period.length_us), _MIN_CONTEXT_US)
        time_range = TimeRange(period.start_us - context_us, period.end_us + context_us)
        if len(windows):
            first_us = min(int(windows.index.min()), period.start_us)
            time_range = time_range.clip_to(TimeRange(first_us, max(int(windows.index.max()), period.end_us)))
        steps = TimeSteps.covering(time_range, _get_row_length_us(diagnosed), _MAX_STEPS)
        nearby = windows[
            (windows.index >= steps.time_range.start_us) & (windows.index < steps.time_range.end_us)
        ]
        read_metric = steps.read_windows(_average_by_step(nearby, steps.step_us))
        tpot, ttft, load = (
            steps.build_track(panel, read_metric) for panel in (panels.TPOT, panels.TTFT, panels.OWN_LOAD)
        )

        analyzer = diagnosed.analyzer
        nodes = {analyzer.node, *analyzer.worker_nodes}
        clipped = (series.clip_to(steps.time_range) for series in self._series if series.key.node in nodes)
        node_series = [series for series in clipped if len(series.samples)]
        replica_series = ReplicaSeries(analyzer.replica, node_series, analyzer.worker_nodes)
        if incident.cause is Cause.REQUEST_FAILURES:
            tracks = _build_failure_tracks(diagnosed, node_series, period, steps)
        elif incident.stalls:
            tracks = counters.build_jitter_tracks(time_range, node_series, replica_series, incident, False)
        else:
            sample_steps = TimeSteps.covering(steps.time_range, WINDOW_US, _MAX_STEPS)
            causes = _select_drawn(counters.build_cause_tracks(sample_steps, replica_series, incident))
            if not causes and not incident.is_own:
                causes = _select_drawn(counters.build_other_tracks(sample_steps, replica_series, incident))
            # A replica's own load often shows more in the wait for the first token.
            has_ttft = incident.is_own or incident.slowdown_basis == "ttft"
            latencies = [tpot, ttft] if has_ttft else [tpot]
            tracks = [*latencies, *causes[:_MAX_CAUSE_TRACKS], load]
            if causes and incident.symptom is Symptom.OUTAGE:  # Without tokens there is no latency to show.
                tracks = causes
        return IncidentCharts(incident, steps.time_range, _select_drawn(tracks))


def _build_failure_tracks(
    diagnosed: DiagnosedReplica, node_series: Sequence[Series], period: TimeRange, steps: TimeSteps
) -> list[Track]:
    """Builds the share of failed requests: from the spans if they have the failures, else from the engine."""
    requests = diagnosed.requests
    if mark_server_failures(requests[requests["end_unix_us"].between(*period)]).any():
        return build_outage_tracks(requests, steps)
    minutes = [
        rollup
        for engine in find_recorded_engines(RequestSet(requests[:0], {}, {}), node_series)
        if engine.replica.label == diagnosed.analyzer.replica.label
        for rollup in engine.roll_up(MINUTE_US)
    ]
    return build_engine_outage_tracks(minutes, steps.time_range) if minutes else []


def _select_worst(incidents: Sequence[Incident], end: datetime) -> list[Incident]:
    """Returns the most harmful incident of each cause, and then the most harmful of the rest."""
    groups = group_by_cause(incidents, end)
    others = sort_by_harm((incident for group in groups for incident in group.incidents[1:]), end)
    return [*(group.incidents[0] for group in groups), *others][:MAX_CHARTED_INCIDENTS]


def _identify(incident: Incident) -> tuple[object, ...]:
    return incident.deployment, incident.replica, incident.start, incident.headline


def _select_drawn(tracks: Sequence[Track]) -> list[Track]:
    return [track for track in tracks if track.lines]


def _get_row_length_us(diagnosed: DiagnosedReplica) -> int:
    """Returns how long each of its windows is. A long recording keeps them only by the minute."""
    return int(diagnosed.diagnosis.windows.attrs.get("length_us", WINDOW_US))


def _average_by_step(windows: pd.DataFrame, step_us: int) -> pd.DataFrame:
    """Returns each step's means and peaks, by the step's start."""
    steps = windows.groupby(windows.index // step_us * step_us)
    return steps[_COLUMNS].mean().join(steps[[f"peak_{column}" for column in _PEAK_COLUMNS]].max())

"""Loads the incident page, and stores the notes that people write on it."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from tailgauge.alerts.links import LINK_MARGIN_US
from tailgauge.alerts.rules.incident import list_silence_matches
from tailgauge.analysis.diagnosis.incidents.groups import group_incidents
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries
from tailgauge.analysis.pages import counters, failures, panels
from tailgauge.analysis.pages.requests import build_request_rows, sort_slowest_first
from tailgauge.analysis.pages.token_gaps import build_gap_heatmap
from tailgauge.analysis.pages.tracks import drop_blank_tracks
from tailgauge.model.alerting.alerts import Alert, Silence
from tailgauge.model.alerting.state import AlertLabels
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Finding, Incident, IncidentMarker
from tailgauge.model.diagnosis.notes import NewNote, Note, validate_note_text
from tailgauge.model.pages.deployment import Heatmap
from tailgauge.model.pages.incident import IncidentPage
from tailgauge.model.pages.requests import RequestRow
from tailgauge.model.pages.tracks import Track
from tailgauge.model.retention import SAMPLES_EXPIRED_MESSAGE
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.gap_spans import GAP_SPAN_US
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import MINUTE_US, SECOND_US, TimeRange, to_datetime, to_unix_us
from tailgauge.service.diagnosis.incident_lookup import look_up_incident
from tailgauge.service.diagnosis.loader import ReplicaLoader
from tailgauge.service.diagnosis.rollouts import load_rollouts
from tailgauge.service.latency.deployment_traffic import load_replicas_by_deployment
from tailgauge.service.pages.deployment import choose_window_steps
from tailgauge.store.alerting import alerts
from tailgauge.store.db.database import Database
from tailgauge.store.diagnosis import notes
from tailgauge.store.diagnosis.incidents import load_all_findings
from tailgauge.store.diagnosis.window_rollups import load_levels
from tailgauge.store.latency.engine_queries import load_engine_rollups
from tailgauge.store.retention.expiry import has_expired_samples
from tailgauge.store.telemetry.dimensions import load_replicas
from tailgauge.store.telemetry.requests import load_gap_spans, load_named_requests
from tailgauge.store.telemetry.rollup_queries import RequestFilter
from tailgauge.store.telemetry.rollups import load_activity
from tailgauge.store.telemetry.samples import load_samples_for_nodes
from tailgauge.store.telemetry.slowest_requests import FAILURE_OUTCOMES, load_slowest_requests
from tailgauge_agent.shared.errors import NotFoundError

_RANGE_TOO_LONG_MESSAGE = "they are shown for an hour at most; drag across a chart to zoom in"
# A request that an incident hurt can end this long after the incident.
_LATE_END_MARGIN_US = 15 * SECOND_US
_MAX_WORST_REQUESTS = 10
# How many of those places failed requests get, if there are enough slow ones to fill the rest.
_MAX_FAILED_REQUESTS = 3
# A range that exceeds its incident by more than this counts as zoomed out. The default adds two margins.
_MAX_WHOLE_VIEW_EXCESS_US = 3 * LINK_MARGIN_US


class IncidentLink(NamedTuple):
    """What a link to an incident's page gives. An alert's link has every field, unless it has no end yet."""

    incident_id: int
    start_us: int | None
    end_us: int | None
    deployment: str | None
    replica: str | None


def load_incident_page(database: Database, link: IncidentLink, now_us: int) -> IncidentPage:
    """Loads the page for the linked incident, or for the one that has replaced it."""
    with database.snapshot() as connection:
        replica_id, finding = _find_incident(connection, link)
        incident = finding.incident
        period = finding.time_range
        replica = load_replicas(connection)[replica_id]
        time_range = _choose_time_range(finding, link, now_us)
        replica_findings = load_all_findings(connection, time_range, [replica_id])
        incident_alerts = [
            stored_alert.alert
            for stored_alert in alerts.load_alerts(connection, period.start_us)
            if incident.id in stored_alert.alert.incidents
        ]
        moment_us = period.end_us if incident.end is None else (period.start_us + period.end_us) // 2
        contains_incident = time_range.clip_to(period) == period
        is_zoomed_out = time_range.length_us > period.length_us + _MAX_WHOLE_VIEW_EXCESS_US
        gap_heatmap = _load_gap_heatmap(connection, replica, time_range) if incident.stalls else None
        return IncidentPage(
            incident=incident,
            moment=to_datetime(moment_us).replace(microsecond=0),
            start=to_datetime(time_range.start_us),
            end=to_datetime(time_range.end_us),
            shows_whole_incident=contains_incident and not is_zoomed_out,
            gap_heatmap=gap_heatmap,
            tracks=_load_tracks(connection, replica, incident, time_range, gap_heatmap is not None),
            incident_markers=[IncidentMarker.from_incident(other.incident) for _, other in replica_findings],
            rollouts=load_rollouts(connection, [replica], time_range),
            related_incidents=_load_related_incidents(connection, finding),
            worst_metric=_choose_metric(incident),
            worst_requests=_load_worst_requests(connection, replica, finding),
            has_spans=_has_spans(connection, replica, period),
            alerts=incident_alerts,
            silence_match=_choose_silence_match(incident, incident_alerts),
            silences=_load_covering_silences(connection, incident, incident_alerts, now_us),
            notes=notes.load_notes(connection, [replica], period),
        )


def add_note(database: Database, note: NewNote, now_us: int) -> Note:
    """Stores a note under its incident's replica and time, so that it outlasts the incident's id."""
    with database.transaction() as connection:
        replica_id, finding = look_up_incident(connection, note.incident)
        replica = load_replicas(connection)[replica_id]
        return notes.add_note(connection, replica, finding.time_range, validate_note_text(note.text), now_us)


def _find_incident(connection: sa.Connection, link: IncidentLink) -> tuple[int, Finding]:
    """Returns the linked incident with its replica's id.

    A later analysis can replace an incident, and then its id is gone. In that case this returns the
    incident that the same replica has at the same time.
    """
    try:
        return look_up_incident(connection, link.incident_id)
    except NotFoundError:
        if not link.start_us:
            raise
        # An alert's link starts one margin before its incident did.
        incident_start_us = link.start_us + LINK_MARGIN_US
        search_range = TimeRange(incident_start_us, incident_start_us + LINK_MARGIN_US)
        for _, finding in load_all_findings(connection, search_range):
            candidate = finding.incident
            if candidate.id and candidate.deployment == link.deployment and candidate.replica == link.replica:
                return look_up_incident(connection, candidate.id)
        raise


def _choose_time_range(finding: Finding, link: IncidentLink, now_us: int) -> TimeRange:
    """Returns the range to chart: the link's, with any missing end placed a margin away from the incident.

    So a link without an end shows the incident up close, however long afterward it is opened.
    """
    incident_end = finding.incident.end
    default_end_us = now_us if incident_end is None else to_unix_us(incident_end) + LINK_MARGIN_US
    start_us = link.start_us
    if start_us is None:
        latest_start_us = (link.end_us or default_end_us) - MINUTE_US
        start_us = min(finding.time_range.start_us - LINK_MARGIN_US, latest_start_us)
    end_us = link.end_us
    if end_us is None:
        end_us = min(default_end_us, now_us) if start_us < default_end_us else now_us
    return TimeRange(start_us, max(end_us, start_us + SECOND_US))


def _load_related_incidents(connection: sa.Connection, finding: Finding) -> list[Incident]:
    """Loads the incidents that the same neighbor caused on other replicas."""
    incident = finding.incident
    if not incident.group:
        return []
    simultaneous = [other.incident for _, other in load_all_findings(connection, finding.time_range)]
    return [
        other
        for other in group_incidents(simultaneous)
        if other.place in incident.also_hurt and incident.place in other.also_hurt
    ]


def _choose_silence_match(incident: Incident, incident_alerts: Sequence[Alert]) -> AlertLabels:
    """Returns the labels that silence one of the incident's alerts, preferring one that is still heard."""
    heard_names = {alert.name for alert in incident_alerts if not (alert.resolved_at or alert.silenced_by)}
    return min(list_silence_matches(incident), key=lambda match: match["alertname"] not in heard_names)


def _load_covering_silences(
    connection: sa.Connection, incident: Incident, incident_alerts: Sequence[Alert], now_us: int
) -> list[Silence]:
    """Loads the silences that match an alert of the incident, or that would match it if it had fired."""
    label_sets = []
    for match in list_silence_matches(incident):
        labels = {"deployment": incident.deployment, "node": incident.node or ""} | match
        labels |= next((alert.labels for alert in incident_alerts if alert.name == match["alertname"]), {})
        label_sets.append(labels)
    silences = alerts.load_silences(connection, now_us)
    return [silence for silence in silences if any(map(silence.matches, label_sets))]


def _choose_metric(incident: Incident) -> LatencyMetric:
    """Returns the latency in which this incident shows most clearly."""
    traits = incident.cause.traits
    if traits.is_outage or traits.fails_requests:
        return LatencyMetric.E2E
    if incident.slowdown_basis == "ttft" or traits.follows_traffic:
        return LatencyMetric.TTFT
    return LatencyMetric.TPOT


def _load_worst_requests(connection: sa.Connection, replica: Replica, finding: Finding) -> list[RequestRow]:
    """Lists the failed requests that took longest, and then the slowest by the incident's latency.

    Failed requests are loaded separately, because they may not have that latency at all.
    """
    time_range = TimeRange(finding.time_range.start_us, finding.time_range.end_us + _LATE_END_MARGIN_US)
    replicas = _find_replicas_that_saw_failures(connection, replica, time_range)
    failed_requests = load_slowest_requests(
        connection,
        RequestFilter(list(replicas)),
        time_range,
        LatencyMetric.E2E.column,
        _MAX_WORST_REQUESTS,
        FAILURE_OUTCOMES,
    )
    failed_rows = sort_slowest_first(build_request_rows(failed_requests, replicas), LatencyMetric.E2E)
    if finding.incident.cause is Cause.REQUEST_FAILURES:
        return failed_rows[:_MAX_WORST_REQUESTS]

    metric = _choose_metric(finding.incident)
    slow_requests = load_slowest_requests(
        connection, RequestFilter([replica.id]), time_range, metric.column, _MAX_WORST_REQUESTS
    )
    slow_rows = build_request_rows(slow_requests, replicas)
    if metric is LatencyMetric.E2E:  # Both lists are by the same latency, so they can be ranked together.
        return sort_slowest_first([*slow_rows, *failed_rows], metric)[:_MAX_WORST_REQUESTS]
    failed_rows = failed_rows[: max(_MAX_FAILED_REQUESTS, _MAX_WORST_REQUESTS - len(slow_rows))]
    other_rows = [row for row in slow_rows if row not in failed_rows]
    return [*failed_rows, *other_rows][:_MAX_WORST_REQUESTS]


def _find_replicas_that_saw_failures(
    connection: sa.Connection, replica: Replica, time_range: TimeRange
) -> dict[int, Replica]:
    """Returns, by id, the replica and any tap or gateway whose failures can only have been that replica's.

    An engine sends no span for most failures, so they are seen only from further out. From there they
    cannot be attributed to one replica, unless no other replica of the deployment was serving.
    """
    activity = load_activity(connection, time_range)
    serving = load_replicas_by_deployment(connection, activity).get(replica.deployment, [])
    replicas = {replica.id: replica}
    has_siblings = any(other != replica and other.vantage is replica.vantage for other in serving)
    if not has_siblings:
        nearness = replica.vantage.nearness_to_user
        replicas |= {other.id: other for other in serving if other.vantage.nearness_to_user > nearness}
    return replicas


def _has_spans(connection: sa.Connection, replica: Replica, period: TimeRange) -> bool:
    """Whether the replica's spans had begun by the end of a period, and had not stopped long before it."""
    activity = load_activity(connection, period.widen(LINK_MARGIN_US)).get(replica.id)
    if not activity:
        return False
    return (
        activity.first_end_unix_us < period.end_us
        and activity.last_end_unix_us > period.start_us - LINK_MARGIN_US
    )


def _load_gap_heatmap(connection: sa.Connection, replica: Replica, time_range: TimeRange) -> Heatmap | None:
    if time_range.length_us > counters.MAX_SAMPLED_RANGE_US:
        return None
    span_ends = TimeRange(time_range.start_us, time_range.end_us + GAP_SPAN_US)
    gap_spans = load_gap_spans(connection, RequestFilter([replica.id]), span_ends)
    requests = ReplicaLoader(connection, time_range).load_requests(connection, replica, time_range, gap_spans)
    return build_gap_heatmap(requests, gap_spans, time_range)


def _load_tracks(
    connection: sa.Connection, replica: Replica, incident: Incident, time_range: TimeRange, has_heatmap: bool
) -> list[Track]:
    """Loads the page's charts: any failures or stalls, then latency and load, then the node's counters."""
    steps = choose_window_steps(time_range, replica_count=1)
    read_metric = steps.read_windows(load_levels(connection, [replica.id], time_range, steps.step_us))
    latency_panels = [panels.TPOT]
    if _choose_metric(incident) is not LatencyMetric.TPOT:
        latency_panels.append(panels.TTFT)
    tracks = [steps.build_track(panel, read_metric) for panel in (*latency_panels, panels.OWN_LOAD)]
    is_too_long = time_range.length_us > counters.MAX_SAMPLED_RANGE_US

    if incident.stalls and not has_heatmap:
        reason = _RANGE_TOO_LONG_MESSAGE if is_too_long else ""
        tracks.append(steps.build_empty_track(panels.TOKEN_GAPS, reason))
    if incident.cause is Cause.REQUEST_FAILURES:
        if is_too_long:
            outage_tracks = [steps.build_empty_track(failures.SERVER_FAILURES_PANEL, _RANGE_TOO_LONG_MESSAGE)]
        else:
            requests = load_named_requests(connection, replica.id, time_range, with_ids=False)
            outage_tracks = failures.build_outage_tracks(requests, steps)
            minutes = load_engine_rollups(connection, [replica], time_range, MINUTE_US)
            if any(minute.errors and not minute.is_traced for minute in minutes) or (
                minutes and requests.empty
            ):
                outage_tracks = failures.build_engine_outage_tracks(minutes, time_range)
        tracks = [*outage_tracks, *tracks]
        if not incident.node:  # A tap or a gateway knows of no GPU, so every counter would be empty.
            return [tracks[0], *(track for track in tracks[1:] if track.lines)]

    # If a cause was on a worker's node, the charts show that node, and the head's engine.
    nodes = list(dict.fromkeys(filter(None, [replica.node, *map(incident.get_node, incident.causes)])))
    series = load_samples_for_nodes(connection, nodes, time_range) if nodes and not is_too_long else []
    if series:
        sample_steps = counters.choose_sample_steps(time_range, series)
        replica_series = ReplicaSeries(replica, series, nodes[1:])
        if incident.stalls:
            jitter_tracks = counters.build_jitter_tracks(
                time_range, series, replica_series, incident, has_heatmap
            )
            tracks = [*jitter_tracks, *tracks]
        else:
            tracks += counters.build_cause_tracks(sample_steps, replica_series, incident)
        tracks += counters.build_other_tracks(sample_steps, replica_series, incident)
        return drop_blank_tracks(tracks)

    # Without raw samples, the analysis windows still have the main counters, but no clocks or processes.
    tracks += [steps.build_track(panel, read_metric) for panel in (*panels.GPU_PANELS, panels.CONTENTION)]
    if has_expired_samples(connection, incident.node, time_range):
        reason = SAMPLES_EXPIRED_MESSAGE
    else:
        reason = _RANGE_TOO_LONG_MESSAGE if is_too_long else ""
    tracks += [
        steps.build_empty_track(panel, reason) for panel in (panels.GPU_CLOCKS, panels.PROCESSES_ON_GPU)
    ]
    return drop_blank_tracks(tracks)

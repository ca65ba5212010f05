"""The incident page, and notes."""

import sqlalchemy as sa

from tailgauge.alerts.from_incidents import silence_match
from tailgauge.alerts.links import MARGIN_US
from tailgauge.analysis import panels
from tailgauge.analysis.groups import grouped
from tailgauge.analysis.owners import Owners
from tailgauge.analysis.pages import counters, failures
from tailgauge.analysis.pages.requests import request_rows, slowest_first
from tailgauge.analysis.tracks import worth_showing
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Finding, Incident, Mark
from tailgauge.model.notes import NewNote, Note, checked_text
from tailgauge.model.objectives import Latency
from tailgauge.model.pages.incident import IncidentPage
from tailgauge.model.pages.requests import RequestRow
from tailgauge.model.requests import Replica
from tailgauge.model.retention import SAMPLES_EXPIRED
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US, Range, to_datetime, to_unix_us
from tailgauge.model.tracks import Track
from tailgauge.service.pages.deployment import window_steps
from tailgauge.service.queries import incident_by_id
from tailgauge.service.traffic import by_deployment
from tailgauge.store import alerts, notes
from tailgauge.store.database import Database
from tailgauge.store.expired import samples_expired
from tailgauge.store.incidents import load_all_findings
from tailgauge.store.requests import load_named_requests, load_replicas
from tailgauge.store.rollup_reads import Whose
from tailgauge.store.rollups import load_activity
from tailgauge.store.samples import load_samples
from tailgauge.store.slowest import FAILURES, load_slowest_requests
from tailgauge.store.steps import load_levels
from tailgauge_agent.errors import NotFoundError

LONGEST_SAMPLED_US = HOUR_US
TOO_LONG = "they are shown for an hour at most; drag across a chart to zoom in"

_ENDS_AFTER_US = 15 * SECOND_US  # A request that it hurt may end after it.
_MOST_WORST = 10
_MAX_FAILED_LISTED = 3


def incident_page(
    database: Database,
    incident_id: int,
    start_us: int | None,
    end_us: int | None,
    place: tuple[str | None, str | None],
    now_us: int,
) -> IncidentPage:
    """If the id is gone, the deployment, replica and start of an alert's link find what took its place."""
    with database.snapshot() as connection:
        replica_id, finding = _find(connection, incident_id, place, start_us)
        incident, replica = finding.incident, load_replicas(connection)[replica_id]
        span = _range(finding, start_us, end_us, now_us)
        meanwhile = load_all_findings(connection, finding.seen) if incident.group else []
        metric, hurt = (
            _telling_latency(incident),
            Range(finding.seen.start_us, finding.seen.end_us + _ENDS_AFTER_US),
        )
        worst = _worst_requests(connection, replica, hurt, metric, incident.cause)
        told = [one.alert for one in alerts.load_alerts(connection, finding.seen.start_us)]
        match = silence_match(incident)
        labels = match | {"deployment": incident.deployment, "node": incident.node or ""}
        labels |= next(
            (one.labels for one in told if incident.id in one.incidents and one.name == match["alertname"]),
            {},
        )
        return IncidentPage(
            incident=incident,
            moment=to_datetime(
                finding.seen.end_us if incident.end is None else sum(finding.seen) // 2
            ).replace(microsecond=0),
            start=to_datetime(span.start_us),
            end=to_datetime(span.end_us),
            whole=span.cut_to(finding.seen) == finding.seen
            and span.length_us <= finding.seen.length_us + 3 * MARGIN_US,
            tracks=_tracks(connection, replica, incident, span),
            marks=[Mark.of(one.incident) for _, one in load_all_findings(connection, span, [replica_id])],
            together=[
                one
                for one in grouped([other.incident for _, other in meanwhile])
                if one.place in incident.also_hurt and one.group == incident.group
            ],
            worst_by=metric,
            worst=worst,
            alerts=[one for one in told if incident.id in one.incidents],
            silence_match=match,
            silences=[
                one for one in alerts.load_silences(connection, now_us) if one.match.items() <= labels.items()
            ],
            notes=notes.load_notes(connection, [replica], finding.seen),
        )


def add_note(database: Database, note: NewNote, now_us: int) -> Note:
    with database.transaction() as connection:
        replica_id, finding = incident_by_id(connection, note.incident)
        replica = load_replicas(connection)[replica_id]
        return notes.add_note(connection, replica, finding.seen, checked_text(note.text), now_us)


def _find(
    connection: sa.Connection, incident_id: int, place: tuple[str | None, str | None], start_us: int | None
) -> tuple[int, Finding]:
    try:
        return incident_by_id(connection, incident_id)
    except NotFoundError:
        then = (
            load_all_findings(connection, Range(start_us + MARGIN_US, start_us + 2 * MARGIN_US))
            if start_us
            else []
        )
        for _, (other, _, _) in then:
            if (other.deployment, other.replica) == place and other.id:
                return incident_by_id(connection, other.id)
        raise


def _range(finding: Finding, start_us: int | None, end_us: int | None, now_us: int) -> Range:
    """Without an end, it stops soon after the incident, however late a link is opened."""
    last_us = now_us if finding.incident.end is None else to_unix_us(finding.incident.end) + MARGIN_US
    if start_us is None:
        start_us = min(finding.seen.start_us - MARGIN_US, (end_us or last_us) - MINUTE_US)
    if end_us is None:
        end_us = min(last_us, now_us) if start_us < last_us else now_us
    return Range(start_us, max(end_us, start_us + SECOND_US))


def _worst_requests(
    connection: sa.Connection, replica: Replica, time_range: Range, metric: Latency, cause: Cause
) -> list[RequestRow]:
    """Lists the failed requests that took longest, which may lack the latency, and then the slowest by it."""
    # An engine sends no span for most failures. Those that a tap or gateway saw cannot be put down to
    # one replica, unless no other of the deployment was serving.
    serving = by_deployment(connection, load_activity(connection, time_range)).get(replica.deployment, [])
    outer = [other for other in serving if other.vantage.nearness > replica.vantage.nearness]
    is_alone = not any(other != replica and other.vantage is replica.vantage for other in serving)
    replicas = {one.id: one for one in [replica, *(outer if is_alone else [])]}
    failed, slowest = (
        request_rows(frame, replicas)
        for frame in (
            load_slowest_requests(
                connection, Whose(list(replicas)), time_range, Latency.E2E.column, _MOST_WORST, FAILURES
            ),
            load_slowest_requests(connection, Whose([replica.id]), time_range, metric.column, _MOST_WORST),
        )
    )
    failed = slowest_first(failed, Latency.E2E)
    if cause is Cause.REQUEST_FAILURES:
        return failed[:_MOST_WORST]
    if metric is Latency.E2E:
        return slowest_first([*slowest, *failed], metric)[:_MOST_WORST]
    failed = failed[: max(_MAX_FAILED_LISTED, _MOST_WORST - len(slowest))]
    return [*failed, *(row for row in slowest if row not in failed)][:_MOST_WORST]


def _telling_latency(incident: Incident) -> Latency:
    if incident.cause.is_outage or incident.cause is Cause.RATE_LIMITED:
        return Latency.E2E
    waits = incident.slowdown_basis == "ttft" or incident.cause.follows_traffic
    return Latency.TTFT if waits else Latency.TPOT


def _tracks(connection: sa.Connection, replica: Replica, incident: Incident, span: Range) -> list[Track]:
    grid = window_steps(span, 1)
    levels = grid.of_windows(load_levels(connection, [replica.id], span, grid.step_us))
    leading = [panels.LATENCY, *[panels.TTFT] * (_telling_latency(incident) is not Latency.TPOT), panels.LOAD]
    tracks = [grid.track(panel, levels) for panel in leading]
    is_long = span.length_us > LONGEST_SAMPLED_US
    if incident.cause is Cause.REQUEST_FAILURES:
        if is_long:
            tracks.insert(0, grid.track_of(failures.SERVER_FAILURES._replace(why_missing=TOO_LONG), []))
        else:
            requests = load_named_requests(connection, replica.id, span, with_ids=False)
            tracks = [*failures.outage_tracks(requests, grid), *tracks]
        if not incident.node:  # A tap or a gateway knows of no GPU, so their panels would all be empty.
            return [tracks[0], *(track for track in tracks[1:] if track.lines)]
    series = load_samples(connection, incident.node, span) if incident.node and not is_long else []
    if not series:
        unsampled = (panels.CLOCKS, panels.ON_GPU)
        tracks += [grid.track(panel, levels) for panel in (*panels.OF_GPUS, panels.CONTENTION)]
        why = SAMPLES_EXPIRED if samples_expired(connection, incident.node, span) else TOO_LONG * is_long
        tracks += [grid.track_of(one._replace(why_missing=why) if why else one, []) for one in unsampled]
        return worth_showing(tracks)
    owners, steps, culprit = Owners(replica, series), counters.steps_for(span, series), incident.culprit
    sharing = [
        one
        for one in owners.foreign_processes
        if one.key.gpu in owners.gpu_ids or (culprit and counters.is_culprit(one, culprit))
    ]
    processes = [
        counters.process_track(steps, panels.ON_GPU, owners.own_processes, sharing, culprit),
        counters.process_track(steps, panels.ON_CPU, owners.own_processes, owners.foreign_processes, culprit),
    ]
    # What shows the cause stands right under the latency that it explains.
    telling = {Cause.GPU_NEIGHBOR: processes[:1], Cause.CPU_NEIGHBOR: processes[1:]}.get(incident.cause, [])
    gpus = counters.gpu_tracks(steps, owners.gpus)
    telling += gpus[-1:] if incident.cause is Cause.GPU_THROTTLING else []
    telling += counters.cause_tracks(steps, owners, incident.cause)
    rest = [one for one in (*gpus, *processes) if not any(one is other for other in telling)]
    return worth_showing([*tracks, *telling, *rest])

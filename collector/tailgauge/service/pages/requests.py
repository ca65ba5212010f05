"""The request page."""

from collections.abc import Sequence

from tailgauge.alerts.links import Links
from tailgauge.analysis import panels
from tailgauge.analysis.explain import Explained, once_each
from tailgauge.analysis.pages import counters
from tailgauge.analysis.pages.requests import company_of, request_rows, slowest_finding, slowest_first
from tailgauge.analysis.tracks import worth_showing
from tailgauge.model.names import stable_id
from tailgauge.model.objectives import Latency
from tailgauge.model.pages.deployment import Filters
from tailgauge.model.pages.requests import RequestPage, Slowest
from tailgauge.model.retention import SAMPLES_EXPIRED, Data, expiry_note
from tailgauge.model.times import PLAUSIBLE, SECOND_US, Range, to_datetime, to_unix_us
from tailgauge.model.views import Depth, depth_of
from tailgauge.service.lookups import Lookup, look_up_requests
from tailgauge.service.traffic import by_deployment
from tailgauge.store.cohorts import cohorts_of
from tailgauge.store.database import Database
from tailgauge.store.expired import expired_ranges, load_expired
from tailgauge.store.rollup_reads import Whose
from tailgauge.store.rollups import load_activity
from tailgauge.store.slowest import FAILURES, load_slowest_requests
from tailgauge_agent.errors import NotFoundError, TailgaugeError

_MOST_LISTED = 25


def slowest(database: Database, deployment: str | None, span: Range, filters: Filters) -> Slowest:
    if filters.metric is Latency.TOKEN_GAP:
        raise TailgaugeError("requests are listed by ttft, tpot or e2e")
    with database.snapshot() as connection:
        groups = by_deployment(connection, load_activity(connection, span))
        replicas = {
            one.id: one
            for name, group in groups.items()
            for one in group
            if deployment in (None, name) and filters.replica in (None, one.label) and not one.is_joined
        }
        # Each request once: as the view nearest to its engine saw it. An engine sends no span for most
        # failures, so those are taken from every view.
        nearest = [
            key
            for key, one in replicas.items()
            if filters.replica or depth_of(one, groups[one.deployment]) is not Depth.REFUSALS
        ]
        whose = Whose(list(replicas), cohorts_of(connection, filters.model, filters.tenant))
        metric = filters.metric or Latency.E2E
        frames = [
            load_slowest_requests(
                connection, whose._replace(replica_ids=nearest), span, metric.column, _MOST_LISTED
            )
        ]
        frames += [
            load_slowest_requests(connection, whose, span, latency.column, _MOST_LISTED, FAILURES)
            for latency in ([metric, Latency.E2E] if metric is Latency.TTFT else [metric])
        ]
        note = expiry_note(Data.REQUESTS, expired_ranges(connection, Data.REQUESTS, span, replicas))
    rows = slowest_first((row for frame in frames for row in request_rows(frame, replicas)), metric)[
        :_MOST_LISTED
    ]
    finding = slowest_finding(rows, metric) if rows or not note else ""
    return Slowest(headline=f"{finding} {note}".strip(), requests=rows)


def _request_of_span(requests: Sequence[Explained], lookup: Lookup, span_key: str) -> Explained:
    """Finds the request that a span is, or of which it is a view from further out."""
    ends_us = lookup.spans["end_unix_us"][lookup.spans["span_key"].astype(str) == span_key]
    if ends_us.empty:
        raise NotFoundError("the trace is stored, but not the request of it that this link names")
    return min(
        requests,
        key=lambda one: (
            str(one.span_key) != span_key,
            abs(to_unix_us(one.explanation.end) - ends_us.iloc[0]),
        ),
    )


def request_page(database: Database, given: str, span_key: str | None, links: Links) -> RequestPage:
    with database.snapshot() as connection:
        lookup = look_up_requests(connection, given, with_ids=True, span_key=span_key)
        expired = load_expired(connection, Data.SAMPLES, PLAUSIBLE)
    kept = {id(request) for request in once_each([one.explanation for one in lookup.explained])}
    found = [one for one in lookup.explained if id(one.explanation) in kept]
    found.sort(key=lambda one: -(one.explanation.e2e_seconds or 0))
    if not found:
        raise NotFoundError(f"the request {given!r} is stored, but only as a span around another that is not")
    request, case, key = _request_of_span(found, lookup, span_key) if span_key else found[0]
    company, finding = company_of(case, key)
    own = Range(to_unix_us(request.start), to_unix_us(request.end))
    span = own.widened(max(own.length_us // 4, SECOND_US))
    owners = case.counters
    steps = counters.steps_for(span, owners.gpus)
    sharing = [one for one in owners.foreign_processes if one.key.gpu in owners.gpu_ids]
    culprit = next((one.culprit for one in request.incidents if one.culprit), None)
    tracks = counters.gpu_tracks(steps, owners.gpus)
    if not owners.gpus and any(map(span.overlaps, expired.get(stable_id(request.node), []))):
        tracks = [steps.track_of(one._replace(why_missing=SAMPLES_EXPIRED), []) for one in panels.OF_GPUS[:1]]
    if sharing:
        tracks.insert(0, counters.process_track(steps, panels.ON_GPU, owners.own_processes, sharing, culprit))
    return RequestPage(
        request=request,
        trace_url=links.trace(request.trace_id, own),
        same_id=[
            row
            for _, other, other_key in found
            if other_key != key
            for rows in [other.stretch.requests]
            for row in request_rows(
                rows[rows["span_key"] == other_key], {other.counters.replica.id: other.counters.replica}
            )
        ],
        omitted_spans=lookup.omitted_spans,
        company=company,
        company_finding=finding,
        start=to_datetime(span.start_us),
        end=to_datetime(span.end_us),
        tracks=worth_showing(tracks),
    )

"""Loads the request page: the slowest requests of a range, or one request in detail.

An engine, a gateway and a client can each send a span for the same request. What one of them sees is a
*view*, and the page shows a request once, however many views saw it. A *track* is the data of one chart.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from tailgauge.alerts.links import DashboardLinks
from tailgauge.analysis.latency.request_explanation import ExplainedRequest, merge_request_views
from tailgauge.analysis.pages import counters, panels
from tailgauge.analysis.pages.requests import (
    build_request_rows,
    describe_slowest,
    find_concurrent_requests,
    sort_slowest_first,
)
from tailgauge.analysis.pages.tracks import drop_blank_tracks
from tailgauge.model.correlation.views import DiagnosisDepth, choose_diagnosis_depth
from tailgauge.model.names import make_stable_id
from tailgauge.model.pages.deployment import PageFilters
from tailgauge.model.pages.requests import RequestPage, RequestRow, SlowestRequests
from tailgauge.model.pages.tracks import Track
from tailgauge.model.retention import SAMPLES_EXPIRED_MESSAGE, DataKind, describe_expiry
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.times import PLAUSIBLE_TIMES, SECOND_US, TimeRange, to_datetime, to_unix_us
from tailgauge.model.units import format_count
from tailgauge.service.latency.deployment_traffic import load_engine_traffic, load_replicas_by_deployment
from tailgauge.service.latency.request_lookup import RequestLookup, look_up_requests
from tailgauge.store.db.database import Database
from tailgauge.store.retention.expiry import load_expired_by_owner, load_expired_ranges
from tailgauge.store.telemetry.dimensions import find_cohort_ids
from tailgauge.store.telemetry.rollup_queries import RequestFilter
from tailgauge.store.telemetry.rollups import load_activity
from tailgauge.store.telemetry.slowest_requests import FAILURE_OUTCOMES, load_slowest_requests
from tailgauge_agent.shared.errors import NotFoundError, TailgaugeError

_MAX_SLOWEST_REQUESTS = 25


def load_slowest_page(
    database: Database, deployment: str | None, time_range: TimeRange, filters: PageFilters
) -> SlowestRequests:
    """Loads the slowest requests of one deployment or of all, including those that failed."""
    metric = filters.metric or LatencyMetric.E2E
    if metric is LatencyMetric.TOKEN_GAP:
        raise TailgaugeError("requests are listed by ttft, tpot or e2e")
    with database.snapshot() as connection:
        replicas_by_deployment = load_replicas_by_deployment(
            connection, load_activity(connection, time_range)
        )
        replicas = {
            replica.id: replica
            for name, deployment_replicas in replicas_by_deployment.items()
            for replica in deployment_replicas
            if deployment in (None, name)
            and filters.replica in (None, replica.label)
            and not replica.is_joined  # Its requests only combine those of a prefill and a decode server.
        }
        cohort_ids = find_cohort_ids(connection, filters.model, filters.tenant)

        # So that each request is listed once, it is taken from the view that is nearest to its engine.
        nearest_ids = [
            replica.id
            for replica in replicas.values()
            if filters.replica
            or choose_diagnosis_depth(replica, replicas_by_deployment[replica.deployment])
            is not DiagnosisDepth.RATE_LIMITS_ONLY
        ]
        nearest_views = RequestFilter(nearest_ids, cohort_ids)
        frames = [
            load_slowest_requests(connection, nearest_views, time_range, metric.column, _MAX_SLOWEST_REQUESTS)
        ]

        # An engine sends no span for most failures, so those are taken from every view. A request that
        # failed before its first token has no TTFT, and ranks by its end-to-end time.
        all_views = RequestFilter(list(replicas), cohort_ids)
        failure_metrics = [metric, LatencyMetric.E2E] if metric is LatencyMetric.TTFT else [metric]
        frames += [
            load_slowest_requests(
                connection, all_views, time_range, latency.column, _MAX_SLOWEST_REQUESTS, FAILURE_OUTCOMES
            )
            for latency in failure_metrics
        ]
        expired_ranges = load_expired_ranges(connection, DataKind.REQUESTS, time_range, replicas)
        untraced_names = _load_untraced_deployments(connection, deployment, time_range)

    candidates = [row for frame in frames for row in build_request_rows(frame, replicas)]
    rows = sort_slowest_first(candidates, metric)[:_MAX_SLOWEST_REQUESTS]
    expiry_note = describe_expiry(DataKind.REQUESTS, expired_ranges)
    if expiry_note and not rows:  # It would be wrong to say that no request ended in the range.
        return SlowestRequests(headline=expiry_note, requests=[])
    sentences = [describe_slowest(rows, metric) if rows or not untraced_names else "", expiry_note]
    if untraced_names:
        subject = (
            untraced_names[0] if len(untraced_names) == 1 else format_count(len(untraced_names), "deployment")
        )
        sentences.append(f"Listing a request needs its span, and {subject} served requests without spans.")
    return SlowestRequests(headline=" ".join(filter(None, sentences)), requests=rows)


def _load_untraced_deployments(
    connection: sa.Connection, only_name: str | None, time_range: TimeRange
) -> list[str]:
    """Returns the deployments that had requests in the range which only their metrics counted."""
    engines_by_name = load_engine_traffic(
        connection, time_range, lambda replica: only_name in (None, replica.deployment), max_windows=1
    )
    return [
        name
        for name, engines in engines_by_name.items()
        if any(rollup.requests for rollup in engines.untraced)
    ]


def load_request_page(
    database: Database, searched_id: str, span_key: str | None, links: DashboardLinks
) -> RequestPage:
    """Loads the page for a trace id or a request id.

    If several requests have that id, `span_key` chooses one. Without it, the page shows the slowest.
    """
    with database.snapshot() as connection:
        lookup = look_up_requests(connection, searched_id, with_ids=True, span_key=span_key)
        expired_ranges_by_node = load_expired_by_owner(connection, DataKind.SAMPLES, PLAUSIBLE_TIMES)
    requests = _list_distinct_requests(lookup)
    if not requests:
        raise NotFoundError(
            f"the request {searched_id!r} is stored, but only as a span around another that is not"
        )
    subject = _find_request_by_span(requests, lookup, span_key) if span_key else requests[0]
    explanation = subject.explanation
    concurrent_requests, concurrency_finding = find_concurrent_requests(
        subject.segment_data, subject.span_key
    )

    request_range = TimeRange(to_unix_us(explanation.start), to_unix_us(explanation.end))
    charted_range = request_range.widen(max(request_range.length_us // 4, SECOND_US))
    expired_ranges = expired_ranges_by_node.get(make_stable_id(explanation.node), [])
    have_samples_expired = any(charted_range.overlaps(expired_range) for expired_range in expired_ranges)
    return RequestPage(
        request=explanation,
        trace_url=links.build_trace_url(explanation.trace_id, request_range),
        same_id_requests=[
            row for request in requests if request.span_key != subject.span_key for row in _to_rows(request)
        ],
        omitted_spans=lookup.omitted_spans,
        concurrent_requests=concurrent_requests,
        concurrency_finding=concurrency_finding,
        start=to_datetime(charted_range.start_us),
        end=to_datetime(charted_range.end_us),
        tracks=_build_tracks(subject, charted_range, have_samples_expired),
    )


def _list_distinct_requests(lookup: RequestLookup) -> list[ExplainedRequest]:
    """Returns each request once, however many views saw it, the slowest first."""
    explanations = merge_request_views([request.explanation for request in lookup.explained])
    explanation_ids = {id(explanation) for explanation in explanations}
    requests = [request for request in lookup.explained if id(request.explanation) in explanation_ids]
    return sorted(requests, key=lambda request: -(request.explanation.e2e_seconds or 0))


def _find_request_by_span(
    requests: Sequence[ExplainedRequest], lookup: RequestLookup, span_key: str
) -> ExplainedRequest:
    """Returns the request with this span.

    A gateway's or a client's span may have been merged into the engine's. The result is then the request
    that ended closest in time to that span.
    """
    ends_us = lookup.spans["end_unix_us"][lookup.spans["span_key"].astype(str) == span_key]
    if ends_us.empty:
        raise NotFoundError("the trace is stored, but not the request of it that this link names")

    def rank(request: ExplainedRequest) -> tuple[bool, int]:
        return str(request.span_key) != span_key, abs(to_unix_us(request.explanation.end) - ends_us.iloc[0])

    return min(requests, key=rank)


def _to_rows(request: ExplainedRequest) -> list[RequestRow]:
    segment_requests = request.segment_data.segment.requests
    replica = request.segment_data.counters.replica
    stored_request = segment_requests[segment_requests["span_key"] == request.span_key]
    return build_request_rows(stored_request, {replica.id: replica})


def _build_tracks(
    request: ExplainedRequest, time_range: TimeRange, have_samples_expired: bool
) -> list[Track]:
    """Builds the tracks of the request's GPUs. If other processes shared them, their track comes first."""
    replica_series = request.segment_data.counters
    steps = counters.choose_sample_steps(time_range, replica_series.gpus)
    tracks = []
    neighbors = [
        process for process in replica_series.foreign_processes if process.key.gpu in replica_series.gpu_ids
    ]
    if neighbors:
        culprits = [culprit for incident in request.explanation.incidents for culprit in incident.culprits]
        tracks.append(
            counters.build_process_track(
                steps, panels.PROCESSES_ON_GPU, replica_series.replica_processes, neighbors, culprits
            )
        )
    if have_samples_expired and not replica_series.gpus:
        tracks.append(steps.build_empty_track(panels.HBM_BANDWIDTH, SAMPLES_EXPIRED_MESSAGE))
    else:
        tracks += counters.build_gpu_tracks(steps, replica_series.gpus)
    return drop_blank_tracks(tracks)

"""The deployment page."""

from collections.abc import Sequence
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from tailgauge.analysis import panels
from tailgauge.analysis.pages import latencies, patterns
from tailgauge.analysis.pages.fleet import gravest_first, is_silent
from tailgauge.analysis.served import Served
from tailgauge.analysis.summary import summarize
from tailgauge.analysis.tails import with_tails
from tailgauge.analysis.tracks import Steps, worth_showing
from tailgauge.model.incidents import Finding, Mark
from tailgauge.model.objectives import Latency
from tailgauge.model.pages.deployment import DeploymentPage, Filters, Latencies, WeekHour
from tailgauge.model.pages.fleet import MOST_INCIDENTS_LISTED
from tailgauge.model.requests import Replica
from tailgauge.model.summary import Coverage
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, Range, to_datetime
from tailgauge.model.windows import WINDOW_US
from tailgauge.service.queries import by_replica
from tailgauge.service.traffic import load_served
from tailgauge.store import steps
from tailgauge.store.baselines import load_redeploys
from tailgauge.store.cohorts import cohorts_of, load_cohorts
from tailgauge.store.database import Database
from tailgauge.store.incidents import load_all_findings
from tailgauge.store.notes import load_notes
from tailgauge.store.requests import load_replicas
from tailgauge.store.rollup_reads import Whose, load_cohorts_used, load_rollups, load_ttft_by_band
from tailgauge.store.rollups import load_activity
from tailgauge.store.windows import load_sample
from tailgauge_agent.errors import NotFoundError

_MOST_WINDOWS_ADDED_UP = 100_000
_MOST_WINDOWS_READ = 6000
_WEEK_MAP_US = 28 * DAY_US
_PANELS = (panels.LATENCY, panels.BATCH, panels.QUEUE, panels.KV_CACHE)


def window_steps(span: Range, replicas: int) -> Steps:
    is_long = replicas * span.length_us // WINDOW_US > _MOST_WINDOWS_ADDED_UP
    return Steps.over(span, steps.STEP_US if is_long else WINDOW_US)


def deployment(
    database: Database, name: str, span: Range, filters: Filters, zone: ZoneInfo, now_us: int
) -> DeploymentPage:
    with database.snapshot() as connection:
        if not (ever := [one for one in load_replicas(connection).values() if one.deployment == name]):
            raise NotFoundError(f"no deployment is called “{name}”")
        activity = load_activity(connection, span)
        active = sorted((one for one in ever if one.id in activity), key=lambda one: one.label)
        chosen = [one for one in ever if filters.replica in (None, one.label)]
        serving, cohort_ids = (
            [one for one in active if one in chosen],
            cohorts_of(connection, filters.model, filters.tenant),
        )
        ids = [one.id for one in chosen]
        on_record = load_all_findings(connection, span, ids)
        found = load_served(
            connection, {name: serving}, activity, span, cohort_ids, max_windows=latencies.MAX_WINDOWS
        )
        grid = window_steps(span, len(serving))
        levels = steps.load_levels(connection, ids, span, grid.step_us)
        cohorts = load_cohorts(
            connection, load_cohorts_used(connection, [one.id for one in active], span)
        ).values()
        incidents = gravest_first([finding.incident for _, finding in on_record])
        figures = None
        if found:
            figures = _latencies(connection, found[0], Whose(ids, cohort_ids), span, filters, on_record, grid)
            figures.silent = is_silent(figures.summary, to_datetime(min(span.end_us, now_us)))
            figures.week = _week(
                connection, found[0], chosen, cohort_ids, figures.metric, min(span.end_us, now_us), zone
            )
            figures.week_finding = patterns.week_finding(figures.week, figures.metric)
        return DeploymentPage(
            latencies=figures,
            tracks=worth_showing(grid.track(panel, grid.of_windows(levels)) for panel in _PANELS),
            incidents=incidents[:MOST_INCIDENTS_LISTED],
            marks=list(map(Mark.of, incidents)),
            redeploys=load_redeploys(connection, ids, span),
            notes=load_notes(connection, chosen, span),
            choices={
                "replica": list(dict.fromkeys(one.label for one in active)),
                **{
                    key: sorted({getattr(one, key) for one in cohorts} - {None})
                    for key in ("tenant", "model")
                },
            },
        )


def _latencies(
    connection: sa.Connection,
    served: Served,
    whose: Whose,
    span: Range,
    filters: Filters,
    on_record: Sequence[tuple[int, Finding]],
    grid: Steps,
) -> Latencies:
    ids, lived = [one.id for one in served.replicas], served.ends.widened(MINUTE_US).cut_to(span)
    every = max(-(-len(ids) * lived.length_us // WINDOW_US // _MOST_WINDOWS_READ), 1)
    windows = load_sample(connection, ids, lived, every)
    covered = Coverage.of(served.replicas, steps.load_coverage(connection, ids, span))
    summary = summarize(served, covered, latencies.MAX_WINDOWS)
    findings = by_replica(on_record, ids)
    if whose.cohort_ids is None:  # Windows are of all tenants and models.
        summary = with_tails(summary, windows, findings)
    basis = Latency(summary.jitter.basis)
    metric = filters.metric or basis
    lead, values = served.leading(metric.column), getattr(summary, metric.column)
    incidents = [finding.incident for own in findings.values() for finding in own]
    replicas = latencies.replica_rows(
        served.nearest_to_engine(),
        metric,
        steps.load_levels_by_replica(connection, ids, span, grid.step_us),
        incidents,
    )
    with_ttft = [one.id for one in served.leading(Latency.TTFT.column).replicas if not one.role]
    by_prompt = patterns.by_prompt(
        load_ttft_by_band(connection, whose._replace(replica_ids=with_ttft), span.outer(MINUTE_US))
    )
    by_concurrency = patterns.by_concurrency(windows, findings, every > 1)
    return Latencies(
        summary=summary,
        metric=metric,
        bands=latencies.bands(lead, metric, values.count, metric is basis) if values else [],
        heatmap=latencies.heatmap(lead, metric, span),
        replicas=replicas,
        replicas_finding=latencies.replicas_finding(replicas, metric),
        by_prompt=by_prompt[0],
        by_prompt_finding=by_prompt[1],
        by_concurrency=by_concurrency[0],
        by_concurrency_finding=by_concurrency[1],
    )


def _week(
    connection: sa.Connection,
    served: Served,
    replicas: Sequence[Replica],
    cohort_ids: list[int] | None,
    metric: Latency,
    end_us: int,
    zone: ZoneInfo,
) -> list[WeekHour]:
    """Of the four weeks before the range's end, from the view that leads in the range."""
    viewpoint = served.led_by(metric.column)[0]
    own = [one for one in replicas if one.viewpoint == viewpoint]
    span = Range(end_us - _WEEK_MAP_US, end_us).outer(HOUR_US)
    rollups = load_rollups(
        connection, Whose([one.id for one in own], cohort_ids), span, HOUR_US, [metric.column]
    )
    weeks = Served(served.name, own, served.requests[:0], rollups, HOUR_US)
    return patterns.week_hours(weeks.leading(metric.column), metric, zone)

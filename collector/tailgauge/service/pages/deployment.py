"""The deployment page."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from tailgauge.analysis import panels
from tailgauge.analysis.pages import failures, latencies, patterns
from tailgauge.analysis.pages.fleet import gravest_first, is_silent
from tailgauge.analysis.pages.tail_verdicts import apply_objective_rules, judge_as_objective
from tailgauge.analysis.served import Served
from tailgauge.analysis.summary import summarize
from tailgauge.analysis.tracks import Steps, worth_showing
from tailgauge.model.incidents import Finding, Mark
from tailgauge.model.objectives import Latency
from tailgauge.model.pages.deployment import DeploymentPage, Filters, Latencies
from tailgauge.model.pages.fleet import MOST_INCIDENTS_LISTED
from tailgauge.model.requests import Replica
from tailgauge.model.summary import Coverage
from tailgauge.model.times import MINUTE_US, Range, to_datetime
from tailgauge.model.windows import WINDOW_US
from tailgauge.service.tails import add_tails, by_replica
from tailgauge.service.traffic import JUDGED, for_summaries, load_served
from tailgauge.store import steps
from tailgauge.store.baselines import load_redeploys
from tailgauge.store.cohorts import cohorts_of, load_cohorts
from tailgauge.store.database import Database
from tailgauge.store.incidents import load_all_findings
from tailgauge.store.notes import load_notes
from tailgauge.store.requests import load_replicas
from tailgauge.store.rollup_reads import Detail, Whose, load_cohorts_used, load_totals
from tailgauge.store.terms import load_history
from tailgauge.store.windows import load_sample
from tailgauge_agent.errors import NotFoundError

_MOST_WINDOWS_ADDED_UP = 100_000
_MOST_WINDOWS_READ = 6000
_PANELS = (panels.LATENCY, panels.BATCH, panels.QUEUE, panels.KV_CACHE)


def window_steps(span: Range, replicas: int) -> Steps:
    is_long = replicas * span.length_us // WINDOW_US > _MOST_WINDOWS_ADDED_UP
    return Steps.over(span, steps.STEP_US if is_long else WINDOW_US)


class Selection(NamedTuple):
    active: list[Replica]  # All of the deployment's that served in the range.
    chosen: list[Replica]  # Those that fit the filter, whenever they served.
    whose: Whose
    served: Served | None


def select(
    connection: sa.Connection, name: str, span: Range, filters: Filters, max_windows: int, is_pooled: bool
) -> Selection:
    """Pooled, its roll-ups do not tell the replicas of one view apart."""
    if not (ever := [one for one in load_replicas(connection).values() if one.deployment == name]):
        raise NotFoundError(f"no deployment is called “{name}”")
    activity = load_totals(connection, span)
    active = sorted((one for one in ever if one.id in activity), key=lambda one: one.label)
    chosen = [one for one in ever if filters.replica in (None, one.label)]
    whose = Whose([one.id for one in chosen], cohorts_of(connection, filters.model, filters.tenant))
    serving = {name: [one for one in active if one in chosen]}
    detail = for_summaries(serving) if is_pooled else Detail(JUDGED)
    detail = detail._replace(timed={*JUDGED, (filters.metric or Latency.TPOT).column})
    found = load_served(
        connection, serving, activity, span, whose.cohort_ids, max_windows=max_windows, detail=detail
    )
    return Selection(active, chosen, whose, found[0] if found else None)


def deployment(database: Database, name: str, span: Range, filters: Filters, now_us: int) -> DeploymentPage:
    with database.snapshot() as connection:
        active, chosen, whose, served = select(
            connection, name, span, filters, latencies.MAX_WINDOWS, is_pooled=True
        )
        ids = whose.replica_ids
        on_record = load_all_findings(connection, span, ids)
        grid = window_steps(span, sum(one in chosen for one in active))
        levels = steps.load_levels(connection, ids, span, grid.step_us)
        used = load_cohorts_used(connection, [one.id for one in active], span)
        cohorts = load_cohorts(connection, used).values()
        incidents = gravest_first([finding.incident for _, finding in on_record])
        figures = _latencies(connection, served, whose, span, filters, on_record) if served else None
        if figures:
            figures.silent = is_silent(figures.summary, to_datetime(min(span.end_us, now_us)))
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
) -> Latencies:
    ids, lived = [one.id for one in served.replicas], served.ends.widened(MINUTE_US).cut_to(span)
    every = max(-(-len(ids) * lived.length_us // WINDOW_US // _MOST_WINDOWS_READ), 1)
    windows = load_sample(connection, ids, lived, every)
    covered = Coverage.of(served.replicas, steps.load_coverage(connection, ids, span))
    summary = summarize(served, covered, latencies.MAX_WINDOWS)
    findings = by_replica(on_record, ids)
    if whose.cohort_ids is None:  # Windows are of all tenants and models.
        summary = add_tails(connection, summary, ids, span, on_record)
    basis = Latency(summary.jitter.basis)
    metric = filters.metric or basis
    lead, values = served.leading(metric.column), getattr(summary, metric.column)
    by_concurrency, finding = patterns.by_concurrency(windows, findings, every > 1)
    terms = load_history(connection).terms_at(span.end_us)
    bands = latencies.bands(lead, metric, values.count, metric is basis) if values else []
    for band in bands:
        band.verdict = band.verdict and apply_objective_rules(band.verdict, basis, terms)
    return Latencies(
        summary=judge_as_objective(summary, terms),
        metric=metric,
        bands=bands,
        heatmap=latencies.heatmap(lead, metric, span),
        failures=failures.failure_track(served, span) if summary.errors else None,
        failing_ratio=failures.failing_ratio(served) if summary.errors else None,
        by_concurrency=by_concurrency,
        by_concurrency_finding=finding,
    )

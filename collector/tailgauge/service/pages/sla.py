"""The SLA page."""

from tailgauge.analysis.pages import sla
from tailgauge.analysis.sla.books import Books
from tailgauge.model.pages.sla import BurnDown, SlaPage
from tailgauge.model.sla_captions import owed_to_tenants, staleness_sentence
from tailgauge.model.standings import Standing, Standings, Subject
from tailgauge.model.times import MINUTE_US, Range, floor_to, to_datetime, to_unix_us
from tailgauge.store.database import Database
from tailgauge.store.ledger import StoredLedger
from tailgauge.store.requests import load_replicas
from tailgauge.store.rollups import load_activity
from tailgauge.store.terms import load_history


def sla_page(
    database: Database, standings: Standings, objective: str | None, subject: Subject, now_us: int
) -> SlaPage:
    """Without an objective, the burn-down is of the worst that has a budget."""
    ordered = sla.worst_first(standings.objectives)
    if objective is None:
        chosen = (one for one in ordered if one.budget and one.budget.left_ratio is not None)
    else:
        chosen = (one for one in ordered if (one.objective, one.subject) == (objective, subject))
    standing = next(chosen, None)
    return SlaPage(
        as_of=standings.as_of,
        staleness=staleness_sentence(standings.as_of, to_datetime(now_us)),
        headline=sla.headline(ordered) + owed_to_tenants(standings.credits),
        caveats=standings.caveats,
        credits=[credit for credit in standings.credits if credit.is_owed],
        standings=ordered,
        burn_down=_burn_down(database, standing) if standing else None,
    )


def _burn_down(database: Database, standing: Standing) -> BurnDown | None:
    span = Range(to_unix_us(standing.start), to_unix_us(standing.end))
    with database.snapshot() as connection:
        history, activity = load_history(connection), load_activity(connection, span)
        version = next((one for one in history.current if one.objective.name == standing.objective), None)
        if not version or version.number != standing.version:  # It has just been changed.
            return None
        own = [
            key
            for key, one in load_replicas(connection).items()
            if standing.deployment in (None, one.deployment)
        ]
        first_us = min(
            (activity[key].first_end_unix_us for key in own if key in activity), default=span.start_us
        )
        edges_us = sla.burn_edges_us(span.cut_to(Range(floor_to(first_us, MINUTE_US), span.end_us)))
        ledger = StoredLedger(connection, own, pooled=not version.objective.looks_at_cohorts)
        return sla.burn_down(standing, version, Books(ledger, history, span), edges_us)

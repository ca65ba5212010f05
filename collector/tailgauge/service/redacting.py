"""Applies the redaction for tenants, with the names of the tenants that are on record."""

from collections.abc import Collection
from functools import partial

import sqlalchemy as sa

from tailgauge.analysis.sla.redaction import neutral_names, redact_report
from tailgauge.model.objectives import TAIL_RATIO_NAME
from tailgauge.model.sla_report import Report
from tailgauge.model.standings import Standings
from tailgauge.store.reports import load_tenants_called
from tailgauge.store.terms import load_history


def redact_for_reader(connection: sa.Connection, report: Report) -> Report:
    """Redacts a tenant's report, and leaves the fleet's as it is."""
    if report.tenant is None:
        return report
    return redact_report(report, partial(_find_other_tenants, connection, report.tenant))


def redact_standings(connection: sa.Connection, standings: Standings, tenant: str) -> None:
    """Renames, in place, the objectives whose names would tell the tenant of another."""
    renamed = neutral_names(standings.objectives, partial(_find_other_tenants, connection, tenant))
    for standing in standings.objectives:
        standing.objective = renamed.get(standing.objective, standing.objective)
    for credit in standings.credits:
        credit.objective = renamed.get(credit.objective, credit.objective)


def _find_other_tenants(connection: sa.Connection, reader: str, names: Collection[str]) -> set[str]:
    promised = {(version.objective.tenant or "").lower() for version in load_history(connection).versions}
    tenants = load_tenants_called(connection, names) | promised.intersection(names)
    return tenants - {reader.lower(), TAIL_RATIO_NAME, *TAIL_RATIO_NAME.split("-")}

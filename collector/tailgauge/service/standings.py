"""How the objectives stand now, each over its own period."""

from tailgauge.analysis.sla.assessor import Assessor
from tailgauge.analysis.sla.books import Books
from tailgauge.analysis.sla.caveats import fleet_caveats, tenant_caveats
from tailgauge.analysis.sla.credits import credit_of, credits_of_tenants
from tailgauge.model.history import History
from tailgauge.model.ledger import Ledger
from tailgauge.model.objectives import MAX_ROLLING_DAYS
from tailgauge.model.standings import Standings
from tailgauge.model.times import DAY_US, MINUTE_US, Range, ceil_to, to_datetime
from tailgauge.service.counting import catch_up
from tailgauge.service.redacting import redact_standings
from tailgauge.store.database import Database
from tailgauge.store.ledger import StoredLedger
from tailgauge.store.terms import load_history


def with_budgets(span: Range) -> Range:
    """All that the budgets at the range's end can reach back to."""
    return Range(min(span.start_us, span.end_us - (MAX_ROLLING_DAYS + 1) * DAY_US), span.end_us)


def standings(database: Database, now_us: int, fold: bool = True, tenant: str | None = None) -> Standings:
    """Judges every objective, for the fleet or by one tenant's requests alone.

    There is no need to `fold` where all that had arrived by `now_us` is folded.
    """
    end_us = ceil_to(now_us, MINUTE_US)
    catch_up(database, with_budgets(Range(end_us, end_us)), now_us, fold)
    with database.snapshot() as connection:
        judged = _judge(StoredLedger(connection), load_history(connection), now_us, tenant)
        if tenant:
            redact_standings(connection, judged, tenant)
    return judged


def _judge(ledger: Ledger, history: History, now_us: int, tenant: str | None) -> Standings:
    end_us = ceil_to(now_us, MINUTE_US)
    periods = {version: history.budget_range(version, end_us) for version in history.current}
    reach = Range(min((period.start_us for period in periods.values()), default=end_us), end_us)
    books = Books(ledger, history, reach)
    assessor = Assessor(books, tenant)
    judged = Standings(as_of=to_datetime(now_us), objectives=[])
    for version, period in periods.items():
        for subject in assessor.subjects(version, period):
            standing = assessor.standing(version, subject, period)
            standing.budget = assessor.budget(version, subject, end_us)
            judged.objectives.append(standing)
            if version.objective.credits:
                judged.credits.append(credit_of(assessor, version, standing, period, history.zone, False))
        if tenant is None:
            judged.credits += credits_of_tenants(assessor, version, period, period, history.zone)
    if tenant is None:
        judged.caveats = list(fleet_caveats(books, assessor.missing_finder, reach))
    else:
        used = {
            cell.audience.deployment for cell in books.cells(reach, None) if cell.audience.tenant == tenant
        }
        judged.caveats = list(tenant_caveats(books, reach, tenant, used))
    return judged

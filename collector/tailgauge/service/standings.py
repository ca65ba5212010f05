"""How the objectives stand now, each over its own period."""

from tailgauge.analysis.sla.assessor import Assessor
from tailgauge.analysis.sla.books import Books
from tailgauge.model.objectives import MAX_ROLLING_DAYS
from tailgauge.model.standings import Standings
from tailgauge.model.times import DAY_US, MINUTE_US, Range, ceil_to, to_datetime
from tailgauge.service.counting import catch_up
from tailgauge.store.database import Database
from tailgauge.store.ledger import StoredLedger
from tailgauge.store.terms import load_history


def with_budgets(span: Range) -> Range:
    """All that the budgets at the range's end can reach back to."""
    return Range(min(span.start_us, span.end_us - (MAX_ROLLING_DAYS + 1) * DAY_US), span.end_us)


def standings(database: Database, now_us: int, fold: bool = True) -> Standings:
    """There is no need to `fold` where all that had arrived by `now_us` is folded."""
    end_us = ceil_to(now_us, MINUTE_US)
    catch_up(database, with_budgets(Range(end_us, end_us)), now_us, fold)
    found = []
    with database.snapshot() as connection:
        history = load_history(connection)
        assessor = Assessor(Books(StoredLedger(connection), history, Range(end_us, end_us)))
        for version in history.current:
            span = assessor.budget_range(version, end_us)
            for subject in assessor.subjects(version, span):
                standing = assessor.standing(version, subject, span)
                standing.budget = assessor.budget(version, subject, end_us)
                found.append(standing)
    return Standings(as_of=to_datetime(now_us), objectives=found)

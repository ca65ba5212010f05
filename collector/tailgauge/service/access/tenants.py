"""What the holder of a one-tenant token is told."""

from tailgauge.analysis.sla.assessor import Assessor
from tailgauge.analysis.sla.books import Books
from tailgauge.model.access import Grant
from tailgauge.model.names import clean_name
from tailgauge.model.standings import Standings
from tailgauge.model.times import MINUTE_US, Range, ceil_to, to_datetime
from tailgauge.service.counting import catch_up
from tailgauge.service.standings import with_budgets
from tailgauge.store.database import Database
from tailgauge.store.ledger import StoredLedger
from tailgauge.store.terms import load_history
from tailgauge_agent.credentials import DeniedError


def tenant_for(caller: Grant, asked: str | None) -> str | None:
    """The refusal is the same whether or not the other tenant exists."""
    if caller.tenant and asked is not None and clean_name(asked) != caller.tenant:
        raise DeniedError(f"your access is to tenant {caller.tenant} only")
    return caller.tenant or asked


def standings_of(database: Database, tenant: str, now_us: int) -> Standings:
    """Every objective is judged by this tenant's requests alone, as in its report."""
    now = Range(end_us := ceil_to(now_us, MINUTE_US), end_us)
    catch_up(database, with_budgets(now), now_us)
    with database.snapshot() as connection:
        history = load_history(connection)
        assessor = Assessor(Books(StoredLedger(connection), history, now), tenant)
        found = [
            assessor.standing(version, subject, span).model_copy(
                update={"budget": assessor.budget(version, subject, end_us)}
            )
            for version in history.current
            for span in [assessor.budget_range(version, end_us)]
            for subject in assessor.subjects(version, span)
        ]
    return Standings(as_of=to_datetime(now_us), objectives=found)

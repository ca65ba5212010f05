"""Loads the SLA page's objectives, and the burn-down of one error budget."""

from collections.abc import Sequence

from tailgauge.analysis.pages.sla import build_burn_down, describe_statuses, sort_statuses
from tailgauge.analysis.slo.reader import SliReader
from tailgauge.model.pages.sla import BurnDown, SlaPage
from tailgauge.model.slo.captions import describe_staleness, describe_tenant_credits
from tailgauge.model.slo.status import SloStatus, SloStatuses, SloSubject
from tailgauge.model.times import MINUTE_US, TimeRange, floor_to, to_datetime, to_unix_us
from tailgauge.store.db.database import Database
from tailgauge.store.slo.activity import load_first_traffic_times
from tailgauge.store.slo.policies import load_policy_history
from tailgauge.store.slo.sli_source import DatabaseSliSource
from tailgauge.store.telemetry.dimensions import load_replicas


def load_sla_page(
    database: Database, slo_statuses: SloStatuses, objective: str | None, subject: SloSubject, now_us: int
) -> SlaPage:
    """Loads the page. `objective` and `subject` choose the error budget whose burn-down is charted."""
    statuses = sort_statuses(slo_statuses.objectives)
    charted_status = _choose_charted_status(statuses, objective, subject)
    return SlaPage(
        as_of=slo_statuses.as_of,
        staleness=describe_staleness(slo_statuses.as_of, to_datetime(now_us)),
        headline=describe_statuses(statuses) + describe_tenant_credits(slo_statuses.credits),
        caveats=slo_statuses.caveats,
        credits=[credit for credit in slo_statuses.credits if credit.is_owed],
        statuses=statuses,
        burn_down=_load_burn_down(database, charted_status) if charted_status else None,
    )


def _choose_charted_status(
    sorted_statuses: Sequence[SloStatus], objective: str | None, subject: SloSubject
) -> SloStatus | None:
    """Returns the requested status. If none was requested, it returns the worst whose budget is known."""
    for status in sorted_statuses:
        if objective is None and status.budget and status.budget.min_left_ratio is not None:
            return status
        if status.objective == objective and status.subject == subject:
            return status
    return None


def _load_burn_down(database: Database, status: SloStatus) -> BurnDown | None:
    """Reads the objective's bad events over its period, and turns them into its burn-down."""
    period = TimeRange(to_unix_us(status.start), to_unix_us(status.end))
    with database.snapshot() as connection:
        history = load_policy_history(connection)
        versions_by_name = {version.objective.name: version for version in history.current_versions}
        version = versions_by_name.get(status.objective)
        if not version or version.number != status.version:
            return None  # The objective has changed since its status was computed.
        replica_ids = [
            replica.id
            for replica in load_replicas(connection).values()
            if status.deployment in (None, replica.deployment)
        ]

        # The chart begins with the first request, which may be long after the period began.
        first_times_us = load_first_traffic_times(connection, period)
        first_request_us = min(
            (first_times_us[replica_id] for replica_id in replica_ids if replica_id in first_times_us),
            default=period.start_us,
        )
        charted_range = period.clip_to(TimeRange(floor_to(first_request_us, MINUTE_US), period.end_us))
        source = DatabaseSliSource(
            connection, replica_ids, use_totals=not version.objective.is_cohort_specific
        )
        return build_burn_down(status, version, SliReader(source, history, period), charted_range)

"""The fleet page."""

from tailgauge.analysis.pages.failures import failing_ratio
from tailgauge.analysis.pages.fleet import fleet_page
from tailgauge.analysis.pages.tail_verdicts import judge_as_objective
from tailgauge.analysis.served import Served
from tailgauge.analysis.summary import summarize
from tailgauge.model.pages.fleet import MOST_INCIDENTS_LISTED, FleetPage
from tailgauge.model.standings import Standings
from tailgauge.model.summary import Coverage, DeploymentSummary
from tailgauge.model.times import DAY_US, MINUTE_US, Range, to_datetime
from tailgauge.service.queries import known_deployments
from tailgauge.service.traffic import by_deployment, load_served
from tailgauge.store.alerts import load_alerts
from tailgauge.store.baselines import load_redeploys
from tailgauge.store.database import Database
from tailgauge.store.incidents import count_ended, load_latest, load_open
from tailgauge.store.requests import load_replicas
from tailgauge.store.rollups import load_activity
from tailgauge.store.series import load_last_samples
from tailgauge.store.steps import load_coverage
from tailgauge.store.terms import load_history

_SPARKLINE_WINDOWS = 30
_MAX_EXACT_REQUESTS = 20_000


def fleet(
    database: Database, span: Range, search: str, standings: Standings | None, now_us: int
) -> FleetPage:
    end_us = min(span.end_us, now_us)
    with database.snapshot() as connection:
        known = [one for one in known_deployments(connection) if search.casefold() in one.name.casefold()]
        names, activity = {one.name for one in known}, load_activity(connection, span)
        groups = {name: own for name, own in by_deployment(connection, activity).items() if name in names}
        ids = [replica.id for own in groups.values() for replica in own]
        served = load_served(
            connection, groups, activity, span, None, _MAX_EXACT_REQUESTS, _SPARKLINE_WINDOWS
        )
        covered, redeploys = load_coverage(connection, ids, span), load_redeploys(connection, ids, span)
        ever = [key for key, one in load_replicas(connection).items() if one.deployment in names]
        incidents, ended = (
            load_latest(connection, span, ever, MOST_INCIDENTS_LISTED),
            count_ended(connection, span),
        )
        open_now = sum(map(len, load_open(connection).values()))
        heard = load_last_samples(connection, span.start_us - DAY_US)
        firing = [one.alert for one in load_alerts(connection)]
        terms = load_history(connection).terms_at(end_us)
    last_samples = {
        name: {
            one.node: to_datetime(min(heard[one.node], end_us))
            for one in own
            # A node that it has left is no longer its concern.
            if one.node in heard
            and activity[one.id].last_end_unix_us > min(latest_us, end_us) - 5 * MINUTE_US
        }
        for name, own in groups.items()
        for latest_us in [max(activity[one.id].last_end_unix_us for one in own)]
    }
    return fleet_page(
        known,
        [judge_as_objective(_summary(one, covered), terms) for one in served],
        incidents,
        ended,
        redeploys,
        last_samples,
        standings,
        sorted(firing, key=lambda one: -one.severity.rank),
        to_datetime(end_us),
        {one.name: failing_ratio(one) for one in served},
        open_now,
    )


def _summary(served: Served, covered: dict[int, Coverage]) -> DeploymentSummary:
    return summarize(served, Coverage.of(served.replicas, covered), _SPARKLINE_WINDOWS)

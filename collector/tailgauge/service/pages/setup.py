"""Reads what the set-up page needs."""

from tailgauge.analysis.pages.fleet import SILENT_AFTER
from tailgauge.analysis.pages.setup import LATELY_US, Connected, check_tenants, setup_page
from tailgauge.analysis.summary import summarize
from tailgauge.model.config import Config
from tailgauge.model.pages.setup import SetupPage
from tailgauge.model.summary import Coverage
from tailgauge.model.times import MINUTE_US, Range, to_datetime
from tailgauge.model.views import Depth, depth_of
from tailgauge.model.windows import WINDOW_US
from tailgauge.readers.losses import LOST_ON_THE_WAY
from tailgauge.service.traffic import by_deployment, load_served
from tailgauge.store.database import Database
from tailgauge.store.ledger import StoredLedger
from tailgauge.store.rollups import load_activity
from tailgauge.store.series import load_last_samples
from tailgauge.store.skips import count_skips
from tailgauge.store.steps import load_coverage, load_levels_by_replica


def load_setup_page(database: Database, config: Config, now_us: int) -> SetupPage:
    time_range = Range(now_us - LATELY_US, now_us + 1).outer(MINUTE_US)
    with database.snapshot() as connection:
        activity = load_activity(connection, time_range)
        groups = by_deployment(connection, activity)
        deployments = load_served(connection, groups, activity, time_range, None, 0, 1)
        covered = load_coverage(connection, list(activity), time_range)
        levels = load_levels_by_replica(connection, list(activity), time_range, WINDOW_US)
        last_samples_us = load_last_samples(connection, time_range.start_us)
        skipped = count_skips(connection, time_range)
        cells = StoredLedger(connection).cells(time_range, None)
    connected = [
        Connected(
            summarize(served, Coverage.of(served.replicas, covered), 1),
            [
                replica
                for replica in served.replicas
                if depth_of(replica, served.replicas) is Depth.FULLY
                and activity[replica.id].last_end_unix_us >= time_range.start_us
            ],
            levels,
        )
        for served in deployments
    ]
    agents = {
        node: to_datetime(now_us) - to_datetime(at_us) <= SILENT_AFTER
        for node, at_us in last_samples_us.items()
    }
    tenants = check_tenants(cells, config)
    return setup_page(
        connected, agents, skipped, len(config.destinations), tenants, LOST_ON_THE_WAY in skipped
    )

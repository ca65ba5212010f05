"""Reports how far each Prometheus that the collector follows has been read."""

import sqlalchemy as sa

from tailgauge.model.config import CollectorConfig, FollowedPrometheus
from tailgauge.model.prometheus_status import SourceState, SourceStatus
from tailgauge.model.times import MINUTE_US, to_datetime
from tailgauge.store.prometheus.sources import SourceProgress, load_progress

# A source is still catching up while its reading is this much further behind than its `delay` asks.
_MAX_LAG_US = 2 * MINUTE_US


def load_source_statuses(
    connection: sa.Connection, config: CollectorConfig, now_us: int
) -> list[SourceStatus]:
    """Returns the state of each `[[prometheus]]` in the config."""
    progress_by_name = load_progress(connection) if config.prometheus_servers else {}
    return [
        _describe(server, progress_by_name.get(server.name), now_us) for server in config.prometheus_servers
    ]


def _describe(server: FollowedPrometheus, progress: SourceProgress | None, now_us: int) -> SourceStatus:
    if not progress or progress.digest != server.digest:
        return SourceStatus(name=server.name, url=server.safe_url, state="starting")

    has_read = progress.read_until_us > progress.read_from_us
    state: SourceState = "following"
    if progress.error:
        state = "failing"
    elif not has_read:
        state = "starting"
    elif progress.read_until_us < now_us - server.delay_us - _MAX_LAG_US:
        state = "catching_up"
    return SourceStatus(
        name=server.name,
        url=server.safe_url,
        state=state,
        read_from=to_datetime(progress.read_from_us) if has_read else None,
        read_until=to_datetime(progress.read_until_us) if has_read else None,
        engines=progress.engines,
        error=progress.error,
        failing_since=to_datetime(progress.failing_since_us) if progress.failing_since_us else None,
    )

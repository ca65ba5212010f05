"""The lower half of the deployment page. The browser draws the upper half while it is worked out."""

from collections.abc import Sequence
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from tailgauge.analysis.pages import latencies, patterns
from tailgauge.analysis.served import Served
from tailgauge.model.objectives import Latency
from tailgauge.model.pages.deployment import Breakdowns, Filters, WeekHour
from tailgauge.model.requests import Replica
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, Range
from tailgauge.service.pages.deployment import select, window_steps
from tailgauge.service.traffic import for_summaries
from tailgauge.store import steps
from tailgauge.store.database import Database
from tailgauge.store.incidents import count_by_replica
from tailgauge.store.rollup_reads import Whose, load_rollups, load_ttft_by_band
from tailgauge_agent.errors import NotFoundError

_WEEK_MAP_US = 28 * DAY_US


def breakdowns(
    database: Database, name: str, span: Range, filters: Filters, zone: ZoneInfo, now_us: int
) -> Breakdowns:
    metric = filters.metric or Latency.TPOT
    with database.snapshot() as connection:
        _, chosen, whose, served = select(
            connection, name, span, filters, latencies.SPARKLINE_WINDOWS, is_pooled=False
        )
        if not served:
            raise NotFoundError("no request ended in this range")
        ids = [one.id for one in served.replicas]
        levels = steps.load_levels_by_replica(connection, ids, span, window_steps(span, len(ids)).step_us)
        incidents = count_by_replica(connection, span, ids)
        with_ttft = [one.id for one in served.leading(Latency.TTFT.column).replicas if not one.role]
        by_band = load_ttft_by_band(connection, whose._replace(replica_ids=with_ttft), span.outer(MINUTE_US))
        week = _week(connection, served, chosen, whose.cohort_ids, metric, min(span.end_us, now_us), zone)
    replicas = latencies.replica_rows(served.nearest_to_engine(), metric, levels, incidents)
    by_prompt, by_prompt_finding = patterns.by_prompt(by_band)
    return Breakdowns(
        replicas=replicas,
        replicas_finding=latencies.replicas_finding(replicas, metric),
        by_prompt=by_prompt,
        by_prompt_finding=by_prompt_finding,
        week=week,
        week_finding=patterns.week_finding(week, metric),
    )


def _week(
    connection: sa.Connection,
    served: Served,
    replicas: Sequence[Replica],
    cohort_ids: list[int] | None,
    metric: Latency,
    end_us: int,
    zone: ZoneInfo,
) -> list[WeekHour]:
    """Of the four weeks before the range's end, from the view that leads in the range."""
    viewpoint = served.led_by(metric.column)[0]
    own = [one for one in replicas if one.viewpoint == viewpoint]
    span = Range(end_us - _WEEK_MAP_US, end_us).outer(HOUR_US)
    stand_ins = for_summaries({served.name: own}).stand_ins
    whose = Whose([one.id for one in own], cohort_ids)
    rollups = load_rollups(connection, whose, span, HOUR_US, [metric.column], stand_ins)
    weeks = Served(served.name, own, served.requests[:0], rollups, HOUR_US)
    return patterns.week_hours(weeks.leading(metric.column), metric, zone)

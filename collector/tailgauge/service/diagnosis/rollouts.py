"""Finds the rollouts in a time range, from the stored labels of engines and comparisons of baselines."""

from collections.abc import Iterable

import sqlalchemy as sa

from tailgauge.analysis.diagnosis.baseline.rollouts import find_rollouts
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import DAY_US, TimeRange, to_unix_us
from tailgauge.store.diagnosis.baselines import load_redeploys
from tailgauge.store.diagnosis.engine_records import load_engine_records

# A rollout that reaches into a range is looked at whole, so that every range shows it the same way.
_MARGIN_US = DAY_US


def load_rollouts(
    connection: sa.Connection, replicas: Iterable[Replica], time_range: TimeRange
) -> list[Rollout]:
    """Return the rollouts of these replicas' deployments that touch the range, the oldest first."""
    replicas = list(replicas)
    wide_range = TimeRange(time_range.start_us - _MARGIN_US, time_range.end_us + _MARGIN_US)
    engines = load_engine_records(connection, {replica.deployment for replica in replicas}, wide_range)
    redeploys = load_redeploys(connection, [replica.id for replica in replicas], wide_range)
    return [
        rollout
        for rollout in find_rollouts(engines, redeploys)
        if to_unix_us(rollout.at) < time_range.end_us and to_unix_us(rollout.last_at) >= time_range.start_us
    ]

"""Loads the labels of engines, from which rollouts are found."""

from collections.abc import Collection

import sqlalchemy as sa

from tailgauge.model.diagnosis.rollouts import EngineRecord
from tailgauge.model.times import TimeRange
from tailgauge.store.db import sql, tables

_SETUP_LABELS = ("model", "version", "image", "config", "settings")


def load_engine_records(
    connection: sa.Connection, deployments: Collection[str], time_range: TimeRange
) -> list[EngineRecord]:
    """Return the engines that ran in the range, of those of the deployments that had more than one setup."""
    series = tables.series.c
    deployment = sa.literal_column("labels ->> 'deployment'", sa.Text)  # Exactly as in the index.
    is_wanted = sa.and_(
        series.scope == "engine",
        series.first_time < time_range.end_us,
        series.last_time >= time_range.start_us,
    )
    setup = sa.tuple_(*(series.labels[label].astext for label in _SETUP_LABELS))
    changed_deployments = connection.scalars(
        sa.select(deployment)
        .where(is_wanted, deployment.in_(deployments))
        .group_by(deployment)
        .having(sa.func.count(sa.distinct(setup)) > 1)
    ).all()
    if not changed_deployments:
        return []
    query = sa.select(
        series.node, series.labels, sql.to_unix_us(series.first_time), sql.to_unix_us(series.last_time)
    ).where(is_wanted, deployment.in_(changed_deployments))
    return [
        EngineRecord(node, labels, TimeRange(first_us, last_us))
        for node, labels, first_us, last_us in connection.execute(query)
    ]

"""Series without their samples: what exists, and when it was last heard."""

import sqlalchemy as sa

from tailgauge.model.samples import KnownSeries, SeriesKey
from tailgauge.model.times import Range
from tailgauge.store import tables

_TABLE = tables.series


def load_hardware(connection: sa.Connection, span: Range) -> list[KnownSeries]:
    """The GPUs and hosts whose samples reach into the range."""
    query = sa.select(_TABLE).where(
        _TABLE.c.scope.in_(["gpu", "host"]),
        _TABLE.c.first_time <= span.end_us,
        _TABLE.c.last_time >= span.start_us,
    )
    return [
        KnownSeries(SeriesKey(row.node, row.scope, row.source_id, row.gpu), row.labels, row.last_time)
        for row in connection.execute(query)
    ]


def load_last_samples(connection: sa.Connection, since_us: int) -> dict[str, int]:
    """By node."""
    query = sa.select(_TABLE.c.node, sa.func.max(_TABLE.c.last_time)).where(_TABLE.c.last_time >= since_us)
    return dict(connection.execute(query.group_by(_TABLE.c.node)).all())

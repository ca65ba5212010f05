"""Series without their samples: what exists, and when it was last heard."""

from itertools import pairwise

import numpy as np
import sqlalchemy as sa

from tailgauge.model.samples import KnownSeries, Series, SeriesKey
from tailgauge.model.times import Range
from tailgauge.store import tables

_TABLE = tables.series
_HARDWARE_SCOPES = ("gpu", "host")
# A stored period begins this long before its first sample, so that shorter pauses leave no hole in it.
_MAX_PAUSE_MS = 60_000


def format_sampled_periods(series: Series) -> str | None:
    """Writes when a GPU or host was sampled, as a multirange for `sampled_unix_ms`."""
    if series.key.scope not in _HARDWARE_SCOPES:
        return None
    ends_ms = series.samples.time_unix_ms
    starts_ms = ends_ms - series.samples.interval_ms - _MAX_PAUSE_MS
    edges = [0, *(np.flatnonzero(starts_ms[1:] > ends_ms[:-1]) + 1).tolist(), len(ends_ms)]
    return (
        "{" + ",".join(f"[{starts_ms[first]},{ends_ms[stop - 1]}]" for first, stop in pairwise(edges)) + "}"
    )


def load_hardware(connection: sa.Connection, span: Range) -> list[KnownSeries]:
    """The GPUs and hosts whose samples reach into the range."""
    query = sa.select(_TABLE).where(
        _TABLE.c.scope.in_(_HARDWARE_SCOPES),
        _TABLE.c.first_time <= span.end_us,
        _TABLE.c.last_time >= span.start_us,
    )
    return [
        KnownSeries(
            SeriesKey(row.node, row.scope, row.source_id, row.gpu),
            row.labels,
            row.last_time,
            [
                Range((before.upper - 1) * 1000, (after.lower + _MAX_PAUSE_MS) * 1000)
                for before, after in pairwise(row.sampled_unix_ms or ())
            ],
        )
        for row in connection.execute(query)
    ]


def load_last_samples(connection: sa.Connection, since_us: int) -> dict[str, int]:
    """By node."""
    query = sa.select(_TABLE.c.node, sa.func.max(_TABLE.c.last_time)).where(_TABLE.c.last_time >= since_us)
    return dict(connection.execute(query.group_by(_TABLE.c.node)).all())

"""When a deployment was heard from. It tells idle time from time that nobody monitored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailgauge.model.requests import Viewpoint

# In Postgres's byte order, so that rows are read without conversion. Rows that share a start add up.
SPAN_COUNTS = np.dtype([("start_us", ">i8"), ("requests", ">i8"), ("failed", "?")])
# These are fields of `Meter`.
ENGINE_FIELDS = (
    "engine_seconds",
    "checked_seconds",
    "unvouched_seconds",
    "finished_requests",
    "checked_spans",
)
ENGINE_COUNTS = np.dtype([("start_us", ">i8"), *((name, ">f8") for name in ENGINE_FIELDS)])
TENANT_COUNTS = np.dtype([("start_us", ">i8"), ("requests", ">i8"), ("has_tenant", "?")])

Rows = NDArray[Any]


class Activity(NamedTuple):
    """One deployment's counts, by minute or by hour."""

    spans: Mapping[Viewpoint, Rows]  # Of `SPAN_COUNTS`.
    engines: Rows  # Of `ENGINE_COUNTS`, with a row for each node.


NO_ACTIVITY = Activity({}, np.zeros(0, ENGINE_COUNTS))

"""Counts over time that show when a deployment sent spans, and when an agent could see its engines.

They are used to tell idle time from time that nobody monitored. A month has 43,200 minutes, so the counts
are NumPy record arrays rather than objects.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailgauge.model.telemetry.replicas import Viewpoint

# The dtypes are big-endian, like Postgres's binary format, so that rows are read without conversion.
# `start_us` is the start of a minute or an hour. Several rows may share a start, and then they add up.
SPAN_COUNTS_DTYPE = np.dtype([("start_us", ">i8"), ("requests", ">i8"), ("failed", "?")])
TENANT_COUNTS_DTYPE = np.dtype([("start_us", ">i8"), ("requests", ">i8"), ("has_tenant", "?")])
UNTRACED_COUNTS_DTYPE = np.dtype([("start_us", ">i8"), ("requests", ">i8")])
# The fields of `DeploymentUsage` that are about engines.
ENGINE_USAGE_FIELDS = (
    "engine_seconds",
    "checked_seconds",
    "unvouched_seconds",
    "finished_requests",
    "checked_spans",
)
ENGINE_COUNTS_DTYPE = np.dtype([("start_us", ">i8"), *((name, ">f8") for name in ENGINE_USAGE_FIELDS)])

CountRows = NDArray[Any]  # An array of one of the four dtypes above.


class DeploymentActivity(NamedTuple):
    """What one deployment's spans and engines counted, by minute or by hour."""

    spans: Mapping[Viewpoint, CountRows]  # For each view, rows of `SPAN_COUNTS_DTYPE`.
    engines: CountRows  # Rows of `ENGINE_COUNTS_DTYPE`, with a row for each node and step.
    # Rows of `UNTRACED_COUNTS_DTYPE`: the requests that engines' metrics report in the time without spans.
    untraced: CountRows = np.zeros(0, UNTRACED_COUNTS_DTYPE)


NO_ACTIVITY = DeploymentActivity({}, np.zeros(0, ENGINE_COUNTS_DTYPE))

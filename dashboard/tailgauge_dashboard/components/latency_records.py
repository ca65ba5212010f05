"""Turns a latency into the columns of a table's CSV."""

from collections.abc import Sequence

from tailgauge.model.latency.buckets import BoundedPercentiles
from tailgauge.model.latency.captions import PERCENTILE_NAMES
from tailgauge.model.latency.summary import Latency, Percentiles


def build_latency_record(
    latency: Latency | None, names: Sequence[str] = PERCENTILE_NAMES, prefix: str = ""
) -> dict[str, object]:
    """Returns a column for each percentile, and then those for a histogram's mean and bounds.

    Every latency has all the columns, and a percentile's own is empty unless spans give it.
    """
    exact = latency if isinstance(latency, Percentiles) else None
    bounded = latency if isinstance(latency, BoundedPercentiles) else None
    record: dict[str, object] = {f"{prefix}{name}_seconds": getattr(exact, name, None) for name in names}
    record[f"{prefix}mean_seconds"] = bounded.mean if bounded else None
    for name in names:
        for side in ("lower", "upper"):
            record[f"{prefix}{name}_{side}_seconds"] = getattr(getattr(bounded, name, None), side, None)
    return record

"""The `[metrics]` table: what the collector exports for Prometheus."""

from typing import Annotated

from pydantic import Field, StrictInt

from tailgauge.config.table import ConfigTable
from tailgauge.config.values import ValueFormat, reject_with
from tailgauge.model.config import CollectorConfig

# Each tenant takes about 180 series. Beyond this many, a scrape would hold up ingest for seconds.
_MAX_TENANTS = 500

_TenantCount = Annotated[
    StrictInt,
    Field(ge=0, le=_MAX_TENANTS),
    reject_with(f"must be a whole number from 0 to {_MAX_TENANTS}", "Write one, without quotes"),
    ValueFormat(f"a whole number from 0 to {_MAX_TENANTS}"),
]


class MetricsTable(ConfigTable):
    """What `/metrics` exports. See [Grafana](../guides/grafana.md#tenants)."""

    max_tenants: _TenantCount = Field(
        default=CollectorConfig.max_metric_tenants,
        description="How many of the busiest tenants the request counters and histograms name. A tenant"
        " counts once for each deployment that it uses. The rest are added up as `(other)`.",
    )

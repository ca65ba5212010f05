"""The whole file, as a `Config` or as all of its mistakes."""

from functools import cache
from pathlib import Path
from zoneinfo import ZoneInfo, available_timezones

from tailgauge.config import values
from tailgauge.config.alerting import read_heartbeat, read_policy, read_routes
from tailgauge.config.destinations import read_destinations
from tailgauge.config.document import open_document
from tailgauge.config.maintenance import read_maintenance
from tailgauge.config.mistakes import ConfigError, UnfitError, nearest
from tailgauge.config.objectives import read_objectives
from tailgauge.config.retention import read_retention
from tailgauge.config.server import read_server
from tailgauge.config.table import Fields, Table
from tailgauge.model.config import Config, ReportSchedule
from tailgauge.model.objectives import Costs, Terms

__all__ = ["ConfigError", "load_config"]


def load_config(path: Path, with_secrets: bool = True) -> Config:
    """Raises `ConfigError`. Without secrets no variable or other file is read, and placeholders stand in."""
    with open_document(path) as top:
        read_server(top)
        destinations = read_destinations(top, with_secrets)
        return Config(
            terms=_terms(top),
            policy=read_policy(top),
            destinations=tuple(filter(None, destinations.values())),
            routes=read_routes(top, destinations),
            heartbeat=read_heartbeat(top, with_secrets),
            schedule=_schedule(top),
            retention_days=read_retention(top),
        )


@cache
def _zones() -> list[str]:
    return sorted(available_timezones() - {"localtime"})  # That one differs between machines.


def _zone(value: object) -> str:
    if isinstance(value, str) and value.strip() in _zones():
        return value.strip()
    meant = nearest(value, _zones())
    mend = f'Did you mean "{meant}"?' if meant else 'Use a name such as "UTC" or "Europe/Berlin"'
    raise UnfitError("is not a time zone", mend)


_SLA: Fields = {
    "zone": ("zone", _zone),
    "issuer": ("issuer", values.text),
    "min_coverage_percent": ("min_coverage_ratio", values.percent(90, low=0, ends_included=True)),
}
_COSTS: Fields = {
    "currency": ("currency", values.name),
    "per_gpu_hour": ("per_gpu_hour", values.number(2.5)),
    "per_kwh": ("per_kwh", values.number(0.12)),
    "in_tenant_reports": ("in_tenant_reports", values.flag),
}
_SCHEDULE: Fields = {
    "weekly": ("weekly", values.flag),
    "delay": ("delay_seconds", values.duration("0s", "6d", "1h")),
}


def _terms(top: Table) -> Terms:
    sla, costs = top.table("sla"), top.table("costs")
    sla.allow(_SLA)
    costs.allow(_COSTS)
    fields = sla.fields(_SLA)
    return Terms(
        objectives=read_objectives(top),
        maintenance=read_maintenance(top, ZoneInfo(fields.get("zone", Terms().zone))),
        costs=Costs(**costs.fields(_COSTS)),
        **fields,
    )


def _schedule(top: Table) -> ReportSchedule:
    table = top.table("reports")
    table.allow((*_SCHEDULE, "tenants"))
    tenants = table.each("tenants", values.name, may_be_empty=True)
    return ReportSchedule(tenants=tenants, **table.fields(_SCHEDULE))

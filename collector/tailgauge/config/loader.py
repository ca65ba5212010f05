"""Loads the config file: parses it, validates every table, and builds the collector's config from them."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from tailgauge.config.document import TomlDocument, read_document
from tailgauge.config.table import (
    ConfigTable,
    FileContext,
    LocatedError,
    RawTable,
    select_model,
    validate_file,
)
from tailgauge.config.tables import destinations, maintenance, objectives, prometheus
from tailgauge.config.tables.alerting import AlertsTable, HeartbeatTable, RouteTable
from tailgauge.config.tables.destinations import DestinationTable
from tailgauge.config.tables.maintenance import MaintenanceTable
from tailgauge.config.tables.metrics import MetricsTable
from tailgauge.config.tables.objectives import ObjectiveTable
from tailgauge.config.tables.prometheus import PrometheusTable
from tailgauge.config.tables.retention import RetentionTable
from tailgauge.config.tables.server import ServerSettings, ServerTable
from tailgauge.config.tables.sla import CostsTable, ReportsTable, SlaTable, find_zone
from tailgauge.model.config import CollectorConfig
from tailgauge.model.config_errors import InvalidValueError
from tailgauge.model.slo.objectives import SloPolicy


class ConfigFile(ConfigTable):
    """The top level of the file. Each field is a table, or a list of tables, and all are optional."""

    # An absent table is validated as an empty one, which gives each of its keys the default.
    server: ServerTable = Field(default={}, validate_default=True)
    prometheus_tables: list[PrometheusTable] = Field(default=[], alias="prometheus")
    sla: SlaTable = Field(default={}, validate_default=True)
    objective_tables: list[Annotated[ObjectiveTable, select_model(objectives.choose_model)]] = Field(
        default=[], alias="objective"
    )
    maintenance_tables: list[Annotated[MaintenanceTable, select_model(maintenance.choose_model)]] = Field(
        default=[], alias="maintenance"
    )
    destination_tables: list[Annotated[DestinationTable, select_model(destinations.choose_model)]] = Field(
        default=[], alias="destination"
    )
    route_tables: list[RouteTable] = Field(default=[], alias="route")
    alerts: AlertsTable = Field(default={}, validate_default=True)
    heartbeat: HeartbeatTable | None = None
    reports: ReportsTable = Field(default={}, validate_default=True)
    costs: CostsTable = Field(default={}, validate_default=True)
    retention: RetentionTable = Field(default={}, validate_default=True)
    metrics: MetricsTable = Field(default={}, validate_default=True)

    @classmethod
    def check_raw_table(cls, table: RawTable, context: FileContext) -> Iterator[LocatedError]:
        yield from objectives.find_duplicate_names(table, context.lines)
        yield from prometheus.find_duplicate_names(table, context.lines)
        yield from destinations.find_duplicate_names(table, context.lines)

    @classmethod
    def explain_misplaced_key(cls, key: str) -> InvalidValueError | None:
        if key in ServerSettings.model_fields:
            return InvalidValueError("is outside any table", "Put it under [server]")
        return None

    def to_config(self) -> CollectorConfig:
        slo_policy = SloPolicy(
            objectives=objectives.build_objectives(self.objective_tables),
            maintenance=tuple(window.to_entry() for window in self.maintenance_tables),
            zone=self.sla.zone,
            min_coverage_ratio=self.sla.min_coverage_ratio,
            issuer=self.sla.issuer,
            costs=self.costs.to_rates(),
        )
        return CollectorConfig(
            slo_policy=slo_policy,
            alert_policy=self.alerts.to_policy(),
            destinations=tuple(destination.to_destination() for destination in self.destination_tables),
            routes=tuple(route.to_route() for route in self.route_tables),
            prometheus_servers=tuple(server.to_followed() for server in self.prometheus_tables),
            heartbeat=self.heartbeat.to_heartbeat() if self.heartbeat else None,
            report_schedule=self.reports.to_schedule(),
            retention_days=self.retention.to_days(),
            max_metric_tenants=self.metrics.max_tenants,
        )


def load_config(path: Path, with_secrets: bool = True) -> CollectorConfig:
    """Reads a config file, or raises `ConfigError` with all of its errors.

    Without `with_secrets`, no environment variable or other file is read, and placeholders stand for secrets.
    """
    return _validate(path, read_document(path), with_secrets).to_config()


def load_server_table(path: Path, ignored_keys: Collection[str]) -> dict[str, Any]:
    """Returns the settings that are written in a file's `[server]` table, or raises `ConfigError`.

    The other tables are not checked, and neither are the values of `ignored_keys`, which are left out.
    """
    document = read_document(path)
    other_tables = ConfigFile.get_fields_by_key().keys() - {"server"}
    values = {key: value for key, value in document.values.items() if key not in other_tables}
    if isinstance(values.get("server"), dict):
        values["server"] = {key: value for key, value in values["server"].items() if key not in ignored_keys}
    config_file = _validate(path, document._replace(values=values), with_secrets=False)
    return config_file.server.model_dump(exclude_unset=True)


def _validate(path: Path, document: TomlDocument, with_secrets: bool) -> ConfigFile:
    context = FileContext(
        path,
        document.lines,
        with_secrets,
        zone=find_zone(document.values),
        destination_names=destinations.list_names(document.values),
    )
    return validate_file(ConfigFile, document.values, context)

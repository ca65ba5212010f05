"""Flattens every figure of a report, unrounded, into the tables of the XLSX and CSV files.

The columns are derived from the fields of the report's models, so a new field appears without a change here.
A nested model becomes several columns, such as `budget_total`. A list needs a table of its own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime
from enum import Enum
from typing import Any, NamedTuple, get_args, get_origin
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from tailgauge.model import sla
from tailgauge.model.slo.status import ServiceCredit, SpanCoverage


class UnknownValue(Enum):
    """Marks a figure that applies but is not known. It is written as "unknown", never as 0 or a blank."""

    UNKNOWN = "unknown"


# None means that the figure does not apply, and leaves the cell blank.
CellValue = str | int | float | bool | date | datetime | UnknownValue | None

# The attribute names and tuple indexes that lead from a model to one value.
_FieldPath = tuple[str | int, ...]
# A row, as the values that are given outright, and the model from which its other values are read.
_RowSource = tuple[Mapping[str, CellValue], BaseModel | None]

# In these fields None means "all" or "does not apply". In any other it means unknown.
_OPTIONAL_FIELDS = frozenset(
    {"issuer", "tenant", "week", "revision", "revision_note", "currency", "deployment", "model"}
    | {"preview_id", "limit", "unit", "threshold_seconds", "stalls", "next_step"}
)
# A tenant's report has None in these columns, because they may reveal other tenants. They are dropped, so
# that they do not read as unknown.
_COLUMNS_HIDDEN_FROM_TENANTS = {
    "objectives": {"coverage_spans", "coverage_finished", "coverage_lost", "coverage_untraced"},
    "coverage": {"spans", "finished", "lost", "untraced"},
    "incidents": {"replica", "requests", "summary"},
}
# Every tuple in a report is a low and a high value. All are ratios, but those of the observed figure.
_PAIR_COLUMN_SUFFIXES = ("low_ratio", "high_ratio")
_OBJECTIVE_KEYS = ("objective", "version", "deployment", "model", "tenant")
_DEPLOYMENT_KEYS = ("deployment", "simulated")


class FlatTable(NamedTuple):
    """One sheet of the workbook. Each row maps column names to values."""

    name: str
    columns: list[str]
    rows: list[dict[str, CellValue]]


def build_flat_tables(report: sla.SlaReport) -> list[FlatTable]:
    """Returns all tables of the report, in the order of the workbook's sheets."""
    builder = _FlatTableBuilder(report)
    return [
        builder.build_plain("summary", sla.SlaReport, [report]),
        builder.build_findings(),
        builder.build_objectives(),
        builder.build_objective_days(),
        builder.build_traffic(),
        builder.build_traffic_days(),
        builder.build_plain("incidents_by_cause", sla.IncidentTotal, report.incidents_by_cause),
        builder.build_plain("incidents_by_responsible", sla.IncidentTotal, report.incidents_by_responsible),
        builder.build_incidents(),
        builder.build_incident_causes(),
        builder.build_plain("exclusions", sla.MaintenanceExclusion, report.exclusions),
        builder.build_coverage(),
        builder.build_plain("unmonitored", sla.UnmonitoredPeriod, report.unmonitored or []),
        builder.build_credits(),
        builder.build_consumption(),
        builder.build_plain("definitions", sla.TermDefinition, report.definitions),
    ]


class _FlatTableBuilder:
    """Builds the tables of one report."""

    def __init__(self, report: sla.SlaReport) -> None:
        self._report = report
        self._zone = ZoneInfo(report.zone)

    def build_plain(self, name: str, model_type: type[BaseModel], items: Iterable[BaseModel]) -> FlatTable:
        """Builds a table with a row for each item and no further columns."""
        return self._build(name, model_type, [({}, item) for item in items])

    def build_findings(self) -> FlatTable:
        findings = {"reason": self._report.reasons, "caveat": self._report.caveats}
        sources = [
            ({"kind": kind, "finding": text}, None) for kind, texts in findings.items() for text in texts
        ]
        return self._build("findings", None, sources, ("kind", "finding"))

    def build_objectives(self) -> FlatTable:
        sources: list[_RowSource] = []
        for objective in self._report.objectives:
            values: dict[str, CellValue] = {"verdict_label": objective.verdict_label}
            if objective.unit is None:  # Availability has no observed figure, which is not an unknown one.
                values |= {"observed": None, "previous_observed": None}
            sources.append((values, objective))
        first_columns = (*_OBJECTIVE_KEYS, "verdict_label", "attainment_ratio")
        return self._build("objectives", sla.ReportedObjective, sources, first_columns)

    def build_objective_days(self) -> FlatTable:
        key_columns = (*_OBJECTIVE_KEYS, "simulated", "unit")
        sources: list[_RowSource] = []
        for objective in self._report.objectives:
            values = {column: getattr(objective, column) for column in key_columns}
            if objective.unit is None:
                values["observed"] = None
            sources += [(values, day) for day in objective.days]
        return self._build("objective_days", sla.DayAttainment, sources, (*key_columns, "day"))

    def build_traffic(self) -> FlatTable:
        sources = [
            (_get_deployment_keys(deployment) | {"period": period}, traffic)
            for deployment in self._report.deployments
            for period, traffic in (("this", deployment.traffic), ("previous", deployment.previous))
        ]
        return self._build("traffic", sla.TrafficSummary, sources, (*_DEPLOYMENT_KEYS, "period"))

    def build_traffic_days(self) -> FlatTable:
        sources = [
            (_get_deployment_keys(deployment), day)
            for deployment in self._report.deployments
            for day in deployment.days
        ]
        return self._build("traffic_days", sla.DayTraffic, sources, (*_DEPLOYMENT_KEYS, "day"))

    def build_incidents(self) -> FlatTable:
        # The id is written as text, because a spreadsheet keeps only 15 digits of a number.
        sources = [({"id": str(incident.id)}, incident) for incident in self._report.incidents]
        return self._build("incidents", sla.ReportedIncident, sources)

    def build_incident_causes(self) -> FlatTable:
        sources: list[_RowSource] = [
            (
                {"id": str(incident.id), "deployment": incident.deployment, "simulated": incident.simulated},
                part,
            )
            for incident in self._report.incidents
            for part in incident.causes
        ]
        return self._build("incident_causes", sla.ReportedCause, sources, ("id", *_DEPLOYMENT_KEYS))

    def build_coverage(self) -> FlatTable:
        deployment_fields = ["measured_at"]
        if self._report.tenant is None:
            deployment_fields.append("requests_without_tenant")
        sources: list[_RowSource] = []
        for deployment in self._report.deployments:
            values = {name: _read_value(deployment, (name,), self._zone) for name in deployment_fields}
            sources.append((_get_deployment_keys(deployment) | values, deployment.coverage))
        return self._build("coverage", SpanCoverage, sources, (*_DEPLOYMENT_KEYS, *deployment_fields))

    def build_credits(self) -> FlatTable:
        # In an older revision, a credit does not say whether it is simulated, so the report's flag is used.
        sources = [
            ({"simulated": self._report.simulated} if credit.simulated is None else {}, credit)
            for credit in self._report.credits
        ]
        return self._build("credits", ServiceCredit, sources)

    def build_consumption(self) -> FlatTable:
        sources = [
            (_get_deployment_keys(deployment) | {"currency": self._report.currency}, deployment.consumption)
            for deployment in self._report.deployments
        ]
        return self._build("energy_and_cost", sla.Consumption, sources, (*_DEPLOYMENT_KEYS, "currency"))

    def _build(
        self,
        name: str,
        model_type: type[BaseModel] | None,
        sources: Sequence[_RowSource],
        first_columns: Sequence[str] = (),
    ) -> FlatTable:
        """Builds a table whose columns are `first_columns`, followed by the other fields of `model_type`."""
        is_for_tenant = self._report.tenant is not None
        hidden_columns = _COLUMNS_HIDDEN_FROM_TENANTS.get(name, ()) if is_for_tenant else ()
        all_paths = (
            {_format_column_name(path): path for path in _list_field_paths(model_type)} if model_type else {}
        )
        paths = {column: path for column, path in all_paths.items() if column not in hidden_columns}
        rows = [
            {column: _read_value(item, path, self._zone) for column, path in paths.items()} | dict(values)
            for values, item in sources
        ]
        return FlatTable(name, list(dict.fromkeys([*first_columns, *paths])), rows)


def _get_deployment_keys(deployment: sla.ReportedDeployment) -> dict[str, CellValue]:
    return {"deployment": deployment.name, "simulated": deployment.simulated}


def _list_field_paths(model_type: type[BaseModel]) -> Iterator[_FieldPath]:
    """Yields the path to each single value of a model, through nested models and pairs but not lists."""
    for name, field in model_type.model_fields.items():
        # A field may be optional, so the members of its union are looked at too.
        types: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
        if any(get_origin(member) is list for member in types):
            continue
        nested_model = next((member for member in types if hasattr(member, "model_fields")), None)
        if nested_model:
            yield from ((name, *path) for path in _list_field_paths(nested_model))
        elif any(get_origin(member) is tuple for member in types):
            yield from ((name, 0), (name, 1))
        else:
            yield (name,)


def _format_column_name(path: _FieldPath) -> str:
    """Joins a path into a name that ends with its unit: `ttft_p99_seconds`, but `ttft_count`."""
    name = "_".join(_PAIR_COLUMN_SUFFIXES[step] if isinstance(step, int) else step for step in path)
    if "observed_bounds" in path:  # Their unit is in the column `unit`.
        return name.removesuffix("_ratio")
    if "_seconds_" not in name:
        return name
    name = name.replace("_seconds_", "_")
    return name if path[-1] == "count" else f"{name}_seconds"


def _read_value(item: BaseModel | None, path: _FieldPath, zone: ZoneInfo) -> CellValue:
    value: Any = item
    has_bounds = any(str(step).endswith("bounds") for step in path)
    for step in path:
        if value is None and has_bounds:  # An exact figure has no bounds, which are therefore not unknown.
            return None
        if value is not None:
            value = value[step] if isinstance(step, int) else getattr(value, step)
    if value is None:
        return None if path[-1] in _OPTIONAL_FIELDS or path[0] in _OPTIONAL_FIELDS else UnknownValue.UNKNOWN
    if isinstance(value, datetime):
        return value.astimezone(zone)
    cell_value: CellValue = value.value if isinstance(value, Enum) else value
    return cell_value

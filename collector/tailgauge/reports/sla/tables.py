"""Every figure of a report, unrounded, in flat tables. The columns follow the model, so none is left out."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime
from enum import Enum
from typing import Any, NamedTuple, get_args, get_origin
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from tailgauge.model import sla_report as model
from tailgauge.model.standings import Credit, SpanCoverage


class Missing(Enum):
    UNKNOWN = "unknown"


Value = str | int | float | bool | date | datetime | Missing | None  # None: it does not apply.
_Path = tuple[str | int, ...]

# Where None means "all" or "does not apply". Anywhere else it means unknown.
_MAY_NOT_APPLY = frozenset(
    {"issuer", "tenant", "week", "revision", "revision_note", "currency", "deployment", "model"}
    | {"preview_id", "limit", "unit", "threshold_seconds"}
)
_OF_OTHER_TENANTS = {
    "objectives": {"coverage_spans", "coverage_finished", "coverage_lost"},
    "coverage": {"spans", "finished", "lost"},
    "incidents": {"replica", "requests", "summary"},
}


class Table(NamedTuple):
    name: str
    columns: list[str]
    rows: list[dict[str, Value]]


def tables_of(report: model.Report) -> list[Table]:
    zone = ZoneInfo(report.zone)

    def table(
        name: str,
        shape: type[BaseModel] | None,
        items: Iterable[tuple[Mapping[str, Value], BaseModel | None]],
        keys: Iterable[str] = (),
    ) -> Table:
        hidden = _OF_OTHER_TENANTS.get(name, ()) if report.tenant is not None else ()
        paths = {_name(path): path for path in _paths(shape) if _name(path) not in hidden}
        rows = [
            {column: _read(item, path, zone) for column, path in paths.items()} | dict(own)
            for own, item in items
        ]
        return Table(name, list(dict.fromkeys([*keys, *paths])), rows)

    objective_keys = ("objective", "version", "deployment", "model", "tenant", "simulated", "unit")
    deployment_keys = ("deployment", "simulated")
    deployments: list[tuple[dict[str, Value], model.ReportedDeployment]] = [
        ({"deployment": each.name, "simulated": each.simulated}, each) for each in report.deployments
    ]
    beside_coverage = ["measured_at", *(["requests_without_tenant"] if report.tenant is None else [])]
    findings = {"reason": report.reasons, "caveat": report.caveats}
    return [
        table("summary", model.Report, [({}, report)]),
        table(
            "findings",
            None,
            (({"kind": kind, "finding": line}, None) for kind, lines in findings.items() for line in lines),
            ("kind", "finding"),
        ),
        table(
            "objectives",
            model.ReportedObjective,
            ((_of_objective(each), each) for each in report.objectives),
            ("objective", "version", "deployment", "model", "tenant", "verdict_label", "attainment_ratio"),
        ),
        table(
            "objective_days",
            model.DayAttainment,
            (
                ({key: getattr(each, key) for key in objective_keys} | _of_kind(each, "observed"), day)
                for each in report.objectives
                for day in each.days
            ),
            (*objective_keys, "day"),
        ),
        table(
            "traffic",
            model.Traffic,
            (
                (keys | {"period": period}, traffic)
                for keys, each in deployments
                for period, traffic in (("this", each.traffic), ("previous", each.previous))
            ),
            (*deployment_keys, "period"),
        ),
        table(
            "traffic_days",
            model.DayTraffic,
            ((keys, day) for keys, each in deployments for day in each.days),
            (*deployment_keys, "day"),
        ),
        table("incidents_by_cause", model.IncidentTotal, _plain(report.incidents_by_cause)),
        table("incidents_by_responsible", model.IncidentTotal, _plain(report.incidents_by_responsible)),
        # As text, because a spreadsheet keeps only 15 digits of a number.
        table("incidents", model.ReportedIncident, (({"id": str(i.id)}, i) for i in report.incidents)),
        table("exclusions", model.Exclusion, _plain(report.exclusions)),
        table(
            "coverage",
            SpanCoverage,
            (
                (keys | {name: _read(each, (name,), zone) for name in beside_coverage}, each.coverage)
                for keys, each in deployments
            ),
            (*deployment_keys, *beside_coverage),
        ),
        table("unmonitored", model.UnmonitoredPeriod, _plain(report.unmonitored or [])),
        table("credits", Credit, ((_of_credit(each, report), each) for each in report.credits)),
        table(
            "energy_and_cost",
            model.Consumption,
            ((keys | {"currency": report.currency}, each.consumption) for keys, each in deployments),
            (*deployment_keys, "currency"),
        ),
        table("definitions", model.Definition, _plain(report.definitions)),
    ]


def _plain(items: Iterable[BaseModel]) -> Iterator[tuple[dict[str, Value], BaseModel]]:
    return (({}, item) for item in items)


def _of_objective(objective: model.ReportedObjective) -> dict[str, Value]:
    return {"verdict_label": objective.verdict_label} | _of_kind(objective, "observed", "previous_observed")


def _of_credit(credit: Credit, report: model.Report) -> dict[str, Value]:
    return {"simulated": report.simulated} if credit.simulated is None else {}


def _of_kind(objective: model.ReportedObjective, *observed: str) -> dict[str, Value]:
    """Availability has no figure besides its attainment, which is not the same as an unknown one."""
    return dict.fromkeys(observed) if objective.unit is None else {}


def _paths(shape: type[BaseModel] | None) -> Iterator[_Path]:
    for name, field in shape.model_fields.items() if shape else ():
        kinds: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
        if any(get_origin(kind) is list for kind in kinds):
            continue
        if inner := next((kind for kind in kinds if hasattr(kind, "model_fields")), None):
            yield from ((name, *path) for path in _paths(inner))
        elif any(get_origin(kind) is tuple for kind in kinds):
            yield from ((name, 0), (name, 1))
        else:
            yield (name,)


def _name(path: _Path) -> str:
    """The unit ends the name: `ttft_p99_seconds`, but `ttft_count`."""
    name = "_".join(("low_ratio", "high_ratio")[step] if isinstance(step, int) else step for step in path)
    if "_seconds_" not in name:
        return name
    return name.replace("_seconds_", "_") + ("" if path[-1] == "count" else "_seconds")


def _read(item: Any, path: _Path, zone: ZoneInfo) -> Value:
    for step in path:
        if item is not None:
            item = item[step] if isinstance(step, int) else getattr(item, step)
    if item is None:
        return None if path[-1] in _MAY_NOT_APPLY else Missing.UNKNOWN
    if isinstance(item, datetime):
        return item.astimezone(zone)
    value: Value = item.value if isinstance(item, Enum) else item
    return value

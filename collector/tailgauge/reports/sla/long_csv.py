"""All the tables as one long one, with a line for each figure."""

from collections.abc import Iterator
from datetime import date

from tailgauge.model.sla_report import Report
from tailgauge.model.spreadsheets import csv_of
from tailgauge.reports.sla.tables import Missing, Value, tables_of

_KEYS = ("objective", "deployment", "model", "tenant", "day")


def to_csv(report: Report) -> bytes:
    return csv_of(_lines(report))


def _lines(report: Report) -> Iterator[list[object]]:
    yield ["table", "row", *_KEYS, "period", "figure", "value", "text", "simulated"]
    for table in tables_of(report):
        figures = [name for name in table.columns if name not in (*_KEYS, "period", "simulated")]
        for position, row in enumerate(table.rows, 1):
            keys = [_text(row.get(key)) for key in _KEYS]
            simulated = _text(row.get("simulated", report.simulated))
            for figure in figures:
                if (value := row[figure]) is None:
                    continue
                is_number = isinstance(value, int | float) and not isinstance(value, bool)
                cells = (value, "") if is_number else ("", _text(value))
                name = figure.removeprefix("previous_")
                period = row.get("period", "this" if name == figure else "previous")
                yield [table.name, position, *keys, period, name, *cells, simulated]


def _text(value: Value) -> str:
    match value:
        case None:
            return ""
        case Missing():
            return value.value
        case bool():
            return str(value).lower()
        case date():
            return value.isoformat()
    return str(value)

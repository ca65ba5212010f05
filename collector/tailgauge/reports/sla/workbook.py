"""The tables as an Excel workbook: a sheet each, with a title in row 1 and headings in row 2."""

import io
from datetime import UTC, date, datetime
from functools import cache
from typing import Any

import xlsxwriter  # type: ignore[import-untyped]

from tailgauge.model.sla_report import Report
from tailgauge.reports.sla.tables import Missing, Table, Value, tables_of
from tailgauge.reports.sla.wording import Wording

_MIN_WIDTH_CHARACTERS = 11
_MAX_WIDTH_CHARACTERS = 64
_HEADING = {"bold": True, "bg_color": "#eef1f4", "text_wrap": True, "bottom": 1, "valign": "vcenter"}
_CAPITALS = {"ttft", "tpot", "e2e", "gpu", "id", "p50", "p90", "p95", "p99"}


def to_xlsx(report: Report) -> bytes:
    out, wording = io.BytesIO(), Wording(report)
    with xlsxwriter.Workbook(out, {"in_memory": True, "nan_inf_to_errors": True}) as book:
        made_at = report.made_at.astimezone(UTC)
        book.set_properties({"title": f"SLA report, {wording.period}", "created": made_at})
        style = cache(lambda **traits: book.add_format({"valign": "top"} | traits))
        for table in tables_of(report):
            sheet = book.add_worksheet(_heading(table.name))
            title = f"{wording.title}. {wording.edition}. Times are in {report.zone}."
            banner = style(bold=True)
            if wording.simulated:
                title, banner = f"{wording.simulated} {title}", style(bold=True, bg_color="#fbecc8")
                sheet.set_row(0, None, banner)
                sheet.set_header(f"&C{wording.simulated}")
            sheet.write_string(0, 0, title, banner)
            _fill(sheet, _upright(table) if table.name == "summary" else table, style)
    return out.getvalue()


def _upright(table: Table) -> Table:
    rows: list[dict[str, Value]] = [
        {"item": _heading(name), "value": table.rows[0][name]} for name in table.columns
    ]
    return Table(table.name, ["item", "value"], rows)


def _fill(sheet: Any, table: Table, style: Any) -> None:
    for column, name in enumerate(table.columns):
        heading, values = _heading(name), [row[name] for row in table.rows]
        # A heading may take two lines, and shares them with the filter's button.
        width = max(_MIN_WIDTH_CHARACTERS, len(heading) // 2 + 7, *map(_width, values))
        sheet.set_column(column, column, min(width, _MAX_WIDTH_CHARACTERS))
        sheet.write_string(1, column, heading, style(**_HEADING))
        aside = {"align": "left"} if table.name == "summary" else {}
        for row, value in enumerate(values, 2):
            match value:
                case Missing():
                    sheet.write_string(row, column, value.value, style(font_color="#5b636e", align="right"))
                case str():
                    wraps = len(value) > _MAX_WIDTH_CHARACTERS
                    # The prefix keeps it text even after someone edits the cell.
                    _write_text(sheet, row, column, value, style(quote_prefix=True, text_wrap=wraps))
                case bool():
                    sheet.write_boolean(row, column, value, style(**aside))
                case datetime():
                    shown = style(num_format="yyyy-mm-dd hh:mm:ss", **aside)
                    sheet.write_datetime(row, column, value.replace(tzinfo=None), shown)
                case date():
                    sheet.write_datetime(row, column, value, style(num_format="yyyy-mm-dd"))
                case int() | float():
                    sheet.write_number(row, column, value, style(num_format=_pattern(name, value), **aside))
    if table.rows:
        sheet.autofilter(1, 0, len(table.rows) + 1, len(table.columns) - 1)
    sheet.set_row(1, 32)
    sheet.freeze_panes(2, 1)
    sheet.repeat_rows(1)
    sheet.set_landscape()


def _write_text(sheet: Any, row: int, column: int, text: str, style: Any) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter takes such a string for its own XML, and copies it unescaped. In pieces it is text.
        sheet.write_rich_string(row, column, text[0], text[1], text[2:], style)
    else:
        sheet.write_string(row, column, text, style)


def _heading(name: str) -> str:
    words = [word.upper() if word in _CAPITALS else word for word in name.split("_")]
    heading = " ".join(words)
    return (heading[0].upper() + heading[1:]).replace("kwh", "kWh").replace("Kwh", "kWh")


def _pattern(name: str, value: float) -> str:
    if name.endswith("ratio"):
        # Excel rounds to the nearest, and one failure in a million must not show as 100%.
        return "0.00####%"
    return "#,##0" if isinstance(value, int) else "#,##0.0000"


def _width(value: Value) -> int:
    match value:
        case str():
            return sum(2 if ord(character) > 0x2E7F else 1 for character in value) + 2
        case datetime():
            return 20
        case int() | float():
            return len(f"{value:,.0f}") + (2 if isinstance(value, int) else 9)
    return 0

"""All the tables as one long one, with a line for each figure."""

import csv
import io
from datetime import date

from tailgauge.model.sla_report import Report
from tailgauge.reports.sla.tables import Missing, Value, tables_of

_KEYS = ("objective", "deployment", "model", "tenant", "day")
# The apostrophe is here so that taking one off always gives the text back.
_GUARDED_STARTS = ("=", "+", "-", "@", "'", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def to_csv(report: Report) -> bytes:
    out = io.StringIO()
    # With text in quotes, a spreadsheet that splits at semicolons or tabs finds no new cell in a name.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["table", "row", *_KEYS, "period", "figure", "value", "text", "simulated"])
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
                writer.writerow([table.name, position, *keys, period, name, *cells, simulated])
    # Without the byte order mark Excel reads the file in a local code page.
    return out.getvalue().encode("utf-8-sig")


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
    text = str(value)
    return f"'{text}" if text[:1].isspace() or text.startswith(_GUARDED_STARTS) else text

"""A report as a file. Each format loads only its own libraries, as some take a second to import."""

from tailgauge.model.sla_report import Format, Report
from tailgauge_agent.errors import TailgaugeError


def render(report: Report, format: Format) -> bytes:
    match format:
        case "json":
            return report.model_dump_json(indent=2).encode() + b"\n"
        case "csv":
            from tailgauge.reports.sla.long_csv import to_csv

            return to_csv(report)
        case "xlsx":
            from tailgauge.reports.sla.workbook import to_xlsx

            return to_xlsx(report)
    raise TailgaugeError(f"{format!r} is not a format of the report: use pdf, html, xlsx, csv or json")

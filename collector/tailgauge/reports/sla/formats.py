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
        case "html":
            from tailgauge.reports.sla.page import to_html

            return to_html(report)
        case "pdf":
            from tailgauge.reports.sla.pdf import to_pdf

            return to_pdf(report)
    raise TailgaugeError(f"{format!r} is not a format of the report: use pdf, html, xlsx, csv or json")

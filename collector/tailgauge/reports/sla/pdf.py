"""The report as a PDF."""

from tailgauge.model.sla_report import Report
from tailgauge.reports.sla.document import document_of
from tailgauge.reports.svg import run_renderer


def to_pdf(report: Report) -> bytes:
    job = {"document": document_of(report), "made_at_unix_seconds": int(report.made_at.timestamp())}
    return run_renderer("tailgauge.reports.sla.typesetter", job, "typeset the PDF")

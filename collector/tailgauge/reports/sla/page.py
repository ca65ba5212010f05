"""The report as one HTML file, which needs no network and runs no script."""

import base64

import jinja2

from tailgauge.model.sla_report import Report
from tailgauge.reports.sla.document import document_of

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tailgauge.reports.sla"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()


def to_html(report: Report) -> bytes:
    return _TEMPLATES.get_template("report.html").render(document_of(report)).encode()

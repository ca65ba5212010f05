"""Writes the page of `tailgauge analyze --html`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from tailgauge.analysis.pages.recording import RecordingCharts
from tailgauge.cli.prometheus.source import PrometheusRequest
from tailgauge.model.latency.summary import FleetSummary
from tailgauge.readers.payloads import ReaderWarning
from tailgauge_agent.shared.errors import TailgaugeError


def check_page_path(path: Path) -> None:
    """Raises if the page should not or cannot go there, which is best heard before a long analysis."""
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        # Whoever forgets the page's name has given the first input in its place.
        raise TailgaugeError(f"--html would overwrite {path}; give the page a name such as report.html")
    if not path.parent.is_dir():
        raise TailgaugeError(f"cannot write {path}: there is no folder {path.parent}")


def describe_sources(paths: Sequence[Path], prometheus: PrometheusRequest | None) -> list[str]:
    """Names the inputs for a page that others will read: without folders, and without the rest of a URL."""
    sources = [f"the Prometheus at {urlsplit(prometheus.source.url).hostname}"] if prometheus else []
    return [*sources, *(path.resolve().name for path in paths)]


def write_page(
    path: Path,
    summary: FleetSummary,
    charts: RecordingCharts,
    sources: Sequence[str],
    exporter_notes: Sequence[str],
    warnings: Sequence[ReaderWarning],
) -> None:
    # Altair takes half a second to import, which an analysis without a page should not wait for.
    from tailgauge.reports.recording.page import InputNotes, render_analysis_page

    notes = InputNotes(sources, exporter_notes, [warning.text for warning in warnings])
    html = render_analysis_page(summary, charts, notes)
    try:
        path.write_text(html, encoding="utf-8", errors="replace")
    except OSError as error:
        raise TailgaugeError(f"cannot write {path}: {error.strerror}") from None
    print(f"Wrote {path}.", file=sys.stderr)

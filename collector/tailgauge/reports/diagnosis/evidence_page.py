"""Renders index.html, the page of an evidence bundle. It needs no network and runs no script.

The charts are computed from the bundle's rows, so they show exactly what a reader can recompute.
"""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from tailgauge.analysis.diagnosis.analyzer import ReplicaAnalyzer
from tailgauge.analysis.diagnosis.recomputation import describe_recomputation
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries
from tailgauge.analysis.pages import counters, panels
from tailgauge.analysis.pages.failures import build_outage_tracks
from tailgauge.analysis.pages.token_gaps import build_gap_heatmap
from tailgauge.analysis.pages.tracks import Panel, TimeSteps
from tailgauge.charts.colors import CAUSE_COLORS
from tailgauge.charts.latency import build_stall_heatmap_figure
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.charts.tracks import build_track_figure
from tailgauge.model.diagnosis import captions
from tailgauge.model.diagnosis.bundles import EvidenceBundle, SiblingReplica
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.windows import WINDOW_US
from tailgauge.model.pages.deployment import Heatmap
from tailgauge.model.pages.tracks import Track
from tailgauge.model.times import TimeRange, to_unix_us
from tailgauge.model.units import Unit, format_amount
from tailgauge.reports.html_pages import TEMPLATES, EmbeddedFigure, embed_figures

_FIRST_CHART_HEIGHT_PIXELS = 200
_CHART_HEIGHT_PIXELS = 100
# For a contention level with one of these units: the label of its axis, and the factor to convert to that.
# A level with any other unit is drawn as it is.
_CONTENTION_AXES: dict[Unit, tuple[str, float]] = {
    "ratio": ("%", 100),
    "bytes_per_second": ("GB/s", 1e-9),
    "per_second": ("a second", 1),
}
_CONTENTION_COLUMN = "contention_level"


class _ContentionLevel(NamedTuple):
    """The level of the contention that caused the incident, as a panel and the values to draw in it."""

    panel: Panel
    values: pd.Series  # Indexed by the start of each window.


def render_evidence_page(bundle: EvidenceBundle) -> str:
    """Return the page's HTML. It also says whether the bundle's rows give the same finding again."""
    manifest = bundle.manifest
    incident = manifest.incident
    siblings = [record.to_sibling() for record in manifest.siblings]
    analyzer = ReplicaAnalyzer(
        manifest.replica,
        manifest.replica.node or incident.node,
        bundle.requests,
        bundle.series,
        manifest.baselines,
        gap_spans=bundle.gap_spans,
        worker_nodes=manifest.worker_nodes,
    )
    diagnosis = analyzer.diagnose(siblings)
    heatmap = None
    if incident.stalls:
        heatmap = build_gap_heatmap(bundle.requests, bundle.gap_spans, _get_time_range(bundle))
        tracks = _build_jitter_tracks(bundle, has_heatmap=heatmap is not None)
        tracks += _build_tracks(bundle, diagnosis.windows, contention=None)
    else:
        tracks = _build_tracks(bundle, diagnosis.windows, _find_contention_level(bundle, analyzer, siblings))
    return TEMPLATES.get_template("evidence.html").render(
        manifest=manifest,
        incident=incident,
        cause_color=CAUSE_COLORS[incident.cause],
        harm=captions.describe_harm(incident),
        shares=captions.list_shares(incident),
        affected=captions.describe_affected_requests(incident),
        responsible=captions.list_responsible(incident),
        recomputation=describe_recomputation(incident, [finding.incident for finding in diagnosis.findings]),
        figures=_render_figures(bundle, heatmap, tracks),
        request_count=len(bundle.requests),
        sample_count=sum(len(series.samples) for series in bundle.series),
        format_amount=format_amount,
    )


def _find_contention_level(
    bundle: EvidenceBundle, analyzer: ReplicaAnalyzer, siblings: Sequence[SiblingReplica]
) -> _ContentionLevel | None:
    """Return the level of the detector that found the incident, or None if its cause is not contention."""
    incident = bundle.manifest.incident
    for data in analyzer.segments:
        diagnosis = analyzer.diagnose_segment(data, siblings)
        for attribution in diagnosis.attributions:
            ends_after_start = data.grid.to_unix_us(attribution.end_window) > to_unix_us(incident.start)
            detector = attribution.contention_detector
            if detector and attribution.evidence.cause is incident.cause and ends_after_start:
                signal = detector.signal
                axis_label, scale = _CONTENTION_AXES.get(signal.unit, (signal.unit, 1))
                panel = Panel(signal.label, axis_label, scale, {_CONTENTION_COLUMN: signal.label}, "")
                return _ContentionLevel(panel, pd.Series(signal.values, diagnosis.windows["start_unix_us"]))
    return None


def _get_time_range(bundle: EvidenceBundle) -> TimeRange:
    return TimeRange(to_unix_us(bundle.manifest.rows_from), to_unix_us(bundle.manifest.rows_to))


def _build_jitter_tracks(bundle: EvidenceBundle, has_heatmap: bool) -> list[Track]:
    manifest = bundle.manifest
    replica_series = ReplicaSeries(manifest.replica, bundle.series, manifest.worker_nodes)
    return counters.build_jitter_tracks(
        _get_time_range(bundle), bundle.series, replica_series, manifest.incident, has_heatmap
    )


def _build_tracks(
    bundle: EvidenceBundle, windows: pd.DataFrame, contention: _ContentionLevel | None
) -> list[Track]:
    """Return the data of each chart: the symptom first, then what caused it, and then the other counters."""
    manifest = bundle.manifest
    is_about_failures = manifest.incident.cause is Cause.REQUEST_FAILURES
    if windows.empty and not is_about_failures:
        return []
    shown_panels = [panels.TPOT, *panels.GPU_PANELS, panels.CONTENTION, panels.OWN_LOAD, panels.TTFT]
    if contention:
        windows = windows.assign(**{_CONTENTION_COLUMN: windows["start_unix_us"].map(contention.values)})
        shown_panels.insert(1, contention.panel)
    steps = TimeSteps(_get_time_range(bundle).align_outward(WINDOW_US), WINDOW_US)
    levels = steps.read_windows(windows.set_index("start_unix_us"))
    failure_tracks = build_outage_tracks(bundle.requests, steps) if is_about_failures else []
    tracks = [*failure_tracks, *(steps.build_track(panel, levels) for panel in shown_panels)]
    if len(manifest.incident.causes) > 1 and not manifest.incident.stalls:
        replica_series = ReplicaSeries(manifest.replica, bundle.series, manifest.worker_nodes)
        tracks[1:1] = counters.build_cause_tracks(steps, replica_series, manifest.incident)
    return tracks


def _render_figures(
    bundle: EvidenceBundle, heatmap: Heatmap | None, tracks: Sequence[Track]
) -> list[EmbeddedFigure]:
    """Draw any heatmap, and each track that has data. Without a heatmap, the first track is taller."""
    manifest = bundle.manifest
    axis = TimeAxis(manifest.rows_from, manifest.rows_to, [manifest.incident])
    figures = []
    if heatmap and manifest.incident.stalls:
        figures.append(build_stall_heatmap_figure(heatmap, manifest.incident.stalls, axis))
    for track in tracks:
        is_first = not figures
        height = _FIRST_CHART_HEIGHT_PIXELS if is_first else _CHART_HEIGHT_PIXELS
        figure = build_track_figure(track, axis, height, name_incidents=is_first)
        if figure.spec:
            figures.append(figure)
    return embed_figures([figures])[0]

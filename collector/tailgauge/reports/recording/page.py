"""Renders the page of `tailgauge analyze --html`. It needs no network and runs no script."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from importlib.metadata import version
from typing import NamedTuple

from tailgauge.analysis.pages.recording import DeploymentCharts, IncidentCharts, RecordingCharts
from tailgauge.charts.colors import CAUSE_COLORS, CAUSE_SIGNS, VERDICT_COLORS, VERDICT_SIGNS
from tailgauge.charts.figures import ChartFigure
from tailgauge.charts.latency import build_bands_figure
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.charts.tracks import build_track_figure
from tailgauge.model import captions, units
from tailgauge.model.diagnosis import captions as incident_captions
from tailgauge.model.diagnosis import ranking
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.latency import captions as latency_captions
from tailgauge.model.latency.summary import DeploymentSummary, FleetSummary
from tailgauge.model.slo.captions import describe_status_basis
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.times import to_datetime
from tailgauge.reports.html_pages import TEMPLATES, EmbeddedFigure, embed_figures
from tailgauge.reports.recording.findings import list_findings

# These keep the page of a large fleet small enough for an email.
_MAX_CHARTED_DEPLOYMENTS = 8
_MAX_TABLE_ROWS = 50
_MAX_UNGROUPED_INCIDENTS = 10

_FIRST_CHART_HEIGHT_PIXELS = 150
_CHART_HEIGHT_PIXELS = 80
_BANDS_HEIGHT_PIXELS = 110


class InputNotes(NamedTuple):
    """What the page says about the data that was analyzed. None of it may hold a credential."""

    sources: Sequence[str]
    exporter_notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


class _IncidentSection(NamedTuple):
    incident: Incident
    figures: list[EmbeddedFigure]


class _DeploymentSection(NamedTuple):
    deployment: DeploymentSummary
    figures: list[EmbeddedFigure]


def render_analysis_page(summary: FleetSummary, charts: RecordingCharts, notes: InputNotes) -> str:
    """Returns the page's HTML. `charts` must have observed the analysis that gave the summary."""
    start = min((deployment.first_request for deployment in summary.deployments), default=to_datetime(0))
    end = max((deployment.last_request for deployment in summary.deployments), default=start)
    incidents = ranking.sort_by_harm(summary.incidents, end)
    incident_counts = Counter(incident.deployment for incident in incidents)
    regressed = {rollout.deployment for rollout in summary.rollouts if rollout.regression}
    deployments = sorted(
        summary.deployments,
        key=lambda each: (-incident_counts[each.name], each.name not in regressed, each.verdict.sort_order),
    )
    charted_incidents = [(each, found) for each in incidents if (found := charts.find_incident(each))]
    charted_deployments = deployments[:_MAX_CHARTED_DEPLOYMENTS]
    figures = iter(
        embed_figures(
            [
                _draw_incident(incident, incident_charts, summary)
                for incident, incident_charts in charted_incidents
            ]
            + [_draw_deployment(each, charts.deployments[each.name], summary) for each in charted_deployments]
        )
    )
    return TEMPLATES.get_template("analysis.html").render(
        summary=summary,
        notes=notes,
        version=version("tailgauge"),
        start=start,
        end=end,
        findings=list_findings(summary, end),
        deployments=deployments,
        incidents=incidents,
        incident_counts=incident_counts,
        cause_groups=ranking.group_by_cause(incidents, end)
        if len(incidents) > _MAX_UNGROUPED_INCIDENTS
        else [],
        incident_sections=[_IncidentSection(incident, next(figures)) for incident, _ in charted_incidents],
        deployment_sections=[_DeploymentSection(each, next(figures)) for each in charted_deployments],
        blind_spots=_group_blind_spots(deployments),
        unseen=Counter(item for incident in incidents for item in incident.unseen).most_common(),
        max_rows=_MAX_TABLE_ROWS,
        cause_colors=CAUSE_COLORS,
        cause_signs=CAUSE_SIGNS,
        verdict_colors=VERDICT_COLORS,
        verdict_signs=VERDICT_SIGNS,
        metrics=LatencyMetric,
        captions=captions,
        incident_captions=incident_captions,
        latency_captions=latency_captions,
        describe_status_basis=describe_status_basis,
        ranking=ranking,
        units=units,
    )


def _group_blind_spots(deployments: Sequence[DeploymentSummary]) -> dict[str, list[str]]:
    """Returns the names of the deployments that each limit of the diagnosis applies to."""
    names_by_blind_spot: dict[str, list[str]] = {}
    for deployment in deployments:
        for blind_spot in captions.list_blind_spots(deployment):
            names_by_blind_spot.setdefault(blind_spot, []).append(deployment.name)
    return names_by_blind_spot


def _make_axis(
    start: datetime, end: datetime, incidents: Sequence[Incident], deployment: str, summary: FleetSummary
) -> TimeAxis:
    rollouts = [rollout for rollout in summary.rollouts if rollout.deployment == deployment]
    return TimeAxis(start, max(end, start + timedelta(seconds=1)), incidents, rollouts=rollouts)


def _draw_incident(incident: Incident, charts: IncidentCharts, summary: FleetSummary) -> list[ChartFigure]:
    on_replica = [other for other in summary.incidents if other.place == incident.place]
    start, end = map(to_datetime, charts.time_range)
    axis = _make_axis(start, end, on_replica, incident.deployment, summary)
    return [
        build_track_figure(
            track, axis, _CHART_HEIGHT_PIXELS if index else _FIRST_CHART_HEIGHT_PIXELS, not index
        )
        for index, track in enumerate(charts.tracks)
    ]


def _draw_deployment(
    deployment: DeploymentSummary, charts: DeploymentCharts, summary: FleetSummary
) -> list[ChartFigure]:
    """Draws the mean against what was expected, then the percentiles, and last the load."""
    incidents = [incident for incident in summary.incidents if incident.deployment == deployment.name]
    axis = _make_axis(deployment.first_request, deployment.last_request, incidents, deployment.name, summary)
    figures = [
        build_bands_figure(f"Percentiles of {metric.label}", bands, deployment.jitter.limit, axis)
        for metric, bands in charts.bands_by_metric.items()
    ]
    if charts.tracks:
        tpot, load = charts.tracks
        figures.insert(0, build_track_figure(tpot, axis, _FIRST_CHART_HEIGHT_PIXELS, name_incidents=True))
        figures.append(build_track_figure(load, axis, _CHART_HEIGHT_PIXELS))
    drawn = [figure for figure in figures if figure.spec]
    first = [_resize(figure, _FIRST_CHART_HEIGHT_PIXELS) for figure in drawn[:1]]
    return [
        *(figure._replace(legend=[*figure.legend, *axis.legend]) for figure in first),
        *(_drop_labels(_resize(figure, _BANDS_HEIGHT_PIXELS)) for figure in drawn[1:]),
    ]


def _resize(figure: ChartFigure, max_height_pixels: int) -> ChartFigure:
    assert figure.spec
    return figure._replace(spec=figure.spec | {"height": min(figure.spec["height"], max_height_pixels)})


def _drop_labels(figure: ChartFigure) -> ChartFigure:
    """Removes the names of incidents and rollouts, which the chart above has."""
    assert figure.spec
    layers = [layer for layer in figure.spec["layer"] if layer["mark"]["type"] != "text"]
    return figure._replace(spec=figure.spec | {"layer": layers})

"""Builds tracks from a node's raw samples: its GPUs' counters, and the activity of each process."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest

import numpy as np

from tailgauge.analysis.array_math import divide_or_nan
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries
from tailgauge.analysis.pages import panels
from tailgauge.analysis.pages.tracks import MAX_STEPS, Panel, StepValues, TimeSteps, build_line, take_maximum
from tailgauge.model.diagnosis.causes import Cause, MetricChart, StandardChart
from tailgauge.model.diagnosis.incidents import CauseShare, Culprit, Incident
from tailgauge.model.pages.tracks import Track
from tailgauge.model.telemetry.ranks import merge_ranks
from tailgauge.model.telemetry.renames import is_from_prometheus
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import HOUR_US, SECOND_US, TimeRange

# The longest range for which a page reads raw samples.
MAX_SAMPLED_RANGE_US = HOUR_US

_MAX_PROCESS_LINES = 6  # Besides the line for the replica.
# Every incident's page has these charts after the GPUs' counters, unless its cause has put them first.
_DEFAULT_CHARTS = (StandardChart.GPU_CLOCKS, StandardChart.GPU_PROCESSES, StandardChart.CPU_PROCESSES)
# A burst is over within a second, so the charts that explain jitter keep that step for up to 15 minutes.
_MAX_JITTER_STEPS = 900
# These two are derived here, and no agent sends them.
_MEAN_GAP_METRIC = "mean_gap_seconds"
_PRESENCE_METRIC = "presence_ratio"


def choose_sample_steps(
    time_range: TimeRange, all_series: Sequence[Series], max_steps: int = MAX_STEPS
) -> TimeSteps:
    """Returns steps of at least a second, or at least a quarter second if some series is sampled faster."""
    has_subsecond_samples = any(
        series.samples.interval_ms.min() < 1000 for series in all_series if len(series.samples)
    )
    return TimeSteps.covering(time_range, SECOND_US // 4 if has_subsecond_samples else SECOND_US, max_steps)


def build_gpu_tracks(steps: TimeSteps, gpus: Sequence[Series]) -> list[Track]:
    """Builds the tracks of the GPUs' counters and clocks. Each line is the mean across the GPUs."""
    return [_build_gpu_track(steps, panel, gpus) for panel in (*panels.GPU_PANELS, panels.GPU_CLOCKS)]


def _build_gpu_track(steps: TimeSteps, panel: Panel, gpus: Sequence[Series]) -> Track:
    pick_worst = np.fmin if panel is panels.GPU_CLOCKS else np.fmax  # A clock is at its worst when lowest.
    track = steps.build_track(panel, partial(steps.aggregate_samples, gpus, pick_worst=pick_worst))
    if track.lines and len(gpus) > 1:
        track.note = f"mean of {len(gpus)} GPUs"
    return track


def build_cause_tracks(steps: TimeSteps, replica_series: ReplicaSeries, incident: Incident) -> list[Track]:
    """Builds the tracks that show the incident's causes, each on its node.

    The first chart of every cause comes before the second of any, so that no cause is far down the page.
    """
    charts_by_cause = [
        [(incident.get_node(part), chart) for chart in _list_charts(incident, part)]
        for part in incident.causes
    ]
    node_charts = dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*charts_by_cause))))
    tracks = []
    for node, chart in node_charts:
        track = _build_chart_track(steps, replica_series.restrict_to(node), incident.culprits, chart)
        if len(replica_series.nodes) > 1:
            track.title += f", on {node}"
        tracks.append(track)
    return tracks


def build_jitter_tracks(
    time_range: TimeRange,
    all_series: Sequence[Series],
    replica_series: ReplicaSeries,
    incident: Incident,
    has_heatmap: bool,
) -> list[Track]:
    """Builds the tracks in which stalls can be matched with the suspect's bursts, in short steps.

    The suspect's activity comes right under the stalls. Those are in the heatmap, if the page has one.
    """
    steps = choose_sample_steps(time_range, all_series, _MAX_JITTER_STEPS)
    engines = replica_series.engines
    mean_gaps = _aggregate_busiest(steps, [_derive_mean_gap(engine) for engine in engines], _MEAN_GAP_METRIC)
    gap_tracks = [
        steps.build_track(panels.LONG_GAPS, partial(_aggregate_busiest, steps, engines)),
        steps.build_track_from_lines(
            panels.MEAN_GAP, [build_line("observed", mean_gaps, panels.MEAN_GAP.scale)]
        ),
    ]
    # The mean is only a fallback for an agent that does not report long gaps.
    gap_tracks = [track for track in gap_tracks if track.lines][:1]
    cause_tracks = sorted(
        build_cause_tracks(steps, replica_series, incident), key=lambda track: not track.lines
    )
    prefill_track = steps.build_track(panels.PREFILL, partial(steps.aggregate_samples, merge_ranks(engines)))
    if has_heatmap:
        return [*cause_tracks[:1], *gap_tracks, *cause_tracks[1:], prefill_track]
    return [*gap_tracks, *cause_tracks, prefill_track]


def _derive_mean_gap(engine: Series) -> Series:
    """Returns a series with the engine's mean token gap in each sample, or with no metric if it has none."""
    values = engine.samples.values
    derived = {}
    if "requests_decoding" in values and "token_gaps_per_second" in values:
        seconds = divide_or_nan(
            values["requests_decoding"].astype(float), values["token_gaps_per_second"].astype(float)
        )
        derived[_MEAN_GAP_METRIC] = seconds.astype(np.float32)
    return replace(engine, samples=replace(engine.samples, values=derived))


def _derive_presence(process: Series) -> Series:
    """Returns a series that is 1 for as long as the process has samples."""
    presence = {_PRESENCE_METRIC: np.ones(len(process.samples), np.float32)}
    return replace(process, samples=replace(process.samples, values=presence))


def _list_charts(incident: Incident, part: CauseShare) -> Sequence[StandardChart | MetricChart]:
    charts = part.cause.traits.charts
    if incident.stalls and part.cause is Cause.UNEXPLAINED:
        # No suspect was confirmed, so the reader gets to look for one.
        return (StandardChart.GPU_PROCESSES, StandardChart.CPU_PROCESSES, *charts)
    return charts


def build_other_tracks(steps: TimeSteps, replica_series: ReplicaSeries, incident: Incident) -> list[Track]:
    """Builds the counter tracks that every incident's page has, except those that show its causes."""
    on_node = replica_series.restrict_to(incident.node)
    build_chart = partial(_build_chart_track, steps, on_node, incident.culprits)
    cause_charts = [chart for part in incident.causes for chart in _list_charts(incident, part)]
    return [
        *(_build_gpu_track(steps, panel, on_node.gpus) for panel in panels.GPU_PANELS),
        *(build_chart(chart) for chart in _DEFAULT_CHARTS if chart not in cause_charts),
    ]


def _build_chart_track(
    steps: TimeSteps,
    replica_series: ReplicaSeries,
    culprits: Sequence[Culprit],
    chart: StandardChart | MetricChart,
) -> Track:
    """Builds the track for one of the charts that a cause can ask for in its traits."""
    replica_processes = replica_series.replica_processes
    match chart:
        case MetricChart():
            panel = Panel(
                chart.title, chart.unit, chart.scale, {chart.metric: chart.line_label}, "", chart.full_scale
            )
            series_by_scope = {
                "host": replica_series.hosts,
                "gpu": replica_series.gpus,
                "engine": merge_ranks(replica_series.engines),
            }
            return steps.build_track(panel, partial(steps.aggregate_samples, series_by_scope[chart.scope]))
        case StandardChart.GPU_PROCESSES:
            neighbors = [
                process
                for process in replica_series.foreign_processes
                if process.key.gpu in replica_series.gpu_ids or is_culprit(process, culprits)
            ]
            track = build_process_track(
                steps, panels.PROCESSES_ON_GPU, replica_processes, neighbors, culprits
            )
            holders = [
                _derive_presence(each) for each in neighbors if each.key.gpu and is_from_prometheus(each)
            ]
            if track.lines or not holders:
                return track
            return build_process_track(steps, panels.PODS_ON_GPU, [], holders, culprits)
        case StandardChart.CPU_PROCESSES:
            neighbors = list(replica_series.foreign_processes)
            return build_process_track(steps, panels.PROCESSES_ON_CPU, replica_processes, neighbors, culprits)
        case StandardChart.GPU_CLOCKS:
            return _build_gpu_track(steps, panels.GPU_CLOCKS, replica_series.gpus)
        case StandardChart.CPU_WAIT:
            return steps.build_track(panels.CPU_WAIT, partial(_aggregate_busiest, steps, replica_processes))
        case StandardChart.PCIE_SWITCH:
            switches = {gpu.labels.get("pcie_switch") for gpu in replica_series.gpus} - {None}
            gpus = [gpu for gpu in replica_series.foreign_gpus if gpu.labels.get("pcie_switch") in switches]
            return steps.build_track(panels.SAME_SWITCH_PCIE, partial(steps.aggregate_samples, gpus))
        case StandardChart.KV_CACHE:
            engines = merge_ranks(replica_series.engines)
            return steps.build_track(panels.KV_CACHE, partial(steps.aggregate_samples, engines))


def build_process_track(
    steps: TimeSteps,
    panel: Panel,
    replica_processes: Sequence[Series],
    other_processes: Sequence[Series],
    culprits: Sequence[Culprit],
) -> Track:
    """Builds a track with one line for the whole replica, then any culprits and the busiest other processes.

    `panel` is `PROCESSES_ON_GPU`, `PODS_ON_GPU` or `PROCESSES_ON_CPU`.
    """
    is_gpu_panel = panel is panels.PROCESSES_ON_GPU
    metric = "sm_active_ratio" if is_gpu_panel else "cpu_cores"
    if panel is panels.PODS_ON_GPU:
        metric = _PRESENCE_METRIC

    lines = []
    replica_values = [
        _aggregate_busiest(steps, process, metric) for process in _group_by_process(replica_processes, metric)
    ]
    if replica_values:
        # Cores add up across a replica's processes, but shares of different GPUs do not.
        combined_values = take_maximum(replica_values) if is_gpu_panel else _sum_means(replica_values)
        lines.append(build_line("this replica", combined_values, panel.scale))

    ranked_lines = []
    for process in _group_by_process(other_processes, metric):
        values = _aggregate_busiest(steps, process, metric)
        line = build_line(_format_process_label(process[0]), values, panel.scale)
        if is_culprit(process[0], culprits):
            line.role = "culprit"
            line.label += ": the culprit"
        rank = (line.role == "culprit", float(np.nansum(values.means)))
        ranked_lines.append((rank, line))
    ranked_lines.sort(key=lambda ranked_line: ranked_line[0], reverse=True)
    lines += [line for _, line in ranked_lines[:_MAX_PROCESS_LINES]]

    track = steps.build_track_from_lines(panel, lines)
    if len(ranked_lines) > _MAX_PROCESS_LINES:
        track.note = f"{len(ranked_lines) - _MAX_PROCESS_LINES} quieter ones are left out"
    return track


def is_culprit(process: Series, culprits: Sequence[Culprit]) -> bool:
    """Returns whether a series is of a culprit: it has the same pid, and the same name if that is known.

    A container that a Prometheus knows has no pid, and is told by its name and its pod.
    """
    labels = process.labels
    return any(
        labels.get("pid") == culprit.pid and culprit.name in (None, labels.get("name"))
        if culprit.pid
        else culprit.name and (labels.get("name"), labels.get("pod")) == (culprit.name, culprit.pod)
        for culprit in culprits
    )


def _format_process_label(process: Series) -> str:
    """Names a process in the same way that an incident names its culprit."""
    labels = process.labels
    pid = labels.get("pid")
    pod = None if pid else labels.get("pod")  # A legend has room for only one of the two.
    return Culprit(pid=pid, name=labels.get("name"), pod=pod, deployment=labels.get("deployment")).label


def _group_by_process(all_series: Sequence[Series], metric: str) -> list[list[Series]]:
    """Groups the series that have this metric by process. A process has a series for each of its GPUs."""
    series_by_process: dict[str, list[Series]] = {}
    for series in all_series:
        if metric in series.samples.values:
            series_by_process.setdefault(series.key.id, []).append(series)
    return list(series_by_process.values())


def _aggregate_busiest(steps: TimeSteps, all_series: Sequence[Series], metric: str) -> StepValues:
    """Returns the metric's value in whichever series has it highest, for each step."""
    if not all_series:
        return steps.aggregate_samples([], metric)
    return take_maximum([steps.aggregate_samples([series], metric) for series in all_series])


def _sum_means(all_values: Sequence[StepValues]) -> StepValues:
    """Adds up the means in each step. A step in which none has data stays NaN, and does not become zero."""
    means = np.array([values.means for values in all_values])
    return StepValues(np.where(np.isnan(means).all(axis=0), np.nan, np.nansum(means, axis=0)))

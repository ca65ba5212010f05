"""Builds the GPU page: each node's GPUs, processes and blind spots, and its incidents and faults."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np

from tailgauge.analysis.gpu_flags import merge_gpu_flags
from tailgauge.analysis.pages.counters import is_culprit
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.pages.gpus import TILE_METRICS, GpuTile, NodeBlindSpot, NodeOverview, ProcessRow
from tailgauge.model.telemetry.gpu_flags import GpuFlag, GpuFlagExtent
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.samples import Series, SeriesInfo
from tailgauge.model.times import TimeRange, merge_ranges, to_datetime
from tailgauge.model.units import format_count
from tailgauge_agent.shared.protocol import ORIGIN_LABEL, PROMETHEUS_ORIGIN

# A reading is the mean of a series' samples over this long.
_READING_WINDOW_MS = 10_000
_MAX_INCIDENTS_PER_NODE = 10
# A GPU without a usable index is named by this much of its UUID.
_UUID_TITLE_CHARACTERS = 12

_ASK_DOCTOR = "`tailgauge-agent doctor` on the node says why."
_ADD_AGENT = "Prometheus does not have this. Run `tailgauge-agent run` on the node to add it."
_CHECK_PROMETHEUS = "Check that Prometheus still scrapes the node, and that the collector follows it."
_NO_AGENT = NodeBlindSpot(
    subject="anything: no agent has reported from it", fix="Run `tailgauge-agent run` on it."
)
_NO_SAMPLES = NodeBlindSpot(
    subject="anything at this moment: there are no samples",
    fix="Check that the node is up, and that its agent reaches the collector.",
)


@dataclass
class NodeData:
    """What the GPU page knows about one node."""

    hardware: list[SeriesInfo] = field(default_factory=list)  # Its GPUs and host, even if they are silent.
    latest_series: list[Series] = field(default_factory=list)  # Its samples from just before the moment.
    replicas: list[Replica] = field(default_factory=list)  # Those that were serving around the moment.
    flags: list[GpuFlag] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)


def build_node_overview(name: str, node: NodeData, time_range: TimeRange, moment: datetime) -> NodeOverview:
    """Describes a node: its readings and processes at the moment, and what happened in the range."""
    gpus = sorted((series for series in node.hardware if series.key.scope == "gpu"), key=_rank_by_index)
    current_incidents = [incident for incident in node.incidents if _is_under_way(incident, moment)]
    other_incidents = [incident for incident in node.incidents if not _is_under_way(incident, moment)]
    other_incidents.sort(key=lambda incident: incident.start, reverse=True)
    gpu_titles = {gpu.key.id: _format_gpu_title(gpu) for gpu in gpus}
    processes = _list_processes(node.latest_series, gpu_titles, current_incidents)

    flags = merge_gpu_flags(node.flags)
    latest_by_key = {series.key: series for series in node.latest_series}
    tiles_by_switch: dict[str | None, list[GpuTile]] = {}
    for gpu in gpus:
        tile = _build_tile(gpu, latest_by_key.get(gpu.key), processes, node.replicas, flags)
        tiles_by_switch.setdefault(tile.pcie_switch, []).append(tile)

    last_sample_us = max((series.last_unix_us for series in node.hardware), default=None)
    deployments = {replica.deployment for replica in node.replicas}
    deployments |= {process.deployment for process in processes if process.deployment}
    has_simulated_hardware = any("simulated" in series.labels for series in node.hardware)
    return NodeOverview(
        name=name,
        simulated=has_simulated_hardware or any(replica.simulated for replica in node.replicas),
        is_reporting=bool(node.latest_series),
        last_sample=to_datetime(last_sample_us) if last_sample_us else None,
        pauses=_list_pauses(node.hardware, time_range),
        deployments=sorted(deployments),
        gpus_by_switch=list(tiles_by_switch.values()),
        processes=processes,
        blind_spots=_list_blind_spots(node, len(gpus)),
        incidents=[*current_incidents, *other_incidents][:_MAX_INCIDENTS_PER_NODE],
        incident_count=len(node.incidents),
        culprit_incident=next((incident for incident in current_incidents if incident.culprits), None),
    )


def sort_nodes(nodes: Sequence[NodeOverview]) -> list[NodeOverview]:
    """Puts nodes with a culprit first, then those with incidents, with faults, and with missing samples."""

    def rank(node: NodeOverview) -> tuple[object, ...]:
        return (
            not node.culprit_incident,
            not node.incidents,
            not any(_list_serious_flags(gpu) for gpu in node.gpus),
            node.is_reporting,
            not node.pauses,
            node.name,
        )

    return sorted(nodes, key=rank)


def describe_nodes(nodes: Sequence[NodeOverview]) -> str:
    """Returns the page's headline, which counts the nodes and GPUs that have each kind of problem."""
    if not nodes:
        return "No agent has reported, and no span names its node."
    gpus = [gpu for node in nodes for gpu in node.gpus]
    # For each flagged GPU, the flags that are certain to lie within the range.
    certain_flags = [
        [flag for flag in flags if flag.extent is not GpuFlagExtent.POSSIBLY]
        for flags in map(_list_serious_flags, gpus)
        if flags
    ]
    certain_kinds = [[flag.kind for flag in flags if not flag.is_program_error] for flags in certain_flags]
    program_error_count = sum(any(flag.is_program_error for flag in flags) for flags in certain_flags)
    reporting_nodes = [node for node in nodes if node.is_reporting]
    problem_counts = [
        (sum(bool(node.incidents) for node in nodes), "node", "with an incident"),
        (sum(any(kind.is_fault for kind in kinds) for kinds in certain_kinds), "GPU", "with a fault"),
        (program_error_count, "GPU", "with a program's error"),
        (sum(any(not kind.is_fault for kind in kinds) for kinds in certain_kinds), "GPU", "throttled"),
        (sum(not flags for flags in certain_flags), "GPU", "that may have had a fault or throttling"),
        (len(nodes) - len(reporting_nodes), "node", "without samples"),
        (sum(bool(node.pauses) for node in reporting_nodes), "node", "without samples for part of the range"),
        (sum(bool(node.blind_spots) for node in reporting_nodes), "node", "with blind spots"),
    ]
    problems = [f"{format_count(count, noun)} {state}" for count, noun, state in problem_counts if count]
    size = f"{format_count(len(gpus), 'GPU')} on {format_count(len(nodes), 'node')}"
    if not problems:
        return f"{size}, with no incident, fault or throttling on record."
    return f"{size}: {', '.join(problems)}."


def _is_under_way(incident: Incident, moment: datetime) -> bool:
    return incident.start <= moment and (incident.end is None or incident.end >= moment)


def _list_serious_flags(gpu: GpuTile) -> list[GpuFlag]:
    """Returns a GPU's flags without the routine ones, such as a power cap."""
    return [flag for flag in gpu.flags if not flag.kind.is_routine]


def _rank_by_index(gpu: SeriesInfo) -> tuple[int, str, str]:
    """Returns a sort key for a GPU. Its index is text, so the length comes first, to put "10" after "2"."""
    index = gpu.labels.get("index", "")
    return len(index), index, gpu.key.id


def _format_gpu_title(gpu: SeriesInfo) -> str:
    # A MIG instance has no index that would tell it apart from the others on its GPU.
    if "index" in gpu.labels and "mig_parent" not in gpu.labels:
        return f"GPU {gpu.labels['index']}"
    return gpu.key.id[:_UUID_TITLE_CHARACTERS]


def _list_pauses(hardware: Sequence[SeriesInfo], time_range: TimeRange) -> list[tuple[datetime, datetime]]:
    """Returns the periods within the range in which any of a node's GPUs, or its host, sent no samples."""
    pauses = [
        pause.clip_to(time_range)
        for series in hardware
        for pause in series.pauses
        if pause.overlaps(time_range)
    ]
    return [(to_datetime(pause.start_us), to_datetime(pause.end_us)) for pause in merge_ranges(pauses, 0)]


def _build_tile(
    gpu: SeriesInfo,
    latest: Series | None,
    processes: Sequence[ProcessRow],
    replicas: Sequence[Replica],
    flags: Sequence[GpuFlag],
) -> GpuTile:
    """Describes one GPU. `latest` is its samples at the moment, and the other arguments are its node's."""
    title = _format_gpu_title(gpu)
    gpu_processes = [process for process in processes if title in process.gpus]
    readings = {metric: _take_reading(latest, metric) for metric in TILE_METRICS} if latest else {}
    return GpuTile(
        uuid=gpu.key.id,
        title=title,
        model=gpu.labels.get("model"),
        pcie_switch=gpu.labels.get("pcie_switch"),
        readings={metric: value for metric, value in readings.items() if value is not None},
        users=_name_users(gpu, gpu_processes, replicas) if latest else [],
        users_known=latest is not None and gpu.labels.get("processes_visible") == "true",
        has_culprit=any(process.is_culprit for process in gpu_processes),
        flags=[flag for flag in flags if flag.gpu == gpu.key.id],
    )


def _name_users(gpu: SeriesInfo, processes: Sequence[ProcessRow], replicas: Sequence[Replica]) -> list[str]:
    """Names who uses a GPU: its processes if they can be seen, else its replicas, else its pods."""
    process_names = [
        process.deployment or process.name or process.pod or f"pid {process.pid}" for process in processes
    ]
    replica_names = [replica.deployment for replica in replicas if gpu.key.id in replica.gpus]
    pod_names = gpu.labels.get("pods", "").split()
    return list(dict.fromkeys(process_names or replica_names or pod_names))


def _take_reading(series: Series, metric: str) -> float | None:
    """Returns a metric's mean over the last seconds of a series, or None if it has no value there."""
    values = series.samples.values.get(metric)
    if values is None:
        return None
    times_ms = series.samples.time_unix_ms
    recent_values = values[(times_ms > times_ms[-1] - _READING_WINDOW_MS) & ~np.isnan(values)]
    return float(recent_values.sum()) / len(recent_values) if len(recent_values) else None


def _list_processes(
    latest_series: Sequence[Series], gpu_titles: Mapping[str, str], current_incidents: Sequence[Incident]
) -> list[ProcessRow]:
    """Lists a node's running processes: the culprit first, then by GPU, and then by their use of the CPUs."""
    node_last_ms = max((series.samples.time_unix_ms[-1] for series in latest_series), default=0)
    series_by_process: dict[str, list[Series]] = {}
    for series in latest_series:
        # A process whose samples stopped well before the rest of the node's has exited.
        max_age_ms = max(_READING_WINDOW_MS, series.samples.interval_ms[-1])
        is_running = series.samples.time_unix_ms[-1] >= node_last_ms - max_age_ms
        if series.key.scope == "process" and is_running:
            series_by_process.setdefault(series.key.id, []).append(series)
    rows = [
        _build_process_row(process_series, gpu_titles, current_incidents)
        for process_series in series_by_process.values()
    ]
    return sorted(rows, key=lambda row: (not row.is_culprit, not row.gpus, row.gpus, -(row.cpu_cores or 0)))


def _build_process_row(
    process_series: Sequence[Series], gpu_titles: Mapping[str, str], current_incidents: Sequence[Incident]
) -> ProcessRow:
    """Combines the series of one process, which has one for each GPU that it uses."""

    def take_readings(metric: str) -> list[float]:
        readings = (_take_reading(series, metric) for series in process_series)
        return [reading for reading in readings if reading is not None]

    labels = process_series[0].labels
    gpu_ids = [series.key.gpu for series in process_series if series.key.gpu]
    memory_readings = take_readings("gpu_memory_bytes")
    return ProcessRow(
        pid=labels.get("pid"),
        name=labels.get("name"),
        pod=labels.get("pod"),
        deployment=labels.get("deployment"),
        gpus=sorted(gpu_titles.get(gpu_id, gpu_id) for gpu_id in gpu_ids),
        sm_active_ratio=max(take_readings("sm_active_ratio"), default=None),
        gpu_memory_bytes=sum(memory_readings) if memory_readings else None,
        cpu_cores=max(take_readings("cpu_cores"), default=None),
        is_culprit=any(is_culprit(process_series[0], incident.culprits) for incident in current_incidents),
    )


def _list_blind_spots(node: NodeData, known_gpu_count: int) -> list[NodeBlindSpot]:
    """Lists the blind spots, with fixes that suit a node without an agent if it is one."""
    blind_spots = list(_find_blind_spots(node, known_gpu_count))
    sources: Sequence[Series | SeriesInfo] = node.latest_series or node.hardware
    if not sources or any(source.labels.get(ORIGIN_LABEL) != PROMETHEUS_ORIGIN for source in sources):
        return blind_spots
    fix = _ADD_AGENT if node.latest_series else _CHECK_PROMETHEUS
    return [NodeBlindSpot(subject=spot.subject, fix=fix) for spot in blind_spots]


def _find_blind_spots(node: NodeData, known_gpu_count: int) -> Iterator[NodeBlindSpot]:
    """Yields what the agent's latest samples do not cover, each with its fix."""
    if not node.latest_series:
        yield _NO_SAMPLES if node.hardware else _NO_AGENT
        return
    yield from _find_gpu_blind_spots(_select_scope(node.latest_series, "gpu"), known_gpu_count)

    hosts = _select_scope(node.latest_series, "host")
    if not hosts or any(host.labels.get("processes_visible") == "false" for host in hosts):
        yield NodeBlindSpot(
            subject="other processes on the CPUs", fix="Run the agent with `hostPID: true` or `--pid=host`."
        )
    processes = _select_scope(node.latest_series, "process")
    engine_processes = [process for process in processes if "deployment" in process.labels]
    if not engine_processes:
        return
    if not any("runqueue_wait_ratio" in process.samples.values for process in engine_processes):
        yield NodeBlindSpot(subject="how long the engine waits for a CPU", fix=_ASK_DOCTOR)
    # The metrics of an engine on several nodes are read on its head node.
    has_only_workers = all("remote_worker" in process.labels for process in engine_processes)
    if not has_only_workers and not _select_scope(node.latest_series, "engine"):
        yield NodeBlindSpot(
            subject="the engine's batch, queue and KV cache", fix="Turn on the engine's Prometheus metrics."
        )


def _find_gpu_blind_spots(gpus: Sequence[Series], known_gpu_count: int) -> Iterator[NodeBlindSpot]:
    """Yields what is missing from the samples of the GPUs that are reporting at the moment."""
    if not gpus:
        yield NodeBlindSpot(subject="any GPU", fix=f"If the node has some, {_ASK_DOCTOR}")
        return
    if len(gpus) < known_gpu_count:
        missing_gpus = format_count(known_gpu_count - len(gpus), "GPU")
        yield NodeBlindSpot(subject=f"{missing_gpus} that it had before", fix=_ASK_DOCTOR)
    if count := sum("hbm_bandwidth_ratio" not in gpu.samples.values for gpu in gpus):
        yield NodeBlindSpot(
            subject=f"HBM bandwidth and SM occupancy of {format_count(count, 'GPU')}",
            fix="They take an H100 or later, or dcgm-exporter with `--dcgm-url`.",
        )
    if count := sum(gpu.labels.get("processes_visible") != "true" for gpu in gpus):
        yield NodeBlindSpot(
            subject=f"which processes are active on {format_count(count, 'GPU')}",
            fix="Give the agent `hostPID: true` or `--pid=host`. Under MIG or MPS it cannot be had.",
        )
    if len(gpus) > 1 and not any("pcie_switch" in gpu.labels for gpu in gpus):
        yield NodeBlindSpot(
            subject="which GPUs share a PCIe switch", fix="Perhaps none do. A virtual machine may hide it."
        )
    if not any("sm_clock_mhz" in gpu.samples.values for gpu in gpus):
        yield NodeBlindSpot(subject="clocks and throttling", fix=_ASK_DOCTOR)


def _select_scope(all_series: Sequence[Series], scope: str) -> list[Series]:
    return [series for series in all_series if series.key.scope == scope]

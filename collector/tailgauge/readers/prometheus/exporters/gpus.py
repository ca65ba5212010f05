"""Finds each engine's GPUs in dcgm-exporter's or AMD's series, and the other pods that hold the same GPUs."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tailgauge.model.arrays import Mask
from tailgauge.model.telemetry.samples import Series, SeriesKey
from tailgauge.readers.prometheus.exporters.columns import build_series
from tailgauge.readers.prometheus.exporters.gpu_values import (
    AMD_FIELDS,
    DCGM_NAMES,
    GpuColumns,
    convert_gpu,
    find_field,
    is_amd,
    read_holder,
)
from tailgauge.readers.prometheus.exporters.labels import (
    HOSTNAME_LABELS,
    AmbiguousJoinError,
    Labels,
    PodName,
    group_series,
    read_cluster,
    read_container,
    read_first,
    read_node,
    select_cluster,
    select_machine,
)
from tailgauge.readers.prometheus.exporters.locations import (
    MARGIN_MS,
    JoinResult,
    Location,
    Outcome,
)
from tailgauge.readers.prometheus.exporters.queries import PageQueries
from tailgauge.readers.prometheus.raw_series import RawSeries, match_any
from tailgauge_agent.shared import dcgm

# A label that a user can put on an engine's target: its GPUs' indexes or UUIDs, separated by commas.
GPUS_LABEL = "tailgauge_gpus"

# Every GPU has at least one of these, by which it is found before the rest of its series are read.
_PROBE_NAMES = '__name__=~"DCGM_FI_DEV_(FB_USED|GPU_TEMP|GPU_UTIL)(_BYTES|_CELSIUS|_RATIO)?|.*gpu_used_vram"'
_SERIES_PER_GPU = 12
# The power gives the same, and each series costs as much to read as any other.
_UNREAD_NAMES = {
    dcgm.FIELD_PREFIX + name for name, (metric, _) in dcgm.COUNTER_FIELDS.items() if metric == "energy_joules"
}
_MIN_USED_MEMORY_BYTES = 2**30  # The driver alone takes less.


def select_gpu_series(series: Iterable[RawSeries]) -> list[RawSeries]:
    return [member for member in series if find_field(member)]


def read_node_name(labels: Labels) -> str | None:
    """Return the node of a GPU's series. Unless the exporter is told its node, its host name is its pod's."""
    hostname = read_first(labels, HOSTNAME_LABELS)
    is_pod_name = hostname and not read_holder({"pod": hostname})
    return read_node(labels) or (None if is_pod_name else hostname)


def find_by_pods(queries: PageQueries, pods: Collection[PodName]) -> list[RawSeries]:
    """Return the last samples of a few series of each GPU that one of the pods holds."""
    return queries.read_last_samples(
        f"{{{_PROBE_NAMES},{matcher}}}"
        for label in ("exported_pod", "pod")
        for matcher in queries.split(label, {pod.name for pod in pods})
    )


def fetch(queries: PageQueries, held: Sequence[RawSeries], locations: Sequence[Location]) -> list[RawSeries]:
    """Fetch the GPUs that `find_by_pods` found, and all those on the machines of the other engines."""
    holders = group_series(held, read_holder)
    machines = {location.machine for location in locations if location.pod not in holders}
    probes = [*held, *queries.find_on_machines(_PROBE_NAMES, machines)]
    series = []
    for label in ("UUID", "uuid"):
        uuids = {probe.labels[label] for probe in probes if label in probe.labels}
        for matcher in queries.split(label, uuids, _SERIES_PER_GPU):
            series += queries.read_samples(set(DCGM_NAMES) - _UNREAD_NAMES, matcher)
    amd_probes = [probe for probe in probes if is_amd(probe.labels)]
    prefixes = {probe.name.removesuffix("gpu_used_vram") for probe in amd_probes}
    names = [prefix + name for prefix in prefixes for name in AMD_FIELDS]
    for hostname, on_host in group_series(amd_probes, lambda labels: labels.get("hostname", "")).items():
        gpu_ids = match_any("gpu_id", {probe.labels["gpu_id"] for probe in on_host})
        series += queries.read_samples(
            names, match_any("hostname", [hostname]), gpu_ids, 'clock_type=~"|(?i).*system"'
        )
    return series


def join(
    series: Sequence[RawSeries], locations: Sequence[Location], start_ms: int, end_ms: int
) -> JoinResult:
    """Return a `gpu` series for each GPU of an engine, and a `process` series for each pod that held it."""
    result = JoinResult()
    series = select_gpu_series(series)
    by_gpu = group_series(series, _identify_gpu)
    by_holder = group_series(series, read_holder)
    engines_by_gpu: dict[tuple[str, str], list[Location]] = {}
    for location in locations:
        try:
            own = _select_held(by_holder.get(location.pod, ()), location, locations) if location.pod else []
            if GPUS_LABEL in location.target_labels:
                own = _select_named(
                    own or select_machine(series, location.machine, location.target_labels), location
                )
            elif len(group_series(own, _identify_gpu)) > 1 and location.has_rival(locations):
                own = []
                result.record(location, Outcome.UNASSIGNED)
            elif not own:
                own = _select_on_machine(series, location, result)
        except AmbiguousJoinError:
            result.record(location, Outcome.AMBIGUOUS)
            continue
        for gpu in group_series(own, _identify_gpu):
            engines_by_gpu.setdefault(gpu, []).append(location)
            result.record(location, Outcome.JOINED)
    for gpu, engines in engines_by_gpu.items():
        columns = convert_gpu(by_gpu[gpu])
        # Where no exporter names the node, each pod has a node of its own.
        for node in dict.fromkeys(engine.node for engine in engines):
            on_node = [engine for engine in engines if engine.node == node]
            result.series += _build_gpu_series(gpu[1], by_gpu[gpu], columns, on_node, start_ms, end_ms)
    return result


def _identify_gpu(labels: Labels) -> tuple[str, str] | None:
    """Return a GPU's cluster and id. AMD's exporter gives a UUID only if it is configured to."""
    if not is_amd(labels):
        gpu_id = dcgm.read_gpu_id(labels)
        return (read_cluster(labels), gpu_id) if gpu_id else None
    host = read_first(labels, ("hostname", "instance"))
    return read_cluster(labels), f"{host}/{labels['gpu_id']}"


def _select_held(
    series: Iterable[RawSeries], location: Location, locations: Sequence[Location]
) -> list[RawSeries]:
    """Return those of the series with the name of the engine's pod that are of this very pod."""
    namesakes = [
        other for other in locations if other.pod == location.pod and other.pod_uid != location.pod_uid
    ]

    def is_in_its_time(member: RawSeries) -> bool:
        # The exporters notice at different moments that a pod has been replaced by one with the same name.
        own_ms = member.time_unix_ms[location.mark_running(member.time_unix_ms)]
        other_count = sum(other.mark_running(member.time_unix_ms).sum() for other in namesakes)
        return len(own_ms) > 0 and (len(own_ms) >= other_count or own_ms[-1] - own_ms[0] > MARGIN_MS)

    return [
        member
        for member in select_cluster(series, location.target_labels)
        if is_in_its_time(member)
        and (not location.pod_uid or _read_holder_uid(member.labels) in (None, location.pod_uid))
        and not _is_on_other_node(member.labels, location)
    ]


def _read_holder_uid(labels: Labels) -> str | None:
    return read_first(labels, ("pod_uid", "pod_uuid"))


def _is_on_other_node(labels: Labels, location: Location) -> bool:
    """Whether a GPU is known to be elsewhere, as it is after a StatefulSet's pod has moved."""
    node = read_node_name(labels)
    own_node = location.machine.node
    # A host name can be another than the node's name, as on Google's and Amazon's clouds.
    is_comparable = read_node(labels) or location.pod_uid is None
    return bool(node and own_node and is_comparable and node.partition(".")[0] != own_node.partition(".")[0])


def _select_named(series: Sequence[RawSeries], location: Location) -> list[RawSeries]:
    """Return the series of the GPUs that the user has named in the target's label."""
    named = set(location.target_labels[GPUS_LABEL].replace(",", " ").split())
    id_labels = ("gpu", "UUID", "gpu_id", "gpu_uuid")
    return [member for member in series if named & {member.labels.get(label) for label in id_labels}]


def _select_on_machine(
    series: Sequence[RawSeries], location: Location, result: JoinResult
) -> list[RawSeries]:
    """Return the machine's only GPU that is in use, which the engine must be on."""
    on_machine = select_machine(series, location.machine, location.target_labels)
    in_use = [members for members in group_series(on_machine, _identify_gpu).values() if _is_in_use(members)]
    if len(in_use) == 1 and not any(read_holder(member.labels) for member in in_use[0]):
        return in_use[0]
    if in_use:
        result.record(location, Outcome.UNASSIGNED)
    return []


def _is_in_use(series: Sequence[RawSeries]) -> bool:
    """Whether a GPU may have a model on it."""
    memory_bytes = convert_gpu(series).values.get("gpu_memory_bytes", np.full(1, np.nan))
    return not np.fmax.reduce(memory_bytes) < _MIN_USED_MEMORY_BYTES


def _build_gpu_series(
    gpu_id: str,
    series: Sequence[RawSeries],
    columns: GpuColumns,
    engines: Sequence[Location],
    start_ms: int,
    end_ms: int,
) -> list[Series]:
    node = engines[0].node
    times_ms = columns.times_ms
    is_wanted = (times_ms > start_ms) & (times_ms <= end_ms)
    is_wanted &= np.any([engine.mark_running(times_ms) for engine in engines], axis=0)
    holders = [pod for pod, is_held in columns.is_held_by_pod.items() if (is_held & is_wanted).any()]
    labels = _build_gpu_labels(series[0].labels) | engines[0].simulated_label
    labels["pods"] = " ".join(sorted(map(str, holders)))
    key = SeriesKey(node, "gpu", gpu_id, None)
    built = build_series(key, labels, times_ms, columns.intervals_ms, columns.values, is_wanted)

    # A series keeps only its latest labels, so it takes these to tell who held the GPU at which time.
    containers = {read_holder(member.labels): read_container(member.labels) for member in series}

    def build_holder(holder_id: str, pod: PodName | None, labels: Labels, is_present: Mask) -> list[Series]:
        values = {}
        if pod in columns.is_held_by_pod:
            is_present = is_present & columns.is_held_by_pod[pod]
        if pod in columns.memory_bytes_by_pod:
            values["gpu_memory_bytes"] = columns.memory_bytes_by_pod[pod]
        key = SeriesKey(node, "process", f"{holder_id}/gpu", gpu_id)
        return build_series(key, labels, times_ms, columns.intervals_ms, values, is_wanted & is_present)

    for engine in {(engine.replica_key, engine.pod): engine for engine in engines}.values():
        labels = {"name": (engine.pod and containers.get(engine.pod)) or engine.kind, **engine.process_labels}
        same = [other for other in engines if other.replica_key == engine.replica_key]
        is_running = np.any([other.mark_running(times_ms) for other in same], axis=0)
        built += build_holder(engine.replica_key[1], engine.pod, labels, is_running)
    for pod in holders:
        if all(engine.pod != pod for engine in engines):
            labels = {"name": containers[pod] or "", **pod.labels, **engines[0].simulated_label}
            built += build_holder(str(pod), pod, labels, is_wanted)
    return built


def _build_gpu_labels(labels: Labels) -> dict[str, str]:
    if not is_amd(labels):
        return dcgm.build_gpu_labels(labels)
    return {
        "model": read_first(labels, ("card_series", "card_model")) or "",
        "index": labels["gpu_id"],
        "driver": labels.get("driver_version", ""),
        "processes_visible": "false",
    }

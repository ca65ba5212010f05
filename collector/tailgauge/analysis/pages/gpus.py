"""Nodes: their GPUs, users and blind spots at one moment, and their incidents and faults in a range."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

import numpy as np

from tailgauge.analysis.gpu_flags import merged
from tailgauge.analysis.pages.counters import is_culprit
from tailgauge.model.gpu_flags import Extent, Flag
from tailgauge.model.incidents import Incident
from tailgauge.model.pages.gpus import READINGS, Gap, GpuState, NodeState, Process
from tailgauge.model.requests import Replica
from tailgauge.model.samples import KnownSeries, Series
from tailgauge.model.times import Range, join_ranges, to_datetime
from tailgauge.model.units import counted

_MEAN_OF_MS = 10_000
_MAX_INCIDENTS = 10  # Of one node.
_DOCTOR = "`tailgauge-agent doctor` on the node says why."
_NO_AGENT = Gap(what="anything: no agent has reported from it", mend="Run `tailgauge-agent run` on it.")
_NO_SAMPLES = Gap(
    what="anything at this moment: there are no samples",
    mend="Check that the node is up, and that its agent reaches the collector.",
)


def node_state(
    name: str,
    known: Sequence[KnownSeries],
    series: Sequence[Series],
    replicas: Sequence[Replica],
    flags: Sequence[Flag],
    incidents: Sequence[Incident],
    time_range: Range,
    moment: datetime,
) -> NodeState:
    """`known` are its GPUs and host from any time, and `series` all that it sent just before the moment."""
    sampled = {one.key: one for one in series}
    live_gpus = any(one.key.scope == "gpu" for one in series)
    gpus = sorted((one for one in known if one.key.scope == "gpu"), key=_place)
    titles = {one.key.id: _title(one) for one in gpus}
    current = under_way(incidents, moment)
    others = sorted((one for one in incidents if one not in current), key=lambda one: one.start, reverse=True)
    processes = list(_processes(series, titles, current))
    flags = merged(flags)
    switches: dict[str | None, list[GpuState]] = {}
    for gpu in gpus:
        own, title = sampled.get(gpu.key), titles[gpu.key.id]
        users = [one for one in processes if title in one.gpus]
        names = [one.deployment or one.name or f"pid {one.pid}" for one in users]
        names += [one.deployment for one in replicas if gpu.key.id in one.gpus and not users]
        switches.setdefault(gpu.labels.get("pcie_switch"), []).append(
            GpuState(
                uuid=gpu.key.id,
                title=title,
                model=gpu.labels.get("model"),
                pcie_switch=gpu.labels.get("pcie_switch"),
                readings={key: value for key in READINGS if own and (value := _mean(own, key)) is not None},
                users=list(dict.fromkeys(names or gpu.labels.get("pods", "").split())) if own else [],
                users_known=bool(own) and gpu.labels.get("processes_visible") == "true",
                has_culprit=any(one.is_culprit for one in users),
                flags=[one for one in flags if one.gpu == gpu.key.id],
            )
        )
    last_us = max((one.last_unix_us for one in known), default=None)
    pauses = [
        pause.cut_to(time_range)
        for hardware in known
        for pause in hardware.pauses
        if pause.overlaps(time_range)
    ]
    return NodeState(
        name=name,
        simulated=any("simulated" in one.labels for one in known) or any(one.simulated for one in replicas),
        reporting=bool(series),
        last_sample=to_datetime(last_us) if last_us else None,
        pauses=[(to_datetime(start_us), to_datetime(end_us)) for start_us, end_us in join_ranges(pauses, 0)],
        deployments=sorted(
            {one.deployment for one in replicas} | {one.deployment for one in processes if one.deployment}
        ),
        switches=list(switches.values()),
        processes=processes,
        unseen=list(_unseen(series, len(gpus), live_gpus))
        if series
        else [_NO_SAMPLES if known else _NO_AGENT],
        incidents=[*current, *others][:_MAX_INCIDENTS],
        incident_count=len(incidents),
        culprit_incident=next((one for one in current if one.culprit), None),
    )


def worst_first(nodes: Sequence[NodeState]) -> list[NodeState]:
    return sorted(
        nodes,
        key=lambda one: (
            not one.culprit_incident,
            not one.incidents,
            not _flagged(one),
            one.reporting,
            not one.pauses,
            one.name,
        ),
    )


def headline(nodes: Sequence[NodeState]) -> str:
    if not nodes:
        return "No agent has reported, and no span names its node."
    gpus = [gpu for node in nodes for group in node.switches for gpu in group]
    grave = [flags for gpu in gpus if (flags := _grave_flags(gpu))]
    certain = [[flag.kind for flag in flags if flag.extent is not Extent.POSSIBLY] for flags in grave]
    counts = {
        "node{} with an incident": sum(bool(one.incidents) for one in nodes),
        "GPU{} with a fault": sum(any(kind.is_fault for kind in kinds) for kinds in certain),
        "GPU{} throttled": sum(any(not kind.is_fault for kind in kinds) for kinds in certain),
        "GPU{} that may have had a fault or throttling": certain.count([]),
        "node{} without samples": sum(not one.reporting for one in nodes),
        "node{} without samples for part of the range": sum(
            one.reporting and bool(one.pauses) for one in nodes
        ),
        "node{} with blind spots": sum(one.reporting and bool(one.unseen) for one in nodes),
    }
    troubles = [f"{count:,} {what.format('s' * (count > 1))}" for what, count in counts.items() if count]
    size = f"{counted(len(gpus), 'GPU')} on {counted(len(nodes), 'node')}"
    return (
        f"{size}: {', '.join(troubles)}."
        if troubles
        else f"{size}, with no incident, fault or throttling on record."
    )


def under_way(incidents: Sequence[Incident], moment: datetime) -> list[Incident]:
    return [one for one in incidents if one.start <= moment and (one.end is None or one.end >= moment)]


def _flagged(node: NodeState) -> list[GpuState]:
    return [gpu for group in node.switches for gpu in group if _grave_flags(gpu)]


def _grave_flags(gpu: GpuState) -> list[Flag]:
    return [flag for flag in gpu.flags if not flag.kind.is_routine]


def _place(gpu: KnownSeries) -> tuple[int, str, str]:
    index = gpu.labels.get("index", "")
    return len(index), index, gpu.key.id


def _title(gpu: KnownSeries) -> str:
    has_own_index = "index" in gpu.labels and "mig_parent" not in gpu.labels
    return f"GPU {gpu.labels['index']}" if has_own_index else gpu.key.id[:12]


def _mean(series: Series, metric: str) -> float | None:
    """Of its last seconds."""
    if (values := series.samples.values.get(metric)) is None:
        return None
    times_ms = series.samples.time_unix_ms
    known = values[(times_ms > times_ms[-1] - _MEAN_OF_MS) & ~np.isnan(values)]
    return float(known.sum()) / len(known) if len(known) else None


def _processes(
    series: Sequence[Series], titles: Mapping[str, str], incidents: Sequence[Incident]
) -> Iterator[Process]:
    """The culprit first. One that ended before the node's last seconds is left out."""
    groups: dict[str, list[Series]] = {}
    latest_ms = max((one.samples.time_unix_ms[-1] for one in series), default=0)
    for one in series:
        reach_ms = max(_MEAN_OF_MS, one.samples.interval_ms[-1])
        if one.key.scope == "process" and one.samples.time_unix_ms[-1] >= latest_ms - reach_ms:
            groups.setdefault(one.key.id, []).append(one)
    found = []
    for group in groups.values():
        labels = group[0].labels
        activity, memory, cores = (
            [value for one in group if (value := _mean(one, metric)) is not None]
            for metric in ("sm_active_ratio", "gpu_memory_bytes", "cpu_cores")
        )
        found.append(
            Process(
                **{name: labels.get(name) for name in ("pid", "name", "pod", "deployment")},
                gpus=sorted(titles.get(one.key.gpu, one.key.gpu) for one in group if one.key.gpu),
                sm_active_ratio=max(activity, default=None),
                gpu_memory_bytes=sum(memory) if memory else None,
                cpu_cores=max(cores, default=None),
                is_culprit=any(one.culprit and is_culprit(group[0], one.culprit) for one in incidents),
            )
        )
    yield from sorted(
        found, key=lambda one: (not one.is_culprit, not one.gpus, one.gpus, -(one.cpu_cores or 0))
    )


def _unseen(series: Sequence[Series], known_gpus: int, live_gpus: bool) -> Iterator[Gap]:
    def of(scope: str) -> list[Series]:
        return [one for one in series if one.key.scope == scope]

    def lacking(group: Sequence[Series], metric: str) -> int:
        return sum(metric not in one.samples.values for one in group)

    gpus, hosts = of("gpu"), of("host")
    engines = [one for one in of("process") if "deployment" in one.labels]
    if not live_gpus:
        yield Gap(what="any GPU", mend=f"If the node has some, {_DOCTOR}")
    elif len(gpus) < known_gpus:
        yield Gap(what=f"{counted(known_gpus - len(gpus), 'GPU')} that it had before", mend=_DOCTOR)
    if count := lacking(gpus, "hbm_bandwidth_ratio"):
        yield Gap(
            what=f"HBM bandwidth and SM occupancy of {counted(count, 'GPU')}",
            mend="They take an H100 or later, or dcgm-exporter with `--dcgm-url`.",
        )
    if count := sum(one.labels.get("processes_visible") != "true" for one in gpus):
        yield Gap(
            what=f"which processes are active on {counted(count, 'GPU')}",
            mend="Give the agent `hostPID: true` or `--pid=host`. Under MIG or MPS it cannot be had.",
        )
    if len(gpus) > 1 and not any("pcie_switch" in one.labels for one in gpus):
        yield Gap(
            what="which GPUs share a PCIe switch", mend="Perhaps none do. A virtual machine may hide it."
        )
    if gpus and lacking(gpus, "sm_clock_mhz") == len(gpus):
        yield Gap(what="clocks and throttling", mend=_DOCTOR)
    if not hosts or any(one.labels.get("processes_visible") == "false" for one in hosts):
        yield Gap(
            what="other processes on the CPUs", mend="Run the agent with `hostPID: true` or `--pid=host`."
        )
    if engines and lacking(engines, "runqueue_wait_ratio") == len(engines):
        yield Gap(what="how long the engine waits for a CPU", mend=_DOCTOR)
    if engines and not of("engine"):
        yield Gap(
            what="the engine's batch, queue and KV cache", mend="Turn on the engine's Prometheus metrics."
        )

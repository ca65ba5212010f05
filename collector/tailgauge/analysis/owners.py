"""The join of a replica with its node's series: whose each process, engine and GPU is."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from tailgauge.model.requests import Replica
from tailgauge.model.samples import Series


def infer_node(replica: Replica, sightings: Iterable[tuple[str, Mapping[str, str]]]) -> str | None:
    nodes = possible_nodes(replica, sightings)
    return nodes.pop() if len(nodes) == 1 else None


def possible_nodes(replica: Replica, sightings: Iterable[tuple[str, Mapping[str, str]]]) -> set[str]:
    """From the node and labels of each series: those with its pod, or else with its deployment."""
    if replica.node:
        return {replica.node}
    with_pod, with_deployment = set(), set()
    for node, labels in sightings:
        if replica.is_pod_of(labels):
            with_pod.add(node)
        elif _of_deployment(replica, labels):
            with_deployment.add(node)
    return with_pod or with_deployment


def is_current(replica: Replica, last_request_us: Mapping[Replica, int]) -> bool:
    """False once another replica of its deployment has taken its place, and so its engine's series."""

    def same_place(other: Replica) -> bool:
        pairs = ((replica.node, other.node), (replica.pod, other.pod), (replica.pod_uid, other.pod_uid))
        if any(ours and theirs and ours != theirs for ours, theirs in pairs):
            return False
        if replica.name and other.name:
            return replica.name == other.name or not replica.gpus
        return not replica.gpus or not other.gpus or bool({*replica.gpus} & {*other.gpus})

    return not any(
        time_us > last_request_us[replica] and other.is_kin_of(replica) and same_place(other)
        for other, time_us in last_request_us.items()
    )


def _of_deployment(replica: Replica, labels: Mapping[str, str]) -> bool:
    """The deployment decides only where pods cannot."""
    comparable = (replica.pod_uid and "pod_uid" in labels) or (replica.pod and "pod" in labels)
    return not comparable and labels.get("deployment") == replica.deployment


class Owners:
    """A node's series, sorted by whether they are the replica's."""

    def __init__(self, replica: Replica, node_series: Sequence[Series]) -> None:
        self.replica = replica
        self._series = node_series
        processes = self._of_scope("process")
        self.own_processes = self._own(processes)
        own_ids = {series.key.id for series in self.own_processes}
        self.foreign_processes = [series for series in processes if series.key.id not in own_ids]
        self.engines = self._own(self._of_scope("engine"))
        self.hosts = self._of_scope("host")
        self.gpu_ids = set(replica.gpus) or {s.key.gpu for s in self.own_processes if s.key.gpu}
        if not self.gpu_ids:  # dcgm-exporter says which pod has a GPU, and a log's user which deployment.
            self.gpu_ids = {series.key.id for series in self._own(self._of_scope("gpu"))}
        self.gpus = [series for series in self._of_scope("gpu") if series.key.id in self.gpu_ids]
        self.gpus.sort(key=lambda series: series.key.id)
        self.foreign_gpus = [series for series in self._of_scope("gpu") if series.key.id not in self.gpu_ids]

    @property
    def node_has_samples(self) -> bool:
        return bool(self._series)

    @cached_property
    def cpus(self) -> float:
        counts = [series.labels.get("cpus", "") for series in self.hosts]
        return float(counts[0]) if counts and counts[0].isdecimal() else np.nan

    def _of_scope(self, scope: str) -> list[Series]:
        return [series for series in self._series if series.key.scope == scope]

    def _own(self, group: Sequence[Series]) -> list[Series]:
        in_pod = [series for series in group if self.replica.is_pod_of(series.labels)]
        # A sidecar shares the pod, and can be a neighbor all the same.
        same = [series for series in in_pod if "deployment" in series.labels] or in_pod
        same = same or [series for series in group if _of_deployment(self.replica, series.labels)]
        names = {self.replica.name} & {series.labels.get("replica") for series in same} - {None}
        if not names:
            # The spans name no replica that the samples know, so go by the GPUs, or else take all.
            names = {
                series.labels.get("replica") for series in same if series.key.gpu in self.replica.gpus
            } - {None}
        return [series for series in same if not names or series.labels.get("replica") in {*names, None}]


def once_per_process(group: Iterable[Series]) -> list[Series]:
    """A process has a series per GPU, each of which may repeat its CPU figures."""
    with_cpu = (series for series in group if "cpu_cores" in series.samples.values)
    return list({series.key.id: series for series in sorted(with_cpu, key=lambda s: len(s.samples))}.values())

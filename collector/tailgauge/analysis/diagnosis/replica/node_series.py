"""Matches a replica with its node's samples: which node it runs on, and which series there belong to it."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Self, TypeVar

import numpy as np

from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.samples import Series
from tailgauge_agent.shared.protocol import ORIGIN_LABEL, PROMETHEUS_ORIGIN

# The node and the labels of each of some series.
SeriesLabels = Iterable[tuple[str, Mapping[str, str]]]
ItemT = TypeVar("ItemT")


def infer_node(replica: Replica, series_labels: SeriesLabels) -> str | None:
    """Return the node that the replica runs on, or its head node, or None if that is in doubt."""
    series_labels = [] if replica.node else list(series_labels)
    nodes = find_possible_nodes(replica, series_labels)
    if len(nodes) > 1:
        matches = [
            (node, labels) for node, labels in series_labels if _matches_by_deployment(replica, labels)
        ]
        names = {labels.get("replica") for _, labels in matches}
        if len(names) == 1 and None not in names:
            # The nodes may be those of one replica. Only its head has an engine's series, which has a kind.
            nodes = {node for node, labels in matches if "kind" in labels}
    return nodes.pop() if len(nodes) == 1 else None


def find_possible_nodes(replica: Replica, series_labels: SeriesLabels) -> set[str]:
    """Return the nodes that the replica may run on.

    That is the node that its spans name, or else the nodes that report its pod, or else the nodes that report
    its deployment.
    """
    if replica.node:
        return {replica.node}
    nodes_with_pod = set()
    nodes_with_deployment = set()
    for node, labels in series_labels:
        if labels.get("remote_worker") == "true":  # Such a node sends no spans.
            continue
        if replica.matches_pod_labels(labels):
            nodes_with_pod.add(node)
        elif _matches_by_deployment(replica, labels):
            nodes_with_deployment.add(node)
    return nodes_with_pod or nodes_with_deployment


def is_current_replica(replica: Replica, last_request_us: Mapping[Replica, int]) -> bool:
    """Whether no sibling has taken over the replica's place since its last request.

    A replica that has been replaced must not be matched with the engine's later samples.
    """
    return not any(
        time_us > last_request_us[replica]
        and other.is_sibling_of(replica)
        and _may_share_place(replica, other)
        for other, time_us in last_request_us.items()
    )


def _may_share_place(replica: Replica, other: Replica) -> bool:
    """Whether nothing shows that the two replicas run in different places."""
    pairs = ((replica.node, other.node), (replica.pod, other.pod), (replica.pod_uid, other.pod_uid))
    if any(value and other_value and value != other_value for value, other_value in pairs):
        return False
    if replica.name and other.name:
        return replica.name == other.name or not replica.gpus
    return not replica.gpus or not other.gpus or not set(replica.gpus).isdisjoint(other.gpus)


def _matches_by_deployment(replica: Replica, labels: Mapping[str, str]) -> bool:
    """Whether a series has the replica's deployment. That counts only if their pods cannot be compared."""
    can_compare_pods = (replica.pod_uid and "pod_uid" in labels) or (replica.pod and "pod" in labels)
    return not can_compare_pods and labels.get("deployment") == replica.deployment


class ReplicaSeries:
    """The series of a replica's nodes, sorted by whether they are the replica's or "foreign".

    The lists hold the series of all its nodes, and `restrict_to` gives those of one. A series that is not on
    one of the `worker_nodes` is taken to be the head node's. A process has one series for each GPU that it
    uses, so it can appear in a list more than once.
    """

    def __init__(
        self, replica: Replica, node_series: Sequence[Series], worker_nodes: Collection[str] = ()
    ) -> None:
        self.replica = replica
        self._node_series = node_series
        on_head = [series for series in node_series if series.key.node not in worker_nodes]
        head_node = on_head[0].key.node if on_head else replica.node or ""
        self.nodes = [head_node, *worker_nodes]

        self.hosts = _select_scope(node_series, "host")
        self.engines = self._select_replica_series(_select_scope(on_head, "engine"))
        head_processes = self._select_replica_series(_select_scope(on_head, "process"))
        names = {series.labels.get("replica") for series in (*head_processes, *self.engines)} - {None}
        # The replica's name in the labels of its series, which its workers on other nodes share.
        self.name = names.pop() if len(names) == 1 else replica.name

        processes = _select_scope(node_series, "process")
        workers = [
            process
            for process in processes
            if process.key.node in worker_nodes
            and process.labels.get("deployment") == replica.deployment
            and process.labels.get("replica") == self.name
        ]
        self.replica_processes = head_processes + workers
        process_ids = set(map(_identify, self.replica_processes))
        self.foreign_processes = [process for process in processes if _identify(process) not in process_ids]

        worker_gpus = {(worker.key.node, worker.key.gpu) for worker in workers if worker.key.gpu}
        head_gpu_ids = self._find_head_gpu_ids(head_processes, _select_scope(on_head, "gpu"))
        self._node_gpu_ids = worker_gpus | {(head_node, gpu_id) for gpu_id in head_gpu_ids}
        all_gpus = _select_scope(node_series, "gpu")
        self.gpus = [gpu for gpu in all_gpus if _identify(gpu) in self._node_gpu_ids]
        self.gpus.sort(key=lambda gpu: (gpu.key.node != head_node, *_identify(gpu)))
        self.foreign_gpus = [gpu for gpu in all_gpus if _identify(gpu) not in self._node_gpu_ids]

    def restrict_to(self, node: str | None) -> Self:
        """Return a view of only one node, or of the head node if it is not one of the replica's.

        The view keeps `engines`, since those describe the whole replica.
        """
        if len(self.nodes) == 1:
            return self
        kept_node = node if node in self.nodes else self.nodes[0]

        def select(group: Sequence[Series]) -> list[Series]:
            return [series for series in group if series.key.node == kept_node]

        view = copy.copy(self)
        view.nodes = [kept_node]
        view.hosts = select(self.hosts)
        view.replica_processes = select(self.replica_processes)
        view.foreign_processes = select(self.foreign_processes)
        view.gpus = select(self.gpus)
        view.foreign_gpus = select(self.foreign_gpus)
        view._node_series = select(self._node_series)
        view._node_gpu_ids = {node_gpu for node_gpu in self._node_gpu_ids if node_gpu[0] == kept_node}
        return view

    def split_by_node(self) -> list[Self]:
        """Return a view of each node, the head first."""
        return [self.restrict_to(node) for node in self.nodes]

    @property
    def gpu_ids(self) -> set[str]:
        """The ids of the replica's GPUs, including any that have no samples."""
        return {gpu_id for _, gpu_id in self._node_gpu_ids}

    @property
    def unmonitored_node_count(self) -> int:
        """How many more nodes the engine says that it spans than any agent has reported."""
        counts = [engine.labels.get("nodes", "") for engine in self.engines]
        return max([0, *(int(count) - len(self.nodes) for count in counts if count.isdecimal())])

    @property
    def node_has_samples(self) -> bool:
        return bool(self._node_series)

    @property
    def has_only_prometheus(self) -> bool:
        """Whether all of its nodes' samples come from a Prometheus, so that an agent would show more."""
        return self.node_has_samples and all(map(is_from_prometheus, self._node_series))

    @property
    def cpu_count(self) -> float:
        """The number of CPUs on the first node, or NaN if it is unknown."""
        counts = [host.labels.get("cpus", "") for host in self.hosts if host.key.node == self.nodes[0]]
        return float(counts[0]) if counts and counts[0].isdecimal() else np.nan

    def _find_head_gpu_ids(self, processes: Sequence[Series], node_gpus: Sequence[Series]) -> set[str]:
        """Return the replica's GPUs by its spans, or else by its processes, or else by the GPUs' labels."""
        return (
            set(self.replica.gpus)
            or {process.key.gpu for process in processes if process.key.gpu}
            # dcgm-exporter labels a GPU with its pod. For an nvidia-smi log, the user gives the deployment.
            or {gpu.key.id for gpu in self._select_replica_series(node_gpus)}
        )

    def _select_replica_series(self, candidates: Sequence[Series]) -> list[Series]:
        """Return the replica's series: those of its pod or deployment, narrowed to it where labels allow."""
        return select_by_labels(
            self.replica, [(series, series.labels, series.key.gpu) for series in candidates]
        )


def select_by_labels(
    replica: Replica, candidates: Sequence[tuple[ItemT, Mapping[str, str], str | None]]
) -> list[ItemT]:
    """Return the items on the replica's node that are its own. Each comes with its labels and its GPU."""
    in_pod = [(item, labels, gpu) for item, labels, gpu in candidates if replica.matches_pod_labels(labels)]
    # A sidecar shares the pod, yet can be a neighbor. So prefer series that are labeled as an engine's.
    matches = (
        [(item, labels, gpu) for item, labels, gpu in in_pod if "deployment" in labels]
        or in_pod
        or [
            (item, labels, gpu) for item, labels, gpu in candidates if _matches_by_deployment(replica, labels)
        ]
    )
    names = {replica.name} & {labels.get("replica") for _, labels, _ in matches}
    names.discard(None)
    if not names:
        # The spans name no replica that the samples know. Go by the GPUs, or else take every match.
        names = {labels.get("replica") for _, labels, gpu in matches if gpu in replica.gpus}
        names.discard(None)
    return [item for item, labels, _ in matches if not names or labels.get("replica") in {*names, None}]


def is_from_prometheus(series: Series) -> bool:
    return series.labels.get(ORIGIN_LABEL) == PROMETHEUS_ORIGIN


def deduplicate_processes(processes: Iterable[Series]) -> list[Series]:
    """Return each process's longest series with CPU figures.

    A process has one series for each GPU, and each of them may repeat its CPU figures.
    """
    with_cpu = [series for series in processes if "cpu_cores" in series.samples.values]
    shortest_first = sorted(with_cpu, key=lambda series: len(series.samples))
    return list({_identify(series): series for series in shortest_first}.values())


def _select_scope(node_series: Sequence[Series], scope: str) -> list[Series]:
    return [series for series in node_series if series.key.scope == scope]


def _identify(series: Series) -> tuple[str, str]:
    """Return a key for the process or GPU of a series. Two nodes can have the same pid."""
    return series.key.node, series.key.id

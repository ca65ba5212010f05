"""Reads pods from kube-state-metrics: their nodes, owners, images and restarts."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from tailgauge.readers.prometheus.exporters.columns import combine_copies, compute_increases
from tailgauge.readers.prometheus.exporters.labels import (
    AmbiguousJoinError,
    Labels,
    PodName,
    group_series,
    read_container,
    read_first,
    read_pod,
    select_cluster,
)
from tailgauge.readers.prometheus.exporters.queries import LOOKBACK_MS, PageQueries
from tailgauge.readers.prometheus.raw_series import RawSeries, build_selector

_POD_INFO = "kube_pod_info"
_CONTAINER_INFO = "kube_pod_container_info"
_RESTARTS = "kube_pod_container_status_restarts_total"
_REPLICA_SET_OWNER = "kube_replicaset_owner"
_POD_SERIES = (_POD_INFO, _CONTAINER_INFO, _RESTARTS)
_NO_OWNER = "<none>"


class Workload(NamedTuple):
    """An object of Kubernetes that owns pods."""

    kind: str  # Such as "Deployment".
    name: str


@dataclass(frozen=True)
class Pod:
    """One pod. A StatefulSet gives the same name to one pod after another, each with a uid of its own."""

    name: PodName
    uid: str | None
    node: str
    host_ip: str | None
    owner: Workload | None
    first_seen_ms: int
    last_seen_ms: int


def fetch_pods(queries: PageQueries, names: Collection[str], addresses: Collection[str]) -> list[RawSeries]:
    """Fetch the pods that have these names or addresses, their owners, and the workers that they lead."""
    at_addresses = queries.read_last_samples(
        build_selector([_POD_INFO], [matcher, 'host_network!="true"'])
        for matcher in queries.split("pod_ip", addresses)
    )
    names = {*names, *(pod.name for pod in group_series(at_addresses, read_pod))}
    series = []
    for label in ("pod", "exported_pod"):
        for matcher in queries.split(label, names, len(_POD_SERIES)):
            # Without honored labels, `pod` is kube-state-metrics' own.
            series += queries.read_samples(_POD_SERIES, matcher)
        if series:
            break
    owners = {owner for info in series if info.name == _POD_INFO and (owner := _read_owner(info.labels))}
    replica_sets = {owner.name for owner in owners if owner.kind == "ReplicaSet"}
    series += queries.read_last_samples(
        build_selector([_REPLICA_SET_OWNER], [matcher])
        for matcher in queries.split("replicaset", replica_sets)
    )
    if any(owner.kind == "StatefulSet" for owner in owners):
        for matcher in queries.split("created_by_name", names, 1):
            series += queries.read_samples([_POD_INFO], matcher, 'created_by_kind="StatefulSet"')
    return series


class PodDirectory:
    """Looks up pods. Each method takes the labels of an engine, to keep to that engine's cluster."""

    def __init__(self, series: Iterable[RawSeries]) -> None:
        by_name: dict[str, list[RawSeries]] = {name: [] for name in (*_POD_SERIES, _REPLICA_SET_OWNER)}
        for member in series:
            if member.name in by_name:
                by_name[member.name].append(member)
        self._infos = group_series(by_name[_POD_INFO], read_pod)
        self._infos_by_address = group_series(by_name[_POD_INFO], _read_own_address)
        self._infos_by_owner = group_series(by_name[_POD_INFO], _read_owner)
        self._containers = group_series(by_name[_CONTAINER_INFO], read_pod)
        self._restarts = group_series(by_name[_RESTARTS], read_pod)
        self._replica_sets = group_series(
            by_name[_REPLICA_SET_OWNER], lambda labels: labels.get("replicaset")
        )

    def find_by_name(self, name: PodName, address: str, engine_labels: Labels) -> list[Pod]:
        """Return the pods that have had this name, the oldest first. The address can tell them apart."""
        names = [name] if name.namespace else [known for known in self._infos if known.name == name.name]
        infos = [info for known in names for info in self._infos.get(known, ())]
        uids = {info.labels.get("uid") for info in infos if info.labels.get("pod_ip") == address}
        infos = [info for info in infos if not uids or info.labels.get("uid") in uids]
        pods = _build_pods(select_cluster(infos, engine_labels))
        for earlier, later in pairwise(pods):
            if earlier.name != later.name or earlier.last_seen_ms > later.first_seen_ms + LOOKBACK_MS:
                raise AmbiguousJoinError
        return pods

    def find_by_address(self, address: str, start_ms: int, end_ms: int, engine_labels: Labels) -> list[Pod]:
        """Return the pods that had this address one after another in the given time, the oldest first."""
        pods = [
            pod
            for pod in _build_pods(select_cluster(self._infos_by_address.get(address, ()), engine_labels))
            if pod.first_seen_ms <= end_ms and pod.last_seen_ms >= start_ms - LOOKBACK_MS
        ]
        # A pod that has finished keeps its address in its status, after the address has gone to another.
        if any(earlier.last_seen_ms > later.first_seen_ms for earlier, later in pairwise(pods)):
            raise AmbiguousJoinError
        return pods

    def find_workers(self, leader: Pod, engine_labels: Labels) -> list[Pod]:
        """Return the other pods of a LeaderWorkerSet's group, whose StatefulSet is named after the leader."""
        infos = self._infos_by_owner.get(Workload("StatefulSet", leader.name.name), ())
        pods = _build_pods(select_cluster(infos, engine_labels))
        return [pod for pod in pods if pod.name.namespace == leader.name.namespace]

    def find_workload(self, pod: Pod, engine_labels: Labels) -> Workload | None:
        """Return the object that a user would edit to change the pod."""
        owner = pod.owner
        if owner and owner.kind == "ReplicaSet":
            for series in select_cluster(self._replica_sets.get(owner.name, ()), engine_labels):
                namespace = read_first(series.labels, ("exported_namespace", "namespace"))
                if namespace == pod.name.namespace and (deployment := _read_owner(series.labels, "owner")):
                    return deployment
            return None
        if owner and owner.kind == "StatefulSet":
            leaders = self.find_by_name(pod.name._replace(name=owner.name), "", engine_labels)
            if leaders and leaders[-1].owner:
                return Workload("LeaderWorkerSet", leaders[-1].owner.name)
            if self.find_workers(pod, engine_labels):
                return Workload("LeaderWorkerSet", owner.name)
        return owner

    def list_images(self, pod: Pod, engine_labels: Labels) -> dict[str, list[tuple[int, str]]]:
        """Return each container's images, with the time from which each was seen, the oldest first."""
        images: dict[str, list[tuple[int, str]]] = {}
        infos = _select_pod(self._containers.get(pod.name, ()), pod, engine_labels)
        for info in sorted(infos, key=lambda info: info.time_unix_ms[0]):
            # `image` is the runtime's name for it, which can be a digest, or another tag of the same image.
            image = read_first(info.labels, ("image_spec", "image"))
            if image and (container := read_container(info.labels)):
                history = images.setdefault(container, [])
                if not history or history[-1][1] != image:
                    history.append((int(info.time_unix_ms[0]), image))
        return images

    def list_restarts_ms(self, pod: Pod, container: str | None, engine_labels: Labels) -> list[int]:
        """Return when a container's restarts were first seen, with one time for each restart."""
        counters = _select_pod(self._restarts.get(pod.name, ()), pod, engine_labels)
        copies = [counter for counter in counters if read_container(counter.labels) == container]
        if not copies:
            return []
        counter = combine_copies(copies)
        increases = compute_increases(counter.values)
        has_risen = increases > 0
        return [
            int(time) for time in counter.time_unix_ms[has_risen].repeat(increases[has_risen].astype(int))
        ]


def _read_owner(labels: Labels, prefix: str = "created_by") -> Workload | None:
    kind = labels.get(f"{prefix}_kind", _NO_OWNER)
    name = labels.get(f"{prefix}_name", _NO_OWNER)
    return None if _NO_OWNER in (kind, name) else Workload(kind, name)


def _read_own_address(labels: Labels) -> str | None:
    """Return a pod's address, unless it is the node's, which all pods on the host's network share."""
    return None if labels.get("pod_ip") == labels.get("host_ip") else labels.get("pod_ip")


def _select_pod(series: Iterable[RawSeries], pod: Pod, engine_labels: Labels) -> list[RawSeries]:
    """Return those of the series with a pod's name that are of this very pod, or none if in doubt."""
    with suppress(AmbiguousJoinError):
        return select_cluster(
            (each for each in series if each.labels.get("uid", pod.uid) == pod.uid), engine_labels
        )
    return []


def _build_pods(infos: Sequence[RawSeries]) -> list[Pod]:
    """Combine each pod's series, of which it gets a new one when it is scheduled or given its address."""
    pods = []
    for (name, uid), pod_infos in group_series(
        infos, lambda labels: (read_pod(labels), labels.get("uid"))
    ).items():
        labels = max(pod_infos, key=lambda info: info.time_unix_ms[-1]).labels
        # Next to `exported_pod`, a plain `node` can be that on which kube-state-metrics runs.
        node = read_first(labels, ("exported_node", "node"))
        if name and node:
            first_seen_ms = min(int(info.time_unix_ms[0]) for info in pod_infos)
            last_seen_ms = max(int(info.time_unix_ms[-1]) for info in pod_infos)
            owner = _read_owner(labels)
            pods.append(Pod(name, uid, node, labels.get("host_ip"), owner, first_seen_ms, last_seen_ms))
    return sorted(pods, key=lambda pod: pod.first_seen_ms)

"""Decides in which pod and on which node each engine runs."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tailgauge.model.names import clean_name
from tailgauge.readers.prometheus.exporters import cadvisor, gpus, node_exporter
from tailgauge.readers.prometheus.exporters.gpu_values import read_holder
from tailgauge.readers.prometheus.exporters.kube_state import Pod, PodDirectory, Workload
from tailgauge.readers.prometheus.exporters.labels import (
    AmbiguousJoinError,
    Machine,
    PodName,
    group_series,
    read_cluster,
    read_container,
    read_first,
    read_node,
    read_pod,
    read_scraper,
    select_cluster,
    split_instance,
)
from tailgauge.readers.prometheus.exporters.locations import MARGIN_MS, JoinResult, Location, Outcome
from tailgauge.readers.prometheus.exporters.naming import EngineNamer, EngineTarget
from tailgauge.readers.prometheus.raw_series import RawSeries


@dataclass(frozen=True)
class Placement:
    """Where a target's engine ran, from `start_ms` until the target's next placement."""

    start_ms: int
    node: str
    id: str  # Identifies the engine on its node. Two targets that scrape one engine have the same.
    labels: dict[str, str]  # For the engine's series.
    image: str | None = None
    workload: str | None = None  # Such as "Deployment llm/chat".
    restarts_ms: tuple[int, ...] = ()


@dataclass
class PlacementMemory:
    """What earlier pages have shown, which keeps an engine's identity while an exporter is down."""

    placements: dict[tuple[str, ...], Placement] = field(default_factory=dict)
    machines_by_node: dict[str, str] = field(default_factory=dict)


class _Host(NamedTuple):
    """The node of one pod or one plain engine."""

    node: str
    machine: Machine
    is_guessed: bool  # No exporter names it, so its name is only the pod's or the scraped address.


class EngineLocator:
    """Places the targets of one page, given the exporters' series of that page."""

    def __init__(
        self, targets: Sequence[EngineTarget], series: Sequence[RawSeries], memory: PlacementMemory
    ) -> None:
        self.locations: list[Location] = []
        self.pod_result = JoinResult()  # For kube-state-metrics.
        self._memory = memory
        self._pods = PodDirectory(series)
        self._containers = group_series(cadvisor.select_usage(series), read_pod)
        self._gpus = group_series(gpus.select_gpu_series(series), read_holder)
        self._node_names = node_exporter.select_name_series(series)
        self._namer = EngineNamer(targets)
        # In a fixed order, so that the same one of two machines with one name gets to keep it.
        order = sorted(range(len(targets)), key=lambda index: targets[index].key)
        placements = {index: self._place(targets[index]) for index in order}
        self.placements = [placements[index] for index in range(len(targets))]

    def _place(self, target: EngineTarget) -> list[Placement]:
        name = read_pod(target.labels)
        address, _ = split_instance(target.labels)
        pods: list[Pod] = []
        is_ambiguous = False
        try:
            if name:
                pods = self._pods.find_by_name(name, address, target.labels)
            else:
                pods = self._pods.find_by_address(address, target.start_ms, target.end_ms, target.labels)
        except AmbiguousJoinError:
            is_ambiguous = True
        if not pods:
            placement = self._place_without_pod_info(target, name)
            if is_ambiguous:
                self.pod_result.record(self.locations[-1], Outcome.AMBIGUOUS)
            placements = [placement]
        else:
            placements = []
            starts_ms = [0, *(pod.first_seen_ms for pod in pods[1:]), sys.maxsize]
            for pod, start_ms, end_ms in zip(pods, starts_ms, starts_ms[1:], strict=False):
                if start_ms <= target.end_ms and end_ms > target.start_ms:
                    placements += self._place_in_pod(target, pod, start_ms, end_ms)
        self._memory.placements[target.key] = placements[-1]
        return placements

    def _place_in_pod(self, target: EngineTarget, pod: Pod, start_ms: int, end_ms: int) -> list[Placement]:
        """Return a placement for each image that the engine's container has had."""
        images = self._pods.list_images(pod, target.labels)
        workload = None
        workers = []
        with suppress(AmbiguousJoinError):
            workload = self._pods.find_workload(pod, target.labels)
            if pod.owner and pod.owner.kind == "StatefulSet":
                workers = self._pods.find_workers(pod, target.labels)
        cluster = read_cluster(target.labels)
        # With data parallelism across nodes, a group's other pods serve requests as engines of their own.
        workers = [worker for worker in workers if not self._namer.is_target(cluster, worker.name)]
        latest_images = {container: history[-1][1] for container, history in images.items()}
        container, image = self._find_container(target, pod.name, latest_images)
        host = self._describe_pod_host(pod, cluster)
        placement = self._name_engine(target, host.node, pod.name, pod.uid, workload)
        if worker_nodes := {worker.node for worker in workers} - {pod.node}:
            placement.labels["nodes"] = str(1 + len(worker_nodes))
        restarts_ms = self._pods.list_restarts_ms(pod, container, target.labels)
        placement = replace(placement, start_ms=start_ms, restarts_ms=tuple(restarts_ms))

        location = _build_location(target, placement, host, pod.name, container)
        location = replace(
            location, start_ms=max(location.start_ms, start_ms), end_ms=min(location.end_ms, end_ms)
        )
        self.locations.append(location)
        self.pod_result.record(location, Outcome.JOINED)
        for worker in workers:
            if worker.first_seen_ms <= location.end_ms and worker.last_seen_ms >= location.start_ms:
                self.locations.append(self._locate_worker(location, worker))

        history = images.get(container or read_container(target.labels) or "")
        if not history:
            remembered = self._memory.placements.get(target.key)
            is_same_pod = remembered is not None and remembered.id == placement.id
            return [replace(placement, image=(remembered and is_same_pod and remembered.image) or image)]
        return [
            replace(placement, start_ms=seen_ms if index else start_ms, image=_shorten_image(image_then))
            for index, (seen_ms, image_then) in enumerate(history)
        ]

    def _locate_worker(self, leader: Location, worker: Pod) -> Location:
        host = self._describe_pod_host(worker, read_cluster(leader.target_labels))
        labels = {name: value for name, value in leader.process_labels.items() if name != "pod_uid"}
        if host.node != leader.node:
            labels |= worker.name.labels | {"pod_uid": worker.uid or "", "remote_worker": "true"}
        else:
            # On the head's node, the analysis knows an engine's processes by the head's pod.
            labels = dict(leader.process_labels)
        return replace(
            leader,
            node=host.node,
            machine=host.machine,
            pod=worker.name,
            pod_uid=worker.uid,
            container=None,
            process_labels=labels,
        )

    def _place_without_pod_info(self, target: EngineTarget, pod: PodName | None) -> Placement:
        host = self._find_pod_host(target, pod) if pod else self._find_plain_host(target)
        container, image = self._find_container(target, pod, {}) if pod else (None, None)
        placement = replace(self._name_engine(target, host.node, pod), image=image)
        remembered = self._memory.placements.get(target.key)
        if remembered and (host.is_guessed or remembered.node == host.node):
            placement = replace(remembered, start_ms=0, image=remembered.image or image, restarts_ms=())
        self.locations.append(
            _build_location(target, placement, host._replace(node=placement.node), pod, container)
        )
        return placement

    def _describe_pod_host(self, pod: Pod, cluster: str) -> _Host:
        machine = Machine(pod.node, frozenset(filter(None, [pod.node, pod.host_ip])))
        return _Host(_name_node(pod.node, cluster), machine, is_guessed=False)

    def _find_pod_host(self, target: EngineTarget, pod: PodName) -> _Host:
        """Find a pod's node by the target's own label, or else by where its containers or GPUs are."""
        cluster = read_cluster(target.labels)
        containers = _select_recent(self._containers.get(pod, ()), target)
        candidates = [
            {read_node(target.labels)},
            {cadvisor.read_node_name(series.labels) for series in containers},
            {
                gpus.read_node_name(series.labels)
                for series in _select_recent(self._gpus.get(pod, ()), target)
            },
        ]
        nodes = next((nodes - {None} for nodes in candidates if nodes - {None}), set())
        node = nodes.pop() if len(nodes) == 1 else None
        if node is None:
            own_node = self._claim_node(_name_node(pod.name, cluster), pod.namespace)
            return _Host(own_node, Machine(None, frozenset()), is_guessed=True)
        # The kubelet, which serves cAdvisor's series, is scraped at the node's address.
        kubelets = [series for series in containers if series.labels.get("job") == "kubelet"]
        hosts = {node, *(split_instance(series.labels)[0] for series in kubelets)} - {""}
        return _Host(_name_node(node, cluster), Machine(node, frozenset(hosts)), is_guessed=False)

    def _find_plain_host(self, target: EngineTarget) -> _Host:
        """Name the machine of an engine outside Kubernetes as its agent would: by its own host name."""
        address, _ = split_instance(target.labels)
        scraper = read_scraper(target.labels)
        cluster = read_cluster(target.labels)
        site = "/".join(scraper.values()) or cluster
        node = read_node(target.labels)
        machine = Machine(node, frozenset(filter(None, [address, node])))
        if name := node or read_first(scraper, ("host", "hostname")):
            return _Host(self._claim_node(_name_node(name, cluster), site), machine, is_guessed=False)
        place = "/".join(filter(None, [site, address]))
        if hostname := node_exporter.find_hostname(self._node_names, machine, target.labels):
            return _Host(self._claim_node(_name_node(hostname, cluster), place), machine, is_guessed=False)
        return _Host(clean_name(place or target.kind), machine, is_guessed=True)

    def _claim_node(self, name: str, qualifier: str) -> str:
        """Return a machine's name, with the qualifier before it if another machine already has that name."""
        is_first = self._memory.machines_by_node.setdefault(name, qualifier) == qualifier
        return clean_name(name if is_first else f"{qualifier}/{name}")

    def _find_container(
        self, target: EngineTarget, pod: PodName, images: dict[str, str]
    ) -> tuple[str | None, str | None]:
        """Return the name and the image of the engine's container, as far as they can be told."""
        images = images or {
            container: series.labels.get("image", "")
            for series in _select_recent(self._containers.get(pod, ()), target)
            if (container := cadvisor.read_container_name(series.labels))
        }
        names = images.keys() - cadvisor.PROXY_CONTAINERS
        engine_like = {name for name in names if cadvisor.names_engine(f"{name} {images[name]}", target.kind)}
        holders = {read_container(gpu.labels) for gpu in _select_recent(self._gpus.get(pod, ()), target)}
        for candidates in (
            names & holders,
            names,
            engine_like,
            engine_like & {read_container(target.labels)},
        ):
            if len(candidates) == 1:
                [container] = candidates
                return container, _shorten_image(images[container]) or None
        return None, None

    def _name_engine(
        self,
        target: EngineTarget,
        node: str,
        pod: PodName | None,
        pod_uid: str | None = None,
        workload: Workload | None = None,
    ) -> Placement:
        name = self._namer.name_engine(target, node, pod, pod_uid, workload)
        owner = (
            clean_name(f"{workload.kind} {pod._replace(name=workload.name)}") if workload and pod else None
        )
        return Placement(0, node, name.id, name.labels, workload=owner)


def _select_recent(series: Sequence[RawSeries], target: EngineTarget) -> list[RawSeries]:
    """Return those of a pod's series that are from the target's cluster and time, or none if in doubt."""
    overlapping = (member for member in series if member.time_unix_ms[-1] >= target.start_ms - MARGIN_MS)
    try:
        return select_cluster(overlapping, target.labels)
    except AmbiguousJoinError:
        return []


def _shorten_image(image: str) -> str:
    """Return an image as a manifest usually has it. Runtimes add Docker Hub's name, which is no change."""
    return clean_name(image.removeprefix("docker.io/").removeprefix("library/"))


def _build_location(
    target: EngineTarget, placement: Placement, host: _Host, pod: PodName | None, container: str | None
) -> Location:
    return Location(
        replica_key=(placement.node, placement.id),
        target_labels=target.labels,
        kind=target.kind,
        node=host.node,
        machine=host.machine,
        pod=pod,
        pod_uid=placement.labels.get("pod_uid"),
        container=container,
        start_ms=target.start_ms - MARGIN_MS,
        end_ms=target.end_ms + MARGIN_MS,
        process_labels={name: value for name, value in placement.labels.items() if name != "nodes"},
    )


def _name_node(name: str, cluster: str) -> str:
    """Return a machine's name after its cluster's, if any, as another cluster may have one of that name."""
    return clean_name("/".join(filter(None, [cluster, name])))

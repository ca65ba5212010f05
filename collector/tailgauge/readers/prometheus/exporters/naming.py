"""Names the deployment and the replica of a scraped engine."""

from collections.abc import Iterable
from typing import NamedTuple

from tailgauge.model.names import clean_name
from tailgauge.readers.prometheus.exporters.kube_state import Workload
from tailgauge.readers.prometheus.exporters.labels import (
    Labels,
    PodName,
    read_cluster,
    read_first,
    read_pod,
    read_scraper,
    split_instance,
)
from tailgauge_agent.shared.engines.identity import derive_deployment_name

_ISTIO_METRICS_PORT = "15020"  # It repeats the metrics of the engine's port.
# These name a deployment. Other owners, such as a Job, get a new name each time that they are made.
_NAMED_WORKLOAD_KINDS = {"Deployment", "StatefulSet", "LeaderWorkerSet", "DaemonSet", "Rollout"}
# Under Ray, one target has the series of all engines on its node. The second is a long hash.
_RAY_ENGINE_LABELS = ("ReplicaId", "WorkerId")
_MAX_RAY_NAME_CHARACTERS = 12
_UID_CHARACTERS = 8


class EngineTarget(NamedTuple):
    """One scrape target that has an engine's series in a page."""

    labels: Labels  # Those of any one of its series.
    kind: str
    model: str | None
    start_ms: int  # Its first scrape in the page.
    end_ms: int  # Its last, even if that failed.

    @property
    def key(self) -> tuple[str, ...]:
        """What stays the same from one page to the next."""
        labels = self.labels
        place = (read_cluster(labels), *read_scraper(labels).values(), str(read_pod(labels)))
        return (*place, labels.get("instance", ""), _read_ray_name(labels) or "", self.model or "")


class EngineName(NamedTuple):
    """An engine's id on its node, and the labels for its series."""

    id: str
    labels: dict[str, str]


class EngineNamer:
    """Names the targets of one page. A replica is called after its pod, or else after its node and port."""

    def __init__(self, targets: Iterable[EngineTarget]) -> None:
        self._ports_by_pod: dict[tuple[str, PodName | None], set[int]] = {}
        for target in targets:
            key = (read_cluster(target.labels), read_pod(target.labels))
            self._ports_by_pod.setdefault(key, set()).update(_read_ports(target.labels))

    def is_target(self, cluster: str, pod: PodName) -> bool:
        return (cluster, pod) in self._ports_by_pod

    def name_engine(
        self,
        target: EngineTarget,
        node: str,
        pod: PodName | None,
        pod_uid: str | None = None,
        workload: Workload | None = None,
    ) -> EngineName:
        replica = self._name_replica(target, node, pod)
        labels = {"deployment": _name_deployment(target, pod, workload), "replica": replica}
        if pod:
            labels |= pod.labels | ({"pod_uid": pod_uid} if pod_uid else {})
        if target.labels.get("simulated") == "true":
            labels["simulated"] = "true"
        engine_id = "/".join(
            filter(None, [pod and pod.namespace, replica, (pod_uid or "")[:_UID_CHARACTERS]])
        )
        return EngineName(clean_name(engine_id), {name: clean_name(value) for name, value in labels.items()})

    def _name_replica(self, target: EngineTarget, node: str, pod: PodName | None) -> str:
        place = pod.name if pod else node
        if ray_name := _read_ray_name(target.labels):
            return f"{place}/{ray_name}"
        ports = _read_ports(target.labels)
        pod_ports = self._ports_by_pod[read_cluster(target.labels), read_pod(target.labels)]
        is_first_in_pod = pod and (not read_pod(target.labels) or ports == {min(pod_ports, default=0)})
        return place if is_first_in_pod or not ports else f"{place}:{ports.pop()}"


def _name_deployment(target: EngineTarget, pod: PodName | None, workload: Workload | None) -> str:
    """Return the name that an agent would choose, after the cluster's if the target names one."""
    if _read_ray_name(target.labels):
        # A Ray cluster's pods serve whichever models are placed on them.
        name = target.labels.get("application") or derive_deployment_name(target.kind, target.model)
    elif pod:
        workload_name = workload.name if workload and workload.kind in _NAMED_WORKLOAD_KINDS else None
        name = derive_deployment_name(target.kind, target.model, pod.name, pod.namespace, workload_name)
    else:
        name = derive_deployment_name(target.kind, target.model)
    return "/".join(filter(None, [read_cluster(target.labels), name]))


def _read_ray_name(labels: Labels) -> str | None:
    name = read_first(labels, _RAY_ENGINE_LABELS)
    return name and name[-_MAX_RAY_NAME_CHARACTERS:]


def _read_ports(labels: Labels) -> set[int]:
    """Return the port that a target's engine serves on, or nothing if `instance` does not show it."""
    _, port = split_instance(labels)
    return {int(port)} if port and port != _ISTIO_METRICS_PORT else set()

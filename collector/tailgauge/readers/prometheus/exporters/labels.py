"""Reads which pod, machine and cluster a series is about, under the names that scrape configs give them."""

import ipaddress
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tailgauge.readers.prometheus.raw_series import RawSeries

Labels = Mapping[str, str]
_Key = TypeVar("_Key", bound=Hashable)

# The first of each is the Prometheus Operator's. The others come from older charts and from OpenTelemetry.
POD_LABELS = ("pod", "kubernetes_pod_name", "k8s_pod_name", "pod_name")
_NAMESPACE_LABELS = ("namespace", "kubernetes_namespace", "k8s_namespace_name")
_CONTAINER_LABELS = ("container", "k8s_container_name", "container_name")
NODE_LABELS = ("node", "kubernetes_node", "k8s_node_name", "kubernetes_io_hostname", "node_name")
# What a machine calls itself, in node_exporter's, dcgm-exporter's and AMD's series.
HOSTNAME_LABELS = ("nodename", "Hostname", "hostname")

# Series that differ in one of these come from different clusters, where names and addresses may repeat.
CLUSTER_LABELS = ("cluster", "k8s_cluster_name", "k8s_cluster", "kubernetes_cluster", "cluster_id")
# These often tell clusters apart too. But they can also be a pod's own labels, so they only settle a tie.
_SITE_LABELS = (
    *CLUSTER_LABELS,
    *("__tenant_id__", "cluster_name", "prometheus", "region", "datacenter", "dc", "env", "environment"),
)
# Every Prometheus that writes to one server has a loopback address of its own. These tell whose it is.
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_MACHINE_LABELS = ("host", *HOSTNAME_LABELS)
_SCRAPER_LABELS = ("host", "hostname", *_SITE_LABELS)


class PodName(NamedTuple):
    """Identifies a pod in its cluster, at one time."""

    namespace: str  # Empty if it is unknown.
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @property
    def labels(self) -> dict[str, str]:
        return {"pod": self.name} | ({"namespace": self.namespace} if self.namespace else {})


@dataclass(frozen=True)
class Machine:
    """What is known about a machine, by which its exporters can be recognized."""

    node: str | None  # Its name in Kubernetes, or from a label that the user has set.
    hosts: frozenset[str]  # The addresses and names under which its exporters may be scraped.


class AmbiguousJoinError(Exception):
    """Series of several clusters or machines fit equally well."""


def read_first(labels: Labels, names: Iterable[str]) -> str | None:
    return next(filter(None, map(labels.get, names)), None)


def read_pod(labels: Labels) -> PodName | None:
    """Return the pod that a series is about.

    Where an exporter's labels clash with its target's, Prometheus puts "exported_" before the exporter's.
    """
    if pod := labels.get("exported_pod"):
        return PodName(read_first(labels, ("exported_namespace", *_NAMESPACE_LABELS)) or "", pod)
    # With its labels honored, the exporter's `pod` stands beside the target's `kubernetes_pod_name`.
    pod = read_first(labels, POD_LABELS)
    return PodName(read_first(labels, ("exported_namespace", *_NAMESPACE_LABELS)) or "", pod) if pod else None


def read_container(labels: Labels) -> str | None:
    return read_first(labels, ("exported_container", *_CONTAINER_LABELS))


def read_node(labels: Labels) -> str | None:
    return read_first(labels, ("exported_node", *NODE_LABELS))


def split_instance(labels: Labels) -> tuple[str, str]:
    """Return the host and the port of a series' `instance`. Either may be empty."""
    instance = labels.get("instance", "")
    host, colon, port = instance.rpartition(":")
    if not colon or not port.isdecimal() or (":" in host and not host.startswith("[")):
        return instance.strip("[]"), ""
    return host.strip("[]"), port


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def read_cluster(labels: Labels) -> str:
    return read_first(labels, (*CLUSTER_LABELS, "__tenant_id__", "cluster_name")) or ""


def read_scraper(labels: Labels) -> dict[str, str]:
    """Return the labels that tell which machine a target at a loopback address is on. Others have none."""
    is_loopback = split_instance(labels)[0] in _LOOPBACK_HOSTS
    return {name: labels[name] for name in _SCRAPER_LABELS if is_loopback and name in labels}


def group_series(
    series: Iterable[RawSeries], read_key: Callable[[Labels], _Key | None]
) -> dict[_Key, list[RawSeries]]:
    """Group series by a key of their labels. Those without one are left out."""
    groups: dict[_Key, list[RawSeries]] = {}
    for member in series:
        if (key := read_key(member.labels)) is not None:
            groups.setdefault(key, []).append(member)
    return groups


def select_cluster(series: Iterable[RawSeries], engine_labels: Labels) -> list[RawSeries]:
    """Return those of the series that are from the engine's cluster. Raise if that cannot be told."""
    candidates = list(series)
    for name in engine_labels.keys() & CLUSTER_LABELS:
        cluster = engine_labels[name]
        candidates = [candidate for candidate in candidates if candidate.labels.get(name, cluster) == cluster]
    present_names = set().union(*(candidate.labels for candidate in candidates))
    for name in filter(present_names.__contains__, _SITE_LABELS):
        values = {candidate.labels.get(name) for candidate in candidates}
        if len(values) > 1 and engine_labels.get(name) in values:
            candidates = [
                candidate for candidate in candidates if candidate.labels.get(name) == engine_labels.get(name)
            ]
        elif len(values) > 1:
            raise AmbiguousJoinError
    return candidates


def select_machine(series: Sequence[RawSeries], machine: Machine, engine_labels: Labels) -> list[RawSeries]:
    """Return those of an exporter's series that are from this machine. Raise if several machines fit.

    A label with the node's name counts most, then the address that was scraped, and last the machine's own
    name for itself, which clones of one image can share.
    """
    scraper = read_scraper(engine_labels)
    hosts = list_hosts(machine)
    hostnames = list_hostnames(machine)
    on_node = []
    at_address = []
    with_hostname = []
    for candidate in series:
        node = read_node(candidate.labels)
        if node and machine.node:
            if node == machine.node:
                on_node.append(candidate)
        elif split_instance(candidate.labels)[0] in hosts:
            if all(candidate.labels.get(name, value) == value for name, value in scraper.items()):
                at_address.append(candidate)
        elif read_first(candidate.labels, HOSTNAME_LABELS) in hostnames:
            with_hostname.append(candidate)
    if matches := select_cluster(on_node, engine_labels):
        return matches
    if matches := select_cluster(at_address, engine_labels):
        if any(len({match.labels.get(name) for match in matches} - {None}) > 1 for name in _MACHINE_LABELS):
            raise AmbiguousJoinError
        return matches
    matches = select_cluster(with_hostname, engine_labels)
    # In Kubernetes, an exporter gets a new address whenever its pod is replaced.
    outside_pods = [match for match in matches if not read_first(match.labels, POD_LABELS)]
    if len(group_series(outside_pods, lambda labels: split_instance(labels)[0])) > 1:
        raise AmbiguousJoinError
    return matches


def list_hosts(machine: Machine) -> frozenset[str]:
    """Return the hosts at which the machine may be scraped, with every spelling of a loopback address."""
    return machine.hosts.union(() if machine.hosts.isdisjoint(_LOOPBACK_HOSTS) else _LOOPBACK_HOSTS)


def list_hostnames(machine: Machine) -> set[str]:
    """Return what the machine may call itself: each of its names, with and without the domain."""
    names = {host for host in machine.hosts if not is_address(host) and host not in _LOOPBACK_HOSTS}
    return names | {name.partition(".")[0] for name in names}

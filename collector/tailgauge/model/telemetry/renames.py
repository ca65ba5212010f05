"""Gives an engine one set of names, whichever of Prometheus, the agent and its spans describe it.

Each of them can call the same node, deployment or replica something else. A `Rename` records that two names
mean one thing. The name that a user chose wins over one that was derived, and the agent's over Prometheus's.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from tailgauge.model.telemetry.replicas import Replica, Vantage, make_engine_replica
from tailgauge.model.telemetry.samples import Series, SeriesKey
from tailgauge.model.times import MINUTE_US, TimeRange
from tailgauge_agent.shared.engines.identity import derive_deployment_name
from tailgauge_agent.shared.engines.registry import ENGINES
from tailgauge_agent.shared.protocol import DEFAULT_DEPLOYMENT, ORIGIN_LABEL, PROMETHEUS_ORIGIN

NODE = "node"  # In a rename, this stands for the series' node as if that were a label.

# Pods' names and GPUs are used again, so two series are of the same thing only if they are this near in time.
_MAX_TIME_APART_US = 10 * MINUTE_US
_FROM_PROMETHEUS = {ORIGIN_LABEL: PROMETHEUS_ORIGIN}
# Docker Compose reaches a container by the name of its service, which is usually the engine's.
_LOCAL_HOSTS = {"localhost", "::1", "0.0.0.0", "host.docker.internal", "host.containers.internal"} | {
    engine.name for engine in ENGINES
}
_PORT_IN_ID = re.compile(r":(\d+)(?![\w:])")
_DEFAULT_SERVICE_NAMES = {engine.default_service_name for engine in ENGINES}


class SeriesOutline(NamedTuple):
    """A series without its samples."""

    key: SeriesKey
    labels: Mapping[str, str]
    time_range: TimeRange

    def describe_engine(self) -> Replica:
        """Returns the replica that an engine's series makes, with its pod's uid to match spans by."""
        return replace(make_engine_replica(self.key.node, self.labels), pod_uid=self.labels.get("pod_uid"))


SeriesT = TypeVar("SeriesT", Series, SeriesOutline)


@dataclass(frozen=True)
class Rename:
    """Changes some labels of each series that has all the labels in `selector`. It adds no label."""

    selector: Mapping[str, str]
    changes: Mapping[str, str]


def is_from_prometheus(series: Series | SeriesOutline) -> bool:
    return series.labels.get(ORIGIN_LABEL) == PROMETHEUS_ORIGIN


def is_placeholder(deployment: str) -> bool:
    """Whether this is the name that an engine's spans have if nobody has named its service."""
    return deployment.startswith(DEFAULT_DEPLOYMENT) or deployment in _DEFAULT_SERVICE_NAMES


def apply_renames(
    key: SeriesKey, labels: Mapping[str, str], renames: Iterable[Rename]
) -> tuple[SeriesKey, Mapping[str, str]]:
    """Returns a series' key and labels after each rename in turn."""
    names = {**labels, NODE: key.node}
    for rename in renames:
        if rename.selector.items() <= names.items():
            names |= {label: value for label, value in rename.changes.items() if label in names}
    return key._replace(node=names.pop(NODE)), names


def rename_series(series: Series, renames: Sequence[Rename]) -> Series:
    if not renames:
        return series
    key, labels = apply_renames(series.key, series.labels, renames)
    return replace(series, key=key, labels=labels)


def find_renames(
    outlines: Iterable[SeriesOutline],
    traced: Mapping[Replica, TimeRange],
    has_spans: Callable[[str], bool],
    is_known: Callable[[str], bool],
) -> list[Rename]:
    """Returns the renames that these series call for, in the order in which to apply them.

    `traced` has the time of the spans of each replica that may be one of these engines. `is_known` says
    whether there is a deployment of some name. One that `has_spans` never loses its name, since requests are
    stored under it.
    """
    outlines = [outline for outline in outlines if outline.key.scope in ("gpu", "engine")]
    renames: list[Rename] = []

    def add(found: Iterable[Rename]) -> None:
        new = list({repr(rename): rename for rename in found}.values())
        renames.extend(new)
        outlines[:] = [
            SeriesOutline(*apply_renames(key, labels, new), time_range)
            for key, labels, time_range in outlines
        ]

    add(_link_nodes(outlines))
    add(_replace_placeholders(outlines, traced, is_known))
    add(_link_traced_pods(outlines, traced, has_spans))
    add(_replace_derived_names(outlines, has_spans))
    add(_link_deployments(outlines, has_spans))
    add(_link_engines(outlines))
    add(_link_traced_nodes(outlines, traced, has_spans))
    return renames


def _link_nodes(outlines: Sequence[SeriesOutline]) -> Iterator[Rename]:
    """Gives a node from Prometheus the name of the agent that reports one of its GPUs."""
    gpus = [outline for outline in outlines if outline.key.scope == "gpu"]
    agent_gpus: dict[str, list[SeriesOutline]] = {}
    for gpu in gpus:
        # Unlike a UUID, an index is found on every node.
        if not is_from_prometheus(gpu) and not gpu.key.id.isdecimal():
            agent_gpus.setdefault(gpu.key.id, []).append(gpu)
    for scraped in filter(is_from_prometheus, gpus):
        nodes = {gpu.key.node for gpu in agent_gpus.get(scraped.key.id, []) if _are_near(gpu, scraped)}
        if len(nodes) == 1 and scraped.key.node not in nodes:
            yield Rename({**_FROM_PROMETHEUS, NODE: scraped.key.node}, {NODE: nodes.pop()})


def _replace_placeholders(
    outlines: Sequence[SeriesOutline], traced: Mapping[Replica, TimeRange], is_known: Callable[[str], bool]
) -> Iterator[Rename]:
    """Keeps an engine in its deployment when tracing is turned on without a name for the service."""
    scraped_names = {
        watched.key: scraped.labels["deployment"] for scraped, watched in _pair_engines(outlines)
    }
    places_with_spans = {(replica.deployment, replica.node, replica.name) for replica in traced}
    for engine in select_engines(outlines):
        labels = engine.labels
        placeholder = labels["deployment"]
        if is_from_prometheus(engine) or not is_placeholder(placeholder):
            continue
        if {
            (placeholder, engine.key.node, name) for name in (labels.get("replica"), None)
        } & places_with_spans:
            continue
        name = scraped_names.get(engine.key) or derive_name(engine)
        if not is_placeholder(name) and (engine.key in scraped_names or is_known(name)):
            # The workers of a replica on several nodes share nothing with it but its name.
            place = {} if "nodes" in labels else {NODE: engine.key.node, **_pick(labels, "pod")}
            if selector := {**place, **_pick(labels, "replica")}:
                yield Rename({"deployment": placeholder, **selector}, {"deployment": name})


def _link_traced_pods(
    outlines: Sequence[SeriesOutline], traced: Mapping[Replica, TimeRange], has_spans: Callable[[str], bool]
) -> Iterator[Rename]:
    """Gives a deployment that nobody has named the name on its pods' spans, which may bypass any agent."""
    in_pods = [
        replica
        for replica in traced
        if replica.vantage is Vantage.ENGINE and (replica.pod or replica.pod_uid)
    ]
    for engine in select_engines(outlines):
        name = engine.labels["deployment"]
        if in_pods and (is_from_prometheus(engine) or name == derive_name(engine)) and not has_spans(name):
            names = {replica.deployment for replica in in_pods if replica.matches_pod_labels(engine.labels)}
            if len(names) == 1:
                yield Rename({"deployment": name}, {"deployment": names.pop()})


def _replace_derived_names(
    outlines: Sequence[SeriesOutline], has_spans: Callable[[str], bool]
) -> Iterator[Rename]:
    """Gives the name that an engine's spans carry to the times and the pods in which it sends none."""
    for engine in sorted(select_engines(outlines), key=lambda engine: engine.time_range):
        labels = engine.labels
        derived = derive_name(engine)
        if is_from_prometheus(engine) or has_spans(derived):
            continue
        if has_spans(labels["deployment"]):
            # Outside Kubernetes the name is the model's, which other deployments may serve too.
            place = {} if "pod" in labels else {NODE: engine.key.node, **_pick(labels, "replica")}
            yield Rename({"deployment": derived, **place}, {"deployment": labels["deployment"]})


def _link_deployments(
    outlines: Sequence[SeriesOutline], has_spans: Callable[[str], bool]
) -> Iterator[Rename]:
    """Makes one deployment of two that share an engine, so that its nodes without an agent stay in it."""
    agent_names = {
        engine.labels["deployment"] for engine in select_engines(outlines) if not is_from_prometheus(engine)
    }
    for scraped, watched in _pair_engines(outlines):
        scraped_name, agent_name = scraped.labels["deployment"], watched.labels["deployment"]
        if scraped_name in agent_names or has_spans(scraped_name):
            continue
        if agent_name == derive_name(watched) and not has_spans(agent_name):
            yield Rename({"deployment": agent_name}, {"deployment": scraped_name})
        else:
            yield Rename({"deployment": scraped_name}, {"deployment": agent_name})


def _link_engines(outlines: Sequence[SeriesOutline]) -> Iterator[Rename]:
    """Gives an engine from Prometheus the names that the agent has for it."""
    for scraped, watched in _pair_engines(outlines):
        names = {NODE: watched.key.node, **_pick(watched.labels, "deployment", "replica")}
        scraped_names = {**scraped.labels, NODE: scraped.key.node}
        if any(scraped_names.get(label, value) != value for label, value in names.items()):
            identity = ("pod", "namespace") if "pod" in scraped.labels else ("deployment", "replica")
            yield Rename(_pick(scraped_names, ORIGIN_LABEL, NODE, *identity), names)
        if scraped.key.node.endswith(f"/{watched.key.node}"):  # It has its cluster before the same name.
            yield Rename(_pick(scraped_names, ORIGIN_LABEL, NODE), {NODE: watched.key.node})


def _link_traced_nodes(
    outlines: Sequence[SeriesOutline], traced: Mapping[Replica, TimeRange], has_spans: Callable[[str], bool]
) -> Iterator[Rename]:
    """Gives the only engine on a node the names on the only spans from there, if no pod can link the two."""
    engines_by_node: dict[str | None, list[SeriesOutline]] = {}
    for engine in select_engines(outlines):
        engines_by_node.setdefault(engine.key.node, []).append(engine)
    traced_by_node: dict[str | None, list[Replica]] = {}
    for replica in traced:
        if replica.vantage is Vantage.ENGINE and replica.is_diagnosed:
            traced_by_node.setdefault(replica.node, []).append(replica)

    for node in engines_by_node.keys() & traced_by_node.keys():
        for engine in engines_by_node[node]:
            names = _pick(engine.labels, "deployment", "replica")
            rivals = [other for other in engines_by_node[node] if _are_near(other, engine)]
            senders = [
                replica for replica in traced_by_node[node] if traced[replica].overlaps(engine.time_range)
            ]
            is_alone = all(_pick(other.labels, "deployment", "replica") == names for other in rivals)
            if not is_alone or len({(sender.deployment, sender.name) for sender in senders}) != 1:
                continue
            # An agent gives an engine's spans and series the same names, so others are not that engine's.
            is_told_apart = (senders[0].pod and "pod" in engine.labels) or (
                senders[0].is_stamped and not all(map(is_from_prometheus, rivals))
            )
            name = names["deployment"]
            is_free = name == senders[0].deployment or (name == derive_name(engine) and not has_spans(name))
            changes = _pick(senders[0].to_series_labels(), *names)
            if is_free and not is_told_apart and not changes.items() <= names.items():
                yield Rename({NODE: engine.key.node, **names}, changes)


def _pair_engines(outlines: Sequence[SeriesOutline]) -> Iterator[tuple[SeriesOutline, SeriesOutline]]:
    """Yields each engine series from Prometheus with the agent's latest one of the same engine.

    The pod is the link. Without one, it is the only engine of its model on its machine, or on its port there.
    """
    engines = sorted(select_engines(outlines), key=lambda engine: engine.time_range)
    by_place: dict[tuple[str, str], list[SeriesOutline]] = {}
    for engine in engines:
        for place in _list_places(engine):
            by_place.setdefault(place, []).append(engine)

    def find_alike(engine: SeriesOutline, candidates: Iterable[SeriesOutline]) -> list[SeriesOutline]:
        return [other for other in candidates if _are_near(other, engine) and _may_be_same(other, engine)]

    def find_alike_in_place(engine: SeriesOutline) -> list[SeriesOutline]:
        candidates = (other for place in _list_places(engine) for other in by_place[place])
        # Two nodes of one origin are two machines, however alike their names are.
        return [
            other
            for other in find_alike(engine, candidates)
            if other.key.node == engine.key.node
            or "pod" in engine.labels
            or is_from_prometheus(other) != is_from_prometheus(engine)
        ]

    for scraped in filter(is_from_prometheus, engines):
        alike = find_alike_in_place(scraped)
        port = _get_port(scraped)
        if is_local_host(scraped.key.node) and all(map(is_from_prometheus, alike)):
            # It is on Prometheus's own machine, so it is one that Prometheus knows under no other address.
            alike += [
                other
                for other in find_alike(scraped, engines)
                if "pod" not in other.labels and _get_port(other) in (port, None)
                if not any(map(is_from_prometheus, find_alike_in_place(other)))
            ]
        on_port = [
            other
            for other in alike
            if port and port in (_get_port(other), other.labels.get("published_port"))
        ]
        if not all(map(is_from_prometheus, on_port)):
            alike = on_port
        watched = [other for other in alike if not is_from_prometheus(other)]
        rivals = [other for other in alike if is_from_prometheus(other)]
        if watched and _count_replicas(watched, scraped) == _count_replicas(rivals, scraped) == 1:
            yield scraped, max(watched, key=lambda engine: engine.time_range.end_us)


def _list_places(engine: SeriesOutline) -> list[tuple[str, str]]:
    """Returns the names of an engine's node and pod. Outside pods, Prometheus may know only an address."""
    places = [(NODE, engine.key.node)]
    if "pod" in engine.labels:
        return [*places, ("pod", engine.labels["pod"])]
    if is_from_prometheus(engine):
        host = _get_host(engine.key.node)
        return [*places, ("host", host), ("short host", host.partition(".")[0])]
    node = engine.key.node.lower()
    # Of two names that differ in their domain, one must have none.
    places += [("host", node.partition(".")[0]), ("host" if "." in node else "short host", node)]
    return places + [("host", address) for address in engine.labels.get("addresses", "").split()]


def _get_host(node: str) -> str:
    """Returns a node from Prometheus without the cluster or the site that its name may begin with."""
    return node.rpartition("/")[2].lower()


def is_local_host(node: str) -> bool:
    """Whether a node is named after a target on Prometheus's own machine, which could be any machine."""
    host = _get_host(node)
    return host in _LOCAL_HOSTS or host.startswith("127.")


def _get_port(engine: SeriesOutline) -> str | None:
    """Returns the port of an engine outside a pod. One from Prometheus has it in its id, after its node."""
    if "pod" in engine.labels or not is_from_prometheus(engine):
        return engine.labels.get("port")
    port = _PORT_IN_ID.search(engine.key.id)
    return port[1] if port else None


def _count_replicas(engines: Sequence[SeriesOutline], scraped: SeriesOutline) -> int:
    """Counts the replicas that run side by side. One that has merely restarted or been renamed is one."""
    latest = max(engines, key=lambda engine: engine.time_range.clip_to(scraped.time_range).end_us)
    concurrent = [
        engine
        for engine in engines
        if engine.time_range.clip_to(latest.time_range).length_us or engine is latest
    ]
    return len(
        {(engine.labels.get("pod", engine.key.node), engine.labels.get("replica")) for engine in concurrent}
    )


def _may_be_same(first: SeriesOutline, second: SeriesOutline) -> bool:
    """Whether nothing shows that two engine series come from different engines."""

    def agree_on(*labels: str) -> bool:
        shared = [label for label in labels if label in first.labels and label in second.labels]
        return all(first.labels[label] == second.labels[label] for label in shared)

    if not agree_on("kind", "pod", "namespace", "pod_uid"):
        return False
    return ("pod" in first.labels and "pod" in second.labels) or agree_on("model")


def _are_near(first: SeriesOutline, second: SeriesOutline) -> bool:
    return first.time_range.widen(_MAX_TIME_APART_US).overlaps(second.time_range)


def select_engines(series: Iterable[SeriesT]) -> list[SeriesT]:
    """Returns the series that make a replica."""
    return [part for part in series if part.key.scope == "engine" and "deployment" in part.labels]


def derive_name(engine: SeriesOutline) -> str:
    """Returns the name that the engine's deployment has if nobody names it."""
    labels = engine.labels
    return derive_deployment_name(
        labels.get("kind", ""), labels.get("model"), labels.get("pod"), labels.get("namespace")
    )


def _pick(labels: Mapping[str, str], *names: str) -> dict[str, str]:
    return {name: labels[name] for name in names if name in labels}

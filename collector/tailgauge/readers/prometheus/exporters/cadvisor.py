"""Reads the CPU use of containers from cAdvisor: the engine's own, and that of the others on its node.

Each container becomes one `process` series. The totals that cAdvisor also gives, for each pod and for the
cgroups above, would count the same work again.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tailgauge.model.arrays import Floats, Ints
from tailgauge.model.telemetry.samples import Series, SeriesKey
from tailgauge.readers.prometheus.exporters.columns import (
    build_series,
    combine_copies,
    compute_rates,
    divide,
    measure_intervals_ms,
    read_at,
    subtract_previous,
)
from tailgauge.readers.prometheus.exporters.labels import (
    CLUSTER_LABELS,
    AmbiguousJoinError,
    Labels,
    PodName,
    group_series,
    is_address,
    read_container,
    read_node,
    read_pod,
    select_cluster,
    select_machine,
    split_instance,
)
from tailgauge.readers.prometheus.exporters.locations import (
    JoinResult,
    Location,
    Outcome,
)
from tailgauge.readers.prometheus.exporters.queries import PageQueries
from tailgauge.readers.prometheus.raw_series import RawSeries, build_selector, match_any

_USAGE = "container_cpu_usage_seconds_total"
_PERIODS = "container_cpu_cfs_periods_total"
_THROTTLED_PERIODS = "container_cpu_cfs_throttled_periods_total"
_THROTTLED_SECONDS = "container_cpu_cfs_throttled_seconds_total"  # kube-prometheus-stack drops this.
_WAIT = "container_pressure_cpu_waiting_seconds_total"  # From Kubernetes 1.34 on.
_QUOTA_SERIES = (_PERIODS, _THROTTLED_PERIODS, _THROTTLED_SECONDS)
_ENGINE_SERIES = (_USAGE, _WAIT, *_QUOTA_SERIES)

# Proxies that stand in front of an engine, and so may own the port that is scraped.
PROXY_CONTAINERS = {"istio-proxy", "linkerd-proxy", "queue-proxy", "routing-proxy", "kube-rbac-proxy"}
_PAUSE_CONTAINER = "POD"  # Under containerd it has no name at all, like the pod's total.
_IN_POD_CONTAINER = f'container!="",container!="{_PAUSE_CONTAINER}"'
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
_CONTAINER_ID = re.compile(r"([0-9a-f]{12})[0-9a-f]{52}")
_WORDS_BY_ENGINE_KIND = {"tensorrt-llm": ("tensorrt", "trtllm")}

# Another container's samples are kept while it uses this much. Without a sample, it counts as idle.
_MIN_NEIGHBOR_CORES = 0.1
_MAX_NEIGHBORS_PER_NODE = 30
_QUOTA_PERIODS_PER_SECOND = 10  # The kubelet's default.
# cAdvisor reads a container every 10 to 15 s. A scraper that ignores its timestamps stores repeats between.
_MAX_REFRESH_MS = 20_000


@dataclass
class _Container:
    labels: Labels
    counters: dict[str, RawSeries]  # By name.
    engines: list[Location] = field(default_factory=list)  # Those that run in it.

    @property
    def machine(self) -> tuple[str | None, str | None]:
        return self.labels.get("instance"), read_node(self.labels)


def select_usage(series: Iterable[RawSeries]) -> list[RawSeries]:
    return [member for member in series if member.name == _USAGE]


def read_container_name(labels: Labels) -> str | None:
    """Return the name of a series' container in its pod or in Docker, or None if it is of no single one."""
    name = read_container(labels) if read_pod(labels) else labels.get("image") and labels.get("name")
    return name if name and name != _PAUSE_CONTAINER else None


def read_node_name(labels: Labels) -> str | None:
    """Return the node of a kubelet's series. Unless the Operator scrapes it, `instance` is its name."""
    host, port = split_instance(labels)
    return read_node(labels) or (host if host and not port and not is_address(host) else None)


def names_engine(text: str, kind: str) -> bool:
    """Whether a container's name or image has the name of this kind of engine in it."""
    return any(word in text.lower() for word in _WORDS_BY_ENGINE_KIND.get(kind, (kind,)))


def fetch_pods(queries: PageQueries, pods: Collection[PodName], last_scrape_ms: int) -> list[RawSeries]:
    """Fetch the containers of the engines' pods."""
    series = []
    for matcher in queries.split("pod", {pod.name for pod in pods}, len(_ENGINE_SERIES)):
        series += queries.read_samples(_ENGINE_SERIES, matcher, _IN_POD_CONTAINER)
    with_usage = group_series(select_usage(series), read_pod)
    with_quota = group_series((member for member in series if member.name == _PERIODS), read_pod)
    if without_quota := {pod.name for pod in with_usage.keys() - with_quota.keys()}:
        for matcher in queries.split("pod", without_quota, len(_QUOTA_SERIES)):
            series += queries.read_samples(_QUOTA_SERIES, matcher, 'container=""')
        series += _fetch_quota_evidence(queries, last_scrape_ms)
    return series


def _fetch_quota_evidence(queries: PageQueries, time_ms: int) -> list[RawSeries]:
    """Return a series for each cluster that keeps the counters of throttling, for any container."""
    groups = queries.api.query(f"count by ({','.join(CLUSTER_LABELS)}) ({_THROTTLED_PERIODS})", time_ms)
    return [replace(group, name=_THROTTLED_PERIODS) for group in groups]


def fetch_docker(queries: PageQueries, locations: Sequence[Location], last_scrape_ms: int) -> list[RawSeries]:
    """Fetch the containers that may be the engines' on machines outside Kubernetes."""
    machines = {location.machine for location in locations}
    containers = queries.find_on_machines(f'__name__="{_USAGE}",image!="",name!=""', machines)
    engine_like = [
        container
        for container in containers
        if any(names_engine(container.labels["image"], location.kind) for location in locations)
    ]
    if not engine_like:
        return []
    instances = match_any("instance", {container.labels.get("instance", "") for container in engine_like})
    series = _fetch_quota_evidence(queries, last_scrape_ms)
    for matcher in queries.split(
        "name", {match.labels["name"] for match in engine_like}, len(_ENGINE_SERIES)
    ):
        series += queries.read_samples(_ENGINE_SERIES, matcher, instances)
    return series


def fetch_neighbors(queries: PageQueries, engine_series: Sequence[RawSeries]) -> list[RawSeries]:
    """Fetch the other containers that were busy at some time in the page, next to those already fetched."""
    usage = select_usage(engine_series)
    fetched = {frozenset(member.labels.items()) for member in usage}
    series = []
    for label, kind_matcher, is_in_pod in (("pod", _IN_POD_CONTAINER, True), ("name", 'image!=""', False)):
        instances = {
            member.labels.get("instance", "")
            for member in usage
            if bool(read_pod(member.labels)) == is_in_pod
        }
        for instance_matcher in queries.split("instance", instances):
            selector = build_selector([_USAGE], [instance_matcher, kind_matcher])
            peak = f"max_over_time(rate({selector}[3m])[{queries.range}:1m])"
            busy = queries.evaluate(
                f"topk by (instance) ({_MAX_NEIGHBORS_PER_NODE}, {peak} > {_MIN_NEIGHBOR_CORES})"
            )
            names = {
                member.labels.get(label, "")
                for member in busy
                if frozenset(member.labels.items()) not in fetched
            }
            for matcher in queries.split(label, names - {""}, 2):
                series += queries.read_samples([_USAGE], instance_matcher, matcher, kind_matcher)
    return series


def join(
    series: Sequence[RawSeries], locations: Sequence[Location], start_ms: int, end_ms: int
) -> JoinResult:
    """Return a `process` series for each container of an engine, and for each busy one on the same node."""
    result = JoinResult()
    series = [member for member in series if member.name in _ENGINE_SERIES]
    containers = _build_containers(series)
    by_usage = {container.counters[_USAGE]: container for container in containers}
    usage_by_pod = group_series(by_usage, read_pod)
    outside_pods = [usage for usage in by_usage if not read_pod(usage.labels)]
    for location in locations:
        try:
            if location.pod:
                own = _select_in_pod(usage_by_pod.get(location.pod, ()), location)
            else:
                own = _select_in_docker(outside_pods, location, locations, result)
        except AmbiguousJoinError:
            result.record(location, Outcome.AMBIGUOUS)
            continue
        for usage in own:
            by_usage[usage].engines.append(location)
            result.record(location, Outcome.JOINED)

    usage_by_machine: dict[tuple[str | None, str | None], list[RawSeries]] = {}
    for usage, container in by_usage.items():
        usage_by_machine.setdefault(container.machine, []).append(usage)
    quotas = _PodQuotas(series)
    engine_pods = {location.pod for location in locations}
    joined_pods = {location.pod for container in containers for location in container.engines}
    neighbors: dict[RawSeries, Location] = {}
    for container in containers:
        if container.engines:
            result.series += _convert_engine(container, quotas, start_ms, end_ms)
            for usage in select_cluster(usage_by_machine[container.machine], container.labels):
                neighbors.setdefault(usage, container.engines[0])
    for usage, location in neighbors.items():
        pod = read_pod(usage.labels)
        # An engine's container that could not be joined is still no stranger.
        if not by_usage[usage].engines and not (pod and pod in engine_pods - joined_pods):
            result.series += _convert_neighbor(by_usage[usage], location, start_ms, end_ms)
    return result


def _build_containers(series: Sequence[RawSeries]) -> list[_Container]:
    def identify(labels: Labels) -> tuple[object, ...] | None:
        name = read_container_name(labels)
        site = tuple(labels.get(label) for label in (*CLUSTER_LABELS, "instance"))
        return (site, read_pod(labels), name, labels.get("id")) if name else None

    groups = group_series(series, identify)
    # The kubelet's /metrics/resource repeats each container's use, with no `id`.
    with_id = {key[:-1] for key in groups if key[-1]}
    containers = []
    for key, members in groups.items():
        names = {member.name for member in members}
        if _USAGE in names and (key[-1] or key[:-1] not in with_id):
            counters = {
                name: _add_cpus([member for member in members if member.name == name]) for name in names
            }
            containers.append(_Container(counters[_USAGE].labels, counters))
    return containers


def _add_cpus(series: Sequence[RawSeries]) -> RawSeries:
    """Return one series for a container. Under cgroup v1, cAdvisor can give its use for each CPU."""
    by_cpu = group_series(series, lambda labels: labels.get("cpu", "total"))
    if "total" in by_cpu:
        return combine_copies(by_cpu["total"])
    first, *others = map(combine_copies, by_cpu.values())
    return replace(first, values=sum((read_at(other, first.time_unix_ms) for other in others), first.values))


def _select_in_pod(usage: Iterable[RawSeries], location: Location) -> list[RawSeries]:
    """Return the engine's containers: one for each restart, or all of the pod's if it is unknown which."""
    return [
        member
        for member in select_cluster(usage, location.target_labels)
        if _is_engines(read_container_name(member.labels), location)
        and (not location.pod_uid or _read_pod_uid(member.labels) in (None, location.pod_uid))
        and (not location.machine.node or read_node(member.labels) in (None, location.machine.node))
    ]


def _is_engines(container: str | None, location: Location) -> bool:
    return container == location.container if location.container else container not in PROXY_CONTAINERS


def _select_in_docker(
    usage: Sequence[RawSeries], location: Location, locations: Sequence[Location], result: JoinResult
) -> list[RawSeries]:
    """Return the engine's container, if its machine has one engine and one container with such an image."""
    on_machine = select_machine(usage, location.machine, location.target_labels)
    engine_like = [member for member in on_machine if names_engine(member.labels["image"], location.kind)]
    if len({member.labels["name"] for member in engine_like}) == 1 and not location.has_rival(locations):
        return engine_like
    if on_machine:
        result.record(location, Outcome.UNASSIGNED)
    return []


class _PodQuotas:
    """The counters of throttling that are about no single container."""

    def __init__(self, series: Sequence[RawSeries]) -> None:
        self._throttled = [member for member in series if member.name == _THROTTLED_PERIODS]
        totals = (
            member for member in series if member.name in _QUOTA_SERIES and not member.labels.get("image")
        )
        self._by_pod = group_series(
            totals, lambda labels: None if read_container(labels) else read_pod(labels)
        )

    def find_counters(self, container: _Container) -> dict[str, RawSeries]:
        """Return the counters of the quota that a container's whole pod has, by name."""
        pod = read_pod(container.labels)
        totals = [
            member
            for member in (self._by_pod.get(pod, ()) if pod else ())
            if member.labels.get("instance") == container.labels.get("instance")
            and _read_pod_uid(member.labels) == _read_pod_uid(container.labels)
        ]
        names = {member.name for member in totals}
        return {name: combine_copies([member for member in totals if member.name == name]) for name in names}

    def are_collected(self, container: _Container) -> bool:
        """Whether the cluster keeps such counters. If so, a container that has none has no quota."""
        return any(
            all(member.labels.get(name) == container.labels.get(name) for name in CLUSTER_LABELS)
            for member in self._throttled
        )


def _convert_engine(container: _Container, quotas: _PodQuotas, start_ms: int, end_ms: int) -> list[Series]:
    usage = _drop_repeats(container.counters[_USAGE])
    times_ms = usage.time_unix_ms
    columns = {"cpu_cores": compute_rates(usage, times_ms)}
    labels = _build_labels(container.labels) | _combine_labels(container.engines)
    wait = container.counters.get(_WAIT)
    # Where the kernel keeps no pressure, cAdvisor reports zeros.
    if wait is not None and wait.values.any():
        columns["runqueue_wait_ratio"] = np.minimum(compute_rates(wait, times_ms), 1)

    counters = container.counters if _PERIODS in container.counters else quotas.find_counters(container)
    if _PERIODS in counters and _THROTTLED_PERIODS in counters:
        throttled_ratio = _estimate_throttled_ratio(counters, times_ms)
        # A throttled thread counts as waiting, so no more time was lost than the container waited.
        wait_ratio = np.nan_to_num(columns.get("runqueue_wait_ratio", np.ones(1)), nan=1)
        columns["cpu_throttled_ratio"] = np.minimum(throttled_ratio, wait_ratio)
    elif not counters and quotas.are_collected(container):
        columns["cpu_throttled_ratio"] = np.zeros(len(times_ms))
    else:
        labels["cpu_quota_visible"] = "false"
    key = SeriesKey(container.engines[0].node, "process", _build_id(container.labels), None)
    is_in_page = (times_ms > start_ms) & (times_ms <= end_ms)
    return build_series(key, labels, times_ms, measure_intervals_ms(times_ms), columns, is_in_page)


def _combine_labels(locations: list[Location]) -> dict[str, str]:
    """Return the labels of a process that these engines share. They name no replica if those differ."""
    first, *others = (location.process_labels for location in locations)
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


def _estimate_throttled_ratio(counters: dict[str, RawSeries], times_ms: Ints) -> Floats:
    """Return an upper bound for the share of time in which a quota held a container back.

    Both counters overstate it: a period counts however late in it the quota ran out, and the seconds are
    summed over all CPUs.
    """
    # Only those periods are counted in which the container ran at all.
    periods = np.maximum(compute_rates(counters[_PERIODS], times_ms), _QUOTA_PERIODS_PER_SECOND)
    ratio = np.minimum(divide(compute_rates(counters[_THROTTLED_PERIODS], times_ms), periods), 1)
    if _THROTTLED_SECONDS in counters:
        ratio = np.fmin(ratio, compute_rates(counters[_THROTTLED_SECONDS], times_ms))
    return np.asarray(ratio)


def _convert_neighbor(container: _Container, location: Location, start_ms: int, end_ms: int) -> list[Series]:
    usage = _drop_repeats(container.counters[_USAGE])
    times_ms = usage.time_unix_ms
    cores = compute_rates(usage, times_ms)
    return build_series(
        SeriesKey(location.node, "process", _build_id(container.labels), None),
        _build_labels(container.labels) | location.simulated_label,
        times_ms,
        measure_intervals_ms(times_ms),
        {"cpu_cores": cores},
        (times_ms > start_ms) & (times_ms <= end_ms) & (cores >= _MIN_NEIGHBOR_CORES),
    )


def _drop_repeats(usage: RawSeries) -> RawSeries:
    """Remove the samples that only repeat cAdvisor's last reading, which would look like a pause."""
    times_ms = usage.time_unix_ms
    has_changed = subtract_previous(usage.values) != 0
    changed_at_ms = np.maximum.accumulate(np.where(has_changed, times_ms, 0))
    is_kept = has_changed | (times_ms - changed_at_ms > _MAX_REFRESH_MS)
    return replace(usage, time_unix_ms=times_ms[is_kept], values=usage.values[is_kept])


def _read_pod_uid(labels: Labels) -> str | None:
    match = _POD_UID.search(labels.get("id", ""))
    return match[1].replace("_", "-") if match else None


def _read_container_id(labels: Labels) -> str | None:
    match = _CONTAINER_ID.search(labels.get("id", ""))
    return match[1] if match else None


def _build_id(labels: Labels) -> str:
    parts = (read_pod(labels), read_container_name(labels), _read_container_id(labels))
    return "/".join(str(part) for part in parts if part)


def _build_labels(labels: Labels) -> dict[str, str]:
    pod = read_pod(labels)
    return {
        "name": read_container_name(labels) or "",
        "container": _read_container_id(labels) or "",
        "pod_uid": _read_pod_uid(labels) or "",
        **(pod.labels if pod else {}),
    }

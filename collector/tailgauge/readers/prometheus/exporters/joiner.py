"""Fetches and joins the exporters' series, one page of time after another."""

from collections.abc import Sequence
from typing import NamedTuple

from tailgauge.model.telemetry.samples import Series
from tailgauge.readers.prometheus.exporters import cadvisor, gpus, kube_state, node_exporter
from tailgauge.readers.prometheus.exporters.account import Exporter, JoinAccount
from tailgauge.readers.prometheus.exporters.labels import is_address, read_pod, split_instance
from tailgauge.readers.prometheus.exporters.locations import Location
from tailgauge.readers.prometheus.exporters.naming import EngineTarget
from tailgauge.readers.prometheus.exporters.placement import (
    EngineLocator,
    Placement,
    PlacementMemory,
)
from tailgauge.readers.prometheus.exporters.queries import PageQueries, QueryApi
from tailgauge.readers.prometheus.raw_series import RawSeries, merge_raw_series


class JoinedPage(NamedTuple):
    """Where a page's engines ran, and what the exporters measured there."""

    placements: list[list[Placement]]  # For each target, in the order of time. There is at least one.
    series: list[Series]  # Of the scopes gpu, host and process.


class ExporterJoiner:
    """Call `fetch` and then `join` for each page. A saved reply needs only `join`."""

    def __init__(self) -> None:
        self._memory = PlacementMemory()
        self._account = JoinAccount()

    def fetch(
        self, targets: Sequence[EngineTarget], api: QueryApi, start_ms: int, end_ms: int
    ) -> list[RawSeries]:
        """Return the exporters' series about these engines. Each step shows what the next must ask for."""
        if not targets:
            return []
        queries = PageQueries(api, start_ms, end_ms)
        last_scrape_ms = max(target.end_ms for target in targets)

        def locate(series: list[RawSeries]) -> list[Location]:
            return EngineLocator(targets, merge_raw_series(series), PlacementMemory()).locations

        pod_names = {pod.name for target in targets if (pod := read_pod(target.labels))}
        hosts = {split_instance(target.labels)[0] for target in targets if not read_pod(target.labels)}
        pod_series = kube_state.fetch_pods(queries, pod_names, set(filter(is_address, hosts)))

        pods = {location.pod for location in locate(pod_series) if location.pod}
        containers = cadvisor.fetch_pods(queries, pods, last_scrape_ms)
        held_gpus = gpus.find_by_pods(queries, pods)

        locations = locate([*pod_series, *containers, *held_gpus])
        outside_pods = [location for location in locations if not location.pod]
        containers += cadvisor.fetch_docker(queries, outside_pods, last_scrape_ms)
        return [
            *pod_series,
            *containers,
            *cadvisor.fetch_neighbors(queries, containers),
            *gpus.fetch(queries, held_gpus, locations),
            *node_exporter.fetch(queries, {location.machine for location in locations}),
        ]

    def join(
        self, targets: Sequence[EngineTarget], series: Sequence[RawSeries], start_ms: int, end_ms: int
    ) -> JoinedPage:
        """Place the engines, and convert the samples that are after `start_ms` and up to `end_ms`."""
        series = merge_raw_series(series)
        locator = EngineLocator(targets, series, self._memory)
        containers = cadvisor.join(series, locator.locations, start_ms, end_ms)
        nodes_with_containers = {process.key.node for process in containers.series}
        results = {
            Exporter.KUBE_STATE: locator.pod_result,
            Exporter.GPU: gpus.join(series, locator.locations, start_ms, end_ms),
            Exporter.NODE: node_exporter.join(
                series, locator.locations, nodes_with_containers, start_ms, end_ms
            ),
            Exporter.CADVISOR: containers,
        }
        self._account.add_page([placement for each in locator.placements for placement in each], results)
        return JoinedPage(
            locator.placements, [joined for result in results.values() for joined in result.series]
        )

    def describe(self) -> list[str]:
        """Return sentences on what was and was not found in all pages so far."""
        return self._account.describe()

"""Sends the exporters' queries for one page of time, each for few enough pods to keep its reply small."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from tailgauge.readers.prometheus.exporters.labels import (
    HOSTNAME_LABELS,
    NODE_LABELS,
    Machine,
    list_hostnames,
    list_hosts,
)
from tailgauge.readers.prometheus.raw_series import RawSeries, build_selector, match_any

# A counter's first interval in a page begins before the page. One that is longer than this is not used.
LOOKBACK_MS = 300_000

_MAX_REPLY_SAMPLES = 500_000
_USUAL_SCRAPE_MS = 15_000
_MAX_VALUES_PER_MATCHER = 100  # Servers limit the length of a query.


class QueryApi(Protocol):
    """The part of a Prometheus client that the joins use."""

    def query(self, promql: str, time_ms: int) -> list[RawSeries]: ...

    def read_raw(self, selector: str, start_ms: int, end_ms: int) -> list[RawSeries]: ...


@dataclass(frozen=True)
class PageQueries:
    """Queries the time after `start_ms` and up to `end_ms`, and the lookback before it."""

    api: QueryApi
    start_ms: int
    end_ms: int

    @property
    def range(self) -> str:
        """The page and the lookback before it, as a PromQL duration."""
        return f"{self.end_ms - self.start_ms + LOOKBACK_MS}ms"

    def evaluate(self, promql: str) -> list[RawSeries]:
        return self.api.query(promql, self.end_ms)

    def read_samples(self, names: Iterable[str], *matchers: str) -> list[RawSeries]:
        return self.api.read_raw(build_selector(names, matchers), self.start_ms - LOOKBACK_MS, self.end_ms)

    def read_last_samples(self, selectors: Iterable[str]) -> list[RawSeries]:
        """Return the series that fit any selector, with only their last values. Their times are not true."""
        # With `or` between them, series that differ only in their names would hide each other.
        return [
            series
            for selector in selectors
            for series in self.evaluate(f"last_over_time({selector}[{self.range}])")
        ]

    def split(self, label: str, values: Collection[str], series_per_value: int = 0) -> Iterator[str]:
        """Yield matchers that together select all of a label's values, given how many series each has."""
        samples_per_value = series_per_value * (self.end_ms - self.start_ms + LOOKBACK_MS) // _USUAL_SCRAPE_MS
        size = min(max(_MAX_REPLY_SAMPLES // max(samples_per_value, 1), 1), _MAX_VALUES_PER_MATCHER)
        ordered = sorted(values)
        for first in range(0, len(ordered), size):
            yield match_any(label, ordered[first : first + size])

    def find_on_machines(self, matchers: str, machines: Collection[Machine]) -> list[RawSeries]:
        """Return the last samples of the series that fit `matchers`, and may be from one of the machines."""
        found = []
        ordered = list(machines)
        for first in range(0, len(ordered), _MAX_VALUES_PER_MATCHER):
            alternatives = _match_machines(ordered[first : first + _MAX_VALUES_PER_MATCHER])
            promql = " or ".join(
                f"last_over_time({{{matchers},{alternative}}}[{self.range}])" for alternative in alternatives
            )
            found += self.evaluate(promql) if promql else []
        return found


def _match_machines(machines: Collection[Machine]) -> list[str]:
    """Return a matcher for each label by which `select_machine` can recognize one of the machines."""
    nodes = {machine.node for machine in machines if machine.node}
    hosts = {host for machine in machines for host in list_hosts(machine)}
    hostnames = {name for machine in machines for name in list_hostnames(machine)}
    matchers = [match_any(label, nodes) for label in NODE_LABELS if nodes]
    matchers += [match_any(label, hostnames) for label in HOSTNAME_LABELS if hostnames]
    if hosts:
        any_host = json.loads(match_any("instance", hosts).removeprefix("instance=~"))
        matchers.append("instance=~" + json.dumps(rf"\[?({any_host})\]?(:\d+)?", ensure_ascii=False))
    return matchers

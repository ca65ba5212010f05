"""Fetches the raw series that one page of the engines' samples needs, and no others."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tailgauge.model.prometheus import parse_selector
from tailgauge.readers.prometheus.pages import EnginePage
from tailgauge.readers.prometheus.raw_series import RawSeries, build_selector, match_any, merge_raw_series
from tailgauge.readers.prometheus.scrapes import MAX_OUTAGE_MS
from tailgauge.readers.prometheus.targets import (
    BUCKET_NAMES,
    SCALAR_NAMES,
    UP_SERIES,
    Target,
    add_buckets,
    find_targets,
)
from tailgauge.service.prometheus.client import PrometheusClient
from tailgauge_agent.shared.engines.registry import ALL_SERIES
from tailgauge_agent.shared.engines.series import GAP_BUCKETS

_PREFIXED_NAME = re.compile(r"(\w+):(\w+)")
_TTFT_BUCKETS = [f"{name}_bucket" for name in ALL_SERIES.ttft_histograms]


class Buckets(NamedTuple):
    """The series of all targets' buckets in a range."""

    start_ms: int
    end_ms: int
    step_ms: int
    raw: list[RawSeries]  # These have every scrape.
    stepped: list[RawSeries]  # These have only the last scrape of each step.
    stepped_names: set[str]


class EngineQueries:
    """Asks one server for the series of the engines that the source's selector chooses."""

    def __init__(self, client: PrometheusClient) -> None:
        self._client = client
        self._matchers = parse_selector(client.source.selector)

    def fetch_targets(self, start_ms: int, end_ms: int) -> list[Target]:
        """Returns the targets in a range without their buckets, and those that were down at its start."""
        all_series = self._client.read_raw(self._select(SCALAR_NAMES), start_ms, end_ms)
        all_series += self._fetch_up(all_series, start_ms, end_ms)
        if len({series.labels.get("job") for series in all_series}) > 1:
            # Two jobs may scrape one engine, and only one of them keep its buckets.
            selector = self._select(_TTFT_BUCKETS, 'le="+Inf"')
            all_series += self._client.query(f"last_over_time({selector}[{end_ms - start_ms}ms])", end_ms)
        last_scrapes = self._fetch_last_scrapes_of_down_engines(start_ms)
        if last_scrapes:
            all_series += last_scrapes
            all_series += self._fetch_up(last_scrapes, start_ms - MAX_OUTAGE_MS, end_ms)
        return find_targets(merge_raw_series(all_series))

    def fetch_buckets(self, targets: Sequence[Target], start_ms: int, end_ms: int, step_ms: int) -> Buckets:
        """Returns the targets' buckets: of every scrape, or with `step_ms` only of each step's last.

        The buckets of token gaps, which show jitter, are always of every scrape.
        """
        names = {name for target in targets for name in _list_bucket_names(target)}
        stepped_names = names.difference(GAP_BUCKETS) if step_ms else set()
        raw, stepped = [], []
        if raw_names := names - stepped_names:
            raw = self._client.read_raw(self._select(raw_names), start_ms, end_ms)
        if stepped_names:
            promql = f"last_over_time({self._select(stepped_names)}[{step_ms // 1000}s])"
            stepped = self._client.read_steps(promql, start_ms, end_ms, step_ms)
        return Buckets(start_ms, end_ms, step_ms, raw, stepped, stepped_names)

    def hand_out_buckets(self, buckets: Buckets, page: EnginePage, targets: Sequence[Target]) -> None:
        """Gives the targets their buckets. Those of the page's irregular ones are read again, in full."""
        add_buckets(targets, buckets.raw)
        irregular = page.list_irregular_targets() if buckets.stepped_names else []
        if irregular:
            addresses = _match_addresses(target.labels for target in irregular)
            selector = self._select(buckets.stepped_names, *addresses)
            add_buckets(irregular, self._client.read_raw(selector, buckets.start_ms, buckets.end_ms))
        add_buckets(
            [target for target in targets if target not in irregular], buckets.stepped, buckets.step_ms
        )

    def _select(self, names: Iterable[str], *matchers: str) -> str:
        """Returns the selector for these series, also under the names that Ray and others give them."""
        suffixes_by_prefix: dict[str, list[str]] = {}
        for name in sorted(names):
            match = _PREFIXED_NAME.fullmatch(name)
            prefix, suffix = (f"(ray_)?{match[1]}[:_]", match[2]) if match else ("", name)
            suffixes_by_prefix.setdefault(prefix, []).append(suffix)
        pattern = "|".join(f"{prefix}({'|'.join(names)})" for prefix, names in suffixes_by_prefix.items())
        return "{" + ",".join([f'__name__=~"{pattern}"', *self._matchers, *matchers]) + "}"

    def _fetch_up(self, all_series: Sequence[RawSeries], start_ms: int, end_ms: int) -> list[RawSeries]:
        if not all_series:
            return []
        selector = build_selector([UP_SERIES], _match_addresses(series.labels for series in all_series))
        return self._client.read_raw(selector, start_ms, end_ms)

    def _fetch_last_scrapes_of_down_engines(self, time_ms: int) -> list[RawSeries]:
        """Returns the last sample of one gauge of each engine that was down then. It shows what is down."""
        down = self._client.query(f"{UP_SERIES} == 0", time_ms)
        if not down:
            return []
        selector = self._select(ALL_SERIES.requests_running, *_match_addresses(up.labels for up in down))
        gauges = self._client.read_raw(selector, time_ms - MAX_OUTAGE_MS, time_ms)
        return [
            gauge.clip_to(times_ms[-1] - 1, times_ms[-1])
            for gauge in gauges
            if len(times_ms := gauge.time_unix_ms[np.isfinite(gauge.values)])
        ]


def _match_addresses(all_labels: Iterable[Mapping[str, str]]) -> list[str]:
    all_labels = list(all_labels)
    return [match_any(name, (labels.get(name, "") for labels in all_labels)) for name in ("job", "instance")]


def _list_bucket_names(target: Target) -> list[str]:
    """Returns the buckets of the histograms that the target has. Of one with two names, the newer will do."""
    names = {series.name.removesuffix("_sum") + "_bucket" for series in target.scalars} & BUCKET_NAMES
    return [*names.difference(GAP_BUCKETS), *[name for name in GAP_BUCKETS if name in names][:1]]

"""The counters and histograms of requests, as Prometheus scrapes them.

prometheus-client's own classes take one value at a time, which is too slow for token gaps, and their series
appear with a count that `rate` then misses.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from tailgauge.model.arrays import Ints
from tailgauge.model.telemetry.histograms import Distribution
from tailgauge.model.times import MINUTE_US

# Each power of ten is cut at these round numbers. No bucket is more than a third wider than its lower edge.
_EDGE_MANTISSAS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 7.5)
# A series is first scraped as zero, so that `rate` sees its first events. That holds only for this long, or
# a Prometheus that starts to scrape an old collector would see all of its counts as one burst.
_NEW_SERIES_US = 2 * MINUTE_US


def _list_edges(lowest_power: int, highest_power: int) -> list[float]:
    powers = range(lowest_power, highest_power)
    edges = [float(f"{mantissa}e{power}") for power in powers for mantissa in _EDGE_MANTISSAS]
    return [*edges, 10.0**highest_power]


_LABELS = ("deployment", "simulated", "tenant")
# Each counter's help text and labels, by its name without the prefix "tailgauge_".
_COUNTERS = {
    "requests": ("Requests that ended, whether they succeeded or failed.", _LABELS),
    "request_failures": (
        "Requests that failed. It is absent where spans cannot tell.",
        (*_LABELS, "outcome"),
    ),
}
# Each histogram's help text and bucket edges in seconds. Its name is that of the requests' column.
_HISTOGRAMS = {
    "ttft_seconds": ("The time to the first token of successful requests.", _list_edges(-2, 2)),
    "tpot_seconds": ("The mean time per output token of successful requests.", _list_edges(-3, 1)),
    "token_gap_seconds": ("The pauses between one token and the next.", _list_edges(-3, 1)),
    "e2e_seconds": ("The time from the start of a successful request to its end.", _list_edges(-1, 3)),
}


class RequestLabels(NamedTuple):
    """The labels that every series of requests has."""

    deployment: str
    simulated: bool
    tenant: str  # Empty for requests that name none.


@dataclass
class _Series:
    created_us: int
    counts: Ints  # One for a counter. For a histogram, one for each bucket, and not cumulative.
    sum_seconds: float = 0
    is_scraped: bool = False


@dataclass
class _LabelSet:
    updated_us: int
    # By the metric's name, followed by the values of any further labels.
    series: dict[tuple[str, ...], _Series] = field(default_factory=dict)


class RequestSeries:
    """Counts that only ever rise, until their labels are removed. It is not thread-safe."""

    def __init__(self) -> None:
        self._label_sets: dict[RequestLabels, _LabelSet] = {}

    def add_requests(self, labels: RequestLabels, count: int, now_us: int) -> None:
        self._find_series(labels, ("requests",), 1, now_us).counts += count

    def add_failures(self, labels: RequestLabels, outcome: str, count: int, now_us: int) -> None:
        self._find_series(labels, ("request_failures", outcome), 1, now_us).counts += count

    def add_latencies(self, labels: RequestLabels, name: str, latencies: Distribution, now_us: int) -> None:
        if not latencies.count:
            return
        _, edges = _HISTOGRAMS[name]
        series = self._find_series(labels, (name,), len(edges) + 1, now_us)
        np.add.at(series.counts, np.searchsorted(edges, latencies.values), latencies.counts)
        series.sum_seconds += float(latencies.values @ latencies.counts)

    def list_update_times(self) -> dict[RequestLabels, int]:
        """Returns when each set of labels last counted anything."""
        return {labels: label_set.updated_us for labels, label_set in self._label_sets.items()}

    def remove(self, labels: RequestLabels) -> None:
        del self._label_sets[labels]

    def scrape(self, now_us: int) -> Iterator[Metric]:
        """Returns the metric families, and notes that their series have been scraped."""
        counters = {
            name: CounterMetricFamily(f"tailgauge_{name}", help_text, labels=label_names)
            for name, (help_text, label_names) in _COUNTERS.items()
        }
        histograms = {
            name: HistogramMetricFamily(f"tailgauge_{name}", help_text, labels=_LABELS)
            for name, (help_text, _) in _HISTOGRAMS.items()
        }
        edge_texts = {
            name: [*map(floatToGoString, edges), "+Inf"] for name, (_, edges) in _HISTOGRAMS.items()
        }
        for labels, label_set in self._label_sets.items():
            label_values = [labels.deployment, str(labels.simulated).lower(), labels.tenant]
            for (name, *more_label_values), series in label_set.series.items():
                shows_counts = series.is_scraped or now_us - series.created_us > _NEW_SERIES_US
                series.is_scraped = True
                counts = (np.cumsum(series.counts) * shows_counts).tolist()
                if name in counters:
                    counters[name].add_metric([*label_values, *more_label_values], counts[0])
                else:
                    buckets = list(zip(edge_texts[name], counts, strict=True))
                    histograms[name].add_metric(label_values, buckets, series.sum_seconds * shows_counts)
        return iter([*counters.values(), *histograms.values()])

    def _find_series(self, labels: RequestLabels, key: tuple[str, ...], size: int, now_us: int) -> _Series:
        label_set = self._label_sets.setdefault(labels, _LabelSet(now_us))
        label_set.updated_us = now_us
        return label_set.series.setdefault(key, _Series(now_us, np.zeros(size, np.int64)))

"""Defines a series as Prometheus stores it, and builds the PromQL that selects such series."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tailgauge.model.arrays import Floats, Ints

_REGEX_SYMBOL = re.compile(r"[\\.+*?()|\[\]{}^$]")


@dataclass(frozen=True, eq=False)
class RawSeries:
    """The values of one metric with one set of labels, at the times when they were scraped."""

    name: str  # Empty if a query's function has dropped it.
    labels: Mapping[str, str]  # Without `__name__`.
    time_unix_ms: Ints  # Ascending.
    values: Floats

    def clip_to(self, start_ms: int, end_ms: int) -> "RawSeries":
        """Returns the series with only the samples after `start_ms` and up to `end_ms`, which may be none."""
        if len(self.values) and start_ms < self.time_unix_ms[0] and self.time_unix_ms[-1] <= end_ms:
            return self
        first, last = np.searchsorted(self.time_unix_ms, [start_ms, end_ms], side="right")
        return replace(self, time_unix_ms=self.time_unix_ms[first:last], values=self.values[first:last])


def merge_raw_series(parts: Iterable[RawSeries]) -> list[RawSeries]:
    """Combines the parts that have the same name and labels. At a time that repeats, the first value wins."""
    parts_by_key: dict[tuple[str, frozenset[tuple[str, str]]], list[RawSeries]] = {}
    for part in parts:
        if len(part.values):
            parts_by_key.setdefault((part.name, frozenset(part.labels.items())), []).append(part)
    merged = []
    for first, *others in parts_by_key.values():
        if not others and (first.time_unix_ms[1:] > first.time_unix_ms[:-1]).all():
            merged.append(first)
            continue
        all_times_ms = np.concatenate([part.time_unix_ms for part in (first, *others)])
        times_ms, indexes = np.unique(all_times_ms, return_index=True)
        values = np.concatenate([part.values for part in (first, *others)])[indexes]
        merged.append(replace(first, time_unix_ms=times_ms, values=values))
    return merged


def find_latest_before(events_ms: Ints, times_ms: Ints) -> Ints:
    """Returns, for each time, the latest of the ascending events that is before it, or 0."""
    latest_ms: Ints = np.append(0, events_ms)[np.searchsorted(events_ms, times_ms)]
    return latest_ms


def match_any(label: str, values: Iterable[str]) -> str:
    """Returns the PromQL matcher for a label that has exactly one of these values."""
    pattern = "|".join(_REGEX_SYMBOL.sub(r"\\\g<0>", value) for value in sorted(set(values)))
    return f"{label}=~{json.dumps(pattern, ensure_ascii=False)}"


def build_selector(names: Iterable[str], matchers: Iterable[str] = ()) -> str:
    """Returns the PromQL selector for the series that have one of these names and fit all the matchers."""
    return "{" + ",".join([match_any("__name__", names), *matchers]) + "}"

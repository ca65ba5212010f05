"""Recognizes an engine that is scraped at a second address, such as a routing sidecar's or a Service's.

No label shows that. But each value that is scraped at one of the addresses then lies between those that the
other gave just before and just after it, and that holds for every counter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tailgauge.model.arrays import Mask
from tailgauge.readers.prometheus.exporters.columns import read_at
from tailgauge.readers.prometheus.exporters.labels import (
    is_address,
    read_cluster,
    read_node,
    read_pod,
    split_instance,
)
from tailgauge.readers.prometheus.notes import list_examples, name_instance
from tailgauge.readers.prometheus.raw_series import RawSeries
from tailgauge.readers.prometheus.scrapes import MAX_GAP_MS
from tailgauge.readers.prometheus.targets import Address, Target

_COUNTER_SUFFIXES = ("_total", "_sum", "_count")
_SCRAPE_DURATION_MS = 1000  # A scrape's time is its start, and its values may be this much newer.
_MIN_COMPARED_SCRAPES = 10
_MIN_MATCHED_RATIO = 0.9  # Scrapes around a restart do not match.


class _Comparison(NamedTuple):
    """How each of a target's scrapes compares with another target's."""

    other: Target
    is_compared: Mask
    is_matched: Mask


class DuplicateFinder:
    """Finds duplicates page by page, and remembers them for pages in which their engine is down."""

    def __init__(self) -> None:
        self._originals: dict[Address, set[Address]] = {}
        self._instances: set[str] = set()

    def resolve(self, targets: Sequence[Target]) -> list[Target]:
        """Sets the `original` of each duplicate, and returns all but those that led to several engines."""
        distinct: list[Target] = []
        left_out = []
        for target in sorted(targets, key=_rank_address):
            originals = self._find_originals(target, [each for each in distinct if _may_repeat(target, each)])
            if not originals:
                distinct.append(target)
                continue
            self._instances.add(name_instance(target))
            if (
                len(
                    {(split_instance(each.engine_labels), read_pod(each.engine_labels)) for each in originals}
                )
                == 1
            ):
                target.original = originals[0]
            else:
                left_out.append(target)
        return [target for target in targets if target not in left_out]

    def describe(self) -> list[str]:
        if not self._instances:
            return []
        return [f"Counted once: the engines behind {list_examples(self._instances)} have other targets too."]

    def _find_originals(self, target: Target, candidates: Sequence[Target]) -> list[Target]:
        comparisons = [_compare(target, candidate) for candidate in candidates]
        compared_count = np.any([each.is_compared for each in comparisons], axis=0).sum()
        if compared_count < _MIN_COMPARED_SCRAPES:
            return [each for each in candidates if each.address in self._originals.get(target.address, ())]

        matched_count = np.any([each.is_matched for each in comparisons], axis=0).sum()
        is_duplicate = matched_count >= _MIN_MATCHED_RATIO * compared_count
        originals = [each.other for each in comparisons if is_duplicate and each.is_matched.any()]
        self._originals[target.address] = {original.address for original in originals}
        return originals


def have_different_counters(target: Target, other: Target) -> bool:
    """Whether two targets are clearly not one engine."""
    _, is_compared, is_matched = _compare(target, other)
    return bool(is_compared.sum() >= _MIN_COMPARED_SCRAPES and is_matched.sum() < is_compared.sum() / 2)


def _rank_address(target: Target) -> tuple[object, ...]:
    """Returns a sort key by which a pod's own address comes before a Service's, in any range."""
    host, port = split_instance(target.engine_labels)
    return not read_pod(target.engine_labels), not is_address(host), host, int(port or 0)


def _may_repeat(target: Target, other: Target) -> bool:
    """Whether the labels allow two targets at different addresses to be one engine.

    A job's list of like addresses is taken at its word: under an even load, such engines can count alike.
    """
    labels, other_labels = target.engine_labels, other.engine_labels
    if (target.kind, target.model) != (other.kind, other.model):
        return False
    if labels.get("instance") == other_labels.get("instance"):  # Their placement already makes them one.
        return False
    for read in (read_pod, read_node, read_cluster):
        if read(labels) and read(other_labels) and read(labels) != read(other_labels):
            return False
    has_unlike_hosts = is_address(split_instance(labels)[0]) != is_address(split_instance(other_labels)[0])
    return bool(read_pod(other_labels)) or has_unlike_hosts or labels.get("job") != other_labels.get("job")


def _compare(target: Target, other: Target) -> _Comparison:
    times_ms = target.scrape_times_ms
    other_ms = np.concatenate([[0], other.scrape_times_ms, [times_ms[-1] + 2 * MAX_GAP_MS]])
    before_ms = other_ms[np.searchsorted(other.scrape_times_ms, times_ms - _SCRAPE_DURATION_MS)]
    after_ms = other_ms[np.searchsorted(other.scrape_times_ms, times_ms + _SCRAPE_DURATION_MS) + 1]
    is_enclosed = after_ms - before_ms <= MAX_GAP_MS
    is_matched = is_enclosed.copy()
    has_counted = np.zeros(len(times_ms), bool)  # All engines that have served nothing are alike.
    other_counters = {_identify(series): series for series in other.scalars}
    for series in target.scalars:
        if series.name.endswith(_COUNTER_SUFFIXES) and (twin := other_counters.get(_identify(series))):
            values = read_at(series, times_ms)
            lower, upper = read_at(twin, before_ms), read_at(twin, after_ms)
            has_counted |= (values > 0) & ~np.isnan(lower + upper)
            is_matched &= ~((values < lower) | (values > upper))
            if not is_matched.any():
                return _Comparison(other, is_enclosed, is_matched)
    return _Comparison(other, is_enclosed & (has_counted | ~is_matched), is_matched & has_counted)


def _identify(series: RawSeries) -> tuple[str, frozenset[tuple[str, str]]]:
    return series.name, frozenset(series.labels.items())

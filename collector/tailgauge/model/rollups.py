"""Counts and histograms for one replica, cohort and minute or hour. They merge without loss."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tailgauge.model.arrays import Ints
from tailgauge.model.distribution import as_histogram, count_of, histograms_of, merge_histograms
from tailgauge.model.requests import GAPS, LATENCIES, Columns, GapSpan
from tailgauge.model.times import MINUTE_US, floor_to

_ENTRY = np.dtype([("bucket", "<i2"), ("count", "<u4")])


class Rollup(NamedTuple):
    replica_id: int
    start_unix_us: int
    cohort_id: int
    requests: int
    first_end_unix_us: int
    last_end_unix_us: int
    prompt_tokens: int  # Token sums are over the requests that state them.
    output_tokens: int
    ttft_seconds: bytes  # Histograms.
    tpot_seconds: bytes
    e2e_seconds: bytes
    token_gap_seconds: bytes
    gap_tokens: int  # That ended those gaps. Where it is not known, a gap is taken to bring one.

    @classmethod
    def of_gaps(cls, span: GapSpan) -> "Rollup":
        key = (span.replica_id, floor_to(span.end_unix_us, MINUTE_US), span.cohort_id)
        ends_us = (span.end_unix_us, span.end_unix_us)
        return cls(*key, 0, *ends_us, 0, 0, b"", b"", b"", span.token_gap_seconds, span.gap_tokens)


def gap_tokens(requests: pd.DataFrame | Columns) -> Ints:
    """Of each request."""
    cells = np.asarray(requests[GAPS])
    found, timed = np.zeros(len(cells), np.int64), pd.notna(cells)
    counts = [count_of(gaps) for gaps in cells[timed]]
    found[timed] = np.fmax(np.asarray(requests["output_tokens"])[timed] - 1, counts)
    return found


def roll_up_minutes(given: pd.DataFrame | Columns) -> list[Rollup]:
    """There must be a request."""
    requests = {str(name): np.asarray(column) for name, column in given.items()}
    ends_us = requests["end_unix_us"]
    keys = np.stack([requests["replica_id"], ends_us // MINUTE_US * MINUTE_US, requests["cohort_id"]])
    order = np.lexsort(keys[::-1])
    keys, ends_us = keys[:, order], ends_us[order]
    is_first = np.append(True, (keys[:, 1:] != keys[:, :-1]).any(axis=0))
    firsts, group_of = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    tokens = (np.fmax(requests[name][order], 0) for name in ("prompt_tokens", "output_tokens"))
    numbers = (
        *keys[:, firsts],
        np.bincount(group_of),
        np.minimum.reduceat(ends_us, firsts),
        np.maximum.reduceat(ends_us, firsts),
        *(np.add.reduceat(counts.astype(np.int64), firsts) for counts in tokens),
    )
    histograms = [histograms_of(requests[name][order], group_of, len(firsts)) for name in LATENCIES]
    gaps, cells = [b""] * len(firsts), requests[GAPS][order]
    for group, rows in groupby(np.flatnonzero(pd.notna(cells)).tolist(), group_of.__getitem__):
        gaps[group] = merge_histograms([as_histogram(cells[row]) for row in rows])
    gap_counts = np.add.reduceat(gap_tokens(requests)[order], firsts).tolist()
    columns = (*(one.tolist() for one in numbers), *histograms, gaps, gap_counts)
    return list(map(Rollup._make, zip(*columns, strict=True)))


def merge_rollups(rollups: Iterable[Rollup], step_us: int) -> list[Rollup]:
    groups: dict[tuple[int, int, int], list[Rollup]] = {}
    for rollup in rollups:
        key = (rollup.replica_id, floor_to(rollup.start_unix_us, step_us), rollup.cohort_id)
        groups.setdefault(key, []).append(rollup)
    alone = [Rollup._make((*key, *parts[0][3:])) for key, parts in groups.items() if len(parts) == 1]
    columns = {key: list(zip(*parts, strict=True))[3:] for key, parts in groups.items() if len(parts) > 1}
    histograms = iter(_added_up([b"".join(parts) for own in columns.values() for parts in own[5:9]]))
    return alone + [
        Rollup._make(
            (
                *key,
                sum(requests),
                min(firsts),
                max(lasts),
                sum(prompt),
                sum(output),
                *islice(histograms, 4),
                sum(tokens),
            )
        )
        for key, (requests, firsts, lasts, prompt, output, *_, tokens) in columns.items()
    ]


def subtract_rollups(wholes: Iterable[Rollup], parts: Iterable[Rollup]) -> list[Rollup]:
    """What is left of each whole without the part that has its key. Its first and last end stay as bounds."""
    by_key = {part[:3]: part for part in parts}
    left = []
    for whole in wholes:
        part = by_key[whole[:3]]
        changes: dict[str, Any] = {
            name: getattr(whole, name) - getattr(part, name)
            for name in ("requests", "prompt_tokens", "output_tokens", "gap_tokens")
        }
        changes |= {
            name: _subtracted(getattr(whole, name), getattr(part, name)) for name in (*LATENCIES, GAPS)
        }
        if changes["requests"] or changes[GAPS]:
            left.append(whole._replace(**changes))
    return left


def _subtracted(whole: bytes, part: bytes) -> bytes:
    counts: Counter[int] = Counter()
    for histogram, sign in ((whole, 1), (part, -1)):
        for bucket, count in np.frombuffer(histogram, _ENTRY).tolist():
            counts[bucket] += sign * count
    return np.array(sorted((+counts).items()), _ENTRY).tobytes()


def _added_up(histograms: list[bytes]) -> list[bytes]:
    """Each with every bucket once, all in one pass."""
    entries = np.frombuffer(b"".join(histograms), _ENTRY)
    owners = np.repeat(np.arange(len(histograms)), [len(one) // _ENTRY.itemsize for one in histograms])
    keys = owners << 16 | entries["bucket"].astype(np.int64) + 2**15
    order = np.argsort(keys, kind="stable")  # The parts are in order already, which this sort makes use of.
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    counts = np.add.reduceat(entries["count"][order].astype(np.int64), firsts)
    if counts.max(initial=0) >= 2**32:
        return [merge_histograms([one[: _ENTRY.itemsize], one[_ENTRY.itemsize :]]) for one in histograms]
    totals = entries[order[firsts]]
    totals["count"] = counts
    whole = totals.tobytes()
    edges = np.searchsorted(owners[order[firsts]], np.arange(len(histograms) + 1)) * _ENTRY.itemsize
    return [whole[start:end] for start, end in pairwise(edges.tolist())]

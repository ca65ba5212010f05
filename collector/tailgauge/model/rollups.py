"""Counts and histograms for one replica, cohort and minute or hour. They merge without loss."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from tailgauge.model.distribution import histogram_of, merge_histograms
from tailgauge.model.requests import LATENCIES
from tailgauge.model.times import MINUTE_US, floor_to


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


def roll_up_minutes(requests: pd.DataFrame) -> list[Rollup]:
    ends_us = requests["end_unix_us"].to_numpy()
    keys = [
        requests["replica_id"].to_numpy(),
        ends_us // MINUTE_US * MINUTE_US,
        requests["cohort_id"].to_numpy(),
    ]
    prompt, output = (np.nan_to_num(requests[name].to_numpy()) for name in ("prompt_tokens", "output_tokens"))
    ttft, tpot, e2e = (requests[name].to_numpy() for name in LATENCIES)
    return [
        Rollup(
            replica_id=int(keys[0][rows[0]]),
            start_unix_us=int(keys[1][rows[0]]),
            cohort_id=int(keys[2][rows[0]]),
            requests=len(rows),
            first_end_unix_us=int(ends_us[rows].min()),
            last_end_unix_us=int(ends_us[rows].max()),
            prompt_tokens=int(prompt[rows].sum()),
            output_tokens=int(output[rows].sum()),
            ttft_seconds=histogram_of(ttft[rows]),
            tpot_seconds=histogram_of(tpot[rows]),
            e2e_seconds=histogram_of(e2e[rows]),
            token_gap_seconds=b"",  # No span that we read has single gaps.
        )
        for rows in map(np.asarray, requests.groupby(keys).indices.values())
    ]


def merge_rollups(rollups: Iterable[Rollup], step_us: int) -> list[Rollup]:
    groups: dict[tuple[int, int, int], list[Rollup]] = {}
    for rollup in rollups:
        key = (rollup.replica_id, floor_to(rollup.start_unix_us, step_us), rollup.cohort_id)
        groups.setdefault(key, []).append(rollup)
    merged = []
    for key, parts in groups.items():
        _, _, _, requests, firsts, lasts, prompt, output, *histograms = zip(*parts, strict=True)
        totals = (sum(requests), min(firsts), max(lasts), sum(prompt), sum(output))
        merged.append(Rollup._make((*key, *totals, *map(merge_histograms, histograms))))
    return merged

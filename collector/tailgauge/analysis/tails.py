"""How much of the distance from P50 to P99 is the replica's own load, and how much came from outside."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tailgauge.model.arrays import Floats, Ints
from tailgauge.model.causes import Kind
from tailgauge.model.incidents import MORE_TRAFFIC, Finding
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import DeploymentSummary, Tail
from tailgauge.model.times import to_unix_us
from tailgauge.model.windows import WINDOW_US

Columns = Mapping[str, NDArray[Any]]

_NEAR_P99 = 0.97  # Histograms and interpolation both put P99 a little above a real request.
_BLUR_US = 3 * WINDOW_US


def has_tail(deployment: DeploymentSummary) -> bool:
    verdicts = [deployment.jitter.verdict, *(window.verdict for window in deployment.windows)]
    return deployment.jitter.basis == "tpot" and Verdict.BREACHED in verdicts


def with_tails(
    deployment: DeploymentSummary, slowest: pd.DataFrame | Columns, findings: Mapping[int, Sequence[Finding]]
) -> DeploymentSummary:
    """`slowest` are windows with their `replica_id`, and a `weight` if they stand for others too."""
    if not (has_tail(deployment) and len(slowest["replica_id"])):
        return deployment
    rows = {str(name): np.asarray(column) for name, column in slowest.items()}
    times_us = rows["start_unix_us"]
    rows.setdefault("weight", np.ones(len(times_us)))
    rows |= _blamed(times_us, rows["replica_id"], findings)
    slowdowns = rows["observed_tpot_seconds"] / rows["expected_tpot_seconds"]
    # In order once, for every median.
    known = np.argsort(slowdowns)[: np.count_nonzero(~np.isnan(slowdowns))]

    def tails_of(group_of: Ints, p50s: list[float], p99s: list[float]) -> list[Tail | None]:
        typical = _medians(slowdowns[known], rows["weight"][known], group_of[known], len(p50s))
        # A neighbor that slows every request alike moves P50 too, and makes no tail.
        return _tails(rows, group_of, np.array(p50s), np.array(p99s), np.fmax(typical, 1))

    windows, jitter, tpot = list(deployment.windows), deployment.jitter, deployment.tpot_seconds
    if any(window.verdict is Verdict.BREACHED for window in windows):
        # Every other group is the time between two windows, which has no tail.
        edges_us = [to_unix_us(edge) for window in windows for edge in (window.start, window.end)]
        p50s, p99s = [np.nan] * (len(edges_us) + 1), [np.nan] * (len(edges_us) + 1)
        for number, window in enumerate(windows):
            if window.verdict is Verdict.BREACHED and window.p50 and window.p99:
                p50s[2 * number + 1], p99s[2 * number + 1] = window.p50, window.p99
        tails = tails_of(np.searchsorted(edges_us, times_us, "right"), p50s, p99s)[1::2]
        windows = [
            window.model_copy(update={"tail": tail}) if tail else window
            for window, tail in zip(windows, tails, strict=True)
        ]
    if jitter.verdict is Verdict.BREACHED and tpot:
        [tail] = tails_of(np.zeros(len(times_us), np.int64), [tpot.p50], [tpot.p99])
        jitter = jitter.model_copy(update={"tail": tail})
    return deployment.model_copy(update={"windows": windows, "jitter": jitter})


def _blamed(times_us: Ints, replica_ids: Ints, findings: Mapping[int, Sequence[Finding]]) -> Columns:
    blamed = {name: np.zeros(len(times_us), bool) for name in ("outside", "own", "swollen")}
    for replica_id, own_findings in findings.items():
        if not own_findings:
            continue
        own = np.flatnonzero(replica_ids == replica_id)
        own_times_us = times_us[own]
        for incident, seen, _ in own_findings:
            if (kind := incident.cause.kind) is not Kind.UNKNOWN:
                # A request is filed by its end, which can come after the incident's.
                inside = own[
                    (own_times_us > seen.start_us - WINDOW_US) & (own_times_us < seen.end_us + _BLUR_US)
                ]
                blamed["outside" if kind.is_outside else "own"][inside] = True
                blamed["swollen"][inside] |= kind.is_outside and MORE_TRAFFIC in incident.ruled_out
    return blamed


def _medians(ascending: Floats, weights: Floats, group_of: Ints, groups: int) -> Floats:
    """Of each group, as if each value were there as often as its weight says. NaN if it has none."""
    order = np.argsort(group_of.astype(np.min_scalar_type(groups)), kind="stable")
    values, ends = np.append(ascending[order], np.nan), np.cumsum(weights[order])
    totals = np.bincount(group_of, weights, groups)
    middles = np.cumsum(totals) - (totals + 1) / 2
    below, above = (
        values[np.searchsorted(ends, rank, "right")] for rank in (np.floor(middles), np.ceil(middles))
    )
    return np.where(totals > 0, (below + above) / 2, np.nan)


def _tails(rows: Columns, group_of: Ints, p50s: Floats, p99s: Floats, typical: Floats) -> list[Tail | None]:
    """A tail request's ratio to P50 is that of their loads times that of their slowdowns."""
    in_tail = np.flatnonzero(rows["slowest_tpot_seconds"] >= _NEAR_P99 * p99s[group_of])
    judged = in_tail[rows["slowest_expected_tpot_seconds"][in_tail] > 0]
    tail, own_group = {name: column[judged] for name, column in rows.items()}, group_of[judged]

    def total(amounts: Floats | float) -> list[float]:
        sums: list[float] = np.bincount(own_group, tail["weight"] * amounts, len(p50s)).tolist()
        return sums

    whole = np.log(tail["slowest_tpot_seconds"] / p50s[own_group])
    # Where traffic did not rise, the fuller batch was the slowdown's doing and is no load of its own.
    usual = np.fmax(np.where(tail["swollen"], tail["expected_tpot_seconds"], 0), (p50s / typical)[own_group])
    rest = whole - np.clip(np.log(tail["slowest_expected_tpot_seconds"] / usual), 0, whole)
    sums = (
        np.bincount(group_of[in_tail], rows["weight"][in_tail], len(p50s)).tolist(),
        total(1),
        total(whole),
        total(rest * tail["outside"]),
        total(rest * ~(tail["outside"] | tail["own"])),
    )
    return [
        _shares(outside / distance, unexplained / distance)
        if known >= max(seen / 2, 1) and distance
        else None
        for seen, known, distance, outside, unexplained in zip(*sums, strict=True)
    ]


def _shares(outside: float, unexplained: float) -> Tail:
    outside = round(outside, 2)
    unexplained = round(min(unexplained, 1 - outside), 2)
    own = abs(round(1 - outside - unexplained, 2))
    return Tail(own_load_ratio=own, outside_ratio=outside, unexplained_ratio=unexplained)

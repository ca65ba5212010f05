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
from tailgauge.model.times import MINUTE_US, Range, to_unix_us
from tailgauge.model.windows import WINDOW_US

Columns = Mapping[str, NDArray[Any]]

_NEAR_P99 = 0.97  # Histograms and interpolation both put P99 a little above a real request.
_BLUR_US = 3 * WINDOW_US
_REFERENCE_US = 3 * MINUTE_US


def has_tail(deployment: DeploymentSummary) -> bool:
    verdicts = [deployment.jitter.verdict, *(window.verdict for window in deployment.windows)]
    return deployment.jitter.basis == "tpot" and Verdict.BREACHED in verdicts


def reference_range(finding: Finding) -> Range:
    """Returns the time from which an incident's split is worked out: all of it, and the minutes before."""
    return Range(finding.seen.start_us - _REFERENCE_US, finding.seen.end_us)


def with_tails(
    deployment: DeploymentSummary,
    slowest: pd.DataFrame | Columns,
    findings: Mapping[int, Sequence[Finding]],
    reference_windows: pd.DataFrame,
) -> DeploymentSummary:
    """Adds the split of the tail to each breach of the summary.

    `slowest` are windows with their `replica_id`, and a `weight` if they stand for others too.
    `reference_windows` hold at least those in each finding's `reference_range`.
    """
    if not (has_tail(deployment) and len(slowest["replica_id"])):
        return deployment
    rows = {str(name): np.asarray(column) for name, column in slowest.items()}
    times_us = rows["start_unix_us"]
    rows.setdefault("weight", np.ones(len(times_us)))
    rows |= _blamed(rows, findings, reference_windows)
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


def _blamed(
    rows: Columns, findings: Mapping[int, Sequence[Finding]], reference_windows: pd.DataFrame
) -> Columns:
    """Marks the windows that lie in incidents, and gives them their incident's reference and own share."""
    times_us = rows["start_unix_us"]
    blamed = {name: np.zeros(len(times_us), bool) for name in ("outside", "own")}
    reference_seconds, own_ratios = np.full((2, len(times_us)), np.nan)
    references = {str(name): np.asarray(column) for name, column in reference_windows.items()}
    for replica_id, replica_findings in findings.items():
        if not replica_findings:
            continue
        places = np.flatnonzero(rows["replica_id"] == replica_id)
        replica_times_us = times_us[places]
        of_replica = references["replica_id"] == replica_id
        windows = {name: column[of_replica] for name, column in references.items()}
        for finding in replica_findings:
            seen, kind = finding.seen, finding.incident.cause.kind
            # A request is filed by its end, which can come after the incident's.
            inside = places[
                (replica_times_us > seen.start_us - WINDOW_US) & (replica_times_us < seen.end_us + _BLUR_US)
            ]
            if kind is Kind.OWN:
                blamed["own"][inside] = True
                continue
            blamed["outside"][inside] |= kind.is_outside
            reference_seconds[inside], own_ratios[inside] = _split_incident(finding, windows)
    return blamed | {"reference_tpot_seconds": reference_seconds, "incident_own_ratio": own_ratios}


def _split_incident(finding: Finding, windows: Columns) -> tuple[float, float]:
    """Returns the TPOT before an incident, and the share of the rise from it that load explains, or NaNs.

    All of the incident counts, as the two or three slowest requests of a short range give shares by chance.
    """
    times_us, expected = windows["start_unix_us"], windows["expected_tpot_seconds"]
    start_us, end_us = reference_range(finding)
    usual = np.where(np.isnan(expected), windows["observed_tpot_seconds"], expected)
    before = usual[(times_us >= start_us) & (times_us < finding.seen.start_us) & (usual > 0)]
    during = (times_us >= finding.seen.start_us) & (times_us < end_us)
    during &= (windows["slowest_expected_tpot_seconds"] > 0) & (expected > 0)
    if not during.any():
        return np.nan, np.nan
    slowest, slowest_expected = (windows[f"slowest{name}_tpot_seconds"][during] for name in ("", "_expected"))
    reference_seconds = float(np.median(before if len(before) else expected[during]))
    base = np.minimum(reference_seconds, slowest_expected)
    whole = np.log(slowest / base).clip(0)
    # Where traffic did not rise, the fuller batch was the slowdown's doing and is no load of its own.
    if finding.incident.cause.kind.is_outside and MORE_TRAFFIC in finding.incident.ruled_out:
        base = np.maximum(base, expected[during])
    own = np.clip(np.log(slowest_expected / base), 0, whole)
    return (reference_seconds, float(own.sum() / whole.sum())) if whole.any() else (np.nan, np.nan)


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

    # In a range that is mostly one incident, P50 is slow too. So a request in an incident is measured from
    # the TPOT before that incident, which is the same in every range, or from its expected one if lower.
    reference = np.minimum(tail["reference_tpot_seconds"], tail["slowest_expected_tpot_seconds"])
    in_incident = reference > 0
    base = np.where(in_incident, reference, p50s[own_group])
    whole = np.log(tail["slowest_tpot_seconds"] / base).clip(0)
    own = np.clip(np.log(tail["slowest_expected_tpot_seconds"] / (p50s / typical)[own_group]), 0, whole)
    rest = whole - np.where(in_incident, whole * tail["incident_own_ratio"], own)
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

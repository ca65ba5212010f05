"""How much of the distance from P50 to P99 is the replica's own load, and how much came from outside."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tailgauge.analysis.grid import quantile_known
from tailgauge.model.causes import Kind
from tailgauge.model.incidents import MORE_TRAFFIC, Finding
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import DeploymentSummary, Tail
from tailgauge.model.times import to_unix_us
from tailgauge.model.windows import WINDOW_US

Columns = Mapping[str, NDArray[Any]]

_NEAR_P99 = 0.97  # Histograms and interpolation both put P99 a little above a real request.
_BLUR_US = 3 * WINDOW_US


def with_tails(
    deployment: DeploymentSummary, slowest: pd.DataFrame, findings: Mapping[int, Sequence[Finding]]
) -> DeploymentSummary:
    """`slowest` are windows with their `replica_id`, and `findings` are by replica."""
    if deployment.jitter.basis != "tpot" or slowest.empty:
        return deployment
    times_us, replica_ids = slowest["start_unix_us"].to_numpy(), slowest["replica_id"].to_numpy()
    blamed = {name: np.zeros(len(slowest), bool) for name in ("outside", "own", "swollen")}
    for replica_id, own_findings in findings.items():
        for incident, seen, _ in own_findings:
            if (kind := incident.cause.kind) is not Kind.UNKNOWN:
                # A request is filed by its end, which can come after the incident's.
                inside = (times_us > seen.start_us - WINDOW_US) & (times_us < seen.end_us + _BLUR_US)
                inside &= replica_ids == replica_id
                blamed["outside" if kind.is_outside else "own"] |= inside
                blamed["swollen"] |= inside & (kind.is_outside and MORE_TRAFFIC in incident.ruled_out)
    rows = {str(name): column.to_numpy() for name, column in slowest.filter(like="tpot").items()} | blamed

    def between(start: datetime, end: datetime) -> Columns:
        chosen = np.flatnonzero((times_us >= to_unix_us(start)) & (times_us < to_unix_us(end)))
        return {name: column[chosen] for name, column in rows.items()}

    windows = [
        window.model_copy(update={"tail": _tail(between(window.start, window.end), window.p50, window.p99)})
        if window.verdict is Verdict.BREACHED and window.p50 and window.p99
        else window
        for window in deployment.windows
    ]
    jitter, tpot = deployment.jitter, deployment.tpot_seconds
    if jitter.verdict is Verdict.BREACHED and tpot:
        jitter = jitter.model_copy(update={"tail": _tail(rows, tpot.p50, tpot.p99)})
    return deployment.model_copy(update={"windows": windows, "jitter": jitter})


def _tail(rows: Columns, p50: float, p99: float) -> Tail | None:
    """A tail request's ratio to P50 is that of their loads times that of their slowdowns."""
    in_tail = rows["slowest_tpot_seconds"] >= _NEAR_P99 * p99
    judged = in_tail & (rows["slowest_expected_tpot_seconds"] > 0)
    if judged.sum() < max(in_tail.sum() / 2, 1):
        return None
    # A neighbor that slows every request alike moves P50 too, and makes no tail.
    typical = np.fmax(quantile_known(rows["observed_tpot_seconds"] / rows["expected_tpot_seconds"]), 1)
    tail = {name: column[judged] for name, column in rows.items()}
    whole = np.log(tail["slowest_tpot_seconds"] / p50)
    # Where traffic did not rise, the fuller batch was the slowdown's doing and is no load of its own.
    usual = np.fmax(np.where(tail["swollen"], tail["expected_tpot_seconds"], 0), p50 / typical)
    by_load = np.clip(np.log(tail["slowest_expected_tpot_seconds"] / usual), 0, whole)
    rest = (whole - by_load) / whole.sum()
    outside = round(float(rest[tail["outside"]].sum()), 2)
    unexplained = min(float(rest[~tail["outside"] & ~tail["own"]].sum()), 1 - outside)
    own = abs(round(1 - outside - round(unexplained, 2), 2))
    return Tail(own_load_ratio=own, outside_ratio=outside, unexplained_ratio=round(unexplained, 2))

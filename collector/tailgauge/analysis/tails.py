"""How much of the distance from P50 to P99 is the replica's own load, and how much came from outside."""

from collections.abc import Mapping, Sequence
from datetime import datetime

import numpy as np
import pandas as pd

from tailgauge.model.causes import Kind
from tailgauge.model.incidents import MORE_TRAFFIC, Finding
from tailgauge.model.summary import DeploymentSummary, Tail, Verdict
from tailgauge.model.times import to_unix_us
from tailgauge.model.windows import WINDOW_US

_NEAR_P99 = 0.97  # Histograms and interpolation both put P99 a little above a real request.
_BLUR_US = 3 * WINDOW_US


def with_tails(
    deployment: DeploymentSummary, slowest: pd.DataFrame, findings: Mapping[int, Sequence[Finding]]
) -> DeploymentSummary:
    """`slowest` are windows with their `replica_id`, and `findings` are by replica."""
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
    rows = slowest.assign(**blamed)

    def between(start: datetime, end: datetime) -> pd.DataFrame:
        return rows[(times_us >= to_unix_us(start)) & (times_us < to_unix_us(end))]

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


def _tail(rows: pd.DataFrame, p50: float, p99: float) -> Tail | None:
    """A tail request's ratio to P50 is that of their loads times that of their slowdowns."""
    tail = rows[rows["slowest_tpot_seconds"] >= _NEAR_P99 * p99]
    judged = tail[tail["slowest_expected_tpot_seconds"] > 0]
    if len(judged) < max(len(tail) / 2, 1):
        return None
    # A neighbor that slows every request alike moves P50 too, and makes no tail.
    typical = max(
        float(np.nan_to_num((rows["observed_tpot_seconds"] / rows["expected_tpot_seconds"]).median(), nan=1)),
        1,
    )
    whole = np.log(judged["slowest_tpot_seconds"].to_numpy() / p50)
    # Where traffic did not rise, the fuller batch was the slowdown's doing and is no load of its own.
    usual = (
        judged["expected_tpot_seconds"]
        .where(judged["swollen"])
        .fillna(p50 / typical)
        .clip(lower=p50 / typical)
    )
    by_load = np.clip(np.log((judged["slowest_expected_tpot_seconds"] / usual).to_numpy()), 0, whole)
    rest, outside, own = whole - by_load, judged["outside"].to_numpy(), judged["own"].to_numpy()
    outside_ratio = round(float(rest[outside].sum() / whole.sum()), 2)
    own_ratio = min(
        round(float((by_load.sum() + rest[own & ~outside].sum()) / whole.sum()), 2), 1 - outside_ratio
    )
    return Tail(
        own_load_ratio=round(own_ratio, 2),
        outside_ratio=outside_ratio,
        unexplained_ratio=abs(round(1 - own_ratio - outside_ratio, 2)),
    )

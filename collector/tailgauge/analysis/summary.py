"""Percentiles and the verdict on the tail ratio, overall and per window."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tailgauge.model.distribution import Distribution
from tailgauge.model.objectives import MIN_VALUES_TO_JUDGE, TAIL_RATIO_LIMIT
from tailgauge.model.requests import LATENCIES, Outcome, successful
from tailgauge.model.rollups import Rollup
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import Coverage, DeploymentSummary, Jitter, JitterWindow, Percentiles
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, floor_to, to_datetime

_WIDTHS_US = (
    *(minutes * MINUTE_US for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR_US for hours in (1, 2, 3, 6, 12)),
    *(days * DAY_US for days in (1, 7, 28, 364)),
)
_MAX_WINDOWS = 120
_VALUES_PER_WINDOW = 1.3 * MIN_VALUES_TO_JUDGE  # So that most windows can be judged although traffic varies.


@dataclass(frozen=True)
class Served:
    """A deployment's traffic, each request once: as a row, or inside a roll-up of `grain_us`."""

    name: str
    simulated: bool
    requests: pd.DataFrame
    rollups: Sequence[tuple[Outcome, Rollup]] = ()
    grain_us: int = MINUTE_US
    ratio_limit: float = TAIL_RATIO_LIMIT


def judge(count: int, p50: float | None, p99: float | None, limit: float) -> tuple[float | None, Verdict]:
    if not p50 or p99 is None:
        return None, Verdict.TOO_LITTLE_DATA
    if count < MIN_VALUES_TO_JUDGE:
        return p99 / p50, Verdict.TOO_LITTLE_DATA
    # Rounding keeps a ratio of exactly the limit from failing by a float's last bit.
    return p99 / p50, Verdict.MET if round(p99 / p50, 9) <= limit else Verdict.BREACHED


def summarize(served: Served, coverage: Coverage) -> DeploymentSummary:
    outcomes = served.requests["outcome"].value_counts().to_dict()
    ends_us = served.requests["end_unix_us"].agg(["min", "max"]).tolist() if len(served.requests) else []
    for outcome, rollup in served.rollups:
        outcomes[outcome] = outcomes.get(outcome, 0) + rollup.requests
        ends_us += [rollup.first_end_unix_us, rollup.last_end_unix_us]
    failures = sum(outcomes.get(outcome, 0) for outcome in Outcome if outcome.failed)
    rows = successful(served.requests)
    rollups = [rollup for outcome, rollup in served.rollups if not outcome.failed]
    latencies = {name: percentiles_of(_distribution(name, rows, rollups)) for name in LATENCIES}
    tpot = latencies["tpot_seconds"]
    limit = served.ratio_limit
    tail_ratio, verdict = (
        judge(tpot.count, tpot.p50, tpot.p99, limit) if tpot else judge(0, None, None, limit)
    )
    width_us = _window_width_us(max(ends_us) - min(ends_us), tpot.count if tpot else 0, served.grain_us)
    return DeploymentSummary(
        name=served.name,
        simulated=served.simulated,
        requests=sum(outcomes.values()),
        errors=None if outcomes.keys() == {Outcome.FINISHED} else failures,
        first_request=to_datetime(min(ends_us)),
        last_request=to_datetime(max(ends_us)),
        exact=not served.rollups,
        ttft_seconds=latencies["ttft_seconds"],
        tpot_seconds=tpot,
        token_gap_seconds=None,  # vLLM's spans hold only each request's mean gap.
        e2e_seconds=latencies["e2e_seconds"],
        jitter=Jitter(basis="tpot", p99_over_p50=tail_ratio, limit=limit, verdict=verdict),
        windows=list(_windows(rows, rollups, width_us, limit)),
        coverage=coverage,
    )


def _distribution(latency: str, rows: pd.DataFrame, rollups: Sequence[Rollup]) -> Distribution:
    histogram = b"".join(getattr(rollup, latency) for rollup in rollups)
    return Distribution.merged(
        [Distribution.exact(rows[latency].to_numpy()), Distribution.from_histogram(histogram)]
    )


def percentiles_of(distribution: Distribution) -> Percentiles | None:
    if not distribution.count:
        return None
    p50, p90, p95, p99 = distribution.percentiles([50, 90, 95, 99])
    return Percentiles(count=distribution.count, p50=p50, p90=p90, p95=p95, p99=p99)


def _window_width_us(span_us: int, values: int, grain_us: int) -> int:
    needed_us = max(grain_us, span_us / _MAX_WINDOWS, span_us * min(_VALUES_PER_WINDOW / max(values, 1), 1))
    return next((width for width in _WIDTHS_US if width >= needed_us), _WIDTHS_US[-1])


def _windows(
    rows: pd.DataFrame, rollups: Sequence[Rollup], width_us: int, limit: float
) -> Iterator[JitterWindow]:
    row_starts_us = rows["end_unix_us"].to_numpy() // width_us * width_us
    rollups_at: dict[int, list[Rollup]] = {}
    for rollup in rollups:
        rollups_at.setdefault(floor_to(rollup.start_unix_us, width_us), []).append(rollup)
    for start_us in sorted({*np.unique(row_starts_us).tolist(), *rollups_at}):
        tpot = _distribution("tpot_seconds", rows[row_starts_us == start_us], rollups_at.get(start_us, []))
        p50, p99 = tpot.percentiles([50, 99]) if tpot.count else (None, None)
        tail_ratio, verdict = judge(tpot.count, p50, p99, limit)
        yield JitterWindow(
            start=to_datetime(start_us),
            end=to_datetime(start_us + width_us),
            count=tpot.count,
            p50=p50,
            p99=p99,
            p99_over_p50=tail_ratio,
            verdict=verdict,
        )

"""Percentiles and the verdict on the tail ratio, overall and per window."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from tailgauge.model.distribution import Distribution
from tailgauge.model.objectives import MIN_VALUES_TO_JUDGE, TAIL_RATIO_LIMIT
from tailgauge.model.requests import GAPS, LATENCIES, Outcome, Replica, Requests, Vantage, successful
from tailgauge.model.rollups import Rollup, gap_tokens
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import Coverage, DeploymentSummary, Jitter, JitterWindow, Percentiles, View
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, floor_to, to_datetime
from tailgauge.model.views import leading

_WIDTHS_US = (
    *(minutes * MINUTE_US for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR_US for hours in (1, 2, 3, 6, 12)),
    *(days * DAY_US for days in (1, 7, 28, 364)),
)
_MAX_WINDOWS = 120
_VALUES_PER_WINDOW = 1.3 * MIN_VALUES_TO_JUDGE  # So that most windows can be judged although traffic varies.


@dataclass(frozen=True)
class Served:
    """A deployment's traffic, each span once: as a row, or inside a roll-up of `grain_us`."""

    name: str
    replicas: Sequence[Replica]
    requests: pd.DataFrame
    rollups: Sequence[tuple[Outcome, Rollup]] = ()
    grain_us: int = MINUTE_US
    ratio_limit: float = TAIL_RATIO_LIMIT

    def views(self) -> dict[Vantage, "Served"]:
        found = {}
        for vantage in {one.vantage for one in self.replicas}:
            own = {one.id: one for one in self.replicas if one.vantage is vantage}
            counted = {key for key, one in own.items() if not one.role}
            # The gaps of a decode server are the user's, though its requests are only legs.
            rollups = [
                (outcome, one)
                for outcome, one in self.rollups
                if one.replica_id in counted or (one.replica_id in own and not one.requests)
            ]
            rows = self.requests[self.requests["replica_id"].isin(counted)]
            if len(rows) or rollups:
                found[vantage] = replace(self, requests=rows, rollups=rollups)
        return found or {Vantage.ENGINE: replace(self, requests=self.requests[:0], rollups=[])}

    @cached_property
    def successes(self) -> tuple[pd.DataFrame, list[Rollup]]:
        return successful(self.requests), [one for outcome, one in self.rollups if not outcome.failed]

    def distribution(self, latency: str) -> Distribution:
        return _distribution(latency, *self.successes)


def served_in(requests: Requests, ratio_limit: float = TAIL_RATIO_LIMIT) -> Iterator[Served]:
    for name in sorted({one.deployment for one in requests.replicas.values()}):
        own = {key: one for key, one in requests.replicas.items() if one.deployment == name}
        rows = requests.frame[requests.frame["replica_id"].isin(own)]
        gaps = [
            (Outcome.FINISHED, Rollup.of_gaps(one)) for one in requests.gap_spans if one.replica_id in own
        ]
        if len(rows) or gaps:
            yield Served(name, list(own.values()), rows, gaps, ratio_limit=ratio_limit)


def judge(values: Percentiles | None, limit: float) -> tuple[float | None, Verdict]:
    if not values or not values.p50:
        return None, Verdict.TOO_LITTLE_DATA
    ratio = values.p99 / values.p50
    if values.count < MIN_VALUES_TO_JUDGE:
        return ratio, Verdict.TOO_LITTLE_DATA
    # Rounding keeps a ratio of exactly the limit from failing by a float's last bit.
    return ratio, Verdict.MET if round(ratio, 9) <= limit else Verdict.BREACHED


def summarize(served: Served, coverage: Coverage) -> DeploymentSummary:
    parts = served.views()
    views = {vantage: view_of(vantage, part) for vantage, part in parts.items()}
    counts = {vantage: view.requests for vantage, view in views.items()}
    vantage = leading(counts, {key for key, view in views.items() if view.ttft_seconds})
    with_gaps = {key for key, view in views.items() if view.token_gap_seconds}
    gaps_at = best if (best := leading(counts, with_gaps)) in with_gaps else None
    lead = views[vantage]
    if gaps_at:
        lead = lead.model_copy(
            update=views[gaps_at].model_dump(include={"tokens_per_chunk"})
            | {GAPS: views[gaps_at].token_gap_seconds}
        )
    basis: Literal["token_gap", "tpot"] = "token_gap" if gaps_at else "tpot"
    values = lead.token_gap_seconds if gaps_at else lead.tpot_seconds
    tail_ratio, verdict = judge(values, served.ratio_limit)
    ends_us = served.requests["end_unix_us"].agg(["min", "max"]).tolist() if len(served.requests) else []
    ends_us += [
        end_us for _, one in served.rollups for end_us in (one.first_end_unix_us, one.last_end_unix_us)
    ]
    width_us = _window_width_us(max(ends_us) - min(ends_us), values.count if values else 0, served.grain_us)
    return DeploymentSummary(
        **dict(lead),
        name=served.name,
        simulated=any(one.simulated for one in served.replicas),
        first_request=to_datetime(min(ends_us)),
        last_request=to_datetime(max(ends_us)),
        exact=not any(one.requests for _, one in served.rollups),
        token_gaps_at=gaps_at,
        jitter=Jitter(basis=basis, p99_over_p50=tail_ratio, limit=served.ratio_limit, verdict=verdict),
        windows=list(_windows(f"{basis}_seconds", parts[gaps_at or vantage], width_us)),
        coverage=coverage,
        views=[views[other] for other in Vantage if other in views and other is not vantage],
    )


def view_of(vantage: Vantage, served: Served) -> View:
    outcomes = served.requests["outcome"].value_counts().to_dict()
    for outcome, rollup in served.rollups:
        outcomes[outcome] = outcomes.get(outcome, 0) + rollup.requests
    failures = sum(outcomes.get(outcome, 0) for outcome in Outcome if outcome.failed)
    latencies = {name: percentiles_of(served.distribution(name)) for name in (*LATENCIES, GAPS)}
    rows, rollups = served.successes
    tokens = int(gap_tokens(rows).sum()) + sum(one.gap_tokens for one in rollups)
    return View(
        vantage=vantage,
        requests=sum(outcomes.values()),
        errors=None if outcomes.keys() <= {Outcome.FINISHED} else failures,
        tokens_per_chunk=tokens / gaps.count if (gaps := latencies[GAPS]) else None,
        **latencies,
    )


def _distribution(latency: str, rows: pd.DataFrame, rollups: Sequence[Rollup]) -> Distribution:
    singles = rows[latency].dropna() if latency == GAPS else [rows[latency].to_numpy()]
    return Distribution.of([*singles, *(getattr(rollup, latency) for rollup in rollups)])


def percentiles_of(distribution: Distribution) -> Percentiles | None:
    if not distribution.count:
        return None
    p50, p90, p95, p99 = distribution.percentiles([50, 90, 95, 99])
    return Percentiles(count=distribution.count, p50=p50, p90=p90, p95=p95, p99=p99)


def _window_width_us(span_us: int, values: int, grain_us: int) -> int:
    needed_us = max(grain_us, span_us / _MAX_WINDOWS, span_us * min(_VALUES_PER_WINDOW / max(values, 1), 1))
    return next((width for width in _WIDTHS_US if width >= needed_us), _WIDTHS_US[-1])


def _windows(latency: str, served: Served, width_us: int) -> Iterator[JitterWindow]:
    rows, rollups = served.successes
    row_starts_us = rows["end_unix_us"].to_numpy() // width_us * width_us
    rollups_at: dict[int, list[Rollup]] = {}
    for rollup in rollups:
        rollups_at.setdefault(floor_to(rollup.start_unix_us, width_us), []).append(rollup)
    for start_us in sorted({*np.unique(row_starts_us).tolist(), *rollups_at}):
        values = percentiles_of(
            _distribution(latency, rows[row_starts_us == start_us], rollups_at.get(start_us, []))
        )
        tail_ratio, verdict = judge(values, served.ratio_limit)
        yield JitterWindow(
            start=to_datetime(start_us),
            end=to_datetime(start_us + width_us),
            count=values.count if values else 0,
            p50=values.p50 if values else None,
            p99=values.p99 if values else None,
            p99_over_p50=tail_ratio,
            verdict=verdict,
        )

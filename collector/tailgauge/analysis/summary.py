"""Percentiles and the verdict on the tail ratio, overall and per window."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from tailgauge.analysis.served import Served, distribution_of
from tailgauge.model.distribution import Distribution
from tailgauge.model.objectives import MIN_VALUES_TO_JUDGE
from tailgauge.model.requests import GAPS, LATENCIES, Outcome, Vantage, Viewpoint
from tailgauge.model.rollups import Rollup
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import Coverage, DeploymentSummary, Jitter, JitterWindow, Percentiles, View
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, floor_to, to_datetime
from tailgauge.model.views import MOST_GAPS

_WIDTHS_US = (
    *(minutes * MINUTE_US for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR_US for hours in (1, 2, 3, 6, 12)),
    *(days * DAY_US for days in (1, 7, 28, 364)),
)
_MAX_WINDOWS = 120
_VALUES_PER_WINDOW = 1.3 * MIN_VALUES_TO_JUDGE  # So that most windows can be judged although traffic varies.


def judge(values: Percentiles | None, limit: float) -> tuple[float | None, Verdict]:
    if not values or not values.p50:
        return None, Verdict.TOO_LITTLE_DATA
    ratio = values.p99 / values.p50
    if values.count < MIN_VALUES_TO_JUDGE:
        return ratio, Verdict.TOO_LITTLE_DATA
    # Rounding keeps a ratio of exactly the limit from failing by a float's last bit.
    return ratio, Verdict.MET if round(ratio, 9) <= limit else Verdict.BREACHED


def summarize(served: Served, coverage: Coverage) -> DeploymentSummary:
    (viewpoint, part), (gaps_from, gap_part) = served.led_by("ttft_seconds"), served.led_by(GAPS)
    lead = view_of(viewpoint, part)
    if gaps_from != viewpoint:
        gaps = view_of(gaps_from, gap_part)
        lead.token_gap_seconds, lead.tokens_per_chunk = gaps.token_gap_seconds, gaps.tokens_per_chunk
    # Some replicas' gaps do not speak for all. Outside an engine, only an unstreamed reply has none.
    is_whole = gaps_from.vantage is not Vantage.ENGINE or gap_part.reach(GAPS).figure_ratio >= MOST_GAPS
    on_gaps = bool(lead.token_gap_seconds) and is_whole
    basis: Literal["token_gap", "tpot"] = "token_gap" if on_gaps else "tpot"
    values = lead.token_gap_seconds if on_gaps else lead.tpot_seconds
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
        token_gaps_at=gaps_from.vantage if lead.token_gap_seconds else None,
        jitter=Jitter(basis=basis, p99_over_p50=tail_ratio, limit=served.ratio_limit, verdict=verdict),
        windows=list(_windows(f"{basis}_seconds", gap_part if on_gaps else part, width_us)),
        coverage=coverage,
        views=[view_of(other, own) for other, own in served.views.items() if other != viewpoint],
    )


def view_of(viewpoint: Viewpoint, served: Served) -> View:
    outcomes = served.requests["outcome"].value_counts().to_dict()
    for outcome, rollup in served.rollups:
        outcomes[outcome] = outcomes.get(outcome, 0) + rollup.requests
    failures = sum(outcomes.get(outcome, 0) for outcome in Outcome if outcome.failed)
    latencies = {
        name: percentiles_of(distribution_of(name, *served.successes)) for name in (*LATENCIES, GAPS)
    }
    return View(
        vantage=viewpoint.vantage,
        source=viewpoint.source or None,
        requests=sum(outcomes.values()),
        errors=None if outcomes.keys() <= {Outcome.FINISHED} else failures,
        tokens_per_chunk=served.gap_tokens / gaps.count if (gaps := latencies[GAPS]) else None,
        **latencies,
    )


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
            distribution_of(latency, rows[row_starts_us == start_us], rollups_at.get(start_us, []))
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

"""Percentiles and the verdict on the tail ratio, overall and per window."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Literal

from tailgauge.analysis.served import Served, distribution_of
from tailgauge.model.distribution import Distribution, percentiles_of_each
from tailgauge.model.objectives import MIN_VALUES_TO_JUDGE
from tailgauge.model.requests import GAPS, LATENCIES, Outcome, Vantage, Viewpoint
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import Coverage, DeploymentSummary, Jitter, JitterWindow, Percentiles, View
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, to_datetime
from tailgauge.model.views import MOST_GAPS

MAX_WINDOWS = 120

_WIDTHS_US = (
    *(minutes * MINUTE_US for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR_US for hours in (1, 2, 3, 6, 12)),
    *(days * DAY_US for days in (1, 7, 28, 364)),
)
_VALUES_PER_WINDOW = 1.3 * MIN_VALUES_TO_JUDGE  # So that most windows can be judged although traffic varies.


def judge(values: Percentiles | None, limit: float) -> tuple[float | None, Verdict]:
    if not values or not values.p50:
        return None, Verdict.TOO_LITTLE_DATA
    ratio = values.p99 / values.p50
    if values.count < MIN_VALUES_TO_JUDGE:
        return ratio, Verdict.TOO_LITTLE_DATA
    # Rounding keeps a ratio of exactly the limit from failing by a float's last bit.
    return ratio, Verdict.MET if round(ratio, 9) <= limit else Verdict.BREACHED


def summarize(served: Served, coverage: Coverage, max_windows: int = MAX_WINDOWS) -> DeploymentSummary:
    (viewpoint, part), (gaps_from, gap_part) = served.led_by("ttft_seconds"), served.led_by(GAPS)
    lead = view_of(viewpoint, part)
    if gaps_from != viewpoint:
        gaps = view_of(gaps_from, gap_part)
        lead.token_gap_seconds, lead.tokens_per_chunk = gaps.token_gap_seconds, gaps.tokens_per_chunk
    # Some replicas' gaps do not speak for all. Outside an engine, only an unstreamed reply has none.
    on_gaps = bool(lead.token_gap_seconds) and (
        gaps_from.vantage is not Vantage.ENGINE or gap_part.reach(GAPS).figure_ratio >= MOST_GAPS
    )
    basis: Literal["token_gap", "tpot"] = "token_gap" if on_gaps else "tpot"
    values = lead.token_gap_seconds if on_gaps else lead.tpot_seconds
    tail_ratio, verdict = judge(values, served.ratio_limit)
    width_us = judging_width_us(served, values.count if values else 0, max_windows)
    return DeploymentSummary(
        **dict(lead),
        name=served.name,
        simulated=any(one.simulated for one in served.replicas),
        first_request=to_datetime(served.ends.start_us),
        last_request=to_datetime(served.ends.end_us),
        exact=not any(one.requests for _, one in served.rollups),
        token_gaps_at=gaps_from.vantage if lead.token_gap_seconds else None,
        jitter=Jitter(basis=basis, p99_over_p50=tail_ratio, limit=served.ratio_limit, verdict=verdict),
        windows=list(windows_of(f"{basis}_seconds", gap_part if on_gaps else part, width_us)),
        coverage=coverage,
        set_aside=served.set_aside(["ttft_seconds", GAPS]),
        views=[view_of(other, own) for other, own in served.views.items() if other != viewpoint],
    )


def view_of(viewpoint: Viewpoint, served: Served) -> View:
    outcomes = Counter(served.requests["outcome"].to_numpy())
    for outcome, rollup in served.rollups:
        outcomes[outcome] += rollup.requests
    failures = sum(outcomes[outcome] for outcome in Outcome if outcome.failed)
    distributions = {name: distribution_of(name, *served.successes) for name in (*LATENCIES, GAPS)}
    latencies = dict(zip(distributions, all_percentiles(distributions.values()), strict=True))
    return View(
        vantage=viewpoint.vantage,
        source=viewpoint.source or None,
        requests=sum(outcomes.values()),
        errors=None if outcomes.keys() <= {Outcome.FINISHED} else failures,
        tokens_per_chunk=served.gap_tokens / gaps.count if (gaps := latencies[GAPS]) else None,
        **latencies,
    )


def percentiles_of(distribution: Distribution) -> Percentiles | None:
    return all_percentiles([distribution])[0]


def all_percentiles(distributions: Collection[Distribution]) -> list[Percentiles | None]:
    filled = [one for one in distributions if len(one.values)]
    rows = zip(filled, percentiles_of_each(filled, [50, 90, 95, 99]).tolist(), strict=True)
    found = (
        Percentiles(count=one.count, p50=p50, p90=p90, p95=p95, p99=p99) for one, (p50, p90, p95, p99) in rows
    )
    return [next(found) if len(one.values) else None for one in distributions]


def judging_width_us(served: Served, values: int, max_windows: int) -> int:
    share = max(1 / max_windows, min(_VALUES_PER_WINDOW / max(values, 1), 1))
    return window_width_us(served.ends.length_us * share, served.grain_us)


def window_width_us(needed_us: float, grain_us: int) -> int:
    """A round length that is made of whole grains."""
    fitting = [width_us for width_us in _WIDTHS_US if width_us % grain_us == 0]
    return next((width_us for width_us in fitting if width_us >= needed_us), fitting[-1])


def windows_of(latency: str, served: Served, width_us: int) -> Iterator[JitterWindow]:
    windows = served.by_window(latency, width_us)
    for start_us, values in zip(windows, all_percentiles(windows.values()), strict=True):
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

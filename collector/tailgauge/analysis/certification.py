"""From what a sweep measured to each level's figures and verdict."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pandas as pd

from tailgauge.analysis.client_health import client_health
from tailgauge.analysis.level_standings import level_standings
from tailgauge.model.arrays import Floats
from tailgauge.model.certificates import Level, Load, Measurement
from tailgauge.model.distribution import Distribution
from tailgauge.model.objectives import Latency, Objective
from tailgauge.model.requests import Requests, successful
from tailgauge.model.standings import Standing, Verdict
from tailgauge.model.summary import Percentiles
from tailgauge.model.units import counted

_LENGTH_SLACK_RATIO = 0.05
_MOST_CACHED_RATIO = 0.1
_TEMPLATE_TOKENS = 100  # A chat template is cached, whatever the prompt.
_BUSY_CPU_RATIO = 0.9
_MERGED_TOKENS_PER_CHUNK = 1.1


def judge_level(
    name: str,
    load: Load,
    measured: Measurement,
    requests: Requests,
    objectives: Sequence[Objective],
    tolerance_seconds: float,
) -> Level:
    client = client_health(measured, tolerance_seconds)
    standings = level_standings(objectives, load, measured, requests, client)
    served, rows = [call for call in measured.calls if not call.error], successful(requests.frame)
    streamed = [call for call in served if call.ttft_seconds is not None]
    with_counts = [call for call in streamed if call.output_tokens]
    tokens_per_chunk = _quotient(
        sum(call.output_tokens or 0 for call in with_counts),
        sum(len(call.gaps_seconds) + 1 for call in with_counts),
    )
    chunks = sum(len(call.gaps_seconds) + 1 for call in streamed)
    chunks_per_second = measured.chunks_per_second
    rate = _product(chunks_per_second, _quotient(len(served), chunks))
    tokens_per_second = _product(chunks_per_second, tokens_per_chunk)
    if measured.calls and not served:
        rate = tokens_per_second = 0.0
    deciders = {one.objective for one in deciding(standings)}
    good_ratio = _good_ratio(rows, [one for one in objectives if one.name in deciders], load)
    level = Level(
        name=name,
        load=load,
        seconds=measured.seconds,
        requests=len(measured.calls),
        errors=dict(Counter(call.error for call in measured.calls if call.error).most_common()),
        unfinished=measured.unfinished,
        cut_off=measured.cut_off,
        ttft_seconds=_percentiles(rows["ttft_seconds"].to_numpy()),
        token_gap_seconds=_percentiles(np.fromiter(chain(*(call.gaps_seconds for call in served)), float)),
        tpot_seconds=_percentiles(rows["tpot_seconds"].to_numpy()),
        e2e_seconds=_percentiles(rows["e2e_seconds"].to_numpy()),
        mean_prompt_tokens=_mean(call.prompt_tokens for call in served),
        mean_output_tokens=_mean(call.output_tokens for call in served),
        tokens_per_chunk=tokens_per_chunk,
        requests_per_second=rate,
        output_tokens_per_second=tokens_per_second,
        goodput_per_second=_product(rate, good_ratio),
        client=client,
        verdict=overall(one.verdict for one in deciding(standings)),
        reason="",
        standings=standings,
        warnings=[],
        calls=list(measured.calls),
    )
    level.reason, level.warnings = _reason(level), list(_warnings(level))
    return level


def deciding(standings: Sequence[Standing]) -> Sequence[Standing]:
    """As in a report: the contractual ones, if there are any."""
    return [one for one in standings if one.contractual] or standings


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    if found == {Verdict.MET}:
        return Verdict.MET
    return Verdict.BREACHED if Verdict.BREACHED in found else Verdict.TOO_LITTLE_DATA


def _good_ratio(served: pd.DataFrame, objectives: Sequence[Objective], load: Load) -> float | None:
    """The share of successful requests within every limit that is set on single requests."""
    good = np.ones(len(served), bool)
    lengths = np.full(len(served), load.prompt_tokens) if load.prompt_tokens else served["prompt_tokens"]
    for one in (one for one in objectives if one.is_tallied):
        is_exempt = (lengths < one.prompt_tokens_from) | (lengths >= (one.prompt_tokens_below or np.inf))
        for metric, limit_seconds in one.limits_seconds.items():
            values = served[metric.column]
            if metric is Latency.TPOT:  # One token has no gap to wait through.
                values = values.mask(served["output_tokens"] <= 1, 0)
            if len(values) and values.isna().all():
                return None
            good &= np.asarray(is_exempt | (values <= limit_seconds))
    return float(good.mean()) if len(good) else 0.0


def _reason(level: Level) -> str:
    if not level.requests:
        return (
            "The run was ended before a measured request finished."
            if level.cut_off
            else ("No request was measured within the level's time.")
        )
    if level.verdict is Verdict.MET:
        return f"Met: {', '.join(one.objective for one in deciding(level.standings))}."
    alike = [one for one in deciding(level.standings) if one.verdict is level.verdict]
    return " ".join(f"{one.objective}: {one.reason}" for one in alike) or "No objective applies."


def _warnings(level: Level) -> Iterator[str]:
    client, load = level.client, level.load
    if client.problem:
        yield f"{client.problem} Give it a core of its own, lower the load, or raise --tolerance."
    elif (client.cpu_ratio or 0) > _BUSY_CPU_RATIO:
        yield f"The client used {client.cpu_ratio:.0%} of a core, and may not keep up with more."
    if level.cut_off:
        left_out = counted(level.unfinished, "unfinished request")
        yield f"The run was ended during this level. Without {left_out}, its figures may look too good."
    achieved, asked = level.mean_output_tokens, load.output_tokens
    if achieved is None and level.requests > level.failures:
        yield "The server counts no output tokens, so TPOT and tokens a second are unknown."
    if achieved is not None and asked and achieved < asked * (1 - _LENGTH_SLACK_RATIO):
        yield f"Replies had {achieved:,.0f} tokens on average, not {asked:,}: a lighter load than asked."
    achieved, asked = level.mean_prompt_tokens, load.prompt_tokens
    if achieved and asked and abs(achieved / asked - 1) > _LENGTH_SLACK_RATIO:
        yield f"Prompts had {achieved:,.0f} tokens on average, not {asked:,}."
    cached = _mean(call.cached_tokens for call in level.calls)
    if cached and achieved and cached > _TEMPLATE_TOKENS + achieved * _MOST_CACHED_RATIO:
        yield f"{cached / achieved:.0%} of the prompt tokens came from the server's cache."
    if (level.tokens_per_chunk or 0) > _MERGED_TOKENS_PER_CHUNK:
        yield f"A chunk held {level.tokens_per_chunk:.2f} tokens on average, and gaps are between chunks."


def _percentiles(seconds: Floats) -> Percentiles | None:
    if not (values := Distribution.exact(seconds)).count:
        return None
    p50, p90, p95, p99 = values.percentiles([50, 90, 95, 99])
    return Percentiles(count=values.count, p50=p50, p90=p90, p95=p95, p99=p99)


def _mean(counts: Iterable[int | None]) -> float | None:
    known = [count for count in counts if count is not None]
    return _quotient(sum(known), len(known))


def _quotient(dividend: float, divisor: float) -> float | None:
    return dividend / divisor if divisor else None


def _product(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else one * other

"""What latency goes with: the prompt's length, the load, and the hour of the week."""

import calendar
from collections.abc import Mapping, Sequence
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from tailgauge.analysis.served import Served
from tailgauge.analysis.summary import all_percentiles, percentiles_of
from tailgauge.model.calendars import local
from tailgauge.model.distribution import Distribution
from tailgauge.model.incidents import Finding
from tailgauge.model.objectives import MIN_VALUES_TO_JUDGE, Latency
from tailgauge.model.pages.deployment import AtConcurrency, PromptBand, WeekHour
from tailgauge.model.requests import PROMPT_BAND_EDGES_TOKENS
from tailgauge.model.times import HOUR_US
from tailgauge.model.units import counted, format_seconds
from tailgauge.model.windows import WINDOW_US

_MOST_LEVELS = 16
_LEAST_WINDOWS = 5
_LEAST_HOURS = 6


def _tokens(edge: int) -> str:
    return f"{edge // 1024}k" if edge >= 1024 else str(edge)


_BAND_LABELS: dict[int | None, str] = {
    low: f"{_tokens(low)} to {_tokens(high)}" for low, high in pairwise(PROMPT_BAND_EDGES_TOKENS)
} | {PROMPT_BAND_EDGES_TOKENS[-1]: f"{_tokens(PROMPT_BAND_EDGES_TOKENS[-1])} or more", None: "unknown"}


def by_prompt(histograms: Mapping[int | None, bytes]) -> tuple[list[PromptBand], str]:
    found = [
        PromptBand(label=label, ttft_seconds=values)
        for edge, label in _BAND_LABELS.items()
        if (values := percentiles_of(Distribution.from_histogram(histograms.get(edge, b""))))
    ]
    known = [one for one in found if one.label != _BAND_LABELS[None]]
    if len(known) < 2:
        why = "All prompts fall in one band of length." if known else "No request gives its prompt's length."
        return found, why if found else "No request has a TTFT."
    first, last = (f"{format_seconds(one.ttft_seconds.p50)} for {one.label}" for one in (known[0], known[-1]))
    return found, f"The median TTFT is {first} prompt tokens, and {last}."


def by_concurrency(
    windows: pd.DataFrame, findings: Mapping[int, Sequence[Finding]], is_sample: bool
) -> tuple[list[AtConcurrency], str]:
    """A neighbor swells the batch too, so its windows would make load look like the cause."""
    starts_us, replica_ids = windows["start_unix_us"].to_numpy(), windows["replica_id"].to_numpy()
    disturbed = np.zeros(len(windows), bool)
    for replica_id, own in findings.items():
        for seen in (one.seen for one in own if not one.incident.cause.follows_traffic):
            disturbed |= (
                (replica_ids == replica_id)
                & (starts_us > seen.start_us - WINDOW_US)
                & (starts_us < seen.end_us)
            )
    windows = windows[~disturbed]
    busy = windows[(windows["decoded_tokens"] > 0) & (windows["batch_size"] > 0)].dropna(
        subset="observed_tpot_seconds"
    )
    if busy.empty:
        return [], "No undisturbed request in this range has been analysed."
    sizes, observed, expected = (
        busy[name].to_numpy() for name in ("batch_size", "observed_tpot_seconds", "expected_tpot_seconds")
    )
    width = int(np.ceil(sizes.max() / _MOST_LEVELS))
    levels, found = np.maximum(np.round(sizes / width) * width, 1).astype(int), []
    for level in np.unique(levels).tolist():
        tpots, judged = observed[levels == level], expected[(levels == level) & (expected > 0)]
        found.append(
            AtConcurrency(
                requests=level,
                windows=len(tpots),
                p50_seconds=np.median(tpots),
                slowest_seconds=tpots.max(),
                expected_seconds=np.median(judged) if len(judged) else None,
            )
        )
    basis = f"From {'a sample of ' * is_sample}{counted(len(busy), 'window')} of 5 s"
    basis += ", without those in incidents that load does not explain." if disturbed.any() else "."
    if len(usual := [one for one in found if one.windows >= _LEAST_WINDOWS]) < 2:
        return found, f"The load has hardly varied. {basis}"
    low, high = usual[0], usual[-1]
    return found, (
        f"The median TPOT is {format_seconds(low.p50_seconds)} with {counted(low.requests, 'request')}"
        f" at once, and {format_seconds(high.p50_seconds)} with {high.requests:,}. {basis}"
    )


def week_hours(served: Served, metric: Latency, zone: ZoneInfo) -> list[WeekHour]:
    parts: dict[tuple[int, int], list[Distribution]] = {}
    for start_us, distribution in served.by_window(metric.column, HOUR_US).items():
        start = local(start_us, zone)
        parts.setdefault((start.weekday(), start.hour), []).append(distribution)
    hours = {key: Distribution.merged(parts[key]) for key in sorted(parts)}
    return [
        WeekHour(weekday=weekday, hour=hour, seconds=values, judged=values.count >= MIN_VALUES_TO_JUDGE)
        for (weekday, hour), values in zip(hours, all_percentiles(hours.values()), strict=True)
        if values
    ]


def week_finding(hours: Sequence[WeekHour], metric: Latency) -> str:
    if len(judged := [one for one in hours if one.judged]) < _LEAST_HOURS:
        return "Too few hours have enough requests to show a pattern."
    worst = max(judged, key=lambda one: one.seconds.p99)
    usual_seconds = float(np.median([one.seconds.p99 for one in judged]))
    return (
        f"P99 of {metric.label} is highest on {calendar.day_name[worst.weekday]} from {worst.hour:02}:00, at"
        f" {format_seconds(worst.seconds.p99)}. In the median hour it is {format_seconds(usual_seconds)}."
    )

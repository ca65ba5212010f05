"""Causes in the replica's own traffic, and its cold start."""

import numpy as np

from tailgauge.analysis.causes.suspect import Evidence
from tailgauge.analysis.demand import Strain
from tailgauge.analysis.periods import Period
from tailgauge.analysis.runs import marked
from tailgauge.analysis.watch import Signal, measurement
from tailgauge.model.causes import Cause, Responsible
from tailgauge.model.times import SECOND_US
from tailgauge.model.units import format_amount
from tailgauge.model.windows import WINDOW_SECONDS

_PREEMPTING_SHARE = 0.25
_LONGER = 1.5
_FULLER = 1.1
_FLOODED = 2
_MIN_ARRIVALS = 3
_FIRST_TRAFFIC_WINDOWS = 6
_LONGEST_COLD_SECONDS = 300
_MISSING_MORE = 0.15


def is_preempting(period: Period) -> bool:
    preemptions = period.demand.preemptions
    often = np.mean(preemptions.values[period.run] > preemptions.normal) >= _PREEMPTING_SHARE
    return bool(often and preemptions.rose(period.run))


def is_missing_the_cache(period: Period) -> bool:
    misses = period.demand.misses
    return misses.mean(period.windows) >= misses.normal + _MISSING_MORE


def own_cause(period: Period) -> Evidence | None:
    """The most specific change in its traffic, if there was one."""
    demand, windows = period.demand, period.windows
    arrivals = marked([period.since_arrivals], len(windows))

    def evidence(cause: Cause, clause: str, step: str, *signals: Signal) -> Evidence:
        shown = dict.fromkeys(signal.what for signal in signals)
        rest = [one for one in (demand.requests, demand.batch, demand.waiting) if one.what not in shown]
        figures = [figure for signal in (*signals, *rest) for figure in signal.measured(windows)]
        return Evidence(cause, f"because {clause}", step, figures, Responsible.US)

    if is_preempting(period):
        return evidence(
            Cause.KV_CACHE_PRESSURE,
            f"its KV cache was full, and requests were preempted at {demand.preemptions.worded(windows)}",
            "Add replicas, give the KV cache more memory, or lower the limit on running requests.",
            demand.preemptions,
            demand.kv_cache,
        )
    misses_rose = is_missing_the_cache(period)
    counted = demand.requests.mean(windows) * windows.sum() * WINDOW_SECONDS >= _MIN_ARRIVALS
    # Until spans arrive, or where few do, prompt tokens per token produced stand in for the length.
    tokens, per = (demand.prompt_tokens, demand.requests) if counted else (demand.prefilled, demand.produced)
    longer = _times_usual(tokens, period) / max(_times_usual(per, period), 1e-9)
    if longer >= max(_LONGER, _times_usual(per, period)) and (counted or not misses_rose) and period.busier:
        return evidence(
            Cause.LONG_PREFILL,
            f"prompts were {longer:.1f} times as long as usual, and computing them held up the batch",
            "Send long prompts to replicas of their own, or lower the engine's budget of tokens per step.",
            demand.prompt_tokens,
            demand.prefilled,
        )
    busiest = max(
        (*demand.arriving, demand.produced), key=lambda one: np.nan_to_num(_times_usual(one, period))
    )
    if misses_rose and demand.misses.rose(period.run) and not _times_usual(busiest, period) >= _LONGER:
        return evidence(
            Cause.CACHE_MISSES,
            f"{demand.misses.worded(windows, ' of prompt tokens missed the prefix cache')}",
            "Look for a change in prompt templates or in routing that broke the reuse of prefixes.",
            demand.misses,
            demand.prefilled,
        )
    batch, usual_batch = demand.batch.mean(windows), demand.batch.normal
    crowded = batch >= max(_FULLER * usual_batch, usual_batch + 0.5) or demand.waiting.mean(windows) >= 1
    # Requests that all come at once are over too soon to show as a rate.
    flooded = batch >= _FLOODED * usual_batch and not period.is_slow
    if not (flooded or (period.busier and (crowded or (period.is_far_above_usual and batch >= 2)))):
        return None
    if demand.requests.rose(period.since_arrivals):
        busiest = demand.requests
    rate = max(busiest.mean(windows), busiest.mean(arrivals))
    usually = format_amount(busiest.normal, busiest.unit)
    more = f"{busiest.what.lower()} at {format_amount(rate, busiest.unit)} (usually {usually}), and "
    return evidence(
        Cause.OWN_LOAD,
        f"of its own load: {more if rate >= _FULLER * busiest.normal else ''}"
        f"{demand.batch.worded(windows, ' requests decoding at once')}",
        "Add replicas, or limit the traffic that this one is sent.",
        busiest,
    )


def _times_usual(strain: Strain, period: Period) -> float:
    return strain.mean(period.windows) / strain.normal if strain.normal > 0 else np.nan


def cold_start(period: Period) -> Evidence | None:
    case, run = period.case, period.run
    started_us = case.stretch.started_unix_us
    if started_us is None or run.start > int(case.busy.argmax()) + _FIRST_TRAFFIC_WINDOWS:
        return None
    if (run.stop - run.start) * WINDOW_SECONDS > _LONGEST_COLD_SECONDS:
        return None
    age_seconds = max(case.grid.unix_us(run.start) - started_us, 0) / SECOND_US
    return Evidence(
        Cause.COLD_START,
        "while a new engine process warmed up",
        "Warm the engine up before it takes traffic, and check why it started if you did not expect that.",
        measurement("Age of the engine's process when this began", age_seconds, np.nan, "seconds"),
        Responsible.US,
    )

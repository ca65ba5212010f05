"""The rows of the diagnosis benchmark in which an engine's metrics are all there is, and no span comes.

At 1 s the agent reads them, and the node too. At longer intervals a Prometheus with exporters does.
The question is whether a fault is told from the replica's own load, since few causes can be named from that.
The simulated engine counts its steps, as vLLM does. One that does not fares worse in bursty traffic.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scoring import IncidentMatcher, Tally, read_telemetry

from tailgauge.analysis.recording import analyze_recording
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.simulator.runner import Scenario
from tailgauge.simulator.scenarios import lasting_scenario, quiet_scenario
from tailgauge.simulator.spec import NodeSpec, ScrapeSpec

AGENT_INTERVAL_SECONDS = 1
TARGET_INTERVAL_SECONDS = 15  # The rows of this interval are held to the target.
MIN_PRECISION_AND_RECALL = 0.95
MIN_SLOWDOWN = 1.3  # Of a fault, and of the TPOT or TTFT under added load. A milder one need not be found.
QUIET = "quiet"

# For each interval, and each kind of arrivals.
INCIDENTS_BY_INTERVAL_SECONDS = {1: 8, 15: 32, 30: 8, 60: 8}
QUIET_HOURS_BY_INTERVAL_SECONDS = {1: 1, 15: 4, 30: 1, 60: 1}
# Seeds cycle through these. Half are faults, and half are the replica's own load.
_CAUSES = (
    *("gpu_neighbor", "own_load", "cpu_neighbor", "own_load", "unexplained", "long_prefill"),
    *("gpu_throttling", "own_load", "cpu_neighbor", "cache_misses", "gpu_neighbor", "own_load"),
    *("cpu_quota", "kv_cache_pressure", "unexplained", "own_load"),
)
_LEGEND = f"""\
precision      Of the faults that were reported, those that were real. Quiet hours count too.
recall         Of the real faults from {MIN_SLOWDOWN}x, those that were reported, and not as own load.
own_...        The same two, for the replica's own load.
cause          Of the incidents from {MIN_SLOWDOWN}x, those with the exact cause. Scrapes often hide it.
accusations    Neighbors that were blamed wrongly.
small_strays   Faults under {MIN_SLOWDOWN}x that were reported at a healthy time. Precision omits them.
"""
_MIN_LEAD_SECONDS = 600
_LEAD_SCRAPES = 20
_MISSED_SCRAPE_RATIO = 0.02


class MetricsCase(NamedTuple):
    """One scenario to score."""

    interval_seconds: int
    arrivals: str  # "poisson" or "bursty".
    cause: str  # Or `QUIET`.
    seed: int


class MetricsScore(NamedTuple):
    """How the analysis did on one scenario."""

    true_slowdown: float
    reported_cause: Cause | None  # The one that was reported for most of the incident's time.
    # Those that were not put down to the traffic although there was no fault, other than the reported one.
    stray_faults: list[Incident]
    wrong_accusations: int


ScoredMetricsCase = tuple[MetricsCase, MetricsScore]


class MetricsTallies(NamedTuple):
    """One row of the table. The fields are its columns, which `_LEGEND` explains."""

    precision: Tally  # Of the faults that were reported. Each large stray counts as wrong.
    recall: Tally
    own_precision: Tally  # The same two, for the replica's own load.
    own_recall: Tally
    cause: Tally
    accusations: int  # Only the wrong ones.
    small_strays: int


def list_metrics_cases(arrival_kinds: Sequence[str], first_seed: int, scale: float) -> list[MetricsCase]:
    cases = []
    for interval_seconds, count in INCIDENTS_BY_INTERVAL_SECONDS.items():
        quiet_hours = round(scale * QUIET_HOURS_BY_INTERVAL_SECONDS[interval_seconds])
        causes = [_CAUSES[number % len(_CAUSES)] for number in range(round(scale * count))]
        cases += [
            MetricsCase(interval_seconds, arrivals, cause, seed)
            for arrivals in arrival_kinds
            for seed, cause in enumerate(causes + [QUIET] * quiet_hours, first_seed)
        ]
    return cases


def draw_scenario(case: MetricsCase) -> Scenario:
    is_bursty = case.arrivals == "bursty"
    if case.cause == QUIET:
        scenario = quiet_scenario(case.seed, 3600, None, is_bursty)
    else:
        lead_seconds = max(_MIN_LEAD_SECONDS, _LEAD_SCRAPES * case.interval_seconds)
        scenario = lasting_scenario(case.seed, case.cause, lead_seconds, is_bursty)
    return replace(scenario, specs=(_remove_spans(scenario.specs[0], case),))


def _remove_spans(spec: NodeSpec, case: MetricsCase) -> NodeSpec:
    spec = replace(spec, traced=False, engine_series=True, exact_engine_rates=True, current_agent=True)
    if case.interval_seconds == AGENT_INTERVAL_SECONDS:
        return spec
    return replace(spec, prometheus=ScrapeSpec(case.interval_seconds, _MISSED_SCRAPE_RATIO))


def score_metrics_case(case: MetricsCase) -> MetricsScore:
    scenario = draw_scenario(case)
    run = scenario.run()
    incidents = analyze_recording(*read_telemetry(run), []).incidents
    is_own = case.cause != QUIET and Cause(case.cause).traits.follows_traffic
    true_slowdown = float(np.fmax(run.tpot_slowdown, run.ttft_slowdown)) if is_own else run.tpot_slowdown
    return score_incidents(scenario, incidents, true_slowdown)


def score_incidents(scenario: Scenario, incidents: Sequence[Incident], true_slowdown: float) -> MetricsScore:
    matcher = IncidentMatcher(scenario)
    seconds_by_cause: dict[Cause, float] = {}
    for incident in incidents:
        if seconds := matcher.measure_overlap_seconds(incident):
            seconds_by_cause[incident.cause] = seconds_by_cause.get(incident.cause, 0) + seconds
    reported_cause = max(seconds_by_cause, key=seconds_by_cause.__getitem__, default=None)
    has_fault = any(not Cause(fault.cause).traits.follows_traffic for fault in scenario.faults)
    stray_faults = [
        incident
        for incident in incidents
        if not incident.cause.traits.follows_traffic
        and not (
            matcher.measure_overlap_seconds(incident) and (has_fault or incident.cause is reported_cause)
        )
    ]
    wrong_accusations = len(matcher.list_wrong_accusations(incidents))
    return MetricsScore(true_slowdown, reported_cause, stray_faults, wrong_accusations)


def tally_metrics_cases(cases: Sequence[ScoredMetricsCase]) -> MetricsTallies:
    # For each incident: whether it was the replica's own load, whether it was reported so, and its score.
    outcomes = [
        (Cause(case.cause).traits.follows_traffic, reported and reported.traits.follows_traffic, case, score)
        for case, score in cases
        if case.cause != QUIET
        for reported in [score.reported_cause]
    ]
    clear = [outcome for outcome in outcomes if outcome[-1].true_slowdown >= MIN_SLOWDOWN]
    are_strays_large = [_is_large(stray) for _, score in cases for stray in score.stray_faults]
    return MetricsTallies(
        precision=Tally.from_outcomes(
            [not is_own for is_own, said_own, *_ in outcomes if said_own is False]
            + [False] * sum(are_strays_large)
        ),
        recall=Tally.from_outcomes(said_own is False for is_own, said_own, *_ in clear if not is_own),
        own_precision=Tally.from_outcomes(is_own for is_own, said_own, *_ in clear if said_own),
        own_recall=Tally.from_outcomes(said_own is True for is_own, said_own, *_ in clear if is_own),
        cause=Tally.from_outcomes(score.reported_cause == case.cause for *_, case, score in clear),
        accusations=sum(score.wrong_accusations for _, score in cases),
        small_strays=are_strays_large.count(False),
    )


def _is_large(incident: Incident) -> bool:
    """Returns whether an incident is as large as those that the target is about."""
    return incident.slowdown is None or incident.slowdown >= MIN_SLOWDOWN


def group_into_rows(cases: Sequence[ScoredMetricsCase]) -> dict[tuple[int, str], list[ScoredMetricsCase]]:
    rows: dict[tuple[int, str], list[ScoredMetricsCase]] = {}
    for case, score in cases:
        rows.setdefault((case.interval_seconds, case.arrivals), []).append((case, score))
    return rows


def _name_row(interval_seconds: int, arrivals: str) -> str:
    return f"metrics at {interval_seconds} s, {arrivals}"


def print_metrics_table(cases: Sequence[ScoredMetricsCase]) -> None:
    rows = group_into_rows(cases)
    print(
        f"{'Is it a fault, or own load?':<28}" + "".join(f"{column:>14}" for column in MetricsTallies._fields)
    )
    for key, row in rows.items():
        print(f"{_name_row(*key):<28}" + "".join(f"{tally!s:>14}" for tally in tally_metrics_cases(row)))
    print(f"\n{_LEGEND}")
    for key, row in rows.items():
        quiet_scores = [score for case, score in row if case.cause == QUIET]
        strays = [incident for score in quiet_scores for incident in score.stray_faults]
        print(
            f"In {len(quiet_scores)} quiet hours with decoys, {_name_row(*key)}:"
            f" {sum(score.wrong_accusations for score in quiet_scores)} accusations;"
            f" {len(strays)} incidents that are not own load,"
            f" {sum(map(_is_large, strays))} of them from {MIN_SLOWDOWN}x"
        )
    print()


def list_missed_metrics_targets(cases: Sequence[ScoredMetricsCase]) -> list[str]:
    missed = []
    for key, row in group_into_rows(cases).items():
        tallies = tally_metrics_cases(row)
        if tallies.accusations:
            missed.append(f"{_name_row(*key)}: {tallies.accusations} wrong accusations")
        for title, tally in (("precision", tallies.precision), ("recall", tallies.recall)):
            if key[0] == TARGET_INTERVAL_SECONDS and tally.ratio < MIN_PRECISION_AND_RECALL:
                missed.append(
                    f"{_name_row(*key)}: {title} is {tally.ratio:.3f} ({tally}),"
                    f" below {MIN_PRECISION_AND_RECALL}"
                )
    return missed

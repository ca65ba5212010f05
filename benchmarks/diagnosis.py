"""Measures how often the diagnosis is right, on simulated incidents and a quiet week.

Run it with `.venv/bin/python benchmarks/diagnosis.py`. It exits with 1 if a target is missed. Develop with
`--first-seed 0`, so that the rules are not tuned to the seeds that measure them. `--rows metrics` runs only
the rows for an engine's metrics without spans, which take under two minutes of CPU.
"""

import argparse
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from metrics_alone import (
    MetricsCase,
    list_metrics_cases,
    list_missed_metrics_targets,
    print_metrics_table,
    score_metrics_case,
)
from scipy.stats import binom
from scoring import NEIGHBOR_CAUSES, NO_INCIDENT, Score, Tally, score_scenario

from tailgauge.model.slo.objectives import TAIL_RATIO_LIMIT
from tailgauge.simulator.scenarios import (
    CAUSES,
    SHAPES,
    ArrivalTrace,
    incident_scenario,
    quiet_scenario,
    read_trace,
    shaped_scenario,
)

MIN_PRECISION = 0.99
MIN_RECALL = 0.95
MIN_RIGHT_CAUSE_RATIO = 0.95
# One row has too few incidents to hold it to a target. It fails if a row at the target would do as badly less
# often than this, so that good totals cannot hide a shape that is not diagnosed.
MAX_ROW_CHANCE = 0.01
MIN_SLOWDOWN = 1.2  # A cause's milder faults are reported in a separate line. A shape's all count.
USUAL_HBM_THRESHOLD = 0.8
HBM_THRESHOLDS = np.arange(0.3, 0.96, 0.05)
QUIET = "quiet"
METRICS = "metrics"  # Stands for all the rows of `metrics_alone.py`.


class BenchmarkCase(NamedTuple):
    """One scenario to score."""

    row: str  # A shape, a cause or `QUIET`.
    arrivals: str  # "poisson", "bursty" or "trace".
    seed: int


ScoredCase = tuple[BenchmarkCase, Score]
CaseT = TypeVar("CaseT")
ScoreT = TypeVar("ScoreT")


class RowTallies(NamedTuple):
    """One row of the table. The fields are its columns."""

    cause: Tally
    recall: Tally
    precision: Tally
    symptom: Tally
    culprit: Tally
    shares: Tally


def score_case(trace: ArrivalTrace | None, case: BenchmarkCase) -> Score:
    is_bursty = case.arrivals == "bursty"
    if case.row == QUIET:
        return score_scenario(quiet_scenario(case.seed, 3600, trace, is_bursty))
    draw_scenario = shaped_scenario if case.row in SHAPES else incident_scenario
    return score_scenario(draw_scenario(case.seed, case.row, trace, is_bursty))


def is_clear(case: BenchmarkCase, score: Score) -> bool:
    """Returns whether the fault did enough harm that it must be found."""
    return case.row in SHAPES or score.true_slowdown >= MIN_SLOWDOWN


def tally_cases(cases: Sequence[ScoredCase]) -> RowTallies:
    """Tallies the clear faults. A wrong accusation counts wherever it was made."""
    scores = [score for case, score in cases if is_clear(case, score)]
    right_count = sum(score.right_accusations for score in scores)
    wrong_count = sum(score.wrong_accusations for _, score in cases)
    return RowTallies(
        cause=Tally.from_outcomes(score.is_cause_right for score in scores),
        recall=Tally.from_outcomes(outcome for score in scores for outcome in score.are_neighbors_accused),
        precision=Tally(right_count, right_count + wrong_count),
        symptom=Tally.from_outcomes(score.is_symptom_right for score in scores),
        culprit=Tally.from_outcomes(outcome for score in scores for outcome in score.are_culprits_named),
        shares=Tally.from_outcomes(score.are_shares_right for score in scores),
    )


def tally_groups(cases: Sequence[ScoredCase], name_group: Callable[[str], str]) -> dict[str, RowTallies]:
    """Returns the tallies of each group of rows, for each kind of arrivals."""
    cases_by_group: dict[str, list[ScoredCase]] = {}
    for case, score in cases:
        cases_by_group.setdefault(f"{name_group(case.row)}, {case.arrivals}", []).append((case, score))
    return {name: tally_cases(group) for name, group in cases_by_group.items()}


def tally_rows(cases: Sequence[ScoredCase]) -> dict[str, RowTallies]:
    return tally_groups(cases, lambda row: row)


def tally_totals(cases: Sequence[ScoredCase]) -> dict[str, RowTallies]:
    return tally_groups(cases, lambda row: "all shapes" if row in SHAPES else "all causes")


def list_missed_targets(cases: Sequence[ScoredCase], quiet_scores: Sequence[Score]) -> list[str]:
    missed = []
    for name, tallies in tally_totals(cases).items():
        targets = (
            ("right cause", tallies.cause, MIN_RIGHT_CAUSE_RATIO),
            ("neighbor recall", tallies.recall, MIN_RECALL),
            ("neighbor precision", tallies.precision, MIN_PRECISION),
        )
        for title, tally, target in targets:
            if tally.ratio < target:
                missed.append(f"{name}: {title} is {tally.ratio:.3f} ({tally}), below {target}")
    for name, tallies in tally_rows(cases).items():
        if binom.cdf(*tallies.cause, MIN_RIGHT_CAUSE_RATIO) < MAX_ROW_CHANCE:
            missed.append(f"{name}: right cause is {tallies.cause}, far below {MIN_RIGHT_CAUSE_RATIO}")
    if accusation_count := sum(score.wrong_accusations for score in quiet_scores):
        missed.append(f"quiet hours: {accusation_count} accusations")
    return missed


def print_table(cases: Sequence[ScoredCase]) -> None:
    print(f"{'Right, of how many':<32}" + "".join(f"{column:>11}" for column in RowTallies._fields))
    for rows in (tally_rows(cases), tally_totals(cases)):
        for name, tallies in rows.items():
            print(f"{name:<32}" + "".join(f"{tally!s:>11}" for tally in tallies))
        print()


def measure_rule(scores: Sequence[Score], blames_neighbor: Callable[[Score], bool]) -> tuple[Tally, Tally]:
    """Returns the precision and the recall of a rule that says whether a neighbor is to blame."""
    outcomes = [
        (blames_neighbor(score), not NEIGHBOR_CAUSES.isdisjoint(score.true_causes)) for score in scores
    ]
    return (
        Tally.from_outcomes(has_neighbor for is_blamed, has_neighbor in outcomes if is_blamed),
        Tally.from_outcomes(is_blamed for is_blamed, has_neighbor in outcomes if has_neighbor),
    )


def print_comparison_with_simple_rules(cases: Sequence[ScoredCase]) -> None:
    scores = [score for case, score in cases if is_clear(case, score)]
    tallies = tally_cases(cases)

    def measure_hbm_rule(threshold: float) -> tuple[Tally, Tally]:
        return measure_rule(scores, lambda score: score.hbm_ratio > threshold)

    def compute_f1(threshold: float) -> float:
        precision, recall = measure_hbm_rule(threshold)
        return 2 * precision.right / max(precision.total + recall.total, 1)

    best_threshold = max(HBM_THRESHOLDS, key=compute_f1)
    tallies_by_rule = {
        "tailgauge": (tallies.precision, tallies.recall),
        f"P99/P50 of TPOT above {TAIL_RATIO_LIMIT}": measure_rule(
            scores, lambda score: score.tail_ratio > TAIL_RATIO_LIMIT
        ),
        f"HBM use above {USUAL_HBM_THRESHOLD:.2f}": measure_hbm_rule(USUAL_HBM_THRESHOLD),
        f"HBM use above {best_threshold:.2f}, the best in hindsight": measure_hbm_rule(best_threshold),
    }
    print(f"{'Is it a neighbor?':<52}precision  recall")
    for rule, (precision, recall) in tallies_by_rule.items():
        print(f"{rule:<52}{precision.ratio:>9.3f}{recall.ratio:>8.3f}")
    print()


def count_unrelated_causes(scores: Iterable[Score]) -> dict[str, int]:
    return dict(Counter(cause for score in scores for cause in score.unrelated_causes))


def print_other_figures(cases: Sequence[ScoredCase]) -> None:
    scores = [score for case, score in cases if is_clear(case, score)]
    mild = Tally.from_outcomes(score.is_cause_right for case, score in cases if not is_clear(case, score))
    in_interval = Tally.from_outcomes(score.is_slowdown_in_interval for score in scores)
    print(f"Right cause below {MIN_SLOWDOWN}x: {mild}")
    print(f"True slowdown inside the interval: {in_interval}")
    start_errors = [
        abs(score.start_error_seconds) for score in scores if not math.isnan(score.start_error_seconds)
    ]
    if start_errors:
        p50, p90 = np.quantile(start_errors, [0.5, 0.9])
        print(f"Error of the start: {p50:.0f} s at P50, {p90:.0f} s at P90")
    print(f"Incidents outside the faults: {count_unrelated_causes(score for _, score in cases)}")


def print_quiet_hours(quiet_cases: Sequence[ScoredCase]) -> None:
    for arrivals in dict.fromkeys(case.arrivals for case, _ in quiet_cases):
        scores = [score for case, score in quiet_cases if case.arrivals == arrivals]
        print(
            f"In {len(scores)} quiet hours with decoys, {arrivals}:"
            f" {sum(score.wrong_accusations for score in scores)} accusations;"
            f" all incidents: {count_unrelated_causes(scores)}"
        )


def print_mistakes(cases: Sequence[ScoredCase]) -> None:
    for case, score in cases:
        is_wrong = not score.is_cause_right or False in (score.is_symptom_right, score.are_shares_right)
        if not score.wrong_accusations and not (is_wrong and is_clear(case, score)):
            continue
        remarks = {
            ", with a wrong accusation": score.wrong_accusations,
            ", with the wrong symptom": score.is_symptom_right is False,
            ", with wrong shares": score.are_shares_right is False,
        }
        print(
            f"{case.row}, {case.arrivals}, seed {case.seed}:"
            f" {' and '.join(score.true_causes) or NO_INCIDENT} at {score.true_slowdown:.2f}x"
            f" found as {' and '.join(score.reported_causes) or NO_INCIDENT}"
            f"{''.join(remark for remark, applies in remarks.items() if applies)} ({' '.join(score.tags)})"
        )


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    rows = (*SHAPES, *CAUSES, QUIET, METRICS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows, metavar="ROW", help=", ".join(rows))
    parser.add_argument("--incidents", type=int, default=8, help="for each row and kind of arrivals")
    parser.add_argument("--quiet-hours", type=int, default=168, help="in all, with the arrivals in turn")
    parser.add_argument(
        "--metrics-scale", type=float, default=1, help="multiplies the cases of the rows for metrics"
    )
    parser.add_argument("--first-seed", type=int, default=800_000)
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="with 1, no process is started")
    arrivals = parser.add_mutually_exclusive_group()
    arrivals.add_argument("--arrivals", choices=("poisson", "bursty"), help="the default is both")
    arrivals.add_argument("--trace", type=Path, help="a CSV file of real arrivals to replay instead")
    options = parser.parse_args(arguments)
    if (
        options.workers < 1
        or min(options.incidents, options.quiet_hours) < 0
        or not (list_cases(options) or list_cases_of_metrics(options))
    ):
        parser.error("give at least one worker, and at least one incident or quiet hour")
    return options


def list_arrival_kinds(options: argparse.Namespace) -> list[str]:
    if options.trace:
        return ["trace"]
    return [options.arrivals] if options.arrivals else ["poisson", "bursty"]


def list_cases_of_metrics(options: argparse.Namespace) -> list[MetricsCase]:
    if METRICS not in options.rows or options.trace or not (options.incidents or options.quiet_hours):
        return []
    return list_metrics_cases(list_arrival_kinds(options), options.first_seed, options.metrics_scale)


def list_cases(options: argparse.Namespace) -> list[BenchmarkCase]:
    arrival_kinds = list_arrival_kinds(options)
    cases = [
        BenchmarkCase(row, arrivals, options.first_seed + number)
        for row in options.rows
        if row not in (QUIET, METRICS)
        for arrivals in arrival_kinds
        for number in range(options.incidents)
    ]
    if QUIET in options.rows:
        for number in range(options.quiet_hours):
            arrivals = arrival_kinds[number % len(arrival_kinds)]
            cases.append(BenchmarkCase(QUIET, arrivals, options.first_seed + number))
    return cases


def score_all(
    score: Callable[[CaseT], ScoreT], cases: Sequence[CaseT], workers: int
) -> list[tuple[CaseT, ScoreT]]:
    if workers == 1:
        return [(case, score(case)) for case in cases]
    with Pool(workers) as pool:
        return list(zip(cases, pool.map(score, cases, chunksize=1), strict=True))


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_options(arguments)
    score = partial(score_case, read_trace(options.trace) if options.trace else None)
    scored_cases = score_all(score, list_cases(options), options.workers)
    metrics_cases = score_all(score_metrics_case, list_cases_of_metrics(options), options.workers)
    incident_cases = [scored for scored in scored_cases if scored[0].row != QUIET]
    quiet_cases = [scored for scored in scored_cases if scored[0].row == QUIET]

    if scored_cases:
        print(f"Simulated: {len(incident_cases)} incidents and {len(quiet_cases)} quiet hours\n")
    if incident_cases:
        print_table(incident_cases)
        print_comparison_with_simple_rules(incident_cases)
        print_other_figures(incident_cases)
    print_quiet_hours(quiet_cases)
    print()
    print_mistakes(scored_cases)
    missed = list_missed_targets(incident_cases, [score for _, score in quiet_cases])
    if metrics_cases:
        print(f"\nSimulated without spans: {len(metrics_cases)} incidents and quiet hours\n")
        print_metrics_table(metrics_cases)
        missed += list_missed_metrics_targets(metrics_cases)
    print("\nMissed targets:" if missed else "\nEvery target is met.", *missed, sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

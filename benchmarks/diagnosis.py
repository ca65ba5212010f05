"""How often the cause is right, on simulated incidents: `.venv/bin/python benchmarks/diagnosis.py`."""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
from scoring import NOTHING, Score, Trial, score

from tailgauge.model.causes import Cause, Kind
from tailgauge.model.objectives import TAIL_RATIO_LIMIT
from tailgauge.simulator.scenarios import ArrivalTrace, incident_scenario, quiet_scenario, read_trace

LEAST_SLOWDOWN = 1.2
HBM_THRESHOLDS = np.arange(0.3, 0.96, 0.05)
NEIGHBORS = {cause.value for cause in Cause if cause.kind is Kind.NEIGHBOR}


def incident(trace: ArrivalTrace | None, seed: int) -> Score:
    scenario = incident_scenario(seed, trace=trace)
    return score(Trial.of(scenario, scenario.run()))


def quiet_hour(trace: ArrivalTrace | None, seed: int) -> Score:
    scenario = quiet_scenario(seed, 3600, trace)
    return score(Trial.of(scenario, scenario.run()))


def print_confusion(scores: Sequence[Score]) -> None:
    counts = Counter((one.cause, one.found) for one in scores)
    columns = [*Cause, NOTHING]
    print(
        f"{'truth, against found':<24}"
        + "".join(f"{number:>4}" for number in range(1, len(Cause) + 1))
        + "  none"
    )
    for number, cause in enumerate(Cause, 1):
        print(f"{number:>2} {cause:<21}" + "".join(f"{counts[cause, found] or '.':>4}" for found in columns))


def precision_and_recall(scores: Sequence[Score], accuses: Callable[[Score], bool]) -> tuple[float, float]:
    right = sum(accuses(one) for one in scores if one.cause in NEIGHBORS)
    return right / max(sum(map(accuses, scores)), 1), right / sum(one.cause in NEIGHBORS for one in scores)


def print_rules(every: Sequence[Score], scores: Sequence[Score]) -> None:
    right, wrong = sum(one.right_accusations for one in scores), sum(one.wrong_accusations for one in every)
    recall = np.mean([one.found == one.cause for one in scores if one.cause in NEIGHBORS])

    def above(threshold: float) -> tuple[float, float]:
        return precision_and_recall(scores, lambda one: one.hbm_ratio > threshold)

    best = max(
        HBM_THRESHOLDS, key=lambda threshold: np.prod(above(threshold)) / max(sum(above(threshold)), 1e-9)
    )
    rules = {
        f"tailgauge ({right} right accusations, {wrong} wrong)": (right / max(right + wrong, 1), recall),
        f"P99/P50 of TPOT above {TAIL_RATIO_LIMIT}": precision_and_recall(
            scores, lambda one: one.tail_ratio > TAIL_RATIO_LIMIT
        ),
        "HBM use above 0.80": above(0.8),
        f"HBM use above {best:.2f}, the best in hindsight": above(best),
    }
    print(f"\n{'Is it a neighbor?':<52}precision  recall")
    for name, (precision, found) in rules.items():
        print(f"{name:<52}{precision:>9.3f}{found:>8.3f}")


def print_report(every: Sequence[Score], quiet: Sequence[Score]) -> None:
    scores = [one for one in every if one.slowdown >= LEAST_SLOWDOWN]
    print(f"Simulated: {len(every)} incidents, of which {len(scores)} slowed by {LEAST_SLOWDOWN}x or more\n")
    print_confusion(scores)
    print_rules(every, scores)
    shares = {
        "Right cause": [one.found == one.cause for one in scores],
        "Culprit named, where it could be seen": [one.named for one in scores if one.named is not None],
        "True slowdown inside the interval": [
            one.interval_holds for one in scores if one.interval_holds is not None
        ],
        f"Right cause below {LEAST_SLOWDOWN}x": [
            one.found == one.cause for one in every if one not in scores
        ],
    }
    print()
    for name, flags in shares.items():
        print(f"{name}: {sum(flags)} of {len(flags)} ({sum(flags) / max(len(flags), 1):.3f})")
    errors = np.nanquantile(np.abs([one.start_error_seconds for one in scores]), [0.5, 0.9])
    print(f"Error of the start: {errors[0]:.0f} s at P50, {errors[1]:.0f} s at P90")
    print(f"Incidents outside the trouble: {dict(Counter(cause for one in every for cause in one.others))}")
    print(
        f"In {len(quiet)} quiet hours with decoys: {sum(one.wrong_accusations for one in quiet)} accusations;"
        f" all incidents: {dict(Counter(cause for one in quiet for cause in one.others))}\n"
    )
    for one in (*every, *quiet):
        if one.wrong_accusations or (one in scores and one.found != one.cause):
            accused = ", with a wrong accusation" if one.wrong_accusations else ""
            print(
                f"seed {one.seed}: {one.cause} at {one.slowdown:.2f}x found as {one.found}{accused}"
                f" ({' '.join(one.tags)})"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--incidents", type=int, default=500)
    parser.add_argument("--quiet-hours", type=int, default=24)
    parser.add_argument("--first-seed", type=int, default=100_000)
    parser.add_argument("--trace", type=Path, help="a CSV of real arrivals to replay")
    options = parser.parse_args()
    arrivals, first = options.trace and read_trace(options.trace), options.first_seed
    with Pool() as pool:
        print_report(
            pool.map(partial(incident, arrivals), range(first, first + options.incidents)),
            pool.map(partial(quiet_hour, arrivals), range(first, first + options.quiet_hours)),
        )

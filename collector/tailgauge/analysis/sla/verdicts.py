"""From counts to a verdict, with its reason."""

import math
from typing import NamedTuple

from tailgauge.model.objectives import Objective
from tailgauge.model.standings import Verdict
from tailgauge.model.units import format_attainment, format_percent

_TAIL_OF_INTERVAL = 0.025


class Judged(NamedTuple):
    verdict: Verdict
    reason: str


def allowed_bad(objective: Objective, total: int) -> float:
    return round((1 - objective.target_ratio) * total, 6)  # 1 - 0.99 is not quite 0.01.


def interval(good: int, total: int) -> tuple[float, float] | None:
    if not total:
        return None
    return _lower_bound(good, total, _TAIL_OF_INTERVAL), 1 - _lower_bound(
        total - good, total, _TAIL_OF_INTERVAL
    )


def judge_counts(objective: Objective, good: int, total: int, counted: str) -> Judged:
    bad, target = total - good, format_percent(objective.target_ratio)
    if total < objective.min_requests:
        among = f", {bad:,} of them bad" if bad else ""
        return Judged(
            Verdict.TOO_LITTLE_DATA,
            f"A verdict needs {objective.min_requests:,} {counted}, and there were {total:,}{among}.",
        )
    attained = format_attainment(good / total, objective.target_ratio)
    told = f"{attained} of {total:,} {counted} were good, against a target of {target}"
    if bad > allowed_bad(objective, total):
        return Judged(Verdict.BREACHED, f"{told}.")
    if allowed_bad(objective, total) < 1:
        needed = math.ceil(round(1 / (1 - objective.target_ratio), 6))
        return Judged(
            Verdict.TOO_LITTLE_DATA,
            f"None of {total:,} {counted} was bad, but it takes {needed:,} to show {target}.",
        )
    confidence = objective.confidence_ratio
    if confidence and _lower_bound(good, total, 1 - confidence) < objective.target_ratio:
        return Judged(
            Verdict.TOO_LITTLE_DATA, f"{told}, which is not proof at {format_percent(confidence)} confidence."
        )
    return Judged(Verdict.MET, f"{told}.")


def _lower_bound(hits: int, total: int, risk: float) -> float:
    """Clopper-Pearson."""
    from scipy.special import betaincinv  # It is slow to load, and most commands judge no objective.

    return float(betaincinv(hits, total - hits + 1, risk)) if hits else 0.0

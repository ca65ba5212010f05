"""The arithmetic of a verdict: how many bad requests a target allows, and whether the counts meet it."""

import math
from typing import NamedTuple

from tailgauge.model.slo.objectives import Objective
from tailgauge.model.slo.status import Verdict, format_attainment_or_bounds
from tailgauge.model.units import format_percent

# The probability in each tail of a 95% interval.
_INTERVAL_TAIL_PROBABILITY = 0.025


class ReasonedVerdict(NamedTuple):
    """A verdict, and the sentences that explain it to the user."""

    verdict: Verdict
    reason: str
    bounds_disagree: bool = False  # There is too little data only because some values are undecided.

    def add_reason(self, sentence: str) -> "ReasonedVerdict":
        """Returns the same verdict with another sentence at the end of its reason."""
        return self._replace(reason=f"{self.reason} {sentence}")


def compute_allowed_bad(objective: Objective, total: int) -> float:
    """Returns the error budget: how many of `total` may be bad."""
    # It is rounded because 1 - 0.99 is not exactly 0.01 as a float.
    return round((1 - objective.target_ratio) * total, 6)


def compute_binomial_interval(good: int, total: int) -> tuple[float, float] | None:
    """Returns the 95% Clopper-Pearson interval of `good` over `total`, or None if `total` is 0."""
    if not total:
        return None
    low = _compute_lower_bound(good, total, _INTERVAL_TAIL_PROBABILITY)
    high = 1 - _compute_lower_bound(total - good, total, _INTERVAL_TAIL_PROBABILITY)
    return low, high


def evaluate_counts(
    objective: Objective, good: int, total: int, counted: str, undecided: int = 0
) -> ReasonedVerdict:
    """Gives the verdict that the counts alone support. `counted` is their unit, such as "requests".

    `undecided` of the total may be good or bad. A verdict must hold either way.
    """
    bad = total - good - undecided
    target = format_percent(objective.target_ratio)
    if total < objective.min_requests:
        bad_note = f", {bad:,} of them bad" if bad else ""
        reason = f"A verdict needs {objective.min_requests:,} {counted}, and there were {total:,}{bad_note}."
        return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, reason)

    attainment = format_attainment_or_bounds(
        None, (good / total, (good + undecided) / total), objective.target_ratio
    )
    summary = f"{attainment} of {total:,} {counted} were good, against a target of {target}"
    allowed_bad = compute_allowed_bad(objective, total)
    if bad > allowed_bad:
        return ReasonedVerdict(Verdict.BREACHED, f"{summary}.")
    if bad + undecided > allowed_bad:
        return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, f"{summary}.", bounds_disagree=True)
    if allowed_bad < 1:  # For example, 500 good requests cannot show that only one in 1,000 is bad.
        needed = math.ceil(round(1 / (1 - objective.target_ratio), 6))
        reason = f"None of {total:,} {counted} was bad, but it takes {needed:,} to show {target}."
        return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, reason)
    confidence = objective.confidence_ratio
    if confidence and _compute_lower_bound(good, total, 1 - confidence) < objective.target_ratio:
        reason = f"{summary}, which is not proof at {format_percent(confidence)} confidence."
        return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, reason)
    return ReasonedVerdict(Verdict.MET, f"{summary}.")


def _compute_lower_bound(hits: int, total: int, tail_probability: float) -> float:
    """Returns the one-sided Clopper-Pearson lower bound of `hits` over `total`."""
    # SciPy is slow to import, and most commands evaluate no objective.
    from scipy.special import betaincinv

    return float(betaincinv(hits, total - hits + 1, tail_probability)) if hits else 0.0

"""Counts for an objective that came after its requests had expired, as far as their histograms tell."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from tailgauge.model.distribution import Distribution
from tailgauge.model.ledger import Audience, Cell, Counts, Tally
from tailgauge.model.objectives import Latency, Objective
from tailgauge_agent.protocol import HISTOGRAM_GROWTH

_HALF_A_BUCKET = math.sqrt(HISTOGRAM_GROWTH) * (1 + 1e-4)


def uncounted(tallies: Sequence[Tally], cells: Sequence[Cell]) -> set[Audience]:
    """Those with more requests in the roll-ups than were ever counted."""
    missing: Counter[Audience] = Counter()
    for cell in cells:
        missing[cell.audience] += cell.requests
    for tally in tallies:
        missing[tally.audience] -= sum(tally.counts)
    return set(+missing)


def estimated(
    objective: Objective,
    audiences: set[Audience],
    cells: Sequence[Cell],
    by_metric: Mapping[Latency, Sequence[Cell]],
) -> list[Tally]:
    """A request is good or slow only if that is certain. `by_metric` has each limit's histograms."""
    own: dict[tuple[Audience, Latency | None], list[Cell]] = {}
    for metric, group in [(None, cells), *by_metric.items()]:
        for cell in group:
            own.setdefault((cell.audience, metric), []).append(cell)
    tallies = []
    for audience in audiences:
        errors = sum(cell.requests for cell in own[audience, None] if cell.outcome.failed)
        successes = sum(cell.requests for cell in own[audience, None]) - errors
        good, slow, unmeasured = successes, 0, 0
        for metric, limit_seconds in objective.limits_seconds.items():
            values = Distribution.of(cell.values for cell in own[audience, metric] if not cell.outcome.failed)
            # Histograms do not say whether the requests that missed one limit are those that missed another.
            good -= successes - values.count_up_to(limit_seconds / _HALF_A_BUCKET)
            slow = max(slow, values.count - values.count_up_to(limit_seconds * _HALF_A_BUCKET))
            if len(objective.limits_seconds) == 1:
                unmeasured = successes - values.count
        good = max(good, 0)
        tallies.append(
            Tally(audience, Counts(good, slow, errors, unmeasured), successes - good - slow - unmeasured)
        )
    return tallies

"""Which requests are good. Files and the collector both count with this."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from tailgauge.model.arrays import Ints, Mask
from tailgauge.model.ledger import Audience, Counts
from tailgauge.model.objectives import EACH, Latency, Objective, ObjectiveKind
from tailgauge.model.requests import Cohort, Replica
from tailgauge.model.times import MINUTE_US

_GOOD, _SLOW, _ERROR, _UNMEASURED = range(len(Counts._fields))
# A mean is a quotient, and one of exactly the limit must not fail by a float's last bit.
_LAST_BITS = 1 + 1e-9


def audience_of(replica: Replica, cohort: Cohort) -> Audience:
    return Audience(
        replica.deployment,
        cohort.model,
        cohort.tenant,
        cohort.vantage,
        replica.simulated,
        replica.viewpoint.source,
    )


def concerns(objective: Objective, audience: Audience, band_tokens: int | None, failed: bool) -> bool:
    pairs = zip((objective.deployment, objective.model, objective.tenant), audience, strict=False)
    if any(wanted not in (None, EACH, name) for wanted, name in pairs):
        return False
    if band_tokens is None:
        # A refused request has no length, and leaving it out would flatter.
        return failed or not (objective.prompt_tokens_from or objective.prompt_tokens_below)
    return objective.prompt_tokens_from <= band_tokens < (objective.prompt_tokens_below or np.inf)


def tally_minutes(
    objectives: Iterable[Objective], replica: Replica, requests: pd.DataFrame, cohorts: Mapping[int, Cohort]
) -> Iterator[tuple[int, int, Audience, Counts]]:
    """One replica's requests, by rule, minute and audience."""
    cohort_ids, cohort_of = np.unique(requests["cohort_id"].to_numpy(), return_inverse=True)
    present = [cohorts[key] for key in cohort_ids.tolist()]
    of_cohort = [audience_of(replica, cohort) for cohort in present]
    places = {audience: place for place, audience in enumerate(dict.fromkeys(of_cohort))}
    audiences = list(places)
    minutes = requests["end_unix_us"].to_numpy() // MINUTE_US
    place_of = np.array([places[audience] for audience in of_cohort], np.int64)[cohort_of]
    keys, key_of = np.unique(minutes * len(audiences) + place_of, return_inverse=True)
    failed = np.array([cohort.outcome.failed for cohort in present], bool)[cohort_of]
    for rule_id, objective in {one.rule_id: one for one in objectives if one.is_tallied}.items():
        wanted = [
            concerns(objective, audience, cohort.prompt_band_tokens, cohort.outcome.failed)
            for audience, cohort in zip(of_cohort, present, strict=True)
        ]
        chosen = np.array(wanted, bool)[cohort_of]
        slots = key_of * len(Counts._fields) + _grades(objective, requests, failed)
        sums = np.bincount(slots[chosen], minlength=len(keys) * len(Counts._fields))
        for key, counts in zip(keys.tolist(), sums.reshape(-1, len(Counts._fields)).tolist(), strict=True):
            if any(counts):
                minute, place = divmod(key, len(audiences))
                yield rule_id, minute * MINUTE_US, audiences[place], Counts(*counts)


def _grades(objective: Objective, requests: pd.DataFrame, failed: Mask) -> Ints:
    slow, unknown = np.zeros(len(requests), bool), np.zeros(len(requests), bool)
    for metric, limit_seconds in objective.limits_seconds.items():
        values = requests[metric.column].to_numpy()
        if metric is Latency.TPOT and objective.kind is ObjectiveKind.GOODPUT:
            # One token has no gap to wait through.
            values = np.where(requests["output_tokens"].to_numpy() <= 1, np.nan_to_num(values), values)
        slow |= values > limit_seconds * _LAST_BITS
        unknown |= np.isnan(values)
    return np.select([failed, slow, unknown], [_ERROR, _SLOW, _UNMEASURED], _GOOD)

"""Compares a replica's baseline with those of its siblings, and with its baseline before a redeploy."""

from collections.abc import Sequence

import numpy as np

from tailgauge.analysis.diagnosis.baseline.curves import predict_per_unit
from tailgauge.analysis.diagnosis.baseline.history import borrow_node_levels
from tailgauge.analysis.diagnosis.baseline.learner import TRAFFIC_LEVEL_PREFIX
from tailgauge.analysis.diagnosis.detection.slowdown import WINDOWS_PER_INDEPENDENT_SAMPLE, SlowdownEstimate
from tailgauge.model.diagnosis.baselines import DECODE_CURVES, PREFILL_CURVES, Baseline, Redeploy
from tailgauge.model.diagnosis.bundles import SiblingReplica
from tailgauge.model.diagnosis.setups import summarize_changes
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US, TimeRange, to_datetime
from tailgauge_agent.shared.protocol import DEFAULT_DEPLOYMENT

# A baseline is compared only once it has learned from this much undisturbed traffic.
_MIN_CLEAN_SECONDS = 60
# Two curves are compared only if this many rows of one lie within the loads of the other. The other's range
# of loads is first widened by this factor.
_MIN_SHARED_ROWS = 15
_LOAD_RANGE_FACTOR = 1.05
# Two healthy runs of the same setup differ by a few percent, so every comparison has this standard error.
_RUN_TO_RUN_ERROR = 0.015
# A replica that is this much slower than its median sibling has been slow since it started.
_MIN_SLOWDOWN_FROM_SIBLINGS = 1.15
# If a replica shows under this share of a sibling's request rate, its traces may be sampled.
_MIN_REQUEST_RATE_RATIO = 0.7
# A redeploy is a regression if it multiplies the TPOT, or the prefill time, by more than this.
_TPOT_REGRESSION_FACTOR = 1.1
_PREFILL_REGRESSION_FACTOR = 1.25
# A new pod replaces one that ends within this time of its start. A large model takes long to load.
MAX_REPLACEMENT_US = HOUR_US
# A settled baseline is extended only every ten minutes, so its replica may be running although it lags.
_MAX_LEARNING_LAG_US = 15 * MINUTE_US


def select_comparable_siblings(replica: Replica, siblings: Sequence[SiblingReplica]) -> list[SiblingReplica]:
    """Return the other replicas of the same deployment.

    An unnamed deployment has no siblings, since its replicas could be anything.
    """
    if replica.deployment.startswith(DEFAULT_DEPLOYMENT):
        return []
    return [
        sibling
        for sibling in siblings
        if sibling.replica.is_sibling_of(replica)
        and sibling.replica != replica
        and sibling.replica.simulated == replica.simulated
    ]


def compare_baselines(
    baseline: Baseline, reference: Baseline, curve_names: Sequence[str] = DECODE_CURVES
) -> SlowdownEstimate | None:
    """Return how much slower a baseline is than the reference, at the loads that both have seen.

    This uses the first of the curves for which they have enough loads in common, and is None if there is
    none.
    """
    for name in curve_names:
        if name not in baseline.curves or name not in reference.curves:
            continue
        curve = baseline.curves[name]
        reference_curve = reference.curves[name]
        terms = curve.terms
        # The time that the reference predicts serves as the measure of load.
        reference_seconds = predict_per_unit(reference_curve, terms)
        reference_loads = predict_per_unit(reference_curve, reference_curve.terms)
        lowest_load = reference_loads.min() / _LOAD_RANGE_FACTOR
        highest_load = reference_loads.max() * _LOAD_RANGE_FACTOR
        is_shared = (reference_seconds >= lowest_load) & (reference_seconds <= highest_load)
        if is_shared.sum() < _MIN_SHARED_ROWS:
            continue
        log_ratios = np.log(predict_per_unit(curve, terms) / reference_seconds)[is_shared]
        fit_errors = [
            compared.deviation * np.sqrt(WINDOWS_PER_INDEPENDENT_SAMPLE / compared.windows)
            for compared in (curve, reference_curve)
        ]
        return SlowdownEstimate(
            value=float(np.exp(np.median(log_ratios))),
            standard_error=float(np.linalg.norm([*fit_errors, _RUN_TO_RUN_ERROR])),
            load_allowance=0.0,
        )
    return None


def borrow_sibling_baseline(
    baseline: Baseline, time_range: TimeRange, siblings: Sequence[SiblingReplica]
) -> Baseline | None:
    """Return the baseline with a sibling's curves and node levels, or None if it is better as it is.

    A replica borrows if it is still learning, or if it is clearly slower than its siblings. In the second
    case it has been slow since it started, and has learned the slowness as its baseline.
    """
    if baseline.pinned or baseline.from_reset:
        return None
    lenders = _list_possible_lenders(baseline, time_range, siblings)
    if not lenders:
        return None
    lender = (
        _choose_surest(baseline, lenders) if baseline.is_learning else _choose_if_faster(baseline, lenders)
    )
    if lender is None:
        return None
    return borrow_node_levels(baseline, lender).model_copy(update={"curves": lender.curves})


def _list_possible_lenders(
    baseline: Baseline, time_range: TimeRange, siblings: Sequence[SiblingReplica]
) -> list[Baseline]:
    """Return the baseline that each sibling used at the time, if it can stand in for this one."""
    lenders = []
    for sibling in siblings:
        begun = [candidate for candidate in sibling.baselines if candidate.since_unix_us < time_range.end_us]
        lender = max(begun, key=lambda candidate: candidate.chosen_unix_us, default=None)
        if not lender or not _is_ready_to_compare(lender) or baseline.setup.differs_from(lender.setup):
            continue
        # A sibling that is gone may have had another configuration, unless both digests are known.
        has_same_config = baseline.setup.config and lender.setup.config
        if (has_same_config or _was_serving(sibling, time_range)) and _sees_whole_load(baseline, lender):
            lenders.append(lender)
    return lenders


def _was_serving(sibling: SiblingReplica, time_range: TimeRange) -> bool:
    windows = sibling.windows
    if windows.empty:
        return False
    return bool(windows["start_unix_us"][windows["decoded_tokens"] > 0].between(*time_range).any())


def _choose_surest(baseline: Baseline, lenders: Sequence[Baseline]) -> Baseline:
    """Return the lender that has learned longest, preferring those known to have the same configuration."""
    with_same_config = [lender for lender in lenders if baseline.setup.config and lender.setup.config]
    return max(with_same_config or lenders, key=lambda lender: lender.clean_seconds)


def _choose_if_faster(baseline: Baseline, lenders: Sequence[Baseline]) -> Baseline | None:
    """Return the lender with the median speed, if it is clearly faster than the baseline.

    With the fastest instead of the median, one lucky sibling would make all the others look slow.
    """
    comparisons = []
    for lender in lenders:
        if slowdown := compare_baselines(baseline, lender):
            comparisons.append((slowdown, lender))
    if not comparisons:
        return None
    comparisons.sort(key=lambda comparison: comparison[0])
    median_slowdown, median_lender = comparisons[(len(comparisons) - 1) // 2]
    return median_lender if median_slowdown.clearly_exceeds(_MIN_SLOWDOWN_FROM_SIBLINGS) else None


def _sees_whole_load(baseline: Baseline, lender: Baseline) -> bool:
    """Whether nothing suggests that the replica's traces are sampled, which would make it look slow.

    The engine's metrics make up for sampling. Without them, its only sign is a low request rate.
    """
    if baseline.is_learning or any(name.startswith("engine") for name in baseline.curves):
        return True
    level_name = f"{TRAFFIC_LEVEL_PREFIX}requests"
    lender_rate = lender.levels.get(level_name, np.nan)
    return baseline.levels.get(level_name, np.nan) >= _MIN_REQUEST_RATE_RATIO * lender_rate


def evaluate_redeploy(
    replica: Replica, new: Baseline, history: Sequence[Baseline], siblings: Sequence[SiblingReplica]
) -> Redeploy | None:
    """Compare a new baseline with the one that it replaced.

    Return None if they cannot be compared, or if it was a mere restart that made nothing slower.
    """
    old = _find_replaced_baseline(new, history, siblings)
    if new.from_reset or not old or not _is_ready_to_compare(new):
        return None
    tpot = compare_baselines(new, old)
    if not tpot:
        return None
    prefill = compare_baselines(new, old, PREFILL_CURVES)
    is_prefill_slower = bool(prefill and prefill.clearly_exceeds(_PREFILL_REGRESSION_FACTOR))
    is_regression = tpot.clearly_exceeds(_TPOT_REGRESSION_FACTOR) or is_prefill_slower
    changes = new.setup.list_changes_from(old.setup)
    if not changes and not is_regression:
        return None
    prefill_ratio = round(prefill.value, 2) if prefill else None
    lowest_ratio, highest_ratio = tpot.interval
    return Redeploy(
        deployment=replica.deployment,
        replica=replica.label,
        at=to_datetime(new.since_unix_us),
        before=old.setup.label,
        after=new.setup.label,
        changes=changes,
        tpot_ratio=round(tpot.value, 2),
        tpot_ratio_interval=(round(lowest_ratio, 2), round(highest_ratio, 2)),
        ttft_ratio=prefill_ratio,
        regression=is_regression,
        summary=describe_comparison(changes, is_regression, tpot.value, prefill_ratio),
        simulated=replica.simulated,
    )


def describe_comparison(
    changes: Sequence[str], is_regression: bool, tpot_ratio: float, prefill_ratio: float | None
) -> str:
    """Return the sentence that says what changed, and how fast the new setup is."""
    verdict = "A regression" if is_regression else "No regression"
    event = "a restart, which may have changed its configuration"
    if changes:
        event = f"a rollout ({summarize_changes(changes)})"
    prefill_clause = f" and prefill time {prefill_ratio:.2f}×" if prefill_ratio else ""
    return (
        f"{verdict} after {event}: at the same load, TPOT is {tpot_ratio:.2f}× what it was{prefill_clause}."
    )


def _find_replaced_baseline(
    new: Baseline, history: Sequence[Baseline], siblings: Sequence[SiblingReplica]
) -> Baseline | None:
    """Return the learned baseline in use before the new one: on this replica, or else on a sibling."""

    def get_chosen_us(old: Baseline) -> int:
        return max(old.since_unix_us, old.chosen_unix_us if old.chosen_unix_us < new.since_unix_us else 0)

    earlier = [old for old in history if old.since_unix_us < new.since_unix_us and not old.is_learning]
    if earlier:
        return max(earlier, key=get_chosen_us)

    # A replica replaces nothing if it starts together with others.
    begun_before_us = new.since_unix_us - _MIN_CLEAN_SECONDS * SECOND_US
    begun = [old for sibling in siblings for old in sibling.baselines if old.since_unix_us < begun_before_us]
    earlier = [old for old in begun if old.setup.differs_from(new.setup) and not old.is_learning]
    long_before_us = new.since_unix_us - MAX_REPLACEMENT_US
    if any(
        old.since_unix_us < long_before_us < old.learned_until_unix_us
        and not old.setup.differs_from(new.setup)
        for old in begun
    ):
        # Its setup has long been serving, so it only joins the others, unless a replica made way for it.
        ended_before_us = min(
            new.since_unix_us + MAX_REPLACEMENT_US, new.learned_until_unix_us - _MAX_LEARNING_LAG_US
        )
        earlier = [old for old in earlier if long_before_us < old.learned_until_unix_us < ended_before_us]
    latest = max(earlier, key=get_chosen_us, default=None)
    if latest is None:
        return None
    # Of the replicas that ran that setup, the one that has learned longest has seen the most loads.
    with_same_setup = [old for old in earlier if not old.setup.differs_from(latest.setup)]
    return max(with_same_setup, key=lambda old: old.clean_seconds)


def _is_ready_to_compare(baseline: Baseline) -> bool:
    return not baseline.is_learning and baseline.clean_seconds >= _MIN_CLEAN_SECONDS

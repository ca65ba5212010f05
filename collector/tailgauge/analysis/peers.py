"""Baselines compared: a replica's with its siblings', and a redeploy's with the one before."""

from collections.abc import Sequence

import numpy as np

from tailgauge.analysis.curves import predict
from tailgauge.analysis.lineage import with_levels_of
from tailgauge.analysis.memory import OF_TRAFFIC
from tailgauge.analysis.slowdown import Estimate
from tailgauge.model.baselines import DECODE_CURVES, PREFILL_CURVES, Baseline, Redeploy
from tailgauge.model.bundles import Peer
from tailgauge.model.requests import Replica
from tailgauge.model.times import Range, to_datetime
from tailgauge_agent.protocol import DEFAULT_DEPLOYMENT

_MIN_ROWS = 15
_MIN_CLEAN_SECONDS = 60
_LEAST_ERROR = 0.015  # Two healthy runs of the same thing differ by a few percent.
_SLOWER_THAN_SIBLINGS = 1.15
_LIKE_RATE = 0.7
_REGRESSION = 1.1
_PREFILL_REGRESSION = 1.25


def comparable(replica: Replica, peers: Sequence[Peer]) -> list[Peer]:
    """Engines that never gave their deployment a name need have nothing in common."""
    if replica.deployment.startswith(DEFAULT_DEPLOYMENT):
        return []
    kin = (peer for peer in peers if peer.replica.is_kin_of(replica))
    return [peer for peer in kin if peer.replica != replica and peer.replica.simulated == replica.simulated]


def compare(ours: Baseline, theirs: Baseline, names: Sequence[str] = DECODE_CURVES) -> Estimate | None:
    """Our time over theirs, at the loads that both have seen."""
    for name in (name for name in names if name in ours.curves and name in theirs.curves):
        terms, their_curve = ours.curves[name].terms, theirs.curves[name]
        predicted, seen = predict(their_curve, terms), predict(their_curve, their_curve.terms)
        shared = (predicted >= seen.min() / 1.05) & (predicted <= seen.max() * 1.05)
        if shared.sum() >= _MIN_ROWS:
            logs = np.log(predict(ours.curves[name], terms) / predicted)[shared]
            errors = [
                curve.deviation * np.sqrt(2 / curve.windows) for curve in (ours.curves[name], their_curve)
            ]
            return Estimate(
                float(np.exp(np.median(logs))), float(np.linalg.norm([*errors, _LEAST_ERROR])), 0.0
            )
    return None


def with_siblings_normal(ours: Baseline, span: Range, peers: Sequence[Peer]) -> Baseline | None:
    """A sibling's baseline, if ours is missing or shows a replica that was slow from its start."""
    theirs = []
    for peer in peers:
        serving = peer.windows["start_unix_us"][peer.windows["decoded_tokens"] > 0].between(*span).any()
        begun = (one for one in peer.baselines if one.since_unix_us < span.end_us)
        latest = max(begun, key=lambda one: one.chosen_unix_us, default=None)
        if not latest or not _is_settled(latest) or ours.setup.differs_from(latest.setup):
            continue
        # One that is gone may have had another configuration, unless both are known.
        if (serving or (ours.setup.config and latest.setup.config)) and _sees_as_much(ours, latest):
            theirs.append(latest)
    if ours.pinned or ours.from_reset or not theirs:
        return None
    if ours.learning:
        alike = [one for one in theirs if ours.setup.config and one.setup.config] or theirs
        lender = max(alike, key=lambda one: one.clean_seconds)
    else:
        ratios = sorted(
            ((ratio, one) for one in theirs if (ratio := compare(ours, one))), key=lambda pair: pair[0]
        )
        # The middle one, so that one lucky sibling does not make all the others slow.
        if not ratios or not ratios[(len(ratios) - 1) // 2][0].exceeds(_SLOWER_THAN_SIBLINGS):
            return None
        lender = ratios[(len(ratios) - 1) // 2][1]
    return with_levels_of(ours, lender).model_copy(update={"curves": lender.curves})


def _sees_as_much(ours: Baseline, theirs: Baseline) -> bool:
    """A replica whose traces are sampled looks slow for its load.

    Without the engine's series, only its low rate tells.
    """
    if ours.learning or any(name.startswith("engine") for name in ours.curves):
        return True
    ours_rate, their_rate = (one.levels.get(f"{OF_TRAFFIC}requests", np.nan) for one in (ours, theirs))
    return ours_rate >= _LIKE_RATE * their_rate


def redeploy_of(
    replica: Replica, new: Baseline, own: Sequence[Baseline], peers: Sequence[Peer]
) -> Redeploy | None:
    """The comparison with what ran before: here, or else on the deployment's other replicas."""
    earlier = [one for one in own if one.since_unix_us < new.since_unix_us and not one.learning]
    if not earlier:
        others = [one for peer in peers for one in peer.baselines if one.since_unix_us < new.since_unix_us]
        # A replica that joins others of its own kind replaces nothing.
        earlier = [one for one in others if one.setup.differs_from(new.setup) and not one.learning]
        earlier = [
            one for one in earlier if one.since_unix_us + _MIN_CLEAN_SECONDS * 10**6 < new.since_unix_us
        ]
    old = max(earlier, key=_since, default=None)
    if new.from_reset or not old or not _is_settled(new) or not (tpot := compare(new, old)):
        return None
    ttft = compare(new, old, PREFILL_CURVES)
    regression = tpot.exceeds(_REGRESSION) or bool(ttft and ttft.exceeds(_PREFILL_REGRESSION))
    changed = new.setup.differs_from(old.setup)
    if not changed and not regression:
        return None
    low, high = tpot.interval()
    event = (
        f"the change to {new.setup.label}"
        if changed
        else "a restart, which may have changed its configuration"
    )
    return Redeploy(
        deployment=replica.deployment,
        replica=replica.label,
        at=to_datetime(new.since_unix_us),
        before=old.setup.label,
        after=new.setup.label,
        tpot_ratio=round(tpot.value, 2),
        tpot_ratio_interval=(round(low, 2), round(high, 2)),
        ttft_ratio=round(ttft.value, 2) if ttft else None,
        regression=regression,
        summary=f"{'A regression' if regression else 'No regression'} after {event}: at the same load,"
        f" TPOT is {tpot.value:.2f}× what it was"
        + (f" and prefill time {ttft.value:.2f}×." if ttft else "."),
        simulated=replica.simulated,
    )


def _since(baseline: Baseline) -> int:
    return baseline.since_unix_us


def _is_settled(baseline: Baseline) -> bool:
    return not baseline.learning and baseline.clean_seconds >= _MIN_CLEAN_SECONDS

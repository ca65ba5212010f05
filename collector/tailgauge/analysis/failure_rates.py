"""Whether two sides' requests fail at different rates."""

import numpy as np

from tailgauge.analysis.sla.verdicts import interval
from tailgauge.model.comparisons import BLOCKS_PER_SIDE, Evidence, Side
from tailgauge.model.summary import MAX_FAILED_RATIO


def failed_ratio(side: Side) -> float | None:
    """Returns the share of its requests that failed, or None if its source cannot show failures."""
    return None if side.errors is None or not side.requests else side.errors / side.requests


def difference_interval(a: Evidence, b: Evidence) -> tuple[float, float]:
    """Returns a 95% interval of B's share of failures less A's. Both must be known.

    It is Newcombe's interval, with each side's requests counted as fewer where its failures come in bursts.
    """
    ratios = [failed_ratio(evidence.side) or 0 for evidence in (a, b)]
    change, bursts = ratios[1] - ratios[0], [_design_effect(a), _design_effect(b)]
    low, high = _newcombe(a.side, b.side, *bursts)
    if abs(change) <= MAX_FAILED_RATIO:
        return low, high
    # One long outage looks like one chance event, and would excuse itself. So whether a side is worse
    # is judged by how much the better side's failures vary.
    better_burst = bursts[change < 0]
    like_low, like_high = _newcombe(a.side, b.side, better_burst, better_burst)
    return (max(low, like_low), high) if change > 0 else (low, min(high, like_high))


def rests_on_few_bursts(a: Evidence, b: Evidence) -> bool:
    """Whether the two would not clearly differ if each burst of failures counted as one chance event."""
    burst = max(_design_effect(a), _design_effect(b))
    low, high = _newcombe(a.side, b.side, burst, burst)
    return low <= 0 <= high


def _design_effect(evidence: Evidence) -> float:
    """Returns how many times more the failures vary from block to block than independent ones would."""
    requests, errors = np.array([(block.requests, block.errors) for block in evidence.blocks], float).T
    total, blocks = requests.sum(), np.count_nonzero(requests)
    ratio = errors.sum() / total
    if blocks < 2 or ratio in (0, 1):
        return 1
    variance = ((errors - ratio * requests) ** 2).sum() * blocks / (blocks - 1)
    # Even blocks cannot give more. A stored run may have all of its failures in one large block.
    max_effect = max(total / BLOCKS_PER_SIDE, 1)
    return float(np.clip(variance / (total * ratio * (1 - ratio)), 1, max_effect))


def _newcombe(a: Side, b: Side, a_effect: float, b_effect: float) -> tuple[float, float]:
    (a_ratio, a_below, a_above), (b_ratio, b_below, b_above) = _margins(a, a_effect), _margins(b, b_effect)
    change = b_ratio - a_ratio
    return float(change - np.hypot(b_below, a_above)), float(change + np.hypot(b_above, a_below))


def _margins(side: Side, design_effect: float) -> tuple[float, float, float]:
    """Returns the share that failed, and how far its interval reaches below and above it."""
    ratio = failed_ratio(side) or 0
    failures = max(round((side.errors or 0) / design_effect), 1) if ratio else 0
    requests = round(failures / ratio if ratio else side.requests / design_effect)
    low, high = interval(failures, requests) or (0, 1)
    return ratio, max(ratio - low, 0), max(high - ratio, 0)

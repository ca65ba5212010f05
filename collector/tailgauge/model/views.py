"""One deployment can be seen by its engines, gateways and clients. Those views are never added up."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from tailgauge.model.requests import Replica, Vantage, Viewpoint
from tailgauge_agent import protocol

MOST_GAPS = 0.9  # Of an engine's tokens. With fewer, some of its replicas record none.

_MOST = 0.8


class Depth(Enum):
    """How far a replica is diagnosed."""

    FULLY = auto()
    REFUSALS = auto()  # A view nearer to the engine knows the rest better.
    NOT = auto()


class Reach(NamedTuple):
    """What one view holds."""

    requests: int
    errors: int
    figure_ratio: float  # The share of its successes that have the figure in question.


class Choice(NamedTuple):
    """The views that a deployment's figures come from."""

    lead: Viewpoint | None  # It gives the successes. None if every view was set aside.
    failing: Viewpoint  # It gives the failures.
    set_aside: dict[Viewpoint, str]  # Why each view that would have led does not.


def choose_view(
    views: Mapping[Viewpoint, Reach], find_contradiction: Callable[[Viewpoint], str | None]
) -> Choice:
    """Picks the leading view among those that nothing contradicts. Summaries and objectives both use this."""
    candidates, reasons, lead = dict(views), {}, None
    while candidates and lead is None:
        candidate = _leading(candidates)
        if reason := find_contradiction(candidate):
            reasons[candidate] = reason
            del candidates[candidate]
        else:
            lead = candidate
    # No view may hide the failures that another saw, even one whose latencies were set aside.
    failing = max(sorted(views), key=lambda viewpoint: (views[viewpoint].errors, viewpoint == lead))
    return Choice(lead, failing, reasons)


def _leading(views: Mapping[Viewpoint, Reach]) -> Viewpoint:
    """The nearest to the user that has most of the traffic, and if possible the figure for most of that."""
    # A canary speaks only for itself. An engine's sample speaks for all.
    real = {key: one for key, one in views.items() if key.source != protocol.CANARY_SOURCE} or views
    least = _MOST * max(one.requests for one in real.values())
    full = [
        key for key, one in real.items() if one.requests >= least or (not key.source and one.figure_ratio)
    ]

    def rank(key: Viewpoint) -> tuple[object, ...]:
        grade = (views[key].figure_ratio >= _MOST, views[key].figure_ratio > 0)
        is_direct = key.source in ("", protocol.TAP_SOURCE)
        return *grade, key.vantage.nearness, is_direct, views[key].requests, key.source

    return max(full, key=rank)


def gap_coverage(requests: int, output_tokens: float, gap_tokens: float) -> float:
    """The share of the tokens whose gaps were recorded."""
    due = output_tokens - requests
    return min(gap_tokens / due, 1) if due > 0 else float(gap_tokens > 0)


def depth_of(replica: Replica, fleet: Iterable[Replica]) -> Depth:
    def distance(one: Replica) -> tuple[int, bool, str]:
        source = one.viewpoint.source
        return one.vantage.nearness, source not in ("", protocol.TAP_SOURCE), source

    if not replica.is_diagnosed:
        return Depth.NOT
    if replica.viewpoint == Viewpoint(Vantage.ENGINE):
        return Depth.FULLY
    kin = (one for one in fleet if one.deployment == replica.deployment and one.is_diagnosed)
    return Depth.REFUSALS if any(distance(one) < distance(replica) for one in kin) else Depth.FULLY

"""One deployment can be seen from its engines, a gateway and its clients. Those views are never pooled."""

from collections.abc import Container, Iterable, Mapping
from enum import Enum, auto

from tailgauge.model.requests import Replica, Vantage

_MOST_OF_THE_TRAFFIC = 0.8


class Depth(Enum):
    """How far a replica is diagnosed."""

    FULLY = auto()
    REFUSALS = auto()  # A view nearer to the engine knows the rest better.
    NOT = auto()


def leading(requests: Mapping[Vantage, int], able: Container[Vantage]) -> Vantage:
    """The nearest to the user that has most of the traffic, and if possible is `able` to give the figure."""
    least = _MOST_OF_THE_TRAFFIC * max(requests.values())
    # A canary speaks only for itself. An engine's sample speaks for all.
    full = [
        one for one, count in requests.items() if count >= least or (one is Vantage.ENGINE and one in able)
    ]
    return max(full, key=lambda one: (one in able, one.nearness))


def depth_of(replica: Replica, fleet: Iterable[Replica]) -> Depth:
    if not replica.is_diagnosed:
        return Depth.NOT
    nearness = replica.vantage.nearness
    is_outer = nearness and any(
        one.deployment == replica.deployment and one.is_diagnosed and one.vantage.nearness < nearness
        for one in fleet
    )
    return Depth.REFUSALS if is_outer else Depth.FULLY

"""Which replicas to analyse first when there is no time for all. That changes no finding."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tailgauge.model.arrays import Floats
from tailgauge.model.times import SECOND_US

GLANCE_US = 10 * SECOND_US

_ODD_DEVIATIONS = 3
# Of the logarithms of the count, TPOT and TTFT. Batches of spans come and go, so counts swing widely.
_LEAST_DEVIATIONS = np.array([0.25, 0.015, 0.1])
_SIGNS = np.array([-1, 1, 1])
_MEMORY_GLANCES = 30


class Glance(NamedTuple):
    """Of the requests that ended in the last `GLANCE_US`."""

    requests: int = 0
    mean_tpot_seconds: float | None = None
    mean_ttft_seconds: float | None = None


class _Usual(NamedTuple):
    levels: Floats
    variances: Floats
    glances: int
    last_pass: int = 0


class Triage:
    def __init__(self) -> None:
        self._usual: dict[int, _Usual] = {}
        self._passes = 0

    def odd_ones(self, replica_ids: Iterable[int], glances: Mapping[int, Glance]) -> dict[int, float]:
        """Those that are slower or quieter than they were, each with by how many deviations."""
        self._passes, found = self._passes + 1, {}
        # One that has just been analysed may have nothing new for a few passes.
        self._usual = {
            key: one for key, one in self._usual.items() if one.last_pass > self._passes - _MEMORY_GLANCES
        }
        for key in replica_ids:
            requests, *means = glances.get(key, Glance())
            levels = np.log([requests + 1, *(one or math.nan for one in means)])
            usual = self._usual.get(key, _Usual(levels, np.zeros(3), 0))
            deviations = np.maximum(np.sqrt(usual.variances), _LEAST_DEVIATIONS)
            change = np.nan_to_num(levels - usual.levels)
            if (oddness := float((_SIGNS * change / deviations).max())) > _ODD_DEVIATIONS:
                found[key] = oddness
            # Clipped, trouble takes minutes to become usual.
            change = np.clip(change, -_ODD_DEVIATIONS * deviations, _ODD_DEVIATIONS * deviations)
            weight = 1 / min(usual.glances + 1, _MEMORY_GLANCES)
            self._usual[key] = _Usual(
                np.where(np.isnan(usual.levels), levels, usual.levels + weight * change),
                usual.variances + weight * (change**2 - usual.variances),
                usual.glances + 1,
                self._passes,
            )
        return found

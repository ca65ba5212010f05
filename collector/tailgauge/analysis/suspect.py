"""What the kinds of neighbor have in common: a level of contention, and processes that may be behind it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tailgauge.analysis.counters import Counters
from tailgauge.analysis.grid import mean_known, quantile_known
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.incidents import Cause, Culprit
from tailgauge.model.samples import Series
from tailgauge.model.windows import WINDOW_SECONDS

_SETTLED_SECONDS = 300
_HEAVY_LEVEL = 0.15


@dataclass(frozen=True)
class Evidence:
    sentence: str
    culprit: Culprit | None = None


class Suspect(ABC):
    """`level` is, by window, the share of time or capacity that went to someone else."""

    cause: Cause
    min_share_of_loss = 0.25  # The level must be enough to account for this much of the time lost.

    def __init__(self, level: Floats, margin: float, busy: Mask) -> None:
        self.level = level
        # A co-tenant that never leaves is part of normal. A few minutes cannot show that it never does.
        usual = float(np.nan_to_num(quantile_known(level[busy], 0.1)))
        self.usual = usual if busy.sum() * WINDOW_SECONDS >= _SETTLED_SECONDS else min(usual, _HEAVY_LEVEL)
        self.contended: Mask = level >= self.usual + margin
        self.quiet: Mask = busy & ~self.contended

    @abstractmethod
    def evidence(self, run: slice) -> Evidence | None:
        """The case against it for contended, slow windows. None if it may be self-inflicted."""


@dataclass(frozen=True)
class Candidate:
    """The foreign processes of one name, which are usually one job's workers."""

    culprit: Culprit
    use: Floats
    during: float
    usual: float

    @property
    def rise(self) -> float:
        return self.during - self.usual


def candidates(
    counters: Counters, group: Iterable[Series], metric: str, run: slice, quiet: Mask
) -> list[Candidate]:
    """Largest rise first. A process without a sample is idle: agents report all that are not."""
    jobs: dict[tuple[str | None, ...], list[Series]] = {}
    for series in group:
        labels = series.labels
        jobs.setdefault(
            (labels.get("name", series.key.id), labels.get("pod"), labels.get("deployment")), []
        ).append(series)
    found = []
    for members in jobs.values():
        uses = [np.nan_to_num(counters.grid.mean(series.samples, metric)) for series in members]
        use = np.sum(uses, axis=0)
        usual_uses = [float(np.nan_to_num(mean_known(one[quiet]))) for one in uses]
        leader = members[
            int(np.argmax([one[run].mean() - usual for one, usual in zip(uses, usual_uses, strict=True)]))
        ]
        culprit = Culprit(
            pid=leader.labels.get("pid", leader.key.id.partition(":")[0]),
            name=leader.labels.get("name"),
            pod=leader.labels.get("pod"),
            deployment=leader.labels.get("deployment"),
        )
        found.append(Candidate(culprit, use, float(use[run].mean()), sum(usual_uses)))
    return sorted(found, key=lambda candidate: -candidate.rise)

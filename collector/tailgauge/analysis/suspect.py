"""What the kinds of neighbor have in common: a level of contention, and processes that may be behind it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tailgauge.analysis.baseline import MIN_CLEAN_WINDOWS
from tailgauge.analysis.counters import Counters
from tailgauge.analysis.grid import mean_known
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.incidents import Cause, Culprit
from tailgauge.model.samples import Series
from tailgauge.model.windows import WINDOW_SECONDS

_SETTLED_SECONDS = 120
_HEAVY_LEVEL = 0.15


@dataclass(frozen=True)
class Evidence:
    sentence: str
    culprit: Culprit | None = None
    inferred: bool = False


def usual_level(level: Floats, busy: Mask) -> float:
    """The lowest level that lasted long enough to learn from, however long it was higher afterwards."""
    seen = level[busy & ~np.isnan(level)]
    if not len(seen):
        return 0.0
    stretches = sliding_window_view(seen, min(MIN_CLEAN_WINDOWS, len(seen)))
    lowest = float(np.median(stretches, axis=1).min())
    # A co-tenant that never leaves is part of normal. A short recording cannot show that it never does.
    return lowest if len(seen) * WINDOW_SECONDS >= _SETTLED_SECONDS else min(lowest, _HEAVY_LEVEL)


class Suspect(ABC):
    """By window, `level` is the share of time or capacity that went to someone else.

    `other_losses` is the share of time that something other than this suspect is known to have cost.
    """

    cause: Cause
    min_share_of_loss = 0.25  # The level must be enough to account for this much of the time lost.
    highest_usual = 1.0

    def __init__(self, level: Floats, other_losses: Floats, margin: float, busy: Mask) -> None:
        self.level = level
        self.other_losses = other_losses
        self.usual = min(usual_level(level, busy), self.highest_usual)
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

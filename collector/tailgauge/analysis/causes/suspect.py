"""What the outside causes have in common: a level of contention, and processes that may be behind it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from tailgauge.analysis.counters import Counters
from tailgauge.analysis.curves import MIN_CLEAN_WINDOWS
from tailgauge.analysis.grid import mean_known, quantile_known
from tailgauge.analysis.periods import Period
from tailgauge.analysis.watch import Signal, Watch
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.causes import Cause, Responsible
from tailgauge.model.incidents import Culprit, Measurement
from tailgauge.model.samples import Series
from tailgauge.model.units import Unit
from tailgauge.model.windows import WINDOW_SECONDS

_SETTLED_SECONDS = 120
_HEAVY_LEVEL = 0.15
_SWINGS = 4
_TURN_WINDOWS = 3
_BRIDGED_WINDOWS = 8  # Enough for counters that come every 30 s.


@dataclass(frozen=True)
class Evidence:
    cause: Cause
    clause: str  # Completes the sentence that says how slow it was.
    next_step: str
    measurements: Sequence[Measurement] = ()
    responsible: Responsible = Responsible.UNKNOWN
    culprit: Culprit | None = None

    def against(self, candidate: "Candidate | None") -> "Evidence":
        return (
            replace(self, culprit=candidate.culprit, responsible=candidate.responsible) if candidate else self
        )


class Suspect(ABC):
    """By window, `level` is how hard it pressed: mostly a share of time or capacity. NaN is unseen.

    `other_losses` is the share of time that something other than this suspect is known to have cost.
    """

    cause: Cause
    name: str  # Under which its usual level is stored.
    title: str  # Follows "Ruled out:".
    unseen: str | None  # Follows "Could not see:".
    what: str
    unit: Unit = "ratio"
    margin: float  # Above `factor` times the usual level, it is contention.
    factor = 1.0
    min_share_of_loss = 0.25  # The level must be enough to account for this much of the time lost.
    highest_usual = np.inf
    can_hurt_prefill_alone = True
    swings_with_load = False  # Its own work moves the level, so the margin must clear those swings.
    harmless_because: str | None = None  # Set if this replica is out of its reach.

    def __init__(self, watch: Watch, level: Floats, other_losses: Floats | None = None) -> None:
        self.counters, busy = watch.case.counters, watch.case.busy
        self.level = level
        self.other_losses = np.zeros(len(level)) if other_losses is None else other_losses
        # A co-tenant that never leaves is part of normal. A short recording cannot show that it never does.
        brief = busy.sum() * WINDOW_SECONDS < _SETTLED_SECONDS and self.unit == "ratio"
        known_before = self.name in watch.memory.levels
        self.usual = min(
            float(np.nan_to_num(watch.memory.lowest_lasting(self.name, level, busy))),
            _HEAVY_LEVEL if brief and not known_before else self.highest_usual,
            self.highest_usual,
        )
        watch.memory.cap(self.name, self.usual)
        if self.swings_with_load:
            steps = np.abs(np.diff(watch.memory.seen(level, busy)))
            swing = watch.memory.level(
                f"{self.name}_swing",
                lambda: quantile_known(steps) if len(steps) >= MIN_CLEAN_WINDOWS else np.nan,
            )
            self.margin = float(np.fmax(self.margin, _SWINGS * swing))
        self.contended: Mask = level >= self.factor * self.usual + self.margin
        self.quiet: Mask = busy & ~self.contended
        self.signal = Signal(self.what, self.unit, level, self.usual)

    @cached_property
    def presumed(self) -> Mask:
        """Contended, or unseen just before or after it was."""
        seen = pd.Series(np.where(np.isnan(self.level), np.nan, self.contended))
        return np.asarray(
            (seen.ffill(limit=_BRIDGED_WINDOWS) == 1) | (seen.bfill(limit=_BRIDGED_WINDOWS) == 1)
        )

    def uses(self, windows: Mask) -> list["Candidate"]:
        """The jobs that could be behind it."""
        return []

    def turns(self, period: Period) -> list[slice]:
        """The period, cut wherever one job left and another took over."""
        run, windows = period.run, period.windows & self.contended
        rises = np.array([one.use - one.usual for one in self.uses(windows)])
        if len(rises) < 2:
            return [run]
        places = np.flatnonzero(windows)
        leaders = rises[:, places].argmax(axis=0)
        stints = [
            part
            for part in np.split(np.arange(len(places)), np.flatnonzero(np.diff(leaders)) + 1)
            if len(part) >= _TURN_WINDOWS
        ]
        cuts = []
        for before, after in pairwise(stints):
            old, new = rises[leaders[before[0]]], rises[leaders[after[0]]]
            first, second = places[before], places[after]
            if old[second].mean() < old[first].mean() / 4 and new[first].mean() < new[second].mean() / 4:
                cuts.append(int(second[0]))
        return [slice(*pair) for pair in pairwise([run.start, *cuts, run.stop])]

    def could_see(self) -> Mask:
        return ~np.isnan(self.level)

    def was_there(self, windows: Mask) -> bool:
        """For half of those with a reading. `could_see` is stricter: it also wants every process visible."""
        contended = int((windows & self.contended).sum())
        return contended > 0 and 2 * contended >= int((windows & ~np.isnan(self.level)).sum())

    @abstractmethod
    def evidence(self, period: Period) -> Evidence | None:
        """The case against it for contended, slow windows. None if it may be self-inflicted."""


@dataclass(frozen=True)
class Candidate:
    """The foreign processes of one name, which are usually one job's workers."""

    culprit: Culprit
    responsible: Responsible
    use: Floats
    during: float
    usual: float

    @property
    def rise(self) -> float:
        return self.during - self.usual


def candidates(
    counters: Counters, group: Iterable[Series], metric: str, during: Mask, quiet: Mask
) -> list[Candidate]:
    """Largest rise first. A process without a sample is idle: agents report all that are not."""
    jobs: dict[tuple[str | None, ...], list[Series]] = {}
    for series in group:
        labels = series.labels
        jobs.setdefault(
            (labels.get("name", series.key.id), labels.get("pod"), labels.get("deployment")), []
        ).append(series)
    our_namespaces = {series.labels.get("namespace") for series in counters.own_processes} - {None}
    found = []
    for members in jobs.values():
        uses = [np.nan_to_num(counters.mean(series, metric)) for series in members]
        use = np.sum(uses, axis=0)
        usual_uses = [float(np.nan_to_num(mean_known(one[quiet]))) for one in uses]
        leader = members[
            int(np.argmax([one[during].mean() - usual for one, usual in zip(uses, usual_uses, strict=True)]))
        ]
        culprit = Culprit(
            pid=leader.labels.get("pid", leader.key.id.partition(":")[0]),
            name=leader.labels.get("name"),
            pod=leader.labels.get("pod"),
            deployment=leader.labels.get("deployment"),
        )
        # In a shared cluster, another namespace's engine is another team's.
        namespace = leader.labels.get("namespace")
        ours = namespace in our_namespaces or (culprit.deployment and not namespace)
        responsible = Responsible.US if ours else Responsible.UNKNOWN
        found.append(Candidate(culprit, responsible, use, float(use[during].mean()), sum(usual_uses)))
    return sorted(found, key=lambda candidate: -candidate.rise)

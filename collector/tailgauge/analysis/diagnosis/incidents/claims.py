"""Keeps track of which windows of a segment already belong to an incident, and groups the others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tailgauge.analysis.diagnosis.causes.contention import ContentionDetector
from tailgauge.analysis.diagnosis.causes.detector import (
    CauseEvidence,
)
from tailgauge.analysis.diagnosis.detection.anomalies import WindowAnomalies
from tailgauge.analysis.diagnosis.detection.demand import ReplicaDemand
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.detection.runs import (
    find_flagged_runs,
    find_unbroken_runs,
    mark_runs,
)
from tailgauge.analysis.diagnosis.detection.slowdown import ReportedSlowdown, SlowdownEstimate
from tailgauge.analysis.diagnosis.replica.segment_data import SegmentData
from tailgauge.model.arrays import Mask
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Stalls

UNEXPLAINED_EVIDENCE = CauseEvidence(
    Cause.UNEXPLAINED,
    "and nothing that could be seen accounts for it",
    "Read the engine's log for this time.",
)


class Contribution(NamedTuple):
    """One of an incident's causes, with its share of the slowdown."""

    evidence: CauseEvidence
    detector: ContentionDetector | None
    share: float = 1
    share_interval: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class Attribution:
    """A period with its cause, which will become one incident."""

    period: CandidatePeriod
    evidence: CauseEvidence
    # These are positions on the grid. They can be fractions of a window, so are more exact than `period.run`.
    start_window: float
    end_window: float
    is_outage: bool = False  # An `OutageDetector` found it, so it has no slowdown.
    contention_detector: ContentionDetector | None = None  # Set if one of these found it.
    stalls: Stalls | None = None  # Set if the symptom is jitter.
    # Set if it was measured against the windows around it, which is more exact than against the baseline.
    slowdown: ReportedSlowdown | None = None
    contributions: Sequence[Contribution] = ()  # If there are any, `evidence` is that of the first.

    @property
    def parts(self) -> Sequence[Contribution]:
        """Its causes, the largest first."""
        return self.contributions or [Contribution(self.evidence, self.contention_detector)]

    @property
    def basis(self) -> Literal["tpot", "ttft"]:
        """The latency that its slowdown is about.

        If the traffic is the cause, that is what is left of TPOT's rise once the load is taken out.
        """
        return "tpot" if self.slowdown or self.evidence.cause.traits.follows_traffic else self.period.basis

    def can_show(self, estimate: SlowdownEstimate) -> bool:
        """Whether a slowdown may be stated. If only the traffic rose, a guess would suggest a fault."""
        return not (self.evidence.cause.traits.follows_traffic and estimate.is_guess)

    def report_slowdown(self) -> ReportedSlowdown:
        if not self.can_show(self.period.decode_slowdown):
            return ReportedSlowdown(np.nan, np.nan, np.nan)
        anomalies = self.period.anomalies
        slowdowns = anomalies.decode if self.basis == "tpot" else anomalies.prefill
        return self.slowdown or slowdowns.report(self.period.windows)


class WindowClaims:
    """The attributions made so far in one segment. A later cause gets only the windows that are unclaimed."""

    def __init__(
        self, data: SegmentData, anomalies: WindowAnomalies, demand: ReplicaDemand, is_boundary: Mask
    ) -> None:
        """No cause may have the windows that are marked `is_boundary`, so they end any period."""
        self._data = data
        self._anomalies = anomalies
        self._demand = demand
        self.attributions: list[Attribution] = []
        self._windows_by_attribution: dict[Attribution, Mask] = {}
        self._is_boundary = is_boundary
        self.is_unclaimed: Mask = ~is_boundary
        self.is_unevaluated = ~anomalies.decode.is_evaluated

    def claim(self, attribution: Attribution, leaving: Mask | None = None) -> None:
        """Record an attribution. Claim its windows, and those into which long requests smear its slowdown.

        `leaving` marks windows that other causes may still have, because this one does not explain them.
        """
        period = attribution.period
        is_smeared = not attribution.evidence.cause.traits.follows_traffic and not attribution.slowdown
        margin = period.blur_windows if is_smeared else 0
        run = slice(max(period.run.start - margin, 0), period.run.stop + margin)
        is_claimed = mark_runs([run], len(self.is_unclaimed))
        if leaving is not None:
            is_claimed &= ~leaving
        self.attributions.append(attribution)
        self._windows_by_attribution[attribution] = is_claimed
        self.is_unclaimed &= ~is_claimed

    def withdraw(self, attributions: Sequence[Attribution]) -> None:
        self.is_unclaimed = self.mark_unclaimed(ignoring=attributions)
        for attribution in attributions:
            self.attributions.remove(attribution)
            del self._windows_by_attribution[attribution]

    def dismiss(self, attribution: Attribution) -> None:
        """Make no incident of an attribution. Its windows are explained, so they stay claimed."""
        self.attributions.remove(attribution)

    def mark_unclaimed(self, ignoring: Sequence[Attribution]) -> Mask:
        """Mark the windows that would be unclaimed without these attributions."""
        is_unclaimed: Mask = ~self._is_boundary
        for attribution, is_claimed in self._windows_by_attribution.items():
            if attribution not in ignoring:
                is_unclaimed &= ~is_claimed
        return is_unclaimed

    def claim_periods(
        self, is_flagged: Mask, explain: Callable[[CandidatePeriod], CauseEvidence | None]
    ) -> None:
        """Group the flagged windows into periods, and claim each one for which `explain` has evidence."""
        for period in self.find_periods(is_flagged, self.is_unevaluated):
            if evidence := explain(period):
                self.claim(Attribution(period, evidence, period.run.start, period.run.stop))

    def find_periods(
        self, is_flagged: Mask, is_undecided: Mask, contended_windows: Mask | None = None
    ) -> Iterator[CandidatePeriod]:
        """Yield the periods among the unclaimed windows that have enough flagged windows and enough traffic.

        With `contended_windows`, a period may come in pulses, and its figures are of those windows only.
        """
        # A pause in light traffic does not split a period, unless the contention was absent during it.
        is_skipped = self._data.is_paused & ~is_flagged
        if contended_windows is not None:
            is_skipped &= contended_windows
        for unclaimed_run in find_unbroken_runs(self.is_unclaimed):
            windows = np.flatnonzero(~is_skipped[unclaimed_run]) + unclaimed_run.start
            runs = find_flagged_runs(
                is_flagged[windows],
                is_undecided[windows],
                allow_pulses=contended_windows is not None,
                windows_per_sample=self._data.window_traffic.windows_per_sample,
            )
            for run in runs:
                run_on_grid = slice(int(windows[run.start]), int(windows[run.stop - 1]) + 1)
                period = self.make_period(run_on_grid, contended_windows)
                if period.has_enough_traffic:
                    yield period

    def make_period(self, run: slice, only_windows: Mask | None = None) -> CandidatePeriod:
        return CandidatePeriod(run, self._data, self._anomalies, self._demand, only_windows)

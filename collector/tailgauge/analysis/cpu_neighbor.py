"""Evidence that something else took the engine's CPU: steal, or run-queue wait beyond its own quota."""

import numpy as np

from tailgauge.analysis.counters import Counters, once_per_process
from tailgauge.analysis.grid import mean_known
from tailgauge.analysis.suspect import Candidate, Evidence, Suspect, candidates, usual_level
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.incidents import Cause

_MARGIN = 0.08  # Less waiting than this cannot make the smallest slowdown that we report.
_NOTABLE_CORES = 0.15
_SATURATED_RATIO = 0.85
_NEARBY_WINDOWS = 12
_MIN_TIMING_MATCH = 0.5
_SAME_TIMING = 0.1
_RIVAL_SHARE = 1 / 3


class CpuNeighbor(Suspect):
    cause = Cause.CPU_NEIGHBOR
    highest_usual = 0.15  # A GPU may be shared by design, but nobody plans to wait longer for a CPU.

    def __init__(self, counters: Counters, busy: Mask) -> None:
        self._counters = counters
        own = counters.own_processes
        self.wait = counters.highest(own, "runqueue_wait_ratio")
        self.throttled = counters.highest(own, "cpu_throttled_ratio")
        # A throttled thread also counts as waiting.
        self._outside_wait = np.maximum(self.wait - np.nan_to_num(self.throttled), 0)
        self._steal = counters.highest(counters.hosts, "cpu_steal_ratio")
        self.extra_throttling = np.nan_to_num(self.throttled - usual_level(self.throttled, busy))
        super().__init__(np.fmax(self._outside_wait, self._steal), self.extra_throttling, _MARGIN, busy)

    def evidence(self, run: slice) -> Evidence | None:
        steal, wait = mean_known(self._steal[run]), mean_known(self._outside_wait[run])
        if steal >= _MARGIN and not wait > 2 * steal:
            usual = self._usually(self._steal)
            return Evidence(f"The hypervisor gave {steal:.0%} of this machine's CPU time to others{usual}.")
        if self._may_be_its_own_doing(run):
            return None
        waited = f"The engine waited for a CPU {wait:.0%} of the time{self._usually(self._outside_wait)}"
        match self._likeliest(run):
            case []:
                return Evidence(f"{waited}. No single process that the agent saw accounts for it.")
            case [only]:
                return Evidence(
                    f"{waited} while {only.culprit.label} used {only.during:.1f} cores.", only.culprit
                )
            case several:
                names = ", ".join(candidate.culprit.label for candidate in several[:3])
                return Evidence(
                    f"{waited}. These were busy at the same time, and any may be the cause: {names}."
                )

    def _usually(self, values: Floats) -> str:
        usual = mean_known(values[self.quiet])
        return "" if np.isnan(usual) else f" (usually {usual:.0%})"

    def _may_be_its_own_doing(self, run: slice) -> bool:
        """Its own threads or an unseen quota also make it wait. Unknown figures compare as false."""
        counters = self._counters
        own_cores = counters.total(once_per_process(counters.own_processes), "cpu_cores")
        foreign_cores = counters.total(once_per_process(counters.foreign_processes), "cpu_cores")
        host_busy = counters.highest(counters.hosts, "cpu_busy_ratio")
        rest_of_host = host_busy * counters.cpus - own_cores
        if mean_known(np.fmax(rest_of_host, foreign_cores)[run]) < _NOTABLE_CORES:
            return True

        def rise(cores: Floats) -> float:
            return mean_known(cores[run]) - mean_known(cores[self.quiet])

        own_rise, other_rise = rise(own_cores), max(rise(np.nan_to_num(foreign_cores)), rise(rest_of_host))
        if own_rise > 2 * _NOTABLE_CORES and other_rise < max(_NOTABLE_CORES, own_rise / 3):
            return True
        quota_unseen = np.isnan(self.throttled[run]).all()
        others_stayed_flat = other_rise < _NOTABLE_CORES and mean_known(host_busy[run]) < _SATURATED_RATIO
        return bool(quota_unseen and others_stayed_flat)

    def _likeliest(self, run: slice) -> list[Candidate]:
        """The heaviest process may be on other cores altogether, so timing counts before size."""
        foreign = once_per_process(self._counters.foreign_processes)
        risen = [
            c
            for c in candidates(self._counters, foreign, "cpu_cores", run, self.quiet)
            if c.rise >= _NOTABLE_CORES
        ]
        nearby = slice(max(run.start - _NEARBY_WINDOWS, 0), run.stop + _NEARBY_WINDOWS)
        known = (self.contended | self.quiet)[nearby]

        def timing_match(candidate: Candidate) -> float:
            active = (candidate.use[nearby] >= candidate.usual + candidate.rise / 3) & known
            return float(np.sum(active & self.contended[nearby]) / np.sum(active | self.contended[nearby]))

        matches = [timing_match(candidate) for candidate in risen]
        needed = max(_MIN_TIMING_MATCH, max(matches, default=0) - _SAME_TIMING)
        timely = [candidate for candidate, match in zip(risen, matches, strict=True) if match >= needed]
        return [candidate for candidate in timely if candidate.rise >= _RIVAL_SHARE * timely[0].rise]

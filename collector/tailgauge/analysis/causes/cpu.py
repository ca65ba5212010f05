"""Evidence that the engine lacked CPU: through its own quota, another process or the hypervisor."""

import numpy as np

from tailgauge.analysis.causes.suspect import Candidate, Evidence, Suspect, candidates
from tailgauge.analysis.grid import first_known, mean_known, ratio
from tailgauge.analysis.owners import once_per_process
from tailgauge.analysis.periods import Period
from tailgauge.analysis.watch import Watch, measurement
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.causes import Cause, Responsible

_NOTABLE_CORES = 0.15
_SATURATED_RATIO = 0.85
_LEAST_BUSY_RATIO = 0.005
_NEARBY_WINDOWS = 12
_MIN_TIMING_MATCH = 0.5
_SAME_TIMING = 0.1
_RIVAL_SHARE = 1 / 3
_GIVE_IT_CORES = "give the engine cores of its own"


class CpuQuota(Suspect):
    cause = Cause.CPU_QUOTA
    name, what = "cpu_throttled", "Time throttled by its own CPU quota"
    title, unseen = "its own CPU quota", "its CPU quota"
    margin = 0.05

    def __init__(self, watch: Watch) -> None:
        counters = watch.case.counters
        super().__init__(watch, counters.highest(counters.own_processes, "cpu_throttled_ratio"))
        self.extra = np.nan_to_num(self.level - self.usual).clip(min=0)

    def evidence(self, period: Period) -> Evidence:
        return Evidence(
            self.cause,
            f"while its own CPU quota throttled it {self.signal.worded(period.windows, ' of the time')}",
            "Raise or remove the CPU limit of the engine's container.",
            self.signal.measured(period.windows),
            Responsible.US,
        )


class CpuNeighbor(Suspect):
    cause = Cause.CPU_NEIGHBOR
    name, what = "cpu_taken", "Time that the engine waited for a CPU"
    title, unseen = "a CPU neighbor", "the engine's wait for a CPU"
    margin = 0.08  # Less waiting than this cannot make the smallest slowdown that we report.
    highest_usual = 0.15  # A GPU may be shared by design, but nobody plans to wait longer for a CPU.

    def __init__(self, watch: Watch, quota: CpuQuota, clock_fall: Floats) -> None:
        counters = watch.case.counters
        self._throttled = quota.level
        self.wait = counters.highest(counters.own_processes, "runqueue_wait_ratio")
        # A throttled thread also counts as waiting.
        outside_wait = np.maximum(self.wait - np.nan_to_num(quota.level), 0)
        self._wait = watch.signal("cpu_wait", self.what, "ratio", outside_wait)
        busy, steal = (counters.highest(counters.hosts, f"cpu_{name}_ratio") for name in ("busy", "steal"))
        self._host_busy = watch.signal("cpu_busy", "The host's CPUs in use", "ratio", busy)
        # Only a CPU with work to do can be stolen from, so idle ones must not dilute the share.
        steal = first_known(ratio(steal, np.maximum(busy + steal, _LEAST_BUSY_RATIO)), steal)
        self._steal = watch.signal(
            "cpu_steal", "Wanted CPU time that the hypervisor gave to others", "ratio", steal
        )
        # Without the wait, only steal could be seen, and its absence clears nobody.
        stolen = self._steal.values >= self.margin
        level = np.where(
            stolen,
            np.fmax(outside_wait, self._steal.values),
            np.maximum(outside_wait, np.nan_to_num(self._steal.values)),
        )
        super().__init__(watch, level, quota.extra + clock_fall)

    def evidence(self, period: Period) -> Evidence | None:
        windows = period.windows
        figures = [m for one in (self._wait, self._steal, self._host_busy) for m in one.measured(windows)]
        steal = self._steal.mean(windows)
        if steal >= self.margin and not self._wait.mean(windows) > 2 * steal:
            share = self._steal.worded(windows, " of the CPU time that this machine wanted to others")
            step = "Send the evidence bundle to the provider, and move the replica to another instance."
            return Evidence(
                self.cause, f"while the hypervisor gave {share}", step, figures, Responsible.PROVIDER
            )
        if self._may_be_its_own_doing(windows):
            return None
        waited = f"while the engine waited for a CPU {self._wait.worded(windows, ' of the time')}"
        match self._likeliest(period):
            case []:
                clause = f"{waited}, which no single process that the agent saw accounts for"
                step = f"Find what else runs on this host, or {_GIVE_IT_CORES}."
            case [only]:
                who = only.culprit.label
                return Evidence(
                    self.cause,
                    f"{waited} and {who} used {only.during:.1f} cores",
                    f"Stop or move {who}, or {_GIVE_IT_CORES}.",
                    figures + measurement(f"Cores used by {who}", only.during, only.usual, "count"),
                    only.responsible,
                    only.culprit,
                )
            case several:
                names = ", ".join(candidate.culprit.label for candidate in several[:3])
                clause = f"{waited} and any of these may be the cause: {names}"
                step = f"Pause those processes one at a time, or {_GIVE_IT_CORES}."
        return Evidence(self.cause, clause, step, figures)

    def uses(self, windows: Mask) -> list[Candidate]:
        foreign = once_per_process(self.counters.foreign_processes)
        return candidates(self.counters, foreign, "cpu_cores", windows, self.quiet)

    def _may_be_its_own_doing(self, windows: Mask) -> bool:
        """Its own threads or an unseen quota also make it wait. Unknown figures compare as false."""
        counters = self.counters
        own_cores = counters.total(once_per_process(counters.own_processes), "cpu_cores")
        foreign_cores = counters.total(once_per_process(counters.foreign_processes), "cpu_cores")
        rest_of_host = self._host_busy.values * counters.cpus - own_cores
        if mean_known(np.fmax(rest_of_host, foreign_cores)[windows]) < _NOTABLE_CORES:
            return True

        def rise(cores: Floats) -> float:
            return mean_known(cores[windows]) - mean_known(cores[self.quiet])

        own_rise, other_rise = rise(own_cores), max(rise(np.nan_to_num(foreign_cores)), rise(rest_of_host))
        if own_rise > 2 * _NOTABLE_CORES and other_rise < max(_NOTABLE_CORES, own_rise / 3):
            return True
        quota_unseen = np.isnan(self._throttled[windows]).all()
        others_stayed_flat = other_rise < _NOTABLE_CORES and self._host_busy.mean(windows) < _SATURATED_RATIO
        return bool(quota_unseen and others_stayed_flat)

    def _likeliest(self, period: Period) -> list[Candidate]:
        """The heaviest process may be on other cores altogether, so timing counts before size."""
        run = period.run
        risen = [one for one in self.uses(period.windows & self.contended) if one.rise >= _NOTABLE_CORES]
        nearby = slice(max(run.start - _NEARBY_WINDOWS, 0), run.stop + _NEARBY_WINDOWS)
        known = ((self.contended | self.quiet) & ~np.isnan(self.level))[nearby]

        def timing_match(candidate: Candidate) -> float:
            active = (candidate.use[nearby] >= candidate.usual + candidate.rise / 3) & known
            return float(np.sum(active & self.contended[nearby]) / np.sum(active | self.contended[nearby]))

        matches = [timing_match(candidate) for candidate in risen]
        needed = max(_MIN_TIMING_MATCH, max(matches, default=0) - _SAME_TIMING)
        timely = [candidate for candidate, match in zip(risen, matches, strict=True) if match >= needed]
        return [candidate for candidate in timely if candidate.rise >= _RIVAL_SHARE * timely[0].rise]

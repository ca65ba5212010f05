"""Evidence that something else used the replica's GPUs: a process that we see, or work that is not ours."""

import numpy as np

from tailgauge.analysis.counters import Counters
from tailgauge.analysis.fit import robust_fit
from tailgauge.analysis.grid import mean_known, quantile_known, ratio
from tailgauge.analysis.suspect import Evidence, Suspect, candidates
from tailgauge.analysis.traffic import Traffic
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.incidents import Cause
from tailgauge.model.samples import Series

_PROCESS_MARGIN = 0.05
_UNACCOUNTED_MARGIN = 0.12
_MIN_WINDOWS_TO_FIT = 12
_LEAST_EXCESS = 0.04
_NOTABLE_RISE = 1.1
_MPS_SERVER = "nvidia-cuda-mps"  # As far as the kernel keeps the name.


class GpuProcess(Suspect):
    """A foreign process that is active on one of the replica's GPUs."""

    cause = Cause.GPU_NEIGHBOR

    def __init__(self, counters: Counters, busy: Mask) -> None:
        self._counters = counters
        self._foreign: list[Series] = []
        grid = counters.grid
        level, self.in_full_view = np.zeros(grid.size), np.full(grid.size, bool(counters.gpu_ids))
        for gpu in sorted(counters.gpu_ids):
            activity, in_view = self._look_at(gpu)
            level, self.in_full_view = np.maximum(level, activity), self.in_full_view & in_view
        # Seeing nobody counts only if everybody could have been seen.
        super().__init__(np.where(self.in_full_view | (level > 0), level, np.nan), _PROCESS_MARGIN, busy)

    def evidence(self, run: slice) -> Evidence | None:
        leader = candidates(self._counters, self._foreign, "sm_active_ratio", run, self.quiet)[0]
        level = mean_known(self.level[run])
        who = leader.culprit.label if leader.during >= 0.9 * level else f"{leader.culprit.label} and others"
        sentence = f"Its GPU was busy with {who} {level:.0%} of the time (usually {self.usual:.0%})."
        return Evidence(sentence, leader.culprit)

    def _look_at(self, gpu: str) -> tuple[Floats, Mask]:
        counters = self._counters
        device = [series for series in counters.gpus if series.key.id == gpu]
        others = [series for series in counters.foreign_processes if series.key.gpu == gpu]
        own = [series for series in counters.own_processes if series.key.gpu == gpu]
        # An MPS server is charged with its clients' work, ours included.
        mps = [series for series in others if series.labels.get("name", "").startswith(_MPS_SERVER)]
        # If the engine's own process is not marked, any unmarked one may be the engine.
        foreign = [s for s in others if s not in mps and (own or "deployment" in s.labels)]
        self._foreign += foreign
        in_view = counters.reported(own)
        if mps or any(series.labels.get("processes_visible") == "false" for series in device):
            in_view[:] = False
        for series in foreign:
            in_view &= ~counters.reported([series]) | ~np.isnan(counters.total([series], "sm_active_ratio"))
        return np.minimum(np.nan_to_num(counters.total(foreign, "sm_active_ratio")), 1), in_view


class UnaccountedGpuWork(Suspect):
    """Where processes are hidden: more SM time and more HBM traffic than the replica's own work needs.

    It takes both. A falling clock raises only SM time per token, and a starved CPU neither.
    """

    cause = Cause.GPU_NEIGHBOR
    min_share_of_loss = 0.6  # This evidence is inferred, so more is asked of it.

    def __init__(self, counters: Counters, traffic: Traffic, visible: GpuProcess, busy: Mask) -> None:
        self._counters, self._traffic = counters, traffic
        self._use = [
            counters.average(counters.gpus, name) for name in ("sm_active_ratio", "hbm_bandwidth_ratio")
        ]
        settled = busy & (traffic.grid.edges[1:] <= traffic.horizon) & ~visible.in_full_view
        sm, hbm = self._shares = [self._unaccounted_share(use, settled) for use in self._use]
        super().__init__(np.minimum(sm, hbm), _UNACCOUNTED_MARGIN, busy)

    def evidence(self, run: slice) -> Evidence | None:
        # Aborted requests load the GPU and leave no span. The engine's own count tells them from a neighbor.
        counted = self._counters.total(self._counters.engines, "output_tokens_per_second")
        counted_per_span_token = ratio(counted, self._traffic.window_tokens)
        unseen_load = mean_known(counted_per_span_token[run]) / quantile_known(
            counted_per_span_token[self.quiet]
        )
        if unseen_load >= _NOTABLE_RISE:
            return None
        rose = (mean_known(use[run]) >= _NOTABLE_RISE * quantile_known(use[self.quiet]) for use in self._use)
        if np.isnan(unseen_load) and not any(rose):
            return None
        sm, hbm = (mean_known(share[run]) for share in self._shares)
        return Evidence(
            f"{sm:.0%} of its GPU's SM time and {hbm:.0%} of the HBM traffic were beyond what its own"
            " requests need. The agent cannot tell this GPU's processes apart, so it cannot name one."
        )

    def _unaccounted_share(self, use: Floats, settled: Mask) -> Floats:
        usable = settled & (use > 0)
        if usable.sum() < _MIN_WINDOWS_TO_FIT:
            return self._counters.grid.unknown()
        work = self._traffic.window_work
        needed = robust_fit(work[usable], use[usable]).predict(work)
        # On a nearly idle GPU a large share can be next to nothing.
        return np.where(usable, ratio(np.where(use - needed >= _LEAST_EXCESS, use - needed, 0), use), np.nan)

"""Evidence that a process that the agent sees used the replica's GPUs."""

import numpy as np

from tailgauge.analysis.baseline import MIN_CLEAN_WINDOWS
from tailgauge.analysis.counters import Counters
from tailgauge.analysis.cpu_neighbor import CpuNeighbor
from tailgauge.analysis.grid import mean_known, quantile_known
from tailgauge.analysis.suspect import Evidence, Suspect, candidates
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.incidents import Cause
from tailgauge.model.samples import Series
from tailgauge.model.windows import SHARED_GPU_RATIO
from tailgauge_agent.protocol import DEFAULT_DEPLOYMENT

_HANDOVER_MS = 15_000
_MPS_SERVER = "nvidia-cuda-mps"  # As far as the kernel keeps the name.


class GpuProcess(Suspect):
    """A foreign process that is active on one of the replica's GPUs."""

    cause = Cause.GPU_NEIGHBOR
    min_share_of_loss = 0.35

    def __init__(self, counters: Counters, cpu: CpuNeighbor, busy: Mask) -> None:
        self._counters = counters
        self._busy = busy
        self._foreign: list[Series] = []
        grid = counters.grid
        level, self.in_full_view = np.zeros(grid.size), np.full(grid.size, bool(counters.gpu_ids))
        for gpu in sorted(counters.gpu_ids):
            activity, in_view = self._look_at(gpu)
            level, self.in_full_view = np.maximum(level, activity), self.in_full_view & in_view
        self.clock_fall = np.zeros(grid.size)
        for device in counters.gpus:
            clock_mhz = grid.mean(device.samples, "sm_clock_mhz")
            fall = 1 - clock_mhz / (quantile_known(clock_mhz[busy], 0.9) or np.nan)
            self.clock_fall = np.fmax(self.clock_fall, fall)
        # A co-tenant's share grows by itself when the engine is starved of CPU or the clock falls.
        other_losses = self.clock_fall + cpu.extra_throttling + np.nan_to_num(cpu.level - cpu.usual)
        super().__init__(level, other_losses, SHARED_GPU_RATIO, busy)
        # Seeing nobody is a measurement only if everybody could have been seen.
        self.measured = np.where(self.in_full_view | (level > 0), level, np.nan)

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
        unmarked = [] if own else [series for series in others if _is_nameless(series)]
        serving = self._busy & counters.reported(device if unmarked else [])
        maybe_own = [series for series in unmarked if not self._joined_later(series, unmarked, serving)]
        foreign = [series for series in others if series not in mps and series not in maybe_own]
        self._foreign += foreign
        in_view = counters.reported(own)
        if mps or any(series.labels.get("processes_visible") == "false" for series in device):
            in_view[:] = False
        for series in foreign:
            in_view &= ~counters.reported([series]) | ~np.isnan(counters.total([series], "sm_active_ratio"))
        return np.minimum(np.nan_to_num(counters.total(foreign, "sm_active_ratio")), 1), in_view

    def _joined_later(self, process: Series, unmarked: list[Series], serving: Mask) -> bool:
        """Whether the replica served on this GPU before the process worked, and none made way for it."""
        samples = process.samples
        active = samples.values.get("sm_active_ratio", np.zeros(len(samples))) >= SHARED_GPU_RATIO
        first_ms = int(samples.time_unix_ms[active.argmax()])
        grid = self._counters.grid
        before = grid.edges[1:] < grid.seconds(np.array([first_ms * 1000]))
        served_before = np.sum(before & serving) >= MIN_CLEAN_WINDOWS
        others = (series for series in unmarked if series is not process)
        return bool(served_before) and all(
            s.samples.time_unix_ms[-1] > first_ms + _HANDOVER_MS for s in others
        )


def _is_nameless(process: Series) -> bool:
    """An agent that never saw an engine's spans may not know its deployment."""
    return process.labels.get("deployment", DEFAULT_DEPLOYMENT).startswith(DEFAULT_DEPLOYMENT)

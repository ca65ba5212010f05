"""Evidence that a process that the agent sees used the replica's GPUs."""

import numpy as np

from tailgauge.analysis.causes.suspect import Candidate, Evidence, Suspect, candidates
from tailgauge.analysis.curves import MIN_CLEAN_WINDOWS
from tailgauge.analysis.periods import Period
from tailgauge.analysis.watch import Watch, measurement
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.causes import Cause
from tailgauge.model.samples import Series
from tailgauge.model.windows import SHARED_GPU_RATIO
from tailgauge_agent.protocol import DEFAULT_DEPLOYMENT

_HANDOVER_MS = 15_000
MPS_SERVER = "nvidia-cuda-mps"  # As far as the kernel keeps the name.


class GpuProcess(Suspect):
    """A foreign process that is active on one of the replica's GPUs."""

    cause = Cause.GPU_NEIGHBOR
    name, what = "gpu_shared", "Time that its GPU was busy with other processes"
    title, unseen = "a GPU neighbor", "who else used its GPUs"
    margin = SHARED_GPU_RATIO
    min_share_of_loss = 0.35
    can_hurt_prefill_alone = False

    def __init__(self, watch: Watch, other_losses: Floats) -> None:
        self.counters = counters = watch.case.counters
        self._busy = watch.case.busy
        self._foreign: list[Series] = []
        self.mps_clients: list[Series] = []  # Foreign ones. Their work is charged to the server.
        size = counters.grid.size
        level, self.in_full_view = np.zeros(size), np.full(size, bool(counters.gpu_ids))
        for gpu in sorted(counters.gpu_ids):
            activity, in_view = self._look_at(gpu)
            level, self.in_full_view = np.maximum(level, activity), self.in_full_view & in_view
        self._context = [
            watch.signal(metric, what, "ratio", counters.highest(counters.gpus, metric))
            for metric, what in (
                ("hbm_bandwidth_ratio", "HBM bandwidth in use"),
                ("sm_occupancy_ratio", "SM occupancy"),
            )
        ]
        # Seeing nobody is a measurement only if everybody could have been seen.
        self.measured = np.where(self.in_full_view | (level > 0), level, np.nan)
        # Yet a process that shows up later is no part of the usual.
        reported = counters.reported([*counters.gpus, *counters.own_processes, *self._foreign])
        super().__init__(watch, np.where(reported, level, np.nan), other_losses)

    def uses(self, windows: Mask) -> list[Candidate]:
        return candidates(self.counters, self._foreign, "sm_active_ratio", windows, self.quiet)

    def could_see(self) -> Mask:
        return ~np.isnan(self.measured)

    def evidence(self, period: Period) -> Evidence:
        windows = period.windows & self.contended
        leader = self.uses(windows)[0]
        name = leader.culprit.label
        who = name if leader.during >= 0.9 * self.signal.mean(windows) else f"{name} and others"
        figures = [figure for signal in (self.signal, *self._context) for figure in signal.measured(windows)]
        return Evidence(
            self.cause,
            f"while its GPU was busy with {who} {self.signal.worded(windows, ' of the time')}",
            f"Stop {name} or move it to another GPU.",
            measurement(f"GPU time of {name}", leader.during, leader.usual, "ratio") + figures,
            leader.responsible,
            leader.culprit,
        )

    def _look_at(self, gpu: str) -> tuple[Floats, Mask]:
        counters = self.counters
        device = [series for series in counters.gpus if series.key.id == gpu]
        others = [series for series in counters.foreign_processes if series.key.gpu == gpu]
        own = [series for series in counters.own_processes if series.key.gpu == gpu]
        # An MPS server is charged with its clients' work, ours included.
        mps = [series for series in others if series.labels.get("name", "").startswith(MPS_SERVER)]
        # If the engine's own process is not marked, any unmarked one may be the engine.
        unmarked = [] if own else [series for series in others if _is_nameless(series)]
        serving = self._busy & counters.reported(device if unmarked else [])
        maybe_own = [series for series in unmarked if not self._joined_later(series, unmarked, serving)]
        foreign = [series for series in others if series not in mps and series not in maybe_own]
        self._foreign += foreign
        self.mps_clients += foreign if mps else []
        in_view = counters.reported(own)
        in_view &= ~counters.reported(mps)
        if any(series.labels.get("processes_visible") == "false" for series in device):
            in_view[:] = False
        for series in foreign:
            in_view &= ~counters.reported([series]) | ~np.isnan(counters.total([series], "sm_active_ratio"))
        return np.minimum(np.nan_to_num(counters.total(foreign, "sm_active_ratio")), 1), in_view

    def _joined_later(self, process: Series, unmarked: list[Series], serving: Mask) -> bool:
        """Whether the replica served on this GPU before the process worked, and none made way for it."""
        samples = process.samples
        active = samples.values.get("sm_active_ratio", np.zeros(len(samples))) >= SHARED_GPU_RATIO
        first_ms = int(samples.time_unix_ms[active.argmax()])
        grid = self.counters.grid
        before = grid.edges[1:] < grid.seconds(np.array([first_ms * 1000]))
        served_before = np.sum(before & serving) >= MIN_CLEAN_WINDOWS
        others = (series for series in unmarked if series is not process)
        return bool(served_before) and all(
            s.samples.time_unix_ms[-1] > first_ms + _HANDOVER_MS for s in others
        )


def _is_nameless(process: Series) -> bool:
    """An agent that never saw an engine's spans may not know its deployment."""
    return process.labels.get("deployment", DEFAULT_DEPLOYMENT).startswith(DEFAULT_DEPLOYMENT)

"""All the suspects of one case, in the order in which they are heard."""

import numpy as np

from tailgauge.analysis.causes.clocks import FallenClock
from tailgauge.analysis.causes.cpu import CpuNeighbor, CpuQuota
from tailgauge.analysis.causes.gpu_process import GpuProcess
from tailgauge.analysis.causes.hidden_gpu import UnaccountedGpuWork
from tailgauge.analysis.causes.outages import Faults, freezes, refusals, stalls
from tailgauge.analysis.causes.shared_paths import Fabric, MemoryProbe, PcieNeighbor, Storage, own_pcie
from tailgauge.analysis.causes.suspect import Suspect
from tailgauge.analysis.watch import Watch
from tailgauge.model.arrays import Mask

_COLD_WINDOWS = 4


class Lineup:
    def __init__(self, watch: Watch) -> None:
        case = watch.case
        self.faults = Faults(watch)
        self.outages = [*self.faults.lost_gpus(), *stalls(watch, self.faults), *freezes(watch)]
        self.refusals = list(refusals(watch))
        # The windows that a baseline must not learn from.
        self.disturbed: Mask = np.zeros(case.grid.size, bool)
        for start, end, _ in self.outages:
            self.disturbed[int(start) : int(end) + 1] = True
        if case.stretch.started_unix_us is not None:
            self.disturbed[: int(case.busy.argmax()) + _COLD_WINDOWS] = True

        quota, clock, pcie = CpuQuota(watch), FallenClock(watch), own_pcie(watch)
        self.cpu = CpuNeighbor(watch, quota, clock.extra)
        # A co-tenant's share grows by itself when the engine is starved of CPU or the clock falls.
        starved = np.nan_to_num(self.cpu.level - self.cpu.usual).clip(min=0)
        self.gpu = GpuProcess(watch, clock.extra + quota.extra + starved)
        # These show how much time they took. The others show only that they were there.
        self.measured: list[Suspect] = [self.gpu, self.cpu, quota, clock]
        paths = [PcieNeighbor(watch, pcie), Fabric(watch), Storage(watch, pcie), MemoryProbe(watch)]
        for suspect in (*self.measured, *paths):
            self.disturbed |= suspect.contended & (not suspect.harmless_because)
        hidden = UnaccountedGpuWork(watch, self.gpu, self.disturbed.copy())
        self.disturbed |= hidden.contended
        self.circumstantial: list[Suspect] = [*paths[:2], hidden, *paths[2:]]

    @property
    def suspects(self) -> list[Suspect]:
        return self.measured + self.circumstantial

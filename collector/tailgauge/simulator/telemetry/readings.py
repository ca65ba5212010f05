"""Defines what the counters of a simulated node are derived from, and the true readings that result."""

from typing import NamedTuple

from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.engine import StepTotals


class RankWork(NamedTuple):
    """One second of one engine. A replica has one engine for each of its data-parallel ranks."""

    unix_second: int  # When the second starts.
    totals: StepTotals
    conditions: Conditions  # Without any fault that is on another rank's GPUs.

    def compute_engine_time_ratio(self, gpu: int) -> float:
        """Returns the share of the second in which the engine has a kernel on this GPU of its own."""
        totals = self.totals
        busy_seconds = totals.gpu_seconds + totals.link_seconds
        if not self.conditions.affects_gpu(gpu):
            # A healthy GPU spins in its collectives until the slow one catches up, and so looks busier.
            busy_seconds /= 1 - self.conditions.gpu_share_lost
            busy_seconds += totals.gpu_burst_seconds + totals.cpu_burst_seconds + totals.cpu_wait_seconds
        return min(1.0, busy_seconds)

    def compute_neighbor_time_ratio(self, gpu: int) -> float:
        """Returns the share of the second in which a time-sliced neighbor has this GPU.

        A steady one gets its share of the time that both want, and some of what the engine leaves idle.
        """
        conditions = self.conditions
        if not conditions.affects_gpu(gpu):
            return 0.0
        if conditions.gpu_bursts:
            return conditions.gpu_bursts.measure_use(self.unix_second)
        unused_ratio = max(0.0, 1 - self.totals.gpu_seconds - self.totals.link_seconds)
        return min(1.5 * conditions.gpu_share_lost, unused_ratio)


class EngineProcess(NamedTuple):
    """One run of a replica's engine, from a start to the next."""

    pid: int  # The first of its pids.
    series_id: str
    replica_labels: dict[str, str]
    config_labels: dict[str, str]


class TrueReading(NamedTuple):
    """One series' values, before `sampling` adds noise or drops them."""

    scope: str
    id: str
    labels: dict[str, str]
    values: dict[str, float]
    seconds: int = 1  # The time that it covers.


def make_process_reading(pid: int, name: str, labels: dict[str, str], **values: float) -> TrueReading:
    return TrueReading("process", f"{pid}:1", {"pid": str(pid), "name": name} | labels, values)

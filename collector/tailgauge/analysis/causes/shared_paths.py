"""Evidence on the paths that a replica shares with others: PCIe, the fabric, storage and host memory."""

from functools import reduce

import numpy as np
import pandas as pd

from tailgauge.analysis.causes.suspect import Evidence, Suspect, candidates
from tailgauge.analysis.counters import Counters
from tailgauge.analysis.grid import first_known, mean_known, quantile_known
from tailgauge.analysis.periods import Period
from tailgauge.analysis.watch import Signal, Watch
from tailgauge.model.arrays import Floats
from tailgauge.model.causes import Cause
from tailgauge.model.samples import Series

# With its weights resident, decoding moves some 30 MB/s over PCIe.
_DEPENDS_BYTES_PER_SECOND = 100e6
_READS_BYTES_PER_SECOND = 20e6
_ACTIVE_RATIO = 0.02
_SLOWER_DISK = 1.15


def _pcie_traffic(counters: Counters, device: Series) -> Floats:
    ways = [
        first_known(
            *(counters.mean(device, f"pcie_{way}{grade}_bytes_per_second") for grade in ("", "_spot"))
        )
        for way in ("rx", "tx")
    ]
    return np.asarray(np.fmax(*ways))


def own_pcie(watch: Watch) -> Signal:
    counters = watch.case.counters
    traffic = reduce(
        np.fmax, (_pcie_traffic(counters, one) for one in counters.gpus), counters.grid.unknown()
    )
    return watch.signal("own_pcie", "PCIe traffic of its own GPU", "bytes_per_second", traffic)


class PcieNeighbor(Suspect):
    cause = Cause.PCIE_NEIGHBOR
    name, what = "pcie_shared", "PCIe traffic of other GPUs on its switch"
    title, unseen = "a PCIe neighbor", "PCIe traffic on its switch"
    unit = "bytes_per_second"
    margin = 4e9
    min_share_of_loss = 0.0

    def __init__(self, watch: Watch, own: Signal) -> None:
        counters, self._own = watch.case.counters, own
        switches = {device.labels.get("pcie_switch") for device in counters.gpus} - {None}
        self._rivals = {
            device: _pcie_traffic(counters, device)
            for device in counters.foreign_gpus
            if device.labels.get("pcie_switch") in switches
        }
        level = np.nansum([np.zeros(counters.grid.size), *self._rivals.values()], axis=0)
        seen = ~np.isnan(
            reduce(np.fmax, self._rivals.values(), counters.grid.unknown()) if self._rivals else own.values
        )
        super().__init__(watch, np.where(seen & bool(switches) & np.isfinite(own.normal), level, np.nan))
        if own.normal < _DEPENDS_BYTES_PER_SECOND:
            self.harmless_because = "it barely uses PCIe"

    def evidence(self, period: Period) -> Evidence:
        windows, counters = period.windows & self.contended, self.counters

        def rise(device: Series) -> float:
            traffic = np.nan_to_num(self._rivals[device])
            return float(traffic[windows].mean() - np.nan_to_num(mean_known(traffic[self.quiet])))

        gpu = max(self._rivals, key=rise).key.id
        users = [series for series in counters.foreign_processes if series.key.gpu == gpu]
        # NVML does not say which process moved the bytes, so one is named only if it was alone at work.
        present = [series for series in users if counters.reported([series])[windows].any()]
        found = candidates(counters, present, "sm_active_ratio", windows, self.quiet)
        found = [one for one in found if one.during >= _ACTIVE_RATIO] or found
        only = found[0] if len(found) == 1 else None
        who = f"{only.culprit.label} on {gpu}" if only else gpu
        evidence = Evidence(
            self.cause,
            f"while {who} loaded the PCIe switch that it depends on with {self.signal.worded(windows)}",
            f"Move the work of {who} to a GPU on another PCIe switch, or limit its transfers.",
            self.signal.measured(windows) + self._own.measured(windows),
        )
        return evidence.against(only)


class Fabric(Suspect):
    cause = Cause.FABRIC_CONGESTION
    name, what = "fabric", "Congestion signals and errors on the fabric"
    title, unseen = "fabric congestion", "the network fabric"
    unit = "per_second"
    factor, margin = 5, 20
    swings_with_load = True
    min_share_of_loss = 0.0

    def __init__(self, watch: Watch) -> None:
        counters = watch.case.counters
        congestion, errors, received, sent = (
            counters.highest(counters.hosts, f"fabric_{name}_per_second")
            for name in ("congestion", "errors", "rx_bytes", "tx_bytes")
        )
        self._traffic = watch.signal(
            "fabric_traffic", "Traffic on the fabric", "bytes_per_second", np.fmax(received, sent)
        )
        super().__init__(watch, first_known(congestion + errors, congestion, errors))
        if self._traffic.normal < _READS_BYTES_PER_SECOND:
            self.harmless_because = "its node barely uses the fabric"

    def evidence(self, period: Period) -> Evidence:
        return Evidence(
            self.cause,
            f"while the fabric signalled congestion or errors at {self.signal.worded(period.windows)}",
            "Send the evidence bundle to whoever runs the network, and ask what shared this node's links.",
            self.signal.measured(period.windows) + self._traffic.measured(period.windows),
        )


class Storage(Suspect):
    cause = Cause.STORAGE_CONTENTION
    name, what = "io_pressure", "Time that tasks waited for I/O"
    title, unseen = "storage contention", "I/O pressure"
    margin = 0.08
    swings_with_load = True
    min_share_of_loss = 0.0

    def __init__(self, watch: Watch, pcie: Signal) -> None:
        counters = watch.case.counters
        self._reads = watch.signal(
            "disk_reads",
            "Reads from disk",
            "bytes_per_second",
            counters.highest(counters.hosts, "disk_read_bytes_per_second"),
        )
        self._latency = watch.signal(
            "disk_io", "Time per disk I/O", "seconds", counters.highest(counters.hosts, "disk_io_seconds")
        )
        super().__init__(watch, counters.highest(counters.hosts, "io_pressure_ratio"))
        # A KV cache that is offloaded to disk is read from it, and crosses PCIe.
        self._offloads = self._reads.normal >= _READS_BYTES_PER_SECOND or (
            np.isnan(self._reads.normal) and pcie.normal >= _DEPENDS_BYTES_PER_SECOND
        )
        if self._reads.normal < _READS_BYTES_PER_SECOND / 10 and not pcie.normal >= _DEPENDS_BYTES_PER_SECOND:
            self.harmless_because = "it barely reads from disk"

    def evidence(self, period: Period) -> Evidence | None:
        # Where offload cannot be seen, its mark must be: loading the cache delays first tokens most.
        if not self._offloads and not period.prefill.value - 1 > 2 * (period.decode.value - 1):
            return None
        windows = period.windows
        if self._latency.mean(windows) < _SLOWER_DISK * self._latency.normal:
            return None  # It waited longer because it read more.
        return Evidence(
            self.cause,
            f"while tasks on its host waited for I/O {self.signal.worded(windows, ' of the time')}",
            "Find what else uses the disk of its KV cache (iotop), or give the cache its own disk.",
            [figure for one in (self.signal, self._latency, self._reads) for figure in one.measured(windows)],
        )


class MemoryProbe(Suspect):
    cause = Cause.HIDDEN_CONTENTION
    name, what = "probe_fall", "Fall of the probe's memory bandwidth"
    title, unseen = (
        "contention for host memory",
        "host memory bandwidth (the agent's probe is optional)",
    )
    margin = 0.12
    min_share_of_loss = 0.0
    highest_usual = 0.0

    def __init__(self, watch: Watch) -> None:
        counters = watch.case.counters
        speed = counters.highest(counters.hosts, "probe_memory_bytes_per_second")
        # Single readings stray by a tenth on a quiet machine, and now and then by a third.
        seen = watch.memory.seen(np.log(speed.clip(min=1)), watch.case.busy)
        noise = watch.memory.level("probe_noise", lambda: quantile_known(np.abs(np.diff(seen))))
        self.margin = float(np.fmax(self.margin, 2.5 * noise))
        speed = pd.Series(speed).rolling(3, center=True, min_periods=1).median().to_numpy() + 0 * speed
        usual = -watch.memory.lowest_lasting("probe", -speed, watch.case.busy) or np.nan
        self._speed = Signal("Memory bandwidth of the probe", "bytes_per_second", speed, usual)
        super().__init__(watch, np.maximum(1 - speed / usual, 0))

    def evidence(self, period: Period) -> Evidence:
        return Evidence(
            self.cause,
            f"while a fixed probe of host memory slowed to {self._speed.worded(period.windows)},"
            " which is consistent with a neighbor in another virtual machine",
            ASK_THE_PROVIDER,
            self._speed.measured(period.windows),
        )


ASK_THE_PROVIDER = "Move the replica to another instance, and send the evidence bundle to the provider."

"""What each GPU of a node, and each process on it, shows for one second."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from tailgauge.simulator.conditions import CALM, Conditions
from tailgauge.simulator.engine import Usage
from tailgauge.simulator.hardware import (
    HBM_SATURATED_RATIO,
    PCIE_BYTES_PER_SECOND,
    Model,
    collective_bytes_per_token,
    hbm_share_granted,
)
from tailgauge.simulator.spec import NodeSpec

_SMS_USED_BY_A_KERNEL = 0.92
_SMS_USED_BY_A_STREAMER = 0.4
_SLICED_NEIGHBOR_HBM_RATIO = 0.7  # While it has the GPU.
_IDLE_WATTS, _HBM_WATTS, _TENSOR_WATTS = 90, 300, 1500
_INLET_CELSIUS, _CELSIUS_PER_WATT, _THROTTLING_CELSIUS = 32, 0.06, 88
_THERMAL_LAG_SECONDS = 8
_FAULT_REPEAT_SECONDS = 15
_XID_OFF_THE_BUS = 79
# NVML's bits, and the counter of time spent so.
_CLOCK_EVENTS = {
    "power_cap": (0x4, "power_capped_ratio"),
    "thermal": (0x20, "thermal_slowdown_ratio"),
    "power_brake": (0x88, "power_brake_ratio"),
}


class Row(NamedTuple):
    """A reading before noise and loss."""

    scope: str
    id: str
    labels: dict[str, str]
    values: dict[str, float]


def process_row(pid: int, name: str, labels: dict[str, str], **values: float) -> Row:
    return Row("process", f"{pid}:1", {"pid": str(pid), "name": name} | labels, values)


def neighbor_time_ratio(usage: Usage, conditions: Conditions) -> float:
    """A time-sliced neighbor gets its share of the time that both want, and most of the time we leave."""
    return min(1.5 * conditions.gpu_share_lost, max(0.0, 1 - usage.gpu_seconds - usage.link_seconds))


def own_time_ratio(usage: Usage, conditions: Conditions, rank: int) -> float:
    """A healthy GPU spins in its collectives until the slow one arrives, and so looks busy."""
    seconds = usage.gpu_seconds + usage.link_seconds
    return min(1.0, seconds if conditions.strikes(rank) else seconds / (1 - conditions.gpu_share_lost))


class GpuCounters:
    def __init__(self, spec: NodeSpec, draw: random.Random) -> None:
        self._spec, self._random = spec, draw
        own = spec.hardware.local_gpus
        switches = [0] * own + ([0, 1] if spec.hardware.foreign_gpus else [])
        self.uuids = [spec.gpu_uuid(index) for index in range(len(switches))]
        self._labels = [
            {
                "model": spec.hardware.gpu.name,
                "index": str(index),
                "pcie_switch": str(switch),
                "processes_visible": str(spec.processes_visible).lower(),
            }
            | ({"driver": spec.driver} if spec.driver else {})
            for index, switch in enumerate(switches)
        ]
        self._celsius: dict[int, float] = {}
        self._faulty_seconds = 0

    def gpus(self, model: Model, usage: Usage, conditions: Conditions) -> Iterator[Row]:
        own = self._spec.hardware.local_gpus
        for rank in range(own):
            felt = conditions if conditions.strikes(rank) else CALM
            if felt.gpu_lost:
                values: dict[str, float] = {"gpu_available": 0, "xid_errors": 0}
                if not self._faulty_seconds:
                    values |= {"xid_errors": 1, "xid_code": _XID_OFF_THE_BUS}
            else:
                values = self._activity(usage, own_time_ratio(usage, conditions, rank), felt)
                values |= self._traffic(model, usage, felt)
                values |= self._health(rank, values, felt)
            yield Row("gpu", self.uuids[rank], self._labels[rank], values)
        faulty = conditions.gpu_lost or conditions.xid_code or conditions.ecc_uncorrected
        self._faulty_seconds = self._faulty_seconds + 1 if faulty else 0
        for index, (busy, pcie) in enumerate(self._foreign_loads(conditions), own):
            values = {
                "hbm_bandwidth_ratio": 0.65 * busy + 0.015 * pcie,
                "sm_active_ratio": _SMS_USED_BY_A_KERNEL * busy,
                "sm_occupancy_ratio": 0.4 * busy,
                "tensor_active_ratio": 0.25 * busy,
                "pcie_rx_bytes_per_second": 2e6 + 1e8 * busy + PCIE_BYTES_PER_SECOND * pcie,
                "pcie_tx_bytes_per_second": 1e6 + 2e7 * busy + 0.3 * PCIE_BYTES_PER_SECOND * pcie,
            }
            yield Row(
                "gpu", self.uuids[index], self._labels[index], values | self._health(index, values, CALM)
            )

    def foreign_processes(self, usage: Usage, conditions: Conditions) -> Iterator[Row]:
        spec, own = self._spec, self._spec.hardware.local_gpus
        for rank in range(own):
            gpu, neighbor = {"gpu": self.uuids[rank]}, 0.0
            if conditions.strikes(rank) and (conditions.gpu_share_lost or conditions.streamer_hbm_demand):
                neighbor = 0.97 if conditions.streamer_hbm_demand else neighbor_time_ratio(usage, conditions)
                row = process_row(7001, spec.gpu_neighbor, gpu, cpu_cores=0.9, gpu_memory_bytes=6e9)
                row.values["sm_active_ratio"] = 0 if spec.mps_server else neighbor
                yield row
            if spec.mps_server:
                clients = max(neighbor, own_time_ratio(usage, conditions, rank))
                yield process_row(
                    6900, "nvidia-cuda-mps-server", gpu, sm_active_ratio=clients, cpu_cores=0.01
                )
        if conditions.idle_cotenant:
            gpu = {"gpu": self.uuids[0]}
            yield process_row(7100, "notebook", gpu, sm_active_ratio=0, cpu_cores=0.002, gpu_memory_bytes=4e9)
        tenants = ((7300, spec.pcie_neighbor), (7400, "fine-tuner"))
        for place, (busy, pcie) in enumerate(self._foreign_loads(conditions)):
            if busy:
                pid, name = tenants[place]
                gpu = {"gpu": self.uuids[own + place]}
                yield process_row(
                    pid, name, gpu, sm_active_ratio=busy, cpu_cores=0.8 + pcie, gpu_memory_bytes=40e9
                )

    def _foreign_loads(self, conditions: Conditions) -> list[tuple[float, float]]:
        """Busy time and PCIe load of the near GPU and the far one. Copying keeps a GPU a little busy."""
        loads = [
            (conditions.near_gpu_busy_ratio, conditions.pcie_share_lost),
            (conditions.far_gpu_busy_ratio, conditions.far_pcie_ratio),
        ]
        return [(max(busy, 0.2 * pcie), pcie) for busy, pcie in loads if self._spec.hardware.foreign_gpus]

    def _activity(self, usage: Usage, own_time: float, felt: Conditions) -> dict[str, float]:
        gpu, sliced, demand = (
            self._spec.hardware.gpu,
            neighbor_time_ratio(usage, felt),
            felt.streamer_hbm_demand,
        )
        own_hbm = usage.hbm_bytes / gpu.hbm_peak_bytes_per_second / (1 - felt.hbm_retry_share)
        streamed = own_time * demand * hbm_share_granted(demand) + (1 - own_time) * min(demand, 0.9)
        sm_active = _SMS_USED_BY_A_KERNEL * (own_time + sliced)
        streamer_sms = _SMS_USED_BY_A_STREAMER if demand else 0.0
        return {
            "hbm_bandwidth_ratio": min(
                own_hbm + _SLICED_NEIGHBOR_HBM_RATIO * sliced + streamed, HBM_SATURATED_RATIO
            ),
            "sm_active_ratio": sm_active + streamer_sms * (1 - sm_active),
            "sm_occupancy_ratio": 0.19 * own_time + 0.45 * sliced + 0.3 * streamer_sms,
            "tensor_active_ratio": usage.flops / gpu.tensor_peak_flops / felt.clock_ratio + 0.3 * sliced,
        }

    def _traffic(self, model: Model, usage: Usage, felt: Conditions) -> dict[str, float]:
        hardware, sliced = self._spec.hardware, neighbor_time_ratio(usage, felt)
        tokens = usage.output_tokens + usage.prefill_tokens
        collective_bytes = tokens * collective_bytes_per_token(model, hardware)
        over_pcie = 0.0 if hardware.interconnect == "nvlink" else collective_bytes
        kv_bytes = model.kv_bytes_per_token / hardware.tensor_parallel if hardware.kv_offload else 0.0
        received = 2e7 + 4e3 * tokens + 3e9 * sliced + kv_bytes * usage.loaded_tokens
        sent = 6e6 + 2e3 * usage.output_tokens + 6e8 * sliced + kv_bytes * usage.prefill_tokens
        values = {
            "pcie_rx_bytes_per_second": received + over_pcie,
            "pcie_tx_bytes_per_second": sent + over_pcie,
        }
        if hardware.collectives_over == "nvlink":
            values["nvlink_rx_bytes_per_second"] = values["nvlink_tx_bytes_per_second"] = collective_bytes
        return values

    def _health(self, index: int, activity: dict[str, float], felt: Conditions) -> dict[str, float]:
        gpu = self._spec.hardware.gpu
        working_watts = (
            _HBM_WATTS * activity["hbm_bandwidth_ratio"]
            + _TENSOR_WATTS * activity["tensor_active_ratio"] * felt.clock_ratio**2
        )
        watts = min(_IDLE_WATTS + working_watts, gpu.power_limit_watts)
        settled = (
            _THROTTLING_CELSIUS
            if felt.clock_event == "thermal"
            else _INLET_CELSIUS + _CELSIUS_PER_WATT * watts
        )
        celsius = self._celsius.get(index, settled)
        self._celsius[index] = celsius = celsius + (settled - celsius) / _THERMAL_LAG_SECONDS
        values: dict[str, float] = {
            "power_watts": watts,
            "temperature_celsius": round(celsius),
            "sm_clock_mhz": 15 * round(gpu.max_clock_mhz * felt.clock_ratio / 15),  # It moves in such steps.
            "clock_event_reasons": 0,
            "power_capped_ratio": 0,
            "thermal_slowdown_ratio": 0,
            "power_brake_ratio": 0,
            "gpu_available": 1,
            "xid_errors": 0,
            "ecc_uncorrected_errors": 0,
        }
        if felt.clock_event:
            values["clock_event_reasons"], time_counter = _CLOCK_EVENTS[felt.clock_event]
            values[time_counter] = 1 if felt.clock_ratio < 1 else self._random.uniform(0.05, 0.6)
        if self._faulty_seconds % _FAULT_REPEAT_SECONDS == 0:
            values["ecc_uncorrected_errors"] = int(felt.ecc_uncorrected)
            if felt.xid_code:
                values |= {"xid_errors": 1, "xid_code": felt.xid_code}
        return values

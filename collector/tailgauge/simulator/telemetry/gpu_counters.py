"""Derives the true readings of each GPU, and of other tenants' processes on it, from one second of work.

docs/internals/simulator.md says which levels are calibrated. The others are plausible assumptions.
"""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tailgauge.simulator.conditions import HEALTHY, Conditions
from tailgauge.simulator.engine import StepTotals
from tailgauge.simulator.hardware import (
    HBM_SATURATED_RATIO,
    NVLINK_BYTES_PER_SECOND,
    PCIE_BYTES_PER_SECOND,
    SWITCHING_SHARE_OF_LOST_TIME,
    ModelSpec,
    compute_granted_hbm_share,
    count_collective_bytes_per_token,
)
from tailgauge.simulator.spec import NodeSpec
from tailgauge.simulator.telemetry.gpu_attribution import CreditedTime, credit_gpu_time
from tailgauge.simulator.telemetry.readings import RankWork, TrueReading, make_process_reading

_MPS_SERVER_PID = 6900
_GPU_NEIGHBOR_PID = 7001
_IDLE_COTENANT_PID = 7100
_LIGHT_USER_PID = 7200
_NEAR_GPU_PID = 7300
_FAR_GPU_PID = 7400

# Shares of the SMs that are active. A streamer is a neighbor whose kernels run beside the engine's.
KERNEL_SM_RATIO = 0.92
_STREAMER_SM_RATIO = 0.4
_STREAMER_TIME_RATIO = 0.97
_TIME_SLICED_NEIGHBOR_HBM_RATIO = 0.7  # While it has the GPU.

_IDLE_WATTS = 90
_WATTS_AT_PEAK_HBM = 300
_WATTS_AT_PEAK_TENSOR = 1500
_INLET_CELSIUS = 32
_CELSIUS_PER_WATT = 0.06
_THROTTLING_CELSIUS = 88
_THERMAL_LAG_SECONDS = 8
_CLOCK_STEP_MHZ = 15
# A healthy GPU reaches its power cap in each stretch of arithmetic, such as a prefill, and its clock then
# dips to these shares of its maximum. The speed of steps already includes that.
_DIP_CLOCK_RATIO_RANGE = (0.665, 0.76)
_TENSOR_RATIO_DURING_DIP = 0.7
_TENSOR_RATIO_AT_HALF_CAPPED = 0.035  # With this use of its tensor cores, it is capped half of the time.

_FAULT_REPEAT_SECONDS = 15
_XID_FALLEN_OFF_THE_BUS = 79
# For each kind of throttling: its bits in NVML's mask, and the metric of the time that it lasted.
_CLOCK_EVENTS = {
    "power_cap": (0x4, "power_capped_ratio"),
    "thermal": (0x20, "thermal_slowdown_ratio"),
    "power_brake": (0x88, "power_brake_ratio"),
}


class _ForeignGpuLoad(NamedTuple):
    """How much another tenant uses one of its GPUs, and that GPU's PCIe link."""

    busy_ratio: float
    pcie_ratio: float
    is_steady: bool = True  # Otherwise its process works in bursts, and NVML also lists it between them.

    @property
    def has_process(self) -> bool:
        return self.busy_ratio > 0 or not self.is_steady


class GpuCounterModel:
    """Gives the readings of a node's GPUs. The replica's come first, and then another tenant's, if any."""

    def __init__(self, spec: NodeSpec, seed: str) -> None:
        self._spec = spec
        self._rng = random.Random(f"clocks:{seed}")
        self._credit_rng = random.Random(f"credits:{seed}")
        self._last_credit_by_gpu: dict[int, tuple[int, CreditedTime]] = {}
        pcie_switches = [0] * spec.hardware.local_gpus
        if spec.hardware.foreign_gpus:
            pcie_switches += [0, 1]
        self.uuids = [spec.make_gpu_uuid(index) for index in range(len(pcie_switches))]
        self._labels = [self._make_labels(index, switch) for index, switch in enumerate(pcie_switches)]
        self._celsius_by_index: dict[int, float] = {}
        self._fault_age_seconds = 0

    def read_gpus(
        self, model: ModelSpec, ranks: Sequence[RankWork], conditions: Conditions
    ) -> Iterator[TrueReading]:
        """Yields a reading for each GPU. Call it once a second, as temperatures and faults have a state."""
        spec = self._spec
        for index, gpu in enumerate(spec.replica_gpus):
            work = ranks[spec.hardware.find_data_parallel_rank(gpu)]
            values = self._read_replica_gpu(index, gpu, model, work)
            yield TrueReading("gpu", self.uuids[index], self._labels[index], values)
        has_fault = conditions.gpu_lost or conditions.xid_code or conditions.ecc_uncorrected
        self._fault_age_seconds = self._fault_age_seconds + 1 if has_fault else 0
        foreign_loads = self._list_foreign_loads(ranks[0].unix_second, conditions)
        for index, load in enumerate(foreign_loads, spec.hardware.local_gpus):
            values = self._read_foreign_gpu(index, load)
            yield TrueReading("gpu", self.uuids[index], self._labels[index], values)

    def read_foreign_processes(
        self, ranks: Sequence[RankWork], conditions: Conditions
    ) -> Iterator[TrueReading]:
        """Yields a reading for each process on a GPU that is not the engine's."""
        spec = self._spec
        local_gpus = spec.hardware.local_gpus
        for index, gpu in enumerate(spec.replica_gpus):
            yield from self._read_gpu_sharers(index, gpu, ranks[spec.hardware.find_data_parallel_rank(gpu)])
        if conditions.idle_cotenant:
            yield make_process_reading(
                _IDLE_COTENANT_PID,
                "notebook",
                {"gpu": self.uuids[0]},
                sm_active_ratio=0,
                cpu_cores=0.002,
                gpu_memory_bytes=4e9,
            )
        processes = ((_NEAR_GPU_PID, spec.pcie_neighbor), (_FAR_GPU_PID, "fine-tuner"))
        for position, load in enumerate(self._list_foreign_loads(ranks[0].unix_second, conditions)):
            if load.has_process:
                pid, name = processes[position]
                yield make_process_reading(
                    pid,
                    name,
                    {"gpu": self.uuids[local_gpus + position]},
                    sm_active_ratio=load.busy_ratio,
                    cpu_cores=(0.8 if load.is_steady else load.busy_ratio) + load.pcie_ratio,
                    gpu_memory_bytes=40e9,
                )

    def credit_time(self, work: RankWork, gpu: int) -> CreditedTime:
        """Returns the activity that the driver reports for each process. It is drawn once for each second."""
        last_credit = self._last_credit_by_gpu.get(gpu)
        if not last_credit or last_credit[0] != work.unix_second:
            last_credit = (work.unix_second, credit_gpu_time(work, gpu, self._credit_rng))
            self._last_credit_by_gpu[gpu] = last_credit
        return last_credit[1]

    def _make_labels(self, index: int, pcie_switch: int) -> dict[str, str]:
        spec = self._spec
        labels = {
            "model": spec.hardware.gpu.name,
            "index": str(index),
            "pcie_switch": str(pcie_switch),
            "processes_visible": str(spec.processes_visible).lower(),
        }
        if spec.driver:
            labels["driver"] = spec.driver
        return labels

    def _read_gpu_sharers(self, index: int, gpu: int, work: RankWork) -> Iterator[TrueReading]:
        """Yields the other processes on one of the replica's GPUs, where there are any."""
        spec = self._spec
        conditions = work.conditions
        labels = {"gpu": self.uuids[index]}
        neighbor_ratio = 0.0
        has_neighbor = conditions.gpu_share_lost or conditions.streamer_hbm_demand or conditions.gpu_bursts
        if has_neighbor and conditions.affects_gpu(gpu):
            if conditions.streamer_hbm_demand:
                neighbor_ratio = _STREAMER_TIME_RATIO
            else:
                neighbor_ratio = self.credit_time(work, gpu).neighbor
            yield make_process_reading(
                _GPU_NEIGHBOR_PID,
                spec.gpu_neighbor,
                labels,
                cpu_cores=work.compute_neighbor_time_ratio(gpu) if conditions.gpu_bursts else 0.9,
                gpu_memory_bytes=6e9,
                sm_active_ratio=0 if spec.mps_server else neighbor_ratio,
            )
        if conditions.light_user_wakes_per_second and not gpu:
            yield make_process_reading(
                _LIGHT_USER_PID,
                "health-probe",
                labels,
                cpu_cores=0.005,
                gpu_memory_bytes=6e8,
                sm_active_ratio=0 if spec.mps_server else self.credit_time(work, gpu).light_user,
            )
        if spec.mps_server:
            clients_ratio = max(neighbor_ratio, work.compute_engine_time_ratio(gpu))
            yield make_process_reading(
                _MPS_SERVER_PID,
                "nvidia-cuda-mps-server",
                labels,
                sm_active_ratio=clients_ratio,
                cpu_cores=0.01,
            )

    def _list_foreign_loads(self, unix_second: int, conditions: Conditions) -> list[_ForeignGpuLoad]:
        """Returns the loads of the other tenant's GPU on the replica's PCIe switch, and of its other GPU."""
        if not self._spec.hardware.foreign_gpus:
            return []
        loads = [
            (conditions.near_gpu_busy_ratio, conditions.pcie_share_lost),
            (conditions.far_gpu_busy_ratio, conditions.far_pcie_ratio),
        ]
        # Copying over PCIe keeps a GPU a little busy.
        near, far = (_ForeignGpuLoad(max(busy, 0.2 * pcie), pcie) for busy, pcie in loads)
        if conditions.far_gpu_bursts and not far.busy_ratio:
            far = _ForeignGpuLoad(conditions.far_gpu_bursts.measure_use(unix_second), 0, is_steady=False)
        return [near, far]

    def _read_foreign_gpu(self, index: int, load: _ForeignGpuLoad) -> dict[str, float]:
        busy = load.busy_ratio
        pcie = load.pcie_ratio
        values = {
            "hbm_bandwidth_ratio": 0.65 * busy + 0.015 * pcie,
            "sm_active_ratio": KERNEL_SM_RATIO * busy,
            "sm_occupancy_ratio": 0.4 * busy,
            "tensor_active_ratio": 0.25 * busy,
            "pcie_rx_bytes_per_second": 2e6 + 1e8 * busy + PCIE_BYTES_PER_SECOND * pcie,
            "pcie_tx_bytes_per_second": 1e6 + 2e7 * busy + 0.3 * PCIE_BYTES_PER_SECOND * pcie,
        }
        return values | self._read_health(index, values, HEALTHY)

    def _read_replica_gpu(self, index: int, gpu: int, model: ModelSpec, work: RankWork) -> dict[str, float]:
        gpu_conditions = work.conditions if work.conditions.affects_gpu(gpu) else HEALTHY
        if gpu_conditions.gpu_lost:
            if self._fault_age_seconds:
                return {"gpu_available": 0, "xid_errors": 0}
            return {"gpu_available": 0, "xid_errors": 1, "xid_code": _XID_FALLEN_OFF_THE_BUS}
        engine_ratio = work.compute_engine_time_ratio(gpu)
        lost_ratio = work.compute_neighbor_time_ratio(gpu)
        neighbor_ratio = lost_ratio * (1 - SWITCHING_SHARE_OF_LOST_TIME)
        values = self._read_activity(work.totals, engine_ratio, neighbor_ratio, gpu_conditions)
        if self._spec.current_agent or self._spec.prometheus:
            # The GPU counts as busy while it switches between processes, though no SM works.
            switching_ratio = lost_ratio - neighbor_ratio
            busy_ratio = values["sm_active_ratio"] / KERNEL_SM_RATIO + switching_ratio
            values["graphics_active_ratio"] = min(busy_ratio, 1)
        values |= self._read_links(model, work, neighbor_ratio)
        return values | self._read_health(index, values, gpu_conditions)

    def _read_activity(
        self, totals: StepTotals, engine_ratio: float, neighbor_ratio: float, conditions: Conditions
    ) -> dict[str, float]:
        """Returns the use of HBM, SMs and tensor cores, by the engine and any neighbor together."""
        gpu = self._spec.hardware.gpu
        demand = conditions.streamer_hbm_demand
        engine_hbm = totals.hbm_bytes / gpu.hbm_peak_bytes_per_second / (1 - conditions.hbm_retry_share)
        # A streamer shares the bandwidth while the engine runs, and has it to itself otherwise.
        streamer_hbm = engine_ratio * demand * compute_granted_hbm_share(demand)
        streamer_hbm += (1 - engine_ratio) * min(demand, 0.9)
        hbm_ratio = engine_hbm + _TIME_SLICED_NEIGHBOR_HBM_RATIO * neighbor_ratio + streamer_hbm
        sm_ratio = KERNEL_SM_RATIO * (engine_ratio + neighbor_ratio)
        streamer_sm_ratio = _STREAMER_SM_RATIO if demand else 0.0
        engine_tensor_ratio = totals.flops / gpu.tensor_peak_flops / conditions.clock_ratio
        return {
            "hbm_bandwidth_ratio": min(hbm_ratio, HBM_SATURATED_RATIO),
            "sm_active_ratio": sm_ratio + streamer_sm_ratio * (1 - sm_ratio),
            "sm_occupancy_ratio": 0.19 * engine_ratio + 0.45 * neighbor_ratio + 0.3 * streamer_sm_ratio,
            "tensor_active_ratio": engine_tensor_ratio + 0.3 * neighbor_ratio,
        }

    def _read_links(self, model: ModelSpec, work: RankWork, neighbor_ratio: float) -> dict[str, float]:
        """Returns the traffic over PCIe and NVLink."""
        hardware = self._spec.hardware
        totals = work.totals
        tokens = totals.output_tokens + totals.prefill_tokens
        collective_bytes = tokens * count_collective_bytes_per_token(model, hardware)
        pcie_collective_bytes = 0.0 if hardware.interconnect == "nvlink" else collective_bytes
        kv_bytes = model.kv_bytes_per_token / hardware.tensor_parallel if hardware.kv_offload else 0.0
        # The terms are: idle traffic, the engine's tokens, a neighbor's copies, and the offloaded KV cache.
        received_bytes = 2e7 + 4e3 * tokens + 3e9 * neighbor_ratio + kv_bytes * totals.loaded_tokens
        sent_bytes = (
            6e6 + 2e3 * totals.output_tokens + 6e8 * neighbor_ratio + kv_bytes * totals.prefill_tokens
        )
        values = {
            "pcie_rx_bytes_per_second": received_bytes + pcie_collective_bytes,
            "pcie_tx_bytes_per_second": sent_bytes + pcie_collective_bytes,
        }
        if hardware.collectives_over == "nvlink":
            nvlink_bytes = collective_bytes + NVLINK_BYTES_PER_SECOND * work.conditions.nvlink_share_taken
            values["nvlink_rx_bytes_per_second"] = nvlink_bytes
            values["nvlink_tx_bytes_per_second"] = nvlink_bytes
        return values

    def _read_health(
        self, index: int, activity: dict[str, float], conditions: Conditions
    ) -> dict[str, float]:
        """Returns the power, temperature, clock, throttling and error counters of a GPU."""
        gpu = self._spec.hardware.gpu
        working_watts = (
            _WATTS_AT_PEAK_HBM * activity["hbm_bandwidth_ratio"]
            + _WATTS_AT_PEAK_TENSOR * activity["tensor_active_ratio"] * conditions.clock_ratio**2
        )
        watts = min(_IDLE_WATTS + working_watts, gpu.power_limit_watts)
        # The clock and its reasons are those of one instant.
        tensor_ratio = activity["tensor_active_ratio"]
        capped_ratio = tensor_ratio / (tensor_ratio + _TENSOR_RATIO_AT_HALF_CAPPED)
        instant = self._rng.random()
        dip_clock_ratio = self._rng.uniform(*_DIP_CLOCK_RATIO_RANGE)
        clock_ratio = conditions.clock_ratio
        if instant < tensor_ratio / _TENSOR_RATIO_DURING_DIP:
            clock_ratio = min(clock_ratio, dip_clock_ratio)
        clock_steps = round(gpu.max_clock_mhz * clock_ratio / _CLOCK_STEP_MHZ)
        values: dict[str, float] = {
            "power_watts": watts,
            "temperature_celsius": round(self._update_temperature(index, watts, conditions)),
            "sm_clock_mhz": _CLOCK_STEP_MHZ * clock_steps,
            "clock_event_reasons": _CLOCK_EVENTS["power_cap"][0] if instant < capped_ratio else 0,
            "power_capped_ratio": capped_ratio,
            "thermal_slowdown_ratio": 0,
            "power_brake_ratio": 0,
            "gpu_available": 1,
            "xid_errors": 0,
            "ecc_uncorrected_errors": 0,
        }
        if conditions.clock_event:
            reason_bits, time_metric = _CLOCK_EVENTS[conditions.clock_event]
            values["clock_event_reasons"] = reason_bits
            values[time_metric] = 1
        if self._fault_age_seconds % _FAULT_REPEAT_SECONDS == 0:
            values["ecc_uncorrected_errors"] = int(conditions.ecc_uncorrected)
            if conditions.xid_code:
                values |= {"xid_errors": 1, "xid_code": conditions.xid_code}
        return values

    def _update_temperature(self, index: int, watts: float, conditions: Conditions) -> float:
        """Moves a GPU's temperature one second toward its steady state, and returns it."""
        steady_celsius = _INLET_CELSIUS + _CELSIUS_PER_WATT * watts
        if conditions.clock_event == "thermal":
            steady_celsius = _THROTTLING_CELSIUS
        celsius = self._celsius_by_index.get(index, steady_celsius)
        celsius += (steady_celsius - celsius) / _THERMAL_LAG_SECONDS
        self._celsius_by_index[index] = celsius
        return celsius

"""Derives the true readings of a node's host and processes from one second of simulated work.

The levels of the counters are plausible assumptions, not measurements. See docs/internals/simulator.md.
"""

import random
import statistics
from collections.abc import Iterable, Iterator, Sequence

from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.engine import StepTotals, add_totals
from tailgauge.simulator.hardware import DISK_BYTES_PER_SECOND, ModelSpec, count_collective_bytes_per_token
from tailgauge.simulator.micro_bursts import MicroBursts
from tailgauge.simulator.spec import NodeSpec
from tailgauge.simulator.telemetry.gpu_counters import GpuCounterModel
from tailgauge.simulator.telemetry.readings import EngineProcess, RankWork, TrueReading, make_process_reading
from tailgauge_agent.shared.protocol import METRICS

_CPU_NEIGHBOR_PID = 8200
_CPU_DECOY_PID = 8300
_DISK_NEIGHBOR_PID = 8400
_BURSTY_DECOY_PID = 8500

_API_SERVER_CORES = 0.6
_BACKGROUND_CORES = 0.4
_ENGINE_GPU_MEMORY_RATIO = 0.85
_IDLE_DISK_IO_SECONDS = 2e-4
_IDLE_FABRIC_BYTES_PER_SECOND = 1e5
_FABRIC_PACKET_BYTES = 4096
_MEMORY_PROBE_BYTES_PER_SECOND = 11e9
_MEMORY_PROBE_INTERVAL_SECONDS = 5
_BACKGROUND_SIGMA = 0.3
_HOG_WAIT_RATIO = 0.02  # What a hog adds to the engine's wait on a host with idle cores, as in LatencyPrism.
# An agent reports a process that is on no GPU only if it used this many cores in that second. The current one
# then also reports it for the next few seconds, even if it is idle.
_MIN_REPORTED_CORES = 0.015
_FOLLOWED_SECONDS = 10
_FIRST_RELEASE_MIN_REPORTED_CORES = 0.1
_NVML_SILENCE_SECONDS = 3  # After this long without a report from NVML, the agent says that it is down.
_INFINIBAND_INTERVAL_SECONDS = 5


class NodeCounterModel:
    """Gives all of one node's readings, second by second."""

    def __init__(self, spec: NodeSpec, seed: str) -> None:
        self._spec = spec
        self._rng = random.Random(f"counters:{seed}")
        self._gpus = GpuCounterModel(spec, seed)
        self._api_server_cores = 0.0 if spec.head_node else _API_SERVER_CORES
        self._blind_seconds = 0
        self._followed_until_by_pid: dict[int, int] = {}
        self._unsent_fabric_values: list[dict[str, float]] = []
        self._host_labels = {
            "cpus": str(spec.hardware.cpus),
            "processes_visible": str(spec.processes_visible).lower(),
        }
        if spec.instance:
            self._host_labels["instance"] = spec.instance

    def read_machine(
        self, model: ModelSpec, ranks: Sequence[RankWork], conditions: Conditions
    ) -> list[TrueReading]:
        """Returns the readings that exist even while the engine is down: GPUs, host and other processes."""
        spec = self._spec
        end_unix_seconds = ranks[0].unix_second + 1
        totals = add_totals([work.totals for work in ranks])
        foreign_processes = list(self._read_foreign_processes(ranks, conditions))
        # A process on several GPUs has a reading for each, and its CPU time must count once.
        cores_by_process = {process.id: process.values["cpu_cores"] for process in foreign_processes}
        host_values = self._read_cpu(totals, conditions, foreign_cores=sum(cores_by_process.values()))
        host_values |= self._read_disk(model, totals, conditions)
        if spec.hardware.uses_fabric or conditions.fabric_share_lost:
            fabric_values = self._read_fabric(model, totals, conditions)
            if spec.hardware.fabric_kind == "infiniband":
                fabric_values = self._limit_to_infiniband(fabric_values)
            host_values |= fabric_values
        self._blind_seconds = self._blind_seconds + 1 if conditions.nvml_blind else 0
        host_values["gpu_sampler_up"] = int(self._blind_seconds <= _NVML_SILENCE_SECONDS)
        if spec.memory_probe and end_unix_seconds % _MEMORY_PROBE_INTERVAL_SECONDS == 0:
            bytes_per_second = _MEMORY_PROBE_BYTES_PER_SECOND * (1 - conditions.host_memory_share_lost)
            host_values["probe_memory_bytes_per_second"] = bytes_per_second * self._rng.uniform(0.94, 1)
        if spec.clock_offset_seconds is not None:
            host_values["clock_offset_seconds"] = spec.clock_offset_seconds

        gpu_readings = list(self._gpus.read_gpus(model, ranks, conditions))
        readings = [] if conditions.nvml_blind else gpu_readings
        readings.append(TrueReading("host", "host", self._host_labels, host_values))
        if spec.processes_visible:
            readings += _drop_gpu_use(foreign_processes) if conditions.nvml_blind else foreign_processes
        return readings

    def read_engine_processes(
        self, process: EngineProcess, ranks: Sequence[RankWork], conditions: Conditions
    ) -> Iterable[TrueReading]:
        """Returns a reading of the engine's process on each GPU."""
        processes = self._read_engine_processes(process, ranks, conditions)
        return _drop_gpu_use(processes) if conditions.nvml_blind else processes

    def _read_engine_processes(
        self, process: EngineProcess, ranks: Sequence[RankWork], conditions: Conditions
    ) -> Iterator[TrueReading]:
        spec = self._spec
        for index, gpu in enumerate(spec.replica_gpus):
            rank = spec.hardware.find_data_parallel_rank(gpu)
            labels = {"gpu": self._gpus.uuids[index]} | process.replica_labels
            if spec.current_agent and spec.labels_ranks:
                labels["rank"] = str(rank)
            if spec.current_agent and spec.head_node:
                labels["remote_worker"] = "true"
            work = ranks[rank]
            totals = work.totals
            wait_ratio = self._draw_background(spec.healthy_cpu_wait_ratio)
            if self._is_affected_node(conditions):
                # A guest counts stolen time as running, so only a neighbor's delay shows as waiting.
                wait_ratio += totals.cpu_wait_seconds if conditions.cpu_share_lost else 0.0
                wait_ratio += totals.cpu_burst_seconds + (_HOG_WAIT_RATIO if conditions.hog_cores else 0.0)
            yield make_process_reading(
                process.pid + index,
                self._name_engine_process(gpu),
                labels,
                sm_active_ratio=0 if spec.mps_server else self._gpus.credit_time(work, gpu).engine,
                gpu_memory_bytes=_ENGINE_GPU_MEMORY_RATIO * spec.hardware.gpu.memory_bytes,
                cpu_cores=totals.cpu_seconds + (0 if index else self._api_server_cores),
                runqueue_wait_ratio=wait_ratio + totals.frozen_seconds,
                cpu_throttled_ratio=totals.frozen_seconds,
            )

    def _name_engine_process(self, gpu: int) -> str:
        hardware = self._spec.hardware
        rank, tensor_rank = divmod(gpu, hardware.tensor_parallel)
        if tensor_rank:
            return f"VLLM::Worker_TP{tensor_rank}"
        return f"VLLM::EngineCore_DP{rank}" if hardware.data_parallel > 1 else "VLLM::EngineCore"

    def _is_affected_node(self, conditions: Conditions) -> bool:
        """Returns whether a CPU neighbor would be on this node, and not only on the replica's other."""
        return conditions.affected_gpu is None or conditions.affected_gpu in self._spec.replica_gpus

    def _read_foreign_processes(
        self, ranks: Sequence[RankWork], conditions: Conditions
    ) -> Iterator[TrueReading]:
        spec = self._spec
        unix_second = ranks[0].unix_second
        yield from self._gpus.read_foreign_processes(ranks, conditions)
        if self._is_affected_node(conditions):
            if conditions.cpu_share_lost or conditions.hog_cores:
                cores = conditions.hog_cores or spec.hardware.cpus - 3
                yield make_process_reading(_CPU_NEIGHBOR_PID, spec.cpu_neighbor, {}, cpu_cores=cores)
            else:
                yield from self._read_bursts(
                    _CPU_NEIGHBOR_PID, spec.cpu_neighbor, conditions.cpu_bursts, unix_second
                )
        yield from self._read_bursts(
            _BURSTY_DECOY_PID, "log-shipper", conditions.other_core_bursts, unix_second
        )
        if conditions.other_cores_busy:
            yield make_process_reading(_CPU_DECOY_PID, "indexer", {}, cpu_cores=conditions.other_cores_busy)
        if conditions.disk_share_lost:
            yield make_process_reading(_DISK_NEIGHBOR_PID, "backup", {}, cpu_cores=0.5)

    def _read_bursts(
        self, pid: int, name: str, bursts: MicroBursts | None, unix_second: int
    ) -> Iterator[TrueReading]:
        """Yields the reading of a process that uses the CPUs in bursts, if the agent would report it now."""
        cores = bursts.measure_use(unix_second) if bursts else 0.0
        if self._spec.current_agent:
            if cores >= _MIN_REPORTED_CORES:
                self._followed_until_by_pid[pid] = unix_second + _FOLLOWED_SECONDS
            is_reported = unix_second <= self._followed_until_by_pid.get(pid, -1)
        else:
            is_reported = cores >= _FIRST_RELEASE_MIN_REPORTED_CORES
        if is_reported:
            yield make_process_reading(pid, name, {}, cpu_cores=cores)

    def _read_cpu(self, totals: StepTotals, conditions: Conditions, foreign_cores: float) -> dict[str, float]:
        hardware = self._spec.hardware
        processes_per_rank = hardware.local_gpus / hardware.data_parallel
        engine_cores = self._api_server_cores + totals.cpu_seconds * processes_per_rank
        busy_cores = engine_cores + foreign_cores + _BACKGROUND_CORES
        # Only a virtual CPU that wants to run accrues steal, and the host reports a mean over all CPUs.
        stolen_cores = conditions.cpu_share_stolen * busy_cores
        if conditions.cpu_share_stolen:
            stolen_cores += totals.cpu_wait_seconds * processes_per_rank
        neighbor_pressure_ratio = conditions.cpu_share_lost + 0.5 * totals.cpu_burst_seconds
        pressure_ratio = (
            self._draw_background(0.01)
            + (neighbor_pressure_ratio if self._is_affected_node(conditions) else 0.0)
            + 0.03 * (conditions.other_cores_busy + conditions.hog_cores) / hardware.cpus
            + 0.5 * totals.frozen_seconds
        )
        return {
            "cpu_busy_ratio": busy_cores / hardware.cpus,
            "cpu_pressure_ratio": pressure_ratio,
            "cpu_steal_ratio": self._draw_background(0.0005) + stolen_cores / hardware.cpus,
        }

    def _read_disk(self, model: ModelSpec, totals: StepTotals, conditions: Conditions) -> dict[str, float]:
        share_lost = conditions.disk_share_lost
        kv_bytes_per_token = model.kv_bytes_per_token if self._spec.hardware.kv_offload == "disk" else 0.0
        read_bytes = kv_bytes_per_token * totals.loaded_tokens
        written_bytes = kv_bytes_per_token * totals.prefill_tokens
        neighbor_bytes = share_lost * DISK_BYTES_PER_SECOND
        engine_wait_ratio = min(1.0, read_bytes / (DISK_BYTES_PER_SECOND * (1 - share_lost)))
        # The share of the time in which neither the engine nor the neighbor waits for the disk.
        no_wait_ratio = (1 - engine_wait_ratio) * (1 - 0.7 * share_lost)
        return {
            "io_pressure_ratio": self._draw_background(0.002) + 1 - no_wait_ratio,
            "disk_io_seconds": self._draw_background(_IDLE_DISK_IO_SECONDS) / (1 - share_lost) ** 2,
            "disk_read_bytes_per_second": self._draw_background(1e5) + read_bytes + neighbor_bytes,
            "disk_write_bytes_per_second": self._draw_background(1e6) + written_bytes,
        }

    def _read_fabric(self, model: ModelSpec, totals: StepTotals, conditions: Conditions) -> dict[str, float]:
        hardware = self._spec.hardware
        share_lost = conditions.fabric_share_lost
        sent_bytes = _IDLE_FABRIC_BYTES_PER_SECOND
        if hardware.collectives_over == "fabric":
            tokens = totals.output_tokens + totals.prefill_tokens
            sent_bytes += tokens * count_collective_bytes_per_token(model, hardware)
        received_bytes = sent_bytes
        if hardware.kv_offload == "fabric":
            received_bytes += model.kv_bytes_per_token * totals.loaded_tokens
            sent_bytes += model.kv_bytes_per_token * totals.prefill_tokens
        packets = (received_bytes + sent_bytes) / _FABRIC_PACKET_BYTES
        return {
            "fabric_rx_bytes_per_second": received_bytes,
            "fabric_tx_bytes_per_second": sent_bytes,
            "fabric_congestion_per_second": packets * self._draw_background(1e-5 + 0.05 * share_lost**2),
            "fabric_transmit_waits_per_second": packets * self._draw_background(1e-3 + 5 * share_lost),
            "fabric_errors_per_second": int(packets * self._draw_background(2e-5 * share_lost**2)),
        }

    def _limit_to_infiniband(self, fabric_values: dict[str, float]) -> dict[str, float]:
        """Returns what the agent reads of a lossless fabric: a mean every few seconds, with no drops."""
        unsent = self._unsent_fabric_values
        unsent.append(fabric_values)
        if len(unsent) < _INFINIBAND_INTERVAL_SECONDS:
            return {}
        means = {name: statistics.fmean(values[name] for values in unsent) for name in fabric_values}
        unsent.clear()
        return means | {"fabric_congestion_per_second": 0, "fabric_errors_per_second": 0}

    def _draw_background(self, median: float) -> float:
        """Draws a counter's level around its median. It is log-normal, as counts of rare events are."""
        return median * self._rng.lognormvariate(0, _BACKGROUND_SIGMA)


def _drop_gpu_use(processes: Iterable[TrueReading]) -> list[TrueReading]:
    """Returns the readings of these processes as /proc alone gives them, with one for each process."""
    readings_by_id = {}
    for process in processes:
        labels = {name: text for name, text in process.labels.items() if name != "gpu"}
        values = {name: value for name, value in process.values.items() if "gpu" not in METRICS[name].scopes}
        readings_by_id[process.id] = process._replace(labels=labels, values=values)
    return list(readings_by_id.values())

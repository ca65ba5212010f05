"""What a node's host, engine and processes show for one second."""

import random
from collections.abc import Iterator

from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.engine import Engine, Usage
from tailgauge.simulator.gpu_counters import GpuCounters, Row, own_time_ratio, process_row
from tailgauge.simulator.hardware import DISK_BYTES_PER_SECOND, Model, collective_bytes_per_token
from tailgauge.simulator.spec import NodeSpec

_FIRST_ENGINE_PID = 4100
_PIDS_PER_ENGINE = 16
_SERVER_CORES, _BACKGROUND_CORES = 0.6, 0.4
_QUIET_IO_SECONDS = 2e-4
_PROBE_BYTES_PER_SECOND = 11e9
_PROBE_EVERY_SECONDS = 5


class Counters:
    def __init__(self, spec: NodeSpec, seed: str) -> None:
        self._spec = spec
        self._random = random.Random(f"counters:{seed}")
        self._gpus = GpuCounters(spec, self._random)
        self._own = {"deployment": spec.deployment, "replica": spec.node}
        self._host_labels = {
            "cpus": str(spec.hardware.cpus),
            "processes_visible": str(spec.processes_visible).lower(),
        } | ({"instance": spec.instance} if spec.instance else {})

    def machine(self, unix_second: int, model: Model, usage: Usage, conditions: Conditions) -> list[Row]:
        """All that is there whether or not the engine is up."""
        spec = self._spec
        others = list(self._gpus.foreign_processes(usage, conditions))
        if conditions.cpu_share_lost:
            others.append(process_row(8200, spec.cpu_neighbor, {}, cpu_cores=spec.hardware.cpus - 3))
        if conditions.other_cores_busy:
            others.append(process_row(8300, "indexer", {}, cpu_cores=conditions.other_cores_busy))
        if conditions.disk_share_lost:
            others.append(process_row(8400, "backup", {}, cpu_cores=0.5))
        foreign_cores = sum({row.id: row.values["cpu_cores"] for row in others}.values())
        host = self._cpu(usage, conditions, foreign_cores) | self._disk(model, usage, conditions)
        if spec.hardware.uses_fabric or conditions.fabric_share_lost:
            host |= self._fabric(model, usage, conditions)
        if spec.memory_probe and unix_second % _PROBE_EVERY_SECONDS == 0:
            left = 1 - conditions.host_memory_share_lost
            host["probe_memory_bytes_per_second"] = (
                _PROBE_BYTES_PER_SECOND * left * self._random.uniform(0.94, 1)
            )
        if spec.clock_offset_seconds is not None:
            host["clock_offset_seconds"] = spec.clock_offset_seconds
        return [
            *self._gpus.gpus(model, usage, conditions),
            Row("host", "host", self._host_labels, host),
            *(others if spec.processes_visible else ()),
        ]

    def engine(
        self, engine: Engine, restarts: int, config: str, usage: Usage, conditions: Conditions
    ) -> Iterator[Row]:
        spec, pid = self._spec, _FIRST_ENGINE_PID + _PIDS_PER_ENGINE * restarts
        if spec.engine_series:
            labels = {"kind": "vllm", "model": engine.model.name, "config": config} | self._own
            series_id = f"{spec.deployment}:{pid}" if restarts else spec.deployment
            yield Row("engine", series_id, labels, self._engine_state(engine, usage))
        # The guest cannot tell stolen time from running, but a frozen cgroup's threads do wait.
        crowded_seconds = usage.cpu_wait_seconds if conditions.cpu_share_lost else 0.0
        for rank in range(spec.hardware.local_gpus):
            yield process_row(
                pid + rank,
                f"VLLM::Worker_TP{rank}" if rank else "VLLM::EngineCore",
                {"gpu": self._gpus.uuids[rank]} | self._own,
                sm_active_ratio=0 if spec.mps_server else own_time_ratio(usage, conditions, rank),
                gpu_memory_bytes=0.85 * spec.hardware.gpu.memory_bytes,
                cpu_cores=usage.cpu_seconds + (0 if rank else _SERVER_CORES),
                runqueue_wait_ratio=self._background(0.004) + crowded_seconds + usage.frozen_seconds,
                cpu_throttled_ratio=usage.frozen_seconds,
            )

    def _engine_state(self, engine: Engine, usage: Usage) -> dict[str, float]:
        values: dict[str, float] = {
            "requests_running": engine.running,
            "requests_waiting": engine.waiting,
            "kv_cache_ratio": engine.kv_cache_ratio,
            "preemptions_per_second": usage.preemptions,
            "output_tokens_per_second": usage.output_tokens,
            "prefill_tokens_per_second": usage.prefill_tokens,
        }
        if usage.looked_up_tokens:
            values["prefix_cache_hit_ratio"] = usage.cached_tokens / usage.looked_up_tokens
        if self._spec.exact_engine_rates:
            values["requests_decoding"] = usage.token_gap_seconds
            values["token_gaps_per_second"] = usage.token_gaps
            values["requests_finished_per_second"] = sum(not request.aborted for request in usage.finished)
        return values

    def _cpu(self, usage: Usage, conditions: Conditions, foreign_cores: float) -> dict[str, float]:
        hardware, stolen = self._spec.hardware, conditions.cpu_share_stolen
        own_cores = _SERVER_CORES + usage.cpu_seconds * hardware.local_gpus
        cores = own_cores + foreign_cores + _BACKGROUND_CORES
        # Only a virtual CPU that wants to run accrues steal, and the host's figure is a mean over all.
        stolen_cores = stolen * cores + (usage.cpu_wait_seconds * hardware.local_gpus if stolen else 0)
        return {
            "cpu_busy_ratio": cores / hardware.cpus,
            "cpu_pressure_ratio": self._background(0.01)
            + conditions.cpu_share_lost
            + 0.03 * conditions.other_cores_busy / hardware.cpus
            + 0.5 * usage.frozen_seconds,
            "cpu_steal_ratio": self._background(0.0005) + stolen_cores / hardware.cpus,
        }

    def _disk(self, model: Model, usage: Usage, conditions: Conditions) -> dict[str, float]:
        lost = conditions.disk_share_lost
        kv_bytes = model.kv_bytes_per_token if self._spec.hardware.kv_offload == "disk" else 0.0
        read_bytes = kv_bytes * usage.loaded_tokens
        waiting = min(1.0, read_bytes / (DISK_BYTES_PER_SECOND * (1 - lost)))
        return {
            "io_pressure_ratio": self._background(0.002) + 1 - (1 - waiting) * (1 - 0.7 * lost),
            "disk_io_seconds": self._background(_QUIET_IO_SECONDS) / (1 - lost) ** 2,
            "disk_read_bytes_per_second": self._background(1e5) + read_bytes + lost * DISK_BYTES_PER_SECOND,
            "disk_write_bytes_per_second": self._background(1e6) + kv_bytes * usage.prefill_tokens,
        }

    def _fabric(self, model: Model, usage: Usage, conditions: Conditions) -> dict[str, float]:
        hardware, lost = self._spec.hardware, conditions.fabric_share_lost
        received = sent = 1e5
        if hardware.collectives_over == "fabric":
            tokens = usage.output_tokens + usage.prefill_tokens
            received = sent = sent + tokens * collective_bytes_per_token(model, hardware)
        if hardware.kv_offload == "fabric":
            received += model.kv_bytes_per_token * usage.loaded_tokens
            sent += model.kv_bytes_per_token * usage.prefill_tokens
        packets = (received + sent) / 4096
        return {
            "fabric_rx_bytes_per_second": received,
            "fabric_tx_bytes_per_second": sent,
            "fabric_congestion_per_second": packets * self._background(1e-5 + 0.05 * lost**2),
            "fabric_transmit_waits_per_second": packets * self._background(1e-3 + 5 * lost),
            "fabric_errors_per_second": int(packets * self._background(2e-5 * lost**2)),
        }

    def _background(self, median: float) -> float:
        """Counters of rare events are skewed, and never quite still."""
        return median * self._random.lognormvariate(0, 0.3)

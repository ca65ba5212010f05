"""Runs one simulated replica second by second, and collects what its node's agent would send."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from tailgauge.simulator.arrivals import ArrivalGenerator, SimulatedRequest
from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.engine import SimulatedEngine, StepTotals
from tailgauge.simulator.hardware import ModelSpec
from tailgauge.simulator.noise import DriftGenerator
from tailgauge.simulator.spec import EngineRestart, NodeSpec
from tailgauge.simulator.telemetry.counters import NodeCounterModel
from tailgauge.simulator.telemetry.engine_endpoint import SimulatedEndpoint
from tailgauge.simulator.telemetry.gap_spans import GapSpanWriter
from tailgauge.simulator.telemetry.readings import EngineProcess, RankWork, TrueReading
from tailgauge.simulator.telemetry.sampling import NoisySampler
from tailgauge.simulator.telemetry.scrapes import PrometheusSampler
from tailgauge.simulator.telemetry.spans import SimulatedSpanWriter
from tailgauge_agent.shared import protocol
from tailgauge_agent.shared.otlp.messages import Export, ScopeSpans

_SAMPLE_INTERVAL_MS = 1000
_FIRST_ENGINE_PID = 4100
_PIDS_PER_ENGINE = 16  # Each restart moves the engine's pids on by this many.
_NAMESPACE = "llm"
# vLLM gives a request to the data-parallel rank with the least load, and counts a waiting request this often.
_WAITING_REQUEST_WEIGHT = 4


class SimulatedNode:
    """A node with one replica and its agent. The same spec, start and seed always give the same data.

    The second node of a replica runs the same steps as its head, from the same seed. It sends only samples.
    `observe` is called with each second's true totals of each data-parallel rank, for scoring a diagnosis.
    """

    def __init__(
        self,
        spec: NodeSpec,
        start_unix_seconds: int,
        seed: int = 0,
        observe: Callable[[list[StepTotals]], None] | None = None,
    ) -> None:
        self._spec = spec
        self._unix_second = start_unix_seconds
        self._observe = observe
        # Each part has a separate random generator, so a decoy or a lost sample changes no request.
        self._replica_seed = f"{spec.replica}:{start_unix_seconds}:{seed}"
        node_seed = f"{spec.node}:{start_unix_seconds}:{seed}"
        self._arrivals = ArrivalGenerator(spec.workload, spec.aborted_ratio, self._replica_seed)
        self._drift = DriftGenerator(spec.drift_ratio, spec.noise, self._replica_seed)
        self._span_writer = SimulatedSpanWriter(spec, node_seed)
        self._counters = NodeCounterModel(spec, node_seed)
        self._node_seed = node_seed
        self._sampler = (
            PrometheusSampler(spec, spec.prometheus, node_seed)
            if spec.prometheus
            else NoisySampler(spec, node_seed)
        )
        self._config_labels = {"config": spec.config, **spec.config_labels}
        self._pod = spec.pod
        self._future_restarts = deque(sorted(spec.restarts, key=lambda restart: restart.at_unix_seconds))
        self._last_restart = EngineRestart(start_unix_seconds, down_seconds=0)
        self._start_engines(spec.model, start_unix_seconds, self._replica_seed)

    def advance(self, until_unix_seconds: int) -> tuple[Export, dict[str, Any]]:
        """Runs up to this time, and returns the spans and the batch of samples since the last call."""
        export = Export()
        scope = self._span_writer.add_resource(export, self._model)
        readings: list[protocol.Reading] = []
        while self._unix_second < until_unix_seconds:
            while self._future_restarts and self._future_restarts[0].at_unix_seconds <= self._unix_second:
                self._restart_engines(self._future_restarts.popleft())
                scope = self._span_writer.add_resource(export, self._model)
            self._run_second(scope, readings)
        batch = protocol.build_sample_batch(self._spec.node, _SAMPLE_INTERVAL_MS, readings)
        # GPUs come first and by index, even if the first sample of one was late or lost.
        batch["series"].sort(key=lambda series: float(series["labels"].get("index", math.inf)))
        return export if self._spec.has_spans else Export(), batch

    def _start_engines(self, model: ModelSpec, start_unix_seconds: int, seed: str) -> None:
        """Starts a process for each data-parallel rank, with the plugin if the node has that."""
        spec = self._spec
        self._model = model
        self._engines: list[SimulatedEngine] = []
        self._gap_writers: dict[int, GapSpanWriter] = {}
        for rank in range(spec.hardware.data_parallel):
            rank_seed = f"{seed}:rank {rank}" if rank else seed
            self._engines.append(SimulatedEngine(spec, model, start_unix_seconds, rank_seed))
            if spec.token_gaps == "plugin" and spec.has_spans:
                rank_label = rank if spec.labels_ranks else None
                self._gap_writers[rank] = GapSpanWriter(start_unix_seconds, rank_label, rank_seed)
        self._process = self._describe_process()
        self._endpoint = SimulatedEndpoint(spec, self._process, self._engines, self._node_seed)

    def _describe_process(self) -> EngineProcess:
        spec = self._spec
        restart_count = len(spec.restarts) - len(self._future_restarts)
        pid = _FIRST_ENGINE_PID + _PIDS_PER_ENGINE * restart_count
        series_id = f"{spec.deployment}:{pid}" if restart_count else spec.deployment
        labels = {"deployment": spec.deployment, "replica": self._pod or spec.replica}
        if self._pod:
            labels |= {"pod": self._pod, "namespace": _NAMESPACE}
        return EngineProcess(pid, series_id, labels, self._config_labels)

    def _restart_engines(self, restart: EngineRestart) -> None:
        self._last_restart = restart
        self._pod = restart.pod or self._pod
        if restart.config:
            self._config_labels = {"config": restart.config, **(restart.config_labels or {})}
        self._start_engines(
            restart.model or self._model,
            max(self._unix_second, restart.at_unix_seconds + restart.down_seconds),
            f"{self._replica_seed}:{self._unix_second}",
        )

    def _run_second(self, scope: ScopeSpans, readings: list[protocol.Reading]) -> None:
        """Runs one second, and adds its spans and its readings."""
        start = self._unix_second
        end = start + 1
        self._unix_second = end
        restart = self._last_restart
        conditions = self._spec.conditions(start)
        arrived = self._arrivals.draw_second(start, conditions)
        drift = self._drift.draw_second(start)

        true_readings: list[TrueReading] = []
        # While the engine is down its requests are dropped, as a router would send them elsewhere.
        if start < restart.at_unix_seconds + restart.down_seconds:
            ranks = [RankWork(start, StepTotals(), conditions)] * len(self._engines)
        else:
            for request in arrived:
                if request.rejected:
                    self._span_writer.write(scope, request)
                else:
                    self._submit(request)
            ranks = [self._run_rank(rank, start, conditions, drift) for rank in range(len(self._engines))]
            ranks[0].totals.rejections = sum(request.rejected for request in arrived)
            true_readings += self._endpoint.read(ranks, conditions.stalled)
            true_readings += self._counters.read_engine_processes(self._process, ranks, conditions)
        true_readings += self._counters.read_machine(self._model, ranks, conditions)
        readings += self._sampler.read(end, true_readings)

        for work in ranks if self._spec.has_spans else ():
            for request in work.totals.finished:
                self._span_writer.write(scope, request)
        for rank, gap_writer in self._gap_writers.items():
            gap_writer.write(scope, ranks[rank].totals.step_gaps, end)
        if self._observe:
            self._observe([work.totals for work in ranks])

    def _submit(self, request: SimulatedRequest) -> None:
        engine = min(
            self._engines, key=lambda engine: engine.running + _WAITING_REQUEST_WEIGHT * engine.waiting
        )
        engine.submit(request)

    def _run_rank(self, rank: int, unix_second: int, conditions: Conditions, drift: float) -> RankWork:
        """Runs one second of one data-parallel rank, which a fault on another rank's GPU does not slow."""
        gpu = conditions.affected_gpu
        if gpu is not None and self._spec.hardware.find_data_parallel_rank(gpu) != rank:
            conditions = conditions.without_gpu_faults()
        cold_cpu_seconds = self._last_restart.compute_cold_cpu_seconds(unix_second)
        totals = self._engines[rank].run_until(unix_second + 1, conditions, drift, cold_cpu_seconds)
        return RankWork(unix_second, totals, conditions)

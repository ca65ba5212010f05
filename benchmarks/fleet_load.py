"""1,000 GPUs at 4 Hz and 5,000 requests a second, in real time, with troubles. `scale.py` runs it.

A few nodes are simulated beforehand, and each healthy one is sent under many names.
"""

import heapq
import json
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from loading import Collector, Template, collector

from tailgauge.model.causes import Cause
from tailgauge.simulator.arrivals import Workload
from tailgauge.simulator.conditions import CALM, Conditions
from tailgauge.simulator.fleet import LLAMA_8B, LLAMA_70B, TENANTS
from tailgauge.simulator.hardware import Hardware
from tailgauge.simulator.node import Node, NodeSpec
from tailgauge_agent.otlp.over_http import JSON, PROTOBUF
from tailgauge_agent.protocol import AMOUNTS, METRICS

GPUS = 1000
REQUESTS_PER_GPU_SECOND = 5
HISTORY_SECONDS = 600  # Sent as fast as it is taken, for the baselines.

_SPAN_SECONDS, _SAMPLE_SECONDS, _OLD_SECONDS = 5, 5, 30  # As the SDK and the agent send, and for the history.
_HEALTHY_KINDS = 3
_TROUBLE_SECONDS, _TROUBLE_EVERY_SECONDS = 90, 12
_TROUBLES = 2 * [
    (Cause.GPU_NEIGHBOR, Conditions(gpu_share_lost=0.3)),
    (Cause.CPU_NEIGHBOR, Conditions(cpu_share_lost=0.6)),
    (Cause.GPU_THROTTLING, Conditions(troubled_gpu=0, clock_ratio=0.5, clock_event="thermal")),
    (Cause.GPU_NEIGHBOR, Conditions(gpu_share_lost=0.2)),
]
_NOISE = 0.02
_SENDERS = 8


class Parcel(NamedTuple):
    due: int
    content: Template | bytes


@dataclass(frozen=True)
class Plan:
    gpus_per_replica: int
    start: int
    live: int  # When the history ends,
    troubles: int  # and the first trouble begins.

    @property
    def end(self) -> int:
        return self.onset(len(_TROUBLES) - 1) + _TROUBLE_SECONDS

    def onset(self, number: int) -> int:
        return self.troubles + number * _TROUBLE_EVERY_SECONDS


def simulate(plan: Plan, seed: int, conditions: Callable[[float], Conditions]) -> list[Parcel]:
    size = plan.gpus_per_replica
    workload = Workload(REQUESTS_PER_GPU_SECOND * size, median_prompt_tokens=150, median_output_tokens=60)
    spec = NodeSpec("node-###", "model-@@", LLAMA_70B if size > 2 else LLAMA_8B, workload, conditions)
    spec = replace(spec, hardware=Hardware(tensor_parallel=size), tenants=TENANTS, request_ids=True)
    # Spans and samples go at different paces, so the same node is run for each.
    of_spans, of_samples = (Node(spec, plan.start, seed) for _ in range(2))
    draw, history = np.random.default_rng(seed), range(plan.start + _OLD_SECONDS, plan.live + 1, _OLD_SECONDS)

    def times(step_seconds: int) -> list[int]:
        return [*history, *range(history[-1] + step_seconds, plan.end, step_seconds)]

    parcels = [Parcel(due, Template(of_spans.advance(due)[0])) for due in times(_SPAN_SECONDS)]
    parcels += [Parcel(due, _at_4_hz(of_samples.advance(due)[1], draw)) for due in times(_SAMPLE_SECONDS)]
    return sorted(parcels, key=lambda parcel: parcel.due)


def _at_4_hz(batch: dict[str, Any], draw: np.random.Generator) -> bytes:
    """The simulator steps by seconds. Each quarter gets its own noise, or it would compress too well."""
    for series in (one for one in batch["series"] if one["scope"] == "gpu"):
        series["interval_ms"] = 250
        quarters = [at_ms - before_ms for at_ms in series["time_unix_ms"] for before_ms in (750, 500, 250, 0)]
        series["time_unix_ms"] = (quarters - draw.integers(0, 3, len(quarters))).tolist()
        for name, column in series["values"].items():
            values = np.repeat(np.array(column, float), 4) / (4 if name in AMOUNTS else 1)
            if name.endswith(("_ratio", "_per_second", "_watts")):
                values = np.minimum(values * draw.normal(1, _NOISE, len(values)), METRICS[name].maximum)
            series["values"][name] = [
                None if one != one else round(one, 6 * (one < 1000)) for one in values.tolist()
            ]
    return json.dumps(batch, separators=(",", ":")).encode()


def simulate_fleet(plan: Plan) -> list[list[Parcel]]:
    """By node, the troubled ones first."""

    def troubled(number: int) -> Callable[[float], Conditions]:
        return lambda now: _TROUBLES[number][1] if 0 <= now - plan.onset(number) < _TROUBLE_SECONDS else CALM

    nodes = [simulate(plan, number, troubled(number)) for number in range(len(_TROUBLES))]
    healthy = [simulate(plan, 100 + kind, lambda _: CALM) for kind in range(_HEALTHY_KINDS)]
    return nodes + [
        healthy[number % len(healthy)] for number in range(len(nodes), GPUS // plan.gpus_per_replica)
    ]


class Feed:
    """Each node's batches in order, none before its time, and the nodes out of step with each other."""

    def __init__(self, target: Collector, nodes: list[list[Parcel]]) -> None:
        self.delays: list[tuple[int, float, int]] = []  # When each was due, its delay, and its refusals.
        self._target, self._nodes, self._lock = target, nodes, threading.Lock()
        self._next = [(self._due(number, 0), number, 0) for number in range(len(nodes))]

    def run(self, _: int) -> None:
        while True:
            with self._lock:
                if not self._next:
                    return
                due, number, place = heapq.heappop(self._next)
            time.sleep(max(due - time.time(), 0))
            content = self._nodes[number][place].content
            is_spans = isinstance(content, Template)
            body = content.fresh() if isinstance(content, Template) else content
            body = body.replace(b"node-###", b"node-%03d" % number).replace(
                b"model-@@", b"model-%02d" % (number % 20)
            )
            body = body.replace(b"GPU-", b"%04d" % number)
            path, kind = ("/v1/traces", PROTOBUF) if is_spans else ("/v1/samples", JSON)
            refusals = self._target.post(path, body, kind, gzipped=True)
            self.delays.append((int(due), time.time() - due, refusals))
            if place + 1 < len(self._nodes[number]):
                with self._lock:
                    heapq.heappush(self._next, (self._due(number, place + 1), number, place + 1))

    def _due(self, number: int, place: int) -> float:
        """Healthy nodes are a little late, each by its own amount, to spread the load."""
        late_seconds = (number >= len(_TROUBLES)) * (number * 0.618 % 1) * _SPAN_SECONDS
        return self._nodes[number][place].due + late_seconds


def watch(target: Collector, plan: Plan) -> tuple[dict[int, float], set[tuple[str, str]], list[float]]:
    """When each trouble's incident opened with its cause, any other outside cause, and the analysis's lag."""
    opened: dict[int, float] = {}
    wrong, lags = set(), []
    time.sleep(max(plan.troubles - time.time(), 0))
    while (now := time.time()) < plan.end:
        for node, cause in target.sql("SELECT node, cause FROM incidents"):
            number = int(node.removeprefix("node-"))
            if number < len(_TROUBLES) and cause == _TROUBLES[number][0]:
                opened.setdefault(number, now - plan.onset(number))
            elif Cause(cause).kind.is_outside:
                wrong.add((node, cause))
        lags.append(now - target.metric("tailgauge_analysed_until_timestamp_seconds"))
        time.sleep(1)
    return opened, wrong, lags


def causes_on(target: Collector, number: int) -> list[str]:
    return [cause for (cause,) in target.sql(f"SELECT cause FROM incidents WHERE node = 'node-{number:03}'")]


def print_sizes(target: Collector) -> None:
    """As the tables stand, with whatever room the rewriting of chunks has left unused."""
    [(requests,)] = target.sql("SELECT count(*) FROM requests")
    whole = target.size_bytes("pg_total_relation_size", "requests") / requests
    by_id = (
        sum(target.size_bytes("pg_relation_size", f"requests_by_{one}") for one in ("trace", "id")) / requests
    )
    print(f"  A request with its key: {whole - by_id:.0f} bytes. Look-up by id: {by_id:.0f} more.")
    # A chunk's head has its number of samples. A row's head and its key take 76 bytes.
    rows = target.sql(
        """SELECT scope, sum(get_byte(samples, 1) + 256 * get_byte(samples, 2)),
        sum(pg_column_size(samples) + 76) FROM sample_chunks JOIN series USING (series_id) GROUP BY scope"""
    )
    count, own_bytes = next(row[1:] for row in rows if row[0] == "gpu")
    share = own_bytes / sum(row[2] for row in rows)
    on_disk = target.size_bytes("pg_total_relation_size", "sample_chunks") * share / count
    print(f"  A GPU sample with its key: {on_disk:.0f} bytes on disk, {own_bytes / count:.0f} in use.")
    print(f"  Samples of processes, engines and hosts add {1 / share - 1:.0%}.")


def main(gpus_per_replica: int = 8, lead_seconds: int = 420) -> None:
    """`lead_seconds` are for simulating, and for the collector to take in the history and learn from it."""
    now = int(time.time()) // _OLD_SECONDS * _OLD_SECONDS
    live = now + lead_seconds // 2 // _OLD_SECONDS * _OLD_SECONDS
    plan = Plan(gpus_per_replica, live - HISTORY_SECONDS, live, now + lead_seconds)
    nodes = simulate_fleet(plan)
    with collector() as target, ThreadPoolExecutor(_SENDERS) as threads:
        feed = Feed(target, nodes)
        feeding = threads.map(feed.run, range(_SENDERS))
        time.sleep(max(plan.troubles - time.time(), 0))
        cpu_before, began = target.cpu_seconds, time.time()
        opened, wrong, lags = watch(target, plan)
        cores = (target.cpu_seconds - cpu_before) / (time.time() - began)
        list(feeding)
        [(count,)] = target.sql(
            f"SELECT count(*) FROM requests WHERE end_time >= to_timestamp({plan.troubles})"
        )
        _, delays, refusals = np.array([one for one in feed.delays if one[0] >= plan.troubles]).T
        (p50, p99), times = np.quantile(delays, [0.5, 0.99]), sorted(map(round, opened.values()))
        print(
            f"{GPUS:,} GPUs in {len(nodes)} replicas, {count / (plan.end - plan.troubles):,.0f} requests/s:",
            f"Batches took {p50:.2f} s at P50 and {p99:.2f} s at P99, with {refusals.sum():.0f} refusals.",
            f"{len(opened)} of {len(_TROUBLES)} incidents opened with their cause, after {times} s.",
            *(
                f"Missed: {cause} on node {number}, which has {causes_on(target, number) or 'no incident'}."
                for number, (cause, _) in enumerate(_TROUBLES)
                if number not in opened
            ),
            f"Other outside causes on record at any moment: {sorted(wrong) or 'none'}.",
            f"The longest wait for analysis: {statistics.median(lags):.0f} s, at worst {max(lags):.0f} s.",
            f"The collector took {cores:.2f} cores, and {target.peak_megabytes:.0f} MB at its peak.",
            sep="\n  ",
        )
        print_sizes(target)

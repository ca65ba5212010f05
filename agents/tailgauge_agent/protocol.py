"""What agents and the collector agree on: attributes, the batch format, metrics and the histogram."""

import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

AGENT_HTTP_PORT = 14318
AGENT_GRPC_PORT = 14317

BATCH_VERSION = 1
# The scopes of a series, and the labels that are kept for each.
_POD_LABELS = ("pod", "pod_uid", "namespace")
LABELS = {
    "gpu": (
        *("model", "index", "driver", "pcie_switch", "pcie_max_link", "hbm_peak_bytes_per_second"),
        *("mig_parent", "processes_visible", "pods", "deployment", "simulated"),
    ),
    "process": ("pid", "name", "container", *_POD_LABELS, "gpu", "deployment", "replica", "simulated"),
    "host": ("cpus", "instance", "processes_visible", "simulated"),
    "engine": ("kind", "model", "config", *_POD_LABELS, "deployment", "replica", "simulated"),
}

# Span resource attributes. Of several, the first that is set wins.
DEPLOYMENT_KEY = "tailgauge.deployment"
DEPLOYMENT_KEYS = (DEPLOYMENT_KEY, "service.name")
NODE_KEYS = ("k8s.node.name", "host.name")
GPUS_KEY = "tailgauge.gpus"
REPLICA_KEY = "tailgauge.replica"
TENANT_KEY = "tailgauge.tenant"
MODEL_KEY = "tailgauge.model"
SIMULATED_KEY = "tailgauge.simulated"
POD_KEY = "k8s.pod.name"
POD_UID_KEY = "k8s.pod.uid"
NAMESPACE_KEY = "k8s.namespace.name"
INSTANCE_KEY = "service.instance.id"
DEFAULT_DEPLOYMENT = "unknown_service"  # What the OpenTelemetry SDKs call a service without a name.
VANTAGE_KEY = "tailgauge.vantage"  # "engine", "gateway" or "client".
SOURCE_KEY = "tailgauge.source"  # What made a `CALL_SPAN`.
TAP_SOURCE, CANARY_SOURCE, BENCHMARK_SOURCE = "tap", "canary", "benchmark"
UNTIMED_SOURCE = "benchmark without times"  # They were made up, and show only the order.

VLLM_REQUEST_SPAN = "llm_request"
CALL_SPAN = "tailgauge.request"  # See `taps.calls`.
GAPS_SPAN = "tailgauge.token_gaps"  # An engine's gaps of a few seconds, of no one request.
GAP_HISTOGRAM_KEY = "tailgauge.token_gap_histogram"  # Base64 of `HISTOGRAM_ENTRY`s.
GAP_LIST_KEY = "tailgauge.token_gap_seconds"  # Base64 of little-endian doubles.
GAP_TOKENS_KEY = "tailgauge.gap_tokens"  # On a `GAPS_SPAN`: the tokens that ended its gaps, if it is known.
# Events whose times are read.
FIRST_TOKEN_EVENTS = (
    "First Token Stream Event",
    "gen_ai.content.completion.chunk",
    "llm.content.completion.chunk",
)
QUEUE_EVENT, COMPUTE_EVENT = "QUEUE_START", "COMPUTE_START"
TPOT_KEY = "gen_ai.latency.time_per_output_token"  # On a `CALL_SPAN` that has no count of tokens.
ABORTED = "aborted"  # The `error.type` of a request whose client left.


class Metric(NamedTuple):
    code: int  # Stored in place of the name: never change or reuse one.
    scopes: tuple[str, ...]
    maximum: float  # A value outside the range is unknown.
    minimum: float = 0


METRICS: Mapping[str, Metric] = {
    "hbm_bandwidth_ratio": Metric(1, ("gpu",), 1),
    "sm_active_ratio": Metric(2, ("gpu", "process"), 1),
    "sm_occupancy_ratio": Metric(3, ("gpu",), 1),
    "tensor_active_ratio": Metric(4, ("gpu",), 1),
    "pcie_rx_bytes_per_second": Metric(5, ("gpu",), 1e12),
    "pcie_tx_bytes_per_second": Metric(6, ("gpu",), 1e12),
    "nvlink_rx_bytes_per_second": Metric(7, ("gpu",), 1e14),
    "nvlink_tx_bytes_per_second": Metric(8, ("gpu",), 1e14),
    "sm_clock_mhz": Metric(9, ("gpu",), 1e4),
    "clock_event_reasons": Metric(10, ("gpu",), 2**24),  # A bit mask; float32 is exact up to here.
    "power_watts": Metric(11, ("gpu",), 1e4),
    "temperature_celsius": Metric(12, ("gpu",), 200),
    "gpu_memory_bytes": Metric(13, ("gpu", "process"), 1e14),
    "cpu_cores": Metric(14, ("process",), 1e4),
    "runqueue_wait_ratio": Metric(15, ("process",), 1),
    "cpu_throttled_ratio": Metric(16, ("process",), 1),
    "cpu_busy_ratio": Metric(17, ("host",), 1),
    "cpu_pressure_ratio": Metric(18, ("host",), 1),
    "cpu_steal_ratio": Metric(19, ("host",), 1),
    "io_pressure_ratio": Metric(20, ("host",), 1),
    "fabric_congestion_per_second": Metric(21, ("host",), 1e12),
    "requests_running": Metric(22, ("engine",), 1e7),
    "requests_waiting": Metric(23, ("engine",), 1e7),
    "kv_cache_ratio": Metric(24, ("engine",), 1),
    "preemptions_per_second": Metric(25, ("engine",), 1e7),
    "prefix_cache_hit_ratio": Metric(26, ("engine",), 1),
    "output_tokens_per_second": Metric(27, ("engine",), 1e9),
    "prefill_tokens_per_second": Metric(28, ("engine",), 1e10),
    "hbm_bytes_per_second": Metric(29, ("gpu",), 1e14),
    "gpu_available": Metric(30, ("gpu",), 1),
    "pcie_link_generation": Metric(31, ("gpu",), 10),
    "pcie_link_width": Metric(32, ("gpu",), 32),
    "power_capped_ratio": Metric(33, ("gpu",), 1),
    "thermal_slowdown_ratio": Metric(34, ("gpu",), 1),
    "power_brake_ratio": Metric(35, ("gpu",), 1),
    "xid_code": Metric(36, ("gpu",), 1e4),
    "energy_joules": Metric(37, ("gpu",), 1e7),
    "pcie_replays": Metric(38, ("gpu",), 1e9),
    "xid_errors": Metric(39, ("gpu",), 1e6),
    "ecc_corrected_errors": Metric(40, ("gpu",), 1e12),
    "ecc_uncorrected_errors": Metric(41, ("gpu",), 1e12),
    # Lower-grade readings: shares of time with any activity, and glimpses of 20 ms.
    "gpu_busy_time_ratio": Metric(42, ("gpu",), 1),
    "memory_busy_time_ratio": Metric(43, ("gpu",), 1),
    "pcie_rx_spot_bytes_per_second": Metric(44, ("gpu",), 1e12),
    "pcie_tx_spot_bytes_per_second": Metric(45, ("gpu",), 1e12),
    "memory_pressure_ratio": Metric(46, ("host",), 1),
    "disk_read_bytes_per_second": Metric(47, ("host",), 1e13),
    "disk_write_bytes_per_second": Metric(48, ("host",), 1e13),
    "disk_io_seconds": Metric(49, ("host",), 3600),
    "fabric_errors_per_second": Metric(50, ("host",), 1e12),
    "fabric_transmit_waits_per_second": Metric(51, ("host",), 1e13),
    "fabric_rx_bytes_per_second": Metric(52, ("host",), 1e13),
    "fabric_tx_bytes_per_second": Metric(53, ("host",), 1e13),
    "gpu_sampler_up": Metric(54, ("host",), 1),
    "clock_offset_seconds": Metric(55, ("host",), 1e10, minimum=-1e10),
    "requests_finished_per_second": Metric(56, ("engine",), 1e7),
    # From the sum and the count of the engine's token gaps, so their ratio is the exact mean gap.
    "requests_decoding": Metric(57, ("engine",), 1e7),
    "token_gaps_per_second": Metric(58, ("engine",), 1e9),
    "probe_memory_bytes_per_second": Metric(59, ("host",), 1e13),
    # Set by the collector: the part of the offset that it has taken off this node's times.
    "clock_correction_seconds": Metric(60, ("host",), 1e10, minimum=-1e10),
}

# These count what happened since their last value in the series, so they are added up and not averaged.
AMOUNTS = frozenset(
    {"energy_joules", "pcie_replays", "xid_errors", "ecc_corrected_errors", "ecc_uncorrected_errors"}
)

# Bucket i holds durations in (GROWTH**(i-1), GROWTH**i] seconds, so that one value stands for
# all of them within 0.5%. A histogram is a run of (bucket, count) entries. A bucket may repeat,
# which makes the concatenation of two histograms their sum.
HISTOGRAM_ERROR = 0.005
HISTOGRAM_GROWTH = (1 + HISTOGRAM_ERROR) / (1 - HISTOGRAM_ERROR)
HISTOGRAM_ZERO_BUCKET = math.floor(math.log(1e-9, HISTOGRAM_GROWTH))  # Also takes all under a nanosecond.
HISTOGRAM_ENTRY = struct.Struct("<hI")


class Reading(NamedTuple):
    """One source's values for the interval that ends at `time_unix_ms`. Unknown values are left out."""

    scope: str
    id: str
    labels: Mapping[str, str]
    time_unix_ms: int
    interval_ms: int
    values: Mapping[str, float]


def keep_possible(values: Mapping[str, float], problems: dict[str, str]) -> dict[str, float]:
    """The values that are in range, rounded. Each of the others gets a reason in `problems`."""
    kept = {}
    for name, value in values.items():
        metric = METRICS[name]
        if metric.minimum <= value <= metric.maximum:
            kept[name] = round(value, 6) if value < 1000 else round(value)
            if problems:
                problems.pop(name, None)
        else:
            problems[name] = f"its source gave the impossible value {value:g}"
    return kept


def build_batch(node: str, interval_ms: int, readings: Iterable[Reading]) -> dict[str, Any]:
    """The body of `POST /v1/samples`, as JSON data."""
    by_series: dict[tuple[str, str, str | None, int], list[Reading]] = {}
    for reading in readings:
        key = (reading.scope, reading.id, reading.labels.get("gpu"), reading.interval_ms)
        by_series.setdefault(key, []).append(reading)
    series = [_series(rows, interval_ms) for rows in by_series.values()]
    return {"version": BATCH_VERSION, "node": node, "interval_ms": interval_ms, "series": series}


def _series(rows: list[Reading], batch_interval_ms: int) -> dict[str, Any]:
    last = rows[-1]
    names = sorted({name for row in rows for name in row.values})
    series: dict[str, Any] = {
        "scope": last.scope,
        "id": last.id,
        "labels": dict(last.labels),
        "time_unix_ms": [row.time_unix_ms for row in rows],
        "values": {name: [row.values.get(name) for row in rows] for name in names},
    }
    if last.interval_ms != batch_interval_ms:
        series["interval_ms"] = last.interval_ms
    return series

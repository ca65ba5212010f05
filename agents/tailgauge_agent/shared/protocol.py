"""The wire format between agents and the collector.

It defines the span attributes that tailgauge adds, the metrics that a sample can hold, the JSON of a batch
of samples, and the encoding of a histogram. All of these are stored or sent, so they can be added to but
not changed. The vLLM plugin and the NVML child process import this, so use only the standard library.
"""

import math
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

AGENT_HTTP_PORT = 14318
AGENT_GRPC_PORT = 14317

BATCH_VERSION = 1  # The `version` field of a batch of samples.

# Where a series was read. The agent's own series have no such label.
ORIGIN_LABEL = "origin"
PROMETHEUS_ORIGIN = "prometheus"

# A series of this scope holds one of an engine's histograms. A sample is known if its `sum_seconds` is, and a
# bucket without a value is then empty. Most buckets nearly always are, so this spares most of the space.
LATENCY_SCOPE = "latency"
LATENCY_METRICS = ("ttft", "token_gap", "tpot", "e2e")  # The values of its label `metric`.
LATENCY_INTERVAL_MS = 5000  # The agent sends each histogram this often.
MAX_BUCKETS = 128
# Bucket i counts the latencies above edge i - 1, up to edge i. The bucket after the last edge has no limit.
BUCKET_METRICS = tuple(f"bucket_{index}" for index in range(MAX_BUCKETS))
_FIRST_BUCKET_CODE = 1000

# These labels hold lists, so they may be longer than a name. One that is too long is dropped, and not cut.
LIST_LABELS = ("edges_seconds", "settings")
MAX_LIST_LABEL_CHARACTERS = 4096

_POD_LABELS = ("pod", "pod_uid", "namespace")
_SOURCE_LABELS = (ORIGIN_LABEL, "simulated")
_ENGINE_LABELS = (
    "kind",
    "model",
    "config",
    "version",
    "image",
    *_POD_LABELS,
    "deployment",
    "replica",
    "rank",
    "nodes",
    "speculative",
    *_SOURCE_LABELS,
)
# A series' scope is the kind of thing that it measures. The collector keeps only these labels for each.
LABELS_BY_SCOPE = {
    "gpu": (
        "model",
        "index",
        "driver",
        "pcie_switch",
        "pcie_max_link",
        "hbm_peak_bytes_per_second",
        "mig_parent",
        "processes_visible",
        "pods",
        "deployment",
        *_SOURCE_LABELS,
    ),
    "process": (
        "pid",
        "name",
        "container",
        *_POD_LABELS,
        "gpu",
        "deployment",
        "replica",
        "rank",
        "remote_worker",
        "cpu_quota_visible",
        *_SOURCE_LABELS,
    ),
    "host": ("cpus", "instance", "processes_visible", *_SOURCE_LABELS),
    "engine": (*_ENGINE_LABELS, "settings", "addresses", "port", "published_port"),
    LATENCY_SCOPE: ("metric", "edges_seconds", *_ENGINE_LABELS),
}

# Resource attributes of spans. In a tuple of keys, the first one that is set wins.
DEPLOYMENT_KEY = "tailgauge.deployment"
DEPLOYMENT_KEYS = (DEPLOYMENT_KEY, "service.name")
NODE_KEYS = ("k8s.node.name", "host.name")
GPUS_KEY = "tailgauge.gpus"  # GPU UUIDs, separated by spaces.
REPLICA_KEY = "tailgauge.replica"
TENANT_KEY = "tailgauge.tenant"
MODEL_KEY = "tailgauge.model"
SIMULATED_KEY = "tailgauge.simulated"
POD_KEY = "k8s.pod.name"
POD_UID_KEY = "k8s.pod.uid"
NAMESPACE_KEY = "k8s.namespace.name"
INSTANCE_KEY = "service.instance.id"
DEFAULT_DEPLOYMENT = "unknown_service"  # What the OpenTelemetry SDKs call a service without a name.
VANTAGE_KEY = "tailgauge.vantage"  # Where a request was timed: "engine", "gateway" or "client".
SOURCE_KEY = "tailgauge.source"  # Which tool made a `CALL_SPAN`. Its values follow.
TAP_SOURCE = "tap"
CANARY_SOURCE = "canary"
BENCHMARK_SOURCE = "benchmark"
# A benchmark file with no start times. Its requests get invented times, which only preserve their order.
UNTIMED_SOURCE = "benchmark without times"

# Names of spans, and attributes on spans.
VLLM_REQUEST_SPAN = "llm_request"
CALL_SPAN = "tailgauge.request"  # A request that one of our tools timed. See `shared.spans.calls`.
GAPS_SPAN = "tailgauge.token_gaps"  # A few seconds of an engine's token gaps, over all its requests.
GAP_HISTOGRAM_KEY = "tailgauge.token_gap_histogram"  # Base64 of `HISTOGRAM_ENTRY`s.
GAP_LIST_KEY = "tailgauge.token_gap_seconds"  # Base64 of little-endian doubles.
GAP_TOKENS_KEY = "tailgauge.gap_tokens"  # On a `GAPS_SPAN`: how many tokens ended its gaps, if known.
RANK_KEY = "tailgauge.rank"  # On a `GAPS_SPAN`: its data-parallel rank, if the engine has several.
TPOT_KEY = "gen_ai.latency.time_per_output_token"  # Set on a `CALL_SPAN` that has no token count.
ABORTED = "aborted"  # The `error.type` of a request whose client disconnected.


class MetricSpec(NamedTuple):
    """Defines one metric that a sample can hold."""

    code: int  # Stored in place of the name, so never change or reuse a code.
    scopes: tuple[str, ...]  # The scopes of the series that may have this metric.
    maximum: float  # A value outside the range is treated as unknown.
    minimum: float = 0


# docs/reference/api.md says what each metric means.
METRICS: Mapping[str, MetricSpec] = {
    "hbm_bandwidth_ratio": MetricSpec(1, ("gpu",), 1),
    "sm_active_ratio": MetricSpec(2, ("gpu", "process"), 1),
    "sm_occupancy_ratio": MetricSpec(3, ("gpu",), 1),
    "tensor_active_ratio": MetricSpec(4, ("gpu",), 1),
    "pcie_rx_bytes_per_second": MetricSpec(5, ("gpu",), 1e12),
    "pcie_tx_bytes_per_second": MetricSpec(6, ("gpu",), 1e12),
    "nvlink_rx_bytes_per_second": MetricSpec(7, ("gpu",), 1e14),
    "nvlink_tx_bytes_per_second": MetricSpec(8, ("gpu",), 1e14),
    "sm_clock_mhz": MetricSpec(9, ("gpu",), 1e4),
    "clock_event_reasons": MetricSpec(10, ("gpu",), 2**24),  # A bit mask; float32 is exact up to here.
    "power_watts": MetricSpec(11, ("gpu",), 1e4),
    "temperature_celsius": MetricSpec(12, ("gpu",), 200),
    "gpu_memory_bytes": MetricSpec(13, ("gpu", "process"), 1e14),
    "cpu_cores": MetricSpec(14, ("process",), 1e4),
    "runqueue_wait_ratio": MetricSpec(15, ("process",), 1),
    "cpu_throttled_ratio": MetricSpec(16, ("process",), 1),
    "cpu_busy_ratio": MetricSpec(17, ("host",), 1),
    "cpu_pressure_ratio": MetricSpec(18, ("host",), 1),
    "cpu_steal_ratio": MetricSpec(19, ("host",), 1),
    "io_pressure_ratio": MetricSpec(20, ("host",), 1),
    "fabric_congestion_per_second": MetricSpec(21, ("host",), 1e12),
    "requests_running": MetricSpec(22, ("engine",), 1e7),
    "requests_waiting": MetricSpec(23, ("engine",), 1e7),
    "kv_cache_ratio": MetricSpec(24, ("engine",), 1),
    "preemptions_per_second": MetricSpec(25, ("engine",), 1e7),
    "prefix_cache_hit_ratio": MetricSpec(26, ("engine",), 1),
    "output_tokens_per_second": MetricSpec(27, ("engine",), 1e9),
    "prefill_tokens_per_second": MetricSpec(28, ("engine",), 1e10),
    "hbm_bytes_per_second": MetricSpec(29, ("gpu",), 1e14),
    "gpu_available": MetricSpec(30, ("gpu",), 1),
    "pcie_link_generation": MetricSpec(31, ("gpu",), 10),
    "pcie_link_width": MetricSpec(32, ("gpu",), 32),
    "power_capped_ratio": MetricSpec(33, ("gpu",), 1),
    "thermal_slowdown_ratio": MetricSpec(34, ("gpu",), 1),
    "power_brake_ratio": MetricSpec(35, ("gpu",), 1),
    "xid_code": MetricSpec(36, ("gpu",), 1e4),
    "energy_joules": MetricSpec(37, ("gpu",), 1e7),
    "pcie_replays": MetricSpec(38, ("gpu",), 1e9),
    "xid_errors": MetricSpec(39, ("gpu",), 1e6),
    "ecc_corrected_errors": MetricSpec(40, ("gpu",), 1e12),
    "ecc_uncorrected_errors": MetricSpec(41, ("gpu",), 1e12),
    # Coarser substitutes for older GPUs: shares of time with any activity, and rates over only 20 ms.
    "gpu_busy_time_ratio": MetricSpec(42, ("gpu",), 1),
    "memory_busy_time_ratio": MetricSpec(43, ("gpu",), 1),
    "pcie_rx_spot_bytes_per_second": MetricSpec(44, ("gpu",), 1e12),
    "pcie_tx_spot_bytes_per_second": MetricSpec(45, ("gpu",), 1e12),
    "memory_pressure_ratio": MetricSpec(46, ("host",), 1),
    "disk_read_bytes_per_second": MetricSpec(47, ("host",), 1e13),
    "disk_write_bytes_per_second": MetricSpec(48, ("host",), 1e13),
    "disk_io_seconds": MetricSpec(49, ("host",), 3600),
    "fabric_errors_per_second": MetricSpec(50, ("host",), 1e12),
    "fabric_transmit_waits_per_second": MetricSpec(51, ("host",), 1e13),
    "fabric_rx_bytes_per_second": MetricSpec(52, ("host",), 1e13),
    "fabric_tx_bytes_per_second": MetricSpec(53, ("host",), 1e13),
    "gpu_sampler_up": MetricSpec(54, ("host",), 1),
    "clock_offset_seconds": MetricSpec(55, ("host",), 1e10, minimum=-1e10),
    "requests_finished_per_second": MetricSpec(56, ("engine",), 1e7),
    # These two come from the sum and the count of the engine's token gaps, so their ratio is the mean gap.
    "requests_decoding": MetricSpec(57, ("engine",), 1e7),
    "token_gaps_per_second": MetricSpec(58, ("engine",), 1e9),
    "probe_memory_bytes_per_second": MetricSpec(59, ("host",), 1e13),
    # The collector sets this. It is the part of the clock offset that was subtracted from this node's times.
    "clock_correction_seconds": MetricSpec(60, ("host",), 1e10, minimum=-1e10),
    # These two come from the buckets of the engine's histogram, so they are estimates. They count the gaps
    # that are `LONG_GAP_FACTOR` times the median or more, and the time by which those exceed the median.
    "long_gaps_per_second": MetricSpec(61, ("engine",), 1e9),
    "long_gap_excess_seconds_per_second": MetricSpec(62, ("engine",), 1e7),
    # With speculative decoding, the mean number of tokens that one step gives one request.
    "tokens_per_step": MetricSpec(63, ("engine",), 1e3),
    # The share of time in which any work was running. Unlike `sm_active_ratio`, it is 1 if one SM is busy.
    "graphics_active_ratio": MetricSpec(64, ("gpu",), 1),
    # Each of these three pairs comes from the sum and the count of a histogram, so its ratio is a mean.
    "ttft_seconds_per_second": MetricSpec(65, ("engine",), 1e10),
    "first_tokens_per_second": MetricSpec(66, ("engine",), 1e7),
    "queue_seconds_per_second": MetricSpec(67, ("engine",), 1e10),
    "queue_times_per_second": MetricSpec(68, ("engine",), 1e7),
    "prefill_seconds_per_second": MetricSpec(69, ("engine",), 1e10),
    "prefill_times_per_second": MetricSpec(70, ("engine",), 1e7),
    "prompt_tokens_per_second": MetricSpec(71, ("engine",), 1e10),  # Unlike the prefill's, with cached ones.
    # How requests ended. Each is absent for an engine that does not count it.
    "requests_succeeded_per_second": MetricSpec(72, ("engine",), 1e7),
    "requests_failed_per_second": MetricSpec(73, ("engine",), 1e7),
    "requests_refused_per_second": MetricSpec(74, ("engine",), 1e7),
    "requests_aborted_per_second": MetricSpec(75, ("engine",), 1e7),
    "engine_up": MetricSpec(77, ("engine",), 1),  # Whether a Prometheus could scrape the engine.
    "steps_per_second": MetricSpec(78, ("engine",), 1e7),  # The engine's steps that gave any token.
    "sum_seconds": MetricSpec(76, (LATENCY_SCOPE,), 1e13),
    **{
        name: MetricSpec(code, (LATENCY_SCOPE,), 1e12)
        for code, name in enumerate(BUCKET_METRICS, _FIRST_BUCKET_CODE)
    },
}

# A token gap is long if it is at least this many times the median of the gaps around it.
LONG_GAP_FACTOR = 1.3

# These metrics count what happened since the series' previous value, so they are summed, not averaged.
INCREMENT_METRICS = frozenset(
    {"energy_joules", "pcie_replays", "xid_errors", "ecc_corrected_errors", "ecc_uncorrected_errors"}
    | {"sum_seconds", *BUCKET_METRICS}
)

# An engine's value of these is the mean of its data-parallel ranks' values. Its other metrics are their sum.
RANK_MEAN_METRICS = frozenset({"kv_cache_ratio", "prefix_cache_hit_ratio", "tokens_per_step", "engine_up"})

# Histograms of durations have logarithmic buckets. Bucket i holds durations in (GROWTH**(i-1), GROWTH**i]
# seconds, so a single value represents all of them to within 0.5%. A histogram is encoded as a sequence of
# (bucket, count) entries. A bucket may repeat, so concatenating two histograms adds them.
HISTOGRAM_ERROR = 0.005
HISTOGRAM_GROWTH = (1 + HISTOGRAM_ERROR) / (1 - HISTOGRAM_ERROR)
HISTOGRAM_ZERO_BUCKET = math.floor(math.log(1e-9, HISTOGRAM_GROWTH))  # Holds everything up to a nanosecond.
HISTOGRAM_ENTRY = struct.Struct("<hI")

# Readings are rounded to keep a batch's JSON short: to this many decimals, or to a whole number if large.
_READING_DECIMALS = 6
_MIN_WHOLE_NUMBER_READING = 1000


class Reading(NamedTuple):
    """One sample of one GPU, process, engine or host, for the interval that ends at `time_unix_ms`."""

    scope: str  # A key of `LABELS_BY_SCOPE`.
    id: str  # Identifies the thing within its scope and node, such as a GPU's UUID.
    labels: Mapping[str, str]
    time_unix_ms: int
    interval_ms: int
    values: Mapping[str, float]  # By metric name. An unknown value is left out rather than sent as zero.
    covered_ms: int | None = None  # The time that it really covers, if that can differ from `interval_ms`.


def thin_edges(edges_seconds: Sequence[float]) -> list[float]:
    """Return ascending edges, or evenly chosen ones among them if they make more than `MAX_BUCKETS`.

    Leaving out an edge joins two buckets, so the counts at the other edges stay exact.
    """
    stride = max(math.ceil(len(edges_seconds) / (MAX_BUCKETS - 1)), 1)
    return list(edges_seconds[::-stride][::-1])


def format_edges(edges_seconds: Iterable[float]) -> str:
    """Return the label `edges_seconds` for a histogram's finite upper edges, as in "0.01 0.025 1"."""
    return " ".join(repr(float(edge)).removesuffix(".0") for edge in edges_seconds)


def parse_edges(text: str) -> tuple[float, ...]:
    """Return the edges in a label `edges_seconds`, or raise `ValueError` if no histogram can have them."""
    edges_seconds = tuple(map(float, text.split()))
    is_ascending = all(lower < upper for lower, upper in pairwise((*edges_seconds, math.inf)))
    if not (0 < len(edges_seconds) < MAX_BUCKETS and is_ascending and edges_seconds[0] >= 0):
        raise ValueError("not the edges of a histogram")
    return edges_seconds


def build_latency_id(engine_series_id: str, metric: str, edges_text: str) -> str:
    """Return the id of a histogram's series. Other edges give another id, since their buckets differ."""
    return f"{engine_series_id}/{metric}/{zlib.crc32(edges_text.encode()):08x}"


def drop_out_of_range(values: Mapping[str, float], problems: dict[str, str]) -> dict[str, float]:
    """Return the values that are within their metric's range, rounded.

    This also updates `problems`, the reasons for missing metrics that `doctor` shows. A dropped value adds
    a reason, and a good value clears any earlier one.
    """
    valid_values = {}
    for name, value in values.items():
        metric = METRICS[name]
        if not metric.minimum <= value <= metric.maximum:
            problems[name] = f"its source gave the impossible value {value:g}"
            continue
        is_small = value < _MIN_WHOLE_NUMBER_READING
        valid_values[name] = round(value, _READING_DECIMALS) if is_small else round(value)
        if problems:
            problems.pop(name, None)
    return valid_values


def build_sample_batch(node: str, interval_ms: int, readings: Iterable[Reading]) -> dict[str, Any]:
    """Group readings into series, and return them as the JSON body of `POST /v1/samples`."""
    readings_by_series: dict[tuple[str, str, str | None, int], list[Reading]] = {}
    for reading in readings:
        # A process that uses several GPUs has a series for each.
        key = (reading.scope, reading.id, reading.labels.get("gpu"), reading.interval_ms)
        readings_by_series.setdefault(key, []).append(reading)
    series = [_build_series(series_readings, interval_ms) for series_readings in readings_by_series.values()]
    return {"version": BATCH_VERSION, "node": node, "interval_ms": interval_ms, "series": series}


def _build_series(readings: list[Reading], batch_interval_ms: int) -> dict[str, Any]:
    """Turn one series' readings into columns, with null where a reading lacks a metric."""
    latest = readings[-1]
    metric_names = sorted({name for reading in readings for name in reading.values})
    series: dict[str, Any] = {
        "scope": latest.scope,
        "id": latest.id,
        "labels": dict(latest.labels),
        "time_unix_ms": [reading.time_unix_ms for reading in readings],
        "values": {name: [reading.values.get(name) for reading in readings] for name in metric_names},
    }
    if latest.interval_ms != batch_interval_ms:
        series["interval_ms"] = latest.interval_ms
    if any(reading.covered_ms not in (None, reading.interval_ms) for reading in readings):
        series["covered_ms"] = [reading.covered_ms or reading.interval_ms for reading in readings]
    return series

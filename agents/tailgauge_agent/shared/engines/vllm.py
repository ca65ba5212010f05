"""vLLM, with its V1 engine or the older V0.

It sends one `llm_request` span for each finished request, with the attributes that `spans.gen_ai` reads. Its
token gaps come from `taps.vllm_plugin`.
"""

from collections.abc import Mapping, Sequence

from tailgauge_agent.shared import protocol
from tailgauge_agent.shared.engines.instructions import (
    AGENT_GRPC_ADDRESS,
    TRACING_VARIABLES,
    SetupInstructions,
)
from tailgauge_agent.shared.engines.spec import (
    REFUSED,
    EngineSeries,
    EngineSpec,
    NodeRole,
    OutcomeCounter,
    SpanFormat,
    read_count,
    read_finish_reason,
)
from tailgauge_agent.shared.otlp.messages import Span
from tailgauge_agent.shared.spans import gen_ai
from tailgauge_agent.shared.spans.attributes import AttributeReader
from tailgauge_agent.shared.spans.outcomes import FINISH_REASONS_KEY, NOT_FINISHED_REASON, read_outcome
from tailgauge_agent.shared.spans.reading import PREFILL_SOURCE, SpanReading, read_duration
from tailgauge_agent.shared.spans.stages import Stage

# The labels of this series show the KV cache's configuration.
CACHE_INFO_SERIES = "vllm:cache_config_info"
# These labels are settings. Others, such as the number of blocks, depend on the memory that was free at
# start-up, and so can change with a mere restart.
CACHE_SETTING_LABELS = (
    "block_size",
    "cache_dtype",
    "enable_prefix_caching",
    "gpu_memory_utilization",
    "cpu_offload_gb",
)

_DEFAULT_MASTER_PORT = 29501
_DEFAULT_DATA_PARALLEL_PORT = 29550
# With any of these, the data-parallel ranks are behind several servers, each of which is a replica.
_SEPARATE_SERVER_FLAGS = (
    "--data-parallel-rank",
    "-dpn",
    "--data-parallel-external-lb",
    "-dpe",
    "--data-parallel-hybrid-lb",
    "-dph",
)


def _read_node_role(flags: Mapping[str, str]) -> NodeRole | None:
    """Reads a launch with `--nnodes`, or one whose data-parallel ranks are on several nodes."""
    is_headless = "--headless" in flags or read_count(flags, "--api-server-count", "-asc") == 0
    if any(flag in flags for flag in _SEPARATE_SERVER_FLAGS):
        return NodeRole(is_worker=True, head_address=None) if is_headless else None

    rank_count = read_count(flags, "--data-parallel-size", "-dp") or 1
    node_count = read_count(flags, "--nnodes", "-n") or 1
    is_later_node = bool(read_count(flags, "--node-rank", "-r", "--data-parallel-start-rank", "-dpr"))
    if is_later_node and rank_count > 1 and not is_headless:
        return None  # It serves its own ranks.
    if node_count > 1:
        host = flags.get("--master-addr")
        port = read_count(flags, "--master-port") or _DEFAULT_MASTER_PORT
        return NodeRole(is_headless or is_later_node, host and f"{host}:{port}", node_count)

    local_rank_count = read_count(flags, "--data-parallel-size-local", "-dpl")
    has_remote_ranks = local_rank_count is not None and local_rank_count < rank_count
    uses_ray = (flags.get("--data-parallel-backend") or flags.get("-dpb")) == "ray"
    if is_headless or (has_remote_ranks and not uses_ray):
        host = flags.get("--data-parallel-address") or flags.get("-dpa")
        port = read_count(flags, "--data-parallel-rpc-port", "-dpp") or _DEFAULT_DATA_PARALLEL_PORT
        return NodeRole(is_headless, host and f"{host}:{port}")
    return None


def read_request(span: Span, attributes: AttributeReader, stages: Sequence[Stage] = ()) -> SpanReading:
    """Reads an `llm_request` span. It is complete by itself, so `stages` is not used."""
    # Only TensorRT-LLM marks a prefill leg. The collector finds vLLM's legs by matching their ids.
    is_prefill_leg = NOT_FINISHED_REASON in attributes.get_words(FINISH_REASONS_KEY)
    return SpanReading(
        gen_ai.read_measures(attributes, read_duration(span, attributes)),
        read_outcome(span, attributes),
        model=attributes.get_text(*gen_ai.MODEL_KEYS),
        request_id=attributes.get_text(gen_ai.REQUEST_ID_KEY),
        source=PREFILL_SOURCE if is_prefill_leg else None,
        is_prefill_leg=is_prefill_leg,
    )


LLM_REQUEST_SPANS = SpanFormat(
    allow_list=gen_ai.ALLOW_LIST,
    read_request=read_request,
    request_span_name=protocol.VLLM_REQUEST_SPAN,
    pid_resource_key="vllm.process_id",
)

VLLM = EngineSpec(
    name="vllm",
    setup=SetupInstructions(
        title="vLLM",
        commands=(
            "pip install opentelemetry-sdk opentelemetry-exporter-otlp"
            " opentelemetry-semantic-conventions-ai\n"
            "pip install --no-deps ./agents\n"
            f"{TRACING_VARIABLES} \\\n"
            "  OTEL_EXPORTER_OTLP_TRACES_INSECURE=true TAILGAUGE_TOKEN_GAPS=1 \\\n"
            f"  vllm serve MODEL --otlp-traces-endpoint grpc://{AGENT_GRPC_ADDRESS} \\\n"
            "  --middleware tailgauge_agent.taps.vllm_plugin.Attach"
        ),
        advice=(
            "Run these in vLLM's own environment, from a checkout of tailgauge. The second line installs the"
            " plugin for token gaps, which takes vLLM 0.11 or later."
        ),
    ),
    launchers=(
        ("vllm", "serve"),
        ("vllm-rs", "serve"),  # The Rust front end, which starts a headless engine as its child.
        ("vllm.entrypoints.openai.api_server",),
        ("vllm.entrypoints.api_server",),
        ("vllm.entrypoints.cli.main", "serve"),
    ),
    worker_title_prefix="VLLM::",
    flag_synonyms={
        "tp": "tensor-parallel-size",
        "pp": "pipeline-parallel-size",
        "dp": "data-parallel-size",
        "q": "quantization",
    },
    speculation_flag_prefixes=("--speculative-", "--spec-", "-sc"),
    read_node_role=_read_node_role,
    ray_worker_titles=("ray::RayWorker", "ray::EngineCore", "ray::DPEngineCo", "ray::DPMoEEngin"),
    default_ports=(8000,),
    metrics_hint="drop --disable-log-stats",
    version_path="/version",
    series=EngineSeries(
        requests_running=("vllm:num_requests_running",),
        requests_waiting=("vllm:num_requests_waiting",),
        # These are fractions, in spite of their names.
        kv_cache_ratio=("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
        prefix_cache_hit_ratio=("vllm:gpu_prefix_cache_hit_rate",),
        preemptions=("vllm:num_preemptions_total",),
        output_tokens=("vllm:generation_tokens_total",),
        finished_requests=("vllm:request_success_total",),
        computed_prompt_tokens=('vllm:prompt_tokens_by_source_total{source="local_compute"}',),
        prompt_tokens=("vllm:prompt_tokens_total",),
        transferred_tokens=("vllm:external_prefix_cache_hits_total",),
        cache_hit_tokens=("vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"),
        cache_query_tokens=("vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"),
        token_gap_histograms=("vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds"),
        ttft_histograms=("vllm:time_to_first_token_seconds",),
        # It counts these four when a request ends, unless its client has left. A single token's TPOT is 0.
        tpot_histograms=("vllm:request_time_per_output_token_seconds",),
        e2e_histograms=("vllm:e2e_request_latency_seconds",),
        queue_histograms=("vllm:request_queue_time_seconds",),
        prefill_histograms=("vllm:request_prefill_time_seconds",),
        reply_length_histograms=("vllm:request_generation_tokens",),
        step_histograms=("vllm:iteration_tokens_total",),
        # Each reason that a release can count has a series from the start. Older ones have no "error".
        outcome_counters=(
            OutcomeCounter("vllm:request_success_total", read_finish_reason),
            OutcomeCounter("vllm:admission_rejections_total", lambda _: REFUSED),
        ),
        drafts=("vllm:spec_decode_num_drafts_total",),
        accepted_draft_tokens=("vllm:spec_decode_num_accepted_tokens_total",),
        data_parallel_rank_labels=("engine",),
    ),
    spans=LLM_REQUEST_SPANS,
)

"""TensorRT-LLM, as `trtllm-serve` runs it.

Its request spans have the same name and attributes as vLLM's. It writes -1 for a time that it does not know,
which is read as unknown like any other negative time.
"""

from tailgauge_agent.shared.engines.instructions import (
    AGENT_GRPC_ADDRESS,
    TAP_COMMAND,
    TRACING_VARIABLES,
    SetupInstructions,
)
from tailgauge_agent.shared.engines.spec import (
    ABORTED,
    SUCCEEDED,
    EngineSeries,
    EngineSpec,
    OutcomeCounter,
    read_finish_reason,
)
from tailgauge_agent.shared.engines.vllm import LLM_REQUEST_SPANS

# This script runs on each rank of an MPI job. On the first it starts the server, without the job's variables.
MPI_WRAPPER = "trtllm-llmapi-launch"
# With this command, one MPI job runs several servers, and so is not one replica.
DISAGGREGATED_MPI_COMMAND = "disaggregated_mpi_worker"

TENSORRT_LLM = EngineSpec(
    name="tensorrt-llm",
    setup=SetupInstructions(
        title="TensorRT-LLM",
        commands=(
            "echo 'return_perf_metrics: true' > tailgauge.yaml\n"
            "echo 'enable_iter_perf_stats: true' >> tailgauge.yaml\n"
            f"{TRACING_VARIABLES} \\\n"
            "  trtllm-serve MODEL --extra_llm_api_options tailgauge.yaml \\\n"
            f"  --otlp_traces_endpoint http://{AGENT_GRPC_ADDRESS}"
        ),
        advice=f"For token gaps, add the tap: `{TAP_COMMAND} http://127.0.0.1:8000`.",
    ),
    launchers=(("trtllm-serve",), ("tensorrt_llm.commands.serve",)),
    flag_synonyms={"tp-size": "tensor-parallel-size", "pp-size": "pipeline-parallel-size"},
    uses_mpi=True,
    mpi_worker_modules=("tensorrt_llm.llmapi.mgmn_leader_node", "tensorrt_llm.llmapi.mgmn_worker_node"),
    default_ports=(8000,),
    metrics_path="/prometheus/metrics",  # Its /metrics is JSON.
    metrics_hint="set return_perf_metrics: true and enable_iter_perf_stats: true",
    version_path="/version",
    # It has no histogram of single token gaps, only one of each request's mean gap. It updates all of these
    # only when a request ends, even those that describe its steps.
    series=EngineSeries(
        requests_running=("trtllm_num_requests_running",),
        requests_waiting=("trtllm_num_requests_waiting",),
        kv_cache_ratio=("trtllm_kv_cache_utilization",),
        prefix_cache_hit_ratio=("trtllm_kv_cache_hit_rate",),
        tokens_per_step=("trtllm_spec_decode_acceptance_length",),
        finished_requests=("trtllm_request_success_total",),
        computed_prompt_tokens=("trtllm_prefill_batch_tokens_sum",),
        output_tokens=("trtllm_generation_tokens_total",),
        prompt_tokens=("trtllm_prompt_tokens_total",),
        cache_hit_tokens=("trtllm_prompt_cached_tokens_total",),
        cache_query_tokens=("trtllm_prompt_tokens_total",),
        cache_hit_blocks=("trtllm_kv_cache_reused_blocks_total",),
        cache_miss_blocks=("trtllm_kv_cache_missed_blocks_total",),
        ttft_histograms=("trtllm_time_to_first_token_seconds",),
        tpot_histograms=("trtllm_time_per_output_token_seconds",),
        e2e_histograms=("trtllm_e2e_request_latency_seconds",),
        queue_histograms=("trtllm_request_queue_time_seconds",),
        prefill_histograms=("trtllm_request_prefill_time_seconds",),
        # Its `request_error_total` counts only malformed requests, so its failures are unknown.
        outcome_counters=(
            OutcomeCounter("trtllm_request_success_total", read_finish_reason, (SUCCEEDED, ABORTED)),
        ),
    ),
    counts_output_at_end=True,
    updates_gauges_at_end=True,
    spans=LLM_REQUEST_SPANS,
)

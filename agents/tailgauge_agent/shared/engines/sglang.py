"""SGLang.

It sends a tree of spans for each request:

    " Req 1a2b3c4d"                                   the root, with the attributes of `spans.gen_ai`
        "Scheduler [TP 0] (host:1a2b3c4d | pid:7)"    a thread span, from each process that took part
            "prefill_waiting"                         the time in the queue
            "decode_waiting"
            "decode_forward"
                "decode_loop"                         one for each decode step

This module reads the root and the queue time. `token_gaps.sglang_aggregator` turns the decode steps into
token gaps.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from tailgauge_agent.shared.engines.instructions import (
    AGENT_GRPC_ADDRESS,
    TRACING_VARIABLES,
    SetupInstructions,
)
from tailgauge_agent.shared.engines.spec import (
    ABORTED,
    FAILED,
    REFUSED,
    SUCCEEDED,
    EngineSeries,
    EngineSpec,
    NodeRole,
    OutcomeCounter,
    SenderClue,
    SpanFormat,
    read_count,
)
from tailgauge_agent.shared.otlp.messages import Span
from tailgauge_agent.shared.spans import gen_ai
from tailgauge_agent.shared.spans.allow_list import (
    PLACEHOLDER,
    AllowList,
    allow,
    keep_name,
    keep_number,
    keep_one_of,
    keep_prefix,
)
from tailgauge_agent.shared.spans.attributes import AttributeReader
from tailgauge_agent.shared.spans.first_token import is_at_the_end
from tailgauge_agent.shared.spans.measures import RequestMeasures, subtract_phase
from tailgauge_agent.shared.spans.outcomes import (
    FAILED_OUTCOMES,
    FINISH_REASONS_KEY,
    LENGTH_REASON,
    read_outcome,
)
from tailgauge_agent.shared.spans.reading import PREFILL_SOURCE, SpanReading, read_duration
from tailgauge_agent.shared.spans.stages import Stage

SCOPE = "sglang server"
SCOPE_PREFIX = "sglang"

ROOT_MARK = " Req "  # It is in the name of a root span.
THREAD_MARK = "| pid:"  # It is in the name of a thread span.
SCHEDULER_THREAD = "Scheduler"
QUEUE_SPAN = "prefill_waiting"
DECODE_WAIT_SPAN = "decode_waiting"
DECODE_STEP_SPAN = "decode_loop"

MODULE_KEY = "module"  # Only a root span has it.
STEP_NUMBER_KEY = "decode_ct"
# A thread span gives its process's tensor-, pipeline- and data-parallel rank.
TP_RANK_KEY = "tp_rank"
PP_RANK_KEY = "pp_rank"
DP_RANK_KEY = "dp_rank"

# A span has an event for each batch that its request was put in meanwhile, which gives the batch's kind.
FORWARD_MODE_KEY = "forward_mode"
PREFILL_MODE = "prefill"

# With this flag, tokens from batches that mix prefill and decode end no step span.
MIXED_CHUNK_FLAG = "--enable-mixed-chunk"
_MIXED_CHUNK_FLAG_PREFIX = "--enable-mix"  # SGLang accepts a flag's prefix.

_DECODE_TOKENS_SERIES = 'sglang:realtime_tokens_total{mode="decode"}'
_GAP_HISTOGRAM = "sglang:inter_token_latency_seconds"
# Its count of responses also has health checks and administration.
_INFERENCE_ENDPOINT = re.compile(r".*/(generate|completions|responses|messages|invocations|api/chat)")
_REFUSAL_STATUSES = ("429", "503")

_HEAD_ADDRESS_FLAG_PREFIXES = ("--dist-init", "--nccl-init")
_ROOT_MODULE = "sglang::request"
_ROOT_NAME = re.compile(r"(?P<prefix>(?:prefill|decode|null)? ?Req )\S{1,8}")  # It ends in the request's id.
_ROOT_NAME_PREFIXES = (ROOT_MARK, f"prefill{ROOT_MARK}", f"decode{ROOT_MARK}")
_PREFILL_LEG_PREFIX = "prefill "
_TOKENIZER_THREAD = "Tokenizer"
_THREAD_ID_KEY = "pid"
_REQUEST_ID_KEY = "rid"
_BOOTSTRAP_ROOM_KEY = "bootstrap_room"  # The only id that the two legs of a disaggregated request share.


def _is_root(span: Span, attributes: AttributeReader) -> bool:
    return attributes.get_text(MODULE_KEY) == _ROOT_MODULE or bool(_ROOT_NAME.fullmatch(span.name))


def _read_request(span: Span, attributes: AttributeReader, stages: Sequence[Stage]) -> SpanReading | None:
    """Reads a root span, with the queue time from its stages."""
    measures = gen_ai.read_measures(attributes, read_duration(span, attributes))
    queue_seconds = _find_queue_seconds(span, measures.ttft_seconds, stages)
    outcome = read_outcome(span, attributes)

    was_served = measures.ttft_seconds or measures.prompt_tokens or FINISH_REASONS_KEY in attributes
    if gen_ai.E2E_KEY in attributes and not was_served and outcome not in FAILED_OUTCOMES:
        # Either the request was aborted while it waited, or it asked for several choices and was only split
        # into other requests. In the second case it never reached a scheduler, and so has no child.
        if any(stage.parent_id == span.span_id and not stage.is_request for stage in stages):
            outcome = "aborted"
        measures = RequestMeasures(measures.duration_seconds)
    if measures.output_tokens == 0 and LENGTH_REASON in attributes.get_words(FINISH_REASONS_KEY):
        return None  # SGLang made this request itself, to warm the prefix cache for several choices.

    # Without --enable-metrics, a short response that is not streamed has its "first token" at its end.
    ttft_seconds = measures.ttft_seconds
    output_tokens = measures.output_tokens
    if ttft_seconds and output_tokens and is_at_the_end(ttft_seconds, measures.e2e_seconds, output_tokens):
        measures = measures._replace(
            ttft_seconds=None, tpot_seconds=None, decode_seconds=None, prefill_seconds=None
        )

    # SGLang's own prefill time includes the queue.
    prefill_seconds = subtract_phase(measures.prefill_seconds or measures.ttft_seconds, queue_seconds)
    is_prefill_leg = span.name.startswith(_PREFILL_LEG_PREFIX)
    return SpanReading(
        measures._replace(queue_seconds=queue_seconds, prefill_seconds=prefill_seconds),
        outcome,
        model=attributes.get_text(*gen_ai.MODEL_KEYS),
        request_id=_read_request_id(attributes),
        source=PREFILL_SOURCE if is_prefill_leg else None,
        is_prefill_leg=is_prefill_leg,
    )


def _read_request_id(attributes: AttributeReader) -> str | None:
    if bootstrap_room := attributes.get_text(_BOOTSTRAP_ROOM_KEY):
        return f"bootstrap-room-{bootstrap_room}"
    return attributes.get_text(gen_ai.REQUEST_ID_KEY, _REQUEST_ID_KEY)


def _find_queue_seconds(root: Span, ttft_seconds: float | None, stages: Sequence[Stage]) -> float | None:
    """Returns the length of the first wait that lies between the request's arrival and its first token.

    The trace may hold other waits: those of the caller's other requests, and each rank's copy of this one.
    """
    arrival_ns = root.start_time_unix_nano
    first_token_ns = arrival_ns + (ttft_seconds or 0) * 1e9
    waits_ns = [
        (stage.start_ns, stage.scheduled_ns)
        for stage in stages
        if stage.scheduled_ns and arrival_ns <= stage.start_ns <= stage.scheduled_ns <= first_token_ns
    ]
    if not waits_ns:
        return None
    start_ns, end_ns = min(waits_ns)
    return (end_ns - start_ns) / 1e9


def _read_stage(span: Span, attributes: AttributeReader) -> Stage | None:
    """Reads a wait in the queue, or a scheduler's thread span, which shows that a request got that far."""
    if SCHEDULER_THREAD in span.name and THREAD_MARK in span.name:
        return Stage(span.span_id, span.parent_span_id, span.start_time_unix_nano)
    if span.name == QUEUE_SPAN:
        return Stage(
            span.span_id,
            span.parent_span_id,
            span.start_time_unix_nano,
            queued_ns=span.start_time_unix_nano,
            scheduled_ns=span.end_time_unix_nano,
        )
    return None


def _lacks_queue_time(reading: SpanReading) -> bool:
    return reading.measures.queue_seconds is None


def _find_sender_clue(span: Span) -> SenderClue | None:
    name = span.name
    # The attribute called "pid" is a thread's id. It is also the process's id only in these main threads.
    if THREAD_MARK in name and (SCHEDULER_THREAD in name or _TOKENIZER_THREAD in name):
        return SenderClue(is_conclusive=True, pid=AttributeReader(span.attributes).get_text(_THREAD_ID_KEY))
    if THREAD_MARK in name or name.startswith(_ROOT_NAME_PREFIXES):
        return SenderClue(is_conclusive=False)
    return None


def _reduce_span_name(name: str) -> str | None:
    """Removes the ids from the name of a root span or a thread span."""
    if root_name := _ROOT_NAME.fullmatch(name):
        return f"{root_name['prefix']}-"
    if THREAD_MARK in name:
        thread = SCHEDULER_THREAD if SCHEDULER_THREAD in name else PLACEHOLDER
        return f"{thread} {THREAD_MARK}"
    return None


def _read_node_role(flags: Mapping[str, str]) -> NodeRole | None:
    node_count = read_count(flags, "--nnodes") or 1
    if node_count <= 1:
        return None
    # SGLang accepts a flag's prefix, and its own examples use that.
    head_address = next((flags[flag] for flag in flags if flag.startswith(_HEAD_ADDRESS_FLAG_PREFIXES)), None)
    return NodeRole(bool(read_count(flags, "--node-rank")), head_address, node_count)


def has_mixed_chunks(flags: Iterable[str]) -> bool:
    """Whether a server's flags let it decode in its prefill batches."""
    return any(
        flag.startswith(_MIXED_CHUNK_FLAG_PREFIX) and MIXED_CHUNK_FLAG.startswith(flag) for flag in flags
    )


def _read_response_outcome(labels: Mapping[str, str]) -> str | None:
    """Returns the outcome by a response's status. A stream that fails after its start counts as a success."""
    if labels.get("method") != "POST":
        return None
    # The Prometheus Operator has a label "endpoint" of its own, and so renames the engine's.
    if not _INFERENCE_ENDPOINT.fullmatch(labels.get("exported_endpoint") or labels.get("endpoint", "")):
        return None
    # Other statuses are the client's fault, as with a prompt that is too long.
    status = labels.get("status_code", "")
    return REFUSED if status in _REFUSAL_STATUSES else {"2": SUCCEEDED, "5": FAILED}.get(status[:1])


def _list_misleading_series(flags: Mapping[str, str], is_speculative: bool) -> list[str]:
    series = []
    if has_mixed_chunks(flags):
        series.append(_DECODE_TOKENS_SERIES)  # It leaves out the tokens of mixed batches.
    # A pause is divided among the tokens that end it. So a long stream interval hides stalls, and a step
    # that accepts none of its draft looks like one.
    if is_speculative or (read_count(flags, "--stream-interval") or 1) > 1:
        series.append(f"{_GAP_HISTOGRAM}_bucket")
    return series


SGLANG = EngineSpec(
    name="sglang",
    setup=SetupInstructions(
        title="SGLang",
        commands=(
            f"{TRACING_VARIABLES} SGLANG_OTLP_EXPORTER_MAX_EXPORT_BATCH_SIZE=512 \\\n"
            "  python -m sglang.launch_server --model-path MODEL --enable-metrics \\\n"
            f"  --enable-trace --otlp-traces-endpoint {AGENT_GRPC_ADDRESS}"
        ),
        advice="Its step spans give token gaps.",
    ),
    launchers=(("sglang.launch_server",), ("sglang", "serve")),
    worker_title_prefix="sglang::",
    default_service_name="sglang",
    flag_synonyms={
        "tp-size": "tensor-parallel-size",
        "pp-size": "pipeline-parallel-size",
        "dp-size": "data-parallel-size",
        "model-path": "model",
    },
    speculation_flag_prefixes=("--speculative-algo",),
    read_node_role=_read_node_role,
    default_ports=(30000,),
    metrics_hint="start it with --enable-metrics",
    version_path="/server_info",  # It is refused if the server has an API key.
    series=EngineSeries(
        requests_running=("sglang:num_running_reqs",),
        requests_waiting=("sglang:num_queue_reqs",),
        kv_cache_ratio=("sglang:token_usage",),
        prefix_cache_hit_ratio=("sglang:cache_hit_rate",),
        tokens_per_step=("sglang:spec_accept_length",),
        preemptions=("sglang:num_retracted_requests_total",),
        output_tokens=("sglang:generation_tokens_total",),
        finished_requests=("sglang:num_requests_total",),
        prompt_tokens=("sglang:prompt_tokens_total",),
        cache_hit_tokens=("sglang:cached_tokens_total",),
        cache_query_tokens=("sglang:prompt_tokens_total",),
        decode_tokens=(_DECODE_TOKENS_SERIES,),
        first_tokens=("sglang:time_to_first_token_seconds_count",),
        computed_prompt_tokens=('sglang:realtime_tokens_total{mode="prefill_compute"}',),
        reused_prompt_tokens=('sglang:realtime_tokens_total{mode="prefill_cache"}',),
        # It divides a gap among the tokens that end it, which leaves the histogram's sum right.
        token_gap_histograms=(_GAP_HISTOGRAM,),
        ttft_histograms=("sglang:time_to_first_token_seconds",),
        tpot_histograms=("sglang:request_time_per_output_token_seconds",),
        e2e_histograms=("sglang:e2e_request_latency_seconds",),
        queue_histograms=("sglang:queue_time_seconds",),
        outcome_counters=(
            OutcomeCounter(
                "sglang:http_responses_total", _read_response_outcome, (SUCCEEDED, FAILED, REFUSED, ABORTED)
            ),
            OutcomeCounter("sglang:num_aborted_requests_total", lambda _: ABORTED),
        ),
        data_parallel_rank_labels=(DP_RANK_KEY,),
        duplicate_rank_labels=(TP_RANK_KEY, PP_RANK_KEY),
        breakdown_labels=("priority",),
    ),
    list_misleading_series=_list_misleading_series,
    spans=SpanFormat(
        allow_list=AllowList(
            attributes={
                MODULE_KEY: keep_one_of(_ROOT_MODULE),
                **allow(keep_name, [_REQUEST_ID_KEY, _BOOTSTRAP_ROOM_KEY]),
                **allow(keep_number, [STEP_NUMBER_KEY, TP_RANK_KEY, PP_RANK_KEY, DP_RANK_KEY]),
            },
            span_names=(QUEUE_SPAN, DECODE_WAIT_SPAN, DECODE_STEP_SPAN),
            span_name_reducers=(_reduce_span_name, keep_prefix(_PREFILL_LEG_PREFIX)),
            scope_names=(SCOPE, SCOPE_PREFIX),
        ),
        read_request=_read_request,
        is_request=_is_root,
        request_key_prefixes=(MODULE_KEY,),
        scope_prefix=SCOPE_PREFIX,
        find_sender_clue=_find_sender_clue,
        read_stage=_read_stage,
        needs_stages=_lacks_queue_time,
    ),
)

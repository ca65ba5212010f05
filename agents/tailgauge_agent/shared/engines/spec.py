"""The types with which an engine's module describes its engine."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tailgauge_agent.shared.engines.instructions import SetupInstructions
from tailgauge_agent.shared.otlp.messages import Span
from tailgauge_agent.shared.spans.allow_list import AllowList
from tailgauge_agent.shared.spans.attributes import AttributeReader
from tailgauge_agent.shared.spans.reading import SpanReading
from tailgauge_agent.shared.spans.stages import Stage

# The metrics of how requests ended.
SUCCEEDED = "requests_succeeded_per_second"
FAILED = "requests_failed_per_second"
REFUSED = "requests_refused_per_second"
ABORTED = "requests_aborted_per_second"

_OUTCOMES_BY_FINISH_REASON = {"error": FAILED, "abort": ABORTED, "cancelled": ABORTED, "timeout": ABORTED}


class OutcomeCounter(NamedTuple):
    """A counter of requests whose labels tell how they ended."""

    name: str
    # Given a series' labels, it returns one of the metrics above, or None if the series should not count.
    read_outcome: Callable[[Mapping[str, str]], str | None]
    # For an engine that exports a series only once it has risen: the outcomes which are known to be counted,
    # and so are zero while they have no series, as soon as this counter has any.
    implied_outcomes: tuple[str, ...] = ()


def read_finish_reason(labels: Mapping[str, str]) -> str:
    """Returns the outcome of a series with the label `finished_reason`."""
    return _OUTCOMES_BY_FINISH_REASON.get(labels.get("finished_reason", ""), SUCCEEDED)


class EngineSeries(NamedTuple):
    """The names of the Prometheus series that show an engine's load and latency.

    Each field lists the names that the series has had, the newest first. The first name that a scrape finds
    is used, because some releases export an old name beside the new one. Leave out what the engine lacks.
    A counter's name may select by one label, as in `tokens_total{mode="decode"}`.
    """

    # Gauges.
    requests_running: tuple[str, ...] = ()
    requests_waiting: tuple[str, ...] = ()
    kv_cache_ratio: tuple[str, ...] = ()  # The used share of the KV cache, from 0 to 1.
    prefix_cache_hit_ratio: tuple[str, ...] = ()  # Used only if there are no counters of cache hits.
    tokens_per_step: tuple[str, ...] = ()  # With speculative decoding. Under 1 if that is off.
    # Counters.
    preemptions: tuple[str, ...] = ()
    output_tokens: tuple[str, ...] = ()
    finished_requests: tuple[str, ...] = ()
    computed_prompt_tokens: tuple[str, ...] = ()  # If there is none, it is derived from the next three.
    prompt_tokens: tuple[str, ...] = ()
    cache_hit_tokens: tuple[str, ...] = ()
    transferred_tokens: tuple[str, ...] = ()  # Their KV cache came from a prefill leg or an external store.
    cache_query_tokens: tuple[str, ...] = ()
    cache_hit_blocks: tuple[str, ...] = ()  # For an engine that counts its prefix cache in blocks.
    cache_miss_blocks: tuple[str, ...] = ()
    drafts: tuple[str, ...] = ()  # With speculative decoding, one for each request and step with a draft.
    accepted_draft_tokens: tuple[str, ...] = ()
    # For an engine whose totals rise only when a request ends, the counters that rise at each step. With
    # `computed_prompt_tokens`, they replace the totals. Each may be absent until it first rises.
    decode_tokens: tuple[str, ...] = ()  # All output tokens but `first_tokens`.
    first_tokens: tuple[str, ...] = ()
    reused_prompt_tokens: tuple[str, ...] = ()  # They came from the prefix cache.
    # Histograms of single token gaps in seconds, named without `_sum` or the like. A histogram of each
    # request's mean gap will not do, because its sum is not the time that was spent decoding.
    token_gap_histograms: tuple[str, ...] = ()
    # Histograms with one value for each request, named likewise.
    ttft_histograms: tuple[str, ...] = ()
    tpot_histograms: tuple[str, ...] = ()
    # Of a reply's tokens. Set it if the engine gives a TPOT of 0 to the replies that are too short for one.
    reply_length_histograms: tuple[str, ...] = ()
    e2e_histograms: tuple[str, ...] = ()
    queue_histograms: tuple[str, ...] = ()
    prefill_histograms: tuple[str, ...] = ()  # From the end of the queue to the first token.
    step_histograms: tuple[str, ...] = ()  # With one value for each step. Only their count is used.
    # Unlike the alternatives in the other fields, all of these are used.
    outcome_counters: tuple[OutcomeCounter, ...] = ()
    # Labels that give the data-parallel rank. Each rank has requests of its own.
    data_parallel_rank_labels: tuple[str, ...] = ()
    # Labels whose values all report the same requests. Only each data-parallel rank's lowest are used.
    duplicate_rank_labels: tuple[str, ...] = ()
    # Labels that break a total down, in series beside the total's. The total has an empty value for them.
    breakdown_labels: tuple[str, ...] = ()


class NodeRole(NamedTuple):
    """What a command line says about its part in a replica that runs on several nodes."""

    is_worker: bool  # Otherwise it is the head, which serves the requests and the metrics.
    head_address: str | None  # The HOST:PORT at which the nodes meet, if it identifies one replica.
    node_count: int | None = None


def read_count(settings: Mapping[str, str], *names: str) -> int | None:
    """Returns the whole number that the first of these flags or variables gives, if any does."""
    for name in names:
        with suppress(KeyError, ValueError):
            return int(settings[name])
    return None


class SenderClue(NamedTuple):
    """A sign in a span that it was sent by a certain engine."""

    is_conclusive: bool  # If not, the rest of the batch is searched for a better clue.
    pid: str | None = None  # The sending process, as its own container numbers it.


@dataclass(frozen=True, eq=False)
class SpanFormat:
    """How to recognize and read the spans of an engine.

    Most engines need only the first three fields.
    """

    # What the functions below read. The redactor removes everything else, except for what `spans.gen_ai`
    # and `spans.outcomes` read, which is always kept.
    allow_list: AllowList
    # Reads a request's span, given the stages of its trace. It returns None if the span should not count.
    read_request: Callable[[Span, AttributeReader, Sequence[Stage]], SpanReading | None]
    # The name of the span that the engine sends for each request, and for nothing else.
    request_span_name: str | None = None

    # For an engine whose requests have no such name:
    is_request: Callable[[Span, AttributeReader], bool] | None = None
    # A span with an attribute that begins like this may be a request, and is reported if it gets lost.
    request_key_prefixes: tuple[str, ...] = ()
    # These let the agent see that a batch comes from this engine.
    scope_prefix: str | None = None
    find_sender_clue: Callable[[Span], SenderClue | None] | None = None

    # For an engine that spreads a request over several spans:
    read_stage: Callable[[Span, AttributeReader], Stage | None] | None = None
    # Whether a reading lacks something that a stage may still bring. Its span is then read again later.
    needs_stages: Callable[[SpanReading], bool] | None = None

    pid_resource_key: str | None = None  # The resource attribute in which the engine gives its process id.

    def matches(self, span: Span, attributes: AttributeReader) -> bool:
        """Whether this is the span of one of the engine's requests."""
        if self.is_request is not None:
            return self.is_request(span, attributes)
        return span.name == self.request_span_name


@dataclass(frozen=True, eq=False)
class EngineSpec:
    """One kind of inference engine."""

    name: str  # It is stored as the `kind` label of the engine's samples, so it must never change.
    setup: SetupInstructions | None = None

    # How the agent recognizes the engine's processes.
    # Each launcher is a program or a Python module, followed by any words that make it start a server.
    launchers: tuple[tuple[str, ...], ...] = ()
    worker_title_prefix: str | None = None  # How the names that its worker processes give themselves begin.
    default_service_name: str | None = None  # Its `service.name` if the user sets none.
    # Maps short or unusual flags to a common name, so that two spellings of one configuration do not look
    # like a redeploy. The flag that names the model should map to "model". Names have no leading dashes.
    flag_synonyms: Mapping[str, str] = field(default_factory=dict)
    # How the flags that turn on speculative decoding begin. Empty if only a file can do so.
    speculation_flag_prefixes: tuple[str, ...] = ()

    # How the agent follows a replica over several nodes.
    # Reads a server's flags, named with their dashes. It returns None for a server that stands alone.
    read_node_role: Callable[[Mapping[str, str]], NodeRole | None] | None = None
    uses_mpi: bool = False  # If so, the ranks of one MPI job are one replica.
    mpi_worker_modules: tuple[str, ...] = ()  # The Python modules of ranks that run beside the server.
    ray_worker_titles: tuple[str, ...] = ()  # How the names of its Ray actors begin, in up to 15 characters.

    # Where the agent finds the engine's metrics.
    default_ports: tuple[int, ...] = ()  # Empty if it has no Prometheus endpoint.
    port_flags: tuple[str, ...] = ("--port",)  # The flags that move the endpoint to another port.
    port_variables: tuple[str, ...] = ()  # The environment variables that do so.
    own_port: int | None = None  # A default port of its API that no other program is likely to use.
    metrics_path: str = "/metrics"
    metrics_hint: str = ""  # What to tell a user whose engine responds, but not with its metrics.
    version_path: str | None = None  # A path that returns JSON with the key "version".
    series: EngineSeries = field(default_factory=EngineSeries)
    counts_output_at_end: bool = False  # Its count of output tokens rises only when a request ends.
    updates_gauges_at_end: bool = False  # Its gauges keep their values until a request ends, even if idle.
    # Given a server's flags and whether it decodes speculatively, it returns the series that then read wrong.
    list_misleading_series: Callable[[Mapping[str, str], bool], list[str]] | None = None

    spans: SpanFormat | None = None  # None if the engine has no tracing, and so needs the tap.

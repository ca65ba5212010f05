"""Takes free text out of spans before they reach the spool: it could be a prompt or a command line."""

from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, KeyValue, Resource, Span, scalar, spans_of

_TEXT_KEYS = frozenset(
    {
        *protocol.DEPLOYMENT_KEYS,
        *protocol.NODE_KEYS,
        protocol.GPUS_KEY,
        protocol.INSTANCE_KEY,
        protocol.MODEL_KEY,
        protocol.REPLICA_KEY,
        protocol.SIMULATED_KEY,
        protocol.TENANT_KEY,
        "error.type",
        "gen_ai.request.id",
        "gen_ai.request.model",
        "gen_ai.response.model",
    }
)
_NUMBER_PREFIXES = ("gen_ai.latency.", "gen_ai.usage.")  # Some senders write these as strings.


def scrub(export: Export) -> None:
    for resource_spans in export.resource_spans:
        _keep_allowed(resource_spans.resource)
        for scope_spans in resource_spans.scope_spans:
            scope_spans.scope.ClearField("attributes")
        for span in spans_of(resource_spans):
            _keep_allowed(span)
            span.ClearField("links")
            span.ClearField("events")
            span.status.ClearField("message")


def _keep_allowed(holder: Resource | Span) -> None:
    for position in reversed(range(len(holder.attributes))):
        if not _allowed(holder.attributes[position]):
            del holder.attributes[position]


def _allowed(pair: KeyValue) -> bool:
    value = scalar(pair.value)
    if isinstance(value, str):
        return pair.key in _TEXT_KEYS or pair.key.startswith(_NUMBER_PREFIXES)
    return value is not None

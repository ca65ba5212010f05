"""Takes free text out of spans before they reach the spool: it could be a prompt or a command line."""

import math
import re

from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, Resource, Span, spans_of

_TEXT_KEYS = frozenset(
    {
        *protocol.DEPLOYMENT_KEYS,
        *protocol.NODE_KEYS,
        protocol.GPUS_KEY,
        protocol.INSTANCE_KEY,
        protocol.MODEL_KEY,
        protocol.NAMESPACE_KEY,
        protocol.POD_KEY,
        protocol.POD_UID_KEY,
        protocol.REPLICA_KEY,
        protocol.SIMULATED_KEY,
        protocol.TENANT_KEY,
        "error.type",
        "gen_ai.request.id",
        "gen_ai.request.model",
        "gen_ai.response.model",
    }
)
_NUMBER = re.compile(r"[-+.\deE ]{1,32}")
_NUMBER_FIELDS = frozenset({"int_value", "double_value", "bool_value"})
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
    attributes = holder.attributes
    # Nearly all are numbers, which cannot hold text and need no closer look.
    others = [
        at for at, pair in enumerate(attributes) if pair.value.WhichOneof("value") not in _NUMBER_FIELDS
    ]
    for position in reversed(others):
        pair = attributes[position]
        if pair.key.startswith(_NUMBER_PREFIXES):
            if not _NUMBER.fullmatch(pair.value.string_value):
                pair.value.double_value = math.nan  # Still impossible to the collector, and no longer text.
        elif not (pair.value.HasField("string_value") and pair.key in _TEXT_KEYS):
            del attributes[position]

"""The fast way through an export: vLLM's ordinary spans all at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tailgauge.model.requests import GAPS, PROMPT_BAND_EDGES_TOKENS, Cohort, Columns, Replica, typed_columns
from tailgauge.model.times import Range
from tailgauge.readers.dialects import vllm, vllm_bulk
from tailgauge.readers.failures import failure_code
from tailgauge.readers.fields import Fields
from tailgauge.readers.flat import FlatSpans
from tailgauge.readers.raw_spans import raw_spans
from tailgauge.readers.resources import Sender, cohort_of
from tailgauge_agent.otlp.messages import Span

_BANDS = (None, *PROMPT_BAND_EDGES_TOKENS)


class InBulk(NamedTuple):
    columns: Columns
    filed: list[tuple[Replica, Cohort]]
    left: list[int]  # The places of the spans that must be read one by one.


def read_in_bulk(spans: Sequence[Span], senders: Sequence[Sender], plausible: Range, body: bytes) -> InBulk:
    """`senders` has each span's. `body` is the protobuf that the spans came in, or empty."""
    encoded = raw_spans(body)
    # A span that did not parse was left blank.
    if len(encoded) != len(spans) or not all(span.trace_id for span in spans):
        encoded = [span.SerializeToString() for span in spans]
    flat = FlatSpans(encoded, vllm_bulk.KEYS)
    bulk = vllm_bulk.read(flat, plausible)
    chosen, tokens = np.flatnonzero(bulk.ordinary), bulk.measures["prompt_tokens"]
    bands = np.where(np.isnan(tokens), 0, np.searchsorted(PROMPT_BAND_EDGES_TOKENS, tokens, "right"))
    # Spans that agree in all of these are filed alike, so one of them is read the plain way.
    traits = [flat.encoded(key) for key in vllm_bulk.FILING_KEYS if flat.has(key).any()]
    kinds: dict[tuple[Any, ...], int] = {}
    alike = zip(bulk.ordinary.tolist(), map(id, senders), flat.statuses, *traits, strict=True)
    examples = np.array(list(map(kinds.setdefault, alike, range(len(spans)))))
    groups, group_of = np.unique((examples * len(_BANDS) + bands)[chosen], return_inverse=True)
    read, filed = {}, []
    for example, band in (divmod(group, len(_BANDS)) for group in groups.tolist()):
        if example not in read:
            reading = vllm.read(spans[example], fields := Fields(spans[example].attributes))
            failure = failure_code(spans[example], fields, reading.outcome)
            read[example] = senders[example].file(fields, reading), reading.outcome, failure
        (replica, model, tenant), outcome, failure = read[example]
        filed.append((replica, cohort_of(model, tenant, _BANDS[band], outcome, replica.vantage, failure)))
    by_group = typed_columns(
        [(replica.id, cohort.id, cohort.outcome) for replica, cohort in filed],
        {"replica_id": "int64", "cohort_id": "int64", "outcome": "object"},
    )
    by_span = bulk.measures | {
        "end_unix_us": bulk.ends_us,
        "span_key": bulk.span_keys,
        "trace_id": flat.trace_ids.astype(object),
        "request_id": np.fromiter(bulk.request_ids, object, len(spans)),
        GAPS: np.full(len(spans), None),
    }
    columns = {name: column[group_of] for name, column in by_group.items()}
    columns |= {name: column[chosen] for name, column in by_span.items()}
    return InBulk(columns, filed, np.flatnonzero(~bulk.ordinary).tolist())

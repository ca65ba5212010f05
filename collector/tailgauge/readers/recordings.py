"""All that some files hold, as one recording."""

from collections.abc import Iterable
from typing import NamedTuple

from tailgauge.model.requests import Requests
from tailgauge.model.samples import Series
from tailgauge.model.skips import Skip
from tailgauge.readers.batches import BatchReader
from tailgauge.readers.payloads import Batch, Notice, Payload
from tailgauge.readers.problems import describe_problems
from tailgauge.readers.spans import SpanReader


class Gathered(NamedTuple):
    requests: Requests
    series: list[Series]
    skips: list[Skip]
    warnings: list[str]


def gathered(payloads: Iterable[Payload]) -> Gathered:
    spans, batches = SpanReader(), BatchReader()
    skips, warnings = list[Skip](), list[str]()
    for payload in payloads:
        if isinstance(payload, Skip):
            skips.append(payload)
        elif isinstance(payload, Notice):
            warnings.append(payload.text)
        elif isinstance(payload, Batch):
            batches.read(payload.document)
        else:
            spans.read(payload)
    skips += spans.skips + batches.skips
    warnings += describe_problems(skips, spans.impossible_fields + batches.impossible_fields)
    return Gathered(spans.requests(), batches.series(), skips, warnings)

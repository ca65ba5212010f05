"""Collects the payloads of one or more files into a recording: requests and samples held in memory."""

from collections.abc import Iterable
from typing import NamedTuple

from tailgauge.model.telemetry.requests import RequestSet
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.telemetry.skips import Skip
from tailgauge.readers.otlp.span_reader import SpanReader
from tailgauge.readers.payloads import Payload, ReaderWarning, SampleBatchPayload, describe_problems
from tailgauge.readers.sample_batches import SampleBatchReader
from tailgauge_agent.shared.otlp.messages import Export


class RecordingContents(NamedTuple):
    """Everything that was read from some files, before clocks are corrected and sources are joined."""

    requests: RequestSet
    series: list[Series]
    skips: list[Skip]
    warnings: list[str]  # The readers' warnings, followed by those about skipped input.


def gather_payloads(payloads: Iterable[Payload]) -> RecordingContents:
    """Reads all the payloads, with the same readers that the collector uses for live data."""
    span_reader = SpanReader()
    batch_reader = SampleBatchReader()
    prometheus_reader = SampleBatchReader()  # A GPU has the same key as in an agent's samples.
    skips: list[Skip] = []
    warnings: list[str] = []
    for payload in payloads:
        if isinstance(payload, Skip):
            skips.append(payload)
        elif isinstance(payload, ReaderWarning):
            warnings.append(payload.text)
        elif isinstance(payload, SampleBatchPayload):
            (prometheus_reader if payload.is_from_prometheus else batch_reader).read(payload.document)
        elif isinstance(payload, Export):
            span_reader.read(payload)
    span_reader.count_unresolved_attempts()
    skips += span_reader.skips + batch_reader.skips + prometheus_reader.skips
    warnings += describe_problems(skips, span_reader.impossible_fields + batch_reader.impossible_fields)
    series = batch_reader.build_series() + prometheus_reader.build_series()
    return RecordingContents(span_reader.to_requests(), series, skips, warnings)

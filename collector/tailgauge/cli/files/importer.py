"""Carries out `tailgauge import`: it sends what files or a Prometheus hold to a collector.

It uses the same routes as an agent does. The collector ignores what it already has, so a repeat is harmless.
For a benchmark run or a GPU log, it first asks the collector whether an earlier import had the same one.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from tailgauge.cli.files.analyze import print_warnings
from tailgauge.cli.files.import_holds import ImportHolds
from tailgauge.cli.files.output import print_tables
from tailgauge.cli.prometheus.progress import read_with_progress
from tailgauge.cli.prometheus.source import PrometheusRequest
from tailgauge.client import CollectorClient
from tailgauge.model.benchmarks.nccl import NcclTest
from tailgauge.model.telemetry.skips import Skip
from tailgauge.model.telemetry.tables import TableColumns
from tailgauge.model.times import SECOND_US, floor_to, format_rfc3339, get_plausible_times, to_datetime
from tailgauge.readers.bundles import is_bundle
from tailgauge.readers.files import read_unconverted_file
from tailgauge.readers.input_file import FileOptions
from tailgauge.readers.otlp.span_reader import SpanReader
from tailgauge.readers.payloads import (
    ExporterNotes,
    FilePayload,
    Payload,
    ReaderWarning,
    SampleBatchPayload,
    SavedReply,
    describe_problems,
)
from tailgauge.readers.prometheus.batches import build_batches
from tailgauge.readers.prometheus.saved_replies import convert_saved_replies
from tailgauge.readers.run_registry import RunRegistry
from tailgauge.service.prometheus.client import PrometheusClient
from tailgauge.service.prometheus.history import HistoryReader
from tailgauge_agent.shared.errors import TailgaugeError
from tailgauge_agent.shared.otlp.messages import Export
from tailgauge_agent.shared.spans.redactor import redact_export

_SPANS_PER_POST = 2000  # An export is sent as soon as it has this many.
_ANALYSIS_WAIT_SECONDS = 15
_NCCL_HINT = (
    "is the output of nccl-tests, which a collector keeps only in a certificate; use `certify --nccl`"
)


@dataclass
class ImportTotals:
    """What became of one file. The counts include what the collector already had."""

    requests: int = 0
    skipped_spans: int = 0
    samples: int = 0
    problems: list[str] = field(default_factory=list)  # Warnings from the readers and from the collector.
    tables: list[TableColumns] = field(default_factory=list)
    exporter_notes: list[str] = field(default_factory=list)


class _FileToImport(NamedTuple):
    name: str
    first_kind: type[FilePayload]
    payloads: Iterable[FilePayload]


def run_import(
    paths: Sequence[Path], options: FileOptions, url: str, prometheus: PrometheusRequest | None = None
) -> None:
    """Sends files and a Prometheus's history to the collector at `url`, and waits for the analysis."""
    with closing(CollectorClient(url)) as client:
        # Every file is opened first, so that a bad one is found before anything is sent.
        registry = RunRegistry(client.claim_run)
        files = [_open_file(path, options, registry, paths) for path in paths]
        files = _combine_saved_replies(files, options.deployment)
        # Samples go first, so that the collector has the evidence by the time it sees a slowdown.
        files.sort(key=lambda file: file.first_kind is not SampleBatchPayload)
        for file in files:
            payloads = convert_saved_replies(file.payloads, options.deployment)
            totals = send_payloads(client, payloads, ImportHolds(client))
            print_warnings(dict.fromkeys(totals.problems))
            print_tables(totals.tables)
            print(*totals.exporter_notes, f"{file.name}: {_describe_totals(totals)}", sep="\n")
        if prometheus:
            _import_prometheus(client, prometheus)
        if client.wait_for_analysis(_ANALYSIS_WAIT_SECONDS):
            print(f"Imported into {client.url} and analyzed.")
        else:
            print(f"Imported into {client.url}; the analysis is still running.")


def _import_prometheus(client: CollectorClient, request: PrometheusRequest) -> None:
    """Sends a Prometheus's history, the oldest first. If that is interrupted, it says how far it got."""
    client.get_token_holder()  # A collector that is away should not cost Prometheus any work.
    holds = ImportHolds(client)
    totals = ImportTotals()
    sent_until_us = None
    with PrometheusClient(request.source) as server:
        reader = HistoryReader(server)
        try:
            for page in read_with_progress(reader, request.time_range):
                sent = send_payloads(client, map(SampleBatchPayload, build_batches(page.series)), holds)
                totals.samples += sent.samples
                totals.problems += sent.problems
                sent_until_us = page.time_range.end_us
        except (TailgaugeError, KeyboardInterrupt) as error:
            if not totals.samples or not sent_until_us:
                raise
            until = format_rfc3339(to_datetime(floor_to(sent_until_us, SECOND_US)))
            progress = f"everything up to {until} is imported; run it again, or go on with --from {until}"
            if isinstance(error, KeyboardInterrupt):
                print_warnings([f"interrupted; {progress}"])
                raise
            raise TailgaugeError(f"{error}; {progress}") from None
        reader.require_engines()
        print_warnings(dict.fromkeys([*reader.describe(), *totals.problems]))
        print(*reader.describe_exporters(), f"{server.url}: {_describe_totals(totals)}", sep="\n")


def _open_file(
    path: Path, options: FileOptions, registry: RunRegistry, all_paths: Sequence[Path]
) -> _FileToImport:
    """Reads a file's first payload, which raises TailgaugeError if the file cannot be used."""
    if is_bundle(path):
        raise TailgaugeError(f"{path} is an evidence bundle, whose rows would count twice; use `analyze`")
    # Only the reading that is sent may take up a name.
    payloads = read_unconverted_file(path, options, RunRegistry() if path.is_file() else registry, all_paths)
    first_payload = next(payloads)
    if isinstance(first_payload, NcclTest):
        raise TailgaugeError(f"{path} {_NCCL_HINT}")
    if not path.is_file():  # A pipe can be read only once.
        return _FileToImport(str(path), type(first_payload), chain([first_payload], payloads))
    # A regular file is opened again when its turn comes, as there may be more files than descriptors.
    payloads = read_unconverted_file(path, options, registry, all_paths)
    return _FileToImport(str(path), type(first_payload), payloads)


def _combine_saved_replies(files: Sequence[_FileToImport], deployment: str | None) -> list[_FileToImport]:
    """Makes one file of all saved replies, since each may hold only some of the time or of the exporters."""
    saved = [file for file in files if file.first_kind is SavedReply]
    others = [file for file in files if file.first_kind is not SavedReply]
    if not saved:
        return others
    payloads = convert_saved_replies(chain.from_iterable(file.payloads for file in saved), deployment)
    first_payload = next(payloads)  # This raises if the replies cannot be used.
    name = ", ".join(file.name for file in saved)
    return [_FileToImport(name, SampleBatchPayload, chain([first_payload], payloads)), *others]


def _describe_totals(totals: ImportTotals) -> str:
    counts = {"requests": totals.requests, "samples": totals.samples, "spans skipped": totals.skipped_spans}
    return ", ".join(f"{count:,} {noun}" for noun, count in counts.items() if count) or "nothing"


def send_payloads(
    client: CollectorClient, payloads: Iterable[Payload], holds: ImportHolds | None = None
) -> ImportTotals:
    """Sends the spans and samples among the payloads. With `holds`, retention will not drop them."""
    totals = ImportTotals()
    skips = []
    for payload in regroup_exports(payloads):
        if isinstance(payload, Skip):
            skips.append(payload)
        elif isinstance(payload, ReaderWarning):
            totals.problems.append(payload.text)
        elif isinstance(payload, SampleBatchPayload):
            if holds:
                holds.hold_samples(payload.document)
            response = client.send_samples(payload.document)
            totals.samples += response.stored + response.duplicates
            totals.problems += response.problems
        elif isinstance(payload, TableColumns):
            totals.tables.append(payload)
        elif isinstance(payload, ExporterNotes):
            totals.exporter_notes += payload.sentences
        elif isinstance(payload, NcclTest):
            totals.problems.append(f"{payload.file} {_NCCL_HINT}")
        else:
            _send_export(client, payload, holds, totals)
    totals.problems += describe_problems(skips, Counter())
    return totals


def _send_export(
    client: CollectorClient, export: Export, holds: ImportHolds | None, totals: ImportTotals
) -> None:
    """Removes private attributes as an agent would, sends the export, and adds to `totals`."""
    redact_export(export)
    # The spans are read here too, because OTLP's response does not say how many of them were requests.
    reader = SpanReader(get_plausible_times(time.time_ns() // 1000))
    reader.read(export)
    if holds:
        holds.hold_requests(reader.to_requests())
    partial_success = client.send_spans(export).partial_success
    if partial_success.error_message:
        totals.problems.append(partial_success.error_message)

    rejected_by_reader = sum(skip.is_rejected for skip in reader.skips)
    rejected_only_by_collector = max(partial_success.rejected_spans - rejected_by_reader, 0)
    totals.requests += max(reader.request_span_count - rejected_only_by_collector, 0)
    totals.skipped_spans += len(reader.skips) + rejected_only_by_collector


def regroup_exports(payloads: Iterable[Payload]) -> Iterator[Payload]:
    """Merges and splits exports to a similar size, and passes other payloads on.

    A line of a file may hold a single span, or more spans than the collector accepts at once.
    """
    export = Export()
    span_count = 0
    for payload in payloads:
        if not isinstance(payload, Export):
            yield payload
            continue
        for resource_spans in payload.resource_spans:
            for scope_spans in resource_spans.scope_spans:
                for start in range(0, len(scope_spans.spans), _SPANS_PER_POST):
                    spans = scope_spans.spans[start : start + _SPANS_PER_POST]
                    resource_copy = export.resource_spans.add(resource=resource_spans.resource)
                    resource_copy.scope_spans.add(scope=scope_spans.scope, spans=spans)
                    span_count += len(spans)
                    if span_count >= _SPANS_PER_POST:
                        yield export
                        export = Export()
                        span_count = 0
    if span_count:
        yield export

"""Reads batches of spans and samples, and commits them to the database.

A sender gets its response only after the commit, so acknowledged data is never lost. If the database is
unavailable, the sender is told to try again, and a batch that arrives twice is stored once. An invalid span
or sample is skipped and reported, and the rest of its batch is stored.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from tailgauge.model.telemetry.renames import is_from_prometheus
from tailgauge.model.telemetry.replicas import BENCHMARK_SOURCES
from tailgauge.model.telemetry.requests import RequestBatch
from tailgauge.model.telemetry.samples import SamplesReply, Series, merge_series
from tailgauge.model.telemetry.skips import Skip
from tailgauge.model.times import MINUTE_US, TimeRange, get_plausible_times
from tailgauge.readers.otlp.span_reader import SpanReader
from tailgauge.readers.otlp.stage_cache import StageCache
from tailgauge.readers.otlp.traces import build_attempt_export, find_unresolved_attempts
from tailgauge.readers.payloads import describe_problems
from tailgauge.readers.sample_batches import SampleBatchReader, check_series_count
from tailgauge.service.alerting.last_seen import LastSeenTracker
from tailgauge.service.clock import get_now_us
from tailgauge.service.correlation.clock_offsets import ClockCorrector
from tailgauge.service.runtime.metrics import CollectorMetrics
from tailgauge.service.telemetry.day_filter import filter_requests_by_day, filter_series_by_day
from tailgauge.service.telemetry.engine_filing import EngineFiler
from tailgauge.store.correlation.stages import load_attempts, load_stages, save_stages
from tailgauge.store.db.database import Database
from tailgauge.store.db.thread_turns import take_turns
from tailgauge.store.telemetry.request_writer import ExtraWrite, save_requests
from tailgauge.store.telemetry.sample_writer import save_samples
from tailgauge.store.telemetry.series_limits import CardinalityLimiter, check_chunk_count
from tailgauge.store.telemetry.skips import save_skips
from tailgauge_agent.shared.errors import UnavailableError
from tailgauge_agent.shared.otlp.admission import AdmissionControl
from tailgauge_agent.shared.otlp.messages import Export, ExportReply, ReceivedBatch, count_spans
from tailgauge_agent.shared.token_gaps.sglang_aggregator import DecodeStepAggregator

# Only batches up to this size take turns with other threads; see `store.db.thread_turns`. A larger batch
# would hold its turn for so long that Postgres would sit idle, waiting for the other threads' rows.
_MAX_SPANS_FOR_TURNS = 400
# A gateway's failed attempt waits this long for the span that ends its request. Few retries stream longer.
_ATTEMPT_WAIT_US = 10 * MINUTE_US
_ATTEMPTS_PER_BATCH = 256


class StoredSeries(NamedTuple):
    """What became of some series."""

    series: list[Series]  # What was admitted, under the names by which it is stored.
    new_sample_count: int
    skips: list[Skip]

    @property
    def duplicate_count(self) -> int:
        return max(sum(len(series.samples) for series in self.series) - self.new_sample_count, 0)


class Ingest:
    """Stores the batches that the HTTP and gRPC receivers pass to it, from several threads at once."""

    def __init__(self, database: Database, metrics: CollectorMetrics) -> None:
        self._database = database
        self._metrics = metrics
        self._decode_step_aggregator = DecodeStepAggregator()
        self._cardinality_limiter = CardinalityLimiter(database)
        self._clock_corrector = ClockCorrector(database)
        self._engine_filer = EngineFiler(database)
        self._attempts_checked_until_us = 0  # By their time of arrival.
        self.admission = AdmissionControl(metrics.overloaded.inc)  # Limits how many batches are in progress.
        self.last_seen = LastSeenTracker()  # For the alerts on senders that have gone quiet.
        self.clock_us: Callable[[], int] = get_now_us  # Tests replace it.

    def accept_delivery(self, received: ReceivedBatch) -> ExportReply:
        """Stores a batch of spans in the form in which an OTLP receiver passes it on."""
        return self.accept_traces(received.export, b"" if received.is_json else received.body)

    def accept_traces(self, export: Export, body: bytes = b"") -> ExportReply:
        """Stores the requests in a batch of spans, and returns the OTLP response.

        `body` is the same batch as serialized protobuf, if the caller has it. Reading that is faster.
        """
        batch, response = self._store_traces(export, body)
        self._record_replicas_seen(batch)
        return response

    def count_unresolved_attempts(self, now_us: int) -> None:
        """Stores a failed request for each attempt that has waited in vain for the end of its request.

        These are late by design, so they say nothing about when their sender was last seen, or its clock.
        """
        arrival_range = TimeRange(self._attempts_checked_until_us, now_us - _ATTEMPT_WAIT_US)
        with self._database.transaction() as connection:
            overdue = load_attempts(connection, arrival_range)
        for position in range(0, len(overdue), _ATTEMPTS_PER_BATCH):
            attempts = overdue[position : position + _ATTEMPTS_PER_BATCH]
            stages = StageCache(partial(load_stages, self._database))
            stages.load({trace_id: attempt.start_ns // 1000 for trace_id, attempt in attempts})
            unresolved = [
                attempt
                for trace_id, attempt in attempts
                if attempt in find_unresolved_attempts(stages.get(trace_id))
            ]
            if unresolved:
                self._store_traces(build_attempt_export(unresolved), delay_us=_ATTEMPT_WAIT_US)
        self._attempts_checked_until_us = arrival_range.end_us

    def _store_traces(
        self, export: Export, body: bytes = b"", delay_us: int = 0
    ) -> tuple[RequestBatch, ExportReply]:
        stage_cache = StageCache(partial(load_stages, self._database))
        reader = SpanReader(get_plausible_times(get_now_us()), stage_cache, self._decode_step_aggregator)
        turns = take_turns() if count_spans(export) <= _MAX_SPANS_FOR_TURNS else nullcontext()
        with self._measure_batch("traces"), turns:
            reader.read(export, body)
            batch = self._engine_filer.name_spans(reader.to_batch())
            batch = self._clock_corrector.correct_spans(batch, export, self.clock_us())
            batch, day_skips = filter_requests_by_day(self._database, batch, self.clock_us())
            record = partial(self._metrics.requests.record, delay_us=delay_us)
            stage_write = _build_stage_write(stage_cache)
            stored_count, warnings = save_requests(self._database, batch, stage_write, record)
            self._engine_filer.file_under_spans(batch.replicas.values())
            skips = reader.skips + day_skips
            if skips:
                batch_digest = hashlib.blake2b(export.SerializeToString(deterministic=True)).hexdigest()
                save_skips(self._database, skips, batch_digest, get_now_us())

        rejected_count = sum(skip.is_rejected for skip in skips)
        duplicate_count = max(reader.request_span_count - stored_count - len(day_skips), 0)
        self._metrics.spans.labels("stored").inc(stored_count)
        self._metrics.spans.labels("duplicate").inc(duplicate_count)
        self._metrics.spans.labels("rejected").inc(rejected_count)
        self._metrics.spans.labels("ignored").inc(len(skips) - rejected_count)
        self._metrics.impossible_fields.labels("traces").inc(reader.impossible_fields.total())

        response = ExportReply()
        problems = describe_problems(skips, reader.impossible_fields) + warnings
        if problems:
            response.partial_success.rejected_spans = rejected_count
            response.partial_success.error_message = "; ".join(problems)
        return batch, response

    def accept_samples(self, batch: object, is_followed: bool = False) -> SamplesReply:
        """Stores a batch of one node's samples, which is given as parsed JSON.

        `is_followed` says that it comes from a Prometheus that the collector follows, so more will come.
        """
        check_series_count(batch)
        reader = SampleBatchReader(get_plausible_times(get_now_us()))
        with self._measure_batch("samples"), take_turns():
            reader.read(batch)
            node_series = reader.build_series()
            check_chunk_count(node_series)
            # Prometheus dates its samples itself, so the node's clock does not matter to them.
            if not any(map(is_from_prometheus, node_series)):
                node_series = self._clock_corrector.correct_samples(node_series)
            stored = self.store_series(node_series)
        # A Prometheus is read with overlaps, and what was stored before is no sign of life.
        if stored.new_sample_count or not is_followed:
            self.last_seen.record_samples(stored.series, self.clock_us(), is_followed)

        skips = reader.skips + stored.skips
        self._metrics.samples.labels("rejected").inc(len(reader.skips))
        self._metrics.impossible_fields.labels("samples").inc(reader.impossible_fields.total())
        return SamplesReply(
            stored=stored.new_sample_count,
            duplicates=stored.duplicate_count,
            rejected=sum(skip.is_rejected for skip in skips),
            problems=describe_problems(skips, reader.impossible_fields),
        )

    def store_series(self, series: Sequence[Series]) -> StoredSeries:
        """Stores series of any nodes, within the limits, and files their engines under replicas."""
        admitted = []
        skips = []
        new_sample_count = 0
        for node_series in _group_by_node(self._engine_filer.rename(series) if series else []):
            node_series, day_skips = filter_series_by_day(self._database, node_series, self.clock_us())
            node_series, limit_skips = self._cardinality_limiter.admit(node_series)
            skips += day_skips + limit_skips
            for filed_series in _group_by_node(self._engine_filer.file_series(node_series)):
                new_sample_count += save_samples(self._database, filed_series)
                admitted += filed_series

        stored = StoredSeries(admitted, new_sample_count, skips)
        self._metrics.samples.labels("stored").inc(new_sample_count)
        self._metrics.samples.labels("duplicate").inc(stored.duplicate_count)
        self._metrics.samples.labels("rejected").inc(len(skips))
        return stored

    def _record_replicas_seen(self, batch: RequestBatch) -> None:
        for replica_id, replica in batch.replicas.items():
            # A benchmark is meant to end, so its silence afterwards must not raise an alert.
            if replica.source in BENCHMARK_SOURCES:
                continue
            ends_us = batch.columns["end_unix_us"][batch.columns["replica_id"] == replica_id]
            if len(ends_us):
                self.last_seen.record_requests(replica, self.clock_us(), int(ends_us.max()))

    @contextmanager
    def _measure_batch(self, signal: str) -> Iterator[None]:
        """Times the block, and counts it if it fails because the database is unavailable."""
        with (
            self._metrics.ingest_seconds.labels(signal).time(),
            self._metrics.unavailable.labels(signal).count_exceptions(UnavailableError),
        ):
            yield


def _group_by_node(series: Sequence[Series]) -> list[list[Series]]:
    """Groups series by their node, and merges any that a rename has given the same key."""
    series_by_node: dict[str, list[Series]] = {}
    for part in series:
        series_by_node.setdefault(part.key.node, []).append(part)
    return [
        node_series
        if len({part.key for part in node_series}) == len(node_series)
        else merge_series(node_series)
        for node_series in series_by_node.values()
    ]


def _build_stage_write(stage_cache: StageCache) -> ExtraWrite:
    """Returns the write that stores the spans which have to wait for the rest of their request, if any.

    It is committed together with the batch's requests.
    """
    if not stage_cache.new_stages:
        return None
    return partial(
        save_stages,
        stages=stage_cache.new_stages,
        are_decisions_valid=stage_cache.are_decisions_valid,
        now_us=get_now_us(),
    )

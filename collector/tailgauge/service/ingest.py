"""Batches in, rows committed. Only then does the sender hear that they were taken."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from tailgauge.model.alert_state import Heard
from tailgauge.model.requests import BENCHMARK_SOURCES
from tailgauge.model.summary import SamplesReply
from tailgauge.model.times import plausible_at
from tailgauge.readers.batches import BatchReader, check_series_count
from tailgauge.readers.dialects.stages import Stages
from tailgauge.readers.problems import describe_problems
from tailgauge.readers.spans import SpanReader
from tailgauge.service.clock_offsets import ClockCorrector
from tailgauge.service.hearing import Hearing
from tailgauge.service.metrics import Metrics
from tailgauge.service.timeliness import timely_requests, timely_series
from tailgauge.store.arrivals import save_requests
from tailgauge.store.database import Database
from tailgauge.store.samples import save_samples
from tailgauge.store.series_room import SeriesRoom, check_chunk_count
from tailgauge.store.skips import save_skips
from tailgauge.store.stages import load_stages, save_stages
from tailgauge.store.turns import taking_turns
from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.otlp.admission import Admission
from tailgauge_agent.otlp.messages import Delivery, Export, ExportReply, count_spans
from tailgauge_agent.taps.sglang import DecodeFolder

_MOST_SPANS_IN_TURNS = 400  # A larger batch's turn would keep Postgres waiting for the others' rows.


def now_us() -> int:
    return time.time_ns() // 1000


class Ingest:
    def __init__(self, database: Database, metrics: Metrics) -> None:
        self._database = database
        self._metrics = metrics
        self._folder = DecodeFolder()
        self._series_room = SeriesRoom(database)
        self._clocks = ClockCorrector(database)
        self.admission = Admission(metrics.overloaded.inc)
        self.hearing = Hearing()
        self.clock_us: Callable[[], int] = now_us

    def delivery(self, delivery: Delivery) -> ExportReply:
        return self.traces(delivery.export, b"" if delivery.is_json else delivery.body)

    def traces(self, export: Export, body: bytes = b"") -> ExportReply:
        stages = Stages(partial(load_stages, self._database))
        reader = SpanReader(plausible_at(now_us()), stages, self._folder)
        is_small = count_spans(export) <= _MOST_SPANS_IN_TURNS
        with self._measured("traces"), taking_turns() if is_small else nullcontext():
            reader.read(export, body)
            requests = self._clocks.correct_spans(reader.arrivals(), export, self.clock_us())
            requests, untimely = timely_requests(self._database, requests, self.clock_us())
            keep = partial(save_stages, stages=stages.added, holds=stages.hold_against, now_us=now_us())
            stored, warnings = save_requests(self._database, requests, keep if stages.added else None)
            reader.skips += untimely
            if reader.skips:
                digest = hashlib.blake2b(export.SerializeToString(deterministic=True)).hexdigest()
                save_skips(self._database, reader.skips, digest, now_us())
        ends_us, replica_ids = (requests.columns[name] for name in ("end_unix_us", "replica_id"))
        for key, replica in requests.replicas.items():
            # A benchmark is meant to end.
            if replica.source not in BENCHMARK_SOURCES and (own := replica_ids == key).any():
                self.hearing.note_requests(replica, self.clock_us(), int(ends_us[own].max()))
        rejected = sum(skip.faulty for skip in reader.skips)
        results = {
            "stored": stored,
            "duplicate": max(reader.request_spans - stored - len(untimely), 0),
            "rejected": rejected,
            "ignored": len(reader.skips) - rejected,
        }
        for result, count in results.items():
            self._metrics.spans.labels(result).inc(count)
        self._metrics.impossible_fields.labels("traces").inc(reader.impossible_fields.total())
        reply = ExportReply()
        if problems := describe_problems(reader.skips, reader.impossible_fields) + warnings:
            reply.partial_success.rejected_spans = rejected
            reply.partial_success.error_message = "; ".join(problems)
        return reply

    def samples(self, batch: object) -> SamplesReply:
        check_series_count(batch)
        reader = BatchReader(plausible_at(now_us()))
        with self._measured("samples"), taking_turns():
            reader.read(batch)
            check_chunk_count(series := reader.series())
            series = self._clocks.correct_samples(series)
            series, untimely = timely_series(self._database, series, self.clock_us())
            series, unnamed = self._series_room.admit(series)
            reader.skips += untimely + unnamed
            stored = save_samples(self._database, series)
        if series:
            simulated = any("simulated" in one.labels for one in series)
            heard = Heard("agent", series[0].key.node, self.clock_us(), simulated)
            self.hearing.note(heard, max(one.lifetime.end_us for one in series))
        rejected = sum(skip.faulty for skip in reader.skips)
        duplicates = sum(len(one.samples) for one in series) - stored
        for result, count in {
            "stored": stored,
            "duplicate": duplicates,
            "rejected": len(reader.skips),
        }.items():
            self._metrics.samples.labels(result).inc(count)
        self._metrics.impossible_fields.labels("samples").inc(reader.impossible_fields.total())
        problems = describe_problems(reader.skips, reader.impossible_fields)
        return SamplesReply(stored=stored, duplicates=duplicates, rejected=rejected, problems=problems)

    @contextmanager
    def _measured(self, signal: str) -> Iterator[None]:
        with (
            self._metrics.ingest_seconds.labels(signal).time(),
            self._metrics.unavailable.labels(signal).count_exceptions(UnavailableError),
        ):
            yield

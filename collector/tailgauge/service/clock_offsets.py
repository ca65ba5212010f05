"""Corrects the times of arriving spans and samples for their node's clock, before they are stored."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tailgauge.analysis.clock_offsets.correction import (
    ReportedOffsets,
    choose_span_offsets_us,
    correct_samples,
    find_new_corrections,
    find_possible_offsets_us,
    is_corrected,
    read_reported_offsets,
)
from tailgauge.analysis.owners import infer_node
from tailgauge.model.arrays import Ints
from tailgauge.model.clock_offsets import NO_CORRECTION, ClockCorrection
from tailgauge.model.requests import Arrivals, Replica, Vantage, span_key
from tailgauge.model.samples import Series
from tailgauge.model.times import DAY_US, MINUTE_US, Range
from tailgauge.readers.resources import sender_of
from tailgauge.store import clock_offsets
from tailgauge.store.database import Database, lock
from tailgauge.store.samples import sightings
from tailgauge_agent.otlp.messages import Export, spans_of

_RELOAD_SECONDS = 1  # How late a collector hears of a correction that another has recorded.
_EXPORT_DELAY_US = MINUTE_US  # Spans that reach a new agent may have ended before its first sample.

Histories = dict[str, list[ClockCorrection]]


class ClockCorrector:
    """Records the offsets that agents report, and applies them.

    While all clocks are right, it costs one query a second, and one more for each node's first batch.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._nodes_on_record: set[str] = set()
        self._skewed: Histories = {}
        self._reload_at = 0.0

    def correct_samples(self, node_series: list[Series]) -> list[Series]:
        if not node_series or is_corrected(node_series):
            return node_series
        node = node_series[0].key.node
        history = self._load_skewed().get(node, [])
        if reported := read_reported_offsets(node_series):
            last = history[-1] if history else NO_CORRECTION
            if node not in self._nodes_on_record or find_new_corrections(last, reported):
                history = self._record(node, reported, node_series)
        is_skewed = any(correction.offset_us for correction in history)
        return correct_samples(history, node_series) if is_skewed else node_series

    def correct_spans(self, arrivals: Arrivals, export: Export, now_us: int) -> Arrivals:
        """`arrivals` were read from `export`, which still says which machine a gateway's spans came from."""
        if not (histories := self._load_skewed()) or not (len(arrivals) or arrivals.gap_spans):
            return arrivals
        # Requests and spans of token gaps are corrected alike, as the rows of one array.
        gap_rows = np.array([gap_span[:3] for gap_span in arrivals.gap_spans], np.int64).reshape(-1, 3)
        replica_ids, ends_us, span_keys = (
            np.concatenate([arrivals.columns[name], gap_column])
            for name, gap_column in zip(("replica_id", "end_unix_us", "span_key"), gap_rows.T, strict=True)
        )
        time_range = arrivals.time_range
        histories = {
            node: history
            for node, history in histories.items()
            if find_possible_offsets_us(history, time_range) != {0}
        }
        if not histories:
            return arrivals
        for replica_id, replica in arrivals.replicas.items():
            of_replica = replica_ids == replica_id
            for node, keys in self._find_senders(replica, export, histories, time_range).items():
                if (rows := of_replica if keys is None else of_replica & np.isin(span_keys, keys)).any():
                    ends_us[rows] = self._correct_ends_us(
                        histories[node], replica_id, ends_us[rows], span_keys[rows], now_us
                    )
        gap_spans = [
            gap_span._replace(end_unix_us=end_us)
            for gap_span, end_us in zip(arrivals.gap_spans, ends_us[len(arrivals) :].tolist(), strict=True)
        ]
        columns = arrivals.columns | {"end_unix_us": ends_us[: len(arrivals)]}
        return replace(arrivals, columns=columns, gap_spans=gap_spans)

    def _find_senders(
        self, replica: Replica, export: Export, histories: Histories, time_range: Range
    ) -> dict[str, list[int] | None]:
        """The skewed nodes that sent the replica's spans, each with their keys, or None for all."""
        if replica.vantage is not Vantage.ENGINE:
            keys: dict[str, list[int]] = {}
            for resource_spans in export.resource_spans:
                if (host := sender_of(resource_spans.resource).replica.node or "") in histories:
                    keys.setdefault(host, []).extend(
                        span_key(span.trace_id, span.span_id) for span in spans_of(resource_spans)
                    )
            return dict(keys)
        node = replica.node
        if node is None:
            reach_us = max(abs(history[-1].offset_us) for history in histories.values()) + MINUTE_US
            with self._database.transaction() as connection:
                node = infer_node(replica, sightings(connection, replica, time_range.widened(reach_us)))
        return {node: None} if node in histories else {}

    def _correct_ends_us(
        self, history: Sequence[ClockCorrection], replica_id: int, ends_us: Ints, span_keys: Ints, now_us: int
    ) -> Ints:
        """A span that is stored already keeps its time, even if the node's correction has changed since."""
        corrected_us = ends_us - choose_span_offsets_us(history, ends_us, now_us)
        time_range = Range(int(ends_us.min()), int(ends_us.max()) + 1)
        offsets_us = find_possible_offsets_us(history, time_range) | {0}
        places = [Range(time_range.start_us - offset, time_range.end_us - offset) for offset in offsets_us]
        with self._database.transaction() as connection:
            stored_us = clock_offsets.find_stored_ends_us(connection, replica_id, span_keys.tolist(), places)
        pairs = zip(span_keys.tolist(), corrected_us.tolist(), strict=True)
        return np.array([stored_us.get(key, end_us) for key, end_us in pairs], np.int64)

    def _record(
        self, node: str, reported: ReportedOffsets, node_series: Sequence[Series]
    ) -> list[ClockCorrection]:
        """Add what the reports change to the node's history, and give all of it."""
        with self._database.transaction() as connection:
            lock(connection, "clock", node)
            history = clock_offsets.load_corrections(connection, node)
            stored = len(history)
            if not history:
                since_us = min(series.lifetime.start_us for series in node_series) - _EXPORT_DELAY_US
                offset_us = reported.earliest_offset_us
                # Data that is already stored has uncorrected times. The first correction begins after it, so
                # that the spans and the samples of one moment are either both corrected or both not.
                later = Range(since_us, since_us + DAY_US)
                if offset_us and (last_us := clock_offsets.find_last_stored_us(connection, node, later)):
                    since_us = last_us + 1
                history = [ClockCorrection(since_us, offset_us)]
            history += find_new_corrections(history[-1], reported)
            clock_offsets.add_corrections(connection, node, history[stored:], stored)
        self._nodes_on_record.add(node)
        if any(correction.offset_us for correction in history):
            self._skewed = self._skewed | {node: history}
        return history

    def _load_skewed(self) -> Histories:
        if time.monotonic() >= self._reload_at:
            with self._database.transaction() as connection:
                loaded = clock_offsets.load_skewed_histories(connection)
            # Another thread may have added a correction meanwhile. Histories only grow, so the longer wins.
            self._skewed = self._skewed | {
                node: history
                for node, history in loaded.items()
                if len(history) > len(self._skewed.get(node, ()))
            }
            self._reload_at = time.monotonic() + _RELOAD_SECONDS
        return self._skewed

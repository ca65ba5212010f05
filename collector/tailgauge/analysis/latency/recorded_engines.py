"""The engines of a recording, each with what it counted by minute and how much of that its spans cover."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.latency.engine_minutes import EngineMinutes, sum_engines_by_minute
from tailgauge.analysis.latency.span_coverage import (
    SpanCoverage,
    SpanMinutes,
    adopt_deployment,
    compute_span_coverage,
    match_spans_to_engines,
)
from tailgauge.model.latency.engine_rollups import EngineRollup
from tailgauge.model.telemetry.replicas import Replica, Vantage
from tailgauge.model.telemetry.requests import SUCCESS_OUTCOMES, RequestSet
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import MINUTE_US, PLAUSIBLE_TIMES, TimeRange


class RecordedEngine(NamedTuple):
    """One replica's engine, for as long as it served one model."""

    minutes: EngineMinutes
    coverage: SpanCoverage

    @property
    def replica(self) -> Replica:
        return self.minutes.replica

    def roll_up(self, step_us: int, time_range: TimeRange = PLAUSIBLE_TIMES) -> list[EngineRollup]:
        """Returns its roll-ups, both traced and untraced, of the minutes that start in a range."""
        return self.minutes.roll_up(self.coverage, step_us, time_range)


def find_recorded_engines(requests: RequestSet, series: Iterable[Series]) -> list[RecordedEngine]:
    """Sums up the engines among a recording's series, and compares them with all of its spans."""
    return compare_with_spans(requests, sum_engines_by_minute(series))


def compare_with_spans(requests: RequestSet, engines: Sequence[EngineMinutes]) -> list[RecordedEngine]:
    """Finds how much of each engine's minutes a recording's spans cover. Give it all engines at once."""
    spans = _count_spans_by_minute(requests) if engines else {}
    matches = match_spans_to_engines(spans, {engine.replica for engine in engines})
    return [
        RecordedEngine(
            replace(engine, replica=adopt_deployment(engine.replica, matches[engine.replica])),
            compute_span_coverage(
                engine.finished, {replica: spans[replica] for replica in matches[engine.replica]}
            ),
        )
        for engine in engines
    ]


def _count_spans_by_minute(requests: RequestSet) -> dict[Replica, SpanMinutes]:
    """Counts only what an engine would have counted too. Outside an engine, that is the successes."""
    entries: dict[int, list[tuple[int, int, int]]] = {}
    frame = requests.frame
    if len(frame):
        engine_ids = [key for key, replica in requests.replicas.items() if replica.vantage is Vantage.ENGINE]
        frame = frame[frame["replica_id"].isin(engine_ids) | frame["outcome"].isin(SUCCESS_OUTCOMES)]
        counts = frame.groupby(["replica_id", frame["end_unix_us"] // MINUTE_US * MINUTE_US]).size()
        for (replica_id, start_us), count in zip(counts.index, counts, strict=True):
            entries.setdefault(replica_id, []).append((start_us, count, 0))
    for span in requests.gap_spans:
        entries.setdefault(span.replica_id, []).append(
            (span.end_unix_us // MINUTE_US * MINUTE_US, 0, span.gap_tokens)
        )
    return {
        requests.replicas[replica_id]: SpanMinutes(*map(np.array, zip(*rows, strict=True)))
        for replica_id, rows in entries.items()
    }

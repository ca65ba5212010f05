"""Moves a node's times onto the collector's clock, by the offsets that its agent reports among its samples.

A node's corrections are a history that only grows. They do not follow each measurement's noise, so the same
sample is given the same time however often it is sent.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.owners import infer_node
from tailgauge.model.arrays import Ints, Mask
from tailgauge.model.clock_offsets import NO_CORRECTION, ClockCorrection
from tailgauge.model.requests import Requests
from tailgauge.model.samples import Samples, Series, merge_samples
from tailgauge.model.times import HOUR_US, SECOND_US, Range

OFFSET_METRIC, CORRECTION_METRIC = "clock_offset_seconds", "clock_correction_seconds"

_MIN_OFFSET_US = SECOND_US  # A smaller one cannot be told from a slow round trip, and changes no finding.
_MIN_CHANGE_US = SECOND_US // 4
_MAX_EARLY_US = 5 * SECOND_US


class ReportedOffsets(NamedTuple):
    """The offsets in one node's samples, in the order of its clock."""

    times_us: Ints
    offsets_us: Ints

    @property
    def earliest_offset_us(self) -> int:
        """The offset that was reported first, by the collector's clock."""
        return int(self.offsets_us[np.argmin(self.times_us - self.offsets_us)])


def read_reported_offsets(node_series: Sequence[Series]) -> ReportedOffsets | None:
    for series in node_series:
        if OFFSET_METRIC in series.samples.values:
            seconds = series.samples.values[OFFSET_METRIC].astype(float)
            if (known := ~np.isnan(seconds)).any():
                offsets_us = np.round(seconds[known] * 1000).astype(np.int64) * 1000
                offsets_us[np.abs(offsets_us) < _MIN_OFFSET_US] = 0
                return ReportedOffsets(series.samples.time_unix_ms[known] * 1000, offsets_us)
    return None


def is_corrected(node_series: Sequence[Series]) -> bool:
    """Whether the samples came out of a collector that moved them, as those of an evidence bundle did."""
    return any(CORRECTION_METRIC in series.samples.values for series in node_series)


def find_new_corrections(last: ClockCorrection, reported: ReportedOffsets) -> list[ClockCorrection]:
    """The corrections that the reports add to a history that ends with `last`."""
    corrections = []
    # A clock that is set back repeats its times, so only the corrected ones give the order.
    for place in np.argsort(reported.times_us - reported.offsets_us, kind="stable"):
        report = ClockCorrection(int(reported.times_us[place]), int(reported.offsets_us[place]))
        has_changed = abs(report.offset_us - last.offset_us) >= _MIN_CHANGE_US
        if has_changed and report.corrected_since_us > last.corrected_since_us:
            corrections.append(last := report)
    return corrections


def find_possible_offsets_us(history: Sequence[ClockCorrection], time_range: Range) -> set[int]:
    """The offsets that data with these times, on the node's clock, can have been corrected by."""
    offsets_us = set()
    for correction, following in zip([NO_CORRECTION, *history], [*history, None], strict=True):
        # It is still applied for a while after the clock was set, until the agent's report arrives.
        is_over = following is not None and time_range.start_us > HOUR_US + max(
            following.since_us, following.corrected_since_us + correction.offset_us
        )
        if correction.since_us < time_range.end_us and not is_over:
            offsets_us.add(correction.offset_us)
    return offsets_us


def choose_span_offsets_us(history: Sequence[ClockCorrection], ends_us: Ints, now_us: int) -> Ints:
    """The offset of each span. None ends after it has arrived, which settles a time that occurred twice."""
    return _choose_offsets_us(
        history, ends_us, lambda offset_us: ends_us - offset_us <= now_us + _MAX_EARLY_US
    )


def correct_samples(history: Sequence[ClockCorrection], node_series: Sequence[Series]) -> list[Series]:
    """One node's samples on the collector's clock. The host's series records by how much they were moved."""
    reported = read_reported_offsets(node_series)
    return [_correct_series(history, reported, series) for series in node_series]


def correct_recording(requests: Requests, series: Sequence[Series]) -> tuple[Requests, list[Series]]:
    """Correct the samples in files, and the spans of their nodes' engines and taps, as a collector would."""
    by_node: dict[str, list[Series]] = {}
    for sampled in series:
        by_node.setdefault(sampled.key.node, []).append(sampled)
    histories = {}
    for node, node_series in by_node.items():
        reported = read_reported_offsets(node_series)
        if reported and reported.offsets_us.any() and not is_corrected(node_series):
            first = ClockCorrection(0, reported.earliest_offset_us)
            histories[node] = [first, *find_new_corrections(first, reported)]
            by_node[node] = correct_samples(histories[node], node_series)
    if not histories:
        return requests, list(series)

    sightings = [(sampled.key.node, sampled.labels) for sampled in series]
    ends_us, gap_spans = requests.frame["end_unix_us"].to_numpy().copy(), list(requests.gap_spans)
    for replica_id, replica in requests.replicas.items():
        engine_node = infer_node(replica, sightings) if replica.runs_on_node else None
        if history := histories.get(engine_node or ""):
            rows = requests.frame["replica_id"].to_numpy() == replica_id
            ends_us[rows] -= _choose_offsets_us(history, ends_us[rows])
            for place, gap_span in enumerate(gap_spans):
                if gap_span.replica_id == replica_id:
                    offset_us = int(_choose_offsets_us(history, np.array([gap_span.end_unix_us]))[0])
                    gap_spans[place] = gap_span._replace(end_unix_us=gap_span.end_unix_us - offset_us)
    corrected = replace(requests, frame=requests.frame.assign(end_unix_us=ends_us), gap_spans=gap_spans)
    return corrected, [sampled for node_series in by_node.values() for sampled in node_series]


def _choose_offsets_us(
    history: Sequence[ClockCorrection], times_us: Ints, fits: Callable[[int], Mask] | None = None
) -> Ints:
    """For each time, the offset of the latest correction that had begun, preferring one that `fits`."""
    offsets_us, has_fit = np.zeros(len(times_us), np.int64), np.zeros(len(times_us), bool)
    for correction in [NO_CORRECTION, *history]:
        has_begun = times_us >= correction.since_us
        is_fit = has_begun & fits(correction.offset_us) if fits else has_begun
        offsets_us[is_fit | (has_begun & ~has_fit)] = correction.offset_us
        has_fit |= is_fit
    return offsets_us


def _correct_series(
    history: Sequence[ClockCorrection], reported: ReportedOffsets | None, series: Series
) -> Series:
    samples, times_us = series.samples, series.samples.time_unix_ms * 1000
    if reported is None:
        offsets_us = _choose_offsets_us(history, times_us)
    else:
        midpoints_us = (reported.times_us[1:] + reported.times_us[:-1]) // 2
        nearest_us = reported.offsets_us[np.searchsorted(midpoints_us, times_us)]
        offsets_us = _choose_offsets_us(
            history, times_us, lambda offset_us: np.abs(nearest_us - offset_us) < _MIN_OFFSET_US
        )
    if not offsets_us.any():
        return series
    values = dict(samples.values)
    if series.key.scope == "host":
        values[CORRECTION_METRIC] = (offsets_us / SECOND_US).astype(np.float32)
        if OFFSET_METRIC in values:
            values[OFFSET_METRIC] = values[OFFSET_METRIC] - values[CORRECTION_METRIC]
    moved = Samples(samples.time_unix_ms - offsets_us // 1000, samples.interval_ms, values)
    return replace(series, samples=merge_samples([moved]))

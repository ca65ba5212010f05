"""Diagnoses a replica's long history of scrapes, with the full analysis only where the screen asks for it."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from tailgauge.analysis.array_math import divide_or_nan
from tailgauge.analysis.diagnosis.analyzer import ReplicaAnalyzer, ReplicaDiagnosis
from tailgauge.analysis.diagnosis.incidents.final_incidents import NO_FINAL_INCIDENTS, FinalIncidents
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries, is_from_prometheus
from tailgauge.analysis.diagnosis.replica.segment_data import SegmentData
from tailgauge.analysis.diagnosis.replica.segments import find_segments
from tailgauge.analysis.diagnosis.screening.condensed import condense
from tailgauge.analysis.diagnosis.screening.scrapes import EngineScrapes
from tailgauge.analysis.diagnosis.screening.screen import EngineScreen, find_gpu_events
from tailgauge.model.arrays import Floats
from tailgauge.model.diagnosis.baselines import Baseline, LoadCurve
from tailgauge.model.diagnosis.bundles import SiblingReplica
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Finding
from tailgauge.model.diagnosis.windows import WINDOW_US
from tailgauge.model.latency.summary import DiagnosisCoverage
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, TimeRange, merge_ranges, to_datetime

# A shorter history is analyzed in full, unless those of all replicas together are too long to hold in memory.
MIN_SCREENED_US = 6 * HOUR_US
_MAX_UNSCREENED_TOTAL_US = 120 * HOUR_US
# This much is analyzed on each side of a suspicious time. It must outlast a burst, which a rise in traffic
# that stays is then told from.
_CONTEXT_US = 8 * MINUTE_US
# An incident that comes this near to an end of what was analyzed may go on beyond it.
_EDGE_US = 2 * MINUTE_US
# At most this much is analyzed at once, which bounds the memory.
_MAX_PART_US = 8 * HOUR_US
# Starting an analysis takes as long as analyzing hours more. So times that are this near to each other are
# analyzed together, up to a length that leaves room in a part to follow an incident further.
_MAX_BRIDGED_GAP_US = 2 * HOUR_US
_MAX_BRIDGED_RANGE_US = 7 * HOUR_US

_COMPARED_COLUMNS = ("decoded_tokens", "observed_tpot_seconds", "expected_tpot_seconds")
_NO_WINDOWS = pd.DataFrame(columns=["start_unix_us", *_COMPARED_COLUMNS], dtype=float)


class _GarbageCollector:
    """Frees the arrays that analyses leave in reference cycles, which grow with the time analyzed.

    Python counts objects and not bytes, so it would let hundreds of megabytes pile up.
    """

    _MAX_UNCOLLECTED_US = 20 * HOUR_US

    def __init__(self) -> None:
        self._uncollected_us = 0

    def make_room_for(self, analyzed_us: int) -> None:
        self._uncollected_us += analyzed_us
        if self._uncollected_us > self._MAX_UNCOLLECTED_US:
            gc.collect()
            self._uncollected_us = analyzed_us


_garbage_collector = _GarbageCollector()


def measure_scraped_time_us(all_series: Sequence[Series]) -> int:
    """Return the time for which a Prometheus scraped engines, added up over all of them."""
    engines = [series for series in all_series if series.key.scope == "engine" and len(series.samples)]
    return sum(engine.time_range.length_us for engine in engines if is_from_prometheus(engine))


def should_screen(replica: Replica, node_series: Sequence[Series], total_scraped_us: int) -> bool:
    """Whether a replica that has no spans has only a Prometheus's samples, and too many of those."""
    engines = ReplicaSeries(replica, node_series).engines
    lifetimes = merge_ranges((engine.time_range for engine in engines), 0)
    is_long = sum(lifetime.length_us for lifetime in lifetimes) > MIN_SCREENED_US
    return (is_long or total_scraped_us > _MAX_UNSCREENED_TOTAL_US) and all(map(is_from_prometheus, engines))


class ScreenedAnalyzer(ReplicaAnalyzer):
    """An analyzer for a replica without spans, whose memory does not grow with the length of its history.

    It has no `segments`, and makes an ordinary analyzer for each part that it looks at. The windows that it
    gives are a minute long, and have only the columns of latency and load, and `burst_delay_seconds`.
    """

    def __init__(
        self,
        replica: Replica,
        node: str | None,
        no_requests: pd.DataFrame,
        node_series: Sequence[Series],
        worker_nodes: Mapping[str, TimeRange],
        metrics_range: TimeRange,
    ) -> None:
        self._node_series = [series for series in node_series if series.key.scope != "latency"]
        self._series = ReplicaSeries(replica, self._node_series, worker_nodes)
        segments = find_segments(no_requests, self._series.restrict_to(None), [], True, metrics_range)
        self._segment_ranges = [segment.time_range for segment in segments]
        self._metrics_range = metrics_range
        self._condensed = condense(self._node_series, self._series.engines, self._segment_ranges)
        super().__init__(replica, node, no_requests, [], worker_nodes=worker_nodes)
        self.coverage = DiagnosisCoverage()  # As of the last screening.
        self._screened_curves: list[dict[str, LoadCurve]] | None = None
        self._suspicious_ranges: list[TimeRange] = []
        self.windows = pd.DataFrame()
        self._counted_failures: list[Finding] = []

    def learn(self, stored_findings: Sequence[Finding] = (), siblings: Sequence[SiblingReplica] = ()) -> None:
        """Learn the baselines from the condensed history, and screen all of the history with them."""
        reference = self._make_analyzer(self._condensed, self._metrics_range, [])
        reference.learn(stored_findings, siblings)
        self.baselines = reference.baselines
        self._screen(reference, siblings)
        # A baseline stands for all of its segments. By that time, a new pod's is told from a rollout.
        for data, key in reference.segments.items():
            end_us = self._find_segment(data).end_us
            self.baselines[key] = self.baselines[key].model_copy(update={"learned_until_unix_us": end_us})

    def _find_segment(self, condensed: SegmentData) -> TimeRange:
        """Return the segment of the whole history that a condensed one was made from."""
        overlap = condensed.segment.time_range.clip_to
        return max(self._segment_ranges, key=lambda time_range: overlap(time_range).length_us)

    def list_baselines_in_use(self) -> list[Baseline]:
        return list(self.baselines.values())

    def diagnose(
        self, siblings: Sequence[SiblingReplica] = (), final_incidents: FinalIncidents = NO_FINAL_INCIDENTS
    ) -> ReplicaDiagnosis:
        """Diagnose the suspicious times. The siblings' windows may be five seconds or a minute long."""
        if len(siblings) > 1:  # A sibling may lend it a better baseline.
            self._screen(
                self._make_analyzer(self._condensed, self._metrics_range, self.list_baselines_in_use()),
                siblings,
            )
        findings = self._diagnose_ranges(self._suspicious_ranges, siblings)
        self._counted_failures = [
            finding for finding in findings if finding.incident.cause is Cause.REQUEST_FAILURES
        ]
        return ReplicaDiagnosis(self.windows, findings, [])

    def find_counted_failures(self) -> list[Finding]:
        return self._counted_failures

    def _diagnose_ranges(
        self, time_ranges: Sequence[TimeRange], siblings: Sequence[SiblingReplica]
    ) -> list[Finding]:
        """Run the full analysis around some times, and further for as long as an incident goes on."""
        if not self._segment_ranges:
            return []
        lifetime = TimeRange(self._segment_ranges[0].start_us, self._segment_ranges[-1].end_us)
        wanted = _bridge_gaps(time_range.widen(_CONTEXT_US) for time_range in time_ranges)
        findings_by_range: dict[TimeRange, list[Finding]] = {}
        while True:
            ranges = [part.clip_to(lifetime) for part in merge_ranges(wanted, 0) if part.overlaps(lifetime)]
            new_ranges = [time_range for time_range in ranges if time_range not in findings_by_range]
            if not new_ranges:
                break
            for time_range in new_ranges:
                findings_by_range[time_range] = self._diagnose_in_parts(time_range, siblings)
                wanted += _extend_over_incidents(time_range, findings_by_range[time_range])
        findings = [finding for time_range in ranges for finding in findings_by_range[time_range]]
        return [
            finding if lifetime.end_us - finding.time_range.end_us < _CONTEXT_US else finding.to_closed()
            for finding in findings
        ]

    def _make_analyzer(
        self, node_series: Sequence[Series], time_range: TimeRange, baselines: Sequence[Baseline]
    ) -> ReplicaAnalyzer:
        engines = ReplicaSeries(self.replica, node_series, self.worker_nodes).engines
        _garbage_collector.make_room_for(
            sum(int(engine.samples.interval_ms.sum()) for engine in engines) * 1000
        )
        return ReplicaAnalyzer(
            self.replica,
            self.node,
            self._requests,
            node_series,
            baselines,
            worker_nodes=self.worker_nodes,
            metrics_range=time_range,
        )

    def _screen(self, reference: ReplicaAnalyzer, siblings: Sequence[SiblingReplica]) -> None:
        """Compare every scrape with its baseline, unless that has been done with the same baselines."""
        curves = [reference.select_baseline(data, siblings).curves for data in reference.segments]
        if curves == self._screened_curves:
            return
        self._screened_curves = curves
        screens = list(self._make_screens(reference, siblings))
        self._suspicious_ranges = [
            # A restarted engine may be slow until it has warmed up.
            *(TimeRange(start_us, start_us) for start_us, _ in self._segment_ranges[1:]),
            *find_gpu_events(self._series),
            *(time_range for screen in screens for time_range in screen.find_suspicious_ranges()),
        ]
        self.windows = _sum_by_minute(screens)
        self.coverage = _measure_coverage(screens, self._series)

    def _make_screens(
        self, analyzer: ReplicaAnalyzer, siblings: Sequence[SiblingReplica]
    ) -> Iterator[EngineScreen]:
        """Yield a screen for each engine or rank in each segment, given the condensed history's analyzer."""
        diagnoses = {data: analyzer.diagnose_segment(data, siblings) for data in analyzer.segments}
        for time_range in self._segment_ranges:
            data = max(diagnoses, key=lambda data: data.segment.time_range.clip_to(time_range).length_us)
            references = {engine.key: engine for engine in data.counters.engines}
            for engine in self._series.engines:
                ends_us = engine.samples.time_unix_ms * 1000
                first, stop = np.searchsorted(ends_us, time_range, side="right")
                if first < stop:
                    reference = EngineScrapes(
                        references.get(engine.key, replace(engine, samples=engine.samples[first : first + 1]))
                    )
                    scrapes = EngineScrapes(replace(engine, samples=engine.samples[first:stop]))
                    yield EngineScreen(scrapes, self._series, reference, diagnoses[data])

    def _diagnose_in_parts(self, time_range: TimeRange, siblings: Sequence[SiblingReplica]) -> list[Finding]:
        findings: list[Finding] = []
        part_count = -(-time_range.length_us // _MAX_PART_US)
        edges_us = np.linspace(*time_range, part_count + 1).astype(np.int64).tolist()
        for part in map(TimeRange, edges_us, edges_us[1:]):
            clipped = (series.clip_to(part) for series in self._node_series)
            bursts = {"burst_delays": _select_burst_delays(self.windows, part.widen(DAY_US))}
            baselines = [baseline.model_copy(update=bursts) for baseline in self.baselines.values()]
            analyzer = self._make_analyzer(
                [series for series in clipped if len(series.samples)], part, baselines
            )
            nearby_siblings = [
                replace(sibling, windows=select_windows(sibling.windows, part))
                for sibling in siblings
                if sibling.replica != self.replica
            ]
            findings = _join_at(part.start_us, findings, analyzer.diagnose(nearby_siblings).findings)
        return findings


def select_windows(windows: pd.DataFrame, time_range: TimeRange) -> pd.DataFrame:
    """Return what siblings compare of the windows in a range. A minute's row becomes twelve windows."""
    starts_us = windows["start_unix_us"].to_numpy()
    length_us = windows.attrs.get("length_us", WINDOW_US)
    first, stop = np.searchsorted(starts_us, [time_range.start_us - length_us, time_range.end_us])
    if first == stop:  # That is so for most of a week's pods, and making a frame for each would add up.
        return _NO_WINDOWS
    offsets_us = np.arange(0, length_us, WINDOW_US)
    columns = {
        name: windows[name].to_numpy()[first:stop].repeat(len(offsets_us)) for name in _COMPARED_COLUMNS
    }
    return pd.DataFrame({"start_unix_us": (starts_us[first:stop, np.newaxis] + offsets_us).ravel()} | columns)


def _select_burst_delays(windows: pd.DataFrame, time_range: TimeRange) -> dict[int, float]:
    """Return the delays in a range by Unix minute, as a baseline keeps them."""
    starts_us, delays = (windows[name].to_numpy() for name in ("start_unix_us", "burst_delay_seconds"))
    is_selected = (delays > 0) & (starts_us >= time_range.start_us) & (starts_us < time_range.end_us)
    return dict(
        zip((starts_us[is_selected] // MINUTE_US).tolist(), delays[is_selected].tolist(), strict=True)
    )


def _bridge_gaps(time_ranges: Iterable[TimeRange]) -> list[TimeRange]:
    """Merge the ranges that overlap, and those that are near each other, in order."""
    bridged: list[TimeRange] = []
    for start_us, end_us in merge_ranges(time_ranges, 0):
        is_near = bridged and start_us - bridged[-1].end_us <= _MAX_BRIDGED_GAP_US
        if is_near and end_us - bridged[-1].start_us <= _MAX_BRIDGED_RANGE_US:
            start_us = bridged.pop().start_us
        bridged.append(TimeRange(start_us, end_us))
    return bridged


def _extend_over_incidents(time_range: TimeRange, findings: Sequence[Finding]) -> Iterator[TimeRange]:
    """Yield, for each incident that reaches an end of the range, as long a time again beyond that end."""
    inner = time_range.widen(-_EDGE_US)
    for finding in findings:
        length_us = finding.time_range.length_us + _CONTEXT_US
        if finding.time_range.start_us < inner.start_us:
            yield TimeRange(time_range.start_us - length_us, time_range.start_us)
        if finding.time_range.end_us > inner.end_us:
            yield TimeRange(time_range.end_us, time_range.end_us + length_us)


def _join_at(cut_us: int, earlier: Sequence[Finding], later: Sequence[Finding]) -> list[Finding]:
    """Return the findings of two adjacent parts. A cut incident keeps its longer part's evidence."""
    findings = list(earlier)
    for second in later:
        for position, first in enumerate(earlier):
            is_cut = (
                first.time_range.end_us > cut_us - _EDGE_US and second.time_range.start_us < cut_us + _EDGE_US
            )
            if is_cut and (first.incident.cause, first.incident.culprit) == (
                second.incident.cause,
                second.incident.culprit,
            ):
                findings[position] = _join(findings[position], second)
                break
        else:
            findings.append(second)
    return findings


def _join(first: Finding, second: Finding) -> Finding:
    longer = max(first, second, key=lambda finding: finding.time_range.length_us)
    time_range = TimeRange(first.time_range.start_us, second.time_range.end_us)
    counts = [
        finding.incident.requests for finding in (first, second) if finding.incident.requests is not None
    ]
    changes = {
        "start": to_datetime(time_range.start_us),
        "end": second.incident.end,
        "requests": sum(counts) if counts else None,
    }
    return longer._replace(incident=longer.incident.model_copy(update=changes), time_range=time_range)


def _sum_by_minute(screens: Sequence[EngineScreen]) -> pd.DataFrame:
    """Return a window for each minute that has a sample, over all ranks."""
    all_scrapes = [screen.scrapes for screen in screens]
    minutes = np.concatenate(
        [np.zeros(0, np.int64), *(scrapes.middles_ms * 1000 // MINUTE_US for scrapes in all_scrapes)]
    )
    used_minutes, rows = np.unique(minutes, return_inverse=True)
    seconds = np.concatenate([[], *(scrapes.seconds for scrapes in all_scrapes)])

    def add_up(rates: Sequence[Floats]) -> Floats:
        amounts = np.concatenate([[], *rates]) * seconds
        totals = np.bincount(rows, np.nan_to_num(amounts), len(used_minutes))
        return np.where(np.bincount(rows, ~np.isnan(amounts), len(used_minutes)) > 0, totals, np.nan)

    def add_up_metric(metric: str) -> Floats:
        return add_up([scrapes.read(metric) for scrapes in all_scrapes])

    gaps = add_up([scrapes.gap_rate for scrapes in all_scrapes])
    decode_seconds = add_up([scrapes.batch_size for scrapes in all_scrapes])
    expected_seconds = add_up([screen.expected_gap_seconds * screen.scrapes.gap_rate for screen in screens])
    rank_count = len({scrapes.rank for scrapes in all_scrapes if scrapes.is_busy.any()}) or 1
    sampled_seconds = (
        add_up([np.where(np.isnan(scrapes.batch_size), np.nan, 1) for scrapes in all_scrapes]) / rank_count
    )
    columns = {
        "decoded_tokens": add_up_metric("output_tokens_per_second"),
        "observed_tpot_seconds": divide_or_nan(decode_seconds, gaps),
        "expected_tpot_seconds": divide_or_nan(expected_seconds, gaps),
        "ttft_seconds": divide_or_nan(
            add_up_metric("ttft_seconds_per_second"), add_up_metric("first_tokens_per_second")
        ),
        "batch_size": divide_or_nan(decode_seconds, sampled_seconds),
        "requests_waiting": divide_or_nan(add_up_metric("requests_waiting"), sampled_seconds),
        "burst_delay_seconds": add_up([screen.measure_burst_delays() for screen in screens]),
    }
    windows = pd.DataFrame(columns, dtype=np.float32).assign(start_unix_us=used_minutes * MINUTE_US)
    windows.attrs["length_us"] = MINUTE_US
    return windows


def _measure_coverage(screens: Sequence[EngineScreen], series: ReplicaSeries) -> DiagnosisCoverage:
    """Add up the time with traffic that was compared with a baseline, and that had each kind of counter."""
    seconds_by_rank: dict[str | None, Counter[str]] = {}
    for screen in screens:
        scrapes = screen.scrapes
        known_values = {
            "decoding_seconds": scrapes.gap_seconds,
            "diagnosed_seconds": scrapes.gap_seconds + screen.expected_gap_seconds,
            "gpu_counter_seconds": scrapes.read_highest(series.gpus, "hbm_bandwidth_ratio"),
            "cpu_counter_seconds": scrapes.read_highest(series.replica_processes, "runqueue_wait_ratio"),
        }
        totals = seconds_by_rank.setdefault(scrapes.rank, Counter())
        for name, values in known_values.items():
            totals[name] += round(scrapes.seconds[scrapes.is_busy & ~np.isnan(values)].sum())
    # Ranks work at the same time, so the busiest one stands for all.
    coverages = [DiagnosisCoverage(**totals) for totals in seconds_by_rank.values()]
    return max(coverages, key=lambda coverage: coverage.decoding_seconds, default=DiagnosisCoverage())

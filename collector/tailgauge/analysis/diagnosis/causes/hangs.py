"""Finds hangs: times when an engine had requests to serve, and produced no tokens.

Whose fault that was is left to the detectors of `driver_stall` and `engine_stall`. An engine updates its
gauges after each step, so those of a hung one keep their last values, which can be zero. A hang therefore
shows in any of these ways:

- The engine counts no token, while its gauges show requests, or its spans or its sums of latencies later show
  that requests waited.
- The engine counts no token and reports no request, but steady traffic stopped dead, and the engine is not at
  rest: it keeps its GPU spinning, or its KV cache full.
- Its metrics endpoint stops answering, its process lives on, and steady traffic stops dead.

Arrays and slices here are by second, not by window.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.array_math import average_known, coalesce, divide_or_nan, find_quantile
from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals, list_measurement
from tailgauge.analysis.diagnosis.causes.detector import CauseDetector
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.detection.runs import find_unbroken_runs, mark_runs
from tailgauge.analysis.diagnosis.replica.blackouts import GpuBlackout, find_gpu_blackouts
from tailgauge.model.arrays import Mask
from tailgauge.model.diagnosis.incidents import Measurement
from tailgauge.model.diagnosis.windows import SHARED_GPU_RATIO, WINDOW_SECONDS
from tailgauge.model.telemetry.replicas import Vantage
from tailgauge.model.units import format_count
from tailgauge_agent.shared.engines.registry import ENGINES

# Gauges are interpolated between readings, so this much counts as one request.
_ONE_REQUEST = 0.99
# The spans and the engine's metrics can disagree on a time by this much.
_MAX_SKEW_SECONDS = 2

# A stall is this many seconds with requests and without a token.
_MIN_STALL_SECONDS = 12
# A blackout is a second sign, so with one this many are enough, if several requests were held up.
_MIN_BLACKOUT_STALL_SECONDS = 6
# Some engines count a request's tokens only when it ends. One that is normally silent for more than this
# share of its busy time cannot be seen to stall. That share is learned from at least this many seconds.
_MAX_BASELINE_SILENCE_RATIO = 0.15
_MIN_SILENCE_BASELINE_SECONDS = 30
# Such an engine is also silent during a long request. So its stall must last this many times its longest
# earlier request, and hold at least this share of its usual requests, which a hung engine's gauges keep.
_MIN_STALL_REQUEST_FACTOR = 2
_MIN_HELD_REQUESTS_RATIO = 0.5
_KINDS_COUNTING_AT_END = {engine.name for engine in ENGINES if engine.counts_output_at_end}
_KINDS_WITH_STALE_GAUGES = {engine.name for engine in ENGINES if engine.updates_gauges_at_end}
# Where the gauges show no request, the spans must show this many. One can be slow for reasons of its own.
_MIN_WAITING_REQUESTS = 2

# A hang is one long prefill if a prompt of this many times the median length covers it. It also is if the
# tensor cores are this active while fewer than this many requests run.
_HUGE_PROMPT_FACTOR = 8
_MIN_COMPUTING_RATIO = 0.3
_MAX_LONE_REQUESTS = 1.5

# Traffic has stopped dead if no request ended for this long, since spans are exported some seconds late,
# and for this many of the engine's sampling intervals.
_MIN_STOP_SECONDS = 25
_MIN_STOP_INTERVALS = 3
# At the rate of this many seconds before it stopped, this many requests should have ended since.
_REQUEST_RATE_LOOKBACK_SECONDS = 120
_MIN_MISSING_REQUESTS = 10
# Bursty traffic stops by itself. So a stop with no sign of unfinished work must last this many times the
# longest pause between two arrivals in this many seconds before it.
_MIN_STOP_PAUSE_FACTOR = 3
_PAUSE_LOOKBACK_SECONDS = 900

# A kernel that waits keeps a GPU busy for this share of the time, and moves under this share of its memory.
_MIN_SPINNING_RATIO = 0.5
_MAX_SPINNING_MEMORY_RATIO = 0.05
_ACTIVITY_METRICS = (
    "sm_active_ratio",
    "gpu_busy_time_ratio",
    "hbm_bandwidth_ratio",
    "memory_busy_time_ratio",
)
# An engine that uses under this share of a core, or of its GPUs' time, serves nothing.
_MAX_IDLE_USE = 0.02
# The KV cache is still held if it is this full, relative to just before the hang.
_MIN_HELD_CACHE_RATIO = 0.5

# A blackout goes with a hang if it began at most this long before it, since the engine runs on until it
# needs the driver's lock. It may also begin this much later, since the last GPU sample covers some time.
_MAX_BLACKOUT_LEAD_SECONDS = 60
_MAX_BLACKOUT_LAG_SECONDS = 35
# It must also last for half of the hang, or this long. A shorter one is the agent skipping one hung GPU.
_LONG_BLACKOUT_SECONDS = 60


class Hang(NamedTuple):
    """A time without tokens, with the sentence and the figures that show it."""

    seconds: slice
    sentence: str
    measurements: list[Measurement]

    @property
    def windows(self) -> slice:
        return _to_windows(self.seconds)


class HangFinder(CauseDetector):
    """Finds a segment's hangs once, for the detectors that explain them. It has no cause of its own."""

    def __init__(self, signals: SegmentSignals, detectors: SegmentDetectors) -> None:
        super().__init__(signals, detectors)
        self._learner = signals.learner
        self._engine = self.data.engine
        self._requests_held = self._engine.requests_running + np.nan_to_num(self._engine.requests_waiting)
        if self._engine.windows_per_sample > 1:
            # Requests that came just before a scrape, or left just after one, were not held between the two.
            read = self._engine.read_lower_end
            self._requests_held = read("requests_running") + np.nan_to_num(read("requests_waiting"))
        self._is_tokenless: Mask = (self._engine.output_token_rate == 0) & ~(
            self._engine.prefill_token_rate > 0
        )
        self._is_unknown: Mask = np.isnan(self._engine.requests_running + self._engine.output_token_rate)
        self._kinds = {engine.labels.get("kind") for engine in self.counters.engines}
        self._request_ends = np.sort(self.data.traffic.end)

    @cached_property
    def hangs(self) -> list[Hang]:
        """The hangs to explain. Of those that overlap, only the one with the strongest evidence is kept."""
        hangs: list[Hang] = []
        is_taken = np.zeros(len(self._is_unknown), bool)
        in_metrics = [hang for hang in self._find_in_metrics() if not self._may_be_stale_gauges(hang.seconds)]
        for hang in (*in_metrics, *self._find_freezes()):
            if not is_taken[hang.seconds].any():
                hangs.append(hang)
                is_taken[hang.seconds] = True
        return [hang for hang in hangs if not self._is_too_early_to_explain(hang)]

    def _is_too_early_to_explain(self, hang: Hang) -> bool:
        """Whether a hang goes on, and a few more seconds will show if one GPU or the whole driver hung.

        The two need opposite steps, and an alert cannot be taken back. A hang that was reported before the
        GPUs stopped answering stays so.
        """
        has_ended = (self._engine.output_token_rate[hang.seconds.stop :] > 0).any()
        reported_from_window = (hang.seconds.start + _MIN_STALL_SECONDS) / WINDOW_SECONDS
        return not has_ended and any(
            blackout.is_undecided and blackout.run.start < reported_from_window
            for blackout in self._blackouts
        )

    def find_blackout(self, seconds: slice) -> GpuBlackout | None:
        """Return the blackout of a node's GPUs that began with these seconds and lasted, if any did."""
        for blackout in self._blackouts:
            start = blackout.run.start * WINDOW_SECONDS
            shared_seconds = min(blackout.run.stop * WINDOW_SECONDS, seconds.stop) - max(start, seconds.start)
            began_together = -_MAX_BLACKOUT_LEAD_SECONDS <= start - seconds.start <= _MAX_BLACKOUT_LAG_SECONDS
            min_shared_seconds = min((seconds.stop - max(start, seconds.start)) / 2, _LONG_BLACKOUT_SECONDS)
            if began_together and shared_seconds >= max(min_shared_seconds, WINDOW_SECONDS):
                return blackout
        return None

    @cached_property
    def _blackouts(self) -> list[GpuBlackout]:
        return find_gpu_blackouts(self.counters)

    def _find_in_metrics(self) -> Iterator[Hang]:
        """Yield the hangs during which the engine's metrics answered, and showed no work being done."""
        engine = self._engine
        has_requests: Mask = self._requests_held >= _ONE_REQUEST
        is_silent = has_requests & self._is_tokenless
        reported_runs = [
            run
            for run in self._find_long_runs(is_silent, _MIN_BLACKOUT_STALL_SECONDS)
            if is_silent[run].sum() >= _MIN_STALL_SECONDS
            or (np.nanmax(self._requests_held[run]) >= _MIN_WAITING_REQUESTS and self.find_blackout(run))
        ]
        is_ordinary = has_requests & ~self._is_unknown & ~mark_runs(reported_runs, len(is_silent))
        baseline_silence_ratio = self._learner.get_level(
            "silence",
            lambda: (
                is_silent[is_ordinary].mean()
                if is_ordinary.sum() >= _MIN_SILENCE_BASELINE_SECONDS
                else np.nan
            ),
        )
        baseline_token_rate = self._learner.get_typical_level(
            "token_rate", engine.average_by_window(engine.output_token_rate), self.data.is_busy
        )
        if baseline_silence_ratio > _MAX_BASELINE_SILENCE_RATIO:
            return
        no_tokens = list_measurement("Tokens produced", 0, baseline_token_rate, "per_second")
        for seconds in reported_runs:
            if not self._is_one_long_prefill(seconds) and not self._may_be_uncounted_decode(seconds):
                max_requests = float(np.nanmax(self._requests_held[seconds]))
                held = format_count(round(max_requests), "request")
                most = list_measurement("Most requests running or waiting", max_requests, np.nan, "count")
                yield Hang(seconds, f"The engine held up to {held} and produced no token", no_tokens + most)
        for seconds in self._find_long_runs(self._is_tokenless & ~has_requests, _MIN_STALL_SECONDS):
            hang = (
                self._find_waiting_requests(seconds)
                or self._find_counted_waits(seconds)
                or self._find_restless_stop(seconds)
            )
            if hang and not self._is_one_long_prefill(hang.seconds):
                yield hang._replace(measurements=no_tokens + hang.measurements)

    def _find_long_runs(self, is_marked: Mask, min_seconds: int) -> list[slice]:
        """Return the runs with at least so many marked seconds. Missing samples do not end one."""
        runs = []
        for run in find_unbroken_runs(is_marked | self._is_unknown):
            if run.stop - run.start < min_seconds:
                continue
            marked_seconds = run.start + np.flatnonzero(is_marked[run])
            if len(marked_seconds) >= min_seconds:
                runs.append(slice(int(marked_seconds[0]), int(marked_seconds[-1]) + 1))
        return runs

    def _is_one_long_prefill(self, seconds: slice) -> bool:
        """Whether the engine was busy with one huge prompt.

        vLLM counts a prompt's tokens only when it is done.
        """
        traffic = self.data.traffic
        tensor_activity = self.counters.read_min(self.counters.gpus, "tensor_active_ratio")
        is_computing = average_known(tensor_activity[_to_inner_windows(seconds)]) >= _MIN_COMPUTING_RATIO
        is_alone = average_known(self._engine.requests_running[seconds]) < _MAX_LONE_REQUESTS

        median_prefill_tokens = max(find_quantile(traffic.prefill_tokens), 1)
        is_huge = traffic.prefill_tokens >= _HUGE_PROMPT_FACTOR * median_prefill_tokens
        began_before = traffic.scheduled <= seconds.start + _MAX_SKEW_SECONDS
        ended_after = traffic.first_token >= seconds.stop - _MAX_SKEW_SECONDS
        if is_alone and (is_computing or self._is_huge_prompt_counted(seconds)):
            return True
        return bool((is_huge & began_before & ended_after).any())

    def _is_huge_prompt_counted(self, seconds: slice) -> bool:
        """Whether, with no spans to tell, the engine counted a huge prompt as these seconds ended."""
        traffic = self.data.window_traffic
        after = slice(
            seconds.stop // WINDOW_SECONDS, _to_windows(seconds).stop + self._engine.windows_per_sample
        )
        if not traffic.is_spanless[after].any():
            return False
        usual_length = find_quantile(
            divide_or_nan(traffic.counted_prompt_tokens, traffic.counted_first_tokens)
        )
        # The same sample also counts the ordinary prompts that came next.
        surpluses = traffic.counted_prompt_tokens[after] - usual_length * traffic.counted_first_tokens[after]
        usual_rate = find_quantile(self._engine.average_by_window(self._engine.prefill_token_rate))
        min_tokens = max(_HUGE_PROMPT_FACTOR * usual_length, usual_rate * (seconds.stop - seconds.start))
        return bool(np.nansum(surpluses) >= min_tokens)

    def _may_be_uncounted_decode(self, seconds: slice) -> bool:
        """Whether long requests explain the silence of an engine that counts their tokens when they end."""
        if self._kinds.isdisjoint(_KINDS_COUNTING_AT_END) or self.find_blackout(seconds):
            return False
        traffic = self.data.traffic
        longest_seconds = (traffic.end - traffic.arrival)[traffic.end <= seconds.start].max(initial=0)
        before = slice(max(seconds.start - _REQUEST_RATE_LOOKBACK_SECONDS, 0), seconds.start)
        usually_held = average_known(self._requests_held[before])
        min_held = np.fmax(_MIN_HELD_REQUESTS_RATIO * usually_held, _MAX_LONE_REQUESTS)
        is_brief = seconds.stop - seconds.start < _MIN_STALL_REQUEST_FACTOR * longest_seconds
        return bool(is_brief or average_known(self._requests_held[seconds]) < min_held)

    def _may_be_stale_gauges(self, seconds: slice) -> bool:
        """Whether the engine updates its gauges only when a request ends, and nothing else shows a hang.

        Its gauges then keep the last batch after that has ended, or after its clients have left.
        """
        if self._kinds.isdisjoint(_KINDS_WITH_STALE_GAUGES):
            return False
        have_waited = self._find_waiting_requests(seconds) and not self._may_be_uncounted_decode(seconds)
        return not (have_waited or self._is_spinning(seconds) or self.find_blackout(seconds))

    def _find_waiting_requests(self, seconds: slice) -> Hang | None:
        """Return the part of a time without tokens through which, by their spans, requests waited."""
        traffic = self.data.traffic
        # Beyond the engine, a request can outlast its last token, because its client reads slowly.
        is_at_engine = self.counters.replica.vantage is Vantage.ENGINE
        wait_starts = np.maximum(traffic.arrival, seconds.start)
        wait_ends = np.minimum(traffic.end if is_at_engine else traffic.first_token, seconds.stop)
        has_waited = wait_ends - wait_starts >= _MIN_STALL_SECONDS
        waited_count = int(has_waited.sum())
        if waited_count < _MIN_WAITING_REQUESTS or self.data.is_unaligned[_to_windows(seconds)].any():
            return None
        waited = slice(int(wait_starts[has_waited].min()), math.ceil(wait_ends[has_waited].max()))
        # If requests were served meanwhile, these spans and these metrics are not of the same engine.
        served_at = traffic.first_token[~np.isnan(traffic.ttft_seconds)]
        if (
            (served_at > waited.start + _MAX_SKEW_SECONDS) & (served_at < waited.stop - _MAX_SKEW_SECONDS)
        ).any():
            return None
        return Hang(
            waited,
            f"The engine produced no token while at least {format_count(waited_count, 'request')} waited,"
            " although it reported none",
            list_measurement("Requests that waited, by their spans", waited_count, np.nan, "count"),
        )

    def _find_counted_waits(self, seconds: slice) -> Hang | None:
        """Return the end of a time without tokens, if the next sample's latencies are too long to fit in it.

        Had the engine been idle, each request in that sample would have got its first token there, and have
        spent at most the sample's length on that and its gaps. Any more was spent before.
        """
        is_spanless = self.data.window_traffic.is_spanless[_to_windows(seconds)].any()
        if not is_spanless or not self._kinds.isdisjoint(_KINDS_COUNTING_AT_END):
            return None
        for engine in self.counters.engines:
            samples = engine.samples
            ends = self.data.grid.to_seconds(samples.time_unix_ms * 1000)
            has_tokens = samples.values.get("output_tokens_per_second", np.nan) > 0
            for index in np.flatnonzero(has_tokens & (ends > seconds.stop))[:1]:
                length = samples.interval_ms[index] / 1000
                first_tokens, ttft_seconds, gap_seconds = (
                    samples.values[metric][index] * length if metric in samples.values else np.nan
                    for metric in ("first_tokens_per_second", "ttft_seconds_per_second", "requests_decoding")
                )
                spent_seconds = ttft_seconds + gap_seconds
                earlier_seconds = float(spent_seconds - first_tokens * length)
                is_next = ends[index] - length <= seconds.stop + _MAX_SKEW_SECONDS
                if is_next and earlier_seconds >= _MIN_WAITING_REQUESTS * _MIN_STALL_SECONDS:
                    # Of requests that arrive evenly, the first waits twice as long as the mean.
                    longest_seconds = max(2 * spent_seconds / max(first_tokens, 1), _MIN_STALL_SECONDS)
                    return Hang(
                        slice(max(seconds.start, round(seconds.stop - longest_seconds)), seconds.stop),
                        "The engine produced no token and reported no request, but the latencies that it"
                        " counted next show that requests were waiting",
                        list_measurement(
                            "Least time that they waited in all", earlier_seconds, np.nan, "seconds"
                        ),
                    )
        return None

    def _find_restless_stop(self, seconds: slice) -> Hang | None:
        """Return a hang if steady traffic stopped dead, and the engine does not look idle.

        An engine that was drained, or whose clients left, frees its KV cache and lets its GPU rest.
        """
        stop = self._find_dead_stop(seconds, is_known_inactive=True)
        if stop is None:
            return None
        if self._is_spinning(stop.seconds):
            sign = "it kept its GPU busy"
        elif self._did_requests_vanish(stop.seconds) and self._is_cache_held(stop.seconds):
            sign = "its last requests never ended, and still held their KV cache"
        elif self._was_traffic_steady(stop.seconds) and self.find_blackout(stop.seconds):
            sign = "its traffic had been steady until then"
        else:
            return None
        return stop._replace(sentence=f"The engine produced no token and reported no request, but {sign}")

    def _find_freezes(self) -> Iterator[Hang]:
        """Yield the hangs during which the engine's metrics did not answer, or have never been read."""
        running = self._engine.requests_running
        is_alive = np.repeat(self.counters.mark_reported(self.counters.replica_processes), WINDOW_SECONDS)
        for gap in find_unbroken_runs(np.isnan(running) & is_alive):
            if not gap.start or np.isnan(running[gap.start - 1]):
                continue
            stop = self._find_dead_stop(gap, self._is_inactive(gap))
            if stop is None:
                continue
            if running[gap.start - 1] >= _ONE_REQUEST:
                held = f"was running {format_count(round(float(running[gap.start - 1])), 'request')}"
            elif self._find_waiting_requests(stop.seconds) or self._is_spinning(stop.seconds):
                held = "had steady traffic"
            else:
                continue
            yield stop._replace(
                sentence=f"The engine {held} when its metrics page stopped answering."
                " Its process lived on, and finished no request"
            )
        if not np.isnan(running).any():
            return
        for blackout in self._blackouts:
            gap = slice(blackout.run.start * WINDOW_SECONDS, blackout.run.stop * WINDOW_SECONDS)
            is_unreported = np.isnan(running[gap]).mean() > 1 / 2
            stop = self._find_dead_stop(gap) if is_unreported else None
            if stop and self._was_traffic_steady(stop.seconds):
                yield stop._replace(sentence="The engine had steady traffic, and then finished no request")

    def _find_dead_stop(self, seconds: slice, is_known_inactive: bool = False) -> Hang | None:
        """Return the first part of these seconds, if many requests should have ended in it and none did.

        Without spans, that is known only if something else showed that the engine did nothing.
        The caller words its sentence.
        """
        ends = self._request_ends
        first_recent, first_later = np.searchsorted(
            ends, [seconds.start - _REQUEST_RATE_LOOKBACK_SECONDS, seconds.start + _MAX_SKEW_SECONDS]
        )
        request_rate = (first_later - first_recent) / _REQUEST_RATE_LOOKBACK_SECONDS
        window_traffic = self.data.window_traffic
        recent = _to_windows(slice(max(seconds.start - _REQUEST_RATE_LOOKBACK_SECONDS, 0), seconds.start))
        if is_known_inactive and window_traffic.is_spanless[recent].any():
            started_count = np.nansum(window_traffic.counted_first_tokens[recent])
            request_rate = started_count / _REQUEST_RATE_LOOKBACK_SECONDS
        # A request that times out does not show that the engine is back.
        traffic = self.data.traffic
        is_served_later = ~np.isnan(traffic.ttft_seconds) & (traffic.end > seconds.start + _MAX_SKEW_SECONDS)
        stop = round(traffic.end[is_served_later].min(initial=seconds.stop))
        length_seconds = stop - seconds.start
        sample_seconds = self._engine.windows_per_sample * WINDOW_SECONDS
        if length_seconds < max(_MIN_STOP_SECONDS, _MIN_STOP_INTERVALS * sample_seconds):
            return None
        if request_rate * length_seconds < _MIN_MISSING_REQUESTS:
            return None
        measurements = list_measurement("Requests finished", 0, request_rate, "per_second")
        return Hang(slice(seconds.start, stop), "", measurements)

    def _is_inactive(self, seconds: slice) -> bool:
        """Whether an agent saw the engine use no CPU or no GPU, or only keep its GPU spinning."""
        counters = self.counters
        if counters.has_only_prometheus:
            return False  # `incidents/downtime.py` judges its failed scrapes.
        windows = _to_inner_windows(seconds)
        cores = counters.read_max(counters.replica_processes, "cpu_cores")
        gpu_activity = np.fmax(
            counters.read_max(counters.gpus, "sm_active_ratio"),
            counters.read_max(counters.gpus, "gpu_busy_time_ratio"),
        )
        is_idle = any(average_known(use[windows]) < _MAX_IDLE_USE for use in (cores, gpu_activity))
        return is_idle or self._is_spinning(seconds)

    def _was_traffic_steady(self, seconds: slice) -> bool:
        """Whether requests had been arriving without any pause nearly as long as these seconds."""
        arrivals = np.sort(self.data.traffic.arrival)
        first, stop = np.searchsorted(arrivals, [seconds.start - _PAUSE_LOOKBACK_SECONDS, seconds.start])
        longest_pause_seconds = np.diff(arrivals[max(first - 1, 0) : stop]).max(initial=0)
        recent = slice(max(seconds.start - _PAUSE_LOOKBACK_SECONDS, 0), seconds.start)
        if self.data.window_traffic.is_spanless[_to_windows(recent)].any():
            pauses = find_unbroken_runs(self._is_tokenless[recent])
            longest_pause_seconds = max((pause.stop - pause.start for pause in pauses), default=0)
        return bool(seconds.stop - seconds.start >= _MIN_STOP_PAUSE_FACTOR * longest_pause_seconds)

    def _is_spinning(self, seconds: slice) -> bool:
        """Whether the engine kept a GPU busy, as a kernel does while it waits for another GPU."""
        is_spinning = self._is_gpu_held
        # A sample that reaches beyond these seconds also shows the work before or after them.
        sources = (*self.counters.gpus, *self.counters.replica_processes)
        intervals_ms = [
            series.samples.find_usual_interval_ms(metric)
            for series in sources
            for metric in _ACTIVITY_METRICS
        ]
        edge_windows = math.ceil(max([1, *intervals_ms]) / 1000 / WINDOW_SECONDS)
        windows = _to_windows(seconds)
        was_spinning = is_spinning[windows][edge_windows:-edge_windows]
        if not was_spinning.sum() > len(was_spinning) / 2:
            return False
        # Some engines keep their GPUs busy while idle, as pipeline stages and data-parallel ranks do.
        is_idle = self._is_tokenless & (self._requests_held < _ONE_REQUEST)
        is_idle[seconds.start :] = False
        was_idle = is_idle.reshape(-1, WINDOW_SECONDS).all(axis=1)
        if was_idle.any():
            return bool(is_spinning[was_idle].mean() < 1 / 2)
        return self._did_requests_vanish(seconds)

    @cached_property
    def _is_gpu_held(self) -> Mask:
        """The windows in which one of its GPUs was busy, and no other process can account for that."""
        counters = self.counters
        is_held = counters.read_max(counters.replica_processes, "sm_active_ratio") >= _MIN_SPINNING_RATIO
        for gpu in counters.gpus:
            busy = np.fmax(counters.read(gpu, "sm_active_ratio"), counters.read(gpu, "gpu_busy_time_ratio"))
            memory = coalesce(
                counters.read(gpu, "hbm_bandwidth_ratio"), counters.read(gpu, "memory_busy_time_ratio")
            )
            others = [process for process in counters.foreign_processes if process.key.gpu == gpu.key.id]
            is_shared = counters.read_sum(others, "sm_active_ratio") >= SHARED_GPU_RATIO
            is_held |= (busy >= _MIN_SPINNING_RATIO) & (memory < _MAX_SPINNING_MEMORY_RATIO) & ~is_shared
        return is_held

    def _did_requests_vanish(self, seconds: slice) -> bool:
        """Whether several requests were running at the last reading that showed any, and did not end."""
        vanished_count = 0.0
        for engine in self.counters.engines:
            samples = engine.samples
            times = self.data.grid.to_seconds(samples.time_unix_ms * 1000)
            running = samples.values.get("requests_running", np.zeros(len(samples)))
            readings = np.flatnonzero((running >= 1) & (times <= seconds.start + _MAX_SKEW_SECONDS))
            if not len(readings):
                continue
            last = readings[-1]
            stop = seconds.stop - _MAX_SKEW_SECONDS
            if "requests_finished_per_second" in samples.values:
                finished = samples.values["requests_finished_per_second"] * samples.interval_ms / 1000
                ended_count = np.nansum(finished[(times > times[last]) & (times < stop)])
            elif self.data.observations.are_spans_complete.any():
                ended_count = np.sum((self._request_ends > times[last] - 1) & (self._request_ends < stop))
            else:
                continue  # Traces are sampled, so most requests end unseen.
            vanished_count += running[last] - ended_count
        return bool(vanished_count >= _MIN_WAITING_REQUESTS)

    def _is_cache_held(self, seconds: slice) -> bool:
        kv_cache_ratio = self._engine.kv_cache_ratio
        before = average_known(kv_cache_ratio[max(seconds.start - WINDOW_SECONDS, 0) : seconds.start])
        return bool(0 < _MIN_HELD_CACHE_RATIO * before <= average_known(kv_cache_ratio[seconds]))


def _to_windows(seconds: slice) -> slice:
    return slice(seconds.start // WINDOW_SECONDS, math.ceil(seconds.stop / WINDOW_SECONDS))


def _to_inner_windows(seconds: slice) -> slice:
    """Return the windows of these seconds without the first and the last, which also hold other times."""
    windows = _to_windows(seconds)
    return slice(windows.start + 1, windows.stop - 1)

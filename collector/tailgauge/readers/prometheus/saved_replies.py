"""Turns saved replies of Prometheus's query API into batches of samples.

The replies of one command are read together, so each may hold a part of the time range or of the series.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tailgauge.model.arrays import Mask
from tailgauge.model.telemetry.skips import Skip
from tailgauge.readers.payloads import (
    BAD_LINE,
    ExporterNotes,
    FilePayload,
    Payload,
    ReaderWarning,
    SampleBatchPayload,
    SavedReply,
)
from tailgauge.readers.prometheus.batches import build_batches
from tailgauge.readers.prometheus.duplicates import DuplicateFinder
from tailgauge.readers.prometheus.exporters import ExporterJoiner
from tailgauge.readers.prometheus.histograms import STORED_STEP_MS, choose_histogram_steps
from tailgauge.readers.prometheus.notes import SOUGHT_SERIES, EngineNotes
from tailgauge.readers.prometheus.pages import EnginePage, describe_targets
from tailgauge.readers.prometheus.raw_series import merge_raw_series
from tailgauge.readers.prometheus.scrapes import Scrapes, Source
from tailgauge.readers.prometheus.targets import Target, add_buckets, find_targets
from tailgauge_agent.shared.engines.registry import ALL_SERIES
from tailgauge_agent.shared.errors import TailgaugeError

_RAW_QUERY_HINT = (
    """save the raw samples instead, from /api/v1/query with a query such as {__name__=~"vllm:.+|up"}[1h],"""
    " or read the server with --prometheus"
)
# A busy engine's series change at every scrape, unless it hangs. At a step of 14 s, `query_range` repeats
# one in 14 of the scrapes that came every 15 s.
_MIN_REPEATS = 3
_MIN_REPEATED_RATIO = 0.05
# A step that holds three scrapes, between steps that hold two, has 1.5 times their counts.
_MIN_SPIKE_RATIO = 1.35
_STEADY_RATIO = 0.1  # The batch is steady if it changes by no more than this share.
_MIN_UNEVEN_RATIO = 0.2


def convert_saved_replies(
    payloads: Iterable[FilePayload], deployment: str | None, stands_alone: bool = False
) -> Iterator[Payload]:
    """Passes the payloads on, but gives the samples in all the `SavedReply`s last, in their place.

    Unless the result `stands_alone`, it has the steps of the samples that a collector reads from a server. So
    it adds nothing to a collector that has those.
    """
    replies = []
    bad_lines = []
    for payload in payloads:
        if isinstance(payload, SavedReply):
            replies.append(payload)
            continue
        if isinstance(payload, Skip) and payload.reason == BAD_LINE:
            bad_lines.append(payload.subject)
        yield payload
    for subject in bad_lines:
        if any(subject.startswith((f"{reply.file_name} ", f"{reply.file_name}:")) for reply in replies):
            raise TailgaugeError(
                f"{subject}; a reply of Prometheus may be missing there, so save it again or remove that"
            )
    if replies:
        yield from _convert(replies, deployment, stands_alone)


def _convert(replies: Sequence[SavedReply], deployment: str | None, stands_alone: bool) -> Iterator[Payload]:
    name, *other_names = dict.fromkeys(reply.file_name for reply in replies)
    name = f"{name} (with {len(other_names)} more)" if other_names else name
    all_series = merge_raw_series(series for reply in replies for series in reply.series)
    targets = find_targets(all_series)
    subject = f"{name} is a reply of Prometheus's query API"
    if not targets:
        raise TailgaugeError(f"{subject} without any {SOUGHT_SERIES}; {_RAW_QUERY_HINT}")
    if all(len(target.scrape_times_ms) == 1 for target in targets):
        raise TailgaugeError(f"{subject} for one moment, which shows no latency; {_RAW_QUERY_HINT}")
    if step_ms := _find_common_step_ms(targets):
        if any(map(_repeats_scrapes, targets)):
            raise TailgaugeError(
                f"{subject} that repeats samples at each step, as query_range does, which would look like"
                f" stalls and bursts; {_RAW_QUERY_HINT}"
            )
        if any(map(_skips_scrapes, targets)):
            raise TailgaugeError(
                f"{subject} whose steps of {step_ms / 1000:g} s hold now more scrapes and now fewer, as those"
                f" of query_range do, which would look like bursts; {_RAW_QUERY_HINT}"
            )

    start_ms = min(int(series.time_unix_ms[0]) for series in all_series) - 1
    end_ms = max(int(series.time_unix_ms[-1]) for series in all_series)
    duplicates = DuplicateFinder()
    targets = duplicates.resolve(targets)
    add_buckets(targets, all_series)
    joiner = ExporterJoiner()
    joined = joiner.join(describe_targets(targets), all_series, start_ms, end_ms)
    steps = choose_histogram_steps(start_ms, end_ms)
    if not stands_alone:
        steps = steps._replace(step_ms=STORED_STEP_MS)
    page = EnginePage(targets, joined, steps, start_ms, end_ms)
    page_series = page.build_series(deployment)
    notes = EngineNotes()
    notes.add_page(page_series, page.mixed_targets, page.hidden_targets)
    if not any(series.key.scope == "engine" for series in page_series):
        reason = next(iter(notes.describe()), f"its samples are too far apart; {_RAW_QUERY_HINT}")
        raise TailgaugeError(f"{subject}, but {reason}")
    yield from (SampleBatchPayload(batch, is_from_prometheus=True) for batch in build_batches(page_series))
    yield from (
        ReaderWarning(f"{name}: {note}", lacks_engines=notes.lacks_engines) for note in notes.describe()
    )
    yield ExporterNotes([*joiner.describe(), *duplicates.describe()])


def _find_common_step_ms(targets: Sequence[Target]) -> int | None:
    """Returns the step if all scrapes are whole steps apart. Prometheus itself staggers its targets."""
    intervals_ms = np.diff(np.unique(np.concatenate([target.scrape_times_ms for target in targets])))
    step_ms = int(intervals_ms.min())
    is_regular = not (intervals_ms % step_ms).any() and np.median(intervals_ms) == step_ms
    return step_ms if is_regular else None


def _repeats_scrapes(target: Target) -> bool:
    """Whether a busy engine's series often stay exactly as they are for a step."""
    rows, values = Scrapes([Source(target)]).scalars
    has_changed: Mask = (np.nan_to_num(np.diff(values)) != 0).any(axis=0)
    running = values[[row.position for row in rows if row.name in ALL_SERIES.requests_running], 1:-1]
    is_fresh = has_changed[:-1] & (np.nansum(running, axis=0) > 0 if len(running) else True)
    repeat_count = np.count_nonzero(is_fresh & ~has_changed[1:])
    return bool(repeat_count >= max(_MIN_REPEATS, _MIN_REPEATED_RATIO * np.count_nonzero(is_fresh)))


def _skips_scrapes(target: Target) -> bool:
    """Whether the time spent decoding often jumps for one step while the batch is steady."""
    scrapes = Scrapes([Source(target)])
    rows, values = scrapes.scalars
    running = values[[row.position for row in rows if row.name in ALL_SERIES.requests_running]].sum(axis=0)
    names = [f"{name}_sum" for name in ALL_SERIES.token_gap_histograms]
    name = next((name for name in names if any(row.name == name for row in rows)), None)
    gap_seconds = np.diff(values[[row.position for row in rows if row.name == name]].sum(axis=0))
    decoding = gap_seconds / (np.diff(scrapes.time_unix_ms) / 1000)
    before, during, after = decoding[:-2], decoding[1:-1], decoding[2:]
    is_steady = (running[1:-2] > 0) & (np.abs(running[2:-1] - running[1:-2]) <= _STEADY_RATIO * running[1:-2])
    is_spike = (during > _MIN_SPIKE_RATIO * np.maximum(before, after)) & (np.minimum(before, after) > 0)
    is_dip = (during * _MIN_SPIKE_RATIO < np.minimum(before, after)) & (during > 0)
    uneven_count = np.count_nonzero(is_steady & (is_spike | is_dip))
    return bool(uneven_count >= max(_MIN_REPEATS, _MIN_UNEVEN_RATIO * np.count_nonzero(is_steady)))

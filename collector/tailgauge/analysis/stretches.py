"""Cuts a replica's data wherever it may have become another thing: a restart, a new model, a reset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from tailgauge.analysis.case import Stretch
from tailgauge.analysis.clock_offsets.alignment import align_clocks
from tailgauge.analysis.owners import Owners
from tailgauge.model.arrays import Ints
from tailgauge.model.baselines import Setup
from tailgauge.model.samples import Series
from tailgauge.model.times import HOUR_US, PLAUSIBLE, SECOND_US, Range, join_ranges

_HANDOVER_US = 15 * SECOND_US
_DOWN_US = 5 * SECOND_US
_LATER_US = 3 * SECOND_US
_MIN_REQUESTS_OF_A_MODEL = 10
_ONE_MODEL_SHARE = 0.95
_MOST_PROCESS_IDS = 32


@dataclass
class _Run:
    """The processes of one start of the engine."""

    span: Range
    ids: set[str]


def find_stretches(
    requests: pd.DataFrame, owners: Owners, resets_us: Sequence[int], current: bool
) -> list[Stretch]:
    """Only the `current` replica of an engine takes that engine's samples from after its last request."""
    requests, alignments = align_clocks(requests, owners)
    lengths_us = requests[["e2e_seconds", "decode_seconds"]].max(axis=1).fillna(0).to_numpy() * SECOND_US
    ends_us = requests["end_unix_us"].to_numpy()
    starts_us = (ends_us - lengths_us).astype(np.int64)
    runs = _runs(owners.own_processes) or _parted_by_downtime(
        _runs(owners.engines), owners, starts_us, ends_us
    )
    cuts = sorted({*(run.span.start_us for run in runs[1:]), *resets_us})
    cuts += [cut for cut in _model_changes(requests, starts_us) if not _is_near(cut, cuts, ends_us)]
    silences = np.flatnonzero(np.diff(ends_us) > HOUR_US) + 1
    cuts += [int(min(starts_us[place:][:100])) for place in silences]
    at_work = [span for series in (*owners.engines, *owners.gpus) for span in _at_work(series)]
    at_work += _after_last_answer(owners)

    stretches = []
    for bounds in (
        Range(*pair) for pair in pairwise([PLAUSIBLE.start_us, *sorted(set(cuts)), PLAUSIBLE.end_us])
    ):
        inside = (ends_us >= bounds.start_us) & (ends_us < bounds.end_us)
        spans = [Range(int(starts_us[inside].min()), int(ends_us[inside].max()) + 1)] if inside.any() else []
        if current or bounds.end_us <= ends_us.max(initial=0):
            first_us = spans[0].start_us if spans else bounds.start_us
            later = Range(max(first_us, bounds.start_us), bounds.end_us)
            spans += [
                Range(max(one.start_us, later.start_us), min(one.end_us, later.end_us))
                for one in at_work
                if one.overlaps(later)
            ]
        if spans:
            span = join_ranges(spans, HOUR_US)[0]
            span = Range(max(span.start_us, bounds.start_us), span.end_us)
            run = next((run for run in reversed(runs) if run.span.overlaps(span)), None)
            setup = _setup(requests[inside], owners, span, run)
            fresh = run and run.span.start_us >= bounds.start_us and _was_seen_starting(run, runs, owners)
            started_us = (
                run.span.start_us
                if run and fresh and run.span.start_us <= span.start_us + _HANDOVER_US
                else None
            )
            stretches.append(Stretch(span, requests[inside], setup, started_us, alignments))
    return stretches


def _runs(group: Sequence[Series]) -> list[_Run]:
    """A run ends when all its processes have. One that comes to join them is a worker."""
    runs: list[_Run] = []
    for series in sorted(group, key=lambda one: one.lifetime):
        life, last = series.lifetime, runs[-1] if runs else None
        if last and (
            series.key.id in last.ids
            or life.start_us + _HANDOVER_US < last.span.end_us
            or life.end_us <= last.span.end_us + _LATER_US
        ):
            last.span = Range(last.span.start_us, max(last.span.end_us, life.end_us))
            last.ids.add(series.key.id)
        elif last and life.start_us - last.span.start_us < _LATER_US:
            last.span = Range(last.span.start_us, life.end_us)
            last.ids.add(series.key.id)
        else:
            runs.append(_Run(life, {series.key.id}))
    return runs


def _parted_by_downtime(runs: list[_Run], owners: Owners, starts_us: Ints, ends_us: Ints) -> list[_Run]:
    """Without processes, a restart shows only as a time when the node reported and the engine did not."""
    if len(runs) != 1 or len(owners.engines) != 1:
        return runs
    samples = owners.engines[0].samples
    times_us, lengths_us = samples.time_unix_ms * 1000, samples.interval_ms * 1000
    edges_us = [runs[0].span.start_us]
    for place in np.flatnonzero(np.diff(times_us) >= 2 * lengths_us[1:] + _DOWN_US):
        gap = Range(
            int(times_us[place] + lengths_us[place]), int(times_us[place + 1] - lengths_us[place + 1])
        )
        middle_us = sum(gap) // 2
        reported = any(
            len(one.within(Range(middle_us, middle_us + 1)).samples) for one in (*owners.hosts, *owners.gpus)
        )
        if reported and not ((starts_us < gap.start_us) & (ends_us > middle_us)).any():
            edges_us += [int(times_us[place]), gap.end_us]
    edges_us.append(runs[0].span.end_us)
    # Its id is no process's, as it stayed the same.
    return (
        [_Run(Range(*pair), set()) for pair in zip(edges_us[::2], edges_us[1::2], strict=True)]
        if len(edges_us) > 2
        else runs
    )


def _was_seen_starting(run: _Run, runs: Sequence[_Run], owners: Owners) -> bool:
    """An engine is also new to an agent that has just started."""
    moment = Range(run.span.start_us - 4 * _LATER_US, run.span.start_us - _LATER_US)
    return run is not runs[0] or any(len(host.within(moment).samples) for host in owners.hosts)


def _at_work(series: Series) -> Iterator[Range]:
    """When an engine reported, or a GPU was reported lost."""
    samples = series.samples
    if series.key.scope == "gpu":
        samples = samples[samples.values.get("gpu_available", np.ones(len(samples))) == 0]
    times_us = samples.time_unix_ms * 1000
    for part in np.split(times_us, np.flatnonzero(np.diff(times_us) > HOUR_US) + 1):
        if len(part):
            yield Range(int(part[0]) - SECOND_US, int(part[-1]))


def _after_last_answer(owners: Owners) -> Iterator[Range]:
    """When an engine's process lived on after its last metrics, which showed requests running."""
    for engine in owners.engines:
        last_us = engine.lifetime.end_us
        if engine.samples.values.get("requests_running", np.zeros(1))[-1] >= 1:
            lives = (process.lifetime for process in owners.own_processes)
            yield from (
                Range(last_us, life.end_us) for life in lives if life.start_us < last_us < life.end_us
            )


def _model_changes(requests: pd.DataFrame, starts_us: Ints) -> list[int]:
    """Models that take turns, as LoRA adapters do, are one setup."""
    named = requests["model"].notna().to_numpy()
    order = np.argsort(starts_us[named], kind="stable")
    codes, times_us = pd.factorize(requests["model"][named])[0][order], starts_us[named][order]
    firsts = np.flatnonzero(np.diff(codes, prepend=-1))
    lengths = np.diff(firsts, append=len(codes))
    if len(firsts) > 2 and lengths[1:-1].min() < _MIN_REQUESTS_OF_A_MODEL:
        return []
    return [int(time_us) for time_us in times_us[firsts[1:]]]


def _is_near(cut_us: int, cuts_us: Sequence[int], ends_us: Ints) -> bool:
    """Whether hardly a request ended between this cut and another, which makes them the same."""
    between = np.abs(np.searchsorted(ends_us, cuts_us) - np.searchsorted(ends_us, cut_us))
    return bool((between < _MIN_REQUESTS_OF_A_MODEL).any())


def _setup(requests: pd.DataFrame, owners: Owners, span: Range, run: _Run | None) -> Setup:
    def overlap_us(series: Series) -> int:
        return min(series.lifetime.end_us, span.end_us) - max(series.lifetime.start_us, span.start_us)

    engine = max((one for one in owners.engines if overlap_us(one) > 0), key=overlap_us, default=None)
    labels = engine.labels if engine else {}
    shares = requests["model"].value_counts(normalize=True)
    # The engine's name for it may be spelt otherwise, so it serves only where spans give none.
    unnamed = labels.get("model") if len(requests) and not len(shares) else None
    model = str(shares.index[0]) if len(shares) and shares.iloc[0] > _ONE_MODEL_SHARE else unnamed
    models = sorted({device.labels["model"] for device in owners.gpus if "model" in device.labels})
    return Setup(
        model=model,
        config=labels.get("config"),
        hardware=f"{len(owners.gpu_ids)} × {' and '.join(models)}" if models else None,
        processes=sorted(run.ids)[:_MOST_PROCESS_IDS] if run else [],
    )

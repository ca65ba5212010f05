"""Throttling flags and faults in GPUs' samples."""

from collections.abc import Iterable, Iterator
from datetime import timedelta

import numpy as np

from tailgauge.model.arrays import Mask
from tailgauge.model.gpu_flags import THROTTLING, Extent, Flag, FlagKind
from tailgauge.model.samples import Samples, Series
from tailgauge.model.times import Range, to_datetime

_LARGEST_CODE = 2**31 - 1
_MAX_PAUSE_MS = 10_000  # Within one period. The agent reads some of these metrics only every five seconds.
_MAX_PERIODS = 20  # Of one GPU and kind.


def flags_in(series: Iterable[Series]) -> Iterator[Flag]:
    """Yields a flag for each period in which a GPU's samples show one kind of throttling or fault."""
    for gpu in (one for one in series if one.key.scope == "gpu" and len(one.samples)):
        for kind, code, raised in _raised(gpu.samples):
            if not raised.any():
                continue
            times_ms = gpu.samples.time_unix_ms[raised]
            pauses_ms = np.diff(times_ms) - gpu.samples.interval_ms[raised][1:]
            for period_ms in np.split(times_ms, np.flatnonzero(pauses_ms > _MAX_PAUSE_MS) + 1):
                first, last = (to_datetime(at_ms * 1000) for at_ms in period_ms[[0, -1]])
                yield Flag(
                    node=gpu.key.node, gpu=gpu.key.id, kind=kind, xid_code=code, first=first, last=last
                )


def within(flags: Iterable[Flag], time_range: Range) -> Iterator[Flag]:
    """Yields the part of each flag that lies in the range."""
    start, end = map(to_datetime, time_range)
    for flag in flags:
        if flag.last < start or flag.first > end:
            continue
        if flag.extent is Extent.POSSIBLY:  # Its own times are all that is known.
            yield flag
        else:
            yield flag.model_copy(update={"first": max(flag.first, start), "last": min(flag.last, end)})


def merged(flags: Iterable[Flag]) -> list[Flag]:
    """Joins the periods that touch. The gravest kind comes first, and each kind is in the order of time."""
    periods_by_kind: dict[tuple[object, ...], list[Flag]] = {}
    for flag in sorted(flags, key=lambda flag: flag.first):
        periods = periods_by_kind.setdefault((flag.node, flag.gpu, flag.label), [])
        if periods and flag.first - periods[-1].last <= timedelta(milliseconds=_MAX_PAUSE_MS):
            extent = flag.extent if flag.extent is periods[-1].extent else Extent.AT_TIMES
            periods[-1] = periods[-1].model_copy(
                update={"last": max(flag.last, periods[-1].last), "extent": extent}
            )
        else:
            periods.append(flag)
    return sorted(
        (flag for periods in periods_by_kind.values() for flag in _shortened(periods)),
        key=lambda flag: (list(FlagKind).index(flag.kind), flag.xid_code),
    )


def _shortened(periods: list[Flag]) -> list[Flag]:
    """Keeps the latest periods, and sums up the earlier ones as one."""
    if len(periods) <= _MAX_PERIODS:
        return periods
    earlier, latest = periods[: 1 - _MAX_PERIODS], periods[1 - _MAX_PERIODS :]
    return [earlier[0].model_copy(update={"last": earlier[-1].last, "extent": Extent.AT_TIMES}), *latest]


def _raised(samples: Samples) -> Iterator[tuple[FlagKind, int, Mask]]:
    values, unknown = samples.values, np.full(len(samples), np.nan)
    yield FlagKind.LOST, 0, values.get("gpu_available", unknown) == 0
    yield FlagKind.ECC, 0, values.get("ecc_uncorrected_errors", unknown) > 0
    codes = values.get("xid_code", unknown)
    if "xid_errors" in values:
        happened = values["xid_errors"] > 0
    else:  # dcgm-exporter repeats the last code.
        happened, known = np.zeros(len(samples), bool), np.flatnonzero(codes >= 0)
        happened[known[1:]] = (np.diff(codes[known]) != 0) & (codes[known[1:]] > 0)
    for code in set(np.fmax(codes[happened], 0).tolist()):
        yield FlagKind.XID, min(int(code), _LARGEST_CODE), happened & (np.fmax(codes, 0) == code)
    reasons = np.fmax(values.get("clock_event_reasons", unknown), 0).astype(np.int64)
    for kind, (bits, metric) in THROTTLING.items():
        yield kind, 0, (reasons & bits > 0) | (values.get(metric, unknown) > 0)

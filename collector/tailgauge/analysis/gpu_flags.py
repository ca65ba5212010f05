"""Throttling flags and faults in GPUs' samples."""

from collections.abc import Iterable, Iterator

import numpy as np

from tailgauge.model.arrays import Mask
from tailgauge.model.gpu_flags import THROTTLING, Flag, FlagKind
from tailgauge.model.samples import Samples, Series
from tailgauge.model.times import to_datetime

_LARGEST_CODE = 2**31 - 1


def flags_in(series: Iterable[Series]) -> Iterator[Flag]:
    for gpu in (one for one in series if one.key.scope == "gpu" and len(one.samples)):
        for kind, code, raised in _raised(gpu.samples):
            if raised.any():
                first, last = (
                    to_datetime(at_ms * 1000) for at_ms in gpu.samples.time_unix_ms[raised][[0, -1]]
                )
                yield Flag(
                    node=gpu.key.node, gpu=gpu.key.id, kind=kind, xid_code=code, first=first, last=last
                )


def merged(flags: Iterable[Flag]) -> list[Flag]:
    """One for each GPU and kind, the gravest first."""
    found: dict[tuple[object, ...], Flag] = {}
    for flag in flags:
        other = found.setdefault(key := (flag.node, flag.gpu, flag.kind, flag.xid_code), flag)
        found[key] = flag.model_copy(
            update={"first": min(flag.first, other.first), "last": max(flag.last, other.last)}
        )
    return sorted(found.values(), key=lambda flag: (list(FlagKind).index(flag.kind), flag.xid_code))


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

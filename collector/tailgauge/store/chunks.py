"""The stored form of ten seconds of one series. docs/storage.md gives the layout."""

import struct
import zlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tailgauge.model.samples import Samples, Table
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.protocol import METRICS

CHUNK_MS = 10_000

_FORMAT = 1
_HEADER = struct.Struct("<BHH")  # Format, samples, metrics.
_NAMES = {metric.code: name for name, metric in METRICS.items()}


def encode_chunk(start_unix_ms: int, samples: Samples) -> bytes:
    table, times_ms = samples.table, samples.time_unix_ms
    known = np.flatnonzero((table.rows == table.rows).any(axis=1))
    words = np.empty((2 + len(known), len(samples)), "<u4")
    words[0, 0], words[0, 1:] = times_ms[0] - start_unix_ms, times_ms[1:] - times_ms[:-1]
    words[1], words[2:].view("<f4")[:] = samples.interval_ms, table.rows[known]
    # Grouping first bytes, second bytes and so on puts the slowly changing ones side by side.
    shuffled = words.view(np.uint8).reshape(-1, 4).T.tobytes()
    codes = _codes(table.names)[known].tobytes()
    packer = zlib.compressobj(wbits=12, memLevel=5)  # Clearing the default tables takes longer than a chunk.
    return (
        _HEADER.pack(_FORMAT, len(samples), len(known)) + packer.compress(codes + shuffled) + packer.flush()
    )


def decode_chunk(start_unix_ms: int, chunk: bytes) -> Samples:
    version, count, metrics = _HEADER.unpack_from(chunk)
    if version != _FORMAT:
        raise TailgaugeError(
            f"stored samples have format {version}, from a newer tailgauge; upgrade this one"
        )
    plain = zlib.decompress(chunk[_HEADER.size :])
    words = (
        np.frombuffer(plain, np.uint8, offset=2 * metrics)
        .reshape(4, -1)
        .T.copy()
        .view("<u4")
        .reshape(-1, count)
    )
    names, rows = _names(plain[: 2 * metrics])
    values = Table(names, words[2:].view("<f4")[rows])
    return Samples(start_unix_ms + words[0].cumsum(dtype=np.int64), words[1].astype(np.int64), values)


@lru_cache(maxsize=4096)
def _codes(names: tuple[str, ...]) -> NDArray[np.uint16]:
    return np.array([METRICS[name].code for name in names], "<u2")


@lru_cache(maxsize=4096)
def _names(codes: bytes) -> tuple[tuple[str, ...], slice | list[int]]:
    """With their rows. A newer release may have stored more."""
    known = {
        row: _NAMES[code] for row, (code,) in enumerate(struct.iter_unpack("<H", codes)) if code in _NAMES
    }
    return tuple(known.values()), slice(None) if 2 * len(known) == len(codes) else list(known)

"""The stored form of ten seconds of one series. docs/storage.md gives the layout."""

import struct
import zlib

import numpy as np

from tailgauge.model.samples import Samples
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.protocol import METRICS

CHUNK_MS = 10_000

_FORMAT = 1
_HEADER = struct.Struct("<BHH")  # Format, samples, metrics.
_NAMES = {metric.code: name for name, metric in METRICS.items()}


def encode_chunk(start_unix_ms: int, samples: Samples) -> bytes:
    columns = {name: column for name, column in samples.values.items() if not np.isnan(column).all()}
    codes = np.array([METRICS[name].code for name in columns], "<u2")
    steps_ms = np.diff(samples.time_unix_ms, prepend=start_unix_ms)
    words = [steps_ms.astype("<u4"), samples.interval_ms.astype("<u4")]
    words += [column.astype("<f4").view("<u4") for column in columns.values()]
    # Grouping first bytes, second bytes and so on puts the slowly changing ones side by side.
    shuffled = np.concatenate(words).view(np.uint8).reshape(-1, 4).T.tobytes()
    return _HEADER.pack(_FORMAT, len(samples), len(columns)) + zlib.compress(codes.tobytes() + shuffled)


def decode_chunk(start_unix_ms: int, chunk: bytes) -> Samples:
    version, count, metrics = _HEADER.unpack_from(chunk)
    if version != _FORMAT:
        raise TailgaugeError(
            f"stored samples have format {version}, from a newer tailgauge; upgrade this one"
        )
    plain = zlib.decompress(chunk[_HEADER.size :])
    codes = struct.unpack_from(f"<{metrics}H", plain)
    words = (
        np.frombuffer(plain, np.uint8, offset=2 * metrics)
        .reshape(4, -1)
        .T.copy()
        .view("<u4")
        .reshape(-1, count)
    )
    values = {
        _NAMES[code]: column
        for code, column in zip(codes, words[2:].view("<f4"), strict=True)
        if code in _NAMES
    }
    return Samples(start_unix_ms + words[0].cumsum(dtype=np.int64), words[1].astype(np.int64), values)

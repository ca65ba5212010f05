"""Encodes and decodes a chunk: the compressed samples of one series over ten seconds.

A chunk is a header, and then a zlib stream of the metrics' codes and a matrix of 32-bit words. The matrix
has a column for each sample. Its rows are the time since the previous sample, the interval, and each
metric's value. The format is stored, and docs/internals/storage.md describes it.

Prometheus scrapes less often than that, so its samples have chunks of five minutes. Such a chunk is stored
one second after its start, where no agent's chunk can be. That keeps the two origins of a series apart.
"""

import struct
import zlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tailgauge.model.telemetry.samples import MetricMatrix, Samples
from tailgauge_agent.shared.errors import TailgaugeError
from tailgauge_agent.shared.protocol import METRICS

CHUNK_MS = 10_000
SCRAPED_CHUNK_MS = 300_000
CHUNK_US = CHUNK_MS * 1000
SCRAPED_CHUNK_US = SCRAPED_CHUNK_MS * 1000
SCRAPED_OFFSET_US = 1_000_000

_FORMAT_VERSION = 1
_HEADER = struct.Struct("<BHH")  # The format's version, the number of samples, and the number of metrics.
_METRIC_CODE = struct.Struct("<H")
_WORD_BYTES = 4
_TIME_STEP_ROW = 0
_INTERVAL_ROW = 1
_FIRST_METRIC_ROW = 2
_METRIC_NAMES_BY_CODE = {metric.code: name for name, metric in METRICS.items()}


def encode_chunk(start_unix_ms: int, samples: Samples) -> bytes:
    """Encodes samples that are in order and lie in one chunk. A metric with no known value is left out."""
    matrix = samples.matrix
    times_ms = samples.time_unix_ms
    known_metrics = np.flatnonzero(~np.isnan(matrix.rows).all(axis=1))
    words = np.empty((_FIRST_METRIC_ROW + len(known_metrics), len(samples)), "<u4")
    words[_TIME_STEP_ROW, 0] = times_ms[0] - start_unix_ms
    words[_TIME_STEP_ROW, 1:] = times_ms[1:] - times_ms[:-1]
    words[_INTERVAL_ROW] = samples.interval_ms
    words[_FIRST_METRIC_ROW:].view("<f4")[:] = matrix.rows[known_metrics]

    # Putting all first bytes together, then all second bytes and so on, lines up those that change slowly.
    grouped_bytes = words.view(np.uint8).reshape(-1, _WORD_BYTES).T.tobytes()
    codes = _to_metric_codes(matrix.names)[known_metrics].tobytes()
    # With zlib's default sizes, clearing its tables would take longer than compressing a chunk.
    compressor = zlib.compressobj(wbits=12, memLevel=5)
    header = _HEADER.pack(_FORMAT_VERSION, len(samples), len(known_metrics))
    return header + compressor.compress(codes + grouped_bytes) + compressor.flush()


def decode_chunk(start_unix_ms: int, chunk: bytes) -> Samples:
    """Decodes a chunk. Metrics that only a newer release knows are left out."""
    version, sample_count, metric_count = _HEADER.unpack_from(chunk)
    if version != _FORMAT_VERSION:
        raise TailgaugeError(
            f"stored samples have format {version}, from a newer tailgauge; upgrade this one"
        )
    content = zlib.decompress(chunk[_HEADER.size :])
    codes_size = _METRIC_CODE.size * metric_count
    grouped_bytes = np.frombuffer(content, np.uint8, offset=codes_size).reshape(_WORD_BYTES, -1)
    words = grouped_bytes.T.copy().view("<u4").reshape(-1, sample_count)

    names, known_metrics = _to_metric_names(content[:codes_size])
    return Samples(
        start_unix_ms + words[_TIME_STEP_ROW].cumsum(dtype=np.int64),
        words[_INTERVAL_ROW].astype(np.int64),
        MetricMatrix(names, words[_FIRST_METRIC_ROW:].view("<f4")[known_metrics]),
    )


def decode_stored_chunk(stored_at_us: int, chunk: bytes) -> Samples:
    """Decodes a chunk of either origin, given the time under which it is stored."""
    return decode_chunk(stored_at_us // CHUNK_US * CHUNK_MS, chunk)


@lru_cache(maxsize=4096)
def _to_metric_codes(names: tuple[str, ...]) -> NDArray[np.uint16]:
    return np.array([METRICS[name].code for name in names], "<u2")


@lru_cache(maxsize=4096)
def _to_metric_names(packed_codes: bytes) -> tuple[tuple[str, ...], slice | list[int]]:
    """Returns the names of the codes that this release knows, and an index that selects their rows."""
    codes = [code for (code,) in _METRIC_CODE.iter_unpack(packed_codes)]
    known_rows = [row for row, code in enumerate(codes) if code in _METRIC_NAMES_BY_CODE]
    names = tuple(_METRIC_NAMES_BY_CODE[codes[row]] for row in known_rows)
    # Unlike a list, a slice selects the rows without copying them.
    return names, slice(None) if len(known_rows) == len(codes) else known_rows

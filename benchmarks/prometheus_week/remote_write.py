"""Encodes requests for Prometheus's remote write API, which loads samples far faster than promtool does."""

from collections.abc import Iterable

import numpy as np

from tailgauge.readers.prometheus.raw_series import RawSeries

# A `Sample` message within a `TimeSeries`. A time in this century takes six bytes as a varint.
_SAMPLE = np.dtype([("start", "S3"), ("value", "<f8"), ("time_tag", "u1"), ("time", "u1", 6)])
_SNAPPY_LONG_LITERAL = b"\xfc"  # It is followed by the length less one, in four bytes.


def encode_write_request(all_series: Iterable[RawSeries]) -> bytes:
    """Returns the body of a request, as a Snappy block that is not compressed."""
    message = b"".join(_encode_field(1, _encode_series(series)) for series in all_series)
    return (
        _encode_varint(len(message))
        + _SNAPPY_LONG_LITERAL
        + (len(message) - 1).to_bytes(4, "little")
        + message
    )


def _encode_series(series: RawSeries) -> bytes:
    labels = sorted({"__name__": series.name, **series.labels}.items())
    encoded_labels = b"".join(
        _encode_field(1, _encode_field(1, name.encode()) + _encode_field(2, value.encode()))
        for name, value in labels
    )
    samples = np.empty(len(series.values), _SAMPLE)
    samples["start"] = b"\x12\x10\x09"
    samples["value"] = series.values
    samples["time_tag"] = 0x10
    samples["time"] = series.time_unix_ms[:, np.newaxis] >> np.arange(0, 42, 7) & 0x7F | [0x80] * 5 + [0]
    return encoded_labels + samples.tobytes()


def _encode_field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _encode_varint(len(content)) + content


def _encode_varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encode_varint(number >> 7)

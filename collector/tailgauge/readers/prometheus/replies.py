"""Parses a reply of Prometheus's query API into raw series, and refuses one that is incomplete."""

import io
import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import pandas as pd

from tailgauge.model.arrays import Floats, Ints
from tailgauge.model.names import clean_name
from tailgauge.readers.prometheus.raw_series import RawSeries
from tailgauge_agent.shared.errors import BadPayloadError

# Neither can be part of a label, because a quote inside a JSON string follows a backslash.
_SAMPLES_START = b'"values":[['
_SAMPLES_END = b'"]]'
_BRACKET_TO_LINE_BREAK = bytes.maketrans(b"]", b"\n")
# Such a warning is about the wording of a query. Any other means that data may be missing.
_HARMLESS_WARNINGS = ("PromQL info", "PromQL warning")
_MAX_TIME_SECONDS = 1e11  # A later time was written in another unit.
_PARSED_BYTES = 2**21  # So much text is parsed at once. More would take memory and be no faster.

_Samples = tuple[Ints, Floats]  # The times and the values of a series.


class IncompleteReplyError(BadPayloadError):
    """The server says that its reply lacks data. The message follows the server's or the file's name."""


class MalformedReplyError(BadPayloadError):
    """The reply is cut off, or is not one of the query API. The message follows a name likewise."""


def parse_reply(body: bytes) -> list[RawSeries]:
    """Returns the series in the bytes of a reply. A vector gives series of one sample.

    A reply can hold millions of samples. So they are cut out and parsed together as a table, and only the
    rest is parsed as JSON.
    """
    outline_parts = []
    spans: list[tuple[int, int]] = []
    position = 0
    while (start := body.find(_SAMPLES_START, position)) >= 0:
        end = body.find(_SAMPLES_END, start)
        if end < 0:
            break
        outline_parts += [body[position:start], b'"values":%d' % len(spans)]
        position = end + len(_SAMPLES_END)
        spans.append((start + len(_SAMPLES_START), position - 1))
    try:
        document = json.loads(b"".join([*outline_parts, body[position:]]))
        parsed_samples = list(_parse_sample_lists(body, spans))
    except (ValueError, RecursionError):
        raise MalformedReplyError("is cut off, or is not valid JSON") from None
    return read_reply(document, parsed_samples)


def is_reply(document: dict[str, Any]) -> bool:
    """Whether a JSON object is a reply of the query API, with series or with an error."""
    data = document.get("data")
    if isinstance(data, dict) and "resultType" in data:
        return str(data["resultType"]) != "streams"  # That is Loki's.
    return document.get("status") == "error" and "errorType" in document


def read_reply(document: object, parsed_samples: Sequence[_Samples] = ()) -> list[RawSeries]:
    """Returns the series in a parsed reply. `parsed_samples` are those that `parse_reply` cut out of it."""
    if not isinstance(document, dict) or not is_reply(document):
        raise MalformedReplyError("is not one of Prometheus's query API")
    if document.get("status") == "error":
        raise IncompleteReplyError(f"is an error ({clean_name(str(document.get('error')))})")
    warnings = document.get("warnings") or []
    for warning in map(str, warnings if isinstance(warnings, list) else [warnings]):
        if not warning.startswith(_HARMLESS_WARNINGS):
            raise IncompleteReplyError(f"may be partial, as it has a warning ({clean_name(warning)})")
    if document.get("isPartial"):
        raise IncompleteReplyError("is partial, as some of the server's storage did not respond")
    if document["data"]["resultType"] not in ("matrix", "vector"):
        raise MalformedReplyError("holds a single value, and no series")
    try:
        all_series = [_read_series(entry, parsed_samples) for entry in document["data"]["result"] or ()]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise MalformedReplyError(
            "has a series that is not labels with pairs of a time and a value"
        ) from None
    return [series for series in all_series if len(series.values)]


def _parse_sample_lists(body: bytes, spans: Sequence[tuple[int, int]]) -> Iterator[_Samples]:
    """Yields the samples in each of these parts of the body, which look like `1.5,"7"],[2.5,"8"]`."""
    view = memoryview(body)
    previous_times_ms = np.empty(0, np.int64)
    for _, group in groupby(spans, lambda span: span[0] // _PARSED_BYTES):
        group_spans = list(group)
        text = b",".join([b"", *(view[start:end] for start, end in group_spans)])
        lines = io.BytesIO(text.translate(_BRACKET_TO_LINE_BREAK, b'["'))
        table = pd.read_csv(lines, header=None, usecols=[1, 2], dtype=np.float64)
        all_times_ms, all_values = _convert_times(table[1].to_numpy()), table[2].to_numpy()
        bounds = [0, *accumulate(body.count(b"]", start, end) for start, end in group_spans)]
        if bounds[-1] != len(table):
            raise ValueError("a sample is not a pair")
        for first, last in pairwise(bounds):
            # The series of one target have the same times, which then take memory only once.
            if not np.array_equal(all_times_ms[first:last], previous_times_ms):
                previous_times_ms = all_times_ms[first:last].copy()
            yield previous_times_ms, all_values[first:last]


def _read_series(entry: dict[str, Any], parsed_samples: Sequence[_Samples]) -> RawSeries:
    if parsed_samples and isinstance(entry.get("values"), int):
        times_ms, values = parsed_samples[entry["values"]]
    else:
        # An entry with neither is a native histogram.
        pairs = [entry["value"]] if "value" in entry else entry.get("values") or []
        table = np.array(pairs, np.float64).reshape(len(pairs), 2)
        times_ms, values = _convert_times(table[:, 0]), table[:, 1].copy()
    labels = {label: str(value) for label, value in entry["metric"].items() if value not in ("", None)}
    return RawSeries(labels.pop("__name__", ""), labels, times_ms, values)


def _convert_times(unix_seconds: Floats) -> Ints:
    if not (np.abs(unix_seconds) < _MAX_TIME_SECONDS).all():
        raise ValueError("a time is not in seconds")
    return np.rint(unix_seconds * 1000).astype(np.int64)

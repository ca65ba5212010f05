"""Parses a reply of Prometheus's query API into raw series, and refuses one that is incomplete."""

import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tailgauge.model.arrays import Floats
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
    sample_lists: list[bytes] = []
    position = 0
    while (start := body.find(_SAMPLES_START, position)) >= 0:
        end = body.find(_SAMPLES_END, start)
        if end < 0:
            break
        outline_parts += [body[position:start], b'"values":%d' % len(sample_lists)]
        position = end + len(_SAMPLES_END)
        sample_lists.append(body[start + len(_SAMPLES_START) : position - 1])
    try:
        document = json.loads(b"".join([*outline_parts, body[position:]]))
        tables = _parse_sample_lists(sample_lists)
    except (ValueError, RecursionError):
        raise MalformedReplyError("is cut off, or is not valid JSON") from None
    return read_reply(document, tables)


def is_reply(document: dict[str, Any]) -> bool:
    """Whether a JSON object is a reply of the query API, with series or with an error."""
    data = document.get("data")
    if isinstance(data, dict) and "resultType" in data:
        return str(data["resultType"]) != "streams"  # That is Loki's.
    return document.get("status") == "error" and "errorType" in document


def read_reply(document: object, tables: Sequence[Floats] = ()) -> list[RawSeries]:
    """Returns the series in a parsed reply. `tables` has the samples that `parse_reply` cut out of it."""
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
        all_series = [_read_series(entry, tables) for entry in document["data"]["result"] or ()]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise MalformedReplyError(
            "has a series that is not labels with pairs of a time and a value"
        ) from None
    return [series for series in all_series if len(series.values)]


def _parse_sample_lists(sample_lists: Sequence[bytes]) -> list[Floats]:
    """Returns the times and values in each text such as `1.5,"7"],[2.5,"8"]`, as two columns."""
    if not sample_lists:
        return []
    lines = b",".join([b"", *sample_lists]).translate(_BRACKET_TO_LINE_BREAK, b'["')
    table = pd.read_csv(io.BytesIO(lines), header=None, usecols=[1, 2], dtype=np.float64).to_numpy()
    ends = np.cumsum([samples.count(b"]") for samples in sample_lists])
    if ends[-1] != len(table):
        raise ValueError("a sample is not a pair")
    return np.split(table, ends[:-1])


def _read_series(entry: dict[str, Any], tables: Sequence[Floats]) -> RawSeries:
    # An entry with neither is a native histogram.
    samples = [entry["value"]] if "value" in entry else entry.get("values") or []
    if tables and "values" in entry and isinstance(entry["values"], int):
        table = tables[entry["values"]]
    else:
        table = np.array(samples, np.float64).reshape(len(samples), 2)
    if not (np.abs(table[:, 0]) < _MAX_TIME_SECONDS).all():
        raise ValueError("a time is not in seconds")
    labels = {label: str(value) for label, value in entry["metric"].items() if value not in ("", None)}
    times_ms = np.rint(table[:, 0] * 1000).astype(np.int64)
    return RawSeries(labels.pop("__name__", ""), labels, times_ms, table[:, 1].copy())

"""The agent's JSON batches to series. A faulty series or sample costs only itself."""

import math
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np

from tailgauge.model.arrays import Floats
from tailgauge.model.names import clean_name
from tailgauge.model.samples import MAX_INTERVAL_MS, Samples, Series, SeriesKey, Table, merge_series
from tailgauge.model.skips import Skip
from tailgauge.model.times import PLAUSIBLE, Range
from tailgauge_agent.errors import BadPayloadError
from tailgauge_agent.otlp.limits import too_many
from tailgauge_agent.protocol import BATCH_VERSION, LABELS, METRICS

BAD_SERIES = "sample in a malformed series"
UNKNOWN_SCOPE = "series of an unknown scope"
BAD_TIME = "sample with a missing or implausible time"

MAX_SERIES_IN_A_BATCH = 20_000

_ROUNDING_SLACK = 1.01  # Counters and clocks are read a moment apart, so a full ratio can pass 1.


def checked_batch(batch: object) -> dict[str, Any]:
    """Raises for the faults that spoil a whole batch."""
    if not isinstance(batch, dict):
        raise BadPayloadError("a batch of samples must be a JSON object")
    if (version := batch.get("version")) != BATCH_VERSION or version is True:
        raise BadPayloadError(f"'version' is {version!r:.40}; this release reads version {BATCH_VERSION}")
    if not _text(batch.get("node")):
        raise BadPayloadError("'node' must be the node's name")
    if not isinstance(batch.get("series"), list):
        raise BadPayloadError("'series' must be a list")
    return batch


def check_series_count(document: object) -> None:
    if len(checked_batch(document)["series"]) > MAX_SERIES_IN_A_BATCH:
        raise too_many("series", MAX_SERIES_IN_A_BATCH)


class BatchReader:
    def __init__(self, plausible: Range = PLAUSIBLE) -> None:
        self.skips: list[Skip] = []
        self.impossible_fields: Counter[str] = Counter()
        self._plausible = plausible
        self._parts: list[Series] = []

    def read(self, document: object) -> None:
        batch = checked_batch(document)
        node = clean_name(str(batch["node"]))
        for position, source in enumerate(batch["series"], 1):
            subject = f"series {position} of {node}"
            try:
                self._read_series(source, node, batch.get("interval_ms"), subject)
            except BadPayloadError as error:
                times = source.get("time_unix_ms") if isinstance(source, dict) else None
                lost_samples = len(times) if isinstance(times, list) else 0
                self.skips += [Skip(BAD_SERIES, f"{subject}: {error}")] * max(lost_samples, 1)

    def series(self) -> list[Series]:
        return merge_series(self._parts)

    def _read_series(self, source: object, node: str, batch_interval_ms: object, subject: str) -> None:
        if not isinstance(source, dict):
            raise BadPayloadError("it must be an object")
        scope, source_id = _text(source.get("scope")), _text(source.get("id"))
        if not scope or not source_id:
            raise BadPayloadError("it needs a 'scope' and an 'id'")
        if scope not in LABELS:
            self.skips.append(Skip(UNKNOWN_SCOPE, subject, faulty=False))  # It may be from a newer agent.
            return
        interval_ms = batch_interval_ms if source.get("interval_ms") is None else source["interval_ms"]
        if not isinstance(interval_ms, int | float) or not 1 <= interval_ms <= MAX_INTERVAL_MS:
            raise BadPayloadError(f"'interval_ms' must be from 1 to {MAX_INTERVAL_MS}")
        times, columns = source.get("time_unix_ms"), source.get("values") or {}
        if not isinstance(times, list) or not isinstance(columns, dict):
            raise BadPayloadError("'time_unix_ms' must be a list and 'values' an object")
        wanted = {
            name: column
            for name, column in columns.items()
            if name in METRICS and scope in METRICS[name].scopes and column is not None
        }
        values = self._table(wanted, len(times))
        times_ms = _numbers(times)
        timely = (times_ms >= self._plausible.start_us / 1000) & (times_ms < self._plausible.end_us / 1000)
        if (kept := int(np.count_nonzero(timely))) < len(times):
            self.skips += [Skip(BAD_TIME, subject)] * (len(times) - kept)
            times_ms, values = times_ms[timely], Table(values.names, values.rows[:, timely])
        if kept:
            samples = Samples(times_ms.astype(np.int64), np.full(kept, round(interval_ms)), values)
            labels = _labels(source.get("labels"), scope)
            self._parts.append(Series(SeriesKey(node, scope, source_id, labels.get("gpu")), labels, samples))

    def _table(self, columns: dict[str, Any], length: int) -> Table:
        for name, column in columns.items():
            if not isinstance(column, list) or len(column) != length:
                raise BadPayloadError(f"'{name}' must be a list as long as 'time_unix_ms' ({length})")
        names, cells = tuple(columns), list(chain.from_iterable(columns.values()))
        numbers, (lowest, highest) = _numbers(cells).reshape(len(names), length), _ranges(names)
        possible = (numbers >= lowest) & (numbers <= highest * _ROUNDING_SLACK)
        if (unknown := possible.size - np.count_nonzero(possible)) and unknown > cells.count(None):
            for name, count in zip(names, possible.sum(axis=1).tolist(), strict=True):
                if impossible := length - count - columns[name].count(None):
                    self.impossible_fields[name] += impossible
        return Table(names, np.where(possible, np.minimum(numbers, highest), np.nan).astype(np.float32))


@lru_cache(maxsize=1024)
def _ranges(names: tuple[str, ...]) -> Floats:
    return (
        np.array([(METRICS[name].minimum, METRICS[name].maximum) for name in names], float)
        .reshape(-1, 2)
        .T[:, :, None]
    )


def _numbers(column: list[Any]) -> Floats:
    if {*map(type, column)} <= {int, float, NoneType}:
        with suppress(OverflowError):
            return np.array(column, float)
    # The bound keeps a huge integer from overflowing.
    return np.array([v if type(v) in (int, float) and -1e30 < v < 1e30 else math.nan for v in column], float)


def _labels(source: object, scope: str) -> dict[str, str]:
    given = source if isinstance(source, dict) else {}
    return {name: text for name in LABELS[scope] if name in given and (text := _text(given[name]))}


def _text(value: object) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    return clean_name(str(value)) if isinstance(value, str | int) else None

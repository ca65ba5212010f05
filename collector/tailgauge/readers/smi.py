"""Logs of `nvidia-smi --query-gpu --format=csv` and `nvidia-smi dmon`, as batches of samples."""

import csv
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import pairwise

from tailgauge.model.samples import MAX_INTERVAL_MS
from tailgauge.model.skips import Skip
from tailgauge.readers.payloads import BAD_LINE, Batch, Notice, Payload
from tailgauge.readers.smi_columns import MICROSECOND_TOTALS, column_name, is_header, number, row_values
from tailgauge.readers.smi_times import LogFacts, row_times
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.protocol import Reading, build_batch
from tailgauge_agent.sources.totals import Totals

UNNAMED_NODE = "unnamed-node"
UNDATED = "table without dates in a transcript of several"
TITLE_LINES = 10  # How far down a log's header may stand.

_ID_COLUMNS = ("uuid", "gpu_uuid", "pci.bus_id", "index", "gpu")
_LABEL_COLUMNS = {
    "name": "model",
    "gpu_name": "model",
    "index": "index",
    "gpu": "index",
    "driver_version": "driver",
}
_LONGEST_HEADER = 20_000
_READINGS_PER_BATCH = 5000
_DEFAULT_INTERVAL_MS = 1000
_COMMAND = re.compile(r"(# )?\S*\$ nvidia-smi\b")
_DATED = re.compile(r"\b(timestamp|date)\b", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d+\s*\D*$)")

Line = tuple[int, str]
Row = dict[str, str]


def _header_of(line: str) -> tuple[list[str], str | None] | None:
    """A header line's columns, and its separator if that is not spaces."""
    if len(line) > _LONGEST_HEADER or line.startswith(("{", "[")):
        return None
    separator = None if line[0] == "#" and not re.search("[,;]", line) else max(",;\t", key=line.count)
    names = [column_name(cell) for cell in _cells(line.lstrip("# "), separator)]
    return (names, separator) if is_header(names) else None


def begins_log(line: str) -> bool:
    return bool(_COMMAND.match(line) or _header_of(line))


def read_log(lines: Iterable[Line], name: str, facts: LogFacts, modified: datetime) -> Iterator[Payload]:
    """A log, or a transcript in which each command's output follows a line such as `$ nvidia-smi dmon`."""
    outputs: list[list[Line]] = [[]]
    for entry in lines:
        if _COMMAND.match(entry[1]):
            outputs.append([])
        else:
            outputs[-1].append(entry)
    tables = [output for output in outputs if any(_header_of(line) for _, line in output[:TITLE_LINES])]
    for table in tables:
        if len(tables) > 1 and not any(_DATED.search(line) for _, line in table[:TITLE_LINES]):
            # Each would be placed at the same time, on top of the others.
            yield Skip(UNDATED, f"{name} line {table[0][0]}")
        else:
            yield from _read_table(table, name, facts, modified)


def _read_table(lines: Iterable[Line], name: str, facts: LogFacts, modified: datetime) -> Iterator[Payload]:
    numbered: list[tuple[int, Row]] = []
    columns: list[str] = []
    separator = None
    for line_number, line in lines:
        # A log that was appended to, or dmon on a terminal, repeats its header.
        if not line[0].isdigit() and (header := _header_of(line)):
            columns, separator = header
        elif columns and not line.startswith("#") and any(cells := _cells(line, separator)):
            if len(cells) < len(columns) or any(cells[len(columns) :]):
                yield Skip(
                    BAD_LINE,
                    f"{name} line {line_number}: it has {len(cells)} cells for {len(columns)} columns",
                )
            elif (row := dict(zip(columns, cells, strict=False))).get(
                "gpu", ""
            ).lower() != "idx":  # dmon's row of units.
                numbered.append((line_number, row))
    if not numbered:
        yield Skip(BAD_LINE, f"{name}: it has nvidia-smi's header and no row")
        return
    yield from _batches(numbered, name, facts, modified)


def _cells(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return line.split()
    try:
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
    except csv.Error:
        return [line]
    # Where a spreadsheet separates with semicolons, it writes 631,95.
    return [_DECIMAL_COMMA.sub(".", cell) for cell in cells] if separator == ";" else cells


def _batches(
    numbered: Sequence[tuple[int, Row]], name: str, facts: LogFacts, modified: datetime
) -> Iterator[Payload]:
    shape = numbered[0][1].keys()
    if other := next((line_number for line_number, row in numbered if row.keys() != shape), None):
        raise TailgaugeError(
            f"{name} line {other}: its columns differ from those above; give each log a file of its own"
        )
    rows = [row for _, row in numbered]
    id_column = next((column for column in _ID_COLUMNS if column in shape), None)
    gpus = [
        f"index-{row[id_column]}"
        if id_column in ("index", "gpu")
        else row.get(id_column or "") or "unnamed-gpu"
        for row in rows
    ]
    times, assumed = row_times(rows, gpus, facts, modified)
    by_gpu: dict[str, list[tuple[int, Row]]] = {}
    for (line_number, row), gpu, seconds in zip(numbered, gpus, times, strict=True):
        if seconds is None or abs(seconds) > 1e11:
            written = " ".join(row[column] for column in ("timestamp", "date", "time") if column in row)
            yield Skip(
                BAD_LINE,
                f"{name} line {line_number}: {written!r} is not a time such as 2026/07/14 08:12:53.353",
            )
        else:
            by_gpu.setdefault(gpu, []).append((round(seconds * 1000), row))
    readings = [reading for gpu, timed in by_gpu.items() for reading in _readings(gpu, timed, facts)]
    for first in range(0, len(readings), _READINGS_PER_BATCH):
        part = readings[first : first + _READINGS_PER_BATCH]
        yield Batch(build_batch(facts.node or UNNAMED_NODE, _DEFAULT_INTERVAL_MS, part))
    unidentified = (
        None if id_column else "it has no uuid or index column, so all its rows were taken as one GPU's"
    )
    yield from (Notice(f"{name}: {text}") for text in (assumed, unidentified) if text and readings)


def _readings(gpu: str, timed: list[tuple[int, Row]], facts: LogFacts) -> Iterator[Reading]:
    timed.sort(key=lambda entry: entry[0])
    gaps_ms = [later - earlier for (earlier, _), (later, _) in pairwise(timed) if later > earlier]
    interval_ms = min(round(statistics.median(gaps_ms)), MAX_INTERVAL_MS) if gaps_ms else _DEFAULT_INTERVAL_MS
    labels = {
        label: timed[0][1][column] for column, label in _LABEL_COLUMNS.items() if timed[0][1].get(column)
    }
    labels |= {"processes_visible": "false"} | ({"deployment": facts.deployment} if facts.deployment else {})
    totals: Totals[str] = Totals()
    last_ms = 0
    for time_ms, row in timed:
        counted_us = {
            column: us for column in MICROSECOND_TOTALS if (us := number(row.get(column, ""))) is not None
        }
        shares: dict[str, float] = {}
        for column, us in totals.increases(counted_us).items():
            metric = MICROSECOND_TOTALS[column]
            shares[metric] = max(shares.get(metric, 0), us / 1000 / max(time_ms - last_ms, 1))
        last_ms = time_ms
        yield Reading("gpu", gpu, labels, time_ms, interval_ms, shares | row_values(row))

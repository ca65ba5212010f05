"""Text to a header and rows, past the titles, totals and damage that a saved sheet may have."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tailgauge.readers.results.table_columns import UNITS, columns_of, is_of_requests, is_of_statistics

HEAD_LINES = 30  # How far down the header may stand.

_SEPARATORS = ",;\t|"
_LONGEST_HEADER = 100_000
_LONGEST_CELL = 2**26  # A cell may hold a whole prompt.
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_FIGURE = re.compile(r"[-+\d\s.,:/'TZ]{1,40}\w{0,4}")


class Header(NamedTuple):
    lines: int  # Of the file, up to and with it.
    separator: str
    headings: list[str]


class Row(NamedTuple):
    line: int
    cells: list[str] | None  # None if a quote is left open.
    is_ended: bool  # By a line break. The last line of a file that was cut off has none.


def find_header(head: Sequence[str]) -> Header | None:
    """A title may say "TTFT" too, so it is the line with the most headings that are known."""
    candidates = []
    for number, line in enumerate(head, 1):
        for separator in _SEPARATORS if len(line) < _LONGEST_HEADER else ():
            headings = _cells_of(line.lstrip("# "), separator)
            is_data = any(_NUMBER.fullmatch(heading) for heading in headings)
            if not is_data and (is_of_requests(headings) or is_of_statistics(headings)):
                known = (len(columns_of(headings)), len(headings))
                candidates.append((known, Header(number, separator, headings)))
    if not candidates:
        return None
    header = max(candidates, key=lambda candidate: candidate[0])[1]
    below = _cells_of("".join(head[header.lines : header.lines + 1]), header.separator)
    units = [cell.strip("()[]").lower() for cell in below]
    if any(unit in UNITS for unit in units) and not any(re.search(r"\d", unit) for unit in units):
        units += [""] * len(header.headings)
        joined = [
            f"{name} ({unit})" if unit in UNITS else name
            for name, unit in zip(header.headings, units, strict=False)
        ]
        return Header(header.lines + 1, header.separator, joined)
    return header


def rows_of(lines: Sequence[str], header: Header) -> list[Row]:
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        return [
            row
            for row in _records(lines, header)
            if row.cells is None or (any(row.cells) and row.cells != header.headings)
        ]
    finally:
        csv.field_size_limit(limit)


def shown(cell: str) -> str:
    """For a message. In a damaged row, any cell may be a piece of a prompt."""
    return repr(cell) if _FIGURE.fullmatch(cell) else "the text"


def _records(lines: Sequence[str], header: Header) -> Iterator[Row]:
    position = header.lines
    while position < len(lines):
        first = position
        rest = (lines[index] for index in range(first, len(lines)))
        reader = csv.reader(rest, delimiter=header.separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                number, position = position + 1, first + reader.line_num
                yield Row(number, [cell.strip() for cell in cells], lines[position - 1].endswith("\n"))
        except csv.Error:
            # An open quote would swallow the rows below it, so go on from the next line.
            line, position = lines[position], position + 1
            is_closed = line.count('"') % 2 == 0
            yield Row(position, _cells_of(line, header.separator) if is_closed else None, line.endswith("\n"))


def _cells_of(line: str, separator: str) -> list[str]:
    try:
        return [
            cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        ]
    except csv.Error:
        return []

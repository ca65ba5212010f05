"""A plain CSV with a request a row, as programs write it and spreadsheets save it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tailgauge.model.skips import Skip
from tailgauge.readers.payloads import BAD_LINE, SUMMARY_ONLY, Payload
from tailgauge.readers.results.documents import AIPERF_SUMMARY
from tailgauge.readers.results.runs import Origin, emptied, exports, identify
from tailgauge.readers.results.table_calls import TIMES, CellReader, Entry
from tailgauge.readers.results.table_columns import LATENCIES, TOKENS, Column, columns_of, is_of_statistics
from tailgauge.readers.results.table_numbers import AmbiguousError, is_blank
from tailgauge.readers.results.table_placing import set_lengths, set_starts
from tailgauge.readers.results.table_rows import Header, Row, rows_of
from tailgauge_agent.errors import BadPayloadError, TailgaugeError
from tailgauge_agent.taps.calls import Call

TOTALS = "row of totals"

_TOTAL = re.compile(
    r"(grand |sub-?)?(totals?|sum|summe|gesamt|average|avg|mean|median|min|max|count|p\d\d)( .{0,30})?:?",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"\d\d?:\d\d")
_DIGITS = re.compile(r"\d+")
_FIGURES = (*LATENCIES, *TOKENS)
_NAMES = ("model", "tenant", "deployment")
_MIN_ROWS_TO_TELL_A_CUT = 10


def read_table(lines: Sequence[str], header: Header, origin: Origin) -> Iterator[Payload]:
    if is_of_statistics(header.headings):
        generic = "holds statistics of whole runs; give a file with a row or record for each request"
        yield Skip(
            SUMMARY_ONLY, f"{origin.name} {AIPERF_SUMMARY if header.headings[0] == 'Metric' else generic}"
        )
        return
    columns, assumed = _chosen(columns_of(header.headings), origin.name)
    rows, width = rows_of(lines, header), len(header.headings)
    labels = Counter(_label(row) for row in rows)
    named = [(row, _by_role(row, columns)) for row in rows]
    totals = {row.line for row, cells in named if _is_total(row, cells, labels)}
    sound = [cells for row, cells in named if row.line not in totals and not _flaw(row, width)]
    unended_column = _find_unended_column(rows, columns, width)
    reader = CellReader(columns, sound, header.separator, origin.facts.zone)
    entries: list[Entry] = []
    skips = []
    for row, cells in named:
        where = f"{origin.name} line {row.line}"
        try:
            if row.line in totals:
                skips.append(Skip(TOTALS, where, faulty=False))
                continue
            entry = _entry(row, cells, columns, width, reader)
            if unended_column and not row.is_ended:
                heading = columns[unended_column].heading
                if _is_cut(
                    unended_column, cells[unended_column], [one[unended_column] for one in sound[:-1]]
                ):
                    raise BadPayloadError(f"the file ends inside column {heading!r}")
                assumed.append(
                    f"line {row.line} has no line break, and its {heading!r} was taken to be whole"
                )
            entries.append(entry)
        except (AmbiguousError, BadPayloadError) as error:
            # What is odd only in a last line without its line break was most likely cut off.
            if isinstance(error, AmbiguousError) and (row.is_ended or not entries):
                raise TailgaugeError(f"{where}: {error}") from None
            skips.append(Skip(BAD_LINE, f"{where}: {error}"))
    if not entries:
        why = next(
            (skip.subject for skip in skips if skip.faulty), f"{origin.name} has a header and no request"
        )
        raise TailgaugeError(f"nothing to read: {why}")
    yield from skips
    yield from _read_entries(entries, [*assumed, *reader.clock.assumed], origin)


def _chosen(found: Mapping[str, list[Column]], name: str) -> tuple[dict[str, Column], list[str]]:
    columns = {role: rivals[0] for role, rivals in found.items()}
    assumed = [
        f"column {rivals[0].heading!r} was read, and not {rival.heading!r}"
        for rivals in found.values()
        for rival in rivals[1:]
    ]
    if "date" in columns and not columns.keys() & TIMES:
        columns["start"] = columns.pop("date")
    if itl := columns.pop("itl", None):
        words = f"column {itl.heading!r} means another thing in each tool"
        if "tpot" not in columns and not {"ttft", "e2e", "output_tokens"} <= columns.keys():
            mend = "if it is a request's mean gap after its first token, name it 'tpot_ms' or 'tpot_s'"
            raise TailgaugeError(f"{name}: {words}; {mend}, and otherwise remove it")
        assumed.append(f"{words}, so TPOT was taken from the other columns")
    return columns, assumed


def _by_role(row: Row, columns: Mapping[str, Column]) -> dict[str, str]:
    given = row.cells or []
    cells = {
        role: given[at] if (at := column.position) < len(given) else "" for role, column in columns.items()
    }
    if date := cells.pop("date", None):
        cells |= {role: f"{date} {cells[role]}" for role in TIMES if _CLOCK.match(cells.get(role, ""))}
    return cells


def _label(row: Row) -> str:
    return next(filter(None, row.cells or ()), "")


def _is_total(row: Row, cells: Mapping[str, str], labels: Counter[str]) -> bool:
    if not _TOTAL.fullmatch(label := _label(row)):
        return False
    if times := [cells[role] for role in TIMES if role in cells]:
        return all(is_blank(cell) or cell == label for cell in times)
    return labels[label] == 1 or "total" in label.lower()  # A tenant may be called Max.


def _flaw(row: Row, width: int) -> str | None:
    if row.cells is None:
        return "a quote is not closed"
    if any(row.cells[width:]) or (len(row.cells) < width and not row.is_ended):
        return f"it has {len(row.cells)} cells for {width} columns"
    return None


def _find_unended_column(rows: Sequence[Row], columns: Mapping[str, Column], width: int) -> str | None:
    """The role of the file's last cell, if no line break follows it and a part of it would read as whole."""
    if not rows or rows[-1].is_ended:
        return None
    roles = (role for role, column in columns.items() if column.position == width - 1)
    return next((role for role in roles if role in (*_FIGURES, *TIMES, *_NAMES, "error")), None)


def _is_cut(role: str, cell: str, cells_above: Sequence[str]) -> bool:
    """Whether a cell is the mere start of a name above it, or has fewer digits than every number above it.

    Many whole files end without a line break, so that alone costs no row.
    """
    if cell in cells_above or len(cells_above) < _MIN_ROWS_TO_TELL_A_CUT:
        return False
    if role in _NAMES:
        return any(other.startswith(cell) for other in cells_above)
    digits = [len(match[0]) for other in cells_above if (match := _DIGITS.match(other))]
    if role == "error" or len(digits) < _MIN_ROWS_TO_TELL_A_CUT:
        return False
    return cell.isdecimal() and len(cell) < min(digits)


def _entry(
    row: Row, cells: Mapping[str, str], columns: Mapping[str, Column], width: int, reader: CellReader
) -> Entry:
    if flaw := _flaw(row, width):
        raise BadPayloadError(flaw)
    entry, given = reader.read(cells), len(row.cells or ())
    # Some programs leave out the empty cells that end a row, but only a failure has no figures.
    if not entry.call.error and any(columns[role].position >= given for role in _FIGURES if role in columns):
        raise BadPayloadError(f"it has {given} cells for {width} columns")
    return entry


def _read_entries(entries: Sequence[Entry], assumed: list[str], origin: Origin) -> Iterator[Payload]:
    calls = [entry.call for entry in entries]
    has_dates = any(time.is_dated for entry in entries for time in (entry.start, entry.end) if time)
    assumed += [*set_lengths(entries), *set_starts(entries, has_dates, origin)]
    identify(calls, has_dates)
    yield from map(origin.notice, assumed)
    yield from emptied(calls, origin)
    groups: dict[tuple[str, str | None], list[Call]] = {}
    for entry in entries:
        deployment = origin.facts.deployment or entry.deployment
        groups.setdefault((entry.call.model or origin.stem, deployment), []).append(entry.call)
    for (name, deployment), members in groups.items():
        yield from exports(members, name, deployment)

"""Numbers as spreadsheets write them. What a point or a comma means is told from the other cells."""

import re
from collections.abc import Iterable

from tailgauge.readers.results.table_columns import UNITS

_BLANKS = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "nan", "nat", "none", "null", "<na>", "inf"}
)
_SHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]?")
_CELL = re.compile(r"([-+\u2212]?)([\d.,]*\d[.,]?)(e[-+]?\d{1,3})?([^\W\d]*)(?:/tok(?:en)?)?", re.IGNORECASE)
_SPACERS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))|(?<=\d)\s+(?=[^\W\d])")
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN_WITH = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?"),
}
_OTHER = {".": ",", ",": "."}


class AmbiguousError(Exception):
    """The cell has two readings, so the file cannot be read. Its text says which, and the mend."""


def is_blank(cell: str) -> bool:
    return cell.lower() in _BLANKS or (cell[0] == "#" and bool(_SHEET_ERROR.fullmatch(cell)))


def decimal_marks(cells: Iterable[str], are_whole: bool = False) -> set[str]:
    """Those that the cells prove."""
    marks = set()
    for cell in cells:
        if ("." in cell or "," in cell) and (parts := _CELL.fullmatch(_SPACERS.sub("", cell))):
            digits = parts[2]
            if not _EITHER.fullmatch(digits):
                marks |= {mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(digits)}
            elif are_whole and not digits.endswith("000"):
                marks.add(_OTHER[digits[-4]])
    return marks


def quantity(cell: str, decimal_mark: str | None) -> tuple[float, str | None]:
    """The number and its unit of time, if it has one. Raises ValueError if it is none."""
    if cell.isdecimal():
        return float(cell), None
    parts = _CELL.fullmatch(_SPACERS.sub("", cell))
    if not parts or (parts[4] and parts[4].lower() not in UNITS):
        raise ValueError
    sign, digits, exponent, unit = parts.groups("")
    if not _EITHER.fullmatch(digits):
        mark = next((mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(digits)), None)
    elif not (mark := digits[-4] if exponent else decimal_mark):
        readings = f"{digits[:-4]}{digits[-3:]} or {digits[:-4]} and a fraction"
        raise AmbiguousError(
            f"may be {readings}; save the column without thousands separators, and not with three decimals"
        )
    if not mark:
        raise ValueError
    size = float(digits.replace(_OTHER[mark], "").replace(mark, ".") + exponent)
    return -size if sign not in ("", "+") else size, UNITS.get(unit.lower())

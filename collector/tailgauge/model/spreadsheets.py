"""CSV that a spreadsheet opens with text as text."""

import csv
import io
from collections.abc import Iterable, Sequence

# The apostrophe is here so that taking one off always gives the text back.
_GUARDED_STARTS = ("=", "+", "-", "@", "'", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def csv_of(rows: Iterable[Sequence[object]]) -> bytes:
    out = io.StringIO()
    # With text in quotes, a spreadsheet that splits at semicolons or tabs finds no new cell in a name.
    csv.writer(out, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_guarded, row) for row in rows)
    # Without the byte order mark Excel reads the file in a local code page.
    return out.getvalue().encode("utf-8-sig")


def _guarded(cell: object) -> object:
    is_risky = isinstance(cell, str) and (cell[:1].isspace() or cell.startswith(_GUARDED_STARTS))
    return f"'{cell}" if is_risky else cell

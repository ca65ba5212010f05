"""The cells of one row to a call."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from typing import NamedTuple, TypeVar

from tailgauge.readers.results import values
from tailgauge.readers.results.table_columns import LATENCIES, TOKENS, Column
from tailgauge.readers.results.table_numbers import AmbiguousError, decimal_marks, is_blank, quantity
from tailgauge.readers.results.table_outcomes import OutcomeError, set_outcome
from tailgauge.readers.results.table_rows import shown
from tailgauge.readers.results.table_times import Clock, Time, UnitlessTimeError
from tailgauge_agent.errors import BadPayloadError
from tailgauge_agent.protocol import TPOT_KEY
from tailgauge_agent.taps.calls import Call

TIMES = ("start", "end")

Cells = Mapping[str, str]  # By role.
T = TypeVar("T")


@dataclass
class PacedCall(Call):
    """A table may give TPOT without the count of tokens from which it is otherwise worked out."""

    tpot_seconds: float | None = None

    def attributes(self, exact: bool = False) -> dict[str, str | int | float]:
        stated = {TPOT_KEY: self.tpot_seconds} if self.tpot_seconds and self.output_tokens is None else {}
        return super().attributes(exact) | stated


class Entry(NamedTuple):
    call: PacedCall
    start: Time | None
    end: Time | None
    deployment: str | None


class CellReader:
    def __init__(
        self, columns: Mapping[str, Column], rows: Sequence[Cells], separator: str, zone: tzinfo | None
    ) -> None:
        self.clock = Clock([row.get(role, "") for role in TIMES for row in rows], zone)
        self._columns = columns
        proven = {
            role: decimal_marks((row[role] for row in rows), are_whole=role in TOKENS)
            for role in (*LATENCIES, *TOKENS, *TIMES)
            if role in columns
        }
        # Where commas part the cells and none shows otherwise, a point is a decimal point.
        has_commas = any("," in row[role] for role in proven for row in rows)
        in_all = set().union(*proven.values()) or ({"."} if separator == "," and not has_commas else set())
        self._marks = {role: min(marks) for role, own in proven.items() if len(marks := own or in_all) == 1}

    def read(self, cells: Cells) -> Entry:
        """Raises BadPayloadError for a row that cannot be used, and AmbiguousError to stop at it."""
        call = PacedCall(0)
        call.model, call.tenant, call.request_id, deployment = (
            cells.get(role) or None for role in ("model", "tenant", "request_id", "deployment")
        )
        try:
            set_outcome(call, cells)
        except OutcomeError as error:
            raise AmbiguousError(f"{self._words(cells, error.role)} {error}") from None
        # A failure must count, whatever stands in place of its figures.
        lenient = bool(call.error)
        call.ttft_seconds, call.e2e_seconds, call.tpot_seconds = (
            self._cell(cells, role, self._seconds, lenient) for role in ("ttft", "e2e", "tpot")
        )
        call.prompt_tokens, call.output_tokens, call.cached_tokens = (
            self._cell(cells, role, self._count, lenient) for role in TOKENS
        )
        start = self._cell(cells, "start", self._time, lenient=False)
        end = self._cell(cells, "end", self._time, lenient and start is not None)
        if start is None and end is None and self._columns.keys() & TIMES:
            raise BadPayloadError("it has no time")
        if call.tpot_seconds and call.output_tokens:
            call.decode_seconds = call.tpot_seconds * (call.output_tokens - 1)
        return Entry(call, start, end, deployment)

    def _cell(self, cells: Cells, role: str, read: Callable[[str, str], T], lenient: bool) -> T | None:
        if is_blank(cell := cells.get(role, "")):
            return None
        try:
            return read(unicodedata.normalize("NFKC", cell), role)
        except AmbiguousError as error:
            raise AmbiguousError(f"{self._words(cells, role)} {error}") from None
        except (ValueError, OverflowError) as error:
            if lenient:
                return None
            wanted = "a time such as 2026-12-21 14:00:00.250" if role in TIMES else "a number"
            if isinstance(error, UnitlessTimeError):
                wanted += f"; if it counts from the run's start, name its unit, as in '{role}_s'"
            raise BadPayloadError(f"{self._words(cells, role)} is not {wanted}") from None

    def _seconds(self, cell: str, role: str) -> float | None:
        size, unit = quantity(cell, self._marks.get(role))
        if size <= 0:
            return None
        if not (unit := unit or self._columns[role].unit):
            raise AmbiguousError(f"has no unit; name the column '{role}_ms' or '{role}_s'")
        return values.seconds(size, values.UNIT_SECONDS[unit])

    def _count(self, cell: str, role: str) -> int | None:
        size, unit = quantity(cell.removesuffix("tokens").rstrip(), self._marks.get(role))
        if unit or size % 1:
            raise ValueError
        return values.count(size)

    def _time(self, cell: str, role: str) -> Time:
        return self.clock.read(cell, self._columns[role], self._marks.get(role))

    def _words(self, cells: Cells, role: str) -> str:
        return f"{shown(cells[role])} in column {self._columns[role].heading!r}"

"""A table of the file, which notes each mistake with its line and goes on."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tailgauge.config.lines import Lines, Place
from tailgauge.config.mistakes import Mistake, UnfitError, either, nearest

T = TypeVar("T")
Reader = Callable[[Any], T]  # Raises `UnfitError`.
Fields = Mapping[str, tuple[str, Reader[Any]]]  # For each key, the field that it sets and its reader.

_WORD = re.compile(r"(?!whsec)[A-Za-z]{1,12}|[pP]\d+|e2e")


@dataclass
class Source:
    path: Path
    lines: Lines
    mistakes: list[Mistake] = field(default_factory=list)


class Table:
    def __init__(self, source: Source, place: Place, values: dict[str, Any]) -> None:
        self.source, self.place, self.values = source, place, values
        self._misspelt: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    @property
    def line(self) -> int:
        return self.source.lines.of(self.place)

    def fault(self, key: str, problem: str, mend: str, position: int | None = None) -> None:
        place = (*self.place, key) if position is None else (*self.place, key, position)
        self._note(place, f"{self._dotted(key)} {problem}", mend)

    def mentions(self, key: str) -> bool:
        """Even if misspelt, so that one slip is not also reported as others."""
        return key in self or key in self._misspelt

    def lacks(self, keys: Collection[str], mend: str) -> bool:
        """Whether none of `keys` is here. That is a mistake, unless it was noted as a misspelling."""
        if any(key in self for key in keys):
            return False
        if not any(map(self.mentions, keys)):
            self._note(self.place, f"{self._dotted()} has no {either(keys)}", mend)
        return True

    def allow(self, keys: Collection[str], elsewhere: Mapping[str, tuple[str, str]] | None = None) -> None:
        """Any other key is a mistake. `elsewhere` has the problem and mend of those that are misplaced."""
        for key in [key for key in self.values if key not in keys]:
            if elsewhere and key in elsewhere:
                self.fault(key, *elsewhere[key])
                continue
            if meant := nearest(key, keys):
                self._misspelt.add(meant)
            shown = self._dotted(key) if _is_words(key) else f"a key in {self._dotted() or 'the file'}"
            mend = f"Did you mean {meant}?" if meant else f"Use one of these: {', '.join(keys)}"
            self._note((*self.place, key), f"{shown} is not a setting", mend)

    def get(self, key: str, read: Reader[T]) -> T | None:
        return self._read(key, read, self.values[key]) if key in self else None

    def need(self, key: str, read: Reader[T], example: str) -> T | None:
        return None if self.lacks([key], f"Add one, such as {key} = {example}") else self.get(key, read)

    def each(self, key: str, read: Reader[T], may_be_empty: bool = False) -> tuple[T, ...]:
        """The items of a list, each once. One value stands for a list of one."""
        written = self.values.get(key, [])
        items = written if isinstance(written, list) else [written]
        if key in self and not items and not may_be_empty:
            self.fault(key, "is empty", "Give it at least one value")
        found = (self._read(key, read, item, position) for position, item in enumerate(items))
        return tuple(dict.fromkeys(one for one in found if one is not None))

    def fields(self, fields: Fields) -> dict[str, Any]:
        """Those that are given and fit, so that the model's defaults stand for the rest."""
        found = {name: self.get(key, read) for key, (name, read) in fields.items()}
        return {name: value for name, value in found.items() if value is not None}

    def table(self, key: str) -> "Table":
        """Empty if there is none."""
        values = self.values.get(key, {})
        if not isinstance(values, dict):
            inline = f"{key} = {{ key = value }}"
            self.fault(key, "must be one table", f"Write it as {inline if self.place else f'[{key}]'}")
            values = {}
        return Table(self.source, (*self.place, key), values)

    def tables(self, key: str) -> list["Table"]:
        items = self.values.get(key, [])
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            shape = f"{key} = [{{ key = value }}]" if self.place else f"[[{key}]], with two brackets"
            self.fault(key, "must be a list of tables", f"Write it as {shape}")
            return []
        return [Table(self.source, (*self.place, key, position), item) for position, item in enumerate(items)]

    def _read(self, key: str, read: Reader[T], value: object, position: int | None = None) -> T | None:
        try:
            return read(value)
        except UnfitError as unfit:
            self.fault(key, unfit.problem, unfit.mend, position)
            return None

    def _dotted(self, *keys: str) -> str:
        return ".".join(key for key in (*self.place, *keys) if isinstance(key, str))

    def _note(self, place: Place, problem: str, mend: str) -> None:
        self.source.mistakes.append(Mistake(self.source.lines.of(place), problem, mend))


def _is_words(key: str) -> bool:
    """An unknown key of any other shape may be a pasted secret."""
    return len(key) < 32 and all(_WORD.fullmatch(word) for word in re.split("[_-]", key))

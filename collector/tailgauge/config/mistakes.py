"""What is wrong with a config file. No value is ever quoted, as any may be a misplaced secret."""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from tailgauge.model.units import counted
from tailgauge_agent.errors import TailgaugeError


@dataclass(frozen=True)
class Mistake:
    line: int | None  # None if the file cannot be read at all.
    problem: str
    mend: str

    @property
    def text(self) -> str:
        return f"{self.problem}. {self.mend}{'' if self.mend.endswith('?') else '.'}"

    def placed(self, path: Path) -> str:
        return f"{path}:{self.line}: {self.text}" if self.line else f"{path}: {self.text}"


class ConfigError(TailgaugeError):
    def __init__(self, path: Path, mistakes: Iterable[Mistake]) -> None:
        self.mistakes = tuple(sorted(dict.fromkeys(mistakes), key=lambda mistake: mistake.line or 0))
        text = self.mistakes[0].placed(path)
        if more := len(self.mistakes) - 1:
            text += f" `tailgauge config check` lists {counted(more, 'more mistake')}."
        super().__init__(text)


class UnfitError(Exception):
    """A value's fault, before it has a place. `problem` goes on from the key's name."""

    def __init__(self, problem: str, mend: str) -> None:
        self.problem, self.mend = problem, mend


def nearest(word: object, known: Collection[str]) -> str | None:
    """What was probably meant: a similar word, or else the only one that holds this one."""
    if not isinstance(word, str):
        return None
    folded, word = {one.casefold(): one for one in known}, word.strip().casefold()
    if close := difflib.get_close_matches(word, folded, n=1, cutoff=0.7):
        return folded[close[0]]
    holding = [one for lower, one in folded.items() if len(word) > 2 and word in lower]
    return holding[0] if len(holding) == 1 else None


def either(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last

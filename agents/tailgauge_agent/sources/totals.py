"""Turns running totals into increases."""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Totals(Generic[Key]):
    def __init__(self) -> None:
        self._last: Mapping[Key, float] = {}

    def increases(self, totals: Mapping[Key, float]) -> dict[Key, float]:
        """Since the last call. A total that is new, or that was reset or wrapped, gives none."""
        last, self._last = self._last, totals
        return {key: total - last[key] for key, total in totals.items() if key in last and total >= last[key]}

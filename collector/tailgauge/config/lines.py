"""The line of each key, table and array item of valid TOML, which `tomllib` does not keep."""

import re
import tomllib
from collections import deque

Place = tuple[str | int, ...]  # Keys and array positions, from the top.

_TOKEN = re.compile(
    "|".join(
        [
            r"(?P<blank>[ \t\r\n]+|#[^\n]*)",
            r'"""(?:\\.|[^\\])*?"{3,5}',
            r"'''.*?'{3,5}",
            r'"(?:\\.|[^"\\])*"',
            r"'[^']*'",
            r"[\[\]{}=,]",
            r"""[^\[\]{}=,#"'\r\n]+""",
        ]
    ),
    re.DOTALL,
)


class Lines:
    def __init__(self, text: str) -> None:
        self._tokens: deque[tuple[str, int]] = deque()
        self._lines: dict[Place, int] = {(): 1}
        self._last_items: dict[Place, int] = {}
        line = 1
        for token in _TOKEN.finditer(text):
            if not token["blank"]:
                self._tokens.append((token[0], line))
            line += token[0].count("\n")
        table: Place = ()
        while self._tokens:
            if self._tokens[0][0] == "[":
                table = self._header()
            else:
                self._pair(table)

    def of(self, place: Place) -> int:
        """A key that is not there has the line of its table."""
        while place not in self._lines:
            place = place[:-1]
        return self._lines[place]

    def _header(self) -> Place:
        line = self._tokens.popleft()[1]
        is_array = self._take("[")
        *parents, name = self._keys_until("]")
        place: Place = ()
        for key in parents:
            place += (key,)
            self._lines.setdefault(place, line)
            if place in self._last_items:
                place += (self._last_items[place],)
        place += (name,)
        if is_array:
            self._take("]")
            self._lines.setdefault(place, line)
            self._last_items[place] = self._last_items.get(place, -1) + 1
            place += (self._last_items[place],)
        self._lines[place] = line
        return place

    def _pair(self, place: Place) -> None:
        line = self._tokens[0][1]
        for key in self._keys_until("="):
            place += (key,)
            self._lines.setdefault(place, line)
        self._value(place)

    def _value(self, place: Place) -> None:
        token, line = self._tokens.popleft()
        self._lines.setdefault(place, line)
        position = 0
        while token == "[" and not self._take("]"):
            self._value((*place, position))
            self._take(",")
            position += 1
        while token == "{" and not self._take("}"):
            self._pair(place)
            self._take(",")

    def _keys_until(self, end: str) -> list[str]:
        written = ""
        while not self._take(end):
            written += self._tokens.popleft()[0]
        keys, nested = [], tomllib.loads(f"{written} = 0")
        while nested:
            key, nested = nested.popitem()
            keys.append(key)
        return keys

    def _take(self, token: str) -> bool:
        if found := self._tokens[0][0] == token:
            self._tokens.popleft()
        return found

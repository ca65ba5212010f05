"""A span's numbers. An impossible one becomes unknown, and is noted."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from tailgauge.model.distribution import Values, is_histogram
from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import AnyValue, KeyValue, scalar

MAX_SECONDS = 24 * 3600
MAX_TOKENS = 10**8
LEAST_NUMBER = 1e-12  # Postgres refuses a `real` that underflows.


class Fields:
    def __init__(self, attributes: Iterable[KeyValue]) -> None:
        self.impossible: list[str] = []
        self._values = {pair.key: pair.value for pair in attributes}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def text(self, *keys: str) -> str | None:
        for key in keys:
            value = scalar(self._values[key]) if key in self._values else None
            if value is not None and (text := str(value).strip()):
                return text
        return None

    def is_true(self, *keys: str) -> bool | None:
        text = self.text(*keys)
        return None if text is None else text.lower() in ("true", "1")

    def words(self, key: str) -> set[str]:
        """Of a list, whether it is an array or JSON in a string."""
        items = self._values[key].array_value.values if key in self._values else ()
        return set(re.findall(r"\w+", " ".join([self.text(key) or "", *(one.string_value for one in items)])))

    def milliseconds(self, key: str, at_most_seconds: float = MAX_SECONDS) -> float | None:
        """In seconds."""
        number = self._number(key, at_most_seconds * 1000)
        return number and round(number / 1000, 12)

    def gaps(self) -> Values | None:
        for key in (protocol.GAP_HISTOGRAM_KEY, protocol.GAP_LIST_KEY):
            if value := self._values.get(key):
                with suppress(ValueError):
                    raw = value.bytes_value or base64.b64decode(value.string_value, validate=True)
                    if key == protocol.GAP_HISTOGRAM_KEY:
                        if is_histogram(raw):
                            return raw
                    elif 0 <= (exact := np.frombuffer(raw, "<f8")).min() <= exact.max() <= MAX_SECONDS:
                        return exact
                self.impossible.append(key)
        return None

    def seconds(self, key: str, at_most: float = MAX_SECONDS) -> float | None:
        return self._number(key, at_most)

    def count(self, *keys: str) -> int | None:
        for key in keys:
            if key in self._values:
                number = self._number(key, MAX_TOKENS, whole=True)
                return None if number is None else int(number)
        return None

    def _number(self, key: str, at_most: float, whole: bool = False) -> float | None:
        if (value := self._values.get(key)) is None:
            return None
        # Asking which kind of value it is costs more than all the rest, and is seldom needed.
        number = value.double_value or value.int_value or _from_other_kinds(value)
        if 0 <= number <= at_most and (not whole or number % 1 == 0):  # NaN fails too.
            return float(number) if number >= LEAST_NUMBER else 0.0
        self.impossible.append(key)
        return None


def _from_other_kinds(value: AnyValue) -> float:
    given = scalar(value)
    try:
        return -1.0 if given is None or isinstance(given, bool) else float(given)
    except ValueError:
        return -1.0

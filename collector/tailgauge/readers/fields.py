"""A span's numbers. An impossible one becomes unknown, and is noted."""

from collections.abc import Iterable

from tailgauge_agent.otlp.messages import AnyValue, KeyValue, scalar

MAX_SECONDS = 24 * 3600
_MAX_TOKENS = 10**8


class Fields:
    def __init__(self, attributes: Iterable[KeyValue]) -> None:
        self.impossible: list[str] = []
        self._values = {pair.key: pair.value for pair in attributes}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def any_key_starts_with(self, *prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in self._values)

    def text(self, *keys: str) -> str | None:
        for key in keys:
            value = scalar(self._values[key]) if key in self._values else None
            if value is not None and (text := str(value).strip()):
                return text
        return None

    def seconds(self, key: str, at_most: float = MAX_SECONDS) -> float | None:
        return self._number(key, at_most)

    def count(self, *keys: str) -> int | None:
        for key in keys:
            if key in self._values:
                number = self._number(key, _MAX_TOKENS, whole=True)
                return None if number is None else int(number)
        return None

    def _number(self, key: str, at_most: float, whole: bool = False) -> float | None:
        if (value := self._values.get(key)) is None:
            return None
        # Asking which kind of value it is costs more than all the rest, and is seldom needed.
        number = value.double_value or value.int_value or _from_other_kinds(value)
        if 0 <= number <= at_most and (not whole or number % 1 == 0):  # NaN fails too.
            return float(number) if number >= 1e-12 else 0.0  # Postgres refuses a `real` that underflows.
        self.impossible.append(key)
        return None


def _from_other_kinds(value: AnyValue) -> float:
    given = scalar(value)
    try:
        return -1.0 if given is None or isinstance(given, bool) else float(given)
    except ValueError:
        return -1.0

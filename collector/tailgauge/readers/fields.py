"""A span's numbers. An impossible one becomes unknown, and is noted."""

from collections.abc import Iterable

from tailgauge_agent.otlp.messages import KeyValue, scalar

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
        if key not in self._values:
            return None
        value = scalar(self._values[key])
        try:
            number = -1.0 if value is None or isinstance(value, bool) else float(value)
        except ValueError:
            number = -1.0
        if 0 <= number <= at_most and (not whole or number.is_integer()):  # NaN fails too.
            return round(number, 12)  # Postgres refuses a `real` that underflows.
        self.impossible.append(key)
        return None

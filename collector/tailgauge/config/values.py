"""Readers of single values. Each returns what the model holds, or raises `UnfitError`."""

import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import TypeVar

from tailgauge.config.mistakes import UnfitError, either, nearest
from tailgauge.config.table import Reader
from tailgauge.model.names import clean_name, clean_text

T = TypeVar("T")
Word = TypeVar("Word", bound=str)

_MAX_NUMBER = 10**9
_UNIT_SECONDS: dict[str, Decimal | int] = {
    "ms": Decimal("0.001"),
    "min": 60,
    "s": 1,
    "m": 60,
    "h": 3600,
    "d": 86400,
}
_AMOUNT = re.compile(rf"([0-9]{{1,12}}(?:\.[0-9]{{1,12}})?)\s*({'|'.join(_UNIT_SECONDS)})\s*")
_CREDENTIAL = re.compile(r"whsec_|hooks\.slack(-gov)?\.com|://[^/\s]*@", re.IGNORECASE)


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise UnfitError("must be true or false", "Write one of them, without quotes")
    return value


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UnfitError("must be text", "Write some, in quotes")
    if holds_credential(value):
        raise UnfitError("looks like a secret, and would be shown to others", "Take the secret out")
    return clean_text(" ".join(value.split()))


def name(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UnfitError("must be a name", "Write one, in quotes")
    if holds_credential(value) or re.search("https?://", value, re.IGNORECASE):
        raise UnfitError("looks like a secret or a URL", "Write a name here")
    return clean_name(value)


def holds_credential(written: str) -> bool:
    return bool(_CREDENTIAL.search(written))


def one_of(words: Iterable[Word]) -> Reader[Word]:
    return choice({str(word): word for word in words})


def choice(meanings: Mapping[str, T]) -> Reader[T]:
    def read(value: object) -> T:
        if isinstance(value, str) and value.strip() in meanings:
            return meanings[value.strip()]
        raise UnfitError("is not known", suggestion(value, meanings))

    return read


def suggestion(value: object, known: Collection[str]) -> str:
    meant = nearest(value, known)
    return f'Did you mean "{meant}"?' if meant else "Use " + either(f'"{word}"' for word in known)


def count(value: object) -> int:
    if type(value) is not int or not 1 <= value <= _MAX_NUMBER:
        raise UnfitError(f"must be a whole number from 1 to {_MAX_NUMBER:,}", "Write one, without quotes")
    return value


def number(example: float, above: float | None = None) -> Reader[float]:
    def read(value: object) -> float:
        amount = float(_exact(value, example))
        if amount < 0 or (above is not None and amount <= above):
            problem = "is negative" if above is None else f"must be above {above}"
            raise UnfitError(problem, f"Write a number such as {example}")
        return amount

    return read


def percent(
    example: float, *, low: float = 1, ends_included: bool = False, one_is_ratio: bool = True
) -> Reader[float]:
    """Reads a percentage from `low` to 100 as a ratio."""

    def read(value: object) -> float:
        amount = _exact(value, example)
        if 0 < amount < 1 or (amount == 1 and one_is_ratio):
            meant = f"{(amount * 100).normalize():f}" if low < amount * 100 < 100 else example
            raise UnfitError("looks like a ratio", f"Write a percentage, such as {meant}")
        if not (low <= amount <= 100 if ends_included else low < amount < 100):
            bounds = f"from {low} to 100" if ends_included else f"above {low} and below 100"
            raise UnfitError(f"must be {bounds}", f"Write a percentage, such as {example}")
        return float(amount / 100)

    return read


def duration(shortest: str, longest: str, example: str) -> Reader[float]:
    """Reads seconds."""

    def read(value: object) -> float:
        found = seconds(value)
        if found is None:
            is_bare = re.fullmatch(r"\s*[0-9.]+\s*", value) if isinstance(value, str) else _is_number(value)
            raise UnfitError(
                "has no unit" if is_bare else "is not a duration",
                f'Write a number with ms, s, m, h or d, in quotes, such as "{example}"',
            )
        if not (seconds(shortest) or 0) <= found <= (seconds(longest) or 0):
            raise UnfitError(f"must be from {shortest} to {longest}", f'Write one such as "{example}"')
        return found

    return read


def seconds(value: object) -> float | None:
    """Of a duration such as "450ms" or "1h30m"."""
    if not isinstance(value, str) or not re.fullmatch(rf"\s*(?:{_AMOUNT.pattern})+", value):
        return None
    return float(sum(Decimal(amount) * _UNIT_SECONDS[unit] for amount, unit in _AMOUNT.findall(value)))


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _exact(value: object, example: float) -> Decimal:
    """As it was written, so that scaling it adds no noise."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise UnfitError("must be a number", f"Write one such as {example}, with no quotes or unit")
    if not abs(value) <= _MAX_NUMBER:  # Nor is NaN.
        raise UnfitError("is out of range", f"Write a number such as {example}")
    return Decimal(repr(value))

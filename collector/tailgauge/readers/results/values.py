"""Figures and failures as other programs write them. Whatever is impossible is unknown."""

import re
from http import HTTPStatus
from typing import Any

from tailgauge.readers.fields import MAX_SECONDS
from tailgauge_agent import protocol

UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}

_MAX_TOKENS = 10**8
_CLIENT_LEFT = 499  # nginx's code, which AIPerf uses too.
_NUMERAL = re.compile(r"\d+(\.\d+)?([eE][-+]?\d+)?")
_PHRASES = {status.phrase.lower(): status.value for status in HTTPStatus}
# Only where it is named as one: a message may also hold a line number or a count of tokens.
_CODE = re.compile(r"(?:^|\b(?:error|http|status|code)\W{1,3})([45]\d\d)(?![\d.,]\d)\b", re.IGNORECASE)
_RATE_LIMITED = re.compile(r"rate.?limit|too.many.requests|throttled", re.IGNORECASE)
_TIMED_OUT = re.compile(r"time[d_ -]*out", re.IGNORECASE)
_CANCELLED = re.compile(r"cancell?(ed|ation)|^abort(ed)?$|client.(closed|disconnect)", re.IGNORECASE)


def inside(holder: object, *keys: str) -> Any:
    for key in keys:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def text(value: object) -> str | None:
    # JSON can hold half a surrogate pair, and protobuf cannot.
    return (value.strip().encode(errors="replace").decode() or None) if isinstance(value, str) else None


def number(value: object) -> float | None:
    if isinstance(value, str) and _NUMERAL.fullmatch(value):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 <= value < 1e30 else None  # NaN fails too.


def seconds(value: object, unit_seconds: float = 1.0) -> float | None:
    """A latency. The tools write 0 for one that they did not measure."""
    given = number(value)
    return given * unit_seconds if given and given * unit_seconds <= MAX_SECONDS else None


def gaps_seconds(values: object, unit_seconds: float = 1.0) -> list[float]:
    longest = MAX_SECONDS / unit_seconds
    gaps = (gap if type(gap) is float else number(gap) for gap in listed(values))  # There are millions.
    return [gap * unit_seconds for gap in gaps if gap is not None and 0 <= gap <= longest]


def count(value: object) -> int | None:
    given = number(value)
    return int(given) if given is not None and given % 1 == 0 and given <= _MAX_TOKENS else None


def status_in(words: str) -> int | None:
    found = _CODE.search(words)
    return int(found[1]) if found else _PHRASES.get(words.lower())


def failure(message: object = None, code: object = None) -> tuple[int | None, str]:
    """A failure's HTTP status and kind. Its message may quote a prompt, so none of that is kept."""
    # Of a traceback, only the last line says what happened.
    lines = (text(message) or "").splitlines() or [""]
    words = lines[-1] if lines[0].startswith("Traceback") else lines[0]
    status = count(code) or status_in(words)
    status = status if status and 400 <= status < 600 else None
    if status == _CLIENT_LEFT:
        return status, protocol.ABORTED
    if status:
        return status, str(status)
    if _RATE_LIMITED.search(words):
        return None, "rate_limited"
    if _TIMED_OUT.search(words):
        return None, "timeout"
    return None, protocol.ABORTED if _CANCELLED.search(words) else "failed"

"""How a request ended, from whichever of the status, success and error columns a table has."""

import re
from collections.abc import Mapping

from tailgauge.readers.results import values
from tailgauge.readers.results.table_numbers import AmbiguousError, is_blank
from tailgauge_agent.taps.calls import Call

_YES = frozenset({"true", "yes", "y", "t", "1", "1.0", "wahr", "vrai", "verdadero"})
_NO = frozenset({"false", "no", "n", "f", "0", "0.0", "falsch", "faux", "falso"})
_GOOD = re.compile(r"ok|success(ful)?|succeeded|completed?|finished|done|pass(ed)?|stop|length")
_BAD = re.compile(
    r"err|fail|time[d_ -]*out|limit|throttl|cancel|abort|refus|reject|disconnect|overload|unavail"
)
_CODE = re.compile(r"(?:http )?([1-5]\d\d)(?:[.,]0+| .*)?")


def set_outcome(call: Call, cells: Mapping[str, str]) -> None:
    """Any column that shows a failure makes it one."""
    code, error = None, cells.get("error", "").lower()
    failures = []
    # A blank error is a success, but a blank status says nothing.
    call.outcome_known = "error" in cells
    for role in ("code", "status", "success"):
        if is_blank(word := cells.get(role, "").lower()):
            continue
        call.outcome_known = True
        if status := _status(word):
            code = code or status
            failures += [word] * (status >= 400)
        elif role == "code" and word in _NO:  # Load testers write 0 where no reply came.
            failures.append(word)
        elif role == "success" and word in _YES | _NO:
            failures += [word] * (word in _NO)
        elif _BAD.search(word):
            failures.append(word)
        elif not _GOOD.fullmatch(word):
            raise OutcomeError(role)
    if not (is_blank(error) or error in _NO or _GOOD.fullmatch(error) or (_status(error) or 400) < 400):
        failures.append(error)
        code = code if code and code >= 400 else _status(error)
    call.http_status = code
    if failures:
        kinds = [values.failure(words, code if code and code >= 400 else None) for words in failures]
        call.http_status, call.error = next((kind for kind in kinds if kind != values.failure()), kinds[0])


def _status(word: str) -> int | None:
    return (
        int(parts[1])
        if (parts := _CODE.fullmatch(word))
        else values.status_in(word)
        if word != "ok"
        else None
    )


class OutcomeError(AmbiguousError):
    def __init__(self, role: str) -> None:
        super().__init__("may be a success or a failure; use an HTTP status, or ok, error or cancelled")
        self.role = role

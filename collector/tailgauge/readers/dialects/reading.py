"""What a request's span says, and the parts of that which senders have in common."""

import re
from typing import NamedTuple, TypeVar

from tailgauge.model.arrays import Floats
from tailgauge.model.distribution import Values
from tailgauge.model.requests import Measures, Outcome, Role, Vantage
from tailgauge.readers.fields import MAX_SECONDS, Fields
from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Span, Status

MODEL_KEYS = ("gen_ai.response.model", "gen_ai.request.model")
FINISH_KEY = "gen_ai.response.finish_reasons"

_ERROR_KEY = "error.type"
_STATUS_KEYS = ("http.response.status_code", "http.status_code")
OUTCOME_KEYS = (_ERROR_KEY, *_STATUS_KEYS, FINISH_KEY)
_RATE_LIMIT_ERROR = re.compile(r"^429$|rate_?limit", re.IGNORECASE)
_ABORT_ERROR = re.compile(rf"^(499|{protocol.ABORTED})$|cancell?ed", re.IGNORECASE)
_FAILED_STATUS = re.compile(r"[45]\d\d")
# A faster reply came in one piece, and its first token says nothing of its pace.
LEAST_TPOT_SECONDS = 5e-5


Seconds = TypeVar("Seconds", float, Floats)


class Reading(NamedTuple):
    measures: Measures
    outcome: Outcome
    model: str | None
    request_id: str | None
    vantage: Vantage = Vantage.ENGINE
    source: str | None = None
    role: Role | None = None
    gaps: Values | None = None


def duration_of(span: Span, fields: Fields) -> float | None:
    seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    if 0 <= seconds <= MAX_SECONDS:
        return seconds
    fields.impossible.append("start time")
    return None


def longest_phase(whole_seconds: float | None) -> float:
    """No phase outlasts its request."""
    return with_slack(whole_seconds) if whole_seconds else MAX_SECONDS


def with_slack(seconds: Seconds) -> Seconds:
    """For senders that mix two clocks."""
    return seconds * 1.05 + 0.05


def difference(whole: float | None, part: float | None) -> float | None:
    return None if whole is None or part is None or part > whole else whole - part


def tpot_of(decode_seconds: float | None, output_tokens: float | None) -> float | None:
    if not decode_seconds or not output_tokens or output_tokens <= 1:
        return None
    tpot_seconds = decode_seconds / (output_tokens - 1)
    return tpot_seconds if tpot_seconds >= LEAST_TPOT_SECONDS else None


def outcome_of(span: Span, fields: Fields, otherwise: Outcome = Outcome.FINISHED) -> Outcome:
    error, status = fields.text(_ERROR_KEY) or "", fields.text(*_STATUS_KEYS) or ""
    if error or status:
        if status == "429" or _RATE_LIMIT_ERROR.search(error):
            return Outcome.RATE_LIMITED
        if status == "499" or _ABORT_ERROR.search(error):
            return Outcome.ABORTED
        if error or _FAILED_STATUS.fullmatch(status):
            return Outcome.ERROR
    if span.status.code == Status.STATUS_CODE_ERROR:
        return Outcome.ERROR
    if reasons := fields.words(FINISH_KEY) if FINISH_KEY in fields else None:
        if reasons & {"error", "timeout"}:
            return Outcome.ERROR
        if reasons & {"abort", "cancelled"}:
            return Outcome.ABORTED
    return Outcome.OK if span.status.code == Status.STATUS_CODE_OK else otherwise

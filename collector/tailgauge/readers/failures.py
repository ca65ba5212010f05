"""Classifies the error of a failed span. Only its status and its class are kept, never its text."""

import re

from tailgauge.model.failures import ErrorClass, Failure
from tailgauge.model.requests import Outcome
from tailgauge.readers.dialects.reading import FINISH_KEY
from tailgauge.readers.fields import Fields
from tailgauge_agent.otlp.messages import Span

_MAX_TYPE_CHARACTERS = 200
_FAILED_STATUS = re.compile(r"[45]\d\d")
# Matched in this order against the error's type, in lower case and without punctuation.
_CLASS_PATTERNS = {
    ErrorClass.TIMEOUT: re.compile("timeout|timedout|deadline"),
    ErrorClass.CLIENT_ERROR: re.compile(
        "badrequest|invalid(request|argument|apikey)|validation|unprocessable|authenticat|unauthori[sz]ed"
        "|permission|forbidden|notfound|contextwindow|contextlength|contentpolicy|contentfilter"
        "|ratelimit|budgetexceeded|unsupportedparam"
    ),
    ErrorClass.CUT_OFF: re.compile("remoteprotocol|incomplete|chunkedencoding|readerror"),
    ErrorClass.CONNECTION_ERROR: re.compile("connect|econn|unreachable"),
    ErrorClass.SERVER_ERROR: re.compile("internal|server|unavailable|gateway|overload|engine|backend|memory"),
}
_CLASSES_BY_NAME = {error.value: error for error in ErrorClass}


def failure_code(span: Span, fields: Fields, outcome: Outcome) -> str | None:
    """Returns the `Failure.code` of a request that ended in an error, and None for any other."""
    if outcome is not Outcome.ERROR:
        return None
    error_type = (fields.text("error.type", "error_kind") or _exception_type(span))[:_MAX_TYPE_CHARACTERS]
    stated = (fields.text("http.response.status_code", "http.status_code") or "", error_type)
    status = next((int(text) for text in stated if _FAILED_STATUS.fullmatch(text)), None)
    error = _classify(error_type) or _class_of_finish_reason(fields)
    return Failure(status, error or (None if status else ErrorClass.UNKNOWN)).code


def _exception_type(span: Span) -> str:
    """OpenInference and Envoy name the error only in an event."""
    types = (Fields(event.attributes).text("exception.type") for event in span.events)
    return next(filter(None, types), "")


def _classify(error_type: str) -> ErrorClass | None:
    letters = re.sub("[^a-z]", "", error_type.lower())
    matching = (error for error, pattern in _CLASS_PATTERNS.items() if pattern.search(letters))
    return _CLASSES_BY_NAME.get(error_type) or next(matching, None)


def _class_of_finish_reason(fields: Fields) -> ErrorClass | None:
    reasons = fields.words(FINISH_KEY) | fields.words("finish_reason")
    if "timeout" in reasons:
        return ErrorClass.TIMEOUT
    return ErrorClass.SERVER_ERROR if "error" in reasons else None

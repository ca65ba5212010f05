"""Classifies the error of a failed span. Only its status and its class are kept, never its text."""

import re

from tailgauge.model.failures import Failure
from tailgauge.model.requests import Outcome
from tailgauge.readers.dialects.reading import FINISH_KEY
from tailgauge.readers.fields import Fields
from tailgauge_agent.error_classes import ErrorClass, classify_error
from tailgauge_agent.otlp.messages import Span

_FAILED_STATUS = re.compile(r"[45]\d\d")


def failure_code(span: Span, fields: Fields, outcome: Outcome) -> str | None:
    """Returns the `Failure.code` of a request that ended in an error, and None for any other."""
    if outcome is not Outcome.ERROR:
        return None
    error_type = fields.text("error.type", "error_kind") or _exception_type(span)
    stated = (fields.text("http.response.status_code", "http.status_code") or "", error_type)
    status = next((int(text) for text in stated if _FAILED_STATUS.fullmatch(text)), None)
    error = classify_error(error_type) or _class_of_finish_reason(fields)
    return Failure(status, error or (None if status else ErrorClass.UNKNOWN)).code


def _exception_type(span: Span) -> str:
    """OpenInference and Envoy name the error only in an event."""
    types = (Fields(event.attributes).text("exception.type") for event in span.events)
    return next(filter(None, types), "")


def _class_of_finish_reason(fields: Fields) -> ErrorClass | None:
    reasons = fields.words(FINISH_KEY) | fields.words("finish_reason")
    if "timeout" in reasons:
        return ErrorClass.TIMEOUT
    return ErrorClass.SERVER_ERROR if "error" in reasons else None

"""Sorts a sender's error types into fixed classes, so that its own words need never be kept."""

import re
from enum import StrEnum


class ErrorClass(StrEnum):
    """These are stored. A sender's own words never are, as they may quote a prompt."""

    UPSTREAM_UNREACHABLE = "upstream_unreachable"
    CONNECTION_ERROR = "connection_error"
    NO_REPLY = "no_reply"
    CUT_OFF = "cut_off"
    TIMEOUT = "timeout"
    STREAM_ERROR = "stream_error"
    UNREADABLE_REPLY = "unreadable_reply"
    SERVER_ERROR = "server_error"
    CLIENT_ERROR = "client_error"
    TAP_STOPPED = "tap_stopped"
    UNKNOWN = "unknown"


_MAX_TYPE_CHARACTERS = 200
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


def classify_error(error_type: str) -> ErrorClass | None:
    """Returns the class of a type such as "httpx.ReadTimeout", or None. A class's own name gives itself."""
    letters = re.sub("[^a-z]", "", error_type[:_MAX_TYPE_CHARACTERS].lower())
    matching = (error for error, pattern in _CLASS_PATTERNS.items() if pattern.search(letters))
    return _CLASSES_BY_NAME.get(error_type) or next(matching, None)

"""The headings of a CSV of requests: what each column holds, and in which unit."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# Without case, spaces and marks. Of two columns for one role, the earlier name here wins.
_NAMES = {
    "start": "starttime start startedat started starttimestamp requeststart requeststarttime sentat sent "
    "arrivaltime arrival arrivedat timestamp datetime createdat created ts time",
    "end": "endtime end endedat ended endtimestamp requestend requestendtime finishedat finished finishtime "
    "completedat",
    "date": "date day",
    "ttft": "ttft timetofirsttoken firsttokenlatency ttftlatency",
    "e2e": "e2e e2el e2elatency endtoend endtoendlatency requestlatency totallatency totaltime latency "
    "responsetime requestduration totalduration duration elapsed",
    "tpot": "tpot timeperoutputtoken meantpot avgtpot meanitl avgitl itlmean itlavg",
    "itl": "itl intertokenlatency tbt timebetweentokens",
    "prompt_tokens": "prompttokens inputtokens contexttokens promptlen inputlen promptlength inputlength isl "
    "inputsequencelength tokensin numinputtokens numprompttokens numberinputtokens requesttokens",
    "output_tokens": "outputtokens completiontokens generatedtokens outputlen outputlength osl tokensout "
    "outputsequencelength numoutputtokens numberoutputtokens responsetokens",
    "cached_tokens": "cachedtokens cachereadtokens",
    "code": "httpstatus httpstatuscode statuscode httpcode responsecode",
    "status": "status outcome result",
    "success": "success successful succeeded ok",
    "error": "errorcode errortype error errormessage errormsg iserror failed",
    "model": "model modelname modelid",
    "tenant": "tenant tenantid tenantname customer customerid",
    "deployment": "deployment deploymentname service servicename",
    "request_id": "requestid reqid xrequestid responseid id",
}
_ROLES = {name: (role, rank) for role, names in _NAMES.items() for rank, name in enumerate(names.split())}
_SPELLINGS = {
    "ns": "ns nsec nanos nanosecond nanoseconds",
    "us": "us µs μs usec micros microsecond microseconds",
    "ms": "ms msec msecs millis millisecond milliseconds",
    "s": "s sec secs second seconds",
    "min": "min mins minute minutes",
}
UNITS = {word: unit for unit, words in _SPELLINGS.items() for word in words.split()}
LATENCIES = ("ttft", "e2e", "tpot", "itl")
TOKENS = ("prompt_tokens", "output_tokens", "cached_tokens")

_WORD = re.compile(r"[^\W_]+")
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z])")
_PER_TOKEN = re.compile(r"(/|[ _]per[ _])tok(en)?\b", re.IGNORECASE)
_FILLERS = frozenset({"in", "unix", "epoch", "utc"})
_STATISTIC = re.compile(r"(?<![a-z\d])(p(50|90|95|99)|median|percentiles?)(?![a-z\d])", re.IGNORECASE)
_LONGEST_HEADING = 100


class Column(NamedTuple):
    position: int
    heading: str
    unit: str | None
    is_utc: bool


def columns_of(headings: Sequence[str]) -> dict[str, list[Column]]:
    """By role, with the best name first."""
    ranked = []
    for position, heading in enumerate(headings):
        words = _WORD.findall(_CAMEL.sub(" ", _PER_TOKEN.sub("", heading[:_LONGEST_HEADING])).lower())
        # In a heading, "min" is the least more often than minutes.
        unit = next((UNITS[word] for word in words[1:] if UNITS.get(word, "min") != "min"), None)
        bare = [word for word in words if word not in _FILLERS and UNITS.get(word, "") != unit]
        if found := _ROLES.get("".join(words)) or _ROLES.get("".join(bare)):
            ranked.append((*found, Column(position, heading, unit, "utc" in words)))
    columns: dict[str, list[Column]] = {}
    for role, _, column in sorted(ranked):
        columns.setdefault(role, []).append(column)
    return columns


def is_of_requests(headings: Sequence[str]) -> bool:
    roles = columns_of(headings).keys()
    return bool(roles & {*LATENCIES, *TOKENS}) or {"start", "end"} <= roles


def is_of_statistics(headings: Sequence[str]) -> bool:
    """A run a row. A table of requests may have percentiles too, but beside a plain TTFT or TPOT."""
    named = sum(bool(_STATISTIC.search(heading)) for heading in headings)
    return named > 1 and not columns_of(headings).keys() & {"ttft", "tpot"}

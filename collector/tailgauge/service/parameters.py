"""Query parameters that several routes take."""

from typing import Annotated

from fastapi import Depends, Query
from pydantic import AfterValidator

from tailgauge.model.names import clean_name
from tailgauge.model.times import PLAUSIBLE, Range, parse_rfc3339, to_unix_us
from tailgauge_agent.errors import TailgaugeError

Name = Annotated[str, AfterValidator(clean_name)]


def _time_range(
    start: Annotated[
        str | None, Query(alias="from", description="RFC 3339. Default: the first data.")
    ] = None,
    end: Annotated[
        str | None, Query(alias="to", description="RFC 3339, not included. Default: no limit.")
    ] = None,
) -> Range:
    if start and end and parse_rfc3339(start, "from") > parse_rfc3339(end, "to"):
        raise TailgaugeError("'from' is later than 'to'")
    return Range(time_given(start, "from") or PLAUSIBLE.start_us, time_given(end, "to") or PLAUSIBLE.end_us)


def time_given(text: str | None, name: str) -> int | None:
    if not text:
        return None
    return min(max(to_unix_us(parse_rfc3339(text, name)), PLAUSIBLE.start_us), PLAUSIBLE.end_us)


TimeRange = Annotated[Range, Depends(_time_range)]

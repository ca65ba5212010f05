"""How much an uploaded file may hold. The collector reads it whole, in the process that takes spans."""

from collections.abc import Iterator

from tailgauge.model.skips import Skip
from tailgauge.readers.payloads import Payload
from tailgauge_agent.errors import BadPayloadError, TooLargeError
from tailgauge_agent.otlp.bodies import GZIP_MAGIC
from tailgauge_agent.otlp.messages import Export, count_spans

MAX_UPLOADED_VALUES = 10_000_000
MAX_UPLOADED_SPANS = 500_000
MAX_UNREADABLE_RECORDS = 20_000

_NO_SEPARATORS = bytes(byte for byte in range(256) if byte not in b",;\t\n\r[{")


def check_upload(name: str, content: bytes) -> None:
    """`content` is unpacked. Whatever its format, each value follows a separator."""
    if content.startswith(GZIP_MAGIC):  # It would escape the limit on size.
        raise BadPayloadError(f"{name} is compressed twice; the limit is once")
    if len(content.translate(None, _NO_SEPARATORS)) > MAX_UPLOADED_VALUES:
        raise _over(name, MAX_UPLOADED_VALUES, "values")


def check_rows(name: str, rows: int) -> None:
    """A table gives its first span only once all its rows are read."""
    if rows > MAX_UPLOADED_SPANS:
        raise _over(name, MAX_UPLOADED_SPANS, "rows")


def within_limits(name: str, payloads: Iterator[Payload]) -> Iterator[Payload]:
    spans = unreadable = 0
    for payload in payloads:
        if isinstance(payload, Skip) and payload.faulty:
            if (unreadable := unreadable + 1) > MAX_UNREADABLE_RECORDS:
                raise _over(name, MAX_UNREADABLE_RECORDS, f"unreadable records (as {payload.subject})")
        elif (spans := spans + max(_spans_in(payload), 1)) > MAX_UPLOADED_SPANS:
            raise _over(name, MAX_UPLOADED_SPANS, "spans or records")
        yield payload


def _spans_in(payload: Payload) -> int:
    return count_spans(payload) if isinstance(payload, Export) else 0


def _over(name: str, most: int, what: str) -> TooLargeError:
    return TooLargeError(f"{name} is over the limit of {most:,} {what}; `tailgauge compare` has no limit")

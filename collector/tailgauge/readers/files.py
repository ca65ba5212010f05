"""Files to payloads. The format is told from the content, and a damaged line costs only that line."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tailgauge.model.skips import Skip
from tailgauge.readers.json_values import UNFINISHED, read_json
from tailgauge.readers.payloads import BAD_LINE, SUMMARY_ONLY, Notice, Payload
from tailgauge.readers.results.runs import CUT_OFF, WARM_UP, Origin
from tailgauge.readers.results.table import read_table
from tailgauge.readers.results.table_rows import HEAD_LINES, find_header
from tailgauge.readers.smi import TITLE_LINES, begins_log, read_log
from tailgauge.readers.smi_times import LogFacts
from tailgauge.readers.uploads import check_rows, check_upload, within_limits
from tailgauge_agent.errors import BadPayloadError, TailgaugeError, TooLargeError
from tailgauge_agent.otlp.bodies import GZIP_MAGIC
from tailgauge_agent.otlp.from_protobuf import export_from_protobuf
from tailgauge_agent.otlp.messages import count_spans

_EXPECTED = (
    "expected OTLP traces (JSON or protobuf), the agent's samples, an nvidia-smi log with its header, "
    "results of vllm bench serve, GuideLLM, AIPerf, llmperf or certify, "
    "or a CSV of requests with headings such as start_time, ttft_ms, e2e_ms and output_tokens"
)
_OTHER_ARCHIVES = {b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}
_JSON_START = re.compile(r"\{|\[\s*([\[{]|$)")
_HEAD_BYTES = 4096


_NO_FACTS = LogFacts()


def read_file(path: Path, facts: LogFacts = _NO_FACTS) -> Iterator[Payload]:
    """Everything in the file, in order. Raises if there is nothing in it that we know."""
    try:
        with path.open("rb") as file:
            modified = datetime.fromtimestamp(int(path.stat().st_mtime), UTC)
            origin = Origin(str(path), facts, modified)
            yield from _unless_empty(_payloads(file, origin), origin)
    except OSError as error:
        raise TailgaugeError(f"cannot read {path}: {error.strerror or error}") from None


def read_content(name: str, content: bytes, modified: datetime) -> Iterator[Payload]:
    """The same for a file that was uploaded, and so has limits."""
    check_upload(name, content)
    origin = Origin(name, _NO_FACTS, modified, is_upload=True)
    payloads = _payloads(io.BufferedReader(io.BytesIO(content)), origin)
    return _unless_empty(within_limits(name, payloads), origin)


def _unless_empty(payloads: Iterator[Payload], origin: Origin) -> Iterator[Payload]:
    held: list[Skip | Notice] | None = []
    for payload in payloads:
        if held is not None and isinstance(payload, Skip | Notice):
            held.append(payload)
        else:
            yield from [*(held or ()), payload]
            held = None
    if held is not None:
        raise TailgaugeError(f"nothing to read: {_why_nothing(held, origin.name)}")


def _why_nothing(held: list[Skip | Notice], path: str) -> str:
    first = next((one for one in held if isinstance(one, Skip)), None)
    if first is None:
        return f"{path} is empty"
    if first.reason in (WARM_UP, CUT_OFF):
        return f"{path} has only requests of a warm-up, or that the end of the run cut off"
    is_unknown = first.reason != SUMMARY_ONLY and not first.subject.endswith(UNFINISHED)
    return f"{first.subject}; {_EXPECTED}" if is_unknown else first.subject


def _payloads(file: io.BufferedReader, origin: Origin) -> Iterator[Payload]:
    name = origin.name
    unzipped = _Gunzip(file) if file.peek(2).startswith(GZIP_MAGIC) else None
    stream: io.BufferedReader[Any] = io.BufferedReader(unzipped) if unzipped else file
    head = stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    for magic, kind in _OTHER_ARCHIVES.items():
        if magic in (head[: len(magic)], head[4 : 4 + len(magic)]):  # It may follow a length.
            mend = "save a workbook as CSV, or unpack it" if kind == "zip" else "unpack it or use gzip"
            raise TailgaugeError(f"{name} is compressed with {kind}; {mend}")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's > writes this.
        yield from _from_text(stream, "utf-16", origin, unzipped)
    elif head[:1] < b"\x04" and head[4:5] == b"\n":
        yield from _from_length_prefixed(stream, name, origin.is_upload)
    elif head.startswith(b"\n") and re.search(rb"[\x00-\x08\x10-\x19]", head):  # Field 1, then binary.
        yield _from_protobuf(stream.read(), name, origin.is_upload)
    else:
        yield from _from_text(stream, "utf-8-sig", origin, unzipped)
    if unzipped and unzipped.damage:
        yield Skip(BAD_LINE, f"{name}: the gzip stream is damaged or cut short ({unzipped.damage})")


class _Gunzip(io.RawIOBase):
    """Ends at any damage instead of raising, so that what came before it is kept."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.damage: Exception | None = None
        self._file = gzip.GzipFile(fileobj=file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.damage else self._file.readinto1(buffer)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.damage = error
            return 0


def _from_length_prefixed(stream: io.BufferedReader, name: str, limited: bool) -> Iterator[Payload]:
    number = 0
    while prefix := stream.read(4):
        number += 1
        body = stream.read(size := int.from_bytes(prefix))
        if len(prefix) < 4 or len(body) < size:
            yield Skip(BAD_LINE, f"{name} record {number}: it is cut short")
        else:
            yield _from_protobuf(body, f"{name} record {number}", limited)


def _from_protobuf(body: bytes, where: str, limited: bool) -> Payload:
    try:
        export = export_from_protobuf(body, limited)
    except TooLargeError as error:
        raise TooLargeError(f"{where}: {error}") from None
    except BadPayloadError as error:
        return Skip(BAD_LINE, f"{where}: {error}")
    return export if count_spans(export) else Skip(BAD_LINE, f"{where}: it holds no spans")


def _from_text(
    stream: io.BufferedReader, encoding: str, origin: Origin, unzipped: _Gunzip | None
) -> Iterator[Payload]:
    with io.TextIOWrapper(stream, encoding, errors="replace") as text:
        head = list(islice(text, HEAD_LINES))
        # Tabs stay, as they may stand for empty cells.
        lines = enumerate((line.strip(" \r\n\ufeff\x1a") for line in chain(head, text)), 1)
        filled = (entry for entry in lines if entry[1].strip())
        top = [line for one in head if (line := one.strip(" \r\n\t\ufeff\x1a"))][:TITLE_LINES]
        is_json = any(_JSON_START.match(line) for line in top[:2])
        if not is_json and any(map(begins_log, top)):
            yield from read_log(filled, origin.name, origin.facts, origin.modified)
        elif not is_json and (header := find_header(head)):
            whole = [line.replace("\x1a", "").lstrip("\ufeff") for line in chain(head, text)]
            if unzipped and unzipped.damage and not whole[-1].endswith("\n"):
                whole.pop()  # It may end in the middle of a number.
            if origin.is_upload:
                check_rows(origin.name, len(whole) - 1)
            yield from read_table(whole, header, origin)
        else:
            yield from read_json(filled, origin)

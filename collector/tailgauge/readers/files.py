"""Files to payloads. The format is told from the content, and a damaged line costs only that line."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tailgauge.model.skips import Skip
from tailgauge.readers.batches import checked_batch
from tailgauge.readers.payloads import BAD_LINE, Batch, Payload
from tailgauge.readers.smi import TITLE_LINES, Line, begins_log, read_log
from tailgauge.readers.smi_times import LogFacts
from tailgauge_agent.errors import BadPayloadError, TailgaugeError
from tailgauge_agent.otlp.bodies import GZIP_MAGIC, parse_json
from tailgauge_agent.otlp.from_json import export_from_json
from tailgauge_agent.otlp.from_protobuf import export_from_protobuf
from tailgauge_agent.otlp.messages import count_spans

OTHER_SIGNAL = "line of OTLP metrics or logs"

_EXPECTED = (
    "expected OTLP traces (JSON or protobuf), the agent's samples, or an nvidia-smi log with its header"
)
_OTHER_ARCHIVES = {b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}
_BETWEEN_VALUES = re.compile(r"[\s\ufeff\x1a]*")
_HEAD_BYTES = 4096
_TOO_MUCH = "it is nested too deeply, or has a number that is too long"


_NO_FACTS = LogFacts()

LogReader = Callable[[Iterable[Line], str], Iterator[Payload]]


def read_file(path: Path, facts: LogFacts = _NO_FACTS) -> Iterator[Payload]:
    """Everything in the file, in order. Raises if there is nothing in it that we know."""
    held: list[Payload] | None = []
    try:
        with path.open("rb") as file:
            modified = datetime.fromtimestamp(int(path.stat().st_mtime), UTC)
            for payload in _payloads(file, str(path), partial(read_log, facts=facts, modified=modified)):
                if held is not None and isinstance(payload, Skip):
                    held.append(payload)
                else:
                    yield from [*(held or ()), payload]
                    held = None
    except OSError as error:
        raise TailgaugeError(f"cannot read {path}: {error.strerror or error}") from None
    if held is not None:
        first = held[0] if held else None
        detail = f"{first.subject}; {_EXPECTED}" if isinstance(first, Skip) else f"{path} is empty"
        raise TailgaugeError(f"nothing to read: {detail}")


def _payloads(file: io.BufferedReader, name: str, as_log: LogReader) -> Iterator[Payload]:
    unzipped = _Gunzip(file) if file.peek(2).startswith(GZIP_MAGIC) else None
    stream: io.BufferedReader[Any] = io.BufferedReader(unzipped) if unzipped else file
    head = stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    for magic, kind in _OTHER_ARCHIVES.items():
        if magic in (head[: len(magic)], head[4 : 4 + len(magic)]):  # It may follow a length.
            raise TailgaugeError(f"{name} is compressed with {kind}; unpack it or use gzip")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's > writes this.
        yield from _from_text(stream, "utf-16", name, as_log)
    elif head[:1] < b"\x04" and head[4:5] == b"\n":
        yield from _from_length_prefixed(stream, name)
    elif head.startswith(b"\n") and re.search(rb"[\x00-\x08\x10-\x19]", head):  # Field 1, then binary.
        yield _from_protobuf(stream.read(), name)
    else:
        yield from _from_text(stream, "utf-8-sig", name, as_log)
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


def _from_length_prefixed(stream: io.BufferedReader, name: str) -> Iterator[Payload]:
    number = 0
    while prefix := stream.read(4):
        number += 1
        body = stream.read(size := int.from_bytes(prefix))
        if len(prefix) < 4 or len(body) < size:
            yield Skip(BAD_LINE, f"{name} record {number}: it is cut short")
        else:
            yield _from_protobuf(body, f"{name} record {number}")


def _from_protobuf(body: bytes, where: str) -> Payload:
    try:
        export = export_from_protobuf(body)
    except BadPayloadError as error:
        return Skip(BAD_LINE, f"{where}: {error}")
    return export if count_spans(export) else Skip(BAD_LINE, f"{where}: it holds no spans")


def _from_text(stream: io.BufferedReader, encoding: str, name: str, as_log: LogReader) -> Iterator[Payload]:
    with io.TextIOWrapper(stream, encoding, errors="replace") as text:
        # Tabs stay, as they may stand for empty cells.
        lines = enumerate((line.strip(" \r\n\ufeff\x1a") for line in text), 1)
        filled = (entry for entry in lines if entry[1].strip())
        head = list(islice(filled, TITLE_LINES))
        is_log = any(begins_log(line) for _, line in head) and not (head[0][1].startswith(("{", "[")))
        yield from (as_log if is_log else _from_json_lines)(chain(head, filled), name)


def _from_json_lines(lines: Iterable[Line], name: str) -> Iterator[Payload]:
    filled = ((number, line.strip()) for number, line in lines)
    head = list(islice(filled, 2))
    # A first line that was cut short can look indented too, but then the next is a whole object.
    if head and head[0][1].endswith(("{", "[", ",")) and not _stands_alone(head):
        yield from _from_indented([*head, *filled], name)
        return
    for number, line in chain(head, filled):
        where = f"{name} line {number}"
        try:
            yield from _from_document(parse_json(line), where)
        except BadPayloadError as error:
            yield Skip(BAD_LINE, f"{where}: {error}")


def _stands_alone(head: list[tuple[int, str]]) -> bool:
    first, second = head[0][1], head[-1][1]
    return not first.startswith("[") and second.startswith("{") and second.endswith("}")


def _from_indented(lines: list[tuple[int, str]], name: str) -> Iterator[Payload]:
    """JSON values that follow one another. There is no telling where the one after a broken one begins."""
    text, position, decoder = "\n".join(line for _, line in lines), 0, json.JSONDecoder()
    while position < len(text):
        try:
            document, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            number, reason = lines[getattr(error, "lineno", 1) - 1][0], getattr(error, "msg", _TOO_MUCH)
            yield Skip(BAD_LINE, f"{name} from line {number} on: not valid JSON: {reason}")
            return
        yield from _from_document(document, name)
        position = match.end() if (match := _BETWEEN_VALUES.match(text, position)) else position


def _from_document(document: object, where: str) -> Iterator[Payload]:
    for item in document if isinstance(document, list) else [document]:
        try:
            yield _from_object(item, where)
        except BadPayloadError as error:
            yield Skip(BAD_LINE, f"{where}: {error}")


def _from_object(item: object, where: str) -> Payload:
    keys = set(item) if isinstance(item, dict) else set()
    if "resourceSpans" in keys:
        return export_from_json(item)
    if "series" in keys:
        return Batch(checked_batch(item))
    if keys & {"resourceMetrics", "resourceLogs"}:
        return Skip(OTHER_SIGNAL, f"{where}: it holds metrics or logs", faulty=False)
    raise BadPayloadError("it is not a JSON object with 'resourceSpans' or 'series'")

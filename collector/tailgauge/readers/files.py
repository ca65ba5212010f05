"""Reads any supported file into payloads: spans, sample batches, skipped records and warnings.

This is the entry point for `analyze`, `import`, `compare` and uploads. It recognizes the format by the
content, never by the file's name, and hands the file to that format's reader. A damaged line or record is
skipped, and the rest of the file is still read.
"""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from tailgauge.model.telemetry.skips import Skip
from tailgauge.readers.benchmarks.nccl_tests import is_nccl_line, read_nccl_text
from tailgauge.readers.benchmarks.runs import CUT_OFF, WARM_UP
from tailgauge.readers.input_file import FileOptions, InputFile, NumberedLine
from tailgauge.readers.json_files import JSON_CUT_OFF, OTHER_SIGNAL, read_json
from tailgauge.readers.nvidia_smi.reader import (
    SMI_HEADER_SEARCH_LINES,
    is_smi_log_start,
    read_smi_log,
)
from tailgauge.readers.other_formats import (
    OTHER_FORMAT,
    describe_binary_format,
    describe_text_format,
    describe_unknown_format,
)
from tailgauge.readers.payloads import BAD_LINE, SUMMARY_ONLY, FilePayload, Payload, ReaderWarning
from tailgauge.readers.prometheus.saved_replies import convert_saved_replies
from tailgauge.readers.request_tables.layout import CSV_HEADER_SEARCH_LINES, find_header
from tailgauge.readers.request_tables.reader import read_request_csv
from tailgauge.readers.run_registry import COPY_OF_RUN, RunRegistry
from tailgauge.readers.upload_limits import check_row_count, check_upload, enforce_upload_limits
from tailgauge_agent.shared.errors import BadPayloadError, TailgaugeError, TooLargeError
from tailgauge_agent.shared.otlp.messages import count_spans
from tailgauge_agent.shared.otlp.protobuf_decoder import decode_protobuf_export
from tailgauge_agent.shared.text import is_gzip, open_text

_EXPECTED_FORMATS = (
    "expected OTLP traces (also from Tempo or Jaeger), the agent's samples, a reply of Prometheus's query"
    " API, a log of nvidia-smi or dcgmi with its header, results of vLLM, SGLang, GuideLLM, AIPerf,"
    " GenAI-Perf, llmperf, nccl-tests or certify,"
    " or a table of requests with headings such as start_time, ttft_ms, e2e_ms and output_tokens"
)
_HEAD_LINES = 300  # How many lines are looked at to tell text formats apart. A launcher can print many first.
_HEAD_BYTES = 4096  # How much of a file is looked at to tell binary formats from text.
# The OpenTelemetry Collector's file exporter writes a big-endian length before each protobuf export.
_LENGTH_PREFIX_BYTES = 4
# An export starts with the tag of its first field. That byte is also a line break, so it proves little alone.
_EXPORT_TAG = b"\n"
_BINARY_BYTE = re.compile(rb"[\x00-\x08\x10-\x19]")
_JSON_START = re.compile(r"""\{\s*(["'}]|\w+\s*:|$)|\[\s*([{"]|\[(?!\w+\]\])|[-\d.,\s]*\]?$)""")
_TERMINAL_COLOR = re.compile(r"\x1b\[[\d;]*m")
_NO_OPTIONS = FileOptions()

PayloadT = TypeVar("PayloadT", bound=FilePayload)


def read_files(paths: Sequence[Path], options: FileOptions = _NO_OPTIONS) -> Iterator[Payload]:
    """Yields everything in the files. Their runs stay apart, and a copy of one gives duplicates."""
    registry = RunRegistry()
    payloads = chain.from_iterable(read_unconverted_file(path, options, registry, paths) for path in paths)
    return convert_saved_replies(payloads, options.deployment, stands_alone=True)


def read_file(path: Path, options: FileOptions = _NO_OPTIONS) -> Iterator[Payload]:
    """Yields everything in the file, in order. Raises TailgaugeError if nothing in it can be used."""
    payloads = read_unconverted_file(path, options, RunRegistry(), ())
    return convert_saved_replies(payloads, options.deployment)


def read_unconverted_file(
    path: Path, options: FileOptions, registry: RunRegistry, all_paths: Sequence[Path]
) -> Iterator[FilePayload]:
    """Like `read_file` for one of a command's files, whose `SavedReply`s are to be converted together."""
    try:
        with path.open("rb") as file:
            modified = datetime.fromtimestamp(int(path.stat().st_mtime), UTC)
            input_file = InputFile(str(path), options, modified, registry=registry)
            input_file.folder = _find_distinct_folder(path, all_paths)
            yield from _require_data(_read_payloads(file, input_file), input_file.name)
    except OSError as error:
        raise TailgaugeError(f"cannot read {path}: {error.strerror or error}") from None


def read_upload(name: str, content: bytes, modified: datetime, registry: RunRegistry) -> Iterator[Payload]:
    """Reads a file that was uploaded to the collector, as `read_file` does but within the upload limits."""
    check_upload(name, content)
    input_file = InputFile(name, _NO_OPTIONS, modified, is_upload=True, registry=registry)
    payloads = convert_saved_replies(_read_payloads(io.BufferedReader(io.BytesIO(content)), input_file), None)
    return _require_data(enforce_upload_limits(name, payloads, registry), name)


def _find_distinct_folder(path: Path, all_paths: Sequence[Path]) -> str:
    """Returns the part of a file's folder that tells it from the other files of its name, or ""."""
    folders = {other.parent.resolve() for other in all_paths if other.name == path.name}
    if len(folders) < 2:
        return ""
    return "/".join(path.parent.resolve().relative_to(os.path.commonpath(folders)).parts)


def _require_data(payloads: Iterator[PayloadT], file_name: str) -> Iterator[PayloadT | Skip | ReaderWarning]:
    """Passes the payloads on, but raises instead if they are only skips and warnings.

    Nothing is yielded before the first spans or samples, so taking one payload shows that the file is usable.
    """
    leading_problems: list[Skip | ReaderWarning] = []
    for payload in payloads:
        is_copy = isinstance(payload, Skip) and payload.reason == COPY_OF_RUN
        if is_copy or not isinstance(payload, Skip | ReaderWarning):
            yield from leading_problems
            yield payload
            yield from payloads
            return
        leading_problems.append(payload)
    raise TailgaugeError(f"nothing to read: {_explain_missing_data(leading_problems, file_name)}")


def _explain_missing_data(problems: list[Skip | ReaderWarning], file_name: str) -> str:
    first_skip = next((problem for problem in problems if isinstance(problem, Skip)), None)
    if first_skip is None:
        return f"{file_name} is empty"
    if first_skip.reason in (WARM_UP, CUT_OFF):
        return f"{file_name} has only requests of a warm-up, or that the end of the run cut off"
    if first_skip.reason in (SUMMARY_ONLY, OTHER_FORMAT, OTHER_SIGNAL) or first_skip.subject.endswith(
        JSON_CUT_OFF
    ):
        return first_skip.subject  # The format is not the problem, so listing the formats would not help.
    return f"{first_skip.subject}; {_EXPECTED_FORMATS}"


class _TolerantGzipReader(io.RawIOBase):
    """Decompresses a gzip file. At any damage it ends instead of raising, to keep the data before."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.damage: Exception | None = None  # The error that ended the stream early, if one did.
        self._file = gzip.GzipFile(fileobj=file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.damage:
            return 0
        try:
            return self._file.readinto1(buffer)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.damage = error
            return 0


def _read_payloads(file: io.BufferedReader, input_file: InputFile) -> Iterator[FilePayload]:
    """Decompresses the file if need be, and reads it as protobuf or as text."""
    gzip_reader = _TolerantGzipReader(file) if is_gzip(file.peek()) else None
    stream: io.BufferedReader[Any] = io.BufferedReader(gzip_reader) if gzip_reader else file
    head = stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    if description := describe_binary_format(head):
        raise TailgaugeError(f"{input_file.name} {description}")

    if _is_length_prefixed_protobuf(head):
        yield from _read_length_prefixed_protobuf(stream, input_file)
    elif head.startswith(_EXPORT_TAG) and _BINARY_BYTE.search(head):
        yield _decode_export(stream.read(), input_file.name, input_file.is_upload)
    else:
        yield from _read_text(stream, input_file, gzip_reader)

    if gzip_reader and gzip_reader.damage:
        problem = f"the gzip stream is damaged or cut short ({gzip_reader.damage})"
        yield Skip(BAD_LINE, f"{input_file.name}: {problem}")


def _is_length_prefixed_protobuf(head: bytes) -> bool:
    """Whether the file starts with a length below 64 MiB, and then as an export does."""
    return head[:1] < b"\x04" and head.startswith(_EXPORT_TAG, _LENGTH_PREFIX_BYTES)


def _read_length_prefixed_protobuf(stream: io.BufferedReader, input_file: InputFile) -> Iterator[Payload]:
    record_number = 0
    while prefix := stream.read(_LENGTH_PREFIX_BYTES):
        record_number += 1
        location = f"{input_file.name} record {record_number}"
        size_bytes = int.from_bytes(prefix)
        body = stream.read(size_bytes)
        if len(prefix) < _LENGTH_PREFIX_BYTES or len(body) < size_bytes:
            yield Skip(BAD_LINE, f"{location}: it is cut short")
        else:
            yield _decode_export(body, location, input_file.is_upload)


def _decode_export(body: bytes, location: str, is_upload: bool) -> Payload:
    """Returns the export in a protobuf body, or a `Skip` if the body is damaged or has no spans."""
    try:
        export = decode_protobuf_export(body, is_upload)
    except TooLargeError as error:
        raise TooLargeError(f"{location}: {error}") from None
    except BadPayloadError as error:
        return Skip(BAD_LINE, f"{location}: {error}")
    return export if count_spans(export) else Skip(BAD_LINE, f"{location}: it holds no spans")


def _read_text(
    stream: io.BufferedReader, input_file: InputFile, gzip_reader: _TolerantGzipReader | None
) -> Iterator[FilePayload]:
    """Reads JSON, a GPU log, nccl-tests output or a table of requests, whichever the first lines show."""
    with open_text(stream, errors="replace") as text:
        remaining_lines = map(_remove_file_marks, text)
        head = list(islice(remaining_lines, _HEAD_LINES))
        all_lines = chain(head, remaining_lines)
        first_lines = [line.strip(" \t\n") for line in head if line.strip(" \t\n")]

        if not first_lines or _looks_like_json(first_lines):
            yield from read_json(_number_lines(all_lines), input_file)
        elif any(map(is_nccl_line, first_lines)):
            yield from read_nccl_text(all_lines, input_file)
        elif any(map(is_smi_log_start, first_lines[:SMI_HEADER_SEARCH_LINES])):
            yield from read_smi_log(_number_lines(all_lines), input_file)
        elif description := describe_text_format(first_lines):
            raise TailgaugeError(f"{input_file.name} {description}")
        elif header := find_header(head[:CSV_HEADER_SEARCH_LINES], input_file.options.columns):
            csv_lines = list(all_lines)
            if gzip_reader and gzip_reader.damage and not csv_lines[-1].endswith("\n"):
                csv_lines.pop()  # It may end in the middle of a number.
            if input_file.is_upload:
                check_row_count(input_file.name, len(csv_lines) - 1)
            yield from read_request_csv(csv_lines, header, input_file)
        else:
            raise TailgaugeError(
                f"{input_file.name} {describe_unknown_format(first_lines)}; {_EXPECTED_FORMATS}"
            )


def _looks_like_json(first_lines: Sequence[str]) -> bool:
    """Whether a file starts as JSON does, or has mostly lines that do, after a program's other output."""
    if _JSON_START.match(first_lines[0]):
        return True
    # The first line may be the tail of one that was cut.
    are_objects = [line.startswith(('{"', '[{"')) for line in first_lines]
    return any(are_objects[:2]) or 2 * sum(are_objects) > len(are_objects)


def _remove_file_marks(line: str) -> str:
    """Removes a terminal's colors, and the Ctrl-Z or byte-order mark that joining files on Windows leaves."""
    line = line.replace("\x1a", "")
    if "\x1b" in line:
        line = _TERMINAL_COLOR.sub("", line)
    if "\ufeff" not in line:
        return line
    line_break = "\n" if line.endswith("\n") else ""
    return line.strip(" \n\ufeff") + line_break  # Within a line, the same character may be part of a name.


def _number_lines(lines: Iterator[str]) -> Iterator[NumberedLine]:
    """Yields the lines that are not blank. Tabs at either end stay, as they may stand for empty cells."""
    for line_number, line in enumerate(lines, 1):
        if line and not line.isspace():
            yield line_number, line.strip(" \n")

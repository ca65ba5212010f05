"""Reads a JSON file of traces, sample batches, replies of Prometheus, benchmark results or requests.

The file may have one value on each line, or indented values that follow one another. Any value may be an
array of objects. Each object is recognized by its keys, so one file can mix several kinds.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from tailgauge.model.telemetry.skips import Skip
from tailgauge.readers.benchmarks.reader import BenchmarkReader
from tailgauge.readers.input_file import InputFile, NumberedLine
from tailgauge.readers.other_formats import OTHER_FORMAT, describe_json_format
from tailgauge.readers.payloads import BAD_LINE, FilePayload, SampleBatchPayload, SavedReply
from tailgauge.readers.prometheus.replies import is_reply, read_reply
from tailgauge.readers.request_tables.json_rows import JsonTableReader
from tailgauge.readers.sample_batches import validate_batch
from tailgauge.readers.trace_exports import convert_to_otlp, is_partial_trace
from tailgauge.readers.upload_limits import MAX_UPLOADED_SPANS
from tailgauge_agent.shared.errors import BadPayloadError, TailgaugeError, TooLargeError
from tailgauge_agent.shared.otlp.json_decoder import decode_json_export

OTHER_SIGNAL = "line of OTLP metrics or logs"  # The reason for a `Skip`.
JSON_CUT_OFF = "it is cut off before its end"

_DECODER = json.JSONDecoder()
# If a file without a final line break was joined to the next, that one's byte-order mark is inside a line.
_VALUE_START = re.compile(r"[^\s\ufeff]")
# What is left from the position of the error on, when a document simply ends too soon: a string without its
# closing quote, or the start of a number, an escape or a word such as "true".
_UNFINISHED_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+\\?|[-+.\w\\]{0,8}')


def read_json(lines: Iterable[NumberedLine], input_file: InputFile) -> Iterator[FilePayload]:
    """Yields the payloads in a JSON file, given its lines that are not blank."""
    reader = _ObjectReader(input_file)
    stripped_lines = ((line_number, line.strip()) for line_number, line in lines)
    head = list(islice(stripped_lines, 2))
    if _is_indented(head):
        values = _parse_indented_values([*head, *stripped_lines], input_file.name)
    else:
        values = _parse_value_per_line(chain(head, stripped_lines), input_file.name)

    for location, value in values:
        if isinstance(value, Skip):
            yield value
        else:
            yield from reader.read_value(value, location)
    yield from reader.finish()


def _is_indented(head: list[NumberedLine]) -> bool:
    """Whether a file's first two lines show that its values span several lines."""
    if not head:
        return False
    _, first_line = head[0]
    _, second_line = head[-1]
    if not first_line.endswith(("{", "[", ",")):
        return False
    # A first line that was cut short can look indented too, but then a whole object follows on one line.
    is_second_whole = second_line.startswith("{") and second_line.endswith("}")
    return first_line.startswith("[") or not is_second_whole


def _parse_value_per_line(lines: Iterable[NumberedLine], file_name: str) -> Iterator[tuple[str, object]]:
    """Yields each line's location and its value, or a `Skip` in place of a value that is not valid JSON."""
    for line_number, line in lines:
        location = f"{file_name} line {line_number}"
        try:
            value, end = _DECODER.raw_decode(line)
        except (ValueError, RecursionError) as error:
            value = Skip(BAD_LINE, f"{location}: not valid JSON: {_describe_error(error)}")
        else:
            if end < len(line):
                value = Skip(BAD_LINE, f"{location}: not valid JSON: Extra data")
        if isinstance(value, Skip) and not line.startswith(("{", "[")):
            value = Skip(BAD_LINE, f"{location}: it is not a JSON object")
        yield location, value


def _parse_indented_values(lines: list[NumberedLine], file_name: str) -> Iterator[tuple[str, object]]:
    """Yields each value with its location, as `_parse_value_per_line` does.

    It stops at the first broken value, because there is no telling where the next one begins.
    """
    text = "\n".join(line for _, line in lines)
    position = 0
    while value_start := _VALUE_START.search(text, position):
        try:
            value, position = _DECODER.raw_decode(text, value_start.start())
        except (ValueError, RecursionError) as error:
            line_index = error.lineno - 1 if isinstance(error, json.JSONDecodeError) else 0
            line_number, _ = lines[line_index]
            location = f"{file_name} from line {line_number} on"
            yield location, Skip(BAD_LINE, f"{location}: not valid JSON: {_describe_error(error)}")
            return
        yield file_name, value


def _describe_error(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply, or has a number that is too long"
    if error.doc.startswith(("{", "[")) and _UNFINISHED_TOKEN.fullmatch(error.doc, error.pos):
        return JSON_CUT_OFF
    return error.msg


class _ObjectReader:
    """Hands each object of one file to the reader of its kind. Call `read_value` for each, then `finish`."""

    def __init__(self, input_file: InputFile) -> None:
        self._input_file = input_file
        self._benchmark_reader = BenchmarkReader(input_file)
        self._table_reader = JsonTableReader(input_file)

    def read_value(self, value: object, location: str) -> Iterator[FilePayload]:
        """Reads an object, or each object of an array. One that cannot be used is skipped."""
        elements = value if isinstance(value, list) else [value]
        if elements and all(
            isinstance(element, list) and element[:1] and isinstance(element[0], dict) for element in elements
        ):
            for array in elements:  # Such as several runs that `jq --slurp` has joined, or Zipkin's traces.
                yield from self.read_value(array, location)
            return
        for element in elements:
            try:
                if not isinstance(element, dict):
                    raise BadPayloadError("it is JSON of no kind that is known")
                yield from self._read_object(element, location)
            except TooLargeError:
                raise
            except BadPayloadError as error:
                yield Skip(BAD_LINE, f"{location}: {error}")
        if isinstance(value, list):
            yield from self._benchmark_reader.end_array()

    def finish(self) -> Iterator[FilePayload]:
        """Yields what was collected object by object."""
        yield from self._benchmark_reader.finish()
        yield from self._table_reader.finish()

    def _read_object(self, document: dict[str, Any], location: str) -> Iterator[FilePayload]:
        if (otlp := convert_to_otlp(document)) is not None:
            max_spans = MAX_UPLOADED_SPANS if self._input_file.is_upload else math.inf
            yield decode_json_export(otlp, max_spans)
            if is_partial_trace(document):
                yield self._input_file.make_warning("Tempo left out some spans of a trace that was too large")
        elif "series" in document and (isinstance(document["series"], list) or "version" in document):
            yield SampleBatchPayload(validate_batch(document))
        elif document.keys() & {"resourceMetrics", "resourceLogs"}:
            yield Skip(
                OTHER_SIGNAL,
                f"{location} holds OTLP metrics or logs; export the traces instead",
                is_rejected=False,
            )
        elif is_reply(document):
            yield self._read_reply(document, location)
        elif (payloads := self._benchmark_reader.read(document, location)) is not None:
            yield from payloads
        elif description := describe_json_format(document):
            yield Skip(OTHER_FORMAT, f"{location} {description}")
        else:
            self._table_reader.add(document, location)

    def _read_reply(self, document: dict[str, Any], location: str) -> SavedReply:
        """Raises for a reply that lacks data, lest the rest of the file be judged as if it were all."""
        try:
            return SavedReply(self._input_file.name, read_reply(document))
        except BadPayloadError as error:
            raise TailgaugeError(f"{location} is a reply of Prometheus's query API that {error}") from None

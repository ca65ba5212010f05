"""JSON to payloads: a value a line, or indented ones that follow one another."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from tailgauge.model.skips import Skip
from tailgauge.readers.batches import checked_batch
from tailgauge.readers.payloads import BAD_LINE, Batch, Payload
from tailgauge.readers.results.documents import Results
from tailgauge.readers.results.runs import Origin
from tailgauge.readers.smi import Line
from tailgauge.readers.uploads import MAX_UPLOADED_SPANS
from tailgauge_agent.errors import BadPayloadError, TooLargeError
from tailgauge_agent.otlp.from_json import export_from_json

OTHER_SIGNAL = "line of OTLP metrics or logs"
UNFINISHED = "it is cut off before its end"

_BETWEEN_VALUES = re.compile(r"[\s\ufeff\x1a]*")
_LAST_TOKEN = re.compile(r"[-+.\w\\]{0,8}")
_TOO_MUCH = "it is nested too deeply, or has a number that is too long"


def read_json(lines: Iterable[Line], origin: Origin) -> Iterator[Payload]:
    results = Results(origin)
    yield from _from_json_lines(lines, origin.name, results)
    yield from results.finish()


def _from_json_lines(lines: Iterable[Line], name: str, results: Results) -> Iterator[Payload]:
    filled = ((number, line.strip()) for number, line in lines)
    head = list(islice(filled, 2))
    # A first line that was cut short can look indented too, but then the next is a whole object.
    if head and head[0][1].endswith(("{", "[", ",")) and not _stands_alone(head):
        yield from _from_indented([*head, *filled], name, results)
        return
    for number, line in chain(head, filled):
        where = f"{name} line {number}"
        try:
            document = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield Skip(BAD_LINE, f"{where}: {_why_not_json(error)}")
        else:
            yield from _from_document(document, where, results)


def _stands_alone(head: list[tuple[int, str]]) -> bool:
    first, second = head[0][1], head[-1][1]
    return not first.startswith("[") and second.startswith("{") and second.endswith("}")


def _from_indented(lines: list[tuple[int, str]], name: str, results: Results) -> Iterator[Payload]:
    """JSON values that follow one another. There is no telling where the one after a broken one begins."""
    text, position, decoder = "\n".join(line for _, line in lines), 0, json.JSONDecoder()
    while position < len(text):
        try:
            document, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            number = lines[getattr(error, "lineno", 1) - 1][0]
            yield Skip(BAD_LINE, f"{name} from line {number} on: {_why_not_json(error)}")
            return
        yield from _from_document(document, name, results)
        position = match.end() if (match := _BETWEEN_VALUES.match(text, position)) else position


def _why_not_json(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {_TOO_MUCH}"
    ran_out = error.msg.startswith("Unterminated") or _LAST_TOKEN.fullmatch(error.doc, error.pos)
    if ran_out and error.doc.startswith(("{", "[")) and error.msg != "Extra data":
        return f"not valid JSON: {UNFINISHED}"
    return f"not valid JSON: {error.msg}"


def _from_document(document: object, where: str, results: Results) -> Iterator[Payload]:
    for item in document if isinstance(document, list) else [document]:
        try:
            yield from _from_object(item if isinstance(item, dict) else {}, where, results)
        except TooLargeError:
            raise
        except BadPayloadError as error:
            yield Skip(BAD_LINE, f"{where}: {error}")


def _from_object(item: dict[str, Any], where: str, results: Results) -> Iterator[Payload]:
    if "resourceSpans" in item:
        yield export_from_json(item, MAX_UPLOADED_SPANS if results.origin.is_upload else math.inf)
    elif "series" in item:
        yield Batch(checked_batch(item))
    elif item.keys() & {"resourceMetrics", "resourceLogs"}:
        yield Skip(OTHER_SIGNAL, f"{where}: it holds metrics or logs", faulty=False)
    else:
        yield from results.read(item, where)

"""From a file's bytes to its tables."""

import codecs
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tailgauge.config.lines import Lines
from tailgauge.config.mistakes import ConfigError, Mistake
from tailgauge.config.table import Source, Table

_QUOTE = "Put text and durations in straight double quotes, write numbers like 99.9, and use key = value"
# By the start of tomllib's messages. Those are not passed on, as some quote the file.
_SYNTAX = {
    ("Cannot", "Duplicate"): (
        "a key or table is given twice",
        "Remove one, or add the [[header]] that is missing above it",
    ),
    ("Unclosed array",): ("a list is not closed", "Add the comma or ] that is missing here or just above"),
    ("Unclosed inline",): ("a { table } is not closed", "Keep it on one line, with commas between its keys"),
    ("Expected ']",): ("a header is not closed", "Write it like [server] or [[objective]]"),
    ("Unescaped", "Invalid hex"): ("a backslash starts no escape", "Double it, or use 'single quotes'"),
    ("Unterminated", "Illegal", "Found invalid", 'Expected "'): (
        "a string is not closed, or the line holds a control character",
        "Add the closing quote, or remove the character",
    ),
    ("Invalid date",): ("the date does not exist", "Write it like 2026-12-21T02:00:00"),
}
_MAX_STATEMENT_LINES = 200


@contextmanager
def open_document(path: Path) -> Iterator[Table]:
    """The top table. Leaving the block raises all the mistakes that were noted in it."""
    try:
        text = decode(path.read_bytes())
        values, source = tomllib.loads(text), Source(path, Lines(text))
    except OSError as error:
        failure = Mistake(None, f"cannot read the file ({error.strerror})", "Check its path and permissions")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        failure = Mistake(line, "the file is not UTF-8 text", "Save it as UTF-8")
    except tomllib.TOMLDecodeError as error:
        failure = _syntax_mistake(text, str(error))
    except (RecursionError, ValueError):
        failure = Mistake(1, "a value in the file is far too long or too deeply nested", "Remove it")
    else:
        yield Table(source, (), values)
        if source.mistakes:
            raise ConfigError(path, source.mistakes)
        return
    raise ConfigError(path, [failure])


def decode(raw: bytes) -> str:
    return raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")


def _syntax_mistake(text: str, message: str) -> Mistake:
    position = re.search(r"\(at line (\d+), column \d+\)$", message)
    line = int(position[1]) if position else _start_of_unfinished(text)
    for starts, (problem, mend) in _SYNTAX.items():
        if message.startswith(starts):
            return Mistake(line, f"this is not valid TOML: {problem}", mend)
    return Mistake(line, "this is not valid TOML", _QUOTE)


def _start_of_unfinished(text: str) -> int:
    """What runs into the end of the file begins after the longest part that is valid."""
    lines = text.rstrip().split("\n")
    for count in range(len(lines))[:-_MAX_STATEMENT_LINES:-1]:
        with suppress(tomllib.TOMLDecodeError):
            tomllib.loads("\n".join([*lines[:count], ""]))
            return count + 1
    return len(lines)

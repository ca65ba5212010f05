"""Failures that reach a person as one line, or a sender as a status code."""

import io
import os
import sys
from collections.abc import Callable

EXIT_BAD_INPUT = 2


class TailgaugeError(Exception):
    """Something the user can mend. The message names the cause."""


class BadPayloadError(TailgaugeError):
    """The bytes cannot be read, so sending them again will not help."""


class TooLargeError(BadPayloadError):
    """The body is over the size limit."""


class UnsupportedFormatError(BadPayloadError):
    """The content type or compression is not one that we read."""


class NotFoundError(TailgaugeError):
    """Nothing has the name or id that was asked for."""


class UnavailableError(TailgaugeError):
    """Nothing was stored. The sender should keep the data and try again."""


def run_command(name: str, command: Callable[[], object]) -> None:
    """Run a command line, ending a `TailgaugeError` with one line instead of a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack "≤", or a name's letters.
    try:
        try:
            command()
        finally:
            sys.stdout.flush()  # So that a full disk shows here, and not as Python exits.
    except (TailgaugeError, OSError) as error:
        print(f"{name}: {' '.join(str(error).split())}", file=sys.stderr)
        if isinstance(error, OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(EXIT_BAD_INPUT)

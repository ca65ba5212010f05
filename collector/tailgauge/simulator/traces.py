"""Real arrivals, in the format of Microsoft's Azure LLM inference traces."""

import csv
import gzip
import zlib
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from tailgauge_agent.errors import TailgaugeError

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class ArrivalTrace:
    name: str
    arrival_seconds: tuple[float, ...] = field(repr=False)  # Ascending, from 0.
    prompt_tokens: tuple[int, ...] = field(repr=False)
    output_tokens: tuple[int, ...] = field(repr=False)

    @property
    def requests_per_second(self) -> float:
        return (len(self.arrival_seconds) - 1) / self.arrival_seconds[-1]

    @property
    def seconds(self) -> float:
        """A replay starts over after this long, one mean gap after the last arrival."""
        return self.arrival_seconds[-1] + 1 / self.requests_per_second


def read_trace(path: Path) -> ArrivalTrace:
    """Reads a CSV file, gzipped or not. Times without a zone are taken as UTC."""
    try:
        with path.open("rb") as raw:
            opener = gzip.open if raw.read(2) == _GZIP_MAGIC else open
        with opener(path, "rt", encoding="utf-8-sig", newline="") as text:
            header = text.readline()
            delimiter = max(",;\t", key=header.count)
            names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
            reader = csv.DictReader(text, names, restval="", delimiter=delimiter, skipinitialspace=True)
            if missing := [name for name in _COLUMNS if name not in names]:
                raise TailgaugeError(f"{path} is not an arrival trace: it has no {', '.join(missing)} column")
            rows = sorted(
                _arrival(row, f"{path}, line {reader.line_num + 1}") for row in reader if any(row.values())
            )
    except (OSError, EOFError, zlib.error, UnicodeDecodeError, csv.Error) as error:
        raise TailgaugeError(f"cannot read the arrival trace {path}: {error}") from error
    if not rows or rows[0][0] == rows[-1][0]:
        raise TailgaugeError(f"{path} needs at least two arrivals at different times")
    times, prompts, outputs = zip(*rows, strict=True)
    offsets = tuple((time - times[0]).total_seconds() for time in times)
    return ArrivalTrace(path.name.partition(".")[0], offsets, prompts, outputs)


def _arrival(row: dict[str, str], where: str) -> tuple[datetime, int, int]:
    time_text, prompt_text, output_text = (row[name] for name in _COLUMNS)
    try:
        time, prompt, output = datetime.fromisoformat(time_text), int(prompt_text), int(output_text)
    except ValueError as error:
        raise TailgaugeError(f"{where}: expected a time and two token counts ({error})") from error
    if min(prompt, output) < 0:
        raise TailgaugeError(f"{where}: a token count is negative")
    return time if time.tzinfo else time.replace(tzinfo=UTC), prompt, output

"""`tailgauge-agent record`: the pipeline, into files that `tailgauge analyze` reads."""

import shlex
import threading
from collections import Counter
from pathlib import Path

from tailgauge_agent import serving
from tailgauge_agent.config import Config
from tailgauge_agent.errors import TailgaugeError, UnavailableError
from tailgauge_agent.pipeline import Pipeline
from tailgauge_agent.private_files import open_private
from tailgauge_agent.relay.spool import Kind, packed

_FILES: dict[Kind, str] = {"traces": "spans.otlp.pb.gz", "samples": "samples.jsonl.gz"}


def record(config: Config, folder: Path, seconds: float | None) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TailgaugeError(f"cannot record into {folder}: {error.strerror}") from None
    if any((folder / name).exists() for name in _FILES.values()):
        raise TailgaugeError(f"{folder} already holds a recording; choose another --output")
    written: Counter[Kind] = Counter()
    failures: list[UnavailableError] = []
    lock, failed = threading.Lock(), threading.Event()

    def write(kind: Kind, items: int, body: bytes) -> None:
        # Each batch is a whole gzip member, so the file can be read however the recording ends.
        member = packed(len(body).to_bytes(4) + body if kind == "traces" else body + b"\n")
        try:
            with lock, open_private(folder / _FILES[kind]) as file:
                file.write(member)
                written[kind] += items
        except OSError as error:
            failures.append(UnavailableError(f"cannot write to {folder}: {error.strerror}"))
            failed.set()
            if kind == "traces":
                raise failures[-1] from None

    with (
        serving.until_stopped("tailgauge-agent"),
        Pipeline(config, write).running(f"recording into {folder}"),
    ):
        failed.wait(seconds)
    if failures:
        raise failures[0]
    files = shlex.join(str(folder / _FILES[kind]) for kind in _FILES if written[kind])
    print(
        f"Recorded {written['traces']:,} spans and {written['samples']:,} samples."
        f" Next: tailgauge analyze {files}"
    )

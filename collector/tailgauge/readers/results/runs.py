"""A run's calls to exports: their deployment, their ids, and what is said of them."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import PurePath

from tailgauge.readers.payloads import Notice, Payload
from tailgauge.readers.smi_times import LogFacts
from tailgauge_agent import protocol
from tailgauge_agent.taps.calls import Call, export_of

WARM_UP = "request of a benchmark's warm-up or cool-down"
CUT_OFF = "request cut off by the end of a benchmark"

_CALLS_PER_EXPORT = 2000  # Ids depend on it: never change this.
_SUFFIXES = re.compile(
    r"([._](gz|jsonl?|ndjson|csv|tsv|txt|log|individual(_responses)?|profile_export))+$", re.IGNORECASE
)


@dataclass
class Origin:
    """The file that is being read."""

    name: str
    facts: LogFacts
    modified: datetime
    runs: Counter[str] = field(default_factory=Counter)
    is_upload: bool = False

    @property
    def stem(self) -> str:
        # Not all that follows a dot is a suffix: llama-3.1.json.
        whole = PurePath(self.name).name
        return (_SUFFIXES.sub("", whole) or whole).encode(errors="replace").decode()

    def name_run(self, model: str | None, load: str | None = None) -> str:
        """It rests only on the runs before, so it stays when more are appended."""
        name = f"{model or self.stem}@{load}" if load else model or self.stem
        self.runs[name] += 1
        return name if self.runs[name] == 1 else f"{name}-run{self.runs[name]}"

    def notice(self, text: str) -> Notice:
        return Notice(f"{self.name}: {text}")


def load_name(requests_per_second: float | None, streams: int | None) -> str:
    parts = [f"{round(requests_per_second, 2):g}rps"] if requests_per_second else []
    parts += [f"{streams}-at-a-time"] if streams else []
    return "-".join(parts) or "all-at-once"


def read_run(calls: Sequence[Call], name: str, origin: Origin, has_times: bool = True) -> Iterator[Payload]:
    identify(calls, has_times)
    yield from emptied(calls, origin)
    yield from exports(calls, name, origin.facts.deployment, has_times)


def identify(calls: Sequence[Call], has_times: bool) -> None:
    """Each id rests on its request and all before it, so a file that grew adds only its new requests."""
    marks = [
        ascii(
            (
                *(call.start_unix_ns, call.e2e_seconds, call.ttft_seconds, call.decode_seconds, call.error),
                *(call.prompt_tokens, call.output_tokens, call.request_id, call.model, call.tenant),
            )
        ).encode()
        for call in calls
    ]
    # Without true times, a like beginning does not show that two files are of one run.
    chain = hashlib.blake2b(b"" if has_times else b"".join(marks), digest_size=16)
    for call, mark in zip(calls, marks, strict=True):
        chain.update(mark)
        call.trace_id = chain.digest()


def emptied(calls: Iterable[Call], origin: Origin) -> Iterator[Notice]:
    """Takes the latencies from replies with no token, which would pass for very quick ones."""
    empty = [call for call in calls if call.output_tokens == 0 and not call.error]
    for call in empty:
        call.e2e_seconds = call.ttft_seconds = call.decode_seconds = None
        call.gaps_seconds = ()
    if empty:
        replies = "1 reply has" if len(empty) == 1 else f"{len(empty):,} replies have"
        yield origin.notice(
            f"{replies} no token and no error; each counts as a request with 0 output tokens and no latencies"
        )


def exports(
    calls: Sequence[Call], name: str, deployment: str | None, has_times: bool = True
) -> Iterator[Payload]:
    resource: Mapping[str, str] = {
        "service.name": name,
        protocol.VANTAGE_KEY: "client",
        protocol.SOURCE_KEY: protocol.BENCHMARK_SOURCE if has_times else protocol.UNTIMED_SOURCE,
        **({protocol.DEPLOYMENT_KEY: deployment} if deployment else {}),
    }
    for first in range(0, len(calls), _CALLS_PER_EXPORT):
        yield export_of(calls[first : first + _CALLS_PER_EXPORT], resource)

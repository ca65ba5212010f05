"""`tailgauge import`."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from tailgauge.cli.analyze import warn
from tailgauge.cli.holding import Holder
from tailgauge.client import Client
from tailgauge.model.skips import Skip
from tailgauge.model.times import plausible_at
from tailgauge.readers.bundles import is_bundle
from tailgauge.readers.files import read_file
from tailgauge.readers.payloads import Batch, Notice, Payload
from tailgauge.readers.problems import describe_problems
from tailgauge.readers.smi_times import LogFacts
from tailgauge.readers.spans import SpanReader
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.otlp.messages import Export
from tailgauge_agent.relay.scrub import scrub

_SPANS_PER_POST = 2000
_ANALYSIS_WAIT_SECONDS = 15


@dataclass
class Sent:
    requests: int = 0
    skipped_spans: int = 0
    samples: int = 0
    problems: list[str] = field(default_factory=list)


def run_import(paths: Sequence[Path], facts: LogFacts, url: str) -> None:
    with closing(Client(url)) as client:
        # Opening every file first finds a bad one before anything is sent.
        files = [_opened(path, facts) for path in paths]
        # Samples go first, so that the collector has the evidence by the time it sees a slowdown.
        for path, _, payloads in sorted(files, key=lambda file: not file[1]):
            sent = send_payloads(client, payloads, Holder(client))
            warn(dict.fromkeys(sent.problems))
            counts = {"requests": sent.requests, "samples": sent.samples, "spans skipped": sent.skipped_spans}
            parts = [f"{count:,} {what}" for what, count in counts.items() if count]
            print(f"{path}: {', '.join(parts) or 'nothing'}")
        done = client.wait_for_analysis(_ANALYSIS_WAIT_SECONDS)
        print(f"Imported into {client.url}{' and analysed' if done else '; the analysis is still running'}.")


def _opened(path: Path, facts: LogFacts) -> tuple[Path, bool, Iterable[Payload]]:
    if is_bundle(path):
        raise TailgaugeError(f"{path} is an evidence bundle, whose rows would count twice; use `analyze`")
    payloads = read_file(path, facts)
    first = next(payloads)
    if not path.is_file():  # A pipe can be read only once.
        return path, isinstance(first, Batch), chain([first], payloads)
    # Anything else is opened again in its turn, as there may be more files than descriptors.
    return path, isinstance(first, Batch), read_file(path, facts)


def send_payloads(client: Client, payloads: Iterable[Payload], holder: Holder | None = None) -> Sent:
    sent, skips = Sent(), []
    for payload in regrouped(payloads):
        if isinstance(payload, Skip):
            skips.append(payload)
        elif isinstance(payload, Notice):
            sent.problems.append(payload.text)
        elif isinstance(payload, Batch):
            if holder:
                holder.hold_samples(payload.document)
            reply = client.send_samples(payload.document)
            sent.samples += reply.stored + reply.duplicates
            sent.problems += reply.problems
        else:
            scrub(payload)
            # OTLP's reply does not say how many spans were requests.
            reader = SpanReader(plausible_at(time.time_ns() // 1000))
            reader.read(payload)
            if holder:
                holder.hold_requests(reader.requests())
            partial = client.send_spans(payload).partial_success
            sent.problems += filter(None, [partial.error_message])
            refused = max(partial.rejected_spans - sum(skip.faulty for skip in reader.skips), 0)
            sent.requests += max(reader.request_spans - refused, 0)
            sent.skipped_spans += len(reader.skips) + refused
    sent.problems += describe_problems(skips, Counter())
    return sent


def regrouped(payloads: Iterable[Payload]) -> Iterator[Payload]:
    """Exports of one size: a line may hold a single span, or more than the collector takes at once."""
    export, size = Export(), 0
    for payload in payloads:
        if not isinstance(payload, Export):
            yield payload
            continue
        for resource_spans in payload.resource_spans:
            for scoped in resource_spans.scope_spans:
                for first in range(0, len(scoped.spans), _SPANS_PER_POST):
                    part = scoped.spans[first : first + _SPANS_PER_POST]
                    added = export.resource_spans.add(resource=resource_spans.resource)
                    added.scope_spans.add(scope=scoped.scope, spans=part)
                    if (size := size + len(part)) >= _SPANS_PER_POST:
                        yield export
                        export, size = Export(), 0
    if size:
        yield export

"""`tailgauge analyze`."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from tailgauge.analysis.recording import analyze
from tailgauge.cli.printout import print_gpus, print_summary
from tailgauge.model.skips import Skip
from tailgauge.model.summary import Verdict
from tailgauge.readers.batches import BatchReader
from tailgauge.readers.files import read_file
from tailgauge.readers.payloads import Batch, Notice
from tailgauge.readers.problems import describe_problems
from tailgauge.readers.smi_times import LogFacts
from tailgauge.readers.spans import SpanReader

EXIT_BREACH = 1
EXIT_TOO_LITTLE_DATA = 3


def run_analyze(paths: Sequence[Path], facts: LogFacts, as_json: bool, check: bool) -> int:
    spans, batches = SpanReader(), BatchReader()
    skips: list[Skip] = []
    for path in paths:
        for payload in read_file(path, facts):
            if isinstance(payload, Skip):
                skips.append(payload)
            elif isinstance(payload, Notice):
                warn([payload.text])
            elif isinstance(payload, Batch):
                batches.read(payload.document)
            else:
                spans.read(payload)
    skips += spans.skips + batches.skips
    warn(describe_problems(skips, spans.impossible_fields + batches.impossible_fields))
    series = batches.series()
    summary = analyze(spans.requests(), series, skips)
    if as_json:
        print(summary.model_dump_json(indent=2))
    else:
        print_summary(summary)
        if not any(deployment.coverage.gpu_counter_seconds for deployment in summary.deployments):
            print_gpus(series)

    verdicts = {deployment.jitter.verdict for deployment in summary.deployments}
    if not check or verdicts == {Verdict.MET}:
        return 0
    return EXIT_BREACH if Verdict.BREACHED in verdicts else EXIT_TOO_LITTLE_DATA


def warn(problems: Iterable[str]) -> None:
    for problem in problems:
        print(f"tailgauge: warning: {problem}", file=sys.stderr)

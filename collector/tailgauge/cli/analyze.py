"""`tailgauge analyze`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tailgauge.analysis.clock_offsets.correction import correct_recording
from tailgauge.analysis.joins import joined
from tailgauge.analysis.recomputed import recomputation
from tailgauge.analysis.recording import analyze
from tailgauge.analysis.sla.recorded import judge_recorded
from tailgauge.cli.printout import print_gpus, print_summary
from tailgauge.cli.sla_printout import print_standings
from tailgauge.cli.verdict_codes import EXIT_TOO_LITTLE_DATA, exit_code, exit_code_of
from tailgauge.config.loading import load_config
from tailgauge.model.bundles import Manifest
from tailgauge.model.objectives import Terms
from tailgauge.model.requests import Requests
from tailgauge.model.samples import Series
from tailgauge.model.skips import Skip
from tailgauge.readers.bundles import is_bundle, read_bundle
from tailgauge.readers.files import read_file
from tailgauge.readers.payloads import Notice, Payload
from tailgauge.readers.recordings import gathered
from tailgauge.readers.smi_times import LogFacts
from tailgauge_agent.errors import TailgaugeError


class Recorded(NamedTuple):
    requests: Requests
    series: list[Series]
    skips: list[Skip]
    manifest: Manifest | None = None


def read_recording(paths: Sequence[Path], facts: LogFacts) -> Recorded:
    return read_with_warnings(paths, facts)[0]


def read_with_warnings(paths: Sequence[Path], facts: LogFacts) -> tuple[Recorded, list[Notice]]:
    """Reads the files as one recording. It prints their warnings, and returns them too."""
    if bundles := [path for path in paths if is_bundle(path)]:
        if len(paths) > 1:
            raise TailgaugeError(f"{bundles[0]} is an evidence bundle, which is read alone")
        manifest, requests, series = read_bundle(bundles[0])
        return Recorded(requests, series, [], manifest), []
    notices: dict[str, Notice] = {}

    def read_payloads() -> Iterator[Payload]:
        for payload in (payload for path in paths for payload in read_file(path, facts)):
            if isinstance(payload, Notice):
                notices[payload.text] = payload
            yield payload

    requests, series, skips, warnings = gathered(read_payloads())
    warn(warnings)
    requests, series = correct_recording(requests, series)
    return Recorded(joined(requests), series, skips), [notices.get(text, Notice(text)) for text in warnings]


def run_analyze(
    paths: Sequence[Path], facts: LogFacts, as_json: bool, check: bool, config: Path | None = None
) -> int:
    terms = load_config(config, with_secrets=False).terms if config else None
    (requests, series, skips, manifest), warnings = read_with_warnings(paths, facts)
    summary = analyze(requests, series, skips, manifest, (terms or Terms()).p99_over_p50_limit)
    if terms:
        summary.objectives = judge_recorded(terms, requests, series, skips)
    if as_json:
        print(summary.model_dump_json(indent=2))
    else:
        print_summary(summary)
        if not any(deployment.coverage.gpu_counter_seconds for deployment in summary.deployments):
            print_gpus(series)
        print_standings(summary.objectives)
    if manifest:
        verdict = f"The checksums match. {recomputation(manifest.incident, summary.incidents)}"
        print(verdict, file=sys.stderr if as_json else sys.stdout)

    if not check:
        return 0
    verdicts = (deployment.verdict for deployment in summary.deployments)
    code = exit_code_of(summary.objectives) if terms else exit_code(verdicts)
    if not code and any(warning.unsound_deployment for warning in warnings):
        warn(["a level that was cut off, or whose client could not keep up, cannot pass --check"])
        return EXIT_TOO_LITTLE_DATA
    return code


def warn(problems: Iterable[str]) -> None:
    for problem in problems:
        print(f"tailgauge: warning: {problem}", file=sys.stderr)

"""`tailgauge analyze`."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tailgauge.analysis.joins import joined
from tailgauge.analysis.recomputed import recomputation
from tailgauge.analysis.recording import analyze
from tailgauge.analysis.sla.recorded import judge_recorded
from tailgauge.cli.printout import print_gpus, print_summary
from tailgauge.cli.sla_printout import print_standings
from tailgauge.cli.verdict_codes import exit_code, exit_code_of
from tailgauge.config.loading import load_config
from tailgauge.model.bundles import Manifest
from tailgauge.model.objectives import Terms
from tailgauge.model.requests import Requests
from tailgauge.model.samples import Series
from tailgauge.model.skips import Skip
from tailgauge.readers.bundles import is_bundle, read_bundle
from tailgauge.readers.files import read_file
from tailgauge.readers.recordings import gathered
from tailgauge.readers.smi_times import LogFacts
from tailgauge_agent.errors import TailgaugeError


class Recorded(NamedTuple):
    requests: Requests
    series: list[Series]
    skips: list[Skip]
    manifest: Manifest | None = None


def read_recording(paths: Sequence[Path], facts: LogFacts) -> Recorded:
    if bundles := [path for path in paths if is_bundle(path)]:
        if len(paths) > 1:
            raise TailgaugeError(f"{bundles[0]} is an evidence bundle, which is read alone")
        manifest, requests, series = read_bundle(bundles[0])
        return Recorded(requests, series, [], manifest)
    requests, series, skips, warnings = gathered(one for path in paths for one in read_file(path, facts))
    warn(warnings)
    return Recorded(joined(requests), series, skips)


def run_analyze(
    paths: Sequence[Path], facts: LogFacts, as_json: bool, check: bool, config: Path | None = None
) -> int:
    terms = load_config(config, with_secrets=False).terms if config else None
    requests, series, skips, manifest = read_recording(paths, facts)
    summary = analyze(requests, series, skips, manifest, (terms or Terms()).p99_over_p50_limit)
    if terms:
        summary.objectives = judge_recorded(terms, requests, series)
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
    if terms:
        return exit_code_of(summary.objectives)
    return exit_code(deployment.verdict for deployment in summary.deployments)


def warn(problems: Iterable[str]) -> None:
    for problem in problems:
        print(f"tailgauge: warning: {problem}", file=sys.stderr)

"""`tailgauge certify`: the sweep, and the files that it leaves."""

import os
import sys
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from tailgauge.analysis.capacity import capacities
from tailgauge.analysis.certification import overall
from tailgauge.analysis.certified_terms import requests_needed
from tailgauge.cli.certifying_canary import run_canary
from tailgauge.cli.certifying_flags import Flags
from tailgauge.cli.certifying_printout import Printout
from tailgauge.cli.certifying_setup import Prepared, prepared
from tailgauge.cli.verdict_codes import EXIT_TOO_LITTLE_DATA, exit_code
from tailgauge.client import Client
from tailgauge.model.access import Grant, TokenRole
from tailgauge.model.certificates import Certificate, Level, Load
from tailgauge.model.standings import Verdict
from tailgauge_agent.errors import TailgaugeError

_WITHOUT_CALLS = {"levels": {"__all__": {"calls"}}}


def run_certify(flags: Flags) -> int:
    flags.check()
    if flags.canary is not None:
        return run_canary(flags)
    start, loads, printout = datetime.now(UTC), flags.loads(), Printout(flags.as_json)
    json_path, html_path = _paths(flags.output, start)
    if flags.url is not None:
        with closing(Client(flags.url)) as client:
            # A wrong address or token should not cost a sweep.
            client.acting_as(Grant(role=TokenRole.ADMIN)).whoami()
    with prepared(flags, max(load.concurrency or 1 for load in loads)) as run:
        if not run:
            print("tailgauge: stopped before any load, so there is nothing to judge", file=sys.stderr)
            return EXIT_TOO_LITTLE_DATA
        levels, notes = _sweep(flags, run, loads, printout)
        not_run = [load for load in loads if load not in {level.load for level in levels}]
        certificate = Certificate(
            version=version("tailgauge"),
            start=start,
            end=datetime.now(UTC),
            settings=run.settings,
            verdict=overall([*(one.verdict for one in levels), *(Verdict.TOO_LITTLE_DATA for _ in not_run)]),
            capacities=capacities(levels),
            not_run=not_run,
            notes=[*run.notes, *notes],
            levels=levels,
        )
        # First, and while a second Ctrl-C still does no harm: it is all that cannot be made again.
        _write(json_path, certificate.model_dump_json().encode())
    if flags.as_json:
        print(certificate.model_dump_json(indent=2, exclude=_WITHOUT_CALLS))
    printout.conclusion(certificate, notes)

    from tailgauge.reports.certificate import to_html

    try:
        _write(html_path, to_html(certificate))
    except TailgaugeError as error:
        raise TailgaugeError(f"{error}; the results are in {json_path}") from None
    printout.say(f"Wrote {json_path} and {html_path}.")
    if flags.url is not None:
        printout.say(_stored(json_path, flags.url))
    return exit_code([certificate.verdict])


def _stored(path: Path, url: str) -> str:
    try:
        with closing(Client(url)) as client:
            return f"The collector keeps it as run {client.store_run(path.name, path.read_bytes()).id}."
    except TailgaugeError as error:
        raise TailgaugeError(f"{error}; upload {path} on the dashboard's Runs page") from None


def _sweep(
    flags: Flags, run: Prepared, loads: list[Load], printout: Printout
) -> tuple[list[Level], list[str]]:
    objectives, levels, notes = run.settings.objectives, list[Level](), []
    plans = [flags.plan(load, objectives) for load in loads]
    warnings = []
    if min(plan.requests for plan in plans) < (needed := requests_needed(objectives)):
        warnings.append(
            f"With under {needed:,} requests a level, some objectives may get no verdict; see --requests."
        )
    printout.beginning(run.settings, len(plans), [*run.notes, *warnings])
    has_lengths = len({load.prompt_tokens for load in loads}) > 1
    for number, plan in enumerate(plans, 1):
        load = plan.load
        if run.session.stopped():
            break
        if any(one.mostly_failed and one.load.prompt_tokens == load.prompt_tokens for one in levels):
            if (
                note := f"Most requests failed at {levels[-1].name}, so no higher load was tried."
            ) not in notes:
                notes.append(note)
            continue
        name = f"{load.label}, prompts of {load.prompt_tokens}" if has_lengths else load.label
        with printout.progress(f"{number}/{len(plans)} {name}", plan.requests) as tell:
            measured = run.session.measure(run.target, plan, tell)
        levels.append(level := run.judge(name, load, measured))
        if not level.cut_off and level.requests + level.client.unsent < plan.requests:
            level.warnings.append(
                f"--level-time ended it at {level.requests:,} of {plan.requests:,} requests."
            )
        printout.level(level)
    if run.session.stopped() and (len(levels) < len(plans) or levels[-1].cut_off):
        notes.append(f"The run was ended early by {'a signal' if run.session.interrupted else '--max-time'}.")
    return levels, notes


def _paths(output: Path | None, start: datetime) -> tuple[Path, Path]:
    """Checked now, since a sweep takes long."""
    name = f"certificate-{start:%Y%m%d-%H%M%S}"
    stem = output / name if output and output.is_dir() else output or Path(name)
    if stem.suffix.lower() in (".json", ".html"):
        stem = stem.with_suffix("")
    paths = Path(f"{stem}.json"), Path(f"{stem}.html")
    for path in paths:
        if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
            raise TailgaugeError(f"cannot write {path}; choose another --output")
    try:
        tempfile.TemporaryFile(dir=stem.parent).close()
    except OSError as error:
        raise TailgaugeError(f"cannot write in {stem.parent}: {error.strerror}; see --output") from None
    return paths


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise TailgaugeError(f"cannot write {path}: {error.strerror}") from None

"""`tailgauge objectives` and `tailgauge report`."""

import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from rich.text import Text

from tailgauge.cli.sla_printout import print_standings
from tailgauge.cli.terminal import terminal
from tailgauge.cli.verdict_codes import exit_code, exit_code_of
from tailgauge.client import Client
from tailgauge.model.names import clean_name
from tailgauge.model.sla_report import MEDIA_TYPES, Format, Reissue
from tailgauge.model.standings import Standings
from tailgauge.model.units import format_percent
from tailgauge_agent.errors import TailgaugeError


def run_objectives(url: str, as_json: bool, check: bool) -> int:
    with closing(Client(url)) as client:
        standings = client.objectives()
    if as_json:
        print(standings.model_dump_json(indent=2))
    else:
        _print_objectives(standings)
    return exit_code_of(standings.objectives) if check else 0


def _print_objectives(standings: Standings) -> None:
    console = terminal()
    console.print(Text(f"As of {standings.as_of:%Y-%m-%d %H:%M:%S} UTC, each over its own period.", "dim"))
    print_standings(standings.objectives)
    for credit in standings.credits:
        if credit.is_owed:
            share = format_percent(credit.credit_ratio or 0)
            console.print(
                Text(f"A credit of {share} is {credit.state} for {credit.objective} ({credit.subject}).")
            )
    for caveat in standings.caveats:
        console.print(Text(caveat))


def run_report(
    wanted: Mapping[str, str | int | None],
    kind: Format | None,
    output: Path | None,
    reissue: bool,
    check: bool,
    url: str,
) -> int:
    given = {key: clean_name(str(value)) for key, value in wanted.items() if value is not None}
    suffix = output.suffix.lower() if output else ""
    kind = kind or next((one for one in MEDIA_TYPES if suffix == f".{one}"), "pdf")
    with closing(Client(url)) as client:
        if reissue:
            if "week" not in given or given.keys() - {"week", "tenant"}:
                raise TailgaugeError(
                    "--reissue takes --week, and perhaps --tenant, but no other range or zone"
                )
            client.reissue(Reissue(week=given["week"], tenant=given.get("tenant")))
        file = client.report(given, kind)
    if str(output) == "-":
        sys.stdout.buffer.write(file.content)
    else:
        path = output / file.name if output and output.is_dir() else output or Path(file.name)
        try:
            path.write_bytes(file.content)
        except OSError as error:
            raise TailgaugeError(f"cannot write {path}: {error.strerror}") from None
        state = f"revision {file.revision}, as it was issued" if file.revision else "a preview, not issued"
        print(f"Wrote {path} ({state}). The verdict: {file.verdict.label}.")
    return exit_code([file.verdict]) if check else 0

"""`tailgauge compare`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from rich.table import Column, Table
from rich.text import Text

from tailgauge.analysis.pairing import compare_runs, level_of
from tailgauge.analysis.served import served_in
from tailgauge.analysis.sides import evidence_of
from tailgauge.cli.analyze import read_with_warnings
from tailgauge.cli.terminal import terminal
from tailgauge.cli.verdict_codes import EXIT_BREACH, EXIT_TOO_LITTLE_DATA
from tailgauge.client import Client
from tailgauge.model.comparison_captions import difference_cells, side_facts
from tailgauge.model.comparisons import Comparison, Evidence, Finding
from tailgauge.model.names import clean_name
from tailgauge.readers.payloads import Notice
from tailgauge.readers.smi_times import LogFacts
from tailgauge_agent.errors import TailgaugeError

_STYLES = {Finding.WORSE: "bold red", Finding.BETTER: "bold green"}
_TOLERATED_RATIO = 1.05


def run_compare(a: str, b: str, url: str, as_json: bool, check: bool) -> int:
    found = compare_runs(_sides(a, url), _sides(b, url), "choose one of each with FILE#NAME")
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        for comparison in found.comparisons:
            _print(comparison)
        for letter, names in (("A", found.only_in_a), ("B", found.only_in_b)):
            if names:
                print(f"Not compared, as only {letter} has them: {'; '.join(names)}")
    if not check:
        return 0
    differences = [one for comparison in found.comparisons for one in comparison.differences]
    if any(
        one.interval and one.interval[0] > (_TOLERATED_RATIO if one.percentile else 0) for one in differences
    ):
        return EXIT_BREACH
    is_doubtful = found.only_in_a or any(comparison.doubts for comparison in found.comparisons)
    return EXIT_TOO_LITTLE_DATA if is_doubtful else 0


def _sides(operand: str, url: str) -> list[Evidence]:
    name, mark, part = operand.rpartition("#")
    if not mark or Path(operand).exists():
        name, part = operand, ""
    if not Path(name).exists():
        try:
            with closing(Client(url)) as client:
                return [client.side(clean_name(name), clean_name(part))]
        except TailgaugeError as error:
            raise TailgaugeError(
                f"there is no file {clean_name(name)!r}, and as a deployment: {error}"
            ) from None
    recorded, warnings = read_with_warnings([Path(name)], LogFacts())
    everything = list(served_in(recorded.requests))
    chosen = [one for one in everything if part in (one.name, level_of(one.name))]
    if len(chosen := chosen or [one for one in everything if part in one.name]) > 1 and part:
        raise TailgaugeError(f"{part!r} fits several in {name}: {'; '.join(one.name for one in chosen)}")
    if not chosen:
        known = "; ".join(one.name for one in everything)
        raise TailgaugeError(
            f"{name} has no {part!r}, only: {known}" if known else f"{name} holds no requests"
        )
    return [_with_warnings(evidence_of(one), warnings) for one in chosen]


def _with_warnings(evidence: Evidence, warnings: Sequence[Notice]) -> Evidence:
    """Adds the file's warnings, except those about its other levels."""
    relevant = [warning for warning in warnings if warning.unsound_deployment in (None, evidence.side.name)]
    evidence.warnings = [warning.text for warning in relevant]
    evidence.is_unsound = any(warning.unsound_deployment for warning in relevant)
    return evidence


def _print(comparison: Comparison) -> None:
    console = terminal()
    for letter, side in (("A", comparison.a), ("B", comparison.b)):
        name = side.name + " (simulated)" * side.simulated
        console.print(Text.assemble((f"{letter}: {name}", "bold"), f", {side_facts(side)}"))
    right = (Column(title, justify="right") for title in ("A", "B", "B vs A", "95% interval"))
    table = Table("", *right, "B is", box=None)
    for one in comparison.differences:
        if one.a is not None or one.b is not None:
            table.add_row(
                *difference_cells(one), Text(one.finding.replace("_", " "), _STYLES.get(one.finding, "dim"))
            )
    console.print("", table, "", Text(comparison.summary, "bold"), *comparison.caveats, "", sep="\n")

"""`tailgauge compare`."""

import re
from contextlib import closing
from pathlib import Path

from rich.table import Column, Table
from rich.text import Text

from tailgauge.analysis.comparing import compare
from tailgauge.analysis.served import served_in
from tailgauge.analysis.sides import evidence_of
from tailgauge.cli.analyze import read_recording
from tailgauge.cli.terminal import terminal
from tailgauge.cli.verdict_codes import EXIT_BREACH, EXIT_TOO_LITTLE_DATA
from tailgauge.client import Client
from tailgauge.model.comparisons import Comparison, Comparisons, Difference, Evidence, Finding, Side
from tailgauge.model.names import clean_name
from tailgauge.model.objectives import Latency
from tailgauge.model.units import UNKNOWN, counted, format_seconds
from tailgauge.readers.smi_times import LogFacts
from tailgauge_agent.errors import TailgaugeError

_STYLES = {Finding.WORSE: "bold red", Finding.BETTER: "bold green"}
_TITLES = {Latency.TTFT: "TTFT", Latency.TPOT: "TPOT", Latency.TOKEN_GAP: "Gap", Latency.E2E: "E2E"}
_BEFORE_LEVEL = re.compile(r"^.*?(@|, )")
_TOLERATED_RATIO = 1.05


def run_compare(a: str, b: str, url: str, as_json: bool, check: bool) -> int:
    ours, theirs = _sides(a, url), _sides(b, url)
    pairs = _paired(ours, theirs)
    only_a, only_b = (
        [one.side.name for one in sides if not any(one is pair[place] for pair in pairs)]
        for place, sides in enumerate((ours, theirs))
    )
    found = Comparisons(comparisons=[compare(*pair) for pair in pairs], only_in_a=only_a, only_in_b=only_b)
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        for comparison in found.comparisons:
            _print(comparison)
        for letter, names in (("A", only_a), ("B", only_b)):
            if names:
                print(f"Not compared, as only {letter} has them: {'; '.join(names)}")
    if not check:
        return 0
    differences = [one for comparison in found.comparisons for one in comparison.differences]
    if any(
        one.interval and one.interval[0] > (_TOLERATED_RATIO if one.percentile else 0) for one in differences
    ):
        return EXIT_BREACH
    judged = (any(one.interval and one.percentile for one in each.differences) for each in found.comparisons)
    lacking = only_a or any(one.a is not None and one.b is None for one in differences)
    return 0 if all(judged) and not lacking else EXIT_TOO_LITTLE_DATA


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
    everything = list(served_in(read_recording([Path(name)], LogFacts()).requests))
    chosen = [one for one in everything if part in (one.name, _BEFORE_LEVEL.sub("", one.name))]
    if len(chosen := chosen or [one for one in everything if part in one.name]) > 1 and part:
        raise TailgaugeError(f"{part!r} fits several in {name}: {'; '.join(one.name for one in chosen)}")
    if not chosen:
        known = "; ".join(one.name for one in everything)
        raise TailgaugeError(
            f"{name} has no {part!r}, only: {known}" if known else f"{name} holds no requests"
        )
    return [evidence_of(one) for one in chosen]


def _paired(ours: list[Evidence], theirs: list[Evidence]) -> list[tuple[Evidence, Evidence]]:
    if len(ours) == len(theirs) == 1:
        return [(ours[0], theirs[0])]
    levels = [{_BEFORE_LEVEL.sub("", one.side.name): one for one in sides} for sides in (ours, theirs)]
    shared = sorted(levels[0].keys() & levels[1].keys(), key=_naturally)
    if not shared or [len(one) for one in levels] != [len(ours), len(theirs)]:
        names = ["; ".join(one.side.name for one in sides) for sides in (ours, theirs)]
        raise TailgaugeError(f"choose one of each with FILE#NAME, as A has {names[0]}, and B has {names[1]}")
    return [(levels[0][key], levels[1][key]) for key in shared]


def _naturally(level: str) -> tuple[list[float], str]:
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", level.replace(",", ""))], level


def _print(comparison: Comparison) -> None:
    console = terminal()
    for letter, side in (("A", comparison.a), ("B", comparison.b)):
        name = side.name + " (simulated)" * side.simulated
        console.print(Text.assemble((f"{letter}: {name}", "bold"), f", {_about(side)}"))
    right = (Column(title, justify="right") for title in ("A", "B", "B vs A", "95% interval"))
    table = Table("", *right, "B is", box=None)
    for one in comparison.differences:
        if one.a is not None or one.b is not None:
            table.add_row(*_cells(one), Text(one.finding.replace("_", " "), _STYLES.get(one.finding, "dim")))
    console.print("", table, "", Text(comparison.summary, "bold"), *comparison.caveats, "", sep="\n")


def _about(side: Side) -> str:
    speed = f", {side.output_tokens_per_second:,.1f} tokens/s" if side.output_tokens_per_second else ""
    return f"{counted(side.requests, 'request')} at the {side.vantage}{speed}"


def _cells(one: Difference) -> list[str]:
    if one.percentile:
        title = f"{_TITLES[Latency(one.metric)]} P{one.percentile}"
        figures = [format_seconds(seconds) for seconds in (one.a, one.b)]
        form = "{:.2f}×"
    else:
        title, figures = "failed", [UNKNOWN if share is None else f"{share:.1%}" for share in (one.a, one.b)]
        form = "{:+.1%}"
    change = "" if one.change is None else form.format(one.change)
    return [title, *figures, change, " to ".join(map(form.format, one.interval or ()))]

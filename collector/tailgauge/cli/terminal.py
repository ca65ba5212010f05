"""Printing in which names stay text."""

from rich.console import Console, RenderableType
from rich.padding import Padding

from tailgauge.model.standings import Verdict

VERDICT_STYLES = {
    Verdict.MET: "bold green",
    Verdict.BREACHED: "bold red",
    Verdict.TOO_LITTLE_DATA: "bold yellow",
}


def terminal() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def print_indented(console: Console, content: RenderableType) -> None:
    console.print(Padding(content, (0, 0, 0, 2), expand=False))

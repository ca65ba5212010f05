"""What a document is made of. Both templates draw these, and neither words or rounds anything itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tailgauge.reports.sla.wording import number


@dataclass
class Cell:
    text: str
    notes: Sequence[str] = ()  # Smaller lines under it.
    colour: str | None = None  # Of a dot before it.
    strong: bool = False
    bar_ratio: float | None = None


@dataclass
class Column:
    heading: str
    width: float = 1  # Relative to the others.
    numeric: bool = False


@dataclass
class Heading:
    text: str
    kind: str = "heading"


@dataclass
class Paragraph:
    text: str
    muted: bool = False
    leads: bool = False  # It stays on the page of what follows.
    kind: str = "paragraph"


@dataclass
class Bullets:
    items: Sequence[str]
    kind: str = "bullets"


@dataclass
class Grid:
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    is_matrix: bool = False  # Figures only: on a phone it scrolls, where another is stacked.
    splits: bool = False  # Between pages, even if it is short.
    kind: str = "grid"


@dataclass
class Fact:
    label: str
    cell: Cell


@dataclass
class Card:
    title: str
    subtitle: str
    verdict: Cell
    lines: Sequence[str]
    facts: Sequence[Fact]
    days: Sequence[Fact]
    kind: str = "card"


@dataclass
class Figure:
    caption: str
    spec: dict[str, Any] = field(repr=False)  # Vega-Lite.
    leads: bool = False
    svg: str = field(default="", repr=False)
    kind: str = "figure"


Block = Heading | Paragraph | Bullets | Grid | Card | Figure


@dataclass
class Section:
    title: str
    blocks: Sequence[Block]


def row(*cells: Cell | str) -> list[Cell]:
    return [Cell(cell) if isinstance(cell, str) else cell for cell in cells]


def cut_note(shown: int, total: int, what: str) -> list[Block]:
    """`what` reads like "incidents, the longest"."""
    text = f"Shown: {number(shown)} of {number(total)} {what}. The XLSX, CSV and JSON files hold them all."
    return [Paragraph(text, muted=True)] if shown < total else []

"""Tables, each of which downloads as CSV."""

import base64
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Generic, NamedTuple, TypeVar

from tailgauge.model.spreadsheets import csv_of
from tailgauge.model.times import rfc3339
from tailgauge_dashboard.parts.markup import Html, link, muted, tag
from tailgauge_dashboard.parts.view import Address

Row = TypeVar("Row")


class Column(NamedTuple, Generic[Row]):
    title: str
    cell: Callable[[Row], str]
    numeric: bool = False


def table(
    name: str,
    rows: Sequence[Row],
    columns: Sequence[Column[Row]],
    record: Callable[[Row], Mapping[str, object]],
    most: tuple[int, Address] | None = None,
) -> Html:
    """The file has each row's `record`, with unrounded figures, and all rows however many are shown."""
    shown = rows if not most or most[1].get("all") == name else rows[: most[0]]
    kinds = ["number" if one.numeric else None for one in columns]
    head = tag("tr", *(tag("th", one.title, class_=kind) for one, kind in zip(columns, kinds, strict=True)))
    body = (
        tag(
            "tr",
            *(
                tag("td", one.cell(row), class_=kind, data_title=one.title)
                for one, kind in zip(columns, kinds, strict=True)
            ),
        )
        for row in shown
    )
    more = (
        link(f"Show all {len(rows):,}", most[1].here({"all": name}), data_stay="")
        if most and shown != rows
        else ""
    )
    grid = tag("table", tag("thead", head), tag("tbody", *body), aria_label=name)
    foot = muted(more, " ", download(name, list(map(record, rows))))
    return tag("div", tag("div", grid, class_="scrolls", data_keep=name), foot, class_="table")


def download(name: str, records: Sequence[Mapping[str, object]]) -> Html:
    headings = list(records[0]) if records else []
    content = csv_of([headings, *([_plain(one[key]) for key in headings] for one in records)])
    encoded = base64.b64encode(content).decode()
    return tag(
        "button",
        "Download CSV",
        type="button",
        aria_label=f"Download {name} as CSV",
        data_file=f"{name}.csv",
        data_csv=encoded,
    )


def _plain(value: object) -> object:
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case datetime():
            return rfc3339(value)
        case int() | float():
            return value
        case list():
            return "; ".join(map(str, value))
    return str(value)

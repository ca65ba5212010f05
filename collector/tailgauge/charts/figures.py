"""A chart with its title and keys.

Altair takes a tenth of a second for a chart, so each kind is built once, with its data and ranges left open.
"""

import base64
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Final, Literal, NamedTuple

import altair as alt
from altair.utils.schemapi import debug_mode

Spec = dict[str, Any]
Rows = Sequence[Mapping[str, object]]

_LABEL_PIXELS = 40  # The same in every chart, so that their time axes line up.
DASHES = ((1, 0), (5, 3), (2, 3), (8, 3, 2, 3), (10, 4), (1, 4), (5, 3, 1, 3, 1, 3))
BREAKS: Final = "break-paths-show-domains"  # A null is a gap.

_TEMPLATES: list[Callable[[], object]] = []


class Key(NamedTuple):
    label: str
    colour: str
    mark: Literal["line", "area", "triangle", "square", "circle"] = "line"
    dash: int = 0  # Into `DASHES`.
    opacity: float = 1

    @property
    def swatch(self) -> str:
        colour, dashes = self.colour, " ".join(map(str, DASHES[self.dash]))
        shape = {
            "line": f'<path d="M0 5H22" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>',
            "area": '<rect width="22" height="10" rx="2"/>',
            "triangle": '<path d="M11 0l5 10H6z"/>',
            "square": '<rect x="7" y="1" width="8" height="8"/>',
            "circle": '<circle cx="11" cy="5" r="4"/>',
        }[self.mark]
        return svg_source(22, 10, f'<g fill="{colour}" opacity="{self.opacity}">{shape}</g>')


class Figure(NamedTuple):
    title: str
    spec: Spec | None  # None if nothing was measured: an empty chart would pass for zero.
    keys: Sequence[Key] = ()
    note: str = ""


def svg_source(width: int, height: int, content: str) -> str:
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">{content}</svg>'
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def template(build: Callable[[], Sequence[alt.Chart]]) -> Callable[..., Spec]:
    """Makes a function of a height, the rows of each data set, the axes' titles, and expressions' values."""

    @cache
    def layers() -> list[Spec]:
        with debug_mode(False):  # Checking each piece against the schema takes a second. A test does it.
            return [layer.to_dict(validate=False, context={"top_level": False}) for layer in build()]

    _TEMPLATES.append(layers)

    def fill(
        height: int, rows: Mapping[str, Rows], across: object, unit: str | None, **values: object
    ) -> Spec:
        return {
            "height": height,
            "padding": {"left": 0, "right": 2, "top": 6, "bottom": 0},
            "params": [{"name": name, "value": value} for name, value in values.items()],
            "datasets": {name: own for name, own in rows.items() if own},
            "layer": [
                _titled(layer, x=across, y=unit) for layer in layers() if rows.get(layer["data"]["name"])
            ],
            "config": {"aria": False, "view": {"stroke": None}},
        }

    return fill


def build_templates() -> None:
    for layers in _TEMPLATES:
        layers()


def _titled(layer: Spec, **titles: object) -> Spec:
    encoding = {
        channel: given | {"title": titles[channel]} if channel in titles and "field" in given else given
        for channel, given in layer["encoding"].items()
    }
    return layer | {"encoding": encoding}


def of(name: str) -> Any:
    return alt.Chart(alt.NamedData(name))


def given(name: str) -> Any:
    return alt.ExprRef(name)


def y_axis(**more: Any) -> alt.Axis:
    short = "abs(datum.value) >= 1e4 ? format(datum.value, '~s') : format(datum.value, ',~r')"
    options: dict[str, Any] = {"tickCount": 3, "labelExpr": short, "titlePadding": 2, "labelPadding": 5}
    return alt.Axis(minExtent=_LABEL_PIXELS, maxExtent=_LABEL_PIXELS, **options | more)


def y_up_to_top(field: str) -> alt.Y:
    """From the value `bottom` to `top`."""
    scale = alt.Scale(domain=given("[bottom, top]"), nice=False)
    return alt.Y(field, type="quantitative", scale=scale, axis=y_axis())


def own_colour() -> alt.Color:
    return alt.Color("colour:N", scale=None, legend=None)


def latency_unit(highest_seconds: float) -> tuple[str, float]:
    return ("s", 1) if highest_seconds >= 5 else ("ms", 1000)


TIP = alt.Tooltip("tip:N")

"""What the self-contained HTML pages share: their templates, and charts as images inside the page."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from tailgauge.charts.figures import ChartFigure, LegendEntry, VegaLiteSpec
from tailgauge.reports.svg import render_svgs

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tailgauge.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)

_WIDTH_PIXELS = 790


class EmbeddedFigure(NamedTuple):
    """A chart as a template shows it."""

    title: str
    image_url: str
    legend: Sequence[LegendEntry]
    note: str


def embed_figures(groups: Sequence[Sequence[ChartFigure]]) -> list[list[EmbeddedFigure]]:
    """Draws several groups of figures in one run of the renderer. A figure without data is left out."""
    svgs = iter(
        render_svgs([_fit_to_page(figure.spec) for group in groups for figure in group if figure.spec])
    )
    return [[_embed(figure, next(svgs)) for figure in group if figure.spec] for group in groups]


def _fit_to_page(spec: VegaLiteSpec) -> VegaLiteSpec:
    # An image shows no tooltips, and their invisible columns would be half of its size.
    layers = [layer for layer in spec["layer"] if layer["data"]["name"] != "tooltips"]
    return spec | {"width": _WIDTH_PIXELS, "layer": layers}


def _embed(figure: ChartFigure, svg: str) -> EmbeddedFigure:
    # An SVG in an <img> cannot run a script, whatever a process name in it says.
    image_url = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    return EmbeddedFigure(figure.title, image_url, figure.legend, figure.note)

"""The page of an evidence bundle. It is drawn from the bundle's own rows, and needs no network or script."""

import base64
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jinja2
import pandas as pd

from tailgauge.analysis import panels
from tailgauge.analysis.diagnosis import Study
from tailgauge.analysis.pages.failures import outage_tracks
from tailgauge.analysis.recomputed import recomputation
from tailgauge.analysis.tracks import Panel, Steps
from tailgauge.analysis.watch import Signal
from tailgauge.charts.colours import CAUSE_COLOURS
from tailgauge.charts.figures import Key
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.charts.tracks import track_figure
from tailgauge.model import captions
from tailgauge.model.bundles import Bundle
from tailgauge.model.causes import Cause
from tailgauge.model.times import Range, to_unix_us
from tailgauge.model.units import Unit, format_amount
from tailgauge.model.windows import WINDOW_US
from tailgauge.reports.svg import to_svgs

_WIDTH_PIXELS = 790
_AXES: dict[Unit, tuple[str, float]] = {
    "ratio": ("%", 100),
    "bytes_per_second": ("GB/s", 1e-9),
    "per_second": ("a second", 1),
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tailgauge.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


class Figure(NamedTuple):
    title: str
    source: str
    keys: Sequence[Key]


def render_page(bundle: Bundle) -> str:
    manifest = bundle.manifest
    incident, peers = manifest.incident, [sibling.as_peer() for sibling in manifest.siblings]
    study = Study(manifest.replica, incident.node, bundle.requests, bundle.series, manifest.baselines)
    diagnosis = study.diagnose(peers)
    return _TEMPLATES.get_template("evidence.html").render(
        manifest=manifest,
        incident=incident,
        colour=CAUSE_COLOURS[incident.cause],
        slowdown=captions.slowdown_in_words(incident),
        affected=captions.affected(incident),
        responsible=captions.RESPONSIBLE[incident.responsible],
        recomputation=recomputation(incident, [finding.incident for finding in diagnosis.findings]),
        figures=list(_figures(bundle, diagnosis.windows, _main_signal(bundle, study))),
        requests=len(bundle.requests),
        samples=sum(len(series.samples) for series in bundle.series),
        amount=format_amount,
    )


def _main_signal(bundle: Bundle, study: Study) -> tuple[Signal, pd.Series] | None:
    """The level of the suspect that was blamed, by the start of each window."""
    incident = bundle.manifest.incident
    for case in study.cases:
        judgement = study.judge(case, [sibling.as_peer() for sibling in bundle.manifest.siblings])
        for blame in judgement.blames:
            ended_later = case.grid.unix_us(blame.end_window) > to_unix_us(incident.start)
            if blame.suspect and blame.evidence.cause is incident.cause and ended_later:
                signal = blame.suspect.signal
                return signal, pd.Series(signal.values, judgement.windows["start_unix_us"])
    return None


def _figures(
    bundle: Bundle, windows: pd.DataFrame, main: tuple[Signal, pd.Series] | None
) -> Iterator[Figure]:
    is_of_failures = bundle.manifest.incident.cause is Cause.REQUEST_FAILURES
    if windows.empty and not is_of_failures:
        return
    manifest = bundle.manifest
    shown = [panels.LATENCY, *panels.OF_GPUS, panels.CONTENTION, panels.LOAD, panels.TTFT]
    if main:
        signal, values = main
        windows = windows.assign(main=windows["start_unix_us"].map(values))
        unit, scale = _AXES[signal.unit]
        shown.insert(1, Panel(signal.what, unit, scale, {"main": signal.what}, ""))
    steps = Steps(
        Range(to_unix_us(manifest.rows_from), to_unix_us(manifest.rows_to)).outer(WINDOW_US), WINDOW_US
    )
    levels = steps.of_windows(windows.set_index("start_unix_us"))
    axis = TimeAxis(manifest.rows_from, manifest.rows_to, [manifest.incident])
    tracks = outage_tracks(bundle.requests, steps) if is_of_failures else []
    tracks += [steps.track(panel, levels) for panel in shown]
    drawn = [
        (figure, figure.spec | {"width": _WIDTH_PIXELS})
        for place, track in enumerate(tracks)
        for figure in [track_figure(track, axis, 100 if place else 200, named=not place)]
        if figure.spec
    ]
    for (figure, _), svg in zip(drawn, to_svgs([spec for _, spec in drawn]), strict=True):
        # An image cannot run anything, whatever a name in it says.
        source = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
        yield Figure(figure.title, source, figure.keys if len(figure.keys) > 1 else ())

"""A node's samples as tracks: its GPUs, and each process."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tailgauge.analysis import panels
from tailgauge.analysis.owners import Owners
from tailgauge.analysis.tracks import Level, Panel, Steps, highest, line_of
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Culprit
from tailgauge.model.samples import Series
from tailgauge.model.times import SECOND_US, Range
from tailgauge.model.tracks import Track

_MOST_PROCESSES = 6


def steps_for(span: Range, series: Sequence[Series]) -> Steps:
    is_fine = any(one.samples.interval_ms.min() < 1000 for one in series if len(one.samples))
    return Steps.over(span, SECOND_US // 4 if is_fine else SECOND_US)


def gpu_tracks(steps: Steps, gpus: Sequence[Series]) -> list[Track]:
    tracks = [steps.track(panel, partial(steps.of_samples, gpus)) for panel in panels.OF_GPUS]
    tracks.append(steps.track(panels.CLOCKS, partial(steps.of_samples, gpus, worst=np.fmin)))
    for track in (one for one in tracks if one.lines and len(gpus) > 1):
        track.note = f"mean of {len(gpus)} GPUs"
    return tracks


def cause_tracks(steps: Steps, owners: Owners, cause: Cause) -> list[Track]:
    groups = {"host": owners.hosts, "gpu": owners.gpus, "engine": owners.engines}
    chosen = [(groups[scope], panel) for scope, panel in panels.OF_CAUSES.get(cause, ())]
    if cause is Cause.PCIE_NEIGHBOR:
        switches = {one.labels.get("pcie_switch") for one in owners.gpus} - {None}
        near = [one for one in owners.foreign_gpus if one.labels.get("pcie_switch") in switches]
        chosen.append((near, panels.NEAR_PCIE))
    tracks = [steps.track(panel, partial(steps.of_samples, group)) for group, panel in chosen]
    if cause in (Cause.CPU_NEIGHBOR, Cause.CPU_QUOTA, Cause.UNEXPLAINED):
        tracks.insert(0, steps.track(panels.CPU_WAIT, partial(_busiest, steps, owners.own_processes)))
    return tracks


def process_track(
    steps: Steps, panel: Panel, own: Sequence[Series], others: Sequence[Series], culprit: Culprit | None
) -> Track:
    """The replica as one line, then the culprit and the busiest of the others."""
    metric = "sm_active_ratio" if panel is panels.ON_GPU else "cpu_cores"
    found = []
    for group in _by_process(others, metric):
        labels, level = group[0].labels, _busiest(steps, group, metric)
        name = Culprit(pid=labels.get("pid"), name=labels.get("name"), deployment=labels.get("deployment"))
        line = line_of(name.label, level, panel.scale)
        if culprit and is_culprit(group[0], culprit):
            line.role, line.label = "culprit", f"{line.label}: the culprit"
        found.append((line.role == "culprit", float(np.nansum(level.means)), line))
    found.sort(key=lambda entry: entry[:2], reverse=True)
    lines = [line for _, _, line in found[:_MOST_PROCESSES]]
    if levels := [_busiest(steps, group, metric) for group in _by_process(own, metric)]:
        means = np.array([one.means for one in levels])
        total = Level(np.where(np.isnan(means).all(axis=0), np.nan, np.nansum(means, axis=0)))
        lines.insert(
            0, line_of("this replica", highest(levels) if panel is panels.ON_GPU else total, panel.scale)
        )
    track = steps.track_of(panel, lines)
    if len(found) > _MOST_PROCESSES:
        track.note = f"{len(found) - _MOST_PROCESSES} quieter ones are left out"
    return track


def is_culprit(process: Series, culprit: Culprit) -> bool:
    labels = process.labels
    return (
        labels.get("pid") == culprit.pid and culprit.name in (None, labels.get("name")) and bool(culprit.pid)
    )


def _by_process(series: Sequence[Series], metric: str) -> list[list[Series]]:
    groups: dict[str, list[Series]] = {}
    for one in series:
        if metric in one.samples.values:
            groups.setdefault(one.key.id, []).append(one)
    return list(groups.values())


def _busiest(steps: Steps, group: Sequence[Series], metric: str) -> Level:
    return highest([steps.of_samples([one], metric) for one in group] or [steps.of_samples([], metric)])

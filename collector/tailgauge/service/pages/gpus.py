"""The GPU page."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from tailgauge.analysis import panels
from tailgauge.analysis.pages import counters, gpus
from tailgauge.analysis.tracks import worth_showing
from tailgauge.model.names import stable_id
from tailgauge.model.pages.gpus import GpusPage, NodeState
from tailgauge.model.retention import Data, expiry_note
from tailgauge.model.samples import Series
from tailgauge.model.times import DAY_US, MINUTE_US, SECOND_US, Range, to_datetime
from tailgauge.model.tracks import Track
from tailgauge.service.pages.incident import LONGEST_SAMPLED_US
from tailgauge.store.database import Database
from tailgauge.store.expired import expired_ranges
from tailgauge.store.gpu_flags import load_flags
from tailgauge.store.incidents import load_all_findings
from tailgauge.store.requests import load_replicas
from tailgauge.store.rollups import load_activity
from tailgauge.store.samples import load_samples, load_samples_of
from tailgauge.store.series import load_hardware
from tailgauge_agent.errors import NotFoundError

_REACH_US = 40 * SECOND_US  # dcgm-exporter refreshes every 30 s.
_SERVING_US = 10 * MINUTE_US

Item = TypeVar("Item")


def gpus_page(database: Database, span: Range, moment_us: int, only: str | None) -> GpusPage:
    before, moment = Range(moment_us - _REACH_US, moment_us), to_datetime(moment_us)
    # The last part of a long range, or the part around the moment.
    charted = span.cut_to(Range(moment_us, moment_us).widened(LONGEST_SAMPLED_US // 2))
    if span.length_us <= LONGEST_SAMPLED_US or not charted.length_us:
        charted = Range(max(span.start_us, span.end_us - LONGEST_SAMPLED_US), span.end_us)
    with database.snapshot() as connection:
        known = _by_node(
            load_hardware(connection, Range(min(span.start_us, moment_us - DAY_US), moment_us)),
            lambda one: one.key.node,
        )
        activity, everyone = load_activity(connection, before.widened(_SERVING_US)), load_replicas(connection)
        serving = (
            everyone[key] for key, one in activity.items() if one.last_end_unix_us > moment_us - _SERVING_US
        )
        replicas = _by_node(serving, lambda one: one.node)
        names = [name for name in {*known, *replicas} if only in (None, name)]
        if only is not None and not names:
            raise NotFoundError(f"nothing is known of a node “{only}” at this time")
        latest = (one.within(before) for one in load_samples_of(connection, names, before))
        series = _by_node((one for one in latest if len(one.samples)), lambda one: one.key.node)
        flags = _by_node(load_flags(connection, span), lambda one: one.node)
        then = [one.incident for _, one in load_all_findings(connection, before)]
        history = load_samples(connection, only, charted) if only else []
        gone = expired_ranges(connection, Data.SAMPLES, before, list(map(stable_id, names)))
    incidents = _by_node(gpus.under_way(then, moment), lambda one: one.node)
    nodes = [
        gpus.node_state(
            name,
            known.get(name, []),
            series.get(name, []),
            replicas.get(name, []),
            flags.get(name, []),
            incidents.get(name, []),
        )
        for name in names
    ]
    return GpusPage(
        moment=moment,
        headline=f"{expiry_note(Data.SAMPLES, gone)} {gpus.headline(nodes)}".strip(),
        nodes=gpus.worst_first(nodes),
        start=to_datetime(charted.start_us),
        end=to_datetime(charted.end_us),
        tracks=_tracks(nodes[0], history, charted) if history else [],
    )


def _by_node(items: Iterable[Item], node_of: Callable[[Item], str | None]) -> dict[str, list[Item]]:
    found: dict[str, list[Item]] = {}
    for item in items:
        if node := node_of(item):
            found.setdefault(node, []).append(item)
    return found


def _tracks(node: NodeState, series: list[Series], span: Range) -> list[Track]:
    steps, culprit = (
        counters.steps_for(span, series),
        next((one.culprit for one in node.incidents if one.culprit), None),
    )
    processes = [one for one in series if one.key.scope == "process"]
    tracks = [
        counters.process_track(steps, panel, [], processes, culprit)
        for panel in (panels.ON_GPU, panels.ON_CPU)
    ]
    return worth_showing(
        [*tracks, *counters.gpu_tracks(steps, [one for one in series if one.key.scope == "gpu"])]
    )

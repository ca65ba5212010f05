"""The GPU page."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import sqlalchemy as sa

from tailgauge.analysis import panels
from tailgauge.analysis.gpu_flags import flags_in, within
from tailgauge.analysis.pages import counters, gpus
from tailgauge.analysis.tracks import worth_showing
from tailgauge.model.gpu_flags import Extent, Flag
from tailgauge.model.incidents import Incident
from tailgauge.model.names import stable_id
from tailgauge.model.pages.gpus import GpusPage, NodeState
from tailgauge.model.retention import Data, expiry_note
from tailgauge.model.samples import Series
from tailgauge.model.times import DAY_US, MINUTE_US, SECOND_US, Range, floor_to, to_datetime
from tailgauge.model.tracks import Track
from tailgauge.model.units import counted
from tailgauge.service.pages.incident import LONGEST_SAMPLED_US
from tailgauge.store import count_queue
from tailgauge.store.database import Database
from tailgauge.store.expired import expired_ranges
from tailgauge.store.gpu_flags import load_flags, load_samples_behind
from tailgauge.store.incidents import load_all_findings
from tailgauge.store.requests import load_replicas
from tailgauge.store.rollups import load_activity
from tailgauge.store.samples import load_samples, load_samples_of
from tailgauge.store.series import load_hardware
from tailgauge_agent.errors import NotFoundError

_REACH_US = 40 * SECOND_US  # dcgm-exporter refreshes every 30 s.
_SERVING_US = 10 * MINUTE_US
_MAX_HOURS_REREAD = 50  # Of one GPU each.
_COUNTED_WITHIN_US = 2 * MINUTE_US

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
            everyone[key]
            for key, one in activity.items()
            # Activity comes by the hour, so it holds replicas that had ended or had not begun.
            if one.last_end_unix_us > moment_us - _SERVING_US
            and one.first_end_unix_us < moment_us + _SERVING_US
        )
        replicas = _by_node(serving, lambda one: one.node)
        in_range = _incidents(connection, span, moment_us)
        incidents = _by_node(in_range, lambda one: one.node)
        names = [name for name in {*known, *replicas, *incidents} if only in (None, name)]
        if only is not None and not names:
            raise NotFoundError(f"nothing is known of a node “{only}” at this time")
        # The flags of a minute are stored once it is over.
        unstored = Range(min(before.start_us, floor_to(moment_us, MINUTE_US)), moment_us)
        samples = load_samples_of(connection, names, unstored)
        latest = (one.within(before) for one in samples)
        series = _by_node((one for one in latest if len(one.samples)), lambda one: one.key.node)
        all_flags = [*_stored_flags(connection, span, only), *flags_in(samples)]
        flags = _by_node(within(all_flags, span), lambda one: one.node)
        settled = span.cut_to(Range(span.start_us, moment_us - _COUNTED_WITHIN_US))
        is_counting = settled.length_us and count_queue.jobs(connection, "node", settled)
        history = load_samples(connection, only, charted) if only else []
        gone = expired_ranges(connection, Data.SAMPLES, before, list(map(stable_id, names)))
    nodes = [
        gpus.node_state(
            name,
            known.get(name, []),
            series.get(name, []),
            replicas.get(name, []),
            flags.get(name, []),
            incidents.get(name, []),
            span,
            moment,
        )
        for name in names
    ]
    sentences = [expiry_note(Data.SAMPLES, gone), gpus.headline(nodes)]
    if only is None and (unplaced := sum(not incident.node for incident in in_range)):
        sentences.append(f"This range also holds {counted(unplaced, 'incident')} on no known node.")
    if is_counting:
        sentences.append("Some of this range's samples are still being searched for faults and throttling.")
    return GpusPage(
        moment=moment,
        headline=" ".join(sentences).strip(),
        nodes=gpus.worst_first(nodes),
        start=to_datetime(charted.start_us),
        end=to_datetime(charted.end_us),
        tracks=_tracks(nodes[0], history, charted) if history else [],
    )


def _incidents(connection: sa.Connection, time_range: Range, moment_us: int) -> list[Incident]:
    """Loads the incidents of the range, and those under way at the moment, which may lie outside it."""
    in_range, near_moment = (
        [finding.incident for _, finding in load_all_findings(connection, part)]
        for part in (time_range, Range(moment_us, moment_us).widened(1))
    )
    return list({incident.id: incident for incident in (*in_range, *near_moment)}.values())


def _stored_flags(connection: sa.Connection, time_range: Range, node: str | None) -> Iterator[Flag]:
    """Loads the range's flags. An hour that has no periods stored gets them from its samples."""
    rereads_left = _MAX_HOURS_REREAD
    flags = load_flags(connection, time_range, node)
    for flag in sorted(flags, key=lambda flag: (flag.extent is Extent.POSSIBLY, flag.last), reverse=True):
        is_hourly = node is not None or not flag.kind.is_routine
        if flag.extent is Extent.THROUGHOUT or not is_hourly or not rereads_left:
            yield flag
            continue
        rereads_left -= 1
        periods = [
            period
            for period in flags_in(load_samples_behind(connection, flag))
            if (period.kind, period.xid_code) == (flag.kind, flag.xid_code)
        ]
        is_whole = periods and periods[0].first <= flag.first and periods[-1].last >= flag.last
        yield from periods if is_whole else [flag]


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

"""Loads the GPU page, which shows the nodes at one moment and their incidents and faults over a range."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import sqlalchemy as sa

from tailgauge.analysis.gpu_flags import clip_gpu_flags, find_gpu_flags
from tailgauge.analysis.pages import counters, panels
from tailgauge.analysis.pages.counters import MAX_SAMPLED_RANGE_US
from tailgauge.analysis.pages.gpus import NodeData, build_node_overview, describe_nodes, sort_nodes
from tailgauge.analysis.pages.tracks import drop_blank_tracks
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.names import make_stable_id
from tailgauge.model.pages.gpus import GpusPage, NodeOverview
from tailgauge.model.pages.tracks import Track
from tailgauge.model.retention import DataKind, describe_expiry
from tailgauge.model.telemetry.gpu_flags import GpuFlag, GpuFlagExtent
from tailgauge.model.telemetry.renames import is_from_prometheus
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import DAY_US, MINUTE_US, SECOND_US, TimeRange, floor_to, to_datetime
from tailgauge.model.units import format_count
from tailgauge.store.db.database import Database
from tailgauge.store.diagnosis.incidents import load_all_findings
from tailgauge.store.latency.engine_queries import load_engine_activity
from tailgauge.store.prometheus.sources import load_max_delay_us
from tailgauge.store.retention.expiry import load_expired_ranges
from tailgauge.store.slo import count_queue
from tailgauge.store.telemetry.dimensions import load_replicas
from tailgauge.store.telemetry.gpu_flags import load_flag_samples, load_gpu_flags
from tailgauge.store.telemetry.rollups import load_activity
from tailgauge.store.telemetry.samples import load_samples, load_samples_for_nodes
from tailgauge.store.telemetry.series import load_hardware_series
from tailgauge_agent.shared.errors import NotFoundError

# Samples up to this old count as the state at the moment. dcgm-exporter refreshes only every 30 s.
_MAX_SAMPLE_AGE_US = 40 * SECOND_US
# Scrapes from Prometheus count up to this age, plus the `delay` with which it is followed. Those of a node's
# exporters are at most the interval apart.
_MAX_SCRAPE_AGE_US = 5 * MINUTE_US
_MAX_SCRAPE_INTERVAL_US = 70 * SECOND_US
# A replica counts as serving at the moment if it has requests within this time of it.
_SERVING_MARGIN_US = 10 * MINUTE_US
# How many hours of one GPU's raw samples a page may read, to find out exactly when a flag was raised.
_MAX_GPU_HOURS_REREAD = 50
# A background job stores the flags. The page warns if samples older than this are still waiting for it.
_MAX_NORMAL_FLAG_DELAY_US = 2 * MINUTE_US


def load_gpus_page(
    database: Database, time_range: TimeRange, moment_us: int, only_node: str | None
) -> GpusPage:
    """Loads the page for every node, or for `only_node` with its charts."""
    latest_range = TimeRange(moment_us - _MAX_SAMPLE_AGE_US, moment_us)
    charted_range = _choose_charted_range(time_range, moment_us)
    with database.snapshot() as connection:
        incidents = _load_incidents(connection, time_range, moment_us)
        nodes = _load_nodes(connection, time_range, latest_range, incidents, only_node)
        if only_node is not None and not nodes:
            raise NotFoundError(f"nothing is known of a node “{only_node}” at this time")
        has_pending_flags = _has_pending_flags(connection, time_range, moment_us)
        charted_series = load_samples(connection, only_node, charted_range) if only_node else []
        node_ids = [make_stable_id(name) for name in nodes]
        expired_ranges = load_expired_ranges(connection, DataKind.SAMPLES, latest_range, node_ids)

    moment = to_datetime(moment_us)
    overviews = [build_node_overview(name, node, time_range, moment) for name, node in nodes.items()]
    sentences = [describe_expiry(DataKind.SAMPLES, expired_ranges), describe_nodes(overviews)]
    nodeless_count = sum(not incident.node for incident in incidents)
    if only_node is None and nodeless_count:
        sentences.append(
            f"This range also holds {format_count(nodeless_count, 'incident')} on no known node."
        )
    if has_pending_flags:
        sentences.append("Some of this range's samples are still being searched for faults and throttling.")
    return GpusPage(
        moment=moment,
        headline=" ".join(sentences).strip(),
        nodes=sort_nodes(overviews),
        tracks=_build_node_tracks(overviews[0], charted_series, charted_range) if charted_series else [],
        start=to_datetime(charted_range.start_us),
        end=to_datetime(charted_range.end_us),
    )


def _choose_charted_range(time_range: TimeRange, moment_us: int) -> TimeRange:
    """Returns a short range whole. Of a long one, it returns the part around the moment, or else its end."""
    around_moment = time_range.clip_to(TimeRange(moment_us, moment_us).widen(MAX_SAMPLED_RANGE_US // 2))
    if time_range.length_us > MAX_SAMPLED_RANGE_US and around_moment.length_us:
        return around_moment
    return TimeRange(max(time_range.start_us, time_range.end_us - MAX_SAMPLED_RANGE_US), time_range.end_us)


def _load_incidents(connection: sa.Connection, time_range: TimeRange, moment_us: int) -> list[Incident]:
    """Loads the incidents in the range, and those under way at the moment, which may lie outside it."""
    findings = [
        *load_all_findings(connection, time_range),
        *load_all_findings(connection, TimeRange(moment_us, moment_us).widen(1)),
    ]
    incidents_by_id = {finding.incident.id: finding.incident for _, finding in findings}
    return list(incidents_by_id.values())


def _load_nodes(
    connection: sa.Connection,
    time_range: TimeRange,
    latest_range: TimeRange,
    incidents: Sequence[Incident],
    only_node: str | None,
) -> dict[str, NodeData]:
    """Loads each node that an agent, a replica or an incident names. `latest_range` ends at the moment."""
    moment_us = latest_range.end_us
    all_nodes: defaultdict[str | None, NodeData] = defaultdict(NodeData)
    # Looking back a day keeps a node on the page after its agent has stopped.
    hardware_range = TimeRange(min(time_range.start_us, moment_us - DAY_US), moment_us)
    for hardware in load_hardware_series(connection, hardware_range):
        all_nodes[hardware.key.node].hardware.append(hardware)
    for replica in _load_serving_replicas(connection, latest_range):
        all_nodes[replica.node].replicas.append(replica)
    for incident in incidents:
        for node in {incident.get_node(part) for part in incident.causes}:
            all_nodes[node].incidents.append(incident)
    nodes = {name: node for name, node in all_nodes.items() if name and only_node in (None, name)}
    if not nodes:
        return nodes

    # A minute's flags are stored only once it is over, so those of the last minute come from its samples.
    recent_range = TimeRange(min(latest_range.start_us, floor_to(moment_us, MINUTE_US)), moment_us)
    recent_series = load_samples_for_nodes(connection, list(nodes), recent_range)
    for series in recent_series:
        latest_series = series.clip_to(latest_range)
        if len(latest_series.samples):
            all_nodes[series.key.node].latest_series.append(latest_series)
    _add_scraped_series(connection, nodes, moment_us)
    flags = [*_load_stored_flags(connection, time_range, only_node), *find_gpu_flags(recent_series)]
    for flag in clip_gpu_flags(flags, time_range):
        all_nodes[flag.node].flags.append(flag)
    return nodes


def _add_scraped_series(connection: sa.Connection, nodes: Mapping[str, NodeData], moment_us: int) -> None:
    """Gives each node that no agent reports from its last scrapes in Prometheus, which arrive later."""
    names = [name for name, node in nodes.items() if all(map(is_from_prometheus, node.latest_series))]
    search_range = TimeRange(moment_us - _MAX_SCRAPE_AGE_US - load_max_delay_us(connection), moment_us)
    scraped_by_node: dict[str, list[Series]] = {}
    for series in load_samples_for_nodes(connection, names, search_range) if names else []:
        recent = series.clip_to(search_range)
        if is_from_prometheus(recent) and len(recent.samples):
            scraped_by_node.setdefault(series.key.node, []).append(recent)
    for name, scraped in scraped_by_node.items():
        last_us = max(series.time_range.end_us for series in scraped)
        latest = (
            series.clip_to(TimeRange(last_us - _MAX_SCRAPE_INTERVAL_US, moment_us)) for series in scraped
        )
        nodes[name].latest_series = [series for series in latest if len(series.samples)]


def _load_serving_replicas(connection: sa.Connection, latest_range: TimeRange) -> list[Replica]:
    moment_us = latest_range.end_us
    nearby = latest_range.widen(_SERVING_MARGIN_US)
    activities = [
        *load_activity(connection, nearby).items(),
        *load_engine_activity(connection, nearby).items(),
    ]
    replicas = load_replicas(connection)
    # Activity is stored by the hour, so it includes replicas that had already ended or not yet begun.
    serving = [
        replicas[replica_id]
        for replica_id, activity in activities
        if activity.last_end_unix_us > moment_us - _SERVING_MARGIN_US
        and activity.first_end_unix_us < moment_us + _SERVING_MARGIN_US
    ]
    return list(dict.fromkeys(serving))


def _load_stored_flags(
    connection: sa.Connection, time_range: TimeRange, only_node: str | None
) -> Iterator[GpuFlag]:
    """Loads the range's flags. If only an hour's first and last report are stored, it reads the samples.

    Only so many hours are reread. Those that may not lie in the range at all come first, then the latest.
    """
    flags = load_gpu_flags(connection, time_range, only_node)
    flags.sort(key=lambda flag: (flag.extent is GpuFlagExtent.POSSIBLY, flag.last), reverse=True)
    rereads_left = _MAX_GPU_HOURS_REREAD
    for flag in flags:
        # For the whole fleet, a routine flag is summed over the range, and so is not one hour's.
        covers_one_hour = only_node is not None or not flag.kind.is_routine
        if flag.extent is not GpuFlagExtent.THROUGHOUT and covers_one_hour and rereads_left:
            rereads_left -= 1
            yield from _reread_flag(connection, flag)
        else:
            yield flag


def _reread_flag(connection: sa.Connection, flag: GpuFlag) -> list[GpuFlag]:
    """Returns a flag's exact periods from its samples, or the flag itself if some of them have expired."""
    periods = [
        period
        for period in find_gpu_flags(load_flag_samples(connection, flag))
        if period.kind == flag.kind and period.xid_code == flag.xid_code
    ]
    is_complete = periods and periods[0].first <= flag.first and periods[-1].last >= flag.last
    return periods if is_complete else [flag]


def _has_pending_flags(connection: sa.Connection, time_range: TimeRange, moment_us: int) -> bool:
    """Returns whether some of the range's samples are overdue for the job that stores their flags."""
    due_range = time_range.clip_to(TimeRange(time_range.start_us, moment_us - _MAX_NORMAL_FLAG_DELAY_US))
    return bool(due_range.length_us and count_queue.load_jobs(connection, "node", due_range))


def _build_node_tracks(node: NodeOverview, all_series: list[Series], time_range: TimeRange) -> list[Track]:
    steps = counters.choose_sample_steps(time_range, all_series)
    culprits = [culprit for incident in node.incidents for culprit in incident.culprits]
    processes = [series for series in all_series if series.key.scope == "process"]
    gpus = [series for series in all_series if series.key.scope == "gpu"]
    tracks = [
        counters.build_process_track(steps, panels.PROCESSES_ON_GPU, [], processes, culprits),
        counters.build_process_track(steps, panels.PROCESSES_ON_CPU, [], processes, culprits),
        *counters.build_gpu_tracks(steps, gpus),
    ]
    return drop_blank_tracks(tracks)

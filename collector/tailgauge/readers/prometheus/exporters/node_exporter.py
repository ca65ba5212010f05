"""Reads how busy and how contended an engine's machine is from node_exporter.

A GPU server has a thousand series of CPU time, which would be most of what is read. So the server averages
them for each minute, and the times of one raw series show which scrape each average came from.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from tailgauge.model.arrays import Floats, Ints
from tailgauge.model.telemetry.samples import Series, SeriesKey
from tailgauge.readers.prometheus.exporters.columns import (
    build_series,
    combine_copies,
    combine_times,
    compute_rates,
    measure_intervals_ms,
    read_at,
)
from tailgauge.readers.prometheus.exporters.labels import (
    AmbiguousJoinError,
    Labels,
    Machine,
    group_series,
    select_machine,
)
from tailgauge.readers.prometheus.exporters.locations import JoinResult, Location, Outcome
from tailgauge.readers.prometheus.exporters.queries import PageQueries
from tailgauge.readers.prometheus.raw_series import RawSeries, merge_raw_series

_UNAME = "node_uname_info"
_CPU = "node_cpu_seconds_total"
_FIRST_CPU = 'cpu="0",mode="idle"'
_UNUSED_MODES = ("idle", "iowait", "steal")
_PRESSURES = {
    f"node_pressure_{name}_waiting_seconds_total": f"{name}_pressure_ratio"
    for name in ("cpu", "io", "memory")
}

# These name what the server has computed. No exporter's metric has a colon in its name.
_MEAN_CPU = "tailgauge:mean_cpu_seconds_total"
_CPU_COUNT = "tailgauge:cpus"
_DISK_PREFIX = "tailgauge:"
# These block devices repeat the work of the disks beneath them, or have no disk at all.
_REAL_DISKS = 'device!~"(loop|ram|zram|dm-|md|sr|nbd).*"'
_DISK_METRICS = ("disk_read_bytes_per_second", "disk_write_bytes_per_second", "disk_io_seconds")
_HOST_SERIES = {
    _UNAME,
    _CPU,
    _MEAN_CPU,
    _CPU_COUNT,
    *_PRESSURES,
    *(_DISK_PREFIX + name for name in _DISK_METRICS),
}
_SERIES_PER_HOST = 8
# The labels in which the series of one target differ.
_NON_TARGET_LABELS = {"cpu", "mode", "nodename", "domainname", "machine", "release", "sysname", "version"}


def select_name_series(series: Iterable[RawSeries]) -> list[RawSeries]:
    return [member for member in series if member.name == _UNAME]


def find_hostname(name_series: Sequence[RawSeries], machine: Machine, engine_labels: Labels) -> str | None:
    """Return what a machine calls itself, if a node_exporter there says so."""
    try:
        matches = select_machine(name_series, machine, engine_labels)
    except AmbiguousJoinError:
        return None
    return matches[0].labels.get("nodename") if matches else None


def fetch(queries: PageQueries, machines: Collection[Machine]) -> list[RawSeries]:
    series = queries.find_on_machines(f'__name__="{_UNAME}"', machines)
    # Some allow-lists drop the series with the machine's name.
    first_cpus = queries.find_on_machines(f'__name__="{_CPU}",{_FIRST_CPU}', machines)
    instances = {member.labels.get("instance", "") for member in (*series, *first_cpus)}
    for matcher in queries.split("instance", instances, _SERIES_PER_HOST):
        clocks = queries.read_samples([_CPU], matcher, _FIRST_CPU)
        series += queries.read_samples(_PRESSURES, matcher)
        mean_cpu = f'avg without (cpu) ({_CPU}{{{matcher},mode=~"{"|".join(_UNUSED_MODES)}"}})'
        series += _evaluate_at_scrapes(queries, _MEAN_CPU, mean_cpu, clocks)
        cpu_count = f'count without (cpu, mode) ({_CPU}{{{matcher},mode="idle"}})'
        counts = queries.evaluate(f"max_over_time({cpu_count}[{queries.range}:5m])")
        series += [replace(count, name=_CPU_COUNT) for count in counts]
        for metric, promql in zip(_DISK_METRICS, _build_disk_queries(matcher), strict=True):
            series += _evaluate_at_scrapes(queries, _DISK_PREFIX + metric, promql, clocks)
    return series


def _build_disk_queries(matcher: str) -> list[str]:
    """Return the PromQL of `_DISK_METRICS`, each for the last interval between two scrapes."""

    def add_rates(*names: str) -> str:
        rates = (f"irate(node_disk_{name}_total{{{matcher},{_REAL_DISKS}}}[3m])" for name in names)
        return f"({' + '.join(rates)})"

    io_seconds = add_rates("read_time_seconds", "write_time_seconds")
    return [
        f"sum without (device) {add_rates('read_bytes')}",
        f"sum without (device) {add_rates('written_bytes')}",
        f"max without (device) ({io_seconds} / ({add_rates('reads_completed', 'writes_completed')} > 0))",
    ]


def _evaluate_at_scrapes(
    queries: PageQueries, name: str, promql: str, clocks: Sequence[RawSeries]
) -> list[RawSeries]:
    """Evaluate an expression each minute and at the page's end, and give each value its scrape's time."""
    clocks_by_target = group_series(clocks, _identify_target)
    results = [*queries.evaluate(f"({promql})[{queries.range}:1m]"), *queries.evaluate(promql)]
    retimed = []
    for result in results:
        for clock in clocks_by_target.get(_identify_target(result.labels), ()):
            scrapes = np.searchsorted(clock.time_unix_ms, result.time_unix_ms, side="right") - 1
            has_scrape = scrapes >= 0
            retimed.append(
                RawSeries(
                    name, result.labels, clock.time_unix_ms[scrapes[has_scrape]], result.values[has_scrape]
                )
            )
    return merge_raw_series(retimed)


def _identify_target(labels: Labels) -> frozenset[tuple[str, str]]:
    return frozenset((name, value) for name, value in labels.items() if name not in _NON_TARGET_LABELS)


def join(
    series: Sequence[RawSeries],
    locations: Sequence[Location],
    nodes_with_containers: Collection[str],
    start_ms: int,
    end_ms: int,
) -> JoinResult:
    """Return a `host` series for each node that has an engine."""
    result = JoinResult()
    by_target = group_series((member for member in series if member.name in _HOST_SERIES), _identify_target)
    # One series stands for each target, and for each name that its machine has had.
    representatives = [
        representative
        for members in by_target.values()
        for representative in select_name_series(members) or members[:1]
    ]
    locations_by_node: dict[str, list[Location]] = {}
    for location in locations:
        locations_by_node.setdefault(location.node, []).append(location)
    for node, on_node in locations_by_node.items():
        machine = Machine(
            on_node[0].machine.node, frozenset().union(*(each.machine.hosts for each in on_node))
        )
        try:
            matches = select_machine(representatives, machine, on_node[0].target_labels)
        except AmbiguousJoinError:
            for location in on_node:
                result.record(location, Outcome.AMBIGUOUS)
            continue
        targets = dict.fromkeys(_identify_target(match.labels) for match in matches)
        labels = {"processes_visible": str(node in nodes_with_containers).lower()} | on_node[
            0
        ].simulated_label
        host = _convert(
            [member for target in targets for member in by_target[target]], on_node, labels, start_ms, end_ms
        )
        result.series += host
        for location in on_node if host else ():
            result.record(location, Outcome.JOINED)
    return result


def _convert(
    series: Sequence[RawSeries],
    locations: Sequence[Location],
    labels: dict[str, str],
    start_ms: int,
    end_ms: int,
) -> list[Series]:
    by_name: dict[str, list[RawSeries]] = {}
    for member in series:
        by_name.setdefault(member.name, []).append(member)
    scraped = [member for name in (*_PRESSURES, _CPU) for member in by_name.get(name, ())]
    scraped = scraped or by_name.get(_MEAN_CPU, [])
    if not scraped:
        return []
    times_ms = combine_times(scraped)
    columns = {
        metric: np.minimum(compute_rates(combine_copies(by_name[name]), times_ms), 1)
        for name, metric in _PRESSURES.items()
        if name in by_name
    }
    columns |= _compute_cpu_ratios(by_name.get(_MEAN_CPU) or by_name.get(_CPU, []), times_ms)
    for metric in _DISK_METRICS:
        if copies := by_name.get(_DISK_PREFIX + metric):
            columns[metric] = np.fmax.reduce([read_at(copy, times_ms) for copy in copies])
    counts = [round(count.values[-1]) for count in by_name.get(_CPU_COUNT, ())]
    if cpu_count := max(
        counts, default=len(group_series(by_name.get(_CPU, ()), lambda each: each.get("cpu")))
    ):
        labels = labels | {"cpus": str(cpu_count)}
    is_wanted = (times_ms > start_ms) & (times_ms <= end_ms)
    # An address can pass to another machine once the engine's is gone.
    is_wanted &= np.any([location.mark_running(times_ms) for location in locations], axis=0)
    key = SeriesKey(locations[0].node, "host", "host", None)
    return build_series(key, labels, times_ms, measure_intervals_ms(times_ms), columns, is_wanted)


def _compute_cpu_ratios(series: Sequence[RawSeries], times_ms: Ints) -> dict[str, Floats]:
    """Return the host's busy time and steal, from the seconds of each CPU or from their mean."""
    by_mode = group_series(series, lambda labels: labels.get("mode"))
    ratios = {
        mode: np.mean(
            [
                compute_rates(combine_copies(copies), times_ms)
                for copies in group_series(by_mode[mode], lambda labels: labels.get("cpu", "")).values()
            ],
            axis=0,
        )
        for mode in _UNUSED_MODES
        if mode in by_mode
    }
    if "idle" not in ratios:
        return {}
    # The kernel's count of time in iowait can fall a little.
    busy_ratio = 1 - ratios["idle"] - np.nan_to_num(ratios.get("iowait", 0)) - ratios.get("steal", 0)
    columns = {"cpu_busy_ratio": np.maximum(busy_ratio, 0)}
    return columns | ({"cpu_steal_ratio": ratios["steal"]} if "steal" in ratios else {})

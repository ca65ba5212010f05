"""Decides which samples count where Prometheus and an agent have both read the same thing.

The agent's readings are finer, so they win for exactly the times that they cover. Prometheus's fill in the
rest. Files and the collector both use this, so the order in which the two arrive makes no difference.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tailgauge.model.arrays import Ints, Mask
from tailgauge.model.telemetry.renames import SeriesOutline, find_renames, is_from_prometheus, rename_series
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.samples import MetricMatrix, Samples, Series, merge_samples, merge_series
from tailgauge.model.times import PLAUSIBLE_TIMES
from tailgauge_agent.shared.protocol import BUCKET_METRICS, INCREMENT_METRICS, LATENCY_SCOPE

# Samples never follow each other to the millisecond, so a pause must be longer than this to be one.
_MAX_JITTER_MS = 1500
# An agent that has just started needs a few rounds to measure a process.
_MAX_HANDOVER_MS = 10_000
_MIN_BUSY_RATIO = 0.8  # A process stands for its pod if it uses this share of the pod's CPU time.
_BUCKETS = frozenset(BUCKET_METRICS)
_NEVER_MS = 2**62


def merge_origins(series: Sequence[Series], traced: Sequence[Replica] = ()) -> list[Series]:
    """Returns all the series of a recording with one name for each thing, and one sample for each moment.

    `traced` are its replicas with spans. Series with the same key must already be merged within each origin,
    and not across the two.
    """
    outlines = [SeriesOutline(part.key, part.labels, part.time_range) for part in series if len(part.samples)]
    lifetimes = dict.fromkeys(traced, PLAUSIBLE_TIMES)
    traced_names = {replica.deployment for replica in traced}
    names = {outline.labels.get("deployment") for outline in outlines}
    renames = find_renames(outlines, lifetimes, lambda name: name in traced_names, lambda name: name in names)
    return prefer_agent([rename_series(part, renames) for part in series])


def prefer_agent(series: Sequence[Series]) -> list[Series]:
    """Cuts what an agent has covered out of the series from Prometheus, which must have its names.

    What is left of such a series joins the agent's, so that a change of origin does not look like a restart.
    """
    watched_by_node: dict[str, list[Series]] = {}
    for watched in series:
        if not is_from_prometheus(watched) and len(watched.samples):
            watched_by_node.setdefault(watched.key.node, []).append(watched)
    kept: list[Series] = []
    contested: list[Series] = []
    for part in series:
        is_contested = is_from_prometheus(part) and part.key.node in watched_by_node
        (contested if is_contested else kept).append(part)
    if not contested:
        return kept
    remainders = [
        remainder
        for scraped in contested
        for remainder in _find_remainders(scraped, watched_by_node[scraped.key.node])
        if len(remainder.samples)
    ]
    return merge_series([*kept, *remainders])


def _find_remainders(scraped: Series, watched: Sequence[Series]) -> Iterator[Series]:
    """Yields the samples of a series that no agent covers, under the key and labels that they should have."""
    counterparts = sorted(_find_counterparts(scraped, watched), key=lambda series: series.time_range)
    covering = _find_process_watchers(scraped, watched) if scraped.key.scope == "process" else counterparts
    samples = scraped.samples
    if covering:
        covered = [series.samples for series in covering]
        if scraped.key.scope == "gpu":
            # On many GPUs, dcgm-exporter has counters that the agent cannot read. Those stay.
            known = {
                name for part in covered for name, values in part.values.items() if np.isfinite(values).any()
            }
            others = _select_metrics(samples, samples.values.keys() - known)
            samples = merge_samples([subtract_samples(_select_metrics(samples, known), covered), others])
        else:
            samples = subtract_samples(samples, covered)
    if not counterparts:
        if len(samples) and (process := _find_busy_process(scraped, watched)):
            goes_on = _mark_unbroken_with(samples, process.samples)
            yield replace(process, samples=samples[goes_on])
            samples = samples[~goes_on]
        yield replace(scraped, samples=samples)
        return
    # The agent has a series for each run of the engine. A sample joins the last one that began before it.
    later_starts_ms = [series.time_range.start_us // 1000 for series in counterparts[1:]]
    positions = np.searchsorted(later_starts_ms, samples.time_unix_ms)
    for position, counterpart in enumerate(counterparts):
        yield replace(counterpart, samples=samples[positions == position])


def _find_counterparts(scraped: Series, watched: Sequence[Series]) -> list[Series]:
    """Returns the agent's series of the thing that a series from Prometheus measures."""
    same_scope = [series for series in watched if series.key.scope == scraped.key.scope]
    if scraped.key.scope == "host":
        return same_scope
    if scraped.key.scope == "gpu":
        return [series for series in same_scope if series.key.id == scraped.key.id]
    same_engine = [series for series in same_scope if _is_same_engine(series, scraped)]
    if scraped.key.scope == "process":
        # The engine's container stands for its main process, whose id the engine's series has too.
        main_ids = {series.key.id.partition("/")[0] for series in watched if series.key.scope == "engine"}
        same_gpu = [series for series in same_engine if series.key.gpu == scraped.key.gpu]
        main = [series for series in same_gpu if series.key.id in main_ids]
        return main or same_gpu or ([] if scraped.key.gpu else same_engine)
    if scraped.key.scope == LATENCY_SCOPE:
        same_engine = [
            series
            for series in same_engine
            if all(
                series.labels.get(name) == scraped.labels.get(name) for name in ("metric", "edges_seconds")
            )
        ]
    same_rank = [series for series in same_engine if series.labels.get("rank") == scraped.labels.get("rank")]
    return same_rank or same_engine


def _is_same_engine(watched: Series, scraped: Series) -> bool:
    if "deployment" not in scraped.labels:
        return False
    shared = watched.labels.keys() & scraped.labels.keys() & {"replica", "pod", "namespace"}
    return all(watched.labels.get(name) == scraped.labels[name] for name in {"deployment", *shared})


def _find_busy_process(container: Series, watched: Sequence[Series]) -> Series | None:
    """Returns the agent's process that does nearly all the work of another container's pod, if one does.

    A neighbor that is busy while the origin changes then stays one culprit.
    """
    if container.key.scope != "process" or "pod" not in container.labels:
        return None
    in_pod = [
        series
        for series in watched
        if (series.key.scope, series.key.gpu) == ("process", container.key.gpu)
        and all(series.labels.get(name) == container.labels.get(name) for name in ("pod", "namespace"))
    ]
    cores = [float(np.nansum(series.samples.values.get("cpu_cores", 0))) for series in in_pod]
    if not in_pod or max(cores) < _MIN_BUSY_RATIO * sum(cores):
        return None
    return in_pod[int(np.argmax(cores))]


def _mark_unbroken_with(samples: Samples, others: Samples) -> Mask:
    """Marks the samples that lead to or from one of the others without a pause."""
    pause_starts_ms, _ = _find_pauses([samples, others], _MAX_HANDOVER_MS)
    periods, other_periods = (
        np.searchsorted(pause_starts_ms, part.time_unix_ms) for part in (samples, others)
    )
    return np.isin(periods, other_periods)


def _find_process_watchers(scraped: Series, watched: Sequence[Series]) -> list[Series]:
    """Returns the series of the host or the GPU on which an agent sees every process.

    An agent leaves out idle processes, so it covers a process's time even where it has no sample of it.
    """
    gpu = scraped.key.gpu
    return [
        series
        for series in watched
        if (series.key.scope == "gpu" and series.key.id == gpu if gpu else series.key.scope == "host")
        and series.labels.get("processes_visible") != "false"
    ]


def _select_metrics(samples: Samples, names: Container[str]) -> Samples:
    """Returns only these metrics, at the times at which any of them is known."""
    values = {name: values for name, values in samples.values.items() if name in names}
    selected = replace(samples, values=values)
    return selected[np.asarray(~np.isnan(selected.matrix.rows).all(axis=0))]


def subtract_samples(samples: Samples, others: Iterable[Samples]) -> Samples:
    """Returns the samples without the time that the others cover.

    A sample that is partly covered is shortened. It keeps its rates and levels, and its share of its counts.
    """
    pause_starts_ms, pause_ends_ms = _find_pauses(list(others))
    ends_ms = samples.time_unix_ms
    starts_ms = ends_ms - samples.interval_ms
    # Each sample gives one piece for each pause that it overlaps.
    first_pauses = np.searchsorted(pause_ends_ms, starts_ms, side="right")
    piece_counts = np.maximum(np.searchsorted(pause_starts_ms, ends_ms) - first_pauses, 0)
    sources = np.repeat(np.arange(len(samples)), piece_counts)
    first_pieces = np.cumsum(piece_counts) - piece_counts
    pauses = first_pauses[sources] + np.arange(len(sources)) - first_pieces[sources]
    piece_ends_ms = np.minimum(ends_ms[sources], pause_ends_ms[pauses])
    lengths_ms = piece_ends_ms - np.maximum(starts_ms[sources], pause_starts_ms[pauses])
    shares = lengths_ms / samples.interval_ms[sources]

    names = samples.matrix.names
    rows = samples.matrix.rows[:, sources]
    rows[[name in INCREMENT_METRICS for name in names]] *= shares
    # Rounding the running total keeps each count whole, and their sum right.
    buckets = [name in _BUCKETS for name in names]
    counts = np.diff(np.nancumsum(rows[buckets], axis=0, dtype=float).round(), axis=0, prepend=0)
    rows[buckets] = np.where(np.isnan(rows[buckets]), np.nan, counts)
    pieces = Samples(piece_ends_ms, lengths_ms, MetricMatrix(names, rows))
    return merge_samples([pieces[(shares == 1) | (lengths_ms > _MAX_JITTER_MS)]])


def _find_pauses(parts: Sequence[Samples], max_ignored_ms: int = _MAX_JITTER_MS) -> tuple[Ints, Ints]:
    """Returns the starts and the ends of the times that no sample covers, including all before and after."""
    ends_ms = np.concatenate([[-_NEVER_MS], *(part.time_unix_ms for part in parts), [_NEVER_MS]])
    starts_ms = ends_ms - np.concatenate([[0], *(part.interval_ms for part in parts), [0]])
    order = np.argsort(starts_ms)
    pause_starts_ms = np.maximum.accumulate(ends_ms[order])[:-1]
    pause_ends_ms = starts_ms[order][1:]
    is_pause = pause_ends_ms > pause_starts_ms + max_ignored_ms
    return pause_starts_ms[is_pause], pause_ends_ms[is_pause]


def replace_samples(stored: Samples, arriving: Samples, scope: str) -> Samples:
    """Combines an earlier reading of a series from Prometheus with a later one, which wins.

    Scrapes can reach Prometheus late or in parts, and two servers scrape at different moments. So the later
    reading may have other values, and may divide the same time into other samples.
    """
    is_repeated = np.isin(stored.time_unix_ms, arriving.time_unix_ms)
    repeated, others = stored[is_repeated], stored[~is_repeated]
    parts = [arriving]
    if scope != LATENCY_SCOPE:  # There, a bucket without a value is empty and not unknown.
        positions = np.searchsorted(arriving.time_unix_ms, repeated.time_unix_ms)
        parts.append(repeated[repeated.interval_ms == arriving.interval_ms[positions]])

    # A failed scrape lies within the next good one's interval. It stays, because they share no metric.
    is_known = ~np.isnan(others.matrix.rows)
    layouts, layout_indexes = np.unique(is_known, axis=1, return_inverse=True)
    for index, layout in enumerate(layouts.T):
        names = {name for name, has_value in zip(others.matrix.names, layout, strict=True) if has_value}
        parts.append(
            subtract_samples(others[layout_indexes.ravel() == index], [_select_metrics(arriving, names)])
        )
    return merge_samples(parts)

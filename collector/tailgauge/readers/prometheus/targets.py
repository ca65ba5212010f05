"""Sorts engines' raw series by scrape target, and separates the target's labels from each series' own."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from tailgauge.model.arrays import Ints
from tailgauge.readers.prometheus.raw_series import RawSeries, find_latest_before, merge_raw_series
from tailgauge_agent.shared.engines.registry import ALL_SERIES
from tailgauge_agent.shared.engines.series import ENGINE_SERIES_NAMES, find_engine_kind, normalize_series_name
from tailgauge_agent.shared.engines.spec import EngineSpec
from tailgauge_agent.shared.engines.vllm import CACHE_INFO_SERIES

UP_SERIES = "up"
BUCKET_NAMES = {name for name in ENGINE_SERIES_NAMES if name.endswith("_bucket")}
SCALAR_NAMES = {*ENGINE_SERIES_NAMES - BUCKET_NAMES, CACHE_INFO_SERIES}

_MODEL_LABEL = "model_name"
_RELAYED_LABEL = "exported_instance"
# Every series of an engine may have these, and yet they do not tell one target from another.
_OWN_LABELS = {
    "le",
    _MODEL_LABEL,
    *ALL_SERIES.data_parallel_rank_labels,
    *ALL_SERIES.duplicate_rank_labels,
    *ALL_SERIES.breakdown_labels,
}
# These always describe the target, even if some series at the same address lack them.
_TARGET_LABELS = {"cluster", "namespace", "pod", "node", _RELAYED_LABEL}
# Where a relay is scraped, these describe the relay.
_SCRAPE_LABELS = {"job", "instance", "namespace", "pod", "container", "node"}

Address = tuple[str, str]  # The labels `job` and `instance`.

_normalize_name = lru_cache(maxsize=1024)(normalize_series_name)


@dataclass(eq=False)
class Target:
    """What one scrape job has stored about one model of one engine."""

    labels: Mapping[str, str]  # Those that all of its series share, except for the model.
    label_names: frozenset[str]  # Also those that only other targets at its address have.
    kind: EngineSpec
    model: str | None
    scalars: list[RawSeries]  # All but the buckets, under the engine's own names and with their own labels.
    up: RawSeries | None = None
    buckets: list[RawSeries] = field(default_factory=list)
    original: "Target | None" = None  # Set if that target scrapes the same engine at another address.

    @cached_property
    def scrape_times_ms(self) -> Ints:
        """The times of the scrapes that gave any value. A marker of staleness is NaN, and so is none."""
        first, *others = (series.time_unix_ms[np.isfinite(series.values)] for series in self.scalars)
        other_times_ms = [times_ms for times_ms in others if not np.array_equal(times_ms, first)]
        return np.unique(np.concatenate([first, *other_times_ms])) if other_times_ms else first

    @property
    def address(self) -> Address:
        return _get_address(self.labels)

    @cached_property
    def engine_labels(self) -> Mapping[str, str]:
        """The labels that say where the engine runs.

        A relay, such as an OpenTelemetry Collector or a Pushgateway, serves the series of many engines.
        Prometheus then puts "exported_" before those of their labels that the relay's target has too.
        """
        if _RELAYED_LABEL not in self.labels:
            return self.labels
        return {
            name.removeprefix("exported_"): value
            for name, value in self.labels.items()
            if name not in _SCRAPE_LABELS
        }

    @property
    def last_attempt_ms(self) -> int:
        """The time of the last scrape, whether it succeeded or failed."""
        failures_ms = self.up.time_unix_ms[self.up.values == 0] if self.up else ()
        return int(max([self.scrape_times_ms[-1], *failures_ms[-1:]]))

    def find_last_scrapes_ms(self, times_ms: Ints) -> Ints:
        """Returns the time of the last scrape up to each of these times, or 0 if there was none."""
        return find_latest_before(self.scrape_times_ms, times_ms + 1)

    def owns(self, series: RawSeries) -> bool:
        """Whether a series, with all of its labels, is from this target."""
        return (
            self.labels.items() <= series.labels.items()
            and len(self.label_names.intersection(series.labels)) == len(self.labels)
            and series.labels.get(_MODEL_LABEL, self.model) == self.model
        )


def find_targets(all_series: Iterable[RawSeries]) -> list[Target]:
    """Returns the engines' targets, with their scalar series and their `up`.

    Where several are one engine's, the one to prefer comes first. A bucket shows that its job keeps buckets.
    """
    jobs_with_buckets = set()
    scalars_by_address: dict[Address, list[RawSeries]] = {}
    ups_by_address: dict[Address, list[RawSeries]] = {}
    for series in all_series:
        if series.name == UP_SERIES:
            ups_by_address.setdefault(_get_address(series.labels), []).append(series)
        elif _normalize_name(series.name) in SCALAR_NAMES:
            scalars_by_address.setdefault(_get_address(series.labels), []).append(series)
        elif _normalize_name(series.name) in BUCKET_NAMES:
            jobs_with_buckets.add(series.labels.get("job"))

    targets = []
    for address, scalars in scalars_by_address.items():
        for target in _split_address(scalars):
            if _RELAYED_LABEL not in target.labels:  # A relay's `up` says nothing of the engine.
                target.up = _find_up(target, ups_by_address.get(address, ()))
            targets.append(target)
    return sorted(
        targets, key=lambda target: _rank_target(target, target.labels.get("job") in jobs_with_buckets)
    )


def add_buckets(targets: Sequence[Target], all_series: Iterable[RawSeries], step_ms: int = 0) -> None:
    """Gives each target the series of its histograms' buckets.

    With `step_ms`, the series have the last value of each step, at the step's end. It is moved to its scrape.
    """
    targets_by_address: dict[Address, list[Target]] = {}
    for target in targets:
        targets_by_address.setdefault(target.address, []).append(target)
    for series in all_series:
        if _normalize_name(series.name) in BUCKET_NAMES:
            for target in targets_by_address.get(_get_address(series.labels), ()):
                if target.owns(series):
                    own = _keep_own_labels(series, target.label_names)
                    target.buckets.append(_move_to_scrapes(own, target, step_ms) if step_ms else own)


def _move_to_scrapes(series: RawSeries, target: Target, step_ms: int) -> RawSeries:
    times_ms = target.find_last_scrapes_ms(series.time_unix_ms)
    is_in_step = times_ms > series.time_unix_ms - step_ms
    return RawSeries(series.name, series.labels, times_ms[is_in_step], series.values[is_in_step])


def _get_address(labels: Mapping[str, str]) -> Address:
    return labels.get("job", ""), labels.get("instance", "")


def _split_address(scalars: Sequence[RawSeries]) -> Iterable[Target]:
    """Yields the targets at one address: pods that had it in turn, Ray's replicas, or two Prometheuses'."""
    common_names = set.intersection(*(set(series.labels) for series in scalars)) - _OWN_LABELS
    label_names = frozenset(common_names | _TARGET_LABELS)
    scalars_by_labels: dict[frozenset[tuple[str, str]], list[RawSeries]] = {}
    for series in scalars:
        labels = frozenset(item for item in series.labels.items() if item[0] in label_names)
        scalars_by_labels.setdefault(labels, []).append(series)

    for labels, group in scalars_by_labels.items():
        models = {series.labels.get(_MODEL_LABEL) for series in group}
        lifetimes_ms = {model: _find_lifetime_ms(group, model) for model in models - {None} or models}
        for model in lifetimes_ms:
            own = [series for series in group if series.labels.get(_MODEL_LABEL) == model]
            if model:
                without_model = (series for series in group if _MODEL_LABEL not in series.labels)
                own += [_keep_times_of_model(series, model, lifetimes_ms) for series in without_model]
            own = merge_raw_series(_keep_own_labels(series, label_names) for series in own)
            if kind := find_engine_kind({series.name for series in own}):
                target = Target(dict(sorted(labels)), label_names, kind, model, own)
                if len(target.scrape_times_ms):
                    yield target


def _find_lifetime_ms(all_series: Sequence[RawSeries], model: str | None) -> tuple[int, int]:
    times_ms = [series.time_unix_ms for series in all_series if series.labels.get(_MODEL_LABEL) == model]
    return min(times[0] for times in times_ms), max(times[-1] for times in times_ms)


def _keep_times_of_model(
    series: RawSeries, model: str, lifetimes_ms: Mapping[str | None, tuple[int, int]]
) -> RawSeries:
    """Returns the part of a series without a model from when the server had this model and no other."""
    times_ms = series.time_unix_ms
    is_kept = np.ones(len(times_ms), bool)
    for other_model, (first_ms, last_ms) in lifetimes_ms.items():
        is_kept &= ((times_ms >= first_ms) & (times_ms <= last_ms)) == (other_model == model)
    return replace(series, time_unix_ms=times_ms[is_kept], values=series.values[is_kept])


def _keep_own_labels(series: RawSeries, target_label_names: frozenset[str]) -> RawSeries:
    labels = {label: value for label, value in series.labels.items() if label not in target_label_names}
    if "le" in labels:
        labels["le"] = _normalize_edge(labels["le"])
    return RawSeries(_normalize_name(series.name), labels, series.time_unix_ms, series.values)


@lru_cache(maxsize=1024)
def _normalize_edge(text: str) -> str:
    """Returns one spelling of a bucket's edge. Prometheus 3 stores "1" as "1.0"."""
    with suppress(ValueError):
        return repr(float(text))
    return text


def _find_up(target: Target, ups: Iterable[RawSeries]) -> RawSeries | None:
    matching = merge_raw_series(
        replace(up, labels={})
        for up in ups
        if all(target.labels.get(label, value) == value for label, value in up.labels.items())
    )
    return matching[0] if matching else None


def _rank_target(target: Target, has_buckets: bool) -> tuple[object, ...]:
    """Returns a sort key that does not depend on the range read. Targets that say the most come first."""
    has_sums = any(series.name.endswith("_sum") for series in target.scalars)
    return not has_buckets, not has_sums, -len(target.labels), list(target.labels.items()), target.model or ""

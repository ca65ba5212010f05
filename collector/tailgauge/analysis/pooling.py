"""Decides which senders at one vantage are added up.

Two gateways side by side each see a part of the traffic, and form one view. A tap behind a gateway sees the
gateway's requests again, and stays a view of its own. The latest requests that both could have seen decide.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np
import pandas as pd

from tailgauge.analysis.legs import SKEW_US, keyed
from tailgauge.model.requests import SYNTHETIC_SOURCES, Replica, Vantage, successful
from tailgauge.model.times import SECOND_US, Range
from tailgauge_agent import protocol

SAMPLE_REQUESTS = 300

_MIN_SHARED_IDS_RATIO = 0.1
_MIN_LOOKALIKES_RATIO = 0.5
_MIN_ENGINE_LOOKALIKES_RATIO = 0.1  # Well above what requests of varied sizes share by chance.
_MIN_VARIETY_RATIO = 0.5  # Of distinct sizes among requests, for a size to tell them apart.
_MIN_ENGINE_COVERAGE_RATIO = 0.8
_HOP_SECONDS = 0.25  # What a proxy may add to a request's length.

_Sender = Sequence[Replica]  # All that one program sends in one dialect, about any model.


class RequestSource(Protocol):
    """Where the requests are: in memory, or in the database."""

    @property
    def lifetimes(self) -> Mapping[int, Range]:
        """By replica, from its first request's end to its last."""

    def latest(self, replica_ids: list[int], time_range: Range) -> pd.DataFrame:
        """The last `SAMPLE_REQUESTS` in the range, or fewer."""

    def count(self, replica_ids: list[int], time_range: Range) -> int: ...


class RecordedRequests:
    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame

    @cached_property
    def lifetimes(self) -> dict[int, Range]:
        ends_us = self._frame.groupby("replica_id")["end_unix_us"].agg(["min", "max"])
        return {key: Range(first_us, last_us + 1) for key, first_us, last_us in ends_us.itertuples()}

    def latest(self, replica_ids: list[int], time_range: Range) -> pd.DataFrame:
        return self._select(replica_ids, time_range).nlargest(SAMPLE_REQUESTS, "end_unix_us")

    def count(self, replica_ids: list[int], time_range: Range) -> int:
        return len(self._select(replica_ids, time_range))

    def _select(self, replica_ids: list[int], time_range: Range) -> pd.DataFrame:
        return _within(self._frame[self._frame["replica_id"].isin(replica_ids)], time_range)


def pool_views(replicas: Iterable[Replica], source: RequestSource) -> Iterator[Replica]:
    """Yields the replicas whose `view` changes. Give it all the replicas of each deployment."""
    places: dict[tuple[str, Vantage], dict[tuple[str, str], list[Replica]]] = defaultdict(dict)
    for replica in replicas:
        if replica.source not in SYNTHETIC_SOURCES:
            name = (replica.origin.source, replica.provisional_name or replica.deployment)
            places[replica.deployment, replica.vantage].setdefault(name, []).append(replica)
    for (deployment, vantage), by_name in places.items():
        engines = [] if vantage is Vantage.ENGINE else places.get((deployment, Vantage.ENGINE), {}).values()
        # Taps come last, so that gateways side by side are added to each other and not to their taps.
        names = sorted(by_name, key=lambda name: (name[0] == protocol.TAP_SOURCE, name))
        pools: list[list[_Sender]] = []
        for sender in (by_name[name] for name in names):
            for pool in pools:
                if not any(_see_same_requests(sender, member, engines, source) for member in pool):
                    pool.append(sender)
                    break
            else:
                pools.append([sender])
        yield from _name_views(pools)


def _name_views(pools: Sequence[Sequence[_Sender]]) -> Iterator[Replica]:
    uses: Counter[str] = Counter()
    for pool in pools:
        sources = sorted({sender[0].origin.source for sender in pool})
        name = " and ".join(sources) if all(sources) else ""  # An engine's own view has no name.
        uses[name] += 1
        if uses[name] > 1:
            name = f"{name} {uses[name]}".strip()
        for replica in (replica for sender in pool for replica in sender):
            if replica.viewpoint.source != name:
                yield replace(replica, view=None if name == replica.origin.source else name)


def _see_same_requests(
    first: _Sender, second: _Sender, engines: Collection[_Sender], source: RequestSource
) -> bool:
    lifetimes = source.lifetimes
    first_life, second_life = (_lifetime(sender, lifetimes) for sender in (first, second))
    if not (first_life and second_life):
        return first[0].viewpoint != second[0].viewpoint
    shared_life = first_life.widened(SKEW_US).cut_to(second_life.widened(SKEW_US))
    if not shared_life.length_us:
        return False
    samples = [source.latest(_ids(sender), shared_life) for sender in (first, second)]
    if any(sample.empty for sample in samples):
        # The requests have expired, or one sender was silent while the other ran.
        has_expired = all(sample.empty for sample in samples)
        return has_expired and first[0].viewpoint != second[0].viewpoint
    # A full sample may reach back less far than the other.
    starts_us = [int(sample["end_unix_us"].min()) for sample in samples if len(sample) == SAMPLE_REQUESTS]
    first_us = min(int(sample["end_unix_us"].min()) for sample in samples) - SKEW_US
    window = Range(max(starts_us, default=first_us), shared_life.end_us)
    if _share_ids(*samples):
        return True
    smaller, larger = sorted((_within(sample, window) for sample in samples), key=len)
    if smaller.empty:
        return first[0].viewpoint != second[0].viewpoint
    has_varied_sizes = _is_varied(smaller[["prompt_tokens", "output_tokens"]])
    if has_varied_sizes and _lookalike_ratio(smaller, larger, SKEW_US) >= _MIN_LOOKALIKES_RATIO:
        return True
    if _was_joined_by_id(first) and _was_joined_by_id(second):
        return False
    # Where the engines' spans line up with both, no clock keeps the two from looking alike. This comes before
    # the engines' count, which is too low if their traces are sampled.
    if has_varied_sizes and engines:
        at_engines = source.latest([key for engine in engines for key in _ids(engine)], window)
        ratios = (_lookalike_ratio(sample, at_engines, SKEW_US) for sample in (smaller, larger))
        if min(ratios) >= _MIN_ENGINE_LOOKALIKES_RATIO:
            return False
    # The engines have served either about as many as the larger one saw, or about as many as both did.
    served = max((source.count(_ids(engine), window) for engine in engines), default=0)
    fewer, more = sorted(len(successful(sample)) for sample in (smaller, larger))
    if fewer and served >= _MIN_ENGINE_COVERAGE_RATIO * more:
        return served < more + fewer / 2
    has_varied_lengths = _is_varied(smaller[["duration_seconds"]].round(1))
    max_end_gap_us = SKEW_US if has_varied_lengths else _HOP_SECONDS * SECOND_US
    return _lookalike_ratio(smaller, larger, max_end_gap_us) >= _MIN_LOOKALIKES_RATIO


def _ids(sender: _Sender) -> list[int]:
    """Of those whose requests count. Legs count through the whole that they are joined into."""
    return [replica.id for replica in sender if not replica.role]


def _lifetime(sender: _Sender, lifetimes: Mapping[int, Range]) -> Range | None:
    known = [lifetimes[key] for key in _ids(sender) if key in lifetimes]
    if not known:
        return None
    return Range(min(life.start_us for life in known), max(life.end_us for life in known))


def _within(requests: pd.DataFrame, time_range: Range) -> pd.DataFrame:
    return requests[requests["end_unix_us"].between(*time_range, inclusive="left")]


def _was_joined_by_id(sender: _Sender) -> bool:
    """Such a sender shares its ids with the engine, and so would with any that saw the same requests."""
    return any(replica.provisional_name not in (None, replica.deployment) for replica in sender)


def _share_ids(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    """One trace may hold several calls, so those with a shared trace must also be nested in time."""
    pairs = keyed(first).merge(keyed(second), on="key", suffixes=("", "_other"))
    start_gaps_us, end_gaps_us = (
        pairs[name] - pairs[f"{name}_other"] for name in ("start_us", "end_unix_us")
    )
    is_only_call = ~pairs.duplicated("key", keep=False)
    overlap_us = np.minimum(pairs["end_unix_us"], pairs["end_unix_us_other"]) - np.maximum(
        pairs["start_us"], pairs["start_us_other"]
    )
    is_nested = (start_gaps_us * np.sign(end_gaps_us) <= SKEW_US) & (overlap_us > 0)
    is_alike = _are_alike(pairs["output_tokens"], pairs["output_tokens_other"]) & (
        (pairs["duration_seconds"] - pairs["duration_seconds_other"]).abs() <= _HOP_SECONDS
    )
    shared = pairs["span_key"][is_nested | (is_only_call & is_alike)].nunique()
    return bool(shared >= _MIN_SHARED_IDS_RATIO * min(len(first), len(second)))


def _is_varied(columns: pd.DataFrame) -> bool:
    return len(columns.drop_duplicates()) > max(_MIN_VARIETY_RATIO * len(columns), 1)


def _are_alike(tokens: pd.Series, other_tokens: pd.Series) -> pd.Series:
    """Unknown counts pass, and so does a difference of one stop token."""
    return ~((tokens - other_tokens).abs() > 1)


def _lookalike_ratio(sample: pd.DataFrame, others: pd.DataFrame, max_end_gap_us: float) -> float:
    """The share of the sample that has a request of the same size, length and end among the others."""
    columns = ["span_key", "end_unix_us", "duration_seconds", "prompt_tokens", "output_tokens"]
    pairs = sample[columns].merge(others[columns], how="cross", suffixes=("", "_other"))
    is_alike = (pairs["end_unix_us"] - pairs["end_unix_us_other"]).abs() <= max_end_gap_us
    is_alike &= ~((pairs["duration_seconds"] - pairs["duration_seconds_other"]).abs() > _HOP_SECONDS)
    for name in ("prompt_tokens", "output_tokens"):
        is_alike &= _are_alike(pairs[name], pairs[f"{name}_other"])
    return int(pairs["span_key"][is_alike].nunique()) / max(len(sample), 1)

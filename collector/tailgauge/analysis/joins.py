"""Which sources see the same requests. A sample of joined traces decides for the whole of a source."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from tailgauge.analysis.legs import SKEW_US, joined_legs, keyed, leg_pairs
from tailgauge.model.requests import JOINED_SOURCE, Replica, Requests, Role, Vantage, successful
from tailgauge_agent import protocol

SAMPLE_ROWS = 60

_MOST = 0.5
_NEARLY_ALL = 0.9
_SOME = 0.1
_OURS = (protocol.TAP_SOURCE, protocol.BENCHMARK_SOURCE, protocol.CANARY_SOURCE)


def may_join(replica: Replica, is_one_token: bool) -> bool:
    """`is_one_token` says that none of its replies is longer."""
    return replica.source != JOINED_SOURCE and (replica.source is not None or is_one_token)


def inferred(
    replica: Replica, sample: pd.DataFrame, mates: pd.DataFrame, replicas: Mapping[int, Replica]
) -> list[Replica]:
    """The replicas that change, given some of this one's requests and all that share an id with them."""
    sample = successful(sample)
    others = {key for key in mates["replica_id"].unique() if replicas[key].source != JOINED_SOURCE} - {
        replica.id
    }
    mates = mates[mates["replica_id"].isin(others)]
    if sample.empty or mates.empty:
        return []
    may_be_leg = replica.vantage is Vantage.ENGINE and (
        replica.role is Role.PREFILL or (sample["output_tokens"] == 1).all()
    )
    if may_be_leg and (changed := _as_legs(replica, sample, mates, replicas)):
        return [one for one in changed if one.role is not replicas[one.id].role]
    pairs = keyed(sample).merge(keyed(mates), on="key", suffixes=("", "_mate"))
    nested = [
        (pairs[f"start_us{inner}"] >= pairs[f"start_us{outer}"] - SKEW_US)
        & (pairs[f"end_unix_us{inner}"] <= pairs[f"end_unix_us{outer}"] + SKEW_US)
        for outer, inner in (("", "_mate"), ("_mate", ""))
    ]
    # One trace can hold calls to several models at once.
    alike = ~((pairs["output_tokens"] - pairs["output_tokens_mate"]).abs() > 1)
    pairs = pairs[(nested[0] | nested[1]) & alike]
    seen: dict[Replica, set[int]] = {}
    for key, mate_id in zip(pairs["span_key"], pairs["replica_id_mate"], strict=True):
        seen.setdefault(replicas[mate_id], set()).add(key)
    timed = set(mates["replica_id"][mates["ttft_seconds"].notna()])
    timed |= {replica.id} if sample["ttft_seconds"].notna().any() else set()
    new = _placed(replica, seen, len(sample), timed)
    is_same = (new.deployment, new.provisional_name, new.role) == (
        replica.deployment,
        replica.provisional_name,
        replica.role,
    )
    return [] if is_same else [new]


def _as_legs(
    replica: Replica, sample: pd.DataFrame, mates: pd.DataFrame, replicas: Mapping[int, Replica]
) -> list[Replica]:
    engines = [
        key
        for key, one in replicas.items()
        if one.vantage is Vantage.ENGINE and one.role is not Role.DUPLICATE
    ]
    same_layer = [
        key for key in engines if (replicas[key].source is None) == (replica.source in (None, Role.PREFILL))
    ]
    pairs = leg_pairs(sample, mates[mates["replica_id"].isin(same_layer) & (mates["output_tokens"] > 1)])
    if pairs.empty or (replica.role is not Role.PREFILL and len(pairs) < _MOST * len(sample)):
        return []
    decoders = (replicas[key] for key in pairs["replica_id"].unique())
    return [replace(replica, role=Role.PREFILL), *(replace(one, role=Role.DECODE) for one in decoders)]


def _placed(replica: Replica, seen: Mapping[Replica, set[int]], total: int, timed: set[int]) -> Replica:
    def share(others: list[Replica]) -> float:
        return len(set().union(*(seen[one] for one in others))) / total

    def richness(one: Replica) -> tuple[bool, bool, bool, int]:
        return one.source in (None, Role.PREFILL), one.source in _OURS, one.id in timed, one.id

    richer = [one for one in seen if one.vantage is replica.vantage and richness(one) > richness(replica)]
    name = replica.provisional_name or replica.deployment
    beside = [one for one in richer if name in (one.provisional_name, one.deployment)]
    if share(richer if replica.vantage is Vantage.ENGINE else beside) >= _NEARLY_ALL:
        follows = beside[0].deployment if replica.provisional_name else name
        return replace(replica, role=Role.DUPLICATE, deployment=follows)
    if not replica.provisional_name:
        return replica
    inner = [one for one in seen if one.vantage.nearness < replica.vantage.nearness]
    innermost = min((one.vantage.nearness for one in inner), default=0)
    shares = {
        deployment: share([one for one in inner if one.deployment == deployment])
        for deployment in {one.deployment for one in inner if one.vantage.nearness == innermost}
    }
    targets = [deployment for deployment, ratio in shares.items() if ratio >= _SOME]
    if len(targets) > 1:  # It is no view of either, now or later.
        return replace(replica, deployment=name, provisional_name=None)
    if share(richer) >= _SOME:  # It would be pooled with that other source.
        return replace(replica, deployment=name)
    return replace(replica, deployment=targets[0]) if targets and shares[targets[0]] >= _MOST else replica


def joined(requests: Requests) -> Requests:
    """For data that is all in memory."""
    requests = _with_legs_apart(requests)
    frame, replicas = requests.frame, dict(requests.replicas)
    if len(replicas) < 2:
        return requests
    longest = frame.groupby("replica_id")["output_tokens"].max()
    candidates = [
        replicas[key]
        for key, tokens in zip(longest.index, longest, strict=True)
        if may_join(replicas[key], tokens == 1)
    ]
    by_key = keyed(frame)["key"] if candidates else None
    for candidate in sorted(candidates, key=lambda one: one.vantage.nearness):
        assert by_key is not None
        rows = successful(frame[frame["replica_id"] == candidate.id])
        sample = rows.sample(min(len(rows), SAMPLE_ROWS), random_state=0)
        mates = frame.loc[by_key.index[by_key.isin(keyed(sample)["key"])].unique()]
        replicas |= {one.id: one for one in inferred(replicas[candidate.id], sample, mates, replicas)}
    requests = replace(requests, replicas=replicas)
    whole = joined_legs(requests, settled_us=np.iinfo(np.int64).max)
    if whole.frame.empty:
        return requests
    frame = pd.concat([frame, whole.frame], ignore_index=True)
    return replace(requests, frame=frame, replicas=replicas | whole.replicas)


def _with_legs_apart(requests: Requests) -> Requests:
    """In a file, a prefill and a decode server can have the very same resource."""
    frame, replicas = requests.frame, dict(requests.replicas)
    plain = frame["replica_id"].isin([key for key, one in replicas.items() if one.source is None])
    short = plain & (frame["output_tokens"] == 1)
    if not short.any():
        return requests
    pairs = leg_pairs(frame[short], frame[plain & (frame["output_tokens"] > 1)])
    pairs = pairs[pairs["replica_id"] == pairs["replica_id_prefill"]]
    frame = frame.copy()
    for key in pairs["replica_id"].unique():
        own = short & (frame["replica_id"] == key)
        legs = own & frame["span_key"].isin(pairs["span_key_prefill"])
        if legs.sum() >= _MOST * (frame["replica_id"] == key).sum() / 2:
            apart = replace(replicas[key], source=Role.PREFILL, role=Role.PREFILL)
            replicas[apart.id], frame.loc[legs, "replica_id"] = apart, apart.id
    return replace(requests, frame=frame, replicas=replicas)

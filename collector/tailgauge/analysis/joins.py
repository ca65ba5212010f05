"""Which sources see the same requests. A sample of joined traces decides for the whole of a source."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, replace

import numpy as np
import pandas as pd

from tailgauge.analysis.legs import SKEW_US, joined_legs, keyed, leg_pairs
from tailgauge.analysis.pooling import RecordedRequests, pool_views
from tailgauge.model.requests import Replica, Requests, Role, Vantage, successful
from tailgauge_agent import protocol

SAMPLE_ROWS = 60

_MOST = 0.5
_SOME = 0.1


def may_join(replica: Replica, is_one_token: bool) -> bool:
    """`is_one_token` says that none of its replies is longer."""
    may_be_leg = replica.vantage is Vantage.ENGINE and (is_one_token or replica.role is Role.PREFILL)
    return bool(replica.provisional_name) or (may_be_leg and not replica.is_joined)


def inferred(
    replica: Replica, sample: pd.DataFrame, mates: pd.DataFrame, replicas: Mapping[int, Replica]
) -> list[Replica]:
    """The replicas that change, given some of this one's requests and all that share an id with them."""
    sample = successful(sample)
    others = {key for key in mates["replica_id"].unique() if not replicas[key].is_joined} - {replica.id}
    mates = mates[mates["replica_id"].isin(others)]
    if sample.empty:
        return []
    if replica.vantage is Vantage.ENGINE:
        return [
            one for one in _as_legs(replica, sample, mates, replicas) if one.role is not replicas[one.id].role
        ]
    pairs = keyed(sample).merge(keyed(mates), on="key", suffixes=("", "_mate"))
    nested = [
        (pairs[f"start_us{inner}"] >= pairs[f"start_us{outer}"] - SKEW_US)
        & (pairs[f"end_unix_us{inner}"] <= pairs[f"end_unix_us{outer}"] + SKEW_US)
        for outer, inner in (("", "_mate"), ("_mate", ""))
    ]
    # One trace can hold calls to several models at once. With n > 1, an engine has a span for each choice.
    ours = pairs["output_tokens"]
    choices = pairs.groupby(["span_key", "key", "replica_id_mate"])["output_tokens_mate"].transform("sum")
    alike = ~((ours - pairs["output_tokens_mate"]).abs() > 1) | (ours == choices)
    pairs = pairs[(nested[0] | nested[1]) & alike]
    seen: dict[Replica, set[int]] = {}
    for key, mate_id in zip(pairs["span_key"], pairs["replica_id_mate"], strict=True):
        seen.setdefault(replicas[mate_id], set()).add(key)
    return _if_changed(replica, _placed(replica, seen, len(sample)))


def followed(replica: Replica, replicas: Iterable[Replica]) -> list[Replica]:
    """For a view with only failures, which may lack the model's name or spell it otherwise."""
    own = (replica.provisional_name, replica.origin)
    homes = {
        one.deployment
        for one in replicas
        if (one.provisional_name or one.deployment, one.origin) == own
        and one.id != replica.id
        and not one.follows
    }
    home = homes.pop() if len(homes) == 1 else replica.provisional_name or replica.deployment
    return _if_changed(replica, replace(replica, deployment=home, follows=True))


def _if_changed(old: Replica, new: Replica) -> list[Replica]:
    return [] if astuple(old) == astuple(new) else [new]


def _as_legs(
    replica: Replica, sample: pd.DataFrame, mates: pd.DataFrame, replicas: Mapping[int, Replica]
) -> list[Replica]:
    # A classifier that runs before another model in the same trace is no leg of it.
    kin = [
        key
        for key, one in replicas.items()
        if one.origin == replica.origin and (replica.source or one.deployment == replica.deployment)
    ]
    pairs = leg_pairs(sample, mates[mates["replica_id"].isin(kin) & ~(mates["output_tokens"] <= 1)])
    if pairs.empty or (replica.role is not Role.PREFILL and len(pairs) < _MOST * len(sample)):
        return []
    decoders = [
        replicas[key] for key in pairs["replica_id"].unique() if replicas[key].role is not Role.PREFILL
    ]
    return [replace(replica, role=Role.PREFILL), *(replace(one, role=Role.DECODE) for one in decoders)]


def _placed(replica: Replica, seen: Mapping[Replica, set[int]], total: int) -> Replica:
    def distance(one: Replica) -> tuple[int, bool, bool, int]:
        """From the engine. Of two gateways in a row, one has to go with the other."""
        return one.vantage.nearness, bool(one.provisional_name), one.source != protocol.TAP_SOURCE, one.id

    name = replica.provisional_name or replica.deployment
    inner = [one for one in seen if distance(one) < distance(replica) and one.origin != replica.origin]
    innermost = min((one.vantage.nearness for one in inner), default=0)
    shares = {
        deployment: len(set().union(*(seen[one] for one in inner if one.deployment == deployment))) / total
        for deployment in {one.deployment for one in inner if one.vantage.nearness == innermost}
    }
    targets = [deployment for deployment, ratio in shares.items() if ratio >= _SOME]
    if len(targets) > 1:  # It is no view of either, now or later.
        return replace(replica, deployment=name, provisional_name=None, follows=False)
    if targets and shares[targets[0]] >= _MOST:
        return replace(replica, deployment=targets[0], follows=False)
    return replace(replica, deployment=name, follows=False) if replica.follows else replica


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
    succeeded = set(successful(frame)["replica_id"])
    failing = [one for one in candidates if one.provisional_name and one.id not in succeeded]
    replicas |= {one.id: replace(one, follows=True) for one in failing}
    replicas |= {new.id: new for one in failing for new in followed(replicas[one.id], replicas.values())}
    requests = replace(requests, replicas=replicas)
    whole = joined_legs(requests, settled_us=np.iinfo(np.int64).max)
    if not whole.frame.empty:
        frame, replicas = pd.concat([frame, whole.frame], ignore_index=True), replicas | whole.replicas
    pooled = {replica.id: replica for replica in pool_views(replicas.values(), RecordedRequests(frame))}
    return replace(requests, frame=frame, replicas=replicas | pooled)


def _with_legs_apart(requests: Requests) -> Requests:
    """In a file, a prefill server can have the very same resource as another."""
    frame, replicas = requests.frame, dict(requests.replicas)
    plain = frame["replica_id"].isin([key for key, one in replicas.items() if one.source is None])
    short = plain & (frame["output_tokens"] == 1)
    if not short.any():
        return requests
    pairs = leg_pairs(frame[short], frame[plain & (frame["output_tokens"] > 1)])
    names = {key: one.deployment for key, one in replicas.items()}
    pairs = pairs[pairs["replica_id"].map(names) == pairs["replica_id_prefill"].map(names)]
    frame = frame.copy()
    for key in pairs["replica_id_prefill"].unique():
        own = frame["replica_id"] == key
        legs = own & short & frame["span_key"].isin(pairs["span_key_prefill"])
        if (own & ~short).any() and legs.sum() >= _MOST * (own & short).sum():
            apart = replace(replicas[key], source=Role.PREFILL.value, role=Role.PREFILL)
            replicas[apart.id], frame.loc[legs, "replica_id"] = apart, apart.id
    return replace(requests, frame=frame, replicas=replicas)

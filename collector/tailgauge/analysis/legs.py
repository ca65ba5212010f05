"""The prefill and decode legs of a disaggregated request, put together as the one request that they are."""

import re

import numpy as np
import pandas as pd

from tailgauge.model.requests import FULL_COLUMNS, JOINED_SOURCE, Replica, Requests, Role
from tailgauge.model.times import MINUTE_US, SECOND_US

SKEW_US = 2 * SECOND_US  # Between two machines' clocks.
LONGEST_HANDOVER_US = 10 * MINUTE_US

_LEAST_ID_CHARACTERS = 12  # Shorter ones are counters, and repeat.
_PROMPT_INDEX = re.compile(r"-0$")


def id_spellings(request_id: str) -> list[str]:
    plain = _PROMPT_INDEX.sub("", request_id)
    return [plain, f"{plain}-0"] if len(plain) >= _LEAST_ID_CHARACTERS else []


def keyed(requests: pd.DataFrame) -> pd.DataFrame:
    """With its start, and once for each `key` by which it can be joined: its trace, and its request id."""
    lengths_us = (requests["duration_seconds"].fillna(0) * SECOND_US).round().astype("int64")
    rows = requests.assign(start_us=requests["end_unix_us"] - lengths_us)
    ids = [
        spellings[0] if isinstance(one, str) and (spellings := id_spellings(one)) else None
        for one in rows["request_id"]
    ]
    parts = [
        rows.assign(key=pd.Series(keys, rows.index, object))
        for keys in ([one.hex() for one in rows["trace_id"]], ids)
    ]
    return pd.concat(parts).dropna(subset="key")


def leg_pairs(prefills: pd.DataFrame, decodes: pd.DataFrame) -> pd.DataFrame:
    """The decode legs that have a prefill leg, with its columns under the suffix `_prefill`."""
    ours, theirs = (keyed(one).sort_values("start_us") for one in (decodes, prefills))
    # SGLang starts both legs at once. The others start the second when the first has ended.
    pairs = pd.merge_asof(
        ours,
        theirs.assign(start_us_prefill=theirs["start_us"]).astype(
            {"span_key": "Int64", "replica_id": "Int64"}
        ),
        on="start_us",
        by="key",
        suffixes=("", "_prefill"),
        tolerance=LONGEST_HANDOVER_US,
        direction="nearest",
    ).dropna(subset="span_key_prefill")
    same_prompt = ~((pairs["prompt_tokens"] - pairs["prompt_tokens_prefill"]).abs() > 1)
    in_order = pairs["start_us_prefill"] <= pairs["start_us"] + SKEW_US
    return pairs[same_prompt & in_order].drop_duplicates(["replica_id", "end_unix_us", "span_key"])


def joined_legs(requests: Requests, settled_us: int) -> Requests:
    """A leg that ended before `settled_us` with no other stands alone: its server may do both parts."""
    frame = requests.frame
    prefills, decodes = (
        frame[frame["replica_id"].isin([key for key, one in requests.replicas.items() if one.role is role])]
        for role in (Role.PREFILL, Role.DECODE)
    )
    pairs = leg_pairs(prefills[~(prefills["output_tokens"] > 1)], decodes)
    lead_seconds = np.maximum(pairs["start_us"] - pairs["start_us_prefill"], 0) / SECOND_US
    whole = pairs.assign(
        **{name: pairs[name] + lead_seconds for name in ("ttft_seconds", "e2e_seconds", "duration_seconds")},
        queue_seconds=pairs["queue_seconds"] + pairs["queue_seconds_prefill"],
        prefill_seconds=pairs["prefill_seconds_prefill"],
        cached_tokens=pairs["cached_tokens_prefill"],
    )
    lone = pd.concat(
        [
            decodes[~decodes["span_key"].isin(pairs["span_key"])],
            prefills[~prefills["span_key"].isin(pairs["span_key_prefill"])],
        ]
    )
    lone = lone[lone["end_unix_us"] < settled_us]
    rows = pd.concat([one[list(FULL_COLUMNS)] for one in (whole, lone)], ignore_index=True)
    legs = (requests.replicas[key] for key in rows["replica_id"].unique())
    wholes = {
        one.id: Replica(
            one.deployment, simulated=one.simulated, source=f"{one.origin.source} {JOINED_SOURCE}".strip()
        )
        for one in legs
    }
    rows["replica_id"] = rows["replica_id"].map({key: one.id for key, one in wholes.items()})
    return Requests(rows.astype(FULL_COLUMNS), {one.id: one for one in wholes.values()}, requests.cohorts)

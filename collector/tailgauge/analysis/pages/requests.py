"""Single requests, and those that one shared its replica with."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tailgauge.analysis.case import Case
from tailgauge.analysis.legs import SKEW_US
from tailgauge.model.captions import status_label
from tailgauge.model.names import place_of
from tailgauge.model.objectives import Latency
from tailgauge.model.pages.requests import Companion, RequestRow
from tailgauge.model.requests import Outcome, Replica
from tailgauge.model.times import SECOND_US, to_datetime
from tailgauge.model.units import counted, format_seconds

_MOST_COMPANIONS = 24


def request_rows(requests: pd.DataFrame, replicas: Mapping[int, Replica]) -> list[RequestRow]:
    return [RequestRow(**_fields(row, replicas[row["replica_id"]])) for row in requests.to_dict("records")]


def ranked_seconds(row: RequestRow, metric: Latency) -> float | None:
    """Returns the latency to rank it by. One that failed before its first token waited for all its time."""
    seconds: float | None = getattr(row, metric.column)
    if seconds is None and metric is Latency.TTFT and Outcome(row.outcome).failed:
        return row.e2e_seconds
    return seconds


def slowest_first(rows: Iterable[RequestRow], metric: Latency) -> list[RequestRow]:
    """Ranks the requests that have this latency. Of several views of one request, the first given is kept."""
    kept: list[RequestRow] = []
    for row in rows:
        if ranked_seconds(row, metric) is not None and not any(_is_same(row, other) for other in kept):
            kept.append(row)
    return sorted(kept, key=lambda row: -(ranked_seconds(row, metric) or 0))


def _is_same(row: RequestRow, other: RequestRow) -> bool:
    if (row.trace_id, row.outcome) != (other.trace_id, other.outcome):
        return False
    if (row.deployment, row.replica) == (other.deployment, other.replica):
        return row.span_key == other.span_key
    offsets_seconds = (row.end - other.end).total_seconds(), (row.e2e_seconds or 0) - (other.e2e_seconds or 0)
    return Outcome(row.outcome).failed and max(map(abs, offsets_seconds)) <= SKEW_US / SECOND_US


def slowest_finding(rows: Sequence[RequestRow], metric: Latency) -> str:
    if not rows:
        return f"No request with a known {metric.label} ended in this range."
    places = [place_of(one.deployment, one.replica) + " (simulated)" * one.simulated for one in rows]
    longest = format_seconds(ranked_seconds(rows[0], metric))
    what = "wait for a first token" if getattr(rows[0], metric.column) is None else metric.label
    finding = f"The longest {what} was {longest}, in {places[0]}."
    if Outcome(rows[0].outcome).failed:
        finding += f" That request did not succeed: {status_label(rows[0].outcome, rows[0].failure)}."
    [(place, count)] = Counter(places).most_common(1)
    return finding + f" Of the {len(rows)} slowest, {count} were in {place}." * (1 < count < len(rows))


def company_of(case: Case, span_key: int) -> tuple[list[Companion], str]:
    """Of a large batch, the longest prompts that were prefilled meanwhile, and those that stayed longest."""
    traffic, requests = case.traffic, case.stretch.requests
    place = int(np.flatnonzero(requests["span_key"].to_numpy() == span_key)[0])
    start, end = traffic.arrival[place], traffic.end[place]
    has_first_token = requests["decode_seconds"].notna().to_numpy()
    has_queue = has_first_token & requests["prefill_seconds"].notna().to_numpy()
    shared = np.minimum(traffic.end, end) - np.maximum(
        np.where(has_queue, traffic.scheduled, traffic.arrival), start
    )
    others = np.flatnonzero((shared > 0) & ~traffic.refused & (np.arange(len(shared)) != place))
    prefilled = others[has_first_token[others] & (traffic.first_token[others] > start)]
    by_prompt = prefilled[np.argsort(-traffic.prefill_tokens[prefilled])][: _MOST_COMPANIONS // 3]
    shown = list(dict.fromkeys([*by_prompt, *others[np.argsort(-shared[others])]]))[:_MOST_COMPANIONS]
    places = sorted([place, *shown], key=lambda at: traffic.arrival[at])
    company = []
    for at, row in zip(places, requests.iloc[places].to_dict("records"), strict=True):
        moments = {
            name: to_datetime(case.grid.start_us + round(getattr(traffic, name)[at] * SECOND_US))
            for name, is_known in (
                ("arrival", True),
                ("scheduled", has_queue[at]),
                ("first_token", has_first_token[at]),
            )
            if is_known
        }
        known: dict[str, Any] = _fields(row, case.counters.replica) | moments
        company.append(Companion(**known, shared_seconds=max(shared[at], 0), is_subject=at == place))
    if not len(others):
        return company, "No other span overlaps it on its replica."
    finding = f"It shared its replica with {counted(len(others), 'request')}."
    if len(prefilled) and (tokens := np.nansum(traffic.prefill_tokens[prefilled])):
        finding += f" Meanwhile {len(prefilled):,} of them were prefilled, with {tokens:,.0f} tokens in all."
    if len(others) > len(shown):
        finding += f" Shown are {len(shown)}: the longest prompts, and those that overlapped it most."
    return company, finding


def _fields(row: Mapping[Any, Any], replica: Replica) -> dict[str, Any]:
    known = {
        name: None if pd.isna(row[name]) else row[name] for name in RequestRow.model_fields if name in row
    }
    return known | {
        "trace_id": row["trace_id"].hex(),
        "span_key": str(row["span_key"]),
        "end": to_datetime(row["end_unix_us"]),
        "deployment": replica.deployment,
        "replica": replica.label,
        "simulated": replica.simulated,
    }

"""Splits one request's time into what it needed, what its company cost it, and the rest."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from http import HTTPStatus
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tailgauge.analysis.case import Case
from tailgauge.analysis.curves import predict
from tailgauge.analysis.diagnosis import Study
from tailgauge.analysis.legs import SKEW_US
from tailgauge.analysis.paces import Pace
from tailgauge.model.baselines import Baseline
from tailgauge.model.bundles import Peer
from tailgauge.model.explanations import (
    Explanation,
    Phase,
    Sighting,
    Split,
    request_id_spellings,
    trace_id_in,
)
from tailgauge.model.failures import Failure
from tailgauge.model.incidents import Incident
from tailgauge.model.requests import Outcome, Vantage
from tailgauge.model.times import SECOND_US, to_datetime
from tailgauge.model.units import format_seconds
from tailgauge.model.views import Depth

_GPU_METRICS = (
    *("hbm_bandwidth_ratio", "sm_active_ratio", "sm_occupancy_ratio", "tensor_active_ratio"),
    *("pcie_rx_bytes_per_second", "pcie_tx_bytes_per_second", "sm_clock_mhz", "power_watts"),
    *("gpu_busy_time_ratio", "memory_busy_time_ratio"),
)
_NOTABLE_SHARE = 0.12
_SKEW = timedelta(microseconds=SKEW_US)
_FATES = {Outcome.RATE_LIMITED: "was refused with HTTP 429", Outcome.ABORTED: "was aborted by its client"}


class Explained(NamedTuple):
    explanation: Explanation
    case: Case
    span_key: int


def matching(requests: pd.DataFrame, given: str) -> pd.DataFrame:
    trace_id = trace_id_in(given)
    by_trace = requests["trace_id"].map(lambda one: one == trace_id).astype(bool)
    return requests[by_trace | requests["request_id"].isin(request_id_spellings(given))]


def explain(
    study: Study, peers: Sequence[Peer], wanted: pd.DataFrame, incidents: Sequence[Incident]
) -> Iterator[Explained]:
    """`wanted` are some of the study's requests, with their ids. `incidents` are its replica's."""
    for case in study.cases:
        keys = case.stretch.requests["span_key"].to_numpy()
        for _, row in wanted.iterrows():
            for place in np.flatnonzero(keys == row["span_key"]):
                told = _explain(study, case, study.judged_by(case, peers), int(place), row, incidents)
                yield Explained(told, case, row["span_key"])


def only_wraps(study: Study) -> bool:
    """Whether its spans repeat those of an engine, which explain more."""
    is_secondary = study.replica.is_joined or study.depth is Depth.REFUSALS
    return study.replica.vantage is Vantage.ENGINE and is_secondary


def once_each(explained: Sequence[Explanation]) -> list[Explanation]:
    """Returns each request once, oldest first. A view from further out goes with the request in it."""

    def observer_of(request: Explanation) -> tuple[int, str]:
        return request.vantage.nearness, request.replica

    kept: list[Explanation] = []
    for _, group in groupby(sorted(explained, key=observer_of), observer_of):
        seen = list(group)
        pairs = sorted(
            (abs(inner.end - outer.end), outer_place, inner_place)
            for outer_place, outer in enumerate(seen)
            for inner_place, inner in enumerate(kept)
            if outer.vantage is not Vantage.ENGINE
            and outer.start - _SKEW <= inner.start
            and inner.end <= outer.end + _SKEW
        )
        # One observer sees a request once. Else a slow call would pass for a view of a fast one beside it.
        hosts: dict[int, int] = {}
        for _, outer_place, inner_place in pairs:
            if outer_place not in hosts and inner_place not in hosts.values():
                hosts[outer_place] = inner_place
                kept[inner_place].views.append(Sighting(**dict(seen[outer_place])))
        kept += [request for place, request in enumerate(seen) if place not in hosts]
    return sorted(kept, key=lambda request: request.start)


def _explain(
    study: Study, case: Case, baseline: Baseline, place: int, row: pd.Series, incidents: Sequence[Incident]
) -> Explanation:
    traffic = case.traffic
    arrival, scheduled, first_token, end = (
        float(times[place])
        for times in (traffic.arrival, traffic.scheduled, traffic.first_token, traffic.end)
    )

    def moment(seconds: float) -> Any:
        return to_datetime(case.grid.start_us + round(seconds * SECOND_US))

    queue_seconds = float(traffic.queue_seconds[place])
    prefill_alone, prefill_expected = _expected(case.paces.prefill, baseline, place)
    decode_alone, decode_expected = (
        _expected(case.paces.decode, baseline, place) if traffic.timed[place] else (0, 0)
    )
    expected_seconds = queue_seconds + prefill_expected + decode_expected
    split, refused = None, row["outcome"] == Outcome.RATE_LIMITED
    if np.isfinite(expected_seconds + row["e2e_seconds"]) and not Outcome(row["outcome"]).failed:
        split = Split(
            queue_seconds=queue_seconds,
            own_prefill_seconds=prefill_alone,
            own_decode_seconds=decode_alone,
            batch_wait_seconds=prefill_expected - prefill_alone + decode_expected - decode_alone,
            unexplained_seconds=row["e2e_seconds"] - expected_seconds,
        )
    during = [
        one for one in incidents if one.start <= moment(end) and (not one.end or one.end > moment(arrival))
    ]
    measures = (
        "e2e_seconds",
        "ttft_seconds",
        "tpot_seconds",
        "prompt_tokens",
        "output_tokens",
        "cached_tokens",
    )
    failure = _failure_of(row)
    return Explanation(
        trace_id=row["trace_id"].hex(),
        deployment=study.replica.deployment,
        replica=study.replica.label,
        node=study.node,
        outcome=row["outcome"],
        http_status=HTTPStatus.TOO_MANY_REQUESTS.value if refused else failure.http_status,
        error=failure.error,
        start=moment(arrival),
        end=moment(end),
        batch_size=_known(
            traffic.batch_size[place]
            if case.paces.decode[0].usable[place]
            else case.paces.decode[1].terms[place, 1]
        ),
        split=split,
        prefill=Phase(
            start=moment(scheduled),
            seconds=_known(row["ttft_seconds"] - queue_seconds),
            expected_seconds=_known(prefill_expected),
            gpus={} if refused else _counters(case, scheduled, first_token),
        ),
        decode=Phase(
            start=moment(first_token),
            seconds=_known(row["decode_seconds"]),
            expected_seconds=_known(decode_expected),
            gpus=_counters(case, first_token, end) if end > first_token else {},
        ),
        incidents=during,
        summary=_sentence(row, split, during, baseline.learning),
        simulated=study.replica.simulated,
        vantage=study.replica.vantage,
        **{name: _known(row[name]) for name in (*measures, "request_id", "tenant")},
    )


def _expected(paces: Sequence[Pace], baseline: Baseline, place: int) -> tuple[float, float]:
    """Seconds alone, and in its company. A pace whose view of that company is whole goes first."""
    for pace in sorted(paces, key=lambda one: not one.usable[place]):
        if (curve := baseline.curves.get(pace.name)) and not np.isnan(pace.terms[place]).any():
            alone, together = (
                predict(curve, np.stack([pace.alone[place], pace.terms[place]])) * pace.units[place]
            )
            return float(min(alone, together)), float(together)
    return np.nan, np.nan


def _counters(case: Case, start: float, end: float) -> dict[str, dict[str, float]]:
    if case.unaligned[case.grid.index(np.array([start, end]))].any():  # They would be of another moment.
        return {}
    edges = np.array([min(start, end - 1e-3), end])
    means = {
        device.key.id: {name: case.grid.mean_between(device.samples, name, edges)[0] for name in _GPU_METRICS}
        for device in case.counters.gpus
    }
    known = {
        gpu: {name: float(f"{value:.4g}") for name, value in one.items() if value == value}
        for gpu, one in means.items()
    }
    return {gpu: values for gpu, values in known.items() if values}


def _failure_of(row: pd.Series) -> Failure:
    return Failure.from_code(code) if (code := _known(row["failure"])) else Failure(None, None)


def _known(value: Any) -> Any:
    return None if pd.isna(value) else value


def _sentence(row: pd.Series, split: Split | None, incidents: Sequence[Incident], learning: bool) -> str:
    whole = row["e2e_seconds"]
    during = (
        f" during {' and '.join(f'incident {one.id} ({one.headline})' for one in incidents)}"
        if incidents
        else ""
    )
    if Outcome(row["outcome"]).failed:
        failure = _failure_of(row)
        fate = _FATES.get(row["outcome"], f"failed with {failure.label}" if any(failure) else "failed")
        after = f" after {format_seconds(whole)}" if _known(whole) else ""
        return f"It {fate}{after}{during}."
    took = f"It took {format_seconds(_known(whole))}"
    if split is None:
        why = (
            "its replica is still learning its baseline"
            if learning
            else "too little is known of it or of its company"
        )
        return f"{took}{during}, which cannot be split, as {why}."
    extras = {
        "spent in the queue": split.queue_seconds,
        "spent waiting on the rest of its batch": split.batch_wait_seconds,
        "beyond what its replica's load explains": split.unexplained_seconds,
    }
    notable = sorted(
        ((seconds, what) for what, seconds in extras.items() if seconds >= _NOTABLE_SHARE * whole),
        reverse=True,
    )
    if not notable:
        return f"{took}, about what its own prompt and output need."
    parts = " and ".join(f"{format_seconds(seconds)} was {what}" for seconds, what in notable)
    return f"{took}{during}, of which {parts}."

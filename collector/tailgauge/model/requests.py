"""Requests, the replicas that served them and the cohorts that they are counted in."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tailgauge.model.names import OVERFLOW_NAME, stable_id
from tailgauge.model.skips import Loss, Skip
from tailgauge.model.times import Range
from tailgauge_agent import protocol

# A band is known by its lower edge. Stored roll-ups use these, so edges can only be added.
PROMPT_BAND_EDGES_TOKENS = (0, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072)


class Outcome(StrEnum):
    FINISHED = "finished"  # From a source that cannot show failures, so it says nothing about them.
    OK = "ok"
    ERROR = "error"
    RATE_LIMITED = "rate_limited"  # Refused with HTTP 429.
    ABORTED = "aborted"  # Its client left.

    @property
    def failed(self) -> bool:
        return self in (Outcome.ERROR, Outcome.RATE_LIMITED, Outcome.ABORTED)


SUCCESSES = (Outcome.FINISHED, Outcome.OK)


class Vantage(StrEnum):
    ENGINE = "engine"
    GATEWAY = "gateway"
    CLIENT = "client"

    @property
    def nearness(self) -> int:
        """To the user."""
        return list(Vantage).index(self)


class Role(StrEnum):
    """Its spans are legs, and count only once they are put together."""

    PREFILL = "prefill"
    DECODE = "decode"


JOINED_SOURCE = "prefill and decode"
BENCHMARK_SOURCES = (protocol.BENCHMARK_SOURCE, protocol.UNTIMED_SOURCE)
SYNTHETIC_SOURCES = (*BENCHMARK_SOURCES, protocol.CANARY_SOURCE)


class Viewpoint(NamedTuple):
    """Requests are added up within one of these, and never across two."""

    vantage: Vantage
    source: str = ""  # Empty for an engine's own spans.


@lru_cache(maxsize=1024)
def source_family(source: str | None) -> str:
    """Without the part that says which leg it is."""
    return (source or "").removesuffix(JOINED_SOURCE).removesuffix(Role.PREFILL).strip()


@dataclass(frozen=True)
class Replica:
    """One running copy of a deployment as its spans declare it, or one source's view of a model."""

    deployment: str
    node: str | None = None
    gpus: tuple[str, ...] = ()
    name: str | None = None
    instance: str | None = None
    simulated: bool = False
    # Spans that pass no agent are bound through their pod when they are read.
    pod: str | None = None
    pod_uid: str | None = None
    namespace: str | None = None
    vantage: Vantage = Vantage.ENGINE
    source: str | None = None  # None for an engine's own request spans.
    model: str | None = None  # Only outside an engine, where each may lead to another deployment.
    # Joins can change these, and with them `deployment`. They are no part of the id.
    provisional_name: str | None = field(default=None, compare=False)
    role: Role | None = field(default=None, compare=False)
    follows: bool = field(default=False, compare=False)  # It has only failures, and went with its source.
    # Names its view where that is not its source alone: see `analysis.pooling`.
    view: str | None = field(default=None, compare=False)

    @cached_property
    def id(self) -> int:
        place = (self.node, self.gpus, self.name, self.instance, self.simulated, self.pod, self.pod_uid)
        view = (self.vantage, self.source, self.model) if self.source else ()
        return stable_id(self.provisional_name or self.deployment, *place, self.namespace, *view)

    @property
    def is_diagnosed(self) -> bool:
        return self.source not in SYNTHETIC_SOURCES and not self.is_joined and not self.is_overflow

    @property
    def runs_on_node(self) -> bool:
        """Whether its spans are timed on the engine's machine. A gateway or a client may run anywhere."""
        return self.vantage is Vantage.ENGINE or self.source == protocol.TAP_SOURCE

    @property
    def is_overflow(self) -> bool:
        """Whether it stands for all the replicas whose names found no room."""
        return OVERFLOW_NAME in (self.name, self.model)

    @property
    def is_stamped(self) -> bool:
        """Whether its spans name it or its GPUs, as they do once they have passed its agent."""
        return bool(self.name or self.gpus)

    @property
    def is_joined(self) -> bool:
        return (self.source or "").endswith(JOINED_SOURCE)

    @property
    def viewpoint(self) -> Viewpoint:
        return self.origin if self.view is None else Viewpoint(self.vantage, self.view)

    @property
    def origin(self) -> Viewpoint:
        """Its vantage and kind of source, whichever other sources its requests are added to."""
        return Viewpoint(self.vantage, source_family(self.source))

    def is_kin_of(self, other: "Replica") -> bool:
        """Whether one could stand in for the other."""
        ours, theirs = (
            (one.deployment, one.vantage, one.source, one.model, one.role) for one in (self, other)
        )
        return ours == theirs

    def is_pod_of(self, labels: Mapping[str, str]) -> bool:
        """Whether a series with these labels is from this replica's pod."""
        if self.pod_uid and "pod_uid" in labels:
            return labels["pod_uid"] == self.pod_uid
        places = [f"{labels.get('namespace', '')}/{labels.get('pod', '')}", *labels.get("pods", "").split()]
        return any(
            pod == self.pod and (not namespace or self.namespace in (None, namespace))
            for namespace, _, pod in (place.rpartition("/") for place in places)
        )

    @property
    def label(self) -> str:
        """The same name on two nodes is two replicas."""
        if self.vantage is not Vantage.ENGINE or self.is_joined:
            return "/".join(filter(None, [self.source, self.model]))
        if self.name and (self.node or "") in self.name:
            return self.name
        parts = [
            self.node,
            self.name or self.pod or self.pod_uid or "".join(gpu[:12] for gpu in self.gpus[:1]),
        ]
        return "/".join(filter(None, parts)) or self.instance or self.deployment


@dataclass(frozen=True)
class Cohort:
    """The dimensions by which requests are rolled up."""

    model: str | None
    tenant: str | None
    prompt_band_tokens: int | None
    outcome: Outcome
    vantage: Vantage
    failure: str | None = None  # The `Failure.code` of an error. Rows from before it was stored have none.

    @cached_property
    def id(self) -> int:
        dimensions = astuple(self)
        return stable_id(*(dimensions if self.failure else dimensions[:-1]))

    @cached_property
    def pooled(self) -> "Cohort":
        """What totals are kept by. Gaps of no request have no prompt length, and so stay apart."""
        return Cohort(None, None, self.prompt_band_tokens and 0, self.outcome, self.vantage)


def prompt_band(prompt_tokens: int | None) -> int | None:
    if prompt_tokens is None:
        return None
    return PROMPT_BAND_EDGES_TOKENS[bisect_right(PROMPT_BAND_EDGES_TOKENS, prompt_tokens) - 1]


class Measures(NamedTuple):
    """What is known of one request's size and speed. None is unknown."""

    duration_seconds: float | None = None  # Of the span.
    e2e_seconds: float | None = None
    ttft_seconds: float | None = None
    tpot_seconds: float | None = None
    queue_seconds: float | None = None
    prefill_seconds: float | None = None
    decode_seconds: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


Columns = dict[str, NDArray[Any]]

LATENCIES = ("ttft_seconds", "tpot_seconds", "e2e_seconds")
GAPS = "token_gap_seconds"  # Each cell is a histogram, an array of exact values, or None.
KEY_COLUMNS = {"replica_id": "int64", "end_unix_us": "int64", "span_key": "int64"}
MEASURE_COLUMNS = dict.fromkeys(Measures._fields, "float64")  # NaN is unknown.
FULL_COLUMNS = (
    KEY_COLUMNS
    | {"trace_id": "object", "cohort_id": "int64", "request_id": "object", "outcome": "object"}
    | MEASURE_COLUMNS
    | {GAPS: "object"}
)


class GapSpan(NamedTuple):
    """An engine's gaps of a few seconds, of no one request."""

    replica_id: int
    end_unix_us: int
    span_key: int
    cohort_id: int
    gap_tokens: int
    token_gap_seconds: bytes


SPAN_KEY_FACTORS = (0xC2B2AE3D27D4EB4F, 0x9E3779B97F4A7C15)


def span_key(trace_id: bytes, span_id: bytes) -> int:
    """Both ids in 64 bits, for a small primary key. Given the key as `span_id`, it undoes itself."""
    high, low = int.from_bytes(trace_id[:8]), int.from_bytes(trace_id[8:])
    mixed = (high * SPAN_KEY_FACTORS[0] + low * SPAN_KEY_FACTORS[1]) % 2**64
    return int.from_bytes((mixed ^ int.from_bytes(span_id)).to_bytes(8), signed=True)


def typed_frame(rows: Sequence[Sequence[Any]], columns: dict[str, str]) -> pd.DataFrame:
    return frame_of(typed_columns(rows, columns))


def typed_columns(rows: Sequence[Sequence[Any]], columns: dict[str, str]) -> Columns:
    cells = zip(*rows, strict=True) if rows else [()] * len(columns)
    return {
        name: np.fromiter(column, object, len(column)) if kind == "object" else np.array(column, kind)
        for (name, kind), column in zip(columns.items(), cells, strict=True)
    }


def frame_of(columns: Columns) -> pd.DataFrame:
    """Left alone, pandas would turn text into its own type, and None into NaN."""
    kept = {
        name: pd.Series(one, dtype=object) if one.dtype == object else one for name, one in columns.items()
    }
    return pd.DataFrame(kept, copy=False)


@dataclass(frozen=True)
class Requests:
    """A frame with `FULL_COLUMNS`, and what its ids stand for."""

    frame: pd.DataFrame
    replicas: dict[int, Replica]
    cohorts: dict[int, Cohort]
    gap_spans: Sequence[GapSpan] = ()

    def named(self) -> pd.DataFrame:
        """The frame with each request's `model`, `tenant` and `failure`, as the analysis takes it."""
        names = {
            name: self.frame["cohort_id"].map({key: getattr(one, name) for key, one in self.cohorts.items()})
            for name in ("model", "tenant", "failure")
        }
        return self.frame.assign(**names)

    def in_columns(self) -> "Arrivals":
        columns = {name: self.frame[name].to_numpy() for name in FULL_COLUMNS}
        for name in ("request_id", GAPS):
            columns[name] = np.where(pd.isna(columns[name]), np.array(None), columns[name])
        return Arrivals(columns, self.replicas, self.cohorts, self.gap_spans)


@dataclass(frozen=True)
class Arrivals:
    """`Requests` as plain arrays. A frame would cost a small batch more than reading and storing it."""

    columns: Columns
    replicas: dict[int, Replica]
    cohorts: dict[int, Cohort]
    gap_spans: Sequence[GapSpan]
    services: frozenset[str] = frozenset([""])  # The senders' `service.name`s, which no agent changes.
    revised: frozenset[int] = frozenset()  # The keys of the spans that replace their stored copies.

    def __len__(self) -> int:
        return len(self.columns["span_key"])

    def rows(self, chosen: NDArray[Any]) -> "Arrivals":
        return replace(self, columns={name: column[chosen] for name, column in self.columns.items()})

    @property
    def time_range(self) -> Range:
        """In which the spans ended. There must be one."""
        ends_us = np.append(
            self.columns["end_unix_us"], np.array([span.end_unix_us for span in self.gap_spans], np.int64)
        )
        return Range(int(ends_us.min()), int(ends_us.max()) + 1)

    def keep(self, chosen: NDArray[Any], gap_spans: Sequence[GapSpan]) -> "Arrivals":
        """Returns these rows and spans of gaps, with only the replicas and cohorts that they refer to."""
        kept = self.rows(chosen)
        replica_ids = {*kept.columns["replica_id"].tolist(), *(span.replica_id for span in gap_spans)}
        cohort_ids = {*kept.columns["cohort_id"].tolist(), *(span.cohort_id for span in gap_spans)}
        return replace(
            kept,
            replicas={key: replica for key, replica in self.replicas.items() if key in replica_ids},
            cohorts={key: cohort for key, cohort in self.cohorts.items() if key in cohort_ids},
            gap_spans=gap_spans,
        )

    def refile(self, replicas: Mapping[int, Replica], cohorts: Mapping[int, Cohort]) -> "Arrivals":
        """Moves the spans of each of these ids to the replica or the cohort that is given for it."""
        all_replicas, all_cohorts = self.replicas | dict(replicas), self.cohorts | dict(cohorts)
        columns = self.columns | {
            name: np.array(
                [targets[key].id if key in targets else key for key in self.columns[name].tolist()], np.int64
            )
            for name, targets in (("replica_id", replicas), ("cohort_id", cohorts))
        }
        gap_spans = [
            span._replace(
                replica_id=all_replicas[span.replica_id].id, cohort_id=all_cohorts[span.cohort_id].id
            )
            for span in self.gap_spans
        ]
        return replace(
            self,
            columns=columns,
            replicas={replica.id: replica for replica in all_replicas.values()},
            cohorts={cohort.id: cohort for cohort in all_cohorts.values()},
            gap_spans=gap_spans,
        )

    def without(self, reason_for: Callable[[int, int, int], str | None]) -> tuple["Arrivals", list[Skip]]:
        """Those for whose replica, cohort and end there is no reason, and the others as skips."""
        rows = np.transpose(
            [self.columns[name] for name in ("replica_id", "cohort_id", "end_unix_us")]
        ).tolist()
        rows += [[one.replica_id, one.cohort_id, one.end_unix_us] for one in self.gap_spans]
        reasons, count = [reason_for(*row) for row in rows], len(self)
        skips = [
            Skip(
                reason,
                f"a span of {self.replicas[key].deployment}",
                end_us,
                loss=self._loss(key, cohort_id) if row < count else None,
            )
            for row, (reason, (key, cohort_id, end_us)) in enumerate(zip(reasons, rows, strict=True))
            if reason
        ]
        spans = [one for one, reason in zip(self.gap_spans, reasons[count:], strict=True) if not reason]
        return self.keep(np.array([not one for one in reasons[:count]], bool), spans), skips

    def _loss(self, replica_id: int, cohort_id: int) -> Loss:
        replica = self.replicas[replica_id]
        return Loss(replica.deployment, self.cohorts[cohort_id].tenant, replica.vantage)


def successful(requests: pd.DataFrame) -> pd.DataFrame:
    return requests[requests["outcome"].isin(SUCCESSES)]

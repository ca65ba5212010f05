"""The keys of each kind of objective: what it promises, whoever it is promised to."""

from collections.abc import Callable
from typing import Any

from tailgauge.config import values
from tailgauge.config.mistakes import UnfitError
from tailgauge.config.table import Table
from tailgauge.model.objectives import DEFAULT_TAIL_RATIO, Latency, ObjectiveKind

Promise = dict[str, Any]  # Fields of an `Objective`. One that is None was a mistake.

_GOODPUT_METRICS = (Latency.TTFT, Latency.TPOT, Latency.E2E)
_limit = values.duration("0.01ms", "1h", "450ms")


def _metric(value: object) -> Latency:
    if isinstance(value, str) and value.strip().lower() in ("itl", "inter_token_latency"):
        raise UnfitError(
            "is ambiguous, as tools mean two things by ITL",
            'Use "token_gap" for each pause between tokens, or "tpot" for a request\'s mean pause',
        )
    return values.one_of(Latency)(value)


def _target(table: Table, key: str, default_ratio: float = 0.99) -> float | None:
    return table.get(key, values.percent(99.9)) if key in table else default_ratio


def _tail_ratio(table: Table) -> Promise:
    target, base = _target(table, "percentile"), DEFAULT_TAIL_RATIO.base_ratio
    base_ratio = table.get("base_percentile", values.percent(50)) if "base_percentile" in table else base
    if target and base_ratio and base_ratio >= target:
        if "base_percentile" in table:
            table.fault("base_percentile", "is not below percentile", "Lower it, or raise percentile")
        else:
            table.fault("percentile", "is not above base_percentile, which is 50", "Raise it")
    given = table.fields(
        {"metric": ("ratio_metric", _metric), "limit": ("ratio_limit", values.number(1.15, above=1))}
    )
    return {"target_ratio": target, "base_ratio": base_ratio, "period": DEFAULT_TAIL_RATIO.period} | given


def _latency(table: Table) -> Promise:
    metric, limit = table.need("metric", _metric, '"ttft"'), table.need("limit", _limit, '"2s"')
    limits = {metric: limit} if metric and limit else None
    return {"target_ratio": _target(table, "percentile"), "limits_seconds": limits}


def _tokens_per_second(table: Table) -> Promise:
    speed = table.need("at_least", values.number(20, above=0.001), "20")
    limits = {Latency.TPOT: 1 / speed} if speed else None
    return {"target_ratio": _target(table, "target_percent"), "limits_seconds": limits}


def _availability(table: Table) -> Promise:
    return {"target_ratio": _target(table, "target_percent", 0.999)}


def _goodput(table: Table) -> Promise:
    table.lacks(_GOODPUT_METRICS, 'Add at least one, such as ttft = "2s"')
    limits = {metric: limit for metric in _GOODPUT_METRICS if (limit := table.get(metric, _limit))}
    return {"target_ratio": _target(table, "target_percent"), "limits_seconds": limits}


KINDS: dict[ObjectiveKind, tuple[tuple[str, ...], Callable[[Table], Promise]]] = {
    ObjectiveKind.TAIL_RATIO: (("metric", "percentile", "base_percentile", "limit"), _tail_ratio),
    ObjectiveKind.LATENCY: (("metric", "percentile", "limit"), _latency),
    ObjectiveKind.TOKENS_PER_SECOND: (("at_least", "target_percent"), _tokens_per_second),
    ObjectiveKind.AVAILABILITY: (("target_percent",), _availability),
    ObjectiveKind.GOODPUT: ((*map(str, _GOODPUT_METRICS), "target_percent"), _goodput),
}

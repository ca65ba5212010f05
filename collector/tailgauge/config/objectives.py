"""`[[objective]]`."""

from typing import Any

from tailgauge.config import values
from tailgauge.config.credits import read_credits
from tailgauge.config.kinds import KINDS, Promise
from tailgauge.config.mistakes import UnfitError, nearest
from tailgauge.config.presets import PRESETS, Preset
from tailgauge.config.table import Fields, Table
from tailgauge.model.names import clean_name
from tailgauge.model.objectives import (
    DEFAULT_TAIL_RATIO,
    EACH,
    MAX_ROLLING_DAYS,
    TAIL_RATIO_NAME,
    Objective,
    ObjectiveKind,
)
from tailgauge.model.requests import PROMPT_BAND_EDGES_TOKENS, Vantage

_CALENDAR_PERIODS = ("week", "month", "quarter")
_SUBJECTS = ("deployment", "model", "tenant")
_PROMISE_KEYS = tuple(dict.fromkeys(key for keys, _ in KINDS.values() for key in keys))


def _period(value: object) -> int | str:
    if isinstance(value, str) and value.strip() in _CALENDAR_PERIODS:
        return value.strip()
    days = (values.seconds(value) or 0) / 86400
    if days.is_integer() and 1 <= days <= MAX_ROLLING_DAYS:
        return int(days)
    meant = nearest(value, _CALENDAR_PERIODS)
    periods = f'Use whole days from "1d" to "{MAX_ROLLING_DAYS}d", or "week", "month" or "quarter"'
    raise UnfitError("is not a period", f'Did you mean "{meant}"?' if meant else periods)


def _band_edge(value: object) -> int:
    if type(value) is not int:
        raise UnfitError("must be a whole number", "Write one such as 2048, without quotes")
    if value not in PROMPT_BAND_EDGES_TOKENS:
        edge = min(PROMPT_BAND_EDGES_TOKENS[1:], key=lambda edge: abs(edge - value))
        edges = ", ".join(map(str, PROMPT_BAND_EDGES_TOKENS))
        raise UnfitError(f"is not an edge of the prompt bands ({edges})", f"The nearest is {edge}")
    return value


_COMMON: Fields = {
    key: (key, read)
    for key, read in {
        **dict.fromkeys(_SUBJECTS, values.name),
        "prompt_tokens_from": _band_edge,
        "prompt_tokens_below": _band_edge,
        "measured_at": values.one_of(Vantage),
        "period": _period,
        "min_requests": values.count,
        "contractual": values.flag,
        "replaces_history": values.flag,
    }.items()
}


def read_objectives(top: Table) -> tuple[Objective, ...]:
    objectives, lines = [], dict[str, int]()
    for table in top.tables("objective"):
        for name, fields in _expand(table).items():
            if name in lines:
                preset = ", once presets are expanded" if name != table.get("name", values.name) else ""
                table.fault("name", f"is taken by the objective on line {lines[name]}{preset}", "Rename one")
            lines.setdefault(name, table.line)
            if fields and None not in fields.values():
                objectives.append(Objective(name=name, **fields))
                if name == TAIL_RATIO_NAME:
                    _check_covers_all(table, objectives[-1])
    return (*objectives, *([] if TAIL_RATIO_NAME in lines else [DEFAULT_TAIL_RATIO]))


def _expand(table: Table) -> dict[str, dict[str, Any]]:
    """By name, the fields of each objective that the table stands for."""
    kind, preset = (
        table.get("kind", values.one_of(ObjectiveKind)),
        table.get("preset", values.choice(PRESETS)),
    )
    if "kind" in table and "preset" in table:
        table.fault("preset", "cannot stand beside kind", "Remove one of them")
        kind = preset = None
    _check_keys(table, kind, preset)
    table.lacks(("kind", "preset"), 'Add one, such as kind = "latency" or preset = "chat"')
    name, common = table.need("name", values.name, '"chat-ttft"'), _common(table)
    if kind is not ObjectiveKind.TAIL_RATIO:
        common |= table.fields({"confidence_percent": ("confidence_ratio", values.percent(95, low=50))})

    promises: dict[str, Promise] = {"": KINDS[kind][1](table) | {"kind": kind} if kind else {}}
    if preset:
        promises = _of_preset(preset)
    targets = [target for promise in promises.values() if (target := promise.get("target_ratio"))]
    common["credits"] = read_credits(table, min(targets, default=None))
    return {clean_name(name + end): promise and promise | common for end, promise in promises.items() if name}


def _check_keys(table: Table, kind: ObjectiveKind | None, preset: Preset | None) -> None:
    own = KINDS[kind][0] if kind else () if preset else _PROMISE_KEYS
    if kind:
        misplaced = f"does not belong to kind {kind}", f"Remove it; this kind takes {', '.join(own)}"
    else:
        misplaced = "does not belong to a preset", "Remove it, or set your own limits with a kind"
    confidence = () if kind is ObjectiveKind.TAIL_RATIO else ("confidence_percent",)
    table.allow(
        ("name", "kind", "preset", *own, *_COMMON, *confidence, "credits"),
        dict.fromkeys((*_PROMISE_KEYS, "confidence_percent"), misplaced),
    )


def _common(table: Table) -> dict[str, Any]:
    fields = table.fields(_COMMON)
    if not any(key in table for key in _SUBJECTS):
        fields["deployment"] = EACH
    if fields.get("prompt_tokens_below", float("inf")) <= fields.get("prompt_tokens_from", 0):
        table.fault("prompt_tokens_below", "leaves no prompts", "Raise it above prompt_tokens_from")
    return fields


def _of_preset(preset: Preset) -> dict[str, Promise]:
    shared: Promise = {"kind": ObjectiveKind.LATENCY}
    if preset.confidence_ratio:
        shared["confidence_ratio"] = preset.confidence_ratio
    return {
        f"-{metric}": shared | {"limits_seconds": {metric: seconds}, "target_ratio": target_ratio}
        for metric, seconds, target_ratio in preset.limits()
    }


def _check_covers_all(table: Table, objective: Objective) -> None:
    for key in ("kind", *_SUBJECTS, "prompt_tokens_from", "prompt_tokens_below", "measured_at"):
        if key in table and getattr(objective, key) != getattr(DEFAULT_TAIL_RATIO, key):
            table.fault(
                key,
                f'does not fit "{TAIL_RATIO_NAME}", the tail ratio that is flagged for every deployment',
                "Give this objective another name",
            )

"""Which objectives bear on a sweep, and how many requests they take."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tailgauge.model.objectives import (
    DEFAULT_TAIL_RATIO,
    EACH,
    MIN_VALUES_TO_JUDGE,
    TAIL_RATIO_NAME,
    Latency,
    Objective,
)
from tailgauge.model.requests import Vantage
from tailgauge_agent.errors import TailgaugeError


class Chosen(NamedTuple):
    objectives: list[Objective]
    notes: list[str]


def named_deployment(objectives: Iterable[Objective], given: str | None) -> str | None:
    """The deployment that the endpoint stands for, if the user or the objectives say."""
    names = sorted({one.deployment for one in objectives if one.deployment and one.deployment != EACH})
    if given or len(names) < 2:
        return given or next(iter(names), None)
    raise TailgaugeError(f"say with --deployment which one this is; the objectives name {', '.join(names)}")


def choose_objectives(
    objectives: Sequence[Objective], deployment: str, model: str, tenant: str | None, prompts: Iterable[int]
) -> Chosen:
    """Without a `tenant`, what was promised to any of them must hold. `prompts` are lengths in tokens."""
    chosen, notes, lengths = [], [], set(prompts)
    for one in objectives:
        pairs = {
            "deployment": (one.deployment, deployment),
            "model": (one.model, model),
            "tenant": (one.tenant, tenant or one.tenant),
        }
        others = [f"{kind} {name}" for kind, (name, own) in pairs.items() if name not in (None, EACH, own)]
        if not any(in_band(one, tokens) for tokens in lengths):
            others.append("other prompt lengths")
        if others:
            notes.append(f"Objective {one.name} is left out: it is for {' and '.join(others)}.")
            continue
        chosen.append(one)
        if one.measured_at not in (None, Vantage.CLIENT):
            notes.append(
                f"Objective {one.name} is written for the {one.measured_at}, and judged here at the client."
            )
    for kind, written in (
        ("contractual objective", [one for one in objectives if one.contractual]),
        ("objective", [one for one in objectives if one.name != TAIL_RATIO_NAME]),
    ):
        # The tail ratio must not pass an endpoint in their place.
        if written and not any(one in chosen for one in written):
            raise TailgaugeError(f"no {kind} applies to this run. {' '.join(notes)}")
    if chosen == [DEFAULT_TAIL_RATIO]:
        notes.append(
            f"Judged by the built-in tail ratio alone ({DEFAULT_TAIL_RATIO.description}), which sets no limit"
            " on TTFT or speed. Give your own objectives with --config or --preset."
        )
    return Chosen(chosen, notes)


def in_band(objective: Objective, prompt_tokens: float) -> bool:
    return objective.prompt_tokens_from <= prompt_tokens < (objective.prompt_tokens_below or math.inf)


def requests_needed(objectives: Iterable[Objective]) -> int:
    """The fewest with which each could be met."""
    needs = [MIN_VALUES_TO_JUDGE]
    for one in objectives:
        if one.metric is not Latency.TOKEN_GAP:
            needs += [one.min_requests, math.ceil(round(1 / (1 - one.target_ratio), 6))]
            if one.confidence_ratio:
                needs.append(math.ceil(math.log(1 - one.confidence_ratio, one.target_ratio)))
    return max(needs)

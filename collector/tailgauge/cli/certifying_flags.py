"""The flags of `certify`, checked and turned into plans."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from pydantic import BaseModel

from tailgauge.analysis.certified_terms import requests_needed
from tailgauge.config import values
from tailgauge.config.loading import load_config
from tailgauge.config.presets import PRESETS
from tailgauge.model.certificates import Api, Load
from tailgauge.model.objectives import Objective, ObjectiveKind, Terms
from tailgauge.probe.plans import Arrival, Plan
from tailgauge.simulator.traces import read_trace
from tailgauge_agent.errors import TailgaugeError

_MOST = {"concurrency": 20_000, "rate": 10_000, "prompt_tokens": 2**22, "output_tokens": 2**20}
_MOST_REQUESTS = 10**6
_NUMBER = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})(k?)")
_SWEEP_DEFAULTS = {
    "concurrency": "1,10,50,200,500",
    "prompt_tokens": "2048",
    "output_tokens": "512",
    "level_time": "30m",
    "max_time": "3h",
    "timeout": "5m",
}
_CANARY_DEFAULTS = {"prompt_tokens": "128", "output_tokens": "32", "timeout": "1m", "verdict_every": "10m"}
_CLASHES = {
    "concurrency": ("rate", "trace"),
    "trace": ("prompt_tokens", "output_tokens"),
    "canary": ("concurrency", "rate", "trace", "warmup", "level_time", "output"),
}


class Flags(BaseModel):
    endpoint: str
    model: str | None = None
    api: Api | None = None
    key_env: str | None = None
    concurrency: str | None = None
    rate: str | None = None
    trace: Path | None = None
    prompt_tokens: str | None = None
    output_tokens: str | None = None
    requests: int | None = None
    warmup: int | None = None
    level_time: str | None = None
    max_time: str | None = None
    timeout: str | None = None
    tolerance: str = "2ms"
    config: Path | None = None
    preset: str | None = None
    deployment: str | None = None
    tenant: str | None = None
    output: Path | None = None
    as_json: bool = False
    canary: str | None = None
    verdict_every: str | None = None
    url: str | None = None

    def check(self) -> None:
        given = {name for name, value in vars(self).items() if value is not None}
        for name, others in _CLASHES.items():
            if name in given and (other := next((one for one in others if one in given), None)):
                raise TailgaugeError(f"{_flag(name)} and {_flag(other)} do not go together")
        if "verdict_every" in given and "canary" not in given:
            raise TailgaugeError("--verdict-every is for --canary")
        for name, least in (("requests", 1), ("warmup", 0)):
            if name in given and not least <= getattr(self, name) <= _MOST_REQUESTS:
                raise TailgaugeError(f"{_flag(name)} must be from {least} to {_MOST_REQUESTS:,}")
        for name in given & {"level_time", "max_time", "timeout", "tolerance", "canary", "verdict_every"}:
            self.seconds(name)
        for name in given & {"model", "deployment", "tenant"}:
            if not getattr(self, name).strip() or not getattr(self, name).isprintable():
                raise TailgaugeError(f"{_flag(name)} must be a name")
        for name in ("output_tokens", *(["prompt_tokens"] if "canary" in given else [])):
            if len(self.numbers(name)) > 1:
                raise TailgaugeError(f"{_flag(name)} takes one length here")

    def seconds(self, name: str) -> float:
        if (text := self._text(name)) is None:
            return math.inf
        if not (found := values.seconds(text)):
            raise TailgaugeError(f"{_flag(name)} must be a time such as 500ms, 30s or 2h, not {text[:40]!r}")
        return found

    def numbers(self, name: str) -> list[float]:
        """In rising order. A k is 1,024."""
        found = set()
        for part in (self._text(name) or "").lower().split(","):
            match = _NUMBER.fullmatch(part.strip())
            number = float(match[1]) * (1024 if match[2] else 1) if match else 0.0
            is_whole, is_length = number.is_integer() or name == "rate", name.endswith("tokens")
            # "2,048" is not two lengths.
            is_plain = match and not re.match("0[0-9]", match[1]) and (is_length or not match[2])
            if not (is_plain and is_whole and 0 < number <= _MOST[name]):
                kind = "numbers above 0" if name == "rate" else "whole numbers from 1"
                raise TailgaugeError(
                    f"{_flag(name)} takes {kind} up to {_MOST[name]}, separated by commas, not {part[:40]!r}"
                )
            found.add(number)
        return sorted(found)

    def objectives(self) -> list[Objective]:
        terms = load_config(self.config, with_secrets=False).terms if self.config else Terms()
        if self.preset is None:
            return list(terms.objectives)
        if not (preset := PRESETS.get(self.preset)):
            raise TailgaugeError(f"there is no preset {self.preset[:40]!r}; these are: {', '.join(PRESETS)}")
        added = {
            f"{self.preset}-{metric}": Objective(
                name=f"{self.preset}-{metric}",
                kind=ObjectiveKind.LATENCY,
                limits_seconds={metric: seconds},
                target_ratio=target_ratio,
                confidence_ratio=preset.confidence_ratio,
                contractual=True,  # It was asked for, so it decides.
            )
            for metric, seconds, target_ratio in preset.limits()
        }
        if taken := [one.name for one in terms.objectives if one.name in added]:
            raise TailgaugeError(f"{self.config} has an objective {taken[0]} already; leave out --preset")
        return [*added.values(), *terms.objectives]

    @cached_property
    def arrivals(self) -> list[Arrival]:
        """Those of the trace that are replayed."""
        if not self.trace:
            return []
        trace = read_trace(self.trace)
        times = pairwise([trace.arrival_seconds[-1] - trace.seconds, *trace.arrival_seconds])
        rows = zip(times, trace.prompt_tokens, trace.output_tokens, strict=True)
        found = [Arrival(at - before, max(prompt, 1), max(reply, 1)) for (before, at), prompt, reply in rows]
        return found[: self.requests or _MOST_REQUESTS]

    def lengths(self) -> list[tuple[int, int]]:
        """Of prompts and replies, in tokens."""
        if self.trace:
            return [(one.prompt_tokens, one.output_tokens) for one in self.arrivals]
        return [(int(one), int(self.numbers("output_tokens")[0])) for one in self.numbers("prompt_tokens")]

    def loads(self) -> list[Load]:
        if self.trace:
            own_rate = float(f"{len(self.arrivals) / sum(one.pause_seconds for one in self.arrivals):.4g}")
            rates = [own_rate] if self.rate is None else self.numbers("rate")
            return [Load(rate_per_second=one) for one in rates]
        name, field = ("concurrency", "concurrency") if self.rate is None else ("rate", "rate_per_second")
        return [
            Load.model_validate({field: amount, "prompt_tokens": prompt, "output_tokens": reply})
            for prompt, reply in self.lengths()
            for amount in self.numbers(name)
        ]

    def plan(self, load: Load, objectives: Sequence[Objective]) -> Plan:
        usual = len(self.arrivals) or max(requests_needed(objectives), 2 * (load.concurrency or 0))
        spares = 0 if self.requests or self.trace else requests_needed(objectives)
        return Plan(
            load, self.requests or usual, self.seconds("level_time"), self.warmup, self.arrivals, spares
        )

    def _text(self, name: str) -> str | None:
        given: str | None = getattr(self, name)
        defaults = _SWEEP_DEFAULTS if self.canary is None else _CANARY_DEFAULTS
        return defaults.get(name) if given is None else given


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"

"""What `certify` asks of an endpoint, what it measures, and the certificate that it writes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field

from tailgauge.model.names import clean_name
from tailgauge.model.objectives import Frozen, Objective
from tailgauge.model.standings import Standing, Verdict
from tailgauge.model.summary import Percentiles
from tailgauge.model.units import counted, format_number
from tailgauge_agent import protocol
from tailgauge_agent.taps.calls import Call

CERTIFICATE_KEY = "tailgauge_certificate"

Seconds = Annotated[float, Field(ge=0, le=1e9)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class Api(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    OLLAMA = "ollama"
    OLLAMA_GENERATE = "ollama-generate"


class Load(Frozen):
    """Has a concurrency or a rate. A trace brings its own lengths."""

    concurrency: int | None = None
    rate_per_second: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None

    @property
    def amount(self) -> float:
        return self.concurrency or self.rate_per_second or 0

    @property
    def label(self) -> str:
        if self.concurrency:
            return counted(self.concurrency, "stream")
        return f"{format_number(self.amount)} requests/s"


class SavedCall(BaseModel):
    """A `Call` as the certificate holds it, to the microsecond."""

    start_unix_ns: Annotated[int, Field(ge=0, lt=2**63)]
    e2e_seconds: Seconds | None = None
    ttft_seconds: Seconds | None = None
    decode_seconds: Seconds | None = None
    gaps_seconds: list[Seconds] = []
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    request_id: str | None = None
    http_status: Count | None = None
    error: str | None = None
    trace_id: Annotated[str, Field(pattern="^[0-9a-f]{32}$")] | None = None

    @classmethod
    def of(cls, call: Call) -> "SavedCall":
        known = {field.name: getattr(call, field.name) for field in fields(call)}
        rounded = {name: round(value, 6) for name, value in known.items() if isinstance(value, float)}
        gaps = [round(gap, 6) for gap in call.gaps_seconds]
        trace_id = call.trace_id.hex() if call.trace_id else None
        return cls.model_validate(known | rounded | {"gaps_seconds": gaps, "trace_id": trace_id})

    def as_call(self, model: str) -> Call:
        trace_id = bytes.fromhex(self.trace_id) if self.trace_id else None
        return replace(Call(**vars(self)), trace_id=trace_id, model=model)


@dataclass(frozen=True)
class Measurement:
    """One level as the load generator saw it. All but `chunks_per_second` is of the measured requests."""

    calls: Sequence[SavedCall]
    unfinished: int = 0  # In flight when the run was ended.
    cut_off: bool = False
    seconds: float = 0
    chunks_per_second: float | None = None
    unsent: int = 0  # For want of sockets on our side.
    timing_errors_seconds: Sequence[float] = ()  # How late a chunk may have been stamped. Exact ones lack.
    late_starts_seconds: Sequence[float] = ()
    turnarounds_seconds: Sequence[float] = ()  # From a reply's end until its stream took note.
    connects_seconds: Sequence[float] = ()
    loop_lags_seconds: Sequence[float] = ()
    cpu_ratio: float | None = None


class ClientHealth(BaseModel):
    kept_up: bool
    held_load: bool  # Throughput needs no more than this.
    problem: str | None
    timing_error_p999_seconds: float
    timing_error_worst_seconds: float
    late_start_p99_seconds: float | None
    late_start_worst_seconds: float | None
    idle_ratio: float | None
    loop_lag_p99_seconds: float | None
    fastest_connect_seconds: float | None
    cpu_ratio: float | None
    unsent: int


class Level(BaseModel):
    name: str
    load: Load
    seconds: float
    requests: int
    errors: dict[str, int]
    unfinished: int
    cut_off: bool

    ttft_seconds: Percentiles | None
    token_gap_seconds: Percentiles | None
    tpot_seconds: Percentiles | None
    e2e_seconds: Percentiles | None
    mean_prompt_tokens: float | None
    mean_output_tokens: float | None
    tokens_per_chunk: float | None
    requests_per_second: float | None
    output_tokens_per_second: float | None
    goodput_per_second: float | None

    client: ClientHealth
    verdict: Verdict
    reason: str
    standings: list[Standing]
    warnings: list[str]
    calls: list[SavedCall] = []

    @property
    def failures(self) -> int:
        return sum(self.errors.values())

    @property
    def mostly_failed(self) -> bool:
        return 2 * self.failures > self.requests

    @property
    def errors_label(self) -> str:
        return ", ".join(f"{error_label(kind)}: {count:,}" for kind, count in self.errors.items())


class Capacity(BaseModel):
    """What the levels of one prompt length show together."""

    prompt_tokens: int | None
    highest_met: Load | None  # All lower levels met the objectives too.
    saturates_at: Load | None
    summary: str


class Settings(BaseModel):
    url: str
    api: Api
    model: Annotated[str, AfterValidator(clean_name)]  # An uploaded certificate is stored.
    deployment: Annotated[str, AfterValidator(clean_name)]
    trace: str | None
    ignore_eos: bool
    kernel_timestamps: bool
    timeout_seconds: float
    tolerance_seconds: float
    objectives: list[Objective]


class Certificate(BaseModel):
    tailgauge_certificate: Literal[1] = 1
    version: str
    start: AwareDatetime
    end: AwareDatetime
    settings: Settings
    verdict: Verdict
    capacities: list[Capacity]
    not_run: list[Load]
    notes: list[str]
    levels: list[Level]


def error_label(kind: str) -> str:
    return f"HTTP {kind}" if kind.isdecimal() else kind.replace("_", " ")


def level_resource(deployment: str, level_name: str) -> dict[str, str]:
    """Each level is a deployment of its own, so that no percentile pools two loads."""
    return {
        protocol.DEPLOYMENT_KEY: f"{deployment}, {level_name}",
        protocol.VANTAGE_KEY: "client",
        protocol.SOURCE_KEY: protocol.BENCHMARK_SOURCE,
    }

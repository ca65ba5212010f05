"""A replica's normal, as it is stored and as the API shows it."""

import base64
from datetime import datetime
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from tailgauge.model.arrays import Floats
from tailgauge.model.requests import Replica
from tailgauge.model.times import to_datetime

# In the order of trust. A release that changes a curve's terms must give it a new name.
DECODE_CURVES = ("decode", "decode_by_engine_load", "engine_gaps", "engine_gauge")
PREFILL_CURVES = ("prefill", "prefill_by_engine_load")

_ROWS_EPOCH_SECONDS = 2_400_000_000  # In 2046. A float32 counts minutes exactly for 31 years each way.


class Setup(BaseModel):
    """What was running. None and empty are unknown."""

    model: str | None = None
    config: str | None = None
    hardware: str | None = None
    processes: list[str] = []

    def differs_from(self, other: "Setup") -> bool:
        pairs = ((self.model, other.model), (self.config, other.config), (self.hardware, other.hardware))
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)

    def continues(self, earlier: "Setup") -> bool:
        """Without a digest of the configuration, any restart may have changed it."""
        if self.differs_from(earlier):
            return False
        restarted = self.processes and earlier.processes and not {*self.processes} & {*earlier.processes}
        return bool(self.config and earlier.config) or not restarted

    def completed_by(self, earlier: "Setup") -> "Setup":
        return Setup(**{name: value or getattr(earlier, name) for name, value in self})

    @property
    def label(self) -> str:
        parts = [self.model, self.config and f"configuration {self.config}", self.hardware]
        return ", ".join(filter(None, parts)) or "unknown setup"


class Curve(BaseModel):
    """How something follows the load: a fit, its noise, and rows from all the loads that it has seen."""

    coefficients: list[float]
    scale: float  # The fit is of the typical row, and a window also holds its share of unlucky ones.
    deviation: float  # Of the logarithm of observed over expected, in one window.
    typical_weight: float  # Of such a window. A lighter one is noisier.
    windows: int
    packed_rows: str  # Base64 of little-endian float32, as `rows` has them.

    @classmethod
    def pack(cls, rows: Floats) -> str:
        minutes = np.ceil((rows[:, :1] - _ROWS_EPOCH_SECONDS) / 60)
        return base64.b64encode(np.hstack([minutes, rows[:, 1:]]).astype("<f4").tobytes()).decode()

    @property
    def rows(self) -> Floats:
        """Unix seconds, rounded up to the minute; the observation; then the terms."""
        values = np.frombuffer(base64.b64decode(self.packed_rows), "<f4").astype(float)
        rows = values.reshape(-1, 2 + len(self.coefficients))
        rows[:, 0] = rows[:, 0] * 60 + _ROWS_EPOCH_SECONDS
        return rows

    @property
    def terms(self) -> Floats:
        return self.rows[:, 2:]


class Redeploy(BaseModel):
    """A new setup against the one before it, at the same load."""

    deployment: str
    replica: str
    at: datetime
    before: str
    after: str
    tpot_ratio: float
    tpot_ratio_interval: tuple[float, float]
    ttft_ratio: float | None
    regression: bool
    summary: str
    simulated: bool


class Baseline(BaseModel):
    since_unix_us: int
    setup: Setup = Setup()
    levels: dict[str, float] = {}
    curves: dict[str, Curve] = {}
    clean_seconds: int = 0
    learned_until_unix_us: int = 0
    chosen_unix_us: int = 0  # When the replica last turned to it. The latest is in use.
    pinned: bool = False
    from_reset: bool = False  # So it says nothing about earlier times.
    redeploy: Redeploy | None = None

    @property
    def learning(self) -> bool:
        return not any(name in self.curves for name in DECODE_CURVES)


class BaselineStatus(BaseModel):
    deployment: str
    replica: str
    state: Literal["learning", "learned", "pinned"]
    since: datetime
    clean_seconds: int
    setup: str
    simulated: bool

    @classmethod
    def of(cls, replica: Replica, baseline: Baseline, learning: bool) -> "BaselineStatus":
        return cls(
            deployment=replica.deployment,
            replica=replica.label,
            state="learning" if learning else "pinned" if baseline.pinned else "learned",
            since=to_datetime(baseline.since_unix_us).replace(microsecond=0),
            clean_seconds=baseline.clean_seconds,
            setup=baseline.setup.label,
            simulated=replica.simulated,
        )


Action = Literal["pin", "unpin", "reset"]


class BaselineChange(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt `replica` must not reset the whole deployment.

    action: Action
    deployment: str
    replica: str | None = None


class Baselines(BaseModel):
    baselines: list[BaselineStatus]

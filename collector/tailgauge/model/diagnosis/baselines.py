"""Baselines, as they are stored and as the API shows them. One describes an undisturbed replica."""

import base64
from datetime import datetime
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from tailgauge.model.arrays import Floats
from tailgauge.model.diagnosis.setups import ReplicaSetup
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import to_datetime

# The names under which a baseline stores its curves, the most trusted first. Stored curves outlive a release,
# so a release that changes a curve's terms must give the curve a new name.
DECODE_CURVES = ("decode", "decode_by_engine_load", "engine_gaps", "engine_gaps_coarse", "engine_gauge")
PREFILL_CURVES = ("prefill", "prefill_by_engine_load")

# The columns of `LoadCurve.rows`.
TIME_COLUMN = 0
OBSERVED_COLUMN = 1
FIRST_TERM_COLUMN = 2

# Packed rows hold their time as minutes from this instant, which is in 2046.
# A float32 counts minutes exactly for 31 years in each direction.
_ROWS_EPOCH_SECONDS = 2_400_000_000

BaselineAction = Literal["pin", "unpin", "reset"]
BaselineState = Literal["learning", "learned", "pinned"]


class LoadCurve(BaseModel):
    """A linear model of how a quantity, such as the time per token, depends on the replica's load.

    The load is described by "terms", such as the batch size. The prediction is the sum of each term times
    its coefficient, multiplied by `scale`. The curve also keeps some observations from every load that it
    has seen, so that it can be refitted without forgetting them.
    """

    coefficients: list[float]
    # The coefficients describe a typical observation, but a window also holds its share of unlucky ones.
    # This factor makes up the difference.
    scale: float
    deviation: float  # The standard deviation of log(observed / expected) in one window.
    typical_weight: float  # The expected total in a typical window. A window with less is noisier.
    windows: int  # How many windows `deviation` was measured on.
    packed_rows: str  # `rows`, as base64 of little-endian float32.

    @classmethod
    def pack_rows(cls, rows: Floats) -> str:
        """Encode observations for `packed_rows`."""
        minutes = np.ceil((rows[:, [TIME_COLUMN]] - _ROWS_EPOCH_SECONDS) / 60)
        packed = np.hstack([minutes, rows[:, OBSERVED_COLUMN:]]).astype("<f4")
        return base64.b64encode(packed.tobytes()).decode()

    @property
    def rows(self) -> Floats:
        """The observations, each with its Unix time (rounded up to a minute), its value and its terms."""
        values = np.frombuffer(base64.b64decode(self.packed_rows), "<f4").astype(float)
        rows = values.reshape(-1, FIRST_TERM_COLUMN + len(self.coefficients))
        rows[:, TIME_COLUMN] = rows[:, TIME_COLUMN] * 60 + _ROWS_EPOCH_SECONDS
        return rows

    @property
    def terms(self) -> Floats:
        """The load of each observation."""
        return self.rows[:, FIRST_TERM_COLUMN:]


class Redeploy(BaseModel):
    """A replica's speed with a new setup, compared with the setup before it at the same load."""

    deployment: str
    replica: str
    at: datetime
    before: str  # The labels of the two setups.
    after: str
    changes: list[str] = []  # What differs between them. It is empty for a restart.
    tpot_ratio: float  # New over old, so above 1 is slower.
    tpot_ratio_interval: tuple[float, float]
    ttft_ratio: float | None
    regression: bool
    summary: str
    simulated: bool


class Baseline(BaseModel):
    """How a replica with one setup behaves when nothing disturbs it."""

    since_unix_us: int  # When it began to apply. This identifies it among the replica's baselines.
    setup: ReplicaSetup = ReplicaSetup()
    levels: dict[str, float] = {}  # The typical value of each signal, by name.
    curves: dict[str, LoadCurve] = {}
    # By Unix minute, the seconds by which bursts of traffic delayed all requests together. Most have none.
    burst_delays: dict[int, float] = {}
    clean_seconds: int = 0  # How much undisturbed traffic it has learned from.
    learned_until_unix_us: int = 0
    chosen_unix_us: int = 0  # When the replica last switched to it. The one with the latest time is in use.
    pinned: bool = False  # A user has frozen it.
    from_reset: bool = False  # A user's reset began it, so it says nothing about earlier times.
    redeploy: Redeploy | None = None

    @property
    def is_learning(self) -> bool:
        """Whether it cannot yet predict the time per token."""
        return not any(name in self.curves for name in DECODE_CURVES)


class BaselineStatus(BaseModel):
    """What the API shows of the baseline that a replica is using."""

    deployment: str
    replica: str
    state: BaselineState
    since: datetime
    clean_seconds: int
    setup: str
    simulated: bool

    @classmethod
    def from_baseline(cls, replica: Replica, baseline: Baseline, is_learning: bool) -> "BaselineStatus":
        """Summarize a baseline. `is_learning` is separate because its curves may not be loaded."""
        state: BaselineState = "learned"
        if is_learning:
            state = "learning"
        elif baseline.pinned:
            state = "pinned"
        return cls(
            deployment=replica.deployment,
            replica=replica.label,
            state=state,
            since=to_datetime(baseline.since_unix_us).replace(microsecond=0),
            clean_seconds=baseline.clean_seconds,
            setup=baseline.setup.label,
            simulated=replica.simulated,
        )


class BaselineChange(BaseModel):
    """A request to pin, unpin or reset the baselines of a deployment, or of one of its replicas."""

    model_config = ConfigDict(extra="forbid")  # A misspelled `replica` must not reset the whole deployment.

    action: BaselineAction
    deployment: str
    replica: str | None = None


class BaselineList(BaseModel):
    """The response of the baseline routes, with one entry for each replica."""

    baselines: list[BaselineStatus]

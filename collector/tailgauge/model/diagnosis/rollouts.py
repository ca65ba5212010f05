"""Rollouts: the changes of what a deployment runs, each with all the replicas that it reached."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from pydantic import BaseModel

from tailgauge.model.diagnosis.setups import summarize_changes
from tailgauge.model.times import TimeRange


class EngineRecord(NamedTuple):
    """The labels of one engine series, and where and when it had samples."""

    node: str
    labels: Mapping[str, str]
    time_range: TimeRange


class Rollout(BaseModel):
    """One change of a deployment's setup. The ratios are None until a replica has been compared."""

    deployment: str
    at: datetime  # When the first replica began to run the new setup.
    last_at: datetime  # When the last one so far did.
    changes: list[str]  # Such as "--max-num-seqs 256 to 64". Empty for a restart that made replicas slower.
    replicas: list[str]
    compared_replicas: int
    tpot_ratio: float | None  # New over old at the same load, for the median replica. Above 1 is slower.
    tpot_ratio_interval: tuple[float, float] | None
    ttft_ratio: float | None
    regression: bool  # Whether most of the compared replicas are clearly slower.
    summary: str
    simulated: bool

    @property
    def label(self) -> str:
        """A short name for the change, as on a chart."""
        return summarize_changes(self.changes) or "restart"

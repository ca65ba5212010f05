"""The set-up page."""

from enum import StrEnum

from pydantic import BaseModel


class Progress(StrEnum):
    """The worst first."""

    MISSING = "missing"
    PARTLY = "partly"
    WAITING = "waiting"  # For an earlier step, or for time to pass.
    DONE = "done"


class Check(BaseModel):
    title: str
    progress: Progress
    finding: str
    mend: str


class Checked(BaseModel):
    deployment: str
    simulated: bool
    checks: list[Check]


class SetupPage(BaseModel):
    headline: str
    checks: list[Check]
    deployments: list[Checked]  # The least complete first.

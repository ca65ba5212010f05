"""The data of the set-up page's checklist."""

from enum import StrEnum

from pydantic import BaseModel


class SetupProgress(StrEnum):
    """How far one check of the set-up has come. The members are in order, from worst to best."""

    MISSING = "missing"
    PARTLY = "partly"
    UNUSED = "unused"  # The user has not set this up, and tailgauge works without it.
    WAITING = "waiting"  # For an earlier step, or for time to pass.
    DONE = "done"


class SetupCheck(BaseModel):
    """One line of the checklist: what was found, and how to fix it if it is not done."""

    title: str
    progress: SetupProgress
    finding: str
    fix: str


class SetupStep(BaseModel):
    """A source of data that the user can connect, or the destination of alerts, with its checks."""

    title: str
    benefit: str  # What it adds to the steps before it.
    checks: list[SetupCheck]


class DeploymentChecks(BaseModel):
    """The checks that apply to each deployment, for one deployment."""

    deployment: str
    simulated: bool
    checks: list[SetupCheck]


class SetupPage(BaseModel):
    """The checklist for the whole fleet, and for each deployment."""

    headline: str
    steps: list[SetupStep]  # In the order in which to take them.
    deployments: list[DeploymentChecks]  # The least complete first.

"""The GPU page."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.gpu_flags import Flag
from tailgauge.model.incidents import Incident
from tailgauge.model.tracks import Track

READINGS = (
    *("sm_active_ratio", "hbm_bandwidth_ratio", "gpu_busy_time_ratio"),
    *("sm_clock_mhz", "temperature_celsius", "power_watts", "gpu_memory_bytes"),
)


class Gap(BaseModel):
    """Something that cannot be seen."""

    what: str
    mend: str


class Process(BaseModel):
    pid: str | None
    name: str | None
    pod: str | None
    deployment: str | None  # Set for a watched engine's.
    gpus: list[str]  # By their titles.
    sm_active_ratio: float | None  # On its busiest GPU.
    gpu_memory_bytes: float | None
    cpu_cores: float | None
    is_culprit: bool


class GpuState(BaseModel):
    uuid: str
    title: str
    model: str | None
    pcie_switch: str | None
    readings: dict[str, float]
    users: list[str]
    users_known: bool  # If not, an empty list does not mean that it is free.
    has_culprit: bool
    flags: list[Flag]  # Each period in the range, the gravest kind first.


class NodeState(BaseModel):
    name: str
    simulated: bool
    reporting: bool
    last_sample: datetime | None
    pauses: list[
        tuple[datetime, datetime]
    ]  # In the range: when its samples, or a GPU's, stopped and resumed.
    deployments: list[str]
    switches: list[list[GpuState]]  # Those behind one PCIe switch, or the rest.
    processes: list[Process]
    unseen: list[Gap]
    incidents: list[Incident]  # Of the range: some, with those under way at the moment first.
    incident_count: int
    culprit_incident: Incident | None  # One that is under way at the moment, and names its culprit.


class GpusPage(BaseModel):
    moment: datetime
    headline: str
    nodes: list[NodeState]  # The worst first.
    # For a single node.
    start: datetime
    end: datetime
    tracks: list[Track]

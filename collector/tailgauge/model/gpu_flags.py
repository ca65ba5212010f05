"""What a GPU has reported about itself. A flag alone does not show that anything got slower."""

from datetime import datetime
from enum import StrEnum

from pydantic import BaseModel


class FlagKind(StrEnum):
    """The gravest first. These names are stored."""

    LOST = "lost"
    XID = "xid"
    ECC = "ecc"
    THERMAL = "thermal"
    POWER_BRAKE = "power_brake"
    SLOWDOWN = "slowdown"
    CLOCK_SETTING = "clock_setting"
    POWER_CAP = "power_cap"

    @property
    def is_fault(self) -> bool:
        return self in (FlagKind.LOST, FlagKind.XID, FlagKind.ECC)

    @property
    def is_routine(self) -> bool:
        """A sound GPU meets its power cap under load, and some fleets fix their clocks."""
        return self in (FlagKind.CLOCK_SETTING, FlagKind.POWER_CAP)


# NVML's bits of `clock_event_reasons`, and the metric that says the same.
THROTTLING = {
    FlagKind.THERMAL: (0x60, "thermal_slowdown_ratio"),
    FlagKind.POWER_BRAKE: (0x80, "power_brake_ratio"),
    FlagKind.SLOWDOWN: (0x08, ""),
    FlagKind.POWER_CAP: (0x04, "power_capped_ratio"),
    FlagKind.CLOCK_SETTING: (0x02, ""),
}
_LABELS = {
    FlagKind.LOST: "lost",
    FlagKind.XID: "XID",
    FlagKind.ECC: "ECC errors",
    FlagKind.THERMAL: "throttled by heat",
    FlagKind.POWER_BRAKE: "power brake",
    FlagKind.SLOWDOWN: "hardware slowdown",
    FlagKind.CLOCK_SETTING: "clocks set",
    FlagKind.POWER_CAP: "at its power cap",
}


class Extent(StrEnum):
    """What is known of the time from a flag's first sample to its last."""

    THROUGHOUT = "throughout"
    AT_TIMES = "at_times"
    POSSIBLY = "possibly"  # It was raised before the range and after it. The samples between were not read.


class Flag(BaseModel):
    """A period in which a GPU reported one thing."""

    node: str
    gpu: str
    kind: FlagKind
    xid_code: int = 0
    first: datetime
    last: datetime
    extent: Extent = Extent.THROUGHOUT

    @property
    def label(self) -> str:
        label = _LABELS[self.kind] + (f" {self.xid_code}" if self.xid_code else "")
        return f"possibly {label}" if self.extent is Extent.POSSIBLY else label

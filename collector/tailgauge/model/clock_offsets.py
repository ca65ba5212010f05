"""How far a node's clock is from the collector's."""

from typing import NamedTuple


class ClockCorrection(NamedTuple):
    """What is subtracted from a node's times, until a later correction takes over."""

    since_us: int  # On the node's own clock.
    offset_us: int  # Positive if the node is ahead.

    @property
    def corrected_since_us(self) -> int:
        return self.since_us - self.offset_us


NO_CORRECTION = ClockCorrection(0, 0)  # What holds before a node's first correction.

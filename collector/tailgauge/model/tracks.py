"""Figures over time, in even steps and in the unit that is shown."""

from typing import Literal

from pydantic import BaseModel


class Line(BaseModel):
    label: str
    means: list[float | None]
    peaks: list[float | None] | None = None  # The worst moment of each step: for a clock, the lowest.
    role: Literal["measured", "expected", "culprit"] = "measured"


class Track(BaseModel):
    title: str
    unit: str
    start_unix_ms: int
    step_ms: int
    lines: list[Line]  # Only those with a value, as an empty line would pass for zero.
    full_scale: float | None = None
    note: str = ""  # Without lines, it says why.

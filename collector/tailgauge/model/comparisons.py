"""Two runs, deployments or periods side by side."""

from datetime import datetime
from enum import StrEnum

from pydantic import BaseModel, ConfigDict

from tailgauge.model.objectives import Latency
from tailgauge.model.summary import View

BLOCKS_PER_SIDE = 30


class Block(BaseModel):
    """One of a side's parts, in the order of time. Trouble comes in runs, so intervals rest on these.

    The counts are of an equal part of all requests, and the histograms of an equal part of the successes.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    requests: int
    errors: int
    histograms: dict[Latency, bytes]


class Side(View):
    name: str
    simulated: bool
    first_request: datetime
    last_request: datetime
    requests_per_second: float | None
    output_tokens_per_second: float | None
    mean_prompt_tokens: float | None
    mean_output_tokens: float | None


class UnmonitoredTime(BaseModel):
    """The pauses in a side's requests that its traffic does not explain. An outage can look like this."""

    seconds: float
    ratio: float  # Of the side's whole time.
    longest_start: datetime
    longest_end: datetime


class Evidence(BaseModel):
    side: Side
    blocks: list[Block]
    unmonitored: UnmonitoredTime | None = None
    warnings: list[str] = []  # From reading its file, or from the run that wrote it.
    is_unsound: bool = False  # Its run was cut off, or its client could not keep up.


class Finding(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    UNCLEAR = "no_clear_difference"
    TOO_LITTLE_DATA = "too_little_data"


class Difference(BaseModel):
    metric: str  # A `Latency`, or "errors".
    percentile: int | None
    a: float | None  # Seconds, or the share of requests that failed.
    b: float | None
    change: float | None  # B ÷ A. For errors, B less A.
    interval: tuple[float, float] | None  # 95%
    finding: Finding  # Of B.


class Comparison(BaseModel):
    a: Side
    b: Side
    differences: list[Difference]
    summary: str
    caveats: list[str]
    doubts: list[str] = []  # Why it cannot show that B is as good as A. The summary ends with them.


class Comparisons(BaseModel):
    comparisons: list[Comparison]  # One for each load level that two sweeps share.
    only_in_a: list[str]
    only_in_b: list[str]

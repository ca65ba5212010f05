"""When requests failed. Latencies are of successes, so they cannot show it."""

import numpy as np

from tailgauge.analysis.grid import ratio
from tailgauge.analysis.served import Served
from tailgauge.analysis.summary import window_width_us
from tailgauge.analysis.tracks import Level, Panel, Steps
from tailgauge.model.arrays import Ints
from tailgauge.model.requests import Outcome
from tailgauge.model.times import MINUTE_US, Range
from tailgauge.model.tracks import Track

_LATELY_US = 5 * MINUTE_US
_LEAST_FAILURES = 5
_FAILING_RATIO = 0.05
_MOST_STEPS = 96
_PANEL = Panel(
    "Failed requests", "%", 100, {"failed": "errors and refusals", "left": "aborted by the client"}, ""
)
_KINDS = {"failed": (Outcome.ERROR, Outcome.RATE_LIMITED), "left": (Outcome.ABORTED,)}


def failing_ratio(served: Served) -> float | None:
    """Of its latest requests, if that is many. Clients that leave are no sign of an outage."""
    ends_us, requests, failed = _counts(served, _KINDS["failed"])
    lately = ends_us > ends_us.max(initial=0) - _LATELY_US
    failures, total = failed[lately].sum(), requests[lately].sum()
    return float(failures / total) if failures >= max(_LEAST_FAILURES, _FAILING_RATIO * total) else None


def failure_track(served: Served, span: Range) -> Track:
    step_us = window_width_us(span.length_us / _MOST_STEPS, served.grain_us)
    steps = Steps(span.outer(step_us), step_us)

    def level(kind: str) -> Level:
        ends_us, requests, failed = _counts(served, _KINDS[kind])
        places = (ends_us - steps.span.start_us) // step_us
        sums = (np.bincount(places, one, len(steps.starts_us)).astype(float) for one in (failed, requests))
        return Level(ratio(*sums))

    return steps.track(_PANEL, level)


def _counts(served: Served, outcomes: tuple[Outcome, ...]) -> tuple[Ints, Ints, Ints]:
    """For each request or roll-up: its last end, its requests, and those with the outcomes."""
    lead = served.led_by("ttft_seconds")[1]
    rows, rollups = lead.requests, lead.rollups
    ends_us = np.array([*rows["end_unix_us"], *(one.last_end_unix_us for _, one in rollups)], np.int64)
    requests = np.array([*[1] * len(rows), *(one.requests for _, one in rollups)], np.int64)
    chosen = np.array([*rows["outcome"].isin(outcomes), *(one in outcomes for one, _ in rollups)], bool)
    return ends_us, requests, requests * chosen

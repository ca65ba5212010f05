"""When requests failed. Latencies are of successes, so they cannot show it."""

import numpy as np
import pandas as pd

from tailgauge.analysis.failure_runs import server_failures
from tailgauge.analysis.grid import ratio
from tailgauge.analysis.served import Served
from tailgauge.analysis.summary import window_width_us
from tailgauge.analysis.tracks import Level, Panel, Steps
from tailgauge.model.arrays import Ints
from tailgauge.model.failures import FAILING_RATIO, MIN_FAILURES
from tailgauge.model.requests import Outcome
from tailgauge.model.times import MINUTE_US, SECOND_US, Range
from tailgauge.model.tracks import Track

_LATELY_US = 5 * MINUTE_US
_MOST_STEPS = 96
_PANEL = Panel(
    "Failed requests", "%", 100, {"failed": "errors and refusals", "left": "aborted by the client"}, ""
)
SERVER_FAILURES = Panel("Failed requests", "%", 100, {"failed": "failed by the server"}, "", 100)
_REQUEST_RATE = Panel("All requests", "a second", 1, {"ended": "ended"}, "")
_KINDS = {"failed": (Outcome.ERROR, Outcome.RATE_LIMITED), "left": (Outcome.ABORTED,)}


def failing_ratio(served: Served) -> float | None:
    """Of its latest requests, if that is many. Clients that leave are no sign of an outage."""
    ends_us, requests, failed = _counts(served, _KINDS["failed"])
    lately = ends_us > ends_us.max(initial=0) - _LATELY_US
    failures, total = failed[lately].sum(), requests[lately].sum()
    return float(failures / total) if failures >= max(MIN_FAILURES, FAILING_RATIO * total) else None


def failure_track(served: Served, span: Range) -> Track:
    step_us = window_width_us(span.length_us / _MOST_STEPS, served.grain_us)
    steps = Steps(span.outer(step_us), step_us)

    def level(kind: str) -> Level:
        ends_us, requests, failed = _counts(served, _KINDS[kind])
        places = (ends_us - steps.span.start_us) // step_us
        sums = (np.bincount(places, one, len(steps.starts_us)).astype(float) for one in (failed, requests))
        return Level(ratio(*sums))

    return steps.track(_PANEL, level)


def outage_tracks(requests: pd.DataFrame, steps: Steps) -> list[Track]:
    """Charts the share of requests that the service failed, and how many requests there were."""
    places = (requests["end_unix_us"].to_numpy() - steps.span.start_us) // steps.step_us
    inside = (places >= 0) & (places < len(steps.starts_us))
    failed, total = (
        np.bincount(places[inside], weights, len(steps.starts_us)).astype(float)
        for weights in (server_failures(requests).to_numpy()[inside], None)
    )
    return [
        steps.track(SERVER_FAILURES, lambda _: Level(ratio(failed, total))),
        steps.track(_REQUEST_RATE, lambda _: Level(total * SECOND_US / steps.step_us)),
    ]


def _counts(served: Served, outcomes: tuple[Outcome, ...]) -> tuple[Ints, Ints, Ints]:
    """For each request or roll-up: its last end, its requests, and those with the outcomes."""
    lead = served.led_by("ttft_seconds")[1]
    rows, rollups = lead.requests, lead.rollups
    ends_us = np.array([*rows["end_unix_us"], *(one.last_end_unix_us for _, one in rollups)], np.int64)
    requests = np.array([*[1] * len(rows), *(one.requests for _, one in rollups)], np.int64)
    chosen = np.array([*rows["outcome"].isin(outcomes), *(one in outcomes for one, _ in rollups)], bool)
    return ends_us, requests, requests * chosen

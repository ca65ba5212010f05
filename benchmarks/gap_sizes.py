"""What a histogram of token gaps adds to a stored request. `scale.py` runs it."""

import time

import numpy as np
from loading import collector

from tailgauge_agent.otlp.over_http import PROTOBUF
from tailgauge_agent.taps.calls import Call, export_of

_REQUESTS = 5000
_GAP_SECONDS = 0.025
_CASES = [(0, 0), (100, 0.05), (300, 0.15), (1000, 0.5)]  # Gaps, and their spread as a share.


def main() -> None:
    draw, sizes = np.random.default_rng(0), [0]
    with collector() as target:
        for count, spread in _CASES:
            start_ns = time.time_ns() - 60 * 10**9
            gaps = _GAP_SECONDS * draw.lognormal(0, spread, (_REQUESTS, count))
            calls = (
                Call(start_ns + number * 10**6, 30, 0.2, gaps_seconds=own.tolist(), output_tokens=count + 1)
                for number, own in enumerate(gaps)
            )
            for part in np.array_split(np.array(list(calls)), 10):
                target.post("/v1/traces", export_of(part, {}).SerializeToString(), PROTOBUF)
            sizes.append(target.size_bytes("pg_table_size", "requests"))
        assert target.sql("SELECT count(*) FROM requests") == [(_REQUESTS * len(_CASES),)]
    without, *each = np.diff(sizes) / _REQUESTS
    for (count, spread), size in zip(_CASES[1:], each, strict=True):
        print(f"{count} token gaps that spread by {spread:.0%} add {size - without:.0f} bytes to a request.")

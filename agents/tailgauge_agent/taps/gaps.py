"""Token gaps as they go on a span. It needs only the standard library, as engines load it too."""

import base64
import math
import struct
from collections import Counter
from collections.abc import Iterable, Sequence

from tailgauge_agent import protocol

_PER_LOG = 1 / math.log(protocol.HISTOGRAM_GROWTH)
_LEAST_SECONDS = 1e-12
_MOST_IN_AN_ENTRY = 2**32 - 1


class GapHistogram:
    def __init__(self, gaps_seconds: Iterable[float] = ()) -> None:
        self.counts: Counter[int] = Counter()
        for seconds in gaps_seconds:
            self.add(seconds)

    def add(self, seconds: float, times: int = 1) -> None:
        """A negative or endless gap is a clock's fault, and is left out."""
        if 0 <= seconds < math.inf:
            bucket = math.ceil(math.log(max(seconds, _LEAST_SECONDS)) * _PER_LOG)
            self.counts[max(min(bucket, 2**15 - 1), protocol.HISTOGRAM_ZERO_BUCKET)] += times

    def encoded(self) -> str:
        entries = (
            protocol.HISTOGRAM_ENTRY.pack(bucket, min(count, _MOST_IN_AN_ENTRY))
            for bucket, count in sorted(self.counts.items())
        )
        return base64.b64encode(b"".join(entries)).decode()


def encoded_list(gaps_seconds: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(gaps_seconds)}d", *gaps_seconds)).decode()

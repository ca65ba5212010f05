"""What was read and not kept, so that it can be counted and named."""

from typing import NamedTuple


class Skip(NamedTuple):
    reason: str  # From a short fixed list: it becomes a key of the summary and a metric's label.
    subject: str  # Such as "span 663494de29372502".
    end_unix_us: int | None = None
    faulty: bool = True  # False for a sound span that is no request.

"""What was read and not kept, so that it can be counted and named."""

from collections.abc import Iterable
from typing import NamedTuple


class Loss(NamedTuple):
    """Requests whose spans were rejected or lost. A name of None is unknown, and could be anyone's."""

    deployment: str | None = None  # As the sender named it, before any join.
    tenant: str | None = None
    vantage: str | None = None
    requests: int = 1
    report_id: int | None = None  # Of the span in which an agent or a tap told of the loss.


def rename_losses(losses: Iterable[Loss], joins: Iterable[tuple[str | None, str]]) -> list[Loss]:
    """Gives each loss to every deployment that its sender's provisional name was joined to."""
    deployments: dict[str | None, set[str | None]] = {}
    for provisional_name, deployment in joins:
        deployments.setdefault(provisional_name, set()).add(deployment)
    deployments.pop(None, None)
    return [
        loss._replace(deployment=name)
        for loss in losses
        for name in deployments.get(loss.deployment, [loss.deployment])
    ]


class Skip(NamedTuple):
    reason: str  # From a short fixed list: it becomes a key of the summary and a metric's label.
    subject: str  # Such as "span 663494de29372502".
    end_unix_us: int | None = None
    faulty: bool = True  # False for a sound span that is no request.
    loss: Loss | None = None  # Set where requests go uncounted, which counts against coverage.

    @property
    def spans(self) -> int:
        """How many spans it stands for."""
        return self.loss.requests if self.loss else 1

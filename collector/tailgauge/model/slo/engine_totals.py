"""What engines' metrics count in the time without spans, as objectives and reports use it."""

from typing import NamedTuple

from tailgauge.model.latency.engine_rollups import EngineRollup
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.status import SloSubject
from tailgauge.model.telemetry.failures import OutcomeCount
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.requests import Outcome
from tailgauge_agent.shared.error_classes import ErrorClass


class EngineTotals(NamedTuple):
    """The sums over a time range of one replica's engine, for one model."""

    replica: Replica
    rollup: EngineRollup

    @property
    def names(self) -> SloSubject:
        """The labels that an objective can select its requests by. Metrics know no tenants."""
        return SloSubject(self.replica.deployment, self.rollup.model)

    @property
    def failures(self) -> int:
        """The failures that the engine counted. As in spans, a refused or aborted request is one."""
        return self.failures_after_admission + (self.rollup.refused_requests or 0)

    @property
    def failures_after_admission(self) -> int:
        return (self.rollup.failed_requests or 0) + (self.rollup.aborted_requests or 0)

    @property
    def successes(self) -> int:
        """The requests that finished, and are not known to have failed."""
        return max(self.rollup.finished_requests - self.failures_after_admission, 0)

    @property
    def requests(self) -> int:
        return self.successes + self.failures

    @property
    def has_traffic(self) -> bool:
        return bool(self.requests or self.rollup.token_gap_seconds or self.rollup.ttft_seconds)

    @property
    def has_buckets(self) -> bool:
        return any(self.rollup.get_histogram(metric).edges_seconds for metric in LatencyMetric)

    def list_outcome_counts(self) -> list[OutcomeCount]:
        """Counts its requests by how they ended. As in its incidents, a refusal is the server's failure."""
        rollup = self.rollup
        counts = {
            (Outcome.FINISHED, None): self.successes,
            (Outcome.ERROR, ErrorClass.SERVER_ERROR): rollup.errors,
            (Outcome.ABORTED, None): rollup.aborted_requests,
        }
        return [
            OutcomeCount(self.replica.id, rollup.model, None, outcome, failure, requests)
            for (outcome, failure), requests in counts.items()
            if requests
        ]

"""Keeps count of which exporters were joined to which replicas, and says what is missing without the rest."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from tailgauge.model.units import format_count, join_words
from tailgauge.readers.prometheus.exporters.gpus import GPUS_LABEL
from tailgauge.readers.prometheus.exporters.locations import JoinResult, Outcome
from tailgauge.readers.prometheus.exporters.placement import Placement

_MAX_LISTED_REPLICAS = 3


class Exporter(StrEnum):
    """The kinds of exporter. Each value is what a sentence calls it."""

    GPU = "a GPU exporter"
    NODE = "node_exporter"
    CADVISOR = "cAdvisor"
    KUBE_STATE = "kube-state-metrics"


_UNSEEN_WITHOUT = {
    Exporter.GPU: "GPU clocks, faults and sharing",
    Exporter.NODE: "the node's CPU and disk pressure",
    Exporter.CADVISOR: "CPU throttling and other containers' CPU use",
    Exporter.KUBE_STATE: "workloads and restarts",
}
_UNASSIGNED_REMEDIES = {
    Exporter.GPU: (
        "which of the machine's GPUs is the engine's."
        f' To say so, give its scrape target a label such as {GPUS_LABEL}="0,1"'
    ),
    Exporter.CADVISOR: "which of the machine's containers is the engine's",
}


@dataclass
class _ReplicaRecord:
    placement: Placement
    outcomes: dict[Exporter, Outcome] = field(default_factory=dict)
    restarts_ms: Counter[int] = field(default_factory=Counter)

    @property
    def name(self) -> str:
        return self.placement.labels["replica"]

    def describe_restarts(self) -> str:
        workload = f" of {self.placement.workload}" if self.placement.workload else ""
        return f"{self.name}{workload} ({format_count(self.restarts_ms.total(), 'time')})"


class JoinAccount:
    """Adds up the pages' results. An exporter counts for a replica if it was joined in any page."""

    def __init__(self) -> None:
        self._replicas: dict[tuple[str, str], _ReplicaRecord] = {}

    def add_page(self, placements: Iterable[Placement], results: Mapping[Exporter, JoinResult]) -> None:
        for placement in placements:
            record = self._replicas.setdefault((placement.node, placement.id), _ReplicaRecord(placement))
            record.restarts_ms |= Counter(placement.restarts_ms)  # Pages overlap by their lookback.
        for exporter, result in results.items():
            for key, outcome in result.outcomes.items():
                if self._replicas[key].outcomes.get(exporter) is not Outcome.JOINED:
                    self._replicas[key].outcomes[exporter] = outcome

    def describe(self) -> list[str]:
        """Return which exporters were joined, then each gap with what it hides, and then any restarts."""
        joined_counts: dict[int, list[str]] = {}
        absent = []
        gaps = []
        for exporter in Exporter:
            records = [
                record
                for record in self._replicas.values()
                if exporter is not Exporter.KUBE_STATE or "pod" in record.placement.labels
            ]
            names: dict[Outcome | None, list[str]] = {}
            for record in records:
                names.setdefault(record.outcomes.get(exporter), []).append(record.name)
            if Outcome.JOINED in names:
                joined_counts.setdefault(len(names[Outcome.JOINED]), []).append(exporter)
            if names.keys() == {None}:
                absent.append(exporter)
            elif None in names:
                gaps.append(
                    f"Not found: {exporter} for {_list_names(names[None])}."
                    f" That leaves {_UNSEEN_WITHOUT[exporter]} unseen there."
                )
            if Outcome.AMBIGUOUS in names:
                gaps.append(
                    f"Left out: {exporter} for {_list_names(names[Outcome.AMBIGUOUS])}, as several"
                    " clusters or machines fit. Give the engine's and the exporter's targets the same"
                    " label `cluster` or `node`."
                )
            if Outcome.UNASSIGNED in names:
                gaps.append(
                    f"Left out: {exporter} for {_list_names(names[Outcome.UNASSIGNED])},"
                    f" as nothing shows {_UNASSIGNED_REMEDIES[exporter]}."
                )
        total = format_count(len(self._replicas), "replica")
        sentences = [
            f"Joined {join_words(exporters)} to {count:,} of {total}."
            for count, exporters in joined_counts.items()
        ]
        if absent:
            missing = (f"{exporter} ({_UNSEEN_WITHOUT[exporter]})" for exporter in absent)
            sentences.append(f"Not found for any replica: {join_words(list(missing))}.")
        return sentences + gaps + self._describe_restarts()

    def _describe_restarts(self) -> list[str]:
        restarted = [record for record in self._replicas.values() if record.restarts_ms]
        restarted.sort(key=lambda record: -record.restarts_ms.total())
        counts = [record.describe_restarts() for record in restarted]
        return [f"Kubernetes restarted {_list_names(counts)}."] if counts else []


def _list_names(names: list[str]) -> str:
    listed = names[:_MAX_LISTED_REPLICAS]
    if len(names) > len(listed):
        listed.append(f"{len(names) - len(listed)} more")
    return join_words(listed)

"""Words what a user should know about the engines that were found, or about finding none."""

from collections.abc import Sequence

import numpy as np

from tailgauge.model.names import clean_name
from tailgauge.model.telemetry.samples import Series
from tailgauge.readers.prometheus.targets import Target
from tailgauge_agent.shared.protocol import LATENCY_SCOPE

SOUGHT_SERIES = (
    "series of vLLM, SGLang or TensorRT-LLM, such as vllm:num_requests_running, sglang:num_running_reqs or"
    " trtllm_num_requests_running"
)
_MAX_EXAMPLES = 3


class EngineNotes:
    """Collects, page by page, what keeps engines from being judged in full."""

    def __init__(self) -> None:
        self._mixed_instances: set[str] = set()
        self._shared_instances: set[str] = set()
        self._busy_deployments: set[str] = set()
        self._deployments_with_buckets: set[str] = set()

    def add_page(
        self, all_series: Sequence[Series], mixed_targets: Sequence[Target], hidden_targets: Sequence[Target]
    ) -> None:
        self._mixed_instances.update(map(name_instance, mixed_targets))
        self._shared_instances.update(map(name_instance, hidden_targets))
        for series in all_series:
            if series.key.scope == LATENCY_SCOPE:
                self._deployments_with_buckets.add(series.labels["deployment"])
            elif np.nansum(series.samples.values.get("output_tokens_per_second", 0)):
                self._busy_deployments.add(series.labels["deployment"])

    @property
    def lacks_engines(self) -> bool:
        """Whether some engine was left out. The warnings then say why."""
        return bool(self._mixed_instances or self._shared_instances)

    def describe(self) -> list[str]:
        notes = []
        if self._mixed_instances:
            notes.append(
                f"the counters at {list_examples(self._mixed_instances)} fall and rise as if several engines"
                " responded in turn, so they were left out; scrape each pod, and not a load balancer"
            )
        if self._shared_instances:
            notes.append(
                f"several engines have the address {list_examples(self._shared_instances)}, and only one of"
                " them is counted; give each its own label `instance`, `pod` or `node`"
            )
        if without_buckets := self._busy_deployments - self._deployments_with_buckets:
            notes.append(
                f"there are no buckets of latency histograms for {list_examples(without_buckets)}, and so no"
                " percentiles; keep the series that end in _seconds_bucket, _seconds_sum and _seconds_count,"
                " and if Prometheus stores native histograms, also set always_scrape_classic_histograms"
            )
        return notes


def name_instance(target: Target) -> str:
    return clean_name(target.engine_labels.get("instance", "(none)"))


def list_examples(names: set[str]) -> str:
    examples = ", ".join(sorted(names)[:_MAX_EXAMPLES])
    return examples if len(names) <= _MAX_EXAMPLES else f"{examples} and {len(names) - _MAX_EXAMPLES} more"

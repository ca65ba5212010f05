"""Builds the set-up page's checklist: what has been connected so far, and how to fix the rest."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import pandas as pd

from tailgauge.model.captions import MIN_FULL_COVERAGE_RATIO
from tailgauge.model.config import CollectorConfig
from tailgauge.model.latency.engine_rollups import EngineTraffic
from tailgauge.model.latency.summary import DeploymentSummary
from tailgauge.model.pages.setup import DeploymentChecks, SetupCheck, SetupPage, SetupProgress, SetupStep
from tailgauge.model.prometheus_status import SourceStatus
from tailgauge.model.slo.objectives import WILDCARD
from tailgauge.model.slo.sli import CohortTotals
from tailgauge.model.telemetry.replicas import SYNTHETIC_SOURCES, Replica, Viewpoint
from tailgauge.model.times import MINUTE_US
from tailgauge.model.units import format_count

# The checklist looks at what has arrived within this time.
CHECKED_PERIOD_US = 15 * MINUTE_US

_IN_CHECKED_PERIOD = "in the last 15 minutes"
_NEEDS_SPANS = "It needs spans first."
_MAX_NAMES_LISTED = 3
_MAX_METRICS_DELAY_US = 2 * MINUTE_US  # One engine's metrics may arrive this much later than another's.


class _DeploymentCheck(StrEnum):
    """What is checked for each deployment, in order. Each value is the check's title."""

    ENGINE_METRICS = "Engine metrics"
    BASELINE = "Baseline"
    GPU_BINDING = "Bound to GPUs"
    GPU_COUNTERS = "GPU counters"
    CPU_COUNTERS = "CPU counters"
    SPANS = "Traced"
    TOKEN_GAPS = "Token gaps"


_FIXES = {
    _DeploymentCheck.ENGINE_METRICS: (
        "Prometheus or an agent must read the engine's /metrics. SGLang serves that with `--enable-metrics`,"
        " and llama-server with `--metrics`. Ollama has none."
    ),
    _DeploymentCheck.BASELINE: (
        "It takes some minutes of traffic that nothing disturbs. Until then no slowdown is found."
    ),
    _DeploymentCheck.GPU_BINDING: (
        "Run `tailgauge-agent doctor` on the node: it lists the engines that it has found, with their GPUs."
        " Send any spans to the agent on the engine's node, at port 14317, and not to the collector."
        " An engine that runs on CPUs needs nothing."
    ),
    _DeploymentCheck.GPU_COUNTERS: (
        "Run `tailgauge-agent doctor` on the node."
        " HBM bandwidth and SM occupancy take an H100 or later, or dcgm-exporter with `--dcgm-url`."
    ),
    _DeploymentCheck.CPU_COUNTERS: (
        "In a container, the agent needs `hostPID: true` or `--pid=host` to see the engine."
    ),
    _DeploymentCheck.SPANS: "Turn on the engine's tracing as shown below, or put the tap before it.",
    _DeploymentCheck.TOKEN_GAPS: (
        "Add the vLLM plugin, leave SGLang at trace level 3, or put the tap before the engine."
    ),
}
# Without an agent, these are not faults. They are what an agent would add.
_AGENT_CHECKS = (_DeploymentCheck.GPU_BINDING, _DeploymentCheck.GPU_COUNTERS, _DeploymentCheck.CPU_COUNTERS)


class DeploymentSetupData(NamedTuple):
    """What one deployment has sent in the checked period."""

    summary: DeploymentSummary
    replicas: Sequence[Replica]  # Only those that are diagnosed.
    window_means: pd.DataFrame  # The means of the analysis windows, by replica id.
    engines: EngineTraffic

    @property
    def is_traced(self) -> bool:
        """Whether its requests have spans now, even if tracing began only within the checked period."""
        if self.summary.is_mostly_traced or self.summary.counted_from == "metrics":
            return self.summary.is_mostly_traced
        last_untraced_us = max((rollup.last_traffic_unix_us for rollup in self.engines.untraced), default=0)
        return any(
            rollup.last_traffic_unix_us > last_untraced_us + _MAX_METRICS_DELAY_US
            for rollup in self.engines.rollups
        )


class FleetSetupData(NamedTuple):
    """What the whole fleet has sent in the checked period."""

    deployments: Sequence[DeploymentSetupData]
    prometheus_sources: Sequence[SourceStatus]
    is_reporting_by_agent_node: Mapping[str, bool]  # For each agent that sent samples, whether it still does.
    skipped_spans: Mapping[str, int]  # How many were not kept, by reason.
    has_lost_spans: bool
    cohorts: Sequence[CohortTotals]


class _CheckState(NamedTuple):
    progress: SetupProgress
    finding: str


def build_setup_page(fleet: FleetSetupData, config: CollectorConfig) -> SetupPage:
    """Builds the checklist for the whole fleet and for each deployment."""
    has_agents = bool(fleet.is_reporting_by_agent_node)
    deployments = [_check_deployment(deployment, has_agents) for deployment in fleet.deployments]
    deployments.sort(
        key=lambda deployment: sum(check.progress is SetupProgress.DONE for check in deployment.checks)
    )
    combined = {title: _combine_deployment_checks(title, deployments) for title in _DeploymentCheck}
    steps = [
        SetupStep(
            title="Prometheus",
            benefit="Verdicts, rollouts, and slowdowns told from your own load. It changes no node.",
            checks=[
                _check_prometheus(fleet.prometheus_sources, has_agents),
                combined[_DeploymentCheck.ENGINE_METRICS],
                combined[_DeploymentCheck.BASELINE],
            ],
        ),
        SetupStep(
            title="Agents",
            benefit="They name the process that took a GPU or CPU, even in bursts. No engine restarts.",
            checks=[_check_agents(fleet), *(combined[title] for title in _AGENT_CHECKS)],
        ),
        SetupStep(
            title="Spans",
            benefit="Exact percentiles in place of bounds, tenants, and where one request's time went.",
            checks=[_check_spans(fleet), _check_tenants(fleet.cohorts, config)],
        ),
        SetupStep(
            title="Token gaps",
            benefit="An exact tail ratio, and the length of each stall.",
            checks=[combined[_DeploymentCheck.TOKEN_GAPS]],
        ),
        SetupStep(
            title="Alerts",
            benefit="Somebody is told. This works from the first step on.",
            checks=[_check_destinations(len(config.destinations))],
        ),
    ]
    return SetupPage(headline=_write_headline(steps), steps=steps, deployments=deployments)


def _write_headline(steps: Sequence[SetupStep]) -> str:
    """Names the first check that fails, or else the steps that have not been taken."""
    checks = [check for step in steps for check in step.checks]
    failing = [check for check in checks if check.progress in (SetupProgress.MISSING, SetupProgress.PARTLY)]
    if failing:
        attention = "needs" if len(failing) == 1 else "need"
        return f"{format_count(len(failing), 'check')} {attention} attention. Start with: {failing[0].title}."
    if unused := [step.title for step in steps if step.checks[0].progress is SetupProgress.UNUSED]:
        return f"Not set up yet: {', '.join(unused)}."
    if waiting := [check.title for check in checks if check.progress is not SetupProgress.DONE]:
        return f"Waiting for: {', '.join(waiting)}."
    return "Everything is connected."


def _check_prometheus(sources: Sequence[SourceStatus], has_agents: bool) -> SetupCheck:
    failing = [source for source in sources if source.state == "failing"]
    behind = [source.name for source in sources if source.state != "following"]
    fix = ""
    if failing:
        progress = _grade_progress(len(sources) - len(failing), len(sources))
        finding = " ".join(f"{source.name}: {source.error}." for source in failing)
        fix = "Nothing is lost while the server keeps its history. The collector tries again by itself."
    elif behind:
        progress = SetupProgress.WAITING
        finding = f"Still reading the history of {_format_names(behind)}."
    elif sources:
        progress = SetupProgress.DONE
        engines = format_count(sum(source.engines for source in sources), "engine")
        finding = f"{engines} in {_format_names([source.url for source in sources])}."
    elif has_agents:
        progress = SetupProgress.DONE
        finding = "Agents read the engines' metrics, so no Prometheus has to be followed."
    else:
        progress = SetupProgress.UNUSED
        finding = "The collector follows no Prometheus."
        fix = "Add a `[[prometheus]]` to the file of `--config`, as shown below."
    return SetupCheck(title="Source of metrics", progress=progress, finding=finding, fix=fix)


def _check_agents(fleet: FleetSetupData) -> SetupCheck:
    is_reporting_by_node = fleet.is_reporting_by_agent_node
    engine_nodes = {
        replica.node
        for deployment in fleet.deployments
        for replica in deployment.replicas
        if replica.node and replica.runs_on_node
    }
    unwatched_nodes = sorted(engine_nodes - is_reporting_by_node.keys())
    stopped_nodes = sorted(node for node, is_reporting in is_reporting_by_node.items() if not is_reporting)
    reporting_count = len(is_reporting_by_node) - len(stopped_nodes)
    progress = _grade_progress(reporting_count, len(is_reporting_by_node) + len(unwatched_nodes))
    finding = "No agent reports."
    if reporting_count:
        finding = f"Agents report from {format_count(reporting_count, 'node')}."
    if stopped_nodes:
        finding += f" They have stopped on {_format_names(stopped_nodes)}."
    if unwatched_nodes:
        finding += f" Engines run without one on {_format_names(unwatched_nodes)}."
    return SetupCheck(
        title="Agents reporting",
        progress=progress if is_reporting_by_node else SetupProgress.UNUSED,
        finding=finding,
        fix="Start an agent on each engine's node, as shown below.",
    )


def _check_spans(fleet: FleetSetupData) -> SetupCheck:
    summaries = [deployment.summary for deployment in fleet.deployments]
    traced = [summary for summary in summaries if summary.counted_from != "metrics"]
    request_count = sum(summary.requests - summary.untraced_requests for summary in traced)
    requests = format_count(request_count, "request")
    finding = f"{requests} of {format_count(len(traced), 'deployment')} {_IN_CHECKED_PERIOD}."
    if not request_count:
        finding = f"No request had a span {_IN_CHECKED_PERIOD}."
    untraced_names = [deployment.summary.name for deployment in fleet.deployments if not deployment.is_traced]
    if untraced_names and request_count:
        finding += f" Some or all requests of {_format_names(untraced_names)} had no span."
    if fleet.skipped_spans:
        reasons = ", ".join(f"{count:,} ({reason})" for reason, count in fleet.skipped_spans.items())
        finding += f" Spans that were not kept: {reasons}."

    fix = (
        "Start the engine as shown below, and send it a request."
        " Its exporter waits a few seconds, and logs any failure."
    )
    if fleet.has_lost_spans:
        progress = SetupProgress.PARTLY
        fix = "A spool was full, or the collector refused a batch. See the agent's or the tap's log."
    elif request_count:
        progress = SetupProgress.PARTLY if untraced_names else SetupProgress.DONE
    else:
        progress = SetupProgress.MISSING if fleet.skipped_spans else SetupProgress.UNUSED
    return SetupCheck(title="Spans arriving", progress=progress, finding=finding, fix=fix)


def _check_destinations(destination_count: int) -> SetupCheck:
    if destination_count:
        progress = SetupProgress.DONE
        finding = f"Alerts go to {format_count(destination_count, 'destination')}."
    else:
        progress = SetupProgress.UNUSED
        finding = "Nobody is told."
    fix = "Add a `[[destination]]` to the file of `--config`, and run `tailgauge alerts test`."
    return SetupCheck(title="Alert destination", progress=progress, finding=finding, fix=fix)


def _check_tenants(cohorts: Sequence[CohortTotals], config: CollectorConfig) -> SetupCheck:
    """Checks that requests name their tenant wherever that matters.

    A request without a tenant is a problem if other requests of its deployment have one, or if an
    objective or a report is for a tenant.
    """
    counts_by_deployment = _count_requests_with_tenant(cohorts)
    if not counts_by_deployment:
        return SetupCheck(title="Tenants", progress=SetupProgress.WAITING, finding=_NEEDS_SPANS, fix="")
    selectors = {objective.deployment for objective in config.slo_policy.objectives if objective.tenant}
    is_needed_everywhere = bool(config.report_schedule.tenants or selectors & {None, WILDCARD})
    problems: list[str] = []
    harmless_cases: list[str] = []
    for deployment, (with_tenant, without_tenant) in sorted(counts_by_deployment.items()):
        if not without_tenant:
            continue
        description = f"{without_tenant:,} of {with_tenant + without_tenant:,} in {deployment}"
        if with_tenant or is_needed_everywhere or deployment in selectors:
            problems.append(description)
        else:
            harmless_cases.append(description)

    opening = f"Requests without a tenant {_IN_CHECKED_PERIOD}"
    progress = SetupProgress.DONE
    if problems:
        has_any_tenant = any(with_tenant for with_tenant, _ in counts_by_deployment.values())
        progress = SetupProgress.PARTLY if has_any_tenant else SetupProgress.MISSING
        finding = f"{opening}: {_format_names(problems)}. No tenant's objective counts them."
    elif harmless_cases:
        finding = f"{opening}: {_format_names(harmless_cases)}. No objective needs one there."
    else:
        finding = f"Every request {_IN_CHECKED_PERIOD} has a tenant."
    fix = (
        "Check the tap's `--tenant-header` against what clients send. Its log names any similar header."
        " Other senders set `tailgauge.tenant` on the span or the resource."
    )
    return SetupCheck(title="Tenants", progress=progress, finding=finding, fix=fix)


def _count_requests_with_tenant(cohorts: Sequence[CohortTotals]) -> dict[str, tuple[int, int]]:
    """Returns each deployment's numbers of requests with and without a tenant.

    Several views can see the same requests, so each deployment is counted in the one view that names
    tenants most often.
    """
    counts: defaultdict[str, defaultdict[Viewpoint, Counter[bool]]] = defaultdict(
        lambda: defaultdict(Counter)
    )
    for cohort in cohorts:
        labels = cohort.labels
        if cohort.requests and labels.source not in SYNTHETIC_SOURCES:
            has_tenant = labels.tenant is not None
            counts[labels.deployment][labels.viewpoint][has_tenant] += cohort.requests
    return {
        deployment: max((view_counts[True], view_counts[False]) for view_counts in counts_by_view.values())
        for deployment, counts_by_view in counts.items()
    }


def _check_deployment(deployment: DeploymentSetupData, has_agents: bool) -> DeploymentChecks:
    """Makes the checks for one deployment, mostly by which metrics its replicas' analysis windows have."""
    replicas = deployment.replicas
    summary = deployment.summary
    window_means = deployment.window_means.reindex([replica.id for replica in replicas])

    def find_replicas_with(*metrics: str) -> set[int]:
        has_metric = window_means[list(metrics)].notna().any(axis="columns")
        return set(window_means.index[has_metric])

    def grade(replica_ids: set[int], feature: str) -> _CheckState:
        if not replica_ids and window_means.isna().all(axis=None):
            return _CheckState(SetupProgress.WAITING, "not analyzed yet")
        finding = f"{len(replica_ids)} of {format_count(len(replicas), 'replica')} with {feature}"
        return _CheckState(_grade_progress(len(replica_ids), len(replicas)), finding)

    with_full_counters = find_replicas_with("hbm_bandwidth_ratio")
    with_any_counters = find_replicas_with("hbm_bandwidth_ratio", "gpu_busy_time_ratio")
    with_declared_gpus = {replica.id for replica in replicas if replica.gpus}
    with_metrics = find_replicas_with("kv_cache_ratio") | (
        {replica.id for replica in deployment.engines.replicas} & {replica.id for replica in replicas}
    )

    gpu_counters = grade(with_full_counters, "counters")
    counter_seconds = summary.coverage.gpu_counter_seconds
    decoding_seconds = summary.coverage.decoding_seconds
    has_coverage_gaps = counter_seconds < MIN_FULL_COVERAGE_RATIO * decoding_seconds
    if with_any_counters != with_full_counters:
        gpu_counters = _CheckState(SetupProgress.PARTLY, "only lower-grade readings")
    elif gpu_counters.progress is SetupProgress.DONE and has_coverage_gaps:
        finding = f"for {counter_seconds / decoding_seconds:.0%} of the time"
        gpu_counters = _CheckState(SetupProgress.PARTLY, finding)

    baseline = grade(find_replicas_with("expected_tpot_seconds"), "a baseline")
    if baseline.progress is not SetupProgress.DONE:  # It needs only time, and nothing from the user.
        baseline = _CheckState(SetupProgress.WAITING, f"{baseline.finding}, so a slowdown can be missed")

    states = {
        _DeploymentCheck.ENGINE_METRICS: grade(with_metrics, "metrics"),
        _DeploymentCheck.BASELINE: baseline,
        _DeploymentCheck.GPU_BINDING: grade(with_any_counters | with_declared_gpus, "known GPUs"),
        _DeploymentCheck.GPU_COUNTERS: gpu_counters,
        _DeploymentCheck.CPU_COUNTERS: grade(find_replicas_with("runqueue_wait_ratio"), "counters"),
        _DeploymentCheck.SPANS: _grade_spans(deployment),
        _DeploymentCheck.TOKEN_GAPS: _grade_token_gaps(summary),
    }
    if not has_agents:
        for title in _AGENT_CHECKS:
            if states[title].progress in (SetupProgress.MISSING, SetupProgress.PARTLY):
                states[title] = _CheckState(SetupProgress.WAITING, states[title].finding)
    checks = [
        SetupCheck(title=title.value, progress=state.progress, finding=state.finding, fix=_FIXES[title])
        for title, state in states.items()
    ]
    return DeploymentChecks(deployment=summary.name, simulated=summary.simulated, checks=checks)


def _grade_spans(deployment: DeploymentSetupData) -> _CheckState:
    summary = deployment.summary
    if summary.counted_from == "metrics":
        return _CheckState(SetupProgress.UNUSED, "no spans")
    if deployment.is_traced:
        return _CheckState(SetupProgress.DONE, "spans arrive")
    return _CheckState(SetupProgress.PARTLY, f"{summary.untraced_requests:,} requests without spans")


def _grade_token_gaps(summary: DeploymentSummary) -> _CheckState:
    if not summary.token_gap_seconds:
        finding = "only the engine's histogram" if summary.bounds.token_gap_seconds else "none recorded"
        return _CheckState(SetupProgress.UNUSED, finding)
    if summary.jitter.basis == "token_gap":
        return _CheckState(SetupProgress.DONE, f"at the {summary.token_gaps_at}")
    return _CheckState(SetupProgress.PARTLY, "for some replicas")


def _combine_deployment_checks(
    title: _DeploymentCheck, deployments: Sequence[DeploymentChecks]
) -> SetupCheck:
    """Combines every deployment's check with one title into a single check for the fleet."""
    if not deployments:
        finding = f"No deployment had traffic {_IN_CHECKED_PERIOD}."
        return SetupCheck(title=title.value, progress=SetupProgress.WAITING, finding=finding, fix="")
    unfinished_checks = {
        deployment.deployment: check
        for deployment in deployments
        for check in deployment.checks
        if check.title == title and check.progress is not SetupProgress.DONE
    }
    if not unfinished_checks:
        finding = f"In order for {format_count(len(deployments), 'deployment')}."
        return SetupCheck(title=title.value, progress=SetupProgress.DONE, finding=finding, fix=_FIXES[title])

    worst_progress = min(
        (check.progress for check in unfinished_checks.values()), key=list(SetupProgress).index
    )
    is_absent = worst_progress in (SetupProgress.MISSING, SetupProgress.UNUSED)
    if is_absent and len(unfinished_checks) < len(deployments):
        worst_progress = SetupProgress.PARTLY
    names_by_finding: dict[str, list[str]] = {}
    for name, check in unfinished_checks.items():
        names_by_finding.setdefault(check.finding, []).append(name)
    sentences = [f"For {_format_names(names)}: {finding}." for finding, names in names_by_finding.items()]
    finding = " ".join(sentences[:_MAX_NAMES_LISTED])
    return SetupCheck(title=title.value, progress=worst_progress, finding=finding, fix=_FIXES[title])


def _grade_progress(done_count: int, total_count: int) -> SetupProgress:
    if not done_count:
        return SetupProgress.MISSING
    return SetupProgress.DONE if done_count == total_count else SetupProgress.PARTLY


def _format_names(names: Sequence[str]) -> str:
    """Lists the first few names, and counts the rest."""
    text = ", ".join(names[:_MAX_NAMES_LISTED])
    if len(names) > _MAX_NAMES_LISTED:
        text += f" and {len(names) - _MAX_NAMES_LISTED} more"
    return text

"""The alert rules for an agent or a deployment that was sending data and has stopped."""

from collections.abc import Sequence
from typing import NamedTuple

from tailgauge.alerts.links import DashboardLinks
from tailgauge.model.alerting.alerts import AlertContent, AlertName
from tailgauge.model.alerting.state import AlertCondition, LastSeen, build_alert_key, build_labels
from tailgauge.model.config import AlertPolicy
from tailgauge.model.slo.sli import DeploymentUsage
from tailgauge.model.times import DAY_US, SECOND_US, to_datetime
from tailgauge.model.units import format_count, format_duration

# A sender that has been silent for this long is assumed to be retired, and its alert resolves.
RETIRED_AFTER_US = DAY_US
# By `LastSeen.kind`.
SILENT_SENDER_ALERTS = {
    "agent": AlertName.SILENT_AGENT,
    "deployment": AlertName.SILENT_DEPLOYMENT,
    "metrics": AlertName.SILENT_DEPLOYMENT,
}

# If the engines have finished this many requests for which no span arrived, their traces are being lost.
_MIN_UNREPORTED_REQUESTS = 3


class EngineActivity(NamedTuple):
    """What a deployment's engines counted in their metrics, which an agent reads even if no spans arrive."""

    recent: DeploymentUsage  # Over about as long as the deployment may be silent.
    since_last_span: DeploymentUsage
    stands_in_for_spans: bool = False  # Their histograms have recently counted toward the objectives.


def build_sender_key(sender: LastSeen) -> str:
    # Metrics that stop are news even while an alert for the deployment's spans is firing.
    suffix = ["metrics"] if sender.kind == "metrics" else []
    return build_alert_key(SILENT_SENDER_ALERTS[sender.kind], sender.name, *suffix)


def has_outlasted_spans(metrics: LastSeen, spans: LastSeen | None, policy: AlertPolicy) -> bool:
    """Returns whether a deployment's metrics were all that it sent. If not, its spans' alert covers both."""
    return spans is None or metrics.at_us - spans.at_us > get_max_silence_us(spans, policy)


def get_max_silence_us(sender: LastSeen, policy: AlertPolicy) -> int:
    """Returns how long this sender may send nothing before it raises an alert."""
    if sender.kind == "agent":
        return round(policy.agent_silent_after_seconds * SECOND_US)
    return round(policy.deployment_silent_after_seconds * SECOND_US)


def evaluate_silent_agent(
    agent: LastSeen, deployments: Sequence[str], policy: AlertPolicy, links: DashboardLinks, now_us: int
) -> AlertCondition:
    """Returns the condition for an agent that is silent or has an alert. `deployments` run on its node."""
    cause = "The node or its agent is down, or cannot reach the collector."
    if deployments:
        cause += f" Neighbors of {', '.join(deployments)} cannot be seen there."
    only_deployment = deployments[0] if len(deployments) == 1 else None
    content = AlertContent(
        title=f"The agent on {agent.name} is silent",
        observed=f"No samples {_describe_silence(agent, now_us)}",
        expected="Samples every few seconds",
        cause=cause,
        next_step="Check that the node is up, and run `tailgauge-agent doctor` on it.",
        link=links.build_time_url(only_deployment, agent.at_us),
        simulated=agent.simulated,
    )
    scopes = [build_labels(node=agent.name, deployment=deployment) for deployment in deployments]
    return AlertCondition(
        key=build_sender_key(agent),
        name=AlertName.SILENT_AGENT,
        scopes=scopes or [build_labels(node=agent.name)],
        content=content,
        began_us=agent.at_us,
        resolution=_find_resolution(agent, policy, now_us),
    )


def evaluate_silent_deployment(
    deployment: LastSeen,
    engines: EngineActivity,
    silent_nodes: Sequence[str],
    policy: AlertPolicy,
    links: DashboardLinks,
    now_us: int,
) -> AlertCondition:
    """Returns the condition for a deployment that is silent or has an alert.

    Its engines' metrics tell lost traces from an idle engine, which is no problem. `silent_nodes` are those
    of its nodes whose agents are silent too.
    """
    unreported_requests = round(engines.since_last_span.finished_requests)
    is_losing_traces = unreported_requests >= _MIN_UNREPORTED_REQUESTS
    if is_losing_traces:
        requests = format_count(unreported_requests, "request")
        cause = f"Its engine has finished {requests} since, so their traces are being lost."
        next_step = "Check the engine's OTLP endpoint and its trace sampling."
    elif silent_nodes:
        cause = f"The agent on {', '.join(silent_nodes)} is silent too."
        next_step = "Check that the node is up, and that the service answers."
    else:
        cause = "No engine of it reports, so it is down, idle or cut off."
        next_step = "Send it a request. If it was retired, silence this alert."

    resolution = _find_resolution(deployment, policy, now_us)
    title = f"{deployment.name} is silent, so its objectives cannot be judged"
    if is_losing_traces and engines.stands_in_for_spans:
        title = f"{deployment.name} sends no spans, so only its engine's metrics can be judged"
        cause += " Objectives for a tenant or a prompt length cannot be judged without them."
        if _is_retired(deployment, now_us):
            resolution = "It has sent no span in a day, and is taken to run without tracing."
    elif is_losing_traces and engines.recent.finished_requests and _is_retired(deployment, now_us):
        resolution = None  # It still serves requests, so it has not been retired.
    elif not is_losing_traces and engines.recent.checked_seconds:
        resolution = resolution or "Its engine is up, and has nothing to do."

    content = AlertContent(
        title=title,
        observed=f"No request {_describe_silence(deployment, now_us)}",
        expected=f"One at least every {format_duration(policy.deployment_silent_after_seconds)}",
        cause=cause,
        next_step=next_step,
        link=links.build_time_url(deployment.name, deployment.at_us),
        simulated=deployment.simulated,
    )
    return AlertCondition(
        key=build_sender_key(deployment),
        name=AlertName.SILENT_DEPLOYMENT,
        scopes=[build_labels(deployment=deployment.name)],
        content=content,
        began_us=deployment.at_us,
        resolution=resolution,
        outages={deployment.name: now_us},  # So an alert for an outage that still goes on inhibits this one.
    )


def evaluate_silent_metrics(
    metrics: LastSeen, silent_nodes: Sequence[str], policy: AlertPolicy, links: DashboardLinks, now_us: int
) -> AlertCondition:
    """Returns the condition for a deployment without spans whose metrics have stopped, or have an alert.

    `silent_nodes` are those of its nodes whose agents are silent too.
    """
    if silent_nodes:
        cause = f"The agent on {', '.join(silent_nodes)} is silent too."
        next_step = "Check that the node is up, and that the service answers."
    else:
        cause = "Its engines are down or no longer scraped, or Prometheus cannot be read in time."
        next_step = (
            "Send it a request. If it answers, check its /metrics, and the agent or Prometheus that reads"
            " them. If it was retired, silence this alert."
        )
    content = AlertContent(
        title=f"The metrics of {metrics.name} have stopped, so its objectives cannot be judged",
        observed=f"No current metrics from any of its engines {_describe_silence(metrics, now_us)}",
        expected=f"A scrape at least every {format_duration(policy.deployment_silent_after_seconds)}",
        cause=cause,
        next_step=next_step,
        link=links.build_time_url(metrics.name, metrics.at_us),
        simulated=metrics.simulated,
    )
    return AlertCondition(
        key=build_sender_key(metrics),
        name=AlertName.SILENT_DEPLOYMENT,
        scopes=[build_labels(deployment=metrics.name)],
        content=content,
        began_us=metrics.at_us,
        resolution=_find_resolution(metrics, policy, now_us),
        outages={metrics.name: now_us},
    )


def _describe_silence(sender: LastSeen, now_us: int) -> str:
    duration = format_duration((now_us - sender.at_us) / SECOND_US)
    return f"for {duration}, since {to_datetime(sender.at_us):%Y-%m-%d %H:%M:%S} UTC"


def _is_retired(sender: LastSeen, now_us: int) -> bool:
    return now_us - sender.at_us > RETIRED_AFTER_US


def _find_resolution(sender: LastSeen, policy: AlertPolicy, now_us: int) -> str | None:
    """Returns why the sender's silence is no longer a problem, or None if it still is."""
    if _is_retired(sender, now_us):
        return "It has not come back in a day, and is taken to be retired."
    if now_us - sender.at_us <= get_max_silence_us(sender, policy):
        return "It is heard again."
    return None

"""Alerts for an agent or a deployment that was heard and no longer is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tailgauge.alerts.links import Links
from tailgauge.model.alert_state import Condition, Heard, alert_key, labels_of
from tailgauge.model.alerts import AlertName, Story
from tailgauge.model.config import AlertPolicy
from tailgauge.model.ledger import Meter
from tailgauge.model.times import DAY_US, SECOND_US, to_datetime
from tailgauge.model.units import counted, format_duration

FORGOTTEN_US = DAY_US  # After this it is taken to be retired.
NAMES = {"agent": AlertName.SILENT_AGENT, "deployment": AlertName.SILENT_DEPLOYMENT}

_LEAST_UNSENT = 3


class Engines(NamedTuple):
    """What a deployment's engines counted."""

    lately: Meter
    since_last_span: Meter


def key_of(heard: Heard) -> str:
    return alert_key(NAMES[heard.kind], heard.name)


def patience_us(heard: Heard, policy: AlertPolicy) -> int:
    is_agent = heard.kind == "agent"
    seconds = policy.agent_silent_after_seconds if is_agent else policy.deployment_silent_after_seconds
    return round(seconds * SECOND_US)


def silent_agent(
    heard: Heard, deployments: Sequence[str], policy: AlertPolicy, links: Links, now_us: int
) -> Condition:
    blind = f" Neighbors of {', '.join(deployments)} cannot be seen there." if deployments else ""
    story = Story(
        title=f"The agent on {heard.name} is silent",
        observed=f"No samples {_since(heard, now_us)}",
        expected="Samples every few seconds",
        cause=f"The node or its agent is down, or cannot reach the collector.{blind}",
        next_step="Check that the node is up, and run `tailgauge-agent doctor` on it.",
        link=links.moment(deployments[0] if len(deployments) == 1 else None, heard.at_us),
        simulated=heard.simulated,
    )
    scopes = [labels_of(node=heard.name, deployment=name) for name in deployments or [""]]
    return _condition(heard, scopes, story, _ending(heard, policy, now_us))


def silent_deployment(
    heard: Heard,
    engines: Engines,
    silent_nodes: Sequence[str],
    policy: AlertPolicy,
    links: Links,
    now_us: int,
) -> Condition:
    unsent = round(engines.since_last_span.finished_requests)
    resolution = _ending(heard, policy, now_us)
    if unsent >= _LEAST_UNSENT:
        if engines.lately.finished_requests and now_us - heard.at_us > FORGOTTEN_US:
            resolution = None  # What still serves is not retired.
        cause = f"Its engine has finished {counted(unsent, 'request')} since, so their traces are being lost."
        next_step = "Check the engine's OTLP endpoint and its trace sampling."
    elif silent_nodes:
        cause = f"The agent on {', '.join(silent_nodes)} is silent too."
        next_step = "Check that the node is up, and that the service answers."
    else:
        cause = "No engine of it reports, so it is down, idle or cut off."
        next_step = "Send it a request. If it was retired, silence this alert."
    if engines.lately.checked_seconds and unsent < _LEAST_UNSENT:
        resolution = resolution or "Its engine is up, and has nothing to do."
    story = Story(
        title=f"{heard.name} is silent, so its objectives cannot be judged",
        observed=f"No request {_since(heard, now_us)}",
        expected=f"One at least every {format_duration(policy.deployment_silent_after_seconds)}",
        cause=cause,
        next_step=next_step,
        link=links.moment(heard.name, heard.at_us),
        simulated=heard.simulated,
    )
    condition = _condition(heard, [labels_of(deployment=heard.name)], story, resolution)
    return replace(condition, outages={heard.name: now_us})


def _condition(heard: Heard, scopes: list[dict[str, str]], story: Story, resolution: str | None) -> Condition:
    return Condition(key_of(heard), NAMES[heard.kind], scopes, story, heard.at_us, resolution=resolution)


def _since(heard: Heard, now_us: int) -> str:
    length = format_duration((now_us - heard.at_us) / SECOND_US)
    return f"for {length}, since {to_datetime(heard.at_us):%Y-%m-%d %H:%M:%S} UTC"


def _ending(heard: Heard, policy: AlertPolicy, now_us: int) -> str | None:
    if now_us - heard.at_us > FORGOTTEN_US:
        return "It has not come back in a day, and is taken to be retired."
    return "It is heard again." if now_us - heard.at_us <= patience_us(heard, policy) else None

"""What a silence would hold back, given where the deployments run and which alerts are firing."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from tailgauge.alerts.routing import full_scopes
from tailgauge.model.alert_state import Labels, Tracked
from tailgauge.model.alerts import Alert, AlertName, Silence, SilencePreview
from tailgauge.model.requests import Replica, Vantage


@dataclass(frozen=True)
class Placement:
    replicas: Sequence[Replica]  # Every one that is stored.
    running: Mapping[str, Set[str]]  # By node, the deployments that have served there lately.
    sampled_on: Set[str]  # The nodes whose agents have seen the deployment that the silence names.

    def find_obstacle(self, name: AlertName, match: Labels, silences: Sequence[Silence]) -> str | None:
        """Returns why no alert of this name can be held back, given where the deployment runs, or None."""
        deployment, node = match.get("deployment"), match.get("node")
        replicas = [replica for replica in self.replicas if replica.deployment == deployment]
        if not replicas:
            return None
        if match.get("simulated") not in {None, *(str(replica.simulated).lower() for replica in replicas)}:
            return f"the data of {deployment} is {'' if replicas[0].simulated else 'not '}simulated"
        # An engine whose spans name no node is placed by its agent's samples, and so may be on any.
        nodes = {replica.node for replica in replicas if replica.vantage is Vantage.ENGINE}
        nodes |= self.sampled_on
        if node and node not in nodes and None not in nodes:
            seen = ", ".join(sorted(filter(None, nodes))[:10]) or "no known node"
            return f"{deployment} has not run on {node}; it has run on {seen}"
        return self._find_shared_nodes(match, silences) if name is AlertName.SILENT_AGENT else None

    def _find_shared_nodes(self, match: Labels, silences: Sequence[Silence]) -> str | None:
        """A silent agent is one alert for all of its node's deployments."""
        problem = None
        for node, deployments in self.running.items():
            if match["deployment"] in deployments and match.get("node") in (None, node):
                others = [
                    other
                    for other in sorted(deployments - {match["deployment"]})
                    if not _is_silenced(match | {"node": node, "deployment": other}, silences)
                ]
                if not others:
                    return None
                problem = (
                    f"a silent_agent alert for {node} is also about {', '.join(others)}, so it would still"
                    f" be sent; match node={node} in place of the deployment"
                )
        return problem


def preview_silence(
    match: Labels,
    alert_names: Sequence[AlertName],
    firing: Sequence[Tracked],
    silences: Sequence[Silence],
) -> SilencePreview:
    """Sorts the firing alerts by whether the silence, together with those in force, would hold them back."""
    covered: list[Alert] = []
    partly_covered: list[Alert] = []
    uncovered: list[Alert] = []
    for tracked in sorted(firing, key=lambda tracked: -tracked.alert.severity.rank):
        scopes = full_scopes(tracked)
        left = [scope for scope in scopes if not match.items() <= scope.items()]
        if len(left) == len(scopes):
            uncovered.append(tracked.alert)
        elif all(_is_silenced(scope, silences) for scope in left):
            covered.append(tracked.alert)
        else:
            partly_covered.append(tracked.alert)
    return SilencePreview(
        match=match,
        alert_names=list(alert_names),
        covered=covered,
        partly_covered=partly_covered,
        uncovered=uncovered,
    )


def _is_silenced(labels: Labels, silences: Sequence[Silence]) -> bool:
    return any(silence.match.items() <= labels.items() for silence in silences)

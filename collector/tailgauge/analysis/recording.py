"""The whole analysis of data that is all in memory, as the commands have it from files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from tailgauge.analysis.diagnosis import Diagnosis, Study
from tailgauge.analysis.explain import explain, matching, once_each, only_wraps
from tailgauge.analysis.failure_incidents import find_deployment_failures
from tailgauge.analysis.groups import grouped
from tailgauge.analysis.owners import infer_node, is_current
from tailgauge.analysis.served import served_in
from tailgauge.analysis.summary import summarize
from tailgauge.analysis.tails import with_tails
from tailgauge.model.baselines import Redeploy
from tailgauge.model.bundles import Manifest, Peer
from tailgauge.model.causes import Cause
from tailgauge.model.explanations import Explanations
from tailgauge.model.incidents import Incident
from tailgauge.model.objectives import TAIL_RATIO_LIMIT
from tailgauge.model.requests import Replica, Requests
from tailgauge.model.samples import Series
from tailgauge.model.skips import Skip
from tailgauge.model.summary import Coverage, Summary
from tailgauge.model.views import Depth, depth_of
from tailgauge.model.windows import COVERAGE_COLUMNS, WINDOW_SECONDS


@dataclass
class Examined:
    study: Study
    requests: pd.DataFrame
    diagnosis: Diagnosis
    peers: list[Peer] = field(default_factory=list)


def analyze(
    requests: Requests,
    series: Sequence[Series],
    skips: Sequence[Skip],
    manifest: Manifest | None = None,
    ratio_limit: float = TAIL_RATIO_LIMIT,
) -> Summary:
    deployments = []
    incidents: list[Incident] = []
    redeploys: list[Redeploy] = []
    examined = dict(examine(requests, series, manifest))
    for served in served_in(requests, ratio_limit):
        replicas = examined.get(served.name, [])
        covered_seconds: Counter[str] = Counter()
        for one in replicas:
            incidents += [finding.incident for finding in one.diagnosis.findings]
            redeploys += [baseline.redeploy for baseline in one.study.baselines.values() if baseline.redeploy]
            busy = one.diagnosis.windows[one.diagnosis.windows["decoded_tokens"] > 0]
            for key, (column, least) in COVERAGE_COLUMNS.items():
                covered_seconds[key] += int((busy[column] >= least).sum()) * WINDOW_SECONDS
        windows = [one.diagnosis.windows.assign(replica_id=one.study.replica.id) for one in replicas]
        findings = {one.study.replica.id: one.diagnosis.findings for one in replicas}
        deployment = summarize(served, Coverage(**covered_seconds))
        if windows:
            all_windows = pd.concat(windows)
            deployment = with_tails(deployment, all_windows, findings, all_windows)
        deployments.append(deployment)
    return Summary(
        deployments=deployments,
        incidents=_numbered(incidents),
        redeploys=sorted(redeploys, key=lambda redeploy: redeploy.at),
        skipped=Counter(skip.reason for skip in skips),
    )


def explain_recorded(
    given: str, requests: Requests, series: Sequence[Series], manifest: Manifest | None = None
) -> Explanations:
    if matching(requests.frame, given).empty:
        return Explanations(requests=[])
    examined = [
        one for _, replicas in examine(requests, series, manifest, explaining=True) for one in replicas
    ]
    incidents = _numbered([finding.incident for one in examined for finding in one.diagnosis.findings])
    explained = []
    for one in (one for one in examined if not only_wraps(one.study)):
        replica = one.study.replica
        own = [it for it in incidents if (it.deployment, it.replica) == (replica.deployment, replica.label)]
        explained += [
            it.explanation for it in explain(one.study, one.peers, matching(one.requests, given), own)
        ]
    return Explanations(requests=once_each(explained))


def _numbered(incidents: Sequence[Incident]) -> list[Incident]:
    in_order = enumerate(sorted(incidents, key=lambda incident: incident.start), 1)
    return grouped([incident.model_copy(update={"id": number}) for number, incident in in_order])


def examine(
    requests: Requests, series: Sequence[Series], manifest: Manifest | None = None, explaining: bool = False
) -> Iterator[tuple[str, list[Examined]]]:
    """Each deployment's replicas: first alone, then beside each other."""
    by_deployment: dict[str, dict[Replica, pd.DataFrame]] = {}
    for _, rows in requests.named().groupby("replica_id"):
        replica = requests.replicas[rows["replica_id"].iloc[0]]
        if replica.is_diagnosed or (explaining and not replica.is_joined):
            by_deployment.setdefault(replica.deployment, {})[replica] = rows
    by_node: dict[str | None, list[Series]] = {}
    for sampled in series:
        by_node.setdefault(sampled.key.node, []).append(sampled)

    for name, replicas in sorted(by_deployment.items()):
        last_us = {replica: int(rows["end_unix_us"].max()) for replica, rows in replicas.items()}
        examined = []
        for replica, rows in replicas.items():
            depth = depth_of(replica, replicas)
            sightings = ((one.key.node, one.labels) for one in series)
            node = infer_node(replica, sightings) if depth is Depth.FULLY else None
            if manifest and manifest.replica == replica:
                study = Study(replica, node, rows, by_node.get(node, []), manifest.baselines)
                peers = [sibling.as_peer() for sibling in manifest.siblings]
            else:
                study, peers = (
                    Study(
                        replica, node, rows, by_node.get(node, []), (), is_current(replica, last_us), depth
                    ),
                    [],
                )
                study.learn()
            examined.append(Examined(study, rows, study.diagnose(peers), peers))
        if len(examined) > 1:
            peers = [
                Peer(
                    one.study.replica,
                    one.study.node,
                    list(one.study.baselines.values()),
                    one.diagnosis.windows,
                )
                for one in examined
            ]
            for one in examined:
                one.peers += peers
                one.study.compare_setups(one.peers)
                one.diagnosis = one.study.diagnose(one.peers)
        _merge_failure_incidents(examined)
        yield name, examined


def _merge_failure_incidents(examined: Sequence[Examined]) -> None:
    """Replaces each replica's own incidents of failed requests with the deployment's, each outage once."""
    diagnosed = {one.study.replica: one for one in examined if one.study.replica.is_diagnosed}
    failures = find_deployment_failures(
        {replica: one.requests for replica, one in diagnosed.items()},
        {replica: one.study.node for replica, one in diagnosed.items()},
    )
    for one in examined:
        findings = [
            finding
            for finding in one.diagnosis.findings
            if finding.incident.cause is not Cause.REQUEST_FAILURES
        ]
        findings += [finding for replica, finding in failures if replica == one.study.replica]
        one.diagnosis = replace(one.diagnosis, findings=findings)

"""The whole analysis of data that is all in memory, as the commands have it from files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pandas as pd

from tailgauge.analysis.diagnosis import Diagnosis, Study
from tailgauge.analysis.explain import explain, matching
from tailgauge.analysis.groups import grouped
from tailgauge.analysis.owners import infer_node, is_current
from tailgauge.analysis.summary import Served, summarize
from tailgauge.analysis.tails import with_tails
from tailgauge.model.baselines import Redeploy
from tailgauge.model.bundles import Manifest, Peer
from tailgauge.model.explanations import Explanations
from tailgauge.model.incidents import Incident
from tailgauge.model.objectives import TAIL_RATIO_LIMIT
from tailgauge.model.requests import Replica, Requests
from tailgauge.model.samples import Series
from tailgauge.model.skips import Skip
from tailgauge.model.summary import Coverage, Summary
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
    for name, replicas in examine(requests, series, manifest):
        covered_seconds: Counter[str] = Counter()
        for one in replicas:
            incidents += [finding.incident for finding in one.diagnosis.findings]
            redeploys += [baseline.redeploy for baseline in one.study.baselines.values() if baseline.redeploy]
            busy = one.diagnosis.windows[one.diagnosis.windows["decoded_tokens"] > 0]
            for key, (column, least) in COVERAGE_COLUMNS.items():
                covered_seconds[key] += int((busy[column] >= least).sum()) * WINDOW_SECONDS
        simulated = any(one.study.replica.simulated for one in replicas)
        served = Served(
            name, simulated, pd.concat([one.requests for one in replicas]), ratio_limit=ratio_limit
        )
        slowest = pd.concat(
            [one.diagnosis.windows.assign(replica_id=one.study.replica.id) for one in replicas]
        )
        findings = {one.study.replica.id: one.diagnosis.findings for one in replicas}
        deployments.append(with_tails(summarize(served, Coverage(**covered_seconds)), slowest, findings))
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
    examined = [one for _, replicas in examine(requests, series, manifest) for one in replicas]
    incidents = _numbered([finding.incident for one in examined for finding in one.diagnosis.findings])
    explained = []
    for one in examined:
        replica = one.study.replica
        own = [it for it in incidents if (it.deployment, it.replica) == (replica.deployment, replica.label)]
        explained += explain(one.study, one.peers, matching(one.requests, given), own)
    return Explanations(requests=sorted(explained, key=lambda one: one.start))


def _numbered(incidents: Sequence[Incident]) -> list[Incident]:
    in_order = enumerate(sorted(incidents, key=lambda incident: incident.start), 1)
    return grouped([incident.model_copy(update={"id": number}) for number, incident in in_order])


def examine(
    requests: Requests, series: Sequence[Series], manifest: Manifest | None = None
) -> Iterator[tuple[str, list[Examined]]]:
    """Each deployment's replicas: first alone, then beside each other."""
    by_deployment: dict[str, dict[Replica, pd.DataFrame]] = {}
    for _, rows in requests.named().groupby("replica_id"):
        replica = requests.replicas[rows["replica_id"].iloc[0]]
        by_deployment.setdefault(replica.deployment, {})[replica] = rows
    by_node: dict[str | None, list[Series]] = {}
    for sampled in series:
        by_node.setdefault(sampled.key.node, []).append(sampled)

    for name, replicas in sorted(by_deployment.items()):
        last_us = {replica: int(rows["end_unix_us"].max()) for replica, rows in replicas.items()}
        examined = []
        for replica, rows in replicas.items():
            node = infer_node(replica, ((one.key.node, one.labels) for one in series))
            if manifest and manifest.replica == replica:
                study = Study(replica, node, rows, by_node.get(node, []), manifest.baselines)
                peers = [sibling.as_peer() for sibling in manifest.siblings]
            else:
                study, peers = (
                    Study(replica, node, rows, by_node.get(node, []), current=is_current(replica, last_us)),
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
        yield name, examined

"""The whole analysis of data that is all in memory, as `tailgauge analyze` has it."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from tailgauge.analysis.counters import infer_node
from tailgauge.analysis.diagnosis import diagnose
from tailgauge.analysis.summary import Served, summarize
from tailgauge.model.incidents import Incident
from tailgauge.model.requests import Replica, Requests
from tailgauge.model.samples import Series
from tailgauge.model.skips import Skip
from tailgauge.model.summary import Coverage, Summary
from tailgauge.model.windows import COVERAGE_COLUMNS, WINDOW_SECONDS


def analyze(requests: Requests, series: Sequence[Series], skips: Sequence[Skip]) -> Summary:
    by_deployment: dict[str, list[tuple[Replica, pd.DataFrame]]] = {}
    for _, rows in requests.frame.groupby("replica_id"):
        replica = requests.replicas[rows["replica_id"].iloc[0]]
        by_deployment.setdefault(replica.deployment, []).append((replica, rows))

    deployments = []
    incidents: list[Incident] = []
    for name, replicas in sorted(by_deployment.items()):
        covered_seconds: Counter[str] = Counter()
        for replica, rows in replicas:
            node = infer_node(replica, ((one.key.node, one.labels) for one in series))
            diagnosis = diagnose(replica, node, rows, [one for one in series if one.key.node == node])
            incidents += [finding.incident for finding in diagnosis.findings]
            busy = diagnosis.windows[diagnosis.windows["decoded_tokens"] > 0]
            for key, (column, least) in COVERAGE_COLUMNS.items():
                covered_seconds[key] += int((busy[column] >= least).sum()) * WINDOW_SECONDS
        simulated = any(replica.simulated for replica, _ in replicas)
        served = Served(name, simulated, pd.concat([rows for _, rows in replicas]))
        deployments.append(summarize(served, Coverage(**covered_seconds)))
    incidents.sort(key=lambda incident: incident.start)
    return Summary(
        deployments=deployments, incidents=incidents, skipped=Counter(skip.reason for skip in skips)
    )

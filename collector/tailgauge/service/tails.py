"""Loads what is needed to split a deployment's tail into own load, outside interference and the rest."""

import math
from collections.abc import Sequence
from datetime import timedelta

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.tails import Columns, has_tail, reference_range, with_tails
from tailgauge.model.causes import Kind
from tailgauge.model.incidents import Finding
from tailgauge.model.summary import Coverage, DeploymentSummary
from tailgauge.model.times import HOUR_US, Range
from tailgauge.model.windows import WINDOW_SECONDS
from tailgauge.store.tails import Digests
from tailgauge.store.windows import load_slowest, load_tpots

_MAX_TAIL_WINDOWS = 10_000
_DIGESTED_FROM_US = 6 * HOUR_US


def add_tails(
    connection: sa.Connection,
    deployment: DeploymentSummary,
    replica_ids: list[int],
    time_range: Range,
    findings: Sequence[tuple[int, Finding]],
    digests: Digests | None = None,
) -> DeploymentSummary:
    """Adds the split to each breach of the summary. `digests` are read here unless they are given."""
    if not has_tail(deployment):
        return deployment
    windows: pd.DataFrame | Columns
    if is_digested(deployment, time_range):
        windows = (digests or Digests(connection, replica_ids, time_range)).windows_of(replica_ids)
    else:
        # A long range has too many windows to read, so only its tail and a sample of the rest are.
        every = max(deployment.coverage.decoding_seconds // WINDOW_SECONDS // _MAX_TAIL_WINDOWS, 1)
        min_seconds = deployment.tpot_seconds.p99 if deployment.tpot_seconds else math.inf
        windows = load_slowest(connection, replica_ids, time_range, min_seconds, every)
    findings_by_replica = by_replica(findings, replica_ids)
    reference_ranges = [
        (replica_id, reference_range(finding))
        for replica_id, finding in findings
        if replica_id in findings_by_replica and finding.incident.cause.kind is not Kind.OWN
    ]
    return with_tails(deployment, windows, findings_by_replica, load_tpots(connection, reference_ranges))


def by_replica(
    findings: Sequence[tuple[int, Finding]], replica_ids: Sequence[int]
) -> dict[int, list[Finding]]:
    return {key: [finding for replica_id, finding in findings if replica_id == key] for key in replica_ids}


def is_digested(deployment: DeploymentSummary, time_range: Range) -> bool:
    """Whether its tail is explained from each hour's digest, which says little of a part of the hour."""
    is_coarse = all(window.end - window.start >= timedelta(hours=1) for window in deployment.windows[:1])
    return is_coarse and is_long(deployment.coverage, time_range)


def is_long(coverage: Coverage, time_range: Range) -> bool:
    """Whether the range holds so many windows that its digests are worth reading."""
    has_many_windows = coverage.decoding_seconds > _MAX_TAIL_WINDOWS * WINDOW_SECONDS
    return time_range.length_us >= _DIGESTED_FROM_US and has_many_windows

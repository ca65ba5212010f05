"""Decides which stored requests the request metrics count, and under which deployment and tenant.

An engine, a gateway and a client may each report the same request. Only one of those views is counted, which
is chosen as for a summary. Every collector decides from the same database, so their metrics add up.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import sqlalchemy as sa

from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic
from tailgauge.model.telemetry.replicas import Replica, Viewpoint
from tailgauge.model.telemetry.requests import TOKEN_GAP_COLUMN
from tailgauge.model.times import MINUTE_US, SECOND_US, TimeRange
from tailgauge.service.latency.deployment_traffic import (
    load_deployment_traffic,
    load_replicas_by_deployment,
    sum_activity,
)
from tailgauge.store.telemetry.rollups import load_activity

# Views are compared over this much recent time.
_VIEW_WINDOW_US = 5 * MINUTE_US
# The analysis needs about this long to file a new gateway under its deployment, or to see that a new engine
# only does prefills. A new replica's requests wait until then.
_NEW_REPLICA_WAIT_US = 30 * SECOND_US


class CountingRule(NamedTuple):
    """What is counted of one replica's spans."""

    deployment: str
    simulated: bool
    counts_successes: bool  # With their TTFT, TPOT and end-to-end latency.
    counts_failures: bool
    counts_token_gaps: bool
    has_other_views: bool


# By replica id. A replica that is too new to decide on has None.
CountingRules = Mapping[int, CountingRule | None]


class _CountedViews(NamedTuple):
    successes: Viewpoint
    failures: Viewpoint
    token_gaps: Viewpoint


def load_counting_rules(connection: sa.Connection, replica_ids: Set[int], now_us: int) -> CountingRules:
    """Returns the rule for each of these replicas, and for all others that have had requests lately."""
    window = TimeRange(now_us - _VIEW_WINDOW_US, now_us + 1).align_outward(MINUTE_US)
    # A replica has no requests left if they were all replaced by copies that passed an agent.
    activity = dict.fromkeys(replica_ids, sum_activity([])) | load_activity(connection, window)
    replicas_by_deployment = load_replicas_by_deployment(connection, activity)
    with_several_views = {
        name: replicas
        for name, replicas in replicas_by_deployment.items()
        if len({replica.viewpoint for replica in replicas}) > 1
    }
    views_by_deployment = {
        name: _CountedViews(*[replicas[0].viewpoint] * 3)
        for name, replicas in replicas_by_deployment.items()
        if name not in with_several_views
    }
    if with_several_views:
        for traffic in load_deployment_traffic(
            connection, with_several_views, activity, window, max_exact_requests=0
        ):
            views_by_deployment[traffic.name] = _choose_views(traffic)

    rules: dict[int, CountingRule | None] = {}
    for name, views in views_by_deployment.items():
        for replica_id, rule in _build_rules(replicas_by_deployment[name], views, name in with_several_views):
            is_new = 0 <= now_us - activity[replica_id].first_end_unix_us < _NEW_REPLICA_WAIT_US
            rules[replica_id] = None if is_new else rule
    return rules


def _choose_views(traffic: DeploymentTraffic) -> _CountedViews:
    primary, _ = traffic.select_primary_view("ttft_seconds")
    errors = {point: view.compute_view_counts("e2e_seconds").errors for point, view in traffic.views.items()}
    failure_view = max(sorted(errors), key=lambda viewpoint: (errors[viewpoint], viewpoint == primary))
    return _CountedViews(primary, failure_view, traffic.select_primary_view(TOKEN_GAP_COLUMN)[0])


def _build_rules(
    replicas: Sequence[Replica], views: _CountedViews, has_other_views: bool
) -> Iterator[tuple[int, CountingRule]]:
    is_simulated = any(replica.simulated for replica in replicas)
    for replica in replicas:
        # A prefill or decode replica's requests are only legs, and are counted once they have been joined.
        rule = CountingRule(
            replica.deployment,
            is_simulated,
            counts_successes=replica.viewpoint == views.successes and not replica.role,
            counts_failures=replica.viewpoint == views.failures and not replica.role,
            counts_token_gaps=replica.viewpoint == views.token_gaps,
            has_other_views=has_other_views,
        )
        yield replica.id, rule

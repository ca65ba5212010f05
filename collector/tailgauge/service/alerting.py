"""The checks that raise and resolve alerts. Each commits its alerts together with their messages."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import sqlalchemy as sa

from tailgauge.alerts import from_incidents, gone_quiet, tail_ratio
from tailgauge.alerts.burn_rates import burn_conditions, tiers
from tailgauge.alerts.burn_sources import Burn, FailedRequests
from tailgauge.alerts.inhibition import INHIBITING_NAMES, find_inhibition
from tailgauge.alerts.lifecycle import advance
from tailgauge.alerts.links import Links
from tailgauge.alerts.messages import new_message
from tailgauge.alerts.routing import dispatch
from tailgauge.alerts.suspects import Suspects
from tailgauge.analysis.sla.assessor import Assessor
from tailgauge.analysis.sla.books import Books
from tailgauge.model.alert_state import Condition, Heard, alert_key
from tailgauge.model.alerts import MAX_CLOCK_LEAD_US, OBJECTIVE_ALERTS, AlertName, Story
from tailgauge.model.causes import Cause
from tailgauge.model.failures import OutcomeCount
from tailgauge.model.history import Version
from tailgauge.model.incidents import Finding
from tailgauge.model.ledger import Meter
from tailgauge.model.objectives import EACH, Latency, ObjectiveKind
from tailgauge.model.requests import Replica, Vantage
from tailgauge.model.standings import Subject
from tailgauge.model.times import DAY_US, MINUTE_US, Range, ceil_to, floor_to
from tailgauge.service.hearing import Hearing, load_clock_lags_us
from tailgauge.service.live_config import LiveConfig
from tailgauge.store import alerts, outbox
from tailgauge.store.database import Database, lock
from tailgauge.store.failures import count_outcomes
from tailgauge.store.incidents import load_all_findings, load_finding
from tailgauge.store.ledger import StoredLedger
from tailgauge.store.requests import load_replicas
from tailgauge.store.rollups import load_activity
from tailgauge.store.terms import load_history

_LONGEST_WINDOW_US = 3 * DAY_US
_TOLD_AGAIN_US = 5 * MINUTE_US
_REMEMBERED_US = 30 * DAY_US
_DEAF_AFTER_US = MINUTE_US


class Alerter:
    def __init__(self, database: Database, config: LiveConfig, hearing: Hearing, links: Links) -> None:
        self._database, self._config, self._hearing, self._links = database, config, hearing, links
        self._listening = Range(0, 0)  # The latest stretch in which silence could have been noticed.

    def check_incidents(self, now_us: int) -> None:
        recent = Range(now_us - from_incidents.RECENT_US, now_us + MAX_CLOCK_LEAD_US)
        with self._database.snapshot() as connection:
            found = {one.incident.id: (key, one) for key, one in load_all_findings(connection, recent)}
            firing = alerts.load_alerts(connection, names=from_incidents.NAMES)
            for wanted in {key for one in firing for key in one.alert.incidents} - found.keys():
                found |= {wanted: pair} if (pair := load_finding(connection, wanted)) else {}
            last_us = _load_last_requests_us(connection, list(found.values()), recent) if found else {}
            findings = _place_outages(connection, [finding for _, finding in found.values()], now_us)
        conditions = from_incidents.incident_conditions(findings, last_us, self._links, now_us)
        self._settle(from_incidents.NAMES, list(conditions), now_us)

    def check_objectives(self, now_us: int) -> None:
        with self._database.snapshot() as connection:
            conditions = list(self._of_objectives(connection, now_us))
        self._settle(OBJECTIVE_ALERTS, conditions, now_us)

    def check_silence(self, now_us: int, leads: bool = True) -> None:
        """Every collector notes whom it has heard, and one judges."""
        live, others = self._hearing.take()
        with self._database.transaction() as connection:
            alerts.save_heard(connection, live, watch=True)
            alerts.save_heard(connection, others, watch=False)
            alerts.forget_heard(connection, now_us - _REMEMBERED_US)
        # Nobody is blamed for the time in which the collector or its database was away.
        unbroken = now_us - self._listening.end_us <= _DEAF_AFTER_US
        self._listening = Range(self._listening.start_us if unbroken else now_us, now_us)
        if not leads:
            return
        with self._database.snapshot() as connection:
            conditions = list(self._of_silence(connection, now_us))
        self._settle(gone_quiet.NAMES.values(), conditions, now_us)

    def check_config(self, now_us: int) -> None:
        story = Story(
            title="The config file has a mistake, so the one before it stays in force",
            observed=self._config.problem or "",
            expected="A file that `tailgauge config check` accepts",
            cause="The file was changed, or a secret that it names cannot be read.",
            next_step="Mend it. A collector that restarts with this file will not come up.",
            link=self._links.page("sla"),
        )
        mended = None if self._config.problem else "The config file is in order again."
        name = AlertName.CONFIG_ERROR
        self._settle(
            [name], [Condition(alert_key(name), name, [{}], story, now_us, resolution=mended)], now_us
        )

    def _of_objectives(self, connection: sa.Connection, now_us: int) -> Iterator[Condition]:
        history, policy = load_history(connection), self._config.current.policy
        firing = {one.key for one in alerts.load_alerts(connection, names=OBJECTIVE_ALERTS)}

        def window(length_us: int) -> Range:
            return Range(floor_to(now_us, MINUTE_US) - length_us, ceil_to(now_us + 1, MINUTE_US))

        def with_lead(length_us: int) -> Range:
            return Range(window(length_us).start_us, ceil_to(now_us + MAX_CLOCK_LEAD_US, MINUTE_US))

        lengths_us = {*tail_ratio.WINDOWS_US} | {
            length_us
            for version in history.current
            if version.objective.kind is not ObjectiveKind.TAIL_RATIO
            for tier in tiers(version.objective)
            for length_us in (tier.long_us, tier.short_us)
        }
        whole = with_lead(_LONGEST_WINDOW_US)
        lags_us = load_clock_lags_us(connection, now_us)
        edges_us = [window(0).end_us] + [
            window(length_us + lag_us).start_us
            for length_us in lengths_us
            for lag_us in {0, *lags_us.values()}
        ]
        assessor = Assessor(Books(StoredLedger(connection), history, whole, edges_us), seen_only=True)
        findings = [finding for _, finding in load_all_findings(connection, whole)]
        failed_requests = FailedRequests(_outcome_counter(connection), findings, now_us)

        @cache
        def lag_of(version: Version, subject: Subject) -> int:
            if subject.deployment or not lags_us:
                return lags_us.get(subject.deployment or "", 0)
            deployments = assessor.measure(version, subject, whole.cut_to(version.in_force)).views
            return max((lags_us.get(name, 0) for name in deployments), default=0)

        def with_lag(version: Version, subject: Subject, length_us: int) -> int:
            return min(length_us + lag_of(version, subject), _LONGEST_WINDOW_US)

        def measured_range(version: Version, subject: Subject, length_us: int) -> Range:
            return with_lead(with_lag(version, subject, length_us)).cut_to(version.in_force)

        def burn_over(version: Version, subject: Subject, length_us: int) -> Burn:
            measured = assessor.measure(version, subject, measured_range(version, subject, length_us))
            failed, objective = measured.bad - measured.counts.slow, version.objective
            if measured.counted == "token gaps":
                return Burn(measured.total, measured.bad, failed, failed / max(measured.counts.errors, 1))
            if objective.metric is Latency.TOKEN_GAP and objective.kind is not ObjectiveKind.TAIL_RATIO:
                return Burn(0, 0)
            # Where few requests have the figure, the failures among the rest must not pass for all.
            return Burn(measured.total + measured.counts.unmeasured, measured.bad, failed)

        @cache
        def for_each_deployment(version: Version) -> Version:
            return replace(version, objective=version.objective.model_copy(update={"deployment": EACH}))

        def burns_by_deployment(version: Version, subject: Subject, length_us: int) -> dict[str, Burn]:
            if subject.deployment:
                return {subject.deployment: burn_over(version, subject, length_us)}
            measured = assessor.measure(version, subject, measured_range(version, subject, length_us))
            return {
                name: burn_over(for_each_deployment(version), subject._replace(deployment=name), length_us)
                for name in measured.views
            }

        for version in history.current:
            objective, is_ratio = version.objective, version.objective.kind is ObjectiveKind.TAIL_RATIO
            for subject in assessor.subjects(version, window(tail_ratio.LONG_US) if is_ratio else whole):
                standing_over = cache(
                    lambda length_us, v=version, s=subject: assessor.standing(
                        v, s, window(with_lag(v, s, length_us))
                    )
                )
                as_sender_sees = replace(failed_requests, now_us=now_us - lag_of(version, subject))
                suspects = Suspects(findings, self._links, now_us, as_sender_sees)
                burns = partial(burn_over, version, subject)
                by_deployment = partial(burns_by_deployment, version, subject)
                if is_ratio:
                    yield from tail_ratio.tail_conditions(
                        objective, subject, burns, by_deployment, standing_over, suspects, firing
                    )
                else:
                    yield from burn_conditions(
                        objective, subject, burns, by_deployment, standing_over, suspects, policy, firing
                    )

    def _of_silence(self, connection: sa.Connection, now_us: int) -> Iterator[Condition]:
        policy, firing = self._config.current.policy, alerts.load_alerts(connection)
        keys = {one.key for one in firing}

        def is_overdue(heard: Heard) -> bool:
            return now_us - max(heard.at_us, self._listening.start_us) > gone_quiet.patience_us(heard, policy)

        quiet = [
            one
            for one in alerts.load_heard(connection, gone_quiet.NAMES)
            if is_overdue(one) or gone_quiet.key_of(one) in keys
        ]
        if not quiet:
            return
        replicas, meters = load_replicas(connection), cache(StoredLedger(connection).meters)
        active = load_activity(connection, Range(now_us - 2 * DAY_US, now_us))
        places = sorted({(one.node or "", one.deployment) for key, one in replicas.items() if key in active})
        silent_nodes = {one.name for one in quiet if one.kind == "agent" and is_overdue(one)}
        stalled = {
            one.alert.labels.get("deployment") for one in firing if one.alert.name is AlertName.ENGINE_STALL
        }
        end_us = floor_to(now_us, MINUTE_US)
        deployments = {one.deployment for one in replicas.values()}  # A join may have done away with a name.
        for heard in quiet:
            if heard.kind == "agent":
                served = [deployment for node, deployment in places if node == heard.name]
                yield gone_quiet.silent_agent(heard, served, policy, self._links, now_us)
            elif heard.name in deployments - stalled or gone_quiet.key_of(heard) in keys:
                lately_us = max(floor_to(gone_quiet.patience_us(heard, policy), MINUTE_US), 2 * MINUTE_US)
                starts_us = (end_us - lately_us, min(ceil_to(heard.at_us, MINUTE_US), end_us))
                engines = gone_quiet.Engines._make(
                    meters(Range(start_us, end_us)).get(heard.name, Meter()) for start_us in starts_us
                )
                nodes = [node for node, name in places if name == heard.name and node in silent_nodes]
                yield gone_quiet.silent_deployment(heard, engines, nodes, policy, self._links, now_us)

    def _settle(self, names: Iterable[AlertName], conditions: Sequence[Condition], now_us: int) -> None:
        config = self._config.current
        with self._database.transaction() as connection:
            lock(connection, "alerts")
            on_record = alerts.load_alerts(connection, now_us - 2 * from_incidents.RECENT_US, names)
            if not (steps := list(advance(on_record, conditions, config.policy, now_us))):
                return
            silences = alerts.load_silences(connection, now_us)
            windows = load_history(connection).maintenance(Range(now_us, now_us + 1))
            lost = outbox.given_up(connection, [one.alert.id for one, _ in steps], now_us - _TOLD_AGAIN_US)
            outages_us = [at_us for tracked, _ in steps for at_us in tracked.outages.values()]
            others = alerts.load_alerts(connection, min(outages_us), INHIBITING_NAMES) if outages_us else []
            # An alert that is notified in this very step counts for the next.
            steps.sort(key=lambda step: bool(step[0].outages))
            for tracked, event in steps:
                if not event:  # Whoever refused it has not been told.
                    told = [name for name in tracked.told if (tracked.alert.id, name) not in lost]
                    tracked = tracked.model_copy(update={"told": told})
                inhibition = find_inhibition(tracked, others, config, now_us)
                tracked, parcels = dispatch(tracked, event, config, silences, windows, inhibition)
                others = [*(other for other in others if other.alert.id != tracked.alert.id), tracked]
                if tracked not in on_record:
                    alerts.save_alert(connection, tracked)
                for parcel in parcels:
                    message = new_message(parcel.event, now_us, [tracked.alert])
                    outbox.enqueue(connection, parcel.destination, message, parcel.group_key, parcel.wait_us)


def _place_outages(connection: sa.Connection, findings: list[Finding], now_us: int) -> list[Finding]:
    """Gives an outage that a tap or a gateway saw its deployment's only node, for silences to match."""

    def lacks_node(finding: Finding) -> bool:
        return finding.incident.cause is Cause.REQUEST_FAILURES and finding.incident.node is None

    if not any(map(lacks_node, findings)):
        return findings
    replicas = load_replicas(connection)
    nodes: dict[str, set[str | None]] = {}
    for key in load_activity(connection, Range(now_us - 2 * DAY_US, now_us + 1)):
        if replicas[key].vantage is Vantage.ENGINE:
            nodes.setdefault(replicas[key].deployment, set()).add(replicas[key].node)
    only_nodes = {deployment: names.pop() for deployment, names in nodes.items() if len(names) == 1}
    return [
        finding._replace(
            incident=finding.incident.model_copy(update={"node": only_nodes.get(finding.incident.deployment)})
        )
        if lacks_node(finding)
        else finding
        for finding in findings
    ]


def _load_last_requests_us(
    connection: sa.Connection, findings: Sequence[tuple[int, Finding]], recent: Range
) -> dict[int | None, int]:
    """Returns by incident when its replica's last request ended, or for failed requests its deployment's."""
    ends_us = {key: activity.last_end_unix_us for key, activity in load_activity(connection, recent).items()}
    last_us = {finding.incident.id: ends_us.get(replica_id, 0) for replica_id, finding in findings}
    if failing := [incident for _, (incident, _, _) in findings if incident.cause is Cause.REQUEST_FAILURES]:
        replicas = load_replicas(connection)
        for incident in failing:
            own_us = (
                at_us for key, at_us in ends_us.items() if replicas[key].deployment == incident.deployment
            )
            last_us[incident.id] = max(own_us, default=0)
    return last_us


def _outcome_counter(connection: sa.Connection) -> Callable[[str, Range], list[tuple[Replica, OutcomeCount]]]:
    """Returns a function that counts a deployment's requests by outcome. It reads only when called."""
    replicas = cache(partial(load_replicas, connection))

    @cache
    def count(deployment: str, time_range: Range) -> list[tuple[Replica, OutcomeCount]]:
        ids = [key for key, replica in replicas().items() if replica.deployment == deployment]
        return [(replicas()[row.replica_id], row) for row in count_outcomes(connection, ids, time_range)]

    return count

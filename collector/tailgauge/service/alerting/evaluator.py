"""Runs the checks that fire and resolve alerts.

Each check finds the current conditions for some kinds of alert. It then stores the changed alerts and queues
their messages in one transaction, so that a crash can neither lose a message nor send one for nothing.
"""

from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from tailgauge.alerts.inhibition import INHIBITING_ALERTS, find_inhibition
from tailgauge.alerts.lifecycle import AlertTransition, advance_alerts
from tailgauge.alerts.links import DashboardLinks
from tailgauge.alerts.messages import build_message
from tailgauge.alerts.routing import follow_renames, route_alert
from tailgauge.alerts.rules.incident import INCIDENT_ALERTS, RECENT_INCIDENT_US
from tailgauge.alerts.rules.prometheus_error import evaluate_source
from tailgauge.alerts.rules.silent_sender import SILENT_SENDER_ALERTS
from tailgauge.model.alerting.alerts import OBJECTIVE_ALERTS, AlertContent, AlertName
from tailgauge.model.alerting.state import AlertCondition, TrackedAlert, build_alert_key
from tailgauge.model.config import CollectorConfig
from tailgauge.model.times import DAY_US, MINUTE_US, TimeRange
from tailgauge.service.alerting.incident_check import find_incident_conditions
from tailgauge.service.alerting.last_seen import LastSeenTracker
from tailgauge.service.alerting.objective_check import find_objective_conditions
from tailgauge.service.alerting.sender_check import find_silent_sender_conditions
from tailgauge.service.prometheus.status import load_source_statuses
from tailgauge.service.runtime.live_config import LiveConfig
from tailgauge.store.alerting import alerts, outbox
from tailgauge.store.db.database import Database, take_lock
from tailgauge.store.slo.policies import load_policy_history
from tailgauge.store.telemetry.renames import load_new_names

# Resolved alerts are loaded this far back, so that an incident that is over is not reported a second time.
_RESOLVED_LOOKBACK_US = 2 * RECENT_INCIDENT_US
# If a destination has rejected an alert permanently, it is sent again after this long, while it fires.
_RESEND_AFTER_US = 5 * MINUTE_US
# A sender that has been silent for this long is deleted from the table of senders.
_FORGET_SENDER_AFTER_US = 30 * DAY_US
# A longer gap between two checks for silent senders means that the collector or its database was down.
_MAX_CHECK_GAP_US = MINUTE_US


class AlertEvaluator:
    """Runs the alert checks. `BackgroundJobs` calls each `check_` method periodically, with the time."""

    def __init__(
        self, database: Database, config: LiveConfig, last_seen: LastSeenTracker, links: DashboardLinks
    ) -> None:
        self._database = database
        self._config = config
        self._last_seen = last_seen
        self._links = links
        # Since when this collector has been able to receive data without a break, and its latest check.
        self._listening_since_us = 0
        self._last_sender_check_us = 0

    def check_incidents(self, now_us: int) -> None:
        with self._database.snapshot() as connection:
            conditions = find_incident_conditions(connection, self._links, now_us)
        self._apply_conditions(INCIDENT_ALERTS, conditions, now_us)

    def check_objectives(self, now_us: int) -> None:
        config = self._config.current
        with self._database.snapshot() as connection:
            conditions = find_objective_conditions(connection, config, self._links, now_us)
        self._apply_conditions(OBJECTIVE_ALERTS, conditions, now_us)

    def check_silent_senders(self, now_us: int, is_leader: bool) -> None:
        """Stores which senders this collector has heard from. The leader then alerts on the silent ones."""
        live_senders, catching_up_senders = self._last_seen.drain()
        with self._database.transaction() as connection:
            alerts.save_last_seen(connection, live_senders, add_new=True)
            alerts.save_last_seen(connection, catching_up_senders, add_new=False)
            alerts.delete_last_seen_before(connection, now_us - _FORGET_SENDER_AFTER_US)
        if now_us - self._last_sender_check_us > _MAX_CHECK_GAP_US:
            self._listening_since_us = now_us
        self._last_sender_check_us = now_us
        if not is_leader:
            return

        policy = self._config.current.alert_policy
        with self._database.snapshot() as connection:
            conditions = find_silent_sender_conditions(
                connection, policy, self._links, self._listening_since_us, now_us
            )
        self._apply_conditions(SILENT_SENDER_ALERTS.values(), conditions, now_us)

    def check_config(self, now_us: int) -> None:
        """Alerts for as long as the config file cannot be reloaded."""
        reload_error = self._config.reload_error
        content = AlertContent(
            title="The config file has a mistake, so the one before it stays in force",
            observed=reload_error or "",
            expected="A file that `tailgauge config check` accepts",
            cause="The file was changed, or a secret that it names cannot be read.",
            next_step="Mend it. A collector that restarts with this file will not come up.",
            link=self._links.build_page_url("sla"),
        )
        condition = AlertCondition(
            key=build_alert_key(AlertName.CONFIG_ERROR),
            name=AlertName.CONFIG_ERROR,
            scopes=[{}],
            content=content,
            began_us=now_us,
            resolution=None if reload_error else "The config file is in order again.",
        )
        self._apply_conditions([AlertName.CONFIG_ERROR], [condition], now_us)

    def check_prometheus_servers(self, now_us: int) -> None:
        """Alerts for each `[[prometheus]]` that cannot be read."""
        config = self._config.current
        with self._database.snapshot() as connection:
            statuses = load_source_statuses(connection, config, now_us)
        conditions = [
            evaluate_source(status, config.alert_policy, self._links, now_us) for status in statuses
        ]
        self._apply_conditions([AlertName.PROMETHEUS_ERROR], conditions, now_us)

    def _apply_conditions(
        self, names: Iterable[AlertName], conditions: Sequence[AlertCondition], now_us: int
    ) -> None:
        """Fires, updates and resolves the alerts of these names, given all their current conditions."""
        config = self._config.current
        with self._database.transaction() as connection:
            take_lock(connection, "alerts")
            stored = alerts.load_alerts(connection, now_us - _RESOLVED_LOOKBACK_US, names)
            transitions = list(advance_alerts(stored, conditions, config.alert_policy, now_us))
            if transitions:
                _route_and_save(connection, transitions, stored, config, now_us)


def _route_and_save(
    connection: sa.Connection,
    transitions: Sequence[AlertTransition],
    stored: Sequence[TrackedAlert],
    config: CollectorConfig,
    now_us: int,
) -> None:
    """Queues the messages that are due for each alert, and saves the alerts that differ from `stored`."""
    silences = alerts.load_silences(connection, now_us)
    config, silences = follow_renames(config, silences, load_new_names(connection))
    maintenance = load_policy_history(connection).get_maintenance_windows(TimeRange(now_us, now_us + 1))
    alert_ids = [transition.tracked.alert.id for transition in transitions]
    failed_deliveries = outbox.find_failed_deliveries(connection, alert_ids, now_us - _RESEND_AFTER_US)
    inhibitors = _load_possible_inhibitors(connection, transitions)

    # The alerts that can be inhibited come last, so that they see which others have just been sent.
    for tracked, event in sorted(transitions, key=lambda transition: bool(transition.tracked.outages)):
        if not event:
            # A destination whose message failed has not been notified after all, so it is routed to again.
            notified = [
                name for name in tracked.notified if (tracked.alert.id, name) not in failed_deliveries
            ]
            tracked = tracked.model_copy(update={"notified": notified})
        inhibition = find_inhibition(tracked, inhibitors, config, now_us)
        tracked, notifications = route_alert(tracked, event, config, silences, maintenance, inhibition)
        inhibitors = [other for other in inhibitors if other.alert.id != tracked.alert.id]
        inhibitors.append(tracked)

        if tracked not in stored:
            alerts.save_alert(connection, tracked)
        for notification in notifications:
            message = build_message(notification.event, now_us, [tracked.alert])
            outbox.enqueue(
                connection, notification.destination, message, notification.group_key, notification.wait_us
            )


def _load_possible_inhibitors(
    connection: sa.Connection, transitions: Sequence[AlertTransition]
) -> list[TrackedAlert]:
    """Loads the alerts that may have reported the outages behind these ones."""
    last_failures_us = [at_us for tracked, _ in transitions for at_us in tracked.outages.values()]
    if not last_failures_us:
        return []
    return alerts.load_alerts(connection, min(last_failures_us), INHIBITING_ALERTS)

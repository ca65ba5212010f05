"""What the alert rules for objectives share: their input, and the text that names a likely cause."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Protocol

from tailgauge.alerts.links import DashboardLinks
from tailgauge.alerts.rules.bad_requests import BurnCounts, FailureInspector, find_burning_deployments
from tailgauge.alerts.rules.incident import list_evidence
from tailgauge.model.alerting.alerts import MAX_CLOCK_LEAD_US, AlertContent, AlertName
from tailgauge.model.alerting.state import AlertLabels, build_alert_key, build_labels
from tailgauge.model.diagnosis.captions import describe_incident_period
from tailgauge.model.diagnosis.incidents import Finding, Incident
from tailgauge.model.slo.objectives import Objective
from tailgauge.model.slo.status import SloStatus, SloSubject
from tailgauge.model.times import TimeRange

_MAX_DEPLOYMENTS_IN_TITLE = 3
_MAX_RELATED_INCIDENTS = 10


class ObjectiveWindows(Protocol):
    """Measures one objective for one subject, over a window that has a given length and ends now."""

    def count_events(self, window_us: int) -> BurnCounts: ...

    def count_events_by_deployment(self, window_us: int) -> Mapping[str, BurnCounts]: ...

    def evaluate(self, window_us: int) -> SloStatus: ...


@dataclass(frozen=True)
class ObjectiveAlertContext:
    """All that a rule needs in order to check one objective for one subject, such as one deployment."""

    objective: Objective
    subject: SloSubject
    windows: ObjectiveWindows
    failures: FailureInspector
    findings: Sequence[Finding]  # The fleet's recent incidents.
    firing_keys: Set[str]  # The keys of the alerts that are already firing.
    links: DashboardLinks
    now_us: int

    @property
    def allowed_ratio(self) -> float:
        """The share of events that may be bad: the error budget."""
        return 1 - self.objective.target_ratio

    def build_key(self, name: AlertName) -> str:
        return build_alert_key(name, self.objective.name, *self.subject)

    def find_deployments(self, window_us: int) -> list[str]:
        """Returns the deployments that are spending the budget in this window, the worst first."""
        return find_burning_deployments(
            self.windows.count_events_by_deployment(window_us), self.allowed_ratio
        )

    def build_scopes(self, deployments: Sequence[str]) -> list[AlertLabels]:
        """Returns one set of labels for each deployment behind the alert, so that each can be silenced."""
        labels = build_labels(objective=self.objective.name, **self.subject._asdict())
        return [labels | {"deployment": deployment} for deployment in deployments] or [labels]

    def build_content(
        self,
        status: SloStatus,
        window_us: int,
        deployments: Sequence[str],
        *,
        is_mostly_failures: bool,
        title: str,
        observed: str,
        expected: str,
        advice_if_slow: str,
    ) -> AlertContent:
        """Completes a rule's text with the incident that most likely caused it, a next step and a link.

        The next step is that of an open incident. Failing that, it is advice on the failures if most of the
        bad requests failed, and `advice_if_slow` if not.
        """
        window = TimeRange(self.now_us - window_us, self.now_us + MAX_CLOCK_LEAD_US)
        incidents = self._find_related_incidents(status, window, deployments, is_mostly_failures)
        lead = incidents[0] if incidents else None

        if lead:
            # The wording is cautious, because overlapping in time does not prove that it is the cause.
            period = describe_incident_period(lead)
            cause = f"In the same time, {lead.place} had an incident ({period}). {lead.summary}"
            evidence = list_evidence(lead)
            link = self.links.build_time_url(lead.deployment, window.start_us, lead.replica)
        else:
            cause = "No incident was found in that time."
            evidence = []
            link = self.links.build_time_url(deployments[0] if deployments else None, window.start_us)
        vantage = f"Measured {status.source_label}. " if status.measured_at else ""
        evidence.append(f"{vantage}Coverage: {status.coverage.label}")

        if lead and lead.end is None and lead.next_step:
            next_step = lead.next_step
        elif is_mostly_failures:
            next_step = self.failures.choose_next_step(deployments)
        else:
            next_step = advice_if_slow

        return AlertContent(
            title=title + self._list_deployments_for_title(deployments),
            observed=observed,
            expected=expected,
            cause=cause,
            evidence=evidence,
            next_step=next_step,
            link=link,
            incidents=[incident.id for incident in incidents[:_MAX_RELATED_INCIDENTS] if incident.id],
            simulated=status.simulated,
        )

    def _find_related_incidents(
        self, status: SloStatus, window: TimeRange, deployments: Sequence[str], is_mostly_failures: bool
    ) -> list[Incident]:
        """Returns the incidents that could explain the alert: the open ones first, and then the longest."""
        related = []
        for finding in self.findings:
            incident = finding.incident
            is_in_deployments = not deployments or incident.deployment in deployments
            affects_tenant = status.tenant is None or status.tenant in incident.tenants
            # Failing requests do not make others slow. But any incident can make clients give up, and so
            # can explain failures.
            fits_symptom = is_mostly_failures or not incident.cause.traits.fails_requests
            if finding.time_range.overlaps(window) and is_in_deployments and affects_tenant and fits_symptom:
                related.append(finding)

        def rank(finding: Finding) -> tuple[bool, int]:
            return finding.incident.end is not None, -finding.time_range.clip_to(window).length_us

        return [finding.incident for finding in sorted(related, key=rank)]

    def _list_deployments_for_title(self, deployments: Sequence[str]) -> str:
        """Returns an ending such as ", in chat, embed", or nothing if the subject is already a deployment."""
        if self.subject.deployment or not deployments:
            return ""
        ending = f", in {', '.join(deployments[:_MAX_DEPLOYMENTS_IN_TITLE])}"
        unnamed_count = len(deployments) - _MAX_DEPLOYMENTS_IN_TITLE
        return f"{ending} and {unnamed_count} more" if unnamed_count > 0 else ending

"""The deployments and the incident behind an objective's alert."""

from collections.abc import Sequence
from dataclasses import dataclass

from tailgauge.alerts.burn_sources import FailedRequests
from tailgauge.alerts.from_incidents import evidence_of
from tailgauge.alerts.links import Links
from tailgauge.model.alert_state import Labels, labels_of
from tailgauge.model.alerts import MAX_CLOCK_LEAD_US, Story
from tailgauge.model.captions import when
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Finding
from tailgauge.model.objectives import Objective
from tailgauge.model.standings import Standing, Subject
from tailgauge.model.times import Range

_MAX_NAMED_DEPLOYMENTS = 3


def subject_labels(objective: Objective, subject: Subject, deployments: Sequence[str]) -> list[Labels]:
    """Returns one set of labels for each deployment behind the alert."""
    labels = labels_of(objective=objective.name, **subject._asdict())
    return [labels | {"deployment": name} for name in deployments] or [labels]


def describe_source(subject: Subject, deployments: Sequence[str]) -> str:
    """Returns the end of a title that names the deployments, unless the subject does."""
    if subject.deployment or not deployments:
        return ""
    more = len(deployments) - _MAX_NAMED_DEPLOYMENTS
    return f", in {', '.join(deployments[:_MAX_NAMED_DEPLOYMENTS])}" + (
        f" and {more} more" if more > 0 else ""
    )


@dataclass(frozen=True)
class Suspects:
    findings: Sequence[Finding]
    links: Links
    now_us: int
    failed_requests: FailedRequests

    def story(
        self,
        standing: Standing,
        length_us: int,
        deployments: Sequence[str],
        by_failures: bool,
        title: str,
        observed: str,
        expected: str,
        if_slow: str,
    ) -> Story:
        """`by_failures` says that most of the bad requests failed. If not, the next step is `if_slow`."""
        window = Range(self.now_us - length_us, self.now_us + MAX_CLOCK_LEAD_US)
        concerned = [
            one
            for one in self.findings
            if one.seen.overlaps(window)
            and (one.incident.deployment in deployments or not deployments)
            and standing.tenant in (None, *one.incident.tenants)
            and _fits(one.incident.cause, by_failures)
        ]
        concerned.sort(key=lambda one: (one.incident.end is not None, -one.seen.cut_to(window).length_us))
        lead = concerned[0].incident if concerned else None
        where = f"Measured at the {standing.measured_at}. " if standing.measured_at else ""
        basis = f"{where}Coverage: {standing.coverage.label}"
        if lead and lead.end is None and lead.next_step:
            next_step = lead.next_step
        else:
            next_step = (
                self.failed_requests.next_step(standing.subject, deployments) if by_failures else if_slow
            )
        return Story(
            title=title + describe_source(standing.subject, deployments),
            observed=observed,
            expected=expected,
            # Being at the same time does not prove that it is the cause.
            cause=f"In the same time, {lead.place} had an incident ({when(lead)}). {lead.summary}"
            if lead
            else "No incident was found in that time.",
            evidence=[*(evidence_of(lead) if lead else []), basis],
            next_step=next_step,
            link=self.links.moment(
                lead.deployment if lead else next(iter(deployments), None),
                window.start_us,
                replica=lead.replica if lead else None,
            ),
            incidents=[one.incident.id for one in concerned[:10] if one.incident.id],
            simulated=standing.simulated,
        )


def _fits(cause: Cause, by_failures: bool) -> bool:
    """Failed requests do not make others slow. Any trouble can make clients give up, and so fail requests."""
    return by_failures or cause not in (Cause.REQUEST_FAILURES, Cause.RATE_LIMITED)

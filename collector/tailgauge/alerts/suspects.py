"""The incident behind an objective's alert, if there is one."""

from collections.abc import Sequence
from dataclasses import dataclass

from tailgauge.alerts.from_incidents import evidence_of
from tailgauge.alerts.links import Links
from tailgauge.model.alert_state import Labels, labels_of
from tailgauge.model.alerts import Story
from tailgauge.model.captions import when
from tailgauge.model.incidents import Finding
from tailgauge.model.objectives import Objective
from tailgauge.model.standings import Standing
from tailgauge.model.times import Range


def subject_labels(objective: Objective, standing: Standing) -> list[Labels]:
    return [labels_of(objective=objective.name, **standing.subject._asdict())]


@dataclass(frozen=True)
class Suspects:
    findings: Sequence[Finding]
    links: Links
    now_us: int

    def story(
        self, standing: Standing, length_us: int, title: str, observed: str, expected: str, otherwise: str
    ) -> Story:
        window = Range(self.now_us - length_us, self.now_us + 1)
        concerned = [
            one
            for one in self.findings
            if one.seen.overlaps(window)
            and standing.deployment in (None, one.incident.deployment)
            and standing.tenant in (None, *one.incident.tenants)
        ]
        concerned.sort(key=lambda one: (one.incident.end is not None, -one.seen.cut_to(window).length_us))
        lead = concerned[0].incident if concerned else None
        where = f"Measured at the {standing.measured_at}. " if standing.measured_at else ""
        basis = f"{where}Coverage: {standing.coverage.label}"
        return Story(
            title=title,
            observed=observed,
            expected=expected,
            # Being at the same time does not prove that it is the cause.
            cause=f"In the same time, {lead.place} had an incident ({when(lead)}). {lead.summary}"
            if lead
            else "No incident was found in that time.",
            evidence=[*(evidence_of(lead) if lead else []), basis],
            next_step=lead.next_step if lead and lead.end is None and lead.next_step else otherwise,
            link=self.links.moment(
                standing.deployment, window.start_us, replica=lead.replica if lead else None
            ),
            incidents=[one.incident.id for one in concerned[:10] if one.incident.id],
            simulated=standing.simulated,
        )

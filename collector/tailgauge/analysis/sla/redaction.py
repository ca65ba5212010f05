"""Removes from what a tenant is given the text that the operator wrote for itself."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from tailgauge.model.sla_report import Report
from tailgauge.model.standings import Standing

MAINTENANCE_REASON = "Maintenance"

# Takes names in lower case, and returns those that are the name of another tenant.
FindOtherTenants = Callable[[Collection[str]], Collection[str]]


def redact_report(report: Report, find_other_tenants: FindOtherTenants) -> Report:
    """Returns a tenant's report without reasons for maintenance, and without names of other tenants."""
    renamed = neutral_names(report.objectives, find_other_tenants)

    def reword(text: str) -> str:
        for name in sorted(renamed, key=len, reverse=True):
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", renamed[name], text)
        return text

    redacted = report.model_copy(deep=True)
    for exclusion in redacted.exclusions:
        exclusion.reason = MAINTENANCE_REASON
    for objective in redacted.objectives:
        objective.objective = renamed.get(objective.objective, objective.objective)
    for credit in redacted.credits:
        credit.objective = renamed.get(credit.objective, credit.objective)
    redacted.reasons, redacted.caveats = list(map(reword, report.reasons)), list(map(reword, report.caveats))
    return redacted


def neutral_names(standings: Sequence[Standing], find_other_tenants: FindOtherTenants) -> Mapping[str, str]:
    """Gives a new name to each objective whose own holds the name of another tenant."""
    phrases = {standing.objective: _phrases_in(standing.objective) for standing in standings}
    others = set(find_other_tenants(set().union(*phrases.values())))
    kinds = {standing.objective: standing.kind.replace("_", "-") for standing in standings}
    revealing = sorted(name for name in phrases if phrases[name] & others)
    return {name: f"shared-{kinds[name]}-{number}" for number, name in enumerate(revealing, 1)}


def _phrases_in(name: str) -> set[str]:
    """Every run of whole words, such as "acme", "corp" and "acme-corp"."""
    words = list(re.finditer(r"[^\W_]+", name := name.lower()))
    return {name[first.start() : last.end()] for index, first in enumerate(words) for last in words[index:]}

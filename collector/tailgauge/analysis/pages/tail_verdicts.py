"""Makes a page's verdict on the tail ratio follow the rules of the tail-ratio objective."""

from collections.abc import Sequence

from tailgauge.model.objectives import TAIL_RATIO_NAME, Latency, Terms
from tailgauge.model.standings import Standing, Verdict
from tailgauge.model.summary import DeploymentSummary


def apply_objective_rules(verdict: Verdict, basis: str, terms: Terms) -> Verdict:
    """TPOT never meets an objective on token gaps, and can breach one only if that is not contractual."""
    objective = next(objective for objective in terms.objectives if objective.name == TAIL_RATIO_NAME)
    if objective.metric is not Latency.TOKEN_GAP or basis != Latency.TPOT:
        return verdict
    return verdict if verdict is Verdict.BREACHED and not objective.contractual else Verdict.TOO_LITTLE_DATA


def judge_as_objective(summary: DeploymentSummary, terms: Terms) -> DeploymentSummary:
    """Returns a copy for the pages. The API's `jitter` keeps its verdict on whichever basis there is."""
    judged = summary.model_copy(deep=True)
    judged.jitter.verdict = apply_objective_rules(summary.jitter.verdict, summary.jitter.basis, terms)
    for window in judged.windows:
        window.verdict = apply_objective_rules(window.verdict, summary.jitter.basis, terms)
    return judged


def find_tail_standing(standings: Sequence[Standing], deployment: str) -> Standing | None:
    """Returns the deployment's tail-ratio objective as the SLA page has it."""
    wanted = (TAIL_RATIO_NAME, deployment)
    return next((one for one in standings if (one.objective, one.deployment) == wanted), None)

"""Tables of objectives."""

from collections.abc import Sequence

from tailgauge.model.sla_captions import standing_basis
from tailgauge.model.standings import Credit, Standing
from tailgauge.model.units import format_attainment, format_percent
from tailgauge_dashboard.parts.cards import simulated_badge, verdict_badge
from tailgauge_dashboard.parts.markup import Html, badge, link, muted, tag
from tailgauge_dashboard.parts.tables import Column, table
from tailgauge_dashboard.parts.view import View

_MOST_ROWS = 12


def budget_link(standing: Standing, view: View) -> Html:
    whose = {
        "objective": standing.objective,
        "name": standing.deployment,
        "model": standing.model,
        "of": standing.tenant,
    }
    return link(
        standing.budget.label if standing.budget else "unknown",
        view.address.to("sla", whose),
        class_="number",
    )


def standing_table(standings: Sequence[Standing], view: View, with_budgets: bool = False) -> Html:
    def name(one: Standing) -> Html:
        kind = badge("contractual") if one.contractual else ""
        return tag("div", tag("strong", one.objective), " ", kind, muted(one.description))

    def attained(one: Standing) -> Html:
        share = format_attainment(one.attainment_ratio, one.target_ratio)
        return tag("div", share, muted(f"target {format_percent(one.target_ratio)}"))

    budget = Column[Standing](
        "Budget",
        lambda one: tag("div", budget_link(one, view), muted(one.budget.period if one.budget else "")),
        True,
    )
    columns: list[Column[Standing]] = [
        Column("Objective", name),
        Column("For", lambda one: tag("div", one.subject.label, " ", simulated_badge(one.simulated))),
        Column("Verdict", lambda one: verdict_badge(one.verdict, one.verdict_label)),
        Column("Attained", attained, True),
        *[budget] * with_budgets,
        Column("Why", lambda one: tag("div", one.reason, muted(standing_basis(one)))),
    ]
    return table("objectives", standings, columns, _record, (_MOST_ROWS, view.address))


def credit_table(credits: Sequence[Credit], name: str, view: View) -> str:
    """Lists the credits that are owed, the largest first. It is empty if there are none."""
    owed = sorted((credit for credit in credits if credit.is_owed), key=lambda one: -(one.credit_ratio or 0))
    columns: list[Column[Credit]] = [
        Column(
            "Credit for",
            lambda credit: tag("div", credit.subject, " ", simulated_badge(bool(credit.simulated))),
        ),
        Column("Objective", lambda credit: credit.objective),
        Column("Of the fee", lambda credit: tag("strong", format_percent(credit.credit_ratio or 0)), True),
        Column("State", lambda credit: credit.state),
        Column("Why", lambda credit: credit.reason),
    ]
    return table(name, owed, columns, Credit.model_dump, (_MOST_ROWS, view.address)) if owed else ""


def _record(one: Standing) -> dict[str, object]:
    more = {"coverage_ratio": one.coverage.ratio, "budget_left_ratio": one.budget and one.budget.left_ratio}
    return one.model_dump(exclude={"coverage", "budget", "attainment_interval"}) | more

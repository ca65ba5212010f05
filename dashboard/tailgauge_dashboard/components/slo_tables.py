"""The tables of objectives and of service credits."""

from collections.abc import Sequence

from tailgauge.model.slo.captions import describe_status_basis
from tailgauge.model.slo.status import ServiceCredit, SloStatus
from tailgauge.model.units import format_percent
from tailgauge_dashboard.components.cards import render_name_cell, render_verdict_badge
from tailgauge_dashboard.components.context import PageContext
from tailgauge_dashboard.components.markup import Html, badge, link, muted, tag
from tailgauge_dashboard.components.tables import CsvRecord, HtmlColumn, RowLimit, render_table

_MAX_ROWS = 12


def render_budget_link(status: SloStatus, context: PageContext) -> Html:
    """Says how much of an error budget is left, and links to its burn-down on the SLA page."""
    parameters = {
        "objective": status.objective,
        "name": status.deployment,
        "model": status.model,
        "of": status.tenant,
    }
    label = status.budget.label if status.budget else "unknown"
    return link(label, context.url.link_to("sla", parameters), class_="number")


def render_slo_table(statuses: Sequence[SloStatus], context: PageContext, with_budgets: bool = False) -> Html:
    def render_budget(status: SloStatus) -> Html:
        period = status.budget.period if status.budget else ""
        return tag("div", render_budget_link(status, context), muted(period))

    columns: list[HtmlColumn[SloStatus]] = [
        HtmlColumn("Objective", _render_objective),
        HtmlColumn("For", lambda status: render_name_cell(status.subject.label, status.simulated)),
        HtmlColumn("Verdict", lambda status: render_verdict_badge(status.verdict, status.verdict_label)),
        HtmlColumn("Attained", _render_attainment, is_numeric=True),
    ]
    if with_budgets:
        columns.append(HtmlColumn("Budget", render_budget, is_numeric=True))
    columns.append(HtmlColumn("Why", _render_reason))
    return render_table("objectives", statuses, columns, _to_status_record, RowLimit(_MAX_ROWS, context.url))


def _render_objective(status: SloStatus) -> Html:
    contractual_badge = badge("contractual") if status.contractual else ""
    return tag("div", tag("strong", status.objective), " ", contractual_badge, muted(status.description))


def _render_attainment(status: SloStatus) -> Html:
    return tag("div", status.attainment_label, muted(f"target {format_percent(status.target_ratio)}"))


def _render_reason(status: SloStatus) -> Html:
    # A flag has no spaces to break at, and would widen the table.
    next_steps = [
        tag("div", line, style="overflow-wrap: anywhere") for line in (status.next_step or "").splitlines()
    ]
    return tag("div", status.reason, muted(describe_status_basis(status)), *next_steps)


def _to_status_record(status: SloStatus) -> CsvRecord:
    lowest, highest = status.attainment_bounds or (None, None)
    nested_fields = {"coverage", "budget", "attainment_interval", "attainment_bounds", "observed_bounds"}
    return status.model_dump(exclude=nested_fields) | {
        "attainment_bounds_low_ratio": lowest,
        "attainment_bounds_high_ratio": highest,
        "coverage_ratio": status.coverage.ratio,
        "budget_left_ratio": status.budget.left_ratio if status.budget else None,
    }


def render_credit_table(name: str, credits: Sequence[ServiceCredit], context: PageContext) -> str:
    """Returns a table of the credits that are owed, the largest first, or nothing if none is."""
    owed_credits = [credit for credit in credits if credit.is_owed]
    if not owed_credits:
        return ""
    owed_credits.sort(key=lambda credit: -(credit.credit_ratio or 0))
    columns: list[HtmlColumn[ServiceCredit]] = [
        HtmlColumn("Credit for", lambda credit: render_name_cell(credit.subject, bool(credit.simulated))),
        HtmlColumn("Objective", lambda credit: credit.objective),
        HtmlColumn(
            "Of the fee",
            lambda credit: tag("strong", format_percent(credit.credit_ratio or 0)),
            is_numeric=True,
        ),
        HtmlColumn("State", lambda credit: credit.state),
        HtmlColumn("Why", lambda credit: credit.reason),
    ]
    return render_table(
        name, owed_credits, columns, ServiceCredit.model_dump, RowLimit(_MAX_ROWS, context.url)
    )

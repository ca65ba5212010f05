"""Computes the energy and cost of a deployment's GPUs, in total or for one tenant's share."""

from collections.abc import Sequence

from tailgauge.model.sla import Consumption
from tailgauge.model.slo.objectives import CostRates
from tailgauge.model.slo.sli import CohortTotals, DeploymentUsage

_JOULES_PER_KWH = 3.6e6


def compute_consumption(
    usage: DeploymentUsage,
    cohorts: Sequence[CohortTotals],
    untraced_tokens: int,
    rates: CostRates,
    tenant: str | None,
) -> Consumption:
    """Returns the deployment's consumption, or with `tenant` that tenant's share by output tokens.

    `cohorts` are those of all tenants, from one view. `untraced_tokens` are the output tokens that only the
    engines' metrics counted, which are no tenant's.
    """
    metered_tokens = usage.gpu_output_tokens if untraced_tokens else usage.metered_span_tokens
    all_tokens = untraced_tokens + sum(cohort.output_tokens for cohort in cohorts)
    share: float | None = 1
    if tenant is not None:
        tenant_tokens = sum(cohort.output_tokens for cohort in cohorts if cohort.labels.tenant == tenant)
        share = tenant_tokens / all_tokens if all_tokens else None
        if not rates.in_tenant_reports:  # What serving costs is the operator's business.
            rates = CostRates()

    # A sum of 0 means that nothing was read, so it is reported as unknown.
    kwh = usage.energy_joules / _JOULES_PER_KWH or None
    gpu_hours = usage.gpu_seconds / 3600 or None
    kwh_per_million = _divide_by_million_tokens(kwh, usage.energy_output_tokens)
    gpu_hours_per_million = _divide_by_million_tokens(gpu_hours, usage.gpu_output_tokens)
    return Consumption(
        metered_ratio=min(metered_tokens / all_tokens, 1) if all_tokens and gpu_hours else None,
        energy_kwh=_multiply(kwh, share),
        gpu_hours=_multiply(gpu_hours, share),
        cost=_multiply(_compute_cost(rates, gpu_hours, kwh), share),
        kwh_per_million_tokens=kwh_per_million,
        cost_per_million_tokens=_compute_cost(rates, gpu_hours_per_million, kwh_per_million),
    )


def _divide_by_million_tokens(amount: float | None, tokens: float) -> float | None:
    return amount / tokens * 1e6 if amount and tokens else None


def _multiply(amount: float | None, factor: float | None) -> float | None:
    return None if amount is None or factor is None else amount * factor


def _compute_cost(rates: CostRates, gpu_hours: float | None, kwh: float | None) -> float | None:
    """Returns the cost, or None if nothing has a price or if something with a price was not measured."""
    costs = []
    for amount, price in ((gpu_hours, rates.per_gpu_hour), (kwh, rates.per_kwh)):
        if price is None:
            continue
        if amount is None:
            return None
        costs.append(amount * price)
    return sum(costs) if costs else None

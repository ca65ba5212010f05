"""Energy and cost, for a deployment or for one tenant's share of it."""

from collections.abc import Sequence

from tailgauge.model.ledger import Cell, Meter
from tailgauge.model.objectives import Costs
from tailgauge.model.sla_report import Consumption

_JOULES_PER_KWH = 3.6e6


def consumption(meter: Meter, cells: Sequence[Cell], costs: Costs, tenant: str | None) -> Consumption:
    """`cells` are every tenant's, from one view. One tenant's share goes by its output tokens."""
    tokens = sum(cell.output_tokens for cell in cells)
    own_tokens = sum(cell.output_tokens for cell in cells if cell.audience.tenant == tenant)
    share = 1 if tenant is None else own_tokens / tokens if tokens else None
    kwh = meter.energy_joules / _JOULES_PER_KWH or None
    gpu_hours = meter.gpu_seconds / 3600 or None
    kwh_per_million = _per_million(kwh, meter.energy_output_tokens)
    # What serving costs is the operator's own business, unless it says otherwise.
    prices = (
        (costs.per_gpu_hour, costs.per_kwh) if tenant is None or costs.in_tenant_reports else (None, None)
    )
    return Consumption(
        metered_ratio=min(meter.metered_span_tokens / tokens, 1) if tokens and gpu_hours else None,
        energy_kwh=_times(kwh, share),
        gpu_hours=_times(gpu_hours, share),
        cost=_times(_priced(prices, (gpu_hours, kwh)), share),
        kwh_per_million_tokens=kwh_per_million,
        cost_per_million_tokens=_priced(
            prices, (_per_million(gpu_hours, meter.gpu_output_tokens), kwh_per_million)
        ),
    )


def _per_million(amount: float | None, tokens: float) -> float | None:
    return amount / tokens * 1e6 if amount and tokens else None


def _times(amount: float | None, factor: float | None) -> float | None:
    return None if amount is None or factor is None else amount * factor


def _priced(prices: Sequence[float | None], amounts: Sequence[float | None]) -> float | None:
    """Unknown if something that has a price was not measured."""
    parts = [
        _times(amount, price) for price, amount in zip(prices, amounts, strict=True) if price is not None
    ]
    return None if not parts or None in parts else sum(filter(None, parts))

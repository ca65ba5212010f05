"""An objective's tiers of service credit."""

from itertools import pairwise

from tailgauge.config import values
from tailgauge.config.table import Table
from tailgauge.model.objectives import CreditTier
from tailgauge.model.units import format_percent

_share_of_fee = values.percent(10, ends_included=True, one_is_ratio=False)


def read_credits(objective: Table, target_ratio: float | None) -> tuple[CreditTier, ...]:
    """From the highest tier down."""
    if objective.values.get("credits") and objective.values.get("contractual", False) is False:
        objective.fault("credits", "needs a contractual objective", "Add contractual = true, or remove them")
    tiers = []
    for table in objective.tables("credits"):
        table.allow(("below_percent", "credit_percent"))
        below = table.need("below_percent", values.percent(99), "99")
        credit = table.need("credit_percent", _share_of_fee, "10")
        if below and target_ratio and below > target_ratio:
            table.fault(
                "below_percent",
                "is above the target, so credit would be owed on an objective that is met",
                f"Lower it to the target of {format_percent(target_ratio)} or less",
            )
        elif below and credit:
            tiers.append((CreditTier(below_ratio=below, credit_ratio=credit), table))
    tiers.sort(key=lambda pair: -pair[0].below_ratio)
    for (higher, _), (lower, table) in pairwise(tiers):
        if lower.below_ratio == higher.below_ratio:
            table.fault("below_percent", "is the same in two tiers", "Remove one")
        elif lower.credit_ratio < higher.credit_ratio:
            least = format_percent(higher.credit_ratio)
            table.fault("credit_percent", "gives less for a worse result", f"Raise it to {least} or more")
    return tuple(tier for tier, _ in tiers)

import pytest

from tailgauge.alerts.burn_rates import tiers
from tailgauge.model.objectives import Objective
from tailgauge.model.times import DAY_US, MINUTE_US


def objective(**more):
    return Objective(name="it", kind="availability", **more)


@pytest.mark.parametrize("days", [7, 30])
def test_tiers_fire_at_the_same_shares_of_the_budget_in_any_period(days):
    shares = [tier.factor * tier.long_us / (days * DAY_US) for tier in tiers(objective(period=days))]

    assert shares == pytest.approx([0.02, 0.05, 0.1, 0.1])


def test_no_window_is_too_short_for_counts_by_the_minute():
    assert min(tier.short_us for tier in tiers(objective(period=1))) == 3 * MINUTE_US


def test_total_failure_pages_even_with_a_low_target():
    assert tiers(objective(target_ratio=0.9))[0].factor * 0.1 == pytest.approx(0.5)

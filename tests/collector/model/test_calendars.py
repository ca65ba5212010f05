from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgauge.model.calendars import days_in, month_range, period_ending, week_of, week_range, zone_named
from tailgauge.model.times import HOUR_US, SECOND_US
from tailgauge_agent.errors import TailgaugeError
from tests.support.compliance import unix

BERLIN = ZoneInfo("Europe/Berlin")
# With changes at midnight, of half an hour, and an offset of 45 minutes.
ZONES = [
    "UTC",
    "Europe/Berlin",
    "America/Santiago",
    "America/Havana",
    "Australia/Lord_Howe",
    "Asia/Kathmandu",
]


@pytest.mark.parametrize(("week", "hours"), [("2026-W13", 167), ("2026-W30", 168), ("2026-W43", 169)])
def test_a_week_follows_the_wall_clock(week, hours):
    span = week_range(week, BERLIN)

    assert span.length_us == hours * HOUR_US
    assert [day.length_us // HOUR_US for day in days_in(span, BERLIN).values()] == [24] * 6 + [hours - 144]
    assert period_ending(7, span.end_us, BERLIN) == span


@given(st.integers(unix("2024-01-01T00:00Z"), unix("2028-01-01T00:00Z")), st.sampled_from(ZONES))
def test_each_moment_is_in_one_week_which_its_days_fill(second, name):
    zone = ZoneInfo(name)
    span = week_range(week_of(second * SECOND_US, zone), zone)
    days = list(days_in(span, zone).values())

    assert span.start_us <= second * SECOND_US < span.end_us
    assert (len(days), days[0].start_us, days[-1].end_us) == (7, *span)
    assert all(one.end_us == other.start_us for one, other in pairwise(days))


def test_the_first_days_of_january_can_belong_to_the_year_before():
    assert week_of(unix("2027-01-03T22:59Z") * SECOND_US, BERLIN) == "2026-W53"
    assert week_of(unix("2027-01-03T23:00Z") * SECOND_US, BERLIN) == "2027-W01"


@pytest.mark.parametrize(
    ("period", "start"),
    [("week", "2026-12-28T00:00+01"), ("month", "2026-12-01T00:00+01"), ("quarter", "2026-10-01T00:00+02")],
)
def test_a_period_that_ends_at_midnight_is_the_one_just_over(period, start):
    span = period_ending(period, unix("2027-01-01T00:00+01") * SECOND_US, BERLIN)

    assert span.start_us == unix(start) * SECOND_US


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (lambda: week_range("2025-W53", BERLIN), "2025 has weeks 1 to 52"),
        (lambda: week_range("last", BERLIN), "like 2026-W51"),
        (lambda: week_range("0001-W01", BERLIN), "no data can be from the year 1"),
        (lambda: month_range("2026-13", BERLIN), "like 2026-12"),
        (lambda: zone_named("Europe"), "not a time zone"),
        (lambda: zone_named("../zone"), "not a time zone"),
    ],
)
def test_a_bad_name_says_how_to_write_it(read, words):
    with pytest.raises(TailgaugeError, match=words):
        read()

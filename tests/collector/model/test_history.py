from datetime import datetime, time

from tailgauge.model.history import Change, History
from tailgauge.model.objectives import Maintenance, Objective, Terms, Weekly
from tailgauge.model.times import DAY_US, HOUR_US, PLAUSIBLE, SECOND_US, Range
from tests.support.compliance import unix

MONDAY_US = unix("2026-10-19T00:00Z") * SECOND_US
WEEK = Range(MONDAY_US, MONDAY_US + 7 * DAY_US)


def limit(seconds, **more):
    return Terms(objectives=(Objective(name="a", kind="latency", limits_seconds={"ttft": seconds}, **more),))


def history(*by_day):
    return History([Change(n + 1, MONDAY_US + day * DAY_US, terms) for n, (day, terms) in enumerate(by_day)])


def versions(*by_day):
    found = [one for one in history(*by_day).versions if one.objective.name == "a"]
    days = [[(edge - MONDAY_US) / DAY_US for edge in one.in_force.cut_to(WEEK)] for one in found]
    return [
        (one.number, one.objective.limits_seconds["ttft"], *own) for one, own in zip(found, days, strict=True)
    ]


def test_the_first_version_reaches_back_and_a_change_does_not():
    assert versions((1, Terms()), (2, limit(1)), (4, limit(2))) == [(1, 1, 0, 4), (2, 2, 4, 7)]


def test_removing_and_adding_it_again_does_not_rewrite_the_past():
    assert versions((1, limit(1)), (2, Terms()), (4, limit(2))) == [(1, 1, 0, 2), (2, 2, 4, 7)]


def test_a_change_elsewhere_makes_no_new_version():
    assert versions((1, limit(1)), (3, limit(1).model_copy(update={"issuer": "Us"}))) == [(1, 1, 0, 7)]


def test_the_past_is_replaced_only_on_request_and_stays_so():
    assert versions((1, limit(1)), (3, limit(2, replaces_history=True)), (5, limit(2))) == [(2, 2, 0, 7)]


def test_the_ids_of_rules_never_change():
    assert limit(1).objectives[0].rule_id == limit(1, deployment="*", target_ratio=0.5).objectives[0].rule_id
    assert limit(1).objectives[0].rule_id == -9021441792920884812


def test_a_weekly_window_goes_by_the_wall_clock_and_can_pass_midnight():
    night = Maintenance(reason="Patching", weekly=Weekly(weekdays=(5,), start=time(23), end=time(4)))

    [window] = history((0, Terms(maintenance=(night,), zone="Europe/Berlin"))).maintenance(
        Range(MONDAY_US + DAY_US, WEEK.end_us)
    )

    assert window.span == tuple(unix(at) * SECOND_US for at in ("2026-10-24T23:00+02", "2026-10-25T04:00+01"))
    assert window.span.length_us == 6 * HOUR_US


def test_a_new_weekly_window_excuses_nothing_before_it():
    daily = Maintenance(reason="Daily", weekly=Weekly(weekdays=tuple(range(7)), start=time(2), end=time(3)))

    found = history((0, limit(1)), (5, Terms(maintenance=(daily,)))).maintenance(WEEK)

    assert [(one.span.start_us - MONDAY_US) // DAY_US for one in found] == [5, 6]


def test_a_change_of_details_carries_the_promise_on_and_leaves_earlier_ranges_to_the_old_version():
    known = history((0, limit(1)), (2, limit(1, min_requests=5)), (4, limit(1, min_requests=9)))

    found = [known.during(Range(MONDAY_US, MONDAY_US + days * DAY_US)) for days in (2, 3, 7)]

    assert [[(one.number, one.in_force.start_us) for one in own] for own in found] == [
        [(n, PLAUSIBLE.start_us)] for n in (1, 2, 3)
    ]


def test_a_dated_window_says_if_it_was_declared_afterwards_and_outlives_its_entry():
    edges = [datetime.fromisoformat(f"2026-10-21T0{hour}:00Z") for hour in (2, 3)]
    terms = Terms(maintenance=(Maintenance(reason="Driver", start=edges[0], end=edges[1]),))

    [early] = history((0, limit(1)), (1, terms), (5, limit(1))).maintenance(PLAUSIBLE)
    reworded = Terms(maintenance=(terms.maintenance[0].model_copy(update={"reason": "BIOS"}),))
    [same] = history((1, terms), (5, reworded)).maintenance(PLAUSIBLE)
    [late] = history((0, Terms()), (3, terms)).maintenance(PLAUSIBLE)

    assert (early.declared_afterwards, late.declared_afterwards) == (False, True)
    assert same == early._replace(reason="BIOS")

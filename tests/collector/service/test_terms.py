"""Changing the config of a running collector."""

import pytest

from tailgauge.model.times import SECOND_US, Range
from tailgauge.service import queries
from tests.support.compliance import FIRST_TOKEN, events, told, webhook
from tests.support.payloads import T0, span

LOOSER = FIRST_TOKEN.replace('"1s"', '"5s"')


def slow_minute(watch):
    watch.send([span(watch.now + n / 10, ttft=3.0) for n in range(200)])
    watch.now += 60


def verdicts(report):
    return [
        (one.version, one.verdict, one.total) for one in report.objectives if one.objective == "first-token"
    ]


def test_a_new_objective_judges_what_is_already_stored(start):
    watch = start("")
    slow_minute(watch)
    watch.analyse()
    watch.run("counting")

    watch.configure(FIRST_TOKEN)

    [standing] = watch.standings("first-token")
    assert (standing.verdict, standing.total, standing.budget.left_ratio) == ("breached", 200, -99)


def test_loosening_an_objective_leaves_past_verdicts_even_for_late_data(start):
    watch = start(FIRST_TOKEN)
    slow_minute(watch)
    watch.configure(LOOSER)
    slow_minute(watch)
    watch.send([span(T0 + 30, ttft=3.0)])

    assert verdicts(watch.report(week="2026-W39")) == [(1, "breached", 201), (2, "met", 200)]

    watch.configure(LOOSER + "replaces_history = true")
    assert verdicts(watch.report(week="2026-W39")) == [(2, "met", 401)]


@pytest.mark.parametrize(
    "edit", [FIRST_TOKEN + "min_requests = 50", FIRST_TOKEN.replace("first-token", "ttft")]
)
def test_an_edit_that_leaves_the_promise_alone_neither_splits_nor_doubles_it(start, edit):
    watch = start(FIRST_TOKEN)
    slow_minute(watch)
    watch.configure(edit)
    slow_minute(watch)

    [row] = [one for one in watch.report(week="2026-W39").objectives if one.kind == "latency"]

    assert (row.total, row.budget.total) == (400, 400)


def test_the_summary_goes_by_the_limit_that_was_in_force(start, database):
    watch = start("")
    watch.send([span(T0 + n / 10, tpot=0.03 if n < 9 else 0.02) for n in range(200)])
    watch.now += 60
    watch.configure('[[objective]]\nname = "tail-ratio"\nkind = "tail_ratio"\nlimit = 2')

    ranges = [Range(T0 * SECOND_US, (T0 + seconds) * SECOND_US) for seconds in (60, 120)]
    found = [queries.summary(database, one).deployments[0].jitter for one in ranges]

    assert [(one.limit, one.verdict) for one in found] == [(1.15, "breached"), (2, "met")]


def test_a_bad_reload_keeps_the_old_config_and_alerts_until_it_is_mended(start, hook):
    watch = start(FIRST_TOKEN + webhook(hook.url))

    watch.configure(LOOSER.replace("ttft", "tftt"))

    slow_minute(watch)
    assert watch.standings("first-token")[0].verdict == "breached"
    [(_, alert)] = told(hook, "config_error")
    assert "tailgauge.toml:5:" in alert["observed"]

    watch.configure(FIRST_TOKEN + webhook(hook.url))
    watch.now += 30
    watch.run("reloading")
    assert events(hook) == ["firing", "resolved"]


def test_a_file_that_an_editor_has_just_emptied_is_not_taken(start, tmp_path):
    watch = start(FIRST_TOKEN)

    for text in ("", FIRST_TOKEN, FIRST_TOKEN):
        (tmp_path / "tailgauge.toml").write_text(text)
        watch.run("reloading")
        assert [one.version for one in watch.standings("first-token")] == [1]


def test_a_restart_without_the_file_keeps_the_objectives(start):
    slow_minute(start(FIRST_TOKEN))

    assert start(None, T0 + 600).standings("first-token")[0].verdict == "breached"


def test_a_calendar_budget_starts_anew_and_a_rolling_one_goes_on(start):
    watch = start(FIRST_TOKEN + FIRST_TOKEN.replace("first-token", "monthly") + 'period = "month"')
    watch.send([span(T0 + n, ttft=3.0 if n < 3 else 0.2) for n in range(600)])
    watch.now += 11 * 86400
    watch.send([span(watch.now - n) for n in range(1, 401)])

    budgets = [watch.standings(name)[0].budget for name in ("first-token", "monthly")]

    assert [(one.total, one.bad, one.left_ratio) for one in budgets] == [(1000, 3, 0.7), (400, 0, 1)]

"""Weekly reports: issued once, frozen, and revised by late data."""

import pytest

from tailgauge.model.times import SECOND_US, Range
from tailgauge_agent.errors import TailgaugeError
from tests.support.compliance import FAILED, FIRST_TOKEN, unix, webhook
from tests.support.payloads import T0, at, batch, series, span
from tests.support.scenes import troubled_node

WEEK, WEEK_END, WEEK_SECONDS = "2026-W39", unix("2026-09-28T00:00Z"), 7 * 86400
CONTRACT = (
    FIRST_TOKEN
    + 'contractual = true\nperiod = "week"\ncredits = [{ below_percent = 99, credit_percent = 10 }]\n'
)
# The service is open for five minutes of the week, so that a little traffic leaves no unmonitored time.
BRIEF_CONTRACT = f"""maintenance = [
  {{ reason = "Closed", start = 2026-09-21T00:00:00Z, end = {at(0)} }},
  {{ reason = "Closed", start = {at(300)}, end = 2026-09-28T00:00:00Z }},
]{CONTRACT}"""


def traffic(watch, start=T0, count=200, tenant="acme", **sizes):
    watch.send(
        [span(start + n / 10, {"tailgauge.tenant": tenant}, **sizes) for n in range(count)],
        host_name="gpu-07",
    )


def keep_schedule(watch, now):
    watch.analyse()
    for watch.now in (now, now + 60):
        watch.run("counting", "schedule")


def announced(hook):
    found = [request.json()["data"]["report"] for request in hook.requests]
    return [(one["week"], one["tenant"], one["revision"], one["verdict"]) for one in found]


def test_a_week_is_announced_once_after_its_delay(start, hook):
    text = BRIEF_CONTRACT + webhook(hook.url) + '[reports]\ntenants = "*"'
    traffic(watch := start(text))

    keep_schedule(watch, WEEK_END + 3000)
    assert (announced(hook), watch.report().revision) == ([], None)

    keep_schedule(watch, WEEK_END + 3600)
    keep_schedule(start(text, watch.now), WEEK_END + 9000)
    assert announced(hook) == [(WEEK, "acme", 1, "met"), (WEEK, None, 1, "met")]


def test_weeks_that_ended_in_downtime_are_made_up_and_an_empty_one_is_not_met(start, hook):
    traffic(start(BRIEF_CONTRACT + webhook(hook.url)))

    keep_schedule(start(BRIEF_CONTRACT + webhook(hook.url)), WEEK_END + WEEK_SECONDS + 86400)

    assert announced(hook) == [(WEEK, None, 1, "met"), ("2026-W40", None, 1, "too_little_data")]


def test_late_data_makes_a_revision_and_a_replay_or_new_terms_do_not(start, hook):
    watch, spans = start(BRIEF_CONTRACT + webhook(hook.url)), [span(T0 + n) for n in range(200)]
    watch.send(spans)
    keep_schedule(watch, WEEK_END + 3600)
    first = watch.report()

    watch.send(spans)
    watch.configure(BRIEF_CONTRACT.replace('"1s"', '"9s"') + "replaces_history = true\n" + webhook(hook.url))
    keep_schedule(watch, WEEK_END + 4000)
    assert watch.report() == first

    traffic(watch, T0 + 30, 10, ttft=3.0)
    keep_schedule(watch, WEEK_END + 5000)
    assert announced(hook) == [(WEEK, None, 1, "met"), (WEEK, None, 2, "breached")]
    assert watch.report().revision_note.startswith("Late data added 10 requests")
    assert watch.report(revision=1) == first

    assert watch.compliance.reporter.reissue(WEEK, None, watch.now_us()).revision == 3
    assert watch.report().verdict == "met"


def metered(watch, finished_per_second):
    seconds, labels = range(1, 61), {"deployment": "chat"}
    engine = series("engine", "e", seconds, labels, requests_finished_per_second=finished_per_second)
    watch.ingest.samples(batch(engine, series("gpu", "GPU-1", seconds, labels, power_watts=600)))


@pytest.mark.parametrize(
    ("finished", "verdict", "credit"), [(200, "breached", "due"), (800, "too_little_data", "withheld")]
)
def test_low_coverage_withholds_the_verdict_and_the_credit(start, finished, verdict, credit):
    watch = start(CONTRACT, WEEK_END + 60)
    traffic(watch, ttft=3.0)
    metered(watch, finished / 60)

    report = watch.report()

    assert (report.verdict, report.credits[0].state) == (verdict, credit)
    assert report.deployments[0].coverage.ratio == pytest.approx(200 / finished)


def test_a_deployment_that_loses_every_span_withholds_its_tenants_verdict(start):
    watch = start(CONTRACT + 'tenant = "*"', WEEK_END + 60)
    traffic(watch, T0 - 3 * 86400)
    watch.send([span(T0 + n, {"tailgauge.tenant": "acme"}) for n in range(200)], service_name="code")
    metered(watch, 10)

    fleet, own = watch.report(), watch.report(tenant="acme")

    assert [(one.verdict, one.credits[0].state) for one in (fleet, own)] == [
        ("too_little_data", "withheld")
    ] * 2
    assert "Only some of the requests were recorded for chat (0%)." in fleet.caveats


def test_the_first_page_tells_of_a_stall_and_of_requests_that_were_not_judged(start):
    watch = start(CONTRACT.replace('"1s"', '"9m"') + 'tenant = "*"')
    watch.play([troubled_node(stalled=True, end=600, spec={"tenants": ("acme",)})], 400)
    watch.send([span(T0 + n, fields=FAILED) for n in range(7)], service_name="code")

    report = watch.report(week=WEEK)

    assert (report.verdict, "there was an outage" in report.headline) == ("met", True)
    assert report.caveats[0].startswith("Engine stall for")
    assert "count toward no tenant's objectives or credits: 7 in code." in " ".join(report.caveats)


def test_reading_the_fleets_report_first_costs_no_tenant_its_own(start, hook):
    traffic(watch := start(CONTRACT + webhook(hook.url) + '[reports]\ntenants = "*"'))
    watch.analyse()
    watch.now = WEEK_END + 3600
    watch.report()

    traffic(watch, tenant="late")
    keep_schedule(watch, WEEK_END + 4000)

    assert [one[1:3] for one in announced(hook)] == [("acme", 1), (None, 1), (None, 2), ("late", 1)]


def test_last_weeks_simulated_requests_label_this_weeks_report(start):
    watch = start(FIRST_TOKEN, WEEK_END + 60)
    watch.send([span(T0 - 3 * 86400)], tailgauge_simulated="true")
    traffic(watch)

    assert watch.report().simulated


def test_a_rolling_objectives_credit_is_not_due_for_a_chosen_minute(start):
    watch = start(CONTRACT.replace('"week"', '"30d"'), WEEK_END + 60)
    traffic(watch, ttft=3.0)

    reports = watch.report(), watch.report(span=Range(T0 * SECOND_US, (T0 + 60) * SECOND_US))

    assert [one.credits[0].state for one in reports] == ["due", "provisional"]


def test_a_monthly_credit_is_provisional_in_a_weeks_report(start):
    watch = start(CONTRACT.replace('"week"', '"month"'), T0 + 20 * 86400)
    traffic(watch, ttft=3.0)

    states = [watch.report(**wanted).credits[0].state for wanted in ({"week": WEEK}, {"month": "2026-09"})]

    assert states == ["provisional", "due"]


def test_energy_and_cost_by_hand_and_a_tenant_sees_its_share_without_prices(start):
    watch = start("[costs]\nper_gpu_hour = 3\nper_kwh = 0.5", WEEK_END + 60)
    traffic(watch, count=100, tokens=25)
    traffic(watch, count=100, tokens=75, tenant="globex")
    metered(watch, 200 / 60)

    fleet, own = (watch.report(tenant=tenant).deployments[0].consumption for tenant in (None, "acme"))

    # A minute at 600 W, for 10,000 tokens.
    assert (fleet.energy_kwh, fleet.kwh_per_million_tokens) == pytest.approx((0.01, 1))
    assert (fleet.cost, fleet.cost_per_million_tokens) == pytest.approx((0.055, 5.5))
    assert (own.energy_kwh, own.cost) == (pytest.approx(0.0025), None)


def test_a_tenant_is_told_of_an_incident_but_not_who_caused_it(start):
    watch, node = start(""), troubled_node(gpu_share_lost=0.35, spec={"tenants": ("acme", "globex")})
    watch.play([node], 600)
    watch.now = WEEK_END + 60

    fleet = watch.report()
    own = watch.report(tenant="acme")

    assert [(one.key, one.incidents) for one in fleet.incidents_by_cause] == [("gpu_neighbor", 1)]
    assert own.simulated and [one.cause for one in own.incidents] == ["gpu_neighbor"]
    assert [
        word in report.model_dump_json() for report in (fleet, own) for word in ("embedder", "gpu-07")
    ] == [True, True, False, False]


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ({"tenant": "acne"}, "no request or objective has the tenant 'acne'"),
        ({"week": "2026-W50"}, "has not begun"),
        ({"week": WEEK, "month": "2026-09"}, "only one of those"),
        ({"week": WEEK, "revision": 1}, "has not been issued"),
        ({"span": Range(T0 * SECOND_US, (T0 - 60) * SECOND_US)}, "'to' must be after 'from'"),
    ],
)
def test_a_report_that_cannot_be_says_why(start, wanted, words):
    traffic(watch := start(""))

    with pytest.raises(TailgaugeError, match=words):
        watch.report(**wanted)

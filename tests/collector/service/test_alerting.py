"""From stored spans and samples to the webhooks that they cause."""

from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.compliance import FAILED, FIRST_TOKEN, events, told, webhook
from tests.support.payloads import T0, batch, series, span
from tests.support.scenes import troubled_node


def minutes(watch, count, good=20, bad=0, how=None):
    """Traffic for so many minutes, and then the checks."""
    each = [{}] * good + [how or {"ttft": 3.0}] * bad
    seconds = [
        (watch.now + 60 * minute + n / 10, one) for minute in range(count) for n, one in enumerate(each)
    ]
    watch.send([span(end, **one) for end, one in seconds])
    watch.now += 60 * count
    watch.run("counting", "check of objectives")


def idle(watch, seconds, each=lambda: None):
    for _ in range(seconds // 30):
        watch.now += 30
        each()
        watch.run("counting", "silence")


def test_a_neighbor_is_one_alert_across_a_restart_and_says_all_that_is_needed(start, hook):
    watch, node = start(webhook(hook.url)), troubled_node(gpu_share_lost=0.35)
    for second in (290, 330, 360):
        watch.play([node], second)
    watch = start(webhook(hook.url), watch.now)
    for second in (390, 450, 480, 510, 540):
        watch.play([node], second)

    [(first, fired), (second, resolved)] = told(hook)
    assert (first, second, fired["id"]) == ("alert.firing", "alert.resolved", resolved["id"])
    assert fired["labels"] == {
        "alertname": "neighbor",
        "severity": "critical",
        "simulated": "true",
        "deployment": "chat",
        "node": "gpu-07",
    }
    assert fired["title"].startswith("[simulated] GPU neighbor: embedder")
    assert "× " in fired["observed"] and fired["expected"].startswith("1.00×")
    assert "embedder" in fired["cause"] and "embedder" in fired["next_step"]
    assert any("usually" in line for line in fired["evidence"])
    link = urlsplit(fired["link"])
    assert (link.path, parse_qs(link.query)["id"]) == ("/incident", [str(fired["incidents"][0])])
    assert parse_qs(link.query)["name"] == ["chat"]
    assert resolved["resolution"].startswith("It ended at 14:27:0")


@pytest.mark.parametrize(
    ("trouble", "names"),
    [
        ({"stalled": True}, ["engine_stall"]),
        ({"clock_ratio": 0.6, "clock_event": "thermal"}, ["hardware"]),
        ({"load_factor": 3}, []),
    ],
)
def test_hardware_and_stalls_alert_and_own_load_does_not(start, hook, on_record, trouble, names):
    watch, node = start(webhook(hook.url)), troubled_node(**trouble)
    for second in (290, 360):
        watch.play([node], second)

    assert on_record()
    assert [alert["name"] for _, alert in told(hook)] == names


def test_an_import_of_old_trouble_pages_nobody(start, hook, on_record):
    watch = start(webhook(hook.url), T0 + 7200)
    spans, samples = troubled_node(gpu_share_lost=0.35).advance(T0 + 400)
    watch.ingest.samples(samples)
    watch.ingest.traces(spans)

    watch.analyse()
    watch.run("incidents", "counting", "check of objectives")
    idle(watch, 660)

    assert (len(on_record()), told(hook)) == (1, [])


def test_a_fast_burn_resolves_by_its_short_windows_and_leaves_no_slow_one_behind(start, hook):
    watch = start(FIRST_TOKEN + webhook(hook.url))
    minutes(watch, 60)
    assert told(hook) == []

    minutes(watch, 10, good=0, bad=20)
    [(_, alert)] = told(hook)
    assert (alert["name"], alert["labels"]["objective"]) == ("fast_burn", "first-token")
    assert "200 of 1,200 requests were bad (16.7%)" in alert["observed"]
    assert alert["expected"] == "P99 of TTFT ≤ 1 s: at most 1% bad"

    minutes(watch, 31)
    minutes(watch, 1)
    assert events(hook) == ["firing", "resolved"]


def test_a_few_bad_requests_at_night_page_nobody(start, hook):
    watch = start(FIRST_TOKEN + webhook(hook.url))

    minutes(watch, 4, good=5, bad=1)
    assert told(hook) == []

    minutes(watch, 1, good=5, bad=1)
    assert [alert["name"] for _, alert in told(hook)] == ["fast_burn"]


def test_a_slow_leak_of_errors_warns_and_does_not_page(start, hook):
    watch = start(FIRST_TOKEN + webhook(hook.url))

    minutes(watch, 30, good=24, bad=1, how={"fields": FAILED})

    burn, tail = (alert for _, alert in told(hook))
    assert (burn["name"], burn["severity"]) == ("slow_burn", "warning")
    assert tail["title"] == "tail-ratio for chat is breached by failed requests"


def test_an_outage_that_ends_all_traffic_does_not_resolve_its_burn(start, hook):
    watch = start(FIRST_TOKEN + webhook(hook.url))
    minutes(watch, 5, good=0, bad=20)

    for _ in range(3):
        minutes(watch, 15, good=0)

    assert events(hook) == ["firing"]


def test_a_steady_fault_in_light_traffic_is_one_alert_through_an_edit(start, hook):
    watch = start(FIRST_TOKEN + 'period = "7d"\n' + webhook(hook.url))
    minutes(watch, 10, good=1, bad=1)

    for text in ("min_requests = 50", "contractual = true"):
        watch.configure(f'{FIRST_TOKEN}period = "7d"\n{text}\n{webhook(hook.url)}')
        for good, bad in ((0, 1), (1, 0), (1, 0), (1, 0)):
            minutes(watch, 2, good, bad)

    assert events(hook) == ["firing"]


def test_a_refused_page_is_offered_again_while_it_fires(start, hook):
    watch, hook.status = start(FIRST_TOKEN + webhook(hook.url)), 410
    minutes(watch, 2, good=0, bad=20)
    hook.status = 200

    for _ in range(4):
        minutes(watch, 2, good=0, bad=20)

    assert (len(hook.requests), events(hook)) == (2, ["firing"])


def test_a_tail_breach_is_a_notice(start, hook):
    watch = start(webhook(hook.url))

    minutes(watch, 10, good=19, bad=1, how={"tpot": 0.04})

    [(_, alert)] = told(hook)
    assert (alert["name"], alert["severity"]) == ("tail_ratio", "notice")
    assert "P99 of TPOT was 2.00× its P50" in alert["observed"]


def report_in(watch, finished_per_second=0.0):
    seconds = range(watch.now - T0 - 29, watch.now - T0 + 1)
    engine = series(
        "engine", "e", seconds, {"deployment": "chat"}, requests_finished_per_second=finished_per_second
    )
    watch.ingest.samples(batch(engine))


def test_a_silent_agent_and_deployment_alert_and_resolve_when_they_are_back(start, hook):
    watch = start(webhook(hook.url))

    def speak():
        watch.send([span(watch.now)], host_name="gpu-07")
        report_in(watch)

    idle(watch, 30, speak)
    idle(watch, 120)
    assert told(hook) == []
    idle(watch, 570)
    agent, deployment = (alert for _, alert in told(hook))
    assert (agent["name"], agent["labels"]["node"]) == ("silent_agent", "gpu-07")
    assert (deployment["name"], deployment["cause"]) == (
        "silent_deployment",
        "The agent on gpu-07 is silent too.",
    )

    idle(watch, 60, speak)
    assert events(hook) == ["firing", "firing", "resolved", "resolved"]


@pytest.mark.parametrize(("finished_per_second", "alerts"), [(0.0, 0), (1.0, 1)])
def test_an_idle_engine_is_not_silent_but_one_whose_traces_are_lost_is(
    start, hook, finished_per_second, alerts
):
    watch = start(webhook(hook.url))
    watch.send([span(T0)], host_name="gpu-07")

    idle(watch, 720, lambda: report_in(watch, finished_per_second))

    assert ["traces are being lost" in alert["cause"] for _, alert in told(hook)] == [True] * alerts


def test_the_collectors_own_downtime_is_nobodys_silence(start, hook):
    watch = start(webhook(hook.url))
    idle(watch, 30, lambda: report_in(watch))

    watch = start(webhook(hook.url), T0 + 3600)
    idle(watch, 90)
    assert told(hook) == []

    idle(watch, 90)
    assert events(hook, "silent_agent") == ["firing"]

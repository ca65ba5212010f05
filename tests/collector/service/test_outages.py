"""From failed requests to one incident, one page and a drained replica."""

import io
import json
import zipfile

import pytest

from tests.support.compliance import events, told, webhook
from tests.support.outages import (
    GATEWAY,
    TAP,
    UNREACHABLE,
    engine_span,
    gateway_span,
    seconds,
    tap_span,
    traffic,
)
from tests.support.payloads import T0, at, batch, export, series, span
from tests.support.programs import run
from tests.support.receivers import receiver
from tests.support.scenes import troubled_node

OBJECTIVES = """
objective = [
    { name = "up", kind = "availability", target_percent = 99.9, model = "llama" },
    { name = "first-token", kind = "latency", metric = "ttft", limit = "1s", model = "llama" },
]
"""


def play(
    watch, until, *sources, step=30, checks=("counting", "check of objectives", "analysis", "incidents")
):
    """Sends each source's spans as they end, and runs the checks: by default the objectives' first."""
    while watch.now < T0 + until:
        start_ns, watch.now = watch.now * 10**9, watch.now + step
        for spans, resource in sources:
            due = [span for span in spans if start_ns <= int(span["endTimeUnixNano"]) < watch.now * 10**9]
            watch.ingest.traces(export(due, resource))
        for check in checks:
            watch.analyse() if check == "analysis" else watch.run(check)


def paged(hook):
    return [alert for event, alert in told(hook) if event == "alert.firing"]


def incidents(watch):
    return watch.http.get("/api/v1/summary").raise_for_status().json()["incidents"]


def drained(watch):
    replicas = watch.http.get("/api/v1/replicas/health").raise_for_status().json()["replicas"]
    return {replica["replica"]: replica["drain"] for replica in replicas}


def test_a_dead_engine_behind_the_tap_is_one_incident_and_one_page(pages, hook):
    watch = pages(OBJECTIVES + webhook(hook.url))
    spans = traffic(seconds(0, 420, 219 / 180), 114, 294, **{"tailgauge.tenant": "acme"})

    play(watch, 120, (spans, TAP), step=60)
    # The objectives already burn, and the failures are too new for an incident.
    assert ("fast_burn" in [alert.name for alert in watch.firing()], told(hook)) == (True, [])
    play(watch, 150, (spans, TAP))
    [opened] = incidents(watch)
    assert (drained(watch), opened["end"]) == ({"tap/llama": True}, None)
    play(watch, 420, (spans, TAP), step=90)
    for until in (480, 780, 2280, 2340):  # Until the burns have left their windows too.
        recovered = [tap_span(second) for second in seconds(until - 30, until)]
        play(watch, until, (recovered, TAP), step=T0 + until - watch.now)

    [incident], [page] = incidents(watch), paged(hook)
    assert (incident["id"], incident["cause"], incident["requests"]) == (
        opened["id"],
        "request_failures",
        219,
    )
    assert (incident["http_status"], incident["error"]) == (502, "upstream_unreachable")
    assert (page["name"], page["severity"], page["labels"]["deployment"]) == (
        "request_failures",
        "critical",
        "chat",
    )
    assert "HTTP 502 (upstream_unreachable)" in page["title"] and "engine is running" in page["next_step"]
    assert (events(hook), drained(watch)) == (["firing", "resolved"], {"tap/llama": False})

    chart = watch.page("incident", id=incident["id"])["tracks"][0]
    assert (chart["title"], {0, 100} <= set(chart["lines"][0]["means"])) == ("Failed requests", True)
    [request] = watch.http.get("/api/v1/requests", params={"id": spans[200]["traceId"]}).json()["requests"]
    assert request["summary"].startswith("It failed with HTTP 502 (upstream_unreachable)")
    assert [during["id"] for during in request["incidents"]] == [incident["id"]]
    report = watch.http.get("/api/v1/report", params={"from": at(0), "to": at(600), "tenant": "acme"}).json()
    assert [listed["cause"] for listed in report["incidents"]] == ["request_failures"]


@pytest.mark.long
def test_the_evidence_of_an_outage_gives_the_same_finding(pages, tmp_path):
    watch = pages()
    play(watch, 240, (traffic(seconds(0, 240), 60, 120), TAP), step=120)
    [incident] = incidents(watch)

    bundle = watch.http.get(f"/api/v1/incidents/{incident['id']}/evidence").raise_for_status().content

    page = zipfile.ZipFile(io.BytesIO(bundle)).read("index.html").decode()
    (tmp_path / "bundle.zip").write_bytes(bundle)
    [recomputed] = json.loads(run("tailgauge", "analyze", tmp_path / "bundle.zip", "--json").stdout)[
        "incidents"
    ]
    assert recomputed["summary"] == incident["summary"]
    assert "the bundle gives the same finding: request_failures" in page
    assert "HTTP 502 (upstream_unreachable)" in page and 'alt="Failed requests"' in page


@pytest.mark.long
def test_a_silenced_outage_leaves_the_burns_to_page_with_its_deployment_and_advice(pages, hook):
    watch = pages(OBJECTIVES + webhook(hook.url))
    silence = {"match": {"alertname": "request_failures"}, "end": at(9000)}
    watch.http.post("/api/v1/silences", json=silence).raise_for_status()

    play(
        watch,
        120,
        (traffic(seconds(0, 120), 60, 120), TAP),
        (traffic(seconds(0, 120), 0, 0), TAP | {"tailgauge.deployment": "embed"}),
    )

    burns = [alert for alert in paged(hook) if alert["name"] == "fast_burn"]
    assert {alert["labels"]["objective"] for alert in burns} == {"up", "first-token"}
    for alert in burns:
        assert (alert["labels"]["deployment"], alert["title"][-7:]) == ("chat", "in chat")
        assert "engine is running" in alert["next_step"]


@pytest.mark.long
def test_a_burn_still_reaches_a_destination_that_the_outage_is_not_routed_to(pages, hook):
    with receiver() as owners:
        routes = 'route = [{ to = "hook" }, { to = "owners", match.objective = "up" }]\n'
        watch = pages(routes + OBJECTIVES + webhook(hook.url) + webhook(owners.url, "owners"))

        play(watch, 120, (traffic(seconds(0, 120), 60, 120), TAP))

        names = [[alert["name"] for alert in paged(destination)] for destination in (hook, owners)]
    assert names == [["request_failures"], ["fast_burn"]]


def test_a_burn_with_another_cause_pages_during_an_outage(pages, hook):
    watch = pages(OBJECTIVES + webhook(hook.url))
    slow = [tap_span(second, ttft=3.0) for second in seconds(90, 150)]

    play(
        watch, 150, (traffic(seconds(0, 150), 30, 150), TAP), (slow, TAP | {"tailgauge.deployment": "embed"})
    )

    assert [(alert["name"], alert["labels"].get("objective")) for alert in paged(hook)] == [
        ("request_failures", None),
        ("fast_burn", "first-token"),
    ]
    assert "embed" in paged(hook)[1]["title"]


def test_a_burn_of_clients_mistakes_pages_at_once_and_says_so(pages, hook):
    watch = pages(OBJECTIVES + webhook(hook.url))

    play(watch, 60, (traffic(seconds(0, 60), 30, 60, {"http.response.status_code": 401}), TAP), step=60)

    assert (incidents(watch), drained(watch)) == ([], {"tap/llama": False})
    assert [alert["next_step"][:25] for alert in paged(hook)] == ["Most failed with HTTP 401"] * 2


@pytest.mark.long
def test_a_burst_too_short_for_an_incident_pages_by_its_burn_after_a_wait(pages, hook):
    watch = pages(OBJECTIVES + webhook(hook.url))

    play(watch, 120, (traffic(seconds(0, 120), 50, 57), TAP))

    assert incidents(watch) == []
    assert [alert["name"] for alert in paged(hook) if alert["severity"] == "critical"] == ["fast_burn"] * 2
    assert paged(hook)[0]["next_step"].startswith("Most failed with HTTP 502 (upstream_unreachable). Check")


@pytest.mark.long
def test_an_outage_whose_clients_gave_up_keeps_its_one_alert_firing(pages, hook):
    watch = pages(OBJECTIVES + webhook(hook.url))
    checks = ("analysis", "incidents", "counting", "check of objectives", "silence")

    play(watch, 780, (traffic(seconds(0, 90), 30, 90), TAP), step=60, checks=checks)

    assert {"request_failures", "silent_deployment"} <= {alert.name for alert in watch.firing()}
    assert events(hook) == ["firing"]


@pytest.mark.long
def test_the_only_engine_is_drained_when_just_the_tap_and_a_gateway_know(pages, hook):
    watch, times = pages(OBJECTIVES + webhook(hook.url)), seconds(0, 150)
    sources = [
        (traffic(times, 60, 150, make=gateway_span), GATEWAY),
        (traffic(times, 60, 150), TAP),
        ([engine_span(second) for second in times[:60]], {"host.name": "gpu-07"}),
    ]

    play(watch, 90, sources[0], sources[2])  # The tap's spans come late.
    watch.ingest.traces(export(sources[1][0][:90], TAP))
    play(watch, 150, *sources)

    assert [(incident["replica"], incident["requests"]) for incident in incidents(watch)] == [
        ("tap/llama", 90)
    ]
    assert (drained(watch), len(paged(hook))) == ({"gpu-07": True, "tap/llama": True}, 1)


def test_of_two_engines_only_the_dead_one_is_drained_and_stays_so(pages):
    watch = pages()
    sources = [
        (traffic(seconds(0, 210, 2), 60, 120, every=2), TAP),
        ([engine_span(second) for second in seconds(0, 60)], {"host.name": "gpu-07"}),
        ([engine_span(second) for second in seconds(0, 210)], {"host.name": "gpu-08"}),
    ]

    play(watch, 120, *sources, step=60, checks=["analysis"])
    assert drained(watch) == {"gpu-07": True, "gpu-08": False, "tap/llama": False}

    play(watch, 210, *sources, step=90, checks=["analysis"])  # The router has taken it out.
    assert drained(watch) == {"gpu-07": True, "gpu-08": False}


@pytest.mark.long
def test_engines_that_fail_some_requests_are_one_page_and_at_most_half_are_drained(pages, hook):
    watch = pages(webhook(hook.url))
    sources = [
        (traffic(seconds(0, 120), 30, 120, {}, every=3, make=engine_span), {"host.name": node})
        for node in ("gpu-07", "gpu-08")
    ]

    play(watch, 120, *sources, step=60)

    assert sorted(incident["node"] for incident in incidents(watch)) == ["gpu-07", "gpu-08"]
    assert (sorted(drained(watch).values()), len(paged(hook))) == ([False, True], 1)


@pytest.mark.long
def test_a_request_every_two_minutes_is_enough_for_one_incident(pages, hook):
    watch = pages(webhook(hook.url))

    play(watch, 960, (traffic(seconds(110, 960, 1 / 120), 0, 960), TAP), step=120)

    assert [(incident["requests"], incident["end"]) for incident in incidents(watch)] == [(7, None)]
    assert (drained(watch), events(hook)) == ({"tap/llama": True}, ["firing"])


@pytest.mark.long
def test_a_sender_whose_clock_is_ahead_alerts_without_an_agent(pages, hook):
    watch = pages(OBJECTIVES + webhook(hook.url))
    watch.ingest.traces(export([tap_span(second, ttft=3.0) for second in seconds(540, 600)], TAP))
    watch.ingest.traces(export(traffic(seconds(540, 600), 540, 600), TAP | {"tailgauge.deployment": "embed"}))

    play(watch, 30, checks=("analysis", "incidents", "counting", "check of objectives"))

    assert [alert["name"] for alert in paged(hook)] == ["request_failures", "fast_burn"]
    assert drained(watch)["tap/llama"]


@pytest.mark.long
def test_a_burn_that_paged_before_the_incident_opened_is_the_one_page(pages, hook):
    watch = pages('objective = [{ name = "up", kind = "availability" }]\n' + webhook(hook.url))
    source = (traffic(seconds(0, 300), 0, 300, every=10), TAP)

    play(watch, 300, source, step=60)

    assert [incident["cause"] for incident in incidents(watch)] == ["request_failures"]
    assert [alert["name"] for alert in paged(hook) if alert["severity"] == "critical"] == ["fast_burn"]
    assert "HTTP 502 (upstream_unreachable)" in paged(hook)[0]["next_step"]


@pytest.mark.long
def test_a_stall_whose_requests_time_out_is_one_page_and_drains_the_only_replica(pages, hook):
    watch, node = pages(OBJECTIVES + webhook(hook.url)), troubled_node(stalled=True)
    timeouts = (traffic(seconds(330, 390), 330, 390, {"http.response.status_code": 504}), TAP)

    for second in (290, 330, 360, 390):
        play(watch, second, timeouts, step=T0 + second - watch.now, checks=())
        watch.play([node], second)
        watch.run("counting", "check of objectives")

    assert {"engine_stall", "request_failures", "fast_burn"} <= {alert.name for alert in watch.firing()}
    assert [alert["name"] for alert in paged(hook) if alert["severity"] == "critical"] == ["engine_stall"]
    assert set(drained(watch).values()) == {True}


@pytest.mark.long
def test_an_outage_of_an_hour_stays_one_incident_and_counts_every_failure(pages, hook):
    watch = pages(OBJECTIVES + webhook(hook.url))

    play(watch, 4250, (traffic(seconds(0, 4250, 0.5), 120, 3720), TAP), step=170)

    [incident] = incidents(watch)
    assert (incident["start"], incident["end"], incident["requests"]) == (at(120), at(3719), 1800)
    assert events(hook) == ["firing", "resolved"]


@pytest.mark.long
def test_an_old_stall_of_one_replica_does_not_hold_back_the_page_for_a_new_outage(pages, hook):
    watch = pages(OBJECTIVES + webhook(hook.url))
    labels = {"deployment": "chat"}
    watch.send([span(T0 - number) for number in range(1, 60)], host_name="gpu-07")
    tap = (traffic(seconds(1140, 1260), 1200, 1260), TAP)

    for second in range(0, 1260, 90):
        times = range(second + 1, second + 91)
        stalled = series("engine", "7:1", times, labels, requests_running=1, output_tokens_per_second=0)
        watch.ingest.samples(batch(stalled))
        play(watch, second + 90, tap, step=90, checks=("analysis", "incidents"))

    assert {alert.name for alert in watch.firing()} == {"engine_stall", "request_failures"}
    assert [alert["name"] for alert in paged(hook)] == ["engine_stall", "request_failures"]


@pytest.mark.parametrize("replicas", [2, pytest.param(12, marks=pytest.mark.long)])
def test_a_model_that_fails_at_the_gateway_drains_no_engine_that_waits_its_turn(pages, replicas):
    watch, times = pages(), seconds(0, 120, replicas / 60)
    retired = traffic(seconds(60, 120), 60, 120, make=gateway_span, **{"gen_ai.request.model": "retired"})
    engines = [
        ([engine_span(second) for second in times[number::replicas]], {"host.name": f"gpu-{number}"})
        for number in range(replicas)
    ]

    play(watch, 120, (retired, GATEWAY), *engines, step=120, checks=["analysis"])

    assert [replica for replica, drain in drained(watch).items() if drain] == ["genai/retired"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("trouble", "step", "pages_for"),
    [
        pytest.param({"ttft": 3.0}, 30, ["fast_burn"], id="slow"),
        pytest.param({"failure": UNREACHABLE}, 30, ["request_failures"], id="dead"),
        pytest.param({"ttft": 3.0}, 1, [], id="imported"),
    ],
)
def test_a_sender_whose_clock_is_behind_alerts_without_an_agent(pages, hook, trouble, step, pages_for):
    # With a short period, every window of a fast burn is shorter than the clock's lag.
    watch = pages(OBJECTIVES.replace('"llama"', '"llama", period = "7d"') + webhook(hook.url), now=T0 - 3600)
    watch.now = T0 + 600

    for second in range(0, 120, 30):
        watch.now += step
        watch.ingest.traces(export([tap_span(end, **trouble) for end in seconds(second, second + 30)], TAP))
        watch.run("silence")
        watch.analyse()
        watch.run("incidents", "counting", "check of objectives")

    assert [alert["name"] for alert in paged(hook) if alert["severity"] == "critical"] == pages_for
    assert drained(watch) == {"tap/llama": "failure" in trouble}

"""Silences that could hold back nothing are refused, and the others show what they cover."""

import pytest

from tests.support.compliance import told, webhook
from tests.support.outages import TAP, seconds, traffic
from tests.support.payloads import T0, at, batch, export, series, span

CONFIG = """
objective = [
    { name = "first-token", kind = "latency", metric = "ttft", limit = "1s", tenant = "acme" },
    { name = "up", kind = "availability" },
]
"""


def start_fleet(pages, config=CONFIG, ttft=0.2):
    """chat and embed share gpu-07, and rerank has gpu-08."""
    watch = pages(config)
    names = {"tailgauge.tenant": "acme", "gen_ai.response.model": "llama"}
    for deployment, node in (("chat", "gpu-07"), ("embed", "gpu-07"), ("rerank", "gpu-08")):
        spans = [span(T0 - number, names, ttft=0.2 if node == "gpu-08" else ttft) for number in range(1, 31)]
        watch.send(spans, service_name=deployment, host_name=node)
    watch.ingest.samples(batch(series("host", "host", [0], cpu_busy_ratio=0.1)))
    return watch


def silence(watch, match, **more):
    return watch.http.post("/api/v1/silences", json={"match": match, "end": at(9000)} | more)


def preview(watch, *pairs):
    return watch.http.get("/api/v1/silences/preview", params=dict(pair.split("=") for pair in pairs))


def test_a_silence_that_can_match_nothing_is_refused_with_the_cause(pages):
    watch = start_fleet(pages)
    refusals = {
        "deployment=caht": "there is no deployment 'caht'; did you mean 'chat'?",
        "node=gpu07": "did you mean 'gpu-07'?",
        "tenant=Acme": "did you mean 'acme'?",
        "model=lama": "there is no model 'lama'; did you mean 'llama'?",
        "objective=first_token": "did you mean 'first-token'?",
        "alertname=fastburn": "did you mean 'fast_burn'?",
        "severity=page": "these are: critical, notice, warning",
        "alertname=other_incident": "other_incident alerts are turned off",
        "alertname=weekly_report": "weekly_report is not an alert",
        "alertname=neighbor severity=warning": "neighbor alerts have the severity critical",
        "alertname=fast_burn node=gpu-07": "fast_burn alerts have no label node",
        "alertname=neighbor tenant=acme": "neighbor alerts have no label tenant",
        "objective=first-token node=gpu-07": "none of this config's alerts has these labels together",
        "objective=up tenant=acme": "up judges all tenants together",
        "model=llama": "judges all models together",
        "alertname=fast_burn objective=tail-ratio": "is judged by tail_ratio alerts",
        "deployment=rerank node=gpu-07": "rerank has not run on gpu-07; it has run on gpu-08",
        "deployment=chat simulated=true": "the data of chat is not simulated",
        "alertname=silent_agent deployment=chat": "is also about embed, so it would still be sent",
    }

    for pairs, cause in refusals.items():
        reply = silence(watch, dict(pair.split("=") for pair in pairs.split()))
        assert (pairs, reply.status_code) == (pairs, 400)
        assert cause in reply.json()["error"]
        assert preview(watch, *pairs.split()).json() == reply.json()
    assert watch.http.get("/api/v1/alerts").json()["silences"] == []


def test_planned_work_can_be_silenced_before_any_alert_or_data(pages):
    watch = start_fleet(pages)
    matches = [
        {"deployment": "chat"},
        {"node": "gpu-08"},
        {"tenant": "acme"},
        {"alertname": "fast_burn", "deployment": "chat"},
        {"alertname": "silent_agent", "deployment": "rerank"},
        {"severity": "notice", "objective": "tail-ratio"},
    ]

    assert [silence(watch, match).status_code for match in matches] == [200] * len(matches)
    assert "--allow-unknown" in silence(watch, {"deployment": "vision"}).json()["error"]
    assert silence(watch, {"deployment": "vision"}, allow_unknown=True).status_code == 200
    assert silence(watch, {"objective": "vision"}, allow_unknown=True).status_code == 400


def test_the_preview_shows_what_is_covered_and_saves_nothing(pages, hook):
    watch = start_fleet(pages, CONFIG + webhook(hook.url), ttft=3.0)
    silence(watch, {"deployment": "chat"}).raise_for_status()
    watch.run("counting", "check of objectives")
    [(_, alert)] = told(hook)
    assert alert["title"].endswith("in chat, embed")

    def coverage(*pairs):
        reply = preview(watch, *pairs).raise_for_status().json()
        return [key for key in ("covered", "partly_covered", "uncovered") if reply[key]]

    assert coverage("deployment=chat") == ["partly_covered"]
    assert coverage("deployment=embed") == ["covered"]  # Together with the silence for chat.
    assert coverage("node=gpu-07") == ["uncovered"]
    assert preview(watch, "objective=first-token").json()["alert_names"] == ["fast_burn", "slow_burn"]
    assert len(watch.http.get("/api/v1/alerts").json()["silences"]) == 1


def test_a_silence_for_a_deployment_holds_the_fleet_wide_burn_that_it_alone_causes(pages, hook):
    watch = start_fleet(pages, CONFIG + webhook(hook.url))
    silence(watch, {"deployment": "chat"}).raise_for_status()

    watch.send(
        [span(T0 - number, {"tailgauge.tenant": "acme"}, ttft=3.0) for number in range(1, 31)],
        host_name="gpu-07",
    )
    watch.run("counting", "check of objectives")

    assert ([alert.silenced_by for alert in watch.firing()], told(hook)) == (["silence 1"], [])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('route = [{ to = "hook", match.deployment = "caht" }]', "Route 1 may be misspelt"),
        (
            'route = [{ to = "hook", match = { node = "gpu-07", objective = "first-token" } }]',
            "can match no alert",
        ),
        (
            'maintenance = [{ reason = "Driver", deployment = "chatt", weekdays = ["mon"],'
            ' start = "02:00", end = "03:00" }]',
            "“Driver” may be misspelt: there is no deployment 'chatt'; did you mean 'chat'?",
        ),
    ],
)
def test_a_route_or_a_window_that_matches_nothing_is_among_the_problems(pages, hook, text, problem):
    watch = start_fleet(pages, f"{text}\n{CONFIG}{webhook(hook.url)}")

    [line] = watch.http.get("/api/v1/alerts").json()["problems"]

    assert problem in line


def test_a_deployment_behind_a_tap_can_be_silenced_on_the_node_whose_agent_sees_it(pages, hook):
    watch = pages(webhook(hook.url), now=T0 + 60)
    watch.ingest.traces(export(traffic(seconds(0, 60), 30, 60), TAP))
    watch.ingest.samples(batch(series("process", "7:1", range(60), {"deployment": "chat"}, cpu_cores=1)))

    silence(watch, {"deployment": "chat", "node": "gpu-07"}).raise_for_status()

    watch.analyse()
    watch.run("incidents")
    assert ([alert.silenced_by for alert in watch.firing()], told(hook)) == (["silence 1"], [])


@pytest.mark.parametrize(("nodes", "held_by"), [(["gpu-07"], "silence 1"), (["gpu-07", "gpu-08"], None)])
def test_a_silence_for_a_deployments_only_node_holds_the_outage_that_the_tap_sees(pages, nodes, held_by):
    watch = pages(now=T0 + 60)
    for node in nodes:
        watch.send([span(T0 + second) for second in range(30)], host_name=node)
    silence(watch, {"node": "gpu-07"}).raise_for_status()

    watch.ingest.traces(export(traffic(seconds(0, 60), 30, 60), TAP))
    watch.analyse()
    watch.run("incidents")

    assert [(alert.name, alert.silenced_by) for alert in watch.firing()] == [("request_failures", held_by)]

"""Covers the alerts of a deployment that has only its engine's metrics, for some or all of the time."""

import pytest

from tailgauge.model.times import SECOND_US
from tailgauge.simulator.spec import ScrapeSpec
from tailgauge.store.prometheus.sources import SourceProgress, claim_source
from tailgauge_agent.shared.protocol import ORIGIN_LABEL, PROMETHEUS_ORIGIN
from tests.support.counted_requests import CountedEngine
from tests.support.payloads import T0, batch, read_batches, series
from tests.support.scenes import make_faulty_node
from tests.support.service.harness import (
    FIRST_TOKEN_SLO,
    format_webhook_config,
    list_alert_events,
    list_notified_alerts,
)

FROM_PROMETHEUS = {ORIGIN_LABEL: PROMETHEUS_ORIGIN}


def format_config(hook, limit="250ms"):
    """Returns a config with an objective on TTFT, which is 200 ms for every request of a `CountedEngine`."""
    objective = FIRST_TOKEN_SLO.replace('"1s"', f'"{limit}"') + 'period = "7d"\n'
    return 'alerts.deployment_silent_after = "3m"\n' + objective + format_webhook_config(hook.url)


def follow(harness, samples):
    """Stores samples as the follower of a Prometheus does."""
    harness.ingest.accept_samples(samples)
    harness.ingest.last_seen.record_samples(read_batches(samples).build_series(), harness.now_us(), True)


def check(harness, second):
    harness.now = T0 + second
    harness.run("counting", "silence", "check of objectives")


def wait(harness, until_second, send=lambda second: None):
    for second in range(harness.now - T0 + 60, until_second + 1, 60):
        harness.now = T0 + second
        send(second)
        harness.run("counting", "silence")


def test_a_burn_fires_only_on_requests_that_are_surely_bad(start, hook):
    inside_bucket = FIRST_TOKEN_SLO.replace("first-token", "inside-bucket").replace('"1s"', '"150ms"')
    harness = start(format_config(hook, "100ms") + inside_bucket, T0 + 300)
    harness.ingest.accept_samples(CountedEngine(seconds=300).make_samples())

    check(harness, 301)

    [(_, alert)] = list_notified_alerts(hook)
    assert alert["title"] == "first-token for chat burns its budget 100.0× too fast"
    assert "600 of 600 requests were bad" in alert["observed"]
    assert alert["evidence"] == ["Measured from the engine's metrics. Coverage: 100%"]


@pytest.mark.long
def test_alerts_reach_back_by_the_followers_delay(start, hook):
    harness = start(format_config(hook, "100ms"), T0 + 1020)
    engine = CountedEngine(seconds=300, scrape_seconds=30, last_gap_seconds=0.06, labels=FROM_PROMETHEUS)
    follow(harness, engine.make_samples())

    check(harness, 1020)

    alerts = {alert["name"]: alert for _, alert in list_notified_alerts(hook)}
    assert set(alerts) == {"fast_burn", "tail_ratio"}
    assert alerts["tail_ratio"]["title"] == "tail-ratio for chat is 2.00 to 7.50×"


def test_a_burn_does_not_resolve_while_prometheus_cannot_be_read(start, hook):
    harness = start(format_config(hook, "100ms") + '[[prometheus]]\nurl = "http://127.0.0.1:1"\n', T0 + 360)
    follow(harness, CountedEngine(seconds=300, scrape_seconds=30, labels=FROM_PROMETHEUS).make_samples())
    [server] = harness.background_jobs.config.current.prometheus_servers
    times_us = [(T0 + second) * SECOND_US for second in (0, 300, 360)]
    with harness.database.transaction() as connection:
        progress = SourceProgress(server.name, server.digest, 60_000, *times_us, error="cannot reach it")
        claim_source(connection, progress, harness.now_us(), harness.now_us())

    for second in (360, 1200, 7200, 9000, 30_000, 32_000):
        check(harness, second)

    assert list_alert_events(hook, "fast_burn") == ["firing"]


def test_an_import_up_to_now_pages_nobody(start, hook):
    harness = start(format_config(hook, "100ms"), T0 + 300)
    engine = CountedEngine(seconds=300, scrape_seconds=30, last_gap_seconds=0.06, labels=FROM_PROMETHEUS)
    harness.ingest.accept_samples(engine.make_samples())

    check(harness, 300)
    wait(harness, 600)

    assert harness.get_slo_statuses("first-token")[0].verdict == "breached"
    assert list_notified_alerts(hook) == []


@pytest.mark.long
def test_a_deployment_without_spans_alerts_only_when_its_metrics_stop(start, hook):
    harness = start(format_config(hook))
    engine = CountedEngine(seconds=900, scrape_seconds=30, labels=FROM_PROMETHEUS)

    def scrape(second):
        follow(harness, engine.make_samples(second - 60, second))

    def fail_to_scrape(second):
        labels = {"deployment": "chat", "replica": "gpu-07"} | FROM_PROMETHEUS
        follow(harness, batch(series("engine", "1:1", [second], labels, engine_up=0)))

    wait(harness, 300, scrape)
    assert list_notified_alerts(hook) == []

    wait(harness, 540, fail_to_scrape)
    [(_, alert)] = list_notified_alerts(hook)
    assert alert["name"] == "silent_deployment"
    assert alert["title"].startswith("The metrics of chat have stopped")

    wait(harness, 660, scrape)
    assert list_alert_events(hook) == ["firing", "resolved"]


@pytest.mark.long
def test_spans_that_stop_are_noticed_and_so_are_metrics_that_stop_later(start, hook):
    harness = start(format_config(hook))
    engine = CountedEngine()

    def send(second):
        harness.ingest.accept_samples(engine.make_samples(second - 60, second))
        if second <= 120:
            harness.ingest.accept_traces(engine.make_spans(second - 60, second))

    wait(harness, 420, send)
    [status] = harness.get_slo_statuses("first-token")
    wait(harness, 660)

    assert (status.verdict, status.traced_requests, status.untraced_requests) == ("met", 240, 600)
    assert [
        alert["title"].partition(",")[0] for _, alert in list_notified_alerts(hook, "silent_deployment")
    ] == [
        "chat sends no spans",
        "The metrics of chat have stopped",
    ]


@pytest.mark.long
@pytest.mark.parametrize("is_followed", [False, True])
def test_an_incident_in_a_prometheus_alerts_only_if_that_is_followed(start, hook, on_record, is_followed):
    harness = start(format_webhook_config(hook.url) + '[alerts.severity]\nother_incident = "warning"\n')
    node = make_faulty_node(start=900, end=1200, unseen_slowdown=2, spec={"prometheus": ScrapeSpec(15)})
    for second in (1200, 1500, 1560):
        harness.now = T0 + second + 60
        _, samples = node.advance(T0 + second)
        if is_followed:
            follow(harness, samples)
        else:
            harness.ingest.accept_samples(samples)
        harness.analyze()
        harness.run("silence", "incidents")

    assert on_record()
    resolutions = [alert["resolution"] for event, alert in list_notified_alerts(hook) if "resolved" in event]
    assert list_alert_events(hook) == (["firing", "resolved"] if is_followed else [])
    assert not any("not confirmed" in resolution for resolution in resolutions)


@pytest.mark.long
def test_failures_that_the_engine_counts_page_once(start, hook):
    harness = start(format_config(hook), T0 + 300)
    harness.ingest.accept_samples(CountedEngine(seconds=300, failing_ratio=0.5).make_samples())
    harness.analyze()
    harness.run("incidents")

    check(harness, 301)

    assert [alert["name"] for _, alert in list_notified_alerts(hook)] == ["request_failures"]
    assert "fast_burn" in [alert.name for alert in harness.firing()]


def test_the_time_that_a_follower_has_not_read_is_not_compliance(start, hook):
    harness = start(format_config(hook), T0 + 600)
    follow(harness, CountedEngine(scrape_seconds=30, labels=FROM_PROMETHEUS).make_samples())
    [current] = harness.get_slo_statuses("first-token")

    harness.now += 7200
    [behind] = harness.get_slo_statuses("first-token")

    assert (current.verdict, behind.verdict) == ("met", "too_little_data")
    assert "unmonitored for 2 h" in behind.reason

"""Tests following and importing a real Prometheus, in which a CPU neighbor slows the one replica."""

import numpy as np
import pytest

from tailgauge.cli.files import importer
from tailgauge.cli.prometheus.source import PrometheusRequest
from tailgauge.model.prometheus import PrometheusSource
from tailgauge.model.telemetry.samples import merge_series
from tailgauge.model.times import SECOND_US, TimeRange
from tailgauge.readers.input_file import FileOptions
from tailgauge.service.diagnosis.replica_status import load_health
from tailgauge.service.prometheus.client import PrometheusClient
from tailgauge.service.prometheus.history import HistoryReader
from tailgauge.service.prometheus.status import load_source_statuses
from tailgauge.store.telemetry.samples import load_samples
from tailgauge_agent.shared.errors import TailgaugeError, UnavailableError
from tests.support.cluster import CPU_NEIGHBOR_POD, EVENTS, START_SECONDS, Cluster
from tests.support.prometheus import format_reply, running_prometheus
from tests.support.scenes import get_incident_seconds
from tests.support.scraped_engines import clip
from tests.support.service.harness import format_webhook_config, list_alert_events, list_notified_alerts

pytestmark = pytest.mark.long

DELAY_SECONDS = 60


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    cluster = Cluster(replicas=1, seconds=2700, events=EVENTS[:1])
    with running_prometheus(tmp_path_factory.mktemp("prometheus"), cluster.build_series()) as url:
        yield url


@pytest.fixture
def config(prometheus, hook):
    return f'{format_webhook_config(hook.url)}[[prometheus]]\nurl = "{prometheus}"\n'


def follow(harness, second):
    """Moves the clock to a second after the cluster's start, and reads whatever is due."""
    harness.now = START_SECONDS + second
    [server] = harness.background_jobs.config.current.prometheus_servers
    while not harness.background_jobs.follower.read_once(server):
        pass


def get_status(harness):
    with harness.database.snapshot() as connection:
        [status] = load_source_statuses(connection, harness.background_jobs.config.current, harness.now_us())
    return status


def to_range(last_second):
    return TimeRange((START_SECONDS - 60) * SECOND_US, (START_SECONDS + last_second) * SECOND_US)


def assert_stored_as_read_at_once(database, url, last_second):
    """Asserts that the database has exactly the samples that one reading of the whole time gives."""
    with PrometheusClient(PrometheusSource(url)) as client:
        pages = HistoryReader(client).read(to_range(last_second))
        expected = merge_series(series for page in pages for series in page.series)
    with database.snapshot() as connection:
        stored = {series.key: series.samples for series in load_samples(connection, "gpu-00", to_range(9999))}

    assert stored.keys() == {series.key for series in expected}
    for series in expected:
        samples = stored[series.key]
        assert samples.time_unix_ms.tolist() == series.samples.time_unix_ms.tolist(), series.key
        assert samples.interval_ms.tolist() == series.samples.interval_ms.tolist(), series.key
        for metric, values in series.samples.values.items():
            stored_values = samples.values.get(metric, np.full(len(values), np.nan))
            # The disks are read once a minute, and at the end of each reading.
            is_compared = ~np.isnan(values) if metric.startswith("disk_") else slice(None)
            np.testing.assert_allclose(
                stored_values[is_compared], values[is_compared], rtol=0.011, err_msg=f"{series.key} {metric}"
            )


def test_a_followed_neighbor_is_one_incident_with_one_page(start, config, hook, on_record, sql):
    harness = start(config, START_SECONDS)
    states = {}
    incident_ids = set()

    for second in (1800, 1980, 2340, 2460, 2640, 2700):
        follow(harness, second)
        harness.analyze()
        harness.run("silence", "incidents")
        [health] = load_health(harness.database, None, None, harness.now_us() + 29 * SECOND_US).replicas
        states[second] = health.state
        incident_ids.update(sql("SELECT id FROM incidents"))

    [incident] = on_record()
    assert (incident.cause, incident.culprit.pod) == ("cpu_neighbor", CPU_NEIGHBOR_POD)
    assert get_incident_seconds(incident, START_SECONDS) == pytest.approx((1800, 2280), abs=30)
    assert len(incident_ids) == 1
    assert {states[second] for second in (1800, 2640, 2700)} == {"healthy"}
    assert {states[second] for second in (1980, 2340)} == {"degraded"}
    assert list_alert_events(hook) == ["firing", "resolved"]


def test_restarts_crashes_and_a_second_collector_leave_no_gap_and_no_repeat(
    start, config, prometheus, database, monkeypatch
):
    first = start(config)
    follow(first, 400)
    crashing = start(config)
    accept_samples = crashing.ingest.accept_samples

    def store_and_die(*arguments, **options):
        accept_samples(*arguments, **options)
        raise SystemExit

    monkeypatch.setattr(crashing.ingest, "accept_samples", store_and_die)
    with pytest.raises(SystemExit):
        follow(crashing, 647)

    follow(first, 650)
    assert get_status(first).read_until.timestamp() == START_SECONDS + 400 - DELAY_SECONDS, "not its turn"
    follow(first, 700)
    follow(start(config), 1111)

    assert_stored_as_read_at_once(database, prometheus, 1111 - DELAY_SECONDS)
    status = get_status(first)
    assert (status.state, status.engines, status.error) == ("following", 1, None)


@pytest.mark.parametrize(
    "is_late",
    [lambda series: True, lambda series: "token" in series.name],
    ids=["whole scrapes", "parts of scrapes"],
)
def test_samples_that_reach_prometheus_late_are_read_after_all(
    start, config, prometheus, database, monkeypatch, is_late
):
    harness = start(config)
    send = PrometheusClient._send

    def send_without_late_samples(*arguments):
        arrived_until_ms = (START_SECONDS + 500) * 1000
        clipped = [
            series.clip_to(0, arrived_until_ms) if is_late(series) else series for series in send(*arguments)
        ]
        return [series for series in clipped if len(series.values)]

    with monkeypatch.context() as patch:
        patch.setattr(PrometheusClient, "_send", send_without_late_samples)
        follow(harness, 600)
        follow(harness, 930)
    follow(harness, 970)

    assert_stored_as_read_at_once(database, prometheus, 970 - DELAY_SECONDS)


def test_a_prometheus_that_is_down_raises_an_alert_and_is_caught_up_with(
    pages, config, prometheus, hook, database, monkeypatch
):
    harness = pages(config)
    follow(harness, 300)

    def refuse(*_):
        raise UnavailableError("cannot reach Prometheus")

    with monkeypatch.context() as patch:
        patch.setattr(PrometheusClient, "_send", refuse)
        for second, events in ((330, []), (460, ["firing"])):
            follow(harness, second)
            harness.run("silence")
            assert list_alert_events(hook) == events
        [source] = harness.http.get("/api/v1/prometheus").json()["sources"]
        harness.run("traffic")
        assert (
            harness.metrics.registry.get_sample_value("tailgauge_prometheus_up", {"source": "prometheus"})
            == 0
        )
    for second in (600, 640):
        follow(harness, second)
        harness.run("silence")

    assert (source["state"], source["error"]) == ("failing", "cannot reach Prometheus")
    assert source["read_until"] == "2026-09-21T15:04:00Z"
    assert list_alert_events(hook) == ["firing", "resolved"]
    _, alert = list_notified_alerts(hook, "prometheus_error")[0]
    assert alert["observed"] == "Cannot reach Prometheus"
    assert_stored_as_read_at_once(database, prometheus, 640 - DELAY_SECONDS)


def test_a_selector_that_finds_no_engine_fails_until_a_reload_mends_it(start, config, prometheus, database):
    harness = start(config + "selector = 'namespace=\"lmm\"'\n")
    follow(harness, 300)
    status = get_status(harness)
    assert status.state == "failing"
    assert 'no current series of vLLM, SGLang or TensorRT-LLM with namespace="lmm"' in status.error

    harness.configure(config + "selector = 'namespace=\"llm\"'\n")
    assert get_status(harness).state == "starting"
    follow(harness, 301)

    assert get_status(harness).state == "following"
    assert_stored_as_read_at_once(database, prometheus, 301 - DELAY_SECONDS)


def run_import(harness, url, last_second):
    request = PrometheusRequest(PrometheusSource(url), to_range(last_second))
    importer.run_import([], FileOptions(), str(harness.http.base_url), request)


@pytest.fixture
def without_waiting(monkeypatch):
    monkeypatch.setattr(importer, "_ANALYSIS_WAIT_SECONDS", 0)


@pytest.mark.usefixtures("without_waiting")
def test_an_import_pages_nobody_and_a_second_one_changes_nothing(
    pages, prometheus, hook, on_record, sql, capsys
):
    harness = pages(format_webhook_config(hook.url), START_SECONDS + 2200)

    run_import(harness, prometheus, 2190)
    harness.analyze()
    harness.run("counting", "silence", "incidents", "objectives")
    chunks = sql("SELECT * FROM sample_chunks ORDER BY 1, 2, 3")
    run_import(harness, prometheus, 2190)

    assert [incident.culprit.pod for incident in on_record()] == [CPU_NEIGHBOR_POD]
    assert list_alert_events(hook) == []
    assert sql("SELECT * FROM sample_chunks ORDER BY 1, 2, 3") == chunks
    assert sql("SELECT count(*) FROM analysis_queue") == [(0,)]
    assert f"{prometheus}: " in capsys.readouterr().out


@pytest.mark.usefixtures("without_waiting")
def test_saved_replies_are_imported_together(pages, database, tmp_path, capsys):
    harness = pages("", START_SECONDS + 700)
    all_series = Cluster(replicas=1, seconds=600, events=()).build_series()
    engine = [series for series in all_series if series.name.startswith("vllm:")]
    middle_ms = (START_SECONDS + 300) * 1000
    parts = {
        "exporters": [series for series in all_series if series not in engine],
        "first": clip(engine, 0, middle_ms),
        "second": clip(engine, middle_ms, 2**50),
    }
    for name, part in parts.items():
        (tmp_path / name).write_bytes(format_reply(part))

    importer.run_import([tmp_path / name for name in parts], FileOptions(), str(harness.http.base_url))

    with database.snapshot() as connection:
        stored = {series.key.scope: series for series in load_samples(connection, "gpu-00", to_range(700))}
    assert stored.keys() == {"engine", "latency", "gpu", "host", "process"}
    assert len(stored["engine"].samples) == 39
    assert "kube-state-metrics to 1 of 1 replica" in capsys.readouterr().out


@pytest.mark.usefixtures("without_waiting")
def test_an_interrupted_import_says_how_far_it_got_and_can_be_repeated(
    pages, prometheus, database, monkeypatch
):
    harness = pages("", START_SECONDS + 2700)
    query = PrometheusClient.query

    def give_up_midway(client, promql, time_ms):
        if time_ms > (START_SECONDS + 2000) * 1000:
            raise UnavailableError("Prometheus gave up")
        return query(client, promql, time_ms)

    with monkeypatch.context() as patch:
        patch.setattr(PrometheusClient, "query", give_up_midway)
        with pytest.raises(
            TailgaugeError, match="gave up; everything up to 2026-09-21T15:25:00Z is imported"
        ):
            run_import(harness, prometheus, 2600)
    assert_stored_as_read_at_once(database, prometheus, 1500)
    run_import(harness, prometheus, 2600)

    assert_stored_as_read_at_once(database, prometheus, 2600)

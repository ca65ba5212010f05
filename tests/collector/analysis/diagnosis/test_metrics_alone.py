"""Tests the diagnosis of replicas that send no spans, on simulated nodes."""

from dataclasses import replace

import numpy as np
import pytest

from tailgauge.analysis.diagnosis.baseline.regression import find_slow_run
from tailgauge.analysis.diagnosis.replica.ownership import divide_engine_time
from tailgauge.analysis.recording import analyze_recording
from tailgauge.model.telemetry.replicas import Replica, Vantage, make_engine_replica
from tailgauge.model.telemetry.samples import Samples, Series, SeriesKey
from tailgauge.model.times import MINUTE_US, PLAUSIBLE_TIMES, TimeRange
from tailgauge.simulator.spec import EngineRestart, ScrapeSpec
from tests.support.payloads import T0, read_batches, read_spans
from tests.support.scenes import find_scene_incidents, get_incident_seconds, simulate_scene

GPU_NEIGHBOR = {"gpu_share_lost": 0.4}
ENGINE = make_engine_replica("gpu-07", {"deployment": "chat", "replica": "blue"})
TRACED = replace(ENGINE, gpus=("GPU-1",))
SPAN_LIFETIME = TimeRange(T0 * 10**6, T0 * 10**6 + 10 * MINUTE_US)


def find_scraped_incidents(interval_seconds=15, spec=None, scrapes=None, **fault):
    """Returns the incidents of a node that only Prometheus watches. Its fault lasts from 600 s to 720 s."""
    spec = {"prometheus": ScrapeSpec(interval_seconds, **scrapes or {}), **(spec or {})}
    return find_scene_incidents(*simulate_scene(900, start=600, end=720, spec=spec, **fault))


def make_engine(seconds=1200, **values):
    """Returns an engine that is scraped every 15 s. A value may be a function of each scrape's second."""
    elapsed = np.arange(15, seconds + 1, 15)
    steady = {"requests_running": 4, "requests_decoding": 4, "token_gaps_per_second": 200}
    steady |= {"output_tokens_per_second": 202, "requests_finished_per_second": 2, "engine_up": 1}
    columns = {
        name: np.broadcast_to(value(elapsed) if callable(value) else value, len(elapsed)).astype(np.float32)
        for name, value in (steady | values).items()
    }
    labels = {"deployment": "chat", "kind": "vllm", "origin": "prometheus"}
    samples = Samples((T0 + elapsed) * 1000, np.full(len(elapsed), 15_000), columns)
    return Series(SeriesKey("gpu-07", "engine", "chat", None), labels, samples)


def find_incidents(*series):
    return analyze_recording(read_spans().to_requests(), series, []).incidents


def during(start, end, value, otherwise):
    return lambda elapsed: np.where((elapsed > start) & (elapsed <= end), value, otherwise)


def fail_scrapes(engine, start, end, has_restarted):
    """Returns the engine as the reader gives it if the scrapes after `start` failed, up to `end`."""
    samples = engine.samples
    elapsed = samples.time_unix_ms // 1000 - T0
    is_failed = (elapsed > start) & (elapsed <= end)
    is_first_good = elapsed == end + 15
    values = {}
    for name, column in samples.values.items():
        is_lost = is_failed | (is_first_good & has_restarted & (name != "requests_running"))
        values[name] = np.where(is_lost, np.nan, column).astype(np.float32)
    values["engine_up"][is_failed] = 0
    intervals_ms = np.where(is_first_good & (not has_restarted), (end + 15 - start) * 1000, 15_000)
    return replace(engine, samples=Samples(samples.time_unix_ms, intervals_ms, values))


def test_an_engine_has_its_time_until_its_spans_take_it_for_good():
    ranges = divide_engine_time([ENGINE], {TRACED: SPAN_LIFETIME})

    assert ENGINE.label == TRACED.label
    assert ranges == {
        ENGINE: TimeRange(PLAUSIBLE_TIMES.start_us, SPAN_LIFETIME.start_us),
        TRACED: TimeRange(SPAN_LIFETIME.start_us, PLAUSIBLE_TIMES.end_us),
    }


def test_the_spans_of_one_engine_leave_the_others_their_time():
    green = replace(ENGINE, name="green")
    gateway = Replica("chat", vantage=Vantage.GATEWAY, source="litellm")

    ranges = divide_engine_time([ENGINE, green], {TRACED: SPAN_LIFETIME, gateway: SPAN_LIFETIME}, True)

    assert ranges == {TRACED: PLAUSIBLE_TIMES, green: PLAUSIBLE_TIMES}


def test_spans_that_name_no_node_keep_their_time_from_all_engines():
    engines = [ENGINE, replace(ENGINE, node="gpu-08", name="green")]

    ranges = divide_engine_time(engines, {Replica("chat"): SPAN_LIFETIME})

    assert [ranges[engine].overlaps(SPAN_LIFETIME) for engine in engines] == [False, False]


@pytest.mark.long
@pytest.mark.parametrize("traced_seconds", [(0, 0), (360, 600), (0, 360), (0, 150), (480, 600)])
def test_a_fault_is_one_incident_wherever_spans_start_or_stop(traced_seconds):
    spans, samples = simulate_scene(spec={"engine_histograms": True}, **GPU_NEIGHBOR)
    requests = read_spans(spans).to_requests()
    affected_count = (requests.frame["end_unix_us"] / 1e6 - T0).between(300, 425).sum()
    is_traced = (requests.frame["end_unix_us"] / 1e6 - T0).between(*traced_seconds)
    series = read_batches(samples).build_series()

    [incident] = analyze_recording(replace(requests, frame=requests.frame[is_traced]), series, []).incidents

    assert (incident.cause, incident.culprit.name, incident.replica) == ("gpu_neighbor", "embedder", "gpu-07")
    assert get_incident_seconds(incident) == pytest.approx((300, 420), abs=6)
    assert incident.requests == pytest.approx(affected_count, rel=0.1)


@pytest.mark.long
@pytest.mark.parametrize(("is_frozen", "causes"), [(True, ["engine_stall"]), (False, [])])
def test_metrics_that_stop_answering_the_agent_are_a_stall_only_if_the_engine_rests(is_frozen, causes):
    _, samples = simulate_scene(spec={"traced": False}, stalled=is_frozen)
    all_series = [
        replace(series, samples=series.samples[np.abs(series.samples.time_unix_ms / 1000 - T0 - 360) > 60])
        if series.key.scope in ("engine", "latency")
        else series
        for series in read_batches(samples).build_series()
    ]

    assert [incident.cause for incident in find_incidents(*all_series)] == causes


@pytest.mark.long
@pytest.mark.parametrize("interval_seconds", [15, 30])
def test_cpu_pressure_and_a_busy_pod_are_shown_and_not_accused(interval_seconds):
    [incident] = find_scraped_incidents(interval_seconds, scrapes={"missed_ratio": 0.05}, cpu_share_lost=0.6)

    assert (incident.cause, incident.culprit) == ("unexplained", None)
    assert get_incident_seconds(incident) == pytest.approx((600, 720), abs=2 * interval_seconds)
    assert "while the node's CPU pressure rose from" in incident.summary
    assert incident.summary.endswith("may be the cause: log-compactor (pod log-compactor-0).")
    assert "run the agent" in incident.next_step
    assert "the engine's wait for a CPU" in incident.unseen
    assert "a CPU neighbor" not in incident.ruled_out


@pytest.mark.long
def test_a_containers_own_wait_names_the_neighbor():
    [incident] = find_scraped_incidents(scrapes={"container_pressure": True}, cpu_share_lost=0.6)

    assert (incident.cause, incident.culprit.label) == ("cpu_neighbor", "log-compactor (pod log-compactor-0)")


@pytest.mark.long
def test_without_exporters_nothing_on_the_node_is_ruled_out():
    [incident] = find_scraped_incidents(scrapes={"exporters": False}, **GPU_NEIGHBOR)

    assert incident.cause == "unexplained"
    assert set(incident.ruled_out) <= {"more traffic than usual", "KV cache pressure"}
    assert any(text.startswith("GPU and host counters") for text in incident.unseen)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"load_factor": 3}, "own_load"),
        ({"prompt_factor": 4}, "long_prefill"),
        ({"stalled": True}, "engine_stall"),
    ],
)
def test_scrapes_show_what_changed_in_the_replica_itself(fault, cause):
    [incident] = find_scraped_incidents(**fault)

    assert incident.cause == cause
    assert get_incident_seconds(incident)[0] == pytest.approx(600, abs=20)


@pytest.mark.long
def test_a_restart_and_missed_scrapes_are_no_incident():
    spec = {"restarts": (EngineRestart(T0 + 500, down_seconds=40),)}

    assert find_scraped_incidents(spec=spec, scrapes={"missed_ratio": 0.15}) == []


@pytest.mark.parametrize(("slow_seconds", "causes"), [(15, []), (45, ["unexplained"])])
def test_one_slow_scrape_is_no_incident(slow_seconds, causes):
    engine = make_engine(token_gaps_per_second=during(600, 600 + slow_seconds, 100, 200))

    assert [incident.cause for incident in find_incidents(engine)] == causes


def test_lower_acceptance_is_found_in_light_traffic():
    light = {"requests_running": 1, "requests_decoding": 1, "token_gaps_per_second": 50}
    engine = make_engine(tokens_per_step=during(600, 720, 1.8, 3), **light)

    assert [incident.cause for incident in find_incidents(engine)] == ["speculation_misses"]


def test_requests_that_came_just_before_a_scrape_were_not_stalled():
    rates = {"output_tokens_per_second": 202, "token_gaps_per_second": 200, "requests_decoding": 4}
    pause = {name: during(600, 660, 0, rate) for name, rate in rates.items()}

    def count_running(elapsed):
        return np.where(elapsed == 660, 30, during(585, 645, 0, 4)(elapsed))

    assert find_incidents(make_engine(requests_running=count_running, **pause)) == []


@pytest.mark.parametrize(("ttft_seconds", "causes"), [(40, ["engine_stall"]), (0.1, [])])
def test_a_hang_with_empty_gauges_shows_in_the_latencies_after_it(ttft_seconds, causes):
    rates = {"output_tokens_per_second": 202, "token_gaps_per_second": 200, "requests_decoding": 4}
    rates |= {"requests_running": 4, "first_tokens_per_second": 2}
    pause = {name: during(600, 660, 0, rate) for name, rate in rates.items()}

    def sum_ttfts(elapsed):
        return 2 * np.where(elapsed == 675, ttft_seconds, during(600, 660, 0, 0.1)(elapsed))

    incidents = find_incidents(make_engine(ttft_seconds_per_second=sum_ttfts, **pause))

    assert [(incident.cause, get_incident_seconds(incident)) for incident in incidents] == [
        (cause, (600, 660)) for cause in causes
    ]


def test_the_backlog_of_a_hang_does_not_make_the_busier_time_after_it_an_overload():
    def follow(usual, hung, draining):
        """It hangs from 1800 to 1875 s, drains for 30 s, and then has 40% more traffic for 15 minutes."""
        return lambda elapsed: np.select(
            [elapsed <= 1800, elapsed <= 1875, elapsed <= 1905, elapsed <= 2805],
            [usual, hung, draining, 1.4 * usual],
            usual,
        )

    engine = make_engine(
        3600,
        requests_running=follow(4, 4, 14),
        requests_decoding=follow(4, 0, 14),
        requests_waiting=follow(0, 80, 80),
        token_gaps_per_second=follow(200, 0, 700),
        output_tokens_per_second=follow(202, 0, 707),
        requests_finished_per_second=follow(2, 0, 7),
        first_tokens_per_second=follow(2, 0, 7),
        ttft_seconds_per_second=follow(0.08, 0, 300),
    )

    assert [incident.cause for incident in find_incidents(engine)] == ["engine_stall"]


def test_an_exporters_readings_do_not_rule_out_a_blocked_driver():
    engine = make_engine(output_tokens_per_second=during(600, 720, 0, 202))
    readings = {"gpu_busy_time_ratio": np.full(len(engine.samples), 0.9, np.float32)}
    gpu = Series(
        SeriesKey("gpu-07", "gpu", "GPU-1", None), engine.labels, replace(engine.samples, values=readings)
    )

    [incident] = find_incidents(engine, gpu)

    assert (incident.cause, incident.responsible) == ("engine_stall", "unknown")
    assert "whether the GPU driver answered" in incident.unseen
    assert incident.next_step.startswith("Run nvidia-smi")


def make_bursty_engine(batch_size, slowdown=1):
    """Returns an engine that is idle at every scrape, and decodes for four request-seconds a second."""

    def count_gaps(elapsed):
        factor = slowdown(elapsed) if callable(slowdown) else slowdown
        return 4 / (factor * (0.01 + 0.001 * batch_size(elapsed)))

    return make_engine(
        requests_running=0,
        token_gaps_per_second=count_gaps,
        output_tokens_per_second=count_gaps,
        steps_per_second=lambda elapsed: count_gaps(elapsed) / batch_size(elapsed),
    )


@pytest.mark.parametrize(("batch_size", "slowdown", "is_fault"), [(30, 1, False), (5, 1.5, True)])
def test_the_count_of_steps_shows_the_batch_of_a_burst_between_scrapes(batch_size, slowdown, is_fault):
    def get_batch_size(elapsed):
        return during(600, 720, batch_size, 5 + elapsed // 15 % 4 * 5)(elapsed)

    incidents = find_incidents(make_bursty_engine(get_batch_size, during(600, 720, slowdown, 1)))

    assert [get_incident_seconds(incident) for incident in incidents if not incident.is_own] == [
        (600, 720)
    ] * is_fault


@pytest.mark.parametrize("missed_seconds", [0, 15])
def test_one_slow_scrape_in_bursty_traffic_does_not_make_those_beside_it_a_fault(missed_seconds):
    end = 615 + missed_seconds

    def get_slowdown(elapsed):
        return during(600, end, 2.2, during(585, end + 15, 1.2, 1)(elapsed))(elapsed)

    engine = make_bursty_engine(lambda elapsed: 5 + elapsed // 15 % 4 * 5, get_slowdown)

    assert find_incidents(fail_scrapes(engine, 600, end - 15, has_restarted=False)) == []


def test_a_slow_run_is_found_although_it_would_bend_the_fit():
    loads = np.array([1, 2, 3, 4, 2, 3] * 3 + [4, 5, 3, 5, 4, 5] + [1, 2, 3, 4, 2, 3])
    terms = np.column_stack([np.ones(30), loads])
    is_slow = np.arange(30) // 6 == 3

    assert find_slow_run(terms, (4 + loads) * np.where(is_slow, 1.4, 1), 6).tolist() == is_slow.tolist()
    assert not find_slow_run(terms, 4.0 + loads, 6).any()


@pytest.mark.long
def test_spans_that_name_no_node_leave_the_time_before_them_to_the_engines():
    spans, _ = simulate_scene(1800, origin=T0 + 1200)
    requests = read_spans(spans).to_requests()
    [(replica_id, traced)] = requests.replicas.items()
    requests = replace(requests, replicas={replica_id: Replica(traced.deployment)})
    slow = make_engine(
        1800,
        token_gaps_per_second=lambda elapsed: during(1500, 1620, 100, during(600, 720, 100, 200)(elapsed))(
            elapsed
        ),
    )
    other = make_engine(1800)

    series = [slow, replace(other, key=other.key._replace(node="gpu-08"))]
    [incident] = analyze_recording(requests, series, []).incidents

    assert (incident.node, get_incident_seconds(incident)) == ("gpu-07", (600, 720))


@pytest.mark.parametrize("outcome", ["failed", "refused"])
def test_the_engines_count_of_failures_opens_an_incident(outcome):
    counts = {
        "requests_succeeded_per_second": during(600, 720, 1, 2),
        f"requests_{outcome}_per_second": during(600, 720, 1, 0),
    }

    [incident] = find_incidents(make_engine(**counts))

    assert (incident.cause, incident.requests) == ("request_failures", 120)
    assert get_incident_seconds(incident) == (600, 720)
    assert incident.summary == f"By its own count, the engine {outcome} 120 of 240 requests."


def test_a_few_failures_are_no_incident():
    engine = make_engine(requests_succeeded_per_second=2, requests_failed_per_second=0.02)

    assert find_incidents(engine) == []


def test_an_engine_that_was_down_for_minutes_is_an_outage():
    [incident] = find_incidents(fail_scrapes(make_engine(), 600, 780, has_restarted=True))

    assert (incident.cause, incident.symptom) == ("engine_stall", "outage")
    assert get_incident_seconds(incident) == (615, 780)


@pytest.mark.parametrize(
    ("end", "has_restarted"), [(780, False), (630, True), (1200, False)], ids=["served", "brief", "unknown"]
)
def test_failed_scrapes_alone_are_no_outage(end, has_restarted):
    assert find_incidents(fail_scrapes(make_engine(), 600, end, has_restarted)) == []

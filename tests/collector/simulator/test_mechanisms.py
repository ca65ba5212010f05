from dataclasses import replace
from itertools import pairwise

import pytest

from tailgauge.simulator.engine import Workload
from tailgauge.simulator.fleet import CODE, LLAMA_8B, QWEN_14B
from tailgauge.simulator.hardware import Hardware
from tailgauge.simulator.node import Restart
from tailgauge_agent.otlp.messages import Status, scalars

CACHED = Workload(2, 3500, 100, prefix_hit_ratio=0.85)


def test_healthy_gpus_look_busy_while_one_has_a_neighbor(simulate):
    pair = {"hardware": Hardware(tensor_parallel=2), "workload": replace(CODE, requests_per_second=4)}
    sent = simulate({"gpu_share_lost": 0.5, "troubled_gpu": 1}, **pair)

    assert sent.gap_seconds > 1.6 * simulate(**pair).gap_seconds
    assert [series["labels"]["gpu"] for series in sent.series("7001:1")] == [sent.series("gpu")[1]["id"]]
    assert sent.mean("4100:1", "sm_active_ratio") > 1.8 * sent.mean("4101:1", "sm_active_ratio")
    assert sent.mean("gpu", "hbm_bandwidth_ratio", 0) < 0.6 * sent.mean("gpu", "hbm_bandwidth_ratio", 1)


def test_a_hidden_streamer_shows_only_in_the_gpus_bandwidth(simulate, calm):
    sent = simulate({"streamer_hbm_demand": 0.8}, processes_visible=False)

    assert sent.gap_seconds > 1.4 * calm.gap_seconds
    assert sent.mean("gpu", "hbm_bandwidth_ratio") > 0.85
    assert [series["id"] for series in sent.series("process")] == ["4100:1"]


def test_an_mps_server_is_charged_with_its_clients_work(simulate):
    sent = simulate({"streamer_hbm_demand": 0.8}, mps_server=True)

    assert sent.mean("6900:1", "sm_active_ratio") > 0.9
    assert sent.mean("7001:1", "sm_active_ratio") == sent.mean("4100:1", "sm_active_ratio") == 0


@pytest.mark.parametrize(
    ("trouble", "raised"),
    [
        ("cpu_share_lost", {"runqueue_wait_ratio"}),
        ("cpu_share_stolen", {"cpu_steal_ratio"}),
        ("cpu_frozen_share", {"runqueue_wait_ratio", "cpu_throttled_ratio"}),
        ("host_memory_share_lost", set()),
    ],
)
def test_each_cpu_trouble_has_its_own_signature(simulate, calm, trouble, raised):
    sent = simulate({trouble: 0.7})
    sources = {"runqueue_wait_ratio": "4100:1", "cpu_throttled_ratio": "4100:1", "cpu_steal_ratio": "host"}

    assert sent.gap_seconds > 1.15 * calm.gap_seconds
    assert {metric for metric, source in sources.items() if sent.mean(source, metric) > 0.02} == raised


def test_the_probe_reads_every_five_seconds_and_falls(simulate, calm):
    sent = simulate({"host_memory_share_lost": 0.5}, onset=15, memory_probe=True)
    readings = sent.values("host", "probe_memory_bytes_per_second")

    assert len(readings) == 6
    assert max(readings[3:]) < 0.6 * min(readings[:3])
    assert "probe_memory_bytes_per_second" not in calm.series("host")[0]["values"]


@pytest.mark.parametrize(
    ("trouble", "path", "source", "metric"),
    [
        ("pcie_share_lost", {"kv_offload": "host"}, "7300:1", "sm_active_ratio"),
        ("pcie_share_lost", {"tensor_parallel": 2, "interconnect": "pcie"}, "7300:1", "sm_active_ratio"),
        ("disk_share_lost", {"kv_offload": "disk"}, "host", "disk_io_seconds"),
        ("fabric_share_lost", {"kv_offload": "fabric"}, "host", "fabric_congestion_per_second"),
        (
            "fabric_share_lost",
            {"tensor_parallel": 4, "interconnect": "fabric"},
            "host",
            "fabric_errors_per_second",
        ),
    ],
)
def test_a_crowded_path_hurts_the_replica_that_visibly_uses_it(simulate, calm, trouble, path, source, metric):
    options = {"hardware": Hardware(foreign_gpus=True, **path), "workload": CACHED}
    free, crowded = simulate(**options), simulate({trouble: 0.8}, **options)

    assert crowded.prefill_seconds > 1.5 * free.prefill_seconds
    assert free.mean("gpu", "pcie_rx_bytes_per_second") > 10 * calm.mean("gpu", "pcie_rx_bytes_per_second")
    assert crowded.mean(source, metric) > 10 * (free.mean(source, metric) if free.series(source) else 0.01)


@pytest.mark.parametrize(
    ("decoy", "source", "position", "metric", "least"),
    [
        ({"idle_cotenant": True}, "7100:1", 0, "gpu_memory_bytes", 1e9),
        ({"far_gpu_busy_ratio": 0.9}, "gpu", 2, "sm_active_ratio", 0.7),
        ({"pcie_share_lost": 0.9}, "gpu", 1, "pcie_rx_bytes_per_second", 4e10),
        ({"far_pcie_ratio": 0.9}, "gpu", 2, "pcie_rx_bytes_per_second", 4e10),
        ({"clock_event": "power_cap"}, "gpu", 0, "clock_event_reasons", 4),
        ({"other_cores_busy": 8}, "host", 0, "cpu_busy_ratio", 0.5),
        ({"disk_share_lost": 0.8}, "host", 0, "io_pressure_ratio", 0.4),
    ],
)
def test_a_decoy_is_loud_and_changes_no_span(simulate, calm, decoy, source, position, metric, least):
    sent = simulate(decoy, hardware=Hardware(foreign_gpus=True))

    assert sent.mean(source, metric, position) >= least
    assert sent.export == calm.export
    assert [series["labels"]["pcie_switch"] for series in sent.series("gpu")] == ["0", "0", "1"]


def test_a_slow_clock_hurts_prefill_more_than_decode(simulate, calm):
    sent = simulate({"clock_ratio": 0.5, "clock_event": "thermal"})

    assert sent.prefill_seconds / calm.prefill_seconds > sent.gap_seconds / calm.gap_seconds > 1.2
    assert (sent.mean("gpu", "sm_clock_mhz"), sent.mean("gpu", "clock_event_reasons")) == (990, 0x20)
    assert sent.mean("gpu", "temperature_celsius") > 85
    assert sent.mean("gpu", "power_watts") < calm.mean("gpu", "power_watts")


def test_a_fault_is_counted_once_even_by_slow_counters(simulate, calm):
    fault = {"xid_code": 48, "ecc_uncorrected": True, "hbm_retry_share": 0.5}
    sent = simulate(fault, onset=16, gpu_interval_seconds=30)

    assert sent.series("gpu")[0]["interval_ms"] == 30_000
    counted = [sent.values("gpu", metric) for metric in ("xid_code", "xid_errors", "ecc_uncorrected_errors")]
    assert counted == [[48], [1], [1]]
    assert sent.gap_seconds > 1.2 * calm.gap_seconds


@pytest.mark.parametrize("trouble", ["stalled", "gpu_lost"])
def test_tokens_stop_while_requests_pile_up(simulate, trouble):
    sent = simulate({trouble: True}, onset=10)

    assert sum(sent.values("engine", "output_tokens_per_second")[15:]) == 0
    assert sent.values("engine", "requests_waiting")[-1] > 10
    if trouble == "stalled":
        assert sent.values("engine", "requests_running")[-1] > 0
    else:
        assert (sent.values("gpu", "gpu_available")[-1], sent.values("gpu", "xid_code")) == (0, [79])


def test_a_full_cache_preempts_and_recomputes(simulate):
    traffic = {"workload": Workload(3, 500, 500), "seconds": 60}
    roomy, tight = (
        simulate(**traffic),
        simulate(model=replace(QWEN_14B, kv_capacity_tokens=14_000), **traffic),
    )

    def computed_per_request(sent):
        return sent.mean("engine", "prefill_tokens_per_second") / len(sent.requests)

    assert (
        roomy.mean("engine", "preemptions_per_second") == 0 < tight.mean("engine", "preemptions_per_second")
    )
    assert tight.mean("engine", "kv_cache_ratio") > 0.8
    assert computed_per_request(tight) > 1.1 * computed_per_request(roomy)


def test_preemption_neither_loses_nor_repeats_a_token(simulate):
    model = replace(QWEN_14B, kv_capacity_tokens=5000, step_budget_tokens=256)
    sent = simulate({"load_factor": 0}, onset=5, seconds=60, model=model, workload=Workload(5, 500, 400))
    delivered = sum(request["gen_ai.usage.completion_tokens"] for request in sent.requests)
    decoded_seconds = sum(request["gen_ai.latency.time_in_model_decode"] for request in sent.requests)

    assert sum(sent.values("engine", "preemptions_per_second")) > 0
    assert sent.values("engine", "kv_cache_ratio")[-1] == 0
    assert sum(sent.values("engine", "output_tokens_per_second")) == delivered
    assert sum(sent.values("engine", "token_gaps_per_second")) == delivered - len(sent.requests)
    assert sum(sent.values("engine", "requests_decoding")) == pytest.approx(decoded_seconds)


def test_cache_misses_show_in_the_engine_and_not_on_spans(simulate):
    warm, cold = simulate(workload=CACHED), simulate({"cache_miss_ratio": 1}, workload=CACHED)
    told = simulate(workload=CACHED, cached_tokens_on_spans=True)

    assert warm.mean("engine", "prefix_cache_hit_ratio") == pytest.approx(0.85, abs=0.08)
    assert cold.mean("engine", "prefix_cache_hit_ratio") == 0
    assert cold.prefill_seconds > 3 * warm.prefill_seconds
    assert told.requests[0].keys() - warm.requests[0].keys() == {"gen_ai.usage.cache_read.input_tokens"}


def test_a_redeploy_is_a_new_process_that_starts_slowly(simulate):
    redeploy = Restart(simulate.start + 10, down_seconds=5, warm_up_seconds=20, model=LLAMA_8B, config="v2")
    sent = simulate(seconds=50, restarts=(redeploy,), workload=replace(CODE, requests_per_second=3))
    old, new = sent.series("engine")
    gap_seconds, gaps = new["values"]["requests_decoding"], new["values"]["token_gaps_per_second"]
    resources = [scalars(one.resource.attributes) for one in sent.export.resource_spans]

    assert new["time_unix_ms"][0] - old["time_unix_ms"][-1] == 6000
    assert (new["labels"]["model"], new["labels"]["config"]) == (LLAMA_8B.name, "v2")
    assert [resource["tailgauge.model"] for resource in resources] == [QWEN_14B.name, LLAMA_8B.name]
    assert len({series["id"] for series in sent.series("process")}) == 2
    assert sum(gap_seconds[:5]) / sum(gaps[:5]) > 1.6 * sum(gap_seconds[-10:]) / sum(gaps[-10:])


def test_a_rejected_request_has_a_status_and_no_latency(simulate):
    sent = simulate({"rejected_ratio": 1})

    assert {span.status.code for span in sent.spans} == {Status.STATUS_CODE_ERROR}
    assert sent.requests[0] == {"error.type": "429", "http.response.status_code": 429}


@pytest.mark.parametrize("option", [{"trace_sampling_ratio": 0.4}, {"aborted_ratio": 0.6}])
def test_requests_without_spans_still_load_the_engine(simulate, calm, option):
    sent, metric = simulate(**option), "prefill_tokens_per_second"

    assert 0 < len(sent.spans) < 0.65 * len(calm.spans)
    assert sent.mean("engine", metric) == pytest.approx(calm.mean("engine", metric), rel=0.05)


def test_samples_can_be_missing(simulate):
    sent = simulate(seconds=90, dropped_sample_ratio=0.2, holes_per_hour=200, exact_engine_rates=False)
    times_ms = sent.series("host")[0]["time_unix_ms"]
    steps_ms = {later - earlier for earlier, later in pairwise(times_ms)}

    assert {1000, 2000} <= steps_ms
    assert max(steps_ms) > 5000
    assert "requests_decoding" not in sent.series("engine")[0]["values"]
    assert simulate(seconds=2, engine_series=False).series("engine") == []


def test_healthy_steps_drift_a_little(simulate, calm):
    assert 0.001 < abs(simulate(drift_ratio=0.03).gap_seconds / calm.gap_seconds - 1) < 0.04

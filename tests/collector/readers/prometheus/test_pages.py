"""Tests how the raw series of engines become samples."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tailgauge.readers.prometheus.scrapes import LOOKBACK_MS
from tailgauge_agent.shared.engines.metrics import EngineMetricsConverter, LatencyConverter
from tailgauge_agent.shared.engines.series import ScrapedSample, split_by_rank
from tests.support.prometheus import load_reply
from tests.support.scraped_engines import (
    START_MS,
    ScrapedEngine,
    clip,
    convert,
    count_totals,
    list_values,
    make_eventful_fleet,
    relabel,
    select_scope,
    split_between_two_servers,
)

KINDS = ["vllm", "sglang", "trtllm"]
MIDDLE_MS = START_MS + 150_000
FOREVER_MS = 2**50


def convert_as_the_agent(all_series):
    """Returns each value by its rank, latency, time and name."""
    scrapes = {}
    for series in all_series:
        key = repr((series.name, series.labels)).encode()
        for time_ms, value in zip(series.time_unix_ms.tolist(), series.values.tolist(), strict=True):
            scrapes.setdefault(time_ms, []).append(ScrapedSample(series.name, series.labels, key, value))
    converters, values = {}, {}
    for time_ms, samples in sorted(scrapes.items()):
        for rank, group in split_by_rank(samples).items():
            engine, latency = converters.setdefault(rank, (EngineMetricsConverter(), LatencyConverter()))
            for name, value in engine.convert(group, time_ms / 1000).items():
                values[rank, None, time_ms, name] = value
            for counts in latency.convert(group):
                for name, value in counts.values.items():
                    values[rank, counts.labels["metric"], time_ms, name] = value
    return {key: value for key, value in values.items() if key[2] > min(scrapes)}


@pytest.mark.parametrize(
    "make_series",
    [
        lambda: [series for series in load_reply() if series.labels["job"] == "vllm"],
        *(lambda kind=kind: ScrapedEngine(kind).run(20).run(3, requests=0).run(9).series for kind in KINDS),
        lambda: ScrapedEngine(with_tpot=True).run(20).series,
        *(lambda kind=kind: ScrapedEngine(kind, ranks=3).run(20).series for kind in KINDS[:2]),
    ],
)
def test_the_same_scrapes_give_the_values_that_the_agent_sends(make_series):
    all_series = make_series()
    samples = convert(all_series)

    labels = {series.key: series.labels for series in samples}
    values = {
        (labels[key].get("rank"), labels[key].get("metric"), time_ms, name): value
        for (key, time_ms, _, name), value in list_values(samples).items()
        if name != "engine_up"
    }
    assert len(values) > 200
    assert values == pytest.approx(convert_as_the_agent(all_series), rel=1e-5)


def test_a_reply_of_one_token_has_no_tpot():
    samples = convert(ScrapedEngine(with_tpot=True).start().run(4).restart().run(6).series)

    [tpot] = [series.samples for series in samples if series.labels.get("metric") == "tpot"]
    totals = {name: np.nansum(values) for name, values in tpot.values.items() if np.nansum(values)}
    assert totals == pytest.approx({"bucket_2": 30, "sum_seconds": 1.2})


@pytest.mark.parametrize("step_ms", [0, 60_000, 300_000])
def test_every_request_that_a_scrape_saw_is_counted_once(step_ms):
    all_series, totals = make_eventful_fleet()

    assert count_totals(convert(all_series, step_ms)) == pytest.approx(totals)


def test_a_range_gives_the_same_samples_in_any_pages():
    all_series, _ = make_eventful_fleet()
    ends_ms = [START_MS, *range(START_MS + 1234, START_MS + 4_000_000, 337_500)]

    pages = []
    for start_ms, end_ms in pairwise(ends_ms):
        fetched = clip(all_series, start_ms - 60_000 - LOOKBACK_MS, end_ms)
        pages += convert(fetched, 60_000, start_ms, end_ms)

    whole = convert(all_series, 60_000, ends_ms[0], ends_ms[-1])
    # The server's reader also fetches the last scrape of an engine that has been down for longer than this.
    assert list_values(pages).items() <= list_values(whole).items()
    assert {name for *_, name in list_values(whole).keys() - list_values(pages).keys()} <= {"engine_up"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_gives_no_rate_of_tokens_and_loses_no_request(kind):
    engine = ScrapedEngine(kind).start().run(10).restart().run(10)

    samples = convert(engine.series)

    [series] = select_scope(samples, "engine")
    rates = series.samples.values["output_tokens_per_second"]
    assert np.isnan(rates[10])
    assert rates[[9, 11]] == pytest.approx(66 / 15)
    assert count_totals(samples) == pytest.approx(engine.totals)


def test_one_counter_that_dips_is_no_restart():
    engine = ScrapedEngine().start().run(20)
    all_series = engine.series
    next(series for series in all_series if series.name == "vllm:prompt_tokens_total").values[10] = 1

    assert count_totals(convert(all_series)) == pytest.approx(engine.totals)


@pytest.mark.parametrize("names", ["", "vllm:time_to_first_token_seconds_sum", "vllm:request_success_total"])
@pytest.mark.parametrize("step_ms", [0, 60_000])
def test_a_scrape_of_nan_loses_nothing(names, step_ms):
    engine = ScrapedEngine().start().run(20)
    all_series = engine.series
    for series in all_series:
        if series.name.startswith(names):
            series.values[7] = np.nan

    assert count_totals(convert(all_series, step_ms)) == pytest.approx(engine.totals)


def test_scrapes_that_are_far_apart_give_no_sample():
    engine = ScrapedEngine().start().run(4).run(60, up=None).run(5)

    samples = convert(engine.series, 60_000)

    assert max(series.samples.interval_ms.max() for series in samples) <= 60_000
    assert count_totals(samples)["ttft"] == 8 * 6


@pytest.mark.parametrize("names", ["vllm:time_to_first_token", "vllm:time_to_first_token_seconds_bucket"])
def test_series_that_are_no_longer_dropped_do_not_count_from_zero(names):
    all_series = [
        series.clip_to(MIDDLE_MS, FOREVER_MS) if series.name.startswith(names) else series
        for series in ScrapedEngine().start().run(20).series
    ]

    assert count_totals(convert(all_series))["ttft"] == 10 * 6


def test_a_label_that_the_target_gains_does_not_count_everything_again():
    all_series = ScrapedEngine().start().run(20).series
    relabeled = clip(all_series, 0, MIDDLE_MS) + relabel(clip(all_series, MIDDLE_MS, FOREVER_MS), team="a")

    samples = convert(relabeled)

    assert len(select_scope(samples, "engine")) == 1
    assert count_totals(samples)["ttft"] in (19 * 6, 20 * 6)


def test_an_edge_that_prometheus_3_spells_anew_is_the_same_bucket():
    all_series = ScrapedEngine().start().run(20).series
    respelled = clip(all_series, 0, MIDDLE_MS)
    for series in clip(all_series, MIDDLE_MS, FOREVER_MS):
        respelled += relabel([series], le="1.0") if series.labels.get("le") == "1" else [series]

    assert list_values(convert(respelled)) == list_values(convert(all_series))


def test_dropped_buckets_leave_the_others_exact():
    engine = ScrapedEngine().start().run(20)

    samples = convert([series for series in engine.series if series.labels.get("le") not in ("0.025", "0.1")])

    assert {series.labels["edges_seconds"] for series in select_scope(samples, "latency")} == {"0.01 0.05 1"}
    assert count_totals(samples) == pytest.approx(engine.totals)


@pytest.mark.parametrize("prefix", ["ray_vllm_", "ray_vllm:", "vllm_"])
def test_other_spellings_of_the_names_give_the_same_samples(prefix):
    all_series = ScrapedEngine().start().run(5).series
    renamed = [replace(series, name=series.name.replace("vllm:", prefix)) for series in all_series]

    assert list_values(convert(renamed)) == list_values(convert(all_series))


@pytest.mark.parametrize("labels", [{"job": "pods"}, {"prometheus_replica": "prometheus-1"}])
def test_an_engine_that_is_scraped_twice_counts_once(labels):
    all_series = relabel(ScrapedEngine().start().run(20).series, prometheus_replica="prometheus-0")

    assert list_values(convert(all_series + relabel(all_series, **labels))) == list_values(
        convert(all_series)
    )


def test_the_second_of_two_servers_fills_the_gap_of_the_first():
    engine = ScrapedEngine().start().run(400, 7500)
    first, second = split_between_two_servers(engine.series)
    with_gap = clip(first, 0, START_MS + 300_000) + clip(first, START_MS + 2_000_000, FOREVER_MS)

    samples = convert(with_gap + second)

    [series] = select_scope(samples, "engine")
    assert series.samples.interval_ms.max() < 40_000
    assert count_totals(samples) == pytest.approx(engine.totals)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"model": "llama"}, {"model": "qwen"}),
        ({"pod": "chat-0", "namespace": "a"}, {"pod": "chat-0", "namespace": "b"}),
    ],
)
def test_engines_at_one_address_stay_in_separate_deployments(first, second):
    engines = [ScrapedEngine(**labels).start().run(5) for labels in (first, second)]

    samples = convert(engines[0].series + engines[1].series)

    assert len({series.labels["deployment"] for series in select_scope(samples, "engine")}) == 2
    assert count_totals(samples) == pytest.approx(engines[0].totals + engines[1].totals)


def test_a_dead_engine_differs_from_an_idle_one_and_from_one_that_is_starting():
    engine = ScrapedEngine().run(3, requests=0, up=0).start().run(2).run(2, requests=0)
    engine.run(3, requests=0, up=0).restart().run(2)

    [series] = select_scope(convert(engine.series), "engine")

    values = series.samples.values
    assert values["engine_up"].tolist() == [1, 1, 1, 1, 0, 0, 0, 1, 1]
    assert values["output_tokens_per_second"][2:4].tolist() == [0, 0]
    assert np.isnan(values["requests_running"][4:7]).all()
    assert series.samples.interval_ms.tolist() == [15_000] * 9


def test_an_address_that_leads_to_several_engines_is_left_out():
    young = ScrapedEngine().run(60).series
    old = ScrapedEngine().run(60, requests=60).series
    in_turn = split_between_two_servers(young)[0] + split_between_two_servers(old)[1]

    assert convert(relabel(in_turn, prometheus_replica="one")) == []


POD = {"pod": "chat-0", "namespace": "llm"}
SERVICE = {"job": "services", "instance": "chat.llm.svc:80"}


def scrape_at_two_addresses(engine, own_labels, other_labels):
    """Returns an engine's scrapes, which two targets have made in turn."""
    own, other = split_between_two_servers(engine.series)
    return relabel(own, **own_labels), relabel(other, **other_labels)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("own_labels", "other_labels"),
    [
        (POD, POD | {"instance": "10.0.0.1:8200"}),
        (POD, SERVICE),
        ({}, {"instance": "gpu-1.example.com:8000"}),
    ],
)
def test_an_engine_that_is_scraped_at_two_addresses_counts_once(kind, own_labels, other_labels):
    engine = ScrapedEngine(kind).start().run(80, 7500).restart().run(2, 7500, requests=0).run(80, 7500)
    own, other = scrape_at_two_addresses(engine, own_labels, other_labels)

    samples = convert(own + other)

    assert {series.key for series in samples} == {series.key for series in convert(own)}
    assert count_totals(samples) == pytest.approx(engine.totals)


@pytest.mark.parametrize("requests", [0, 6])
def test_two_engines_in_one_pod_with_the_same_load_both_count(requests):
    first = ScrapedEngine(**POD).start().run(40, requests=requests)
    second = ScrapedEngine(seed=1, instance="10.0.0.1:8001", **POD)
    second.time_ms += 7000
    second.start().run(40, requests=requests)

    assert len(select_scope(convert(first.series + second.series), "engine")) == 2


def test_a_service_that_leads_to_one_pod_and_then_to_another_adds_nothing():
    first, first_at_service = scrape_at_two_addresses(ScrapedEngine().run(80, 7500), POD, SERVICE)
    second, second_at_service = scrape_at_two_addresses(
        ScrapedEngine(instance="10.0.0.2:8000").run(80, 7500, requests=60), POD | {"pod": "chat-1"}, SERVICE
    )
    service = clip(first_at_service, 0, MIDDLE_MS) + clip(second_at_service, MIDDLE_MS, FOREVER_MS)

    assert list_values(convert(first + second + service)) == list_values(convert(first + second))


def test_engines_behind_one_relay_all_count_and_are_not_down_when_it_is():
    relay = {"job": "otel", "instance": "10.0.9.9:8889", "pod": "otel-0", "namespace": "monitoring"}
    engines = [ScrapedEngine(seed=seed, exported_instance=f"10.0.0.{seed}:8000", **relay) for seed in (1, 2)]
    all_series = [series for engine in engines for series in engine.start().run(9).run(3, up=0).series]

    samples = convert(all_series)

    assert {series.labels["replica"] for series in samples} == {"10.0.0.1:8000", "10.0.0.2:8000"}
    assert count_totals(samples) == pytest.approx(engines[0].totals + engines[1].totals)
    assert all(series.samples.values["engine_up"].all() for series in select_scope(samples, "engine"))

"""What the fleet, deployment, request, SLA and set-up pages are given."""

import random

import numpy as np
import pandas as pd
import pytest

from tailgauge.model.requests import Replica
from tailgauge.model.times import SECOND_US, Range
from tailgauge.model.units import format_seconds
from tailgauge.model.windows import WINDOW_COLUMNS
from tailgauge.store import slowest, steps, windows
from tests.support.compliance import FAILED, FIRST_TOKEN
from tests.support.payloads import T0, at, batch, other_span, series, span

DAY = 86400


def steady(first, last, every=1.0, **sizes):
    return [span(T0 + second, **sizes) for second in np.arange(first, last, every).tolist()]


def line(page, title, label):
    [track] = [one for one in page["tracks"] if one["title"].startswith(title)]
    [found] = [one for one in track["lines"] if one["label"].startswith(label)]
    return found


def test_the_fleet_puts_the_silent_before_the_breached_and_never_calls_no_data_well(pages):
    watch = pages(now=T0 + 600)
    watch.send(steady(400, 600), service_name="even")
    watch.send(steady(400, 590) + steady(590, 600, tpot=0.05), service_name="spiky")
    watch.send(steady(0, 200), service_name="stopped")
    watch.send(steady(-3 * DAY, -3 * DAY + 5), service_name="retired")

    fleet = watch.page("fleet", 0, 600)

    rows = [
        (row["known"]["name"], row["silent"], row["summary"] and row["summary"]["jitter"]["verdict"])
        for row in fleet["rows"]
    ]
    assert rows == [
        ("stopped", True, "too_little_data"),
        ("spiky", False, "breached"),
        ("even", False, "too_little_data"),
        ("retired", False, None),
    ]
    assert fleet["headline"] == "No incident is open, but stopped fell silent."
    assert watch.page("fleet", 0, 600, search="EVEN")["headline"].endswith(
        "1 of 1 deployment could not be diagnosed."
    )
    assert watch.page("fleet", -900, -800)["headline"].startswith("No request ended in this range")


def test_the_fleet_shows_the_contracts_budget_and_a_node_whose_counters_stopped(pages):
    watch = pages(FIRST_TOKEN + "contractual = true", now=T0 + 600)
    watch.send(steady(200, 598) + steady(598, 600, ttft=3.0), host_name="gpu-07")
    watch.ingest.samples(batch(series("host", "host", range(200, 300), cpu_busy_ratio=0.2)))
    assert watch.page("fleet", 0, 600)["rows"][0]["tightest"] is None

    watch.run("budgets")

    [row] = watch.page("fleet", 0, 600)["rows"]
    assert (row["tightest"]["objective"], row["tightest"]["budget"]["left_ratio"]) == ("first-token", 0.5)
    assert (row["quiet_node"], row["last_sample"]) == ("gpu-07", at(299))
    watch.now += 3600
    assert watch.page("fleet", 0, 600)["rows"][0]["tightest"] is None  # It is too old to be shown.


def test_a_deployments_charts_hold_every_value_and_follow_the_filters(pages):
    watch = pages(now=T0 + 900)
    for node, tpot in (("a", 0.02), ("b", 0.04)):
        watch.send(steady(0, 300, 0.25, tpot=tpot), host_name=node, tailgauge_tenant="acme")
    watch.send(
        [*steady(600, 660, 0.25, ttft=0.9, prompt=3000), span(T0 + 630.1, tpot=4.0)],
        host_name="a",
        tailgauge_tenant="globex",
    )

    whole = watch.page("deployment", 0, 900, name="chat")
    figures = whole["latencies"] | watch.page("breakdowns", 0, 900, name="chat")

    assert sum(count for _, _, count in figures["heatmap"]["cells"]) == 2641
    assert figures["heatmap"]["edges_seconds"][-1] == pytest.approx(4)
    assert [band["start"] for band in figures["bands"]] == [*map(at, range(0, 300, 60)), at(600)]
    assert [band["verdict"] for band in figures["bands"]] == ["breached"] * 5 + ["too_little_data"]
    assert figures["bands"][-1]["limit_seconds"] == pytest.approx(0.023)
    assert (
        figures["replicas_finding"]
        == "b has the highest P99 of TPOT: 40.0 ms, against 20.0 ms for the other."
    )
    assert [(one["label"], one["ttft_seconds"]["count"]) for one in figures["by_prompt"]] == [
        ("0 to 512", 2401),
        ("2k to 4k", 240),
    ]
    assert whole["choices"] == {"replica": ["a", "b"], "tenant": ["acme", "globex"], "model": []}

    def requests(**filters):
        found = watch.page("deployment", 0, 900, name="chat", **filters)["latencies"]
        return found and found["summary"]["requests"]

    assert [requests(tenant="globex"), requests(replica="b"), requests(replica="b", tenant="globex")] == [
        241,
        1200,
        None,
    ]
    assert {
        band["verdict"]
        for band in watch.page("deployment", 0, 900, name="chat", metric="ttft")["latencies"]["bands"]
    } == {None}


def test_the_week_map_goes_by_the_zones_clock(pages):
    watch = pages(now=T0 + 900)
    watch.send(steady(0, 200))  # On a Monday at 14:20 UTC.
    watch.send(steady(-7 * DAY, -7 * DAY + 50))

    [hour] = watch.page("breakdowns", 0, 900, name="chat", zone="Pacific/Auckland")["week"]

    assert (hour["weekday"], hour["hour"], hour["seconds"]["count"]) == (1, 2, 250)


def test_a_replica_name_that_moves_to_another_node_is_two_replicas_and_unmeasured_is_no_line(pages):
    watch = pages(now=T0 + 60)
    for node, gpus in (("a", "GPU-1"), ("b", "GPU-2"), ("b", "GPU-2 GPU-3")):
        watch.send(steady(1, 20), tailgauge_replica="x-0", host_name=node, tailgauge_gpus=gpus)
    watch.analyse()

    page = watch.page("deployment", 0, 60, name="chat")

    assert {
        row["replica"]: row["requests"] for row in watch.page("breakdowns", 0, 60, name="chat")["replicas"]
    } == {
        "a/x-0": 19,
        "b/x-0": 38,
    }
    assert [one["label"] for one in page["tracks"][0]["lines"]] == ["observed"]
    assert line(page, "Time per output", "observed")["means"] == [0.02 * 1000] * 4 + [None] * 8
    assert (page["tracks"][-1]["lines"], page["tracks"][-1]["note"]) == (
        [],
        "no agent has read the engine's metrics",
    )


def test_a_week_is_downsampled_with_its_peaks_and_its_holes(pages, database):
    watch, replica = pages(now=T0 + 7 * DAY), Replica("chat")
    watch.send([span(T0), span(T0 + 7 * DAY - 1)])
    seconds = np.concatenate([np.arange(0, 7200, 5), np.arange(3 * DAY, 3 * DAY + 1800, 5)])
    frame = pd.DataFrame(
        {"start_unix_us": (T0 + seconds) * SECOND_US} | dict.fromkeys(WINDOW_COLUMNS, np.nan)
    )
    frame = frame.assign(
        decoded_tokens=50.0, observed_tpot_seconds=np.where(seconds == 3 * DAY + 65, 0.9, 0.02)
    )
    windows.prepare_windows(database, frame)
    with database.transaction() as connection:
        for part in (frame[:1000], frame[1000:]):
            windows.save_windows(connection, replica.id, part)
        ragged = Range((T0 + 95) * SECOND_US, (T0 + 3 * DAY + 700) * SECOND_US)
        assert (
            steps.load_coverage(connection, [replica.id], ragged)[replica.id].decoding_seconds == 7105 + 700
        )

    observed = line(watch.page("deployment", 0, 7 * DAY, name="chat"), "Time per output", "observed")

    assert len(observed["means"]) <= 300
    assert sum(mean is not None for mean in observed["means"]) == 4
    assert (max(filter(None, observed["peaks"])), max(filter(None, observed["means"]))) == (
        900,
        pytest.approx(22.44),
    )


@pytest.mark.parametrize("most_rows", [10**6, 0])
def test_the_slowest_are_found_through_histograms_and_within_the_range(pages, monkeypatch, most_rows):
    monkeypatch.setattr(slowest, "MOST_ROWS_READ", most_rows)
    watch, chance = pages(now=T0 + 3 * DAY), random.Random(3)
    ends = [round(chance.uniform(0, 2 * DAY), 3) for _ in range(600)]
    ttfts = [0.001 * 1.02**rank for rank in chance.sample(range(600), 600)]
    for node in (0, 1):
        own = [span(T0 + end, ttft=ttft) for end, ttft in zip(ends[node::2], ttfts[node::2], strict=True)]
        watch.send(
            [*own, span(T0 + 5000, fields=FAILED, ttft=999.0)],
            host_name=f"n{node}",
            tailgauge_tenant=f"t{node}",
        )
    watch.run("counting")
    first, last = ends[ttfts.index(max(ttfts))] + 0.5, 2 * DAY - 17
    if first > DAY:
        first, last = 13, first - 1

    for filters, step in (({}, 1), ({"tenant": "t0"}, 2)):
        page = watch.page("slowest", first, last, metric="ttft", **filters)

        inside = [ttft for end, ttft in zip(ends[::step], ttfts[::step], strict=True) if first <= end < last]
        assert [one["ttft_seconds"] for one in page["requests"]] == sorted(inside, reverse=True)[:25]
        assert page["headline"].startswith(
            f"The longest TTFT was {format_seconds(max(inside))}, in chat on n"
        )


def test_a_request_is_shown_among_those_that_it_overlapped(pages):
    watch = pages(now=T0 + 60)
    trace = {"traceId": "ab" * 16}
    mine, twin = span(T0 + 10, fields=trace, tokens=101), span(T0 + 40, fields=trace)
    others = [span(T0 + 7), span(T0 + 8, tokens=201), span(T0 + 9.5, prompt=4000), span(T0 + 12, ttft=1.0)]
    watch.send([mine, twin, *others])

    page = watch.page("request", id="ab" * 16)

    assert [(one["end"], one["is_subject"]) for one in page["company"]] == [
        (at(8), False),
        (at(10), True),
        (at(9.5), False),
    ]
    assert page["company_finding"].startswith("It shared its replica with 2 requests. Meanwhile 1 of them")
    assert page["trace_url"] is None
    [other] = page["same_id"]
    assert watch.page("request", id="ab" * 16, span=other["span_key"])["request"]["end"] == at(40)


def test_a_request_without_phases_is_not_drawn_as_waiting(pages):
    watch = pages(now=T0 + 60)
    call = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"}
    slow = other_span("chat m", call, 1, 10)
    watch.send([slow, other_span("chat m", call, 2, 3), other_span("chat m", call, 11, 12)])

    page = watch.page("request", id=slow["traceId"])

    assert page["company_finding"] == "It shared its replica with 1 request."
    assert {(one["scheduled"], one["first_token"]) for one in page["company"]} == {(None, None)}


def test_an_outage_leads_the_fleet_and_shows_when_it_began(pages):
    watch = pages(now=T0 + 900)
    watch.send(steady(0, 600) + steady(599.5, 900, fields=FAILED), service_name="down")
    watch.send(steady(700, 890) + steady(890, 900, tpot=0.05), service_name="spiky")

    assert watch.page("fleet", 0, 900)["headline"].startswith("down failed 100% of its latest requests. ")
    [failed, _] = watch.page("deployment", 0, 900, name="down")["latencies"]["failures"]["lines"]
    assert (failed["means"][:9], failed["means"][10:]) == ([0] * 9, [100] * 5)
    assert "failed" not in watch.page("fleet", 0, 500)["headline"]


def test_the_burn_down_falls_when_the_bad_requests_came_and_breaks_where_none_did(pages):
    watch = pages(FIRST_TOKEN, now=T0 + 1200)
    watch.send(
        steady(0, 298)
        + steady(298, 300, ttft=3.0, tpot=0.1)
        + steady(600, 1099)
        + steady(1099, 1100, ttft=3.0)
    )

    burn = watch.page("sla", objective="first-token", name="chat")["burn_down"]

    left = dict(map(tuple, burn["points"]))
    assert [left[at(second)] for second in (0, 240, 300, 420, 1080, 1140)] == [1, 1, 0.75, None, 0.75, 0.625]
    assert burn["standing"]["budget"]["left_ratio"] == 0.625
    assert watch.page("sla", objective="first-token", name="other")["burn_down"] is None
    assert watch.page("sla", objective="tail-ratio", name="chat")["burn_down"]["finding"].startswith(
        "Its budget is unknown"
    )


def test_a_tail_ratios_burn_down_goes_by_the_whole_periods_threshold(pages):
    watch = pages(now=T0 + 600)
    watch.send(steady(0, 240) + steady(240, 300, tpot=0.1) + steady(300, 600))  # Even within each minute.

    left = dict(map(tuple, watch.page("sla")["burn_down"]["points"]))

    assert [left[at(second)] for second in (240, 300, 600)] == [1, -9, -9]


def test_the_checklist_follows_what_arrives(pages):
    watch = pages(now=T0 + 60)

    def progress():
        return {one["title"]: one["progress"] for one in watch.page("setup")["checks"]}

    assert set(progress().values()) == {"missing", "waiting"}
    watch.send(steady(1, 60), host_name="gpu-07")
    watch.analyse()
    assert [
        progress()[title] for title in ("Spans arriving", "Bound to GPUs", "Token gaps", "GPU counters")
    ] == ["done", *["missing"] * 3]

    for metric, counters in (("gpu_busy_time_ratio", "partly"), ("hbm_bandwidth_ratio", "done")):
        watch.ingest.samples(
            batch(series("gpu", "GPU-1", range(1, 61), {"deployment": "chat"}, **{metric: 0.5}))
        )
        watch.analyse()
        assert [progress()[title] for title in ("Agents reporting", "Bound to GPUs", "GPU counters")] == [
            "done",
            "done",
            counters,
        ]
    watch.now += 300
    assert progress()["Agents reporting"] == "missing"

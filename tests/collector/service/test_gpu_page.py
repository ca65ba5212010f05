from tests.support.payloads import T0, at, batch, series, span

SEEN = {"processes_visible": "true"}
LATELY = range(3570, 3601)


def gpu(index, seconds=LATELY, labels=SEEN, **values):
    readings = {"hbm_bandwidth_ratio": 0.5, "sm_active_ratio": 0.75, "sm_clock_mhz": 1980} | values
    return series("gpu", f"GPU-{index}", seconds, {"index": str(index), **labels}, **readings)


def host(seconds=LATELY):
    return series("host", "host", seconds, SEEN, cpu_busy_ratio=0.1)


def tiles(node):
    return {gpu["title"]: gpu for group in node["switches"] for gpu in group}


def test_gpus_are_grouped_by_switch_and_unseen_users_are_not_none(pages):
    watch = pages(now=T0 + 3600)
    watch.ingest.samples(
        batch(
            *(
                gpu(index, labels=SEEN | {"pcie_switch": switch})
                for index, switch in ((10, "b"), (2, "a"), (0, "a"))
            ),
            gpu(11, labels={"processes_visible": "false"}, hbm_bandwidth_ratio=None),
            series(
                "process", "7:1", LATELY, {"pid": "7", "name": "train", "gpu": "GPU-2"}, sm_active_ratio=0.25
            ),
            series(
                "process",
                "8:1",
                range(3570, 3575),
                {"pid": "8", "name": "gone", "gpu": "GPU-0"},
                sm_active_ratio=1,
            ),
            host(),
        )
    )

    [node] = watch.page("gpus", 0, 3600)["nodes"]

    assert [[one["title"] for one in group] for group in node["switches"]] == [
        ["GPU 0", "GPU 2"],
        ["GPU 10"],
        ["GPU 11"],
    ]
    assert [(one["users"], one["users_known"]) for one in tiles(node).values()] == [
        ([], True),
        (["train"], True),
        ([], True),
        ([], False),
    ]
    assert tiles(node)["GPU 11"]["readings"] == {"sm_active_ratio": 0.75, "sm_clock_mhz": 1980}
    assert [one["what"] for one in node["unseen"]] == [
        "HBM bandwidth and SM occupancy of 1 GPU",
        "which processes are active on 1 GPU",
    ]


def test_a_fault_stays_on_the_map_for_its_range_and_a_power_cap_is_no_trouble(pages):
    watch, early = pages(now=T0 + 3600), range(100, 130)
    for readings in (
        [
            gpu(0, early, xid_errors=lambda s: int(s == 110), xid_code=lambda s: 79 if s == 110 else None),
            gpu(1, early, clock_event_reasons=lambda s: 0x20 * (115 <= s <= 120)),
            gpu(2, early, clock_event_reasons=0x04),
            gpu(3, early, xid_code=48),  # As dcgm-exporter repeats one of long ago.
            gpu(4, early, xid_code=lambda s: 48 if s < 125 else 31),
        ],
        [*(gpu(index, labels=SEEN | {"pcie_switch": "a"}) for index in range(5)), host()],
    ):
        watch.ingest.samples(batch(*readings))
    watch.run("counting")

    page = watch.page("gpus", 0, 3600)

    flags = [
        [(one["kind"], one["xid_code"], one["first"], one["last"]) for one in tile["flags"]]
        for tile in tiles(page["nodes"][0]).values()
    ]
    assert flags == [
        [("xid", 79, at(110), at(110))],
        [("thermal", 0, at(115), at(120))],
        [("power_cap", 0, at(100), at(129))],
        [],
        [("xid", 31, at(125), at(125))],
    ]
    assert page["headline"] == (
        "5 GPUs on 1 node: 2 GPUs with a fault, 1 GPU throttled,"
        " 1 node without samples for part of the range."
    )
    assert watch.page("gpus", 3570, 3600)["headline"].endswith(
        "with no incident, fault or throttling on record."
    )


def test_a_silent_node_and_one_without_an_agent_come_first_and_show_no_readings(pages):
    watch = pages(now=T0 + 3600)
    watch.ingest.samples(batch(gpu(0), host(), node="a-well"))
    watch.ingest.samples(batch(gpu(0, range(3000, 3010)), node="b-silent"))
    watch.send([span(T0 + 3590)], host_name="c-bare")

    page = watch.page("gpus", 3300, 3600)

    silent, bare, well = page["nodes"]
    assert [one["reporting"] for one in page["nodes"]] == [False, False, True]
    assert (
        silent["last_sample"],
        tiles(silent)["GPU 0"]["readings"],
        tiles(silent)["GPU 0"]["users_known"],
    ) == (at(3009), {}, False)
    assert (bare["deployments"], bare["last_sample"], well["unseen"]) == (["chat"], None, [])
    assert page["headline"] == "2 GPUs on 3 nodes: 2 nodes without samples."

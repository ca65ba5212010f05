"""The GPUs page tells of the whole range that was asked for, and of no other time."""

import pytest

from tests.collector.service.test_gpu_page import gpu, host, tiles
from tests.support.payloads import T0, at, batch, span
from tests.support.scenes import troubled_node

HOUR = -T0 % 3600  # The next whole hour, in seconds from T0.
THROTTLINGS = [(HOUR + 300, HOUR + 450), (HOUR + 2670, HOUR + 2820)]
BETWEEN = (HOUR + 600, HOUR + 2400)
NOTHING = "1 GPU on 1 node, with no incident, fault or throttling on record."


@pytest.fixture
def throttled(pages):
    """A GPU that was throttled by heat twice in one hour, for 150 s each time."""
    watch = pages(now=T0 + HOUR + 3600)

    def reasons(second):
        return 0x20 * any(first <= second <= last for first, last in THROTTLINGS)

    # In two batches that are counted apart, so that a period is put together from its parts.
    for seconds in (range(HOUR, HOUR + 360, 5), range(HOUR + 360, HOUR + 3601, 5)):
        watch.ingest.samples(batch(gpu(0, seconds, clock_event_reasons=reasons), host(seconds)))
        watch.run("counting")
    return watch


def periods(page):
    return [(flag["first"], flag["last"]) for flag in tiles(page["nodes"][0])["GPU 0"]["flags"]]


@pytest.mark.parametrize("node", [{}, {"node": "gpu-07"}])
@pytest.mark.parametrize("has_periods", [True, False])
def test_two_throttlings_stay_two_and_the_time_between_has_none(throttled, sql, has_periods, node):
    if not has_periods:  # As the rows of schema 0010 are.
        sql("UPDATE gpu_flags_hour SET periods_unix_ms = NULL")

    whole, between = (
        throttled.page("gpus", HOUR, HOUR + 3600, **node),
        throttled.page("gpus", *BETWEEN, **node),
    )

    assert periods(whole) == [(at(first), at(last)) for first, last in THROTTLINGS]
    assert (between["headline"], periods(between)) == (NOTHING, [])
    assert periods(throttled.page("gpus", HOUR + 400, HOUR + 900, **node)) == [
        (at(HOUR + 400), at(HOUR + 450))
    ]


def test_the_periods_outlast_their_samples_and_an_hour_without_periods_claims_no_more_than_it_knows(
    throttled, sql
):
    sql(f"DELETE FROM sample_chunks WHERE start_time NOT BETWEEN '{at(HOUR + 2300)}' AND '{at(HOUR + 2400)}'")
    assert throttled.page("gpus", *BETWEEN)["headline"] == NOTHING

    sql("UPDATE gpu_flags_hour SET periods_unix_ms = NULL")

    [flag] = tiles(throttled.page("gpus", HOUR, HOUR + 3600)["nodes"][0])["GPU 0"]["flags"]
    assert flag["extent"] == "at_times"
    headline = throttled.page("gpus", *BETWEEN)["headline"]
    assert headline == "1 GPU on 1 node: 1 GPU that may have had a fault or throttling."


def test_an_incident_that_ended_in_the_range_is_on_the_page(pages):
    watch = pages()
    watch.play([troubled_node(gpu_share_lost=0.35)], 600)
    watch.run("counting")

    whole, after = watch.page("gpus", 0, 600), watch.page("gpus", 480, 600)

    [node] = whole["nodes"]
    assert "1 node with an incident" in whole["headline"]
    assert [incident["cause"] for incident in node["incidents"]] == ["gpu_neighbor"]
    assert not any(tile["has_culprit"] for tile in tiles(node).values())  # It had left by the range's end.
    assert after["nodes"][0]["incidents"] == []


def test_samples_that_are_not_counted_yet_are_not_taken_for_sound(pages):
    watch = pages(now=T0 + 3600)
    watch.ingest.samples(batch(gpu(0, range(100, 130), clock_event_reasons=0x20), gpu(1), host()))

    assert "still being searched" in watch.page("gpus", 0, 3600)["headline"]


def test_a_replica_that_starts_later_in_the_hour_is_not_on_the_node_yet(pages):
    watch = pages(now=T0 + HOUR + 3600)
    watch.ingest.samples(batch(gpu(0, range(HOUR + 270, HOUR + 301))))
    watch.send([span(T0 + HOUR + 3000)], host_name="gpu-07")

    assert watch.page("gpus", HOUR, HOUR + 300)["nodes"][0]["deployments"] == []


@pytest.mark.parametrize("in_one_batch", [True, False])
def test_a_node_that_was_silent_for_part_of_the_range_is_not_all_clear(pages, in_one_batch):
    watch = pages(now=T0 + 3600)

    def send(*parts):
        for seconds in [[second for part in parts for second in part]] if in_one_batch else parts:
            watch.ingest.samples(batch(gpu(0, seconds), host(seconds)))
        watch.run("counting")

    send(range(0, 601, 30), range(630, 1201, 30), range(2401, 3601, 20), [3600])
    page = watch.page("gpus", 0, 3600)

    assert page["headline"] == "1 GPU on 1 node: 1 node without samples for part of the range."
    assert page["nodes"][0]["pauses"] == [[at(1200), at(2400)]]
    assert watch.page("gpus", 2500, 3600)["headline"] == NOTHING

    send(range(1230, 2400, 30))  # From the agent's spool.
    assert watch.page("gpus", 0, 3600)["headline"] == NOTHING

"""Tests reading a range from a real Prometheus."""

from itertools import pairwise

import pytest

from tailgauge.model.prometheus import PrometheusSource
from tailgauge.model.times import TimeRange
from tailgauge.readers.files import read_file
from tailgauge.readers.prometheus import histograms
from tailgauge.readers.recordings import gather_payloads
from tailgauge.service.prometheus.client import PrometheusClient
from tailgauge.service.prometheus.history import HistoryReader, NoEnginesError
from tests.support.prometheus import format_reply, running_prometheus
from tests.support.scraped_engines import (
    START_MS,
    ScrapedEngine,
    convert,
    count_totals,
    list_values,
    make_eventful_fleet,
    relabel,
    select_scope,
)

pytestmark = pytest.mark.long

END_MS = START_MS + 3_720_000


@pytest.fixture(scope="module")
def fleet():
    return make_eventful_fleet()


@pytest.fixture(scope="module")
def url(fleet, tmp_path_factory):
    with running_prometheus(tmp_path_factory.mktemp("prometheus"), fleet[0]) as url:
        yield url


@pytest.fixture(scope="module")
def expected_values(fleet):
    return list_values(convert(fleet[0], 60_000, START_MS, END_MS))


def read(url, *bounds_ms, stands_alone=False, **settings):
    """Reads each range between two bounds with a reader of its own, and returns the series and the notes."""
    all_series = []
    with PrometheusClient(PrometheusSource(url, **settings)) as client:
        for start_ms, end_ms in pairwise(bounds_ms):
            reader = HistoryReader(client)
            for page in reader.read(TimeRange(start_ms * 1000, end_ms * 1000), stands_alone):
                all_series += page.series
        reader.require_engines()
        return all_series, reader.describe()


def test_reading_buckets_by_the_minute_gives_the_samples_of_reading_all(url, fleet, expected_values):
    all_series, notes = read(url, START_MS, END_MS)

    assert list_values(all_series) == pytest.approx(expected_values)
    assert count_totals(all_series) == pytest.approx(fleet[1])
    assert notes == []


def test_other_ranges_give_the_very_same_samples(url):
    # The second bound is a scrape's very time, and by the fifth an engine has been down for 20 minutes.
    offsets_ms = [0, 31_234, 60_000, 790_000, 2_690_000, 2_700_001, 2_790_000, 3_720_000]

    in_parts, _ = read(url, *(START_MS + offset_ms for offset_ms in offsets_ms))

    assert list_values(in_parts) == list_values(read(url, START_MS, END_MS)[0])


@pytest.mark.parametrize("step_ms", [0, 300_000])
def test_a_range_that_stands_alone_counts_all_of_itself_and_no_more(url, fleet, step_ms, monkeypatch):
    monkeypatch.setattr(histograms, "_STEPS_BY_LENGTH_MS", {2**50: step_ms})
    start_ms, end_ms = START_MS + 100_000, START_MS + 3_200_000

    all_series, _ = read(url, start_ms, end_ms, stands_alone=True)

    assert count_totals(all_series) == pytest.approx(count_totals(convert(fleet[0], 0, start_ms, end_ms)))


def test_a_server_that_allows_few_samples_gives_the_same(fleet, expected_values, tmp_path):
    with running_prometheus(tmp_path, fleet[0], "--query.max-samples=1000") as url:
        all_series, _ = read(url, START_MS, END_MS)

    assert list_values(all_series) == pytest.approx(expected_values)


def test_a_selector_chooses_the_engines_and_a_name_replaces_theirs(url):
    all_series, _ = read(url, START_MS, START_MS + 300_000, selector="pod=a-0", deployment="chat")

    [engine] = select_scope(all_series, "engine")
    assert (engine.labels["pod"], engine.labels["kind"]) == ("a-0", "tensorrt-llm")
    assert {series.labels["deployment"] for series in all_series} == {"chat"}


def test_no_engines_is_an_error_that_says_what_was_sought(url):
    with pytest.raises(
        NoEnginesError, match=r'vllm:num_requests_running.* from 2026-.* with pod="typo"; check'
    ):
        read(url, START_MS, END_MS, selector='pod="typo"')


def test_a_gap_in_the_history_and_dropped_buckets_are_noted(tmp_path):
    engine = ScrapedEngine().run(20).run(80, up=None).run(20)
    without_buckets = [series for series in engine.series if "le" not in series.labels]

    with running_prometheus(tmp_path, without_buckets) as url:
        _, notes = read(url, START_MS, engine.time_ms)

    assert "no buckets of latency histograms for llama" in notes[0]
    assert "no engine has samples from 2026-09-21T14:20:00Z to 2026-09-21T14:40:15Z" in notes[1]


def test_of_two_jobs_the_one_that_keeps_buckets_counts(tmp_path):
    engine = ScrapedEngine().start().run(18)
    without_buckets = relabel([series for series in engine.series if "le" not in series.labels], job="a")

    with running_prometheus(tmp_path, engine.series + without_buckets) as url:
        all_series, _ = read(url, START_MS, START_MS + 300_000)

    assert count_totals(all_series) == pytest.approx(engine.totals)


def test_a_saved_reply_is_imported_as_the_samples_that_its_server_gives(url, fleet, tmp_path):
    (tmp_path / "reply.json").write_bytes(format_reply(fleet[0]))

    saved = gather_payloads(read_file(tmp_path / "reply.json")).series

    assert list_values(saved) == pytest.approx(list_values(read(url, START_MS, END_MS)[0]))


def test_a_history_that_is_shorter_than_the_range_is_noted(url):
    _, [note] = read(url, START_MS - 86_400_000, START_MS + 300_000)

    assert "only a part of the range, from 2026-09-21T14:15:01Z to 2026-09-21T14:19:46Z" in note
    assert "retention" in note

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tailgauge.model.samples import Samples
from tailgauge.model.times import PLAUSIBLE
from tailgauge.store.chunks import decode_chunk, encode_chunk
from tailgauge.store.samples import load_samples
from tailgauge_agent.protocol import METRICS
from tests.support.payloads import batch, series


@given(st.dictionaries(st.integers(0, 9999), st.floats(0, 2.0**40, width=32) | st.just(np.nan), min_size=1))
def test_a_chunk_gives_back_what_it_was_given(by_offset_ms):
    offsets_ms = np.array(sorted(by_offset_ms))
    values = np.array([by_offset_ms[offset] for offset in offsets_ms], np.float32)
    samples = Samples(20_000 + offsets_ms, offsets_ms + 1, {"gpu_memory_bytes": values})

    decoded = decode_chunk(20_000, encode_chunk(20_000, samples))

    np.testing.assert_array_equal(decoded.time_unix_ms, samples.time_unix_ms)
    np.testing.assert_array_equal(decoded.interval_ms, samples.interval_ms)
    np.testing.assert_array_equal(decoded.values.get("gpu_memory_bytes", values * np.nan), values)


def test_a_chunk_in_the_first_format_still_opens():
    samples = decode_chunk(
        20_000, bytes.fromhex("0102000200789c6364e064f805040c70d09000a60e7cbf0da2eceb5d5c00a4dc08ab")
    )

    assert (samples.time_unix_ms.tolist(), samples.interval_ms.tolist()) == ([20_250, 20_500], [250, 250])
    np.testing.assert_array_equal(samples.values["hbm_bandwidth_ratio"], [0.5, np.nan])
    assert samples.values["sm_clock_mhz"].tolist() == [1980, 1755]


def test_metric_codes_are_unique():
    assert len({metric.code for metric in METRICS.values()}) == len(METRICS)


def test_samples_are_stored_once_however_they_are_batched(database, service, sql):
    def send(seconds):
        reply = service.ingest.samples(
            batch(series("gpu", "GPU-a", seconds, sm_clock_mhz=lambda second: second))
        )
        return reply.stored, reply.duplicates

    assert [send(range(15, 25)), send(range(15, 25)), send(range(5, 20)), send(range(5, 30))] == [
        (10, 0),
        (0, 10),
        (10, 5),
        (5, 20),
    ]

    with database.snapshot() as connection:
        [stored] = load_samples(connection, "gpu-07", PLAUSIBLE)
    assert stored.samples.values["sm_clock_mhz"].tolist() == list(range(5, 30))
    assert sql("SELECT count(*) FROM sample_chunks") == [(3,)]


def test_a_process_has_a_series_per_gpu_and_the_latest_labels_win(service, sql):
    for second, deployment in ((9, "chat"), (1, "unknown_service")):
        labels = [{"gpu": gpu, "deployment": deployment} for gpu in ("GPU-a", "GPU-b")]
        service.ingest.samples(
            batch(*(series("process", "7:1", [second], one, cpu_cores=1) for one in labels))
        )

    assert sql("SELECT gpu, labels ->> 'deployment' FROM series ORDER BY 1") == [
        ("GPU-a", "chat"),
        ("GPU-b", "chat"),
    ]

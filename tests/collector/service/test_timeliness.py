"""A day that takes no new rows costs a batch only what lies in it."""

import pytest

from tailgauge.model.times import SECOND_US
from tailgauge.service.timeliness import timely_requests, timely_series
from tailgauge.store import days
from tests.support.payloads import T0, batch, export, read_batches, read_spans, series, span

DAY, NOW_US = 86400, T0 * SECOND_US
TOO_FAR = (days.MOST_DAYS_AHEAD + 1) * DAY


def kept_seconds(database, *offsets):
    arrivals = read_spans(export([span(T0 + one) for one in offsets])).arrivals()
    kept, skips = timely_requests(database, arrivals, NOW_US)
    return (kept.columns["end_unix_us"] // SECOND_US - T0).tolist(), [skip.reason for skip in skips]


def test_requests_too_far_ahead_are_left_out_wherever_they_stand(database):
    kept, reasons = kept_seconds(database, TOO_FAR, 0, TOO_FAR - DAY, TOO_FAR + 1, -9 * DAY)

    assert kept == [0, TOO_FAR - DAY, -9 * DAY]
    assert ["ahead of the collector's clock" in one for one in reasons] == [True, True]


def test_a_batch_that_would_open_too_many_old_days_opens_none(database, monkeypatch):
    monkeypatch.setattr(days, "MOST_OLD_DAYS", 2)
    assert kept_seconds(database, -9 * DAY) == ([-9 * DAY], [])

    kept, reasons = kept_seconds(database, -9 * DAY, -8 * DAY, -7 * DAY, 0)

    assert (kept, ["different days at most" in one for one in reasons]) == ([-9 * DAY, 0], [True, True])


def test_a_series_keeps_its_timely_samples_and_goes_if_it_has_none(database):
    mixed = series("gpu", "GPU-1", [0, 1, TOO_FAR], power_watts=[100, 200, 300])
    given = read_batches(batch(mixed, series("gpu", "GPU-2", [TOO_FAR], power_watts=1))).series()

    [kept], skips = timely_series(database, given, NOW_US)

    assert (kept.samples.time_unix_ms - T0 * 1000).tolist() == [0, 1000]
    assert (kept.samples.table.rows.tolist(), len(skips)) == ([pytest.approx([100, 200])], 2)

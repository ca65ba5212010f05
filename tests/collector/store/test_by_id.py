import pytest
import sqlalchemy as sa

from tailgauge.model.times import Range
from tailgauge.store import tables
from tailgauge.store.arrivals import save_requests
from tailgauge.store.by_id import Wanted, stored_days
from tailgauge.store.requests import find_requests
from tailgauge.store.views import load_mates
from tests.support.payloads import T0, export, read_spans, span

DAY = 86400
MIDNIGHT = T0 // DAY * DAY
STARTS = [
    MIDNIGHT + day * DAY + second for day in (0, 1, 2, 3, 4, 5, 6, 20) for second in (-9, 0, 3590, 3600)
]


@pytest.fixture
def stored(database):
    sent = [span(start, {"gen_ai.request.id": name}) for start in STARTS for name in ("same", f"r{start}")]
    save_requests(database, requests := read_spans(export(sent)).requests())
    return requests.frame


def test_a_request_is_found_by_either_id_in_whatever_hour_and_day(database, stored):
    with database.snapshot() as connection:
        for row in stored[stored["request_id"] != "same"].itertuples():
            for ids in ((row.trace_id, []), (None, ["unknown", row.request_id])):
                assert list(find_requests(connection, *ids, 5)["span_key"]) == [row.span_key]
        latest = find_requests(connection, None, ["same"], 20)

    ends_us = stored.loc[stored["request_id"] == "same", "end_unix_us"]
    assert list(latest["end_unix_us"]) == sorted(ends_us, reverse=True)[:20]


def test_a_shortened_id_comes_back_whole_and_so_does_one_that_was_stored_whole(database, sql):
    ids = ["chatcmpl-a", "chatcmpl-chatcmpl-b", "cmpl-c", "chatcmpl-old"]
    sent = [span(T0, {"gen_ai.request.id": one}) for one in [*ids, "\x01a"]] + [span(T0)]
    save_requests(database, read_spans(export(sent)).requests())
    sql("UPDATE requests SET request_id = 'chatcmpl-old' WHERE request_id = chr(1) || 'old'")

    with database.snapshot() as connection:
        assert [list(find_requests(connection, None, [one], 5)["request_id"]) for one in ids] == [
            [one] for one in ids
        ]
        mates = load_mates(connection, [], ids, Range(T0 * 10**6, (T0 + 7200) * 10**6))
    assert sorted(mates["request_id"]) == sorted(ids)
    assert sql("SELECT count(*) FROM requests WHERE length(request_id) = 2") == [(2,)]


def test_the_indexes_serve_both_ids(postgres, database, stored, sql):
    sql("""INSERT INTO requests (replica_id, end_time, span_key, trace_id, cohort_id, request_id)
        SELECT 1, (SELECT max(end_time) FROM requests), n, md5(n::text)::uuid, 1, n
        FROM generate_series(1, 60000) AS n; ANALYZE requests""")
    with database.snapshot() as connection:
        chosen = Wanted(connection, [b"t" * 16], ["r"]).within(next(stored_days(connection)))
        explain = lambda _, __, statement, given, *___: (f"EXPLAIN {statement}", given)  # noqa: E731
        sa.event.listen(connection, "before_cursor_execute", explain, retval=True)
        plan = connection.scalars(sa.select(tables.requests.c.request_id).where(chosen)).all()

    conditions = [line for line in plan if "Index Cond" in line]
    assert all(any(name in line for line in conditions) for name in ("uuid_hash", "hashtext")), plan

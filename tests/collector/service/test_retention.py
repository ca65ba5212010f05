from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tailgauge.cli.holding import Holder
from tailgauge.cli.importing import send_payloads
from tailgauge.cli.retention import run_retention
from tailgauge.client import Client
from tailgauge.model.config import Config
from tailgauge.model.retention import Data
from tailgauge.model.skips import Skip
from tailgauge.model.standings import Verdict
from tailgauge.model.times import DAY_US, PLAUSIBLE, SECOND_US, Range, floor_to
from tailgauge.readers.payloads import Batch
from tailgauge.service import queries
from tailgauge.service.counting import count
from tailgauge.service.retaining import enforce_retention
from tailgauge.store import days, dropping, partitions, tables, tallies
from tailgauge.store.arrivals import save_requests
from tailgauge.store.samples import save_samples
from tailgauge.store.skips import save_skips
from tailgauge_agent.errors import NotFoundError
from tests.support.compliance import FAILED, FIRST_TOKEN
from tests.support.payloads import T0, at, batch, export, read_batches, read_spans, series, span
from tests.support.scenes import troubled_node

DAY = 86400
T0_US = T0 * SECOND_US
MIDNIGHT_US = floor_to(T0_US, DAY_US)
HOUR = Range(T0_US, T0_US + 3600 * SECOND_US)
WEEK = "2026-W39"
OWN_PARTITIONS = "pg_class WHERE relispartition AND relnamespace = current_schema()::regnamespace"


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(partitions, "_OLD_KNOWN_SECONDS", -1)
    monkeypatch.setattr(dropping, "_PAUSES_SECONDS", [0])


def store(watch, spans, deployment="chat"):
    """As if they had come on time. Gives the replica's id."""
    requests = read_spans(export(spans, {"service.name": deployment})).requests()
    save_requests(watch.database, requests)
    return next(iter(requests.replicas))


def work_off(watch):
    watch.analyse()
    assert count(watch.database, PLAUSIBLE, watch.now_us(), 60)


def expire(watch, day):
    """Goes to so many days after T0, and lets retention mark and then drop."""
    watch.now = max(watch.now, T0 + day * DAY)
    work_off(watch)
    watch.now += 600
    watch.analyse()  # Sets evidence aside.
    for _ in range(2):
        watch.run("retention")
        watch.now += 600


def rows(sql, table="requests"):
    return sql(f"SELECT count(*) FROM {table}")[0][0]


def parts(sql, table="requests"):
    return rows(sql, f"pg_inherits WHERE inhparent = '{table}'::regclass")


def verdicts(watch):
    return {one.objective: one for one in watch.report(span=HOUR).objectives}


def objective(name, kind, rest):
    return f'[[objective]]\nname = "{name}"\nkind = "{kind}"\n{rest}\n'


def test_every_partitioned_table_has_a_retention(database, sql):
    covered = {table.name for own in dropping._TABLES.values() for table in own}

    assert covered == {name for (name,) in sql("SELECT relname FROM pg_class WHERE relkind = 'p'")}


def test_each_kind_goes_at_its_own_time_and_sums_outlive_requests(pages, sql):
    watch = pages(FIRST_TOKEN)
    store(watch, [span(T0 + n, {"gen_ai.request.id": f"r{n}"}, ttft=2 if n < 9 else 0.2) for n in range(300)])
    sampled = [series(scope, "x", range(60), sm_active_ratio=0.5) for scope in ("gpu", "process")]
    save_samples(watch.database, read_batches(batch(*sampled)).series())
    for digest in "ab":
        save_skips(watch.database, [Skip("odd", False, T0_US)], digest, T0_US)

    expire(watch, 14)
    assert (parts(sql), parts(sql, "sample_chunks")) == (1, 1)
    before, issued = queries.summary(watch.database, HOUR), watch.report(week=WEEK)
    expire(watch, 15)
    assert (parts(sql), parts(sql, "sample_chunks"), sql("SELECT scope FROM series")) == (1, 0, [("gpu",)])
    assert "Samples from before 2026-09-22 00:00 UTC have expired" in watch.page("gpus", 0, 30)["headline"]

    expire(watch, 36)
    save_skips(watch.database, [Skip("odd", False, T0_US)], "b", watch.now_us())
    after = queries.summary(watch.database, HOUR)
    [old], [new] = before.deployments, after.deployments
    assert (parts(sql), rows(sql, "skipped_spans"), after.skipped) == (0, 1, {"odd": 2})
    assert (old.exact, new.exact, new.requests) == (True, False, 300)
    assert new.ttft_seconds.p99 == pytest.approx(old.ttft_seconds.p99, rel=0.0051)
    assert watch.page("deployment", 70, 130, name="chat")["latencies"]["summary"]["requests"] == 120
    assert (verdicts(watch)["first-token"].good, verdicts(watch)["first-token"].total) == (291, 300)
    assert "have expired" in watch.http.get("/api/v1/requests?id=r1").json()["error"]
    assert watch.page("slowest", 0, 300)["headline"].startswith("Requests from before 2026-09-22")

    expire(watch, 440)
    assert rows(sql, OWN_PARTITIONS) == rows(sql, "series") == rows(sql, "skipped_spans") == 0
    assert watch.report(week=WEEK) == issued
    for ask in (
        lambda: watch.report(span=HOUR),
        lambda: watch.compliance.reporter.reissue(WEEK, None, watch.now_us()),
    ):
        with pytest.raises(NotFoundError, match="Roll-ups from before 2026-10-01"):
            ask()


def test_a_later_objective_is_counted_from_histograms_and_never_flattered(start, sql):
    watch = start("")
    # A tenth miss each of two limits, and the histograms cannot say whether they are the same tenth.
    spans = [span(T0 + n, ttft=2 if n < 30 else 0.5, tpot=0.1 if n >= 270 else 0.02) for n in range(300)]
    replica_id = store(watch, [*spans, span(T0, fields=FAILED)])
    expire(watch, 36)
    assert rows(sql) == 0
    latency = 'metric = "ttft"\nlimit = "{}"\npercentile = 85'
    watch.configure(
        # Without this, the silence since would keep any objective from being met.
        f'maintenance = [{{ reason = "Retired", start = {at(300)}, end = {at(40 * 86400)} }}]\n'
        + objective("clear", "latency", latency.format("1s"))
        + objective("close", "latency", latency.format("500ms"))
        + objective("tight", "latency", latency.format("100ms"))
        + objective("both", "goodput", 'ttft = "1s"\ntpot = "50ms"\ntarget_percent = 85')
    )

    found = verdicts(watch)

    assert (found["clear"].good, found["clear"].errors, found["clear"].total) == (270, 1, 301)
    assert {name: one.verdict for name, one in found.items()} == {
        "tail-ratio": Verdict.BREACHED,
        "clear": Verdict.MET,
        "close": Verdict.TOO_LITTLE_DATA,
        "tight": Verdict.BREACHED,
        "both": Verdict.TOO_LITTLE_DATA,
    }
    assert "30 requests expired before" in found["both"].reason
    with watch.database.transaction() as connection:
        tallies.forget_tallies(connection, replica_id)
    assert verdicts(watch) == found


def test_a_join_keeps_the_exact_counts_of_objectives_that_still_apply(start, sql):
    named = FIRST_TOKEN.replace("first-token", "named") + 'deployment = "chat"\n'
    watch = start(FIRST_TOKEN + named)
    replica_id = store(watch, [span(T0 + n, ttft=1) for n in range(200)])
    expire(watch, 36)

    sql("UPDATE replicas SET deployment = 'other'")
    with watch.database.transaction() as connection:
        tallies.forget_tallies(connection, replica_id)

    assert {name: one.good for name, one in verdicts(watch).items()} == {
        "first-token": 200,
        "tail-ratio": 200,
        "named": 0,
    }


def test_nothing_goes_before_it_is_worked_off_nor_while_it_is_read(pages, sql, database_url):
    watch = pages()
    store(watch, [span()])
    watch.now += 40 * DAY

    for waits_for, work in (
        ("counting", lambda: count(watch.database, PLAUSIBLE, watch.now_us(), 60)),
        ("the analysis", watch.analyse),
    ):
        watch.run("retention")
        assert watch.http.get("/api/v1/retention").json()["kept"][0]["next_drop"]["waits_for"] == waits_for
        assert rows(sql, "expired") == 0
        work()
    watch.run("retention", "retention")
    assert (rows(sql, "expired"), rows(sql)) == (1, 1)
    watch.configure('[retention]\nrequests = "forever"')
    watch.run("retention")
    assert rows(sql, "expired") == 0

    watch.configure("")
    with psycopg.connect(database_url) as reader:
        reader.execute("SELECT * FROM requests WHERE false")
        expire(watch, 41)
        assert rows(sql) == 1
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: enforce_retention(watch.database, Config(), watch.now_us()), "ab"))
    assert (parts(sql), sql("SELECT is_dropped FROM expired")) == (0, [(True,)])


def marked_day(watch):
    store(watch, [span()])
    watch.now += 40 * DAY
    work_off(watch)
    watch.run("retention")
    watch.now += 600


def test_a_drop_that_is_cut_short_is_not_taken_back(start, database_url, sql):
    watch = start("")
    watch.database.prepare(tables.gap_spans, [T0_US])
    marked_day(watch)
    with psycopg.connect(database_url) as reader:
        reader.execute("SELECT * FROM gap_spans")
        watch.run("retention")
    assert (parts(sql), parts(sql, "gap_spans")) == (0, 1)

    watch.configure('[retention]\nrequests = "forever"')
    watch.run("retention")

    assert "counted twice" in watch.ingest.traces(export([span()])).partial_success.error_message
    assert [one.requests for one in queries.summary(watch.database, HOUR).deployments] == [1]


def test_a_hold_on_a_marked_day_leaves_it_unexpired(pages, sql):
    marked_day(watch := pages())
    hold = {"kind": "requests", "name": "chat", "start": at(-DAY), "end": at(DAY)}
    watch.http.post("/api/v1/holds", json={"holds": [hold]}).raise_for_status()

    watch.run("retention")

    assert (rows(sql), rows(sql, "expired")) == (1, 0)


def test_a_start_without_the_config_keeps_the_retention_on_record(start, sql):
    start("").configure('[retention]\nrequests = "forever"')
    marked_day(watch := start(None))
    watch.run("retention")
    assert (rows(sql), rows(sql, "expired")) == (1, 0)

    start("")
    expire(watch, 41)
    assert rows(sql) == 0


def test_an_import_holds_only_its_own_minutes_until_it_is_released(pages, sql, capsys):
    watch = pages()
    store(watch, [span(T0 + n) for n in (-3600, 3600)])
    store(watch, [span(T0 + 30)], "other")
    url = str(watch.http.base_url)
    client = Client(url)
    payloads = [export([span(T0 + 10), span(T0 + 599)]), Batch(batch(series("gpu", "g", [5], power_watts=9)))]
    send_payloads(client, payloads, Holder(client))
    client.close()

    expire(watch, 36)
    assert (rows(sql), rows(sql, "sample_chunks")) == (2, 1)
    assert [one.requests for one in queries.summary(watch.database, PLAUSIBLE).deployments] == [4, 1]
    expire(watch, 440)
    assert [one.requests for one in queries.summary(watch.database, PLAUSIBLE).deployments] == [4]
    assert (rows(sql), rows(sql, "series")) == (2, 1)

    held = watch.http.get("/api/v1/retention").json()["holds"]
    assert [(one["name"], one["start"], one["end"]) for one in held] == [
        ("chat", at(0), at(600)),
        ("gpu-07", at(0), at(60)),
    ]
    run_retention([held[0]["id"]], url, as_json=False)
    printed = capsys.readouterr().out
    assert ("samples of gpu-07" in printed, "requests of chat" in printed) == (True, False)
    expire(watch, 441)
    assert (parts(sql), rows(sql, "sample_chunks"), rows(sql, "rollups_hour")) == (0, 1, 0)


def test_bad_holds_are_named(pages):
    http = pages().http

    def refusal(**changes):
        hold = {"kind": "requests", "name": "chat", "start": at(0), "end": at(60)} | changes
        reply = http.post("/api/v1/holds", json={"holds": [hold]})
        return reply.status_code, reply.json()

    assert refusal(name="a\0b") == (200, {"taken": 1})
    assert refusal(start="9999-12-31T23:00:00-12:00", end="9999-12-31T23:59:59-12:00")[0] == 200
    assert refusal(end=at(0)) == (400, {"error": "a hold's 'end' must be after its 'start'"})
    assert "10,000 days" in refusal(end="9999-12-31T23:59:59-12:00")[1]["error"]
    assert refusal(kind="rollups")[0] == refusal(start="2026-09-21T14:20:00")[0] == 400
    assert http.post("/api/v1/retention/releases", json={"ids": ["none"]}).status_code == 404


def test_a_dropped_day_takes_no_replay_but_takes_and_holds_a_newcomer(start, sql):
    watch = start("")
    store(watch, [span(T0 + day * DAY) for day in range(3)])
    expire(watch, 39)
    assert (parts(sql), rows(sql, "expired")) == (0, 1)

    replay = watch.ingest.traces(export([span(), span(T0 - DAY)])).partial_success
    watch.ingest.traces(export([span()], {"service.name": "new"}))
    expire(watch, 100)

    assert (replay.rejected_spans, "counted twice" in replay.error_message) == (1, True)
    assert rows(sql) == 2
    assert [one.requests for one in queries.summary(watch.database, PLAUSIBLE).deployments] == [4, 1]


def test_wild_times_open_a_bounded_number_of_days(database):
    def refused(offsets, database=database):
        asked = [(1, MIDNIGHT_US + one * DAY_US) for one in offsets]
        found = days.refused_days(database, tables.sample_chunks, asked, T0_US)
        return {(day_us - MIDNIGHT_US) // DAY_US: reason for (_, day_us), reason in found.items()}

    assert list(refused([-1, 0, 31, 32], database=None)) == [32]
    assert refused(range(-700, -1)) == {}
    too_many = refused(range(-800, 1))
    assert (set(too_many), "750 different days" in too_many[-800]) == (set(range(-800, -700)), True)
    assert refused([-3000]) == {}


@pytest.mark.long
def test_an_incident_and_its_evidence_outlive_their_rows_and_a_new_analysis(pages, sql):
    watch = pages(now=T0 + 600)
    spans, samples = troubled_node(gpu_share_lost=0.35).advance(T0 + 600)
    save_samples(watch.database, read_batches(samples).series())
    save_requests(watch.database, read_spans(spans).requests())
    work_off(watch)
    for _ in range(2):
        enforce_retention(watch.database, Config(), (watch.now + 40 * DAY + _ * 600) * SECOND_US)
    assert (rows(sql, "evidence"), rows(sql, "expired")) == (0, 0)

    def on_record():
        kept = ("incidents", "evidence", "replica_windows", "meters_minute", "meters_hour")
        return [sql(f"SELECT * FROM {table} ORDER BY 1, 2") for table in kept]

    expire(watch, 15)
    before = on_record()
    assert all(before) and not rows(sql, "sample_chunks")
    for queue in ("analysis_queue", "count_queue"):
        again = f"SELECT replica_id, '{at(0)}', '{at(600)}' FROM replicas"
        sql(f"INSERT INTO {queue} (replica_id, start_time, end_time) {again}")
    expire(watch, 36)

    assert (on_record(), rows(sql)) == (before, 0)
    assert watch.http.get("/api/v1/incidents/1/evidence").status_code == 200
    assert any("expired" in track["note"] for track in watch.page("incident", id=1)["tracks"])


def test_data_kinds_are_all_shown(pages):
    watch = pages('[retention]\nsamples = "forever"')
    store(watch, [span()])
    work_off(watch)

    requests, samples, rollups = watch.http.get("/api/v1/retention").json()["kept"]

    assert [one["kind"] for one in (requests, samples, rollups)] == list(Data)
    assert (requests["next_drop"]["due"], requests["bytes"] > 0) == ("2026-10-27T00:00:00Z", True)
    assert (samples["bytes"], samples["since"], rollups["days"], rollups["next_drop"]) == (
        0,
        None,
        None,
        None,
    )

"""Covers retention: when each kind of data is dropped, what still works afterwards, and what holds keep."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from tailgauge.cli.admin.retention import run_retention
from tailgauge.cli.files.import_holds import ImportHolds
from tailgauge.cli.files.importer import send_payloads
from tailgauge.client import CollectorClient
from tailgauge.model.config import CollectorConfig
from tailgauge.model.retention import DataKind
from tailgauge.model.slo.status import Verdict
from tailgauge.model.telemetry.skips import Skip
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, PLAUSIBLE_TIMES, SECOND_US, TimeRange, floor_to
from tailgauge.readers.payloads import SampleBatchPayload
from tailgauge.service.latency.fleet_summary import load_summary
from tailgauge.service.retention.enforcement import enforce_retention
from tailgauge.service.slo.counter import update_counts
from tailgauge.store.db import partitions, tables
from tailgauge.store.retention import partition_drop
from tailgauge.store.retention.writable_days import find_rejected_days
from tailgauge.store.slo import sli_counts
from tailgauge.store.telemetry.request_writer import save_requests
from tailgauge.store.telemetry.sample_writer import save_samples
from tailgauge.store.telemetry.skips import save_skips
from tailgauge_agent.shared.errors import NotFoundError
from tests.support.payloads import T0, at, batch, export, read_batches, read_spans, series, span
from tests.support.scenes import make_faulty_node
from tests.support.service.harness import FAILED_SPAN_FIELDS, FIRST_TOKEN_SLO

DAY_SECONDS = 86400
RETENTION_INTERVAL_SECONDS = 600
T0_US = T0 * SECOND_US
MIDNIGHT_US = floor_to(T0_US, DAY_US)
FIRST_HOUR = TimeRange(T0_US, T0_US + HOUR_US)
FIRST_WEEK = "2026-W39"
KEEP_REQUESTS_FOREVER = '[retention]\nrequests = "forever"'
ALL_PARTITIONS = "pg_class WHERE relispartition AND relnamespace = current_schema()::regnamespace"


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Takes out what depends on real time, since these tests move only the collector's clock."""
    monkeypatch.setattr(partitions, "_OLD_PARTITION_CACHE_SECONDS", -1)
    monkeypatch.setattr(partition_drop, "_ATTEMPT_PAUSES_SECONDS", [0])


def store_spans(harness, spans, deployment="chat"):
    """Stores spans as if they had arrived on time, and so without a hold. Returns their replica's id."""
    requests = read_spans(export(spans, {"service.name": deployment})).to_requests()
    save_requests(harness.database, requests)
    return next(iter(requests.replicas))


def finish_background_work(harness):
    harness.analyze()
    assert update_counts(harness.database, PLAUSIBLE_TIMES, harness.now_us(), 60)


def expire_until(harness, day):
    """Moves the clock to some days after T0, and lets retention mark and then drop what is due."""
    harness.now = max(harness.now, T0 + day * DAY_SECONDS)
    finish_background_work(harness)
    harness.now += RETENTION_INTERVAL_SECONDS
    harness.analyze()  # This pass saves the incidents' evidence.
    for _ in range(2):
        harness.run("retention")
        harness.now += RETENTION_INTERVAL_SECONDS


def store_and_mark_a_day(harness):
    """Stores a request, and lets retention mark its day. The next run of retention would drop it."""
    store_spans(harness, [span()])
    harness.now += 40 * DAY_SECONDS
    finish_background_work(harness)
    harness.run("retention")
    harness.now += RETENTION_INTERVAL_SECONDS


def count_rows(sql, table):
    return sql(f"SELECT count(*) FROM {table}")[0][0]


def count_partitions(sql, table):
    return count_rows(sql, f"pg_inherits WHERE inhparent = '{table}'::regclass")


def count_requests_by_deployment(harness, time_range=PLAUSIBLE_TIMES):
    return [deployment.requests for deployment in load_summary(harness.database, time_range).deployments]


def evaluate_objectives(harness):
    """Returns each objective's status in the first hour, by its name."""
    return {status.objective: status for status in harness.report(time_range=FIRST_HOUR).objectives}


def format_objective(name, kind, other_keys):
    return f'[[objective]]\nname = "{name}"\nkind = "{kind}"\n{other_keys}\n'


def test_every_partitioned_table_has_a_retention_limit(database, sql):
    covered = {table.name for kind_tables in partition_drop._TABLES_BY_KIND.values() for table in kind_tables}

    assert covered == {name for (name,) in sql("SELECT relname FROM pg_class WHERE relkind = 'p'")}


def test_each_kind_is_dropped_at_its_limit_and_rollups_outlive_requests(pages, sql):
    harness = pages(FIRST_TOKEN_SLO)
    spans = [
        span(T0 + second, {"gen_ai.request.id": f"r{second}"}, ttft=2 if second < 9 else 0.2)
        for second in range(300)
    ]
    store_spans(harness, spans)
    all_series = [series(scope, "x", range(60), sm_active_ratio=0.5) for scope in ("gpu", "process")]
    save_samples(harness.database, read_batches(batch(*all_series)).build_series())
    skip = Skip("odd", "a span", T0_US)
    for batch_digest in ("a", "b"):
        save_skips(harness.database, [skip], batch_digest, T0_US)

    expire_until(harness, day=14)
    assert (count_partitions(sql, "requests"), count_partitions(sql, "sample_chunks")) == (1, 1)
    [from_requests] = load_summary(harness.database, FIRST_HOUR).deployments
    issued_report = harness.report(week=FIRST_WEEK)

    expire_until(harness, day=15)
    assert (count_partitions(sql, "requests"), count_partitions(sql, "sample_chunks")) == (1, 0)
    assert sql("SELECT scope FROM series") == [("gpu",)]
    assert "Samples from before 2026-09-22 00:00 UTC have expired" in harness.page("gpus", 0, 30)["headline"]

    expire_until(harness, day=36)
    save_skips(harness.database, [skip], "b", harness.now_us())  # A replay must not count again.
    summary = load_summary(harness.database, FIRST_HOUR)
    [from_rollups] = summary.deployments
    assert count_partitions(sql, "requests") == 0
    assert (count_rows(sql, "skipped_spans"), summary.skipped) == (1, {"odd": 2})
    assert (from_requests.exact, from_rollups.exact, from_rollups.requests) == (True, False, 300)
    assert from_rollups.ttft_seconds.p99 == pytest.approx(from_requests.ttft_seconds.p99, rel=0.0051)
    # The range lies across two minutes, and both count in full.
    assert harness.page("deployment", 70, 130, name="chat")["latencies"]["summary"]["requests"] == 120
    first_token = evaluate_objectives(harness)["first-token"]
    assert (first_token.good, first_token.total) == (291, 300)
    assert "have expired" in harness.http.get("/api/v1/requests?id=r1").json()["error"]
    assert harness.page("slowest", 0, 300)["headline"].startswith("Requests from before 2026-09-22")

    expire_until(harness, day=440)
    assert [count_rows(sql, table) for table in (ALL_PARTITIONS, "series", "skipped_spans")] == [0, 0, 0]
    assert harness.report(week=FIRST_WEEK) == issued_report
    with pytest.raises(NotFoundError, match="Roll-ups from before 2026-10-01"):
        harness.report(time_range=FIRST_HOUR)
    with pytest.raises(NotFoundError, match="Roll-ups from before 2026-10-01"):
        harness.background_jobs.reporter.reissue(FIRST_WEEK, None, harness.now_us())


def test_an_objective_added_after_expiry_is_counted_from_histograms_and_never_met_by_guessing(start, sql):
    harness = start("")
    # A tenth miss each of two limits, and the histograms cannot tell whether those are the same requests.
    spans = [
        span(T0 + second, ttft=2 if second < 30 else 0.5, tpot=0.1 if second >= 270 else 0.02)
        for second in range(300)
    ]
    replica_id = store_spans(harness, [*spans, span(T0, fields=FAILED_SPAN_FIELDS)])
    expire_until(harness, day=36)
    assert count_rows(sql, "requests") == 0
    ttft_keys = 'metric = "ttft"\nlimit = "{}"\npercentile = 85'
    harness.configure(
        # Without this, the time without data since then would keep every objective from being met.
        f'maintenance = [{{ reason = "Retired", start = {at(300)}, end = {at(40 * DAY_SECONDS)} }}]\n'
        + format_objective("clear", "latency", ttft_keys.format("1s"))
        + format_objective("close", "latency", ttft_keys.format("500ms"))
        + format_objective("tight", "latency", ttft_keys.format("100ms"))
        + format_objective("both", "goodput", 'ttft = "1s"\ntpot = "50ms"\ntarget_percent = 85')
    )

    statuses = evaluate_objectives(harness)

    assert (statuses["clear"].good, statuses["clear"].errors, statuses["clear"].total) == (270, 1, 301)
    assert {name: status.verdict for name, status in statuses.items()} == {
        "tail-ratio": Verdict.BREACHED,
        "clear": Verdict.MET,
        "close": Verdict.TOO_LITTLE_DATA,
        "tight": Verdict.BREACHED,
        "both": Verdict.TOO_LITTLE_DATA,
    }
    assert "30 requests expired before" in statuses["both"].reason
    assert (statuses["both"].total, statuses["both"].attainment_ratio) == (271, 240 / 271)
    with harness.database.transaction() as connection:
        sli_counts.delete_other_deployments_counts(connection, replica_id)
    assert evaluate_objectives(harness) == statuses


def test_a_join_after_expiry_keeps_the_exact_counts_of_objectives_that_still_apply(start, sql):
    chat_only_slo = FIRST_TOKEN_SLO.replace("first-token", "chat-only") + 'deployment = "chat"\n'
    harness = start(FIRST_TOKEN_SLO + chat_only_slo)
    replica_id = store_spans(harness, [span(T0 + second, ttft=1) for second in range(200)])
    expire_until(harness, day=36)

    sql("UPDATE replicas SET deployment = 'other'")
    with harness.database.transaction() as connection:
        sli_counts.delete_other_deployments_counts(connection, replica_id)

    good_counts = {name: status.good for name, status in evaluate_objectives(harness).items()}
    assert good_counts == {"first-token": 200, "tail-ratio": 200, "chat-only": 0}


def test_nothing_is_dropped_before_it_is_counted_and_analyzed_or_while_it_is_read(pages, sql, database_url):
    harness = pages()
    store_spans(harness, [span()])
    harness.now += 40 * DAY_SECONDS

    def assert_retention_waits_for(work):
        harness.run("retention")
        assert harness.http.get("/api/v1/retention").json()["kept"][0]["next_drop"]["waits_for"] == work
        assert count_rows(sql, "expired") == 0

    assert_retention_waits_for("counting")
    update_counts(harness.database, PLAUSIBLE_TIMES, harness.now_us(), 60)
    assert_retention_waits_for("the analysis")
    harness.analyze()

    # The clock has not moved between these runs, so the day is only marked. Raising the limit saves it.
    harness.run("retention", "retention")
    assert (count_rows(sql, "expired"), count_rows(sql, "requests")) == (1, 1)
    harness.configure(KEEP_REQUESTS_FOREVER)
    harness.run("retention")
    assert count_rows(sql, "expired") == 0

    harness.configure("")
    with psycopg.connect(database_url) as reader:
        reader.execute("SELECT * FROM requests WHERE false")
        expire_until(harness, day=41)
        assert count_rows(sql, "requests") == 1
    with ThreadPoolExecutor(2) as collectors:
        runs = [
            collectors.submit(enforce_retention, harness.database, CollectorConfig(), harness.now_us())
            for _ in range(2)
        ]
    assert [run.exception() for run in runs] == [None, None]
    assert count_partitions(sql, "requests") == 0
    assert sql("SELECT is_dropped FROM expired") == [(True,)]


def test_raising_the_limit_does_not_take_back_a_drop_that_was_interrupted(start, database_url, sql):
    harness = start("")
    harness.database.ensure_partitions(tables.gap_spans, [T0_US])
    store_and_mark_a_day(harness)
    with psycopg.connect(database_url) as reader:
        reader.execute("SELECT * FROM gap_spans")
        harness.run("retention")
    assert (count_partitions(sql, "requests"), count_partitions(sql, "gap_spans")) == (0, 1)

    harness.configure(KEEP_REQUESTS_FOREVER)
    harness.run("retention")

    assert "counted twice" in harness.ingest.accept_traces(export([span()])).partial_success.error_message
    assert count_requests_by_deployment(harness, FIRST_HOUR) == [1]


def test_a_hold_on_a_marked_day_saves_it(pages, sql):
    harness = pages()
    store_and_mark_a_day(harness)
    hold = {"kind": "requests", "name": "chat", "start": at(-DAY_SECONDS), "end": at(DAY_SECONDS)}
    harness.http.post("/api/v1/holds", json={"holds": [hold]}).raise_for_status()

    harness.run("retention")

    assert (count_rows(sql, "requests"), count_rows(sql, "expired")) == (1, 0)


def test_a_collector_without_a_config_file_keeps_the_last_configured_limits(start, sql):
    start("").configure(KEEP_REQUESTS_FOREVER)
    harness = start(None)
    store_and_mark_a_day(harness)
    harness.run("retention")
    assert (count_rows(sql, "requests"), count_rows(sql, "expired")) == (1, 0)

    start("")  # Another collector has a config file, with the default limits.
    expire_until(harness, day=41)
    assert count_rows(sql, "requests") == 0


def test_an_import_holds_only_its_minutes_until_it_is_released(pages, sql, capsys):
    harness = pages()
    store_spans(harness, [span(T0 - 3600), span(T0 + 3600)])
    store_spans(harness, [span(T0 + 30)], "other")
    url = str(harness.http.base_url)
    payloads = [
        export([span(T0 + 10), span(T0 + 599)]),
        SampleBatchPayload(batch(series("gpu", "g", [5], power_watts=9))),
    ]
    with closing(CollectorClient(url)) as client:
        send_payloads(client, payloads, ImportHolds(client))

    expire_until(harness, day=36)
    assert (count_rows(sql, "requests"), count_rows(sql, "sample_chunks")) == (2, 1)
    assert count_requests_by_deployment(harness) == [4, 1]
    expire_until(harness, day=440)
    assert count_requests_by_deployment(harness) == [4]  # A hold keeps its replica's roll-ups of the day.
    assert (count_rows(sql, "requests"), count_rows(sql, "series")) == (2, 1)

    holds = harness.http.get("/api/v1/retention").json()["holds"]
    assert [(hold["name"], hold["start"], hold["end"]) for hold in holds] == [
        ("chat", at(0), at(600)),
        ("gpu-07", at(0), at(60)),
    ]
    run_retention([holds[0]["id"]], url, as_json=False)
    output = capsys.readouterr().out
    assert "samples of gpu-07" in output
    assert "requests of chat" not in output
    expire_until(harness, day=441)
    assert count_partitions(sql, "requests") == 0
    assert (count_rows(sql, "sample_chunks"), count_rows(sql, "rollups_hour")) == (1, 0)


def test_invalid_holds_are_rejected_with_their_cause(pages):
    http = pages().http

    def post_hold(**changes):
        hold = {"kind": "requests", "name": "chat", "start": at(0), "end": at(60)} | changes
        return http.post("/api/v1/holds", json={"holds": [hold]})

    odd_name = post_hold(name="a\0b")
    assert (odd_name.status_code, odd_name.json()) == (200, {"taken": 1})
    assert post_hold(start="9999-12-31T23:00:00-12:00", end="9999-12-31T23:59:59-12:00").status_code == 200
    empty = post_hold(end=at(0))
    assert (empty.status_code, empty.json()) == (400, {"error": "a hold's 'end' must be after its 'start'"})
    assert "10,000 days" in post_hold(end="9999-12-31T23:59:59-12:00").json()["error"]
    assert post_hold(kind="rollups").status_code == 400
    assert post_hold(start="2026-09-21T14:20:00").status_code == 400
    assert http.post("/api/v1/retention/releases", json={"ids": ["none"]}).status_code == 404


def test_a_dropped_day_rejects_a_replay_but_accepts_and_holds_a_new_replica(start, sql):
    harness = start("")
    store_spans(harness, [span(T0 + day * DAY_SECONDS) for day in range(3)])
    expire_until(harness, day=39)
    assert (count_partitions(sql, "requests"), count_rows(sql, "expired")) == (0, 1)

    # Only the first of these two spans lies on a day from which this replica has lost rows.
    replay = harness.ingest.accept_traces(export([span(), span(T0 - DAY_SECONDS)])).partial_success
    harness.ingest.accept_traces(export([span()], {"service.name": "new"}))
    expire_until(harness, day=100)

    assert replay.rejected_spans == 1
    assert "counted twice" in replay.error_message
    assert count_rows(sql, "requests") == 2
    assert count_requests_by_deployment(harness) == [4, 1]


def test_wrong_timestamps_can_open_only_a_limited_number_of_days(database):
    def find_rejections(day_offsets, database=database):
        """Returns the reason for each rejected day, by its distance from today."""
        node_days = [(1, MIDNIGHT_US + offset * DAY_US) for offset in day_offsets]
        reasons = find_rejected_days(database, tables.sample_chunks, node_days, T0_US)
        return {(day_us - MIDNIGHT_US) // DAY_US: reason for (_, day_us), reason in reasons.items()}

    # Recent and future days must be decided without the database.
    assert list(find_rejections([-1, 0, 31, 32], database=None)) == [32]
    assert find_rejections(range(-700, -1)) == {}
    too_many = find_rejections(range(-800, 1))
    assert set(too_many) == set(range(-800, -700))
    assert "750 different days" in too_many[-800]
    assert find_rejections([-3000]) == {}


@pytest.mark.long
def test_an_incident_and_its_evidence_outlive_their_raw_data_and_a_new_analysis(pages, sql):
    harness = pages(now=T0 + 600)
    spans, samples = make_faulty_node(gpu_share_lost=0.35).advance(T0 + 600)
    save_samples(harness.database, read_batches(samples).build_series())
    save_requests(harness.database, read_spans(spans).to_requests())
    finish_background_work(harness)
    # Nothing expires while the evidence has not been saved.
    overdue_us = harness.now_us() + 40 * DAY_US
    enforce_retention(harness.database, CollectorConfig(), overdue_us)
    enforce_retention(harness.database, CollectorConfig(), overdue_us + 10 * MINUTE_US)
    assert (count_rows(sql, "evidence"), count_rows(sql, "expired")) == (0, 0)

    def dump_results():
        result_tables = ("incidents", "evidence", "replica_windows", "meters_minute", "meters_hour")
        return [sql(f"SELECT * FROM {table} ORDER BY 1, 2") for table in result_tables]

    expire_until(harness, day=15)
    results_before = dump_results()
    assert all(results_before)
    assert count_rows(sql, "sample_chunks") == 0
    for queue in ("analysis_queue", "count_queue"):
        sql(f"""
            INSERT INTO {queue} (replica_id, start_time, end_time)
            SELECT replica_id, '{at(0)}', '{at(600)}' FROM replicas
        """)
    expire_until(harness, day=36)

    assert dump_results() == results_before
    assert count_rows(sql, "requests") == 0
    assert harness.http.get("/api/v1/incidents/1/evidence").status_code == 200
    assert any("expired" in track["note"] for track in harness.page("incident", id=1)["tracks"])


def test_the_status_lists_every_kind_of_data(pages):
    harness = pages('[retention]\nsamples = "forever"')
    store_spans(harness, [span()])
    finish_background_work(harness)

    statuses = harness.http.get("/api/v1/retention").json()["kept"]

    requests, samples, rollups = statuses
    assert [status["kind"] for status in statuses] == list(DataKind)
    assert requests["next_drop"]["due"] == "2026-10-27T00:00:00Z"
    assert requests["bytes"] > 0
    assert (samples["bytes"], samples["since"]) == (0, None)
    assert (rollups["days"], rollups["next_drop"]) == (None, None)

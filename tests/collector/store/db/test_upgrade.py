"""Covers upgrades: data that was stored under an earlier schema is complete after the migrations."""

from contextlib import closing

import pytest
from alembic import command
from alembic.config import Config

from tailgauge.bundled import find_bundled_folder
from tailgauge.model.config import CollectorConfig
from tailgauge.model.times import DAY_US, MINUTE_US, PLAUSIBLE_TIMES, SECOND_US, TimeRange
from tailgauge.service.latency.fleet_summary import load_summary
from tailgauge.service.latency.request_lookup import explain_stored_requests
from tailgauge.service.retention.enforcement import enforce_retention
from tailgauge.store.db import tables
from tailgauge.store.db.database import Database
from tailgauge.store.db.migration import migrate
from tailgauge.store.diagnosis.tail_digests import TailDigests, update_tail_digests
from tailgauge.store.diagnosis.window_rollups import roll_up_windows
from tailgauge.store.retention.holds import list_holds, release_holds
from tailgauge.store.slo import count_queue
from tailgauge.store.telemetry import rollups
from tailgauge.store.telemetry.request_writer import save_requests
from tailgauge.store.telemetry.sample_writer import save_samples
from tests.support.payloads import T0, batch, export, read_batches, read_spans, series, span
from tests.support.service.harness import FAILED_SPAN_FIELDS, FIRST_TOKEN_SLO, CollectorHarness

# The columns that today's code writes and that an earlier schema lacks: their types, by table and name.
USED_TIME_COLUMNS = {"first_time": "timestamptz", "last_time": "timestamptz"}
ADDED_AFTER_0010 = {
    "cohorts": {"failure": "text", **USED_TIME_COLUMNS},
    "replicas": {"view": "text", **USED_TIME_COLUMNS},
    "series": {"sampled_unix_ms": "int8multirange"},
}
ADDED_AFTER_0003 = ADDED_AFTER_0010 | {
    "rollups_pending": {"gap_tokens": "bigint"},
    "rollups_minute": {"gap_tokens": "bigint"},
    "rollups_hour": {"gap_tokens": "bigint"},
    "replicas": {
        **dict.fromkeys(["vantage", "source", "model", "provisional_name", "role"], "text"),
        "follows": "boolean",
        **ADDED_AFTER_0010["replicas"],
    },
}


def upgrade_to_revision(revision, database):
    """Applies the migrations up to this one, and no further."""
    config = Config()
    config.set_main_option("script_location", str(find_bundled_folder("migrations")))
    with database.transaction() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, revision)


def write_to_old_schema(sql, write, newer_columns=ADDED_AFTER_0003):
    """Lets today's code write to an earlier schema, by adding the newer columns only while `write` runs."""
    for table, columns in newer_columns.items():
        additions = ", ".join(f"ADD {name} {column_type}" for name, column_type in columns.items())
        sql(f"ALTER TABLE {table} {additions}")
    write()
    for table, columns in newer_columns.items():
        removals = ", ".join(f"DROP {name}" for name in columns)
        sql(f"ALTER TABLE {table} {removals}")


def save_spans(database, spans, resource=None):
    save_requests(database, read_spans(export(spans, resource)).to_requests())


def save_and_fold_spans(database, spans, resource=None):
    save_spans(database, spans, resource)
    rollups.fold_pending(database)


def test_data_from_before_retention_existed_is_held_until_it_is_released(database_url, sql):
    with closing(Database(database_url)) as database:
        upgrade_to_revision("0006", database)
        spans = [span(), span(T0 + 9 * 86400)]
        write_to_old_schema(sql, lambda: save_spans(database, spans), ADDED_AFTER_0010)
        migrate(database)
        sql("TRUNCATE rollups_pending, analysis_queue")  # Retention would wait for this work.

        def count_requests_after(years):
            now_us = T0 * SECOND_US + years * 365 * DAY_US
            enforce_retention(database, CollectorConfig(), now_us)
            enforce_retention(database, CollectorConfig(), now_us + 10 * MINUTE_US)
            [(request_count,)] = sql("SELECT count(*) FROM requests")
            return request_count

        assert count_requests_after(years=2) == 2
        assert sql("SELECT count(*) FROM replicas") == [(1,)]
        with database.transaction() as connection:
            [hold] = list_holds(connection)
            release_holds(connection, [hold.id])
        assert hold.reasons == ["upgrade"]
        assert count_requests_after(years=3) == 0
        assert sql("SELECT count(*) FROM replicas") == [(0,)]


def test_old_windows_get_the_same_tail_digests_as_new_ones_would(database_url, sql):
    two_hours = TimeRange(T0 * SECOND_US, (T0 + 7200) * SECOND_US)
    with closing(Database(database_url)) as database:
        upgrade_to_revision("0006", database)
        for table in (tables.replica_windows, tables.replica_steps):
            database.ensure_partitions(table, two_hours)
        sql(f"""
            INSERT INTO replica_windows
                (replica_id, start_time, decoded_tokens, observed_tpot_seconds, slowest_tpot_seconds)
            SELECT 1, to_timestamp({T0} + 5 * n), 9, 0.02, n * 37 % 1000 FROM generate_series(0, 999) AS n
        """)
        with database.transaction() as connection:
            roll_up_windows(connection, 1, two_hours)
        migrate(database)
        migrated_digests = sql("DELETE FROM tails_hour RETURNING *")
        with database.transaction() as connection:
            update_tail_digests(connection, 1, two_hours)
            weights = TailDigests(connection, [1], two_hours).unpack_windows([1])["weight"]

    assert sorted(migrated_digests) == sorted(sql("SELECT * FROM tails_hour"))
    assert weights.sum() == 1000
    assert len(weights) < 60


def test_the_first_schemas_requests_windows_and_incidents_can_be_read(database_url, sql):
    spans = [span(T0 + second, {"gen_ai.request.id": f"cmpl-{second}"}) for second in range(5)]
    with closing(Database(database_url)) as database:
        upgrade_to_revision("0001", database)
        write_to_old_schema(sql, lambda: save_spans(database, spans))
        sql("CREATE TABLE old_windows PARTITION OF replica_windows DEFAULT")
        sql(
            f"INSERT INTO replica_windows SELECT replica_id, to_timestamp({T0}), 50, 0.02, 0.01 FROM replicas"
        )
        sql(f"""
            INSERT INTO incidents
                (replica_id, start_time, seen_until, is_open, cause, slowdown, culprit, summary, updated_at)
            SELECT replica_id, to_timestamp({T0}), to_timestamp({T0 + 9}), false, 'cpu_neighbor', 2.0,
                '{{"pid": "202", "name": "hog", "pod": null, "deployment": null}}', 'As it was.', now()
            FROM replicas
        """)

        migrate(database)

        summary = load_summary(database, PLAUSIBLE_TIMES)
        [explanation] = explain_stored_requests(database, "cmpl-3").requests

    [deployment] = summary.deployments
    [incident] = summary.incidents
    assert (deployment.requests, deployment.coverage.diagnosed_seconds) == (5, 5)
    assert (incident.cause, incident.slowdown, incident.culprit.name) == ("cpu_neighbor", 2, "hog")
    assert incident.summary == "As it was."
    assert (incident.requests, incident.responsible, incident.evidence) == (None, "unknown", [])
    assert (explanation.end.timestamp(), explanation.incidents) == (T0 + 3, [incident])


def test_the_second_schemas_data_gets_sli_counts_and_usage(database_url, tmp_path, monkeypatch, sql):
    spans = [span(T0 + index / 4, ttft=3.0 if index < 9 else 0.2) for index in range(200)]
    engine = series("engine", "e", range(1, 61), {"deployment": "chat"}, requests_finished_per_second=4)
    engine_series = read_batches(batch(engine)).build_series()
    with closing(Database(database_url)) as database:
        upgrade_to_revision("0002", database)
        with monkeypatch.context() as patch:
            # That schema has neither this queue nor the tables of totals.
            patch.setattr(count_queue, "enqueue", lambda *_: None)
            patch.setattr(tables, "TOTALS_BY_STEP", {})
            write_to_old_schema(sql, lambda: save_samples(database, engine_series), ADDED_AFTER_0010)
            write_to_old_schema(sql, lambda: save_and_fold_spans(database, spans, {"host.name": "gpu-07"}))

        migrate(database)

        harness = CollectorHarness(database, tmp_path, FIRST_TOKEN_SLO, T0 + 600)
        [status] = harness.get_slo_statuses("first-token")

    assert (status.good, status.total, status.coverage.finished) == (191, 200, 240)


def test_the_fourth_schemas_rollups_get_the_totals_that_folding_would_have_given(
    database_url, monkeypatch, sql
):
    spans = [
        span(
            T0 + number * 700,
            {"tailgauge.tenant": f"t{number % 3}"},
            FAILED_SPAN_FIELDS if number % 9 == 0 else {},
            tpot=number / 900,
            prompt=number * 9,
        )
        for number in range(1, 300)
    ]
    with closing(Database(database_url)) as database:
        upgrade_to_revision("0004", database)
        with monkeypatch.context() as patch:
            # That schema has no totals, and so none of their cohorts.
            patch.setattr(tables, "TOTALS_BY_STEP", {})
            patch.setattr(rollups, "save_cohorts", lambda *_: None)
            write_to_old_schema(sql, lambda: save_and_fold_spans(database, spans[::2]), ADDED_AFTER_0010)

        migrate(database)

        save_and_fold_spans(database, spans[1::2])
        [from_requests] = load_summary(database, PLAUSIBLE_TIMES, max_exact_requests=999).deployments
        [from_totals] = load_summary(database, PLAUSIBLE_TIMES, max_exact_requests=0).deployments

    assert (from_totals.requests, from_totals.errors, from_totals.exact) == (299, 33, False)
    assert dict(from_totals.tpot_seconds) == pytest.approx(dict(from_requests.tpot_seconds), rel=0.0051)
    for table in tables.TOTALS_BY_STEP.values():
        assert sql(f"SELECT sum(requests), count(DISTINCT cohort_id) FROM {table.name}") == [(299, 2)]

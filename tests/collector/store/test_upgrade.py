"""Data that an earlier schema holds opens whole after the migrations."""

from contextlib import closing

import pytest
from alembic import command
from alembic.config import Config

from tailgauge.bundled import bundled_folder
from tailgauge.model.config import Config as Retained
from tailgauge.model.times import PLAUSIBLE, SECOND_US, Range
from tailgauge.service import lookups, queries
from tailgauge.service.retaining import enforce_retention
from tailgauge.store import count_queue, rollups, tables
from tailgauge.store.arrivals import save_requests
from tailgauge.store.database import Database
from tailgauge.store.holds import list_holds, release_holds
from tailgauge.store.samples import save_samples
from tailgauge.store.schema import migrate
from tailgauge.store.steps import add_up_steps
from tailgauge.store.tails import Digests, digest_hours
from tests.support.compliance import FAILED, FIRST_TOKEN, Watch
from tests.support.payloads import T0, batch, export, read_batches, read_spans, series, span


def upgrade_to(revision, database):
    config = Config()
    config.set_main_option("script_location", str(bundled_folder("migrations")))
    with database.transaction() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, revision)


USED_TIMES = dict.fromkeys(["first_time", "last_time"], "timestamptz")
ADDED_AFTER_0010 = {
    "cohorts": {"failure": "text"} | USED_TIMES,
    "replicas": {"view": "text"} | USED_TIMES,
    "series": {"sampled_unix_ms": "int8multirange"},
}
ADDED_AFTER_0003 = ADDED_AFTER_0010 | {
    **{f"rollups_{name}": {"gap_tokens": "bigint"} for name in ("pending", "minute", "hour")},
    "replicas": dict.fromkeys(["vantage", "source", "model", "provisional_name", "role"], "text")
    | {"follows": "boolean"}
    | ADDED_AFTER_0010["replicas"],
}


def as_it_was_written(sql, write, newer=ADDED_AFTER_0003):
    """Today's code writes, to tables that have today's columns only for as long as that takes."""
    for table, columns in newer.items():
        sql(f"ALTER TABLE {table} " + ", ".join(f"ADD {name} {kind}" for name, kind in columns.items()))
    write()
    for table, columns in newer.items():
        sql(f"ALTER TABLE {table} " + ", ".join(f"DROP {name}" for name in columns))


def test_what_was_stored_before_retention_is_held_until_it_is_released(database_url, sql):
    with closing(Database(database_url)) as database:
        upgrade_to("0006", database)
        requests = read_spans(export([span(), span(T0 + 9 * 86400)])).requests()
        as_it_was_written(sql, lambda: save_requests(database, requests), ADDED_AFTER_0010)
        migrate(database)
        sql("TRUNCATE rollups_pending, analysis_queue")

        def left_after(years):
            for minutes in (0, 10):
                enforce_retention(database, Retained(), (T0 + years * 365 * 86400 + minutes * 60) * SECOND_US)
            return sql("SELECT count(*) FROM requests")

        assert (left_after(2), sql("SELECT count(*) FROM replicas")) == ([(2,)], [(1,)])
        with database.transaction() as connection:
            [hold] = list_holds(connection)
            release_holds(connection, [hold.id])
        assert (hold.reasons, left_after(3)) == (["upgrade"], [(0,)])
        assert sql("SELECT count(*) FROM replicas") == [(0,)]


def test_older_windows_get_the_digests_that_new_ones_would(database_url, sql):
    hours = Range(T0 * SECOND_US, (T0 + 7200) * SECOND_US)
    with closing(Database(database_url)) as database:
        upgrade_to("0006", database)
        for table in (tables.replica_windows, tables.replica_steps):
            database.prepare(table, hours)
        sql(f"""
            INSERT INTO replica_windows
                (replica_id, start_time, decoded_tokens, observed_tpot_seconds, slowest_tpot_seconds)
            SELECT 1, to_timestamp({T0} + 5 * n), 9, 0.02, n * 37 % 1000 FROM generate_series(0, 999) AS n
        """)
        with database.transaction() as connection:
            add_up_steps(connection, 1, hours)
        migrate(database)
        migrated = sql("DELETE FROM tails_hour RETURNING *")
        with database.transaction() as connection:
            digest_hours(connection, 1, hours)
            weights = Digests(connection, [1], hours).windows_of([1])["weight"]

    assert sorted(migrated) == sorted(sql("SELECT * FROM tails_hour"))
    assert (weights.sum(), len(weights) < 60) == (1000, True)


def test_the_first_schemas_requests_windows_and_incidents(database_url, sql):
    spans = [span(T0 + n, {"gen_ai.request.id": f"cmpl-{n}"}) for n in range(5)]
    with closing(Database(database_url)) as database:
        upgrade_to("0001", database)
        as_it_was_written(sql, lambda: save_requests(database, read_spans(export(spans)).requests()))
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

        summary = queries.summary(database, PLAUSIBLE)
        [found] = lookups.explain_requests(database, "cmpl-3").requests

    [deployment], [incident] = summary.deployments, summary.incidents
    assert (deployment.requests, deployment.coverage.diagnosed_seconds) == (5, 5)
    assert (incident.cause, incident.slowdown, incident.culprit.name, incident.summary) == (
        "cpu_neighbor",
        2,
        "hog",
        "As it was.",
    )
    assert (incident.requests, incident.responsible, incident.evidence) == (None, "unknown", [])
    assert (found.end.timestamp() * SECOND_US, found.incidents) == ((T0 + 3) * SECOND_US, [incident])


def test_what_the_second_schema_holds_is_counted_and_metered(database_url, tmp_path, monkeypatch, sql):
    spans = export(
        [span(T0 + n / 4, ttft=3.0 if n < 9 else 0.2) for n in range(200)], {"host.name": "gpu-07"}
    )
    engine = series("engine", "e", range(1, 61), {"deployment": "chat"}, requests_finished_per_second=4)
    with closing(Database(database_url)) as database:
        upgrade_to("0002", database)
        with monkeypatch.context() as patch:
            patch.setattr(count_queue, "enqueue", lambda *_: None)  # That schema has no such queue.
            patch.setattr(tables, "TOTALS", {})
            as_it_was_written(
                sql,
                lambda: save_samples(database, read_batches(batch(engine)).series()),
                ADDED_AFTER_0010,
            )
            as_it_was_written(
                sql,
                lambda: (
                    save_requests(database, read_spans(spans).requests()),
                    rollups.fold_pending(database),
                ),
            )

        migrate(database)

        [standing] = Watch(database, tmp_path, FIRST_TOKEN, T0 + 600).standings("first-token")

    assert (standing.good, standing.total, standing.coverage.finished) == (191, 200, 240)


def test_the_fourth_schemas_sums_give_the_totals_that_folding_would_have(database_url, monkeypatch, sql):
    spans = [
        span(
            T0 + n * 700,
            {"tailgauge.tenant": f"t{n % 3}"},
            FAILED if n % 9 == 0 else {},
            tpot=n / 900,
            prompt=n * 9,
        )
        for n in range(1, 300)
    ]
    with closing(Database(database_url)) as database:
        upgrade_to("0004", database)
        older = read_spans(export(spans[::2])).requests()
        with monkeypatch.context() as patch:
            patch.setattr(tables, "TOTALS", {})
            patch.setattr(rollups, "save_cohorts", lambda *_: None)
            as_it_was_written(
                sql,
                lambda: (save_requests(database, older), rollups.fold_pending(database)),
                ADDED_AFTER_0010,
            )

        migrate(database)

        save_requests(database, read_spans(export(spans[1::2])).requests())
        rollups.fold_pending(database)
        [exact], [summed] = (
            queries.summary(database, PLAUSIBLE, None, most).deployments for most in (999, 0)
        )

    assert (summed.requests, summed.errors, summed.exact) == (299, 33, False)
    assert summed.tpot_seconds.model_dump() == pytest.approx(exact.tpot_seconds.model_dump(), rel=0.0051)
    for table in tables.TOTALS.values():
        assert sql(f"SELECT sum(requests), count(DISTINCT cohort_id) FROM {table.name}") == [(299, 2)]

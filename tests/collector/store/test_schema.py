from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa

from tailgauge.store import tables
from tailgauge.store.arrivals import save_requests
from tailgauge.store.database import Database
from tailgauge.store.schema import migrate
from tailgauge_agent.errors import TailgaugeError
from tests.support.payloads import T0, export, read_spans, span


def test_the_migrations_build_the_tables_that_queries_expect(database):
    with database.transaction() as connection:
        inspector = sa.inspect(connection)

        def spelled(kind):
            return kind.compile(connection.dialect)

        assert set(inspector.get_table_names()) == {*tables.metadata.tables, "tailgauge_version"}
        for name, table in tables.metadata.tables.items():
            built = {column["name"]: spelled(column["type"]) for column in inspector.get_columns(name)}
            assert built == {column.name: spelled(column.type) for column in table.c}
            assert set(inspector.get_pk_constraint(name)["constrained_columns"]) == set(
                table.primary_key.columns.keys()
            )


def test_migrating_again_keeps_the_data(database, service, sql):
    service.ingest.traces(export([span()]))

    migrate(database)

    assert sql("SELECT count(*) FROM requests") == [(1,)]


def test_a_database_from_a_newer_release_is_refused(database, sql):
    sql("UPDATE tailgauge_version SET version_num = '9999'")

    with pytest.raises(TailgaugeError, match="newer tailgauge"):
        migrate(database)


def test_requests_land_in_a_partition_per_utc_day_whatever_the_servers_zone(
    admin, database_name, database_url, sql
):
    admin.execute(f"ALTER DATABASE {database_name} SET timezone = 'Pacific/Auckland'")
    midnight = T0 // 86400 * 86400
    with closing(Database(database_url)) as database:
        migrate(database)
        save_requests(database, read_spans(export([span(midnight - 0.001), span(midnight)])).requests())

    assert sql("SELECT tableoid::regclass::text FROM requests ORDER BY 1") == [
        ("requests_20260920",),
        ("requests_20260921",),
    ]


@pytest.mark.long
def test_racing_writers_of_the_same_spans_store_and_count_each_once(service, sql):
    spans = [span(T0 + n * 600) for n in range(300)]

    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(
                service.ingest.traces, [export(spans), export(spans[::-1]), export(spans[::2]), export(spans)]
            )
        )
    service.work()

    for query in (
        "count(*) FROM requests",
        "sum(requests) FROM rollups_minute",
        "sum(requests) FROM rollups_hour",
    ):
        assert sql(f"SELECT {query}") == [(300,)]
    assert sql("SELECT count(*) FROM rollups_pending") == [(0,)]

"""Checks an upgrade of the schema that is interrupted after some of its steps."""

from contextlib import closing

import pytest

from tailgauge.store.db.database import Database
from tailgauge.store.telemetry.request_writer import save_requests
from tailgauge.store.telemetry.sample_writer import save_samples
from tailgauge_agent.shared.otlp.bodies import parse_json
from tailgauge_agent.shared.otlp.messages import Export
from tests.collector.store.db.test_upgrade import ADDED_AFTER_0010, upgrade_to_revision, write_to_old_schema
from tests.faults.audit import assert_data_intact
from tests.faults.traffic import make_last_week_batch, make_recent_batches
from tests.support.payloads import read_batches, read_spans

pytestmark = pytest.mark.long

SCHEMA = """SELECT table_name, column_name FROM information_schema.columns
    WHERE table_schema = 'public' ORDER BY 1, 2"""


def store_in_an_older_schema(cluster, batches):
    def write():
        for batch in batches:
            if batch.spans:
                save_requests(database, read_spans(Export.FromString(batch.body)).to_batch())
            else:
                save_samples(database, read_batches(parse_json(batch.body)).build_series())

    with closing(Database(cluster.postgres.url)) as database:
        upgrade_to_revision("0006", database)
        write_to_old_schema(cluster.sql, write, ADDED_AFTER_0010)
    return batches


@pytest.mark.parametrize(("victim", "old_batches"), [("collector", 0), ("collector", 100), ("postgres", 100)])
def test_it_leaves_the_old_schema_whole_and_two_collectors_then_finish_it(
    cluster, senders, victim, old_batches
):
    batches = [make_last_week_batch(), *make_recent_batches()]
    stored = store_in_an_older_schema(cluster, batches[:old_batches]) if old_batches else []
    before = cluster.sql(SCHEMA)

    with cluster.hold_transaction("CREATE TABLE tokens ()"):  # This blocks the step that creates it.
        collector = cluster.launch()
        cluster.wait_until_blocked(collector, "tokens")
        if victim == "collector":
            collector.kill()
        else:
            cluster.kill_postgres()
    if victim == "postgres":
        assert collector.program.process.wait(120) == 2
        assert "cannot use the database" in collector.program.output
        cluster.postgres.start()
    assert cluster.sql(SCHEMA) == before

    cluster.start(2)
    senders.send(batches[old_batches:])
    assert_data_intact(cluster, [*stored, *senders.acknowledged])

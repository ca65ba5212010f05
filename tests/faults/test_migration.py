"""An upgrade that is cut off after some of its steps."""

from contextlib import closing

import pytest

from tailgauge.store.arrivals import save_requests
from tailgauge.store.database import Database
from tailgauge.store.samples import save_samples
from tailgauge_agent.otlp.bodies import parse_json
from tailgauge_agent.otlp.messages import Export
from tests.collector.store.test_upgrade import ADDED_AFTER_0010, as_it_was_written, upgrade_to
from tests.faults.audit import assert_whole
from tests.faults.traffic import last_week, lately
from tests.support.payloads import read_batches, read_spans

pytestmark = pytest.mark.long

SCHEMA = """SELECT table_name, column_name FROM information_schema.columns
    WHERE table_schema = 'public' ORDER BY 1, 2"""


def store_in_an_older_schema(rig, batches):
    def write():
        for batch in batches:
            if batch.spans:
                save_requests(database, read_spans(Export.FromString(batch.body)).arrivals())
            else:
                save_samples(database, read_batches(parse_json(batch.body)).series())

    with closing(Database(rig.postgres.url)) as database:
        upgrade_to("0006", database)
        as_it_was_written(rig.sql, write, ADDED_AFTER_0010)
    return batches


@pytest.mark.parametrize(("victim", "old_batches"), [("collector", 0), ("collector", 100), ("postgres", 100)])
def test_it_leaves_the_old_schema_whole_and_two_collectors_then_finish_it(rig, senders, victim, old_batches):
    batches = [last_week(), *lately()]
    stored = store_in_an_older_schema(rig, batches[:old_batches]) if old_batches else []
    before = rig.sql(SCHEMA)

    with rig.holding("CREATE TABLE tokens ()"):  # The step that makes it has to wait for the name.
        collector = rig.launch()
        rig.wait_until_blocked(collector, "tokens")
        collector.kill() if victim == "collector" else rig.kill_postgres()
    if victim == "postgres":
        assert collector.program.process.wait(120) == 2
        assert "cannot use the database" in collector.program.output
        rig.postgres.start()
    assert rig.sql(SCHEMA) == before

    rig.start(2)
    senders.send(batches[old_batches:])
    assert_whole(rig, [*stored, *senders.acknowledged])

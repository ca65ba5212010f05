import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from tailgauge.model.times import PLAUSIBLE
from tailgauge.service import queries
from tailgauge.service.counting import count
from tailgauge.service.helper import Helper
from tailgauge_agent.errors import NotFoundError, UnavailableError
from tests.support.programs import alive, eventually
from tests.support.scenes import troubled_node


def test_the_helper_analyses_and_counts_and_a_new_one_takes_over_from_a_killed_one(
    service, database, live, on_record, sql
):
    node = troubled_node(gpu_share_lost=0.4)
    with closing(helper := service.worker.helper):
        live(node, 200)
        assert helper.pid is None
        helper.wanted = True
        assert helper.call(count, PLAUSIBLE, PLAUSIBLE.end_us, 60)
        assert sql("SELECT count(*) FROM count_queue") == [(0,)]
        with pytest.raises(NotFoundError, match="nobody"):
            helper.call(queries.side, "nobody", "", 0)
        with pytest.raises(RuntimeError, match="TypeError"):
            helper.call(count)

        os.kill(first := helper.pid, signal.SIGKILL)
        with pytest.raises(UnavailableError, match="still queued"):
            live(node, 600)
        live(None, 600)

        assert [one.cause for one in on_record()] == ["gpu_neighbor"]
        assert (second := helper.pid) != first
    assert not alive(second)
    with pytest.raises(UnavailableError):
        helper.call(count, PLAUSIBLE, 0, 1)


@pytest.mark.long
def test_it_ends_when_its_collector_is_killed(database, database_url):
    script = f"""if True:
        import os, sys
        from {Helper.__module__} import Database, Helper
        (helper := Helper(Database(sys.argv[1]))).wanted = True
        helper.call(Database.ping)
        print(helper.pid, flush=True)
        os.kill(os.getpid(), 9)"""

    pid = int(subprocess.run([sys.executable, "-c", script, database_url], stdout=subprocess.PIPE).stdout)

    eventually(lambda: not alive(pid))

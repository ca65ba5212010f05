"""Past a limit on names a request is kept under the overflow name, and names expire with their data."""

import pytest

from tailgauge.model.times import PLAUSIBLE
from tailgauge.service import queries
from tailgauge.store import names
from tailgauge_agent.errors import NotFoundError
from tests.support.compliance import FIRST_TOKEN
from tests.support.payloads import T0, export, span

DAY = 86400
KEYS = {
    "deployment": "service.name",
    "node": "host.name",
    "model": "tailgauge.model",
    "tenant": "tailgauge.tenant",
}
KNOWN = dict.fromkeys(KEYS.values(), "known")
FILED = """SELECT deployment, coalesce(node, name), cohorts.model, tenant FROM requests
    JOIN replicas USING (replica_id) JOIN cohorts USING (cohort_id) ORDER BY end_time"""


@pytest.fixture
def watch(start, monkeypatch):
    monkeypatch.setattr(names, "MOST_NAMES", dict.fromkeys(KEYS, 2))
    return start(FIRST_TOKEN + 'tenant = "contracted"\n', T0 + 900)


def send(watch, second, changes=None, **fields):
    sent = export([span(T0 + second, fields=fields)], KNOWN | (changes or {}))
    return watch.ingest.traces(sent).partial_success


@pytest.mark.parametrize("label", KEYS)
def test_a_request_with_one_name_too_many_is_kept_and_the_sender_is_told(watch, sql, label):
    replies = [send(watch, n, {KEYS[label]: name}) for n, name in enumerate(["known", "b", "c", "b"])]

    assert [reply.rejected_spans for reply in replies] == [0] * 4
    assert [row[list(KEYS).index(label)] for row in sql(FILED)] == ["known", "b", "(overflow)", "b"]
    assert [reply.error_message for reply in replies if reply.error_message] == [
        f"spans past the limit of 2 {label}s were kept under the name (overflow)"
    ]
    watch.analyse()
    assert sum(row.requests for row in queries.summary(watch.database, PLAUSIBLE).deployments) == 4


def test_full_tables_cost_a_request_its_replica_and_model_but_not_its_deployment_or_tenant(
    watch, sql, monkeypatch
):
    monkeypatch.setattr(names, "MOST_REPLICAS", 1)
    monkeypatch.setattr(names, "MOST_COHORTS", 1)
    send(watch, 0)

    reply = send(watch, 1, {"k8s.pod.name": "new"}, status={"code": 2})

    assert sql(FILED)[1] == ("known", "(overflow)", "(overflow)", "known")
    assert "1 replicas" in reply.error_message
    assert "1 combinations" in reply.error_message


def test_a_report_for_a_tenant_without_a_name_says_where_its_requests_may_be(watch):
    for second, tenant in enumerate(["runaway-1", "runaway-2", "newcomer"]):
        send(watch, second, {KEYS["tenant"]: tenant})

    with pytest.raises(NotFoundError, match=r"may be among those of '\(overflow\)'"):
        watch.report(tenant="newcomer")


def test_a_tenant_that_an_objective_names_always_keeps_its_name(watch, sql):
    for second, tenant in enumerate(["runaway-1", "runaway-2", "contracted"]):
        send(watch, second, {KEYS["tenant"]: tenant})

    assert sql(FILED)[-1][-1] == "contracted"


@pytest.mark.parametrize("label", ["tenant", "deployment"])
def test_idle_names_hold_no_room_and_a_replay_under_the_freed_name_changes_nothing(watch, sql, label):
    send(watch, 0, {KEYS[label]: "runaway-1"})
    send(watch, 1, {KEYS[label]: "runaway-2"})
    replayed = export([span(T0 + 2)], KNOWN | {KEYS[label]: "real"})
    watch.ingest.traces(replayed)

    watch.now = T0 + 2 * DAY
    send(watch, 2 * DAY, {KEYS[label]: "real"})
    watch.ingest.traces(replayed)

    assert [row[list(KEYS).index(label)] for row in sql(FILED)[2:]] == ["(overflow)", "real"]


def test_names_expire_with_their_data_and_no_sooner(start, sql):
    watch = start(FIRST_TOKEN, T0 + 900)

    def serve(second, name):
        watch.now = T0 + second + 900
        send(watch, second, dict.fromkeys(KEYS.values(), name))
        watch.analyse()
        watch.run("counting")

    def names_left(second):
        for minutes in (0, 10, 20):  # Rows are marked first, and dropped after a grace period.
            watch.now = T0 + second + 60 * minutes
            watch.run("retention")
        columns = ("deployment FROM replicas", "tenant FROM cohorts", "tenant FROM audiences")
        return [sorted({name for (name,) in sql(f"SELECT {column}") if name}) for column in columns]

    serve(0, "early")
    serve(100 * DAY, "late")

    assert names_left(300 * DAY) == [["early", "late"]] * 3
    assert names_left(450 * DAY) == [["late"]] * 3
    assert [row.name for row in queries.summary(watch.database, PLAUSIBLE).deployments] == ["late"]

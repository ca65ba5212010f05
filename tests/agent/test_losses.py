"""Spans wait through an outage, and those that are really lost are reported to the collector."""

import gzip
import os
import pwd
import time
from contextlib import ExitStack, closing

import httpx
import pytest
from starlette.responses import Response

from tailgauge_agent.loss_reports import LOST_COUNT_KEY, LOST_SPAN
from tailgauge_agent.otlp.messages import Export, scalars, spans_of
from tailgauge_agent.otlp.over_http import PROTOBUF
from tailgauge_agent.relay import turned_away
from tailgauge_agent.relay.sender import Sender
from tailgauge_agent.relay.spool import Spool, packed
from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.proxy.recorder import Recorder
from tailgauge_agent.taps.proxy.settings import Settings
from tailgauge_agent.taps.proxy.spool_folder import claim_spool_folder
from tailgauge_agent.taps.proxy.watch import Trace
from tailgauge_agent.urls import collector_session
from tests.support.payloads import export, other_span, span
from tests.support.programs import ANY_PORTS, eventually, free_port, running, serving_app
from tests.support.receivers import receiver

LOST = "request whose span an agent or a tap lost"


def tap(tmp_path, port, endpoint, *flags):
    """Its upstream is down, so each request is a failure."""
    arguments = [f"--upstream=http://127.0.0.1:{free_port()}", f"--port={port}", "--otlp-endpoint", endpoint]
    environment = {"XDG_DATA_HOME": str(tmp_path)}
    return running(tmp_path, "tailgauge-agent", "tap", *arguments, *flags, environment=environment)


def ask(program, count, **headers):
    with httpx.Client(base_url=program.find(r"Tap +(\S+) "), headers=headers) as client:
        for _ in range(count):
            assert client.post("/v1/completions", json={"model": "m"}).status_code == 502


def reported_losses(spool):
    spool.queue_loss_report()
    counts = []
    while entry := spool.oldest():
        for group in Export.FromString(gzip.decompress(entry.body)).resource_spans:
            service = scalars(group.resource.attributes)["service.name"]
            lost = (one for one in spans_of(group) if one.name == LOST_SPAN)
            counts += [(service, scalars(one.attributes)[LOST_COUNT_KEY]) for one in lost]
        spool.remove(entry)
    return counts


def test_a_taps_failures_outlast_a_refusal_and_its_own_restart(tmp_path, collector, sql):
    port = free_port()
    with receiver() as refusing:
        refusing.status = 401
        with tap(tmp_path, port, refusing.url, "--deployment=chat") as first:
            ask(first, 5)
            refusing.wait_for(1)

    with tap(tmp_path, port, collector.url, "--deployment=chat") as second:
        ask(second, 1)

    assert sql("SELECT count(*) FROM requests") == [(6,)]
    assert "5 spans were not delivered" in first.output
    assert "delivered 6 of 6 spans" in second.output


def test_a_tap_names_a_mistyped_tenant_header_and_no_value(tmp_path):
    with receiver() as sink, tap(tmp_path, 0, sink.url, "--tenant-header=X-Custmer") as program:
        ask(program, 3, **{"X-Customer": "acme", "X-Customer-Key": "hunter2"})
        program.find("(1 of 1 requests so far had no tenant in the header X-Custmer)")

    assert "3 of 3 requests" in program.output
    assert "Did you mean --tenant-header x-customer?" in program.output
    assert "acme" not in program.output and "hunter2" not in program.output


def test_what_overflows_a_taps_spool_is_counted_by_the_collector(tmp_path, collector):

    def settings(endpoint):
        return Settings("http://127.0.0.1:1", otlp_endpoint=endpoint, deployment="chat", spool_mib=1)

    with closing(Recorder(settings(f"http://127.0.0.1:{free_port()}"), tmp_path)) as recorder:
        for _ in range(2048):  # Ids that do not compress fill the spool with few calls.
            call = Call(time.time_ns() - 10**9, 0.5, request_id=os.urandom(800).hex(), error="cut_off")
            recorder.record(call, Trace.under(b""))
    delivered = []
    with closing(Recorder(settings(collector.url), tmp_path, on_delivered=delivered.append)):
        eventually(lambda: LOST in collector.summary()["skipped"])
    summary = collector.summary()

    assert summary["skipped"] == {LOST: recorder.losses.count}
    assert summary["deployments"][0]["requests"] == sum(delivered) == 2048 - recorder.losses.count


@pytest.mark.long
def test_what_a_full_agent_turned_away_is_counted_by_the_collector(tmp_path, collector):
    def agent(url):
        flags = ["--collector", url, "--state-dir", tmp_path / "state", "--spool-mib=1", *ANY_PORTS]
        return running(tmp_path, "tailgauge-agent", "run", *flags)

    def large_batch():
        extras = ({"gen_ai.request.id": os.urandom(4000).hex()} for _ in range(150))
        return export([span(time.time() - 5, extra) for extra in extras]).SerializeToString()

    with agent(f"http://127.0.0.1:{free_port()}") as program:
        url, taken, refused = program.find(r"(http://\S+/v1/traces)\n"), large_batch(), large_batch()
        replies = [
            httpx.post(url, content=body, headers={"Content-Type": PROTOBUF})
            for body in (taken, refused, refused)
        ]
    with agent(collector.url):
        eventually(lambda: collector.summary()["skipped"])

    assert [reply.status_code for reply in replies] == [200, 503, 503]
    assert collector.summary()["skipped"] == {LOST: 150}


def test_a_batch_that_is_taken_at_a_later_try_is_no_loss(tmp_path, monkeypatch):
    retried, given_up = (export([span(), span()], {"service.name": name}) for name in ("retried", "given-up"))
    from_tap = export([span()], {"tailgauge.source": "tap"})
    with closing(Spool(tmp_path / "spool", 10**6)) as spool:
        batches = turned_away.TurnedAway(spool.record_losses)
        for batch in (retried, given_up, given_up, from_tap):
            batches.note_refused(batch)
        batches.note_taken(retried)
        assert reported_losses(spool) == []
        monkeypatch.setattr(turned_away, "GIVEN_UP_SECONDS", 0)
        batches.record_given_up()

        assert reported_losses(spool) == [("given-up", 2)]


def test_a_batch_that_the_collector_refuses_is_reported_once(tmp_path):
    batch = export([span(), span(), other_span("GET /cart", {})])
    with closing(Spool(tmp_path / "spool", 10**6)) as spool:
        spool.put("traces", 3, packed(batch.SerializeToString()))
        with serving_app(Response(b"", 400, media_type=PROTOBUF)) as url:
            Sender(spool, collector_session(url, 10)).send_one()

    for expected in ([("chat", 2)], []):
        with closing(Spool(tmp_path / "spool", 10**6)) as reopened:
            assert reported_losses(reopened) == expected


def test_a_tap_whose_user_has_no_home_spools_in_a_temporary_folder(monkeypatch, caplog):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)

    with ExitStack() as stack:
        folder = claim_spool_folder(Settings("http://127.0.0.1:8000"), stack)
        assert folder.path.is_dir()

    assert not folder.outlives_tap
    assert "no home folder" in caplog.text

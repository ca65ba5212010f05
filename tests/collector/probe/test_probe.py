import os
import signal
import ssl
import subprocess
import time
from contextlib import contextmanager
from itertools import islice
from statistics import median

import pytest

from tailgauge.analysis.client_health import client_health
from tailgauge.model.certificates import Api, Load
from tailgauge.probe.endpoint import endpoint_of
from tailgauge.probe.plans import Arrival, Plan
from tailgauge.probe.session import open_session
from tailgauge_agent.errors import TailgaugeError
from tests.support import scripted_server
from tests.support.programs import eventually
from tests.support.scripted_server import Script, ScriptedServer

FAST = {"ttft_seconds": 0.005, "gap_seconds": 0.002}


@pytest.fixture
def server():
    with ScriptedServer(Script(**FAST)) as running:
        yield running


@contextmanager
def probe(server, path="", timeout_seconds=30, model=None):
    """Gives a function that measures one level."""
    with open_session(endpoint_of(server.url + path, None, None, {}), timeout_seconds) as session:
        target = session.prepare(model, 200, 4)

        def measure(requests, warmup=0, tell=lambda _: None, most_seconds=60, tokens=4, spares=0, **load):
            server.requests.clear()
            plan = Plan(
                Load(prompt_tokens=200, output_tokens=tokens, **load),
                requests,
                most_seconds,
                warmup,
                spares=spares,
            )
            return session.measure(target, plan, tell)

        measure.target = target
        yield measure


def refuse_if(monkeypatch, is_refused, status=400):
    begin = scripted_server._Connection.begin
    monkeypatch.setattr(
        scripted_server._Connection,
        "begin",
        lambda self, asked: self.refuse(status, "SECRET words") if is_refused(asked) else begin(self, asked),
    )


@pytest.mark.parametrize(
    ("given", "api", "route", "models"),
    [
        ("", None, "/v1/chat/completions", "/v1/models"),
        ("/openai/v1/", Api.COMPLETIONS, "/openai/v1/completions", "/openai/v1/models"),
        ("/x/chat/completions?k=1", None, "/x/chat/completions?k=1", "/x/models?k=1"),
        ("/v1", Api.OLLAMA, "/api/chat", "/api/tags"),
        ("/api/generate", None, "/api/generate", "/api/tags"),
    ],
)
def test_a_url_may_be_a_server_a_base_or_a_route(given, api, route, models):
    endpoint = endpoint_of(f"http://127.0.0.1:1{given}", api, None, {})

    assert endpoint.post(b"", b"", b"").split()[1].decode() == route
    assert endpoint.get_models().split()[1].decode() == models
    assert "?" not in endpoint.shown


@pytest.mark.parametrize("path", ["", "/v1/completions", "/api/chat", "/api/generate"])
def test_each_api_gets_distinct_prompts_of_the_length_asked(server, path):
    with probe(server, path) as measure:
        calls = measure(12, concurrency=3).calls

    assert {(one.prompt_tokens, one.output_tokens, len(one.gaps_seconds), one.error) for one in calls} == {
        (200, 4, 3, None)
    }
    prompts = [one.json.get("prompt") or one.json["messages"][0]["content"] for one in server.requests]
    assert len({prompt[:40] for prompt in prompts}) == len(prompts) >= len(calls) == 12
    assert {one.trace_id for one in calls} <= {one.headers["traceparent"][3:35] for one in server.requests}


def test_prompts_are_calibrated_by_the_servers_own_count(server, monkeypatch):
    begin = scripted_server._Connection.begin

    def count_otherwise(self, asked):
        begin(self, asked)
        self.prompt_tokens = 30 + round(1.5 * self.prompt_tokens)

    monkeypatch.setattr(scripted_server._Connection, "begin", count_otherwise)
    with probe(server) as measure:
        assert measure(1, concurrency=1).calls[0].prompt_tokens == pytest.approx(200, abs=1)


def test_times_are_the_servers_and_the_load_is_held_to_the_end(server):
    with probe(server) as measure:
        server.script = Script(ttft_seconds=0.03, gap_seconds=0.02)
        measured = measure(8, warmup=None, concurrency=4)

    truth = {one.headers["traceparent"][3:35]: one for one in server.requests}
    errors = [
        abs(gap - (later - earlier))
        for call in measured.calls
        for times in [truth[call.trace_id].chunk_seconds]
        for gap, earlier, later in zip(call.gaps_seconds, times, times[1:], strict=False)
    ]
    assert median(errors) < 0.002
    assert min(call.ttft_seconds for call in measured.calls) >= 0.03
    assert sorted(one.json["max_tokens"] for one in server.requests[:4]) == [1, 2, 3, 4]
    assert not {call.trace_id for call in measured.calls} & set(list(truth)[:4])
    assert list(truth)[-1] not in {call.trace_id for call in measured.calls}
    assert server.peak_streams == 4


def test_a_stalled_client_counts_its_lateness_and_owns_up(server, monkeypatch):
    monkeypatch.setattr("tailgauge.probe.level._TELL_SECONDS", 0)
    stalls_seconds = iter([0, 0.8])
    with probe(server) as measure:
        measured = measure(20, rate_per_second=100, tell=lambda _: time.sleep(next(stalls_seconds, 0)))

    assert len(measured.calls) == 20
    assert max(call.ttft_seconds for call in measured.calls) > 0.2
    assert "started requests" in client_health(measured, 0.002).problem


def test_tokens_that_lay_unread_are_in_doubt(server, monkeypatch):
    monkeypatch.setattr("tailgauge.probe.level._TELL_SECONDS", 0)
    with probe(server) as measure:
        measured = measure(2, concurrency=2, tokens=40, tell=lambda _: time.sleep(0.05))

    assert "timed tokens" in client_health(measured, 0.002).problem


def test_an_open_loop_does_not_wait_for_replies(server):
    with probe(server) as measure:
        server.script = Script(ttft_seconds=0.5)
        measured = measure(10, rate_per_second=200)

    assert len(measured.calls) == 10 <= server.peak_streams
    assert len(server.requests) <= 20


def test_arrivals_keep_their_rate_and_a_trace_its_shape():
    load = Load(rate_per_second=4, prompt_tokens=9, output_tokens=2)
    pauses = [one.pause_seconds for one in islice(Plan(load, 1000, 1).arrivals(5), 5, 1005)]
    trace = [Arrival(1, 10, 1), Arrival(3, 20, 2)]

    assert sum(pauses) == pytest.approx(250)
    assert median(pauses) == pytest.approx(0.693 / 4, rel=0.1)
    assert list(islice(Plan(load, 2, 1, trace=trace).arrivals(1), 3)) == [
        (0.375, 20, 2),
        (0.125, 10, 1),
        (0.375, 20, 2),
    ]


def test_streams_that_wait_after_a_refusal_are_not_left_out(server, monkeypatch):
    monkeypatch.setattr("tailgauge.probe.level._PAUSES_SECONDS", [0.3])
    with probe(server) as measure:
        server.script = Script(0.02, 0.002, most_streams=2)
        calls = measure(12, warmup=None, concurrency=6).calls

    assert len(calls) == 12
    assert any(call.error == "429" for call in calls)


def test_replies_without_a_tpot_are_made_up_for_within_a_bound(server):
    with probe(server) as measure:
        server.script = Script(**FAST, most_tokens=1)
        assert len(measure(4, spares=3, concurrency=1).calls) == 7


def test_refusals_count_and_are_not_hammered(server, monkeypatch):
    with probe(server) as measure:
        refuse_if(monkeypatch, lambda _: True, 429)
        measured = measure(1000, concurrency=2, most_seconds=0.5)

    assert {call.error for call in measured.calls} == {"429"}
    assert len(server.requests) <= 8


@pytest.mark.parametrize(
    ("script", "error"), [(Script(ttft_seconds=30), "timeout"), (Script(die_after_chunks=2), "cut_off")]
)
def test_a_reply_that_hangs_or_breaks_off_is_a_failure(server, script, error):
    with probe(server) as measure:
        server.script = script
        measure.target.caller.timeout_seconds = 0.2 if error == "timeout" else 30
        assert [call.error for call in measure(2, concurrency=2).calls] == [error] * 2


def test_the_requests_that_hold_the_load_are_not_dropped_when_the_level_ends(server, monkeypatch):
    """A tap on the way would count each as an abort."""
    replies_left, lose = [], scripted_server._Connection.connection_lost

    def note_loss(connection, error):
        replies_left.append(getattr(connection, "left", 0))
        lose(connection, error)

    monkeypatch.setattr(scripted_server._Connection, "connection_lost", note_loss)
    with probe(server) as measure:
        measured = measure(8, warmup=4, tokens=60, concurrency=4)
    eventually(lambda: len(replies_left) == server.connections)

    assert (len(measured.calls), max(replies_left)) == (8, 0)
    assert len(server.requests) > 12


def test_a_server_that_hangs_up_after_each_reply_has_not_failed(server, monkeypatch):
    finish = scripted_server._Connection.finish
    monkeypatch.setattr(
        scripted_server._Connection, "finish", lambda self: (finish(self), self.transport.close())
    )
    with probe(server) as measure:
        assert [call.error for call in measure(10, concurrency=2).calls] == [None] * 10


def test_ctrl_c_cuts_a_level_off_and_blames_nobody(server):
    with probe(server) as measure:
        server.script = Script(ttft_seconds=30)
        measured = measure(10, concurrency=3, tell=lambda _: os.kill(os.getpid(), signal.SIGINT))

    assert (measured.cut_off, measured.unfinished, measured.calls) == (True, 3, [])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_fields_that_a_server_refuses_are_left_out(server, monkeypatch):
    with probe(server) as measure:
        assert measure.target.dialect.ignore_eos
    refuse_if(monkeypatch, lambda asked: "ignore_eos" in asked or "max_tokens" in asked)

    with probe(server) as measure:
        assert measure(1, concurrency=1).calls[0].output_tokens == 4
        assert not measure.target.dialect.ignore_eos


def test_a_prompt_that_is_refused_or_cut_is_named_before_any_load(server, monkeypatch):
    begin = scripted_server._Connection.begin

    def cut(self, asked):
        begin(self, asked)
        self.prompt_tokens = min(self.prompt_tokens, 160)

    monkeypatch.setattr(scripted_server._Connection, "begin", cut)
    with pytest.raises(TailgaugeError, match="cut a prompt of 200 tokens to 160"), probe(server):
        pass
    refuse_if(monkeypatch, lambda asked: len(asked["messages"][0]["content"].split()) > 160)
    with pytest.raises(TailgaugeError, match="not a prompt of 200 tokens") as raised, probe(server):
        pass
    assert "SECRET" not in str(raised.value)


def test_https_works_once_the_certificate_is_trusted(tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 2"
    make += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")

    with ScriptedServer(Script(**FAST), tls=tls) as server:
        with pytest.raises(TailgaugeError, match="certificate is not trusted"), probe(server):
            pass
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        with probe(server) as measure:
            calls = measure(6, concurrency=2).calls

    assert [(call.error, len(call.gaps_seconds)) for call in calls] == [(None, 3)] * 6

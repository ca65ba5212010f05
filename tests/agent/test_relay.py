import gzip
import json
from contextlib import closing

import pytest
from starlette.responses import PlainTextResponse

from tailgauge_agent import serving
from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.relay.scrub import scrub
from tailgauge_agent.relay.sender import Sender
from tailgauge_agent.relay.spool import Spool
from tailgauge_agent.urls import collector_session
from tests.support.payloads import export, read_spans, span


@pytest.fixture
def spool(tmp_path):
    with closing(Spool(tmp_path / "spool", max_bytes=1000)) as opened:
        yield opened


def test_scrubbing_removes_free_text_and_nothing_that_the_collector_reads():
    extra = {"gen_ai.prompt.0.content": "secret", "gen_ai.request.id": "r1", "tailgauge.tenant": "acme"}
    extra |= {"gen_ai.response.model": "llama", "gen_ai.latency.time_in_queue": "0.01"}
    resource = {"process.command_line": "vllm --api-key secret", "tailgauge.gpus": "GPU-a", "host.name": "n"}
    spans = export([span(extra=extra, fields={"events": [{"name": "secret"}]})], resource)
    spans.resource_spans[0].scope_spans[0].spans[0].status.message = "secret"
    before = read_spans(spans).requests()

    scrub(spans)

    assert b"secret" not in spans.SerializeToString()
    assert read_spans(spans).requests().frame.equals(before.frame)


def test_a_full_spool_drops_old_samples_and_refuses_rather_than_drop_spans(spool):
    spool.put("traces", b"t" * 400)
    spool.put("samples", b"s" * 400)
    spool.put("traces", b"u" * 400)
    with pytest.raises(UnavailableError, match="full"):
        spool.put("traces", b"v" * 400)

    kept = []
    while entry := spool.oldest():
        kept.append(entry.body[:1])
        spool.remove(entry)
    assert (kept, spool.evicted_batches, spool.size_bytes) == ([b"t", b"u"], 1, 0)


def test_a_batch_that_the_collector_refuses_does_not_block_the_next(spool, collector):
    spool.put("samples", gzip.compress(json.dumps({"version": 99}).encode()))
    spool.put("traces", gzip.compress(export([span()]).SerializeToString()))
    sender = Sender(spool, collector_session(collector.url, 10))

    while sender.send_one():
        pass

    assert sender.refused_batches == 1
    assert collector.summary()["deployments"][0]["requests"] == 1


@pytest.mark.parametrize("status", [200, 400, 404, 503])
def test_data_is_kept_when_the_url_is_some_other_server(spool, status):
    listener = serving.listen("127.0.0.1", 0, "")
    spool.put("traces", b"spans")
    sender = Sender(spool, collector_session(f"http://127.0.0.1:{serving.port_of(listener)}", 10))

    with serving.serve_http(PlainTextResponse("hello", status), listener), pytest.raises(UnavailableError):
        sender.send_one()

    assert spool.oldest().body == b"spans"

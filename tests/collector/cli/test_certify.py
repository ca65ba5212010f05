import base64
import gzip
import json
import re
import threading
import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

from tailgauge.cli.certify_commands import certify
from tailgauge.cli.certifying_courier import Courier
from tailgauge.cli.certifying_flags import Flags
from tailgauge.cli.main import app
from tailgauge.client import Client
from tailgauge.config.presets import PRESETS
from tailgauge.model import certificates
from tailgauge.readers.payloads import Notice
from tailgauge.readers.results.certificate import read_certificate
from tailgauge.readers.spans import SpanReader
from tailgauge.reports import certificate as page
from tailgauge.reports.svg import to_svgs
from tailgauge_agent import protocol, serving
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.otlp.messages import Export, scalars
from tailgauge_agent.taps.calls import Call
from tests.support.needs import ROOT
from tests.support.scripted_server import Script, ScriptedServer

# A busy test machine is not to change a verdict.
SMALL = "--prompt-tokens 64 --output-tokens 3 --tolerance 20s"
AVAILABLE = """
[[objective]]
name = "<b>up"
kind = "availability"
deployment = "chat"
target_percent = 90
min_requests = 10
contractual = true

[[maintenance]]
reason = "always"
start = 2020-01-01T00:00:00Z
end = 2020-01-02T00:00:00Z
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TAILGAUGE_API_KEY", raising=False)
    monkeypatch.setattr(page, "to_svgs", lambda specs: ["<svg/>"] * len(specs))  # It takes seconds.
    days = (time.strftime("%Y-%m-%d", time.gmtime(time.time() + shift)) for shift in (-86400, 2 * 86400))
    (tmp_path / "sla.toml").write_text(re.sub("2020-01-0.", lambda _: next(days), AVAILABLE))
    return tmp_path


@pytest.fixture
def server():
    with ScriptedServer(Script(ttft_seconds=0.005, gap_seconds=0.002)) as running:
        yield running


@pytest.fixture
def sink():
    """A collector's trace route, which is away until `is_up` is set."""

    async def receive_spans(scope, receive, send):
        export = Export.FromString(gzip.decompress((await receive())["body"]))
        receive_spans.tried.append(export)
        kind = b"application/x-protobuf"
        status = 200 if receive_spans.is_up else 502
        await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", kind)]})
        await send({"type": "http.response.body"})

    listener = serving.listen("127.0.0.1", 0, "")
    vars(receive_spans).update(tried=[], is_up=False, url=f"http://127.0.0.1:{serving.port_of(listener)}")
    with serving.serve_http(receive_spans, listener):
        yield receive_spans


def run(url, flags):
    return CliRunner().invoke(app, ["certify", url, *flags.split()], catch_exceptions=False)


def test_a_sweep_finds_the_highest_load_stops_climbing_and_leaves_its_files(server, folder, monkeypatch):
    monkeypatch.setattr(page, "to_svgs", to_svgs)
    monkeypatch.setenv("TAILGAUGE_API_KEY", "sk-hush")
    server.script = Script(0.15, 0.002, key="sk-hush", most_streams=10, model="[red]<script>")
    flags = f"{SMALL} --concurrency 60,5,90 --requests 20 --config sla.toml --output out"

    done = run(f"{server.url}?token=hush", flags)

    saved, html = json.loads((folder / "out.json").read_text()), (folder / "out.html").read_text()
    low, high = saved["levels"]
    assert (done.exit_code, low["verdict"], high["verdict"]) == (1, "met", "breached")
    assert (list(high["errors"]), saved["not_run"][0]["concurrency"]) == (["429"], 90)
    assert saved["capacities"][0]["highest_met"]["concurrency"] == 5
    assert "[red]<script>" in done.stdout and "met up to 5 streams" in done.stdout
    assert "Met up to 5 streams, breached above" in html
    assert "<script>" not in html and "<b>up" not in html
    assert b"Throughput" in base64.b64decode(re.search(r'base64,([^"]+)', html)[1])
    assert not re.search("hush|Write a very long|word word|Too many", f"{done.output}{saved}{html}")

    spans = SpanReader()
    for export in read_certificate(saved, "out.json"):
        spans.read(export)
    requests = spans.requests()
    names = {key: replica.deployment for key, replica in requests.replicas.items()}
    rows = requests.frame.groupby(requests.frame["replica_id"].map(names))
    assert rows.size().to_dict() == {"chat, 5 streams": 20, "chat, 60 streams": 20}
    assert rows["ttft_seconds"].quantile(0.99)["chat, 5 streams"] == pytest.approx(low["ttft_seconds"]["p99"])


def test_a_collector_keeps_the_certificate(server, collector):
    url = str(collector.http.base_url)

    done = run(server.url, f"{SMALL} --concurrency 2 --requests 12 --config sla.toml --url {url}")

    with closing(Client(url)) as client:
        [entry] = client.runs().runs
        assert f"keeps it as run {entry.id}" in done.stdout
        assert (entry.is_certificate, entry.verdict, entry.requests) == (True, "met", 12)
        assert b"Met at every level" in client.certificate(entry.id)


def test_a_preset_decides_over_prompt_lengths(server, monkeypatch):
    monkeypatch.setitem(PRESETS, "chat", PRESETS["chat"]._replace(ttft_seconds=20, tpot_seconds=20))
    server.script = Script(0.005, 0.002, stall_every=2, stall_seconds=0.02)

    done = run(
        server.url, f"{SMALL} --prompt-tokens 1k,64 --output-tokens 4 --concurrency 20 --preset chat --json"
    )

    printed = json.loads(done.stdout)
    assert (done.exit_code, printed["verdict"], len(printed["capacities"])) == (0, "met", 2)
    assert [one["mean_prompt_tokens"] for one in printed["levels"]] == [64, 1024]
    assert printed["levels"][0]["standings"][-1]["observed"] > 1.15
    with pytest.raises(TailgaugeError, match="holds no calls"):
        list(read_certificate(printed, "printed.json"))


def test_a_trace_is_replayed_and_too_few_requests_are_no_pass(server, folder):
    rows = [f"2026-01-01 00:00:0{second},{30 + second},{1 + second}" for second in range(4)]
    (folder / "trace.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))

    done = run(server.url, "--trace trace.csv --rate 50 --output t.json")

    calls = json.loads((folder / "t.json").read_text())["levels"][0]["calls"]
    assert [(one["prompt_tokens"], one["output_tokens"]) for one in calls] == [
        (30, 1),
        (31, 2),
        (32, 3),
        (33, 4),
    ]
    assert (calls[3]["start_unix_ns"] - calls[0]["start_unix_ns"]) / 1e9 == pytest.approx(0.06, abs=0.01)
    assert done.exit_code == 3 and "built-in tail ratio" in done.stdout


def test_a_run_that_is_cut_off_keeps_what_it_has_and_does_not_pass(server, folder):
    done = run(
        server.url, f"{SMALL} --concurrency 2,4 --requests 99999 --max-time 1s --config sla.toml --output c"
    )

    saved = json.loads((folder / "c.json").read_text())
    (level,) = saved["levels"]
    assert (done.exit_code, level["cut_off"], level["errors"]) == (3, True, {})
    assert len(level["calls"]) > 0 and "ended early by --max-time" in (folder / "c.html").read_text()
    assert isinstance(next(read_certificate(saved, "c.json")), Notice)
    level["calls"][0]["ttft_seconds"] = "soon"
    with pytest.raises(TailgaugeError, match=r"damaged certificate: levels\.0\.calls\.0\.ttft_seconds"):
        list(read_certificate(saved, "c.json"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--concurrency 0", "whole numbers from 1"),
        ("--rate nan", "numbers above 0"),
        ("--prompt-tokens 2,048", "separated by commas"),
        ("--rate 1 --concurrency 1", "do not go together"),
        ("--timeout 30", "a time such as"),
        ("--requests 0", "from 1"),
        ("--preset nope", "there is no preset"),
        ("--verdict-every 1m", "is for --canary"),
        ("--key-env sk-hush", "is not set; give its name"),
        ("--output nowhere/x", "cannot write in nowhere"),
        ("--config missing.toml", "missing.toml"),
    ],
)
def test_bad_flags_send_nothing(server, flags, message):
    with pytest.raises(TailgaugeError, match=message) as raised:
        run(server.url, flags)

    assert not server.connections and "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "key", "flags", "message"),
    [
        ("{url}", "", "", "wants a key"),
        ("{url}", "hush", "", "refused the key in TAILGAUGE_API_KEY"),
        ("{url}", "right", "--model other", "has no model 'other'; it has scripted"),
        ("{url}/wrong", "right", "", "lists no models; check the URL"),
        ("{url}/wrong", "right", "--model scripted", r"does not answer as a model does \(HTTP 404\)"),
        ("https://127.0.0.1:{port}", "", "", "does it want plain http"),
        ("http://me:hush@127.0.0.1:{port}", "", "", "take the password out"),
        ("127.0.0.1:{port}", "", "", "not an endpoint's URL"),
    ],
)
def test_an_endpoint_that_will_not_do_is_named_before_any_load(
    server, folder, monkeypatch, url, key, flags, message
):
    server.script = Script(key="right")
    monkeypatch.setenv("TAILGAUGE_API_KEY", key)

    with pytest.raises(TailgaugeError, match=message) as raised:
        run(url.format(url=server.url, port=server.port), flags)

    assert "hush" not in str(raised.value) and not server.begun
    assert [path.name for path in folder.iterdir()] == ["sla.toml"]


def test_a_server_that_is_gone_is_named():
    with ScriptedServer() as server:
        pass
    with pytest.raises(TailgaugeError, match=r"cannot reach .*: connection refused"):
        run(server.url, "")


def test_the_canary_outlasts_an_outage_and_reports_to_a_collector(sink):
    sink.is_up, results = True, []
    flags = f"{SMALL} --canary 20ms --requests 40 --config sla.toml --json --url {sink.url}"

    with ScriptedServer(Script(0.002, 0.001)) as server:
        canary = threading.Thread(target=lambda: results.append(run(server.url, flags)))
        canary.start()
        while server.begun < 7 and canary.is_alive():
            time.sleep(0.005)
    time.sleep(0.2)
    with ScriptedServer(Script(0.002, 0.001), server.port) as again:
        canary.join()

    events = [json.loads(line) for line in results[0].stdout.splitlines()]
    failures = [one["error"] for one in events if one["event"] == "failure"]
    assert "no_connection" in failures and again.peak_streams == 1
    assert [one["event"] for one in events[-2:]] == ["recovery", "verdict"]
    assert (events[-1]["requests"], sum(events[-1]["errors"].values())) == (40, len(failures))
    resources = [scalars(one.resource.attributes) for export in sink.tried for one in export.resource_spans]
    expected = {
        protocol.DEPLOYMENT_KEY: "chat",
        protocol.VANTAGE_KEY: "client",
        protocol.SOURCE_KEY: "canary",
    }
    assert resources == [expected] * 40


def test_spans_wait_for_the_collector_within_a_bound(sink, monkeypatch, capsys):
    monkeypatch.setattr("tailgauge.cli.certifying_courier._MOST_WAITING", 3)
    with closing(Client(sink.url)) as client:
        courier = Courier(client, {})
        for second in range(1, 7):
            courier.add(Call(second, 1))
            if second == 1:
                courier.deliver()
                courier.deliver()
        sink.is_up = True
        courier.deliver()

    first, *_, last = (
        [one.scope_spans[0].spans[0] for one in export.resource_spans] for export in sink.tried
    )
    assert [span.start_time_unix_nano for span in last] == [1, 4, 5, 6]
    assert first[0] == last[0]
    warnings = capsys.readouterr().err.splitlines()
    assert len(warnings) == 2 and "2 older spans had to be dropped" in warnings[1]


def test_a_url_that_is_no_collector_is_named_once(server, capsys):
    with closing(Client(server.url)) as client, (courier := Courier(client, {})).running() as send:
        send(Call(1, 1))
        courier.deliver()
        send(Call(2, 1))

    assert capsys.readouterr().err.splitlines() == [
        f"tailgauge: warning: {server.url} refuses the spans; is it a tailgauge collector?",
        "tailgauge: warning: 2 spans did not reach the collector",
    ]


def test_the_manual_has_every_flag_and_field():
    text = (ROOT / "docs/certify.md").read_text()
    flags = [
        f"--{name.replace('_', '-')}" for name in Flags.model_fields if name not in ("endpoint", "as_json")
    ]
    shapes = ("Certificate", "Settings", "Capacity", "Level", "Load", "ClientHealth", "SavedCall")
    fields = [name for shape in shapes for name in getattr(certificates, shape).model_fields]

    assert set(certify.__annotations__) - {"context", "return"} == set(Flags.model_fields)
    assert [name for name in (*flags, *fields) if f"`{name}" not in text] == []

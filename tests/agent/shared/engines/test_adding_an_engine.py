"""The example in docs/internals/adding-an-engine.md works exactly as it is printed.

The registry's tables are built on import. So the test applies the page's steps to a copy of the agent's
package, and runs `check_acme` against that copy in another process.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tailgauge_agent.relay.stamper import SpanStamper
from tailgauge_agent.shared.engines.metrics import EngineMetricsConverter
from tailgauge_agent.shared.engines.registry import ENGINES, may_be_request
from tailgauge_agent.shared.engines.series import ENGINE_SERIES_NAMES
from tailgauge_agent.shared.spans.redactor import redact_export
from tailgauge_agent.sources.prometheus import MetricsPageParser
from tests.support.agent.proc import FakeProc
from tests.support.payloads import export, other_span, read_spans
from tests.support.prerequisites import ROOT

RECIPE = ROOT / "docs/internals/adding-an-engine.md"


def list_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", RECIPE.read_text(), re.DOTALL)


def apply_diff(text, diff):
    """Applies a diff that has only lines of context and added lines."""
    lines = diff.splitlines(keepends=True)
    before = "".join(line[1:] for line in lines if not line.startswith("+"))
    after = "".join(line[1:] for line in lines)
    assert text.count(before) == 1
    return text.replace(before, after)


def test_the_recipes_engine_is_discovered_scraped_bound_redacted_and_read(tmp_path):
    package = shutil.copytree(ROOT / "agents/tailgauge_agent", tmp_path / "tailgauge_agent")
    [module] = list_code_blocks("python")
    (package / "shared/engines/acme.py").write_text(module)
    registry = package / "shared/engines/registry.py"
    for diff in list_code_blocks("diff"):
        registry.write_text(apply_diff(registry.read_text(), diff))

    result = subprocess.run(
        [sys.executable, __file__, tmp_path / "proc"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stderr


def check_acme(proc_root):
    assert ENGINES[-1].setup.title == "Acme"

    proc = FakeProc(proc_root)
    proc.add_vllm(100)
    proc.add_process(200, "acme", arguments=["acme", "serve", "m", "--listen-port=7001"])
    proc.scan({"GPU-a": 101, "GPU-b": 200})
    ports_by_kind = {engine.kind.name: engine.ports for engine in proc.engines.list_running()}
    assert ports_by_kind == {"vllm": (8000,), "acme": (7001,)}

    converter = EngineMetricsConverter()
    for second in (1, 2):
        page = f"acme_active_requests 3\nacme_output_tokens_total {50 * second}\n"
        metrics = converter.convert(MetricsPageParser(ENGINE_SERIES_NAMES).parse(page.encode()), second)
    assert metrics == {"requests_running": 3, "output_tokens_per_second": 50}

    attributes = {
        "acme.model": "m",
        "acme.first_token_ms": "250",
        "acme.tokens_out": 11,
        "acme.prompt": "secret",
    }
    spans = export([other_span("acme.generate", attributes)])
    SpanStamper("gpu-07", proc.engines).stamp(spans)
    redact_export(spans)
    assert b"secret" not in spans.SerializeToString()
    assert may_be_request(spans.resource_spans[0].scope_spans[0].spans[0])

    requests = read_spans(spans).to_requests()
    [request] = requests.to_named_frame().itertuples()
    assert (request.model, request.ttft_seconds, request.tpot_seconds) == ("m", 0.25, pytest.approx(0.075))
    assert requests.replicas[request.replica_id].gpus == ("GPU-b",)


if __name__ == "__main__":
    check_acme(Path(sys.argv[1]))

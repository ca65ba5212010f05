"""Fuzzes what the agent reads from engines and from its user: metrics pages, streams and its config."""

import json
import math
import re

from tailgauge_agent.config import load_agent_config
from tailgauge_agent.shared.engines.metrics import EngineMetricsConverter
from tailgauge_agent.shared.engines.series import ENGINE_SERIES_NAMES
from tailgauge_agent.shared.errors import TailgaugeError
from tailgauge_agent.shared.protocol import METRICS
from tailgauge_agent.shared.spans.calls import build_call_export
from tailgauge_agent.shared.token_gaps.stream_timer import StreamTimer
from tailgauge_agent.sources.prometheus import MetricsPageParser
from tests.support.fuzzing import fuzz, mutate_bytes, mutate_document, quick_and_long
from tests.support.prerequisites import ROOT

PAGE = "".join(
    f'# TYPE {name} gauge\n{name}{{model="a\\"b",tp_rank="0"}} 12.5\n'
    for name in sorted(ENGINE_SERIES_NAMES)[::3]
)
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
TOKEN_EVENT = {
    "id": "c",
    "model": "m",
    "choices": [{"index": 0, "delta": {"content": "a"}, "finish_reason": None}],
}
# One stream in each format: OpenAI's chat, Ollama's, llama.cpp's and OpenAI's Responses API.
STREAMS = [
    [
        TOKEN_EVENT,
        TOKEN_EVENT,
        {"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}], "usage": USAGE},
    ],
    [{"message": {"content": "a"}, "done": False}, {"done": True, "done_reason": "stop", "eval_count": 2}],
    [{"content": "a", "stop": False}, {"stop": True, "timings": {"prompt_n": 1, "cache_n": 2}}],
    [
        {"type": "response.text.delta", "delta": "a"},
        {"type": "response.completed", "response": {"usage": USAGE}},
    ],
]


@quick_and_long(60, 5000)
def test_a_damaged_page_of_metrics_loses_no_line_before_the_damage(rounds):
    def attempt(rng):
        parser = MetricsPageParser(ENGINE_SERIES_NAMES)
        converter = EngineMetricsConverter()
        for second in (1, 2):
            samples = parser.parse(b"vllm:num_requests_running 3\n" + mutate_bytes(PAGE.encode(), rng))
            values = converter.convert(samples, second)
            assert samples[0].value == 3
            assert values.keys() <= METRICS.keys()
        return len(values) > 1

    assert fuzz(rounds, attempt) > rounds / 2


@quick_and_long(100, 10_000)
def test_a_damaged_stream_still_gives_a_call_that_can_be_sent(rounds):
    def attempt(rng):
        framing = rng.choice([b"data: %b\n\n", b"%b\n"])
        body = b"".join(
            framing % json.dumps(event).encode() for event in mutate_document(rng.choice(STREAMS), rng)
        )
        if rng.random() < 0.3:
            body = mutate_bytes(body, rng)
        chunk_bytes = rng.choice([7, 100, 10**6])
        timer = StreamTimer(0, 5, "text/event-stream")
        for start in range(0, len(body), chunk_bytes):
            timer.feed(body[start : start + chunk_bytes], start)
        call = timer.finish(len(body), 200)
        assert build_call_export([call], {}).SerializeToString()
        assert all(0 <= gap < math.inf for gap in call.gaps_seconds)
        return call.ttft_seconds is not None

    assert fuzz(rounds, attempt) > rounds / 4


@quick_and_long(60, 5000)
def test_a_damaged_config_is_loaded_or_rejected_with_its_file_name(tmp_path, rounds):
    text = re.sub(r"^# (?=\w+ =|\[)", "", (ROOT / "deploy/agent.toml").read_text(), flags=re.MULTILINE)
    lines = re.sub("#.*", "", text).encode().splitlines()
    path = tmp_path / "agent.toml"

    def attempt(rng):
        index = rng.choice([index for index, line in enumerate(lines) if b"=" in line])
        key, _, value = lines[index].partition(b"=")
        path.write_bytes(
            b"\n".join([*lines[:index], key + b"=" + mutate_bytes(value, rng), *lines[index + 1 :]])
        )
        try:
            return load_agent_config(path, {})
        except TailgaugeError as error:
            assert path.name in str(error)
            return False

    assert 0 < fuzz(rounds, attempt) < rounds

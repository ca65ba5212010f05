"""What the agent reads from engines and from its user, damaged at random."""

import json
import math
import re

from tailgauge_agent.config import load_config
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.protocol import METRICS
from tailgauge_agent.sources.engine_state import NAMES, EngineState
from tailgauge_agent.sources.prometheus import Filter
from tailgauge_agent.taps.calls import export_of
from tailgauge_agent.taps.streams import StreamTimer
from tests.support.fuzzing import damaged, fuzz, quick_and_long, spoiled
from tests.support.needs import ROOT

PAGE = "".join(
    f'# TYPE {name} gauge\n{name}{{model="a\\"b",tp_rank="0"}} 12.5\n' for name in sorted(NAMES)[::3]
)
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
WORD = {"id": "c", "model": "m", "choices": [{"index": 0, "delta": {"content": "a"}, "finish_reason": None}]}
STREAMS = [
    [WORD, WORD, {"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}], "usage": USAGE}],
    [{"message": {"content": "a"}, "done": False}, {"done": True, "done_reason": "stop", "eval_count": 2}],
    [{"content": "a", "stop": False}, {"stop": True, "timings": {"prompt_n": 1, "cache_n": 2}}],
    [
        {"type": "response.text.delta", "delta": "a"},
        {"type": "response.completed", "response": {"usage": USAGE}},
    ],
]


@quick_and_long(60, 5000)
def test_a_damaged_page_of_metrics_costs_no_line_before_the_damage(rounds):
    def attempt(chance):
        wanted, state = Filter(NAMES), EngineState()
        for second in (1, 2):
            samples = wanted.samples(b"vllm:num_requests_running 3\n" + damaged(PAGE.encode(), chance))
            values = state.read(samples, second)
            assert samples[0].value == 3
            assert values.keys() <= METRICS.keys()
        return len(values) > 1

    assert fuzz(rounds, attempt) > rounds / 2


@quick_and_long(100, 10_000)
def test_a_damaged_stream_still_gives_a_call_that_can_be_sent(rounds):
    def attempt(chance):
        form = chance.choice([b"data: %b\n\n", b"%b\n"])
        body = b"".join(form % json.dumps(one).encode() for one in spoiled(chance.choice(STREAMS), chance))
        body, size = damaged(body, chance) if chance.random() < 0.3 else body, chance.choice([7, 100, 10**6])
        timer = StreamTimer(0, 5, "text/event-stream")
        for start in range(0, len(body), size):
            timer.feed(body[start : start + size], start)
        call = timer.finish(len(body), 200)
        assert export_of([call], {}).SerializeToString()
        assert all(0 <= gap < math.inf for gap in call.gaps_seconds)
        return call.ttft_seconds is not None

    assert fuzz(rounds, attempt) > rounds / 4


@quick_and_long(60, 5000)
def test_a_damaged_config_is_loaded_or_refused_by_its_name(tmp_path, rounds):
    text = re.sub(r"^# (?=\w+ =|\[)", "", (ROOT / "deploy/agent.toml").read_text(), flags=re.MULTILINE)
    lines, path = re.sub("#.*", "", text).encode().splitlines(), tmp_path / "agent.toml"

    def attempt(chance):
        at = chance.choice([at for at, line in enumerate(lines) if b"=" in line])
        key, _, value = lines[at].partition(b"=")
        path.write_bytes(b"\n".join([*lines[:at], key + b"=" + damaged(value, chance), *lines[at + 1 :]]))
        try:
            return load_config(path, {})
        except TailgaugeError as error:
            assert path.name in str(error)
            return False

    assert 0 < fuzz(rounds, attempt) < rounds

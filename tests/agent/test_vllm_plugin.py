import asyncio
import base64
import subprocess
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, scalars, spans_of
from tailgauge_agent.relay.stamp import Stamper
from tailgauge_agent.taps import vllm_plugin
from tailgauge_agent.taps.gaps import GapHistogram
from tailgauge_agent.taps.vllm_plugin import Attach, TokenGapLogger
from tests.support.payloads import export, span
from tests.support.programs import eventually
from tests.support.receivers import receiver

RESOURCE = {"service.name": "chat", "service.instance.id": "of-this-process", "vllm.process_id": "100"}


def step(gaps_seconds, tokens=None, first_tokens=0):
    return SimpleNamespace(
        inter_token_latencies_iter=gaps_seconds,
        time_to_first_tokens_iter=[0.2] * first_tokens,
        num_generation_tokens=(len(gaps_seconds) if tokens is None else tokens) + first_tokens,
    )


class Engine:
    """What the plugin finds in vLLM's process: its config, and its tracing."""

    def __init__(self, endpoint):
        self.endpoint, self.loggers = endpoint, []
        self.vllm_config = SimpleNamespace(
            observability_config=SimpleNamespace(otlp_traces_endpoint=endpoint.url),
            model_config=SimpleNamespace(served_model_name="smol"),
        )
        self.trace_with()

    def trace_with(self, resource=RESOURCE, **options):
        self.provider = TracerProvider(resource=Resource(resource), shutdown_on_exit=False, **options)
        self.provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(self.endpoint.url)))

    def logger(self, index=0):
        self.loggers.append(TokenGapLogger(self.vllm_config, index))
        return self.loggers[-1]

    def stop(self):
        for logger in self.loggers:
            logger.close()
        self.provider.shutdown()
        return self.sent()

    def sent(self):
        exports = [Export.FromString(request.body) for request in self.endpoint.requests]
        return [
            (scalars(one.resource.attributes), span.name, scalars(span.attributes))
            for export in exports
            for one in export.resource_spans
            for span in spans_of(one)
        ]


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv(vllm_plugin.SWITCH_VARIABLE, "1")
    with receiver() as endpoint:
        endpoint.body = b""
        engine = Engine(endpoint)
        monkeypatch.setattr(trace, "get_tracer_provider", lambda: engine.provider)
        yield engine
        engine.stop()


def buckets(sent):
    entries = b"".join(base64.b64decode(pairs[protocol.GAP_HISTOGRAM_KEY]) for _, _, pairs in sent)
    counts = Counter()
    for bucket, count in protocol.HISTOGRAM_ENTRY.iter_unpack(entries):
        counts[bucket] += count
    return counts


def test_gaps_go_out_with_the_engines_resource_whatever_its_sampler_and_limits(engine):
    engine.trace_with(sampler=ALWAYS_OFF, span_limits=SpanLimits(max_attribute_length=4))
    logger = engine.logger()
    logger.record(None, step([], first_tokens=3), 0)
    logger.record(None, step([0.01] * 3, tokens=7, first_tokens=1), 0)  # As 0.11.0 calls it.
    logger.record(None, step([0.012, 2.5, 0.012]), mm_cache_stats=None, engine_idx=0)
    logger.record(None, None, mm_cache_stats=None, engine_idx=0)

    assert engine.stop() == [
        (
            RESOURCE,
            protocol.GAPS_SPAN,
            {
                "gen_ai.response.model": "smol",
                protocol.GAP_HISTOGRAM_KEY: GapHistogram([0.01] * 3 + [0.012, 2.5, 0.012]).encoded(),
                protocol.GAP_TOKENS_KEY: 10,
            },
        )
    ]


def test_an_engine_that_falls_idle_still_reports_and_each_gap_goes_once(engine, monkeypatch):
    monkeypatch.setattr(vllm_plugin, "SPAN_SECONDS", 0.01)
    first, second = engine.logger(0), engine.logger(1)
    first.record(None, step([0.01]))
    eventually(lambda: engine.provider.force_flush() and engine.sent())
    first.record(None, step([0.02]))
    second.record(None, step([0.03]))

    assert buckets(engine.stop()) == GapHistogram([0.01, 0.02, 0.03]).counts


def test_a_declared_model_and_an_impossible_token_count_are_not_overwritten_or_stated(engine):
    engine.trace_with(RESOURCE | {protocol.MODEL_KEY: "ours"})
    engine.logger().record(None, step([0.01, 0.01], tokens=1))

    assert [list(pairs) for _, _, pairs in engine.stop()] == [[protocol.GAP_HISTOGRAM_KEY]]


@pytest.mark.parametrize("switch", ["", "0"])
def test_it_is_inert_unless_switched_on(engine, monkeypatch, caplog, switch):
    monkeypatch.setenv(vllm_plugin.SWITCH_VARIABLE, switch)
    logger = engine.logger()
    logger.log_engine_initialized()
    logger.record(None, step([0.01]))

    assert "tailgauge-gaps" not in [thread.name for thread in threading.enumerate()]
    assert (engine.stop(), caplog.text) == ([], "")


def test_without_tracing_it_says_what_to_do(engine, caplog):
    engine.vllm_config.observability_config.otlp_traces_endpoint = None
    engine.logger().record(None, step([0.01]))

    assert "start vLLM with --otlp-traces-endpoint" in caplog.text
    assert engine.stop() == []


@pytest.mark.parametrize("stats", [object(), step(["fast"]), step(7, tokens=1)])
def test_stats_of_another_shape_cost_one_warning_and_never_raise(engine, caplog, stats):
    logger = engine.logger()
    for _ in range(3):
        logger.record(None, stats)

    assert engine.stop() == []
    assert caplog.text.count("no more token gaps") == 1


def test_steps_that_wait_for_the_thread_are_bounded(engine, monkeypatch):
    monkeypatch.setattr(vllm_plugin, "_COUNT_SECONDS", 600)
    logger = engine.logger()
    for _ in range(10_000):
        logger.record(None, step([0.01]))

    assert buckets(engine.stop()).total() == 4096


def start_through_middleware(engine):
    passed = []

    async def app(*arguments):
        passed.append(arguments)

    scope = {"type": "lifespan", "app": SimpleNamespace(state=SimpleNamespace(engine_client=engine))}
    asyncio.run(Attach(app)(scope, "receive", "send"))
    assert passed == [(scope, "receive", "send")]


def test_the_middleware_gives_each_engine_one_logger(engine):
    engine.logger_manager = SimpleNamespace(per_engine_logger_dict={0: [], 1: [engine.logger(1)]})
    start_through_middleware(engine)
    engine.loggers = [one for some in engine.logger_manager.per_engine_logger_dict.values() for one in some]
    for logger in engine.loggers:
        logger.record(None, step([0.01]), 0)

    assert buckets(engine.stop()).total() == 2


def test_the_middleware_lets_a_server_without_stats_start(engine, caplog):
    engine.logger_manager = None
    start_through_middleware(engine)

    assert "without --disable-log-stats" in caplog.text


def test_it_has_the_base_that_vllm_demands_and_loads_only_the_standard_library():
    program = """
import abc, sys, types
class StatLoggerBase(abc.ABC):
    __init__, record, log_engine_initialized = (abc.abstractmethod(lambda self: None) for _ in range(3))
sys.modules["vllm.v1.metrics.loggers"] = types.SimpleNamespace(StatLoggerBase=StatLoggerBase)
before = set(sys.modules)
from tailgauge_agent.taps.vllm_plugin import TokenGapLogger
assert isinstance(TokenGapLogger(None, 0), StatLoggerBase)
print(*{name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert (result.stdout, result.stderr) == ("tailgauge_agent\n", "")


def test_the_agent_binds_gaps_as_it_does_requests(proc):
    proc.vllm(100)
    proc.process(200, "python3", arguments=["python3", "-m", "sglang.launch_server"])
    proc.scan({"GPU-a": 101, "GPU-b": 200})
    gaps, request = export([span(fields={"name": protocol.GAPS_SPAN})]), export([span()])
    for spans in (gaps, request):
        Stamper("gpu-07", proc.engines).stamp(spans)

    assert gaps.resource_spans[0].resource == request.resource_spans[0].resource
    assert scalars(gaps.resource_spans[0].resource.attributes)[protocol.REPLICA_KEY] == "gpu-07/GPU-a"

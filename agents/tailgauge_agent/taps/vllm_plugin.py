"""A vLLM stat logger that reports every token gap. It runs in the engine's API server.

So it imports only the standard library and what a vLLM that traces has loaded, and it never raises.
"""

import atexit
import importlib
import logging
import os
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from tailgauge_agent import protocol
from tailgauge_agent.taps.gaps import GapHistogram

log = logging.getLogger("vllm.tailgauge")  # vLLM shows only the loggers under its own name.

SWITCH_VARIABLE = "TAILGAUGE_TOKEN_GAPS"
SPAN_SECONDS = 5.0
# The thread takes the interpreter's lock from the engine's loop, so it works little and often.
_COUNT_SECONDS = 0.2
_MAX_WAITING_STEPS = 4096


def _stat_logger_base() -> type:
    """vLLM refuses to start with a plugin of any other class."""
    try:
        base: type = importlib.import_module("vllm.v1.metrics.loggers").StatLoggerBase
    except Exception:
        return object
    return base


if TYPE_CHECKING:
    _Base = object
else:
    _Base = _stat_logger_base()


def _is_on() -> bool:
    return os.environ.get(SWITCH_VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")


class TokenGapLogger(_Base):
    """vLLM makes one for each data-parallel engine."""

    def __init__(self, vllm_config: Any, engine_index: int = 0, *_: Any, **__: Any) -> None:
        self._on = False
        if _is_on():
            try:
                self._start(vllm_config)
            except Exception as error:
                log.warning("tailgauge reports no token gaps: %s", error)

    def record(self, scheduler_stats: Any = None, iteration_stats: Any = None, *_: Any, **__: Any) -> None:
        if not self._on or iteration_stats is None:
            return
        try:
            # The list is new at each step, so it need not be copied.
            if gaps_seconds := iteration_stats.inter_token_latencies_iter:
                first_tokens = len(iteration_stats.time_to_first_tokens_iter)
                self._steps.append((gaps_seconds, iteration_stats.num_generation_tokens - first_tokens))
        except Exception as error:
            self._give_up(error)

    def log_engine_initialized(self) -> None:
        if self._on:
            log.info("tailgauge reports token gaps every %g s", SPAN_SECONDS)

    def close(self) -> None:
        """Hands over the last gaps."""
        if self._on:
            self._on = False
            self._stop.set()
            self._thread.join(1)

    def _start(self, vllm_config: Any) -> None:
        if not vllm_config.observability_config.otlp_traces_endpoint:
            raise ValueError("start vLLM with --otlp-traces-endpoint")
        self._tracer = _engine_tracer()
        model = getattr(vllm_config.model_config, "served_model_name", None)
        # A declared model labels the request spans, and the gaps must not get another.
        named = isinstance(model, str) and protocol.MODEL_KEY not in self._tracer.resource.attributes
        self._labels = {"gen_ai.response.model": model} if named else {}
        self._steps: deque[tuple[Sequence[float], int]] = deque(maxlen=_MAX_WAITING_STEPS)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tailgauge-gaps", daemon=True)
        self._thread.start()
        self._on = True
        atexit.register(self.close)  # Later than the engine's exporter, so it runs before that one ends.

    def _run(self) -> None:
        try:
            while self._report_a_while():
                pass
        except Exception as error:
            self._give_up(error)

    def _report_a_while(self) -> bool:
        histogram, tokens, stopped = GapHistogram(), 0, False
        start_ns = end_ns = time.time_ns()
        due = time.monotonic() + SPAN_SECONDS
        while not stopped and time.monotonic() < due:
            stopped = self._stop.wait(_COUNT_SECONDS)
            for _ in range(len(self._steps)):
                gaps_seconds, step_tokens = self._steps.popleft()
                _count(gaps_seconds, histogram)
                tokens += step_tokens
                end_ns = time.time_ns()
        if gaps := histogram.counts.total():
            attributes = self._labels | {protocol.GAP_HISTOGRAM_KEY: histogram.encoded()}
            span = self._tracer.start_span(protocol.GAPS_SPAN, start_time=start_ns, attributes=attributes)
            if tokens >= gaps:  # A request that ends in an error has a gap without a token.
                span.set_attribute(protocol.GAP_TOKENS_KEY, tokens)
            span.end(max(end_ns, start_ns))
        return not stopped

    def _give_up(self, error: Exception) -> None:
        self._on = False
        self._stop.set()
        log.warning("tailgauge reports no more token gaps: %s: %s", type(error).__name__, error)


def _count(gaps_seconds: Sequence[float], histogram: GapHistogram) -> None:
    # The requests of a step share its clock reading, so its gaps are a few numbers many times over.
    # Sorting finds them several times faster than hashing does.
    ordered, at = sorted(gaps_seconds), 0
    while at < len(ordered):
        beyond = bisect_right(ordered, ordered[at], at + 1)
        histogram.add(ordered[at], beyond - at)
        at = beyond


def _engine_tracer() -> Any:
    """With the engine's resource, bounded queue and connection, but not its sampler or length limit."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import SpanLimits, TracerProvider
    from opentelemetry.sdk.trace.sampling import ALWAYS_ON

    engines: Any = trace.get_tracer_provider().get_tracer(__name__)
    if not hasattr(engines, "span_processor"):
        raise ValueError("vLLM's tracing is not running")
    provider = TracerProvider(
        sampler=ALWAYS_ON,
        resource=engines.resource,
        shutdown_on_exit=False,
        active_span_processor=engines.span_processor,
        span_limits=SpanLimits(max_span_attributes=8, max_span_attribute_length=2**20),
    )
    return provider.get_tracer(__name__)


class Attach:
    """For `vllm serve --middleware` in releases before the plugin group. Requests pass untouched."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._pending = _is_on()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if self._pending:  # The first call is the server's start, when the engine exists.
            self._pending = False
            try:
                _attach(scope["app"].state.engine_client)
            except Exception as error:
                log.warning("tailgauge reports no token gaps: %s", error)
        await self._app(scope, receive, send)


def _attach(engine: Any) -> None:
    if engine.logger_manager is None:
        raise ValueError("start vLLM without --disable-log-stats")
    # Later releases keep their loggers elsewhere, and have loaded this one by themselves.
    for index, loggers in getattr(engine.logger_manager, "per_engine_logger_dict", {}).items():
        if not any(isinstance(logger, TokenGapLogger) for logger in loggers):
            loggers.append(added := TokenGapLogger(engine.vllm_config, index))
            added.log_engine_initialized()

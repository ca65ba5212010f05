"""`tailgauge-agent run`: the pipeline, into a spool, to the collector."""

import logging
import signal
import threading
from contextlib import ExitStack, closing

import httpx

from tailgauge_agent import serving
from tailgauge_agent.config import Config
from tailgauge_agent.errors import TailgaugeError, UnavailableError
from tailgauge_agent.metrics import DeliveryMetrics
from tailgauge_agent.pipeline import Pipeline, packed
from tailgauge_agent.relay.clock import NOTABLE_OFFSET_SECONDS, measure_offset
from tailgauge_agent.relay.sender import Sender
from tailgauge_agent.relay.spool import Spool
from tailgauge_agent.sampler import Sampler
from tailgauge_agent.urls import collector_session, shown_url

log = logging.getLogger(__name__)

_SEND_TIMEOUT_SECONDS = 30
_CLOCK_SECONDS = 60


def run_agent(config: Config) -> None:
    if not config.collector:
        raise TailgaugeError("say where the collector is, with --collector or in the config file")
    with serving.until_stopped("tailgauge-agent"), ExitStack() as stack:
        session = stack.enter_context(
            collector_session(config.collector, _SEND_TIMEOUT_SECONDS, config.credentials())
        )
        stack.enter_context(serving.own_folder(config.state_dir, "--state-dir"))
        spool = stack.enter_context(
            closing(Spool(config.state_dir / "spool.sqlite", config.spool_mib * 2**20))
        )
        sender = Sender(spool, session)
        pipeline = Pipeline(config, lambda kind, items, body: spool.put(kind, items, packed(body)))
        pipeline.metrics.registry.register(DeliveryMetrics(spool, sender))
        stack.enter_context(pipeline.running(f"sending to {shown_url(session)}"))
        stack.enter_context(serving.background("sender", sender.run))
        stack.enter_context(
            serving.background("clock", lambda stop: _watch_clock(session, pipeline.sampler, stop))
        )
        while True:
            signal.pause()


def _watch_clock(session: httpx.Client, sampler: Sampler, stop: threading.Event) -> None:
    while not stop.is_set():
        was_off = abs(sampler.clock_offset_seconds or 0) >= NOTABLE_OFFSET_SECONDS
        try:
            sampler.clock_offset_seconds = seconds = measure_offset(session).seconds
        except UnavailableError:
            sampler.clock_offset_seconds = None  # The sender reports the outage.
        else:
            if abs(seconds) >= NOTABLE_OFFSET_SECONDS and not was_off:
                log.warning("this node's clock is %+.1f s from the collector's; synchronise them", seconds)
        stop.wait(_CLOCK_SECONDS)

"""`tailgauge-agent run`: the pipeline, into a spool, to the collector."""

import signal
from contextlib import ExitStack, closing

from tailgauge_agent import serving
from tailgauge_agent.config import Config
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.metrics import DeliveryMetrics
from tailgauge_agent.pipeline import Pipeline
from tailgauge_agent.relay.clock import OffsetTracker
from tailgauge_agent.relay.sender import Sender
from tailgauge_agent.relay.spool import Spool, packed
from tailgauge_agent.relay.turned_away import TurnedAway
from tailgauge_agent.sampler import repeating
from tailgauge_agent.urls import collector_session, shown_url

_SEND_TIMEOUT_SECONDS = 30
_LOSS_CHECK_SECONDS = 5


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
        turned_away = TurnedAway(spool.record_losses)
        stack.callback(turned_away.record_given_up, stopping=True)
        stack.enter_context(repeating("losses", turned_away.record_given_up, _LOSS_CHECK_SECONDS))
        pipeline = Pipeline(
            config, lambda kind, items, body: spool.put(kind, items, packed(body)), turned_away
        )
        pipeline.metrics.registry.register(DeliveryMetrics(spool, sender))
        clock = OffsetTracker(session)
        clock.measure()
        pipeline.sampler.read_clock_offset_seconds = clock.read_seconds
        stack.enter_context(pipeline.running(f"sending to {shown_url(session)}"))
        stack.enter_context(serving.background("sender", sender.run))
        stack.enter_context(serving.background("clock", clock.run))
        while True:
            signal.pause()

"""Starting and stopping the tap."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress

import uvloop

from tailgauge_agent import serving
from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.proxy.aside import RecorderProcess
from tailgauge_agent.taps.proxy.lag import LagWatch
from tailgauge_agent.taps.proxy.passage import Passage
from tailgauge_agent.taps.proxy.settings import Settings
from tailgauge_agent.taps.proxy.spool_folder import claim_spool_folder
from tailgauge_agent.taps.proxy.tenants import TenantCheck
from tailgauge_agent.taps.proxy.upstream import Upstream
from tailgauge_agent.taps.proxy.watch import Trace, Watch

log = logging.getLogger(__name__)

_BACKLOG = 2048
_POLL_SECONDS = 0.02


class Tap:
    def __init__(self, settings: Settings, record: Callable[[Call, Trace], None]) -> None:
        self._settings, self._record = settings, record
        self.upstream = Upstream(settings)
        self._listener = serving.listen(settings.host, settings.port, "--port")
        self.url = f"http://{serving.authority(settings.host, serving.port_of(self._listener))}"
        self._passages: set[Passage] = set()
        self._stopping = asyncio.Event()
        self._hurried = False
        self._tenants = TenantCheck(settings.tenant_header) if settings.tenant_header else None

    def stop(self) -> None:
        """Let open requests finish. A second call cuts them off."""
        self._hurried = self._stopping.is_set()
        self._stopping.set()

    async def serve(self) -> None:
        loop, passages = asyncio.get_running_loop(), self._passages
        server = await loop.create_server(
            lambda: Passage(self._settings, self.upstream, self._watched, passages),
            sock=self._listener,
            backlog=_BACKLOG,
        )
        lag = LagWatch()
        watching = asyncio.create_task(lag.run(lambda: any(passage.is_busy for passage in passages)))
        await self._stopping.wait()
        server.close()
        deadline_seconds = loop.time() + self._settings.drain_seconds
        while passages and not self._hurried and loop.time() < deadline_seconds:
            for passage in passages:
                passage.drain()
            await asyncio.sleep(_POLL_SECONDS)
        for passage in passages:
            passage.cut()
        watching.cancel()
        await asyncio.sleep(0)  # For the connections to close.
        lag.judge()
        if self._tenants:
            self._tenants.warn()

    def _watched(self, watch: Watch) -> None:
        if call := watch.call():
            self._record(call, watch.trace)
            if self._tenants:
                self._tenants.note(call.tenant is not None, watch.header_names)


def run_tap(settings: Settings) -> None:
    with suppress(ValueError, OSError):  # Each stream takes two descriptors, and 1,024 is a common limit.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def serve(tap: Tap) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                asyncio.get_running_loop().add_signal_handler(number, tap.stop)
        gc.freeze()  # A full collection over the imports would stall every stream.
        print(f"Tap  {tap.url} -> {tap.upstream.name}{settings.base_path.decode()}", flush=True)
        await tap.serve()
        await asyncio.to_thread(recorder.close)  # Inside the loop, whose handlers absorb further signals.

    with ExitStack() as stack:
        # The port comes first: if it is taken, so is the folder, and the port is what the user must hear of.
        tap = Tap(settings, lambda call, ids: recorder.record(call, ids))
        folder = claim_spool_folder(settings, stack)
        recorder = RecorderProcess(settings, folder.path)
        stack.callback(recorder.close)
        uvloop.run(serve(tap))
    if (undelivered := recorder.recorded - recorder.delivered) > 0 and folder.outlives_tap:
        log.warning(
            "%d spans were not delivered. Those that wait in %s, and the count of any that were lost,"
            " are sent when a tap next starts with that folder.",
            undelivered,
            folder.path,
        )
    elif undelivered > 0:
        log.warning(
            "%d spans were lost. With --state-dir they would have waited for the next start.", undelivered
        )
    print(f"The tap stopped. It delivered {recorder.delivered} of {recorder.recorded} spans.")

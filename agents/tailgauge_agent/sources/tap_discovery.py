"""Finds the taps among a node's processes, and what each was started to report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.redaction import redact_secrets
from tailgauge_agent.sources.cgroups import Cgroups
from tailgauge_agent.sources.engine_kinds import command_words, flag_value
from tailgauge_agent.sources.process_table import ProcessTable
from tailgauge_agent.sources.procfs import Process, Procfs
from tailgauge_agent.taps.proxy.settings import IDENTITY_KEYS, Settings, Vantage

_PROGRAMS = ("tailgauge-agent", "tailgauge_agent")
_PROCESS_NAMES = ("tailgauge-agent", "python")  # As they begin. Other command lines need not be read.


@dataclass(eq=False)
class TapProcess:
    root: Process
    place: dict[str, str]  # Its container and pod.
    identity: dict[str, str | None]  # What the resource of its spans must have, or lack.
    pids: set[int] = field(default_factory=set)


class TapDiscovery:
    """The sampler refreshes it while receivers read `running`."""

    def __init__(self, procfs: Procfs, cgroups: Cgroups) -> None:
        self.running: list[TapProcess] = []
        self._procfs, self._cgroups = procfs, cgroups
        self._taps_by_process: dict[tuple[str, str], TapProcess | None] = {}
        self._table_version = -1

    def refresh(self, table: ProcessTable) -> None:
        if table.version == self._table_version:
            return
        self._table_version = table.version
        known, current = self._taps_by_process, {}
        taps_by_pid: dict[int, TapProcess] = {}
        # Parents first, as the spans are sent by a tap's child. That stays the tap's if the tap is killed.
        for process in sorted(table.processes.values(), key=lambda one: (one.start_ticks, one.pid)):
            if process.name.startswith(_PROCESS_NAMES):
                key = (process.id, process.name)
                tap = taps_by_pid.get(process.parent_pid)
                current[key] = tap = tap or (known[key] if key in known else self._describe(process))
                if tap:
                    taps_by_pid[process.pid] = tap
        running = list(dict.fromkeys(taps_by_pid.values()))
        for tap in running:
            tap.pids = {pid for pid, owner in taps_by_pid.items() if owner is tap}
        self._taps_by_process, self.running = current, running

    def _describe(self, process: Process) -> TapProcess | None:
        words = command_words(self._procfs.arguments(process.pid))
        if words[1:2] != ["tap"] or words[0] not in _PROGRAMS:
            return None
        try:
            identity = _identity(words, self._procfs.environment(process.pid))
        except (TailgaugeError, ValueError):
            return None  # It is about to exit for these flags.
        return TapProcess(process, self._cgroups.labels(process.pid), identity)


def _identity(words: Sequence[str], environment: Mapping[str, str]) -> dict[str, str | None]:
    settings = Settings(
        upstream=flag_value(words, ["--upstream"]) or "",
        port=0,
        deployment=flag_value(words, ["--deployment"]),
        vantage=Vantage(flag_value(words, ["--vantage"]) or Vantage.GATEWAY),
    )
    attributes = settings.resource_attributes(environment)
    return {key: redact_secrets(attributes.get(key, "").strip()) or None for key in IDENTITY_KEYS}

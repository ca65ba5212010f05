"""How long an engine's process waited for a CPU."""

from tailgauge_agent.sources.procfs import Procfs

_FOLLOWED_THREADS = 2
_SURVEY_EVERY = 10  # A worker has hundreds of threads, and the busy ones rarely change.


class RunQueue:
    def __init__(self, procfs: Procfs, pid: int) -> None:
        self._procfs, self._pid = procfs, pid
        self._reads = 0
        self._last_ns: dict[int, tuple[int, int]] = {}
        self._surveyed_ns: dict[int, tuple[int, int]] = {}
        self._followed: list[int] = []

    def waited_seconds(self) -> float | None:
        """Since the last call, by the busiest thread. A sum would count pollers that queue behind it."""
        survey = self._reads < 2 or self._reads % _SURVEY_EVERY == 0 or not self._last_ns
        self._reads += 1
        threads = self._procfs.numbered(f"{self._pid}/task") if survey else self._followed
        before, self._last_ns = self._last_ns, self._procfs.thread_times_ns(self._pid, threads)
        if survey:
            ran_ns = {
                thread: run - self._surveyed_ns.get(thread, (0, 0))[0]
                for thread, (run, _) in self._last_ns.items()
            }
            # The main thread is where an idle engine's next request will run.
            self._followed = list({self._pid, *sorted(ran_ns, key=ran_ns.__getitem__)[-_FOLLOWED_THREADS:]})
            self._surveyed_ns = self._last_ns
        spent_ns = [
            (run - before[thread][0], wait - before[thread][1])
            for thread, (run, wait) in self._last_ns.items()
            if thread in before
        ]
        return max(spent_ns)[1] / 1e9 if spent_ns else None

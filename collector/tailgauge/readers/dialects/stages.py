"""The stages of requests. They may come in another batch than the request does."""

from collections.abc import Callable, Iterable, Mapping

from tailgauge.model.stages import Stage

__all__ = ["Stage", "Stages"]

_MOST_TRACES = 50_000
_MOST_IN_A_TRACE = 256

Recall = Callable[[Mapping[bytes, int]], Iterable[tuple[bytes, Stage]]]


class Stages:
    """The latest only. Without its stages a request is still counted, and lacks those figures."""

    def __init__(self, recall: Recall | None = None) -> None:
        """`recall` gives those that others have seen. With it, `added` has the ones to keep for them."""
        self.added: list[tuple[bytes, Stage]] = []
        self._recall = recall
        self._premises: list[Callable[[Stages], bool]] = []
        self._young: dict[bytes, list[Stage]] = {}
        self._old: dict[bytes, list[Stage]] = {}

    def recall(self, ends_us: Mapping[bytes, int]) -> None:
        """Fetches what others know of these traces, each given with the end of one of its spans."""
        for trace_id, stage in self._recall(ends_us) if self._recall and ends_us else ():
            self._keep(trace_id, stage)

    def add(self, trace_id: bytes, stage: Stage) -> None:
        self._keep(trace_id, stage)
        # Nobody will ask for any other root.
        if self._recall and (stage.parent_id or stage.call or stage.waiting_request):
            self.added.append((trace_id, stage))

    def rely_on(self, premise: Callable[["Stages"], bool]) -> None:
        """It says whether a decision would be the same with other stages."""
        if self._recall:
            self._premises.append(premise)

    def hold_against(self, stored: Iterable[tuple[bytes, Stage]]) -> bool:
        """Whether what was decided still holds, now that others may have stored more."""
        later = Stages()
        for trace_id, stage in stored:
            later.add(trace_id, stage)
        return all(premise(later) for premise in self._premises)

    def of(self, trace_id: bytes) -> list[Stage]:
        return [*self._old.get(trace_id, ()), *self._young.get(trace_id, ())]

    def _keep(self, trace_id: bytes, stage: Stage) -> None:
        if len(self._young) >= _MOST_TRACES // 2:
            self._old, self._young = self._young, {}
        known = self._young.setdefault(trace_id, [])
        known.append(stage)
        del known[:-_MOST_IN_A_TRACE]

"""The stages of requests. They may come in an earlier batch than the request does."""

from collections.abc import Callable, Collection, Iterable

from tailgauge.model.stages import Stage

__all__ = ["Stage", "Stages"]

_MOST_TRACES = 50_000
_MOST_IN_A_TRACE = 256

Recall = Callable[[Collection[bytes]], Iterable[tuple[bytes, Stage]]]


class Stages:
    """The latest only. Without its stages a request is still counted, and lacks those figures."""

    def __init__(self, recall: Recall | None = None) -> None:
        """`recall` gives those that others have seen. With it, `added` has the ones to keep for them."""
        self.added: list[tuple[bytes, Stage]] = []
        self._recall = recall
        self._young: dict[bytes, list[Stage]] = {}
        self._old: dict[bytes, list[Stage]] = {}

    def recall(self, trace_ids: Collection[bytes]) -> None:
        for trace_id, stage in self._recall(trace_ids) if self._recall and trace_ids else ():
            self._keep(trace_id, stage)

    def add(self, trace_id: bytes, stage: Stage) -> None:
        self._keep(trace_id, stage)
        if self._recall and stage.parent_id:  # Only a span above it will ask for it.
            self.added.append((trace_id, stage))

    def of(self, trace_id: bytes) -> list[Stage]:
        return [*self._old.get(trace_id, ()), *self._young.get(trace_id, ())]

    def _keep(self, trace_id: bytes, stage: Stage) -> None:
        if len(self._young) >= _MOST_TRACES // 2:
            self._old, self._young = self._young, {}
        known = self._young.setdefault(trace_id, [])
        known.append(stage)
        del known[:-_MOST_IN_A_TRACE]

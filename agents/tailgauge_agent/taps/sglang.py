"""Folds SGLang's `decode_loop` spans, one for each token on each rank, into histograms of token gaps."""

import hashlib
import re
import threading
from collections import defaultdict
from collections.abc import Sequence

from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import (
    Export,
    Resource,
    ScopeSpans,
    Span,
    first_text,
    scalars,
    set_attribute,
)
from tailgauge_agent.taps.gaps import GapHistogram
from tailgauge_agent.taps.sglang_steps import Recent, Step, StepLedger, Stream

SCOPE = "sglang server"
THREAD_MARK = "| pid:"  # In the name of a thread span.

_STEP_SPAN = "decode_loop"
_KEPT_SPANS = ("prefill_waiting", protocol.GAPS_SPAN)
_RANDOM_UUID = re.compile(r"[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[\da-f]{4}-[\da-f]{12}")
_WINDOW_NS = 5 * 10**9
_LONGEST_STEP_NS = 3600 * 10**9  # A stamp that SGLang never set reads as the time of the boot.
_MAX_REMEMBERED_BATCHES = 8192  # An exporter retries for 10 s.
_MAX_SERVICES = 1024
_FOLLOWER_WINDOWS = 6


class DecodeFolder:
    """Give one instance all of a server's exports, in the order they came. Threads may share it."""

    def __init__(self) -> None:
        self.steps = {"counted": 0, "repeated": 0, "unusable": 0}
        self._lock = threading.Lock()
        self._ledger = StepLedger()
        self._folded: Recent[bytes, list[bytes]] = Recent(_MAX_REMEMBERED_BATCHES)
        self._unled_windows: Recent[str, set[int]] = Recent(_MAX_SERVICES)

    def fold(self, export: Export) -> int:
        """Changes `export` in place, and returns how many spans it took out.

        Of SGLang's spans, roots, thread spans and `prefill_waiting` stay, and `GAPS_SPAN`s are added.
        Other programs' spans, and an export that is already folded, are left as they are.
        """
        removed = 0
        for resource_spans in export.resource_spans:
            for scope_spans in filter(_is_sglang, resource_spans.scope_spans):
                service = first_text(scalars(resource_spans.resource.attributes), *protocol.DEPLOYMENT_KEYS)
                _drop_random_instance(resource_spans.resource)
                with self._lock:
                    removed += self._fold(service or "", scope_spans)
        return removed

    def _fold(self, service: str, scope_spans: ScopeSpans) -> int:
        kept, step_spans = [], []
        for span in scope_spans.spans:
            name = span.name
            if name == _STEP_SPAN:
                step_spans.append(span)
            elif name == "decode_waiting":
                if 0 <= span.end_time_unix_nano - span.start_time_unix_nano < _LONGEST_STEP_NS:
                    trace = (service, span.trace_id)
                    self._ledger.note_wait(trace, span.start_time_unix_nano, span.end_time_unix_nano)
            elif THREAD_MARK in name:
                self._note_rank(service, span)
                kept.append(span)
            elif name in _KEPT_SPANS or _is_root(span):
                kept.append(span)
        if removed := len(scope_spans.spans) - len(kept):
            folded = self._gap_spans(service, step_spans) if step_spans else []
            scope_spans.scope.name = SCOPE
            del scope_spans.spans[:]
            scope_spans.spans.extend([*kept, *map(Span.FromString, folded)])
        return removed

    def _gap_spans(self, service: str, spans: Sequence[Span]) -> list[bytes]:
        # Ids and times depend on the batch alone, so that a retry is a duplicate even after our restart.
        batch = hashlib.blake2b(f"{service} {len(spans)}".encode(), digest_size=16)
        for span in (spans[0], spans[-1]):
            batch.update(span.trace_id + span.span_id + span.end_time_unix_nano.to_bytes(8))
        if folded := self._folded.get(batch.digest()):
            self.steps["repeated"] += len(spans)
            return folded  # The first try may not have reached the disk.
        streams, windows = _read_steps(service, spans)
        usable = sum(map(len, streams.values()))
        is_follower = len(self._unled_windows.get(service) or ()) >= _FOLLOWER_WINDOWS
        gaps, counted = ([], 0) if is_follower else self._ledger.new_gaps(streams)
        self.steps["counted"] += counted
        self.steps["repeated"] += usable - counted
        self.steps["unusable"] += len(spans) - usable
        histograms: defaultdict[int, GapHistogram] = defaultdict(GapHistogram)
        for end_ns, gap_ns in gaps:
            histograms[end_ns // _WINDOW_NS].add(gap_ns / 1e9)
        folded = [_gaps_span(batch.digest(), *windows[window], one) for window, one in histograms.items()]
        return self._folded.put(batch.digest(), folded) if folded else []

    def _note_rank(self, service: str, thread: Span) -> None:
        """A node that for long shows only later ranks holds part of a server that another node counts."""
        if "Scheduler" not in thread.name:
            return
        ranks = scalars(thread.attributes)
        # With data-parallel attention, a later data-parallel rank has no tensor-parallel rank 0.
        if ranks.get("pp_rank") or (ranks.get("tp_rank") and not ranks.get("dp_rank")):
            windows = self._unled_windows.get(service) or self._unled_windows.put(service, set())
            if len(windows) < _FOLLOWER_WINDOWS:
                windows.add(thread.end_time_unix_nano // _WINDOW_NS)
        else:
            self._unled_windows.put(service, set())


def _is_sglang(scope_spans: ScopeSpans) -> bool:
    name = scope_spans.scope.name
    if name == SCOPE:
        return True
    # A batch that was saved span by span has lost its scope.
    return name in ("", "sglang") and any(span.name == _STEP_SPAN for span in scope_spans.spans)


def _is_root(span: Span) -> bool:
    return not span.parent_span_id or " Req " in span.name or any(p.key == "module" for p in span.attributes)


def _drop_random_instance(resource: Resource) -> None:
    """The SDK makes one up for each process, which would part a server's gaps from its requests."""
    for position, pair in enumerate(resource.attributes):
        if pair.key == protocol.INSTANCE_KEY and _RANDOM_UUID.fullmatch(pair.value.string_value):
            del resource.attributes[position]
            return


def _read_steps(
    service: str, spans: Sequence[Span]
) -> tuple[dict[Stream, list[Step]], dict[int, tuple[int, int]]]:
    """The sound steps, and for each window the first and the last time that one ends."""
    streams: defaultdict[Stream, list[Step]] = defaultdict(list)
    ends_ns = []
    for span in spans:
        start_ns, end_ns = span.start_time_unix_nano, span.end_time_unix_nano
        for pair in span.attributes:
            if pair.key == "decode_ct":
                value = pair.value
                number = value.int_value
                if 0 <= end_ns - start_ns < _LONGEST_STEP_NS and (number > 0 or value.HasField("int_value")):
                    stream = ((service, span.trace_id), span.parent_span_id)
                    streams[stream].append(Step(number, start_ns, end_ns))
                    ends_ns.append(end_ns)
                break
    for steps in streams.values():
        steps.sort()
    windows: dict[int, tuple[int, int]] = {}
    for end_ns in sorted(ends_ns):
        window = end_ns // _WINDOW_NS
        windows[window] = (windows[window][0] if window in windows else end_ns, end_ns)
    return streams, windows


def _gaps_span(batch: bytes, start_ns: int, end_ns: int, histogram: GapHistogram) -> bytes:
    ids = hashlib.blake2b(batch + end_ns.to_bytes(8), digest_size=24).digest()
    span = Span(
        name=protocol.GAPS_SPAN,
        kind=Span.SPAN_KIND_INTERNAL,
        trace_id=ids[:16],
        span_id=ids[16:],
        start_time_unix_nano=start_ns,
        end_time_unix_nano=end_ns,
    )
    set_attribute(span, protocol.GAP_HISTOGRAM_KEY, histogram.encoded())
    return span.SerializeToString()

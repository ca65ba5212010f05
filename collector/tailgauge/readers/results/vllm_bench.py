"""Results of `vllm bench serve --save-result --save-detailed`: one run, in parallel arrays of seconds."""

import statistics
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from tailgauge.model.skips import Skip
from tailgauge.model.times import rfc3339
from tailgauge.readers.payloads import BAD_LINE, Payload
from tailgauge.readers.results import values
from tailgauge.readers.results.placing import in_turn, place, plausible_ns
from tailgauge.readers.results.runs import Origin, load_name, read_run
from tailgauge_agent.taps.calls import Call

_ARRAYS = ("ttfts", "itls", "input_lens", "output_lens", "errors", "latencies", "start_times")
_SAME_SECONDS = 0.001


class VllmRuns:
    """The runs of one file. `--append-result` writes one a line."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._first_began: datetime | None = None

    def read(self, run: dict[str, Any], where: str) -> Iterator[Payload]:
        origin, size = self._origin, len(values.listed(run["ttfts"]))
        arrays = {key: values.listed(run.get(key)) or [None] * size for key in _ARRAYS}
        if not size or any(len(array) != size for array in arrays.values()):
            why = "its arrays differ in length" if size else "it holds no request"
            yield Skip(BAD_LINE, f"{where}: {why}")
            return
        model = values.text(run.get("model_id"))
        calls = [
            _call(dict(zip(arrays, row, strict=True)), model) for row in zip(*arrays.values(), strict=True)
        ]
        _fail_the_uncounted(calls, values.count(run.get("completed")))
        if _gaps_hold_ttft(calls):
            yield origin.notice("this old vLLM wrote each TTFT as a gap too, which was left out")
            for call in calls:
                call.gaps_seconds = call.gaps_seconds[1:]
        for call in calls:
            if call.ttft_seconds and call.gaps_seconds:
                call.decode_seconds = sum(call.gaps_seconds)
            if call.ttft_seconds and not call.e2e_seconds:
                call.e2e_seconds = call.ttft_seconds + (call.decode_seconds or 0)
        rate, streams = values.number(run.get("request_rate")), values.count(run.get("max_concurrency"))
        offsets = _offsets(arrays["start_times"])
        if assumed := self._place(run, calls, offsets or _laid_out(run, calls, streams, rate), bool(offsets)):
            yield origin.notice(assumed)
        load = load_name(rate, streams) if "request_rate" in run else None
        yield from read_run(calls, origin.name_run(model, load), origin, has_times=False)

    def _place(self, run: dict[str, Any], calls: list[Call], offsets: list[float], timed: bool) -> str | None:
        facts, began = self._origin.facts, None
        ended = _date(run, self._origin)  # vLLM reads the clock as it saves.
        if facts.start and ended:  # --start is of the first run, and the others keep their distance.
            dated = ended - timedelta(seconds=values.seconds(run.get("duration")) or 0)
            self._first_began = self._first_began or dated
            began = facts.start + (dated - self._first_began)
        words = place(calls, offsets, self._origin, ended, began)
        if ended and not (facts.start or facts.zone):
            words = (
                f"to end at its date, read in this machine's zone as {rfc3339(ended)}; --zone gives another"
            )
        elif timed and (ended or facts.start):
            return None
        made_up = "its requests have no times, and were laid out, by the run's load,"
        return f"{'it was placed' if timed else made_up} {words}"


def _call(row: dict[str, Any], model: str | None) -> Call:
    call = Call(
        0,
        e2e_seconds=values.seconds(row["latencies"]),
        ttft_seconds=values.seconds(row["ttfts"]),
        gaps_seconds=values.gaps_seconds(row["itls"]),
        prompt_tokens=values.count(row["input_lens"]),
        output_tokens=values.count(row["output_lens"]),
        model=model,
    )
    if row["errors"]:
        call.http_status, call.error = values.failure(row["errors"])
        call.output_tokens = None  # vLLM writes 0 for a failure, however far it got.
    return call


def _fail_the_uncounted(calls: list[Call], completed: int | None) -> None:
    """A failure's message is the HTTP reason phrase, which a server may leave empty."""
    blameless = [call for call in calls if not call.error]
    uncounted = 0 if completed is None else max(len(blameless) - completed, 0)
    for call in [call for call in blameless if not call.output_tokens][:uncounted]:
        call.http_status, call.error = values.failure()


def _gaps_hold_ttft(calls: list[Call]) -> bool:
    streamed = [call for call in calls if call.ttft_seconds and call.gaps_seconds and call.output_tokens]
    return (
        bool(streamed)
        and all(abs(call.gaps_seconds[0] - (call.ttft_seconds or 0)) < _SAME_SECONDS for call in streamed)
        and statistics.median(len(call.gaps_seconds) - (call.output_tokens or 0) for call in streamed) >= 0
    )


def _offsets(start_times: list[Any]) -> list[float] | None:
    """From a monotonic clock, which stays 0 for a request that was never sent."""
    readings = [values.number(reading) for reading in start_times]
    if not any(readings):
        return None
    first = min(filter(None, readings))
    return [(reading or first) - first for reading in readings]


def _laid_out(run: dict[str, Any], calls: list[Call], streams: int | None, rate: float | None) -> list[float]:
    offsets = in_turn(calls, streams, rate)
    if duration := values.seconds(run.get("duration")):
        latest = (max(duration - (call.e2e_seconds or 0), 0) for call in calls)
        return list(map(min, offsets, latest))
    return offsets


def _date(run: dict[str, Any], origin: Origin) -> datetime | None:
    try:
        moment = datetime.strptime(str(run.get("date")), "%Y%m%d-%H%M%S").replace(tzinfo=origin.facts.zone)
        return moment.astimezone() if plausible_ns(moment.timestamp() * 1e9) else None
    except (ValueError, OverflowError):
        return None

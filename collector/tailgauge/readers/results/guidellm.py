"""GuideLLM's `benchmarks.json`, in the layouts before and from 0.4. Each benchmark is one load level."""

import math
from collections.abc import Iterator
from typing import Any

from tailgauge.model.skips import Skip
from tailgauge.readers.payloads import BAD_LINE, SUMMARY_ONLY, Payload
from tailgauge.readers.results import values
from tailgauge.readers.results.placing import plausible_ns
from tailgauge.readers.results.runs import CUT_OFF, WARM_UP, Origin, load_name, read_run
from tailgauge.readers.results.values import inside
from tailgauge_agent.taps.calls import Call

_MS = values.UNIT_SECONDS["ms"]


def read_guidellm(document: dict[str, Any], where: str, origin: Origin) -> Iterator[Payload]:
    for number, benchmark in enumerate(document["benchmarks"], 1):
        model = (
            values.text(inside(benchmark, "config", "backend", "model"))
            or values.text(inside(benchmark, "worker", "backend_model"))
            or values.text(inside(document, "args", "model"))
        )
        yield from _read_level(benchmark, model, f"{where}, benchmark {number}", origin)


def _read_level(benchmark: object, model: str | None, where: str, origin: Origin) -> Iterator[Payload]:
    good, failed, cut_off = (
        values.listed(inside(benchmark, "requests", key)) for key in ("successful", "errored", "incomplete")
    )
    if not (good or failed or cut_off):
        mend = "run GuideLLM without --output-sampling, and give its benchmarks.json"
        yield Skip(SUMMARY_ONLY, f"{where} lists no requests; {mend}")
        return
    totals = inside(benchmark, "request_totals") or inside(benchmark, "metrics", "request_totals")
    made = sum(values.count(inside(totals, key)) or 0 for key in ("successful", "errored"))
    if made > len(good) + len(failed):
        kept = f"{len(good) + len(failed):,} of its {made:,} requests"
        yield origin.notice(f"{where.rpartition(', ')[2]} lists only {kept}, so its figures are a sample's")
    # From 0.4 the file also lists the requests outside the time that was measured.
    opens = values.number(inside(benchmark, "scheduler_metrics", "measure_start_time")) or 0
    closes = values.number(inside(benchmark, "scheduler_metrics", "measure_end_time")) or math.inf
    calls = []
    for position, request in enumerate([*good, *failed], 1):
        start, end = (_time(request, f"request_{edge}_time", f"{edge}_time") for edge in ("start", "end"))
        start = start or end  # One that failed before it was sent.
        if not start:
            yield Skip(BAD_LINE, f"{where}, request {position}: it has no time")
        elif (end or start) < opens or start > closes:
            yield Skip(WARM_UP, where, faulty=False)
        else:
            calls.append(_call(request, start, end, model, has_failed=position > len(good)))
    yield from [Skip(CUT_OFF, where, faulty=False)] * len(cut_off)
    yield from read_run(calls, origin.name_run(model, _load(benchmark)), origin)


def _time(request: object, *keys: str) -> float | None:
    times = (values.number(inside(request, key)) for key in keys)
    return next((time for time in times if time and plausible_ns(time * 1e9)), None)


def _call(
    request: dict[str, Any], start: float, end: float | None, model: str | None, has_failed: bool
) -> Call:
    tokens = values.count(request.get("output_tokens"))
    # Its "ITL" is our TPOT. Its "TPOT" is another thing in each layout.
    tpot = values.seconds(request.get("inter_token_latency_ms"), _MS)
    call = Call(
        round(start * 1e9),
        e2e_seconds=values.seconds(request.get("request_latency")) or values.seconds((end or start) - start),
        ttft_seconds=values.seconds(request.get("time_to_first_token_ms"), _MS),
        decode_seconds=tpot * (tokens - 1) if tpot and tokens else None,
        prompt_tokens=values.count(request.get("prompt_tokens")),
        output_tokens=tokens,
        model=model,
        # The engine's span has the reply's id.
        request_id=values.text(request.get("response_id")) or values.text(request.get("request_id")),
    )
    if has_failed:
        call.http_status, call.error = values.failure(
            inside(request, "info", "error") or request.get("error")
        )
        if not call.ttft_seconds:
            call.output_tokens = None  # The older layout has the number that was asked for.
    return call


def _load(benchmark: object) -> str | None:
    strategy = inside(benchmark, "config", "strategy") or inside(benchmark, "args", "strategy")
    if not (kind := inside(strategy, "type_")):
        return None
    streams = 1 if kind == "synchronous" else values.count(strategy.get("streams"))
    return load_name(values.number(strategy.get("rate")), streams)

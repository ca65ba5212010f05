"""`tailgauge certify --canary`: one small request at a time, for as long as it is left running."""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from datetime import UTC, datetime
from typing import Any, NamedTuple

from rich.text import Text

from tailgauge.analysis.certified_terms import requests_needed
from tailgauge.cli.certifying_courier import Courier
from tailgauge.cli.certifying_flags import Flags
from tailgauge.cli.certifying_printout import Printout, verdict_text, warn
from tailgauge.cli.certifying_setup import Prepared, prepared
from tailgauge.cli.verdict_codes import EXIT_TOO_LITTLE_DATA, exit_code
from tailgauge.client import Client
from tailgauge.model.certificates import Load, Measurement, SavedCall, error_label
from tailgauge.model.standings import Verdict
from tailgauge.model.times import rfc3339
from tailgauge.model.units import counted, format_seconds
from tailgauge_agent import protocol
from tailgauge_agent.taps.calls import Call

_MOST_JUDGED = 10_000


class _Seen(NamedTuple):
    call: SavedCall
    timing_errors_seconds: list[float]
    connect_seconds: float | None


def run_canary(flags: Flags) -> int:
    with (
        closing(Client(flags.url)) if flags.url is not None else nullcontext() as client,
        prepared(flags) as run,
    ):
        if not run:
            return EXIT_TOO_LITTLE_DATA
        resource = {
            protocol.DEPLOYMENT_KEY if run.is_named else "service.name": run.settings.deployment,
            protocol.VANTAGE_KEY: "client",
            protocol.SOURCE_KEY: protocol.CANARY_SOURCE,
        }
        with Courier(client, resource).running() if client else nullcontext(lambda _: None) as send:
            return exit_code([_Canary(flags, run).watch(send)])


class _Canary:
    def __init__(self, flags: Flags, run: Prepared) -> None:
        self._flags, self._run, self._printout = flags, run, Printout(flags.as_json)
        self._interval_seconds, self._every_seconds = flags.seconds("canary"), flags.seconds("verdict_every")
        # No request goes unjudged, and a verdict reaches back as far as it needs to.
        wanted = max(
            requests_needed(run.settings.objectives), self._every_seconds / self._interval_seconds + 1
        )
        self._recent: deque[_Seen] = deque(maxlen=min(math.ceil(wanted), _MOST_JUDGED))
        self._unjudged = 0
        self._verdict = Verdict.TOO_LITTLE_DATA

    def watch(self, send: Callable[[Call], None]) -> Verdict:
        """Breached if any verdict was, and otherwise the last one."""
        session, settings, (lengths,) = self._run.session, self._run.settings, self._flags.lengths()
        self._printout.say(f"Asking {settings.model} at {settings.url} every {self._flags.canary}.")
        for note in self._run.notes:
            self._printout.say(note)
        due_seconds = judged_seconds = time.monotonic()
        left = self._flags.requests or math.inf
        while left and not session.stopped():
            attempt = session.ask_once(self._run.target, *lengths)
            left -= 1
            if attempt and attempt.unsent:
                warn("this machine had no socket for a request")
            elif attempt and attempt.call:
                saved = SavedCall.of(attempt.call)
                self._note(_Seen(saved, list(attempt.timing_errors_seconds), attempt.connect_seconds))
                send(saved.as_call(settings.model))
            if (
                time.monotonic() >= judged_seconds + self._every_seconds
                or self._unjudged == self._recent.maxlen
            ):
                judged_seconds = time.monotonic()
                self._judge(*lengths)
            # Turns that a slow reply took are skipped, and not made up for in a burst.
            due_seconds = max(due_seconds + self._interval_seconds, time.monotonic())
            if left:
                session.wait_until(due_seconds)
        self._judge(*lengths)
        return self._verdict

    def _note(self, seen: _Seen) -> None:
        call, was_failing = seen.call, bool(self._recent and self._recent[-1].call.error)
        self._recent.append(seen)
        self._unjudged += 1
        if call.error:
            words = f"failed after {format_seconds(call.e2e_seconds)}: {error_label(call.error)}"
            fields = call.model_dump(include={"error", "e2e_seconds", "trace_id"})
            self._tell("failure", Text(f"{words} (trace {call.trace_id})", "red"), fields)
        elif was_failing:
            self._tell("recovery", Text("answers again"), {})

    def _judge(self, prompt_tokens: int, output_tokens: int) -> None:
        if not self._unjudged:
            return
        recent, self._unjudged = self._recent, 0
        measured = Measurement(
            calls=[one.call for one in recent],
            seconds=(recent[-1].call.start_unix_ns - recent[0].call.start_unix_ns) / 1e9,
            timing_errors_seconds=[error for one in recent for error in one.timing_errors_seconds],
            connects_seconds=[one.connect_seconds for one in recent if one.connect_seconds is not None],
        )
        load = Load(concurrency=1, prompt_tokens=prompt_tokens, output_tokens=output_tokens)
        level = self._run.judge("canary", load, measured)
        self._verdict = self._verdict if self._verdict is Verdict.BREACHED else level.verdict
        ttft, gap = (
            format_seconds(one.p99 if one else None) for one in (level.ttft_seconds, level.token_gap_seconds)
        )
        words = (
            f" over the last {counted(level.requests, 'request')}: {level.failures:,} failed,"
            f" TTFT P99 {ttft}, gap P99 {gap}. {level.reason}"
        )
        fields = level.model_dump(mode="json", exclude={"calls"})
        self._tell("verdict", Text.assemble(verdict_text(level.verdict), words), fields)

    def _tell(self, event: str, words: Text, fields: Mapping[str, Any]) -> None:
        now = rfc3339(datetime.now(UTC).replace(microsecond=0))
        if self._flags.as_json:
            print(json.dumps({"event": event, "time": now, **fields}), flush=True)
        else:
            self._printout.say(Text.assemble(f"{now} ", words))

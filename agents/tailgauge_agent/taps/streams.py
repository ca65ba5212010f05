"""Timing the tokens of one reply from an OpenAI-compatible or Ollama server."""

import re
from array import array
from typing import Any

from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.events import DONE, FAILED, TOO_LARGE, Events, Shape

# Kinds of `Call.error`, besides the number of an HTTP status.
STREAM_ERROR = "stream_error"  # The server reported a failure after HTTP 200.
CUT_OFF = "cut_off"
UNREADABLE = "unreadable_reply"
NO_REPLY = "no_reply"

MOST_GAPS = 2**20
_MOST_CHOICES = 1024
_CHUNKS_TO_LEARN_FROM = 3
_MOST_NAME_CHARACTERS = 200
_DELTA_KEYS = ("content", "reasoning", "reasoning_content", "tool_calls", "function_call", "refusal", "audio")
_OLLAMA_ID = re.compile(r"(chat)?cmpl-\d{1,3}|resp_\d{1,6}")  # They collide, so they would join strangers.


def name_or_none(value: object) -> str | None:
    if isinstance(value, str) and 0 < len(value) <= _MOST_NAME_CHARACTERS and value.isprintable():
        return value
    return None


def _count(holder: object, *keys: str) -> int | None:
    if isinstance(holder, dict):
        for key in keys:
            if type(value := holder.get(key)) is int and 0 <= value < 2**31:
                return value
    return None


class StreamTimer:
    """Feed it a reply's body as it arrives, with monotonic times, and `finish` gives the `Call`.

    `chunks` counts the chunks with content. `ended` is whether the server has said that the answer is whole.
    """

    def __init__(self, sent_seconds: float, start_unix_ns: int, content_type: str) -> None:
        self.chunks = 0
        self.last_token_seconds: float | None = None
        self.only_loaded_model = False  # Ollama loads and unloads models by a request without a prompt.
        self._sent_seconds = sent_seconds
        self._call = Call(start_unix_ns)
        self._events = Events(content_type)
        self._gaps_seconds = array("d")
        self._latest_seconds: dict[int, float] = {}  # By choice: each has its own gaps.
        self._finished_choices: set[int] = set()
        self._shape: Shape | None = None
        self._understood = self._done = self._failed = self._last_was_skipped = False

    @property
    def ended(self) -> bool:
        finished = self._finished_choices
        return self._done or self._failed or (bool(finished) and finished >= self._latest_seconds.keys())

    def feed(self, data: bytes, now_seconds: float) -> None:
        data, events, chunks = bytes(data), self._events, self.chunks
        began_between = events.is_between_events
        if began_between and self._shape and self._shape.fits(data):
            self._token(0, now_seconds)
            return
        count = 0
        for event in events.feed(data):
            self._read(event, now_seconds)
            count += 1
        # Most reads hold one chunk like the last. With some servers none does, so we seldom try.
        if self.chunks == chunks + 1 and chunks % 64 < _CHUNKS_TO_LEARN_FROM:
            is_alone = count == 1 and began_between and events.is_between_events
            if is_alone and self._latest_seconds.keys() == {0}:
                self._shape = Shape.of(data)

    def finish(self, now_seconds: float, http_status: int | None, error: str | None = None) -> Call:
        if (event := self._events.rest()) is not None:
            self._read(event, now_seconds)
        call = self._call
        call.e2e_seconds = now_seconds - self._sent_seconds
        call.http_status = http_status
        call.error = error or self._error(http_status)
        call.gaps_seconds = self._gaps_seconds.tolist()
        if call.ttft_seconds is not None and self.last_token_seconds is not None:
            call.decode_seconds = self.last_token_seconds - self._sent_seconds - call.ttft_seconds
        # A count of 0 beside content is a placeholder. The sum over several choices would give a false TPOT.
        if (self.chunks and not call.output_tokens) or len(self._latest_seconds) > 1:
            call.output_tokens = None
        if call.request_id and _OLLAMA_ID.fullmatch(call.request_id):
            call.request_id = None
        return call

    def _error(self, http_status: int | None) -> str | None:
        if http_status is None:
            return NO_REPLY
        if not 200 <= http_status < 300:
            return str(http_status)
        if self._failed:
            return STREAM_ERROR
        if self.ended or self._last_was_skipped:  # Our own limit is not the server's failure.
            return None
        if self._events.streamed:
            return CUT_OFF
        return None if self._understood else UNREADABLE

    def _read(self, event: Any, now_seconds: float) -> None:
        self._last_was_skipped = event is TOO_LARGE
        if type(event) is not dict:
            self._done |= event is DONE
            self._failed |= event is FAILED
            return
        try:
            if "choices" in event:
                self._read_choices(event["choices"] or (), now_seconds)
            elif "done" in event:
                self._read_ollama(event, now_seconds)
            elif "stop" in event:  # llama.cpp's own /completion.
                self._done |= event["stop"] is True
                if event.get("content"):
                    self._token(0, now_seconds)
            else:
                event = self._read_response(event, now_seconds)
        except (AttributeError, TypeError):
            return  # JSON of another shape.
        if event.get("error"):
            self._failed = True
        call = self._call
        if call.model is None:
            call.model = name_or_none(event.get("model"))
            call.request_id = call.request_id or name_or_none(event.get("id"))
        if usage := event.get("usage"):
            self._read_usage(usage)
        elif timings := event.get("timings"):
            call.output_tokens = _count(timings, "predicted_n")
            call.cached_tokens = _count(timings, "cache_n")
            computed = _count(timings, "prompt_n")
            call.prompt_tokens = None if computed is None else computed + (call.cached_tokens or 0)

    def _read_choices(self, choices: Any, now_seconds: float) -> None:
        for choice in choices:
            self._understood = True
            index = choice.get("index") or 0
            if not 0 <= index < _MOST_CHOICES or type(index) is not int:
                continue
            delta = choice.get("delta")
            if any(map(delta.get, _DELTA_KEYS)) if delta else choice.get("text"):
                self._token(index, now_seconds)
            if reason := choice.get("finish_reason"):
                self._finished_choices.add(index)
                self._failed |= reason in ("error", "abort")

    def _read_ollama(self, event: dict[str, Any], now_seconds: float) -> None:
        message = event.get("message") or event
        if any(map(message.get, ("content", "response", "thinking", "tool_calls"))):
            self._token(0, now_seconds)
        if event["done"] is True:
            self._done = True
            self.only_loaded_model = event.get("done_reason") in ("load", "unload")
            self._call.prompt_tokens = _count(event, "prompt_eval_count")
            self._call.output_tokens = _count(event, "eval_count")

    def _read_response(self, event: dict[str, Any], now_seconds: float) -> dict[str, Any]:
        """An event of the Responses API. Returns the part that holds the model, the id and the usage."""
        kind = event.get("type") or event.get("object") or ""
        if kind.endswith(".delta") and event.get("delta"):
            self._token(0, now_seconds)
        self._done |= kind in ("response", "response.completed", "response.incomplete")
        self._failed |= kind in ("error", "response.failed")
        response = event.get("response")
        return response if isinstance(response, dict) else event

    def _read_usage(self, usage: object) -> None:
        if isinstance(usage, dict):
            call = self._call
            call.prompt_tokens = _count(usage, "prompt_tokens", "input_tokens")
            call.output_tokens = _count(usage, "completion_tokens", "output_tokens")
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
            call.cached_tokens = _count(details, "cached_tokens")

    def _token(self, choice: int, now_seconds: float) -> None:
        if not self._events.streamed:
            return
        self.chunks += 1
        if self.last_token_seconds is None:
            self._call.ttft_seconds = now_seconds - self._sent_seconds
        latest = self._latest_seconds.get(choice)
        if latest is not None and self.chunks <= MOST_GAPS:
            self._gaps_seconds.append(now_seconds - latest)
        self._latest_seconds[choice] = self.last_token_seconds = now_seconds

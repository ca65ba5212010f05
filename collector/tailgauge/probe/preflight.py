"""A few requests before any load: is the endpoint there, what does it take, and how long is a word?"""

import asyncio
import json
import os
import re
import socket
import ssl
from dataclasses import dataclass, field

from tailgauge.model.certificates import error_label
from tailgauge.model.names import clean_name
from tailgauge.probe.caller import TIMEOUT, Attempt, Caller
from tailgauge.probe.endpoint import Dialect
from tailgauge.probe.prompts import Prompts
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.streams import STREAM_ERROR, UNREADABLE

_FEW_WORDS, _MORE_WORDS = 16, 144
_FEW_TOKENS = 4
_BUSY_PAUSES_SECONDS = (0.5, 1, 2)
_LEAST_KEPT_RATIO = 0.85  # Of a prompt. With less, the server has cut it.
_MODELS_SHOWN = 8
_DISLIKED = (400, 422)
# A server's own words only choose among ours.
_TOO_LONG = re.compile(rb"context|too long|too large|max\w*[ _](model[ _]|seq[ _])?(len|tokens)|exceed", re.I)


@dataclass
class Target:
    """An endpoint that has answered, and how to ask it."""

    caller: Caller
    model: str
    dialect: Dialect = field(default_factory=Dialect)
    prompts: Prompts = field(default_factory=Prompts)
    e2e_seconds: float = 0  # Of the longest request, alone.
    kernel_timestamps: bool = False
    notes: list[str] = field(default_factory=list)

    async def ask(self, prompt_tokens: int, output_tokens: int, attempt: Attempt) -> Call:
        return await self.ask_words(self.prompts.words_for(prompt_tokens), output_tokens, attempt)

    async def ask_words(self, words: int, output_tokens: int, attempt: Attempt) -> Call:
        body = self.caller.endpoint.body(self.dialect, self.model, self.prompts.text(words), output_tokens)
        return await self.caller.ask(body, attempt)


async def prepare(caller: Caller, model: str | None, prompt_tokens: int, output_tokens: int) -> Target:
    """The lengths are those of the largest request to come."""
    served = await _models(caller)
    target = Target(caller, model or _only_model(caller, served))
    is_listed = not served or bool({target.model, f"{target.model}:latest"} & set(served))
    for target.dialect in caller.endpoint.dialects:
        attempt, call = await _try(target, _FEW_WORDS, _FEW_TOKENS)
        if call.http_status not in _DISLIKED:
            break
    if call.http_status in (404, *_DISLIKED) and not is_listed:
        raise TailgaugeError(
            f"{caller.endpoint.shown} has no model {clean_name(target.model)!r}; it has {_listed(served)}"
        )
    _check(caller, attempt, call)
    if not is_listed:
        target.notes.append(f"The server does not list this model, yet answers. It lists {_listed(served)}.")
    counts_tokens = await _calibrate(target, prompt_tokens)
    await _try_largest(target, prompt_tokens, output_tokens, counts_tokens)
    return target


async def _models(caller: Caller) -> list[str]:
    attempt = Attempt(keeps_body=True)
    call = await caller.send(caller.endpoint.get_models(), attempt)
    if call.http_status in (None, 401):  # A key may be barred from the list alone, with a 403.
        _check(caller, attempt, call)
    try:
        document = json.loads(attempt.reply.body if attempt.reply else b"")
        entries = document if isinstance(document, list) else document.get("data") or document["models"]
        return [name for entry in entries if isinstance(name := entry.get("id") or entry["name"], str)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []


def _only_model(caller: Caller, served: list[str]) -> str:
    if len(served) == 1:
        return served[0]
    if served:
        raise TailgaugeError(f"choose a model with --model; {caller.endpoint.shown} has {_listed(served)}")
    raise TailgaugeError(
        f"{caller.endpoint.shown} lists no models; check the URL and --api, or name one with --model"
    )


async def _calibrate(target: Target, prompt_tokens: int) -> bool:
    counts = []
    for words in (_FEW_WORDS, _MORE_WORDS if prompt_tokens > _MORE_WORDS else 2 * _FEW_WORDS):
        attempt, call = await _try(target, words, _FEW_TOKENS)
        _check(target.caller, attempt, call)
        counts.append((words, call.prompt_tokens or 0))
    (few, fewer_tokens), (more, more_tokens) = counts
    if 0 < fewer_tokens < more_tokens:
        target.prompts.tokens_per_word = (more_tokens - fewer_tokens) / (more - few)
        target.prompts.fixed_tokens = fewer_tokens - few * target.prompts.tokens_per_word
        return True
    target.notes.append("The server counts no prompt tokens, so each word is taken for one.")
    return False


async def _try_largest(target: Target, prompt_tokens: int, output_tokens: int, counts_tokens: bool) -> None:
    prompts, words = target.prompts, target.prompts.words_for(prompt_tokens)
    attempt, call = await _try(target, words, output_tokens)
    mend = "lower --prompt-tokens or --output-tokens, or raise the server's context length"
    blames_length = attempt.reply and _TOO_LONG.search(attempt.reply.body[-4096:])
    if call.http_status in (413, *_DISLIKED) or (call.error in ("500", STREAM_ERROR) and blames_length):
        raise TailgaugeError(
            f"the server takes short requests, but not a prompt of {prompt_tokens:,} tokens with a reply of"
            f" {output_tokens:,} ({error_label(call.error or '')}); {mend}"
        )
    _check(target.caller, attempt, call)
    if call.output_tokens and call.ttft_seconds is None:
        raise TailgaugeError(f"{target.caller.endpoint.shown} streams no text, so no token can be timed")
    if call.prompt_tokens and counts_tokens:
        if call.prompt_tokens < _LEAST_KEPT_RATIO * prompts.tokens_of(words):
            raise TailgaugeError(
                f"the server cut a prompt of {prompt_tokens:,} tokens to {call.prompt_tokens:,}; {mend}"
            )
        if words > _MORE_WORDS:
            prompts.tokens_per_word = (call.prompt_tokens - prompts.fixed_tokens) / words
    target.e2e_seconds = call.e2e_seconds or 0
    target.kernel_timestamps = bool(attempt.reply and attempt.reply.by_kernel)


async def _try(target: Target, words: int, output_tokens: int) -> tuple[Attempt, Call]:
    for pause_seconds in (0, *_BUSY_PAUSES_SECONDS):
        await asyncio.sleep(pause_seconds)
        call = await target.ask_words(words, output_tokens, attempt := Attempt(keeps_body=True))
        if call.http_status not in (429, 503):
            break
    return attempt, call


def _check(caller: Caller, attempt: Attempt, call: Call) -> None:
    url, variable, status = caller.endpoint.shown, caller.endpoint.key_variable, call.http_status
    if not call.error:
        return
    if attempt.failure and not attempt.reply:
        problem = f"cannot reach {url}: {_reason(attempt.failure)}"
    elif call.error == TIMEOUT:
        problem = f"{url} did not finish one request within {caller.timeout_seconds:g} s; raise --timeout"
    elif status in (401, 403) and caller.endpoint.key:
        problem = f"{url} refused the key in {variable} (HTTP {status})"
    elif status in (401, 403):
        problem = f"{url} wants a key (HTTP {status}); put it in {variable}, or use --key-env"
    elif status in (404, 405) or 300 <= (status or 0) < 400 or call.error == UNREADABLE:
        seen = f"HTTP {status}" if status else "no HTTP"
        problem = f"{url} does not answer as a model does ({seen}); check the URL, --api and --model"
    else:
        hint = "; does it want https?" if status is None and caller.endpoint.url.scheme == "http" else ""
        problem = f"{url} failed a single request, before any load ({error_label(call.error)}){hint}"
    raise TailgaugeError(problem)


def _reason(failure: OSError) -> str:
    if isinstance(failure, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({failure.verify_message}); SSL_CERT_FILE can name its issuer"
    if isinstance(failure, ssl.SSLError):
        return "the TLS handshake failed; does it want plain http?"
    if isinstance(failure, socket.gaierror):
        return "no host has that name"
    return os.strerror(failure.errno).lower() if failure.errno else "connecting timed out"


def _listed(models: list[str]) -> str:
    more = f" and {len(models) - _MODELS_SHOWN:,} more" if len(models) > _MODELS_SHOWN else ""
    return ", ".join(map(clean_name, models[:_MODELS_SHOWN])) + more

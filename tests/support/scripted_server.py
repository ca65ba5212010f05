"""An OpenAI-compatible and Ollama server whose every delay is known.

    with ScriptedServer(Script(ttft_seconds=0.05, gap_seconds=0.01)) as server:
        ...  # server.url, server.requests, server.script

`python -m tests.support.scripted_server --gap-seconds 0.01` runs it alone and prints its URL. Each field of
`Script` is a flag. A prompt has one token for each word.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import gc
import json
import select
import selectors
import threading
import time
import zlib
from dataclasses import dataclass, field

import httptools

OLLAMA_PATHS = ("/api/chat", "/api/generate")
OPENAI_PATHS = ("/v1/chat/completions", "/v1/completions")


@dataclass
class Script:
    ttft_seconds: float = 0.02
    gap_seconds: float = 0.005  # Between chunks.
    tokens: int = 16  # Where the request sets no limit.
    most_tokens: int = 0  # Stop here even if more are asked for. 0 is never, here and below.
    tokens_per_chunk: int = 1
    stall_every: int = 0  # Every so many gaps, one is longer by `stall_seconds`.
    stall_seconds: float = 0.0
    gap_seconds_per_stream: float = 0.0  # Added to a gap for each other open stream.
    ttft_seconds_per_prompt_token: float = 0.0
    most_streams: int = 0  # Any more get a 429.
    die_after_chunks: int = 0
    key: str = ""
    model: str = "scripted"
    base_path: str = ""
    usage: bool = True  # In OpenAI streams, only if the request asks for it too.
    gzip: bool = False
    record: bool = True


@dataclass
class Request:
    method: str
    target: str
    headers: dict  # By names in lower case.
    body: bytes
    connection: int
    received_seconds: float  # All times are `time.monotonic()`.
    status: int = 0
    reply: bytearray = field(default_factory=bytearray)
    chunk_seconds: list = field(default_factory=list)  # When each chunk with content really left.
    disconnected_seconds: float | None = None  # If the client left before the end.

    @property
    def json(self):
        return json.loads(self.body)


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self.server, self.loop = server, asyncio.get_running_loop()
        self.parser = httptools.HttpRequestParser(self)
        self.timer = None

    def connection_made(self, transport):
        self.transport = transport
        self.server.connections += 1
        self.number = self.server.connections
        self.server.transports.add(transport)

    def connection_lost(self, error):
        self.server.transports.discard(self.transport)
        if self.timer:
            self.request.disconnected_seconds = time.monotonic()
            self.server.disconnects += 1
            self.end_stream()

    def data_received(self, data):
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.transport.close()

    def on_message_begin(self):
        self.target, self.headers, self.body = b"", {}, []

    def on_url(self, part):
        self.target += part

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode("latin-1")

    def on_headers_complete(self):
        if self.headers.get("expect") == "100-continue":
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part):
        self.body.append(part)

    def on_message_complete(self):
        script = self.script = self.server.script
        method, target, body = self.parser.get_method().decode(), self.target.decode(), b"".join(self.body)
        self.request = Request(method, target, self.headers, body, self.number, time.monotonic())
        self.keep_alive = self.parser.should_keep_alive()
        if script.record:
            self.server.requests.append(self.request)
        path = target.partition("?")[0]
        self.path = path.removeprefix(script.base_path) if path.startswith(script.base_path) else ""
        if script.key and self.headers.get("authorization") != f"Bearer {script.key}":
            self.refuse(401, "Incorrect API key")
        elif self.path == "/v1/models":
            self.answer(200, {"object": "list", "data": [{"id": script.model, "object": "model"}]})
        elif self.path == "/api/tags":
            self.answer(200, {"models": [{"name": script.model, "model": script.model}]})
        elif method != "POST" or self.path not in OLLAMA_PATHS + OPENAI_PATHS:
            self.refuse(404, "Not found")
        elif script.most_streams and self.server.streams >= script.most_streams:
            self.refuse(429, "Too many requests")
        else:
            try:
                self.begin(self.request.json)
            except (ValueError, AttributeError, TypeError):
                self.refuse(400, "Bad request")

    def refuse(self, status, message):
        self.answer(status, {"error": {"message": message, "code": status}})

    def answer(self, status, content):
        body = json.dumps(content).encode()
        head = self.head(status, "application/json", f"Content-Length: {len(body)}")
        self.request.reply += body
        self.transport.write(head if self.request.method == "HEAD" else head + body)
        if not self.keep_alive:
            self.transport.close()

    def head(self, status, content_type, *more):
        self.request.status = status
        lines = [f"HTTP/1.1 {status} Scripted", f"Content-Type: {content_type}", *more, "", ""]
        return "\r\n".join(lines).encode()

    def begin(self, asked):
        script, self.ollama = self.script, self.path in OLLAMA_PATHS
        if asked.get("model", script.model) != script.model:
            self.refuse(404, "No such model")
            return
        prompt = asked.get("prompt") or " ".join(turn["content"] for turn in asked.get("messages", ()))
        self.prompt_tokens = len(prompt.split() if isinstance(prompt, str) else prompt)
        limit = asked.get("max_tokens") or asked.get("max_completion_tokens")
        limit = limit or asked.get("options", {}).get("num_predict") or script.tokens
        self.tokens = self.left = min(limit, script.most_tokens or limit)
        self.streamed = asked.get("stream", self.ollama)
        self.with_usage = script.usage and asked.get("stream_options", {}).get("include_usage")
        self.server.begun += 1
        self.id, self.chunks = f"chatcmpl-scripted{self.server.begun}", 0
        self.full_chunk = self.content(script.tokens_per_chunk)
        self.packer = zlib.compressobj(wbits=31) if script.gzip else None
        if self.streamed:
            kind = "application/x-ndjson" if self.ollama else "text/event-stream; charset=utf-8"
            more = ["Content-Encoding: gzip"] if script.gzip else []
            self.transport.write(self.head(200, kind, "Transfer-Encoding: chunked", *more))
            if self.path == "/v1/chat/completions":
                self.send(self.event(choices=[{"index": 0, "delta": {"role": "assistant", "content": ""}}]))
        self.server.streams += 1
        self.server.peak_streams = max(self.server.peak_streams, self.server.streams)
        prefill_seconds = script.ttft_seconds + script.ttft_seconds_per_prompt_token * self.prompt_tokens
        self.due_seconds = self.request.received_seconds + prefill_seconds
        self.timer = self.loop.call_at(self.due_seconds, self.step)

    def fields(self, text, reason=None):
        if self.path == "/api/chat":
            return {"message": {"role": "assistant", "content": text}, "done": bool(reason)}
        if self.path == "/api/generate":
            return {"response": text, "done": bool(reason)}
        key = "delta" if self.streamed else "message"
        part = {"text": text} if self.path == "/v1/completions" else {key: {"content": text}}
        return {"choices": [{"index": 0, **part, "logprobs": None, "finish_reason": reason}]}

    def event(self, **fields):
        if self.ollama:
            return json.dumps({"model": self.script.model, **fields}).encode() + b"\n"
        common = {"id": self.id, "object": "chat.completion.chunk", "created": 1, "model": self.script.model}
        return b"data: %b\n\n" % json.dumps(common | fields).encode()

    def content(self, tokens):
        return self.event(**self.fields(" word" * tokens))

    def send(self, data, last=False):
        if self.packer:
            data = self.packer.compress(data) + self.packer.flush(
                zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH
            )
        if self.script.record:
            self.request.reply += data
        self.transport.write(b"%x\r\n%b\r\n%b" % (len(data), data, b"0\r\n\r\n" if last else b""))

    def step(self):
        script = self.script
        if script.die_after_chunks and self.chunks == script.die_after_chunks:
            self.end_stream()
            self.transport.close()
            return
        tokens = min(self.left, script.tokens_per_chunk)
        if self.streamed:
            if script.record:
                self.request.chunk_seconds.append(time.monotonic())
            self.send(self.full_chunk if tokens == script.tokens_per_chunk else self.content(tokens))
        self.left -= tokens
        self.chunks += 1
        if self.left <= 0:
            self.finish()
            return
        self.due_seconds += script.gap_seconds + script.gap_seconds_per_stream * (self.server.streams - 1)
        if script.stall_every and self.chunks % script.stall_every == 0:
            self.due_seconds += script.stall_seconds
        self.timer = self.loop.call_at(self.due_seconds, self.step)

    def finish(self):
        self.end_stream()
        last = self.fields("" if self.streamed else " word" * self.tokens, "length")
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.tokens}
        if self.ollama and self.script.usage:
            last |= {"prompt_eval_count": self.prompt_tokens, "eval_count": self.tokens}
        if not self.streamed:
            counts = {"usage": usage} if self.script.usage and not self.ollama else {}
            self.answer(200, {"id": self.id, "model": self.script.model} | last | counts)
            return
        data = self.event(**last)
        if not self.ollama:
            data += (self.event(choices=[], usage=usage) if self.with_usage else b"") + b"data: [DONE]\n\n"
        self.send(data, last=True)
        if not self.keep_alive:
            self.transport.close()

    def end_stream(self):
        self.timer.cancel()
        self.timer = None
        self.server.streams -= 1


class _PunctualSelector(selectors.DefaultSelector):
    """epoll rounds a wait up to a whole millisecond, and select() does not."""

    def select(self, timeout=None):
        if timeout is None or timeout > 0:
            with contextlib.suppress(ValueError):  # A descriptor above 1023.
                select.select([self.fileno()], [], [], timeout)
                timeout = 0
        return super().select(timeout)


class ScriptedServer:
    """`script` may be replaced while it runs. `tls` is a server's `ssl.SSLContext`."""

    def __init__(self, script=None, port=0, tls=None):
        self.script = script or Script()
        self.requests, self.transports = [], set()
        self.streams = self.peak_streams = self.begun = self.connections = self.disconnects = 0
        self.port, self._tls = port, tls

    def __enter__(self):
        self._loop = asyncio.SelectorEventLoop(_PunctualSelector())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        opening = self._loop.create_server(
            lambda: _Connection(self), "127.0.0.1", self.port, backlog=2048, ssl=self._tls
        )
        self._listener = asyncio.run_coroutine_threadsafe(opening, self._loop).result()
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close(self):
        self._listener.close()
        for transport in list(self.transports):
            transport.abort()
        await asyncio.sleep(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    for setting in dataclasses.fields(Script):
        how = {"action": argparse.BooleanOptionalAction} if setting.type is bool else {"type": setting.type}
        parser.add_argument(f"--{setting.name.replace('_', '-')}", default=setting.default, **how)
    parser.set_defaults(record=False)  # Nobody could read it.
    settings = vars(parser.parse_args())
    port = settings.pop("port")
    gc.freeze()
    with ScriptedServer(Script(**settings), port) as server, contextlib.suppress(KeyboardInterrupt):
        print(server.url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()

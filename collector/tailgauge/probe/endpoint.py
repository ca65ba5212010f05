"""Where requests go, and their bytes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx

from tailgauge.model.certificates import Api
from tailgauge_agent.credentials import environment_states_encryption
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.urls import is_url, require_encryption

KEY_VARIABLE = "TAILGAUGE_API_KEY"

# In this order, as the first ends like the second.
_PATHS = {
    Api.CHAT: "/chat/completions",
    Api.COMPLETIONS: "/completions",
    Api.OLLAMA: "/api/chat",
    Api.OLLAMA_GENERATE: "/api/generate",
}
_OLLAMA_APIS = (Api.OLLAMA, Api.OLLAMA_GENERATE)


class Dialect(NamedTuple):
    """Which of the fields that are not everywhere a server takes."""

    ignore_eos: bool = False
    usage: bool = True
    limit_key: str = "max_tokens"


@dataclass(frozen=True)
class Endpoint:
    url: httpx.URL = field(repr=False)  # Its query may hold a key.
    api: Api
    key: str | None = field(default=None, repr=False)
    key_variable: str = KEY_VARIABLE

    @property
    def shown(self) -> str:
        return str(self.url.copy_with(query=None, fragment=None))

    @property
    def dialects(self) -> list[Dialect]:
        """The most useful first."""
        if self.api in _OLLAMA_APIS:
            return [Dialect()]
        newer = [Dialect(limit_key="max_completion_tokens")] if self.api is Api.CHAT else []
        return [Dialect(ignore_eos=True), Dialect(), *newer, Dialect(usage=False)]

    def body(self, dialect: Dialect, model: str, prompt: str, output_tokens: int) -> bytes:
        asked: dict[str, Any] = {"model": model, "stream": True}
        if self.api in (Api.CHAT, Api.OLLAMA):
            asked["messages"] = [{"role": "user", "content": prompt}]
        else:
            asked["prompt"] = prompt
        if self.api in _OLLAMA_APIS:
            asked["options"] = {"num_predict": output_tokens}
        else:
            asked[dialect.limit_key] = output_tokens
            if dialect.usage:
                asked["stream_options"] = {"include_usage": True}
            if dialect.ignore_eos:
                asked["ignore_eos"] = True
        return json.dumps(asked).encode()

    def post(self, body: bytes, trace_id: bytes, span_id: bytes) -> bytes:
        more = {
            "Content-Type": "application/json",
            "Content-Length": str(len(body)),
            "traceparent": f"00-{trace_id.hex()}-{span_id.hex()}-01",
        }
        return self._head("POST", self.url, more) + body

    def get_models(self) -> bytes:
        path = "/api/tags" if self.api in _OLLAMA_APIS else "/models"
        base = self.url.path.removesuffix(_PATHS[self.api])
        return self._head("GET", self.url.copy_with(path=base + path), {})

    def _head(self, method: str, url: httpx.URL, more: Mapping[str, str]) -> bytes:
        # A compressor on the way would hold tokens back.
        headers = {"Host": url.netloc.decode(), "User-Agent": "tailgauge", "Accept-Encoding": "identity"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        lines = (f"{name}: {value}\r\n" for name, value in {**headers, **more}.items())
        return f"{method} {url.raw_path.decode()} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def endpoint_of(text: str, api: Api | None, key_variable: str | None, environ: Mapping[str, str]) -> Endpoint:
    """`text` is a server's address, an API's base or a whole route. No error repeats it or the key."""
    if not is_url(text, ("http", "https")):
        raise TailgaugeError("that is not an endpoint's URL; give one such as http://127.0.0.1:8000")
    url = httpx.URL(text.strip())
    if url.userinfo:
        raise TailgaugeError(f"take the password out of the URL, and put the key in {KEY_VARIABLE}")
    path = url.path.rstrip("/")
    named = next((one for one, end in _PATHS.items() if path.endswith(end)), None)
    if named and api and named is not api:
        raise TailgaugeError(f"the URL's path is that of --api {named}, and not of {api}")
    api = api or named or (Api.OLLAMA if path == "/api" else Api.CHAT)
    if not named:
        base = path.removesuffix("/v1").removesuffix("/api") if api in _OLLAMA_APIS else path or "/v1"
        path = base + _PATHS[api]

    key = environ.get(key_variable or KEY_VARIABLE, "").strip()
    if key_variable and not key:
        raise TailgaugeError("the variable that --key-env names is not set; give its name, not the key")
    key_variable = key_variable or KEY_VARIABLE
    if not (key.isascii() and key.isprintable()):
        raise TailgaugeError(f"the key in {key_variable} holds characters that a header cannot")
    if key:
        require_encryption(text, environment_states_encryption())
    return Endpoint(url.copy_with(path=path), api, key or None, key_variable)

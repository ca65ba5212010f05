"""Reads chosen series from a Prometheus endpoint."""

import http.client
import re
from base64 import b64encode
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from prometheus_client.parser import text_string_to_metric_families

_TIMEOUT_SECONDS = 2
_MAX_BYTES = 16 * 2**20
_MAX_LABEL_SETS = 10_000


class ScrapeError(Exception):
    pass


class NoAnswerError(ScrapeError):
    pass


class Sample(NamedTuple):
    name: str
    labels: dict[str, str]
    key: bytes  # Name and labels as written, which tell a series from all others.
    value: float


class Scraper:
    def __init__(self, url: str, names: Iterable[str]) -> None:
        parts = urlsplit(url)
        self.url = parts._replace(
            netloc=parts.netloc.rpartition("@")[2], query=""
        ).geturl()  # Without secrets.
        login = b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        self._headers = {"Authorization": f"Basic {login}"} if parts.username else {}
        # The standard client, as httpx takes three times the CPU for each of these small requests.
        connection = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = connection(parts.hostname or "", parts.port, timeout=_TIMEOUT_SECONDS)
        target = (parts.path or "/metrics") + (f"?{parts.query}" if parts.query else "")
        self._target = quote(target, safe="/?&=%[]")
        self._filter = Filter(names)

    def scrape(self) -> list[Sample]:
        status, body = self.get(self._target)
        if status in (307, 308) and not self._target.endswith("/"):
            self._target += "/"  # Starlette's mounts do this. No other redirect is followed.
            return self.scrape()
        if status != 200:
            raise ScrapeError(f"{self.url} answers HTTP {status}")
        return self._filter.samples(body)

    def get(self, target: str) -> tuple[int, bytes]:
        """The status and body of a page on the same server."""
        reused = self._connection.sock is not None
        try:
            self._connection.request("GET", target, headers=self._headers)
            response = self._connection.getresponse()
            body = response.read(_MAX_BYTES)
            if not response.isclosed():
                self.close()
        except (OSError, http.client.HTTPException) as error:
            self.close()
            if reused and isinstance(error, ConnectionError):  # It dropped an idle connection.
                return self.get(target)
            raise NoAnswerError(
                f"{self.url} does not answer ({getattr(error, 'strerror', None) or error})"
            ) from None
        return response.status, body

    def close(self) -> None:
        self._connection.close()


class Filter:
    """A whole page takes 8 ms to parse, so only wanted lines are, and each one's labels only once."""

    def __init__(self, names: Iterable[str]) -> None:
        choices = "|".join(map(re.escape, sorted(names))).encode()
        self._line = re.compile(rb"\n((%b)(?:\{[^\n]*\})?)[ \t]+(\S+)" % choices)
        self._labels: dict[bytes, dict[str, str]] = {}

    def samples(self, page: bytes) -> list[Sample]:
        if len(self._labels) > _MAX_LABEL_SETS:
            self._labels.clear()
        samples = []
        for key, name, text in self._line.findall(b"\n" + page):
            try:
                if key not in self._labels:
                    [family] = text_string_to_metric_families(key.decode(errors="replace") + " 0\n")
                    self._labels[key] = family.samples[0].labels
                samples.append(Sample(name.decode(), self._labels[key], key, float(text)))
            except (ValueError, IndexError):
                continue  # One malformed line costs only itself.
        return samples

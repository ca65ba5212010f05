"""Scrapes selected series from a Prometheus metrics page, such as an engine's or dcgm-exporter's.

The agent scrapes each engine once a second, and must use very little CPU. So this is the one place that uses
the standard library's `http.client` instead of httpx2, which takes nearly three times the CPU per request.
"""

import http.client
import re
from base64 import b64encode
from collections.abc import Iterable
from urllib.parse import quote, unquote, urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tailgauge_agent.shared.engines.series import ScrapedSample

_TIMEOUT_SECONDS = 2
_MAX_PAGE_BYTES = 16 * 2**20  # The rest of a longer page is ignored.
_MAX_CACHED_LABEL_SETS = 10_000


class ScrapeError(Exception):
    """A metrics page could not be read. The message is shown by `doctor`."""


class NoResponseError(ScrapeError):
    """The server could not be reached, or did not respond in time."""


class PrometheusScraper:
    """Scrapes the series with the given `names` from one URL, over a connection that it keeps open."""

    def __init__(self, url: str, names: Iterable[str]) -> None:
        parts = urlsplit(url)
        host_and_port = parts.netloc.rpartition("@")[2]
        # For messages, so without the password and the query, which may be secret.
        self.url = parts._replace(netloc=host_and_port, query="").geturl()

        self._headers = {}
        if parts.username:
            user_and_password = unquote(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {b64encode(user_and_password.encode()).decode()}"
        connection_class = (
            http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        )
        self._connection = connection_class(parts.hostname or "", parts.port, timeout=_TIMEOUT_SECONDS)
        target = parts.path or "/metrics"
        if parts.query:
            target += f"?{parts.query}"
        self._target = quote(target, safe="/?&=%[]")
        self._parser = MetricsPageParser(names)

    def scrape(self) -> list[ScrapedSample]:
        """Fetch the page and return the selected series, or raise `ScrapeError`."""
        status, body = self.get(self._target)
        if status in (307, 308) and not self._target.endswith("/"):
            # A Starlette mount redirects /metrics to /metrics/. No other redirect is followed.
            self._target += "/"
            return self.scrape()
        if status != 200:
            raise ScrapeError(f"{self.url} answers HTTP {status}")
        return self._parser.parse(body)

    def get(self, target: str) -> tuple[int, bytes]:
        """Fetch any path on the same server, and return the status and the body."""
        is_reused = self._connection.sock is not None
        try:
            self._connection.request("GET", target, headers=self._headers)
            response = self._connection.getresponse()
            body = response.read(_MAX_PAGE_BYTES)
            if not response.isclosed():
                self.close()  # Part of the body is unread, so the connection cannot be reused.
        except (OSError, http.client.HTTPException) as error:
            self.close()
            if is_reused and isinstance(error, ConnectionError):
                return self.get(target)  # The server had closed the idle connection, so try a new one.
            reason = getattr(error, "strerror", None) or error
            raise NoResponseError(f"{self.url} does not answer ({reason})") from None
        return response.status, body

    def close(self) -> None:
        self._connection.close()


class MetricsPageParser:
    """Extracts the series with the given `names` from pages in Prometheus's text format.

    Parsing a whole page with prometheus_client takes about 8 ms. So a regex picks out the wanted lines, and
    that library parses each distinct set of labels only once.
    """

    def __init__(self, names: Iterable[str]) -> None:
        alternatives = "|".join(map(re.escape, sorted(names))).encode()
        # The groups are the name with its labels, the name alone, and the value.
        self._line_pattern = re.compile(rb"\n((%b)(?:\{[^\n]*\})?)[ \t]+(\S+)" % alternatives)
        self._labels_by_key: dict[bytes, dict[str, str]] = {}

    def parse(self, page: bytes) -> list[ScrapedSample]:
        """Return the wanted samples on the page. A malformed line is skipped."""
        if len(self._labels_by_key) > _MAX_CACHED_LABEL_SETS:
            self._labels_by_key.clear()
        samples = []
        for key, name, value_text in self._line_pattern.findall(b"\n" + page):
            try:
                if key not in self._labels_by_key:
                    self._labels_by_key[key] = _parse_labels(key)
                samples.append(ScrapedSample(name.decode(), self._labels_by_key[key], key, float(value_text)))
            except (ValueError, IndexError):
                continue
        return samples


def _parse_labels(key: bytes) -> dict[str, str]:
    [family] = text_string_to_metric_families(key.decode(errors="replace") + " 0\n")
    return family.samples[0].labels

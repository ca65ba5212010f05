"""Warns of requests without the header that names their tenant, as they count for no tenant's objective."""

import difflib
import logging
import math
import time
from collections.abc import Iterable

from tailgauge_agent.taps.proxy.settings import may_name_tenant

log = logging.getLogger(__name__)

_WARNING_INTERVAL_SECONDS = 60
_MAX_HEADER_NAMES = 200
_MAX_NAME_CHARACTERS = 64
_MIN_SIMILARITY = 0.7


class TenantCheck:
    def __init__(self, header: str) -> None:
        self._header = header
        self._requests = self._without_tenant = self._without_tenant_when_warned = 0
        self._header_names: set[bytes] = set()  # Of the requests without a tenant since the last warning.
        self._warned_seconds = -math.inf

    def note(self, has_tenant: bool, header_names: Iterable[bytes]) -> None:
        """Counts a request. The first without a tenant is logged at once, and later ones each minute."""
        self._requests += 1
        if not has_tenant:
            self._without_tenant += 1
            for name in header_names:
                if len(self._header_names) < _MAX_HEADER_NAMES and len(name) <= _MAX_NAME_CHARACTERS:
                    self._header_names.add(name)
        if time.monotonic() - self._warned_seconds >= _WARNING_INTERVAL_SECONDS:
            self.warn()

    def warn(self) -> None:
        """Logs the counts, if a request has lacked a tenant since the last warning."""
        if self._without_tenant == self._without_tenant_when_warned:
            return
        log.warning(
            "%d of %d requests so far had no tenant in the header %s, so they count for no tenant's"
            " objective. %s",
            self._without_tenant,
            self._requests,
            self._header,
            self._advice(),
        )
        self._warned_seconds, self._without_tenant_when_warned = time.monotonic(), self._without_tenant
        self._header_names.clear()

    def _advice(self) -> str:
        wanted = self._header.lower()
        names = sorted(filter(may_name_tenant, (name.decode("latin-1") for name in self._header_names)))
        if wanted in names:
            return "They had the header, and it was blank or held no usable name."
        near_misses = difflib.get_close_matches(wanted, names, 1, _MIN_SIMILARITY)
        near_misses += [name for name in names if "tenant" in name]
        if near_misses:
            return f"They had the header {near_misses[0]}. Did you mean --tenant-header {near_misses[0]}?"
        return "Check --tenant-header against what your clients send."

"""What each route needs."""

from enum import Enum

from tailgauge.model.access import END_SESSION_PATH, START_SESSION_PATH, Grant, TokenRole
from tailgauge_agent.credentials import DeniedError


class Need(Enum):
    """A value finishes the sentence "this needs"."""

    NOTHING = "no token"
    ANY_TOKEN = "a token"
    INGEST = "the role ingest or admin"
    TENANT = "the role read or admin"
    READ = "the role read for the whole fleet, or admin"
    ADMIN = "the role admin"


# A route that is open to one tenant or to any token must itself narrow its reply to the caller.
_EXCEPTIONS = {
    ("GET", "/healthz"): Need.NOTHING,
    ("GET", "/readyz"): Need.NOTHING,
    ("GET", "/api/v1/whoami"): Need.ANY_TOKEN,
    ("GET", "/api/internal/catalog"): Need.ANY_TOKEN,
    ("POST", "/v1/traces"): Need.INGEST,
    ("POST", "/v1/samples"): Need.INGEST,
    ("POST", "/api/v1/holds"): Need.INGEST,
    ("GET", "/api/v1/objectives"): Need.TENANT,
    ("GET", "/api/v1/report"): Need.TENANT,
    ("GET", "/api/v1/reports"): Need.TENANT,
    ("GET", "/api/internal/report-choices"): Need.TENANT,
    ("POST", START_SESSION_PATH): Need.TENANT,
    ("POST", END_SESSION_PATH): Need.TENANT,
    ("GET", "/metrics"): Need.READ,
    ("GET", "/openapi.json"): Need.READ,
}


def classified(method: str, path: str) -> Need | None:
    method = "GET" if method == "HEAD" else method
    if need := _EXCEPTIONS.get((method, path)):
        return need
    if path.startswith(("/api/v1/", "/api/internal/")):
        return Need.READ if method == "GET" else Need.ADMIN
    return None


def need_of(method: str, path: str) -> Need:
    return classified(method, path) or Need.ADMIN


def meets(grant: Grant, need: Need) -> bool:
    if grant.role is TokenRole.ADMIN or need in (Need.NOTHING, Need.ANY_TOKEN):
        return True
    if grant.role is TokenRole.INGEST:
        return need is Need.INGEST
    return need is Need.TENANT or (need is Need.READ and grant.tenant is None)


def demand(grant: Grant, need: Need) -> None:
    if not meets(grant, need):
        raise DeniedError(f"this needs {need.value}, and yours is {grant.label}")

"""Links that open the dashboard at the moment in question."""

from dataclasses import dataclass
from urllib.parse import urlencode

from tailgauge.model.incidents import Incident
from tailgauge.model.times import MINUTE_US, SECOND_US, Range, floor_to, rfc3339, to_datetime

MARGIN_US = 5 * MINUTE_US


@dataclass(frozen=True)
class Links:
    dashboard_url: str | None
    trace_url: str | None = None

    def moment(
        self, deployment: str | None, start_us: int, end_us: int | None = None, replica: str | None = None
    ) -> str | None:
        path = "deployment" if deployment else ""
        return self.page(path, name=deployment, replica=replica, **_around(start_us, end_us))

    def incident(self, incident: Incident, start_us: int, end_us: int | None) -> str | None:
        """With its place and time, which still lead there if a later analysis replaces its id."""
        place = {"name": incident.deployment, "replica": incident.replica}
        return self.page("incident", id=str(incident.id), **place, **_around(start_us, end_us))

    def trace(self, trace_id: str, span: Range) -> str | None:
        """In the user's own trace viewer."""
        start_us, end_us = span.widened(MARGIN_US)
        url = self.trace_url
        for name, value in {
            "trace_id": trace_id,
            "from_ms": start_us // 1000,
            "to_ms": end_us // 1000,
        }.items():
            url = url and url.replace(f"{{{name}}}", str(value))
        return url

    def page(self, path: str, **parameters: str | None) -> str | None:
        query = urlencode({key: value for key, value in parameters.items() if value})
        return self.dashboard_url and f"{self.dashboard_url.rstrip('/')}/{path}{'?' * bool(query)}{query}"


def _around(start_us: int, end_us: int | None) -> dict[str, str]:
    times = {"from": start_us - MARGIN_US} | ({"to": end_us + MARGIN_US} if end_us else {})
    return {key: rfc3339(to_datetime(floor_to(at_us, SECOND_US))) for key, at_us in times.items()}

"""Links that open the dashboard at the moment in question."""

from dataclasses import dataclass
from urllib.parse import urlencode

from tailgauge.model.times import MINUTE_US, SECOND_US, floor_to, rfc3339, to_datetime

_MARGIN_US = 5 * MINUTE_US


@dataclass(frozen=True)
class Links:
    dashboard_url: str | None

    def moment(
        self, deployment: str | None, start_us: int, end_us: int | None = None, replica: str | None = None
    ) -> str | None:
        times = {"from": start_us - _MARGIN_US} | ({"to": end_us + _MARGIN_US} if end_us else {})
        written = {key: rfc3339(to_datetime(floor_to(at_us, SECOND_US))) for key, at_us in times.items()}
        return self.page("deployment" if deployment else "", name=deployment, replica=replica, **written)

    def page(self, path: str, **parameters: str | None) -> str | None:
        query = urlencode({key: value for key, value in parameters.items() if value})
        return self.dashboard_url and f"{self.dashboard_url.rstrip('/')}/{path}{'?' * bool(query)}{query}"

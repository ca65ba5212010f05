"""A collector, as the command line and the dashboard reach it."""

import copy
import gzip
import json
import re
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from tailgauge.model.access import ACT_AS_HEADER, SESSION_HEADER, Grant, Holder
from tailgauge.model.alerts import Alerts, Deliveries, NewSilence, Silence, SilencePreview, Trial
from tailgauge.model.baselines import BaselineChange, Baselines
from tailgauge.model.comparisons import Comparisons, Evidence
from tailgauge.model.explanations import Explanations
from tailgauge.model.notes import NewNote, Note
from tailgauge.model.runs import RUN_MEDIA_TYPE, Run, RunEntry, Runs
from tailgauge.model.sla_report import Format, IssuedReport, IssuedReports, Reissue, ReportChoices
from tailgauge.model.standings import Standings, Verdict
from tailgauge.model.summary import Catalog, SamplesReply, Summary
from tailgauge.model.times import rfc3339
from tailgauge_agent.credentials import Credentials
from tailgauge_agent.errors import BadPayloadError, TailgaugeError, UnavailableError
from tailgauge_agent.otlp.messages import Export, ExportReply
from tailgauge_agent.otlp.over_http import JSON, PROTOBUF
from tailgauge_agent.urls import collector_session, denial, reason_in, shown_url, unreachable

DEFAULT_URL = "http://127.0.0.1:4318"
URL_VARIABLE = "TAILGAUGE_URL"

_TIMEOUT_SECONDS = 60
_RETRY_PAUSES_SECONDS = (1, 2, 4)

Reply = TypeVar("Reply", bound=BaseModel)


class ReportFile(NamedTuple):
    name: str
    content: bytes
    verdict: Verdict
    revision: int | None


class Client:
    def __init__(self, url: str, credentials: Credentials | None = None) -> None:
        """By default the token and the CA are the environment's."""
        self._session = collector_session(url, _TIMEOUT_SECONDS, credentials)
        self._identity: dict[str, str] = {}
        self.url = shown_url(self._session)

    def close(self) -> None:
        self._session.close()

    def with_token(self, token: str) -> "Client":
        return self._as({"Authorization": f"Bearer {token}"})

    def acting_as(self, grant: Grant) -> "Client":
        return self._as({ACT_AS_HEADER: grant.header})

    def in_session(self, session_id: str) -> "Client":
        """Return a client whose requests the collector refuses once that dashboard session has ended."""
        return self._as(self._identity | {SESSION_HEADER: session_id})

    def whoami(self) -> Holder:
        return self.get(Holder, "/api/v1/whoami", {})

    def summary(self, start: datetime, end: datetime, deployment: str | None = None) -> Summary:
        only = {} if deployment is None else {"deployment": deployment}
        return self.get(Summary, "/api/v1/summary", only | _between(start, end))

    def page(self, shape: type[Reply], name: str, parameters: Mapping[str, str | None]) -> Reply:
        given = {key: value for key, value in parameters.items() if value}
        return self.get(shape, f"/api/internal/pages/{name}", given)

    def add_note(self, note: NewNote) -> Note:
        return self.ask(Note, "/api/internal/notes", note)

    def runs(self) -> Runs:
        return self.get(Runs, "/api/internal/runs", {})

    def run(self, run_id: int) -> Run:
        return self.get(Run, f"/api/internal/runs/{run_id}", {})

    def store_run(self, name: str, content: bytes) -> RunEntry:
        options = {"params": {"name": name}, "headers": {"Content-Type": RUN_MEDIA_TYPE}, "content": content}
        return self._parse(RunEntry, self._checked(self._request("POST", "/api/internal/runs", **options)))

    def delete_run(self, run_id: int) -> RunEntry:
        return self._parse(RunEntry, self._checked(self._request("DELETE", f"/api/internal/runs/{run_id}")))

    def certificate(self, run_id: int) -> bytes:
        return self._checked(self._request("GET", f"/api/internal/runs/{run_id}/certificate")).content

    def comparison(self, operands: dict[str, str]) -> Comparisons:
        return self.get(Comparisons, "/api/internal/comparison", operands)

    def side(self, deployment: str, period: str) -> Evidence:
        return self.get(Evidence, "/api/internal/side", {"deployment": deployment, "period": period})

    def explain(self, given: str) -> Explanations:
        return self.get(Explanations, "/api/v1/requests", {"id": given})

    def evidence(self, incident_id: int, pseudonyms: bool) -> bytes:
        path = f"/api/v1/incidents/{incident_id}/evidence"
        response = self._checked(self._request("GET", path, params={"pseudonyms": pseudonyms}))
        if response.headers.get("content-type") != "application/zip":
            raise self._not_a_collector(response)
        return response.content

    def baselines(self, deployment: str | None, replica: str | None) -> Baselines:
        chosen = {"deployment": deployment, "replica": replica}
        return self.get(
            Baselines, "/api/v1/baselines", {key: name for key, name in chosen.items() if name is not None}
        )

    def change_baselines(self, change: BaselineChange) -> Baselines:
        return self.ask(Baselines, "/api/v1/baselines", change)

    def objectives(self) -> Standings:
        return self.get(Standings, "/api/v1/objectives", {})

    def alerts(self) -> Alerts:
        return self.get(Alerts, "/api/v1/alerts", {})

    def deliveries(self, limit: int) -> Deliveries:
        return self.get(Deliveries, "/api/v1/deliveries", {"limit": str(limit)})

    def trial(self, trial: Trial) -> Deliveries:
        return self.ask(Deliveries, "/api/v1/alerts/test", trial)

    def silence(self, silence: NewSilence) -> Silence:
        return self.ask(Silence, "/api/v1/silences", silence)

    def preview_silence(self, match: dict[str, str], allow_unknown: bool = False) -> SilencePreview:
        parameters = match | {"allow_unknown": str(allow_unknown).lower()}
        return self.get(SilencePreview, "/api/v1/silences/preview", parameters)

    def unsilence(self, silence_id: int) -> Silence:
        return self._parse(Silence, self._checked(self._request("DELETE", f"/api/v1/silences/{silence_id}")))

    def report(self, wanted: dict[str, str], kind: Format) -> ReportFile:
        response = self._checked(self._request("GET", "/api/v1/report", params=wanted | {"format": kind}))
        headers = response.headers
        name = re.search(r'filename="(\w[\w.-]*)"', headers.get("content-disposition", ""))
        if not name or headers.get("tailgauge-verdict") not in list(Verdict):
            raise self._not_a_collector(response)
        revision = headers.get("tailgauge-revision", "")
        number = int(revision) if revision.isdecimal() else None
        return ReportFile(name[1], response.content, Verdict(headers["tailgauge-verdict"]), number)

    def reissue(self, wanted: Reissue) -> IssuedReport:
        return self.ask(IssuedReport, "/api/v1/reports", wanted)

    def issued_reports(self) -> IssuedReports:
        return self.get(IssuedReports, "/api/v1/reports", {})

    def report_choices(self) -> ReportChoices:
        return self.get(ReportChoices, "/api/internal/report-choices", {})

    def catalog(self) -> Catalog:
        return self.get(Catalog, "/api/internal/catalog", {})

    def wait_for_analysis(self, timeout_seconds: float) -> bool:
        """Whether all that was sent so far got analysed in time."""
        sent_at, deadline = self.catalog().now, time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            if self.catalog().analysed_until >= sent_at:
                return True
            time.sleep(0.25)
        return False

    def send_spans(self, export: Export) -> ExportReply:
        response = self._post("/v1/traces", export.SerializeToString(), PROTOBUF)
        if response.headers.get("content-type") != PROTOBUF:
            raise self._not_a_collector(response)
        return ExportReply.FromString(response.content)

    def send_samples(self, batch: dict[str, Any]) -> SamplesReply:
        return self._parse(SamplesReply, self._post("/v1/samples", json.dumps(batch).encode(), JSON))

    def get(self, shape: type[Reply], path: str, parameters: dict[str, str]) -> Reply:
        return self._parse(shape, self._checked(self._request("GET", path, params=parameters)))

    def ask(self, shape: type[Reply], path: str, body: BaseModel) -> Reply:
        return self._parse(
            shape, self._checked(self._request("POST", path, json=body.model_dump(mode="json")))
        )

    def _post(self, path: str, body: bytes, content_type: str) -> httpx.Response:
        options = {
            "content": gzip.compress(body, 1),
            "headers": {"Content-Type": content_type, "Content-Encoding": "gzip"},
        }
        for pause_seconds in _RETRY_PAUSES_SECONDS:
            if (response := self._request("POST", path, **options)).status_code != 503:
                return self._checked(response)
            time.sleep(pause_seconds)
        return self._checked(self._request("POST", path, **options))

    def _as(self, identity: dict[str, str]) -> "Client":
        """The copy shares our connections."""
        other = copy.copy(self)
        other._identity = identity
        return other

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        options["headers"] = options.get("headers", {}) | self._identity
        if "Authorization" in self._identity:
            options["auth"] = httpx.Auth()  # Ours must not replace it.
        try:
            return self._session.request(method, path, **options)
        except httpx.InvalidURL:
            raise BadPayloadError("what was asked for is too long") from None
        except httpx.HTTPError as error:
            raise unreachable(self._session, error, "; is `tailgauge up` running?") from None

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        if denied := denial(self._session, response):
            raise denied
        if (reason := reason_in(response)) is None:
            raise self._not_a_collector(response)
        if response.is_server_error:
            raise UnavailableError(f"the collector at {self.url} {reason}")
        raise BadPayloadError(reason)

    def _parse(self, shape: type[Reply], response: httpx.Response) -> Reply:
        try:
            return shape.model_validate_json(response.content)
        except ValidationError:
            raise self._not_a_collector(response) from None

    def _not_a_collector(self, response: httpx.Response) -> TailgaugeError:
        return TailgaugeError(
            f"{self.url} did not answer as a tailgauge collector does (HTTP {response.status_code})"
        )


def _between(start: datetime, end: datetime) -> dict[str, str]:
    return {"from": rfc3339(start), "to": rfc3339(end)}

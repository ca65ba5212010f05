"""The collector's HTTP routes."""

from typing import Annotated

from fastapi import Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.concurrency import run_in_threadpool

from tailgauge.model.baselines import BaselineChange, Baselines
from tailgauge.model.comparisons import Evidence
from tailgauge.model.explanations import Explanations
from tailgauge.model.health import Health
from tailgauge.model.incidents import Incident
from tailgauge.model.names import clean_name
from tailgauge.model.summary import Catalog, SamplesReply, Summary, Timeline
from tailgauge.model.times import PLAUSIBLE, Range, parse_rfc3339, to_unix_us
from tailgauge.service import lookups, queries
from tailgauge.service.compliance import Compliance
from tailgauge.service.evidence import evidence_bundle
from tailgauge.service.ingest import Ingest, now_us
from tailgauge.service.metrics import Metrics
from tailgauge.service.sla_routes import sla_routes
from tailgauge.service.worker import Worker
from tailgauge.store.database import Database
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.metrics import metrics_endpoint
from tailgauge_agent.otlp.bodies import decompress, parse_json, read_body
from tailgauge_agent.otlp.over_http import RETRY_HEADERS, http_status, traces_endpoint


def _time_range(
    start: Annotated[
        str | None, Query(alias="from", description="RFC 3339. Default: the first data.")
    ] = None,
    end: Annotated[
        str | None, Query(alias="to", description="RFC 3339, not included. Default: no limit.")
    ] = None,
) -> Range:
    start_us = to_unix_us(parse_rfc3339(start, "from")) if start else None
    end_us = to_unix_us(parse_rfc3339(end, "to")) if end else None
    if start_us is not None and end_us is not None and start_us > end_us:
        raise TailgaugeError("'from' is later than 'to'")

    def clipped(time_us: int | None, default_us: int) -> int:
        return default_us if time_us is None else min(max(time_us, PLAUSIBLE.start_us), PLAUSIBLE.end_us)

    return Range(clipped(start_us, PLAUSIBLE.start_us), clipped(end_us, PLAUSIBLE.end_us))


TimeRange = Annotated[Range, Depends(_time_range)]


def build_app(
    database: Database, ingest: Ingest, worker: Worker, metrics: Metrics, compliance: Compliance | None = None
) -> FastAPI:
    # The interactive pages load their scripts from other sites.
    app = FastAPI(title="tailgauge", docs_url=None, redoc_url=None)
    app.add_route("/v1/traces", traces_endpoint(ingest.delivery), methods=["POST"])
    app.add_route("/metrics", metrics_endpoint(metrics.registry))
    app.include_router(sla_routes(database, compliance or Compliance(database, ingest, worker, metrics)))

    @app.exception_handler(TailgaugeError)
    def refuse(request: Request, error: TailgaugeError) -> JSONResponse:
        status = http_status(error)
        return JSONResponse({"error": str(error)}, status, RETRY_HEADERS if status == 503 else None)

    @app.exception_handler(RequestValidationError)
    def name_the_mistake(request: Request, error: RequestValidationError) -> JSONResponse:
        problem = error.errors()[0]
        return JSONResponse({"error": f"'{clean_name(str(problem['loc'][-1]))}': {problem['msg']}"}, 400)

    @app.post("/v1/samples")
    async def samples(request: Request) -> SamplesReply:
        body, encoding = await read_body(request), request.headers.get("content-encoding", "")
        return await run_in_threadpool(lambda: ingest.samples(parse_json(decompress(body, encoding))))

    @app.get("/api/v1/summary")
    def summary(span: TimeRange, deployment: str | None = None) -> Summary:
        return queries.summary(database, span, deployment)

    @app.get("/api/v1/incidents/{incident_id}")
    def incident(incident_id: int) -> Incident:
        with database.snapshot() as connection:
            return queries.incident_by_id(connection, incident_id)[1].incident

    @app.get("/api/v1/incidents/{incident_id}/evidence", response_class=Response)
    def evidence(incident_id: int, pseudonyms: bool = True) -> Response:
        headers = {"Content-Disposition": f'attachment; filename="incident-{incident_id}.zip"'}
        return Response(
            evidence_bundle(database, incident_id, pseudonyms, now_us()), 200, headers, "application/zip"
        )

    @app.get("/api/v1/requests")
    def requests(
        given: Annotated[str, Query(alias="id", description="A trace id or a request id.")],
    ) -> Explanations:
        return lookups.explain_requests(database, given)

    @app.get("/api/v1/replicas/health")
    def health(deployment: str | None = None, replica: str | None = None) -> Health:
        return lookups.health(database, deployment, replica, now_us())

    @app.get("/api/v1/baselines")
    def baselines(deployment: str | None = None, replica: str | None = None) -> Baselines:
        return lookups.list_baselines(database, deployment, replica)

    # A JSON body, which another site's form cannot send.
    @app.post("/api/v1/baselines")
    def change_baselines(change: BaselineChange) -> Baselines:
        return lookups.change_baselines(database, change.action, change.deployment, change.replica, now_us())

    @app.get("/api/internal/catalog")
    def catalog() -> Catalog:
        return queries.catalog(database, worker.analysed_until_us)

    @app.get("/api/internal/timeline")
    def timeline(deployment: str, span: TimeRange) -> Timeline:
        return queries.timeline(database, deployment, span)

    @app.get("/api/internal/side")
    def side(deployment: str, period: str = "") -> Evidence:
        return queries.side(database, deployment, period, worker.clock_us())

    @app.get("/healthz")
    async def healthz() -> dict[str, str | float]:
        return {"status": "alive", "time_unix_ms": now_us() / 1000}  # Agents set their clocks against this.

    @app.get("/readyz")
    def readyz() -> dict[str, str]:
        database.ping()
        return {"status": "ready"}

    return app

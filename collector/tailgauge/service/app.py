"""The collector's HTTP routes."""

from collections.abc import Collection
from typing import Annotated

from fastapi import Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from tailgauge.model.access import Holder
from tailgauge.model.baselines import BaselineChange, Baselines
from tailgauge.model.bundles import bundle_file_name
from tailgauge.model.comparisons import Evidence
from tailgauge.model.explanations import Explanations
from tailgauge.model.health import Health
from tailgauge.model.incidents import Incident
from tailgauge.model.names import clean_name
from tailgauge.model.summary import Catalog, Summary
from tailgauge.model.times import to_datetime
from tailgauge.service import lookups, queries
from tailgauge.service.access.gate import Caller, Gate
from tailgauge.service.access.keyring import Keyring
from tailgauge.service.access.rules import Need, meets
from tailgauge.service.access.sessions import SessionCheck, session_routes
from tailgauge.service.bounds import Bounds, refusal
from tailgauge.service.compliance import Compliance
from tailgauge.service.evidence import evidence_bundle
from tailgauge.service.ingest import Ingest, now_us
from tailgauge.service.ingest_routes import ingest_routes
from tailgauge.service.metrics import Metrics
from tailgauge.service.pages.routes import page_routes
from tailgauge.service.parameters import Name, TimeRange
from tailgauge.service.retention_routes import retention_routes
from tailgauge.service.run_routes import run_routes
from tailgauge.service.sla_routes import sla_routes
from tailgauge.service.unknown_input import refuse_unknown_input
from tailgauge.service.worker import Worker
from tailgauge.store.database import Database
from tailgauge_agent.errors import TailgaugeError, UnavailableError
from tailgauge_agent.metrics import metrics_endpoint
from tailgauge_agent.origins import OwnOrigin


def build_app(
    database: Database,
    ingest: Ingest,
    worker: Worker,
    metrics: Metrics,
    compliance: Compliance | None = None,
    keyring: Keyring | None = None,
    allowed_hosts: Collection[str] = (),
    any_host: bool = False,
) -> FastAPI:
    """Without a keyring it asks for no token."""
    # The interactive pages load their scripts from other sites.
    app = FastAPI(
        title="tailgauge", docs_url=None, redoc_url=None, dependencies=[Depends(refuse_unknown_input)]
    )
    app.add_middleware(Bounds)
    app.add_middleware(SessionCheck, database)
    app.add_middleware(Gate, keyring)
    app.add_middleware(OwnOrigin, allowed_hosts, any_host)
    app.include_router(ingest_routes(ingest))
    app.add_api_route(
        "/metrics", metrics_endpoint(metrics.registry), methods=["GET", "HEAD"], include_in_schema=False
    )
    compliance = compliance or Compliance(database, ingest, worker, metrics)
    for routes in (sla_routes, page_routes, retention_routes):
        app.include_router(routes(database, compliance))
    app.include_router(run_routes(database))
    app.include_router(session_routes(database))

    @app.exception_handler(TailgaugeError)
    def refuse(request: Request, error: TailgaugeError) -> JSONResponse:
        return refusal(error)

    @app.exception_handler(HTTPException)
    def reword(request: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    @app.exception_handler(RequestValidationError)
    def name_the_mistake(request: Request, error: RequestValidationError) -> JSONResponse:
        problem = error.errors()[0]
        return JSONResponse({"error": f"'{clean_name(str(problem['loc'][-1]))}': {problem['msg']}"}, 400)

    @app.get("/api/v1/summary")
    def summary(
        span: TimeRange, deployment: Name | None = None, tenant: Name | None = None, model: Name | None = None
    ) -> Summary:
        return queries.summary(database, span, deployment, tenant=tenant, model=model)

    @app.get("/api/v1/incidents/{incident_id}")
    def incident(incident_id: int) -> Incident:
        with database.snapshot() as connection:
            return queries.incident_by_id(connection, incident_id)[1].incident

    @app.get("/api/v1/incidents/{incident_id}/evidence", response_class=Response)
    def evidence(incident_id: int, pseudonyms: bool = True) -> Response:
        name = bundle_file_name(incident_id, pseudonyms)
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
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
        return lookups.health(database, deployment, replica, worker.clock_us())

    @app.get("/api/v1/baselines")
    def baselines(deployment: str | None = None, replica: str | None = None) -> Baselines:
        return lookups.list_baselines(database, deployment, replica)

    # A JSON body, which another site's form cannot send.
    @app.post("/api/v1/baselines")
    def change_baselines(change: BaselineChange) -> Baselines:
        return lookups.change_baselines(database, change.action, change.deployment, change.replica, now_us())

    @app.get("/api/v1/whoami")
    async def whoami(caller: Caller) -> Holder:
        return caller

    @app.get("/api/internal/catalog")
    def catalog(caller: Caller) -> Catalog:
        if not meets(caller, Need.READ):  # An import waits by these clocks, and learns nothing of the fleet.
            analysed_until = to_datetime(worker.analysed_until_us)
            return Catalog(now=to_datetime(now_us()), analysed_until=analysed_until, deployments=[])
        return queries.catalog(database, worker.analysed_until_us)

    @app.get("/api/internal/side")
    def side(deployment: str, period: str = "") -> Evidence:
        return queries.side(database, deployment, period, worker.clock_us())

    @app.get("/healthz")
    async def healthz() -> dict[str, str | float]:
        return {"status": "alive", "time_unix_ms": now_us() / 1000}  # Agents set their clocks against this.

    @app.get("/readyz")
    def readyz() -> dict[str, str]:
        try:
            database.ping()
        except UnavailableError:
            if keyring:  # The cause names the database's host, and this route is open.
                raise UnavailableError("cannot use the database") from None
            raise
        return {"status": "ready"}

    return app

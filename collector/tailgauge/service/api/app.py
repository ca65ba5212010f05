"""Assembles the collector's FastAPI application from its middleware and each feature's routes."""

from collections.abc import Collection

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tailgauge.model.names import clean_name
from tailgauge.service.alerting.routes import build_alerting_router
from tailgauge.service.api.routes import build_general_router
from tailgauge.service.api.size_limits import SizeLimitMiddleware, build_error_response
from tailgauge.service.api.unknown_input import reject_unknown_input
from tailgauge.service.auth.middleware import TokenAuthMiddleware
from tailgauge.service.auth.sessions import SessionCheckMiddleware, build_session_routes
from tailgauge.service.auth.token_cache import TokenCache
from tailgauge.service.benchmarks.routes import build_run_router
from tailgauge.service.diagnosis.routes import build_diagnosis_router
from tailgauge.service.diagnosis.worker import AnalysisWorker
from tailgauge.service.latency.routes import build_latency_router
from tailgauge.service.pages.routes import build_page_routes
from tailgauge.service.prometheus.routes import build_prometheus_router
from tailgauge.service.retention.routes import build_retention_router
from tailgauge.service.runtime.jobs import BackgroundJobs
from tailgauge.service.runtime.metrics import CollectorMetrics
from tailgauge.service.sla.routes import build_sla_router
from tailgauge.service.slo.routes import build_slo_router
from tailgauge.service.telemetry.ingest import Ingest
from tailgauge.service.telemetry.routes import build_ingest_router
from tailgauge.store.db.database import Database
from tailgauge_agent.shared.errors import TailgaugeError
from tailgauge_agent.shared.metrics_endpoint import create_metrics_endpoint
from tailgauge_agent.shared.origin_check import SameOriginMiddleware


def build_app(
    database: Database,
    ingest: Ingest,
    worker: AnalysisWorker,
    metrics: CollectorMetrics,
    jobs: BackgroundJobs | None = None,
    token_cache: TokenCache | None = None,
    allowed_hosts: Collection[str] = (),
    any_host: bool = False,
) -> FastAPI:
    """Builds the application. It starts no background work.

    Without a `token_cache`, no route requires a token. `allowed_hosts` and `any_host` say which names
    besides loopback's a request's Host header may have.
    """
    jobs = jobs or BackgroundJobs(database, ingest, worker, metrics)
    # FastAPI's interactive documentation is off, because it loads scripts from other sites.
    app = FastAPI(
        title="tailgauge", docs_url=None, redoc_url=None, dependencies=[Depends(reject_unknown_input)]
    )

    # A request passes through these from the last to the first.
    app.add_middleware(SizeLimitMiddleware)
    app.add_middleware(SessionCheckMiddleware, database)
    app.add_middleware(TokenAuthMiddleware, token_cache)
    app.add_middleware(SameOriginMiddleware, allowed_hosts, any_host)

    # Routes are tried in order, so the busiest come first.
    app.include_router(build_ingest_router(ingest))
    serve_metrics = create_metrics_endpoint(metrics.registry)
    app.add_api_route("/metrics", serve_metrics, methods=["GET", "HEAD"], include_in_schema=False)
    app.include_router(build_slo_router(database, jobs))
    app.include_router(build_alerting_router(database, jobs))
    app.include_router(build_sla_router(database, jobs))
    app.include_router(build_page_routes(database, jobs))
    app.include_router(build_retention_router(database, jobs))
    app.include_router(build_prometheus_router(database, jobs))
    app.include_router(build_run_router(database))
    app.include_router(build_session_routes(database))
    app.include_router(build_latency_router(database))
    app.include_router(build_diagnosis_router(database, worker))
    app.include_router(build_general_router(database, worker, requires_tokens=token_cache is not None))

    _add_error_handlers(app)
    return app


def _add_error_handlers(app: FastAPI) -> None:
    """Makes every error response a JSON object of the form {"error": "..."}."""

    @app.exception_handler(TailgaugeError)
    def handle_tailgauge_error(request: Request, error: TailgaugeError) -> JSONResponse:
        return build_error_response(error)

    @app.exception_handler(HTTPException)
    def handle_http_error(request: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    @app.exception_handler(RequestValidationError)
    def handle_invalid_request(request: Request, error: RequestValidationError) -> JSONResponse:
        first_error = error.errors()[0]
        field_name = clean_name(str(first_error["loc"][-1]))
        return JSONResponse({"error": f"'{field_name}': {first_error['msg']}"}, 400)

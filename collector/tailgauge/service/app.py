"""The collector's HTTP routes."""

from typing import Annotated

from fastapi import Depends, FastAPI, Query, Request
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool

from tailgauge.model.summary import Catalog, SamplesReply, Summary, Timeline
from tailgauge.model.times import PLAUSIBLE, Range, parse_rfc3339, to_unix_us
from tailgauge.service import queries
from tailgauge.service.ingest import Ingest, now_us
from tailgauge.service.metrics import Metrics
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


def build_app(database: Database, ingest: Ingest, worker: Worker, metrics: Metrics) -> FastAPI:
    # The interactive pages load their scripts from other sites.
    app = FastAPI(title="tailgauge", docs_url=None, redoc_url=None)
    app.add_route("/v1/traces", traces_endpoint(ingest.delivery), methods=["POST"])
    app.add_route("/metrics", metrics_endpoint(metrics.registry))

    @app.exception_handler(TailgaugeError)
    def refuse(request: Request, error: TailgaugeError) -> JSONResponse:
        status = http_status(error)
        return JSONResponse({"error": str(error)}, status, RETRY_HEADERS if status == 503 else None)

    @app.post("/v1/samples")
    async def samples(request: Request) -> SamplesReply:
        body, encoding = await read_body(request), request.headers.get("content-encoding", "")
        return await run_in_threadpool(lambda: ingest.samples(parse_json(decompress(body, encoding))))

    @app.get("/api/v1/summary")
    def summary(span: TimeRange, deployment: str | None = None) -> Summary:
        return queries.summary(database, span, deployment)

    @app.get("/api/internal/catalog")
    def catalog() -> Catalog:
        return queries.catalog(database, worker.analysed_until_us)

    @app.get("/api/internal/timeline")
    def timeline(deployment: str, span: TimeRange) -> Timeline:
        return queries.timeline(database, deployment, span)

    @app.get("/healthz")
    async def healthz() -> dict[str, str | float]:
        return {"status": "alive", "time_unix_ms": now_us() / 1000}  # Agents set their clocks against this.

    @app.get("/readyz")
    def readyz() -> dict[str, str]:
        database.ping()
        return {"status": "ready"}

    return app

"""The routes that take spans and samples."""

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool

from tailgauge.model.summary import SamplesReply
from tailgauge.service.ingest import Ingest
from tailgauge_agent.otlp.bodies import decompress, parse_json, read_body
from tailgauge_agent.otlp.over_http import traces_endpoint


def ingest_routes(ingest: Ingest) -> APIRouter:
    router = APIRouter()
    router.add_route("/v1/traces", traces_endpoint(ingest.delivery), methods=["POST"])

    @router.post("/v1/samples")
    async def samples(request: Request) -> SamplesReply:
        body, encoding = await read_body(request), request.headers.get("content-encoding", "")
        return await run_in_threadpool(lambda: ingest.samples(parse_json(decompress(body, encoding))))

    return router

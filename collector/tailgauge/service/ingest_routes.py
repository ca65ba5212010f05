"""The routes that take spans and samples."""

from fastapi import APIRouter, Request

from tailgauge.model.summary import SamplesReply
from tailgauge.service.ingest import Ingest
from tailgauge_agent.otlp.bodies import parse_json
from tailgauge_agent.otlp.over_http import traces_endpoint


def ingest_routes(ingest: Ingest) -> APIRouter:
    router = APIRouter()
    router.add_route(
        "/v1/traces",
        traces_endpoint(ingest.delivery, ingest.admission),
        methods=["POST"],
    )

    @router.post("/v1/samples")
    async def samples(request: Request) -> SamplesReply:
        return await ingest.admission.take(request, lambda body: ingest.samples(parse_json(body)))

    return router

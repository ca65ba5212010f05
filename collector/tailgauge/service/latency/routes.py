"""The API's routes for latency summaries and for explaining single requests."""

from typing import Annotated

from fastapi import APIRouter, Query

from tailgauge.model.latency.explanations import RequestExplanations
from tailgauge.model.latency.summary import FleetSummary
from tailgauge.service.api.parameters import NameParameter, TimeRangeParameter
from tailgauge.service.clock import get_now_us
from tailgauge.service.latency.fleet_summary import load_summary
from tailgauge.service.latency.request_lookup import explain_stored_requests
from tailgauge.service.slo.counter import count_backlog
from tailgauge.store.db.database import Database


def build_latency_router(database: Database) -> APIRouter:
    """Returns the routes /api/v1/summary and /api/v1/requests."""
    router = APIRouter()

    @router.get("/api/v1/summary")
    def summary(
        time_range: TimeRangeParameter,
        deployment: NameParameter | None = None,
        tenant: NameParameter | None = None,
        model: NameParameter | None = None,
    ) -> FleetSummary:
        """Returns each deployment's latency percentiles in a time range, and the incidents in it."""
        count_backlog(database, time_range, get_now_us())
        return load_summary(database, time_range, deployment, tenant=tenant, model=model)

    @router.get("/api/v1/requests")
    def requests(
        trace_or_request_id: Annotated[str, Query(alias="id", description="A trace id or a request id.")],
    ) -> RequestExplanations:
        """Explains where the time went in the requests that have this id."""
        return explain_stored_requests(database, trace_or_request_id)

    return router

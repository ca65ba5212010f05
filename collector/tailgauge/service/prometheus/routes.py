"""The route that reports on each Prometheus that the collector follows."""

from fastapi import APIRouter

from tailgauge.model.prometheus_status import SourceStatuses
from tailgauge.service.prometheus.status import load_source_statuses
from tailgauge.service.runtime.jobs import BackgroundJobs
from tailgauge.store.db.database import Database


def build_prometheus_router(database: Database, jobs: BackgroundJobs) -> APIRouter:
    router = APIRouter()

    @router.get("/api/v1/prometheus")
    def prometheus() -> SourceStatuses:
        """Reports how far each `[[prometheus]]` of the config file has been read, and any error."""
        with database.snapshot() as connection:
            return SourceStatuses(
                sources=load_source_statuses(connection, jobs.config.current, jobs.clock_us())
            )

    return router

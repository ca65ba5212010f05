"""The routes of retention."""

from fastapi import APIRouter

from tailgauge.model.retention import Holds, HoldsTaken, NewHolds, Release, RetentionStatus
from tailgauge.service.compliance import Compliance
from tailgauge.service.retaining import hold_imported, retention_status
from tailgauge.store.database import Database
from tailgauge.store.holds import release_holds


def retention_routes(database: Database, compliance: Compliance) -> APIRouter:
    router = APIRouter()

    @router.get("/api/v1/retention")
    def retention() -> RetentionStatus:
        return retention_status(database, compliance.config.current)

    @router.post("/api/v1/holds")
    def hold(wanted: NewHolds) -> HoldsTaken:
        hold_imported(database, wanted.holds)
        return HoldsTaken(taken=len(wanted.holds))

    @router.post("/api/v1/retention/releases")
    def release(wanted: Release) -> Holds:
        with database.transaction() as connection:
            return Holds(holds=release_holds(connection, wanted.ids))

    return router

"""The routes of retention."""

from fastapi import APIRouter

from tailgauge.service.compliance import Compliance
from tailgauge.store.database import Database


def retention_routes(database: Database, compliance: Compliance) -> APIRouter:
    return APIRouter()

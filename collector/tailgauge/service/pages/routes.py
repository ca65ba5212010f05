"""The routes that the dashboard reads."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query

from tailgauge.model.calendars import zone_named
from tailgauge.model.notes import NewNote, Note
from tailgauge.model.objectives import Latency
from tailgauge.model.pages.deployment import Breakdowns, DeploymentPage, Filters
from tailgauge.model.pages.fleet import FleetPage
from tailgauge.model.pages.gpus import GpusPage
from tailgauge.model.pages.incident import IncidentPage
from tailgauge.model.pages.requests import RequestPage, Slowest
from tailgauge.model.pages.setup import SetupPage
from tailgauge.model.pages.sla import SlaPage
from tailgauge.model.standings import Subject
from tailgauge.service.compliance import Compliance
from tailgauge.service.pages import breakdowns, deployment, fleet, gpus, incident, requests, setup, sla
from tailgauge.service.parameters import Name, TimeRange, time_given
from tailgauge.store.database import Database


def _filters(
    replica: Name | None = None,
    tenant: Name | None = None,
    model: Name | None = None,
    metric: Latency | None = None,
) -> Filters:
    return Filters(replica=replica, tenant=tenant, model=model, metric=metric)


Filtered = Annotated[Filters, Depends(_filters)]


def page_routes(database: Database, compliance: Compliance) -> APIRouter:
    router, clock_us = APIRouter(prefix="/api/internal"), compliance.clock_us

    @router.get("/pages/fleet")
    def fleet_page(span: TimeRange, search: Name = "") -> FleetPage:
        standings = compliance.budgets.refreshed_if_quick(clock_us())
        return fleet.fleet(database, span, search, standings, clock_us())

    @router.get("/pages/deployment")
    def deployment_page(name: Name, span: TimeRange, filters: Filtered) -> DeploymentPage:
        return deployment.deployment(database, name, span, filters, clock_us())

    @router.get("/pages/breakdowns")
    def breakdowns_of(name: Name, span: TimeRange, filters: Filtered, zone: str = "UTC") -> Breakdowns:
        return breakdowns.breakdowns(database, name, span, filters, zone_named(zone), clock_us())

    @router.get("/pages/incident")
    def incident_page(
        incident_id: Annotated[int, Query(alias="id")],
        start: Annotated[str | None, Query(alias="from")] = None,
        end: Annotated[str | None, Query(alias="to")] = None,
        name: Name | None = None,
        replica: Name | None = None,
    ) -> IncidentPage:
        times_us = time_given(start, "from"), time_given(end, "to")
        return incident.incident_page(database, incident_id, *times_us, (name, replica), clock_us())

    @router.post("/notes")
    def add_note(note: NewNote) -> Note:
        return incident.add_note(database, note, clock_us())

    @router.get("/pages/slowest")
    def slowest(span: TimeRange, filters: Filtered, name: Name | None = None) -> Slowest:
        return requests.slowest(database, name, span, filters)

    @router.get("/pages/request")
    def request_page(given: Annotated[str, Query(alias="id")], span: str | None = None) -> RequestPage:
        return requests.request_page(database, given, span, compliance.links)

    @router.get("/pages/gpus")
    def gpus_page(span: TimeRange, at: str | None = None, node: Name | None = None) -> GpusPage:
        return gpus.gpus_page(database, span, time_given(at, "at") or min(span.end_us, clock_us()), node)

    @router.get("/pages/sla")
    def sla_page(
        objective: Name | None = None,
        name: Name | None = None,
        model: Name | None = None,
        of: Name | None = None,
    ) -> SlaPage:
        standings = compliance.budgets.waited_for(clock_us())
        return sla.sla_page(database, standings, objective, Subject(name, model, of), clock_us())

    @router.get("/pages/setup")
    def setup_page() -> SetupPage:
        return setup.load_setup_page(database, compliance.config.current, clock_us())

    return router

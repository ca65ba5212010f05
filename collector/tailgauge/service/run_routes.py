"""The routes for stored runs."""

from fastapi import APIRouter, Request
from fastapi.responses import Response
from starlette.concurrency import run_in_threadpool

from tailgauge.model.comparisons import Comparisons
from tailgauge.model.runs import MAX_RUN_MEBIBYTES, RUN_MEDIA_TYPE, Run, RunEntry, Runs
from tailgauge.service import runs
from tailgauge.service.ingest import now_us
from tailgauge.store.database import Database
from tailgauge.store.runs import delete_run, list_runs, load_run
from tailgauge_agent.errors import NotFoundError, TooLargeError, UnsupportedFormatError
from tailgauge_agent.otlp.bodies import decompress, read_body


def run_routes(database: Database) -> APIRouter:
    router = APIRouter(prefix="/api/internal")

    @router.post("/runs")
    async def upload(request: Request, name: str) -> RunEntry:
        if request.headers.get("content-type") != RUN_MEDIA_TYPE:  # Another site's form cannot send it.
            raise UnsupportedFormatError(f"send the file as {RUN_MEDIA_TYPE}")
        try:
            content = await run_in_threadpool(decompress, await read_body(request), "")
        except TooLargeError:
            raise TooLargeError(
                f"a run may take {MAX_RUN_MEBIBYTES} MiB, unpacked; `tailgauge compare` reads larger files"
            ) from None
        return await run_in_threadpool(runs.store_run, database, name, content, now_us())

    @router.get("/runs")
    def stored() -> Runs:
        with database.snapshot() as connection:
            return Runs(runs=list_runs(connection))

    @router.get("/runs/{run_id}")
    def one(run_id: int) -> Run:
        with database.snapshot() as connection:
            return load_run(connection, run_id)

    @router.get("/runs/{run_id}/certificate", response_class=Response)
    def certificate(run_id: int) -> Response:
        from tailgauge.reports.certificate import to_html  # Its charts are slow to load.

        if not (found := one(run_id).figures.certificate):
            raise NotFoundError(f"run {run_id} is no certificate")
        headers = {"Content-Disposition": f'attachment; filename="certificate-{run_id}.html"'}
        return Response(to_html(found), 200, headers, "text/html")

    @router.delete("/runs/{run_id}")
    def delete(run_id: int) -> RunEntry:
        with database.transaction() as connection:
            return delete_run(connection, run_id)

    @router.get("/comparison")
    def comparison(a: str, b: str, a_period: str = "", b_period: str = "") -> Comparisons:
        return runs.compare(database, (a, a_period), (b, b_period), now_us())

    return router

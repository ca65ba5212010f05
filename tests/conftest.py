import gc
import inspect
import itertools
import os
import threading
from contextlib import closing
from types import SimpleNamespace

import httpx
import psycopg
import pytest
from hypothesis import settings

from tailgauge.service.app import build_app
from tailgauge.service.ingest import Ingest
from tailgauge.service.metrics import Metrics
from tailgauge.service.worker import Worker
from tailgauge.store.citus import distribute
from tailgauge.store.database import Database
from tailgauge.store.embedded import embedded_postgres
from tailgauge.store.schema import migrate
from tailgauge_agent import serving
from tailgauge_agent.otlp.over_grpc import serve_grpc
from tests.support.citus import CITUS_URL, citus_schema, empty_tables
from tests.support.nvml import StandIn
from tests.support.programs import free_port

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["NO_PROXY"] = "127.0.0.1"

_database_numbers = itertools.count()
gc.set_threshold(50_000)  # At Python's default, collecting takes much of the time of imports and scenes.


def pytest_collection_modifyitems(items):
    """Slow files first, so that no worker is left alone with one at the end. Each file keeps its order."""
    with_database = {item.module for item in items if "postgres" in item.fixturenames}
    with_programs = {
        item.module for item in items if hasattr(item.module, "running") or "page" in item.fixturenames
    }
    items.sort(key=lambda item: (item.module not in with_programs, item.module not in with_database))


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with embedded_postgres(tmp_path_factory.mktemp("postgres")) as server:
        # No test crashes this one. Those that do start their own.
        with psycopg.connect(server.url, autocommit=True) as connection:
            connection.execute("ALTER SYSTEM SET synchronous_commit = off")
            connection.execute("SELECT pg_reload_conf()")
        yield server


@pytest.fixture
def admin(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        yield connection


def url_of(postgres, name):
    return postgres.url.replace("/postgres?", f"/{name}?")


@pytest.fixture(scope="session")
def migrated_template(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE migrated")
    with closing(Database(url_of(postgres, "migrated"))) as opened:
        migrate(opened)
    return "migrated"


@pytest.fixture(scope="session")
def distributed():
    with citus_schema() as url:
        with closing(Database(url)) as opened:
            migrate(opened)
            list(distribute(opened, shards=2))
        yield url


@pytest.fixture
def database_name(request, admin):
    """Migrated for a test that uses `database`, and otherwise empty."""
    name = f"test_{next(_database_numbers)}"
    migrated = "database" in request.fixturenames
    template = request.getfixturevalue("migrated_template") if migrated else "template1"
    admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    yield name
    admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def database_url(request, postgres, database_name):
    """On Citus where there is one, unless the test needs an empty database or the server's own."""
    own_server = {"admin", "postgres", "database_name"} & {*inspect.signature(request.function).parameters}
    if CITUS_URL and "database" in request.fixturenames and not own_server:
        yield (url := request.getfixturevalue("distributed"))
        empty_tables(url)
    else:
        yield url_of(postgres, database_name)


@pytest.fixture
def database(database_url):
    with closing(Database(database_url)) as opened:
        yield opened


@pytest.fixture
def sql(database_url):
    with psycopg.connect(database_url, autocommit=True) as connection:
        yield lambda query: (cursor := connection.execute(query)).description and cursor.fetchall()


@pytest.fixture
def service(database):
    """The collector's parts, with a worker that runs only when `work` is called."""
    metrics = Metrics()
    ingest, worker = Ingest(database, metrics), Worker(database, metrics)

    def work():
        while not parts.worker.work(threading.Event()):
            pass
        assert metrics.registry.get_sample_value("tailgauge_analyses_total", {"result": "failed"}) == 0

    parts = SimpleNamespace(
        ingest=ingest, worker=worker, work=work, app=build_app(database, ingest, worker, metrics)
    )
    return parts


@pytest.fixture
def collector(service):
    """Those parts on real ports."""
    listener = serving.listen("127.0.0.1", 0, "")
    url, grpc_port = f"http://127.0.0.1:{serving.port_of(listener)}", free_port()
    with (
        serving.serve_http(service.app, listener),
        serve_grpc("127.0.0.1", grpc_port, service.ingest.delivery),
        httpx.Client(base_url=url, timeout=60) as http,
    ):

        def summary(**parameters):
            return http.get("/api/v1/summary", params=parameters).raise_for_status().json()

        yield SimpleNamespace(
            url=url, grpc=f"127.0.0.1:{grpc_port}", http=http, summary=summary, work=service.work
        )


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("nvml"))

"""Checks the manual against the program: it names all that is public, and its links and examples work."""

import re
import tomllib
from dataclasses import fields
from itertools import filterfalse
from unittest.mock import MagicMock, Mock

import pytest
import typer

from scripts.write_reference import REFERENCE_FOLDER, RENDERERS
from tailgauge.cli.serve.settings import load_settings
from tailgauge.config.loader import load_config
from tailgauge.config.tables.server import ServerSettings
from tailgauge.model.alerting import alerts
from tailgauge.model.alerting.alerts import AlertName
from tailgauge.model.diagnosis.baselines import BaselineStatus, Redeploy
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.health import ReplicaHealth
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.latency.explanations import RequestExplanation, RequestPhase, RequestTimeSplit
from tailgauge.model.latency.summary import DeploymentSummary, DiagnosisCoverage, TailSplit
from tailgauge.model.retention import DataKind
from tailgauge.model.sla import SlaReport
from tailgauge.model.slo.objectives import ObjectiveKind
from tailgauge.model.slo.status import ErrorBudget, SloStatus, SpanCoverage
from tailgauge.service.api.app import build_app
from tailgauge.service.runtime.metrics import CollectorMetrics
from tailgauge.store.db.tables import metadata
from tailgauge_agent.cli import app as agent_commands
from tailgauge_agent.config import AgentConfig, EngineRule, load_agent_config
from tailgauge_agent.metrics import AgentMetrics, UploadMetrics
from tailgauge_agent.shared.protocol import BUCKET_METRICS, LABELS_BY_SCOPE, METRICS
from tests.support.prerequisites import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), *(ROOT / "examples").rglob("*.md")])
PACKAGES = [
    ROOT / "agents/tailgauge_agent",
    ROOT / "collector/tailgauge",
    ROOT / "dashboard/tailgauge_dashboard",
]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
API_MODELS = (
    DeploymentSummary,
    DiagnosisCoverage,
    Incident,
    TailSplit,
    Redeploy,
    Rollout,
    BaselineStatus,
    RequestExplanation,
    RequestTimeSplit,
    RequestPhase,
)


def list_fields(*models):
    return [name for model in models for name in model.model_fields]


def list_metric_names(registry):
    return [metric.name for metric in registry.collect() if metric.name.startswith("tailgauge")]


def list_agent_metric_names():
    registry = AgentMetrics(MagicMock(), MagicMock(), None).registry
    registry.register(UploadMetrics(MagicMock(), MagicMock()))
    return list_metric_names(registry)


def list_public_routes():
    app = build_app(Mock(), Mock(), Mock(), CollectorMetrics())
    paths = [*app.openapi()["paths"], *(route.path for route in app.routes if hasattr(route, "path"))]
    return [path for path in paths if not path.startswith(("/api/internal/", "/openapi"))]


def is_retention_route(path):
    return path.startswith(("/api/v1/retention", "/api/v1/holds"))


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def list_toml_blocks(page):
    return [code for language, code in CODE_BLOCK.findall(page.read_text()) if language == "toml"]


def list_anchors(page):
    """Returns the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_local_links(page):
    """Returns the file and the anchor of each link that stays inside the repository."""
    links = re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


REQUIRED_NAMES_BY_PAGE = {
    "guides/agent.md": lambda: [*list_agent_metric_names(), *(field.name for field in fields(EngineRule))],
    "guides/alerts.md": lambda: [*AlertName, *alerts.ALERT_LABELS],
    "guides/baselines.md": lambda: list_fields(ReplicaHealth),
    "guides/objectives.md": lambda: [*ObjectiveKind, *list_fields(SloStatus, ErrorBudget, SpanCoverage)],
    "guides/reports.md": lambda: list_fields(SlaReport),
    "guides/retention.md": lambda: [*filter(is_retention_route, list_public_routes()), *DataKind],
    "internals/storage.md": lambda: list(metadata.tables),
    "reference/api.md": lambda: [
        *METRICS.keys() - BUCKET_METRICS[1:-1],
        *(label for labels in LABELS_BY_SCOPE.values() for label in labels),
        *list_metric_names(CollectorMetrics().registry),
        *filterfalse(is_retention_route, list_public_routes()),
        *list_fields(*API_MODELS),
    ],
    "reference/causes.md": lambda: list(Cause),
    "runbooks/causes.md": lambda: [f"\n## {cause}\n" for cause in Cause],
}


@pytest.mark.parametrize("page", REQUIRED_NAMES_BY_PAGE)
def test_everything_public_has_an_entry(page):
    text = (ROOT / "docs" / page).read_text()
    names = REQUIRED_NAMES_BY_PAGE[page]()

    assert names
    assert [name for name in names if name not in text] == []


@pytest.mark.parametrize("file_name", RENDERERS)
def test_a_generated_page_is_up_to_date(file_name):
    assert (REFERENCE_FOLDER / file_name).read_text() == RENDERERS[file_name](), "run `make docs`"


def test_the_example_config_loads_and_shows_every_setting(tmp_path):
    (tmp_path / "example.toml").write_text(list_toml_blocks(ROOT / "docs/reference/config.md")[0])

    settings = load_settings(tmp_path / "example.toml", {}, tmp_path, demo=False)

    assert settings.model_fields_set == set(ServerSettings.model_fields)


def test_the_tutorials_config_loads(tmp_path):
    (tmp_path / "tailgauge.toml").write_text("\n".join(list_toml_blocks(ROOT / "docs/getting-started.md")))
    (tmp_path / "webhook.secret").write_text(f"whsec_{'A' * 43}=\n")

    assert load_config(tmp_path / "tailgauge.toml").destination_names == ["terminal"]


def test_the_agents_example_config_loads_and_shows_every_setting(tmp_path):
    text = re.sub(r"^# (?=\w+ =|\[)", "", (ROOT / "deploy/agent.toml").read_text(), flags=re.MULTILINE)
    (tmp_path / "agent.toml").write_text(text)

    assert None not in vars(load_agent_config(tmp_path / "agent.toml", {}).engine[0]).values()
    assert set(tomllib.loads(text)) == {field.name for field in fields(AgentConfig)}


@pytest.mark.parametrize("name", ["tailgauge-agent.service", "agent-daemonset.yaml"])
def test_deployments_use_flags_that_exist(name):
    commands = typer.main.get_command(agent_commands).commands.values()
    known_flags = {flag for command in commands for parameter in command.params for flag in parameter.opts}
    used_flags = set(re.findall(r" (--[a-z-]+)", (ROOT / "deploy" / name).read_text()))

    assert used_flags
    assert used_flags <= known_flags


def test_every_link_leads_to_a_file_and_a_heading():
    broken_links = [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in list_local_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]

    assert broken_links == []


def test_the_readme_or_the_contributing_guide_links_to_every_page():
    linked_pages = {
        target for name in ("README.md", "CONTRIBUTING.md") for target, _ in list_local_links(ROOT / name)
    }

    assert set((ROOT / "docs").rglob("*.md")) - linked_pages == set()


def test_the_source_files_that_the_architecture_names_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", read_prose(ROOT / "docs/architecture.md"))
    folders = [ROOT, ROOT / "agents", *PACKAGES]

    assert paths
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []


def test_the_pages_that_code_and_messages_refer_to_exist():
    sources = [path for package in PACKAGES for path in package.rglob("*.py")]
    paths = {path for source in sources for path in re.findall(r"docs/[\w/-]+\.md", source.read_text())}

    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []

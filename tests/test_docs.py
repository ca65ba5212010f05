"""Each flag, setting, metric, route and cause has an entry in the manual."""

import re
import tomllib
from dataclasses import fields
from itertools import filterfalse
from unittest.mock import MagicMock, Mock

import pytest
import typer

from tailgauge.cli.main import app as collector_commands
from tailgauge.cli.settings import Settings, load_settings
from tailgauge.model import alerts
from tailgauge.model.alerts import AlertName
from tailgauge.model.baselines import BaselineStatus, Redeploy
from tailgauge.model.causes import Cause
from tailgauge.model.explanations import Explanation, Phase, Split
from tailgauge.model.health import ReplicaHealth
from tailgauge.model.incidents import Incident
from tailgauge.model.objectives import ObjectiveKind
from tailgauge.model.retention import Data
from tailgauge.model.sla_report import Report
from tailgauge.model.standings import Budget, SpanCoverage, Standing
from tailgauge.model.summary import Coverage, DeploymentSummary, Tail
from tailgauge.service.app import build_app
from tailgauge.service.metrics import Metrics
from tailgauge.store.tables import metadata
from tailgauge_agent.cli import app as agent_commands
from tailgauge_agent.config import Config, EngineRule, load_config
from tailgauge_agent.metrics import AgentMetrics, DeliveryMetrics
from tailgauge_agent.protocol import LABELS, METRICS
from tests.support.needs import ROOT


def flags(app, only=None, but=()):
    top = typer.main.get_command(app).commands
    commands = [one for name, one in top.items() if (not only or name in only) and name not in but]
    for command in commands:
        commands.extend(getattr(command, "commands", {}).values())
    found = [flag for command in commands for option in command.params for flag in option.opts]
    return [flag for flag in found if flag[0] == "-"]


def metric_names(registry):
    return [metric.name for metric in registry.collect() if metric.name.startswith("tailgauge")]


def agent_metric_names():
    registry = AgentMetrics(MagicMock(), MagicMock(), None).registry
    registry.register(DeliveryMetrics(MagicMock(), MagicMock()))
    return metric_names(registry)


def public_routes():
    app = build_app(Mock(), Mock(), Mock(), Metrics())
    paths = [*app.openapi()["paths"], *(route.path for route in app.routes if hasattr(route, "path"))]
    return [path for path in paths if not path.startswith(("/api/internal/", "/openapi"))]


def is_of_retention(path):
    return path.startswith(("/api/v1/retention", "/api/v1/holds"))


SHAPES = (DeploymentSummary, Coverage, Incident, Tail, Redeploy, BaselineStatus, Explanation, Split, Phase)
STANDINGS = (Standing, Budget, SpanCoverage)
OF_RETENTION = ("retention", "backup", "restore")
OWN_PAGES = ("certify", "tap", *OF_RETENTION)
NAMES = {
    "commands.md": lambda: flags(collector_commands, but=OWN_PAGES) + flags(agent_commands, but=OWN_PAGES),
    "certify.md": lambda: flags(collector_commands, only=["certify"]),
    "retention.md": lambda: [
        *flags(collector_commands, only=OF_RETENTION),
        *filter(is_of_retention, public_routes()),
        *Data,
    ],
    "tap.md": lambda: flags(agent_commands, only=["tap"]),
    "api.md": lambda: [
        *METRICS,
        *(label for labels in LABELS.values() for label in labels),
        *metric_names(Metrics().registry),
        *filterfalse(is_of_retention, public_routes()),
        *(name for shape in SHAPES for name in shape.model_fields),
    ],
    "agent.md": lambda: [*agent_metric_names(), *(field.name for field in fields(EngineRule))],
    "alerts.md": lambda: [*AlertName, *alerts.LABELS],
    "objectives.md": lambda: [*ObjectiveKind, *(name for shape in STANDINGS for name in shape.model_fields)],
    "reports.md": lambda: list(Report.model_fields),
    "causes.md": lambda: list(Cause),
    "baselines.md": lambda: list(ReplicaHealth.model_fields),
    "storage.md": lambda: list(metadata.tables),
}


@pytest.mark.parametrize("page", NAMES)
def test_everything_has_an_entry(page):
    text, names = (ROOT / "docs" / page).read_text(), NAMES[page]()

    assert names
    assert [name for name in names if name not in text] == []


def test_the_example_config_loads_and_shows_every_setting(tmp_path):
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs/config.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.toml").write_text(example)

    assert load_settings(tmp_path / "example.toml", {}, tmp_path, demo=False).model_fields_set == set(
        Settings.model_fields
    )


def test_the_agents_example_config_loads_and_shows_every_setting(tmp_path):
    text = re.sub(r"^# (?=\w+ =|\[)", "", (ROOT / "deploy/agent.toml").read_text(), flags=re.MULTILINE)
    (tmp_path / "agent.toml").write_text(text)

    assert None not in vars(load_config(tmp_path / "agent.toml", {}).engine[0]).values()
    assert set(tomllib.loads(text)) == {field.name for field in fields(Config)}


@pytest.mark.parametrize("name", ["tailgauge-agent.service", "agent-daemonset.yaml"])
def test_deployments_use_flags_that_exist(name):
    used = set(re.findall(r" (--[a-z-]+)", (ROOT / "deploy" / name).read_text()))

    assert used
    assert used <= set(flags(agent_commands))


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    targets = [
        page.parent / link for page in pages for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]

    assert [target for target in targets if not target.exists()] == []

"""Covers the `[[prometheus]]` tables."""

import pytest

from tailgauge.cli.alerting.config_check import run_check
from tailgauge.model.prometheus import PrometheusSource

TABLE = '[[prometheus]]\nurl = "https://mimir.example/prometheus"\n'
TOKEN = 'token = { env = "TOKEN" }\n'


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret\n")
    monkeypatch.setenv("URL", "https://me:s3cret@mimir.example/prometheus?key=s3cret")


def test_a_table_gives_the_source_with_its_secrets(load):
    headers = 'headers = { X-Scope-OrgID = "team-a", X-Api-Key = { env = "TOKEN" } }\n'

    [server] = load(f"{TABLE}{TOKEN}{headers}selector = 'namespace=llm'\nsince = '7d'").prometheus_servers

    assert (server.name, server.since_seconds, server.delay_seconds) == ("prometheus", 7 * 86_400, 60)
    assert server.source == PrometheusSource(
        "https://mimir.example/prometheus",
        "namespace=llm",
        token="s3cret",
        headers=(("X-Scope-OrgID", "team-a"), ("X-Api-Key", "s3cret")),
    )


def test_no_secret_is_shown(load, path, capsys):
    [server] = load('[[prometheus]]\nurl = { env = "URL" }\nsince = "2d"').prometheus_servers

    assert run_check(path, with_secrets=True) == 0

    assert "prometheus: all engines, from 2 d back, and then 1 min behind" in capsys.readouterr().out
    assert server.safe_url == "https://mimir.example/prometheus"
    assert "s3cret" not in repr(server)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[[prometheus]]\nname = 'a'", "has no url"),
        ('[prometheus]\nurl = "http://a"', "[[prometheus]], with two brackets"),
        ('[[prometheus]]\nurl = "prometheus:9090"', "is not an http or https URL"),
        ('[[prometheus]]\nurl = "https://me:s3cret@a"', "is a secret"),
        (TABLE + 'token = "s3cret"', "is a secret"),
        (TABLE + 'headers = { Authorization = "s3cret" }', "has a secret"),
        (TABLE + 'headers = { "X Org" = "a" }', "HTTP does not allow"),
        (TABLE + TOKEN + 'user = "me"', "has both a token and"),
        (TABLE + 'password = { env = "TOKEN" }', "has no user"),
        (TABLE.replace("https", "http") + TOKEN, "clear text"),
        (TABLE + 'selector = "vllm:num_requests_running"', "is not label matchers"),
        (TABLE + 'ca_file = "missing.crt"', "cannot be read"),
        (TABLE + 'ca_file = "tailgauge.toml"', "has no certificate"),
        (TABLE + TABLE, "same name as the one on line 1"),
    ],
)
def test_a_mistake_is_named(find_problems, path, text, expected):
    [problem] = find_problems(text)

    message = problem.format_with_location(path)
    assert expected in message
    assert "s3cret" not in message

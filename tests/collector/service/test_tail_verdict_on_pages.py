"""The Fleet, Deployment and SLA pages give one verdict on a deployment's tail ratio."""

import pytest

from tests.support.payloads import T0, at, span

RULE = '[[objective]]\nname = "tail-ratio"\nkind = "tail_ratio"\n'


@pytest.mark.parametrize(
    ("config", "slow_tpot", "on_pages", "in_summary"),
    [
        ("", 0.02, "too_little_data", "met"),
        ("", 0.04, "breached", "breached"),
        (RULE + "contractual = true", 0.04, "too_little_data", "breached"),
        (RULE + 'metric = "tpot"', 0.02, "met", "met"),
    ],
)
def test_without_token_gaps_the_pages_follow_the_objective(pages, config, slow_tpot, on_pages, in_summary):
    watch = pages(config, T0 + 60)
    watch.send([span(T0 + n / 4, tpot=slow_tpot if n < 20 else 0.02) for n in range(200)])

    [standing] = watch.page("sla")["standings"]
    [row] = watch.page("fleet", 0, 60)["rows"]
    latencies = watch.page("deployment", 0, 60, name="chat")["latencies"]
    [summary] = watch.http.get("/api/v1/summary", params={"from": at(0), "to": at(60)}).json()["deployments"]

    shown = [standing, row["summary"]["jitter"], latencies["summary"]["jitter"], *latencies["bands"]]
    assert {part["verdict"] for part in shown} == {on_pages}
    assert summary["jitter"]["verdict"] == in_summary

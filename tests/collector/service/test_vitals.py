"""The heartbeat, and the gauges for Prometheus."""

import re
import shutil
import subprocess

import pytest
from prometheus_client import generate_latest

from tailgauge.alerts.messages import trial_messages
from tailgauge.store import outbox
from tests.support.compliance import FIRST_TOKEN, webhook
from tests.support.needs import ROOT, need
from tests.support.payloads import T0, span
from tests.support.receivers import receiver
from tests.support.scenes import troubled_node

CHECKS = ("counting", "incidents", "check of objectives", "silence")


def promtool(*arguments, text=None):
    command = [need(shutil.which("promtool"), "promtool"), *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("stalled", ["ingest", "analysis", "alerting", "delivery"])
def test_the_heartbeat_stops_while_a_part_stalls(start, hook, stalled):
    with receiver() as outside:
        watch = start(f'{webhook(hook.url)}[heartbeat]\nurl = "{outside.url}"\nstalled_after = "2m"')

        def beats(without=None):
            before, hook.status = len(outside.requests), 503 if without == "delivery" else 200
            watch.now += 61
            if without != "ingest":
                watch.send([span(watch.now)])
            if without != "analysis":
                watch.analyse()
            with watch.database.transaction() as connection:
                outbox.enqueue(connection, "hook", trial_messages(None, watch.now_us())[0])
            watch.run(*() if without == "alerting" else CHECKS)
            watch.run("heartbeat", "traffic")
            return len(outside.requests) - before

        assert beats() == 1
        assert [beats(stalled) for _ in range(4)][::3] == [1, 0]
        assert watch.metrics.registry.get_sample_value("tailgauge_stalled", {"part": stalled}) == 1
        assert beats() == 1


def test_a_collector_that_has_only_started_does_not_beat(start, hook):
    start(f'[heartbeat]\nurl = "{hook.url}"').run(*CHECKS, "heartbeat")

    assert hook.requests == []


def test_gauges_tell_the_fleets_state_and_leave_out_the_unknown(start):
    watch, node = start(FIRST_TOKEN), troubled_node(gpu_share_lost=0.35)
    odd = 'say "hi"\\ 模型'
    watch.send([span(T0 + 350)], service_name=odd)
    for second in (290, 360):
        watch.play([node], second)

    watch.run("counting", "traffic", "budgets")

    def values(name, **labels):
        samples = [one for family in watch.metrics.registry.collect() for one in family.samples]
        return [
            one.value
            for one in samples
            if one.name == f"tailgauge_{name}" and labels.items() <= one.labels.items()
        ]

    [p50], [p99] = (
        values("latency_seconds", deployment="chat", metric="tpot", percentile=p) for p in ("50", "99")
    )
    assert values("tail_ratio", deployment="chat", basis="tpot", simulated="true") == [
        pytest.approx(p99 / p50)
    ]
    assert values("slowdown_ratio", deployment="chat")[0] > 1.3
    assert values("open_incidents", deployment="chat", cause="gpu_neighbor") == [1]
    assert values("alerts_firing", alert="neighbor", level="critical") == [1]
    budget = watch.standings("first-token")[0].budget
    assert values("error_budget_left_ratio", objective="first-token") == [budget.left_ratio]
    assert values("recent_requests", deployment=odd) == [1]
    assert values("tail_ratio", deployment=odd) == values("slowdown_ratio", deployment=odd) == []
    promtool("check", "metrics", text=generate_latest(watch.metrics.registry).decode())


def test_the_shipped_rules_pass_promtool_and_use_metrics_that_exist(start):
    rules, page = ROOT / "deploy/prometheus-rules.yaml", generate_latest(start("").metrics.registry).decode()
    used = set(re.findall(r"tailgauge_\w+", rules.read_text()))

    promtool("check", "rules", rules)
    promtool("test", "rules", ROOT / "tests/collector/service/prometheus-rules.test.yaml")
    assert used
    assert used <= set(re.findall(r"# TYPE (\w+)", page))

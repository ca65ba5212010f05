"""Runs every query of the Grafana dashboard on a real Prometheus that has scraped two collectors."""

import json
import re
import shutil
import subprocess
import time
from collections import Counter
from contextlib import ExitStack

import httpx2
import pytest

from tailgauge_agent.shared.token_gaps.encoding import GapHistogram
from tests.support.counted_requests import CountedEngine
from tests.support.kubernetes import CHART
from tests.support.payloads import T0, other_span, span
from tests.support.prerequisites import require
from tests.support.programs import eventually
from tests.support.prometheus import running_prometheus
from tests.support.scenes import make_faulty_node
from tests.support.service.correlation import CHAT_ATTRIBUTES

DASHBOARD = json.loads((CHART / "grafana-dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
VARIABLES = {
    "__rate_interval": "10m",
    "__interval": "15s",
    "__range": "1h",
    "simulated": "true",
    "deployment": ".*",
    "tenant": ".*",
    "percentile": "50",
}
NOW = 400
CONFIG = """
[[objective]]
name = "up"
kind = "availability"
deployment = "web"
target_percent = 99
"""


class Grafana:
    """Sends queries as Grafana would, and names each series by its legend."""

    def __init__(self, http):
        self._http = http
        self.unused_queries = {target["expr"] for panel in PANELS.values() for target in panel["targets"]}

    def get(self, path, **parameters):
        response = self._http.get(f"/api/v1/{path}", params=parameters)
        assert response.is_success, response.text
        return response.json()["data"]

    def query(self, promql, legend="", **variables):
        results = self.get("query", query=fill(promql, **variables))["result"]
        values = {format_legend(legend, result["metric"]): float(result["value"][1]) for result in results}
        assert len(values) == len(results), f"two series have the legend {legend}"
        return values

    def panel(self, title, **variables):
        panel = PANELS[title]
        # A table's rows are named by their columns, in order.
        columns = panel["transformations"][0]["options"]["indexByName"] if panel["type"] == "table" else []
        row_legend = " ".join(f"{{{{{column}}}}}" for column in columns)
        values = {}
        for target in panel["targets"]:
            if found := self.query(target["expr"], target.get("legendFormat", row_legend), **variables):
                self.unused_queries.discard(target["expr"])
                values |= found
        return values


def fill(text, **variables):
    return re.sub(r"\$(\w+)", lambda match: (VARIABLES | variables)[match[1]], text)


def format_legend(legend, labels):
    return " ".join(re.sub(r"\{\{(\w+)\}\}", lambda match: labels.get(match[1], ""), legend).split())


def approx_rate(count):
    """The rate of a count in `__rate_interval`. Prometheus extrapolates it, but to less than the double."""
    return pytest.approx(1.4 * count / 600, rel=0.3)


def send_client_requests(collector):
    """Sends 90 successes of acme with a TTFT of 280 ms, and 10 of globex that were rate limited."""
    success = CHAT_ATTRIBUTES | {
        "gen_ai.response.time_to_first_chunk": 0.28,
        "tailgauge.tenant": "acme",
    }
    failure = CHAT_ATTRIBUTES | {"error.type": "429", "tailgauge.tenant": "globex"}
    spans = [
        other_span("chat m", success if number % 10 else failure, start, start + 0.62)
        for number, start in enumerate(range(NOW - 200, NOW, 2))
    ]
    collector.send(spans, service_name="app", tailgauge_deployment="web", tailgauge_simulated=True)


def send_untraced_rollout(collector):
    """Sends two requests a second, of which a tenth fail, from an engine that is replaced at second 240."""
    for version, (first, last) in enumerate([(0, 240), (240, NOW)], 1):
        labels = {
            "deployment": "code",
            "simulated": "true",
            "config": f"c{version}",
            "image": f"vllm:v{version}",
        }
        engine = CountedEngine(
            last - first, first_scrape_second=first, node=f"gpu-1{version}", labels=labels, failing_ratio=0.1
        )
        engine.edges_seconds["e2e"] = (0.3, 0.5, 0.8)
        collector.ingest.accept_samples(engine.make_samples())


@pytest.fixture
def grafana(pages, tmp_path):
    """It has chat with a GPU neighbor since second 300, web with tenants, and code without spans."""
    collectors = [pages(CONFIG), pages(CONFIG)]
    targets = [collector.http.base_url.netloc.decode() for collector in collectors]
    job = {"job_name": "tailgauge", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    with ExitStack() as stack:
        url = stack.enter_context(running_prometheus(tmp_path))
        grafana = Grafana(stack.enter_context(httpx2.Client(base_url=url, timeout=60)))

        def wait_for_scrapes(selector, count):
            eventually(lambda: grafana.query(f"count(count_over_time({selector}[1h]) >= {count})") == {"": 2})

        node = make_faulty_node(end=600, gpu_share_lost=0.4)
        collectors[0].play([node], 200)
        wait_for_scrapes('tailgauge_spans_total{result="stored"}', 1)
        collectors[0].play([node], NOW)
        send_untraced_rollout(collectors[0])
        for collector in collectors:
            collector.now = T0 + NOW
            send_client_requests(collector)
        gaps = {"tailgauge.token_gap_histogram": GapHistogram([0.032] * 10).to_base64()}
        collectors[0].send([span(T0 + NOW - 60, gaps)], service_name="real")
        for collector in collectors:
            collector.analyze()
            collector.run(
                "counting", "incidents", "objectives", "silence", "traffic", "export of requests", "budgets"
            )
        wait_for_scrapes('tailgauge_objective_verdict{objective="up",verdict="met"}', 5)
        yield grafana


def check_overview(grafana):
    incident_counts = {name: grafana.panel("Open incidents", deployment=name) for name in ("chat", "gone")}
    assert incident_counts == {"chat": {"": 1}, "gone": {}}
    assert grafana.panel("Open incidents", simulated="false") == {"": 0}
    assert grafana.panel("Alerts firing", deployment="chat") == {"": 2}  # The neighbor and the tail ratio.
    assert grafana.panel("Alerts firing", simulated="false") == {"": 0}
    assert grafana.panel("Stalled parts of tailgauge") == {"": 0}
    # The collectors' clocks stand still.
    assert grafana.panel("Analysis is behind by") == {"": pytest.approx(time.time() - T0 - NOW, abs=60)}
    [(row, began_ms)] = grafana.panel("Incidents", deployment="chat").items()
    assert re.fullmatch(r"\d+ chat gpu-07 slowdown gpu_neighbor embedder \(pid .*\)", row)
    assert began_ms / 1000 == pytest.approx(T0 + 300, abs=10)


def check_traffic(grafana):
    assert grafana.panel("Requests", deployment="web|code") == {
        "web": approx_rate(200),
        "code, from engine metrics": pytest.approx(2, rel=0.03),
    }
    assert grafana.panel("Failed requests") == pytest.approx(
        {"web: rate_limited": 0.1, "web: error": 0, "web: aborted": 0, "code, from engine metrics": 0.1},
        abs=0.005,
    )
    assert grafana.panel("Requests", tenant="globex") == {"web": approx_rate(20)}
    assert grafana.panel("Requests by tenant") == {"acme": approx_rate(180), "globex": approx_rate(20)}
    assert grafana.panel("Failed requests by tenant") == pytest.approx({"acme": 0, "globex": 1})
    spans = grafana.panel("Spans")
    assert spans["stored"] > 200 / 600
    assert spans["rejected"] == spans["late requests"] == 0
    assert grafana.panel("Samples")["stored"] > 0


def check_latency(grafana):
    def describe_code(lower, upper, mean):
        return {"code, lower bound": lower, "code, upper bound": upper, "code, mean": mean}

    # The median of equal values is the middle of their bucket.
    expected_by_title = {
        "Time to first token": {"web": 0.275} | describe_code(0.1, 0.25, 0.2),
        "Time per output token": {"web": 0.035} | describe_code(0.01, 0.025, 0.02),
        "Token gap": describe_code(0.01, 0.025, 0.02),
        "End to end": {"web": 0.675} | describe_code(0.3, 0.5, 0.4),
    }
    for title, expected in expected_by_title.items():
        assert grafana.panel(f"{title}, P$percentile", deployment="web|code") == pytest.approx(
            expected, rel=0.01
        )
    assert grafana.panel("Time to first token, P$percentile", deployment="chat").keys() == {"chat"}
    assert grafana.panel("Token gap, P$percentile", simulated="false") == pytest.approx({"real": 0.035})
    tenants = grafana.panel("Time to first token by tenant, P$percentile", percentile="90")
    assert tenants == pytest.approx({"acme": 0.295})
    slowdowns = grafana.panel("Slowdown that load does not explain", deployment="chat")
    assert slowdowns == {"chat on gpu-07": pytest.approx(1 / 0.6, rel=0.2)}
    assert grafana.panel("P99 divided by P50", deployment="web") == {"web: tpot": 1}


def check_objectives(grafana):
    verdicts = grafana.panel("Verdicts")
    assert {"up web breached", "tail-ratio chat breached"} <= verdicts.keys()
    counts = Counter(row.split()[-1] for row in verdicts)
    assert grafana.panel("Objectives breached") == {"": counts["breached"]}
    assert grafana.panel("Objectives without a verdict") == {"": counts["too_little_data"]}
    assert grafana.panel("Error budget left", deployment="web")["up: web"] == pytest.approx(-9)


def check_annotations(grafana):
    def annotate(annotation):
        legend = f"{annotation['titleFormat']} / {annotation['textFormat']}"
        deployment = "code" if annotation["name"] == "Rollouts" else "chat"
        [(text, value)] = grafana.query(annotation["expr"], legend, deployment=deployment).items()
        # Grafana takes such a value for milliseconds. Otherwise it marks the times at which it is above zero.
        return re.sub(r"Incident \d+", "Incident", text), value / 1000 - T0 if annotation.get(
            "useValueForTime"
        ) else value

    assert list(map(annotate, DASHBOARD["annotations"]["list"])) == [
        ("Incident: gpu_neighbor / slowdown on gpu-07 of chat", 1),
        ("Incident began: gpu_neighbor / slowdown on gpu-07 of chat", pytest.approx(300, abs=10)),
        ("Rollout of code / image vllm:v1 to v2", pytest.approx(240, abs=10)),
    ]


def check_variables(grafana):
    choices = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", fill(variable["query"])).groups()
            choices[variable["name"]] = grafana.get(f"label/{label}/values", **{"match[]": selector})
    assert choices == {
        "simulated": ["false", "true"],
        "deployment": ["chat", "code", "web"],
        "tenant": ["acme", "globex"],
    }


@pytest.mark.long
def test_every_query_gives_the_right_values(grafana):
    check_overview(grafana)
    check_traffic(grafana)
    check_latency(grafana)
    check_objectives(grafana)
    check_annotations(grafana)
    check_variables(grafana)

    assert not grafana.unused_queries


def test_panels_do_not_overlap_and_use_only_defined_variables():
    cells = Counter(
        (x, y)
        for place in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(place["x"], place["x"] + place["w"])
        for y in range(place["y"], place["y"] + place["h"])
    )
    used_names = set(re.findall(r"\$\{?([a-z]\w+)", json.dumps(DASHBOARD)))

    assert set(cells.values()) == {1}
    assert max(x for x, _ in cells) == 23
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    assert used_names == {variable["name"] for variable in DASHBOARD["templating"]["list"]}


@pytest.mark.parametrize("at", ["3m", "30m"], ids=["open", "over"])
def test_an_incident_whose_cause_was_revised_is_listed_with_the_last(tmp_path, at):
    first, last = (f'incident="1", cause="{cause}"' for cause in ("cpu_neighbor", "own_load"))
    values = [
        ("active", first, "1 1 stale"),
        ("start_timestamp_seconds", first, "7 7 stale"),
        ("active", last, "_ _ 1 1 0 stale"),
        ("start_timestamp_seconds", last, "_ _ 7 7 7 stale"),
    ]
    input_series = [
        {"series": f'tailgauge_incident_{name}{{{labels}, simulated="true"}}', "values": text}
        for name, labels, text in values
    ]
    check = {"expr": fill(PANELS["Incidents"]["targets"][0]["expr"]), "eval_time": at}
    check["exp_samples"] = [{"labels": f"{{{last}}}", "value": 7000}]
    path = tmp_path / "test.yaml"
    path.write_text(
        json.dumps({"tests": [{"interval": "1m", "input_series": input_series, "promql_expr_test": [check]}]})
    )

    subprocess.run([require(shutil.which("promtool"), "promtool"), "test", "rules", path], check=True)

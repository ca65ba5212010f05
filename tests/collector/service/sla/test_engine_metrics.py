"""Checks the report and the SLA page of two hours in which one deployment's spans start, and one has none."""

import pytest

from tailgauge.model.sla import SlaReport
from tailgauge.model.slo.status import SloSubject
from tailgauge.model.times import SECOND_US, TimeRange
from tailgauge.reports.sla.formats import render_report
from tailgauge.service.pages.sla import load_sla_page
from tailgauge.service.slo.status import compute_slo_statuses
from tests.collector.reports.sla.format_readers import HtmlReport, read_csv_frame, read_pdf_pages
from tests.support.counted_requests import CountedEngine
from tests.support.payloads import T0

SECONDS = 7200
TIME_RANGE = TimeRange(T0 * SECOND_US, (T0 + SECONDS) * SECOND_US)
CONFIG = """
[[objective]]
name = "on-edge"
kind = "latency"
metric = "ttft"
limit = "250ms"
deployment = "*"
contractual = true
[[objective]]
name = "acme"
kind = "latency"
metric = "ttft"
limit = "250ms"
tenant = "acme"
[[objective]]
name = "one-tier"
kind = "latency"
metric = "token_gap"
limit = "22ms"
deployment = "code"
contractual = true
credits = [{ below_percent = 99, credit_percent = 10 }]
[[objective]]
name = "two-tiers"
kind = "latency"
metric = "token_gap"
limit = "22ms"
deployment = "code"
contractual = true
credits = [{ below_percent = 99, credit_percent = 10 }, { below_percent = 80, credit_percent = 25 }]
"""


@pytest.fixture
def harness(start):
    harness = start(CONFIG, T0 + SECONDS)
    shared = {"seconds": SECONDS, "requests_per_second": 0.2, "scrape_seconds": 30}
    chat = CountedEngine(**shared)
    code = CountedEngine(**shared, node="gpu-08", labels={"deployment": "code"}, last_gap_seconds=0.06)
    harness.ingest.accept_samples(chat.make_samples())
    harness.ingest.accept_samples(code.make_samples())
    resource = {"host.name": "gpu-07", "tailgauge.replica": "gpu-07", "tailgauge.tenant": "acme"}
    harness.ingest.accept_traces(chat.make_spans(SECONDS / 2, resource=resource))
    harness.analyze()
    return harness


@pytest.mark.long
def test_the_report_counts_each_request_once_and_shows_bounds_as_bounds(harness):
    report = harness.report(time_range=TIME_RANGE)

    chat, code = (deployment.traffic for deployment in report.deployments)
    assert (chat.requests, chat.untraced_requests, chat.ttft_seconds.count) == (1440, 720, 720)
    assert (code.requests, code.errors, code.ttft_seconds) == (1440, None, None)
    assert (code.bounds.ttft_seconds.p99.lower, code.bounds.ttft_seconds.p99.upper) == (0.1, 0.25)
    assert report.unmonitored == []
    rows = {(row.objective, row.deployment): row for row in report.objectives}
    assert [rows["on-edge", name].verdict for name in ("chat", "code")] == ["met", "met"]
    assert rows["acme", None].verdict == "too_little_data"
    assert rows["one-tier", "code"].budget.label == "10.0 to 100.0× spent"
    one_tier, two_tiers = report.credits
    assert (one_tier.credit_ratio, two_tiers.state) == (0.1, "withheld")
    assert "between 10% and 25%" in two_tiers.reason
    assert "no bucket edge at 0.022 s" in two_tiers.reason

    assert SlaReport.model_validate_json(render_report(report, "json")) == report
    for text in (HtmlReport(report).text, " ".join(read_pdf_pages(render_report(report, "pdf")))):
        assert "the engine's metrics were used for chat (720 of 1,440 requests), code." in text
        assert "0.00 to 90.00%" in text
        assert "100 to 250 ms" in text
    figures = read_csv_frame(report)
    lowest = figures[figures["figure"] == "bounds_ttft_p99_lower_seconds"]
    assert 0.1 in set(lowest["value"])

    tenant_report = harness.report(time_range=TIME_RANGE, tenant="acme")
    assert [deployment.traffic.requests for deployment in tenant_report.deployments] == [720]
    assert tenant_report.verdict == "too_little_data"
    assert any("without a span, whose tenant is unknown" in caveat for caveat in tenant_report.caveats)


@pytest.mark.long
def test_the_burn_down_of_a_breach_follows_the_most_that_can_be_left(harness):
    statuses = compute_slo_statuses(harness.database, harness.now_us())

    page = load_sla_page(harness.database, statuses, "one-tier", SloSubject("code"), harness.now_us())

    points = page.burn_down.points
    assert (points[0][0].timestamp(), points[-1][1]) == (T0, pytest.approx(-9))
    assert page.burn_down.finding.startswith("1,440 to 14,400 of 14,400 token gaps were bad")

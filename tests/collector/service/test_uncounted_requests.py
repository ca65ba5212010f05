"""Requests that were rejected, lost, or stored under no name or the overflow name."""

import json

import pytest

from tailgauge.model.names import OVERFLOW_NAME
from tailgauge.model.sla_captions import standing_basis
from tailgauge_agent.loss_reports import build_loss_report, count_requests
from tests.support.payloads import export, span
from tests.support.timelines import (
    CONTRACT,
    HOUR,
    MONDAY,
    deliver,
    get_report,
    minutes,
    rows_of,
    traffic,
)

END = 8 * HOUR
ACME = CONTRACT + 'tenant = "acme"\n'
NO_ID = {"spanId": "0" * 16}


def served(start=0, end=END, tenant="acme", **more):
    return traffic(minutes(start, end, 0.5), tenant=tenant, **more)


@pytest.fixture
def report_on(pages):
    def collect(config, *payloads):
        watch = pages(config, MONDAY + 60 * (END + 2))
        deliver(watch, *payloads)
        return lambda **parameters: get_report(watch, end=END, **parameters)

    return collect


@pytest.mark.parametrize(
    ("rejected", "verdict", "withheld"),
    [(4, "met", False), (30, "too_little_data", False), (480, "too_little_data", True)],
)
def test_rejected_spans_count_against_coverage_once(report_on, rejected, verdict, withheld):
    broken = served(0, rejected / 2, fields=NO_ID)

    report = report_on(ACME, served(), broken, broken)()

    [row] = rows_of(report)
    assert (row["verdict"], row["withheld"]) == (verdict, withheld)
    assert row["coverage"]["ratio"] == pytest.approx(960 / (960 + rejected))
    assert f"rejected or lost: {rejected} of chat." in " ".join(report["caveats"])


@pytest.mark.long
@pytest.mark.parametrize("whose", [{"tenant": "globex"}, {"tenant": None, "deployment": "code"}])
def test_spans_that_are_plainly_anothers_cost_a_tenant_nothing(report_on, whose):
    report = report_on(ACME, served(), served(**whose), served(fields=NO_ID, **whose))

    assert report(tenant="acme")["verdict"] == "met"


def test_a_breach_outlasts_rejected_spans_that_could_not_undo_it(report_on):
    assert report_on(ACME, served(ttft=5.0), served(fields=NO_ID))()["verdict"] == "breached"


def test_a_tenant_whose_spans_were_all_rejected_is_not_left_out(report_on):
    report = report_on(CONTRACT + 'tenant = "*"', served(), served(tenant="newco", fields=NO_ID))()

    assert [(row["tenant"], row["verdict"]) for row in rows_of(report)] == [
        ("acme", "met"),
        ("newco", "too_little_data"),
    ]


def test_a_loss_that_a_tap_reports_counts_once_in_whichever_batch_it_comes(report_on):
    loss = build_loss_report(count_requests(served(0, 15, tenant=None)))
    again = export([span(MONDAY)])
    again.resource_spans.extend(loss.resource_spans)

    report = report_on(ACME, served(), loss, again)

    assert [(row["verdict"], row["coverage"]["lost"]) for row in rows_of(report())] == [
        ("too_little_data", 30)
    ]
    assert rows_of(report(tenant="acme"))[0]["coverage"]["lost"] is None


@pytest.mark.long
@pytest.mark.parametrize(
    ("acme_from", "overflow_ttft", "verdict"),
    [(200, 5.0, "too_little_data"), (200, 0.2, "met"), (0, 5.0, "met")],
)
def test_bad_overflow_requests_count_against_a_name_that_came_after_them(
    report_on, acme_from, overflow_ttft, verdict
):
    overflow = served(100, 200, tenant=OVERFLOW_NAME, ttft=overflow_ttft)

    report = report_on(ACME, served(tenant="globex"), overflow, served(acme_from))

    assert report()["verdict"] == report(tenant="acme")["verdict"] == verdict
    assert "200 requests came past the limit on names" in " ".join(report()["caveats"])


@pytest.mark.parametrize("config", [ACME, CONTRACT])
def test_a_contract_is_not_met_while_its_tenant_label_is_missing(report_on, config):
    report = report_on(config, served(0, 300), served(300, END, tenant=None, ttft=5.0))

    own, fleet = report(tenant="acme"), report()

    assert own["verdict"] == "too_little_data"
    assert "chat had requests without a tenant" in " ".join(own["caveats"])
    assert "360" not in json.dumps(
        [own["reasons"], own["caveats"], own["deployments"][0]["requests_without_tenant"]]
    )
    assert fleet["deployments"][0]["requests_without_tenant"] == 360
    assert "The tenant label went missing in chat from 14 Sep 05:00 UTC" in " ".join(fleet["caveats"])


def test_one_tap_of_two_losing_the_label_is_noticed(report_on):
    report = report_on(ACME, served(), served(0, 120), served(120, END, tenant=None, ttft=5.0))

    assert report()["verdict"] == "too_little_data"


@pytest.mark.parametrize("acme_until", [END, 200])
def test_traffic_that_was_always_anonymous_is_shown_and_leaves_the_verdict(pages, acme_until):
    watch = pages(ACME, MONDAY + 60 * END)
    deliver(watch, served(0, acme_until), served(tenant=None, ttft=5.0))

    page = watch.page("sla")

    assert [row["verdict"] for row in page["standings"] if row["contractual"]] == ["met"]
    assert page["caveats"] == [
        "Requests without a tenant count toward no tenant's objectives or credits: 960 in chat."
    ]


def test_a_standing_says_how_many_requests_lack_the_figure(pages):
    watch = pages(ACME.replace('"ttft"', '"tpot"'), MONDAY + 60 * END)
    deliver(watch, served(), served(0, 100, tokens=1))

    [standing] = watch.standings("first-token")

    assert "Not judged, for lack of the figure: 200 requests." in standing_basis(standing)

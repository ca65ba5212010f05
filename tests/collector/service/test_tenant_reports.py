"""What the operator is shown of its tenants' credits, and what a tenant is not shown of the operator."""

import json

import pytest

from tailgauge.model.sla_report import Report
from tests.collector.reports.reading import Page
from tests.support.access import bearer, guarded
from tests.support.payloads import span
from tests.support.timelines import (
    CONTRACT,
    DAY,
    MONDAY,
    deliver,
    get_report,
    minutes,
    rfc3339,
    traffic,
)

END = 120
WEEK = "2026-W38"
REASON = "Moving globex off the leaking rack"
INTERNAL = f"""
reports.tenants = ["acme"]
maintenance = [{{ reason = "{REASON}", start = {rfc3339(10)}, end = {rfc3339(20)} }}]
{CONTRACT.replace("first-token", "Globex-escalation")}
{CONTRACT.replace("first-token", "acme-first-token")}
"""


def tenant_traffic(tenant, count, slow=0):
    times = minutes(0, END, END / count)
    return traffic(times[:slow], tenant=tenant, ttft=5.0), traffic(times[slow:], tenant=tenant)


def test_the_operator_sees_each_credit_as_the_tenants_own_report_has_it(pages):
    watch = pages(CONTRACT, MONDAY + 60 * END)
    deliver(watch, *tenant_traffic("acme", 120, 20), *tenant_traffic("initech", 120, 3))
    deliver(watch, *tenant_traffic("globex", 2400))

    fleet, page = get_report(watch, end=END), watch.page("sla")

    owed = {credit["tenant"]: credit for credit in fleet["credits"] if credit["credit_ratio"]}
    assert {tenant: credit["credit_ratio"] for tenant, credit in owed.items()} == {
        "acme": 0.25,
        "initech": 0.1,
    }
    for tenant, credit in owed.items():
        [own] = get_report(watch, end=END, tenant=tenant)["credits"]
        assert own | {"tenant": tenant, "subject": f"chat, tenant {tenant}"} == credit
    assert fleet["verdict"] == "met"
    assert all(shown["headline"].endswith("credit is owed to 2 tenants.") for shown in (fleet, page))
    assert {credit["tenant"]: credit["credit_ratio"] for credit in page["credits"]} == {
        "acme": 0.25,
        "initech": 0.1,
    }
    assert "None is due" not in Page(Report.model_validate(fleet)).text


def test_a_tenant_is_given_no_internal_text_even_from_a_stored_report(start, sql):
    watch = start(INTERNAL, MONDAY + 60 * (7 * DAY + END))
    deliver(watch, *tenant_traffic("acme", 240, 40), *tenant_traffic("globex", 240))
    watch.analyse()
    with guarded(watch) as collector:

        def get(path, kind, **parameters):
            headers = bearer(collector.tokens[kind])
            return (
                collector.http.get(f"/api/v1/{path}", params=parameters, headers=headers)
                .raise_for_status()
                .text
            )

        fleet = get("report", "read", week=WEEK)
        given = [
            get("report", "read", week=WEEK, tenant="acme"),
            get("report", "tenant:acme", week=WEEK, revision=1),
            get("report", "tenant:acme", week=WEEK, format="csv"),
            get("report", "tenant:acme", month="2026-09"),
        ]
        deliver(watch, traffic([7 * DAY + 1], tenant="acme"))
        given.append(get("objectives", "tenant:acme"))

    assert REASON in fleet
    assert REASON in sql("SELECT document FROM reports WHERE tenant = 'acme'")[0][0]
    assert [exclusion["requests"] for exclusion in json.loads(given[0])["exclusions"]] == [20]
    for text in given:
        assert "globex" not in text.lower()
        assert "acme-first-token" in text
        assert "shared-latency-1" in text


def test_a_kept_preview_has_the_same_figures_later_and_only_for_its_tenant(pages):
    watch = pages(CONTRACT, MONDAY + 60 * END)
    deliver(watch, *tenant_traffic("acme", 120), *tenant_traffic("globex", 120))
    first = get_report(watch, tenant="acme", keep_preview=True)
    deliver(watch, *tenant_traffic("acme", 120))
    watch.now += 90

    def again(tenant):
        return watch.http.get("/api/v1/report", params={"preview_id": first["preview_id"], "tenant": tenant})

    assert again("acme").json() == first
    assert again("globex").status_code == 404


@pytest.mark.parametrize("is_quick", [True, False])
def test_the_sla_page_is_current_or_says_how_old_it_is(pages, monkeypatch, is_quick):
    watch = pages(CONTRACT, MONDAY + 60 * END)
    deliver(watch, *tenant_traffic("acme", 120))
    watch.run("budgets")
    monkeypatch.setattr("tailgauge.service.budgets._MAX_WAIT_SECONDS", 600 * is_quick, raising=False)
    deliver(watch, traffic(minutes(END, END + 5, 0.1), ttft=5.0))
    watch.now += 300

    page = watch.page("sla")

    assert page["standings"][0]["verdict"] == ("breached" if is_quick else "met")
    assert ("are 5 min old" in page["staleness"]) is not is_quick


@pytest.mark.parametrize("simulated", [True, False])
def test_a_credit_says_whether_it_rests_on_simulated_data(pages, simulated):
    watch = pages(CONTRACT, MONDAY + 60)
    slow = [span(MONDAY + 10, {"tailgauge.tenant": "acme"}, ttft=5.0) for _ in range(120)]
    watch.send(slow, tailgauge_simulated=simulated)

    assert [credit["simulated"] for credit in watch.page("sla")["credits"]] == [simulated] * 2

"""The set-up page shows requests without a tenant, and requests that were lost."""

import pytest

from tailgauge_agent.loss_reports import build_loss_report, count_requests
from tests.support.compliance import FIRST_TOKEN
from tests.support.payloads import T0, export, span

FOR_ACME = FIRST_TOKEN + 'tenant = "acme"\n'
TAP = {"tailgauge_vantage": "gateway", "tailgauge_source": "tap", "tailgauge_deployment": "chat"}


def check(watch, title):
    [found] = [check for check in watch.page("setup")["checks"] if check["title"] == title]
    return found


def tapped(count, tenant):
    extra, fields = {"tailgauge.tenant": tenant}, {"name": "tailgauge.request"}
    return [span(T0 + second, extra, fields) for second in range(count)]


@pytest.mark.parametrize(
    ("config", "named", "progress", "words"),
    [
        (FOR_ACME, 0, "missing", "40 of 40 in chat"),
        (FOR_ACME, 30, "partly", "10 of 40 in chat"),
        (FIRST_TOKEN, 30, "partly", "10 of 40 in chat"),
        (FIRST_TOKEN, 0, "done", "40 of 40 in chat. No objective needs one"),
        (FOR_ACME, 40, "done", "Every request"),
    ],
    ids=["mistyped", "one tap of two", "no contract yet", "no tenants", "all named"],
)
def test_requests_without_a_tenant_are_shown(pages, config, named, progress, words):
    watch = pages(config, now=T0 + 60)
    watch.send([span(T0 + second) for second in range(40)])  # An engine's own spans never have one.
    watch.send(tapped(named, "acme") + tapped(40 - named, None), **TAP)

    tenants = check(watch, "Tenants")

    assert (tenants["progress"], words in tenants["finding"]) == (progress, True)


def test_lost_requests_are_shown(pages):
    watch = pages(now=T0 + 60)
    watch.send([span(T0 + 1)])
    watch.ingest.traces(build_loss_report(count_requests(export(tapped(7, None)))))

    arriving = check(watch, "Spans arriving")

    assert (arriving["progress"], "not kept: 7 " in arriving["finding"]) == ("partly", True)

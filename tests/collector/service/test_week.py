"""A week with a clock change, through Postgres, against pandas on the raw requests."""

from contextlib import closing

import numpy as np
import pandas as pd
import psycopg
import pytest

from tailgauge.reports.sla.formats import render
from tailgauge.store.database import Database
from tests.collector.reports.reading import Page, figure, frame, pdf_pages, records, workbook
from tests.conftest import url_of
from tests.support.compliance import FAILED, Watch, unix
from tests.support.payloads import span

ZONE, WEEK = "Europe/Berlin", "2026-W43"
START, END = unix("2026-10-19T00:00+02"), unix("2026-10-26T00:00+01")
CLOSED = unix("2026-10-21T02:10+02"), unix("2026-10-21T07:45+02")
CONFIG = """
sla.zone = "Europe/Berlin"
costs.per_gpu_hour = 2.5
reports.tenants = "*"
maintenance = [
  { reason = "Driver", deployment = "chat", start = 2026-10-21T02:10:00, end = 2026-10-21T07:45:00 },
  { reason = "globex", deployment = "globex-own", start = 2026-10-22T02:00:00, end = 2026-10-22T03:00:00 },
]
[[objective]]
name = "first-token"
kind = "latency"
metric = "ttft"
limit = "1s"
contractual = true
period = "week"
credits = [{ below_percent = 99, credit_percent = 10 }, { below_percent = 80, credit_percent = 25 }]
[[objective]]
name = "short-prompts"
kind = "goodput"
ttft = "800ms"
tpot = "30ms"
tenant = "*"
prompt_tokens_below = 2048
[[objective]]
name = "globex-speed"
kind = "tokens_per_second"
at_least = 40
tenant = "globex"
"""


def raw_requests(count=6000):
    rng = np.random.default_rng(5)
    # Counting goes by the hour, so few are used: around midnights, windows and the clock change.
    hours = [
        *(24 * day + hour for day in range(8) for hour in (-1, 0)),
        50,
        52,
        55,
        74,
        146,
        147,
        169,
        -168,
        -169,
        -40,
    ]
    ends = (START + 3600 * (rng.choice(hours, count) + rng.random(count))).round(3)
    ends[:6] = [START - 0.001, START, END - 0.001, END, *CLOSED]
    raw = pd.DataFrame(
        {
            "end": ends,
            "deployment": rng.choice(["chat", "globex-own"], count, p=[0.7, 0.3]),
            "tenant": rng.choice(["acme", "globex"], count),
            "ttft": rng.lognormal(-1, 0.6, count).round(4),
            "tpot": rng.lognormal(-3.9, 0.2, count).round(5),
            "tokens": rng.integers(2, 400, count),
            "prompt": rng.integers(10, 4000, count),
            "failed": rng.random(count) < 0.01,
        }
    )
    raw.loc[:5, "deployment"] = "chat"
    raw.loc[raw.deployment == "globex-own", "tenant"] = "globex"
    raw["e2e"] = raw.ttft + raw.tpot * (raw.tokens - 1)
    raw["day"] = pd.to_datetime(raw.end, unit="s", utc=True).dt.tz_convert(ZONE).dt.date
    moving = raw.end.between(unix("2026-10-22T02:00+02"), unix("2026-10-22T03:00+02"), "left")
    raw["excluded"] = np.where(raw.deployment == "chat", raw.end.between(*CLOSED, "left"), moving)
    return raw


RAW = raw_requests()
THIS, LAST = (RAW[RAW.end.between(*edges, "left")] for edges in ((START, END), (START - 7 * 86400, START)))


@pytest.fixture(scope="module")
def watch(postgres, migrated_template, tmp_path_factory):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE week TEMPLATE {migrated_template}")
    with closing(Database(url_of(postgres, "week"))) as database:
        watch = Watch(database, tmp_path_factory.mktemp("week"), CONFIG, END + 1800)
        for name, rows in RAW.groupby("deployment"):
            spans = [
                span(
                    row["end"],
                    {"tailgauge.tenant": row["tenant"]},
                    FAILED if row["failed"] else None,
                    **{key: row[key] for key in ("ttft", "tpot", "tokens", "prompt")},
                )
                for row in rows.to_dict("records")
            ]
            watch.send(spans, service_name=name)
            watch.send(spans[:500], service_name=name)
        yield watch


@pytest.fixture(scope="module")
def fleet(watch):
    return watch.report()


def assert_traffic(traffic, rows):
    served = rows[~rows.failed]
    assert (traffic.requests, traffic.errors or 0) == (len(rows), rows.failed.sum())
    assert (traffic.prompt_tokens, traffic.output_tokens) == (rows.prompt.sum(), rows.tokens.sum())
    for metric in ("ttft", "tpot", "e2e"):
        figures = getattr(traffic, f"{metric}_seconds")
        assert [figures.p50, figures.p90, figures.p95, figures.p99] == pytest.approx(
            served[metric].quantile([0.5, 0.9, 0.95, 0.99]).tolist(), rel=0.01
        )


def counts(standing, rows):
    """Good and all, by the objective's own words."""
    rows = rows[~rows.excluded]
    for name in ("deployment", "tenant"):
        rows = rows[rows[name] == getattr(standing, name)] if getattr(standing, name) else rows
    rows = rows[rows.prompt < 2048] if standing.objective == "short-prompts" else rows
    good = {
        "first-token": rows.ttft <= 1,
        "short-prompts": (rows.ttft <= 0.8) & (rows.tpot <= 0.03),
        "globex-speed": rows.tpot <= 1 / 40,
        "tail-ratio": rows.tpot <= 1.15 * rows.tpot[~rows.failed].median(),
    }[standing.objective]
    return (good & ~rows.failed).sum(), len(rows)


@pytest.mark.parametrize("tenant", [None, "acme", "globex"])
def test_every_figure_matches_pandas(watch, tenant):
    report = watch.report(tenant=tenant)
    this, last = (rows[rows.tenant == tenant] if tenant else rows for rows in (THIS, LAST))

    assert (report.week, report.start.timestamp(), report.end.timestamp()) == (WEEK, START, END)
    assert [one.name for one in report.deployments] == sorted(set(this.deployment))
    for deployment in report.deployments:
        own = this[this.deployment == deployment.name]
        assert_traffic(deployment.traffic, own)
        assert_traffic(deployment.previous, last[last.deployment == deployment.name])
        for day, (date, rows) in zip(deployment.days, own.groupby("day"), strict=True):
            assert day.day == date
            assert_traffic(day, rows)
    assert len(report.objectives) == {None: 7, "acme": 3, "globex": 6}[tenant]
    for standing in report.objectives:
        assert (standing.good, standing.total) == counts(standing, this)
        assert (standing.previous.good, standing.previous.total) == counts(standing, last)
        assert [(day.good, day.total) for day in standing.days] == [
            counts(standing, rows) for _, rows in this.groupby("day")
        ]
    assert sum(one.requests for one in report.exclusions) == this.excluded.sum()


def test_only_contractual_objectives_drive_the_headline_and_credits(fleet):
    assert fleet.headline == "2 of 2 contractual objectives were breached."
    assert {(one.objective, one.state, one.credit_ratio) for one in fleet.credits} == {
        ("first-token", "due", 0.1)
    }
    assert [one.subject for one in fleet.credits] == [
        *("chat", "globex-own"),
        *("chat, tenant acme", "chat, tenant globex", "globex-own, tenant globex"),
    ]
    assert any(line.startswith("tail-ratio is not contractual, and was breached") for line in fleet.caveats)


def test_every_format_gives_pandas_count(fleet):
    good, total = counts(fleet.objectives[0], THIS)

    assert figure(frame(fleet), "objectives", "good")["value"].astype(int).iloc[0] == good
    assert {"Good": good, "Total": total}.items() <= records(workbook(fleet)["Objectives"])[0].items()
    for text in (Page(fleet).text, " ".join(pdf_pages(render(fleet, "pdf")))):
        assert f"{good:,} of {total:,}" in text


def test_a_tenants_report_holds_nothing_about_another(watch, fleet):
    report = watch.report(tenant="acme")
    cells = [str(cell.value) for sheet in workbook(report) for row in sheet.iter_rows() for cell in row]
    texts = [render(report, kind).decode() for kind in ("json", "csv", "html")]

    assert "globex" in fleet.model_dump_json()
    for text in [*texts, " ".join(cells), " ".join(pdf_pages(render(report, "pdf")))]:
        assert "acme" in text
        assert "globex" not in text

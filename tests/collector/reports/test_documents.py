import base64
import io
from datetime import UTC, datetime, timedelta

import pypdf
import pytest

from tailgauge.model.units import format_attainment, format_seconds
from tailgauge.reports.sla import figures
from tailgauge.reports.sla.formats import render
from tailgauge.reports.sla.wording import Wording, number
from tests.collector.reports import sample_reports as samples
from tests.collector.reports.reading import Page, figure, frame, pdf_pages, records, workbook

IN_NO_FONT = "\U0010fffd"
NAMES = [*samples.MARKUP, *samples.SCRIPTS, samples.LONG, f"gpu{IN_NO_FONT}", "a\u202eb"]


@pytest.fixture(scope="module")
def small():
    report = samples.report()
    # Over the hour that comes twice.
    report.incidents[0].start = datetime(2026, 10, 25, 0, 30, tzinfo=UTC)
    report.incidents[0].end = datetime(2026, 10, 25, 1, 40, tzinfo=UTC)
    return report, render(report, "pdf"), Page(report)


@pytest.fixture(scope="module")
def awful():
    report = samples.report(NAMES, 1, 2, 1, tenant='#panic("x")', issuer="</title><script>", simulated=True)
    return render(report, "pdf"), Page(report)


def test_the_first_page_says_whose_report_it_is_whether_it_was_met_and_why(small):
    report, pdf, _ = small
    first = pdf_pages(pdf)[0]
    about = [
        "Example Inference Ltd",
        "acme",
        "2026-W43",
        "19 Oct to 25 Oct 2026",
        "Europe/Berlin",
        "Revision 1",
    ]
    findings = ["Breached", report.headline, *report.reasons, *report.caveats, "10% of the fee is due"]
    assert [text for text in [*about, *findings, "3. tail-ratio"] if text not in first] == []


def test_all_formats_agree_on_the_figures(small):
    report, pdf, page = small
    table, book, text = frame(report), workbook(report), " ".join(pdf_pages(pdf))
    for position, row in enumerate(records(book["Objectives"])):
        ratio = figure(table, "objectives", "attainment_ratio")["value"].iloc[position]
        attained = format_attainment(ratio, row["Target ratio"])
        assert page.row(f"{position + 1}. {row['Objective']}")[1:3] == [row["Verdict label"], attained]
        for shown in (f"Attained {attained}", f"{row['Good']:,} of {row['Total']:,}"):
            assert shown in text
            assert shown in page.text

    days, (this, previous) = records(book["Traffic days"]), records(book["Traffic"])
    for label, row in (("Tue 20 Oct", days[1]), ("This week", this), ("Last week", previous)):
        latencies = [
            format_seconds(row[f"{latency} {percentile} seconds"])
            for latency in ("TTFT", "TPOT", "Token gap", "E2E")
            for percentile in ("P50", "P99")
        ]
        cells = [label, f"{row['Requests']:,}", str(row["Errors"]), *latencies]
        assert page.row(label) == cells
        assert " ".join(cells) in text
    assert "chat 98% 336.0 161.3 1.96 872.26 10.62" in text


def test_an_incident_over_a_clock_change_keeps_its_length(small):
    assert small[2].row("Sun 25 Oct 02:30 CEST")[1] == "1 h 10 min"


def test_the_same_report_gives_the_same_pdf(small):
    report, pdf, _ = small
    assert render(report, "pdf") == pdf
    assert pypdf.PdfReader(io.BytesIO(pdf)).metadata.creation_date == report.made_at


def test_both_have_charts_and_a_day_without_data_is_a_gap(small):
    report, pdf, page = small
    images = [attributes["src"].partition(",")[2] for tag, attributes in page.tags if tag == "img"]
    assert ["TTFT, ms" in base64.b64decode(image).decode() for image in images] == [False, True]
    assert "TTFT, ms" in " ".join(pdf_pages(pdf))
    assert page.row("Wed 21 Oct")[1:3] == ["no data", ""]
    days = Wording(report).days
    for chart in (
        figures.attainment_by_day([(1, report.objectives[0])], days),
        figures.percentiles_by_day(report.deployments[0], days, "Last week"),
    ):
        assert {row["day"] for row in chart.spec["datasets"]["rows"] if row["value"] is None} == {
            "2026-10-21"
        }


def test_names_stay_text_in_the_page_which_loads_nothing(awful):
    _, page = awful
    assert set(NAMES[:-1]) | {"a[U+202E]b"} <= {row[0] for row in page.rows if row}
    assert not {"script", "link", "iframe", "svg"} & {tag for tag, _ in page.tags}
    targets = [value for _, each in page.tags for name, value in each.items() if name in ("src", "href")]
    assert {target[:5] for target in targets} == {"data:", "#sect"}


def test_names_stay_text_in_the_pdf_and_every_script_has_glyphs(awful):
    pdf, _ = awful
    text = "".join(pdf_pages(pdf)).replace(" ", "")
    # Extraction does not undo the shaping of Arabic and Hindi.
    plain = [name for name in NAMES[:-2] if name not in ("نموذج الدردشة", "हिन्दी मॉडल")]
    assert [name for name in [*plain, '#panic("x")'] if name.replace(" ", "") not in text] == []
    assert {part[:6].partition("]")[0] for part in text.split("[U+")[1:]} == {"10FFFD", "202E"}
    pages = pypdf.PdfReader(io.BytesIO(pdf)).pages
    fonts = " ".join(
        font["/BaseFont"] for page in pages for font in map(_object, page["/Resources"]["/Font"].values())
    )
    assert all(
        script in fonts for script in ("NotoSansArabic", "NotoSansDevanagari", "NotoSansCJK", "NotoEmoji")
    )
    assert not any("/Annots" in page for page in pages)


def _object(reference):
    return reference.get_object()


def test_simulated_data_is_labelled_on_every_page_and_real_data_on_none(awful, small):
    assert all("Simulated data" in page for page in pdf_pages(awful[0]))
    assert "Simulated data" in awful[1].text
    assert "imulated" not in " ".join([*pdf_pages(small[1]), small[2].text])


def test_unknowns_read_unknown():
    page = Page(samples.unknowns())
    assert page.row("1. first-token")[1] == "withheld"
    assert page.row("2. availability")[1:] == ["too little data", "unknown", "99.9%", "unknown", "unknown"]
    week = page.row("This week")
    assert [week[2], *week[7:9]] == ["unknown"] * 3
    assert page.row("first-token")[1:3] == ["withheld", "unknown"]
    assert "The credit is withheld" in page.text
    assert "No figures of energy or cost" in page.text
    assert "n/a" not in page.text


def test_a_large_fleet_keeps_its_first_page_and_says_what_it_cut():
    report = samples.fleet()
    report.deployments[3].simulated = True
    pages = pdf_pages(render(report, "pdf"))
    text = " ".join(pages)
    breached = sum(each.verdict == "breached" for each in report.objectives)
    assert f"In all: {breached} breached, {100 - breached} met." in pages[0]
    assert all(finding in text for finding in report.reasons + report.caveats)
    assert "100. goodput" in text
    assert "Shown: 40 of 300 incidents, the longest." in text
    assert f"No. {max(report.incidents, key=lambda each: each.end - each.start).id}." in text
    assert "Simulated data in part" in pages[-1]
    assert "llama-3.1-70b-eu-03 (simulated)" in text
    assert "llama-3.1-70b-eu-04 (simulated)" not in text
    assert all(f"Page {position} of {len(pages)}" in page for position, page in enumerate(pages, 1))


def test_an_empty_report_says_so_in_each_section():
    report = samples.empty()
    for text in (" ".join(pdf_pages(render(report, "pdf"))), Page(report).text):
        assert "Too little data" in text
        assert "Preview" in text
        assert "Incidents No incident was recorded" in text
        assert "Exclusions Nothing was excluded" in text
        assert "Coverage No request was recorded" in text


@pytest.mark.parametrize(
    ("length", "dates", "days"),
    [
        (timedelta(1), "19 Oct 2026", 1),
        (timedelta(92), "19 Oct 2026 to 18 Jan 2027", 92),
        (timedelta(hours=25), "19 Oct 2026, 00:00 CEST to 20 Oct 2026, 01:00 CEST", 2),
    ],
)
def test_a_range_is_named_by_what_it_holds(length, dates, days):
    wording = Wording(samples.empty().model_copy(update={"week": None, "end": samples.START + length}))
    assert (wording.period, len(wording.days)) == (dates, days)


def test_a_small_cost_does_not_read_as_nothing():
    assert [number(cost, 2) for cost in (0.00042, 0, 1234.5)] == ["0.000420", "0.00", "1,234.50"]

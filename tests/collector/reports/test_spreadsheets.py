import subprocess
import sys
from datetime import UTC, datetime

import pytest

from tailgauge.model.sla_report import Report
from tailgauge.reports.sla.formats import render
from tailgauge_agent.errors import TailgaugeError
from tests.collector.reports import sample_reports as samples
from tests.collector.reports.reading import figure, frame, records, workbook

NAMES = [*samples.MARKUP, *samples.SCRIPTS, samples.LONG, "\t=1+1", 'a,"b"\n=1+1', "007"]


def numbers_in(value):
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in numbers_in(item)]
    return [float(value)] if type(value) in (int, float) else []


def test_json_reads_back_as_the_same_report():
    report = samples.report(NAMES, 1)
    assert Report.model_validate_json(render(report, "json")) == report


def test_csv_and_xlsx_hold_every_number_of_the_report_unrounded():
    report = samples.report(("chat", "code"), 5, 60, tenant=None)
    wanted = sorted(numbers_in(report.model_dump(exclude={"incidents": {"__all__": {"id"}}})))
    # Each day of an objective repeats its version.
    wanted = sorted(wanted + [each.version for each in report.objectives for _ in each.days])
    cells = [value for sheet in workbook(report) for row in sheet.values for value in row]
    assert sorted(frame(report)["value"].dropna()) == pytest.approx(wanted, rel=1e-12)
    assert sorted(numbers_in(cells)) == pytest.approx(wanted, rel=1e-12)


def test_figures_stand_under_their_own_names():
    report = samples.report(("chat", "code"))
    table, book, code = frame(report), workbook(report), report.deployments[1]
    good = [each.good for each in report.objectives]
    assert list(figure(table, "objectives", "good")["value"]) == good
    assert [row["Good"] for row in records(book["Objectives"])] == good
    assert set(figure(table, "objectives", "good", "previous")["value"]) == {399_871}

    p99 = figure(table, "traffic_days", "ttft_p99_seconds").set_index(["deployment", "day"])["value"]
    assert p99["code", "2026-10-20"] == pytest.approx(code.days[1].ttft_seconds.p99)
    before = figure(table, "traffic", "tpot_p50_seconds", "previous").set_index("deployment")["value"]
    assert before["code"] == pytest.approx(code.previous.tpot_seconds.p50)
    day = records(book["Traffic days"])[8]
    assert (day["Deployment"], day["Day"].date()) == ("code", code.days[1].day)
    assert day["TTFT P99 seconds"] == pytest.approx(code.days[1].ttft_seconds.p99)


def test_times_are_in_the_reports_zone_on_both_sides_of_a_clock_change():
    report = samples.report(incidents=1)
    report.incidents[0].start = datetime(2026, 10, 25, 0, 30, tzinfo=UTC)
    report.incidents[0].end = datetime(2026, 10, 25, 1, 40, tzinfo=UTC)
    table = frame(report)
    assert figure(table, "incidents", "start")["text"].item() == "2026-10-25T02:30:00+02:00"
    assert figure(table, "incidents", "end")["text"].item() == "2026-10-25T02:40:00+01:00"
    assert records(workbook(report)["Incidents"])[0]["End"].isoformat() == "2026-10-25T02:40:00"


def test_names_are_never_formulas_or_links_in_the_workbook():
    book = workbook(samples.report(NAMES, 1, tenant="=1+1", issuer="=A1"))
    assert [row["Deployment"] for row in records(book["Coverage"])] == NAMES
    cells = [cell for sheet in book for row in sheet.iter_rows() for cell in row]
    assert not [cell.value for cell in cells if cell.data_type == "f" or cell.hyperlink]
    assert {sheet.freeze_panes for sheet in book} == {"B3"}


def test_csv_guards_names_reversibly_and_leaves_negative_numbers_alone():
    report = samples.report(["chat", *NAMES], 1, tenant="=1+1", issuer="=A1")
    table = frame(report)
    texts = table.drop(columns=["row", "value", "simulated"]).stack().dropna()
    assert not texts.str.match(r"\s*[=+@-]").any()
    assert list(figure(table, "coverage", "ratio")["deployment"].str.removeprefix("'"))[1:] == NAMES
    assert figure(table, "objectives", "budget_left_ratio")["value"].iloc[0] < 0
    assert render(report, "csv").startswith(b"\xef\xbb\xbf")


def test_unknown_is_said_and_is_not_zero():
    report = samples.unknowns()
    table, book = frame(report), workbook(report)
    for name in (("traffic", "errors"), ("energy_and_cost", "cost"), ("credits", "credit_ratio")):
        assert figure(table, *name)["value"].isna().all()
        assert figure(table, *name)["text"].item() == "unknown"
    latency, availability = records(book["Objectives"])
    assert latency["Verdict label"] == "withheld"
    assert availability["Attainment ratio"] == availability["Previous good"] == "unknown"
    assert availability["Limit"] is availability["Observed"] is None


def test_a_tenants_tables_have_no_column_that_tells_of_others():
    of_others = {"replica", "summary", "spans", "finished", "coverage_spans"}
    assert of_others <= set(frame(samples.report(tenant=None))["figure"])
    assert not of_others & set(frame(samples.report())["figure"])


@pytest.mark.parametrize("simulated", [True, False])
def test_simulated_data_is_labelled_on_every_sheet_and_line(simulated):
    report = samples.report(simulated=simulated)
    assert {sheet["A1"].value.startswith("Simulated data") for sheet in workbook(report)} == {simulated}
    assert set(frame(report)["simulated"]) == {simulated}


def test_an_empty_report_keeps_its_sheets_and_headings():
    book = workbook(samples.empty())
    assert book.sheetnames == workbook(samples.report()).sheetnames
    assert book["Incidents"]["A2"].value == "ID"
    assert figure(frame(samples.empty()), "summary", "verdict")["text"].item() == "too_little_data"


def test_the_workbook_is_dated_by_the_report_and_not_by_the_clock():
    report = samples.report()
    assert render(report, "xlsx") == render(report, "xlsx")
    assert workbook(report).properties.modified.isoformat() == "2026-10-26T05:00:00"


def test_a_csv_loads_no_heavy_library():
    program = (
        "import sys; from tailgauge.reports.sla.formats import Report, render;"
        "render(Report.model_validate_json(sys.stdin.read()), 'csv'); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], input=render(samples.empty(), "json"))
    assert not {"altair", "typst", "vl_convert", "xlsxwriter"} & set(loaded.decode().split())


def test_another_format_is_refused_by_name():
    with pytest.raises(TailgaugeError, match="'docx' is not a format"):
        render(samples.empty(), "docx")

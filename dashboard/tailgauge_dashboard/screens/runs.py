"""The page to compare and certify: it lists stored benchmark runs, takes uploads, and shows a single run."""

from collections.abc import Sequence
from functools import partial

import streamlit as st

from tailgauge.model.benchmarks.certificate_captions import (
    LATENCY_LABELS,
    describe_capacity,
    format_throughput,
)
from tailgauge.model.benchmarks.certificates import Certificate, LevelResult
from tailgauge.model.benchmarks.comparison_captions import describe_side
from tailgauge.model.benchmarks.comparisons import SideSummary
from tailgauge.model.benchmarks.runs import MAX_RUN_MEBIBYTES, RunEntry, StoredRun
from tailgauge.model.latency.captions import format_percentile
from tailgauge.model.latency.summary import Latency
from tailgauge.model.units import format_count
from tailgauge_agent.shared.errors import TailgaugeError
from tailgauge_dashboard.components import actions
from tailgauge_dashboard.components.cards import (
    render_name_cell,
    render_simulated_badge,
    render_verdict_badge,
)
from tailgauge_dashboard.components.context import PageContext
from tailgauge_dashboard.components.layout import PageLayout
from tailgauge_dashboard.components.markup import (
    Html,
    bullet_list,
    confirmation,
    draw,
    lead,
    link,
    muted,
    notice,
    section,
    tag,
    text_with_code,
)
from tailgauge_dashboard.components.slo_tables import render_slo_table
from tailgauge_dashboard.components.tables import CsvRecord, HtmlColumn, RowLimit, render_table
from tailgauge_dashboard.screens.comparison import draw_comparison

_MAX_RUN_ROWS = 15
_ACCEPTED_FORMATS = (
    "Results of vLLM, SGLang, GuideLLM, AIPerf, GenAI-Perf, llmperf or `tailgauge certify`, traces, or a"
    " table of requests. Only their figures are kept."
)
_LEVEL_CSV_FIELDS = (
    "name",
    "verdict",
    "requests",
    "failures",
    "output_tokens_per_second",
    "goodput_per_second",
    "reason",
)


def draw_page() -> None:
    PageLayout("runs", has_range=False).draw_part(_draw_run_or_list, refresh=False)


def _draw_run_or_list(context: PageContext) -> None:
    """Draws the run that the URL names. Without one, it draws the comparison, the list and the uploader."""
    runs = context.client.list_runs().runs
    requested_id = context.url.get("run")
    if entry := next((run for run in runs if str(run.id) == requested_id), None):
        _draw_run(context.client.get_run(entry.id), context)
        return
    # If the run has just been deleted on this page, the deletion's outcome says so instead.
    is_unknown_run = requested_id and not actions.has_outcome("delete")
    if runs:
        latest = f"The latest is {runs[0].name}. {runs[0].headline}."
    else:
        latest = "Upload a benchmark's file to begin."
    draw(
        tag("h1", "Compare and certify"),
        notice(f"There is no run {requested_id}.") if is_unknown_run else "",
        lead(f"{format_count(len(runs), 'run')} stored. {latest}"),
    )
    actions.draw_outcome("delete")
    draw_comparison(runs, context)
    draw(
        section("Stored runs"),
        _render_run_table(runs, context) if runs else "",
        tag("p", text_with_code(_ACCEPTED_FORMATS)),
    )
    _draw_uploader(context)
    draw(
        section("Certify an endpoint"),
        tag("p", "This finds the highest load that meets your objectives, and keeps the certificate here:"),
        tag("pre", f"tailgauge certify http://ENDPOINT --config tailgauge.toml --url {context.client.url}"),
    )


def _draw_uploader(context: PageContext) -> None:
    # The only way to empty Streamlit's uploader is to give it a new key, so the key counts the uploads.
    uploader_key = f"upload-{st.session_state.setdefault('uploads', 0)}"

    def store_files() -> None:
        outcomes = [
            _store_file(file.name, file.getvalue(), context) for file in st.session_state[uploader_key]
        ]
        actions.save_outcome("upload", tag("div", *outcomes))
        st.session_state["uploads"] += 1

    st.file_uploader(
        "Benchmark files",
        accept_multiple_files=True,
        key=uploader_key,
        on_change=store_files,
        max_upload_size=MAX_RUN_MEBIBYTES,
        label_visibility="collapsed",
    )
    actions.draw_outcome("upload")


def _store_file(name: str, content: bytes, context: PageContext) -> Html:
    """Sends one uploaded file to the collector, and returns a message on how that went."""
    try:
        entry = context.client.store_run(name, content)
    except TailgaugeError as error:
        return notice(f"{name} was not stored: {error}.")
    requests = format_count(entry.requests, "request")
    return confirmation("Stored as ", _render_run_link(entry, context), f": {requests}.")


def _render_run_link(entry: RunEntry, context: PageContext) -> Html:
    return link(entry.name, context.url.link_to("runs", {"run": str(entry.id)}))


def _render_run_table(runs: Sequence[RunEntry], context: PageContext) -> Html:
    columns: list[HtmlColumn[RunEntry]] = [
        HtmlColumn("Run", lambda run: render_name_cell(_render_run_link(run, context), run.simulated)),
        HtmlColumn("Kind", lambda run: "certificate" if run.is_certificate else "benchmark"),
        HtmlColumn("Verdict", lambda run: tag("div", render_verdict_badge(run.verdict), muted(run.headline))),
        HtmlColumn("Levels", lambda run: f"{len(run.parts):,}", is_numeric=True),
        HtmlColumn("Requests", lambda run: f"{run.requests:,}", is_numeric=True),
        HtmlColumn("Stored", lambda run: context.format_time(run.stored_at)),
    ]
    return render_table("runs", runs, columns, RunEntry.model_dump, RowLimit(_MAX_RUN_ROWS, context.url))


def _draw_run(run: StoredRun, context: PageContext) -> None:
    entry = run.entry
    figures = run.figures
    stored_at = context.format_time(entry.stored_at)
    basis = "by its own objectives" if entry.is_certificate else "by the objectives in force then"
    compare_link = link("Compare it with another", context.url.link_to("runs", {"a": f"run:{entry.id}"}))
    parts = [
        tag("h1", entry.name, " ", render_simulated_badge(entry.simulated)),
        muted(f"Run {entry.id}, stored {stored_at} and judged {basis}. ", compare_link),
        lead(render_verdict_badge(entry.verdict), f"{entry.headline}."),
        *map(notice, figures.warnings),
    ]
    if figures.certificate:
        parts += _render_certificate(figures.certificate)
    if figures.parts:
        parts += [section("Latency"), _render_latency_table([part.side for part in figures.parts], entry)]
    if figures.standings:
        parts += [section("Objectives"), render_slo_table(figures.standings, context)]
    draw(*parts)
    _draw_run_buttons(entry, context)


def _draw_run_buttons(entry: RunEntry, context: PageContext) -> None:
    def delete_run() -> str:
        deleted_entry = context.client.delete_run(entry.id)
        return f"{deleted_entry.name} was deleted."

    with st.container(horizontal=True):
        if entry.is_certificate:
            st.download_button(
                "Download the certificate",
                partial(context.client.get_certificate, entry.id),
                f"certificate-{entry.id}.html",
                "text/html",
                on_click="ignore",
                type="primary",
            )
        with st.popover("Delete this run"):
            st.button("Delete it for good", on_click=actions.make_callback("delete", delete_run))
    actions.draw_outcome("delete")


def _render_certificate(certificate: Certificate) -> list[Html]:
    """Returns a certificate's findings, and a table of the load levels that it tried."""

    def to_csv_record(level: LevelResult) -> CsvRecord:
        return {name: getattr(level, name) for name in _LEVEL_CSV_FIELDS}

    columns: list[HtmlColumn[LevelResult]] = [
        HtmlColumn("Load", lambda level: level.name),
        HtmlColumn("Verdict", lambda level: render_verdict_badge(level.verdict)),
        HtmlColumn(
            "Tokens/s", lambda level: format_throughput(level.output_tokens_per_second), is_numeric=True
        ),
        HtmlColumn(
            "Goodput, requests/s", lambda level: format_throughput(level.goodput_per_second), is_numeric=True
        ),
        HtmlColumn("Why", lambda level: tag("div", level.reason, muted(" ".join(level.warnings)))),
    ]
    findings = [describe_capacity(certificate, capacity) for capacity in certificate.capacities]
    return [
        bullet_list([*findings, *certificate.notes]),
        section("Levels", muted(f"{certificate.settings.model} at {certificate.settings.url}")),
        render_table("levels", certificate.levels, columns, to_csv_record),
    ]


def _render_latency_table(parts: Sequence[SideSummary], entry: RunEntry) -> Html:
    """Returns a table with P50 and P99 of each latency, for each part of a run, such as a load level."""

    def render_name(part: SideSummary) -> Html:
        # A certificate's table of levels has the throughput already, measured over each level's steady part.
        description = describe_side(part, with_speed=not entry.is_certificate)
        failures = f", {part.errors:,} failed" if part.errors else ""
        return tag("div", part.name, muted(description, failures))

    def make_latency_column(label: str) -> HtmlColumn[SideSummary]:
        return HtmlColumn(
            f"{label} P50 / P99",
            lambda part: _format_p50_and_p99(part.get_latencies_by_label()[label]),
            is_numeric=True,
        )

    columns = [HtmlColumn("Part", render_name)]
    columns += [make_latency_column(label) for label in parts[0].get_latencies_by_label()]
    return render_table("latency", parts, columns, _to_latency_record)


def _format_p50_and_p99(percentiles: Latency | None) -> str:
    if not percentiles:
        return "no data"
    return f"{format_percentile(percentiles, 'p50')} / {format_percentile(percentiles, 'p99')}"


def _to_latency_record(part: SideSummary) -> CsvRecord:
    """Flattens a part's percentiles: `ttft_seconds` becomes `ttft_p50_seconds` and `ttft_p99_seconds`."""
    record = part.model_dump(exclude=set(LATENCY_LABELS))
    for field in LATENCY_LABELS:
        latency = field.removesuffix("_seconds")
        percentiles = getattr(part, field)
        record[f"{latency}_p50_seconds"] = percentiles.p50 if percentiles else None
        record[f"{latency}_p99_seconds"] = percentiles.p99 if percentiles else None
    return record

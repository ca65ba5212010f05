"""The page to compare and certify: stored runs, and uploads of benchmark files."""

from collections.abc import Sequence
from functools import partial

import streamlit as st

from tailgauge.model import certificate_captions
from tailgauge.model.certificates import Certificate, Level
from tailgauge.model.comparison_captions import side_facts
from tailgauge.model.comparisons import Side
from tailgauge.model.runs import MAX_RUN_MEBIBYTES, Run, RunEntry
from tailgauge.model.summary import Percentiles
from tailgauge.model.units import counted, format_seconds
from tailgauge_agent.errors import TailgaugeError
from tailgauge_dashboard.comparison import draw_comparison
from tailgauge_dashboard.parts import actions
from tailgauge_dashboard.parts.cards import simulated_badge, verdict_badge
from tailgauge_dashboard.parts.frame import Frame, sentence
from tailgauge_dashboard.parts.markup import (
    Html,
    lead,
    link,
    listing,
    muted,
    notice,
    section,
    show,
    tag,
    with_code,
)
from tailgauge_dashboard.parts.standings import standing_table
from tailgauge_dashboard.parts.tables import Column, table
from tailgauge_dashboard.parts.view import View

_MOST_RUNS = 15
_FORMATS = (
    "Results of `vllm bench serve`, GuideLLM, AIPerf, llmperf or `tailgauge certify`, OTLP traces, or a CSV"
    " of requests. Only their figures are kept."
)


def page() -> None:
    Frame("runs", ranged=False).part(_draw, refresh=False)


def _draw(view: View) -> None:
    runs, given = view.client.runs().runs, view.address.get("run")
    if chosen := next((one for one in runs if str(one.id) == given), None):
        _draw_run(view.client.run(chosen.id), view)
        return
    latest = (
        f"The latest is {runs[0].name}. {runs[0].headline}."
        if runs
        else "Upload a benchmark's file to begin."
    )
    show(
        tag("h1", "Compare and certify"),
        notice(f"There is no run {given}.") if given and "delete-outcome" not in st.session_state else "",
        lead(f"{counted(len(runs), 'run')} stored. {latest}"),
    )
    actions.show_outcome("delete")
    draw_comparison(runs, view)
    show(section("Stored runs"), _runs(runs, view) if runs else "", tag("p", with_code(_FORMATS)))
    _draw_upload(view)
    show(
        section("Certify an endpoint"),
        tag("p", "This finds the highest load that meets your objectives, and keeps the certificate here:"),
        tag("pre", f"tailgauge certify http://ENDPOINT --config tailgauge.toml --url {view.client.url}"),
    )


def _draw_upload(view: View) -> None:
    # A new key empties the uploader.
    key = f"upload-{st.session_state.setdefault('uploads', 0)}"

    def store() -> None:
        outcomes = []
        for file in st.session_state[key]:
            try:
                entry = view.client.store_run(file.name, file.getvalue())
                told = ["Stored as ", _link(entry, view), f": {counted(entry.requests, 'request')}."]
                outcomes.append(tag("p", *told, role="status", class_="done"))
            except TailgaugeError as error:
                outcomes.append(notice(f"{file.name} was not stored. {sentence(error)}"))
        st.session_state.update(
            {"upload-outcome": tag("div", *outcomes), "uploads": st.session_state["uploads"] + 1}
        )

    st.file_uploader(
        "Benchmark files",
        accept_multiple_files=True,
        key=key,
        on_change=store,
        max_upload_size=MAX_RUN_MEBIBYTES,
        label_visibility="collapsed",
    )
    actions.show_outcome("upload")


def _link(entry: RunEntry, view: View) -> Html:
    return link(entry.name, view.address.to("runs", {"run": str(entry.id)}))


def _runs(runs: Sequence[RunEntry], view: View) -> Html:
    columns: list[Column[RunEntry]] = [
        Column("Run", lambda one: tag("div", _link(one, view), " ", simulated_badge(one.simulated))),
        Column("Kind", lambda one: "certificate" if one.is_certificate else "benchmark"),
        Column("Verdict", lambda one: tag("div", verdict_badge(one.verdict), muted(one.headline))),
        Column("Levels", lambda one: f"{len(one.parts):,}", True),
        Column("Requests", lambda one: f"{one.requests:,}", True),
        Column("Stored", lambda one: view.time(one.stored_at)),
    ]
    return table("runs", runs, columns, RunEntry.model_dump, (_MOST_RUNS, view.address))


def _draw_run(run: Run, view: View) -> None:
    entry, figures = run.entry, run.figures
    judged = "by its own objectives" if entry.is_certificate else "by the objectives in force then"
    compare = link("Compare it with another", view.address.to("runs", {"a": f"run:{entry.id}"}))
    show(
        tag("h1", entry.name, " ", simulated_badge(entry.simulated)),
        muted(f"Run {entry.id}, stored {view.time(entry.stored_at)} and judged {judged}. ", compare),
        lead(verdict_badge(entry.verdict), f"{entry.headline}."),
        *map(notice, figures.warnings),
        *(_certificate(figures.certificate) if figures.certificate else []),
        *([section("Latency"), _sides([one.side for one in figures.parts], entry)] if figures.parts else []),
        *([section("Objectives"), standing_table(figures.standings, view)] if figures.standings else []),
    )
    with st.container(horizontal=True):
        if entry.is_certificate:
            content = partial(view.client.certificate, entry.id)
            st.download_button(
                "Download the certificate",
                content,
                f"certificate-{entry.id}.html",
                "text/html",
                on_click="ignore",
                type="primary",
            )
        with st.popover("Delete this run"):
            deletion = actions.attempt(
                "delete", lambda: f"{view.client.delete_run(entry.id).name} was deleted."
            )
            st.button("Delete it for good", on_click=deletion)
    actions.show_outcome("delete")


def _certificate(certificate: Certificate) -> list[Html]:
    rate, settings = certificate_captions.rate_label, certificate.settings
    columns: list[Column[Level]] = [
        Column("Load", lambda one: one.name),
        Column("Verdict", lambda one: verdict_badge(one.verdict)),
        Column("Tokens/s", lambda one: rate(one.output_tokens_per_second), True),
        Column("Goodput, requests/s", lambda one: rate(one.goodput_per_second), True),
        Column("Why", lambda one: tag("div", one.reason, muted(" ".join(one.warnings)))),
    ]
    fields = (
        "name",
        "verdict",
        "requests",
        "failures",
        "output_tokens_per_second",
        "goodput_per_second",
        "reason",
    )
    findings = [certificate_captions.capacity_sentence(certificate, one) for one in certificate.capacities]
    return [
        listing([*findings, *certificate.notes]),
        section("Levels", muted(f"{settings.model} at {settings.url}")),
        table("levels", certificate.levels, columns, lambda one: {key: getattr(one, key) for key in fields}),
    ]


def _sides(sides: Sequence[Side], entry: RunEntry) -> Html:
    def spread(values: Percentiles | None) -> str:
        return f"{format_seconds(values.p50)} / {format_seconds(values.p99)}" if values else "no data"

    def latency(title: str) -> Column[Side]:
        return Column(f"{title} P50 / P99", lambda one: spread(one.latencies()[title]), True)

    def record(one: Side) -> dict[str, object]:
        figures = {
            f"{name.removesuffix('seconds')}{key}_seconds": getattr(getattr(one, name), key, None)
            for name in certificate_captions.METRICS
            for key in ("p50", "p99")
        }
        return one.model_dump(exclude=set(certificate_captions.METRICS)) | figures

    def part(one: Side) -> Html:
        # A certificate has its own rate, of the steady part of each level.
        facts = side_facts(one, with_speed=not entry.is_certificate)
        return tag("div", one.name, muted(facts, f", {one.errors:,} failed" if one.errors else ""))

    columns: list[Column[Side]] = [
        Column("Part", part),
        *map(latency, sides[0].latencies()),
    ]
    return table("latency", sides, columns, record)

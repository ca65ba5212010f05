"""Carries out `tailgauge analyze`, and reads files into a recording for `compare` and `explain` too."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tailgauge.analysis.correlation.clock_offsets.correction import correct_recording
from tailgauge.analysis.correlation.joins import correlate_requests
from tailgauge.analysis.diagnosis.recomputation import describe_recomputation
from tailgauge.analysis.pages.recording import RecordingCharts
from tailgauge.analysis.recording import analyze_recording
from tailgauge.analysis.slo.in_memory import evaluate_slos_in_memory
from tailgauge.cli.exit_codes import EXIT_TOO_LITTLE_DATA, choose_exit_code, choose_slo_exit_code
from tailgauge.cli.files.html_page import check_page_path, describe_sources, write_page
from tailgauge.cli.files.output import print_gpus, print_nccl_tests, print_summary, print_tables
from tailgauge.cli.prometheus.recording import History, add_saved_series, read_history
from tailgauge.cli.prometheus.source import PrometheusRequest
from tailgauge.cli.slo.status import print_slo_statuses
from tailgauge.cli.terminal import make_console
from tailgauge.config.loader import load_config
from tailgauge.model.benchmarks.nccl import NcclTest
from tailgauge.model.diagnosis.bundles import BundleManifest
from tailgauge.model.slo.objectives import SloPolicy
from tailgauge.model.telemetry.origins import merge_origins
from tailgauge.model.telemetry.renames import is_from_prometheus
from tailgauge.model.telemetry.requests import RequestSet
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.telemetry.skips import Skip
from tailgauge.model.telemetry.tables import TableColumns
from tailgauge.readers.bundles import is_bundle, read_bundle
from tailgauge.readers.files import read_files
from tailgauge.readers.input_file import FileOptions
from tailgauge.readers.payloads import ExporterNotes, Payload, ReaderWarning
from tailgauge.readers.recordings import gather_payloads
from tailgauge.readers.spellings import unify_spellings
from tailgauge_agent.shared.errors import TailgaugeError


class LoadedRecording(NamedTuple):
    """The content of some files, ready for analysis: clocks are corrected, and sources are joined."""

    requests: RequestSet
    series: list[Series]
    skips: list[Skip]
    manifest: BundleManifest | None = None  # Set if the recording is an evidence bundle.


class ReadingNotes(NamedTuple):
    """What the files gave apart from requests and samples."""

    warnings: list[ReaderWarning]
    tables: list[TableColumns]  # How each table's columns were read.
    nccl_tests: list[NcclTest]
    exporter_notes: Sequence[str] = ()  # Which exporters a Prometheus has, and what the others would add.


def run_analyze(
    paths: Sequence[Path],
    options: FileOptions,
    as_json: bool,
    check: bool,
    config: Path | None = None,
    prometheus: PrometheusRequest | None = None,
    html: Path | None = None,
) -> int:
    """Analyzes the files and any Prometheus together, prints the summary, and returns the exit code."""
    if html:
        check_page_path(html)
    policy = load_config(config, with_secrets=False).slo_policy if config else None
    recording, notes = read_recording_with_notes(paths, options, prometheus)
    warnings, tables, nccl_tests, exporter_notes = notes
    requests, series, skips, manifest = recording
    ratio_limit = (policy or SloPolicy()).p99_over_p50_limit
    charts = RecordingCharts(series) if html else None
    summary = analyze_recording(requests, series, skips, manifest, ratio_limit, charts)
    summary.tables = tables
    summary.nccl_tests = nccl_tests
    if policy:
        summary.objectives = evaluate_slos_in_memory(policy, requests, series, skips)

    if as_json:
        print(summary.model_dump_json(indent=2))
    else:
        print_tables(tables)
        print_summary(summary)
        if not any(deployment.coverage.gpu_counter_seconds for deployment in summary.deployments):
            print_gpus(series)
        print_nccl_tests(nccl_tests)
        print_slo_statuses(summary.objectives)
        for note in exporter_notes:
            make_console().print(note)
    if manifest:
        confirmation = f"The checksums match. {describe_recomputation(manifest.incident, summary.incidents)}"
        print(confirmation, file=sys.stderr if as_json else sys.stdout)
    if html and charts:
        write_page(html, summary, charts, describe_sources(paths, prometheus), notes.exporter_notes, warnings)

    if not check:
        return 0
    if policy:
        exit_code = choose_slo_exit_code(summary.objectives)
    else:
        exit_code = choose_exit_code(deployment.verdict for deployment in summary.deployments)
    if exit_code == 0 and any(warning.unsound_deployment for warning in warnings):
        print_warnings(["a level that was cut off, or whose client could not keep up, cannot pass --check"])
        return EXIT_TOO_LITTLE_DATA
    if exit_code == 0 and any(warning.lacks_engines for warning in warnings):
        print_warnings(["some engines were left out, so --check cannot pass; fix that, or use --selector"])
        return EXIT_TOO_LITTLE_DATA
    return exit_code


def read_recording(paths: Sequence[Path], options: FileOptions) -> LoadedRecording:
    """Reads the files as one recording, and prints their warnings."""
    recording, _ = read_recording_with_notes(paths, options)
    return recording


def read_recording_with_notes(
    paths: Sequence[Path], options: FileOptions, prometheus: PrometheusRequest | None = None
) -> tuple[LoadedRecording, ReadingNotes]:
    """Like `read_recording`, but it also returns the warnings and the other notes."""
    if bundle_paths := [path for path in paths if is_bundle(path)]:
        if len(paths) > 1 or prometheus:
            raise TailgaugeError(
                f"{bundle_paths[0]} is an evidence bundle, which is read alone; give no other file or source"
            )
        manifest, requests, series = read_bundle(bundle_paths[0])
        return LoadedRecording(requests, series, [], manifest), ReadingNotes([], [], [])

    # `gather_payloads` returns only the warnings' texts, so their other fields are noted on the way.
    warnings_by_text: dict[str, ReaderWarning] = {}
    tables: list[TableColumns] = []
    nccl_tests: dict[str, NcclTest] = {}
    saved_exporter_notes: list[str] = []

    def read_all_files() -> Iterator[Payload]:
        for payload in read_files(paths, options):
            if isinstance(payload, ReaderWarning):
                warnings_by_text[payload.text] = payload
            elif isinstance(payload, TableColumns):
                tables.append(payload)
            elif isinstance(payload, NcclTest):
                nccl_tests.setdefault(payload.digest, payload)
            elif isinstance(payload, ExporterNotes):
                saved_exporter_notes.extend(payload.sentences)
            yield payload

    contents = gather_payloads(unify_spellings(read_all_files()))
    history = read_history(prometheus) if prometheus else History([], [], [])
    warnings = [warnings_by_text.get(text, ReaderWarning(text)) for text in contents.warnings]
    warnings += history.warnings
    print_warnings(warning.text for warning in warnings)
    agent_series = [series for series in contents.series if not is_from_prometheus(series)]
    requests, series = correct_recording(contents.requests, agent_series)
    prometheus_series = add_saved_series(history.series, filter(is_from_prometheus, contents.series))
    series = merge_origins([*series, *prometheus_series], list(requests.replicas.values()))
    exporter_notes = history.exporter_notes or saved_exporter_notes
    notes = ReadingNotes(warnings, tables, list(nccl_tests.values()), exporter_notes)
    return LoadedRecording(correlate_requests(requests), series, contents.skips), notes


def print_warnings(warnings: Iterable[str]) -> None:
    """Prints each warning on standard error."""
    for warning in warnings:
        print(f"tailgauge: warning: {warning}", file=sys.stderr)

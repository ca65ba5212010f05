"""Carries out `tailgauge compare`: it loads both sides from files or a collector, and prints the result."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from rich.table import Column, Table
from rich.text import Text

from tailgauge.analysis.benchmarks.run_comparison import compare_runs, extract_level_name
from tailgauge.analysis.benchmarks.sides import build_side_data
from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic, split_by_deployment
from tailgauge.analysis.latency.recorded_engines import find_recorded_engines
from tailgauge.cli.exit_codes import EXIT_BREACH, EXIT_TOO_LITTLE_DATA
from tailgauge.cli.files.analyze import read_recording_with_notes
from tailgauge.cli.files.output import print_tables
from tailgauge.cli.terminal import make_console
from tailgauge.client import CollectorClient
from tailgauge.model.benchmarks.comparison_captions import describe_side, format_difference_cells
from tailgauge.model.benchmarks.comparisons import (
    DifferenceFinding,
    MetricDifference,
    RunComparison,
    SideComparison,
    SideData,
)
from tailgauge.model.names import clean_name, normalize_name
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.tables import TableColumns
from tailgauge.readers.input_file import FileOptions
from tailgauge.readers.payloads import ReaderWarning
from tailgauge_agent.shared.errors import TailgaugeError

_FINDING_STYLES = {DifferenceFinding.WORSE: "bold red", DifferenceFinding.BETTER: "bold green"}
# `--check` fails on a latency only if B is clearly above this multiple of A.
_MAX_TOLERATED_LATENCY_RATIO = 1.05
_NO_OPTIONS = FileOptions()


def run_compare(
    a: str, b: str, url: str, as_json: bool, check: bool, options: FileOptions = _NO_OPTIONS
) -> int:
    """Compares B with A, prints the result, and returns the exit code."""
    a_sides, a_tables = _load_sides(a, url, options)
    b_sides, b_tables = _load_sides(b, url, options)
    result = compare_runs(a_sides, b_sides, "choose one of each with FILE#NAME")
    result.tables = a_tables + [table for table in b_tables if table not in a_tables]
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        print_tables(result.tables)
        for comparison in result.comparisons:
            _print_comparison(comparison)
        for letter, names in (("A", result.only_in_a), ("B", result.only_in_b)):
            if names:
                print(f"Not compared, as only {letter} has them: {'; '.join(names)}")
    return _choose_check_exit_code(result) if check else 0


def _choose_check_exit_code(result: RunComparison) -> int:
    for comparison in result.comparisons:
        if any(map(_is_regression, comparison.differences)):
            return EXIT_BREACH
    if result.only_in_a or any(comparison.doubts for comparison in result.comparisons):
        return EXIT_TOO_LITTLE_DATA
    return 0


def _is_regression(difference: MetricDifference) -> bool:
    """Whether the whole confidence interval is worse than is tolerated. No rise in failures is tolerated."""
    if not difference.interval:  # Percentiles from buckets have none, and are worse only by a wide margin.
        return difference.finding is DifferenceFinding.WORSE
    low, _ = difference.interval
    is_latency = difference.metric in list(LatencyMetric)
    return low > (_MAX_TOLERATED_LATENCY_RATIO if is_latency else 0)


def _load_sides(operand: str, url: str, options: FileOptions) -> tuple[list[SideData], list[TableColumns]]:
    """Loads FILE, FILE#NAME, DEPLOYMENT or DEPLOYMENT#PERIOD. Only a file can give several sides.

    For a table of requests, it also returns how the columns were read.
    """
    name = operand
    selector = ""
    if "#" in operand and not Path(operand).exists():  # A file's name may contain "#" too.
        name, _, selector = operand.rpartition("#")
    if not Path(name).exists():
        return [_load_deployment_side(clean_name(name), clean_name(selector), url)], []

    recording, (warnings, tables, _, _) = read_recording_with_notes([Path(name)], options)
    engines = find_recorded_engines(recording.requests, recording.series)
    all_traffic = split_by_deployment(recording.requests, engines=engines)
    deployments = _select_deployments(
        [traffic for traffic in all_traffic if traffic.has_requests], selector, name
    )
    sides = [build_side_data(traffic) for traffic in deployments]
    for side_data in sides:
        _attach_warnings(side_data, warnings)
    return sides, tables


def _load_deployment_side(deployment: str, period: str, url: str) -> SideData:
    try:
        with closing(CollectorClient(url)) as client:
            return client.get_comparison_side(deployment, period)
    except TailgaugeError as error:
        raise TailgaugeError(
            f"there is no file {deployment!r}, and looking it up as a deployment failed: {error}"
        ) from None


def _select_deployments(
    deployments: Sequence[DeploymentTraffic], selector: str, file_name: str
) -> Sequence[DeploymentTraffic]:
    """Returns the one deployment or level of a file that the selector names, or all if it is empty."""
    if not deployments:
        raise TailgaugeError(f"{file_name} holds no requests")
    if not selector:
        return deployments
    # A whole name or level takes precedence, so that "1 stream" does not also select "11 streams".
    selector = normalize_name(selector)
    named = [(normalize_name(traffic.name), traffic) for traffic in deployments]
    matches = [traffic for name, traffic in named if selector in (name, extract_level_name(name))]
    matches = matches or [traffic for name, traffic in named if selector in name]
    if not matches:
        raise TailgaugeError(f"{file_name} has no {selector!r}, only: {_join_names(deployments)}")
    if len(matches) > 1:
        raise TailgaugeError(f"{selector!r} matches several names in {file_name}: {_join_names(matches)}")
    return matches


def _join_names(deployments: Sequence[DeploymentTraffic]) -> str:
    return "; ".join(traffic.name for traffic in deployments)


def _attach_warnings(side_data: SideData, warnings: Sequence[ReaderWarning]) -> None:
    """Gives a side its file's warnings, except those about the file's other levels."""
    relevant = [warning for warning in warnings if warning.unsound_deployment in (None, side_data.side.name)]
    side_data.warnings += [warning.text for warning in relevant]
    side_data.is_unsound = any(warning.unsound_deployment for warning in relevant)


def _print_comparison(comparison: SideComparison) -> None:
    console = make_console()
    for letter, side in (("A", comparison.a), ("B", comparison.b)):
        name = f"{side.name} (simulated)" if side.simulated else side.name
        console.print(Text.assemble((f"{letter}: {name}", "bold"), f", {describe_side(side)}"))

    number_columns = [Column(title, justify="right") for title in ("A", "B", "B vs A", "95% interval")]
    table = Table("", *number_columns, "B is", box=None)
    for difference in comparison.differences:
        if difference.has_a or difference.has_b:
            finding = Text(
                difference.finding.replace("_", " "), _FINDING_STYLES.get(difference.finding, "dim")
            )
            table.add_row(*format_difference_cells(difference), finding)
    console.print("", table, "", Text(comparison.summary, "bold"), *comparison.caveats, "", sep="\n")

"""Shows how much of a Prometheus's history has been read."""

from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from tailgauge.model.times import TimeRange
from tailgauge.service.prometheus.history import HistoryReader, Page


def read_with_progress(
    reader: HistoryReader, time_range: TimeRange, stands_alone: bool = False
) -> Iterator[Page]:
    """Yields the pages of `reader.read`, with a progress bar if standard error is a terminal."""
    console = Console(stderr=True)
    columns = (TextColumn("Reading Prometheus"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    is_hidden = not console.is_terminal
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=is_hidden) as bar:
        task = bar.add_task("", total=time_range.length_us)
        for page in reader.read(time_range, stands_alone):
            yield page
            bar.advance(task, page.time_range.length_us)

"""A sweep for the terminal. With `--json` all of it goes to standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import progress
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from tailgauge.cli.terminal import VERDICT_STYLES
from tailgauge.model.certificate_captions import METRICS, capacity_sentence, level_facts, rate_label
from tailgauge.model.certificates import Certificate, Level, Settings
from tailgauge.model.standings import Verdict
from tailgauge.model.units import counted, format_seconds
from tailgauge.probe.level import Progress

_PERCENTILES = ("p50", "p90", "p95", "p99")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # Rich would exit, and an hour's measurements would be lost.


class Printout:
    def __init__(self, as_json: bool) -> None:
        self._console = _Console(markup=False, emoji=False, highlight=False, stderr=as_json)
        self._errors = _Console(markup=False, emoji=False, highlight=False, stderr=True)

    def say(self, content: RenderableType, indent: int = 0) -> None:
        with contextlib.suppress(OSError):  # A closed terminal ends the run, whose files are still wanted.
            is_line = not indent and isinstance(content, str | Text)
            padded = content if is_line else Padding(content, (0, 0, 0, indent), expand=False)
            self._console.print(padded, soft_wrap=is_line)

    def beginning(self, settings: Settings, levels: int, notes: Sequence[str]) -> None:
        self.say(f"Certifying {settings.model} at {settings.url}, in {counted(levels, 'level')}.")
        for note in notes:
            self.say(note)

    @contextmanager
    def progress(self, title: str, requests: int) -> Iterator[Callable[[Progress], None]]:
        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[state]}", markup=False),
            progress.TimeElapsedColumn(),
            console=self._errors,
            auto_refresh=False,  # Its thread would take the interpreter at any moment.
            transient=True,
            disable=not self._errors.is_terminal,
        )
        task = bar.add_task(title, total=requests, state="")

        def tell(now: Progress) -> None:
            state = "warming up" if now.warming else f"{now.failed:,} failed" if now.failed else ""
            with contextlib.suppress(OSError):
                bar.update(task, completed=now.finished, state=state, refresh=True)

        with contextlib.suppress(OSError):
            bar.start()
        try:
            yield tell
        finally:
            with contextlib.suppress(OSError):
                bar.stop()

    def level(self, level: Level) -> None:
        self.say("")
        self.say(Text.assemble((level.name, "bold"), ": ", verdict_text(level.verdict)))
        table = Table(
            "", *(Column(name.upper(), justify="right") for name in _PERCENTILES), box=None, pad_edge=False
        )
        for field, label in METRICS.items():
            if found := getattr(level, field):
                table.add_row(label, *(format_seconds(getattr(found, name)) for name in _PERCENTILES))
        if table.rows:
            self.say(table, 2)
        self.say(level_facts(level) if level.requests else level.reason, 2)
        for one in level.standings:
            self.say(Text.assemble(f"{one.objective}: ", verdict_text(one.verdict), f". {one.reason}"), 2)
        for warning in level.warnings:
            self.say(Text(warning, "yellow"), 2)

    def conclusion(self, certificate: Certificate, notes: Sequence[str]) -> None:
        titles = ("TTFT P99", "gap P99", "tokens/s", "goodput/s", "failed")
        columns = (Column(title, justify="right") for title in titles)
        table = Table(Column("level", overflow="fold"), *columns, "verdict", box=None, pad_edge=False)
        for level in certificate.levels:
            tails = (
                format_seconds(one.p99 if one else None)
                for one in (level.ttft_seconds, level.token_gap_seconds)
            )
            rates = map(rate_label, (level.output_tokens_per_second, level.goodput_per_second))
            table.add_row(level.name, *tails, *rates, f"{level.failures:,}", verdict_text(level.verdict))
        self.say("")
        if len(table.rows) > 1:
            self.say(table)
            self.say("")
        for line in (*notes, *(capacity_sentence(certificate, one) for one in certificate.capacities)):
            self.say(line)


def verdict_text(verdict: Verdict) -> Text:
    return Text(verdict.label, VERDICT_STYLES[verdict])


def warn(problem: str) -> None:
    with contextlib.suppress(OSError):
        print(f"tailgauge: warning: {problem}", file=sys.stderr, flush=True)

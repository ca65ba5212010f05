"""`tailgauge retention`."""

from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime

from rich.filesize import decimal
from rich.table import Table

from tailgauge.cli.terminal import terminal
from tailgauge.client import Client
from tailgauge.model.retention import Data, Hold, Holds, Kept, Release, RetentionStatus
from tailgauge.model.units import counted


def run_retention(released: Sequence[str], url: str, as_json: bool) -> None:
    with closing(Client(url)) as client:
        if "all" in released:
            released = [one.id for one in client.get(RetentionStatus, "/api/v1/retention", {}).holds]
        if released:
            holds = client.ask(Holds, "/api/v1/retention/releases", Release(ids=list(released))).holds
            if not as_json:
                print(f"Released {counted(len(holds), 'hold')}. What is overdue goes within 20 minutes.\n")
        status = client.get(RetentionStatus, "/api/v1/retention", {})
    if as_json:
        print(status.model_dump_json(indent=2))
        return
    console = terminal()
    sizes = Table("Data", "Size", "Kept for", "Since (UTC)", "Dropped next", box=None, pad_edge=False)
    for kept in status.kept:
        limit = "ever" if kept.days is None else counted(kept.days, "day")
        sizes.add_row(
            kept.kind.label, decimal(kept.bytes), limit, f"{kept.since:%F}" if kept.since else "", _next(kept)
        )
    sizes.add_row("the rest", decimal(status.other_bytes))
    console.print(sizes)
    if not status.holds:
        console.print("\nNothing is held.")
        return
    held = Table("Hold", "Keeps", "From (UTC)", "To", "Why", box=None, pad_edge=False)
    held.columns[0].no_wrap = True
    for hold in status.holds:
        why = ", ".join(reason.label for reason in hold.reasons)
        held.add_row(hold.id, _subject(hold), f"{hold.start:%F %R}", f"{hold.end:%F %R}", why)
    console.print("", held, "", "Held data stays until `tailgauge retention --release ID`.", sep="\n")


def _next(kept: Kept) -> str:
    if not (drop := kept.next_drop):
        return "nothing"
    period = f"{drop.start:%Y-%m}" if kept.kind is Data.ROLLUPS else f"{drop.start:%F}"
    if drop.due > datetime.now(UTC):
        return f"{period}, on {drop.due:%F}"
    return f"{period}, after {drop.waits_for}" if drop.waits_for else f"{period}, now"


def _subject(hold: Hold) -> str:
    return f"all {hold.kind.label}" if hold.name is None else f"{hold.kind.label} of {hold.name}"

"""Causes and verdicts have colours of the Okabe-Ito palette, which is safe for colour-blind readers."""

from tailgauge.model.causes import Cause, Kind
from tailgauge.model.standings import Verdict

BLUE, GREY, GREEN, RED, AMBER = "#2b8cce", "#8a8f98", "#009e73", "#d55e00", "#e69f00"
PURPLE = "#9a7fd1"

_KINDS = {
    Kind.NEIGHBOR: (RED, "◆"),
    Kind.SUSPECTED: ("#cc79a7", "◇"),
    Kind.INFRASTRUCTURE: ("#0072b2", "■"),
    Kind.OWN: (AMBER, "●"),
    Kind.PROVIDER: ("#56b4e9", "▼"),
    Kind.UNKNOWN: (GREY, "?"),
}
CAUSE_COLOURS = {cause: _KINDS[cause.kind][0] for cause in Cause}
CAUSE_SIGNS = {cause: _KINDS[cause.kind][1] for cause in Cause}
VERDICT_COLOURS = {Verdict.MET: GREEN, Verdict.BREACHED: RED, Verdict.TOO_LITTLE_DATA: GREY}
VERDICT_SIGNS = {Verdict.MET: "✓", Verdict.BREACHED: "▲", Verdict.TOO_LITTLE_DATA: "?"}

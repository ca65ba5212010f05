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
# Failed requests are certain even where their reason is not, so they are drawn like a stall.
_STYLES = {cause: _KINDS[cause.kind] for cause in Cause} | {Cause.REQUEST_FAILURES: _KINDS[Kind.OWN]}
CAUSE_COLOURS = {cause: colour for cause, (colour, _) in _STYLES.items()}
CAUSE_SIGNS = {cause: sign for cause, (_, sign) in _STYLES.items()}
VERDICT_COLOURS = {Verdict.MET: GREEN, Verdict.BREACHED: RED, Verdict.TOO_LITTLE_DATA: GREY}
VERDICT_SIGNS = {Verdict.MET: "✓", Verdict.BREACHED: "▲", Verdict.TOO_LITTLE_DATA: "?"}

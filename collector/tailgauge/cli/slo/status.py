"""Prints the statuses of objectives in the terminal."""

import textwrap
from collections.abc import Sequence

from rich.text import Text

from tailgauge.cli.terminal import VERDICT_STYLES, make_console, print_indented
from tailgauge.model.slo.captions import describe_status_basis
from tailgauge.model.slo.status import SloStatus


def print_slo_statuses(statuses: Sequence[SloStatus]) -> None:
    """Prints each status's verdict, followed by its reason, its error budget and what it rests on."""
    console = make_console()
    for status in statuses:
        subject = status.subject.label
        if status.contractual:
            subject += " (contractual)"
        if status.simulated:
            subject += " (simulated)"
        verdict = (status.verdict_label, VERDICT_STYLES[status.verdict])
        console.print(Text.assemble((status.objective, "bold"), f" for {subject}: ", verdict))

        explanation = f"{status.description}. {status.reason}"
        if status.budget:
            explanation += f" Error budget ({status.budget.period}): {status.budget.label}."
        print_indented(console, explanation)
        print_indented(console, Text(describe_status_basis(status), "dim"))
        if status.next_step:  # It ends in a flag, which must stay on one line to be copied.
            console.print(Text(textwrap.indent(status.next_step, "  ")), soft_wrap=True)

"""The exit codes of `--check`."""

from collections.abc import Iterable, Sequence

from tailgauge.model.standings import Standing, Verdict, deciding

EXIT_BREACH = 1
EXIT_TOO_LITTLE_DATA = 3


def exit_code(verdicts: Iterable[Verdict]) -> int:
    found = set(verdicts)
    if found == {Verdict.MET}:
        return 0
    return EXIT_BREACH if Verdict.BREACHED in found else EXIT_TOO_LITTLE_DATA


def exit_code_of(standings: Sequence[Standing]) -> int:
    return exit_code(one.verdict for one in deciding(standings))

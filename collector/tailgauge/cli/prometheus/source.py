"""Turns the flags of `flags` into the Prometheus to read and the time range to read from it."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tailgauge.cli.prometheus.flags import PASSWORD_VARIABLE, TOKEN_VARIABLE
from tailgauge.config.values import parse_duration_seconds
from tailgauge.model.prometheus import PrometheusSource, parse_header, parse_selector
from tailgauge.model.times import DAY_US, PLAUSIBLE_TIMES, SECOND_US, TimeRange, parse_rfc3339, to_unix_us
from tailgauge.service.prometheus.connection import read_secret_file
from tailgauge_agent.shared.credentials import is_encrypted_elsewhere, read_secret
from tailgauge_agent.shared.errors import TailgaugeError


class PrometheusRequest(NamedTuple):
    """What a command was asked to read from a Prometheus."""

    source: PrometheusSource
    time_range: TimeRange


def parse_prometheus_flags(
    url: str | None,
    last: str | None = None,
    from_text: str | None = None,
    to_text: str | None = None,
    selector: str | None = None,
    token_file: Path | None = None,
    user: str | None = None,
    ca_file: Path | None = None,
    header_texts: Sequence[str] | None = None,
    deployment: str | None = None,
) -> PrometheusRequest | None:
    """Returns what the flags ask for, or None without --prometheus. Raises if they are malformed."""
    if url is None:
        flags = {"--last": last, "--from": from_text, "--to": to_text, "--selector": selector}
        flags["--prometheus-user"] = user
        if given_flags := [flag for flag, value in flags.items() if value is not None]:
            raise TailgaugeError(f"{given_flags[0]} works only with --prometheus URL; a file is read whole")
        return None
    if user and ":" in user:
        raise TailgaugeError(
            f"--prometheus-user takes only the name; put the password in {PASSWORD_VARIABLE}"
        )
    parse_selector(selector or "")
    source = PrometheusSource(
        url,
        selector or "",
        token=os.environ.get(TOKEN_VARIABLE, "").strip() or None,
        token_file=token_file,
        user=user,
        password=read_secret(PASSWORD_VARIABLE),
        ca_file=ca_file,
        headers=tuple(map(parse_header, _expand_header_files(header_texts or ()))),
        encrypted_elsewhere=is_encrypted_elsewhere(),
        deployment=deployment,
    )
    return PrometheusRequest(
        source, parse_history_range(last, from_text, to_text, int(time.time()) * SECOND_US)
    )


def parse_history_range(
    last: str | None, from_text: str | None, to_text: str | None, now_us: int
) -> TimeRange:
    """Returns the range that --last, --from and --to give. Without the first two it is a day long."""
    if last is not None and from_text is not None:
        raise TailgaugeError("give either --last or --from, and not both")
    end_us = now_us if to_text is None else to_unix_us(parse_rfc3339(to_text, "--to"))
    if from_text is not None:
        start_us = to_unix_us(parse_rfc3339(from_text, "--from"))
    elif last is None:
        start_us = end_us - DAY_US
    elif seconds := parse_duration_seconds(last):
        start_us = end_us - round(min(seconds * SECOND_US, PLAUSIBLE_TIMES.length_us))
    else:
        raise TailgaugeError(f"--last must be a duration such as 90m, 6h or 7d, not {last[:60]!r}")
    if start_us < PLAUSIBLE_TIMES.start_us:
        raise TailgaugeError("the range to read begins before 2015; check --last, --from and --to")
    if start_us >= end_us:
        raise TailgaugeError(
            "--from must be in the past" if to_text is None else "--from must be before --to"
        )
    # There is nothing to read in the future, unless this machine's clock is behind the server's.
    return TimeRange(start_us, min(end_us, max(now_us, start_us) + DAY_US))


def _expand_header_files(header_texts: Sequence[str]) -> Iterator[str]:
    for text in header_texts:
        if text.startswith("@"):
            yield from filter(str.strip, read_secret_file(Path(text[1:]), "headers").splitlines())
        else:
            yield text

"""`tailgauge alerts`."""

import time
from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from tailgauge.cli.sla_printout import print_alerts, print_deliveries, print_silence_preview
from tailgauge.client import Client
from tailgauge.config.alert_labels import find_bad_label
from tailgauge.config.values import seconds
from tailgauge.model.alerts import SilenceRequest, Trial
from tailgauge.model.names import clean_name, clean_text
from tailgauge.model.times import to_datetime
from tailgauge_agent.errors import TailgaugeError

_EXIT_NOT_DELIVERED = 1
_LONGEST_SECONDS = 10**9  # The collector has a tighter limit, and names it.


def run_list(url: str, as_json: bool) -> None:
    with closing(Client(url)) as client:
        alerts = client.alerts()
    if as_json:
        print(alerts.model_dump_json(indent=2))
    else:
        print_alerts(alerts)


def run_log(limit: int, url: str, as_json: bool) -> None:
    with closing(Client(url)) as client:
        log = client.deliveries(limit)
    if as_json:
        print(log.model_dump_json(indent=2))
    else:
        print_deliveries(log.deliveries)


def run_trial(destination: str | None, config: Path | None, url: str) -> int:
    destination = destination and clean_name(destination)
    if config:
        failures = _try_from_here(destination, config)
    else:
        with closing(Client(url)) as client:
            tried = client.trial(Trial(destination=destination)).deliveries
        failures = dict.fromkeys(sorted(one.destination for one in tried))
        failures |= {one.destination: one.detail for one in tried if one.state != "delivered"}
    for name, failure in failures.items():
        print(
            f"{name}: {f'failed: {failure}' if failure else 'the trial alert and its resolve were delivered'}"
        )
    return _EXIT_NOT_DELIVERED if any(failures.values()) else 0


def _try_from_here(name: str | None, config: Path) -> dict[str, str | None]:
    from tailgauge.alerts.messages import trial_messages
    from tailgauge.config.loading import load_config
    from tailgauge.destinations.sending import send

    failures = {}
    for destination in load_config(config).chosen_destinations(name):
        now_us = time.time_ns() // 1000
        attempts = (
            send(destination, message, to_datetime(now_us)) for message in trial_messages(None, now_us)
        )
        failures[destination.name] = next(
            (one.detail for one in attempts if one.outcome != "delivered"), None
        )
    return failures


def run_silence(
    pairs: Sequence[str], length: str, comment: str, allow_unknown: bool, dry_run: bool, url: str
) -> None:
    match = _parse_match(pairs)
    if not (length_seconds := seconds(length)):
        raise TailgaugeError(
            f"--for takes a length with its unit, such as 30m or 2d, not {clean_name(length)!r}"
        )
    with closing(Client(url)) as client:
        print_silence_preview(client.preview_silence(match, allow_unknown))
        if dry_run:
            print("Nothing was saved.")
            return
        end = client.catalog().now + timedelta(seconds=min(length_seconds, _LONGEST_SECONDS))
        silence = client.silence(
            SilenceRequest(match=match, end=end, comment=clean_text(comment), allow_unknown=allow_unknown)
        )
    print(f"Silence {silence.id} lasts until {silence.end:%Y-%m-%d %H:%M} UTC.")


def _parse_match(pairs: Sequence[str]) -> dict[str, str]:
    match = {}
    for label, equals, value in (clean_name(pair).partition("=") for pair in pairs):
        if not equals or label in match:
            raise TailgaugeError(
                f"write each label once, with its value, such as deployment=chat; not {label!r}"
            )
        if problem := find_bad_label(label):
            raise TailgaugeError(problem)
        match[label] = value
    return match


def run_unsilence(silence_id: int, url: str) -> None:
    with closing(Client(url)) as client:
        client.unsilence(silence_id)
    print(f"Silence {silence_id} has ended.")

"""Keeps the figures of uploaded benchmark files, and compares them with each other or with deployments."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence

from pydantic import ValidationError

from tailgauge.analysis.certification import overall
from tailgauge.analysis.joins import joined
from tailgauge.analysis.pairing import compare_runs, naturally
from tailgauge.analysis.served import served_in
from tailgauge.analysis.sides import evidence_of
from tailgauge.analysis.sla.recorded import judge_recorded
from tailgauge.model import certificate_captions
from tailgauge.model.certificates import CERTIFICATE_KEY, Certificate, level_resource
from tailgauge.model.comparisons import Comparisons, Evidence
from tailgauge.model.names import clean_name
from tailgauge.model.runs import Run, RunEntry, RunFigures
from tailgauge.model.standings import Standing, deciding
from tailgauge.model.times import to_datetime
from tailgauge.readers.files import read_content
from tailgauge.readers.recordings import gathered
from tailgauge.service import queries
from tailgauge.store import runs
from tailgauge.store.database import Database
from tailgauge.store.terms import load_history
from tailgauge_agent.errors import BadPayloadError, NotFoundError, TailgaugeError
from tailgauge_agent.protocol import DEPLOYMENT_KEY

_MOST_PARTS = 200


def store_run(database: Database, name: str, content: bytes, now_us: int) -> RunEntry:
    name, now = clean_name(name) or "upload", to_datetime(now_us)
    requests, series, skips, warnings = gathered(read_content(name, content, now))
    requests = joined(requests)
    everything = sorted(served_in(requests), key=lambda one: naturally(one.name))
    certificate = _certificate_in(name, content)
    if not everything and not certificate:
        raise BadPayloadError(f"{name} holds no requests")
    if len(everything) > _MOST_PARTS:
        raise BadPayloadError(
            f"{name} holds {len(everything):,} deployments or levels; the limit is {_MOST_PARTS}"
        )
    with database.snapshot() as connection:
        terms = load_history(connection).latest
    standings = [] if certificate else judge_recorded(terms, requests, series, skips)
    names = {one.deployment for one in requests.replicas.values()}
    figures = RunFigures(
        parts=list(map(evidence_of, everything)),
        standings=[one for one in standings if one.deployment in (None, *names)],
        certificate=certificate,
        warnings=[] if certificate else warnings,  # Its levels have their own.
    )
    judged = deciding(figures.standings)
    entry = RunEntry(
        name=name,
        stored_at=now,
        is_certificate=bool(certificate),
        requests=sum(one.side.requests for one in figures.parts),
        parts=[one.side.name for one in figures.parts],
        verdict=certificate.verdict if certificate else overall(one.verdict for one in judged),
        headline=_headline(certificate, judged),
        simulated=any(one.side.simulated for one in figures.parts),
    )
    with database.transaction() as connection:
        return runs.save_run(
            connection, hashlib.sha256(content).hexdigest(), Run(entry=entry, figures=figures)
        )


def _headline(certificate: Certificate | None, judged: Sequence[Standing]) -> str:
    """It stands beside the verdict, so it must say more."""

    def tally(labels: Iterable[str]) -> str:
        return ", ".join(f"{count} {label}" for label, count in Counter(labels).items())

    if not certificate:
        return f"Objectives: {tally(one.verdict_label for one in judged) or 'none applies'}"
    if (told := certificate_captions.headline(certificate)).lower() != certificate.verdict.label:
        return told
    return f"Levels: {tally(one.verdict.label for one in certificate.levels) or 'none was run'}"


def compare(database: Database, a: tuple[str, str], b: tuple[str, str], now_us: int) -> Comparisons:
    """Each is what to compare, and for a deployment its period."""
    return compare_runs(_parts(database, *a, now_us), _parts(database, *b, now_us), "choose one part of each")


def _parts(database: Database, operand: str, period: str, now_us: int) -> list[Evidence]:
    """`operand` is `deployment:NAME`, `run:ID` or `run:ID:PART`, where the part is counted from 1."""
    kind, _, name = operand.partition(":")
    if kind == "deployment":
        return [queries.side(database, clean_name(name), clean_name(period), now_us)]
    numbers = name.split(":")
    if kind != "run" or len(numbers) > 2 or not all(one.isdecimal() and len(one) < 19 for one in numbers):
        raise TailgaugeError(f"{clean_name(operand)!r} is neither a run nor a deployment")
    with database.snapshot() as connection:
        figures = runs.load_run(connection, int(numbers[0])).figures
    parts = [_with_warnings(part, figures) for part in figures.parts]
    if chosen := [one for at, one in enumerate(parts, 1) if not numbers[1:] or at == int(numbers[1])]:
        return chosen
    raise NotFoundError(
        f"run {numbers[0]} has no such part" if parts else f"run {numbers[0]} holds no requests"
    )


def _with_warnings(part: Evidence, figures: RunFigures) -> Evidence:
    """Adds the run's warnings, and those of the certificate's level that this part is."""
    part.warnings = list(figures.warnings)
    if certificate := figures.certificate:
        for level in certificate.levels:
            resource = level_resource(certificate.settings.deployment, level.name)
            if clean_name(resource[DEPLOYMENT_KEY]) == part.side.name:
                part.warnings += level.warnings
                part.is_unsound = level.cut_off or not level.client.kept_up
    return part


def _certificate_in(name: str, content: bytes) -> Certificate | None:
    if CERTIFICATE_KEY.encode() not in content.replace(b"\0", b""):  # It may be UTF-16.
        return None
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return None
    if not isinstance(document, dict) or CERTIFICATE_KEY not in document:
        return None
    try:
        certificate = Certificate.model_validate_json(json.dumps(document))
    except ValidationError as error:
        first = error.errors()[0]
        place = clean_name(".".join(map(str, first["loc"])))
        raise BadPayloadError(f"{name} is a damaged certificate: {place}: {first['msg'].lower()}") from None
    for level in certificate.levels:
        level.calls = []
    return certificate

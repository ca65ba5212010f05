"""Evidence bundles: set aside once an incident is over, and handed out on request."""

import logging

import sqlalchemy as sa

from tailgauge.model.bundles import Bundle
from tailgauge.model.causes import Kind
from tailgauge.model.incidents import Finding
from tailgauge.model.retention import Data
from tailgauge.model.times import MINUTE_US, Range
from tailgauge.readers.bundles import read_bundle
from tailgauge.reports.bundle import gather, pack
from tailgauge.reports.pseudonyms import with_pseudonyms
from tailgauge.service.queries import incident_by_id
from tailgauge.service.reanalysis import FOLLOWED_US
from tailgauge.service.studies import Fleet
from tailgauge.store.database import Database
from tailgauge.store.evidence import evidence_due, keep_evidence, load_evidence
from tailgauge.store.expired import beyond_analysis, expired_ranges
from tailgauge_agent.errors import NotFoundError, UnavailableError

log = logging.getLogger(__name__)

_BEFORE_US = 8 * MINUTE_US  # Enough to learn a baseline from, for a reader who does not trust ours.
_AFTER_US = 3 * MINUTE_US
_KEPT_PER_PASS = 2


def keep_due_evidence(database: Database, now_us: int) -> None:
    with database.snapshot() as connection:
        due = evidence_due(connection, now_us - MINUTE_US, _KEPT_PER_PASS)
    for incident_id, updated_at_us in due:
        packed = None
        try:
            with database.snapshot() as connection:
                replica_id, finding = incident_by_id(connection, incident_id)
                # The team's own incidents are many, and nobody outside asks about them.
                if finding.incident.cause.kind is not Kind.OWN:
                    bundle = _from_raw_rows(connection, replica_id, finding, now_us)
                    packed = pack(bundle) if bundle else None
        except UnavailableError:
            raise
        except Exception:
            log.exception("the evidence of incident %d could not be set aside", incident_id)
        with database.transaction() as connection:
            keep_evidence(connection, incident_id, updated_at_us, packed)


def evidence_bundle(database: Database, incident_id: int, pseudonyms: bool, now_us: int) -> bytes:
    # Altair takes a second to load, and nothing else in the collector needs it.
    from tailgauge.reports.evidence_page import render_page

    with database.snapshot() as connection:
        replica_id, finding = incident_by_id(connection, incident_id)
        kept = load_evidence(connection, incident_id)
        bundle = _unpacked(kept) if kept else None
        if not bundle or bundle.manifest.incident != finding.incident:
            bundle = _from_raw_rows(connection, replica_id, finding, now_us) or bundle
    if bundle is None:
        raise NotFoundError(f"the raw data of incident {incident_id} is gone, and none was set aside")
    bundle = with_pseudonyms(bundle) if pseudonyms else bundle
    return pack(bundle, render_page(bundle))


def _unpacked(packed: bytes) -> Bundle:
    manifest, requests, series = read_bundle(packed)
    return Bundle(manifest, requests.named(), series)


def _from_raw_rows(
    connection: sa.Connection, replica_id: int, finding: Finding, now_us: int
) -> Bundle | None:
    start_us, end_us = finding.seen
    span = Range(start_us - _BEFORE_US, min(end_us, start_us + FOLLOWED_US) + _AFTER_US)
    # Part of the rows would tell another story, and must not replace a whole bundle.
    if expired_ranges(connection, Data.REQUESTS, finding.seen, [replica_id]) or (
        beyond_analysis(connection, replica_id, span) and load_evidence(connection, finding.incident.id or 0)
    ):
        return None
    fleet = Fleet(connection, span)
    loaded = fleet.load(connection, fleet.replicas[replica_id], span, with_ids=True)
    stretches = [case.stretch.span for case in loaded.study.cases]
    if not stretches or (loaded.requests.empty and finding.incident.requests):
        return None
    held = Range(stretches[0].start_us, stretches[-1].end_us)
    return gather(finding.incident, loaded.study, loaded.requests, loaded.series, loaded.peers, held, now_us)

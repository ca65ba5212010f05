"""Saves an incident's evidence once the incident is over, and exports it as a bundle on request.

Raw requests and samples expire long before a dispute with a provider does. So the rows around each incident
are saved separately.
"""

import logging

import sqlalchemy as sa

from tailgauge.analysis.diagnosis.incidents.revisions import (
    MAX_REDIAGNOSED_AGE_US,
)
from tailgauge.model.diagnosis.bundles import EvidenceBundle
from tailgauge.model.diagnosis.incidents import Finding
from tailgauge.model.retention import DataKind
from tailgauge.model.times import MINUTE_US, TimeRange
from tailgauge.readers.bundles import read_bundle
from tailgauge.reports.diagnosis.bundle import build_bundle, pack_bundle
from tailgauge.reports.diagnosis.pseudonyms import pseudonymize_bundle
from tailgauge.service.diagnosis.incident_lookup import look_up_incident
from tailgauge.service.diagnosis.loader import ReplicaLoader
from tailgauge.store.db.database import Database
from tailgauge.store.diagnosis.evidence import load_evidence, load_evidence_due, save_evidence
from tailgauge.store.retention.expiry import load_expired_ranges, load_unanalyzable_ranges
from tailgauge_agent.shared.errors import NotFoundError, UnavailableError

log = logging.getLogger(__name__)

# A bundle has the rows from this long before the incident, which is enough to learn a baseline from for a
# reader who does not trust ours, until this long after it.
_CONTEXT_BEFORE_US = 8 * MINUTE_US
_CONTEXT_AFTER_US = 3 * MINUTE_US
_MIN_SCRAPES_BEFORE = 20  # Rare scrapes need longer to teach a baseline.
# Evidence is saved once its incident has not been revised for this long.
_MIN_UNCHANGED_US = MINUTE_US
_MAX_SAVED_PER_PASS = 2


def save_due_evidence(database: Database, now_us: int) -> None:
    """Save the evidence of a few closed incidents. One that fails is logged, and is not tried again."""
    with database.snapshot() as connection:
        due_incidents = load_evidence_due(connection, now_us - _MIN_UNCHANGED_US, _MAX_SAVED_PER_PASS)
    for incident_id, updated_at_us in due_incidents:
        packed_bundle = None
        try:
            packed_bundle = _pack_for_storage(database, incident_id, now_us)
        except UnavailableError:
            raise
        except Exception:
            log.exception("the evidence of incident %d could not be saved", incident_id)
        with database.transaction() as connection:
            save_evidence(connection, incident_id, updated_at_us, packed_bundle)


def export_evidence_bundle(database: Database, incident_id: int, pseudonyms: bool, now_us: int) -> bytes:
    """Return an incident's bundle as a zip file, from its saved evidence or from the raw rows."""
    # Altair takes a second to load, and nothing else in the collector needs it.
    from tailgauge.reports.diagnosis.evidence_page import render_evidence_page

    with database.snapshot() as connection:
        replica_id, finding = look_up_incident(connection, incident_id)
        packed_bundle = load_evidence(connection, incident_id)
        bundle = _unpack_bundle(packed_bundle) if packed_bundle else None
        if not bundle or bundle.manifest.incident != finding.incident:
            # The saved evidence is missing or out of date. It is still better than none if the rows are gone.
            bundle = _build_from_raw_rows(connection, replica_id, finding, now_us) or bundle
    if bundle is None:
        raise NotFoundError(
            f"the raw data of incident {incident_id} is gone, and no evidence was saved for it"
        )
    if pseudonyms:
        bundle = pseudonymize_bundle(bundle)
    return pack_bundle(bundle, render_evidence_page(bundle))


def _pack_for_storage(database: Database, incident_id: int, now_us: int) -> bytes | None:
    """Return the bundle to save for an incident, or None if it needs none or its rows are gone."""
    with database.snapshot() as connection:
        replica_id, finding = look_up_incident(connection, incident_id)
        # Incidents of this kind are many, and are nothing to take up with a provider.
        if finding.incident.is_own:
            return None
        bundle = _build_from_raw_rows(connection, replica_id, finding, now_us)
    return pack_bundle(bundle) if bundle else None


def _unpack_bundle(packed_bundle: bytes) -> EvidenceBundle:
    manifest, requests, series = read_bundle(packed_bundle)
    return EvidenceBundle(manifest, requests.to_named_frame(), series, requests.gap_spans)


def _build_from_raw_rows(
    connection: sa.Connection, replica_id: int, finding: Finding, now_us: int
) -> EvidenceBundle | None:
    """Build a bundle from the stored requests and samples, or return None if too many have expired."""
    start_us, end_us = finding.time_range
    end_us = min(end_us, start_us + MAX_REDIAGNOSED_AGE_US)
    wanted_range = TimeRange(start_us - _CONTEXT_BEFORE_US, end_us + _CONTEXT_AFTER_US)
    if load_expired_ranges(connection, DataKind.REQUESTS, finding.time_range, [replica_id]):
        return None
    # Incomplete rows could give another finding, so they must not replace a complete saved bundle.
    is_incomplete = load_unanalyzable_ranges(connection, replica_id, wanted_range)
    if is_incomplete and load_evidence(connection, finding.incident.id or 0):
        return None

    loader = ReplicaLoader(connection, wanted_range)
    replica = loader.replicas[replica_id]
    earliest_us = min(wanted_range.start_us, start_us - _MIN_SCRAPES_BEFORE * loader.get_interval_us(replica))
    loaded = loader.load(connection, replica, TimeRange(earliest_us, wanted_range.end_us), with_ids=True)
    segment_ranges = [data.segment.time_range for data in loaded.analyzer.segments]
    has_lost_requests = (
        loaded.requests.empty and finding.incident.requests and replica not in loader.engine_times
    )
    if not segment_ranges or has_lost_requests:
        return None
    covered_range = TimeRange(segment_ranges[0].start_us, segment_ranges[-1].end_us)
    return build_bundle(
        finding.incident,
        loaded.analyzer,
        loaded.requests,
        loaded.series,
        loaded.siblings,
        covered_range,
        now_us,
    )

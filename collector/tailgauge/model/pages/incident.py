"""The data of the incident page."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.alerting.alerts import Alert, Silence
from tailgauge.model.diagnosis.incidents import Incident, IncidentMarker
from tailgauge.model.diagnosis.notes import Note
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.pages.deployment import Heatmap
from tailgauge.model.pages.requests import RequestRow
from tailgauge.model.pages.tracks import Track
from tailgauge.model.slo.objectives import LatencyMetric


class IncidentPage(BaseModel):
    """One incident, with its charts, its worst requests, and the alerts, silences and notes about it."""

    incident: Incident
    moment: datetime  # A moment at which it was under way, for the link to the GPU page.
    # The period that the tracks cover.
    start: datetime
    end: datetime
    shows_whole_incident: bool  # That period holds all of the incident, and little else.
    gap_heatmap: Heatmap | None  # The replica's token gaps, if the symptom is jitter. It goes first.
    tracks: list[Track]
    incident_markers: list[IncidentMarker]  # The replica's incidents in that period, including this one.
    rollouts: list[Rollout] = []  # Those that reached the replica in that period.
    related_incidents: list[Incident]  # Those that the same neighbor caused on other replicas.
    worst_metric: LatencyMetric  # The latency by which the worst requests were chosen.
    worst_requests: list[RequestRow]
    has_spans: bool  # Whether its replica was sending spans, without which no single request is known.
    alerts: list[Alert]  # Those that name this incident.
    # The labels of a silence that would hold back this incident's alert. If it has one for each of several
    # causes, this is for the first that is firing and not yet silenced.
    silence_match: dict[str, str]
    silences: list[Silence]  # The active silences that cover its alert.
    notes: list[Note]

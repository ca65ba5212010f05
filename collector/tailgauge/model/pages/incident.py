"""The incident page."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.alerts import Alert, Silence
from tailgauge.model.incidents import Incident, Mark
from tailgauge.model.notes import Note
from tailgauge.model.objectives import Latency
from tailgauge.model.pages.requests import RequestRow
from tailgauge.model.tracks import Track


class IncidentPage(BaseModel):
    incident: Incident
    moment: datetime  # One at which it was under way.
    start: datetime
    end: datetime
    whole: bool  # The range holds all of it, and little else.
    tracks: list[Track]
    marks: list[Mark]  # Its replica's, in the range, with itself.
    together: list[Incident]  # The same neighbor's, on other replicas.
    worst_by: Latency
    worst: list[RequestRow]
    alerts: list[Alert]
    silence_match: dict[str, str]  # What holds back its alert.
    silences: list[Silence]
    notes: list[Note]

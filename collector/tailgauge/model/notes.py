"""What people write down about an incident."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.names import clean_lines
from tailgauge_agent.errors import TailgaugeError

MAX_NOTE_CHARACTERS = 4000


class NewNote(BaseModel):
    incident: int
    text: str


class Note(BaseModel):
    """It belongs to a replica and a time, and so outlasts an incident that is merged or withdrawn."""

    id: int
    replica: str
    about: datetime
    written_at: datetime
    text: str


def checked_text(text: str) -> str:
    if not (text := clean_lines(text)):
        raise TailgaugeError("the note is empty")
    if len(text) > MAX_NOTE_CHARACTERS:
        raise TailgaugeError(f"a note holds {MAX_NOTE_CHARACTERS:,} characters, and this has {len(text):,}")
    return text

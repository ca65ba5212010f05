"""The request page."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.explanations import Explanation
from tailgauge.model.tracks import Track


class RequestRow(BaseModel):
    trace_id: str
    request_id: str | None
    span_key: str  # One trace can hold several requests.
    deployment: str
    replica: str
    tenant: str | None
    outcome: str
    failure: str | None = None  # A `Failure.code`.
    end: datetime
    e2e_seconds: float | None
    ttft_seconds: float | None
    tpot_seconds: float | None
    prompt_tokens: int | None
    output_tokens: int | None
    simulated: bool


class Slowest(BaseModel):
    headline: str
    requests: list[RequestRow]


class Companion(RequestRow):
    arrival: datetime
    scheduled: datetime | None = None
    first_token: datetime | None = None
    shared_seconds: float
    is_subject: bool


class RequestPage(BaseModel):
    request: Explanation
    trace_url: str | None
    same_id: list[RequestRow]  # Other requests that the id finds, the slowest first.
    omitted_spans: int  # More that it finds.
    company: list[Companion]  # In the order of arrival, with the request itself.
    company_finding: str
    start: datetime
    end: datetime
    tracks: list[Track]

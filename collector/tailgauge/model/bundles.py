"""What an evidence bundle holds beside its raw rows."""

from dataclasses import dataclass
from datetime import datetime

import pandas as pd
from pydantic import BaseModel

from tailgauge.model.baselines import Baseline
from tailgauge.model.incidents import Incident
from tailgauge.model.requests import Replica
from tailgauge.model.samples import Series

BUNDLE_FORMAT = 1
PAGE_FILE = "index.html"
MANIFEST_FILE = "incident.json"
SPANS_FILE = "spans.otlp.jsonl"
SAMPLES_FILE = "samples.jsonl"
CHECKSUMS_FILE = "SHA256SUMS"

PEER_COLUMNS = ("start_unix_us", "decoded_tokens", "observed_tpot_seconds", "expected_tpot_seconds")


def bundle_file_name(incident_id: int, pseudonyms: bool) -> str:
    """Name a bundle so that one with real names cannot be taken for the one that may be passed on."""
    return f"incident-{incident_id}{'' if pseudonyms else '-real-names'}.zip"


@dataclass(frozen=True)
class Peer:
    """Another replica of the same deployment. Its windows have at least `PEER_COLUMNS`."""

    replica: Replica
    node: str | None
    baselines: list[Baseline]
    windows: pd.DataFrame


class Sibling(BaseModel):
    """A `Peer` as it is written down."""

    replica: Replica
    node: str | None
    baselines: list[Baseline]
    windows: dict[str, list[float | None]]

    @classmethod
    def of(cls, peer: Peer) -> "Sibling":
        windows = {
            name: [None if pd.isna(value) else value for value in peer.windows[name]] for name in PEER_COLUMNS
        }
        return cls(replica=peer.replica, node=peer.node, baselines=peer.baselines, windows=windows)

    def as_peer(self) -> Peer:
        windows = pd.DataFrame(
            {name: pd.Series(self.windows.get(name), dtype=float) for name in PEER_COLUMNS}
        )
        return Peer(self.replica, self.node, self.baselines, windows)


class Gpu(BaseModel):
    uuid: str
    model: str | None
    driver: str | None


class Manifest(BaseModel):
    format: int = BUNDLE_FORMAT
    made_by: str
    made_at: datetime
    pseudonyms: bool
    incident: Incident
    instance: str | None
    gpus: list[Gpu]
    clock_offset_seconds: float | None  # Of the node from the collector.
    clock_correction_seconds: float | None = None  # Was subtracted from the node's times when they arrived.
    rows_from: datetime
    rows_to: datetime
    # The collector judged with more than the rows, so that comes along.
    replica: Replica
    baselines: list[Baseline]
    siblings: list[Sibling]


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    requests: pd.DataFrame  # With ids, `model` and `tenant`.
    series: list[Series]

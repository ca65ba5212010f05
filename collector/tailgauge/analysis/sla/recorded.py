"""Objectives judged on data that is all in memory, as the commands have it from files."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tailgauge.analysis.owners import possible_nodes
from tailgauge.analysis.sla.assessor import Assessor
from tailgauge.analysis.sla.books import Books
from tailgauge.analysis.sla.counting import audience_of, tally_minutes
from tailgauge.analysis.sla.metering import Spans, meter_minutes
from tailgauge.model.distribution import Values, as_histogram
from tailgauge.model.history import Change, History
from tailgauge.model.ledger import Cell, Meter, Tally
from tailgauge.model.objectives import Latency, Objective, Terms
from tailgauge.model.requests import Outcome, Requests, Vantage
from tailgauge.model.rollups import gap_tokens
from tailgauge.model.samples import Series
from tailgauge.model.standings import Standing
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, PLAUSIBLE, Range, join_ranges


def judge_recorded(terms: Terms, requests: Requests, series: Sequence[Series]) -> list[Standing]:
    ends_us = [*requests.frame["end_unix_us"].tolist(), *(one.end_unix_us for one in requests.gap_spans)]
    if not ends_us:
        return []
    span = Range(min(ends_us), max(ends_us) + 1).outer(MINUTE_US)
    history = History([Change(1, PLAUSIBLE.start_us, terms)])
    assessor = Assessor(Books(RecordedLedger(terms.objectives, requests, series), history, span))
    return [
        assessor.standing(version, subject, span)
        for version in history.versions
        for subject in assessor.subjects(version, span)
    ]


def _values(rows: pd.DataFrame, metric: Latency | None) -> Values:
    if metric is not Latency.TOKEN_GAP:
        return rows[metric.column].dropna().to_numpy() if metric else b""
    parts = rows[metric.column].dropna().tolist()
    is_exact = parts and not any(isinstance(one, bytes) for one in parts)
    return np.concatenate(parts) if is_exact else b"".join(map(as_histogram, parts))


class RecordedLedger:
    def __init__(self, objectives: Sequence[Objective], requests: Requests, series: Sequence[Series]) -> None:
        self._objectives, self._requests = objectives, requests
        self._meters = [
            entry for node in {one.key.node for one in series} for entry in self._meter(node, series)
        ]

    def cells(self, span: Range, metric: Latency | None) -> list[Cell]:
        cells = []
        for _, rows in self._within(span).groupby(["replica_id", "cohort_id"]):
            replica = self._requests.replicas[rows["replica_id"].iloc[0]]
            cohort = self._requests.cohorts[rows["cohort_id"].iloc[0]]
            tokens = [
                int(one.sum()) for one in (rows["prompt_tokens"], rows["output_tokens"], gap_tokens(rows))
            ]
            key = (audience_of(replica, cohort), cohort.prompt_band_tokens, cohort.outcome)
            if not replica.role:
                cells.append(Cell._make((*key, len(rows), *tokens, _values(rows, metric))))
        for one in self._requests.gap_spans:
            if span.start_us <= one.end_unix_us < span.end_us:
                audience = audience_of(
                    self._requests.replicas[one.replica_id], self._requests.cohorts[one.cohort_id]
                )
                values = one.token_gap_seconds if metric is Latency.TOKEN_GAP else b""
                cells.append(Cell(audience, None, Outcome.FINISHED, 0, 0, 0, one.gap_tokens, values))
        return cells

    def exact_cells(self, span: Range, metric: Latency, deployment: str) -> list[Cell]:
        return [cell for cell in self.cells(span, metric) if cell.audience.deployment == deployment]

    def expired(self, span: Range) -> None:
        return None

    def tallies(self, span: Range) -> dict[int, list[Tally]]:
        found: dict[int, list[Tally]] = {}
        for _, rows in self._within(span).groupby("replica_id"):
            replica = self._requests.replicas[rows["replica_id"].iloc[0]]
            for rule_id, _, audience, counts in tally_minutes(
                [] if replica.role else self._objectives, replica, rows, self._requests.cohorts
            ):
                found.setdefault(rule_id, []).append(Tally(audience, counts))
        return found

    def meters(self, span: Range) -> dict[str, Meter]:
        totals: dict[str, Meter] = {}
        for start_us, name, meter in self._meters:
            if span.start_us <= start_us < span.end_us:
                totals[name] = meter.plus(totals.get(name, Meter()))
        return totals

    def watched_hours(self, span: Range) -> dict[str, set[int]]:
        rows = self._within(span)
        hours = set(zip(rows["replica_id"], rows["end_unix_us"] // HOUR_US * HOUR_US, strict=True))
        found: dict[str, set[int]] = {}
        for replica_id, hour_us in hours:
            found.setdefault(self._requests.replicas[replica_id].deployment, set()).add(hour_us)
        for start_us, name, meter in self._meters:
            if meter.engine_seconds:
                found.setdefault(name, set()).add(start_us // HOUR_US * HOUR_US)
        return found

    def _within(self, span: Range) -> pd.DataFrame:
        frame = self._requests.frame
        return frame[frame["end_unix_us"].between(*span, inclusive="left")]

    def _meter(self, node: str, series: Sequence[Series]) -> list[tuple[int, str, Meter]]:
        own = [one for one in series if one.key.node == node]
        cohorts = self._requests.cohorts.items()
        at_engine = [
            key for key, one in cohorts if one.vantage is Vantage.ENGINE or one.outcome is Outcome.OK
        ]
        entries: list[tuple[int, str, Meter]] = []
        for span in join_ranges((one.lifetime.outer(MINUTE_US) for one in own), DAY_US):
            served, within = {}, self._within(span)
            for _, rows in within[within["cohort_id"].isin(at_engine)].groupby("replica_id"):
                replica = self._requests.replicas[rows["replica_id"].iloc[0]]
                if node in (nodes := possible_nodes(replica, ((one.key.node, one.labels) for one in series))):
                    minutes = (rows["end_unix_us"].to_numpy() - span.start_us) // MINUTE_US
                    weights = (np.ones(len(rows)), rows["output_tokens"].fillna(0).to_numpy())
                    sums = (np.bincount(minutes, one, span.length_us // MINUTE_US) for one in weights)
                    served[replica] = Spans._make(one / len(nodes) for one in sums)
            entries += meter_minutes(span, own, served)
        return entries

"""Objectives judged on data that is all in memory, as the commands have it from files."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tailgauge.analysis.owners import possible_nodes
from tailgauge.analysis.sla.assessor import Assessor
from tailgauge.analysis.sla.books import Books
from tailgauge.analysis.sla.counting import audience_of, tally_minutes
from tailgauge.analysis.sla.metering import Spans, meter_minutes
from tailgauge.model.activity import ENGINE_COUNTS, ENGINE_FIELDS, SPAN_COUNTS, TENANT_COUNTS, Activity, Rows
from tailgauge.model.distribution import Values, as_histogram
from tailgauge.model.history import Change, History
from tailgauge.model.ledger import Cell, Meter, Tally
from tailgauge.model.objectives import Latency, Objective, Terms
from tailgauge.model.requests import Outcome, Requests, Vantage, Viewpoint
from tailgauge.model.rollups import gap_tokens
from tailgauge.model.samples import Series
from tailgauge.model.skips import Loss, Skip, rename_losses
from tailgauge.model.standings import Standing
from tailgauge.model.times import DAY_US, MINUTE_US, PLAUSIBLE, Range, join_ranges


def judge_recorded(
    terms: Terms, requests: Requests, series: Sequence[Series], skips: Sequence[Skip] = ()
) -> list[Standing]:
    ends_us = [*requests.frame["end_unix_us"].tolist(), *(one.end_unix_us for one in requests.gap_spans)]
    if not ends_us:
        return []
    span = Range(min(ends_us), max(ends_us) + 1).outer(MINUTE_US)
    history = History([Change(1, PLAUSIBLE.start_us, terms)])
    assessor = Assessor(Books(RecordedLedger(terms.objectives, requests, series, skips), history, span))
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
    def __init__(
        self,
        objectives: Sequence[Objective],
        requests: Requests,
        series: Sequence[Series],
        skips: Sequence[Skip],
    ) -> None:
        self._objectives, self._requests, self._skips = objectives, requests, skips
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

    def losses(self, span: Range) -> list[Loss]:
        """A span without a usable time counts in the recording's first minute."""
        first_us = min(lifetime.start_us for lifetime in self.lifetimes().values())
        reported = {skip.loss.report_id: skip for skip in self._skips if skip.loss}
        losses = [
            skip.loss
            for skip in self._skips
            if skip.loss and span.start_us <= (skip.end_unix_us or first_us) < span.end_us
            if skip.loss.report_id is None or reported[skip.loss.report_id] is skip
        ]
        replicas = self._requests.replicas.values()
        return rename_losses(losses, ((replica.provisional_name, replica.deployment) for replica in replicas))

    def lifetimes(self) -> dict[tuple[str, Viewpoint], Range]:
        return {
            view: Range(int(rows["start_us"].min()), int(rows["start_us"].max()) + MINUTE_US)
            for view, rows in self._minutes_by_view.items()
        }

    def activity(
        self, ranges: Sequence[Range], step_us: int, deployments: Collection[str]
    ) -> dict[str, Activity]:
        whole = Range(ranges[0].start_us, ranges[-1].end_us)
        spans = self._counts(whole, deployments, SPAN_COUNTS)
        engines: dict[str, list[tuple[float, ...]]] = {name: [] for name in deployments}
        for start_us, name, meter in self._meters:
            if name in engines and whole.start_us <= start_us < whole.end_us:
                engines[name].append((start_us, *(getattr(meter, field) for field in ENGINE_FIELDS)))
        return {
            name: Activity(
                {view: rows for (deployment, view), rows in spans.items() if deployment == name},
                np.array(engines[name], ENGINE_COUNTS),
            )
            for name in deployments
        }

    def tenant_counts(
        self, span: Range, step_us: int, deployments: Collection[str]
    ) -> dict[tuple[str, Viewpoint], Rows]:
        return self._counts(span, deployments, TENANT_COUNTS)

    def first_requests(self, span: Range, label: str) -> dict[str | None, int]:
        firsts_us: dict[str | None, int] = {}
        for _, rows in self._within(span).groupby(["replica_id", "cohort_id"]):
            replica = self._requests.replicas[rows["replica_id"].iloc[0]]
            name = getattr(audience_of(replica, self._requests.cohorts[rows["cohort_id"].iloc[0]]), label)
            firsts_us[name] = min(int(rows["end_unix_us"].min()), firsts_us.get(name, span.end_us))
        return firsts_us

    def _counts(
        self, span: Range, deployments: Collection[str], dtype: np.dtype[Any]
    ) -> dict[tuple[str, Viewpoint], Rows]:
        counts = {}
        for view, rows in self._minutes_by_view.items():
            if view[0] in deployments:
                inside = rows[rows["start_us"].between(*span, inclusive="left")]
                counts[view] = inside[list(dtype.names or ())].to_records(index=False).astype(dtype)
        return counts

    @cached_property
    def _minutes_by_view(self) -> dict[tuple[str, Viewpoint], pd.DataFrame]:
        """The requests of each view, by minute and cohort."""
        frame = self._requests.frame
        sizes = frame.groupby(["replica_id", "cohort_id", frame["end_unix_us"] // MINUTE_US]).size()
        counts: dict[Any, int] = {
            (gaps.replica_id, gaps.cohort_id, gaps.end_unix_us // MINUTE_US): 0
            for gaps in self._requests.gap_spans
        }
        rows: dict[tuple[str, Viewpoint], list[tuple[int, int, bool, bool]]] = {}
        counts.update(sizes.to_dict())
        for (replica_id, cohort_id, minute), requests in counts.items():
            replica, cohort = self._requests.replicas[replica_id], self._requests.cohorts[cohort_id]
            row = (
                minute * MINUTE_US,
                0 if replica.role else requests,
                cohort.outcome.failed,
                bool(cohort.tenant),
            )
            rows.setdefault((replica.deployment, replica.viewpoint), []).append(row)
        columns = ["start_us", "requests", "failed", "has_tenant"]
        return {view: pd.DataFrame(own, columns=columns) for view, own in rows.items()}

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

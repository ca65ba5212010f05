"""Splits the extra latency of the slowest 1% of requests or gaps into own load, outside causes and the rest.

It works from the diagnosis's five-second windows. Each has the TPOT of its slowest request, and the TPOT
that the replica's baseline expected for that request given its load. For a request in the tail:

    actual / P50 = (expected / P50) * (actual / expected)

The first factor is due to the replica's own load. The second is outside interference if the request ran
during an incident with an outside cause, and otherwise unexplained. Taking logarithms turns the factors into
shares that add up, and those are summed over the requests in the tail.

A tail of token gaps is split in the same way, from each window's longest gap and the length that the
replica's own batch, prefills and preemptions explain.

In this module a "window" is one of those five-second windows. A "period" is what the summary reports a tail
ratio for: its whole time range, or one of its `JitterWindow`s.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tailgauge.analysis.array_math import divide_or_nan
from tailgauge.model.arrays import Floats, Ints
from tailgauge.model.diagnosis.causes import CauseKind
from tailgauge.model.diagnosis.incidents import RULED_OUT_MORE_TRAFFIC, Finding
from tailgauge.model.diagnosis.windows import SLOWEST_COLUMNS, WINDOW_US, TailBasis
from tailgauge.model.frames import Columns
from tailgauge.model.latency.summary import DeploymentSummary, JitterWindow, TailSplit
from tailgauge.model.slo.status import Verdict
from tailgauge.model.times import MINUTE_US, TimeRange, to_unix_us

ColumnMapping = Mapping[str, NDArray[Any]]

# A request is in the tail from this share of P99 up. Histograms and interpolation both put P99 a little above
# the real request that it stands for.
_TAIL_THRESHOLD_RATIO = 0.97
# A request is filed under the window in which it ended, which can be this long after its incident ended.
_INCIDENT_AFTERMATH_US = 3 * WINDOW_US
# The TPOT "before an incident" is the median over this long.
_REFERENCE_PERIOD_US = 3 * MINUTE_US
# A period gets a split only if this share of its tail has an expected value.
_MIN_EXPLAINABLE_RATIO = 0.5
_SHARE_DECIMALS = 2


def has_breach(deployment: DeploymentSummary) -> bool:
    """Whether the tail ratio is breached in any period. Only such a tail is split, and only from spans."""
    if not deployment.jitter_percentiles:
        return False
    verdicts = [deployment.jitter.verdict, *(window.verdict for window in deployment.windows)]
    return Verdict.BREACHED in verdicts


def needs_reference(finding: Finding, basis: TailBasis) -> bool:
    """Whether the tail during an incident is split from the whole incident, and the time before it.

    That is for TPOT, whose tail is a few requests. A period has enough long gaps to be split by itself.
    """
    return basis == "tpot" and _has_foreign_cause(finding)


def _has_foreign_cause(finding: Finding) -> bool:
    """Whether the incident slowed the replica, for any reason that is not known to be its own."""
    causes = [part.cause for part in finding.incident.causes]
    return any(cause.kind is not CauseKind.OWN and not cause.traits.is_independent for cause in causes)


def get_reference_range(finding: Finding) -> TimeRange:
    """Returns the time whose windows are needed to split an incident: all of it, and the minutes before."""
    return TimeRange(finding.time_range.start_us - _REFERENCE_PERIOD_US, finding.time_range.end_us)


def compute_tail_splits(
    deployment: DeploymentSummary,
    windows: pd.DataFrame | ColumnMapping,
    findings: Mapping[int, Sequence[Finding]],
    reference_windows: pd.DataFrame,
) -> DeploymentSummary:
    """Returns the summary with `tail` filled in for each period that breaches the tail ratio.

    `windows` have a `replica_id` column. They may be a sample, with a `weight` column that says how many
    windows each stands for. `findings` are the incidents by replica id. `reference_windows` must include
    all the windows in the `get_reference_range` of each finding that `needs_reference`.
    """
    if not has_breach(deployment) or not len(windows["replica_id"]):
        return deployment
    jitter = deployment.jitter
    splitter = _TailSplitter(jitter.basis, _to_columns(windows), findings, _to_columns(reference_windows))
    jitter_windows = _add_window_splits(splitter, deployment.windows)
    overall = deployment.jitter_percentiles
    if (
        jitter.verdict is Verdict.BREACHED
        and overall
        and (deployment.is_mostly_traced or not jitter.p99_over_p50_bounds)
    ):
        all_in_one_period = np.zeros(len(splitter.starts_us), np.int64)
        [tail] = splitter.split_periods(all_in_one_period, np.array([overall.p50]), np.array([overall.p99]))
        jitter = jitter.model_copy(update={"tail": tail})
    return deployment.model_copy(update={"windows": jitter_windows, "jitter": jitter})


def _add_window_splits(
    splitter: "_TailSplitter", jitter_windows: Sequence[JitterWindow]
) -> list[JitterWindow]:
    if not any(jitter_window.verdict is Verdict.BREACHED for jitter_window in jitter_windows):
        return list(jitter_windows)
    # The odd-numbered periods are the jitter windows. The even ones are the times between them, which like
    # the windows without a breach get no percentiles, and so no split.
    edges_us = [to_unix_us(edge) for period in jitter_windows for edge in (period.start, period.end)]
    p50s = np.full(len(edges_us) + 1, np.nan)
    p99s = np.full(len(edges_us) + 1, np.nan)
    for index, jitter_window in enumerate(jitter_windows):
        if jitter_window.verdict is Verdict.BREACHED and jitter_window.p50 and jitter_window.p99:
            p50s[2 * index + 1] = jitter_window.p50
            p99s[2 * index + 1] = jitter_window.p99
    period_numbers = np.searchsorted(edges_us, splitter.starts_us, "right")
    tails = splitter.split_periods(period_numbers, p50s, p99s)[1::2]
    return [
        jitter_window.model_copy(update={"tail": tail}) if tail else jitter_window
        for jitter_window, tail in zip(jitter_windows, tails, strict=True)
    ]


class _TailSplitter:
    """Holds a deployment's windows, with what its incidents say about each, and splits periods of them."""

    def __init__(
        self,
        basis: TailBasis,
        windows: Columns,
        findings: Mapping[int, Sequence[Finding]],
        reference_windows: Columns,
    ) -> None:
        self._basis = basis
        self.starts_us = windows["start_unix_us"]
        window_count = len(self.starts_us)
        self._weights = windows.get("weight", np.ones(window_count))
        self._slowest_seconds = windows[SLOWEST_COLUMNS[basis].observed]
        self._slowest_expected_seconds = windows[SLOWEST_COLUMNS[basis].expected]

        self._slowdowns = divide_or_nan(windows["observed_tpot_seconds"], windows["expected_tpot_seconds"])
        # The windows with a known slowdown, in ascending order of it. Every median reuses this one sort.
        self._by_slowdown = np.argsort(self._slowdowns)[: np.count_nonzero(~np.isnan(self._slowdowns))]

        # Of what the load does not explain, the shares that each window's incidents give to these causes.
        self._outside_shares = np.zeros(window_count)
        self._own_shares = np.zeros(window_count)
        self._is_in_foreign_incident = np.zeros(window_count, bool)  # One with any cause that is not own.
        # For a window in an incident that `needs_reference`, these are the results of `_split_incident`.
        self._reference_seconds = np.full(window_count, np.nan)
        self._incident_own_load_ratios = np.full(window_count, np.nan)
        for replica_id, replica_findings in findings.items():
            if replica_findings:
                is_of_replica = reference_windows["replica_id"] == replica_id
                references = {name: column[is_of_replica] for name, column in reference_windows.items()}
                replica_rows = np.flatnonzero(windows["replica_id"] == replica_id)
                self._mark_incidents(replica_rows, replica_findings, references)

    def _mark_incidents(self, rows: Ints, findings: Sequence[Finding], reference_windows: Columns) -> None:
        """Records one replica's incidents for those of its windows, `rows`, that they overlap."""
        starts_us = self.starts_us[rows]
        for finding in findings:
            ends_after_incident_starts = starts_us > finding.time_range.start_us - WINDOW_US
            starts_before_aftermath_ends = starts_us < finding.time_range.end_us + _INCIDENT_AFTERMATH_US
            incident_rows = rows[ends_after_incident_starts & starts_before_aftermath_ends]
            # An independent cause, such as rate limiting, makes no request slower.
            parts = [part for part in finding.incident.causes if not part.cause.traits.is_independent]
            outside_share = sum(part.share for part in parts if part.cause.kind.is_outside)
            own_share = sum(part.share for part in parts if part.cause.kind is CauseKind.OWN)
            np.maximum.at(self._outside_shares, incident_rows, min(outside_share, 1))
            np.maximum.at(self._own_shares, incident_rows, own_share)
            self._is_in_foreign_incident[incident_rows] |= _has_foreign_cause(finding)
            if needs_reference(finding, self._basis):
                reference_seconds, own_load_ratio = _split_incident(finding, reference_windows)
                self._reference_seconds[incident_rows] = reference_seconds
                self._incident_own_load_ratios[incident_rows] = own_load_ratio

    def split_periods(self, period_numbers: Ints, p50s: Floats, p99s: Floats) -> list[TailSplit | None]:
        """Returns the split of each period's tail, or None where too little of it can be explained.

        `period_numbers` gives each window's period, and `p50s` and `p99s` give each period's percentiles.
        """
        tail_rows = np.flatnonzero(self._slowest_seconds >= _TAIL_THRESHOLD_RATIO * p99s[period_numbers])
        rows = tail_rows[self._slowest_expected_seconds[tail_rows] > 0]  # These can be explained.
        excess, excess_beyond_load = self._measure_excess(rows, period_numbers, p50s)
        outside_shares = self._outside_shares[rows]
        unexplained_shares = (1 - outside_shares - self._own_shares[rows]).clip(0)

        def sum_by_period(summed_rows: Ints, amounts: Floats | float) -> list[float]:
            weighted = self._weights[summed_rows] * amounts
            sums: list[float] = np.bincount(period_numbers[summed_rows], weighted, len(p50s)).tolist()
            return sums

        splits: list[TailSplit | None] = []
        for tail_weight, explainable_weight, total, outside, unexplained in zip(
            sum_by_period(tail_rows, 1),
            sum_by_period(rows, 1),
            sum_by_period(rows, excess),
            sum_by_period(rows, excess_beyond_load * outside_shares),
            sum_by_period(rows, excess_beyond_load * unexplained_shares),
            strict=True,
        ):
            if total and explainable_weight >= max(_MIN_EXPLAINABLE_RATIO * tail_weight, 1):
                splits.append(_round_shares(outside / total, unexplained / total))
            else:
                splits.append(None)
        return splits

    def _measure_excess(self, rows: Ints, period_numbers: Ints, p50s: Floats) -> tuple[Floats, Floats]:
        """Returns the log excess of each window's slowest value, and its part that load cannot explain."""
        slowest_seconds = self._slowest_seconds[rows]
        expected_seconds = self._slowest_expected_seconds[rows]
        base_seconds = p50s[period_numbers[rows]]

        # A neighbor that slows every request alike raises P50 too, and makes no tail. Dividing P50 by the
        # median slowdown gives the value that the median load would have had without it.
        median_slowdowns = np.fmax(self._compute_median_slowdowns(period_numbers, len(p50s)), 1)
        expected_p50s = (p50s / median_slowdowns)[period_numbers[rows]]

        # In a period that is mostly one incident, P50 is slow too. So a request in an incident is compared
        # with the TPOT before that incident, which is the same in every period, or its expected one if lower.
        reference_seconds = np.minimum(self._reference_seconds[rows], expected_seconds)
        has_reference = reference_seconds > 0
        base_seconds = np.where(has_reference, reference_seconds, base_seconds)
        if self._basis == "token_gap":
            # A gap can end several tokens, so it cannot be compared with a TPOT.
            base_seconds = np.where(self._is_in_foreign_incident[rows], expected_p50s, base_seconds)

        excess = np.log(slowest_seconds / base_seconds).clip(0)
        load_excess = np.clip(np.log(expected_seconds / expected_p50s), 0, excess)
        incident_load_excess = excess * self._incident_own_load_ratios[rows]
        return excess, excess - np.where(has_reference, incident_load_excess, load_excess)

    def _compute_median_slowdowns(self, period_numbers: Ints, period_count: int) -> Floats:
        """Returns the weighted median slowdown of each period's windows, or NaN if none is known."""
        weights = self._weights[self._by_slowdown]
        periods = period_numbers[self._by_slowdown]
        # A stable sort by period keeps each period's slowdowns ascending. It is fastest on a small type.
        order = np.argsort(periods.astype(np.min_scalar_type(period_count)), kind="stable")
        # The NaN at the end is what an empty last period finds.
        slowdowns = np.append(self._slowdowns[self._by_slowdown][order], np.nan)
        cumulative_weights = np.cumsum(weights[order])

        period_weights = np.bincount(periods, weights, period_count)
        middle_ranks = np.cumsum(period_weights) - (period_weights + 1) / 2
        below = slowdowns[np.searchsorted(cumulative_weights, np.floor(middle_ranks), "right")]
        above = slowdowns[np.searchsorted(cumulative_weights, np.ceil(middle_ranks), "right")]
        return np.where(period_weights > 0, (below + above) / 2, np.nan)


def _split_incident(finding: Finding, windows: ColumnMapping) -> tuple[float, float]:
    """Returns the TPOT before an incident, and the share of the rise from it that own load explains.

    Both are NaN if that cannot be told. It uses the whole incident, because the two or three slowest
    requests of a short period would give shares by chance.
    """
    starts_us = windows["start_unix_us"]
    expected_seconds = windows["expected_tpot_seconds"]
    incident_range = finding.time_range
    is_during = (starts_us >= incident_range.start_us) & (starts_us < incident_range.end_us)
    is_during &= (windows["slowest_expected_tpot_seconds"] > 0) & (expected_seconds > 0)
    if not is_during.any():
        return np.nan, np.nan

    is_before = (starts_us >= get_reference_range(finding).start_us) & (starts_us < incident_range.start_us)
    healthy_seconds = np.where(np.isnan(expected_seconds), windows["observed_tpot_seconds"], expected_seconds)
    before_seconds = healthy_seconds[is_before & (healthy_seconds > 0)]
    reference_seconds = float(
        np.median(before_seconds if len(before_seconds) else expected_seconds[is_during])
    )

    slowest_expected_seconds = windows["slowest_expected_tpot_seconds"][is_during]
    base_seconds = np.minimum(reference_seconds, slowest_expected_seconds)
    excess = np.log(windows["slowest_tpot_seconds"][is_during] / base_seconds).clip(0)
    if not excess.any():
        return np.nan, np.nan
    # If traffic did not rise, the batch was fuller only because of the slowdown. That is not own load.
    incident = finding.incident
    if incident.has_outside_cause and RULED_OUT_MORE_TRAFFIC in incident.ruled_out:
        base_seconds = np.maximum(base_seconds, expected_seconds[is_during])
    load_excess = np.clip(np.log(slowest_expected_seconds / base_seconds), 0, excess)
    return reference_seconds, float(load_excess.sum() / excess.sum())


def _round_shares(outside_ratio: float, unexplained_ratio: float) -> TailSplit:
    """Rounds the shares so that they still add up to 1. Own load gets what the other two leave."""
    outside_ratio = round(outside_ratio, _SHARE_DECIMALS)
    unexplained_ratio = round(min(unexplained_ratio, 1 - outside_ratio), _SHARE_DECIMALS)
    own_load_ratio = abs(round(1 - outside_ratio - unexplained_ratio, _SHARE_DECIMALS))  # Never -0.0.
    return TailSplit(
        own_load_ratio=own_load_ratio, outside_ratio=outside_ratio, unexplained_ratio=unexplained_ratio
    )


def _to_columns(table: pd.DataFrame | ColumnMapping) -> Columns:
    return {str(name): np.asarray(column) for name, column in table.items()}

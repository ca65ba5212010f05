"""Decides whether an incident's symptom is jitter, and finds the jitter that no suspect accounts for."""

import numpy as np

from tailgauge.analysis.diagnosis.detection.anomalies import WindowAnomalies
from tailgauge.analysis.diagnosis.detection.costs import Suspect
from tailgauge.analysis.diagnosis.detection.runs import mark_runs
from tailgauge.analysis.diagnosis.incidents.claims import UNEXPLAINED_EVIDENCE, Attribution, WindowClaims
from tailgauge.model.arrays import Mask
from tailgauge.model.diagnosis.incidents import Stalls

# The symptom is jitter if stalls make up this share of the cost.
MIN_STALL_SHARE = 0.5

# With no suspect to say where to look, every period of a week is tried. So stalls must go on for this many
# windows, be this many, and cost this many standard errors.
_MIN_UNEXPLAINED_WINDOWS = 6
_MIN_UNEXPLAINED_STALLS = 5
_MIN_UNEXPLAINED_DEVIATIONS = 5


def find_stalls(attribution: Attribution, is_unclaimed: Mask) -> Stalls | None:
    """Return the stalls of an incident if they make up most of its slowdown, and None if it was steady."""
    period = attribution.period
    detector = attribution.contention_detector
    # Contention for a link or a disk lengthens the gaps with a prefill, which is no stall.
    if period.basis != "tpot" or (detector and not detector.measures_time_lost):
        return None
    # A rank that is steadily slow has longer prefills too, which look like stalls beside the other ranks'.
    has_bursts = detector and detector.count_bursts(period.run)
    if period.anomalies.steps.describe_slow_part(period.windows) and not has_bursts:
        return None
    windows = mark_runs([period.run], len(is_unclaimed))
    cost = np.log(period.anomalies.decode.estimate(windows).value)
    stalls = period.measure_stalls(MIN_STALL_SHARE * cost, is_unclaimed)
    if not detector:
        return stalls
    return detector.group_stalls(stalls or detector.estimate_stalls(period, cost), period.run)


def claim_unexplained_stalls(claims: WindowClaims, anomalies: WindowAnomalies) -> None:
    """Claim the periods with stalls that belong to no incident yet."""
    slowdowns = anomalies.stalls.slowdowns
    incident_runs = [attribution.period.run for attribution in claims.attributions]
    is_free = claims.is_unclaimed & ~mark_runs(incident_runs, len(claims.is_unclaimed))
    is_flagged = slowdowns.mark_slow(is_free)
    for period in claims.find_periods(is_flagged, ~slowdowns.is_evaluated, np.ones(len(is_free), bool)):
        # A load that the curve does not know can make long gaps in ways that it does not know either.
        if is_flagged[period.run].sum() < _MIN_UNEXPLAINED_WINDOWS or period.has_more_demand:
            continue
        is_quiet = is_free & ~is_flagged & ~period.windows
        suspect = Suspect(period.windows.astype(float))
        [cost] = anomalies.stall_costs.fit([suspect], period.run, is_quiet | period.windows)
        if cost.value < np.log(slowdowns.threshold) or not cost.is_beyond_chance(_MIN_UNEXPLAINED_DEVIATIONS):
            continue
        stalls = anomalies.stalls.measure(period.windows, is_quiet)
        if stalls and stalls.count >= _MIN_UNEXPLAINED_STALLS:
            run = period.run
            claims.claim(
                Attribution(
                    period,
                    UNEXPLAINED_EVIDENCE,
                    run.start,
                    run.stop,
                    stalls=stalls,
                    slowdown=cost.to_slowdown(),
                )
            )

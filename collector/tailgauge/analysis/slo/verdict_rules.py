"""Gives the verdict on a measurement, allowing for what its kind of data can and cannot show.

Good counts are not always enough. An engine's spans cannot show availability, for example, and TPOT cannot
show that single token gaps were short. Such data can prove a breach, but never that the objective was met.
"""

import math

from tailgauge.analysis.slo.engines.advice import explain_undecided
from tailgauge.analysis.slo.engines.bounds import count_abandoned
from tailgauge.analysis.slo.measurement import SliMeasurement
from tailgauge.analysis.slo.verdicts import ReasonedVerdict, compute_allowed_bad, evaluate_counts
from tailgauge.model.captions import MIN_TOKENS_PER_MULTI_TOKEN_CHUNK
from tailgauge.model.correlation.views import MIN_GAP_COVERAGE_RATIO
from tailgauge.model.slo.objectives import LatencyMetric, Objective, ObjectiveKind
from tailgauge.model.slo.status import Verdict, format_attainment_or_bounds
from tailgauge.model.telemetry.replicas import Vantage
from tailgauge.model.units import format_attainment, format_count, format_number, format_ratio

_NO_GAPS_REASON = (
    "No single token gaps were recorded, and TPOT, a request's mean gap, cannot stand in for them."
)


def evaluate_measurement(objective: Objective, measurement: SliMeasurement) -> ReasonedVerdict:
    """Gives the verdict on the requests that were seen. Missing data and coverage are not considered yet."""
    result = _evaluate_by_kind_of_data(objective, measurement)
    result = _explain_bounds(objective, measurement, result)
    result = _allow_for_expired(objective, measurement, result)
    result = _mention_unseen_failures(measurement, result)
    return _allow_for_contradictions(measurement, result)


def is_mostly_unmeasured(measurement: SliMeasurement) -> bool:
    """Returns whether more requests lack the objective's metric than could be evaluated."""
    return measurement.counts.unmeasured > measurement.total and measurement.counted == "requests"


def can_show_met(objective: Objective, measurement: SliMeasurement) -> bool:
    """Returns whether this kind of data could show the objective to be met, however good its counts."""
    return not (
        is_mostly_unmeasured(measurement)
        or _is_availability_at_engine(objective, measurement)
        or _lacks_token_gaps(objective, measurement)
    )


def list_contradictions(measurement: SliMeasurement) -> list[str]:
    """Returns the distinct sentences that say why views were rejected."""
    sentences = (sentence for sentences in measurement.contradictions.values() for sentence in sentences)
    return list(dict.fromkeys(sentences))


def list_undecided_reasons(objective: Objective, measurement: SliMeasurement) -> list[str]:
    """Returns sentences on why engines' metrics leave values undecided, and on what would settle them."""
    if not measurement.engines:
        return []
    if objective.kind is ObjectiveKind.AVAILABILITY:
        return ["In the time without spans there are only the engine's metrics, which miss failures."]
    if measurement.has_spans_without_gaps:
        return ["The spans record no single token gaps."]
    return list(explain_undecided(objective, measurement.metrics, measurement.engines))


def _is_availability_at_engine(objective: Objective, measurement: SliMeasurement) -> bool:
    return objective.kind is ObjectiveKind.AVAILABILITY and measurement.vantage is Vantage.ENGINE


def _misses_failures(measurement: SliMeasurement) -> bool:
    return any(engine.rollup.unchecked_requests for engine in measurement.engines)


def _lacks_token_gaps(objective: Objective, measurement: SliMeasurement) -> bool:
    return objective.metric is LatencyMetric.TOKEN_GAP and measurement.counted != "token gaps"


def _evaluate_by_kind_of_data(objective: Objective, measurement: SliMeasurement) -> ReasonedVerdict:
    if not measurement.views:
        where = f" at the {objective.measured_at}" if objective.measured_at else ""
        return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, f"No request was seen{where}.")
    if _lacks_token_gaps(objective, measurement):
        return _evaluate_without_gaps(objective, measurement)
    if is_mostly_unmeasured(measurement):
        return _evaluate_best_case(objective, measurement)
    if _is_availability_at_engine(objective, measurement):
        return _evaluate_availability_at_engine(objective, measurement)
    if objective.kind is ObjectiveKind.TAIL_RATIO:
        result = _evaluate_tail_ratio(objective, measurement)
    else:
        result = _evaluate_attainment(objective, measurement)
    return _allow_for_histogram_limits(objective, measurement, result)


def _evaluate_attainment(objective: Objective, measurement: SliMeasurement) -> ReasonedVerdict:
    """Compares the share of good requests with the target, and says how many of the bad ones failed."""
    counts = measurement.counts
    result = evaluate_counts(
        objective, counts.good, measurement.total, measurement.counted, measurement.undecided
    )
    if counts.errors and objective.kind is not ObjectiveKind.AVAILABILITY:
        return result.add_reason(f"The bad include {format_count(counts.errors, 'request')} that failed.")
    return result


def _evaluate_tail_ratio(objective: Objective, measurement: SliMeasurement) -> ReasonedVerdict:
    """Compares the observed ratio with its limit. Failures can breach it even if the ratio is within."""
    by_counts = _evaluate_attainment(objective, measurement)
    bounds = _get_tail_ratio_bounds(measurement)
    if bounds is None or (by_counts.verdict is Verdict.TOO_LITTLE_DATA and not by_counts.bounds_disagree):
        return by_counts
    lowest, highest = bounds
    ratio = " to ".join(dict.fromkeys(format_ratio(bound, objective.ratio_limit) for bound in bounds))
    if highest == math.inf:
        ratio = f"at least {format_ratio(lowest, objective.ratio_limit)}"
    reason = (
        f"{objective.percentile_label} of {LatencyMetric(measurement.basis).label} was"
        f" {ratio}× its P{format_number(100 * objective.base_ratio)};"
        f" the limit is {format_number(objective.ratio_limit)}×."
    )
    if round(lowest, 9) > objective.ratio_limit and measurement.total >= objective.min_requests:
        return ReasonedVerdict(Verdict.BREACHED, reason)
    if by_counts.verdict is Verdict.BREACHED and measurement.counts.errors:
        attainment = format_attainment_or_bounds(None, measurement.attainment_bounds, objective.target_ratio)
        failures = format_count(measurement.counts.errors, "failed request")
        return ReasonedVerdict(
            Verdict.BREACHED, f"{reason} But with {failures}, only {attainment} were good."
        )
    if round(highest, 9) > objective.ratio_limit or by_counts.bounds_disagree:
        return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, reason, bounds_disagree=True)
    return ReasonedVerdict(Verdict.MET, reason)


def _get_tail_ratio_bounds(measurement: SliMeasurement) -> tuple[float, float] | None:
    """Returns the least and the most that the ratio can be, which are equal if it is known."""
    if bounds := measurement.tail_ratio_bounds:
        return bounds.lower, bounds.upper or math.inf
    return None if measurement.tail_ratio is None else (measurement.tail_ratio, measurement.tail_ratio)


def _evaluate_without_gaps(objective: Objective, measurement: SliMeasurement) -> ReasonedVerdict:
    """Evaluates an objective on token gaps when none were recorded.

    TPOT may still breach a tail ratio, but not a contractual one, since the contract names another metric.
    """
    if objective.kind is not ObjectiveKind.TAIL_RATIO or _get_tail_ratio_bounds(measurement) is None:
        return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, _NO_GAPS_REASON)
    by_tpot = _evaluate_tail_ratio(objective, measurement)
    if by_tpot.verdict is Verdict.BREACHED and not objective.contractual:
        return by_tpot.add_reason("No single token gaps were recorded.")
    return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, f"{by_tpot.reason} {_NO_GAPS_REASON}")


def _evaluate_best_case(objective: Objective, measurement: SliMeasurement) -> ReasonedVerdict:
    """Evaluates requests of which most lack the metric, by assuming that all of those were good.

    The few that can be evaluated may be just the failures, so their own share would mislead.
    """
    unmeasured = measurement.counts.unmeasured
    requests = measurement.total + unmeasured
    if measurement.bad <= compute_allowed_bad(objective, requests) or requests < objective.min_requests:
        reason = f"{unmeasured:,} of {requests:,} requests lack the figure to judge."
        return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, reason)
    best_attainment = format_attainment(1 - measurement.bad / requests, objective.target_ratio)
    reason = (
        f"At best {best_attainment} of {requests:,} requests were good,"
        f" as {unmeasured:,} lack the figure to judge."
    )
    return ReasonedVerdict(Verdict.BREACHED, reason)


def _evaluate_availability_at_engine(objective: Objective, measurement: SliMeasurement) -> ReasonedVerdict:
    """Evaluates availability at an engine, which misses many failures and so can show only a breach."""
    result = _evaluate_attainment(objective, measurement)
    if result.verdict is Verdict.BREACHED:
        return result.add_reason(
            f"The engine's {'metrics' if measurement.engines else 'spans'} miss other failures."
        )
    if not measurement.engines:
        reason = "It rests on the engine's spans, which miss refused and aborted requests."
    elif _misses_failures(measurement):
        reason = "It rests on the engine's metrics, which do not count failures."
    else:
        reason = (
            "It rests on the engine's metrics, which miss requests that never reached it or whose client"
            " gave up."
        )
    if measurement.counts.errors:
        reason += f" Known so far: {format_count(measurement.counts.errors, 'failure')}."
    return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, reason)


def _allow_for_histogram_limits(
    objective: Objective, measurement: SliMeasurement, result: ReasonedVerdict
) -> ReasonedVerdict:
    """Qualifies a verdict for chunks of several tokens, for few recorded gaps, and for a close call."""
    if (measurement.tokens_per_chunk or 0) >= MIN_TOKENS_PER_MULTI_TOKEN_CHUNK:
        result = result.add_reason(f"A chunk held {measurement.tokens_per_chunk:.1f} tokens on average.")
    if result.verdict is Verdict.MET and measurement.gap_coverage_ratio < MIN_GAP_COVERAGE_RATIO:
        sentence = f"Gaps were recorded for only {measurement.gap_coverage_ratio:.0%} of the tokens."
        if measurement.vantage is Vantage.ENGINE:  # Some replicas record no gaps, and theirs may be bad.
            return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, sentence)
        # Outside an engine, the other tokens are in replies that were not streamed, and so have no gaps.
        return result.add_reason(sentence)
    if measurement.is_close_call and result.verdict is not Verdict.TOO_LITTLE_DATA:
        result = result.add_reason("That is within the histograms' error of the limit.")
        if objective.contractual:
            return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, result.reason)
    return result


def _explain_bounds(
    objective: Objective, measurement: SliMeasurement, result: ReasonedVerdict
) -> ReasonedVerdict:
    """Says why some values are undecided and, if that leaves the verdict open, what would settle it."""
    if result.bounds_disagree and (sentences := list_undecided_reasons(objective, measurement)):
        return result.add_reason(" ".join(sentences))
    return result


def _allow_for_expired(
    objective: Objective, measurement: SliMeasurement, result: ReasonedVerdict
) -> ReasonedVerdict:
    """Keeps the verdict only if it is the same whether the expired requests were all good or all slow."""
    count = measurement.expired
    if not count:
        return result
    total, undecided = measurement.total + count, measurement.undecided + count
    with_expired = evaluate_counts(objective, measurement.counts.good, total, measurement.counted, undecided)
    expired = f"{format_count(count, 'request')} expired before this objective could count them"
    if with_expired.verdict is result.verdict and (
        result.bounds_disagree or not with_expired.bounds_disagree
    ):
        return result.add_reason(f"Another {expired}, which cannot change that.")
    reason = f"{expired}, and their histograms do not settle the verdict."
    return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, reason)


def _mention_unseen_failures(measurement: SliMeasurement, result: ReasonedVerdict) -> ReasonedVerdict:
    """Says what "met" leaves out if it rests on engines' metrics. Like their spans, those miss failures."""
    if result.verdict is not Verdict.MET:
        return result
    if _misses_failures(measurement):
        result = result.add_reason("The engine counts no failures, so failed requests are not among the bad.")
    if abandoned := sum(map(count_abandoned, measurement.engines)):
        result = result.add_reason(
            f"About {format_count(abandoned, 'request')} got a first token and never finished, as when a"
            " client gives up. The engine does not count those as failed."
        )
    return result


def _allow_for_contradictions(measurement: SliMeasurement, result: ReasonedVerdict) -> ReasonedVerdict:
    """Says which views were rejected. If that leaves a deployment with no view, the objective is not met."""
    sentences = list_contradictions(measurement)
    deployments_without_view = measurement.contradictions.keys() - measurement.views.keys()
    if deployments_without_view and result.verdict is not Verdict.BREACHED:
        reason = " ".join([*sentences, "No other view can judge its requests."])
        return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, reason)
    return result._replace(reason=" ".join([result.reason, *sentences]))

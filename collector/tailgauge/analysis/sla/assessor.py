"""An objective's standing for each of its subjects, with its budget."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from tailgauge.analysis.sla.books import Books
from tailgauge.analysis.sla.doubts import judge_with_missing
from tailgauge.analysis.sla.measuring import Measured, Measurer
from tailgauge.analysis.sla.missing import Missing, MissingFinder
from tailgauge.analysis.sla.unmonitored import LOOKBACK_US
from tailgauge.analysis.sla.verdicts import Judged, allowed_bad, interval, judge_counts
from tailgauge.model.calendars import local
from tailgauge.model.captions import SEVERAL_TOKENS
from tailgauge.model.history import Version
from tailgauge.model.objectives import EACH, Latency, Objective, ObjectiveKind
from tailgauge.model.requests import Vantage
from tailgauge.model.standings import Budget, SpanCoverage, Standing, Subject, Unit, Verdict
from tailgauge.model.times import SECOND_US, Range, join_ranges
from tailgauge.model.units import counted, format_attainment, format_number, format_percent, format_ratio
from tailgauge.model.views import MOST_GAPS

_NO_GAPS = "No single token gaps were recorded, and TPOT, a request's mean gap, cannot stand in for them."


class Outcome(NamedTuple):
    measured: Measured
    judged: Judged
    coverage: SpanCoverage
    withheld: bool
    is_in_doubt: bool = False  # It would be met, but for what is missing from the counts.


class Assessor:
    def __init__(
        self,
        books: Books,
        only_tenant: str | None = None,
        settled: Range | None = None,
        seen_only: bool = False,
    ) -> None:
        """In the `settled` range, which is over, the time before monitoring began counts as unmonitored.

        `seen_only` ignores whatever is missing from the counts. That suits alerts, which never say "met".
        """
        self._settled, self._seen_only = settled, seen_only
        self._books, self._only_tenant = books, only_tenant
        self._measurer = Measurer(books, only_tenant)
        self.measure = cache(self._measurer.measure)
        self.missing_finder = MissingFinder(books, self._measurer, only_tenant)
        self._unseen, self.missing = cache(self._find_unseen), cache(self._find_missing)

    def subjects(self, version: Version, span: Range, earlier: Range | None = None) -> list[Subject]:
        """A deployment that had an engine, or requests `earlier`, is judged even if it has none now."""
        objective, span = version.objective, span.cut_to(version.in_force)
        names = (objective.deployment, objective.model, objective.tenant)
        if self._only_tenant and objective.tenant not in (None, EACH, self._only_tenant):
            return []
        found = self._measurer.subjects(version, span) | set(self._unseen(version, span))
        if not self._seen_only:
            found |= self.missing_finder.subjects_lost(objective, span)
        if names == (EACH, None, None) and not self._only_tenant:
            known = {*self._books.meters(span), *self._books.requests_by_deployment(span)}
            found |= set(map(Subject, known | set(self._books.requests_by_deployment(earlier or span))))
        # A tenant is told only of what it used, or was promised by name.
        if not found and (not self._only_tenant or objective.tenant == self._only_tenant):
            found = {Subject(*(None if name == EACH else name for name in names))}
        return sorted(found, key=lambda subject: [name or "" for name in subject])

    def standing(self, version: Version, subject: Subject, span: Range) -> Standing:
        objective, span = version.objective, span.cut_to(version.in_force)
        measured, judged, coverage, withheld, _ = self._outcome(version, subject, span)
        observed, limit, unit = self._observed(version, subject, span, measured)
        good, total = measured.counts.good, measured.total
        # Where most lack the figure, the few that were judged would give a far worse share than is known.
        benefit = measured.counts.unmeasured if _mostly_unmeasured(measured) else 0
        shown = total and measured.undecided <= total and not _is_blind(objective, measured, judged)
        zone = self._books.history.zone
        return Standing(
            objective=objective.name,
            version=version.number,
            kind=objective.kind,
            description=objective.description,
            contractual=objective.contractual,
            **subject._asdict(),
            simulated=measured.simulated,
            start=local(span.start_us, zone),
            end=local(span.end_us, zone),
            verdict=judged.verdict,
            reason=judged.reason,
            withheld=withheld,
            basis=measured.basis,
            measured_at=measured.vantage,
            coverage=self.told(coverage),
            counted=measured.counted,
            total=total,
            good=good,
            errors=measured.counts.errors,
            unmeasured=measured.counts.unmeasured,
            target_ratio=objective.target_ratio,
            attainment_ratio=(good + benefit) / (total + benefit) if shown else None,
            attainment_interval=interval(good + benefit, total + benefit) if shown else None,
            observed=observed,
            limit=limit,
            unit=unit,
            threshold_seconds=measured.threshold_seconds,
        )

    def budget(self, version: Version, subject: Subject, end_us: int) -> Budget:
        objective, span = version.objective, self._books.history.budget_range(version, end_us)
        measured, judged, _, _, is_in_doubt = self._outcome(version, subject, span)
        allowed, zone = allowed_bad(objective, measured.total), self._books.history.zone
        known = (judged.verdict is not Verdict.TOO_LITTLE_DATA or is_in_doubt) and allowed
        return Budget(
            period=objective.period_label,
            start=local(span.start_us, zone),
            end=local(span.end_us, zone),
            total=measured.total,
            bad=measured.bad,
            allowed=allowed,
            left_ratio=1 - measured.bad / allowed if known else None,
            is_upper_bound=is_in_doubt,
        )

    def seen_share(self, version: Version, subject: Subject, span: Range) -> float:
        """Returns what was counted, as a share of that and all that is missing and could be bad."""
        measured = self.measure(version, subject, span)
        more_bad = round(self.missing(version, subject, span).most_bad(measured))
        return measured.total / (measured.total + more_bad) if more_bad else 1

    def is_simulated(self, version: Version, subject: Subject, *spans: Range) -> bool:
        return any(self.measure(version, subject, span.cut_to(version.in_force)).simulated for span in spans)

    def told(self, coverage: SpanCoverage) -> SpanCoverage:
        hidden = dict.fromkeys(["spans", "finished", "lost"]) if self._only_tenant else {}
        return coverage.model_copy(update=hidden)

    def is_settled(self, span: Range) -> bool:
        return self._settled is not None and span.cut_to(self._settled) == span

    def with_unmonitored(
        self, coverage: SpanCoverage, deployments: Iterable[str], periods: Sequence[Range], span: Range
    ) -> SpanCoverage:
        """Adds how much of the deployments' time was monitored, since they began and outside maintenance."""
        expected_ranges = self.missing_finder.gap_finder.expected_ranges
        parts = join_ranges(
            [*periods, *(part for name in deployments for part in expected_ranges(name, span))], 0
        )
        if not (open_us := sum(part.length_us for part in parts)):
            return coverage
        unmonitored_us = sum(period.length_us for period in periods)
        shares = {
            "watched_ratio": 1 - unmonitored_us / open_us,
            "unmonitored_seconds": unmonitored_us / SECOND_US,
        }
        return coverage.model_copy(update=shares)

    def _find_missing(self, version: Version, subject: Subject, span: Range) -> Missing:
        if self._seen_only:
            return Missing({}, 0, 0, 0, 0)
        measured = self.measure(version, subject, span)
        return self.missing_finder.find(version, subject, span, measured, self.is_settled(span))

    def _find_unseen(self, version: Version, span: Range) -> dict[Subject, set[str]]:
        """The deployments that each subject used lately, and whose spans are now being lost."""
        if not (poor := self._books.poorly_covered(span)):
            return {}
        used = self._measurer.deployments_used(version, Range(span.start_us - LOOKBACK_US, span.start_us))
        return {subject: names & poor for subject, names in used.items() if names & poor}

    def _outcome(self, version: Version, subject: Subject, span: Range) -> Outcome:
        objective, measured = version.objective, self.measure(version, subject, span)
        names = {*measured.views, *filter(None, [subject.deployment])}
        names |= self._unseen(version, span).get(subject, set())
        if subject == Subject() and not self._only_tenant:
            names |= set(self._books.meters(span))
        coverage = _worst(
            [self._books.coverage(span, name, measured.views.get(name)) for name in sorted(names)]
        )
        missing = self.missing(version, subject, span)
        coverage = self.with_unmonitored(
            coverage, {*measured.views, *missing.gaps}, missing.unmonitored, span
        )
        seen = _despite_undecided(objective, measured, _judged(objective, measured))
        seen = _with_views_set_aside(measured, seen)
        zone = self._books.history.zone
        judged = judge_with_missing(objective, measured, seen, missing, zone, self._only_tenant is not None)
        is_in_doubt = judged.verdict is not seen.verdict
        least = self._books.history.terms_at(max(span.end_us - 1, version.written_us)).min_coverage_ratio
        engines_ratio = coverage.ratio
        coverage = coverage.with_lost(measured.requests_by_deployment.total(), missing.lost_requests)
        if engines_ratio is not None and engines_ratio < least:
            low = f"Only {coverage.label} of the requests that the engine finished left a span"
        elif (
            coverage.ratio is not None
            and coverage.ratio < least
            and not _breach_outlasts(objective, measured, missing.lost_requests)
        ):
            low = f"Only {coverage.label} of the requests were recorded, as spans were rejected or lost"
        else:
            return Outcome(measured, judged, coverage, False, is_in_doubt)
        if objective.contractual:
            needed = f"{low}, and a contractual verdict needs {format_percent(least)}."
            reason = " ".join([needed, *_reasons_set_aside(measured)])
            return Outcome(measured, Judged(Verdict.TOO_LITTLE_DATA, reason), coverage, withheld=True)
        return Outcome(
            measured, judged._replace(reason=f"{judged.reason} {low}."), coverage, False, is_in_doubt
        )

    def _observed(
        self, version: Version, subject: Subject, span: Range, measured: Measured
    ) -> tuple[float | None, float | None, Unit | None]:
        objective, metric = version.objective, version.objective.metric
        if objective.kind is ObjectiveKind.TAIL_RATIO:
            return measured.ratio, objective.ratio_limit, "times"
        if objective.kind is ObjectiveKind.GOODPUT:
            rate = measured.counts.good * SECOND_US / span.length_us if measured.total else None
            return rate, None, "requests_per_second"
        if metric is None:
            return None, None, None
        values = self._measurer.distribution(version, subject, span, metric)
        seconds = values.percentiles([100 * objective.target_ratio])[0] if values.count else None
        limit_seconds = objective.limits_seconds[metric]
        if objective.kind is ObjectiveKind.TOKENS_PER_SECOND:
            return 1 / seconds if seconds else None, round(1 / limit_seconds, 9), "tokens_per_second"
        # The counts are exact, and the histogram's error must not put the percentile on the other side.
        successes = measured.counts.good + measured.counts.slow
        if seconds and measured.counts.slow < allowed_bad(objective, successes) - 1:
            seconds = min(seconds, limit_seconds)
        return seconds, limit_seconds, "seconds"


def _worst(coverages: list[SpanCoverage]) -> SpanCoverage:
    """Of deployments judged together, the least covered decides."""
    return min(coverages, key=lambda one: 2 if one.ratio is None else one.ratio, default=SpanCoverage())


def _breach_outlasts(objective: Objective, measured: Measured, lost_requests: int) -> bool:
    """Whether the objective is breached even if every lost request was good."""
    growth = 1 + lost_requests / max(measured.requests_by_deployment.total(), 1)
    return measured.bad > allowed_bad(objective, round(measured.total * growth))


def _mostly_unmeasured(measured: Measured) -> bool:
    return measured.counts.unmeasured > measured.total and measured.counted == "requests"


def _is_blind(objective: Objective, measured: Measured, judged: Judged) -> bool:
    """Whether the counts are of something that cannot show the objective to be met."""
    if judged.verdict is Verdict.BREACHED:
        return False
    if _mostly_unmeasured(measured):
        return True
    if objective.kind is ObjectiveKind.AVAILABILITY:
        return measured.vantage is Vantage.ENGINE
    return objective.metric is Latency.TOKEN_GAP and measured.counted != "token gaps"


def _judged(objective: Objective, measured: Measured) -> Judged:
    counts, unknown = measured.counts, Verdict.TOO_LITTLE_DATA
    if not measured.views:
        where = f" at the {objective.measured_at}" if objective.measured_at else ""
        return Judged(unknown, f"No request was seen{where}.")
    is_ratio = objective.kind is ObjectiveKind.TAIL_RATIO
    if objective.metric is Latency.TOKEN_GAP and measured.counted != "token gaps":
        return _without_gaps(objective, measured)
    if _mostly_unmeasured(measured):
        # The few that can be judged may be just the failures.
        everyone = measured.total + counts.unmeasured
        if measured.bad <= allowed_bad(objective, everyone) or everyone < objective.min_requests:
            return Judged(
                unknown, f"{counts.unmeasured:,} of {everyone:,} requests lack the figure to judge."
            )
        best = format_attainment(1 - measured.bad / everyone, objective.target_ratio)
        lacking = f"{counts.unmeasured:,} lack the figure to judge"
        return Judged(Verdict.BREACHED, f"At best {best} of {everyone:,} requests were good, as {lacking}.")
    judged = _by_ratio(objective, measured) if is_ratio else _by_counts(objective, measured)
    if objective.kind is ObjectiveKind.AVAILABILITY and measured.vantage is Vantage.ENGINE:
        if judged.verdict is not Verdict.BREACHED:
            seen = f" Known so far: {counted(counts.errors, 'failure')}." if counts.errors else ""
            return Judged(
                unknown, f"It rests on the engine's spans, which miss refused and aborted requests.{seen}"
            )
        return judged._replace(reason=f"{judged.reason} The engine's spans miss other failures.")
    if (measured.tokens_per_chunk or 0) >= SEVERAL_TOKENS:
        judged = judged._replace(
            reason=f"{judged.reason} A chunk held {measured.tokens_per_chunk:.1f} tokens on average."
        )
    if judged.verdict is Verdict.MET and measured.gap_coverage_ratio < MOST_GAPS:
        few = f"Gaps were recorded for only {measured.gap_coverage_ratio:.0%} of the tokens."
        # Outside an engine, the rest are replies that were not streamed, and have no gaps.
        at_engine = measured.vantage is Vantage.ENGINE
        return Judged(unknown, few) if at_engine else judged._replace(reason=f"{judged.reason} {few}")
    if measured.close_call and judged.verdict is not unknown:
        close = f"{judged.reason} That is within the histograms' error of the limit."
        return Judged(unknown if objective.contractual else judged.verdict, close)
    return judged


def _despite_undecided(objective: Objective, measured: Measured, judged: Judged) -> Judged:
    """A verdict stands only if it is the same whichever way the undecided requests went."""
    if not (undecided := measured.undecided):
        return judged
    good, total = measured.counts.good, measured.total + undecided
    verdicts = {
        judge_counts(objective, one, total, measured.counted).verdict for one in (good, good + undecided)
    }
    told = f"{counted(undecided, 'request')} expired before this objective could count them"
    if verdicts == {judged.verdict}:
        return judged._replace(reason=f"{judged.reason} Another {told}, which cannot change that.")
    return Judged(Verdict.TOO_LITTLE_DATA, f"{told}, and their histograms do not settle the verdict.")


def _with_views_set_aside(measured: Measured, judged: Judged) -> Judged:
    """Says which views were set aside. A deployment that is left with none cannot have met the objective."""
    reasons = _reasons_set_aside(measured)
    if measured.set_aside.keys() - measured.views.keys() and judged.verdict is not Verdict.BREACHED:
        return Judged(Verdict.TOO_LITTLE_DATA, " ".join([*reasons, "No other view can judge its requests."]))
    return judged._replace(reason=" ".join([judged.reason, *reasons]))


def _reasons_set_aside(measured: Measured) -> list[str]:
    return list(dict.fromkeys(reason for own in measured.set_aside.values() for reason in own))


def _by_counts(objective: Objective, measured: Measured) -> Judged:
    judged = judge_counts(objective, measured.counts.good, measured.total, measured.counted)
    if measured.counts.errors and objective.kind is not ObjectiveKind.AVAILABILITY:
        failed = counted(measured.counts.errors, "request")
        return judged._replace(reason=f"{judged.reason} The bad include {failed} that failed.")
    return judged


def _by_ratio(objective: Objective, measured: Measured) -> Judged:
    judged = _by_counts(objective, measured)
    if judged.verdict is Verdict.TOO_LITTLE_DATA or measured.ratio is None:
        return judged
    ratio = format_ratio(measured.ratio, objective.ratio_limit)
    told = (
        f"{objective.percentile} of {Latency(measured.basis).label} was"
        f" {ratio}× its P{format_number(100 * objective.base_ratio)};"
        f" the limit is {format_number(objective.ratio_limit)}×."
    )
    if round(measured.ratio, 9) > objective.ratio_limit:
        return Judged(Verdict.BREACHED, told)
    if judged.verdict is Verdict.BREACHED and measured.counts.errors:
        attained = format_attainment(measured.counts.good / measured.total, objective.target_ratio)
        failed = counted(measured.counts.errors, "failed request")
        return Judged(Verdict.BREACHED, f"{told} But with {failed}, only {attained} were good.")
    return Judged(Verdict.MET, told)


def _without_gaps(objective: Objective, measured: Measured) -> Judged:
    if objective.kind is not ObjectiveKind.TAIL_RATIO or measured.ratio is None:
        return Judged(Verdict.TOO_LITTLE_DATA, _NO_GAPS)
    judged = _by_ratio(objective, measured)
    if judged.verdict is Verdict.BREACHED and not objective.contractual:
        return judged._replace(reason=f"{judged.reason} No single token gaps were recorded.")
    return Judged(Verdict.TOO_LITTLE_DATA, f"{judged.reason} {_NO_GAPS}")

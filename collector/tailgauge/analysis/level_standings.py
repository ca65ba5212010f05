"""A level's standings: those of any recording, less what the way of measuring puts in doubt."""

from collections.abc import Sequence

from tailgauge.analysis.certified_terms import in_band
from tailgauge.analysis.sla.recorded import judge_recorded
from tailgauge.analysis.sla.verdicts import allowed_bad
from tailgauge.model.certificates import ClientHealth, Load, Measurement
from tailgauge.model.objectives import Latency, Objective, Terms
from tailgauge.model.requests import Requests, Vantage
from tailgauge.model.standings import Standing, Verdict
from tailgauge.model.units import counted, format_seconds

_FROM_THE_START = (Latency.TTFT, Latency.E2E)


def level_standings(
    objectives: Sequence[Objective],
    load: Load,
    measured: Measurement,
    requests: Requests,
    client: ClientHealth,
) -> list[Standing]:
    """`requests` are the level's calls, as `SpanReader` reads them."""
    lengths = {load.prompt_tokens or call.prompt_tokens for call in measured.calls}
    own = [one for one in objectives if any(tokens is None or in_band(one, tokens) for tokens in lengths)]
    plain = {one.name: _for_all_requests(one, load) for one in own}
    standings = _judge(list(plain.values()), requests)
    # A breach must outlast the benefit of the doubt.
    steps = min((tokens - 1 for call in measured.calls if (tokens := call.output_tokens or 0) > 1), default=1)
    lenient = [
        _lenient(plain[one.name], standings[one.name], client, _is_remote(one), steps)
        for one in own
        if standings[one.name].verdict is Verdict.BREACHED
    ]
    retried = standings | _judge([one for one in lenient if one != plain[one.name]], requests)
    told = []
    for one in own:
        standing = standings[one.name]
        changes: dict[str, object] = {"description": one.description, "tenant": one.tenant}
        if doubt := _doubt(one, standing, retried[one.name], measured, client):
            changes |= {"verdict": Verdict.TOO_LITTLE_DATA, "reason": f"{standing.reason} {doubt}"}
        told.append(standing.model_copy(update=changes))
    return told


def _judge(objectives: Sequence[Objective], requests: Requests) -> dict[str, Standing]:
    # No maintenance window: it excuses a service, and not a test of one.
    found = judge_recorded(Terms(objectives=tuple(objectives)), requests, []) if objectives else []
    return {one.objective: one for one in found}


def _for_all_requests(objective: Objective, load: Load) -> Objective:
    changes: dict[str, object] = dict.fromkeys(("deployment", "model", "tenant", "measured_at"))
    if load.prompt_tokens:  # 2,048 is an edge, and a prompt that came out one short is still of this level.
        changes |= {"prompt_tokens_from": 0, "prompt_tokens_below": None}
    return objective.model_copy(update=changes)


def _is_remote(objective: Objective) -> bool:
    return objective.measured_at not in (None, Vantage.CLIENT)


def _lenient(
    objective: Objective, standing: Standing, client: ClientHealth, is_remote: bool, steps: int
) -> Objective:
    """With limits widened by what the client, or the way to the engine, may have added.

    `steps` is the fewest over which any request's TPOT is a mean.
    """
    if client.kept_up:
        stamp_seconds, start_seconds = client.timing_error_p999_seconds, client.late_start_p99_seconds or 0
    else:
        stamp_seconds, start_seconds = client.timing_error_worst_seconds, client.late_start_worst_seconds or 0
    start_seconds += (client.fastest_connect_seconds or 0) if is_remote else 0

    def slack_seconds(metric: Latency | None) -> float:
        if metric is Latency.TPOT:
            return stamp_seconds / steps
        return stamp_seconds + (start_seconds if metric in _FROM_THE_START else 0)

    limits = {metric: seconds + slack_seconds(metric) for metric, seconds in objective.limits_seconds.items()}
    ratio_limit = objective.ratio_limit
    if standing.threshold_seconds and not limits:
        # The tail may be too high by that much, and the base too low.
        base_seconds = standing.threshold_seconds / ratio_limit
        ratio_limit += (ratio_limit + 1) * slack_seconds(objective.metric) / base_seconds
    return objective.model_copy(update={"limits_seconds": limits, "ratio_limit": ratio_limit})


def _doubt(
    objective: Objective, standing: Standing, lenient: Standing, measured: Measurement, client: ClientHealth
) -> str | None:
    if standing.verdict is Verdict.MET:
        if measured.cut_off:
            return "But the level was cut off, and the slowest requests are those that did not finish."
        return None if client.kept_up else "But the client could not keep up."
    if standing.verdict is not Verdict.BREACHED:
        return None
    if lenient.verdict is not Verdict.BREACHED:
        if _is_remote(objective) and client.kept_up:
            connecting = format_seconds(client.fastest_connect_seconds)
            return f"The network may explain that: connecting took {connecting}."
        return "The client's own timing may explain that."
    everyone = round(lenient.total * (1 + measured.unfinished / len(measured.calls)))
    if measured.unfinished and lenient.total - lenient.good <= allowed_bad(objective, everyone):
        return f"The {counted(measured.unfinished, 'unfinished request')} might have made up for that."
    return None

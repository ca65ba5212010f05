"""Counts a request once where one engine computes its first token, and another the rest.

Both engines count the request, and their metrics do not say which job they have. But a prefill engine ends
every reply after one token, while the other engines of its deployment and model go on.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tailgauge.model.latency.buckets import BucketHistogram
from tailgauge.model.latency.engine_rollups import EngineRollup
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.telemetry.replicas import ReplicaRole

RolesByEngine = Mapping[tuple[int, str | None], ReplicaRole]  # By a replica's id and its model.

# A health check may get a longer reply from a prefill engine, so this is a little more than one.
_MAX_PREFILL_TOKENS_PER_REQUEST = 1.1
# An ordinary engine does not get this many one-token replies in a row while its siblings' are this long.
_MIN_PREFILL_REQUESTS = 30
_MIN_DECODE_TOKENS_PER_REQUEST = 4
# Each request that was prefilled is also decoded, unless its client leaves or the engine is not scraped.
_MIN_DECODED_RATIO = 0.5
_UNKNOWN = BucketHistogram()


def find_engine_roles(engines: Iterable[EngineTotals]) -> RolesByEngine:
    """Returns the role of each prefill or decode engine. An engine may have any number of entries."""
    groups: dict[tuple[str, str | None], dict[int, list[EngineTotals]]] = {}
    for engine in engines:
        siblings = groups.setdefault((engine.replica.deployment, engine.rollup.model), {})
        siblings.setdefault(engine.replica.id, []).append(engine)
    return {
        (replica_id, model): role
        for (_, model), siblings in groups.items()
        for replica_id, role in _assign_roles(siblings)
    }


def trim_leg(rollup: EngineRollup, roles: RolesByEngine) -> EngineRollup:
    """Returns what an engine's roll-up tells about whole requests.

    Of a prefill engine, that is only its failures. A decode engine counts the other requests and their token
    gaps. Neither times all of a request, so TTFT and the end-to-end time stay unknown.
    """
    role = roles.get((rollup.replica_id, rollup.model))
    if role is ReplicaRole.DECODE:
        return rollup._replace(ttft_seconds=_UNKNOWN, e2e_seconds=_UNKNOWN)
    if role is ReplicaRole.PREFILL:
        return rollup._replace(
            finished_requests=(rollup.failed_requests or 0) + (rollup.aborted_requests or 0),
            unchecked_requests=0,
            prompt_tokens=0,
            output_tokens=0,
            ttft_seconds=_UNKNOWN,
            tpot_seconds=_UNKNOWN,
            token_gap_seconds=_UNKNOWN,
            e2e_seconds=_UNKNOWN,
        )
    return rollup


def _assign_roles(siblings: Mapping[int, Sequence[EngineTotals]]) -> Iterator[tuple[int, ReplicaRole]]:
    """Yields the roles of the replicas of one deployment and model, or none if it is not disaggregated."""
    successes = {key: sum(part.successes for part in parts) for key, parts in siblings.items()}
    tokens = {key: sum(part.rollup.output_tokens for part in parts) for key, parts in siblings.items()}
    starts_us = {key: min(part.rollup.first_end_unix_us for part in parts) for key, parts in siblings.items()}
    ends_us = {key: max(part.rollup.last_end_unix_us for part in parts) for key, parts in siblings.items()}
    finished = {key: sum(part.rollup.finished_requests for part in parts) for key, parts in siblings.items()}
    serving = {key for key in siblings if successes[key]}
    prefill = {key for key in serving if tokens[key] <= _MAX_PREFILL_TOKENS_PER_REQUEST * finished[key]}
    if not any(successes[key] >= _MIN_PREFILL_REQUESTS for key in prefill):
        return
    first_us, last_us = min(starts_us[key] for key in prefill), max(ends_us[key] for key in prefill)
    decode = {
        key for key in siblings.keys() - prefill if starts_us[key] < last_us and ends_us[key] > first_us
    }
    decoded = sum(successes[key] for key in decode)
    has_long_replies = sum(tokens[key] for key in decode) >= _MIN_DECODE_TOKENS_PER_REQUEST * decoded
    if has_long_replies and decoded >= _MIN_DECODED_RATIO * sum(successes[key] for key in prefill):
        yield from dict.fromkeys(prefill, ReplicaRole.PREFILL).items()
        yield from dict.fromkeys(decode, ReplicaRole.DECODE).items()

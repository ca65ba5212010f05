"""The one check after every fault. Sums are worked out here from raw rows, and not by the product's code."""

import json
import math
import struct
from collections import Counter, defaultdict
from itertools import pairwise

from psycopg.rows import namedtuple_row

from tailgauge.model.requests import Cohort, Outcome, Vantage
from tailgauge.store.chunks import decode_chunk
from tests.faults.rig import TTFT_LIMIT_SECONDS
from tests.faults.traffic import INCIDENTS
from tests.support.programs import eventually

_LATENCIES = ("ttft_seconds", "tpot_seconds", "e2e_seconds")
_ROLLUP_MINUTES = {"rollups_minute": 1, "rollups_hour": 60}
_TOTAL_MINUTES = {"totals_minute": 1, "totals_5_minute": 5, "totals_hour": 60, "totals_6_hour": 360}
_WORK_LEFT = """SELECT EXISTS (SELECT FROM rollups_pending) OR EXISTS (SELECT FROM analysis_queue)
    OR EXISTS (SELECT FROM count_queue) OR EXISTS (SELECT FROM deliveries WHERE state = 'pending')"""
_ALL_TOLD = """SELECT EXISTS (SELECT FROM reports) AND (SELECT count(*) FROM alerts WHERE name = 'neighbor')
    >= (SELECT count(DISTINCT node) FROM incidents WHERE strpos(cause, 'neighbor') > 0)"""
_SETTLING_SECONDS = 240


def _us(column):
    return f"(extract(epoch FROM {column}) * 1000000)::int8"


def _floor(time_us, seconds):
    return time_us - time_us % (seconds * 10**6)


def wait_for_analysis(rig):
    eventually(lambda: not rig.sql("SELECT 1 FROM analysis_queue LIMIT 1"), _SETTLING_SECONDS)


def settle(rig, hurry=True):
    """Waits until the collectors that run have nothing left to do."""

    def answers(path):
        return all(one.get(path).is_success for one in rig.collectors if one.runs)

    wait_for_analysis(rig)
    if hurry:  # Asking does the counting, and issues a report that is due, sooner than the chores would.
        eventually(lambda: answers("/api/v1/objectives") and answers("/api/v1/report"), _SETTLING_SECONDS)
    eventually(lambda: rig.sql(_ALL_TOLD) == [(True,)], _SETTLING_SECONDS)
    eventually(lambda: rig.sql(_WORK_LEFT) == [(False,)], _SETTLING_SECONDS)


def assert_whole(rig, acknowledged, hurry=True, **expected):
    settle(rig, hurry)
    with rig.connect() as connection:
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        assert problems(connection, acknowledged, rig.hook.requests, **expected) == {}
    assert [one.program.output for one in rig.collectors if "Traceback" in one.program.output] == []


def problems(connection, acknowledged, received, revisions=1):
    """By what is wrong, some examples."""

    def rows(query):
        return connection.cursor(row_factory=namedtuple_row).execute(query).fetchall()

    requests = rows(f"SELECT *, {_us('end_time')} AS end_us FROM requests JOIN cohorts USING (cohort_id)")
    messages = [(one.headers["webhook-id"], one.json()) for one in list(received)]
    comparisons = [
        *_raw(rows, requests, acknowledged),
        *_rollups(rows, requests),
        *_tallies(rows, requests),
        *_tails(rows, requests),
        *_findings(rows, requests, revisions),
        *_deliveries(rows, messages),
    ]
    found = {}
    for name, wanted, stored in comparisons:
        assert wanted, f"there is nothing to hold {name} against"
        wanted, stored = Counter(wanted), Counter(stored)
        if wanted != stored:
            found[name] = {"missing": list(wanted - stored)[:3], "surplus": list(stored - wanted)[:3]}
    return found


def _raw(rows, requests, acknowledged):
    stored = [(one.trace_id.bytes, one.end_us) for one in requests]
    yield "spans", {key for batch in acknowledged for key in batch.spans}, stored
    chunks = rows(
        f"""SELECT {_us("start_time")} / 1000, samples, node, scope, source_id, gpu
        FROM sample_chunks JOIN series USING (series_id)"""
    )
    stored = [
        (*series, time_ms)
        for start_ms, chunk, *series in chunks
        for time_ms in decode_chunk(start_ms, chunk).time_unix_ms.tolist()
    ]
    yield "samples", {key for batch in acknowledged for key in batch.samples}, stored


def _rollups(rows, requests):
    def pooled(one):
        band = one.prompt_band_tokens
        return Cohort(None, None, band, Outcome(one.outcome), Vantage(one.vantage)).pooled.id

    def buckets(values):
        growth = math.log(1.005 / 0.995)
        return frozenset(Counter(math.ceil(math.log(one) / growth) for one in values if one).items())

    def unpacked(histogram):
        counts = Counter()
        for bucket, count in struct.iter_unpack("<hI", histogram):
            counts[bucket] += count
        return frozenset(counts.items())

    pooled_ids = {key: pooled(one) for key, one in {one.cohort_id: one for one in requests}.items()}
    for table, minutes in (_ROLLUP_MINUTES | _TOTAL_MINUTES).items():
        groups = defaultdict(list)
        for one in requests:
            cohort_id = pooled_ids[one.cohort_id] if table in _TOTAL_MINUTES else one.cohort_id
            groups[one.replica_id, _floor(one.end_us, minutes * 60), cohort_id].append(one)
        wanted = [
            (
                *key,
                len(own),
                *(pick(one.end_us for one in own) for pick in (min, max)),
                sum(one.prompt_tokens for one in own),
                sum(one.output_tokens for one in own),
                *(buckets(getattr(one, name) for one in own) for name in _LATENCIES),
            )
            for key, own in groups.items()
        ]
        stored = rows(
            f"""SELECT replica_id, {_us("start_time")} AS start_us, cohort_id, requests,
                {_us("first_end_time")} AS first_us, {_us("last_end_time")} AS last_us,
                prompt_tokens, output_tokens, {", ".join(_LATENCIES)} FROM {table}"""
        )
        yield table, wanted, [(*one[:-3], *map(unpacked, one[-3:])) for one in stored]


def _tallies(rows, requests):
    for step, seconds in (("minute", 60), ("hour", 3600)):
        counts = defaultdict(lambda: [0, 0, 0, 0])
        for one in requests:
            key = (one.replica_id, _floor(one.end_us, seconds), one.tenant)
            counts[key][one.ttft_seconds > TTFT_LIMIT_SECONDS] += 1
        stored = rows(
            f"""SELECT replica_id, {_us("start_time")}, tenant, good, slow, errors, unmeasured
            FROM tallies_{step} JOIN audiences USING (audience_id)"""
        )
        yield f"tallies_{step}", [(*key, *own) for key, own in counts.items()], map(tuple, stored)
        # Coverage holds these against the engine's own count. Last week has no samples, and so no meters.
        wanted = rows(
            f"""SELECT deployment, date_trunc('{step}', end_time, 'UTC'), count(*)
            FROM requests JOIN replicas USING (replica_id) WHERE end_time > now() - interval '1 day'
            GROUP BY 1, 2"""
        )
        stored = rows(
            f"SELECT deployment, start_time, checked_spans FROM meters_{step} WHERE checked_spans > 0"
        )
        yield f"meters_{step}", wanted, stored


def _tails(rows, requests):
    def rounded(seconds):
        return struct.unpack("f", struct.pack("f", round(seconds, 9)))[0]

    slowest = defaultdict(float)
    for one in requests:
        if one.tpot_seconds:
            key = (one.replica_id, _floor(one.end_us, 5))
            slowest[key] = max(slowest[key], rounded(one.tpot_seconds))
    windows = rows(
        f"""SELECT replica_id, {_us("start_time")} AS start_us, slowest_tpot_seconds::float8 AS slowest,
            observed_tpot_seconds AS observed, decoded_tokens AS tokens FROM replica_windows"""
    )
    stored = [((one.replica_id, one.start_us), one.slowest) for one in windows if one.slowest]
    yield "replica_windows", list(slowest.items()), stored

    for table, seconds in (("replica_steps", 600), ("tails_hour", 3600)):
        decoding = Counter()
        for one in windows:
            decoding[one.replica_id, _floor(one.start_us, seconds)] += 5 * bool(one.observed and one.tokens)
        stored = rows(f"SELECT replica_id, {_us('start_time')}, decoding_seconds FROM {table}")
        yield table, [(*key, total) for key, total in decoding.items()], stored

    hours = defaultdict(list)
    for one in windows:
        if one.slowest or one.observed:
            hours[one.replica_id, _floor(one.start_us, 3600)].append(one.slowest or 0)
    stored = []
    for *key, digest in rows(f"SELECT replica_id, {_us('start_time')}, windows FROM tails_hour"):
        if entries := list(struct.iter_unpack(">hh4f", digest)):
            top = 0 if math.isnan(entries[0][2]) else entries[0][2]
            stored.append((*key, sum(one[0] for one in entries), top))
    yield "digests", [(*key, len(own), max(own)) for key, own in hours.items()], stored


def _findings(rows, requests, revisions):
    yield "incidents", INCIDENTS, rows("SELECT node, cause FROM incidents")
    reports = [json.loads(one.document) for one in rows("SELECT document FROM reports ORDER BY revision")]
    yield "revisions", range(1, revisions + 1), [one["revision"] for one in reports]
    newest_us = max(one.end_us for one in requests)
    of_week = [one for one in requests if one.end_us < newest_us - 86400 * 10**6]
    good = sum(one.ttft_seconds <= TTFT_LIMIT_SECONDS for one in of_week)
    stated = [
        (one["total"], one["good"])
        for report in reports[-1:]
        for one in report["objectives"]
        if one["objective"] == "first-token" and one["total"]
    ]
    yield "report", [(len(of_week), good)], stated


def _deliveries(rows, messages):
    """A message may arrive again with the same id, which is how a receiver knows it."""
    alerts = rows("SELECT id, key, name, started_at, resolved_at, state FROM alerts ORDER BY key, started_at")
    nodes = [json.loads(one.state)["alert"]["labels"]["node"] for one in alerts if one.name == "neighbor"]
    overlapping = [
        later.key
        for one, later in pairwise(alerts)
        if one.key == later.key and not (one.resolved_at and one.resolved_at <= later.started_at)
    ]
    yield "alerts", [node for node, _ in INCIDENTS], [*nodes, *overlapping]

    def news(bodies):
        for event, data in bodies:
            if event != "alert.updated":  # Each correction is news.
                about = (
                    [data["report"]["revision"]]
                    if data.get("report")
                    else [one["id"] for one in data["alerts"]]
                )
                yield from ((event, one) for one in about)

    outbox = [(json.loads(one.message), one.state) for one in rows("SELECT message, state FROM deliveries")]
    wanted = [("alert.firing", one.id) for one in alerts]
    wanted += [("alert.resolved", one.id) for one in alerts if one.resolved_at]
    wanted += [("report.issued", one.revision) for one in rows("SELECT revision FROM reports")]
    yield "outbox", wanted, news((one["event"], one) for one, _ in outbox)
    # An alert may fire or resolve at any moment, so a message may still be on its way.
    delivered = [one for one, state in outbox if state != "pending"]
    on_their_way = {one["id"] for one, state in outbox if state == "pending"}
    arrived = {key: (body["type"], body["data"]) for key, body in messages if key not in on_their_way}
    yield "webhooks", list(news((one["event"], one) for one in delivered)), news(arrived.values())

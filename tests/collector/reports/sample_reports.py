"""Reports to draw, with invented figures that add up."""

import random
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from tailgauge.model import sla_report as model
from tailgauge.model.causes import Cause, Kind, Responsible
from tailgauge.model.standings import Budget, SpanCoverage
from tailgauge.model.summary import Percentiles

ZONE = ZoneInfo("Europe/Berlin")
START = datetime(2026, 10, 19, tzinfo=ZONE)  # The clocks go back on the last day of this week.
QUIET_DAY = 2
MARKUP = [
    "=1+1",
    "<script>alert(1)</script>",
    "<!channel>",
    '#import "x"',
    "$x$ *y* _z_",
    "@foo",
    "-2+3",
    "'quoted",
    "<r><t>x</t></r>",
    "https://example.invalid/a",
    "{{ 7 * 7 }}",
]
SCRIPTS = [
    "通义千问-聊天",
    "チャット本番",
    "한국어-모델",
    "نموذج الدردشة",
    "हिन्दी मॉडल",
    "Чат-бот",
    "🚀-launch",
]
LONG = "W" * 20 + "x" * 236
_PROMISES = [
    ("first-token", "latency", "P99 of TTFT ≤ 500 ms", "ttft", 0.99, 0.5, "seconds"),
    ("availability", "availability", "99.9% of requests succeed", "outcome", 0.999, None, None),
    ("tail-ratio", "tail_ratio", "P99 ≤ 1.15 × P50 of time between tokens", "tpot", 0.99, 1.15, "times"),
    ("speed", "tokens_per_second", "95% of requests get 30 tokens a second or more", "tpot", 0.95, 30,
     "tokens_per_second"),
    ("goodput", "goodput", "99% of requests have TTFT ≤ 2 s and TPOT ≤ 200 ms", "ttft+tpot", 0.99, None,
     "requests_per_second"),
]  # fmt: skip
_RESPONSIBLE = {Kind.OWN: Responsible.US, Kind.UNKNOWN: Responsible.UNKNOWN}
_LABELS = {"us": "The operator", "provider": "The provider", "unknown": "Not established"}


def report(names=("chat",), promises=3, incidents=4, days=7, tenant="acme", simulated=False, **changes):
    rng, end = random.Random(1), START + timedelta(days)
    dates = [(START + timedelta(day)).date() for day in range(days)]
    objectives = [
        _objective(rng, promise, name, tenant, dates, end, simulated)
        for promise in _PROMISES[:promises]
        for name in names
    ]
    breached = [each for each in objectives if each.verdict == "breached"]
    owed = [each for each in breached if each.contractual]
    listed = [_incident(rng, number, names, days, tenant, simulated) for number in range(incidents)]
    listed.sort(key=lambda incident: incident.start)
    fields = {
        "issuer": "Example Inference Ltd",
        "tenant": tenant,
        "week": "2026-W43" if days == 7 else None,
        "zone": ZONE.key,
        "start": START,
        "end": end,
        "previous_start": START - timedelta(days),
        "made_at": end + timedelta(hours=6),
        "revision": 1,
        "revision_note": None,
        "simulated": simulated,
        "verdict": "breached" if owed else "met" if objectives else "too_little_data",
        "headline": f"Contractual objectives breached: {len(owed)}." if names else "Nothing to judge",
        "reasons": [f"{each.objective} for {each.subject.label}: {each.reason}" for each in owed],
        "caveats": [
            f"{e.objective} is flagged for {e.subject.label}." for e in breached if not e.contractual
        ],
        "objectives": objectives,
        "deployments": [_deployment(rng, name, dates, tenant, simulated) for name in names],
        "incidents": listed,
        "incidents_by_cause": _totals(listed, "cause", lambda cause: cause.label),
        "incidents_by_responsible": _totals(listed, "responsible", _LABELS.get),
        "exclusions": [
            model.Exclusion(
                reason="Driver upgrade",
                deployment=name,
                start=START + timedelta(hours=26),
                end=START + timedelta(hours=27, minutes=30),
                requests=1204,
                declared_afterwards=True,
            )
            for name in names[:2]
        ],
        "credits": [
            model.Credit(
                objective=each.objective,
                version=each.version,
                subject=each.subject.label,
                state="due" if each in owed else "none",
                credit_ratio=0.1 if each in owed else 0,
                reason=f"Attainment was {'below' if each in owed else 'at or above'} the first tier.",
            )
            for each in objectives
            if each.contractual
        ],
        "currency": "EUR" if names else None,
        "definitions": [
            model.Definition(term="TTFT", meaning="Time to first token, from when the request arrived."),
            model.Definition(term="Attainment", meaning="Good requests over all. A failed request is bad."),
        ],
    }
    # As if it had been stored: times then carry an offset, and no zone.
    return model.Report.model_validate_json(model.Report(**fields | changes).model_dump_json())


def fleet(**changes):
    return report([f"llama-3.1-70b-eu-{number:02}" for number in range(20)], 5, 300, tenant=None, **changes)


def empty():
    return report((), incidents=0, tenant=None, issuer=None, revision=None, definitions=[])


def unknowns():
    """Sampled spans from an engine, and no agent."""
    made = report(promises=2, incidents=1)
    deployment, (latency, availability) = made.deployments[0], made.objectives
    deployment.previous, deployment.coverage = None, SpanCoverage()
    deployment.consumption = model.Consumption(**dict.fromkeys(model.Consumption.model_fields))
    for traffic in (deployment.traffic, *deployment.days):
        traffic.errors = traffic.token_gap_seconds = None
    for each in made.objectives:
        each.verdict, each.previous, each.budget.left_ratio = model.Verdict.TOO_LITTLE_DATA, None, None
    latency.withheld, latency.coverage = True, SpanCoverage(ratio=0.1)
    availability.attainment_ratio = availability.attainment_interval = availability.measured_at = None
    availability.total = availability.good = availability.errors = 0
    availability.days, availability.coverage = [], SpanCoverage()
    made.credits = [made.credits[0].model_copy(update={"state": "withheld", "credit_ratio": None})]
    made.incidents[0].slowdown = made.incidents_by_cause[0].previous_incidents = None
    return made


def _attainment(total, good, target, limit):
    ratio = good / total if total else None
    verdict = "too_little_data" if not total else "met" if ratio >= target else "breached"
    observed = limit * (1.3 if verdict == "breached" else 0.9) if limit and total else None
    return {"verdict": verdict, "total": total, "good": good, "attainment_ratio": ratio, "observed": observed}


def _objective(rng, promise, deployment, tenant, dates, end, simulated):
    name, kind, description, basis, target, limit, unit = promise
    spend = 2.2 if deployment in ("chat", LONG) and unit else rng.choice([0.3, 0.5, 0.6, 0.8, 2.2])
    days = []
    for position, day in enumerate(dates):
        total = 0 if position == QUIET_DAY else rng.randrange(40_000, 90_000)
        good = total - int(total * (1 - target) * spend * rng.uniform(0.2, 1.3))
        days.append(model.DayAttainment(day=day, **_attainment(total, good, target, limit)))
    total, good = sum(day.total for day in days), sum(day.good for day in days)
    allowed, ratio = total * 4 * (1 - target), good / total
    return model.ReportedObjective(
        objective=name,
        version=1,
        kind=kind,
        description=description,
        contractual=name in ("first-token", "availability"),
        deployment=deployment,
        model=None,
        tenant=tenant,
        simulated=simulated,
        start=START,
        end=end,
        reason=f"{total - good:,} of {total:,} requests were bad, and {total * (1 - target):,.0f} may be.",
        basis=basis,
        measured_at="gateway",
        coverage=SpanCoverage(ratio=0.9987),
        counted="requests",
        errors=12,
        unmeasured=3,
        target_ratio=target,
        attainment_interval=(ratio - 0.0003, min(ratio + 0.0003, 1)),
        limit=limit,
        unit=unit,
        budget=Budget(
            period="rolling 30 days",
            start=end - timedelta(30),
            end=end,
            total=total * 4,
            bad=(total - good) * 3,
            allowed=allowed,
            left_ratio=1 - (total - good) * 3 / allowed,
        ),
        days=days,
        previous=model.Attainment(**_attainment(400_000, 399_871, target, limit)),
        **_attainment(total, good, target, limit),
    )


def _traffic(rng, requests):
    def spread(median, tail):
        p50 = median * rng.uniform(0.9, 1.1)
        p99 = p50 * tail * rng.uniform(0.85, 1.3)
        return Percentiles(count=requests, p50=p50, p90=(3 * p50 + p99) / 4, p95=(p50 + p99) / 2, p99=p99)

    shapes = {"ttft": (0.18, 3), "tpot": (0.024, 1.4), "token_gap": (0.022, 2.2), "e2e": (5.1, 3.4)}
    counts = {"errors": requests // 9000, "prompt_tokens": requests * 900, "output_tokens": requests * 210}
    latencies = {f"{name}_seconds": spread(*shape) if requests else None for name, shape in shapes.items()}
    return {"requests": requests} | counts | latencies


def _deployment(rng, name, dates, tenant, simulated):
    days = [
        model.DayTraffic(
            day=day, **_traffic(rng, 0 if position == QUIET_DAY else rng.randrange(40_000, 90_000))
        )
        for position, day in enumerate(dates)
    ]
    requests = sum(day.requests for day in days)
    counts = {} if tenant else {"spans": requests, "finished": requests + 500}
    return model.ReportedDeployment(
        name=name,
        simulated=simulated,
        measured_at="gateway",
        traffic=model.Traffic(**_traffic(rng, requests)),
        previous=model.Traffic(**_traffic(rng, 400_000)),
        days=days,
        coverage=SpanCoverage(ratio=0.9987, checked_ratio=0.97, watched_ratio=0.857, **counts),
        consumption=model.Consumption(
            metered_ratio=0.98,
            energy_kwh=161.28,
            gpu_hours=336.0,
            cost=872.26,
            kwh_per_million_tokens=1.9634,
            cost_per_million_tokens=10.619,
        ),
    )


def _incident(rng, number, names, days, tenant, simulated):
    start, cause = START + timedelta(seconds=rng.randrange(days * 86400 - 5000)), rng.choice(list(Cause))
    return model.ReportedIncident(
        id=1000 + number,
        deployment=names[number % len(names)],
        simulated=simulated,
        start=start,
        end=start + timedelta(seconds=rng.randrange(20, 5000)),
        cause=cause,
        responsible=_RESPONSIBLE.get(cause.kind, Responsible.PROVIDER),
        slowdown=rng.uniform(1.2, 3),
        in_maintenance=number == 1,
        replica=None if tenant else "gpu-07, GPU 3",
        requests=None if tenant else rng.randrange(5000),
        summary=None if tenant else f"{cause.label} on gpu-07 slowed tokens beyond what the load explains.",
    )


def _totals(incidents, field, label):
    groups = {}
    for incident in incidents:
        groups.setdefault(getattr(incident, field), []).append(
            (incident.end - incident.start).total_seconds()
        )
    return [
        model.IncidentTotal(
            key=key, label=label(key), incidents=len(each), seconds=sum(each), previous_incidents=1
        )
        for key, each in groups.items()
    ]

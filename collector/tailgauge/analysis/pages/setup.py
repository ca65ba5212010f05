"""What has been connected so far, and how to mend the rest."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from tailgauge.model.config import Config
from tailgauge.model.ledger import Cell
from tailgauge.model.objectives import EACH
from tailgauge.model.pages.setup import Check, Checked, Progress, SetupPage
from tailgauge.model.requests import SYNTHETIC_SOURCES, Replica, Viewpoint
from tailgauge.model.summary import DeploymentSummary
from tailgauge.model.times import MINUTE_US
from tailgauge.model.units import counted

LATELY_US = 15 * MINUTE_US

_LATELY = "in the last 15 minutes"
_MOSTLY = 0.8
_MOST_NAMED = 3
_DOCTOR = "Run `tailgauge-agent doctor` on the node"
_MENDS = {
    "Bound to GPUs": "Send the engine's spans to the agent on its own node, at port 14317, and not to the"
    f" collector. {_DOCTOR}: it lists the engines that it has found, with their GPUs.",
    "Token gaps": "Add the vLLM plugin, leave SGLang at trace level 3, or put the tap before the engine."
    " Until then the tail ratio is judged on TPOT, which hides stalls.",
    "GPU counters": f"{_DOCTOR}. HBM bandwidth and SM occupancy take an H100 or later, or dcgm-exporter with"
    " `--dcgm-url`.",
    "CPU counters": "In a container, the agent needs `hostPID: true` or `--pid=host` to see the engine.",
    "Engine metrics": "Turn on its Prometheus endpoint: `--enable-metrics` for SGLang, `--metrics`"
    " for llama-server. Ollama has none.",
    "Baseline": "It takes about a minute of traffic that nothing disturbs. Until then no slowdown is found.",
}


class Connected(NamedTuple):
    summary: DeploymentSummary
    replicas: Sequence[Replica]  # Those that are diagnosed.
    levels: pd.DataFrame  # By replica id.


def setup_page(
    deployments: Sequence[Connected],
    agents: Mapping[str, bool],
    skipped: Mapping[str, int],
    destinations: int,
    tenants: Check,
    has_losses: bool,
) -> SetupPage:
    """`agents` says of each node with recent samples whether they still come."""
    checked = [
        Checked(deployment=one.summary.name, simulated=one.summary.simulated, checks=_checks(one))
        for one in deployments
    ]
    checked.sort(key=lambda one: sum(check.progress is Progress.DONE for check in one.checks))
    requests = sum(one.summary.requests for one in deployments)
    skips = ", ".join(f"{count:,} ({reason})" for reason, count in skipped.items())
    stopped = sorted(node for node, is_live in agents.items() if not is_live)
    checks = [
        Check(
            title="Spans arriving",
            progress=Progress.PARTLY if has_losses else Progress.DONE if requests else Progress.MISSING,
            finding=f"{counted(requests, 'request')} of {counted(len(deployments), 'deployment')} {_LATELY}."
            + f" Spans that were not kept: {skips}." * bool(skips),
            mend="A spool was full, or the collector refused a batch. See the agent's or the tap's log."
            if has_losses
            else "Start the engine as shown below, and send it a request. Its exporter waits a few seconds,"
            " and logs any failure.",
        ),
        Check(
            title="Agents reporting",
            progress=_share(len(agents) - len(stopped), len(agents)),
            finding=f"Samples are coming from {counted(len(agents) - len(stopped), 'node')}."
            + f" They have stopped on {_listed(stopped)}." * bool(stopped),
            mend="Start an agent on each engine's node, as shown below.",
        ),
        *(
            _of_all(title, [(one.deployment, one.checks[at]) for one in checked])
            for at, title in enumerate(_MENDS)
        ),
        tenants,
        Check(
            title="Alert destination",
            progress=Progress.DONE if destinations else Progress.MISSING,
            finding=f"Alerts go to {counted(destinations, 'destination')}."
            if destinations
            else "Nobody is told.",
            mend="Add a `[[destination]]` to the file of `--config`, and run `tailgauge alerts test`.",
        ),
    ]
    lacking = [one.title for one in checks if one.progress is not Progress.DONE]
    done = f"{len(checks) - len(lacking)} of {len(checks)} steps are done."
    headline = f"{done} Next: {lacking[0]}." if lacking else "Everything is connected."
    return SetupPage(headline=headline, checks=checks, deployments=checked)


def check_tenants(cells: Sequence[Cell], config: Config) -> Check:
    """Counts each deployment's requests without a tenant, in the view that names tenants most often.

    They are a fault where other requests have a tenant, or where an objective or a report is for one.
    """
    views: defaultdict[str, defaultdict[Viewpoint, Counter[bool]]] = defaultdict(lambda: defaultdict(Counter))
    for cell in cells:
        audience = cell.audience
        if cell.requests and audience.source not in SYNTHETIC_SOURCES:
            views[audience.deployment][audience.viewpoint][audience.tenant is not None] += cell.requests
    if not views:
        return Check(title="Tenants", progress=Progress.WAITING, finding="It needs spans first.", mend="")
    selectors = {objective.deployment for objective in config.terms.objectives if objective.tenant}
    needed_everywhere = bool(config.schedule.tenants or selectors & {None, EACH})
    faults: list[str] = []
    harmless: list[str] = []
    named_total = 0
    for name, counts_by_view in sorted(views.items()):
        counts = max(counts_by_view.values(), key=lambda counts: (counts[True], counts[False]))
        named_total += counts[True]
        if counts[False]:
            is_fault = counts[True] or needed_everywhere or name in selectors
            (faults if is_fault else harmless).append(f"{counts[False]:,} of {counts.total():,} in {name}")
    if faults:
        progress = Progress.PARTLY if named_total else Progress.MISSING
        finding = (
            f"Requests without a tenant {_LATELY}: {_listed(faults)}. No tenant's objective counts them."
        )
    elif harmless:
        progress = Progress.DONE
        finding = f"Requests without a tenant {_LATELY}: {_listed(harmless)}. No objective needs one there."
    else:
        progress, finding = Progress.DONE, f"Every request {_LATELY} has a tenant."
    return Check(
        title="Tenants",
        progress=progress,
        finding=finding,
        mend="Check the tap's `--tenant-header` against what clients send. Its log names any similar header."
        " Other senders set `tailgauge.tenant` on the span or the resource.",
    )


def _checks(one: Connected) -> list[Check]:
    summary, levels, count = (
        one.summary,
        one.levels.reindex([each.id for each in one.replicas]),
        len(one.replicas),
    )

    def measured(*columns: str) -> "pd.Series[bool]":
        return levels[list(columns)].notna().any(axis="columns")

    def on_replicas(has: "pd.Series[bool]", what: str) -> tuple[Progress, str]:
        if not count or levels.isna().all(axis=None):
            return Progress.WAITING, "not analysed"
        return _share(int(has.sum()), count), f"{has.sum()} of {counted(count, 'replica')} with {what}"

    full, any_grade = measured("hbm_bandwidth_ratio"), measured("hbm_bandwidth_ratio", "gpu_busy_time_ratio")
    declared = pd.Series([bool(each.gpus) for each in one.replicas], levels.index, bool)
    counters, coverage = on_replicas(full, "counters"), summary.coverage
    if any_grade.sum() > full.sum():
        counters = Progress.PARTLY, "only lower-grade readings"
    elif counters[0] is Progress.DONE and coverage.gpu_counter_seconds < _MOSTLY * coverage.decoding_seconds:
        counters = (
            Progress.PARTLY,
            f"for {coverage.gpu_counter_seconds / coverage.decoding_seconds:.0%} of the time",
        )
    gaps = (Progress.MISSING, "none recorded")
    if summary.token_gap_seconds:
        whole = summary.jitter.basis == "token_gap"
        gaps = (
            (Progress.DONE, f"at the {summary.token_gaps_at}")
            if whole
            else (Progress.PARTLY, "for some replicas")
        )
    learned, finding = on_replicas(measured("expected_tpot_seconds"), "a baseline")
    found = [
        on_replicas(any_grade | declared, "known GPUs"),
        gaps,
        counters,
        on_replicas(measured("runqueue_wait_ratio"), "counters"),
        on_replicas(measured("kv_cache_ratio"), "metrics"),
        (learned if learned is Progress.DONE else Progress.WAITING, finding),
    ]
    return [
        Check(title=title, progress=progress, finding=finding, mend=mend)
        for (title, mend), (progress, finding) in zip(_MENDS.items(), found, strict=True)
    ]


def _of_all(title: str, checks: Sequence[tuple[str, Check]]) -> Check:
    lacking = [(name, check) for name, check in checks if check.progress is not Progress.DONE]
    if not checks:
        return Check(title=title, progress=Progress.WAITING, finding="It needs spans first.", mend="")
    if not lacking:
        progress, finding = Progress.DONE, f"In order for {counted(len(checks), 'deployment')}."
    else:
        progress = min((check.progress for _, check in lacking), key=list(Progress).index)
        if progress is Progress.MISSING and len(lacking) < len(checks):
            progress = Progress.PARTLY
        alike: dict[str, list[str]] = {}
        for name, check in lacking:
            alike.setdefault(check.finding, []).append(name)
        finding = " ".join(
            f"For {_listed(names)}: {found}." for found, names in list(alike.items())[:_MOST_NAMED]
        )
    return Check(title=title, progress=progress, finding=finding, mend=_MENDS[title])


def _share(done: int, of: int) -> Progress:
    return Progress.MISSING if not done else Progress.DONE if done == of else Progress.PARTLY


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")

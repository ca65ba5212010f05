"""Replaces the names in an evidence bundle that have nothing to do with its incident.

The replica and the culprit keep their names, and so does the hardware. Every other name becomes a number,
in order of appearance: unlike hashes, numbers cannot be matched against a list of guesses. Names that were
equal stay equal, and different ones stay different, so the analysis finds the same.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from tailgauge.analysis.causes.gpu_process import MPS_SERVER
from tailgauge.analysis.owners import Owners
from tailgauge.model.baselines import Baseline
from tailgauge.model.bundles import Bundle, Sibling
from tailgauge.model.incidents import Culprit, Incident
from tailgauge.model.requests import span_key
from tailgauge.model.samples import Series
from tailgauge_agent.protocol import DEFAULT_DEPLOYMENT

# These labels describe hardware. Any other is taken for a name, so that a new label is hidden by default.
_HARDWARE_LABELS = {
    "gpu": (
        *("model", "index", "driver", "pcie_switch", "pcie_max_link", "hbm_peak_bytes_per_second"),
        *("mig_parent", "processes_visible", "simulated"),
    ),
    "process": ("gpu", "simulated"),
}
# They tell whoever runs the machine where to find the culprit.
_CULPRIT_LABELS = ("pid", "name", "container", "pod", "pod_uid", "namespace", "deployment", "replica")
_PROCESS_ID = re.compile(r"\d+(:\d+)?")  # A pid, or a pid and its start time.
# The only place where an incident names processes other than its culprit. Stored incidents have these words.
_SUSPECTS = re.compile(r"(?<=any of these may be the cause: ).*", re.DOTALL)
_SUSPECT_PID = re.compile(r"\(pid ([^,)]+)")


class _Pseudonyms:
    """Gives each name of a kind, such as "pod", its pseudonym, unless the name is to be kept."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, str]] = defaultdict(dict)
        self._counts: dict[str, int] = defaultdict(int)

    def keep(self, names_by_kind: Mapping[str, str | None]) -> None:
        """Call it before any name is replaced."""
        for kind, name in names_by_kind.items():
            if name:
                self._names[kind][name] = name

    def replace(self, kind: str, name: str) -> str:
        known = self._names[kind]
        if kind in ("id", "pid") and _PROCESS_ID.fullmatch(name):
            return name
        while name not in known:
            self._counts[kind] += 1
            pseudonym = f"{_prefix(kind, name)}-{self._counts[kind]}"
            if known.get(pseudonym) != pseudonym:  # A name that is kept may look like a pseudonym.
                known[name] = pseudonym
        return known[name]

    def replace_optional(self, kind: str, name: str | None) -> str | None:
        return name and self.replace(kind, name)


def with_pseudonyms(bundle: Bundle) -> Bundle:
    """Return the bundle as it may be passed to a provider."""
    manifest, owners = bundle.manifest, Owners(bundle.manifest.replica, bundle.series)
    names = _names_to_keep(bundle, owners)
    # Other engines' series show their customers' traffic, and the analysis does not read them.
    needed = [series for series in bundle.series if series.key.scope != "engine" or series in owners.engines]
    needed.sort(key=lambda series: (series.key.scope, series.key.id, series.key.gpu or ""))
    node_series = [_hide_series(series, names) for series in needed]
    requests = _hide_requests(bundle.requests, names)
    changes = {
        "pseudonyms": True,
        "incident": _hide_incident(manifest.incident, node_series, names),
        "baselines": [_hide_baseline(baseline, names) for baseline in manifest.baselines],
        "siblings": [_hide_sibling(sibling, names) for sibling in manifest.siblings],
    }
    return Bundle(manifest.model_copy(update=changes), requests, node_series)


def _prefix(kind: str, name: str) -> str:
    """Return how a pseudonym begins. The analysis knows two kinds of name by their beginning."""
    if kind == "name":
        return MPS_SERVER if name.startswith(MPS_SERVER) else "process"
    return DEFAULT_DEPLOYMENT if kind == "deployment" and name.startswith(DEFAULT_DEPLOYMENT) else kind


def _names_to_keep(bundle: Bundle, owners: Owners) -> _Pseudonyms:
    names, replica, incident = _Pseudonyms(), bundle.manifest.replica, bundle.manifest.incident
    names.keep({"deployment": replica.deployment, "replica": replica.name, "model": replica.model})
    names.keep({"pod": replica.pod, "pod_uid": replica.pod_uid, "namespace": replica.namespace})
    for node in (replica.node, incident.node):
        names.keep({"node": node})
    for series in (*owners.own_processes, *owners.engines, *owners.hosts):
        names.keep({**series.labels, "id": series.key.id})
    for gpu in (*owners.gpus, *owners.foreign_gpus):
        names.keep({"gpu": gpu.key.id})
    # Several models on one replica are adapters, which tend to be named after their customers.
    if len(models := bundle.requests["model"].dropna().unique()) == 1:
        names.keep({"model": models[0]})
    if culprit := incident.culprit:
        names.keep(culprit.model_dump())
        for series in owners.foreign_processes:
            if _pid_of(series) == culprit.pid and series.labels.get("name") == culprit.name:
                names.keep(
                    {kind: series.labels.get(kind) for kind in _CULPRIT_LABELS} | {"id": series.key.id}
                )
    return names


def _pid_of(process: Series) -> str:
    return process.labels.get("pid", process.key.id.partition(":")[0])


def _hide_series(series: Series, names: _Pseudonyms) -> Series:
    def hide(kind: str, value: str) -> str:
        if kind in _HARDWARE_LABELS.get(series.key.scope, ()):
            return value
        if kind != "pods":
            return names.replace(kind, value)
        return " ".join(
            f"{names.replace_optional('namespace', namespace)}{slash}{names.replace('pod', pod)}"
            for namespace, slash, pod in (place.rpartition("/") for place in value.split())
        )

    key = (
        series.key
        if series.key.scope == "gpu"
        else series.key._replace(id=names.replace("id", series.key.id))
    )
    labels = {kind: hide(kind, value) for kind, value in sorted(series.labels.items())}
    return replace(series, key=key, labels=labels)


def _hide_requests(requests: pd.DataFrame, names: _Pseudonyms) -> pd.DataFrame:
    requests = requests.sort_values(["end_unix_us", "span_key"])
    trace_ids = [int(number + 1).to_bytes(16) for number in pd.factorize(requests["trace_id"])[0]]
    numbers = range(1, len(requests) + 1)
    columns = {
        kind: requests[kind].map(
            {name: names.replace(kind, name) for name in requests[kind].dropna().unique()}
        )
        for kind in ("tenant", "model")
    }
    return requests.assign(
        **columns,
        trace_id=trace_ids,
        span_key=[
            span_key(trace, number.to_bytes(8)) for trace, number in zip(trace_ids, numbers, strict=True)
        ],
        request_id=[f"request-{number}" for number in numbers],
    )


def _hide_incident(incident: Incident, hidden_series: Sequence[Series], names: _Pseudonyms) -> Incident:
    processes = {_pid_of(series): series.labels for series in hidden_series if series.key.scope == "process"}

    def hide_suspects(listed: re.Match[str]) -> str:
        """Write the list anew from its pids, as it may have names that the samples have lost since."""
        pids = [names.replace("pid", pid) for pid in _SUSPECT_PID.findall(listed[0])]
        suspects = (
            Culprit(
                pid=pid, **{kind: processes.get(pid, {}).get(kind) for kind in ("name", "pod", "deployment")}
            )
            for pid in pids
        )
        return ", ".join(suspect.label for suspect in suspects) + "."

    changes = {
        "tenants": sorted(names.replace("tenant", tenant) for tenant in incident.tenants),
        "also_hurt": [names.replace("replica", place) for place in incident.also_hurt],
        "summary": _SUSPECTS.sub(hide_suspects, incident.summary),
    }
    return incident.model_copy(update=changes)


def _hide_baseline(baseline: Baseline, names: _Pseudonyms) -> Baseline:
    setup = baseline.setup
    changes = {
        "model": names.replace_optional("model", setup.model),
        "config": names.replace_optional("config", setup.config),
        "processes": [names.replace("id", process) for process in setup.processes],
    }
    # A redeploy tells of earlier models in free text, and no finding rests on it.
    return baseline.model_copy(update={"setup": setup.model_copy(update=changes), "redeploy": None})


def _hide_sibling(sibling: Sibling, names: _Pseudonyms) -> Sibling:
    replica = sibling.replica
    hidden = replace(
        replica,
        node=names.replace_optional("node", replica.node),
        gpus=tuple(names.replace("gpu", gpu) for gpu in replica.gpus),
        name=names.replace_optional("replica", replica.name),
        instance=names.replace_optional("instance", replica.instance),
        pod=names.replace_optional("pod", replica.pod),
        pod_uid=names.replace_optional("pod_uid", replica.pod_uid),
        namespace=names.replace_optional("namespace", replica.namespace),
        provisional_name=names.replace_optional("deployment", replica.provisional_name),
    )
    return Sibling(
        replica=hidden,
        node=names.replace_optional("node", sibling.node),
        baselines=[_hide_baseline(baseline, names) for baseline in sibling.baselines],
        windows=sibling.windows,
    )

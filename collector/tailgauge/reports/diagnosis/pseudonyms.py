"""Replaces the names in an evidence bundle that have nothing to do with its incident.

The replica, the culprits and the hardware keep their names. Every other name becomes a pseudonym such as
"pod-2", numbered in order of appearance. Unlike a hash, a number cannot be matched against a list of guesses.
Equal names stay equal and different names stay different, so the analysis comes to the same result.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from tailgauge.analysis.diagnosis.causes.culprits import POSSIBLE_CULPRITS_LEAD, get_pid
from tailgauge.analysis.diagnosis.causes.neighbors.gpu_neighbor import MPS_SERVER_NAME
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries
from tailgauge.model.diagnosis.baselines import Baseline
from tailgauge.model.diagnosis.bundles import EvidenceBundle, SiblingRecord
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Culprit, Incident, Measurement
from tailgauge.model.telemetry.renames import is_from_prometheus
from tailgauge.model.telemetry.requests import make_span_key
from tailgauge.model.telemetry.samples import Series
from tailgauge_agent.shared.engines.settings import parse_settings
from tailgauge_agent.shared.protocol import DEFAULT_DEPLOYMENT, LATENCY_SCOPE, ORIGIN_LABEL

# By scope, the labels that describe hardware or a histogram. Any other label is taken for a name, so a new
# one is hidden by default.
_HARDWARE_LABELS = {
    "gpu": (
        "model",
        "index",
        "driver",
        "pcie_switch",
        "pcie_max_link",
        "hbm_peak_bytes_per_second",
        "mig_parent",
        "processes_visible",
        "cpu_quota_visible",
    ),
    "process": ("gpu", "rank", "remote_worker"),
    LATENCY_SCOPE: ("metric", "edges_seconds"),
}
_SOURCE_LABELS = (ORIGIN_LABEL, "simulated")  # These are no names in any scope.
# These say how even the replica itself is built and tuned, which a provider need not know.
_PRIVATE_LABELS = ("image", "settings")
# These labels of the culprit are kept, since they tell whoever runs the machine where to find it.
_CULPRIT_LABELS = ("pid", "name", "container", "pod", "pod_uid", "namespace", "deployment", "replica")
_PROCESS_ID = re.compile(r"\d+(:\d+)?")  # A pid, or a pid and its start time.
# An incident names processes other than its culprits in only two places: in a list of possible culprits that
# ends its summary, and in the label of a measurement of their cores.
_CAUSES_WITH_CANDIDATES = (Cause.CPU_NEIGHBOR, Cause.HIDDEN_CONTENTION, Cause.UNEXPLAINED)
_CANDIDATE_CORES = re.compile(r"(?<=^Cores used by )(?!others on its host$).*", re.DOTALL)
_CANDIDATE_LIST = re.compile(rf"(?<={re.escape(POSSIBLE_CULPRITS_LEAD)}).*", re.DOTALL)
_CANDIDATE_SEPARATOR = re.compile(r", (?![^(]*\))")  # A comma that is not within parentheses.
_CANDIDATE_PID = re.compile(r"\(pid ([^,)]+)")


class _PseudonymTable:
    """Maps names to pseudonyms. Each kind of name, such as "pod" or "tenant", is numbered separately."""

    def __init__(self) -> None:
        self._replacements: dict[str, dict[str, str]] = defaultdict(dict)  # By kind, and then by name.
        self._last_numbers: dict[str, int] = defaultdict(int)

    def keep(self, names_by_kind: Mapping[str, str | None]) -> None:
        """Exempt these names from replacement. Do this before any name is replaced."""
        for kind, name in names_by_kind.items():
            if name and kind not in _PRIVATE_LABELS:
                self._replacements[kind][name] = name

    def replace(self, kind: str, name: str) -> str:
        """Return the name's pseudonym, or the name itself if it is kept or is only a pid."""
        replacements = self._replacements[kind]
        if kind in ("id", "pid") and _PROCESS_ID.fullmatch(name):
            return name
        while name not in replacements:
            self._last_numbers[kind] += 1
            pseudonym = f"{_choose_prefix(kind, name)}-{self._last_numbers[kind]}"
            is_a_kept_name = replacements.get(pseudonym) == pseudonym
            if not is_a_kept_name:
                replacements[name] = pseudonym
        return replacements[name]

    def replace_optional(self, kind: str, name: str | None) -> str | None:
        return name and self.replace(kind, name)


def pseudonymize_bundle(bundle: EvidenceBundle) -> EvidenceBundle:
    """Return the bundle in a form that may be passed to a provider."""
    manifest = bundle.manifest
    replica_series = ReplicaSeries(manifest.replica, bundle.series, manifest.worker_nodes)
    pseudonyms = _make_pseudonym_table(bundle, replica_series)
    # Other engines' series show their customers' traffic, and the analysis does not read them.
    needed_series = [
        series
        for series in bundle.series
        if series.key.scope not in ("engine", LATENCY_SCOPE) or _is_of_engines(series, replica_series.engines)
    ]
    needed_series.sort(key=lambda series: (series.key.scope, series.key.id, series.key.gpu or ""))
    hidden_series = [_hide_series(series, pseudonyms) for series in needed_series]
    hidden_requests = _hide_requests(bundle.requests, pseudonyms)
    changes = {
        "pseudonyms": True,
        "incident": _hide_incident(
            manifest.incident, zip(needed_series, hidden_series, strict=True), pseudonyms
        ),
        "baselines": [_hide_baseline(baseline, pseudonyms) for baseline in manifest.baselines],
        "siblings": [_hide_sibling(sibling, pseudonyms) for sibling in manifest.siblings],
    }
    return replace(
        bundle, manifest=manifest.model_copy(update=changes), requests=hidden_requests, series=hidden_series
    )


def _is_of_engines(series: Series, engines: Sequence[Series]) -> bool:
    """Whether the series is one of these, or holds one of their histograms."""
    if series.key.scope != LATENCY_SCOPE:
        return series in engines
    engine_id = series.key.id.rsplit("/", 2)[0]  # See `build_latency_id`.
    return any((engine.key.node, engine.key.id) == (series.key.node, engine_id) for engine in engines)


def _name_process(process: Series) -> Culprit:
    """Return a process as an incident names it."""
    pid = None if is_from_prometheus(process) else get_pid(process)
    return Culprit(pid=pid, **{label: process.labels.get(label) for label in ("name", "pod", "deployment")})


def _choose_prefix(kind: str, name: str) -> str:
    """Return how a pseudonym begins.

    The analysis recognizes two kinds of name by their prefix, so those stay.
    """
    if kind == "name":
        return MPS_SERVER_NAME if name.startswith(MPS_SERVER_NAME) else "process"
    if kind == "deployment" and name.startswith(DEFAULT_DEPLOYMENT):
        return DEFAULT_DEPLOYMENT
    return kind


def _make_pseudonym_table(bundle: EvidenceBundle, replica_series: ReplicaSeries) -> _PseudonymTable:
    """Return a table that keeps the names of the replica, its machine and the culprits."""
    replica = bundle.manifest.replica
    incident = bundle.manifest.incident
    pseudonyms = _PseudonymTable()
    pseudonyms.keep({"deployment": replica.deployment, "replica": replica.name, "model": replica.model})
    pseudonyms.keep({"pod": replica.pod, "pod_uid": replica.pod_uid, "namespace": replica.namespace})
    for node in (replica.node, incident.node, *replica_series.nodes):
        pseudonyms.keep({"node": node})
    for series in (*replica_series.replica_processes, *replica_series.engines, *replica_series.hosts):
        pseudonyms.keep({**series.labels, "id": series.key.id})
    for gpu in (*replica_series.gpus, *replica_series.foreign_gpus):
        pseudonyms.keep({"gpu": gpu.key.id})

    # Several models on one replica are adapters, which tend to be named after their customers.
    models = bundle.requests["model"].dropna().unique()
    if len(models) == 1:
        pseudonyms.keep({"model": models[0]})

    for part in incident.causes:
        culprit = part.culprit
        if not culprit:
            continue
        pseudonyms.keep(culprit.model_dump())
        for process in replica_series.restrict_to(incident.get_node(part)).foreign_processes:
            named = _name_process(process)
            is_same_process = named.pid == culprit.pid if culprit.pid else named.pod == culprit.pod
            if is_same_process and named.name == culprit.name:
                pseudonyms.keep({label: process.labels.get(label) for label in _CULPRIT_LABELS})
                pseudonyms.keep({"id": process.key.id})
    return pseudonyms


def _hide_series(series: Series, pseudonyms: _PseudonymTable) -> Series:
    key = series.key
    if key.scope not in ("gpu", LATENCY_SCOPE):  # A histogram's id is made of its engine's, which is kept.
        key = key._replace(id=pseudonyms.replace("id", key.id))
    labels = {}
    for label, value in sorted(series.labels.items()):
        if label in (*_SOURCE_LABELS, *_HARDWARE_LABELS.get(key.scope, ())):
            labels[label] = value
        elif label == "settings":
            labels[label] = json.dumps(_hide_settings(parse_settings(value), pseudonyms))
        elif label == "pods":
            labels[label] = " ".join(_hide_qualified_pod(pod, pseudonyms) for pod in value.split())
        else:
            labels[label] = pseudonyms.replace(label, value)
    return replace(series, key=key, labels=labels)


def _hide_settings(settings: dict[str, str] | None, pseudonyms: _PseudonymTable) -> dict[str, str] | None:
    """Replace all settings with one, which shows only whether they are equal to others."""
    return settings and {"settings": pseudonyms.replace("settings", json.dumps(settings, sort_keys=True))}


def _hide_qualified_pod(qualified_pod: str, pseudonyms: _PseudonymTable) -> str:
    """Hide both parts of "namespace/pod". The namespace may be missing."""
    namespace, slash, pod = qualified_pod.rpartition("/")
    return f"{pseudonyms.replace_optional('namespace', namespace)}{slash}{pseudonyms.replace('pod', pod)}"


def _hide_requests(requests: pd.DataFrame, pseudonyms: _PseudonymTable) -> pd.DataFrame:
    """Replace tenants and models with pseudonyms, and all ids with serial numbers."""
    requests = requests.sort_values(["end_unix_us", "span_key"])
    trace_numbers = pd.factorize(requests["trace_id"])[0] + 1  # A trace id of zero is invalid.
    trace_ids = [int(number).to_bytes(16) for number in trace_numbers]
    request_numbers = range(1, len(requests) + 1)

    def hide_column(column: str) -> pd.Series:
        names = requests[column].dropna().unique()
        return requests[column].map({name: pseudonyms.replace(column, name) for name in names})

    return requests.assign(
        tenant=hide_column("tenant"),
        model=hide_column("model"),
        trace_id=trace_ids,
        span_key=[
            make_span_key(trace_id, number.to_bytes(8))
            for trace_id, number in zip(trace_ids, request_numbers, strict=True)
        ],
        request_id=[f"request-{number}" for number in request_numbers],
    )


def _hide_incident(
    incident: Incident, real_and_hidden_series: Iterable[tuple[Series, Series]], pseudonyms: _PseudonymTable
) -> Incident:
    """Hide the incident's tenants, the other replicas that it hurt, and any list of possible culprits."""
    nodes = {incident.get_node(part) for part in incident.causes if part.cause in _CAUSES_WITH_CANDIDATES}
    processes = [
        (real, hidden)
        for real, hidden in real_and_hidden_series
        if real.key.scope == "process" and nodes & {None, real.key.node}
    ]
    labels_by_pid = {get_pid(hidden): hidden.labels for _, hidden in processes}
    # A Prometheus knows containers, and no pids.
    hidden_containers_by_label = {
        _name_process(real).label: _name_process(hidden)
        for real, hidden in processes
        if _name_process(real).pid is None
    }

    def rewrite_candidate_list(candidate_list: re.Match[str]) -> str:
        """Write the list anew from the samples, since it may have names that they no longer have."""
        labels_in_list = _CANDIDATE_SEPARATOR.split(candidate_list[0].removesuffix("."))
        candidates = list(filter(None, map(hidden_containers_by_label.get, labels_in_list)))
        for real_pid in _CANDIDATE_PID.findall(candidate_list[0]):
            pid = pseudonyms.replace("pid", real_pid)
            labels = labels_by_pid.get(pid, {})
            candidates.append(
                Culprit(
                    pid=pid,
                    name=labels.get("name"),
                    pod=labels.get("pod"),
                    deployment=labels.get("deployment"),
                )
            )
        return ", ".join(candidate.label for candidate in candidates) or "an unnamed process"

    def hide_measurement(figure: Measurement) -> Measurement:
        return figure.model_copy(update={"what": _CANDIDATE_CORES.sub(rewrite_candidate_list, figure.what)})

    changes: dict[str, object] = {
        "tenants": sorted(pseudonyms.replace("tenant", tenant) for tenant in incident.tenants),
        "also_hurt": [pseudonyms.replace("replica", replica) for replica in incident.also_hurt],
        "summary": _CANDIDATE_LIST.sub(lambda names: f"{rewrite_candidate_list(names)}.", incident.summary),
    }
    if incident.cause in (Cause.HIDDEN_CONTENTION, Cause.UNEXPLAINED):
        changes["evidence"] = [hide_measurement(figure) for figure in incident.evidence]
    return incident.model_copy(update=changes)


def _hide_baseline(baseline: Baseline, pseudonyms: _PseudonymTable) -> Baseline:
    setup = baseline.setup
    changes = {
        "model": pseudonyms.replace_optional("model", setup.model),
        "engine_model": pseudonyms.replace_optional("model", setup.engine_model),
        "config": pseudonyms.replace_optional("config", setup.config),
        "version": pseudonyms.replace_optional("version", setup.version),
        "image": pseudonyms.replace_optional("image", setup.image),
        "settings": _hide_settings(setup.settings, pseudonyms),
        "processes": [pseudonyms.replace("id", process_id) for process_id in setup.processes],
    }
    # A redeploy names earlier models in free text. No finding rests on it, so it is left out.
    return baseline.model_copy(update={"setup": setup.model_copy(update=changes), "redeploy": None})


def _hide_sibling(sibling: SiblingRecord, pseudonyms: _PseudonymTable) -> SiblingRecord:
    replica = sibling.replica
    hidden_replica = replace(
        replica,
        node=pseudonyms.replace_optional("node", replica.node),
        gpus=tuple(pseudonyms.replace("gpu", gpu_id) for gpu_id in replica.gpus),
        name=pseudonyms.replace_optional("replica", replica.name),
        instance=pseudonyms.replace_optional("instance", replica.instance),
        pod=pseudonyms.replace_optional("pod", replica.pod),
        pod_uid=pseudonyms.replace_optional("pod_uid", replica.pod_uid),
        namespace=pseudonyms.replace_optional("namespace", replica.namespace),
        provisional_name=pseudonyms.replace_optional("deployment", replica.provisional_name),
    )
    return SiblingRecord(
        replica=hidden_replica,
        node=pseudonyms.replace_optional("node", sibling.node),
        baselines=[_hide_baseline(baseline, pseudonyms) for baseline in sibling.baselines],
        windows=sibling.windows,
    )

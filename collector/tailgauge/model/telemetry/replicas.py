"""Replicas, and the vantages and sources from which their requests are observed.

The same request can be observed by its engine, by a gateway and by a client. Each of those is a separate
view of the deployment, and is stored under a separate `Replica`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import NamedTuple

from tailgauge.model.names import OVERFLOW_NAME, make_stable_id
from tailgauge_agent.shared import protocol

# Ends the source of the requests that the collector joins from a prefill leg and a decode leg.
JOINED_SOURCE = "prefill and decode"
BENCHMARK_SOURCES = (protocol.BENCHMARK_SOURCE, protocol.UNTIMED_SOURCE)
# The sources of generated load, as opposed to users' traffic.
SYNTHETIC_SOURCES = (*BENCHMARK_SOURCES, protocol.CANARY_SOURCE)

_GPU_LABEL_CHARACTERS = 12  # "GPU-" and the first group of the UUID.


class Vantage(StrEnum):
    """Where a request was timed. The members are ordered from the engine out to the user."""

    ENGINE = "engine"
    GATEWAY = "gateway"
    CLIENT = "client"

    @property
    def nearness_to_user(self) -> int:
        """A rank for sorting: 0 for the engine, and highest for the client."""
        return list(Vantage).index(self)


class ReplicaRole(StrEnum):
    """The job of a replica in a deployment that runs prefill and decode on separate servers.

    Such a replica's spans are only legs of requests. They are counted once both legs have been joined.
    """

    PREFILL = "prefill"
    DECODE = "decode"


class Viewpoint(NamedTuple):
    """Identifies one view of a deployment.

    Two views may have seen the same requests, so requests are added up only within a view.
    """

    vantage: Vantage
    source: str = ""  # Empty for the spans that an engine itself emits.


@lru_cache(maxsize=1024)
def get_source_family(source: str | None) -> str:
    """Returns a source's name without the suffix that marks a prefill leg or a joined request."""
    return (source or "").removesuffix(JOINED_SOURCE).removesuffix(ReplicaRole.PREFILL).strip()


@dataclass(frozen=True)
class Replica:
    """One running copy of a deployment, as its spans or its engine's series describe it.

    A gateway or client does not know which copy served a request. So at those vantages, a `Replica`
    stands for everything that one source saw of one model. The fields are columns of the table `replicas`.
    """

    deployment: str
    node: str | None = None
    gpus: tuple[str, ...] = ()
    name: str | None = None
    instance: str | None = None
    simulated: bool = False
    # Spans that did not pass an agent name no GPUs. Their pod links them to a node's samples instead.
    pod: str | None = None
    pod_uid: str | None = None
    namespace: str | None = None
    vantage: Vantage = Vantage.ENGINE
    source: str | None = None  # What emitted the spans. None for an engine's request spans.
    model: str | None = None  # Set only outside an engine, where each model may be another deployment.

    # Joining views can change the fields below, and `deployment` with them. The id stays the same.

    # The name that stands in for the deployment until a join shows which deployment served the requests.
    provisional_name: str | None = field(default=None, compare=False)
    role: ReplicaRole | None = field(default=None, compare=False)
    # It has only failures, so it could not be joined itself, and took the deployment of its source.
    follows: bool = field(default=False, compare=False)
    # The name of its view, if that is not simply its source. See `analysis.correlation.pooling`.
    view: str | None = field(default=None, compare=False)

    @cached_property
    def id(self) -> int:
        """A hash of what the spans declared. It is stored, so its parts and their order must not change."""
        return make_stable_id(
            self.provisional_name or self.deployment,
            self.node,
            self.gpus,
            self.name,
            self.instance,
            self.simulated,
            self.pod,
            self.pod_uid,
            self.namespace,
            *((self.vantage, self.source, self.model) if self.source else ()),
        )

    @property
    def is_diagnosed(self) -> bool:
        """Whether the analysis may look for incidents in its requests."""
        return self.source not in SYNTHETIC_SOURCES and not self.is_joined and not self.is_overflow

    @property
    def runs_on_node(self) -> bool:
        """Whether its spans are timed on the engine's machine. A gateway or a client may run anywhere."""
        return self.vantage is Vantage.ENGINE or self.source == protocol.TAP_SOURCE

    @property
    def is_overflow(self) -> bool:
        """Whether it stands for all the replicas that arrived after a limit on distinct names was reached."""
        return OVERFLOW_NAME in (self.name, self.model)

    @property
    def is_stamped(self) -> bool:
        """Whether its spans name the replica or its GPUs, as they do once they have passed its agent."""
        return bool(self.name or self.gpus)

    @property
    def is_joined(self) -> bool:
        """Whether the collector built its requests by joining prefill and decode legs."""
        return (self.source or "").endswith(JOINED_SOURCE)

    @property
    def viewpoint(self) -> Viewpoint:
        """The view in which its requests are counted."""
        return self.source_viewpoint if self.view is None else Viewpoint(self.vantage, self.view)

    @property
    def source_viewpoint(self) -> Viewpoint:
        """The view that its source alone would form, whichever other sources it is pooled with."""
        return Viewpoint(self.vantage, get_source_family(self.source))

    @property
    def label(self) -> str:
        """The name that users see, such as "gpu-07/blue".

        It includes the node, because replicas on two nodes may have the same name.
        """
        if self.vantage is not Vantage.ENGINE or self.is_joined:
            return "/".join(filter(None, [self.source, self.model]))
        if self.name and (self.node or "") in self.name:
            return self.name
        first_gpu = self.gpus[0][:_GPU_LABEL_CHARACTERS] if self.gpus else None
        name_on_node = self.name or self.pod or self.pod_uid or first_gpu
        return "/".join(filter(None, [self.node, name_on_node])) or self.instance or self.deployment

    def is_sibling_of(self, other: "Replica") -> bool:
        """Whether both do the same job in one deployment and are observed in the same way."""
        return (
            self.deployment == other.deployment
            and self.vantage == other.vantage
            and self.source == other.source
            and self.model == other.model
            and self.role == other.role
        )

    def to_series_labels(self) -> dict[str, str]:
        """Returns the labels by which a series would be known as this replica's."""
        labels = {
            "deployment": self.deployment,
            "replica": self.name,
            "pod": self.pod,
            "pod_uid": self.pod_uid,
            "namespace": self.namespace,
        }
        return {name: value for name, value in labels.items() if value}

    def matches_pod_labels(self, labels: Mapping[str, str]) -> bool:
        """Whether a series with these labels comes from this replica's pod.

        The pod's uid decides if both have one. Otherwise the name must match the label `pod`, or one of
        the "namespace/pod" entries in the label `pods`. A missing namespace matches any.
        """
        if self.pod_uid and "pod_uid" in labels:
            return labels["pod_uid"] == self.pod_uid
        labeled_pod = f"{labels.get('namespace', '')}/{labels.get('pod', '')}"
        for qualified_pod in (labeled_pod, *labels.get("pods", "").split()):
            namespace, _, pod = qualified_pod.rpartition("/")
            if pod == self.pod and (not namespace or self.namespace in (None, namespace)):
                return True
        return False


def make_engine_replica(node: str, labels: Mapping[str, str]) -> Replica:
    """Returns the replica that an engine's series stands for, given the series' node and labels.

    All ranks of an engine give the same replica, and so does the engine after a restart. The result's id is
    stored, so what goes into it must not change.
    """
    pod = labels.get("pod") or None
    return Replica(
        deployment=labels.get("deployment") or protocol.DEFAULT_DEPLOYMENT,
        node=node,
        name=labels.get("replica") or None,
        simulated=labels.get("simulated") == "true",
        pod=pod,
        # A StatefulSet's pod keeps its name when it is replaced, and should keep its baseline too.
        pod_uid=None if pod else labels.get("pod_uid") or None,
        namespace=(labels.get("namespace") or None) if pod else None,
    )

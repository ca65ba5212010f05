"""Who sent a span: the replica that its resource declares."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tailgauge.model.names import MAX_NAME_CHARACTERS, clean_name
from tailgauge.model.requests import Cohort, Replica, Role, Vantage
from tailgauge.readers.dialects.reading import Reading
from tailgauge.readers.fields import Fields
from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Resource

cohort_of = lru_cache(maxsize=16384)(Cohort)  # Spares hashing the same id for each span.

_MOST_REMEMBERED_BYTES = 4096
_MOST_GPUS = 1024


class Sender(NamedTuple):
    resource: Fields
    replica: Replica
    tenant: str | None
    model: str | None
    encoded_resource: bytes

    def file(self, fields: Fields, reading: Reading) -> tuple[Replica, str | None, str | None]:
        """The replica, model and tenant of one of its spans."""
        model = clean_name(reading.model) if reading.model else self.model
        replica = view_of(self.replica, self.resource, reading, model) if reading.source else self.replica
        return replica, model, name_in(fields, protocol.TENANT_KEY) or self.tenant


def sender_of(resource: Resource) -> Sender:
    encoded = resource.SerializeToString()
    return (_sender if len(encoded) <= _MOST_REMEMBERED_BYTES else _sender.__wrapped__)(encoded)


@lru_cache(maxsize=4096)
def _sender(encoded: bytes) -> Sender:
    attributes = Resource.FromString(encoded).attributes
    for pair in attributes:  # Some are read again for each span.
        if len(pair.value.string_value) > MAX_NAME_CHARACTERS and pair.key != protocol.GPUS_KEY:
            pair.value.string_value = clean_name(pair.value.string_value)
    resource = Fields(attributes)
    tenant, model = (name_in(resource, key) for key in (protocol.TENANT_KEY, protocol.MODEL_KEY))
    return Sender(resource, engine_replica(resource), tenant, model, encoded)


def name_in(fields: Fields, *keys: str) -> str | None:
    text = fields.text(*keys)
    return None if text is None else clean_name(text)


def engine_replica(resource: Fields) -> Replica:
    node, name = name_in(resource, *protocol.NODE_KEYS), name_in(resource, protocol.REPLICA_KEY)
    listed = (resource.text(protocol.GPUS_KEY) or "").split(maxsplit=_MOST_GPUS)[:_MOST_GPUS]
    gpus = tuple(sorted(set(map(clean_name, listed))))
    pod_keys = (protocol.POD_KEY, protocol.POD_UID_KEY, protocol.NAMESPACE_KEY)
    pod, pod_uid, namespace = (name_in(resource, key) for key in pod_keys)
    return Replica(
        deployment=name_in(resource, *protocol.DEPLOYMENT_KEYS) or protocol.DEFAULT_DEPLOYMENT,
        node=None if node == pod else node,  # In a pod, the SDK takes its name for the host's.
        gpus=gpus,
        name=name,
        # The SDK draws a new one at each start, so it is a last resort.
        instance=None if name or node or gpus or pod or pod_uid else name_in(resource, protocol.INSTANCE_KEY),
        simulated=(resource.text(protocol.SIMULATED_KEY) or "").lower() == "true",
        pod=pod,
        pod_uid=pod_uid,
        namespace=namespace if pod else None,
    )


def view_of(engine: Replica, resource: Fields, reading: Reading, model: str | None) -> Replica:
    """The replica of a span that is not an engine's own."""
    declared = (resource.text(protocol.VANTAGE_KEY) or "").lower()
    vantage = next((one for one in Vantage if one == declared), reading.vantage)
    is_final = bool(resource.text(protocol.DEPLOYMENT_KEY))
    return _view(engine, vantage, clean_name(reading.source or ""), model, reading.role, is_final)


@lru_cache(maxsize=4096)
def _view(
    engine: Replica, vantage: Vantage, source: str, model: str | None, role: Role | None, is_final: bool
) -> Replica:
    if vantage is Vantage.ENGINE:
        return replace(engine, source=source, role=role)
    # A client's or gateway's machine says nothing of the engine's, and must never be searched for a culprit.
    return Replica(
        engine.deployment,
        simulated=engine.simulated,
        vantage=vantage,
        source=source,
        model=model,
        provisional_name=None if is_final else engine.deployment,
    )

"""The JSON that `tailgauge certify` writes."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from tailgauge.model.certificates import CERTIFICATE_KEY, SavedCall, level_resource
from tailgauge.model.names import clean_name
from tailgauge.model.units import counted
from tailgauge.readers.payloads import Notice, Payload
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.otlp.messages import Export
from tailgauge_agent.protocol import DEPLOYMENT_KEY
from tailgauge_agent.taps.calls import export_of

# Only what is read is declared, so that the rest may change.


class _Settings(BaseModel):
    model: str
    deployment: str


class _Client(BaseModel):
    kept_up: bool


class _Level(BaseModel):
    name: str
    cut_off: bool
    unfinished: int
    client: _Client
    calls: list[SavedCall]


class _Certificate(BaseModel):
    settings: _Settings
    levels: list[_Level]


def read_certificate(document: dict[str, Any], where: str) -> Iterator[Payload]:
    """One export for each level, each under a deployment's name of its own."""
    if document.get(CERTIFICATE_KEY) != 1:
        raise TailgaugeError(f"{where} is a certificate of a version that this tailgauge cannot read")
    try:
        certificate = _Certificate.model_validate(document)
        settings = certificate.settings
        exports = [
            level_export(settings.deployment, settings.model, one.name, one.calls)
            for one in certificate.levels
        ]
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        if first["type"] == "missing" and place.endswith(".calls"):
            raise TailgaugeError(
                f"{where} holds no calls; use the file that `certify` wrote, not --json"
            ) from None
        raise TailgaugeError(f"{where} is a damaged certificate: {place}: {first['msg'].lower()}") from None
    except UnicodeError:
        raise TailgaugeError(f"{where} is a damaged certificate: a name in it is not text") from None
    for level, export in zip(certificate.levels, exports, strict=True):
        about = f"{where}, {clean_name(level.name)}"
        deployment = clean_name(level_resource(settings.deployment, level.name)[DEPLOYMENT_KEY])
        if level.cut_off:
            left_out = counted(level.unfinished, "unfinished request")
            yield Notice(f"{about}: it was cut off, and without {left_out} it may look too good", deployment)
        if not level.client.kept_up:
            yield Notice(
                f"{about}: the client could not keep up, so its times are not the server's alone", deployment
            )
        if level.calls:
            yield export


def level_export(deployment: str, model: str, level_name: str, calls: Sequence[SavedCall]) -> Export:
    """`certify` judges this very export, so `analyze` finds the same figures."""
    return export_of((call.as_call(model) for call in calls), level_resource(deployment, level_name))

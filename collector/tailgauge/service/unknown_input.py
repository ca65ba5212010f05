"""Refuses query parameters and JSON keys that a route does not know.

A misspelt filter that is ignored gives an answer to another question, and nobody can tell.
"""

from collections.abc import Collection
from typing import get_args

from fastapi import Request, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute
from pydantic import BaseModel

from tailgauge.model.names import clean_name
from tailgauge_agent.errors import TailgaugeError

# A sender drops a batch that is refused, and a newer sender may say more than this collector knows.
_LENIENT_PATHS = ("/v1/samples",)


async def refuse_unknown_input(request: Request) -> None:
    """Raises an error that names an unknown or repeated parameter, or an unknown key of the JSON body."""
    route: APIRoute = request.scope["route"]
    if route.path in _LENIENT_PATHS:
        return
    if query := request.query_params:
        fields = get_flat_params(route.dependant)
        known = {field.alias for field in fields if isinstance(field.field_info, params.Query)}
        for name in query:
            if name not in known:
                raise _unknown_name_error("parameter", name, known)
            if len(query.getlist(name)) > 1:
                raise TailgaugeError(f"the parameter {name!r} is given more than once, and takes one value")
    if route.body_field and await request.body():
        _check_keys(await request.json(), route.body_field.field_info.annotation)


def _check_keys(value: object, annotation: object) -> None:
    """Checks the keys of each object in a JSON value against the model that its annotation names."""
    if not (model := _model_in(annotation)):
        return
    if isinstance(value, list):
        for item in value:
            _check_keys(item, model)
    elif isinstance(value, dict):
        for key, member in value.items():
            if key not in model.model_fields:
                raise _unknown_name_error("key", key, model.model_fields)
            _check_keys(member, model.model_fields[key].annotation)


def _model_in(annotation: object) -> type[BaseModel] | None:
    """Finds the model in an annotation such as `Model`, `list[Model]` or `Model | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)


def _unknown_name_error(noun: str, name: str, known: Collection[str]) -> TailgaugeError:
    choices = f"the known ones are {', '.join(sorted(known))}" if known else "this route takes none"
    return TailgaugeError(f"unknown {noun} {clean_name(name)!r}; {choices}")

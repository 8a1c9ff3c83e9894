"""The backends that this installation knows: the built-in ones, and plugins from entry points."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import cast

from pydantic import BaseModel, JsonValue, ValidationError

from seamline.backends.op_list import OpList
from seamline.backends.protocol import Backend
from seamline.backends.static_shape import StaticShape
from seamline.backends.tensorrt.backend import TensorRT, TensorRTRtx
from seamline.errors import InvalidOptionsError, UnknownBackendError, choices
from seamline.schema.base import explain
from seamline.schema.manifest import REMAINDER
from seamline.schema.options import Options

ENTRY_POINT_GROUP = "seamline.backends"
_BUILT_IN: tuple[type[Backend], ...] = (TensorRTRtx, TensorRT, StaticShape, OpList)

logger = logging.getLogger(__name__)


@functools.cache
def available() -> dict[str, type[Backend]]:
    """By name. A plugin that does not load is logged and left out, so that it cannot stop the others."""
    found = {backend.name: backend for backend in _BUILT_IN}
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            backend = entry.load()
            if not issubclass(backend, Backend) or backend.name in (*found, REMAINDER):
                raise TypeError("it is no Backend, or its name is taken")
        except Exception as error:
            logger.warning("The backend plugin '%s' is left out: %s", entry.name, error)
        else:
            found[backend.name] = backend
    return found


def find(name: str) -> type[Backend]:
    if name not in available():
        raise UnknownBackendError(f"There is no backend '{name}'. {choices(name, available())}")
    return available()[name]


def backend_options(options: Options) -> dict[str, BaseModel]:
    """The validated options of each of a job's backends, in the job's order."""
    names, given = options.backends, options.backend_options
    if len(set(names)) < len(names):
        raise InvalidOptionsError("backend: a backend is named twice.")
    if _is_keyed(options):
        return {name: parse_options(name, given.get(name, {})) for name in names}
    if len(names) == 1:
        return {names[0]: parse_options(names[0], given)}
    # Flat options beside several backends go to each backend that has such a field.
    fields = {name: find(name).options_model.model_fields for name in names}
    known = [key for own in fields.values() for key in own]
    for key in given:
        if key not in known:
            raise InvalidOptionsError(
                f"backend_options: unknown key '{key}'. {choices(key, [*names, *known])}"
            )
    return {
        name: parse_options(name, {k: v for k, v in given.items() if k in fields[name]}) for name in names
    }


def with_backend_options(options: Options, backend: str, added: dict[str, JsonValue]) -> Options:
    """`options` with more for one backend, flat or keyed as the caller gave the rest."""
    given = options.backend_options
    if _is_keyed(options):
        added = {backend: {**cast(dict[str, JsonValue], given.get(backend, {})), **added}}
    return options.model_copy(update={"backend_options": {**given, **added}})


def _is_keyed(options: Options) -> bool:
    given = options.backend_options
    return bool(given) and all(key in options.backends and isinstance(given[key], dict) for key in given)


def parse_options(name: str, given: Mapping[str, JsonValue] | JsonValue) -> BaseModel:
    try:
        return find(name).options_model.model_validate(given)
    except ValidationError as error:
        raise InvalidOptionsError(f"backend_options of '{name}': {explain(error)}") from None

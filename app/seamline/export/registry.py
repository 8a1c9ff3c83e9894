"""The exports, and the jobs that each can serve. Importing this module loads no ONNX library."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from seamline.errors import InvalidOptionsError
from seamline.schema.manifest import Manifest
from seamline.schema.options import Export, Options


@dataclass(frozen=True)
class _Format:
    # Has `write(path, manifest, files)`.
    module: str
    loader: str
    engines_of: tuple[str, ...]
    needs_engines: bool = False
    needs_lifted_scalars: bool = False


_FORMATS: dict[Export, _Format] = {
    "epcontext": _Format("epcontext", "ONNX Runtime", ("tensorrt", "tensorrt-rtx"), needs_engines=True),
    "triton": _Format("triton", "Triton", ("tensorrt",), needs_lifted_scalars=True),
}


def check_exports(options: Options) -> None:
    """Refuse an export that could not load. `options.backends` must be filled in, with known names."""
    if not options.exports:
        return
    from seamline.backends.registry import available

    backends = available()
    builders = [name for name in options.backends if backends[name].makes_engines]
    for export in options.exports:
        form = _FORMATS[export]
        remedy = f"Use the backend {' or '.join(map(repr, form.engines_of))}, or leave this export out."
        if foreign := [name for name in builders if name not in form.engines_of]:
            cause = f"{form.loader} cannot load the engines of '{foreign[0]}'"
        elif len(builders) > 1:
            cause = f"one {form.loader} process cannot load both {' and '.join(builders)}"
        elif form.needs_engines and not builders:
            cause = f"it wraps engines, and {' and '.join(map(repr, options.backends))} builds none"
        else:
            continue
        raise InvalidOptionsError(f"exports: '{export}' would not load: {cause}. {remedy}")


def with_export_needs(options: Options) -> Options:
    """`options`, with the backend options that its exports depend on. Apply it before any build."""
    for export in options.exports:
        form = _FORMATS[export]
        for name in options.backends:
            if form.needs_lifted_scalars and name in form.engines_of:
                options = _with_backend_option(options, name, {"lift_scalars": True})
    return options


def write_export(name: Export, path: Path, manifest: Manifest, files: Mapping[str, Path]) -> None:
    """Write one export of a bundle. `manifest` and `files` are those of `write_bundle`."""
    importlib.import_module(f"seamline.export.{_FORMATS[name].module}").write(path, manifest, files)


def _with_backend_option(options: Options, backend: str, added: dict[str, JsonValue]) -> Options:
    given = options.backend_options
    if len(options.backends) > 1 or backend in given:
        own = given.get(backend)
        added = {backend: {**(own if isinstance(own, dict) else {}), **added}}
    return options.model_copy(update={"backend_options": {**given, **added}})

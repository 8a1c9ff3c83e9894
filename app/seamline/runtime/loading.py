"""From a bundle on disk to a session."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, get_args

from seamline.errors import IncompatibleBundleError, InputError, choices
from seamline.nvidia.device import find_device
from seamline.nvidia.editions import EDITIONS
from seamline.runtime.bundle import open_bundle
from seamline.runtime.compatibility import check_compatible
from seamline.runtime.program import Program, has_engine
from seamline.runtime.session import Session
from seamline.schema.manifest import Manifest

logger = logging.getLogger("seamline.runtime")

DeviceChoice = Literal["auto", "gpu", "cpu"]
Paths = Sequence[str | PathLike[str]]


def load(
    path: str | PathLike[str],
    *,
    device: DeviceChoice = "auto",
    strict: bool = False,
    custom_op_libraries: Paths = (),
    tensorrt_plugins: Paths = (),
) -> Session:
    """Load a bundle.zip, or a folder that it was unpacked into, after checking its hashes.

    `device`: 'auto' runs the engines if there is a GPU, 'gpu' insists on it, 'cpu' uses only ONNX Runtime.
    `strict`: a call outside an engine's profiles raises, rather than running that partition's ONNX.
    """
    with contextlib.ExitStack() as stack:
        manifest, program = stack.enter_context(open_program(path, custom_op_libraries, tensorrt_plugins))
        return Session(program, on_gpu=uses_gpu(manifest, device), strict=strict, resources=stack.pop_all())


@contextlib.contextmanager
def open_program(
    path: str | PathLike[str], custom_op_libraries: Paths = (), tensorrt_plugins: Paths = ()
) -> Iterator[tuple[Manifest, Program]]:
    with open_bundle(Path(path)) as (manifest, files):
        program = Program(
            inputs=manifest.inputs,
            outputs=manifest.outputs,
            partitions=manifest.partitions,
            files=files,
            tf32=manifest.provenance.options.get("tf32") is True,
            version_compatible=any(t.version_compatible for t in manifest.provenance.toolchains),
            custom_op_libraries=tuple(map(Path, custom_op_libraries)),
            tensorrt_plugins=tuple(map(Path, tensorrt_plugins)),
        )
        yield manifest, program


def uses_gpu(manifest: Manifest, choice: DeviceChoice) -> bool:
    """Whether to run on the GPU. Raises if the engines should run and cannot."""
    if choice not in get_args(DeviceChoice):
        raise InputError(f"Unknown device '{choice}'. {choices(str(choice), get_args(DeviceChoice))}")
    if choice == "cpu":
        return False
    device = find_device()
    backends = {partition.executor for partition in manifest.partitions if has_engine(partition)}
    if device is None and choice == "auto":
        if backends:
            logger.warning(
                "No GPU was found: every partition runs in ONNX Runtime on the CPU, not as an engine."
            )
        return False
    for toolchain in manifest.provenance.toolchains:
        if toolchain.backend in backends:
            check_compatible(toolchain, EDITIONS[toolchain.backend].version(), device)
    if device is None:
        raise IncompatibleBundleError("The device 'gpu' was asked for, and this machine has no GPU.")
    return True

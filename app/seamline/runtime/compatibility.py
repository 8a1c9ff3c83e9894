"""Whether engines will load here. TensorRT's own refusal names neither side."""

from __future__ import annotations

import re

from seamline.errors import IncompatibleBundleError
from seamline.nvidia.device import capability_number
from seamline.nvidia.editions import EDITIONS, OLDEST_COMPATIBLE
from seamline.schema.device import Device
from seamline.schema.manifest import Toolchain

_OTHERWISE = "compile again for this machine, or run in ONNX Runtime with the device 'cpu'"


def check_compatible(toolchain: Toolchain, installed: str | None, device: Device | None) -> None:
    """`installed` is this machine's version of the toolchain's library."""
    title, built = EDITIONS[toolchain.backend].title, toolchain.version
    if installed is None or (built and not _loads(_release(built), _release(installed), toolchain)):
        present = f"{title} {installed}" if installed else f"no {title}"
        package = f"{toolchain.backend}=={built}" if built else toolchain.backend
        raise IncompatibleBundleError(
            f"The engines were built with {title} {built or 'of an unknown version'}, and this machine has "
            f"{present}.",
            f"Install {package}, {_OTHERWISE}.",
        )
    gpus = (
        f"{oldest_compatible(toolchain)} and later"
        if toolchain.hardware_compatible
        else ", ".join(toolchain.capabilities)
    )
    if device is None or not _serves(toolchain, device.capability):
        present = f"{device.name} ({device.capability})" if device else "no GPU"
        raise IncompatibleBundleError(
            f"The engines were built for {gpus or 'a GPU'}, and this machine has {present}.",
            f"Use such a GPU, {_OTHERWISE}.",
        )


def oldest_compatible(toolchain: Toolchain) -> str:
    """The oldest GPU that hardware-compatible engines load on."""
    return toolchain.oldest_capability or OLDEST_COMPATIBLE


def _release(version: str) -> tuple[int, ...]:
    """Major, minor, patch and build. A suffix like '.post1' repackages the same library."""
    numbers = re.match(r"[\d.]*", version)
    return tuple(int(part) for part in (numbers[0] if numbers else "").split(".") if part)[:4]


def _loads(built: tuple[int, ...], installed: tuple[int, ...], toolchain: Toolchain) -> bool:
    if toolchain.version_compatible:
        return built[:1] == installed[:1] and built <= installed
    return built == installed


def _serves(toolchain: Toolchain, capability: str) -> bool:
    if toolchain.hardware_compatible:
        return capability_number(capability) >= capability_number(oldest_compatible(toolchain))
    return not toolchain.capabilities or capability in toolchain.capabilities

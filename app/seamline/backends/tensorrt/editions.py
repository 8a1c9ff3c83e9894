"""How the editions of TensorRT differ. Importing this module does not load either."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

from seamline.backends.tensorrt.options import BuilderOptions, StandardOptions
from seamline.errors import InvalidOptionsError
from seamline.runtime.device import capability_number, find_device
from seamline.schema.device import Device
from seamline.schema.manifest import Toolchain

_OLDEST_CAPABILITY = 75
OLDEST_COMPATIBLE = "sm80"


@dataclass(frozen=True)
class Edition:
    name: str
    title: str
    module: str
    options_model: type[BuilderOptions]
    # It times kernels on the GPU present: it needs one, builds for it alone, and gains from a timing cache.
    needs_gpu: bool
    # It compiles kernels while it runs, so only it knows when to capture a CUDA graph.
    captures_itself: bool
    # One engine can serve any of these at once, and by default serves the portable ones.
    listed_targets: tuple[str, ...] = ()
    portable_targets: tuple[str, ...] = ()

    def version(self) -> str | None:
        """The installed version, or None."""
        for suffix in ("_cu13_bindings", "_cu12_bindings", ""):
            with contextlib.suppress(metadata.PackageNotFoundError):
                return metadata.version(self.module + suffix)
        return None

    def check_targets(self, targets: Sequence[str]) -> None:
        for target in targets:
            if capability_number(target) < _OLDEST_CAPABILITY:
                raise InvalidOptionsError(
                    f"targets: {self.title} does not support {target}; the oldest is sm{_OLDEST_CAPABILITY}."
                )
        if self.needs_gpu or not (unlisted := [t for t in targets if t not in self.listed_targets]):
            return
        # A GPU that is not listed can still be built for on that GPU itself.
        if len(targets) > 1 or (device := find_device()) is None or device.capability != targets[0]:
            raise InvalidOptionsError(
                f"targets: {self.name} cannot build for {', '.join(unlisted)}. Choose from "
                f"{', '.join(self.listed_targets)}, or use the backend '{STANDARD.name}' on such a GPU."
            )

    def toolchain(
        self, options: BuilderOptions, targets: Sequence[str], device: Device | None, oldest: int = 0
    ) -> Toolchain:
        """Where the engines of one bundle will load.

        `device` is the GPU that builds them, if any, and `oldest` the first capability with their formats.
        Named targets have them all, since other nodes fall back.
        """
        standard = options if isinstance(options, StandardOptions) else StandardOptions()
        present = (device.capability,) if device and self.needs_gpu else ()
        portable = tuple(each for each in self.portable_targets if capability_number(each) >= oldest)
        capabilities = tuple(targets) or portable or present
        first = f"sm{max(oldest, capability_number(OLDEST_COMPATIBLE))}"
        version = self.version()
        library = f"{self.title} {version}" if version else self.title
        if standard.version_compatible:
            library += " and later releases of its major version"
        gpus = f"compute capability {', '.join(capabilities)}" if capabilities else "the GPU that builds them"
        if standard.hardware_compatible:
            gpus = f"compute capability {first} and later"
        return Toolchain(
            backend=self.name,
            version=version,
            capabilities=capabilities,
            hardware_compatible=standard.hardware_compatible,
            oldest_capability=first if standard.hardware_compatible else None,
            version_compatible=standard.version_compatible,
            lifted_scalars=options.lift_scalars,
            loads_on=f"The engines load in {library}, on {gpus}.",
        )


RTX = Edition(
    name="tensorrt-rtx",
    title="TensorRT-RTX",
    module="tensorrt_rtx",
    options_model=BuilderOptions,
    needs_gpu=False,
    captures_itself=True,
    listed_targets=("sm75", "sm80", "sm86", "sm89", "sm120", "sm121"),
    portable_targets=("sm80", "sm86", "sm89", "sm120", "sm121"),
)
STANDARD = Edition(
    name="tensorrt",
    title="TensorRT",
    module="tensorrt",
    options_model=StandardOptions,
    needs_gpu=True,
    captures_itself=False,
)
EDITIONS = {edition.name: edition for edition in (RTX, STANDARD)}

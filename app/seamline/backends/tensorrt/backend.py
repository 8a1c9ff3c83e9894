"""TensorRT as a backend. Its parser decides what it takes; no list of operators does."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from seamline.backends.protocol import Backend
from seamline.backends.tensorrt.options import BuilderOptions, StandardOptions
from seamline.backends.tensorrt.targets import check_targets, toolchain_of
from seamline.nvidia.device import FIRST_CAPABILITY
from seamline.nvidia.editions import RTX, STANDARD, Edition
from seamline.partition.selector import Refusal, Review
from seamline.schema.build import BuildRequest
from seamline.schema.device import Device
from seamline.schema.manifest import Toolchain

if TYPE_CHECKING:
    import onnx_ir as ir

    from seamline.backends.tensorrt.support import Support
    from seamline.graph.rewrite import Rule
    from seamline.partition.plan import Group, Plan


class _TensorRTBackend(Backend):
    """Its imports are late because the API lists backends, and must not load ONNX or TensorRT for that."""

    edition: ClassVar[Edition]
    makes_engines = True
    executes_engines = True
    reads_back = True
    reads_back_in_place = True
    reads_external_data = True
    takes_input_shape_values = True
    _nodes: Sequence[ir.Node] = ()
    """Those of its engines; until the plan is final, those that may be."""
    _oldest = 0
    """The first capability that has the job's precision."""

    @classmethod
    def version(cls) -> str | None:
        return cls.edition.version()

    @classmethod
    def check_targets(cls, targets: Sequence[str]) -> None:
        check_targets(cls.edition, targets)

    @classmethod
    def warm(cls) -> None:
        from seamline.backends.tensorrt.network import warm

        warm(cls.name)
        importlib.import_module("seamline.backends.tensorrt.readback")

    def rewrites(self) -> Sequence[Rule]:
        from seamline.backends.tensorrt.rewrites import RULES

        return RULES

    def before_partitioning(self) -> None:
        self._support.check_nodes(self.context)
        self._oldest = FIRST_CAPABILITY.get(self.context.options.precision, 0)
        self._nodes = [node for node in self.context.analysis.model.graph if not self.select(node)]

    def select(self, node: ir.Node) -> Refusal | None:
        return self._support.refusals.get(node)

    def review(self, group: Group) -> Review:
        return self._support.review(group, self.context)

    def after_partitioning(self, plan: Plan) -> None:
        groups = [group for group in plan.groups if group.executor == self.name]
        self._nodes = [node for group in groups for node in group.nodes]
        for group in groups:
            self.context.warn(self._support.warnings(group, self.context))

    def compile(self, request: BuildRequest) -> Sequence[str]:
        from seamline.backends.tensorrt.compile import compile_engine

        return compile_engine(request, self.config.tensorrt_plugins)

    def read_back(self, onnx: Path, destination: Path) -> Sequence[str]:
        from seamline.backends.tensorrt.network import parse_to_build
        from seamline.backends.tensorrt.readback import read_back

        lifts = self.options.lift_scalars
        unread = read_back(parse_to_build(self.name, onnx, self.config.tensorrt_plugins, lifts), destination)
        if lifts and not unread:
            from seamline.backends.tensorrt.scalars import restore_scalars

            restore_scalars(destination, onnx)
        return unread

    def toolchain(self, targets: Sequence[str], device: Device | None) -> Toolchain:
        from seamline.backends.tensorrt.formats import oldest_capability

        oldest = max(self._oldest, oldest_capability(self._nodes))
        return toolchain_of(self.edition, self.options, targets, device, oldest)

    @functools.cached_property
    def _support(self) -> Support:
        from seamline.backends.tensorrt.support import Support

        return Support(self.name, self.config)


class TensorRTRtx(_TensorRTBackend):
    edition = RTX
    name = RTX.name
    summary = "TensorRT-RTX. Builds on any worker, for RTX GPUs."
    options_model = BuilderOptions


class TensorRT(_TensorRTBackend):
    edition = STANDARD
    name = STANDARD.name
    summary = "TensorRT 10 or 11. Builds on a worker with the target's GPU."
    options_model = StandardOptions
    needs_gpu = True

"""What a backend is. Subclass `Backend`, and override what differs from its defaults."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from pydantic import BaseModel

from seamline.errors import BuildError
from seamline.isolation import Child
from seamline.partition.selector import Refusal, Review
from seamline.schema.base import Strict
from seamline.schema.build import BuildRequest
from seamline.schema.config import PipelineConfig
from seamline.schema.device import Device
from seamline.schema.manifest import Toolchain
from seamline.schema.options import Options

if TYPE_CHECKING:
    import onnx_ir as ir

    from seamline.graph.analysis import Analysis
    from seamline.graph.rewrite import Rule
    from seamline.graph.save import Scratch
    from seamline.graph.shapes.symbols import Dim
    from seamline.partition.plan import Group, Plan


class NoOptions(Strict):
    """This backend has no options."""


class Extents(Protocol):
    """The sizes within one profile."""

    def extent(self, dim: Dim) -> tuple[int, int, int] | None:
        """The min, opt and max of a size in `analysis.dims`; None where nothing bounds it."""


@dataclass(frozen=True)
class Context:
    """What a backend may use while a graph is partitioned. It must not change the graph."""

    analysis: Analysis
    options: Options
    scratch: Scratch
    child: Child
    """A process for native code that might crash."""
    extents: Sequence[Extents]
    """One for each profile."""
    warn: Callable[[Sequence[str]], None]
    """Puts warnings into the report's notes."""


class Backend:
    """One instance serves one job."""

    name: ClassVar[str]
    summary: ClassVar[str] = ""
    options_model: ClassVar[type[BaseModel]] = NoOptions
    makes_engines: ClassVar[bool] = False
    """Whether `compile` is called. Without it, a partition is its ONNX file."""
    needs_gpu: ClassVar[bool] = False
    executes_engines: ClassVar[bool] = False
    """Whether Seamline's runtime executes its engines, so that a GPU can check and time them."""
    reads_back: ClassVar[bool] = False
    """Whether `read_back` is called."""
    reads_back_in_place: ClassVar[bool] = False
    """Whether `read_back` writes beside its source, to share its external data. Else it has a new folder."""
    reads_external_data: ClassVar[bool] = False
    """Whether `compile` takes its weights from `request.weights` below 2 GB too, which saves a copy."""
    takes_input_shape_values: ClassVar[bool] = False
    """Whether it takes shapes that the contents of the model's own integer inputs set, given their range."""

    context: Context
    """Set before `before_partitioning`, and again whenever the graph has been rewritten."""

    def __init__(self, options: Any, config: PipelineConfig) -> None:
        self.options = options
        self.config = config

    @classmethod
    def version(cls) -> str | None:
        """Of the library behind the backend; None when that is not installed. It is part of cache keys."""
        return "1"

    @classmethod
    def check_targets(cls, targets: Sequence[str]) -> None:
        """Raise `InvalidOptionsError` for a compute capability that it cannot build for."""

    @classmethod
    def warm(cls) -> None:
        """Load what `compile` needs. Runs in the builder's process, ahead of the job."""

    def rewrites(self) -> Sequence[Rule]:
        return ()

    def before_partitioning(self) -> None:
        """Look at `self.context.analysis` as a whole, before any node is judged."""

    def select(self, node: ir.Node) -> Refusal | None:
        """None takes the node. Its inputs and outputs carry dtypes and shapes, where they are known."""
        return None

    def join(self, producer: ir.Node, consumer: ir.Node) -> bool:
        """False keeps two taken nodes, of which one feeds the other, in separate partitions."""
        return True

    def review(self, group: Group) -> Review:
        return Review()

    def after_partitioning(self, plan: Plan) -> None:
        """See the final plan."""

    def compile(self, request: BuildRequest) -> Sequence[str] | None:
        """Write `request.engine`, or raise `BuildError`. Runs in a child process, on a new instance.

        It may return warnings, which become notes in the report.
        """
        raise BuildError(f"The backend '{self.name}' makes no engines.")

    def read_back(self, onnx: Path, destination: Path) -> Sequence[str]:
        """Write what `compile` would make of `onnx` as an ONNX model with the same inputs and outputs.

        Verification runs that model. Return a description of each layer that cannot be written so, or
        raise `BuildError`. Runs like `compile`; both files may have external data beside them.
        """
        raise BuildError(f"The backend '{self.name}' cannot read its networks back.")

    def toolchain(self, targets: Sequence[str], device: Device | None) -> Toolchain:
        if self.makes_engines:
            loads_on = f"The engines load in the runtime of '{self.name}'."
        else:
            loads_on = "There are no engines: its partitions are ONNX files, for any ONNX Runtime."
        return Toolchain(backend=self.name, version=self.version(), loads_on=loads_on)

"""Running models in ONNX Runtime on the CPU, with the same noise on every run."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import onnxruntime

from seamline.collector import collector_paused
from seamline.errors import BackendUnavailableError, ExecutionError
from seamline.graph.draft import Draft
from seamline.graph.names import Names
from seamline.graph.save import Scratch
from seamline.isolation.cores import usable_cores
from seamline.isolation.memory import release_freed
from seamline.pipeline.cpu.attention import split_heads
from seamline.pipeline.cpu.feed_forward import split_rows
from seamline.pipeline.cpu.noise import pin_noise, random_nodes
from seamline.pipeline.cpu.parallelism import Parallelism
from seamline.runtime.host import HostSession
from seamline.schema.config import PipelineConfig

Tensors: TypeAlias = Mapping[str, Any]
RunModel: TypeAlias = Callable[[Tensors], dict[str, Any]]

SHAPE_OF = "seamline.shape_of:"

_QUANTISED = re.compile("QLinear|uantize|Integer")
_NO_MEMORY = re.compile("Failed to allocate|bad.alloc|SafeIntOnOverflow|size overflow", re.IGNORECASE)


class AllocationError(ExecutionError):
    pass


class CpuSession:
    """Several threads may run it at once."""

    def __init__(
        self,
        path: Path,
        libraries: Sequence[Path],
        *,
        optimised: bool,
        is_seeded: bool,
        prepacks: bool,
        reorders: bool,
        parallelism: Parallelism | None = None,
        otherwise: Callable[[], CpuSession] | None = None,
    ) -> None:
        """`reorders` lets the optimiser change layouts. `otherwise` runs the inputs on which this fails."""
        self._path, self._libraries, self._is_seeded = path, libraries, is_seeded
        self._optimised, self._prepacks, self._reorders = optimised, prepacks, reorders
        self._parallelism, self._otherwise = parallelism, otherwise
        self._runs = itertools.count()
        try:
            self._session = self._open()
        except ExecutionError:
            # Some operators have kernels only once fused, and some optimisations fail on valid models.
            self._optimised = not optimised
            self._session = self._open()

    def run(self, tensors: Tensors) -> dict[str, Any]:
        """Raises `AllocationError` where a tensor does not fit in memory, and `ExecutionError` otherwise."""
        try:
            return self._run(tensors)
        except ExecutionError as error:
            if self._otherwise:
                return self._otherwise().run(tensors)
            if _NO_MEMORY.search(error.detail):
                raise AllocationError(error.detail) from None
            raise

    def _run(self, tensors: Tensors) -> dict[str, Any]:
        session = self._open() if self._is_seeded and next(self._runs) else self._session
        if self._parallelism is None or not self._parallelism.is_frugal:
            return session.run(tensors)
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        # A result would keep alive the whole block of the arena that it lies in.
        results = session.run(tensors, options)
        results = {name: r.copy() if isinstance(r, np.ndarray) else r for name, r in results.items()}
        release_freed()
        return results

    def _open(self) -> HostSession:
        options = onnxruntime.SessionOptions()
        # Left to choose, ONNX Runtime pins each thread to a core, which a build or another run may be on.
        options.intra_op_num_threads = (self._parallelism and self._parallelism.threads) or usable_cores()
        # Sessions here run a few times each, on shapes that differ: planning for reuse only costs.
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_prepacking", str(int(not self._prepacks)))
        # Builds run beside these sessions, and need the cores that spinning threads would burn.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self._parallelism:
            _register_arena()
            options.add_session_config_entry("session.use_env_allocators", "1")
        if not self._optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            # This order runs Shape nodes at once, so that they keep no tensor alive.
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        elif not self._reorders:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        return HostSession(self._path, self._libraries, options=options)


@functools.cache
def _register_arena() -> None:
    """One for the reference and the partitions, so that each reuses the memory that the other has touched."""
    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", arena, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


class CpuSessions:
    def __init__(self, scratch: Scratch, config: PipelineConfig, opset: int) -> None:
        self._opset = opset
        self._scratch = scratch
        self._libraries = config.custom_op_libraries
        self._numbers = itertools.count()
        for library in self._libraries:
            try:
                onnxruntime.SessionOptions().register_custom_ops_library(str(library))
            except Exception as error:
                # Else every model would seem one that ONNX Runtime cannot load, and go unverified.
                raise BackendUnavailableError(
                    f"SEAMLINE_CUSTOM_OP_LIBRARIES names '{library}', which does not load: {error}"
                ) from None

    def open(
        self,
        model: ir.Model,
        *,
        optimised: bool = False,
        also: Sequence[str] = (),
        shapes_of: Sequence[str] = (),
        parallelism: Parallelism | None = None,
    ) -> CpuSession:
        """`also` names further outputs. The shapes of `shapes_of` come out under `SHAPE_OF` + name.

        With `parallelism`, it uses the threads and the memory that this allows.
        Raises `ExecutionError` if ONNX Runtime cannot load the model.
        """
        seeded, outputs = False, {value.name for value in model.graph.outputs}
        if not outputs.issuperset(also) or shapes_of or any(random_nodes(model)):
            with collector_paused():
                model = model.clone()
            seeded = pin_noise(model, self._opset)
            _add_outputs(model.graph, also, shapes_of)

        def write(model: ir.Model) -> Path:
            return self._scratch.write(model, f"run-{next(self._numbers)}")

        return self._session(model, write(model), write, optimised, seeded, parallelism)

    def open_file(
        self, path: Path, *, optimised: bool = False, parallelism: Parallelism | None = None
    ) -> CpuSession:
        """`open` for a model that is on disk already.

        Its weights stay where they are: copying them into another layout costs more than a few runs gain.
        """

        def write(model: ir.Model) -> Path:
            ir.save(model, beside := path.with_stem(f"run-{next(self._numbers)}"))
            return beside

        with collector_paused():
            model, seeded = ir.load(path), False
        if any(random_nodes(model)):
            seeded, path = pin_noise(model, self._opset), write(model)
        return self._session(model, path, write, optimised, seeded, parallelism, reorders=False)

    def _session(
        self,
        model: ir.Model,
        path: Path,
        write: Callable[[ir.Model], Path],
        optimised: bool,
        seeded: bool,
        parallelism: Parallelism | None,
        *,
        reorders: bool = True,
    ) -> CpuSession:
        # Prepacking copies the weights, and changes the arithmetic only in quantised and fused kernels.
        nodes = itertools.chain(model.graph.all_nodes(), *(f.all_nodes() for f in model.functions.values()))
        session = functools.partial(
            CpuSession,
            libraries=self._libraries,
            optimised=optimised,
            is_seeded=seeded,
            prepacks=any(node.domain or _QUANTISED.search(node.op_type) for node in nodes),
            reorders=reorders,
            parallelism=parallelism,
        )
        if parallelism and parallelism.splits_heads and split_heads(split := model.clone()):
            split_rows(split)
            with contextlib.suppress(ExecutionError):
                return session(write(split), otherwise=functools.cache(lambda: session(path)))
        return session(path)


def _add_outputs(graph: ir.Graph, tensors: Sequence[str], shapes_of: Sequence[str]) -> None:
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    graph.outputs.extend(
        [values[name] for name in dict.fromkeys(tensors) if not values[name].is_graph_output()]
    )
    draft = Draft(graph.opset_imports.setdefault("", 13))
    shapes = {name: draft.op("Shape", values[name]) for name in dict.fromkeys(shapes_of)}
    graph.extend(draft.take(graph, Names.of(graph), "probe"))
    for name, shape in shapes.items():
        shape.name = SHAPE_OF + name
        graph.outputs.append(shape)

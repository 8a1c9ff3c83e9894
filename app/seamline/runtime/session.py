"""Running a program's partitions in order."""

from __future__ import annotations

import contextlib
import copy
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from seamline.errors import InputError, OutOfProfileError
from seamline.nvidia.cuda import Gpu
from seamline.runtime.engine import Engine
from seamline.runtime.feeds import conform
from seamline.runtime.onnx_part import OnnxPart
from seamline.runtime.profiles import ProfileChooser
from seamline.runtime.program import Program, has_engine, last_uses, plan_buffers
from seamline.runtime.tensors import Buffers, Tensors
from seamline.schema.manifest import Partition


class OutOfProfileWarning(RuntimeWarning):
    """A call lay outside an engine's profiles, so ONNX Runtime ran that partition."""


class _Step:
    def __init__(self, partition: Partition, dead: list[str]) -> None:
        self.partition = partition
        self.dead = dead
        self.chooser = ProfileChooser(partition) if has_engine(partition) else None
        self.engine: Engine | None = None
        self.onnx: OnnxPart | None = None


class Session:
    """A loaded model, from `load`. Threads may share it; their calls take turns."""

    def __init__(
        self,
        program: Program,
        *,
        on_gpu: bool,
        engines: bool = True,
        strict: bool = False,
        resources: contextlib.ExitStack | None = None,
    ) -> None:
        """`resources` are closed with the session."""
        self.inputs, self.outputs = program.inputs, program.outputs
        self._program, self._strict = program, strict
        self._misses: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._buffers: Buffers | None = None
        deaths = last_uses(program.partitions, program.outputs)
        self._steps = [_Step(*step) for step in zip(program.partitions, deaths, strict=True)]

        stack = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, stack.close)
        if resources is not None:
            stack.enter_context(resources)
        try:
            self._load(stack, on_gpu, engines)
        except BaseException:
            self.close()
            raise

    def _load(self, stack: contextlib.ExitStack, on_gpu: bool, engines: bool) -> None:
        program = self._program
        if on_gpu:
            gpu = Gpu()
            self._buffers = Buffers(gpu, plan_buffers(program.partitions, program.outputs))
            stack.callback(gpu.close)
            stack.callback(self._buffers.close)
        for step in self._steps:
            partition = step.partition
            if self._buffers and engines and has_engine(partition):
                step.engine = Engine(program, partition, self._buffers)
                stack.callback(step.engine.close)
            else:
                step.onnx = OnnxPart(program, partition, on_gpu)
        if self._buffers:
            # Any thread may be the one that closes.
            stack.callback(self._buffers.gpu.activate)
        self._executors = {
            s.partition.id: s.onnx.provider if s.onnx else s.partition.executor for s in self._steps
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the GPU's memory and the unpacked files. Dropping the session does the same."""
        with self._lock:
            self._steps = []
            self._finalizer()

    @property
    def executors(self) -> dict[str, str]:
        """By partition: the backend whose engine runs it, or ONNX Runtime's provider."""
        return dict(self._executors)

    @property
    def out_of_profile(self) -> dict[str, int]:
        """By partition: how many calls lay outside its engine's profiles."""
        return dict(self._misses)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The model's outputs by name. They share no memory with `feeds` or with later calls."""
        given = conform(self.inputs, feeds)
        tensors = Tensors(given, self._buffers)
        with self._lock:
            if not self._finalizer.alive:
                raise InputError("This session is closed. Load the bundle again.")
            if self._buffers:
                self._buffers.gpu.activate()
            try:
                for step in self._steps:
                    self._run_step(step, tensors)
                    tensors.drop(step.dead)
                return {
                    name: copy.deepcopy(given[name]) if name in given else tensors.on_host(name)
                    for name in (tensor.name for tensor in self.outputs)
                }
            finally:
                if self._buffers:
                    self._buffers.gpu.wait()

    def _run_step(self, step: _Step, tensors: Tensors) -> None:
        profile = step.chooser.choose(tensors) if step.chooser else 0
        if isinstance(profile, str):
            self._note_miss(step.partition.id, profile)
        elif step.engine:
            step.engine.run(tensors, profile)
            return
        step.onnx = step.onnx or OnnxPart(self._program, step.partition, self._buffers is not None)
        step.onnx.run(tensors)

    def _note_miss(self, partition: str, cause: str) -> None:
        message = f"This call is outside the profile of {partition}: {cause}."
        remedy = "Compile with wider ranges to keep it in the engine."
        if self._strict:
            raise OutOfProfileError(f"{message} {remedy}")
        self._misses[partition] += 1
        if self._misses[partition] == 1:
            warning = f"{message} ONNX Runtime runs that partition instead. {remedy}"
            warnings.warn(warning, OutOfProfileWarning, stacklevel=4)

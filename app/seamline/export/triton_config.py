"""A Triton model repository's configs, as a pure function of a manifest."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from seamline.errors import InvalidOptionsError
from seamline.runtime.program import has_engine
from seamline.schema.manifest import Manifest, Partition
from seamline.schema.tensor import Tensor

ENSEMBLE = "model"

_TYPES = {"bool": "BOOL", "string": "STRING", "bfloat16": "BF16"}
_TYPES |= {f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)}
_TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)}


@dataclass(frozen=True)
class Step:
    """One model of the ensemble."""

    name: str
    # None for the step that copies inputs to outputs.
    partition: Partition | None
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    runs_engine: bool = False
    # Triton starts a step when its inputs arrive. One without inputs is given this one, and ignores it.
    trigger: Tensor | None = None


@dataclass(frozen=True)
class Repository:
    steps: tuple[Step, ...]
    # The text of each config.pbtxt, by model.
    configs: Mapping[str, str]


def undescribable(tensor: Tensor) -> str | None:
    """Why a config cannot describe `tensor`, if it cannot."""
    if tensor.dtype not in _TYPES:
        return f"Triton has no type for '{tensor.name}', which is {tensor.dtype}"
    if tensor.shape is None:
        return f"Triton needs the rank of '{tensor.name}', which is unknown"
    return None


def plan_repository(manifest: Manifest) -> Repository:
    # Steps of different exports can then share a repository.
    identity = json.dumps([manifest.provenance.source_sha256, manifest.provenance.options], sort_keys=True)
    suffix = hashlib.sha256(identity.encode()).hexdigest()[:8]
    wanted = {tensor.name: tensor for tensor in manifest.outputs}
    passed = tuple(tensor for tensor in manifest.inputs if tensor.name in wanted)
    steps = _steps(manifest, suffix)
    if passed:
        # An ensemble's tensor is an input or is produced, never both.
        taken = {t.name for step in steps for t in step.outputs} | {t.name for t in manifest.inputs}
        copies = tuple(_renamed(tensor, taken) for tensor in passed)
        steps.append(Step(f"copy_{suffix}", None, passed, copies))
        wanted |= {tensor.name: copy for tensor, copy in zip(passed, copies, strict=True)}

    consumed = {tensor.name: tensor for step in steps for tensor in step.inputs}
    produced = {tensor.name: tensor for step in steps for tensor in step.outputs}
    # Triton refuses an ensemble with an input that no step takes.
    inputs = [t if t.shape is not None else consumed[t.name] for t in manifest.inputs if t.name in consumed]
    outputs = [produced[tensor.name] for tensor in wanted.values()]
    lifted = {toolchain.backend for toolchain in manifest.provenance.toolchains if toolchain.lifted_scalars}
    configs = {step.name: "\n".join(_step_config(step, lifted)) + "\n" for step in steps}
    configs[ENSEMBLE] = "\n".join(_ensemble_config(steps, inputs, outputs)) + "\n"
    return Repository(tuple(steps), configs)


def _steps(manifest: Manifest, suffix: str) -> list[Step]:
    """Walks backwards, because Triton also refuses a tensor that is produced and never used."""
    used = {tensor.name for tensor in manifest.outputs}
    steps = []
    for index, partition in reversed(list(enumerate(manifest.partitions))):
        outputs = tuple(tensor for tensor in partition.outputs if tensor.name in used)
        if not outputs:
            continue
        trigger = None if partition.inputs else _trigger(manifest)
        inputs = (trigger,) if trigger else partition.inputs
        runs_engine = has_engine(partition) and trigger is None
        if runs_engine:
            # TensorRT needs an address for every output, used or not.
            outputs = partition.outputs
        steps.append(Step(f"p{index}_{suffix}", partition, inputs, outputs, runs_engine, trigger))
        used.update(tensor.name for tensor in inputs)
    return steps[::-1]


def _trigger(manifest: Manifest) -> Tensor:
    taken = {tensor.name for partition in manifest.partitions for tensor in partition.inputs}
    candidates = [tensor for tensor in manifest.inputs if not undescribable(tensor)]
    if not candidates:
        raise _refusal("an ensemble needs an input that Triton can describe")
    return max(candidates, key=lambda tensor: tensor.name in taken)


def _renamed(tensor: Tensor, taken: set[str]) -> Tensor:
    name = tensor.name
    while name in taken:
        name += "_out"
    taken.add(name)
    return tensor.model_copy(update={"name": name})


def _step_config(step: Step, lifted: set[str]) -> Iterator[str]:
    yield from _heading(step.name, "tensorrt_plan" if step.runs_engine else "onnxruntime_onnx")
    engine = step.partition if step.runs_engine else None
    if engine:
        for tensor in (*engine.inputs, *engine.outputs):
            if tensor.shape == () and engine.executor not in lifted:
                raise _refusal(f"the engine of {engine.id} was built with '{tensor.name}' at rank 0")
    shape_tensors = {tensor.name for tensor in engine.inputs if tensor.is_shape_tensor} if engine else set()
    yield from (_port("input", tensor, tensor.name in shape_tensors) for tensor in step.inputs)
    yield from (_port("output", tensor) for tensor in step.outputs)
    if engine and (count := max(len(tensor.all_profiles) for tensor in engine.inputs)) > 1:
        # Triton otherwise knows only the first.
        profiles = ", ".join(_quoted(str(index)) for index in range(count))
        yield f"instance_group {{ kind: KIND_GPU profile: [{profiles}] }}"


def _ensemble_config(
    steps: Sequence[Step], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Iterator[str]:
    yield from _heading(ENSEMBLE, "ensemble")
    yield from (_port("input", tensor) for tensor in inputs)
    yield from (_port("output", tensor) for tensor in outputs)
    used = {tensor.name for step in steps for tensor in step.inputs} | {tensor.name for tensor in outputs}
    yield "ensemble_scheduling {"
    for step in steps:
        yield from ("  step {", f"    model_name: {_quoted(step.name)}", "    model_version: -1")
        for field, tensors in (("input_map", step.inputs), ("output_map", step.outputs)):
            for name in (_quoted(tensor.name) for tensor in tensors if tensor.name in used):
                yield f"    {field} {{ key: {name} value: {name} }}"
        yield "  }"
    yield "}"


def _heading(name: str, platform: str) -> tuple[str, ...]:
    # Without batching, dims are whole shapes: no axis of an arbitrary model is known to be a batch.
    return f"name: {_quoted(name)}", f"platform: {_quoted(platform)}", "max_batch_size: 0"


def _port(field: str, tensor: Tensor, is_shape_tensor: bool = False) -> str:
    if cause := undescribable(tensor):
        raise _refusal(cause)
    # Dims can be neither empty nor zero.
    dims = [extent if isinstance(extent, int) and extent > 0 else -1 for extent in tensor.shape or (1,)]
    mark = " is_shape_tensor: true" if is_shape_tensor else ""
    kind = _TYPES[tensor.dtype]
    return f"{field} {{ name: {_quoted(tensor.name)} data_type: TYPE_{kind} dims: {dims}{mark} }}"


def _quoted(text: str) -> str:
    """A string in protobuf's text format, in which only plain ASCII stands for itself."""
    plain = range(0x20, 0x7F)
    return (
        '"' + "".join(chr(b) if b in plain and b not in b'"\\' else f"\\{b:03o}" for b in text.encode()) + '"'
    )


def _refusal(cause: str) -> InvalidOptionsError:
    return InvalidOptionsError(f"exports: 'triton' would not load: {cause}. Leave this export out.")

"""`triton.zip`: a model repository with one model per partition, and an ensemble that joins them."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
import onnxruntime

from seamline.export.archive import write_archive
from seamline.export.batching.size import max_batch_size
from seamline.export.parts import data_files, value_of
from seamline.export.triton_config import ENSEMBLE, configs_of, options_of
from seamline.export.triton_steps import Step, plan_ensemble
from seamline.graph.save import save
from seamline.runtime.host import CPU, FAULTY_OPTIMISERS
from seamline.runtime.program import has_engine
from seamline.schema.manifest import Manifest, Partition

_COPY_OPSET, _COPY_IR_VERSION = 13, 7
_FATAL_ONLY = 4


def write(path: Path, manifest: Manifest, files: Mapping[str, Path]) -> None:
    partitions = tuple(_as_onnxruntime_sees(partition, files) for partition in manifest.partitions)
    ensemble = plan_ensemble(manifest.model_copy(update={"partitions": partitions}))
    size = max_batch_size(ensemble, files) if options_of(manifest).dynamic_batching else 0
    members: dict[str, Path | bytes] = {
        f"{name}/config.pbtxt": text.encode() for name, text in configs_of(manifest, ensemble, size).items()
    }
    # An ensemble needs a version folder, and object stores keep no empty ones.
    members[f"{ENSEMBLE}/1/.keep"] = b""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        for step in ensemble.steps:
            found = _model_files(step, files, Path(scratch) / step.name)
            members |= {f"{step.name}/1/{name}": file for name, file in found.items()}
        write_archive(path, sorted(members.items()))


def _as_onnxruntime_sees(partition: Partition, files: Mapping[str, Path]) -> Partition:
    """Triton wants an ONNX model's outputs exactly as ONNX Runtime infers them, which may be more precise."""
    if has_engine(partition) and partition.inputs:
        return partition
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    try:
        session = onnxruntime.InferenceSession(
            files[partition.onnx or ""], options, [CPU], disabled_optimizers=FAULTY_OPTIMISERS
        )
    except Exception:
        # It has custom operators, for which ONNX Runtime can only believe the file.
        return partition
    seen = {value.name: tuple(value.shape) for value in session.get_outputs() if value.shape}
    outputs = tuple(t.model_copy(update={"shape": seen.get(t.name, t.shape)}) for t in partition.outputs)
    return partition.model_copy(update={"outputs": outputs})


def _model_files(step: Step, files: Mapping[str, Path], scratch: Path) -> dict[str, Path]:
    partition = step.partition
    if partition is None:
        return _saved(_copier(step), scratch)
    if step.runs_engine:
        return {"model.plan": files[partition.engine or ""]}
    if step.trigger is None:
        return {"model.onnx": files[partition.onnx or ""], **data_files(partition.onnx, files)}
    model = ir.load(files[partition.onnx or ""])
    model.graph.inputs.append(value_of(step.trigger))
    return _saved(model, scratch)


def _copier(step: Step) -> ir.Model:
    inputs, outputs = [value_of(t) for t in step.inputs], [value_of(t) for t in step.outputs]
    nodes = [ir.node("Identity", [a], outputs=[b]) for a, b in zip(inputs, outputs, strict=True)]
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": _COPY_OPSET}, name=step.name)
    return ir.Model(graph, ir_version=_COPY_IR_VERSION, producer_name="seamline")


def _saved(model: ir.Model, folder: Path) -> dict[str, Path]:
    folder.mkdir()
    save(model, folder / "model.onnx")
    return {file.name: file for file in folder.iterdir()}

"""The package stage: bundles, exports and partitioned.onnx."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx_ir as ir

from seamline.errors import ExecutionError
from seamline.export.bundle import write_bundle
from seamline.export.partitioned import Piece, assemble
from seamline.export.registry import write_export
from seamline.graph.edges import bodies
from seamline.graph.save import save
from seamline.graph.types import describe_tensor
from seamline.pipeline.forge import Forge
from seamline.pipeline.job import Job
from seamline.pipeline.parts import Part
from seamline.pipeline.provenance import toolchains, versions
from seamline.pipeline.reference import Reference
from seamline.schema.manifest import REMAINDER, Manifest, Partition, Provenance
from seamline.schema.report import Verification


def package(
    job: Job,
    parts: Sequence[Part],
    partitions: Sequence[Partition],
    verification: Verification,
    forge: Forge,
    reference: Reference,
) -> tuple[Partition, ...]:
    """Write the artifacts, and return the partitions as the first bundle has them."""
    job.journal.enter("package", "Writing the artifacts")
    with ThreadPoolExecutor(1) as beside:
        whole = beside.submit(_write_partitioned, job, parts, reference)
        packed = _write_bundles(job, parts, partitions, verification, forge)
        whole.result()
    return packed


def _write_bundles(
    job: Job, parts: Sequence[Part], partitions: Sequence[Partition], verification: Verification, forge: Forge
) -> tuple[Partition, ...]:
    output = job.task.output
    several = len(forge.targets) > 1 and any(part.needs_engine for part in parts)
    manifests = []
    for target in forge.targets if several else forge.targets[:1]:
        manifest, files = lay_out(job, parts, partitions, verification, forge, target)
        suffix = f"-{target}" if several else ""
        manifests.append(manifest := write_bundle(output / f"bundle{suffix}.zip", manifest, files))
        for export in job.options.exports:
            write_export(export, output / f"{export}{suffix}.zip", manifest, files)
    for stem in ("bundle", *job.options.exports) if several else ():
        _duplicate(output / f"{stem}-{forge.targets[0]}.zip", output / f"{stem}.zip")
    return manifests[0].partitions


def lay_out(
    job: Job,
    parts: Sequence[Part],
    partitions: Sequence[Partition],
    verification: Verification,
    forge: Forge,
    target: str | None,
) -> tuple[Manifest, dict[str, Path]]:
    """The manifest of one target's bundle, and its files by their paths in it."""
    files: dict[str, Path] = {}

    def add(name: str, saved: tuple[Path, Path | None]) -> str:
        files[name], weights = saved
        if weights is not None:
            files[f"parts/{weights.name}"] = weights
        return name

    placed = []
    for part, partition in zip(parts, partitions, strict=True):
        update: dict[str, object] = {"onnx": add(f"parts/{part.id}.onnx", forge.save(part.runnable))}
        if part.given is not part.runnable:
            update["built_from"] = add(
                f"parts/{part.id}.{job.options.precision}.onnx", forge.save(part.given)
            )
        if part.needs_engine:
            engine = part.engines[target]
            update |= {
                "engine": add(f"engines/{part.id}.engine", (engine, None)),
                "engine_bytes": engine.stat().st_size,
            }
        placed.append(partition.model_copy(update=update))
    provenance = Provenance(
        source_sha256=job.source_sha256,
        options=job.options.model_dump(mode="json"),
        versions=versions(job),
        toolchains=toolchains(job, (target,) if target else ()),
        target=target if len(forge.targets) > 1 else None,
        verification=verification.outcome,
        engines_executed=verification.engines_executed,
    )
    outputs = tuple(map(describe_tensor, job.source.graph.outputs))
    return Manifest(
        inputs=job.space.tensors, outputs=outputs, partitions=tuple(placed), provenance=provenance
    ), files


def _write_partitioned(job: Job, parts: Sequence[Part], reference: Reference) -> None:
    pieces = [Piece(part.id, part.group.executor, part.runnable) for part in parts]
    model = assemble(job.source, pieces)
    nested = any(bodies(node) for part in parts for node in part.group.nodes)
    if (nested or len(parts) > 1) and reference.runs and (fault := _fault_of(model, job, reference)):
        job.journal.note(
            f"partitioned.onnx has no local functions, since ONNX Runtime fails on them. {fault}"
        )
        model = assemble(job.source, [Piece(piece.id, REMAINDER, piece.model) for piece in pieces])
    save(model, job.task.output / "partitioned.onnx")


def _fault_of(model: ir.Model, job: Job, reference: Reference) -> str | None:
    """The parts are verified; this is whether they still run once they are put together."""
    smallest = min(reference.runs, key=lambda run: sum(map(math.prod, run.case.shapes.values())))
    try:
        job.sessions.open(model).run(smallest.feeds)
    except ExecutionError as error:
        return error.detail[:300]
    return None


def _duplicate(source: Path, copy: Path) -> None:
    try:
        os.link(source, copy)
    except OSError:
        shutil.copyfile(source, copy)

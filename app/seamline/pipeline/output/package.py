"""The package stage: bundles, exports and partitioned.onnx.

Most of their bytes are known before the engines are, so they are drafted beside the build.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from seamline.errors import ExecutionError, JobCancelledError
from seamline.export.archive import Archive, Content, sha256_of
from seamline.export.bundle import BundleWriter, write_bundle
from seamline.export.partitioned import Piece, assemble
from seamline.export.registry import write_export
from seamline.graph.edges import bodies
from seamline.graph.opset import converted_to
from seamline.graph.save import save, self_contained
from seamline.graph.types import describe_tensor
from seamline.pipeline.build.engines import EngineBuilder
from seamline.pipeline.candidate import Candidate
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import PlannedPartition
from seamline.pipeline.provenance import toolchains, versions
from seamline.pipeline.reference.runs import Reference
from seamline.schema.artifacts import PARTITIONED
from seamline.schema.manifest import REMAINDER, Manifest, Partition, Provenance
from seamline.schema.report import Verification


@dataclass(frozen=True)
class _Whole:
    """partitioned.onnx, in a draft's folder."""

    hashes: Mapping[Path, str]
    notes: Sequence[str]


@dataclass
class _Draft:
    graphs: Mapping[str, ir.Model]
    folder: Path
    archive: Archive
    bundle: BundleWriter
    sha256: Callable[[], str]
    unwanted: threading.Event
    whole: Future[_Whole]
    steps: list[Future[None]]
    engines: Mapping[str, Path] | None = None


class Packager:
    """Nothing reaches the output folder before `finish`, which a failed verification never calls."""

    def __init__(self, job: Job, builder: EngineBuilder, reference: Future[Reference]) -> None:
        self._job = job
        self._builder = builder
        self.reference = reference
        self._bundler, self._assembler = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._numbers = itertools.count()
        self._draft: _Draft | None = None

    def close(self) -> None:
        self._discard()
        self._assembler.shutdown()
        self._bundler.shutdown()

    def draft(self, candidate: Candidate) -> None:
        """Write what there is of it, in the hope that it is the final one. Not where engines are timed."""
        if self._job.works_ahead:
            self._drafted(candidate.partitions)

    def finish(
        self, candidate: Candidate, entries: Sequence[Partition], verification: Verification
    ) -> tuple[Partition, ...]:
        """Write the artifacts, and return the partitions as the first bundle has them."""
        job, output, targets = self._job, self._job.task.output, self._builder.targets
        job.log.enter("package", "Writing the artifacts")
        draft = self._drafted(partitions := candidate.partitions)
        several = len(targets) > 1 and any(partition.needs_engine for partition in partitions)
        manifests: list[Manifest] = []
        for target in targets if several else targets[:1]:
            suffix = f"-{target}" if several else ""
            path, engines = output / f"bundle{suffix}.zip", _engines(partitions, target)
            manifest = _manifest(job, candidate, entries, verification, target)
            if manifests:
                manifest = write_bundle(path, manifest, {**self._contents(draft.graphs), **engines})
            else:
                manifest = self._complete(draft, manifest, path)
            manifests.append(manifest)
            for export in job.options.exports:
                files = {**self._files(draft.graphs), **engines}
                write_export(export, output / f"{export}{suffix}.zip", manifest, files)
        for stem in ("bundle", *job.options.exports) if several else ():
            _duplicate(output / f"{stem}-{targets[0]}.zip", output / f"{stem}.zip")
        whole = draft.whole.result()
        job.log.note(*whole.notes)
        for path, sha256 in whole.hashes.items():
            self._publish(path, output / path.name, sha256)
        return manifests[0].partitions

    def _drafted(self, partitions: Sequence[PlannedPartition]) -> _Draft:
        graphs, draft = _graphs(partitions), self._draft
        is_built = all(partition.engines for partition in partitions if partition.needs_engine)
        engines = _engines(partitions, self._builder.targets[0]) if is_built else None
        if draft is None or draft.graphs != graphs or draft.engines not in (None, engines):
            self._discard()
            draft = self._draft = self._open(partitions, graphs)
        if engines is not None and draft.engines is None:
            draft.engines = engines
            draft.steps.append(self._bundler.submit(draft.bundle.add, engines))
        return draft

    def _open(self, partitions: Sequence[PlannedPartition], graphs: Mapping[str, ir.Model]) -> _Draft:
        folder = self._job.task.workspace / f"draft-{next(self._numbers)}"
        folder.mkdir()
        digest, unwanted = hashlib.sha256(), threading.Event()
        archive = Archive(folder / "bundle.zip", digest.update)
        bundle = BundleWriter(archive, self._job.digests.of)
        step = self._bundler.submit(lambda: bundle.add(self._contents(graphs)))
        whole = self._assembler.submit(
            _write_partitioned, self._job, partitions, self.reference, folder, unwanted
        )
        return _Draft(graphs, folder, archive, bundle, digest.hexdigest, unwanted, whole, [step])

    def _discard(self) -> None:
        draft, self._draft = self._draft, None
        if draft is None:
            return
        draft.unwanted.set()
        draft.archive.stop()
        self._bundler.submit(draft.archive.close)
        self._assembler.submit(shutil.rmtree, draft.folder, ignore_errors=True)

    def _complete(self, draft: _Draft, manifest: Manifest, path: Path) -> Manifest:
        for step in draft.steps:
            step.result()
        manifest = draft.bundle.finish(manifest)
        self._publish(draft.folder / "bundle.zip", path, draft.sha256())
        return manifest

    def _publish(self, drafted: Path, path: Path, sha256: str) -> None:
        shutil.move(drafted, path)
        self._job.digests.record(path, sha256)

    def _contents(self, graphs: Mapping[str, ir.Model]) -> dict[str, Content]:
        """Below 2 GB, a graph goes straight into the zip."""
        contents: dict[str, Content] = {}
        for name, model in graphs.items():
            stream = self_contained(model)
            contents |= {name: stream} if stream else self._files({name: model})
        return contents

    def _files(self, graphs: Mapping[str, ir.Model]) -> dict[str, Path]:
        files = {}
        for name, model in graphs.items():
            files[name], weights = self._builder.save(model)
            if weights is not None:
                files[f"parts/{weights.name}"] = weights
        return files


def _paths(partition: PlannedPartition) -> dict[str, str]:
    """In the bundle, by the partition's field."""
    paths = {"onnx": f"parts/{partition.id}.onnx"}
    if partition.given is not partition.runnable:
        paths["built_from"] = f"parts/{partition.id}.{partition.precision}.onnx"
    if partition.needs_engine:
        paths["engine"] = f"engines/{partition.id}.engine"
    return paths


def _graphs(partitions: Sequence[PlannedPartition]) -> dict[str, ir.Model]:
    return {
        path: partition.bundled if field == "onnx" else partition.given
        for partition in partitions
        for field, path in _paths(partition).items()
        if field != "engine"
    }


def _engines(partitions: Sequence[PlannedPartition], target: str | None) -> dict[str, Path]:
    return {
        _paths(partition)["engine"]: partition.engines[target]
        for partition in partitions
        if partition.needs_engine
    }


def _manifest(
    job: Job,
    candidate: Candidate,
    entries: Sequence[Partition],
    verification: Verification,
    target: str | None,
) -> Manifest:
    placed = []
    for partition, entry in zip(candidate.partitions, entries, strict=True):
        timed = (
            each for each in candidate.engine_measurements.get(partition.id, ()) if each.target == target
        )
        size = {"engine_bytes": partition.engines[target].stat().st_size} if partition.needs_engine else {}
        placed.append(
            entry.model_copy(update={**_paths(partition), **size, "measurement": next(timed, None)})
        )
    provenance = Provenance(
        source_sha256=job.source_sha256,
        options=job.options.model_dump(mode="json"),
        versions=versions(job),
        toolchains=toolchains(job, (target,) if target else ()),
        target=target if len(job.options.targets) > 1 else None,
        verification=verification.outcome,
        verification_level=verification.level,
        engines_executed=verification.engines_executed,
    )
    outputs = tuple(map(describe_tensor, job.source.graph.outputs))
    return Manifest(
        inputs=job.space.tensors,
        outputs=outputs,
        partitions=tuple(placed),
        kv_cache=job.inspection.description.kv_cache,
        provenance=provenance,
    )


def _write_partitioned(
    job: Job,
    partitions: Sequence[PlannedPartition],
    reference: Future[Reference],
    folder: Path,
    unwanted: threading.Event,
) -> _Whole:
    def go_on() -> None:
        if unwanted.is_set():
            raise JobCancelledError("The draft is no longer wanted.")

    go_on()
    graphs, notes = _in_one_opset([partition.runnable for partition in partitions]), []
    if graphs is None:
        notes.append("partitioned.onnx is not quantised, since its partitions cannot share one opset.")
        graphs = [partition.exact for partition in partitions]
    pieces = [Piece(p.id, p.group.executor, graph) for p, graph in zip(partitions, graphs, strict=True)]
    model = assemble(job.source, pieces)
    nested = any(bodies(node) for partition in partitions for node in partition.group.nodes)
    if (nested or len(partitions) > 1) and (fault := _fault_of(model, job, reference.result())):
        notes.append(f"partitioned.onnx has no local functions, since ONNX Runtime fails on them. {fault}")
        model = assemble(job.source, [Piece(piece.id, REMAINDER, piece.model) for piece in pieces])
    go_on()
    weights = save(model, path := folder / PARTITIONED)
    go_on()
    return _Whole({file: sha256_of(file) for file in (path, weights) if file}, notes)


def _in_one_opset(graphs: Sequence[ir.Model]) -> list[ir.Model] | None:
    """Quantising a partition may have raised its opset."""
    latest = max((graph.opset_imports.get("", 0) for graph in graphs), default=0)
    found = [g if g.opset_imports.get("", latest) == latest else converted_to(g, latest) for g in graphs]
    return None if None in found else [graph for graph in found if graph is not None]


def _fault_of(model: ir.Model, job: Job, reference: Reference) -> str | None:
    """Verification is of the partitions; this is whether they still run once they are put together."""
    if not reference.runs:
        return None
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

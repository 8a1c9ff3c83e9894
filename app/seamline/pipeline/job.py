"""The load stage: open the files, check the options against them, and set up what all stages share."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from seamline.backends import registry
from seamline.backends.protocol import Backend
from seamline.errors import BackendUnavailableError
from seamline.export.archive import sha256_of
from seamline.export.registry import with_export_needs
from seamline.graph.analysis import Analysis
from seamline.graph.describe import outline, with_relations
from seamline.graph.edges import ranked_tensors
from seamline.graph.fingerprint import Fingerprints
from seamline.graph.load import load
from seamline.graph.mapped import MappedTensor
from seamline.graph.normalise import normalise
from seamline.graph.override import override_inputs
from seamline.graph.sample_spool import SampleSpool
from seamline.graph.samples import Sample, Samples, describe_samples, read_samples
from seamline.graph.save import Scratch
from seamline.isolation import Child, in_background
from seamline.nvidia.device import find_device
from seamline.pipeline.admission import admit, check_backends, count_samples
from seamline.pipeline.candidate_options import CandidateOptions, candidates_of, left_out_of_auto
from seamline.pipeline.cpu.parallelism import Parallelism
from seamline.pipeline.cpu.sessions import CpuSessions
from seamline.pipeline.digests import Digests
from seamline.pipeline.progress import JobLog
from seamline.pipeline.ranges.bounds import Bounds
from seamline.pipeline.ranges.inputs import InputSpace, resolve_inputs
from seamline.pipeline.task import Gpus, Task
from seamline.schema.description import DatasetDescription, Inspection
from seamline.schema.device import Device
from seamline.schema.options import Options, Precision
from seamline.schema.tensor import Tensor

_MOST_HELD_OUT = 32


@dataclass(frozen=True, eq=False)
class Job:
    task: Task
    options: Options
    """With the defaults filled in."""
    log: JobLog
    backends: Mapping[str, Backend]
    scratch: Scratch
    sessions: CpuSessions
    child: Child
    source: ir.Model
    """The uploaded model, behind any overrides of its inputs. All results are checked against it."""
    source_sha256: str
    inspection: Inspection
    space: InputSpace
    samples: tuple[Sample, ...]
    calibration: SampleSpool | None = None
    """What quantisation is calibrated on. None of it is among `samples`."""
    candidates: Sequence[CandidateOptions] = ()
    """Empty unless it is to choose. Each is compiled as a job of its own."""
    gpus: Gpus | None = None
    """What reaches `task.gpus`."""
    digests: Digests = field(default_factory=Digests)
    fingerprints: Fingerprints = field(default_factory=Fingerprints)

    @property
    def compiles(self) -> bool:
        return self.options.kind == "compile"

    @property
    def precision(self) -> Precision:
        assert self.options.precision != "auto", "Only the job of one candidate has a precision."
        return self.options.precision

    @functools.cached_property
    def output_names(self) -> frozenset[str]:
        return frozenset(value.name or "" for value in self.source.graph.outputs)

    @functools.cached_property
    def ranked_names(self) -> frozenset[str]:
        return frozenset(ranked_tensors(self.source.graph))

    @property
    def shares_cores(self) -> bool:
        """Whether other work may run beside a build. A builder that times kernels must be left alone."""
        return not any(backend.needs_gpu for backend in self.backends.values())

    @functools.cached_property
    def device(self) -> Device | None:
        """This machine's GPU, if it may execute and time the engines."""
        return find_device() if any(backend.executes_engines for backend in self.backends.values()) else None

    @property
    def works_ahead(self) -> bool:
        """Whether to begin work that may not be needed. It could disturb the timing of engines."""
        return self.shares_cores and self.device is None

    def parallelism(self, analysis: Analysis, bounds: Sequence[Bounds]) -> Parallelism:
        weight_bytes = self.inspection.description.weight_bytes
        return Parallelism.suited_to(analysis, bounds, weight_bytes) if self.shares_cores else Parallelism()


def open_job(
    task: Task, child: Child, log: JobLog, digests: Digests | None = None, gpus: Gpus | None = None
) -> tuple[Job, ir.Model]:
    """The job, and a normalised copy of its model to work on."""
    config = task.config
    asked = check_backends(task.options, config)
    log.enter("load", "Reading the model")
    uploaded = load(task.model, task.workspace, config, neighbours=task.neighbours)
    scratch, fingerprints = Scratch(task.workspace / "scratch"), Fingerprints()
    _prepare_weights(uploaded, asked, scratch, fingerprints)
    dataset = task.dataset or (describe_samples(task.samples, config) if task.samples else None)
    for_calibration = task.calibration_dataset or (
        describe_samples(task.calibration, config) if task.calibration else None
    )

    log.enter("normalise", f"Normalising {len(uploaded.graph):,} nodes")
    # The weights of a model that was only flattened are those that the user knows.
    flat = normalise(uploaded, config, fold=False)
    inspection = with_relations(outline(uploaded, flat), flat)
    options = admit(task.options, inspection, dataset, config, for_calibration)
    space = resolve_inputs(inspection.description, options, dataset or for_calibration)
    override_inputs(flat, space.tensors, space.axes)
    if options.override_inputs:
        override_inputs(uploaded, space.tensors, space.axes)
    count = count_samples(space.tensors, dataset, for_calibration)
    candidates = candidates_of(options, count)
    quantises = any(each.options.quantises for each in candidates)
    samples, calibration = _samples(task, quantises, space.tensors, dataset, for_calibration)
    log.note(*samples.notes, *left_out_of_auto(options, count))
    if options.chooses and options.kind == "plan":
        options = candidates[0].options
        log.note("A plan chooses among no candidates. This one is of the first.")
    if task.calibration and not quantises:
        log.note(f"Nothing was calibrated: the precision {options.precision} needs no calibration set.")
    job = Job(
        task=task,
        options=options,
        log=log,
        backends=_backends(with_export_needs(options), task),
        scratch=scratch,
        sessions=CpuSessions(scratch, config, uploaded.opset_imports.get("", 0)),
        child=child,
        source=uploaded,
        source_sha256=task.source_sha256 or _sha256(task.model),
        inspection=inspection,
        space=space,
        samples=samples.samples,
        calibration=calibration,
        candidates=candidates if options.chooses else (),
        gpus=gpus,
        digests=digests or Digests(),
        fingerprints=fingerprints,
    )
    return job, flat


def job_for_candidate(job: Job, number: int, output: Path, log: JobLog) -> Job:
    """It writes its artifacts into `output`, and all else into the folder above that."""
    options = job.candidates[number].options
    output.mkdir(parents=True)
    task = job.task.model_copy(update={"options": options, "output": output, "workspace": output.parent})
    backends = _backends(with_export_needs(options), task)
    return replace(job, task=task, options=options, log=log, backends=backends, candidates=())


def _samples(
    task: Task,
    quantises: bool,
    inputs: Sequence[Tensor],
    dataset: DatasetDescription | None,
    for_calibration: DatasetDescription | None,
) -> tuple[Samples, SampleSpool | None]:
    """Those that judge the result, and those that calibrate it. One dataset alone is split in two."""
    path, described = (task.calibration, for_calibration) if task.calibration else (task.samples, dataset)
    is_split = not (task.samples and task.calibration)
    spool = None
    if path and described and (quantises or (task.calibration and is_split)):
        spool = SampleSpool.of(path, described, inputs, task.config, task.workspace / "calibration")
        if is_split:
            held_out, spool = spool.split(min(_MOST_HELD_OUT, math.ceil(len(spool) / 4)))
            return Samples(tuple(held_out)), spool
    return read_samples(task.samples, inputs, task.config, dataset) if task.samples else Samples(), spool


def _prepare_weights(model: ir.Model, options: Options, scratch: Scratch, fingerprints: Fingerprints) -> None:
    """On other cores, while this one analyses. Whoever needs a weight first meets any error again."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    weights = [tensor for tensor in tensors if isinstance(tensor, MappedTensor)]
    if any(registry.find(name).makes_engines for name in options.backends):
        in_background(scratch.prepare, weights)
        if options.kind == "compile":
            in_background(fingerprints.prepare, weights)


def _backends(options: Options, task: Task) -> dict[str, Backend]:
    backends = {}
    for name, own in registry.backend_options(options).items():
        kind = registry.find(name)
        if kind.version() is None:
            raise BackendUnavailableError(
                f"The backend '{name}' is not installed here. Install it, or choose one of "
                f"{', '.join(other for other, k in registry.available().items() if k.version())}."
            )
        backends[name] = kind(own, task.config)
    return backends


def _sha256(path: Path) -> str:
    if not path.is_dir():
        return sha256_of(path)
    files = sorted(file for file in path.rglob("*") if file.is_file() and not file.is_symlink())
    return hashlib.sha256("".join(map(sha256_of, files)).encode()).hexdigest()

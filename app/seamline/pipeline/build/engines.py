"""Turning graphs into engines, never the same one twice."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

import onnx_ir as ir

from seamline.export.archive import sha256_of
from seamline.graph.save import save
from seamline.isolation import in_background
from seamline.nvidia.device import find_device
from seamline.pipeline.build.timing_cache import TimingBuilder
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import PlannedPartition, Profiles
from seamline.pipeline.provenance import library_versions
from seamline.pipeline.source import digest
from seamline.pipeline.task import Builder, Cache
from seamline.report.wording import count
from seamline.schema.build import BuildRequest, BuildResult

_Built = tuple[list[PlannedPartition], dict[PlannedPartition, tuple[str | None, BuildResult]]]


class EngineBuilder:
    def __init__(self, job: Job, local: Builder, shared: Builder | None, cache: Cache | None) -> None:
        self._job = job
        self.cache = cache if job.options.cache else None
        self._local = TimingBuilder(local, self.cache, job.task.workspace)
        self._shared = TimingBuilder(shared or local, self.cache, job.task.workspace)
        self.uses_child = shared is None
        """Whether `build` needs the job's child."""
        self._results: dict[str, BuildResult] = {}
        self._started: Future[_Built] | None = None
        self._reused: set[str] = set()
        self._stored: dict[str, Future[None]] = {}
        self._saved: dict[str, tuple[Path, Path | None]] = {}
        self._written: dict[str, Path] = {}
        self._folder = job.task.workspace / "parts"
        self._folder.mkdir(exist_ok=True)
        self.builds = 0

    @property
    def targets(self) -> tuple[str | None, ...]:
        return self._job.options.targets or (None,)

    @functools.cached_property
    def environment(self) -> list[str]:
        """What a build depends on beside its request: Seamline's code, its libraries, the GPU and plugins."""
        device = find_device() if any(backend.needs_gpu for backend in self._job.backends.values()) else None
        plugins = map(sha256_of, self._job.task.config.tensorrt_plugins)
        return [*library_versions().values(), device.name if device else "", *plugins]

    def start(self, partitions: Sequence[PlannedPartition]) -> None:
        """Build these in the background. `build` waits for that, and takes the engines that it wants."""
        self._started = in_background(self._build, partitions)

    def build(self, partitions: Sequence[PlannedPartition]) -> _Built:
        """The partitions with their engines, and for each that has none the first target that failed."""
        if self._started is not None:
            self._started.result()
        return self._build(partitions)

    def _build(self, partitions: Sequence[PlannedPartition]) -> _Built:
        wanted = [(each, target) for each in partitions if each.needs_engine for target in self.targets]
        keys = {(p, target): self._key(p.group.executor, p.given, p.profiles, target) for p, target in wanted}
        if requests := self._requests(keys):
            self._job.log.say(f"Building {count(len(requests), 'engine')}")
            self.builds += len(requests)
            self._results |= zip(requests, self._shared.build(list(requests.values())), strict=True)
        failures: dict[PlannedPartition, tuple[str | None, BuildResult]] = {}
        for (partition, target), key in keys.items():
            if self._results[key].fault:
                failures.setdefault(partition, (target, self._results[key]))
        self._store({key: self._results[key] for key in keys.values()})
        done = [
            dataclasses.replace(
                partition,
                engines={target: self._engine(keys[partition, target]) for target in self.targets},
                reused=all(keys[partition, target] in self._reused for target in self.targets),
                warnings=tuple(w for t in self.targets for w in self._results[keys[partition, t]].warnings),
            )
            if partition.needs_engine and partition not in failures
            else partition
            for partition in partitions
        ]
        return done, failures

    def trial(self, backend: str, model: ir.Model, profiles: Profiles, target: str | None) -> BuildResult:
        """A build to learn whether it works. It is made on this machine, unless it needs another's GPU."""
        key = self._key(backend, model, profiles, target)
        if key not in self._results:
            device = find_device() if target and self._job.backends[backend].needs_gpu else None
            is_here = device is None or device.capability == target
            onnx, weights = (self.written(model), None) if is_here else self.save(model)
            self.builds += 1
            request = self._request(backend, onnx, weights, profiles, target, key)
            (self._results[key],) = (self._local if is_here else self._shared).build([request])
        return self._results[key]

    def engine_of(self, backend: str, model: ir.Model, profiles: Profiles, target: str | None) -> Path:
        """Where a trial has left its engine."""
        return self._engine(self._key(backend, model, profiles, target))

    def save(self, model: ir.Model) -> tuple[Path, Path | None]:
        """The model as a file of its own, and its external data if it is over 2 GB."""
        key = self._job.fingerprints.of(model)
        if key not in self._saved:
            path = self._folder / f"{key[:16]}.onnx"
            self._saved[key] = path, save(model, path)
        return self._saved[key]

    def written(self, model: ir.Model) -> Path:
        """The model as a small file, whose weights lie in the job's one file of them."""
        key = self._job.fingerprints.of(model)
        if key not in self._written:
            self._written[key] = self._job.scratch.write(model, key)
        return self._written[key]

    def wait_for_cache(self) -> None:
        for stored in list(self._stored.values()):
            stored.result()

    def _requests(self, keys: Mapping[tuple[PlannedPartition, str | None], str]) -> dict[str, BuildRequest]:
        """For the engines that are neither built nor in the cache."""
        missing = {}
        for wanted, key in keys.items():
            if key in self._results:
                continue
            if result := self._cached(key):
                self._results[key] = result
                self._reused.add(key)
            else:
                missing[key] = wanted
        requests = {}
        for key, (partition, target) in missing.items():
            backend, scratch = self._job.backends[partition.group.executor], self._job.scratch
            # Several builds, or one for another GPU, may go to other workers and need their own files.
            if len(missing) == 1 and backend.reads_external_data and not backend.needs_gpu:
                files: tuple[Path, Path | None] = self.written(partition.given), scratch.weights
            else:
                files = self.save(partition.given)
            requests[key] = self._request(backend.name, *files, partition.profiles, target, key)
        return requests

    def _cached(self, key: str) -> BuildResult | None:
        """An engine counts only with the result of its build, which holds the warnings."""
        result, engine = self._result_file(key), self._engine(key)
        if self.cache is None or not (self.cache.get(result.stem, result) and self.cache.get(key, engine)):
            return None
        return BuildResult.model_validate_json(result.read_bytes())

    def _store(self, results: Mapping[str, BuildResult]) -> None:
        def put(cache: Cache, key: str) -> None:
            self._job.digests.of(self._engine(key))
            cache.put(key, self._engine(key))
            result = self._result_file(key)
            result.unlink(missing_ok=True)
            result.write_text(results[key].model_dump_json(include={"warnings"}), encoding="utf-8")
            cache.put(result.stem, result)

        for key, result in results.items():
            is_new = not result.fault and key not in self._reused and key not in self._stored
            if self.cache is not None and is_new:
                self._stored[key] = in_background(put, self.cache, key)

    def _result_file(self, key: str) -> Path:
        """Its stem is its own key."""
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.json"

    def _engine(self, key: str) -> Path:
        return self._folder / f"{key}.engine"

    def _request(
        self, backend: str, onnx: Path, weights: Path | None, profiles: Profiles, target: str | None, key: str
    ) -> BuildRequest:
        return BuildRequest(
            backend=backend,
            backend_options=self._job.backends[backend].options.model_dump(mode="json"),
            onnx=onnx,
            weights=weights,
            engine=self._engine(key),
            profiles=profiles,
            targets=(target,) if target else (),
            tf32=self._job.options.tf32,
            key=key,
            shares_cores=self._job.shares_cores,
        )

    def _key(self, name: str, model: ir.Model, profiles: Profiles, target: str | None) -> str:
        backend = self._job.backends[name]
        ingredients = [
            self._job.fingerprints.of(model),
            [{k: p.model_dump(exclude={"source"}) for k, p in each.items()} for each in profiles],
            [name, backend.version(), backend.options.model_dump(mode="json")],
            [target, self._job.options.tf32, self.environment],
        ]
        return digest(*ingredients)

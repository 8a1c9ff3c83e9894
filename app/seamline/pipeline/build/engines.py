"""The build stage's workhorse: turning models into engines, never the same one twice."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from seamline.export.archive import sha256_of
from seamline.graph.save import save
from seamline.isolation import in_background
from seamline.nvidia.device import find_device
from seamline.pipeline.build.local import worth_building_at_once
from seamline.pipeline.build.timing_cache import TimingBuilder
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import Part, Profiles
from seamline.pipeline.provenance import library_versions
from seamline.pipeline.task import Builder, Cache
from seamline.report.wording import count
from seamline.schema.build import BuildRequest, BuildResult


@dataclass(frozen=True)
class Failure:
    part: Part
    target: str | None
    result: BuildResult


class Forge:
    times_engines = False
    """If so, nothing is begun in hope: it might still be running when they are timed."""

    def __init__(self, job: Job, local: Builder, shared: Builder | None, cache: Cache | None) -> None:
        self._job = job
        self.cache = cache if job.options.cache else None
        self._local = TimingBuilder(local, self.cache, job.task.workspace)
        self._shared = TimingBuilder(shared or local, self.cache, job.task.workspace)
        # The local builder's process also parses, which planning needs it for.
        self.can_start_early = shared is not None and job.overlaps and not self.times_engines
        self._results: dict[str, BuildResult] = {}
        self._early: dict[str, tuple[BuildRequest, Future[dict[str, BuildResult]]]] = {}
        self._reused: set[str] = set()
        self._stored: dict[str, Future[None]] = {}
        self._saved: dict[str, tuple[Path, Path | None]] = {}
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

    def start_early(self, parts: Sequence[Part]) -> None:
        """Begin to build these. `build` takes up the results, if it is asked for the same engines."""
        if requests := self._requests(self._keys(parts)):
            results = in_background(self._make, requests)
            self._early |= {key: (request, results) for key, request in requests.items()}

    def build(
        self, parts: Sequence[Part], meanwhile: Callable[[], None] | None = None
    ) -> tuple[list[Part], list[Failure]]:
        """The parts with their engines, and the first failure of each part that has none.

        `meanwhile` starts other work, at the point where this process has only to wait.
        """
        keys = self._keys(parts)
        requests = self._requests(keys)
        early = set(keys.values()) & self._early.keys()
        if total := len(requests) + len(early):
            self._job.journal.say(f"Building {count(total, 'engine')}")
            self.builds += total
        if meanwhile is not None:
            meanwhile()
        if requests:
            self._make_room(requests)
            self._results |= self._make(requests)
        for key in early:
            self._take_up(key)
        failures = {
            part: Failure(part, target, self._results[key])
            for (part, target), key in reversed(keys.items())
            if self._results[key].fault
        }
        self._store({key: self._results[key] for key in keys.values()})
        done = [
            dataclasses.replace(
                part,
                engines={target: self._engine(keys[part, target]) for target in self.targets},
                reused=all(keys[part, target] in self._reused for target in self.targets),
                warnings=tuple(w for t in self.targets for w in self._results[keys[part, t]].warnings),
            )
            if part.needs_engine and part not in failures
            else part
            for part in parts
        ]
        return done, [failures[part] for part in parts if part in failures]

    def trial(self, backend: str, model: ir.Model, profiles: Profiles, target: str | None) -> BuildResult:
        """A build on this machine, to learn whether it works."""
        key = self._key(backend, model, profiles, target)
        if key in self._early:
            self._take_up(key)
        elif key not in self._results:
            onnx = self._job.scratch.write(model, key)
            self.builds += 1
            request = self._request(backend, onnx, None, profiles, target, key)
            (self._results[key],) = self._local.build([request])
        return self._results[key]

    def save(self, model: ir.Model) -> tuple[Path, Path | None]:
        """The model as a file of its own, and its external data if it is over 2 GB."""
        key = self._job.fingerprints.of(model)
        if key not in self._saved:
            path = self._folder / f"{key[:16]}.onnx"
            self._saved[key] = path, save(model, path)
        return self._saved[key]

    def wait_for_cache(self) -> None:
        for stored in list(self._stored.values()):
            stored.result()

    def _keys(self, parts: Sequence[Part]) -> dict[tuple[Part, str | None], str]:
        wanted = [(part, target) for part in parts if part.needs_engine for target in self.targets]
        return {(p, t): self._key(p.group.executor, p.given, p.profiles, t) for p, t in wanted}

    def _requests(self, keys: Mapping[tuple[Part, str | None], str]) -> dict[str, BuildRequest]:
        """For the engines that are neither built, nor begun, nor in the cache."""
        missing = {}
        for wanted, key in keys.items():
            if key in self._results or key in self._early:
                continue
            if result := self._cached(key):
                self._results[key] = result
                self._reused.add(key)
            else:
                missing[key] = wanted
        requests = {}
        for key, (part, target) in missing.items():
            backend, scratch = self._job.backends[part.group.executor], self._job.scratch
            # Several builds, or one for another GPU, may go to other workers and need their own files.
            if len(missing) == 1 and backend.reads_external_data and not backend.needs_gpu:
                files: tuple[Path, Path | None] = scratch.write(part.given, key), scratch.weights
            else:
                files = self.save(part.given)
            requests[key] = self._request(backend.name, *files, part.profiles, target, key)
        return requests

    def _take_up(self, key: str) -> None:
        _, results = self._early.pop(key)
        self._results[key] = results.result()[key]

    def _make_room(self, requests: Mapping[str, BuildRequest]) -> None:
        """A builder sees only the requests of one call, so it cannot count the early ones."""
        running = [(request, results) for request, results in self._early.values() if not results.done()]
        together = [*requests.values(), *(request for request, _ in running)]
        if worth_building_at_once(together) < len(together):
            wait([results for _, results in running])

    def _make(self, requests: Mapping[str, BuildRequest]) -> dict[str, BuildResult]:
        results = dict(zip(requests, self._shared.build(list(requests.values())), strict=True))
        self._store(results)
        return results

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
            shares_cores=self._job.overlaps,
        )

    def _key(self, name: str, model: ir.Model, profiles: Profiles, target: str | None) -> str:
        backend = self._job.backends[name]
        ingredients = [
            self._job.fingerprints.of(model),
            [{k: p.model_dump(exclude={"source"}) for k, p in each.items()} for each in profiles],
            [name, backend.version(), backend.options.model_dump(mode="json")],
            [target, self._job.options.tf32, self.environment],
        ]
        return hashlib.sha256(json.dumps(ingredients, sort_keys=True).encode()).hexdigest()

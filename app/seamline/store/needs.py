"""What a job needs of the workers, and which of them have it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from seamline.nvidia.editions import EDITIONS
from seamline.schema.base import Frozen
from seamline.schema.device import Device
from seamline.schema.job import Worker, WorkerBackend
from seamline.schema.options import Options


class Needs(Frozen):
    backends: tuple[str, ...]
    targets: tuple[str, ...] = ()
    execution: bool = False
    """A gate can pass only if the engines are executed."""
    gpu_models: dict[str, str] | None = None
    """By target, the only GPUs that the job's candidates use, so that their latencies can be compared.

    None until it has candidates.
    """

    @classmethod
    def of(cls, options: Options) -> Self:
        gates = options.gates
        executed = gates.engines_executed or gates.min_verification_level == "engine"
        builds = options.kind == "compile"
        return cls(
            backends=tuple(sorted(options.all_backends)),
            targets=options.targets if builds else (),
            execution=builds and bool(executed or gates.max_latency_ms or gates.min_speedup),
        )

    @property
    def label(self) -> str:
        """Like 'tensorrt@sm89,sm90'."""
        return "+".join(self.backends) + ("@" + ",".join(self.targets) if self.targets else "")

    def takers(self, workers: Sequence[Worker]) -> list[Worker]:
        """The workers that may start the job now. Those without a GPU come first, since they cost less."""
        takers = [
            worker
            for worker in self._able(workers)
            if not self._missing(worker, workers)
            and (not self._builds_on_gpu(worker) or worker in self.gpus(worker, workers).values())
        ]
        return sorted(takers, key=lambda worker: worker.device is not None)

    def gpus(self, worker: Worker, workers: Sequence[Worker]) -> dict[str, Worker]:
        """By target, or under '', whose GPU serves the job when `worker` runs it."""
        offers = self._offers(worker)
        found: dict[str, Worker] = {}
        for other in (
            (worker, *self._able(workers)) if self.executes(worker) or self._builds_on_gpu(worker) else ()
        ):
            alike = (other.versions, self._offers(other)) == (worker.versions, offers)
            if alike and other.device and self._suits(other.device):
                found.setdefault(other.device.capability if self.targets else "", other)
        return {target: found[target] for target in self.targets or ("",) if target in found}

    def lack(self, workers: Sequence[Worker]) -> str | None:
        """What no live worker offers, in words; None if the job can start."""
        names = " and ".join(f"'{name}'" for name in self.backends)
        wanted = f"a worker with the backend{'s' if len(self.backends) > 1 else ''} {names}"
        if not (able := self._able(workers)):
            return wanted
        if not (missing := min((self._missing(worker, workers) for worker in able), key=len)):
            return None
        if self.gpu_models:
            return f"{wanted} and the GPU {', and the '.join(self.gpu_models[each] for each in missing)}"
        kinds = f" of compute capability {', and one of '.join(missing)}" if self.targets else ""
        return f"{wanted} and a GPU{kinds}"

    def executes(self, worker: Worker) -> bool:
        return any(backend.executes_engines for backend in self._offers(worker))

    def _suits(self, device: Device) -> bool:
        """Without targets, portable engines still do not load on every GPU."""
        kinds = [EDITIONS[name].portable_targets for name in self.backends if name in EDITIONS]
        loads = bool(self.targets) or not all(kinds) or all(device.capability in each for each in kinds)
        return loads and (self.gpu_models is None or device.name in self.gpu_models.values())

    def _able(self, workers: Sequence[Worker]) -> list[Worker]:
        return [w for w in workers if not w.draining and len(self._offers(w)) == len(self.backends)]

    def _offers(self, worker: Worker) -> set[WorkerBackend]:
        return {backend for backend in worker.backends if backend.name in self.backends}

    def _builds_on_gpu(self, worker: Worker) -> bool:
        return any(backend.needs_gpu for backend in self._offers(worker))

    def _missing(self, worker: Worker, workers: Sequence[Worker]) -> list[str]:
        """The targets whose GPU the job cannot do without, and that `worker` would not find."""
        required = self._builds_on_gpu(worker) or (self.execution and self.executes(worker))
        found = self.gpus(worker, workers)
        return [target for target in self.targets or ("",) if required and target not in found]

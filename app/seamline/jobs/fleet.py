"""The pipeline's builder and GPUs on a server: each step runs here, or on a worker that suits it better."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from seamline.errors import JobCancelledError, SeamlineError
from seamline.export.archive import sha256_of
from seamline.jobs.context import WorkerContext
from seamline.jobs.steps import Order, Outcome, moved, store_outputs
from seamline.pipeline.execution.local import call_in_folder
from seamline.pipeline.source import digest
from seamline.schema.build import BuildRequest, BuildResult
from seamline.schema.execution import GpuRequest, GpuResult
from seamline.schema.job import Worker
from seamline.store.dispatch import Claim, steps_queue

_LOOK_SECONDS = 0.05


class DesertedError(SeamlineError):
    """The last worker that could do a step is gone, so the job must be routed anew."""


@dataclass(frozen=True)
class _Step:
    id: str
    """Of its workflow. It follows from the step's content, so a worker that takes the job over finds it."""
    queue: str
    order: Order
    inputs: Mapping[str, Path]
    outputs: Mapping[str, Path]


class Fleet:
    def __init__(
        self, context: WorkerContext, claim: Claim, cancel: threading.Event, log: Callable[[str], None]
    ) -> None:
        self._context, self._store, self._claim = context, context.store, claim
        self._cancel, self._log = cancel, log
        self._retrying = context.retrying(cancel)
        self._own_queue = steps_queue(context.worker)
        self._order = functools.partial(Order, project=claim.project, job_id=claim.job.id)
        self._sent: dict[tuple[Path, int, int], str] = {}
        self._sending = threading.Lock()

    def call(self, request: GpuRequest) -> GpuResult:
        queue = steps_queue(self._claim.gpus[request.target or ""])
        if queue == self._own_queue:
            run = functools.partial(self._context.compilers.execute, self._claim.project, cancel=self._cancel)
            with self._context.workspace.folder() as folder:
                return call_in_folder(request, folder, run)
        inputs = {name: self._send(path) for name, path in request.inputs.items()}
        order = self._order(execution=request.work, inputs=inputs, outputs=tuple(request.outputs))
        step = _Step(self._id(queue, order.model_dump()), queue, order, {}, request.outputs)
        self._enqueue(step)
        return self._collect(step, f"Engines for {request.target or 'any GPU'} were executed").execution

    def build(self, requests: Sequence[BuildRequest]) -> list[BuildResult]:
        """Here while no other worker is idle, which moves no files."""
        steps = {request.engine: self._build_step(request) for request in requests}
        own = {
            steps[each.engine].id: each for each in requests if steps[each.engine].queue == self._own_queue
        }
        if own and len(requests) == 1 and self._claim.request_key:
            # The pipeline is about to cache this engine, so there is no need to keep it twice.
            return [self._context.compilers.build(self._claim.project, requests[0], self._cancel)]
        known = self._retrying(self._store.workflows.find, [step.id for step in steps.values()])
        if earlier := sum(each.status == "SUCCESS" for each in known.values()):
            self._log(f"{earlier} of {len(steps)} builds were finished earlier, and are not repeated.")
        for step in steps.values():
            if step.id not in known and step.id not in own:
                self._enqueue(step)
        done = self._build_here([(steps[each.engine], each) for id, each in own.items() if id not in known])
        return [
            done.get(each.engine) or self._collect(steps[each.engine], f"{each.onnx.stem} was built").build
            for each in requests
        ]

    def _id(self, *content: object) -> str:
        return f"{self._claim.job.id} {digest(*content)}"

    def _build_step(self, request: BuildRequest) -> _Step:
        worker = self._context.worker
        if any(offer.needs_gpu for offer in worker.backends if offer.name == request.backend):
            worker = self._claim.gpus[request.targets[0] if request.targets else ""]
        there, queue = moved(request, Path()), steps_queue(worker)

        def files(*fields: str) -> dict[str, Path]:
            return {getattr(there, f).name: getattr(request, f) for f in fields if getattr(request, f)}

        inputs, outputs = files("onnx", "weights", "timing_cache"), files("engine", "timing_cache")
        content = request.key or [sha256_of(path) for path in files("onnx", "weights").values()]
        # A timing cache changes how long a build takes, not whether its engine will do.
        settings = request.model_dump(mode="json", exclude={"onnx", "weights", "engine", "timing_cache"})
        order = self._order(build=there, outputs=tuple(outputs))
        return _Step(self._id(queue, content, settings), queue, order, inputs, outputs)

    def _build_here(self, builds: list[tuple[_Step, BuildRequest]]) -> dict[Path, BuildResult]:
        """Looks for idle workers before each build, and leaves what remains to the queue if there are any."""
        results: dict[Path, BuildResult] = {}
        running: dict[Future[BuildResult], Path] = {}
        size = self._context.compilers.width([request for _, request in builds])
        with ThreadPoolExecutor(size, thread_name_prefix="build") as threads:
            while builds or running:
                if len(builds) + len(running) > size and any(
                    other.id != self._context.worker.id and other.running < other.slots
                    for other in self._serving(self._own_queue)
                ):
                    while builds:
                        self._enqueue(builds.pop(0)[0])
                while builds and len(running) < size:
                    step, request = builds.pop(0)
                    running[threads.submit(self._build_one, step, request)] = request.engine
                for done in wait(running, return_when=FIRST_COMPLETED).done:
                    results[running.pop(done)] = done.result()
        return results

    def _build_one(self, step: _Step, request: BuildRequest) -> BuildResult:
        result = self._context.compilers.build(self._claim.project, request, self._cancel)
        outputs = store_outputs(self._context, step.order, {} if result.fault else step.outputs, self._cancel)
        outcome = Outcome(worker_id=self._context.worker.id, build=result, outputs=outputs)
        order = step.order.model_copy(update={"outcome": outcome}).model_dump_json()
        self._retrying(self._store.dispatch.add_step, step.id, step.queue, order)
        return result

    def _serving(self, queue: str) -> list[Worker]:
        return [
            w for w in self._retrying(self._store.workers.live) if not w.draining and steps_queue(w) == queue
        ]

    def _send(self, path: Path) -> str:
        with self._sending:
            if (state := (path, path.stat().st_size, path.stat().st_mtime_ns)) not in self._sent:
                blob = self._retrying(
                    self._store.blobs.put, self._claim.project, path, job_id=self._claim.job.id
                )
                self._sent[state] = blob.sha256
            return self._sent[state]

    def _enqueue(self, step: _Step) -> None:
        inputs = step.order.inputs | {
            n: self._send(path) for n, path in step.inputs.items() if path.is_file()
        }
        order = step.order.model_copy(update={"inputs": inputs}).model_dump_json()
        self._retrying(self._store.dispatch.add_step, step.id, step.queue, order)

    def _collect(self, step: _Step, what: str) -> Outcome:
        # Counted in looks, so that an outage of the database adds nothing.
        unserved = 0.0
        while (found := self._retrying(self._store.workflows.find, [step.id])[step.id]).status != "SUCCESS":
            if self._cancel.wait(_LOOK_SECONDS):
                raise JobCancelledError("The job was cancelled.")
            if found.status == "ERROR":
                raise SeamlineError("A worker hit an internal error. Its log has the details.")
            is_served = found.status != "ENQUEUED" or self._serving(step.queue)
            unserved = 0 if is_served else unserved + _LOOK_SECONDS
            if unserved > self._store.settings.worker_timeout_seconds:
                raise DesertedError("No worker is left for one of its steps.")
        outcome = Outcome.model_validate_json(str(found.output))
        if outcome.failure is not None:
            raise outcome.failure.to_error()
        for name, sha256 in outcome.outputs.items():
            self._retrying(self._store.blobs.fetch, self._claim.project, sha256, step.outputs[name])
        if outcome.worker_id != self._context.worker.id:
            self._log(f"{what} on {outcome.worker_id}.")
        return outcome

"""Verifying beside the build, in the hope that the plan stands."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from seamline.partition.plan import Group
from seamline.pipeline.checks.graphs import verify
from seamline.pipeline.cpu.parallelism import cost_of
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import Part
from seamline.pipeline.reference.runs import Reference
from seamline.schema.report import Verification


class Verifier:
    def __init__(self, job: Job, reference: Reference) -> None:
        self.reference = reference
        self._job = job
        self._thread = ThreadPoolExecutor(1)
        self._abandon = threading.Event()
        self._pending: tuple[list[Group], Future[Verification]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandon.set()
        self._thread.shutdown(cancel_futures=True)

    def begin(self, parts: Sequence[Part]) -> None:
        if not self._job.overlaps:
            return
        for part in parts:
            part.extracted()  # Here, so that both threads get the same model.
        self._abandon = threading.Event()
        future = self._thread.submit(verify, self._job, parts, self.reference, self._abandon)
        self._pending = [part.group for part in parts], future

    def abandon(self) -> None:
        """Raises what the reference found wrong with the inputs, which no repair would mend."""
        pending, self._pending = self._pending, None
        if pending is not None:
            self._abandon.set()
            if runs := self.reference.runs:
                # A repair leaves a core idle, and the verification that follows it often needs this.
                self._thread.submit(self.reference.fused, min(runs, key=lambda run: cost_of(run.feeds)))

    def finish(self, parts: Sequence[Part]) -> Verification:
        self._job.journal.enter("verify", "Verifying")
        if self._pending is not None and self._pending[0] == [part.group for part in parts]:
            return self._pending[1].result()
        self.abandon()
        return self._thread.submit(verify, self._job, parts, self.reference).result()

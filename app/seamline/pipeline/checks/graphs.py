"""The check that the partitions' graphs compute what the upload does: which forms of them are verified.

Where a backend reads its network back, that runs in place of the partition's graph.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future

from seamline.pipeline.build.networks import ReadBack
from seamline.pipeline.candidate import Candidate, Inexact
from seamline.pipeline.checks.chain import verify_partitions
from seamline.pipeline.checks.levels import unchecked_networks, verify_networks
from seamline.pipeline.checks.networks import NetworkCheck
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import PlannedPartition
from seamline.pipeline.reference.runs import Reference
from seamline.report.wording import count
from seamline.schema.options import QUANTISED
from seamline.schema.report import Verification


class GraphCheck:
    """It needs no engine, so it runs on `beside` while they build."""

    def __init__(
        self, job: Job, reference: Future[Reference], beside: Executor, networks: NetworkCheck
    ) -> None:
        self._job, self._reference, self._beside, self._networks = job, reference, beside, networks
        self._pending: Future[Candidate] | None = None

    @contextlib.contextmanager
    def started(self, candidate: Candidate) -> Iterator[None]:
        """Leaving the block abandons what is left of the work."""
        abandon = threading.Event()
        for partition in candidate.partitions:
            partition.extracted()  # Here, so that all threads get the same model.
        with self._networks.reading(candidate.partitions) as read:
            self._pending = self._beside.submit(self._check, candidate, read, abandon)
            try:
                if not self._job.shares_cores:
                    self._pending.result()
                yield
            finally:
                abandon.set()

    def __call__(self, candidate: Candidate) -> Candidate:
        self._job.log.enter("verify", "Verifying")
        assert self._pending is not None
        checked = self._pending.result()
        verified, findings = checked.verified, checked.findings
        if not findings and not checked.has_failed:
            # Only now, since it needs the process that builds.
            unchecked = (
                each
                for each in candidate.partitions
                if each.needs_engine and self._job.backends[each.group.executor].reads_back
                if not verified or verified[each.id].unchecked
            )
            findings = [fault for each in unchecked if (fault := self._networks.search(each))]
        return dataclasses.replace(
            candidate, verification=checked.verification, verified=verified, findings=findings
        )

    def _check(
        self, candidate: Candidate, read: Future[dict[str, ReadBack]], abandon: threading.Event
    ) -> Candidate:
        verify = functools.partial(verify_partitions, self._job, self._reference.result(), abandon)
        emulated = verify(candidate.partitions, emulates=True) if candidate.is_lowered else None
        if emulated is None or emulated.outcome != "failed":
            candidate = verify_networks(candidate, read.result(), verify, self._networks, emulated)
            if candidate.findings:
                return candidate
        verification, findings = candidate.verification, []
        if emulated is not None and not candidate.has_failed:
            checks = [emulated, verification]
            if any(each.precision in QUANTISED for each in candidate.partitions):
                # The runtime gives ONNX Runtime the files, and its optimiser does much to Q/DQ.
                checks.append(verify(candidate.partitions))
            verification = max(checks, key=_misses)
        if candidate.is_lowered and verification.outcome in ("failed", "inconclusive"):
            exact = verify([dataclasses.replace(each, lowered=None) for each in candidate.partitions]).outcome
            # A lower precision must not turn a model that passes into one that cannot be judged.
            if verification.outcome == "failed" or exact == "passed":
                findings.append(Inexact("cannot match where FP32 does not.", is_final=exact == "failed"))
        if candidate.is_lowered and not self._job.samples:
            verification = _without_samples(verification, candidate.partitions)
        limitations = (*verification.limitations, *unchecked_networks(candidate))
        verification = verification.model_copy(update={"limitations": limitations})
        return dataclasses.replace(candidate, verification=verification, findings=findings)


def _misses(verification: Verification) -> tuple[bool, bool]:
    """Whether it failed, and whether it missed a limit of accuracy by what noise may explain."""
    outcomes = {each.outcome for each in verification.accuracy}
    return verification.outcome == "failed", "inconclusive" in outcomes


def _without_samples(verification: Verification, partitions: Sequence[PlannedPartition]) -> Verification:
    """Generated inputs cannot show that real ones stay in a narrow format's range."""
    update: dict[str, object] = {}
    label = next(each.precision for each in partitions if each.lowered).upper()
    limitation = f"{label}'s rounding was judged on generated inputs only. To judge real ones, send samples."
    if unproven := [*dict.fromkeys(name for p in partitions if p.lowered for name in p.lowered.unproven)]:
        limitation = (
            f"Only generated inputs show that FP16 has the range for {count(len(unproven), 'tensor')}, "
            f"starting with '{unproven[0]}'. Real inputs may overflow it: send samples."
        )
        if verification.outcome == "passed":
            detail = f"FP16's range is not proven, and there are no samples. {verification.detail}"
            update = {"outcome": "inconclusive", "detail": detail}
    return verification.model_copy(update={**update, "limitations": (*verification.limitations, limitation)})

"""Which networks verification vouches for. One that it can neither clear nor condemn stays at `graph`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

from seamline.comparison.comparator import SEVERITY
from seamline.errors import ExecutionError
from seamline.graph.edges import name_of
from seamline.pipeline.build.networks import ReadBack
from seamline.pipeline.candidate import Candidate
from seamline.pipeline.checks.networks import NetworkCheck
from seamline.pipeline.planning.partitions import PlannedPartition
from seamline.report.wording import listing
from seamline.schema.manifest import PartitionVerification
from seamline.schema.report import Verification

_ROUNDING = "It rounds otherwise than the graph, and the model or the tolerance makes too much of that."


class NetworkError(Exception):
    """ONNX Runtime cannot load or run a partition's network."""

    def __init__(self, partition: str, cause: ExecutionError) -> None:
        super().__init__(_unrunnable(cause))
        self.partition = partition


def verify_networks(
    candidate: Candidate,
    read: Mapping[str, ReadBack],
    verify: Callable[..., Verification],
    check: NetworkCheck,
    emulated: Verification | None,
) -> Candidate:
    """Verifies the graphs that ship, each by its network where there is one. Misreadings are findings.

    `emulated` is what a lower precision's emulation has shown.
    """
    partitions = candidate.partitions
    networks = {id: each.path for id, each in read.items() if each.path}
    unchecked = {id: each.unread for id, each in read.items() if each.unread}

    def drop(ids: Iterable[str], why: str) -> None:
        for id in list(ids):
            del networks[id]
            unchecked[id] = (why,)

    verification = None
    while verification is None:
        try:
            verification = verify(partitions, networks=networks)
        except NetworkError as error:
            drop([error.partition], str(error))
    if verification.outcome == "impossible":
        return dataclasses.replace(candidate, verification=verification)

    ran, faults = set(networks), []
    for partition in [p for p in partitions if p.id in networks]:
        is_cleared = _is_cleared(partition, verification)
        # Accuracy leaves room for a mild misreading, so it clears no network by itself.
        if is_cleared and not any(
            c.by_accuracy for c in verification.partitions if c.partition == partition.id
        ):
            continue
        try:
            found = check.compare(partition, networks[partition.id], briefly=is_cleared)
        except ExecutionError as error:
            drop([partition.id], _unrunnable(error))
            continue
        if found and found.outcome == "failed":
            faults.append(check.fault(partition, found))
        elif found and found.outcome != "passed" and (emulated or verification).outcome == "passed":
            drop([partition.id], _ROUNDING)
    if faults:
        return dataclasses.replace(candidate, findings=faults)

    missed = {each.partition for each in verification.partitions if each.outcome != "passed"}
    is_doubtful = verification.outcome == "failed" or (emulated is None and not missed.isdisjoint(ran))
    if ran and is_doubtful:
        # Nothing is misread, so the files tell a fault of ours from rounding.
        of_files = verify(partitions)
        if SEVERITY.index(of_files.outcome) < SEVERITY.index(verification.outcome):
            drop([id for id in networks if id in missed or not missed], _ROUNDING)
        # Where neither can be judged, the report shows what ran: the networks.
        verification = (
            verification if of_files.outcome == verification.outcome == "inconclusive" else of_files
        )
    verified = {
        each.id: PartitionVerification(
            level="network" if each.id in networks else "graph", unchecked=unchecked.get(each.id, ())
        )
        for each in partitions
    }
    return dataclasses.replace(candidate, verification=verification, verified=verified)


def unchecked_networks(candidate: Candidate) -> Iterator[str]:
    for id, each in candidate.verified.items():
        if each.unchecked:
            yield f"The network of {id} was not checked, only its ONNX graph. {listing(each.unchecked, 3)}"


def _is_cleared(partition: PlannedPartition, verification: Verification) -> bool:
    """Whether each output matched the reference. One that a rewrite brought in has no counterpart there."""
    own = (each for each in verification.partitions if each.partition == partition.id)
    passed = {each.tensor for each in own if each.outcome == "passed"}
    return passed.issuperset(map(name_of, partition.group.outputs))


def _unrunnable(error: ExecutionError) -> str:
    return f"ONNX Runtime cannot run what was read back: {error.detail[:300]}"

"""The check that each partition builds. It leaves the engines with the candidate."""

from __future__ import annotations

import dataclasses
import functools

import onnx_ir as ir

from seamline.pipeline.build.engines import EngineBuilder
from seamline.pipeline.candidate import Candidate, EngineFault
from seamline.pipeline.planning.partitions import Profiles
from seamline.schema.build import BuildResult


def check_builds(engines: EngineBuilder, candidate: Candidate) -> Candidate:
    def retry(
        backend: str, target: str | None, _: ir.Model, given: ir.Model, profiles: Profiles
    ) -> BuildResult:
        return engines.trial(backend, given, profiles, target)

    partitions, failures = engines.build(candidate.partitions)
    findings = [
        EngineFault(partition, result, functools.partial(retry, partition.group.executor, target))
        for partition, (target, result) in failures.items()
    ]
    return dataclasses.replace(candidate, partitions=partitions, findings=findings)

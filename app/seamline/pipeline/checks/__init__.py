"""What a candidate is held to. A check is a `Step` that adds findings, or what it measured."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from seamline.pipeline.build.engines import EngineBuilder
from seamline.pipeline.candidate import Step
from seamline.pipeline.checks.builds import check_builds
from seamline.pipeline.checks.bundle import check_bundle, note_unexecuted
from seamline.pipeline.checks.engines import EngineCheck
from seamline.pipeline.checks.gpu import open_gpus
from seamline.pipeline.checks.graphs import GraphCheck
from seamline.pipeline.checks.speed import SpeedCheck
from seamline.pipeline.job import Job
from seamline.pipeline.reference.runs import Reference


@contextlib.contextmanager
def open_checks(
    job: Job, reference: Future[Reference], engines: EngineBuilder, graphs: GraphCheck
) -> Iterator[Sequence[Step]]:
    """In order. The first that has findings ends the round."""
    builds = functools.partial(check_builds, engines)
    with open_gpus(job, reference, engines) as gpu:
        if gpu is None:
            yield [builds, graphs, note_unexecuted]
        else:
            speed, bundle = SpeedCheck(job, gpu), functools.partial(check_bundle, job, gpu)
            yield [builds, EngineCheck(job, gpu, engines), graphs, speed, bundle, speed.time_model]

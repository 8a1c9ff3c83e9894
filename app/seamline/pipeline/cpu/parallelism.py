"""How the runs of a verification share the cores.

Two runs on half the cores each take less work than one after the other on all of them, above all
beside a build: a run's threads wait for whichever of them the build has pushed off its core.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from seamline.graph.analysis import Analysis
from seamline.graph.types import element_bytes
from seamline.isolation.cores import usable_cores
from seamline.pipeline.cpu.attention import is_attention
from seamline.pipeline.cpu.feed_forward import is_feed_forward
from seamline.pipeline.cpu.products import product_pairs
from seamline.pipeline.ranges.bounds import Bounds

S = TypeVar("S")
T = TypeVar("T")

_HARMLESS_BYTES = 2**24
_MODEST_BYTES = 2**26
"""Where scores are split, the largest tensor with which a second run at once is worth its memory."""
_HEAD_BYTES = 2**18
"""With fewer scores in a head, a step of a Scan costs more than it saves."""


@dataclass(frozen=True)
class Parallelism:
    count: int = 1
    threads: int = 0
    """For each run. 0 is one for each core."""
    is_frugal: bool = False
    """Whether each run hands its memory back, which the next one then has to fault in again."""
    splits_heads: bool = False
    """Whether attention runs one head at a time, and feed-forward blocks some rows at a time."""

    @classmethod
    def suited_to(cls, analysis: Analysis, bounds: Sequence[Bounds], weight_bytes: int) -> Parallelism:
        """Each further run at once takes its own memory, which must be little beside the weights."""

        def largest(values: Iterable[ir.Value], axes: slice = slice(None)) -> float:
            sizes = {(dims[axes], element_bytes(v)) for v in values if (dims := analysis.dims.get(v))}
            return max(
                (
                    itemsize * math.prod((each.extent(dim) or (1,))[-1] for dim in dims)
                    for dims, itemsize in sizes
                    for each in bounds
                ),
                default=0,
            )

        made = {value: node.op_type for node in analysis.model.graph for value in node.outputs}
        cores, harmless = usable_cores(), max(weight_bytes / 3, _HARMLESS_BYTES)
        if largest(made) <= harmless:
            # What has no bound yet may be large.
            return cls(min(2, cores), cores // 2, is_frugal=bool(analysis.sources))
        heads = [v for v in made if made[v] == "Softmax" and largest([v], slice(-2, None)) >= _HEAD_BYTES]
        if largest(heads) <= harmless:
            return cls(is_frugal=True)
        pairs = (p for p in product_pairs(analysis.model.graph) if is_attention(p) or is_feed_forward(p))
        whole = made.keys() - {node.outputs[0] for pair in pairs for node in pair[:-1]}
        fits_twice = not analysis.sources and largest(whole) <= max(harmless, _MODEST_BYTES)
        # These runs are long and unequal, so they share all the threads, and the last has them to itself.
        return cls(min(2, cores) if fits_twice else 1, splits_heads=True)

    def run(self, tasks: Sequence[Callable[[], T]], costs: Sequence[int]) -> list[T]:
        """The dearest start first. Results and errors come in the order of `tasks`."""
        if self.count == 1:
            return [task() for task in tasks]
        pool = ThreadPoolExecutor(self.count)
        try:
            order = sorted(range(len(tasks)), key=lambda number: -costs[number])
            futures = {number: pool.submit(tasks[number]) for number in order}
            return [futures[number].result() for number in range(len(tasks))]
        finally:
            pool.shutdown(cancel_futures=True)

    def stream(self, task: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
        """The results in order. Only as many are ahead as keep the cores busy."""
        pending: collections.deque[Future[T]] = collections.deque()
        with ThreadPoolExecutor(self.count) as pool:
            for item in items:
                pending.append(pool.submit(task, item))
                if len(pending) == 2 * self.count - 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()


def cost_of(tensors: Mapping[str, Any]) -> int:
    """Larger inputs take longer, which is all that an order needs."""
    return sum(getattr(tensor, "size", 0) for tensor in tensors.values())

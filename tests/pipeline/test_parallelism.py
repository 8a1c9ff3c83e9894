import functools
import threading

import onnx_ir as ir
import pytest

from seamline.graph.analysis import analyse
from seamline.pipeline.cpu.parallelism import Parallelism
from seamline.pipeline.ranges.bounds import Bounds, BoundsBasis
from seamline.pipeline.ranges.spans import Span
from seamline.schema.ranges import Ranges
from tests.pipeline.harness import noise, parse


def suited(rows, weight_bytes):
    analysis = analyse(ir.from_proto(parse("m (float[N,1024] x) => (float[N,1024] y) { y = Relu(x) }")))
    bounds = Bounds(analysis, {"N": Span(1, 1, rows, "declared")}, Ranges(), BoundsBasis((), 2, False))
    return Parallelism.suited_to(analysis, [bounds], weight_bytes)


@pytest.mark.parametrize(
    ("cores", "rows", "weight_bytes", "expected"),
    [
        (8, 8, 0, Parallelism(2, 4)),
        (1, 8, 0, Parallelism(1, 0)),
        (8, 2**14, 2**26, Parallelism(1, 0, is_frugal=True)),
        (8, 2**14, 2**28, Parallelism(2, 4)),
    ],
)
def test_runs_share_the_cores_unless_their_tensors_are_large(
    monkeypatch, cores, rows, weight_bytes, expected
):
    monkeypatch.setattr("seamline.pipeline.cpu.parallelism.usable_cores", lambda: cores)
    assert suited(rows, weight_bytes) == expected


def test_the_two_dearest_run_together_and_results_keep_their_order():
    both = threading.Barrier(2, timeout=60)

    def task(number):
        if number in (1, 3):
            both.wait()
        return number

    assert Parallelism(2, 1).run([functools.partial(task, n) for n in range(4)], [1, 9, 2, 8]) == [0, 1, 2, 3]


@pytest.mark.parametrize("count", [1, 2])
def test_the_first_task_to_fail_in_order_gives_the_error(count):
    with pytest.raises(ValueError, match="'first'"):
        Parallelism(count).run([lambda: int("first"), lambda: int("second")], [1, 9])


@pytest.mark.parametrize(
    ("activation", "batch", "count"), [("Relu", 32, 2), ("Sin", 32, 1), ("Sin", 8, 2), ("Relu", 4096, 1)]
)
def test_two_runs_with_split_scores_go_at_once_if_what_stays_whole_is_modest(
    monkeypatch, activation, batch, count
):
    monkeypatch.setattr("seamline.pipeline.cpu.parallelism.usable_cores", lambda: 8)
    text = f"""m (float[N,1024,8] x) => (float[N,1024,8] y) {{
        k = Transpose<perm=[0,2,1]>(x) s = MatMul(x, k) p = Softmax(s) t = MatMul(p, x)
        h = MatMul(t, w) r = {activation}(h) y = MatMul(r, v) }}"""
    analysis = analyse(ir.from_proto(parse(text, w=noise(8, 1024), v=noise(1024, 8))))
    bounds = Bounds(analysis, {"N": Span(1, 1, batch, "declared")}, Ranges(), BoundsBasis((), 2, False))
    assert Parallelism.suited_to(analysis, [bounds], 0) == Parallelism(count, splits_heads=True)

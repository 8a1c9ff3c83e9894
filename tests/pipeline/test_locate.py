import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.pipeline.repair.locate import locate
from seamline.pipeline.repair.trials import is_same_error


def search(count, first, last, error, resizes=()):
    """For a fault that needs the nodes from `first` to `last`: the cause, and the nodes built to find it."""
    nodes = [ir.Node("", "Resize" if n in resizes else "Relu", [], name=f"/n{n}") for n in range(count)]
    built = []

    def fails(run):
        built.extend(run)
        return nodes[first] in run and nodes[last] in run

    cause = locate(nodes, error, fails, exhausted=False)
    return [nodes.index(node) for node in cause.nodes], len(built)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data(), st.integers(1, 200))
def test_the_cause_is_the_shortest_run_whatever_the_error_suggests(data, count):
    position = st.integers(0, count - 1)
    first, last = sorted((data.draw(position), data.draw(position)))
    error = data.draw(st.sampled_from(["no clue", f"at /n{data.draw(position)} ", "resize_lowering.cpp:4"]))
    cause, _ = search(count, first, last, error, data.draw(st.sets(position, max_size=3)))
    assert cause == list(range(first, last + 1))


def test_an_operator_in_the_error_saves_building_most_of_the_graph():
    fault = {"count": 1500, "first": 900, "last": 940, "resizes": {940, 1200}}
    _, led = search(error="failed in resize_lowering.cpp", **fault)
    _, blind = search(error="failed in oversized.cpp", **fault)
    assert led < blind / 3


ASSERTION = (
    "IBuilder::buildSerializedNetwork: Error Code 1: Myelin ([myelin_graph.h:1295: attachExceptionMsgToGraph]"
    " MyelinCheckException: {} failed. )"
)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("resize_lowering.cpp:440: CHECK(parent() == bb)", "tensor.cpp:864: CHECK_EQ(dim_count(), 3)", False),
        ("tensor.cpp:12: CHECK(ok)", "tensor.cpp:864: CHECK(ok)", False),
        ("tensor.cpp:864: CHECK(ok) at /a/Conv_1", "tensor.cpp:864: CHECK(ok) at /b/Conv_2", True),
        ("tensor.cpp:864: CHECK(ok)", "tensor.cpp:864: CHECK(ok) graph.cpp:7:", True),
    ],
)
def test_two_assertions_are_one_fault_only_at_the_same_place(first, second, expected):
    assert is_same_error(ASSERTION.format(first), ASSERTION.format(second)) == expected

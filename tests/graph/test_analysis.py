import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.graph.analysis import analyse
from seamline.graph.normalise import normalise
from seamline.graph.shapes.observations import Observation
from seamline.schema.config import PipelineConfig
from tests.pipeline.harness import noise, parse, run_onnx

CONSTANTS = {"zero": 0, "one": 1, "two": 2, "at0": [0], "at1": [1], "at3": [3], "rest": [-1], "yes": True}
BODY = "g (int64 i, bool c, float[] v) => (bool d, float[] w{}) {{ d = {} w = {} {} }}"


def analysed(body, inputs="float[N,4] x", observations=()):
    model = parse(f"m ({inputs}) => (float[] y) {{ {body} }}", **CONSTANTS)
    model.graph.output[0].type.Clear()
    normalised = normalise(ir.from_proto(model), PipelineConfig(), fold=False)
    return analyse(normalised, observations), normalised.graph.outputs[0], model


def branch(then, otherwise, condition="c"):
    return f"""[n] y = If({condition}) <then_branch = a () => (float[] p) {{ p = {then} }},
        else_branch = b () => (float[] q) {{ q = {otherwise} }}>"""


DATA = "t = ReduceMax<keepdims=0>(x) k = Cast<to=7>(t) ks = Unsqueeze(k, at0) c = Greater(k, zero)"
SIZE = "s = Shape(x) k = Gather(s, zero) ks = Unsqueeze(k, at0) c = Greater(k, two)"

FOLLOWS_ITS_ARGUMENT = [
    "[n] y = Range(zero, k, one)",
    "[n] y = ConstantOfShape(ks)",
    "[n] y = Slice(x, at0, ks)",
    "u = Concat<axis=0>(ks, rest) [n] y = Reshape(x, u)",
    "u = Concat<axis=0>(ks, at1, at1) [n] y = Expand(x, u)",
    "u = Concat<axis=0>(ks, at1) [n] y = Tile(x, u)",
    "[n] y, i = TopK<axis=0>(x, ks)",
    branch("Identity(x)", "Concat<axis=0>(x, x)"),
    "[n] z, y = Loop(k, yes, x) <body = "
    + BODY.format(", float[] e", "Identity(c)", "Neg(v)", "e = Relu(v)")
    + ">",
]


@pytest.mark.parametrize("node", FOLLOWS_ITS_ARGUMENT)
def test_dependence_follows_values_not_operators(node):
    node = node.replace("bool c,", "bool go,").replace("Identity(c)", "Identity(go)")
    analysis, y, _ = analysed(f"{DATA} {node}")
    assert analysis.shape_class(y) == "data_dependent"
    assert [source.node for source in analysis.findings().sources] == ["n"]
    analysis, y, _ = analysed(f"{SIZE} {node}")
    assert analysis.shape_class(y) == "input_dependent"
    assert not analysis.sources


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = ReduceSum(x, at0)", "static"),
        ("y = Slice(x, at0, at1)", "static"),
        ("y = Slice(x, at0, at3)", "input_dependent"),
        ("[n] y = NonZero(x)", "data_dependent"),
        ("[n] i = NonZero(x) s = Shape(i) y = ConstantOfShape(s)", "data_dependent"),
        ("[n] i = NonZero(x) y = ReduceSum(i)", "static"),
        (f"{DATA} {branch('Relu(x)', 'Neg(x)')}", "input_dependent"),
        (f"{SIZE} {branch('NonZero(x)', 'NonZero(x)')}", "data_dependent"),
        (
            "y = Scan<num_scan_inputs=1, body = g (float[4] r) => (float[] o) { o = Relu(r) }>(x)",
            "input_dependent",
        ),
        (
            "[n] y = Scan<num_scan_inputs=1, body = g (float[4] r) => (float[] o) { o = Unique(r) }>(x)",
            "data_dependent",
        ),
    ],
)
def test_each_tensor_has_a_class_and_each_dependence_a_first_node(body, expected):
    analysis, y, _ = analysed(body)
    assert analysis.shape_class(y) == expected
    assert {source.node for source in analysis.findings().sources} <= {"n"}
    assert expected != "data_dependent" or analysis.inherited[y].name == "n"


def test_an_unknown_operator_is_a_finding():
    analysis, y, _ = analysed("[odd] t = com.microsoft.NoSuchThing(x) y = Relu(t)")
    assert analysis.shape_class(y) == "unknown"
    assert analysis.findings().unknown == ("odd",)


def test_runs_give_the_rank_that_inference_lost_but_only_estimate_sizes():
    runs = [
        Observation({"x": (n, 4), "t": (2 * n + 1, 7)}, dtypes={"t": ir.DataType.FLOAT}) for n in (1, 3, 8)
    ]
    analysis, y, _ = analysed("t = com.microsoft.NoSuchThing(x) y = Relu(t)", observations=runs)
    assert analysis.describe(y).dtype == "float32"
    assert [str(analysis.symbols.roots[dim].estimate) for dim in analysis.dims[y]] == ["2*N + 1", "7"]


def test_runs_overrule_a_declared_shape_that_is_wrong():
    runs = [Observation({"x": (n, 4), "y": (n, 5)}) for n in (1, 3, 8)]
    analysis, y, _ = analysed("y = Relu(x)", observations=runs)
    assert analysis.symbols.roots[analysis.dims[y][1]].estimate == 5


def steps(number):
    small, before, after = st.integers(-6, 6), f"t{number}", f"t{number + 1}"

    def const(name, *values):
        return f"{name}{number} = Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()"

    rows = f"n{number} = Shape<end=1>({before})"
    return st.one_of(
        st.builds(
            lambda a, b, c: (
                f"{const('a', a)} {const('b', b)} {const('c', c)} "
                f"{after} = Slice({before}, a{number}, b{number}, at0, c{number})"
            ),
            small,
            small | st.sampled_from([2**63 - 1, -(2**63) + 1]),
            st.sampled_from([1, 2, 3, -1, -2]),
        ),
        st.just(f"{after} = Concat<axis=0>({before}, x)"),
        st.builds(
            lambda m: (
                f"{rows} {const('m', m)} r{number} = Mod(n{number}, m{number}) "
                f"f{number} = Sub(m{number}, r{number})"
                f" p{number} = Concat<axis=0>(at0, at0, f{number}, at0) {after} = Pad({before}, p{number})"
            ),
            st.integers(2, 5),
        ),
        st.builds(
            lambda k: (
                f"{rows} {const('k', k)} e{number} = Equal(n{number}, k{number}) "
                f"w{number} = Where(e{number}, at3, at1)"
                f" p{number} = Concat<axis=0>(w{number}, at1) {after} = Tile({before}, p{number})"
            ),
            st.integers(-1, 9),
        ),
        st.builds(
            lambda k: (
                f"{rows} {const('k', k)} d{number} = Sub(k{number}, n{number}) "
                f"{after} = Slice({before}, d{number}, n{number})"
            ),
            small,
        ),
    )


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.tuples(*map(steps, range(3))))
def test_symbolic_shapes_are_the_shapes_that_onnx_runtime_gives(chosen):
    analysis, y, model = analysed(f"t0 = Relu(x) {' '.join(chosen)} y = Relu(t3)")
    (root,) = analysis.symbols.roots
    for rows in (1, 2, 3, 5, 6, 8, 9, 40):
        predicted = tuple(analysis.symbols.evaluator(dim)({root: rows}) for dim in analysis.dims[y])
        assert predicted == np.shape(run_onnx(model, {"x": noise(rows, 4)})["y"])

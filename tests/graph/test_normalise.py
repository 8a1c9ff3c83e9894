import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.errors import InvalidModelError
from seamline.graph.mapped import MappedTensor
from seamline.graph.normalise import normalise, tidy
from seamline.graph.origins import origins
from seamline.schema.config import PipelineConfig
from tests.graph.forms import FORMS, X, assert_same, parse
from tests.graph.running import CONFIG, loaded, run

X_TO_Y = "g (float[2,4] x) => (float[2,4] y)"
BIG = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)


@pytest.fixture
def normalised(tmp_path):
    def make(model, feeds=None, fold=True, config=CONFIG):
        """Also checks that the result is valid, and with `feeds` that it computes the same."""
        model = parse(model, domains=["f"]) if isinstance(model, str) else model
        result = normalise(loaded(model, tmp_path), config, fold=fold)
        onnx.checker.check_model(ir.to_proto(result))
        if feeds is not None:
            assert_same(run(result, feeds), run(model.SerializeToString(), feeds))
        return result.graph

    return make


def operators(graph):
    return [node.op_type for node in graph]


def all_origins(graph):
    return {item.name: set(origins(item)) for item in (*graph, *graph.initializers.values())}


def function(text):
    return f'<domain: "f", opset_import: ["": 18, "f": 1]> {text}'


@pytest.mark.parametrize("name", ["local_functions", "nested_captures", "output_is_constant", "bare"])
def test_the_argument_is_unchanged_and_shares_its_weights(name, tmp_path):
    FORMS[name](tmp_path / "form")
    model = loaded((tmp_path / "form").read_bytes(), tmp_path)
    before = ir.to_proto(model)
    result = normalise(model, CONFIG, fold=True)
    for node in result.graph:
        node.outputs[0].dtype = ir.DataType.INT8
    assert ir.to_proto(model) == before
    assert not any(origins(node) for node in model.graph)
    for key, weight in model.graph.initializers.items():
        assert result.graph.initializers[key].const_value is weight.const_value


def test_inlined_nodes_stand_for_their_call(normalised):
    text = f"{X_TO_Y} {{ [one] a = f.F(x)  [two] y = f.F(a) }}"
    text += function(
        "F (x) => (y) { k = Constant<value_float = 2.0>()  [mul] a = Mul(x, k)  [call] y = f.G(a) }"
    )
    graph = normalised(text + function("G (x) => (y) { [abs] y = Abs(x) }"), {"x": X}, fold=False)
    assert all_origins(graph) == {
        f"{call}/{name}": {call} for call in ("one", "two") for name in ("mul", "call/abs", "k")
    }
    assert [node.outputs[0].name for node in graph] == ["one/a", "a", "two/a", "y"]
    assert graph.opset_imports == {"": 18}


def test_a_function_may_return_its_input_and_one_value_twice(normalised):
    text = "g (float[2,4] x) => (float[2,4] a, float[2,4] b, float[2,4] c) { a, b, c = f.F(x) }"
    graph = normalised(text + function("F (p) => (p, q, q) { q = Neg(p) }"))
    assert [value.name for value in graph.outputs] == ["a", "b", "c"]
    assert_same(run(ir.Model(graph, ir_version=9), {"x": X}), [X, -X, -X])


def test_a_call_may_omit_inputs_and_outputs_and_sit_in_a_branch(normalised):
    text = """g (float[2,4] x, bool c) => (float[2,4] y) {
        y = If(c) <then_branch = t () => (float[2,4] p) { p = f.F(x) },
                   else_branch = e () => (float[2,4] p) { p = Neg(x) }> }"""
    text += function("F (x, low) => (y, z) { z = Abs(x)  y = Clip(z, low) }")
    graph = normalised(text)
    assert_same(run(ir.Model(graph, ir_version=9), {"x": X, "c": np.array(True)}), [np.abs(X)])
    assert operators(graph.all_nodes()) == ["If", "Abs", "Clip", "Neg"]
    names = [value.name for node in graph.all_nodes() for value in node.outputs]
    assert len(set(names)) == len(names)


def test_an_attribute_of_the_wrong_type_for_its_function_is_refused(normalised):
    text = f'{X_TO_Y} {{ [call] y = f.F<k = "two">(x) }}'
    text += function("F <k> (x) => (y) { c = Constant<value_float: float = @k>()  y = Mul(x, c) }")
    with pytest.raises(InvalidModelError, match="'call' gives the attribute 'k' as STRING"):
        normalised(text)


def test_a_body_that_shadows_an_outer_name_gives_way(normalised):
    text = """g (float[2,4] x) => (float[2,4] y) <int64 n = {2}> {
        a = Loop(n, "", x) <body = b (int64 i, bool go, float[2,4] x) => (bool on, float[2,4] y) {
            on = Identity(go)  y = Add(x, x) }>
        y = Neg(a) }"""
    graph = normalised(text)
    assert [value.name for value in (*graph.inputs, *graph.outputs)] == ["x", "y"]
    assert_same(run(ir.Model(graph, ir_version=9), {"x": X}), [-4 * X])


def test_without_folding_only_constants_and_dead_nodes_go(normalised):
    text = f"""{X_TO_Y} <float unused = {{1}}> {{ [c] k = Constant<value_float = 2.0>()  [neg] m = Neg(k)
        [dead] d = Abs(x)  [p] a = Mul(x, m)  [q] b = Mul(x, m)  [add] y = Add(a, b) }}"""
    graph = normalised(text, {"x": X}, fold=False)
    assert all_origins(graph) == {"k": {"c"}, "neg": {"neg"}, "p": {"p"}, "q": {"q"}, "add": {"add"}}


def test_a_folded_constant_keeps_its_name_and_stands_for_all_that_made_it(normalised):
    text = f"""{X_TO_Y} <float[2] w = {{1, 2}}> {{ [c] k = Constant<value_float = 2.0>()  [mul] m = Mul(w, k)
        [split] p, q = Split<num_outputs = 2>(m)  [add] y = Add(x, q) }}"""
    assert all_origins(normalised(text, {"x": X})) == {"add": {"add"}, "q": {"c", "mul", "split"}}


def test_common_subexpressions_merge_and_the_survivor_stands_for_both(normalised):
    text = f"""{X_TO_Y} {{ [c1] j = Constant<value_float = 2.0>()  [c2] k = Constant<value_float = 2.0>()
        [p] a = Mul(x, j)  [q] b = Mul(x, k)  [add] y = Add(a, b) }}"""
    assert all_origins(normalised(text, {"x": X})) == {"j": {"c1"}, "p": {"p", "q", "c2"}, "add": {"add"}}


@pytest.mark.parametrize(
    "pair",
    [
        ("RandomUniformLike(k)", "RandomUniformLike(k)"),
        ("Dropout(k, half, yes)", "Dropout(k, half, yes)"),
        ("f.Counter(x)", "f.Counter(x)"),
        ("Elu<alpha = 0.0>(x)", "Elu<alpha = -0.0>(x)"),
        ("Sub(x, k)", "Sub(k, x)"),
    ],
)
def test_nodes_that_may_differ_are_neither_merged_nor_folded(pair, normalised):
    text = f"""{X_TO_Y} <float k = {{1}}, float half = {{0.5}}, bool yes = {{1}}> {{
        a = {pair[0]}  b = {pair[1]}  y = Sum(x, a, b) }}"""
    assert len(normalised(text)) == 3


def test_equal_outputs_both_keep_their_names(normalised):
    graph = normalised("g (float[2,4] x) => (float[2,4] b, float[2,4] a) { a = Neg(x) b = Neg(x) }", {"x": X})
    assert [value.name for value in graph.outputs] == ["b", "a"]


@pytest.mark.parametrize(
    ("node", "weights"),
    [
        ("DequantizeLinear(w, s)", {"w": np.int8([1, 2]), "s": np.float32(0.5)}),
        ("Cast<to = 1>(w)", {"w": np.ones(64, np.int8)}),
        ("Cast<to = 1>(w)", {"w": BIG.astype(np.float16)}),
        ("ConstantOfShape(n)", {"n": np.array([2**20, 2**20])}),
        ("Expand(w, n)", {"w": np.float32(1), "n": np.array([2**40])}),
        ("Tile(w, n)", {"w": np.float32([1]), "n": np.array([2**40])}),
        ("Range(a, b, a)", {"a": np.float32(1), "b": np.float32(1e12)}),
        ("Add(a, b)", {"a": np.ones((4096, 1), np.float32), "b": np.ones(4096, np.float32)}),
        ("Gather(w, n)", {"w": np.float32([1]), "n": np.array(5)}),
    ],
)
def test_what_would_grow_dequantise_or_fail_is_left_unfolded(node, weights, normalised):
    graph = normalised(parse(f"{X_TO_Y} {{ c = {node}  y = Add(x, c) }}", **weights))
    assert len(graph) == 2


@pytest.mark.parametrize("pair", [(1, 0), (-(2**63), -1)])
def test_an_integer_division_that_traps_is_left_unfolded(pair, normalised):
    model = parse("g () => (int64 y) { y = Div(a, b) }", a=np.array(pair[0]), b=np.array(pair[1]))
    assert operators(normalised(model)) == ["Div"]


def test_a_range_of_one_element_lists_is_folded(normalised):
    text = "g () => (int64[3] y) <int64[1] a = {1}, int64[1] b = {4}> { y = Range(a, b, a) }"
    assert_same(normalised(text).initializers["y"].const_value.numpy(), np.array([1, 2, 3]))


TRANSPOSED = "g (float[1,512] x) => (float[1,512] y) { t = Transpose(w)  a = MatMul(x, t)  y = %s }"


def test_a_large_folded_weight_is_kept_on_disk(normalised):
    graph = normalised(parse(TRANSPOSED % "Neg(a)", w=BIG), {"x": BIG[:1]})
    assert list(graph.initializers) == ["t"]
    assert isinstance(graph.initializers["t"].const_value, MappedTensor)


def test_a_tied_weight_is_not_stored_twice(normalised):
    assert list(normalised(parse(TRANSPOSED % "MatMul(a, w)", w=BIG)).initializers) == ["w"]
    aliased = parse(TRANSPOSED.replace("t = Transpose", "[alias] t = Identity") % "MatMul(a, w)", w=BIG)
    assert all_origins(normalised(aliased))["w"] == {"alias"}


def test_folding_stops_at_the_limit(normalised):
    graph = normalised(
        parse(TRANSPOSED % "Neg(a)", w=BIG), config=PipelineConfig(max_fold_bytes=BIG.nbytes - 1)
    )
    assert operators(graph) == ["Transpose", "MatMul", "Neg"]


@pytest.mark.parametrize(("flag", "expected"), [(0, ["Mul"]), (1, ["Abs", "Neg"])])
def test_a_constant_condition_leaves_one_branch_and_loses_no_origin(flag, expected, normalised):
    text = f"""g (float[2,4] x) => (float[2,4] y, float z) <bool no = {{{1 - flag}}}> {{
        [not] c = Not(no)  [abs] a = Abs(x)
        [if] y, z = If(c) <
            then_branch = t () => (float[2,4] p, float q) {{ p = Neg(a)  q = Constant<value_float = 1.0>() }},
            else_branch = e () => (float[2,4] p, float q)
        <float k = {{3}}> {{ q = Neg(k)  p = Mul(x, q) }}> }}"""
    graph = normalised(text, {"x": X})
    assert operators(graph) == expected
    assert [value.name for value in graph.outputs] == ["y", "z"]
    assert set().union(*all_origins(graph).values()) == {"not", "abs", "if"}


def test_a_constant_that_only_a_body_folds_keeps_its_origin(normalised):
    text = """g (float[2,4] x, bool c) => (float[2,4] y) { [c] k = Constant<value_float = 2.0>()
        [if] y = If(c) <then_branch = t () => (float[2,4] p) { m = Neg(k)  p = Mul(x, m) },
                        else_branch = e () => (float[2,4] p) { p = Neg(x) }> }"""
    assert all_origins(normalised(text, {"x": X, "c": np.array(True)})) == {"if": {"if", "c"}}


def test_tidy_works_in_place_on_what_a_rewrite_leaves(tmp_path):
    text = f"{X_TO_Y} {{ k = Constant<value_float = 2.0>()  m = Neg(k)  d = Abs(x)  y = Mul(x, m) }}"
    model = loaded(parse(text), tmp_path)
    tidy(model, CONFIG)
    assert (operators(model.graph), list(model.graph.initializers)) == (["Mul"], ["m"])
    assert_same(run(model, {"x": X}), [-2 * X])


def test_a_long_chain_of_constants_needs_no_recursion(normalised):
    chain = " ".join(f"k{index + 1} = Neg(k{index})" for index in range(3000))
    graph = normalised(f"{X_TO_Y} <float k0 = {{1}}> {{ {chain}  y = Add(x, k3000) }}")
    assert len(origins(graph.initializers["k3000"])) == 3000


STEPS = [
    "Neg({0})",
    "Identity({0})",
    "Max({0}, {1})",
    "Sub({0}, {1})",
    "Constant<value_floats = [1.0, -2.0]>()",
    "f.F({0}, {1})",
    *(
        f"If({flag}) <then_branch = t () => (float[2] p) {{{{ p = Abs({{0}}) }}}},"
        "else_branch = e () => (float[2] p) {{ q = f.F({0}, {1})  p = Identity(q) }}>"
        for flag in ("yes", "no", "c")
    ),
]


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 3), st.integers(0, 3)), min_size=2, max_size=12)
)
def test_random_graphs_keep_their_numbers_and_every_live_node(tmp_path_factory, steps):
    names, lines, needs = ["x", "w"], [], {"x": set(), "w": set()}
    for index, (step, *back) in enumerate(steps):
        chosen = [names[-1 - distance % len(names)] for distance in back]
        lines.append(f"[n{index}] t{index} = {step.format(*chosen)}")
        used = [name for position, name in enumerate(chosen) if f"{{{position}}}" in step]
        needs[f"t{index}"] = {f"n{index}"}.union(*(needs[name] for name in used))
        names.append(f"t{index}")
    text = f"""g (float[2] x, bool c) => (float[2] {names[-1]}, float[2] {names[-2]})
        <float[2] w = {{3, -4}}, bool yes = {{1}}, bool no = {{0}}> {{ {" ".join(lines)} }}"""
    proto = parse(text + function("F (a, b) => (y) { m = Min(a, b)  y = Neg(m) }"), domains=["f"])
    model = loaded(proto, tmp_path_factory.mktemp("random"))
    result = normalise(model, CONFIG, fold=True)
    onnx.checker.check_model(ir.to_proto(result))
    feeds = {"x": np.float32([0.5, -7]), "c": np.array(False)}
    assert_same(run(result, feeds), run(normalise(model, CONFIG, fold=False), feeds))
    assert set().union(*all_origins(result.graph).values()) == needs[names[-1]] | needs[names[-2]]

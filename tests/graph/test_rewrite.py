import onnx
import onnx_ir as ir
import pytest

from seamline.graph.draft import require
from seamline.graph.origins import add_origins, origins
from seamline.graph.rewrite import Rule, apply_rules


def model_of(text, opset=18):
    model = ir.from_proto(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}'))
    for node in model.graph:
        node.name = f"make_{node.outputs[0].name}"
        add_origins(node, [node.name])
    return model


def rule(ops, rewrite):
    return Rule("test", "A rule for a test.", ("always",), ops, rewrite)


def negate_by_product(node, draft):
    draft.replace(node, draft.op("Mul", node.inputs[0], draft.constant(-1, ir.DataType.FLOAT)))


NEGATE = rule(("Neg",), negate_by_product)
TWO = "g (float[N] x) => (float[N] y) { t = Neg(x) y = Neg(t) }"


def test_outputs_keep_their_names_types_and_shapes():
    model = model_of(TWO)
    applied = apply_rules(model, [NEGATE])
    assert [(each.replaced, each.added) for each in applied] == [
        (("make_t",), ("make_t/test/Mul",)),
        (("make_y",), ("make_y/test/Mul",)),
    ]
    assert [node.outputs[0].name for node in model.graph] == ["t", "y"]
    assert [origins(node) for node in model.graph] == [("make_t",), ("make_y",)]
    assert model.graph.outputs[0].shape == ["N"]
    onnx.checker.check_model(ir.to_proto(model), full_check=True)


def test_only_the_named_nodes_are_rewritten():
    model = model_of(TWO)
    apply_rules(model, [NEGATE], only=["make_y"])
    assert [node.op_type for node in model.graph] == ["Neg", "Mul"]


def test_a_rule_that_gives_up_leaves_no_trace_and_the_next_one_runs():
    def give_up(node, draft):
        draft.replace(node, draft.op("Abs", node.inputs[0]))
        require(False)

    model = model_of(TWO)
    before = ir.to_proto(model)
    assert not apply_rules(model, [rule(None, give_up)])
    assert ir.to_proto(model) == before
    assert len(model.graph.inputs[0].uses()) == 1
    assert [each.rule for each in apply_rules(model, [rule(None, give_up), NEGATE])] == [NEGATE] * 2


def test_what_a_rewrite_leaves_dead_passes_on_its_origins():
    model = model_of("g (float[N] x) => (float[N] y) <float c = {-1}> { t = Mul(x, c) y = Neg(t) }")
    add_origins(model.graph.initializers["c"], ["folded"])
    (applied,) = apply_rules(
        model, [rule(("Neg",), lambda node, draft: draft.replace(node, model.graph.inputs[0]))]
    )
    (identity,) = model.graph
    assert set(applied.replaced) == {"make_t", "make_y"}
    assert set(origins(identity)) == {"make_t", "make_y", "folded"}
    assert (identity.op_type, model.graph.inputs[0].name, dict(model.graph.initializers)) == (
        "Identity",
        "x",
        {},
    )


def test_new_names_avoid_those_of_nested_graphs_whose_reads_follow():
    branch = 'b () => (float[N] r) { "make_t/test/constant" = Abs(t) r = Abs("make_t/test/constant") }'
    model = model_of(
        f"""g (float[N] x, bool c) => (float[N] y)
        {{ t = Neg(x) y = If(c) <then_branch={branch}, else_branch={branch}> }}"""
    )
    apply_rules(model, [NEGATE])
    assert list(model.graph.initializers) == ["make_t/test/constant_2"]
    assert len(model.graph[0].outputs[0].uses()) == 2
    onnx.checker.check_model(ir.to_proto(model), full_check=True)


@pytest.mark.parametrize(("opset", "inputs"), [(11, 1), (13, 2)])
def test_an_argument_is_an_attribute_or_an_input_as_the_opset_has_it(opset, inputs):
    model = model_of("g (float[N] x) => (float[N,1] y) { y = Flatten(x) }", opset)
    unsqueeze = rule(
        None, lambda node, draft: draft.replace(node, draft.op("Unsqueeze", *node.inputs, axes=[1]))
    )
    apply_rules(model, [unsqueeze])
    assert len(model.graph[0].inputs) == inputs
    onnx.checker.check_model(ir.to_proto(model), full_check=True)


def test_a_long_chain_needs_no_recursion():
    nodes = " ".join(f"t{index + 1} = Neg(t{index})" for index in range(5000))
    model = model_of(f"g (float[N] t0) => (float[N] t5000) {{ {nodes} }}")
    skip = rule(None, lambda node, draft: draft.replace(node, model.graph.inputs[0]))
    (applied,) = apply_rules(model, [skip], only=["make_t5000"])
    assert (len(applied.replaced), len(model.graph)) == (5000, 1)


@pytest.mark.parametrize("spelling", ["com.example::SiLU", "com.example.SiLU"])
def test_a_rule_names_its_operator_as_reports_do_or_as_onnx_text_does(spelling):
    def unfuse(node, draft):
        draft.replace(node, draft.op("Mul", node.inputs[0], draft.op("Sigmoid", node.inputs[0])))

    for rule in (
        Rule("silu", "", ("refused",), (spelling,), unfuse),
        Rule.by_operator("silu", "", ("refused",), {spelling: unfuse}),
    ):
        model = ir.from_onnx_text(
            """<ir_version: 8, opset_import: ["": 17, "com.example": 1]>
            g (float[2] x) => (float[2] y) { [silu] y = com.example.SiLU(x) }"""
        )
        apply_rules(model, [rule])
        assert [node.op_type for node in model.graph] == ["Sigmoid", "Mul"]

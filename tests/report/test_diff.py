from seamline.report.diff import compare
from seamline.schema.diff import Change, Move
from seamline.schema.manifest import REMAINDER
from tests.report.reports import ENGINE, chain, measured


def test_a_report_does_not_differ_from_itself():
    diff = compare(chain(), chain())
    assert diff.before == diff.after
    assert diff.moved + diff.added_nodes + diff.removed_nodes + diff.options + diff.versions == ()


def test_moves_in_both_directions_carry_the_reason_of_the_side_that_falls_back():
    after = chain(
        [(REMAINDER, 1, {"conv": "Conv"}), (ENGINE, 3, {"pick": "NonZero", "head": "X", "new": "X"})]
    )
    diff = compare(chain(), after)
    assert diff.moved == (
        Move(node="conv", op_type="Conv", before=ENGINE, after=REMAINDER, reason="unsupported"),
        Move(node="pick", op_type="NonZero", before=REMAINDER, after=ENGINE, reason="unsupported"),
    )
    assert (diff.added_nodes, diff.removed_nodes) == (("new",), ("relu",))
    assert (diff.before.engines, diff.after.engines, diff.after.flop_share) == (2, 1, 0.75)


def test_figures_and_nested_options_are_compared():
    before = chain(options={"precision": "fp32", "gates": {"max_engines": 1, "max_error": 1}})
    after = chain(options={"precision": "fp16", "gates": {"max_error": 1}}, measurement=measured(4))
    diff = compare(before, after)
    assert diff.options == (
        Change(name="gates.max_engines", before=1, after=None),
        Change(name="precision", before="fp32", after="fp16"),
    )
    assert (diff.before.latency_ms, diff.after.latency_ms, diff.after.bundle_bytes) == (None, 4, 2000)

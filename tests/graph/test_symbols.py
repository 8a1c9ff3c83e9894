import itertools

import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.graph.shapes import solver
from seamline.graph.shapes.symbols import Root, Symbols

LEAVES = st.sampled_from(["a", "b"]) | st.sampled_from([1, 2, 3, 16, 45, 130, 200])
OPERATIONS = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "min": min,
    "max": max,
    "less": lambda x, y: int(x < y),
    "equal": lambda x, y: int(x == y),
}
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner)
        | st.tuples(st.just("div"), inner, st.sampled_from([2, 7, 16, 150]))
    ),
    max_leaves=6,
)


def with_roots():
    symbols = Symbols()
    return symbols, {name: symbols.add_root(Root("input", name)) for name in "ab"}


def build(tree, symbols, roots):
    if not isinstance(tree, tuple):
        return roots.get(tree, tree)
    operation, x, y = tree[0], build(tree[1], symbols, roots), build(tree[2], symbols, roots)
    if operation == "div":
        return symbols.canonical(sympy.floor(sympy.sympify(x) / y))
    if operation in ("add", "sub", "mul"):
        return symbols.canonical(OPERATIONS[operation](x, y))
    return symbols.apply(operation, x, y)


def compute(tree, sizes):
    if not isinstance(tree, tuple):
        return sizes.get(tree, tree)
    x, y = compute(tree[1], sizes), compute(tree[2], sizes)
    return x // y if tree[0] == "div" else OPERATIONS[tree[0]](x, y)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(TREES, min_size=1, max_size=3))
def test_no_simplification_changes_a_value(trees):
    symbols, roots = with_roots()
    for tree in trees:
        evaluate = symbols.evaluator(build(tree, symbols, roots))
        for a, b in itertools.product((1, 15, 16, 45, 46, 130, 131, 150, 199, 200, 777), repeat=2):
            assert evaluate({roots["a"]: a, roots["b"]: b}) == compute(tree, {"a": a, "b": b})


@pytest.mark.parametrize(
    "tree",
    [
        ("mul", ("less", 130, "a"), ("less", "a", 200)),
        ("equal", ("div", "a", 150), 3),
        ("equal", ("mul", ("sub", "a", 45), ("sub", "a", 45)), ("sub", "b", "b")),
        ("min", ("max", ("sub", "a", 2**25), 0), 1),
    ],
)
def test_what_differs_between_the_probes_is_not_constant(tree):
    assert not isinstance(build(tree, *with_roots()), int)


def test_what_is_equal_at_every_size_becomes_one():
    symbols, roots = with_roots()
    halves = ("add", ("div", "a", 2), ("div", ("add", "a", 1), 2))
    assert build(halves, symbols, roots) == roots["a"]
    assert build(("less", ("sub", "a", ("mul", ("div", "a", 16), 16)), 16), symbols, roots) == 1


def test_a_size_that_is_sometimes_1_does_not_stand_for_what_it_is_broadcast_to():
    symbols, roots = with_roots()
    a = roots["a"]
    sometimes = build(("max", ("mul", "a", ("less", "a", 130)), 1), symbols, roots)
    assert symbols.broadcast(sometimes, a) == a
    otherwise = build(("max", ("mul", "a", ("less", 45, "a")), 1), symbols, roots)
    evaluate = symbols.evaluator(symbols.broadcast(sometimes, otherwise))
    assert [evaluate({a: size}) for size in (20, 100, 300)] == [20, 100, 300]


def test_where_z3_gives_up_a_small_range_is_tried_size_by_size(monkeypatch):
    symbols, roots = with_roots()
    a = roots["a"]
    resized = sympy.floor(symbols.rounded(a * symbols.rounded(224 / a, 24), 24))
    monkeypatch.setattr(solver, "_check", lambda *_: ("unknown", ()))
    assert symbols.solve([(resized, "<", 224)], {a: (16, 300)}) == {a: 23}
    assert symbols.solve([(resized, "<", 223)], {a: (16, 300)}) is None
    with pytest.raises(solver.UndecidedError):
        symbols.solve([(resized, "<", 223)], {a: (16, 30_000)})

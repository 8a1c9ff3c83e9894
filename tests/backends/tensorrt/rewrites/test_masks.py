import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.tensorrt.rewrites.trial import Trial

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64[1] v0 = {0}, int64[1] v1 = {1}, int64[1] v2 = {2},
    int64[1] last = {-1}, int64[2] column = {-1, 1}, int64[2] minus = {-1, -1}, int64[2] ones = {1, 1},
    int64[2] wide = {4, -1}, int64[4] pad_columns = {0, 1, 0, 0}, int64[4] pad_rows = {1, 0, -1, 0},
    float naught = {0}, float[4] table = {10, 20, 30, 40}, int64 twelve = {12}>"""


def masked(body, opset=18, outputs="", shape="N,T"):
    """`base[mask] = new`, where `body` makes `new` from `picked` = x[mask] and `rows` = table[mask]."""
    text = f"""g (float[{shape}] x, float[{shape},4] params, float[{shape}] base, bool[{shape}] mask,
        float[M] other) => (float[{shape}] y{outputs}) {CONSTANTS} {{
        found = NonZero(mask)
        at = Transpose(found)
        picked = GatherND(x, at)
        rows = GatherND(params, at)
        picked_shape = Shape(picked)
        count = Gather(picked_shape, zero)
        numbers = Range(zero, count, one)
        {body}
        y = ScatterND(base, at, new)
    }}"""
    return Trial(text, "always", opset)


def assert_same_for_all_masks(trial):
    assert "NonZero" not in trial.ops
    for dims in ({"N": 2, "T": 5}, {"N": 1, "T": 1}, {"N": 2, "T": 0}, {"N": 0, "T": 2}):
        feeds = trial.inputs(**dims)
        for mask in (feeds["mask"], np.zeros_like(feeds["mask"]), np.ones_like(feeds["mask"])):
            # What is not selected must have no effect, however bad it is.
            for poison in (np.nan, -1e30):
                trial.assert_same(feeds | {"mask": mask, "x": np.where(mask, feeds["x"], np.float32(poison))})


# PyTorch's `rows[:, 0] = picked`.
SET_COLUMN = """
    down = Reshape({numbers}, column)
    grid = Add(down, v0)
    grid_shape = Shape(grid)
    is_open = Equal(grid_shape, minus)
    target = Where(is_open, ones, grid_shape)
    first = Expand(down, target)
    second = Expand(v0, target)
    first_3d = Unsqueeze(first, last)
    second_3d = Unsqueeze(second, last)
    pairs = Concat<axis=-1>(first_3d, second_3d)
    values = Reshape(picked, grid_shape)
    patched = ScatterND(rows, pairs, values)
    new = ReduceSum<keepdims=0>(patched, last)
"""
SPLINE = """
    weights = Softmax(rows)
    edges = CumSum(weights, one)
    padded = Pad(edges, pad_columns)
    level = Sigmoid(picked)
    level_2d = Unsqueeze(level, v1)
    passed = GreaterOrEqual(level_2d, padded)
    flags = Cast<to=7>(passed)
    passes = ReduceSum(flags, last)
    bin = Sub(passes, one)
    chosen = GatherElements<axis=-1>(rows, bin)
    new = Gather<axis=1>(chosen, zero)
"""
INDEPENDENT = {
    "elementwise": "new = Sqrt(picked)",
    "a search for a bin": SPLINE,
    "a column is set": SET_COLUMN.format(numbers="numbers"),
    "a lookup by value": "i = Cast<to=7>(picked) new = Gather(table, i)",
    "an integer division": "p = Greater(picked, naught) n = Less(picked, naught) o = Or(p, n) "
    "d = Cast<to=7>(o) q = Div(twelve, d) new = Cast<to=1>(q)",
    "the width of the rows": "s = Shape(rows) w = Gather(s, one) f = Cast<to=1>(w) new = Mul(picked, f)",
    "rows on another axis": "t = Transpose(rows) s = Slice(t, v0, v2, v0) new = ReduceMax<keepdims=0>(s, v0)",
    "a constant for each row": "new = Expand(naught, picked_shape)",
    "the coordinates": "c = Cast<to=1>(at) new = ReduceSum<keepdims=0>(c, v1)",
}
DEPENDENT = {
    "softmax over the rows": "new = Softmax(picked)",
    "a running sum": "new = CumSum(picked, zero)",
    "their mean": "m = ReduceMean(picked) new = Sub(picked, m)",
    "their maximum": "m = ReduceMax(picked, v0) new = Sub(picked, m)",
    "their count": "f = Cast<to=1>(count) new = Div(picked, f)",
    "their numbers": "new = Cast<to=1>(numbers)",
    "a table by number": "new = Gather(table, numbers)",
    "the first row": "f = Gather(picked, zero) new = Add(picked, f)",
    "the first rows of another tensor": "s = Slice(other, v0, picked_shape) new = Add(s, picked)",
    "paired with another tensor": "new = Add(picked, other)",
    "updates from outside": "new = Identity(other)",
    "reversed": "e = Constant<value_ints=[-999]>() new = Slice(picked, last, e, v0, last)",
    "shifted": "p = Pad(rows, pad_rows) new = Gather<axis=1>(p, zero)",
    "refolded across rows": "r = Reshape(rows, wide) new = Gather(r, zero)",
    "each with each": "c = Unsqueeze(picked, v1) o = Mul(c, picked) new = ReduceSum<keepdims=0>(o, v1)",
    "a column is set in other rows": "flipped = Neg(numbers)" + SET_COLUMN.format(numbers="flipped"),
    "noise": "new = RandomNormalLike(picked)",
    "a product, where the mask saves work": "new = MatMul(rows, table)",
    "another mask": "n = Not(mask) f = NonZero(n) t = Transpose(f) new = GatherND(x, t)",
}


@pytest.mark.parametrize("body", INDEPENDENT.values(), ids=INDEPENDENT)
def test_work_within_rows_runs_on_all_rows(body):
    trial = masked(body)
    assert trial.rules == ["masked_rows"]
    assert_same_for_all_masks(trial)
    trial.assert_repaired("NonZero")


@pytest.mark.parametrize("body", DEPENDENT.values(), ids=DEPENDENT)
def test_work_across_rows_keeps_its_nonzero(body):
    assert not masked(body).rules


def test_a_selection_that_is_an_output_keeps_its_nonzero():
    assert not masked("new = Neg(picked)", outputs=", float[K] picked").rules


def test_a_selection_that_a_branch_reads_keeps_its_nonzero():
    branch = "b () => (float[K] r) { r = Neg(picked) }"
    body = f"""m = ReduceMax<keepdims=0>(x) c = Less(m, naught)
        new = If(c) <then_branch={branch}, else_branch={branch}>"""
    assert not masked(body).rules


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize("shape", ["T", "N,T", "N,1,T", "2,3"])
def test_masks_of_any_rank_at_any_opset(opset, shape):
    trial = masked(
        "w = Softmax<axis=1>(rows) c = Gather<axis=1>(w, one) new = Add(picked, c)", opset, shape=shape
    )
    assert_same_for_all_masks(trial)
    if shape == "N,T":
        trial.assert_builds()


def test_a_plain_case_is_just_a_where():
    assert masked("new = Sqrt(picked)", shape="T").ops == ["Sqrt", "Where"]


def test_pytorchs_second_nonzero_and_a_second_scatter_go_too():
    text = f"""g (float[N,T] x, bool[N,T] mask) => (float[N,T] y, float[N,T] z) {CONSTANTS} {{
        found = NonZero(mask)
        at = Transpose(found)
        picked = GatherND(x, at)
        new = Exp(picked)
        size = Shape(x)
        spread = Expand(mask, size)
        again = NonZero(spread)
        places = Transpose(again)
        places_shape = Shape(places)
        count = Gather(places_shape, v0)
        flat = Reshape(new, last)
        updates = Slice(flat, v0, count, v0)
        y = ScatterND(x, places, updates)
        z = ScatterND<reduction="add">(y, at, new)
    }}"""
    trial = Trial(text, "always")
    assert_same_for_all_masks(trial)
    trial.assert_builds()


MASKED_SCATTER = """
    size = Shape(x)
    wide_mask = Unsqueeze(mask, {axis})
    spread = Expand(wide_mask, size)
    again = NonZero(spread)
    places = Transpose(again)
    places_shape = Shape(places)
    count = Gather(places_shape, v0)
    flat = Reshape(new, last)
    updates = Slice(flat, v0, count, v0)
    y = ScatterND(x, places, updates)
"""


def whole_rows(work, axis="v2", shape="N,T", opset=18):
    text = f"""g (float[{shape},4] x, bool[{shape}] mask) => (float[{shape},4] y) {CONSTANTS} {{
        found = NonZero(mask) at = Transpose(found) rows = GatherND(x, at)
        {work} {MASKED_SCATTER.format(axis=axis)} }}"""
    return Trial(text, "always", opset)


@pytest.mark.parametrize("opset", [13, 18])
def test_whole_rows_are_written_back(opset):
    trial = whole_rows("new = Softmax(rows)", opset=opset)
    assert "NonZero" not in trial.ops
    for dims in ({"N": 2, "T": 5}, {"N": 2, "T": 0}):
        trial.assert_same(trial.inputs(**dims))
    trial.assert_builds()


@pytest.mark.parametrize(
    ("work", "axis"),
    [("new = Transpose(rows)", "v2"), ("new = Neg(rows)", "v0"), ("new = CumSum(rows, zero)", "v2")],
)
def test_rows_that_land_elsewhere_keep_their_gather(work, axis):
    trial = whole_rows(work, axis, shape="4,4")
    assert trial.ops.count("NonZero") == 1
    trial.assert_same()


def test_a_source_is_dealt_to_the_selected_places_in_order():
    """`embeddings.masked_scatter(is_image, image_features)`, also for a prompt without an image."""
    text = f"""g (float[N,T,4] x, bool[N,T] mask, float[M,4] new) => (float[N,T,4] y) {CONSTANTS}
        {{ {MASKED_SCATTER.format(axis="v2")} }}"""
    trial = Trial(text, "always")
    trial.assert_same(trial.inputs(N=2, T=3, M=3) | {"mask": np.array([[0, 1, 1], [0, 1, 0]], bool)})
    trial.assert_same(trial.inputs(N=1, T=2, M=5) | {"mask": np.array([[1, 0]], bool)})
    trial.assert_same(trial.inputs(N=1, T=2, M=0) | {"mask": np.array([[0, 0]], bool)})
    trial.assert_repaired("NonZero")


def test_a_mask_may_index_one_axis_of_a_tensor_of_another_length():
    """`x[:, where(window)] /= window[where(window)]`, as an inverse STFT has it."""
    text = f"""g (float[1,T] x, float[W] window) => (float[1,T] y) {CONSTANTS} {{
        found = NonZero(window)
        at = Transpose(found)
        samples = Gather<axis=1>(x, at)
        weights = Gather(window, at)
        scaled = Div(samples, weights)
        size = Shape(at)
        batch = Expand(zero, size)
        pairs = Concat<axis=1>(batch, at)
        new = Reshape(scaled, last)
        y = ScatterND(x, pairs, new)
    }}"""
    trial = Trial(text, "always")
    for window in ([2, 0, np.nan], [0, 4, 0, 5, 0, 0, 0], [0], []):
        trial.assert_same(trial.inputs(T=4) | {"window": np.array(window, np.float32)})
    trial.assert_repaired("NonZero")


STEPS = [
    "{y} = Softmax<axis={axis}>({x})",
    "{y} = CumSum({x}, {scalar})",
    "{y} = Transpose({x})",
    "{y} = Tanh({x})",
    "{y} = Mul({x}, table)",
    "{y} = Add({x}, rows)",
    "{y} = Reshape({x}, wide)",
    "{y} = Slice({x}, v0, v2, v{axis})",
    "{y} = Concat<axis={axis}>({x}, {x})",
    "{y}_m = ReduceMax({x}, v{axis}) {y} = Sub({x}, {y}_m)",
    "{y}_s = Shape({x}) {y}_n = Gather({y}_s, {scalar}) {y}_f = Cast<to=1>({y}_n) {y} = Mul({x}, {y}_f)",
    "{y}_i = ArgMax<axis={axis}>({x}) {y} = GatherElements<axis={axis}>({x}, {y}_i)",
]


def test_no_chain_of_operators_is_rewritten_into_other_results():
    fired = []

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(
        st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 1)), min_size=1, max_size=4),
        st.integers(0, 1),
    )
    def check(steps, final_axis):
        lines = ["t0 = Neg(rows)"]
        for index, (step, axis) in enumerate(steps):
            lines.append(
                step.format(x=f"t{index}", y=f"t{index + 1}", axis=axis, scalar=("zero", "one")[axis])
            )
        trial = masked(" ".join(lines) + f" new = ReduceSum<keepdims=0>(t{len(steps)}, v{final_axis})")
        if trial.rules and trial.runs(feeds := trial.inputs(N=3, T=3) | {"mask": mask}):
            fired.append(steps)
            trial.assert_same(feeds)

    # Four rows of width four: every chain that confuses the two axes still runs.
    mask = np.array([[0, 1, 1], [0, 0, 1], [0, 1, 0]], bool)
    check()
    assert len(fired) >= 10

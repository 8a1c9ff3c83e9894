import numpy as np
import pytest

from seamline.errors import InvalidOptionsError
from tests.pipeline.harness import noise, parse

PAST, NEW = [1, 8, 16], [1, 2, 4]


def decoder():
    """A mask over the cached positions and the new ones, named as exporters name it."""
    model = parse(
        """m (float[past] cache, float[new] x, float[both] mask) => (float[L] y) {
            all = Concat<axis=0>(cache, x) y = Mul(all, mask) }"""
    )
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "past + new"
    return model


def step(past, new, mask=None):
    return {"cache": noise(past), "x": noise(new), "mask": noise(mask or past + new)}


def mask_ranges(result):
    mask = next(each for each in result.report.partitions[0].inputs if each.name == "mask")
    return [(*each.min, *each.opt, *each.max, each.source) for each in mask.all_profiles]


def test_a_sum_follows_its_terms_in_each_profile(pipeline):
    result = pipeline(decoder(), dims={"past": PAST, "new": NEW}, profiles=[{"dims": {"past": [17, 32, 64]}}])
    assert mask_ranges(result) == [(2, 10, 20, "derived"), (18, 34, 68, "derived")]
    assert (result.report.summary.engines, result.report.verification.outcome) == (1, "passed")


def test_a_sum_follows_its_terms_beyond_the_samples(pipeline):
    result = pipeline(decoder(), samples=[step(3, 2)], dims={"past": PAST, "new": NEW})
    assert mask_ranges(result) == [(2, 10, 20, "derived")]
    assert (result.report.summary.engines, result.report.verification.outcome) == (1, "passed")


def test_a_sum_of_observed_terms_is_observed_and_agrees_with_them_at_each_end(pipeline):
    result = pipeline(decoder(), kind="plan", samples=[step(3, 5), step(10, 1)])
    assert mask_ranges(result) == [(4, 15, 15, "observed")]


def test_samples_that_contradict_a_sum_give_its_range(pipeline):
    result = pipeline(decoder(), kind="plan", samples=[step(3, 2, mask=1)], dims={"past": PAST, "new": NEW})
    assert mask_ranges(result) == [(1, 1, 1, "observed")]


def test_a_sum_with_a_range_of_its_own_keeps_it_in_each_profile(pipeline):
    dims = {"past": PAST, "new": NEW, "past + new": [2, 10, 99]}
    result = pipeline(decoder(), kind="plan", dims=dims, profiles=[{"dims": {"past": [1, 8, 64]}}])
    assert mask_ranges(result) == [(2, 10, 99, "declared")] * 2


def expand(size_type):
    return f"m (float[1] x, {size_type} size) => (float[H,W] y) {{ y = Expand(x, size) }}"


SIZE = {"size": {"min": [2, 2], "max": [8, 4]}}


def test_an_input_that_declares_no_rank_is_not_taken_for_a_scalar(pipeline):
    sample = {"x": noise(1), "size": np.array([3, 4])}
    pipeline(expand("int64[]"), samples=[sample], values=SIZE).check(sample)


def test_values_are_held_to_the_input_as_it_is_overridden(pipeline):
    model, two = expand("int64[n]"), {"size": {"shape": [2]}}
    with pytest.raises(InvalidOptionsError, match="has 3 numbers, but the input holds 2"):
        pipeline(model, kind="plan", override_inputs=two, values={"size": [1, 2, 3]})
    result = pipeline(expand("int64[1]"), kind="plan", override_inputs=two, values=SIZE)
    assert result.profile("size").values.max == (8, 4)

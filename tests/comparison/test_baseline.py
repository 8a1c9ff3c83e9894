import numpy as np
import pytest

from seamline.comparison.baseline import judge_output
from seamline.schema.accuracy import Accuracy


def outcome(new, old, accuracy=None, are_samples=True):
    return judge_output("y", new, old, accuracy, are_samples=are_samples).outcome


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


HEADS = {
    "logits": lambda x: x,
    "with a large bias": lambda x: x + 50,
    "probabilities": softmax,
    "one score": lambda x: 1 / (1 + np.exp(-x[:, 0])),
    "two classes": lambda x: softmax(x[:, :2]),
    "labels": lambda x: x.argmax(-1),
    "yes or no": lambda x: x[:, 0] > 0,
    "the best five": lambda x: np.argsort(-x)[:, :5],
    "a sparse mask": lambda x: x > 1.5,
    "text": lambda x: np.array([f"class {n}" for n in x.argmax(-1)], object),
    "a sequence of maps": lambda x: [dict(enumerate(row)) for row in softmax(x[:, :3]).tolist()],
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("seed", range(5))
def test_retrained_weights_pass_and_zeroed_or_unrelated_ones_fail(head, seed):
    random = np.random.default_rng(seed)
    samples, (weights, other) = random.standard_normal((4, 64, 64)), random.standard_normal((2, 64, 40)) / 8

    def results(weights):
        return [HEADS[head](x @ weights) for x in samples]

    assert outcome(results(weights + 0.3 * other), results(weights)) == "passed"
    assert outcome(results(0 * weights), results(weights)) == "failed"
    assert outcome(results(other), results(weights)) == "failed"


@pytest.mark.parametrize("are_samples", [True, False])
def test_an_output_of_nothing_but_its_bias_fails_although_its_cosine_is_high(are_samples):
    random = np.random.default_rng(0)
    bias = 10 * random.standard_normal(32)
    old, new = (
        [bias + random.standard_normal((n, 32)) for n in (1, 2)],
        [np.tile(bias, (n, 1)) for n in (1, 2)],
    )
    found = judge_output("y", new, old, None, are_samples=are_samples)
    assert (found.outcome, found.cosine > 0.99) == ("failed", True)
    assert outcome(new, new, are_samples=are_samples) != "failed"


@pytest.mark.parametrize("are_samples", [True, False])
@pytest.mark.parametrize(
    ("fixed", "shapes"),
    [
        ((3, 1, 1), [(1, 3, 4, 4), (1, 3, 8, 8)]),
        ((6, 8), [(1, 6, 8), (2, 6, 8)]),
        ((6, 1, 8), [(6, 1, 8), (6, 1, 8)]),
    ],
    ids=["a bias for each channel", "positions", "the batch second"],
)
def test_an_output_that_ignores_its_input_fails_in_any_layout(fixed, shapes, are_samples):
    random = np.random.default_rng(0)
    bias = 10 * random.standard_normal(fixed)
    old, retrained = ([bias + random.standard_normal(shape) for shape in shapes] for _ in range(2))
    assert outcome([bias + np.zeros(shape) for shape in shapes], old, are_samples=are_samples) == "failed"
    assert outcome([np.full(shape, np.nan) for shape in shapes], old, are_samples=are_samples) == "failed"
    assert outcome(retrained, old, are_samples=are_samples) != "failed"


def test_on_generated_inputs_models_need_not_agree():
    new, old = np.random.default_rng(0).standard_normal((2, 1, 4, 32))
    assert outcome(new, old, Accuracy(min_cosine=0.9), are_samples=False) is None
    assert outcome([np.zeros(8, int)], [np.arange(8)], are_samples=False) is None


def test_among_few_labels_one_may_change():
    assert outcome([np.array([0, 0, 0, 0])], [np.array([0, 0, 1, 0])]) == "passed"
    assert outcome([np.array([0, 0, 0, 0])], [np.array([0, 3, 1, 2])]) == "failed"
    assert outcome([np.array([4])], [np.array([7])]) == "failed"


@pytest.mark.parametrize(
    ("count", "expected"), [(0, "failed"), (2, "failed"), (9, "inconclusive"), (99, "failed")]
)
def test_a_detectors_output_is_judged_by_its_size(count, expected):
    boxes = np.random.default_rng(0).random((99, 4))
    assert outcome([boxes[:count]], [boxes[-12:]]) == expected
    assert outcome([boxes[:0]], [boxes[:0]]) == "passed"


def test_nan_fails_and_given_limits_replace_the_default():
    old, other = np.random.default_rng(0).standard_normal((2, 4, 32))
    assert outcome([np.where(old > 2, np.nan, old)], [old]) == "failed"
    assert outcome([old + other / 3], [old], Accuracy(min_cosine=0.99)) == "failed"
    assert outcome([other], [old], Accuracy(min_cosine=0.99, outputs={"y": {"min_cosine": -1}})) == "passed"

import pytest

from tests.backends.tensorrt.rewrites.trial import Trial

CONSTANTS = (
    "<int64 first = {0}, int64 second = {1}, int64 last = {-1}, int64 four = {4}, int32[3] sizes = {1, 3, 2}>"
)
LISTED = "n = Neg(x) two = SequenceConstruct(x, n) e = Exp(x) s = SequenceInsert(two, e)"


def trial(body, rank=2, inputs=""):
    shape = ",".join("ABC"[:rank])
    return Trial(f"g (float[N,6] x{inputs}) => (float[{shape}] y) {CONSTANTS} {{ {body} }}", "always")


@pytest.mark.parametrize(
    ("body", "rank"),
    [
        ("s = SplitToSequence<axis=1>(x, four) y = SequenceAt(s, second)", 2),
        ("s = SplitToSequence<axis=-1>(x, sizes) y = SequenceAt(s, first)", 2),
        ("s = SplitToSequence<axis=1>(x, sizes) y = SequenceAt(s, second)", 2),
        ("s = SplitToSequence<axis=1>(x, sizes) y = SequenceAt(s, last)", 2),
        ("s = SplitToSequence(x) y = SequenceAt(s, last)", 2),
        ("s = SplitToSequence<keepdims=0>(x) y = SequenceAt(s, second)", 1),
        ("d = Shape(x) n = Gather(d, first) s = SplitToSequence<axis=1>(x, n) y = SequenceAt(s, second)", 2),
        (f"{LISTED} y = SequenceAt(s, last)", 2),
        (f"{LISTED} y = ConcatFromSequence<axis=1>(s)", 2),
        (f"{LISTED} y = ConcatFromSequence<axis=-1, new_axis=1>(s)", 3),
    ],
)
def test_tensors_go_around_the_sequence(body, rank):
    unpacked = trial(body, rank)
    assert not [op for op in unpacked.ops if "Sequence" in op]
    unpacked.assert_same()
    unpacked.assert_repaired("Sequence")


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence(x) y = SequenceAt(s, i)",
        "s = SplitToSequence<axis=1>(x, four) y = SequenceAt(s, last)",
        "t = SequenceConstruct(x) n = Neg(x) s = SequenceInsert(t, n, first) y = SequenceAt(s, first)",
    ],
)
def test_a_sequence_whose_item_is_not_known_stays(body):
    assert not trial(body, inputs=", int64 i").rules

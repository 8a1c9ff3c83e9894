"""Changes of inputs, outputs, ranges and targets, between the reports of real plans."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.report.diff import compare
from seamline.report.gates import evaluate
from seamline.schema.manifest import Toolchain
from seamline.schema.options import Gates
from seamline.schema.tensor import PartitionInput, Profile, Tensor
from tests.report.reports import ENGINE, chain

BASE = "m (float[n,4] x) => (float[n,4] y) { y = Relu(x) }"
TWO = "m (float[n,4] x, float[k,4] z) => (float[n,4] y, float[k,4] w) { y = Relu(x) w = Relu(z) }"
TIED = TWO.replace("k,4", "n,4")
SUM = "m (float[n,4] x, float[k,4] z, float[t,4] s) => (float[?,4] y) { y = Concat<axis=0>(x, z, s) }"
OPEN = "m (float[n,4] x) => (float[?,?] y) { y = %s }"
FILL = "m (int64[1] k) => (float[?] y) { c = ConstantOfShape(k) y = Relu(c) }"
PICK = "m (float[8] x) => (float[?,?] y) { i = NonZero(x) c = Cast<to=1>(i) y = Relu(c) }"


def span(low, high):
    return {"min": low, "max": high}


N = {"dims": {"n": span(1, 8)}}
NK = {"dims": {"n": span(1, 8), "k": span(1, 8)}}


def halves(**second):
    return {"dims": {"n": span(1, 4), "k": span(1, 8)}, "profiles": [{"dims": second}]}


CASES = {
    "nothing": ((BASE, N), (BASE, N), []),
    "input renamed": (
        (BASE, N),
        (BASE.replace("x", "z"), N),
        ["the input 'x' is gone", "the input 'z' is new and required"],
    ),
    "output renamed": ((BASE, N), (BASE.replace("y", "z"), N), ["the output 'y' is gone"]),
    "input and output added": ((BASE, N), (TWO, NK), ["the input 'z' is new and required"]),
    "input retyped by an override": (
        (BASE, N),
        (BASE, N | {"override_inputs": {"x": {"dtype": "float16"}}}),
        ["the input 'x' went from float32 [n, 4] to float16 [n, 4]"],
    ),
    "output retyped": (
        (BASE, N),
        ("m (float[n,4] x) => (int32[n,4] y) { y = Cast<to=6>(x) }", N),
        ["the output 'y' went from float32 [n, 4] to int32 [n, 4]"],
    ),
    "resized": (
        (BASE, N),
        (BASE.replace("4", "5"), N),
        ["the input 'x' went from float32 [n, 4] to float32 [n, 5]"],
    ),
    "axis fixed": (
        (BASE, N),
        (BASE.replace("n,", "8,"), {}),
        ["the input 'x' went from float32 [n, 4] to float32 [8, 4]"],
    ),
    "open rank changed": (
        (BASE.replace("[n,4]", "[]"), {"shapes": {"x": [2, 4]}}),
        (BASE.replace("[n,4]", "[]"), {"shapes": {"x": [8]}}),
        [
            "the input 'x' went from float32 [x[0], x[1]] to float32 [x[0]]",
            "the output 'y' went from float32 [x[0], x[1]] to float32 [x[0]]",
        ],
    ),
    "axis freed": ((BASE.replace("n,", "8,"), {}), (BASE, N), []),
    "axis freed without its old size": (
        (BASE.replace("n,", "9,"), {}),
        (BASE, N),
        ["the range of 'x[0]' went from 9 to 1..8"],
    ),
    "dimension renamed": ((BASE, N), (BASE.replace("n,", "b,"), {"dims": {"b": span(1, 8)}}), []),
    "axes tied": ((TWO, NK), (TIED, N), ["the input 'z' went from float32 [k, 4] to float32 [n, 4]"]),
    "axes untied": ((TIED, N), (TWO, NK), []),
    "undeclared output transposed": (
        (OPEN % "Relu(x)", N),
        (OPEN % "Transpose(x)", N),
        ["the output 'y' went from float32 [n, 4] to float32 [4, n]"],
    ),
    "undeclared output longer": (
        (OPEN % "Concat<axis=0>(x, x)", N),
        (OPEN % "Concat<axis=0>(x, x, x)", N),
        ["the output 'y' went from float32 [2*n, 4] to float32 [3*n, 4]"],
    ),
    "range wider": ((BASE, N), (BASE, {"dims": {"n": span(1, 9)}}), []),
    "range as a shape": ((BASE, N), (BASE, {"shapes": {"x": span([1, 4], [8, 4])}}), []),
    "range narrower": (
        (BASE, N),
        (BASE, {"shapes": {"x": span([2, 4], [8, 4])}}),
        ["the range of 'n' went from 1..8 to 2..8"],
    ),
    "profile split": ((TWO, NK), (TWO, halves(n=span(5, 8))), []),
    "profile of tied axes split": (
        (TIED, N),
        (TIED, {"dims": {"n": span(1, 4)}, "profiles": [{"dims": {"n": span(5, 8)}}]}),
        [],
    ),
    "gap between profiles": (
        (TWO, NK),
        (TWO, halves(n=span(6, 8))),
        ["the range of 'n' went from 1..8 to 1..4, 6..8"],
    ),
    "corner lost": (
        (TWO, NK),
        (TWO, halves(n=span(5, 8), k=span(1, 2))),
        ["the range of 'n with k' no longer holds 5..8 with 3..8"],
    ),
    "profile of a sum split": (
        (SUM, NK | {"override_inputs": {"s": {"shape": ["n + k", 4]}}}),
        (SUM, halves(n=span(5, 8)) | {"override_inputs": {"s": {"shape": ["n + k", 4]}}}),
        [],
    ),
    "values narrower": (
        (FILL, {"values": {"k": span(1, 9)}}),
        (FILL, {"values": {"k": span(1, 5)}}),
        ["the range of 'the values of k[0]' went from 1..9 to 1..5"],
    ),
    "inner range narrower": (
        (PICK, {"shapes": {"i": span([1, 0], [1, 8]) | {"opt": [1, 2]}}}),
        (PICK, {"shapes": {"i": span([1, 0], [1, 4]) | {"opt": [1, 2]}}}),
        ["the range of 'i[1]' went from 0..8 to 0..4"],
    ),
    "target added": ((BASE, N | {"targets": ["sm89"]}), (BASE, N), []),
    "target gone": ((BASE, N | {"targets": ["sm75", "sm89"]}), (BASE, N), ["the target 'sm75' is gone"]),
}


def complaints(before, after):
    (result,) = evaluate(Gates(no_regression_against="earlier"), after, before)
    assert result.passed == (not result.actual)
    return result.actual


@pytest.mark.parametrize(("before", "after", "expected"), CASES.values(), ids=CASES)
def test_the_gate_fails_for_what_breaks_a_caller_and_for_nothing_else(pipeline, before, after, expected):
    old, new = (
        pipeline(model, kind="plan", min_partition_size=1, **options).report
        for model, options in (before, after)
    )
    assert complaints(old, new) == expected
    assert sum(change.breaks for change in compare(old, new).interface) == len(expected)


def test_engines_for_all_later_gpus_serve_each_of_them_but_not_the_reverse():
    one, later = (
        chain(
            toolchains=(
                Toolchain(backend=ENGINE, capabilities=("sm89",), hardware_compatible=h, loads_on=""),
            )
        )
        for h in (False, True)
    )
    assert complaints(one, later) == []
    assert complaints(later, one) == ["the target 'sm80 and later' is gone"]


def with_profiles(boxes):
    report, tensor = chain(), Tensor(name="t0", dtype="float32", shape=("a", "b", "c"))
    ends = (zip(*box, strict=True) for box in boxes)
    profiles = [Profile(min=low, opt=low, max=high, source="declared") for low, high in ends]
    inputs = (PartitionInput(**dict(tensor), profile=profiles[0], profiles=profiles),)
    return chain(
        model=report.model.model_copy(update={"inputs": (tensor,)}),
        partitions=(report.partitions[0].model_copy(update={"inputs": inputs}), *report.partitions[1:]),
    )


def sizes(boxes):
    return {point for box in boxes for point in itertools.product(*(range(a, b + 1) for a, b in box))}


SPAN = st.just((1, 3)) | st.tuples(st.integers(1, 3), st.integers(1, 3)).map(sorted)
BOXES = st.lists(st.tuples(SPAN, SPAN, SPAN), min_size=1, max_size=6)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(BOXES, BOXES)
def test_a_range_has_shrunk_exactly_when_some_shape_is_in_no_profile_any_more(old, new):
    assert bool(complaints(with_profiles(old), with_profiles(new))) == bool(sizes(old) - sizes(new))

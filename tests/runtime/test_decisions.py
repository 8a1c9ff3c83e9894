"""The runtime's choices that need no GPU: buffers, profiles, graphs and statistics."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.runtime.profiles import ProfileChooser
from seamline.runtime.program import plan_buffers
from seamline.runtime.replay import Launch, ReplayPolicy
from seamline.runtime.tensors import Tensors
from seamline.runtime.timing import summarise, time_calls
from seamline.schema.manifest import Partition
from seamline.schema.tensor import PartitionInput, Tensor
from tests.runtime.bundles import shapes


def partition(inputs, outputs=()):
    return Partition(id="p", executor="x", nodes=(), inputs=inputs, outputs=outputs, onnx=None, engine=None)


def named(kind, names):
    return tuple(kind(name=name, dtype="float32", shape=None) for name in names)


@st.composite
def dataflows(draw):
    known, steps = ["x", "y"], []
    for step in range(draw(st.integers(1, 8))):
        inputs = draw(st.lists(st.sampled_from(known), unique=True, max_size=3))
        outputs = [f"t{step}.{index}" for index in range(draw(st.integers(1, 2)))]
        steps.append((inputs, outputs))
        known = known + outputs
    return steps, draw(st.lists(st.sampled_from(known), max_size=3))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(dataflows())
def test_live_tensors_never_share_a_buffer_and_no_buffer_is_spare(dataflow):
    steps, kept = dataflow
    parts = [partition(named(PartitionInput, inputs), named(Tensor, outputs)) for inputs, outputs in steps]
    buffers = plan_buffers(parts, named(Tensor, kept))
    touched = [{*inputs, *outputs} for inputs, outputs in steps]
    alive = [set().union(*touched[: i + 1]) & set(kept).union(*touched[i:]) for i in range(len(steps))]
    assert all(len({buffers[name] for name in names}) == len(names) for names in alive)
    assert len(set(buffers.values())) == max(map(len, alive))


def test_of_the_profiles_that_fit_the_one_tuned_nearest_is_chosen():
    profiles = (shapes([1], [2], [40]), shapes([10], [32], [64]))
    x = PartitionInput(name="x", dtype="float32", shape=("n",), profile=profiles[0], profiles=profiles)
    chooser = ProfileChooser(partition((x,)))
    choices = [chooser.choose(Tensors({"x": np.empty(size)}, None)) for size in (1, 12, 30, 64, 65)]
    assert choices[:4] == [0, 0, 1, 1]
    assert (
        choices[4]
        == "'x' has the shape [65], outside [1] to [40]; 'x' has the shape [65], outside [10] to [64]"
    )


def test_a_fixed_shape_is_a_profile_too():
    chooser = ProfileChooser(partition((PartitionInput(name="x", dtype="float32", shape=(2, 3)),)))
    assert chooser.choose(Tensors({"x": np.empty((2, 3))}, None)) == 0
    assert "has the shape [6]" in chooser.choose(Tensors({"x": np.empty(6)}, None))


def launches(streaks):
    policy, made = ReplayPolicy(enabled=True), []
    for streak in streaks:
        policy.changed()
        made.extend(policy.next() for _ in range(streak))
    return made


def test_only_a_call_that_repeats_is_captured():
    assert set(launches([1, 2] * 50)) == {Launch.ENQUEUE}
    assert launches([5]) == [Launch.ENQUEUE, Launch.ENQUEUE, Launch.CAPTURE, Launch.REPLAY, Launch.REPLAY]


def test_captures_that_do_not_pay_stop_and_those_that_do_go_on():
    assert launches([4] * 100).count(Launch.CAPTURE) == 1
    assert launches([50] * 100).count(Launch.CAPTURE) == 100


def test_percentiles_are_times_that_were_seen():
    latency = summarise([milliseconds / 1000 for milliseconds in range(200, 0, -1)])
    assert (latency.p50_ms, latency.p99_ms, round(latency.runs_per_second, 2)) == (100, 198, 9.95)


def test_warm_up_calls_are_not_timed():
    calls = itertools.count()
    assert len(time_calls(lambda: next(calls), seconds=0)) == 5
    assert next(calls) == 9

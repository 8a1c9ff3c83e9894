import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from seamline.errors import ExecutionError
from seamline.nvidia.device import find_device
from seamline.nvidia.editions import STANDARD
from seamline.runtime import OutOfProfileWarning, load
from tests.runtime import rigs
from tests.runtime.bundles import Part, cut_at_nonzero, engine, make_bundle, shapes, values
from tests.runtime.simulation import DEVICE, SimulatedGpu

ANY = shapes([0], [4], [4096])
CHAIN = [
    engine("g(float[n] x) => (float[n] a) { a = Neg(x) }", x=ANY),
    engine("g(float[n] a) => (float[n] b) { b = Abs(a) }", a=ANY),
    engine("g(float[n] b, float[n] x) => (float[n] y) { y = Add(b, x) }", b=ANY, x=ANY),
]


@pytest.fixture(params=rigs.RIGS)
def rig(request, monkeypatch):
    return rigs.rig_named(request.param, monkeypatch)


@pytest.fixture
def simulated(monkeypatch):
    return rigs.simulated(monkeypatch)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp("chain"), CHAIN, ["y"])


def noise(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def test_results_stay_right_as_shapes_repeat_grow_shrink_and_vanish(rig, tmp_path):
    with rig.load(make_bundle(tmp_path, CHAIN, ["y"], **rig.settings)) as session:
        feeds = [
            noise(size, seed) for seed, size in enumerate([4] * 6 + [4000] * 9 + [0, 1, 4, 0] + [7] * 20)
        ]
        results = [session.run({"x": x})["y"] for x in feeds]
    assert "Provider" not in "".join(session.executors.values())
    for x, y in zip(feeds, results, strict=True):
        assert_array_equal(y, np.abs(x) + x)


def test_a_cut_passes_empty_tensors_and_falls_back_outside_the_profile(rig, tmp_path):
    with rig.load(cut_at_nonzero(tmp_path, **rig.settings)) as session:
        assert session.run({"x": [-1, 2, -3, 4]})["y"].tolist() == [[2, 6]]
        assert session.run({"x": [-1, -2]})["y"].shape == (1, 0)
        with pytest.warns(OutOfProfileWarning, match="p2"):
            assert session.run({"x": np.ones(7)})["y"].tolist() == [[0, 2, 4, 6, 8, 10, 12]]
        assert session.run({"x": [1, 0, 1]})["y"].tolist() == [[0, 4]]
        assert session.out_of_profile == {"p2": 1}


@pytest.mark.parametrize("lift_scalars", [False, True])
def test_scalars_and_values_that_set_shapes(rig, tmp_path, lift_scalars):
    graph = """g(int64 n, float s) => (int64[m] y, float t) <int64 zero = {0}, int64 one = {1}>
        { y = Range(zero, n, one)  t = Neg(s) }"""
    parts = [engine(graph, n=values([1], [3], [900])), Part("g(float t) => (float u) { u = Abs(t) }")]
    made = make_bundle(tmp_path, parts, ["y", "t", "u"], lift_scalars=lift_scalars, **rig.settings)
    with rig.load(made, strict=True) as session:
        for n in [3, 3, 3, 3, 3, 900, 1]:
            result = session.run({"n": n, "s": n / 2})
            assert result["y"].tolist() == list(range(n))
            assert (result["t"].tolist(), result["u"].tolist()) == (-n / 2, n / 2)


def test_each_call_takes_a_profile_that_fits(rig, tmp_path):
    profiles = [shapes([1], [2], [4]), shapes([3], [50], [64])]
    parts = [engine("g(float[n] x) => (float[n] y) { y = Neg(x) }", x=profiles)]
    with rig.load(make_bundle(tmp_path, parts, ["y"], **rig.settings), strict=True) as session:
        for size in (1, 64, 2, 30):
            assert_array_equal(session.run({"x": noise(size)})["y"], -noise(size))


def test_float64_crosses_an_engine_that_computes_in_float32(rig, tmp_path):
    parts = [
        engine("g(double[3] x) => (double[3] a) { a = Neg(x) }"),
        engine("g(double[3] a) => (double[3] b) { b = Abs(a) }"),
        Part("g(double[3] b, double[3] x) => (double[3] y) { y = Add(b, x) }"),
    ]
    with rig.load(make_bundle(tmp_path, parts, ["y", "a"], **rig.settings)) as session:
        result = session.run({"x": np.array([0.1, 0.2, 0.3])})
    assert result["a"].dtype == np.float64
    assert_allclose(result["y"], [0.2, 0.4, 0.6], rtol=1e-6)


def test_threads_share_a_session(rig, tmp_path):
    wrong = []

    def work(size):
        x = noise(size, size)
        wrong.extend(size for _ in range(8) if (session.run({"x": x})["y"] != np.abs(x) + x).any())
        finished.append(size)

    finished = []
    with rig.load(make_bundle(tmp_path, CHAIN, ["y"], **rig.settings)) as session:
        threads = [threading.Thread(target=work, args=(size,)) for size in (3, 300, 3000)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (wrong, len(finished)) == ([], 3)


@pytest.mark.parametrize("rig", rigs.RIGS[1:], indirect=True)
def test_an_engine_with_nonzero_allocates_its_own_output(rig, tmp_path):
    if rig.settings["edition"] is not STANDARD:
        pytest.skip("TensorRT-RTX builds no data-dependent shapes")
    parts = [engine("g(float[n] x) => (int64[1, k] y) { y = NonZero(x) }", x=ANY)]
    with rig.load(make_bundle(tmp_path, parts, ["y"], **rig.settings)) as session:
        for x in (np.ones(3), np.zeros(3), np.ones(4000), np.eye(4).ravel()):
            assert_array_equal(session.run({"x": x})["y"], np.nonzero(x))


def test_a_data_dependent_output_gets_memory_while_the_engine_runs(simulated, chain):
    simulated.gpu.data_dependent = {"b", "y"}
    with simulated.load(chain) as session:
        for size in (0, 5, 5, 5, 5, 3000, 2):
            assert_array_equal(session.run({"x": noise(size)})["y"], np.abs(noise(size)) + noise(size))
    assert simulated.gpu.calls["capture"] == 1


def test_a_repeated_call_copies_once_each_way_and_only_replays(simulated, chain):
    with simulated.load(chain) as session:
        for _ in range(3):
            session.run({"x": noise(4)})
        simulated.gpu.calls.clear()
        session.run({"x": noise(4, seed=1)})
        assert simulated.gpu.calls == {"upload": 1, "replay": 3, "download": 1}
        assert len(simulated.gpu.memory) == 3


def test_an_engine_that_cannot_be_captured_is_tried_once_and_still_runs(simulated, chain):
    simulated.gpu.capturable = False
    with simulated.load(chain) as session:
        for seed in range(8):
            x = noise(4, seed)
            assert_array_equal(session.run({"x": x})["y"], np.abs(x) + x)
    assert (simulated.gpu.calls["capture"], simulated.gpu.calls["replay"]) == (3, 0)


def test_dropping_a_session_frees_its_memory(simulated, chain):
    session = simulated.load(chain)
    session.run({"x": noise(4)})
    assert simulated.gpu.memory
    del session
    gc.collect()
    assert not simulated.gpu.memory


def test_shapes_that_disagree_fail_that_call_alone(rig, tmp_path):
    parts = [engine("g(float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }", a=ANY, b=ANY)]
    with rig.load(make_bundle(tmp_path, parts, ["y"], **rig.settings)) as session:
        assert session.run({"a": [1, 2], "b": [3, 4]})["y"].tolist() == [4, 6]
        with pytest.raises(ExecutionError, match="p0 refused these shapes"):
            session.run({"a": [1, 2], "b": [3, 4, 5]})
        assert session.run({"a": [1, 2], "b": [3, 4]})["y"].tolist() == [4, 6]


@pytest.mark.skipif(find_device() is not None, reason="needs a machine without a GPU")
def test_an_engine_that_tensorrt_cannot_load_names_its_partition(chain, monkeypatch):
    monkeypatch.setattr("seamline.runtime.session.Gpu", SimulatedGpu)
    monkeypatch.setattr("seamline.runtime.loading.find_device", lambda: DEVICE)
    with pytest.raises(ExecutionError, match="engine of p0 did not load"):
        load(chain.path)

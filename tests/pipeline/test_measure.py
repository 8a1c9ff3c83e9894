import numpy as np
import pytest

from seamline.errors import BackendUnavailableError, OutOfProfileError
from seamline.isolation import Child
from seamline.pipeline.measure import execute, is_slower, measure
from seamline.runtime.device import find_device
from seamline.runtime.feeds import read_arrays, write_arrays
from seamline.runtime.program import Program
from tests.runtime import rigs
from tests.runtime.bundles import cut_at_nonzero, saved

WHOLE = "g(float[n] x) => (int64[1, k] y, float[n] r) { r = Relu(x)  at = NonZero(r)  y = Add(at, at) }"


def program_of(made):
    return Program(
        **{key: getattr(made.manifest, key) for key in ("inputs", "outputs", "partitions")}, files=made.files
    )


@pytest.fixture(params=rigs.RIGS)
def program(request, monkeypatch, tmp_path):
    rig = rigs.rig_named(request.param, monkeypatch)
    return program_of(rig.prepare(cut_at_nonzero(tmp_path, **rig.settings)))


def test_one_engine_is_executed_on_files_and_never_stood_in_for(program, tmp_path):
    last, feeds, outputs = program.only(program.partitions[2]), tmp_path / "in.npz", tmp_path / "out.npz"
    write_arrays(feeds, {"at": np.array([[1, 4]])})
    execute(last, [(feeds, outputs)])
    assert read_arrays(outputs)["y"].tolist() == [[2, 8]]
    write_arrays(feeds, {"at": np.ones((1, 6), np.int64)})
    with pytest.raises(OutOfProfileError):
        execute(last, [(feeds, outputs)])


def test_a_measurement_compares_with_the_uploaded_model(program, tmp_path):
    write_arrays(tmp_path / "in.npz", {"x": np.float32([1, -1, 1, 1])})
    baseline = program.unpartitioned(saved(WHOLE, tmp_path / "whole.onnx"))
    result = measure(program, baseline, tmp_path / "in.npz", 0.01)
    assert result.speedup == result.baseline.p50_ms / result.latency.p50_ms
    assert result.baseline_provider in ("CPUExecutionProvider", "CUDAExecutionProvider")
    assert result.latency.device_memory_bytes is not None
    assert [is_slower(result.model_copy(update={"speedup": s})) for s in (0.5, 0.99, 2)] == [
        True,
        False,
        False,
    ]


@pytest.mark.skipif(find_device() is not None, reason="needs a machine without a GPU")
def test_without_a_gpu_nothing_is_measured(tmp_path):
    program = program_of(cut_at_nonzero(tmp_path))
    write_arrays(tmp_path / "in.npz", {"x": np.float32([1])})
    with Child("The GPU's process") as child, pytest.raises(BackendUnavailableError, match="only on a GPU"):
        child.call(measure, program, program, tmp_path / "in.npz", 0.01, seconds=120)

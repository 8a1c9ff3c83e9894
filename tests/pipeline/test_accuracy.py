"""Accuracy in reports, and as the judge of models that arrive quantised."""

import numpy as np
import onnx_ir as ir
import pytest

from seamline.errors import InvalidOptionsError
from seamline.pipeline.checks import graphs
from seamline.pipeline.planning import partitions
from tests.pipeline.harness import noise, parse


def quantised_layers(count=6, width=256):
    lines, weights = [], {"s": np.float32(0.03), "z": np.int8(0)}
    for k in range(count):
        weights[f"w{k}"] = np.clip(noise(width, width, seed=k) * 40, -127, 127).astype(np.int8)
        weights[f"b{k}"] = noise(width, seed=k) / 10
        lines.append(
            f"q{k} = QuantizeLinear(x{k}, s, z) d{k} = DequantizeLinear(q{k}, s, z) "
            f"v{k} = DequantizeLinear(w{k}, t, z) x{k + 1} = Gemm(d{k}, v{k}, b{k})"
        )
    text = f"g (float[64,{width}] x0) => (float[64,{width}] x{count}) {{ {' '.join(lines)} }}"
    return parse(text, t=np.float32(1 / 40 / width**0.5), **weights)


def test_a_sound_quantised_model_passes_by_accuracy(pipeline):
    verification = pipeline(quantised_layers()).report.verification
    (found,) = verification.accuracy
    assert (verification.outcome, found.outcome) == ("passed", "passed")
    assert found.limits.min_cosine == 0.99
    assert verification.outputs[0].by_accuracy


def test_a_float_model_has_the_figures_and_keeps_its_tolerance(pipeline):
    model = parse("g (float[4,64] x) => (float[4,64] y) { y = MatMul(x, w) }", w=noise(64, 64))
    result = pipeline(model, backend="op-list", backend_options={"ops": ["MatMul"]})
    (found,) = result.report.verification.accuracy
    assert (found.limits, found.top1_agreement) == (None, 1)
    assert found.snr_db > 100
    assert "Top-1 agreement" in (result.output / "report.html").read_text()


def test_limits_hold_in_half_precision_too(pipeline):
    model = parse("g (float[4,64] x) => (float[4,64] y) { y = MatMul(x, w) }", w=noise(64, 64))
    given = {"samples": [{"x": noise(4, 64)}], "precision": "fp16", "min_partition_size": 1}
    assert pipeline(model, accuracy={"min_snr_db": 40}, **given).report.precision.achieved == "fp16"
    strict = pipeline(model, accuracy={"outputs": {"y": {"min_snr_db": 90}}}, **given).report
    assert (strict.precision.achieved, strict.verification.outcome) == ("fp32", "passed")
    with pytest.raises(InvalidOptionsError, match=r"accuracy\.outputs: the model has no output 'z'"):
        pipeline(model, accuracy={"outputs": {"z": {"min_cosine": 0.5}}})


def test_a_wrong_quantised_model_fails(pipeline, monkeypatch):
    extract = partitions.extract

    def with_a_wrong_scale(*given):
        model = extract(*given)
        model.graph.initializers["t"].const_value = ir.tensor(np.float32(1.1 / 40 / 8))
        return model

    monkeypatch.setattr(partitions, "extract", with_a_wrong_scale)
    report = pipeline(quantised_layers(3, 64)).report
    assert (report.failure.code, report.verification.accuracy[0].outcome) == ("verification_failed", "failed")


def test_the_emulation_does_not_hide_a_limit_that_the_shipped_graph_misses(pipeline, monkeypatch):
    verify = graphs.verify_partitions

    def missing_unless_emulated(*given, emulates=False, **more):
        found = verify(*given, emulates=emulates, **more)
        miss = {"outcome": "inconclusive"}
        accuracy = tuple(each.model_copy(update=miss) for each in found.accuracy)
        return found if emulates else found.model_copy(update={**miss, "accuracy": accuracy})

    monkeypatch.setattr(graphs, "verify_partitions", missing_unless_emulated)
    given = {"precision": "fp16", "samples": [{"x0": noise(64, 64)}], "min_partition_size": 1}
    report = pipeline(quantised_layers(1, 64), **given).report
    assert "fp16" in {each.precision for each in report.partitions}
    assert (report.verification.outcome, report.failure) == ("inconclusive", None)

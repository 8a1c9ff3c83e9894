"""Triton's rules for a model repository, and its way of running an ensemble, for tests without a server."""

import functools
import importlib.metadata
import importlib.util

import numpy as np
import onnxruntime
from google.protobuf import text_format


@functools.cache
def schema():
    # The package around this module would import gRPC.
    path = importlib.metadata.distribution("tritonclient").locate_file(
        "tritonclient/grpc/model_config_pb2.py"
    )
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def by_name(ports):
    found = {port.name: port for port in ports}
    assert len(found) == len(ports)
    return found


def checked(texts):
    """The parsed configs by model, once they have passed the checks that Triton makes when it loads them."""
    configs = {name: text_format.Parse(text, schema().ModelConfig()) for name, text in texts.items()}
    for name, config in configs.items():
        assert (config.name, config.max_batch_size, "/" in name) == (name, 0, False)
        for port in (*config.input, *config.output):
            assert port.name
            assert port.data_type
            assert port.dims
            assert all(dim == -1 or dim > 0 for dim in port.dims)
            assert config.platform == "tensorrt_plan" or not port.is_shape_tensor
    _check_ensemble(configs["model"], configs)
    return configs


def _check_ensemble(ensemble, configs):
    assert ensemble.platform == "ensemble"
    ready, used = by_name(ensemble.input), set()
    steps = ensemble.ensemble_scheduling.step
    assert {step.model_name for step in steps} == configs.keys() - {"model"}
    for step in steps:
        inputs, outputs = by_name(configs[step.model_name].input), by_name(configs[step.model_name].output)
        assert step.input_map.keys() == inputs.keys() != set()
        assert step.output_map
        for port, tensor in step.input_map.items():
            _check_consistent(inputs[port], ready[tensor])
            used.add(tensor)
        for port, tensor in step.output_map.items():
            assert tensor not in ready
            ready[tensor] = outputs[port]
    for port in by_name(ensemble.output).values():
        assert port.name not in by_name(ensemble.input)
        _check_consistent(port, ready[port.name])
    assert by_name(ensemble.input).keys() <= used
    assert ready.keys() == used | by_name(ensemble.output).keys()


def _check_consistent(a, b):
    assert a.data_type == b.data_type
    assert all(-1 in pair or pair[0] == pair[1] for pair in zip(a.dims, b.dims, strict=True))


def read_repository(folder):
    assert all((model / "1").is_dir() for model in folder.iterdir())
    return checked({model.name: (model / "config.pbtxt").read_text() for model in folder.iterdir()})


def infer(folder, feeds, plans=None):
    """`plans` maps each engine's bytes to an ONNX model with the same interface."""
    configs, tensors = read_repository(folder), dict(feeds)
    assert feeds.keys() == by_name(configs["model"].input).keys()
    for step in configs["model"].ensemble_scheduling.step:
        config, version = configs[step.model_name], folder / step.model_name / "1"
        is_plan = config.platform == "tensorrt_plan"
        source = plans[(version / "model.plan").read_bytes()] if is_plan else version / "model.onnx"
        session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        shapes = {value.name: value.shape for value in (*session.get_inputs(), *session.get_outputs())}
        assert not is_plan or all(shapes.values())
        for port in () if is_plan else config.output:
            assert list(port.dims) == [d if isinstance(d, int) else -1 for d in shapes[port.name] or [1]]
        given = {
            port: tensors[name] if shapes[port] else tensors[name].reshape(())
            for port, name in step.input_map.items()
        }
        results = session.run(list(step.output_map), given)
        tensors |= {
            step.output_map[port]: np.atleast_1d(r) for port, r in zip(step.output_map, results, strict=True)
        }
    return {port.name: tensors[port.name].tolist() for port in configs["model"].output}

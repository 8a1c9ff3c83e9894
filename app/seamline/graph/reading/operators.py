"""Holding standard operators to their schemas. Operators that ONNX does not know pass as they are."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import cast

import onnx
from onnx.defs import OpSchema

from seamline.errors import InvalidModelError
from seamline.graph.maps import innermost
from seamline.graph.reading.outline import declared_values


@dataclass(frozen=True)
class Signature:
    inputs: range
    outputs: range
    required_inputs: tuple[tuple[int, str], ...]
    attributes: dict[str, int]
    required_attributes: frozenset[str]


@functools.lru_cache(maxsize=4096)
def schema(domain: str, op_type: str, version: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


@functools.lru_cache(maxsize=4096)
def signature(domain: str, op_type: str, version: int) -> Signature | None:
    found = schema(domain, op_type, version)
    # What an opset newer than the installed ONNX has changed cannot be known.
    if found is None or found.deprecated or (not domain and version > onnx.defs.onnx_opset_version()):
        return None
    single = OpSchema.FormalParameterOption.Single
    return Signature(
        range(found.min_input, found.max_input + 1),
        range(found.min_output, found.max_output + 1),
        tuple((index, given.name) for index, given in enumerate(found.inputs) if given.option == single),
        {name: int(cast(int, attribute.type)) for name, attribute in found.attributes.items()},
        frozenset(name for name, attribute in found.attributes.items() if attribute.required),
    )


def check_node(node: onnx.NodeProto, expected: Signature, version: int) -> None:
    if fault := fault_of(node, expected):
        raise InvalidModelError(
            f"The node '{node.name}' is not a valid {node.op_type} of opset {version}: {fault}. "
            "Export the model again, and don't change its opset without converting its nodes."
        )


def fault_of(node: onnx.NodeProto, expected: Signature) -> str | None:
    inputs = node.input
    if len(inputs) not in expected.inputs:
        return f"it has {len(inputs)} inputs, and takes {_span(expected.inputs)}"
    if len(node.output) not in expected.outputs:
        return f"it has {len(node.output)} outputs, and gives {_span(expected.outputs)}"
    for index, name in expected.required_inputs:
        if index < len(inputs) and not inputs[index]:
            return f"its input '{name}' is left out"
    given = set()
    for attribute in node.attribute:
        name = attribute.name
        given.add(name)
        if name not in expected.attributes:
            # ONNX reserves these for tools, and LayerNormalization takes any.
            if not name.startswith("__") and node.op_type != "LayerNormalization":
                return f"there is no attribute '{name}'"
        elif attribute.type != expected.attributes[name]:
            kind = onnx.AttributeProto.AttributeType.Name(expected.attributes[name])
            return f"its attribute '{name}' must be of type {kind}"
    if missing := expected.required_attributes - given:
        return f"it lacks the attribute '{min(missing)}'"
    if node.op_type == "Constant" and len(given & expected.attributes.keys()) != 1:
        return "it must have exactly one value"
    return None


def _span(counts: range) -> str:
    if counts.stop > 1000:
        return f"at least {counts.start}"
    return str(counts.start) if len(counts) == 1 else f"{counts.start} to {counts.stop - 1}"


def check_types(model: onnx.ModelProto) -> None:
    """Refuse what breaks a type constraint, such as adding a float to an integer.

    Shapes are left out: a wrong declared shape is common, and ONNX Runtime lets it pass.
    """
    typed = onnx.ModelProto()
    typed.CopyFrom(model)
    for value in declared_values(typed):
        _drop_shape(value.type)
    try:
        onnx.shape_inference.infer_shapes(typed, check_type=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        message = " ".join(str(error).split())[:600]
        if any(words in message for words in ("typestr:", "inconsistent type", "elem type differs")):
            raise InvalidModelError(
                f"The model's types do not fit together: {message}. Export the model again."
            ) from None


def _drop_shape(kind: onnx.TypeProto) -> None:
    kind = innermost(kind)
    if kind.HasField("tensor_type"):
        kind.tensor_type.ClearField("shape")

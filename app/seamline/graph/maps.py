"""Map types, which scikit-learn's classifiers return and onnx-ir does not have.

In memory a map is a tensor type without an element type, whose denotation holds the real one.
"""

from __future__ import annotations

import onnx

_MARK = "seamline.map:"


def innermost(kind: onnx.TypeProto) -> onnx.TypeProto:
    while (case := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, case).elem_type
    return kind


def disguise(value: onnx.ValueInfoProto) -> None:
    kind = innermost(value.type)
    if kind.HasField("map_type"):
        kind.denotation = _MARK + kind.SerializeToString(deterministic=True).hex()
        kind.tensor_type.elem_type = onnx.TensorProto.UNDEFINED
    elif not isinstance(kind.denotation, str) or kind.denotation.startswith(_MARK):
        kind.ClearField("denotation")


def restore(value: onnx.ValueInfoProto) -> None:
    kind = innermost(value.type)
    if kind.denotation.startswith(_MARK):
        kind.ParseFromString(bytes.fromhex(kind.denotation.removeprefix(_MARK)))

"""How what a caller relies on differs between two reports: inputs, outputs, ranges and targets."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Literal

from seamline.report import wording
from seamline.report.ranges import range_changes
from seamline.schema.base import Frozen
from seamline.schema.diff import InterfaceChange
from seamline.schema.options import InputOverride
from seamline.schema.report import Report
from seamline.schema.tensor import Tensor

Dim = int | str | None
Tensors = Mapping[str, Tensor]

# How shape inference names a size that does not follow from the inputs' shapes.
_INNER_SYMBOL = re.compile(r"\b_s\d+\b")
_TERM = re.compile(r"\w+|\S")
_AMPERE = 80
_AMPERE_AND_LATER = f"sm{_AMPERE} and later"


class _Overrides(Frozen):
    override_inputs: dict[str, InputOverride] = {}


def interface_changes(before: Report, after: Report) -> tuple[InterfaceChange, ...]:
    """Those that break a caller come first."""
    old, new = _inputs(before), _inputs(after)
    changes = (
        *_input_changes(old, new),
        *_output_changes(before, after, old, new),
        *range_changes(before, after, old, new),
        *_target_changes(before, after),
    )
    return tuple(sorted(changes, key=lambda change: not change.breaks))


def _inputs(report: Report) -> Tensors:
    """As the bundle takes them."""
    # Where the model leaves a rank open, the job's ranges or samples gave one.
    shapes = {tensor.name: tensor.shape for part in report.partitions for tensor in part.inputs}
    inputs = {
        tensor.name: tensor.model_copy(
            update={"shape": shapes.get(tensor.name)} if tensor.shape is None else {}
        )
        for tensor in report.model.inputs
    }
    for name, override in _Overrides.model_validate(report.options).override_inputs.items():
        if name in inputs:
            inputs[name] = inputs[name].model_copy(update=override.model_dump(exclude_none=True))
    return inputs


def _input_changes(old: Tensors, new: Tensors) -> Iterator[InterfaceChange]:
    # Two axes of one name must be equally long, so a name may not join axes that were free.
    joined: dict[str, set[Dim]] = {}
    for was, now in _input_dims(old, new):
        if isinstance(was, str) and isinstance(now, str):
            joined.setdefault(now, set()).add(was)

    def still_takes(was: Dim, now: Dim) -> bool:
        return was == now or not (isinstance(now, int) or len(joined.get(str(now), ())) > 1)

    for name in {**old, **new}:
        a, b = old.get(name), new.get(name)
        if a is None or b is None:
            yield _change("input", name, a, b, breaks=True)
        elif a != b:
            fits = a.dtype == b.dtype and _ranks_agree(a, b) and all(still_takes(*p) for p in _dims(a, b))
            yield _change("input", name, a, b, breaks=not fits)


def _output_changes(
    before: Report, after: Report, old_inputs: Tensors, new_inputs: Tensors
) -> Iterator[InterfaceChange]:
    # One file with the same inputs gives the same outputs, whatever each release could infer of them.
    infer = before.source_sha256 != after.source_sha256 or old_inputs != new_inputs
    old, new = _outputs(before, old_inputs, infer), _outputs(after, new_inputs, infer)
    followed = set(_input_dims(old_inputs, new_inputs))
    plain = {dim for pair in followed for dim in pair}
    renamed = {str(was): str(now) for was, now in followed}

    def still_gives(was: Dim, now: Dim) -> bool:
        if was is None or (was, now) in followed:
            return True
        if now is None:
            # A plan does not run the model, and so may know less of it.
            return after.kind == "plan"
        if isinstance(was, int) or was in plain:
            return isinstance(was, int) and was == now
        # A formula in renamed dimensions may list its terms in another order.
        terms = [renamed.get(term, term) for term in _TERM.findall(was)]
        return was == now or (
            terms != _TERM.findall(was) and sorted(terms) == sorted(_TERM.findall(str(now)))
        )

    for name in {**old, **new}:
        a, b = old.get(name), new.get(name)
        if a is None or b is None:
            yield _change("output", name, a, b, breaks=b is None)
            continue
        is_retyped = a.dtype != b.dtype and "unknown" not in (a.dtype, b.dtype)
        fits = not is_retyped and _ranks_agree(a, b) and all(still_gives(*p) for p in _dims(a, b))
        if a != b or not fits:
            yield _change("output", name, a, b, breaks=not fits)


def _outputs(report: Report, inputs: Tensors, infer: bool) -> Tensors:
    """As inferred, and else as declared. A size that does not follow from the inputs is None."""
    symbols = {dim for tensor in inputs.values() for dim in tensor.shape or ()}
    inferred = {tensor.name: tensor for part in report.partitions for tensor in part.outputs} if infer else {}
    is_overridden = [tensor.shape for tensor in inputs.values()] != [t.shape for t in report.model.inputs]
    outputs = {}
    for tensor in report.model.outputs:
        found = inferred.get(tensor.name, tensor)
        shape = tensor.shape and tuple(
            d if isinstance(d, int) or d in symbols else None for d in tensor.shape
        )
        if found is not tensor and found.shape is not None:
            known = tuple(None if _INNER_SYMBOL.search(str(dim)) else dim for dim in found.shape)
            if is_overridden or shape is None or len(shape) != len(known):
                shape = known
            shape = tuple(a if b is None else b for a, b in zip(shape, known, strict=True))
        dtype = found.dtype if tensor.dtype == "unknown" else tensor.dtype
        outputs[tensor.name] = Tensor(name=tensor.name, dtype=dtype, shape=shape)
    return outputs


def _input_dims(old: Tensors, new: Tensors) -> Iterator[tuple[Dim, Dim]]:
    """Each axis before and after. An axis without a name gets the one that options know it by."""
    for name in old.keys() & new.keys():
        for axis, pair in enumerate(_dims(old[name], new[name])):
            was, now = (f"{name}[{axis}]" if dim is None else dim for dim in pair)
            yield was, now


def _ranks_agree(a: Tensor, b: Tensor) -> bool:
    return a.shape is None or b.shape is None or len(a.shape) == len(b.shape)


def _dims(a: Tensor, b: Tensor) -> list[tuple[Dim, Dim]]:
    return list(zip(a.shape or (), b.shape or (), strict=False)) if _ranks_agree(a, b) else []


def _change(
    kind: Literal["input", "output"], name: str, a: Tensor | None, b: Tensor | None, *, breaks: bool
) -> InterfaceChange:
    before, after = (tensor and f"{tensor.dtype} {wording.shape(tensor.shape)}" for tensor in (a, b))
    return InterfaceChange(kind=kind, name=name, before=before, after=after, breaks=breaks)


def _target_changes(before: Report, after: Report) -> Iterator[InterfaceChange]:
    old, new = _targets(before), _targets(after)
    # A plan for "the GPU that builds them" may not know that GPU.
    if not new and after.kind == "plan":
        return
    for target in {**old, **new}:
        was, now = (target if _serves(side, target) else None for side in (old, new))
        if was != now:
            yield InterfaceChange(kind="target", name=target, before=was, after=now, breaks=now is None)


def _targets(report: Report) -> dict[str, None]:
    return dict.fromkeys(
        target
        for toolchain in report.toolchains
        for target in ((_AMPERE_AND_LATER,) if toolchain.hardware_compatible else toolchain.capabilities)
    )


def _serves(targets: Mapping[str, None], target: str) -> bool:
    number = target.removeprefix("sm")
    return target in targets or (
        _AMPERE_AND_LATER in targets and number.isdecimal() and int(number) >= _AMPERE
    )

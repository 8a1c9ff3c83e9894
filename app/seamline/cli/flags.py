"""The flags that `optimize` and `plan` share. Typer reads these annotations, so they are not postponed."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from seamline.errors import InvalidOptionsError

Many = list[str] | None


def _refuse_empty(param: typer.CallbackParam, value: Any) -> Any:
    """An unset shell variable must not clear what the options file says."""
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(entry, str) and not entry.replace(",", "").strip():
            raise InvalidOptionsError(f"{' or '.join(param.opts)} is empty. Give a value, or leave it out.")
    return value


def _flag(panel: str, names: str, metavar: str, text: str) -> Any:
    return typer.Option(
        *names.split(),
        metavar=metavar,
        help=text,
        rich_help_panel=panel,
        show_default=False,
        callback=_refuse_empty,
    )


_shapes = functools.partial(_flag, "Shapes")
_build = functools.partial(_flag, "Build")
_gate = functools.partial(_flag, "Gates: exit with status 1 unless they hold")


@dataclass(frozen=True)
class Flags:
    """A field that is named like an option or a gate sets it. None means that the flag was not given."""

    options: Annotated[
        Path | None,
        _flag(
            "Options", "--options", "FILE", "JSON, YAML or TOML. Default: NAME.seamline.* beside the model."
        ),
    ] = None
    settings: Annotated[
        Many, _flag("Options", "--set", "KEY=VALUE", "Any other option, like repair_budget.builds=50.")
    ] = None

    dim: Annotated[Many, _shapes("--dim", "NAME=RANGE", "A dimension: n=8, n=1:4:8, total=past+new.")] = None
    shape: Annotated[Many, _shapes("--shape", "NAME=RANGE", "A tensor: x=1x64, x=1x64:4x64:8x64.")] = None
    value: Annotated[Many, _shapes("--value", "NAME=RANGE", "The contents of a shape tensor.")] = None
    min_shapes: Annotated[Many, _shapes("--minShapes", "SPEC", "As in trtexec: x:1x64,y:1x3.")] = None
    opt_shapes: Annotated[Many, _shapes("--optShapes --shapes", "SPEC", "Alone: fixed shapes.")] = None
    max_shapes: Annotated[Many, _shapes("--maxShapes", "SPEC", "As in trtexec.")] = None

    backend: Annotated[Many, _build("--backend", "NAME", "tensorrt-rtx, tensorrt, or another.")] = None
    targets: Annotated[Many, _build("--target", "SM", "A compute capability, like sm89.")] = None
    precision: Annotated[
        str | None, _build("--precision", "TYPE", "fp32 (default), fp16, bf16, int8, fp8, int4, auto.")
    ] = None
    fp16: Annotated[bool, _build("--fp16", "", "The same as --precision fp16.")] = False
    bf16: Annotated[bool, _build("--bf16", "", "The same as --precision bf16.")] = False
    int8: Annotated[bool, _build("--int8", "", "Quantise to INT8. Needs samples.")] = False
    fp8: Annotated[bool, _build("--fp8", "", "Quantise to FP8. Needs samples.")] = False
    int4: Annotated[bool, _build("--int4", "", "Quantise the weights to INT4.")] = False
    candidate: Annotated[
        Many, _build("--candidate", "KEY=VALUE,...", "Options to try beside others; the best result is kept.")
    ] = None
    dequantize: Annotated[bool | None, _build("--dequantize", "", "Compute a quantised model in floats.")] = (
        None
    )
    tf32: Annotated[bool | None, _build("--tf32/--noTF32", "", "Let FP32 products use TF32.")] = None
    exclude_ops: Annotated[Many, _build("--exclude-op", "OP", "Leave an operator to ONNX Runtime.")] = None
    exclude_nodes: Annotated[Many, _build("--exclude-node", "NAME", "Likewise a node; * and ? match.")] = None
    min_partition_size: Annotated[
        int | None, _build("--min-partition-size", "N", "The fewest nodes in an accelerated partition.")
    ] = None
    require_full: Annotated[bool | None, _build("--require-full", "", "Fail on any fallback.")] = None
    rewrite: Annotated[bool | None, _build("--rewrite/--no-rewrite", "", "Fold and rewrite nodes.")] = None
    cache: Annotated[bool | None, _build("--cache/--no-cache", "", "Reuse earlier jobs' work.")] = None
    exports: Annotated[Many, _build("--export", "FORMAT", "Also write lean, epcontext or triton.")] = None

    min_flop_share: Annotated[
        float | None, _gate("--min-flop-share", "0..1", "The least share of the work in engines.")
    ] = None
    min_precision_share: Annotated[
        float | None, _gate("--min-precision-share", "0..1", "The least share of the work in --precision.")
    ] = None
    max_engines: Annotated[int | None, _gate("--max-engines", "N", "The most engines.")] = None
    no_fallback_ops: Annotated[Many, _gate("--no-fallback-op", "OP", "It must not fall back.")] = None
    max_error: Annotated[float | None, _gate("--max-error", "X", "The largest absolute error.")] = None
    max_artifact_bytes: Annotated[int | None, _gate("--max-artifact-bytes", "N", "Of a bundle.")] = None
    verification_passed: Annotated[
        bool | None, _gate("--verification-passed", "", "Inconclusive is not enough.")
    ] = None
    min_verification_level: Annotated[
        str | None, _gate("--min-verification-level", "LEVEL", "graph, network or engine.")
    ] = None
    engines_executed: Annotated[bool | None, _gate("--engines-executed", "", "Needs a GPU.")] = None
    max_latency_ms: Annotated[float | None, _gate("--max-latency-ms", "MS", "At p50. Needs a GPU.")] = None
    min_speedup: Annotated[float | None, _gate("--min-speedup", "X", "Over ONNX Runtime. Needs a GPU.")] = (
        None
    )
    no_regression_against: Annotated[
        str | None,
        _gate(
            "--no-regression-against",
            "BASELINE",
            "NAME@ALIAS or a job's id; without a server, a report.json.",
        ),
    ] = None


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of `Flags` as a parameter, and hand them to `command` as its `flags`."""
    own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "flags"]
    parameters = [*own, *inspect.signature(Flags).parameters.values()]

    def run(**arguments: Any) -> None:
        flags = Flags(**{field.name: arguments.pop(field.name) for field in fields(Flags)})
        command(flags=flags, **arguments)

    run.__doc__ = command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run

"""Reports written out as data, for the code that only reads them."""

from collections import Counter

from seamline.schema.description import ModelDescription
from seamline.schema.device import Device, Latency, Measurement
from seamline.schema.manifest import REMAINDER, Partition, Toolchain
from seamline.schema.report import Fallback, Report, Summary, Verification
from seamline.schema.tensor import PartitionInput, Profile, Tensor

ENGINE = "tensorrt-rtx"
CUT_IN_THE_MIDDLE = (
    (ENGINE, 600, {"conv": "Conv", "relu": "Relu"}),
    (REMAINDER, 40, {"pick": "NonZero"}),
    (ENGINE, 360, {"head": "MatMul"}),
)


def tensor(name):
    return Tensor(name=name, dtype="float32", shape=("batch", 4))


def reading(name):
    profile = Profile(min=(1, 4), opt=(2, 4), max=(8, 4), source="derived")
    return PartitionInput(**tensor(name).model_dump(), profile=profile)


def chain(stages=CUT_IN_THE_MIDDLE, **fields):
    """Partitions that run one after another, each given as (executor, FLOPs, operators by node)."""
    partitions = [
        Partition(
            id=f"p{index}",
            executor=executor,
            nodes=tuple(nodes),
            inputs=(reading(f"t{index}"),),
            outputs=(tensor(f"t{index + 1}"),),
            onnx=None,
            engine=None,
            flops=flops,
            operators=Counter(nodes.values()),
        )
        for index, (executor, flops, nodes) in enumerate(stages)
    ]
    fallbacks = [
        Fallback(node=node, op_type=op, reason="unsupported", detail="Refused.", flops=flops // len(nodes))
        for executor, flops, nodes in stages
        for node, op in nodes.items()
        if executor == REMAINDER
    ]
    operators = Counter(op for _, _, nodes in stages for op in nodes.values())
    engines = [part.flops for part in partitions if part.executor != REMAINDER]
    total = sum(part.flops for part in partitions)
    report = Report(
        kind="compile",
        provisional=False,
        summary=Summary(
            nodes=operators.total(),
            engines=len(engines),
            flop_share=sum(engines) / (total or 1),
            flops=total,
            verdict="The verdict.",
            advice=("The advice.",),
        ),
        model_name="net.onnx",
        source_sha256="0" * 64,
        model=ModelDescription(
            inputs=(tensor("t0"),),
            outputs=(tensor(f"t{len(stages)}"),),
            opsets={"ai.onnx": 18},
            ir_version=9,
            nodes=operators.total(),
            operators=operators,
            weight_bytes=0,
            has_data_dependent_shapes=False,
        ),
        options={},
        versions={"seamline": "1"},
        toolchains=(Toolchain(backend=ENGINE, loads_on="Anywhere."),),
        partitions=partitions,
        fallbacks=fallbacks,
        verification=Verification(outcome="passed", max_abs_error=1e-4),
        artifact_bytes={"bundle.zip": 1000, "bundle-sm89.zip": 2000, "partitioned.onnx": 9000},
        timings={"build": 1.5},
    )
    return report.model_copy(update=fields)


def measured(p50_ms, device="GPU A"):
    ours, theirs = (Latency(p50_ms=ms, p99_ms=ms, runs_per_second=1000 / ms) for ms in (p50_ms, 12.0))
    return Measurement(
        device=Device(name=device, capability="sm89", memory_bytes=1, driver="13.0"),
        latency=ours,
        baseline=theirs,
        baseline_provider="CUDAExecutionProvider",
        speedup=12.0 / p50_ms,
    )

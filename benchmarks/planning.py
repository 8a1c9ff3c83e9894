"""How planning scales, and the search beside torch.fx's partitioner (which needs `pip install torch`).

python -m benchmarks.planning [--nodes 10000 100000] [--backend op-list]
"""

import argparse
import operator
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import seamline
from seamline.collector import collector_paused
from seamline.partition.boundaries import Link, minimise_boundaries
from seamline.partition.search import Problem, search

TAKEN = ["Add", "Mul", "Relu", "MatMul"]
REFUSED_SHARE = 0.02
WINDOW = 8


def random_graph(count, seed):
    """Operators and producers. Each node reads recent ones; -1 is the input. Sin is refused."""
    draw = random.Random(seed)
    nodes = []
    for number in range(count):
        op = "Sin" if draw.random() < REFUSED_SHARE else draw.choice(TAKEN)
        arity = 2 if op in ("Add", "Mul") else 1
        nodes.append((op, [max(-1, number - draw.randint(1, WINDOW)) for _ in range(arity)]))
    read = {producer for _, producers in nodes for producer in producers}
    return nodes, [number for number in range(count) if number not in read]


def write_model(nodes, ends, path):
    steps = [
        onnx.helper.make_node(
            op,
            [f"t{producer}" for producer in producers] + ["w"] * (op == "MatMul"),
            [f"t{number}"],
            f"n{number}",
        )
        for number, (op, producers) in enumerate(nodes)
    ]
    # One sum over the loose ends of each stretch keeps every node alive, with few outputs.
    groups = [ends[start : start + 50] for start in range(0, len(ends), 50)]
    steps += [onnx.helper.make_node("Sum", [f"t{end}" for end in own], [f"y{own[0]}"]) for own in groups]
    tensors = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", 64])
        for name in ("t-1", *(f"y{own[0]}" for own in groups))
    ]
    weight = onnx.numpy_helper.from_array(np.eye(64, dtype=np.float32), "w")
    graph = onnx.helper.make_graph(steps, "random", tensors[:1], tensors[1:], [weight])
    onnx.save(
        onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)]), path
    )


def time_search(nodes):
    """Seconds, with the minimising of boundaries, and the count of accelerated partitions."""
    problem = Problem(
        [int(op != "Sin") for op, _ in nodes], [set(producers) - {-1} for _, producers in nodes]
    )
    consumers = [[] for _ in nodes]
    for number, producers in enumerate(problem.producers):
        for producer in producers:
            consumers[producer].append(number)
    links = [Link(number, own, 256) for number, own in enumerate(consumers)]
    start = time.perf_counter()
    with collector_paused():  # As in a job.
        stages = search(problem)
        minimise_boundaries(problem, stages, links)
    return time.perf_counter() - start, sum(stages.kinds)


def time_fx(nodes, ends):
    import torch
    from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
    from torch.fx.passes.operator_support import create_op_support

    functions = {
        "Add": operator.add,
        "Mul": operator.mul,
        "Relu": torch.relu,
        "MatMul": torch.t,
        "Sin": torch.sin,
    }
    graph = torch.fx.Graph()
    made = {-1: graph.placeholder("x")}
    for number, (op, producers) in enumerate(nodes):
        made[number] = graph.call_function(functions[op], tuple(made[producer] for producer in producers))
    graph.output([made[end] for end in ends])
    module = torch.fx.GraphModule(torch.nn.Module(), graph)
    support = create_op_support(lambda _, node: node.op == "call_function" and node.target is not torch.sin)
    start = time.perf_counter()
    partitions = CapabilityBasedPartitioner(
        module, support, allows_single_node_partition=True
    ).propose_partitions()
    return time.perf_counter() - start, len(partitions)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--backend", default="op-list")
    parser.add_argument("--fx-graphs", type=int, default=3)
    arguments = parser.parse_args()
    options = {
        "backend": arguments.backend,
        "dims": {"N": [1, 1024, 4096]},
        "exclude_ops": ["Sin"],
        "cache": False,
    }
    if arguments.backend == "op-list":
        options["backend_options"] = {"ops": [*TAKEN, "Sum"]}
    first = None
    for count in arguments.nodes:
        nodes, ends = random_graph(count, 0)
        with tempfile.TemporaryDirectory() as folder:
            write_model(nodes, ends, model := Path(folder, "model.onnx"))
            start = time.perf_counter()
            report = seamline.plan(model, Path(folder, "out"), options)
            seconds = time.perf_counter() - start
        first = first or seconds
        print(
            f"{count:,} nodes: the job {seconds:.1f} s ({seconds / first:.1f} times the first), "
            f"one search {time_search(nodes)[0]:.2f} s, "
            f"{len(report.partitions):,} partitions. {report.timings}"
        )
    for seed in range(arguments.fx_graphs):
        nodes, ends = random_graph(3000, seed)
        (ours, count), (theirs, their_count) = time_search(nodes), time_fx(nodes, ends)
        print(
            f"3,000 nodes: {count} partitions in {ours * 1000:.0f} ms; "
            f"torch.fx {their_count} in {theirs:.1f} s, "
            f"{theirs / ours:.0f} times as long"
        )


if __name__ == "__main__":
    main()

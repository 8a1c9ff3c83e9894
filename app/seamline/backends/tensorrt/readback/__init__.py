"""TensorRT's parsed network, written as ONNX again, so that what TensorRT understood can run on a CPU.

A layer's meaning comes from TensorRT's documentation (`NvInfer.h`), never from the node that it was made for.
"""

from __future__ import annotations

from pathlib import Path

from seamline.atomic import atomic_write
from seamline.backends.tensorrt.network import Network
from seamline.backends.tensorrt.readback.graph import Graph
from seamline.backends.tensorrt.readback.layers import Layers
from seamline.backends.tensorrt.readback.reader import Reader


def read_back(network: Network, destination: Path) -> tuple[str, ...]:
    """Write the network to `destination`, and return ().

    Weights that the parser has mapped from a file beside it stay there. Others go to `<destination>.data`.
    Or write nothing, and describe each layer that cannot be read. Call it in a child process.
    A node is named `<the layer's metadata> <the layer's type> <the layer's name> #<number>`.
    """
    layers = Layers(network)
    graph = Graph(taken=[tensor.name for tensor in (*layers.inputs, *layers.outputs)])
    reader = Reader(layers, graph)
    main = reader.read()
    # Asking for a setting that a layer lacks logs an error, which is no fault of the build to come.
    network.library.take_log()
    if reader.unread:
        return tuple(reader.unread)
    weights = destination.with_name(f"{destination.name}.data")
    with atomic_write(destination) as file, atomic_write(weights) as data:
        file.write(graph.model(main, data, weights).SerializeToString())
    return ()

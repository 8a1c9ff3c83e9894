import numpy as np
import onnx_ir as ir

from seamline.pipeline.precision.probes import probes
from tests.graph.forms import parse


def test_probes_keep_shapes_and_types_and_leave_alone_what_sets_a_size():
    text = """g (float[n,3] x, float rate, float gain, int32[n] ids, bool flag)
        => (float[?] steps, float[n,3] y) <float zero = {0}, float one = {1}> {
        steps = Range(zero, rate, one)  e = Gather(table, ids)  a = Mul(x, gain)  y = Where(flag, a, e) }"""
    graph = ir.from_proto(parse(text, table=np.ones((50, 3), np.float32))).graph
    feeds = {"x": np.ones((200, 3), np.float32), "ids": np.full(200, 7, np.int32), "flag": np.array(True)}
    feeds |= {"rate": np.array(2, np.float32), "gain": np.array(1, np.float32)}
    found = [case.feeds for case in probes(graph, feeds, feeds, seed=0)]
    for name, array in feeds.items():
        assert {(each[name].shape, each[name].dtype) for each in found} == {(array.shape, array.dtype)}
    assert {float(each["rate"]) for each in found} == {2}
    assert max(each["x"].max() for each in found) == max(each["gain"] for each in found) == 255
    assert set(np.concatenate([each["ids"] for each in found])) == set(range(50))

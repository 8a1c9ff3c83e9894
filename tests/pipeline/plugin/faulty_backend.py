"""A backend whose compiler fails in the ways that its options say."""

import os
import signal
import time

import onnx

from seamline.backends.protocol import Backend
from seamline.errors import BuildError
from seamline.graph.rewrite import Rule
from seamline.schema.base import Strict


class FaultyOptions(Strict):
    together: tuple[str, ...] = ()
    most_nodes: int = 1000
    how: str = "error"
    apart: tuple[str, ...] = ()
    refuses_empty: bool = False


def _spell_out_sub(node, draft):
    draft.replace(node, draft.op("Add", node.inputs[0], draft.op("Neg", node.inputs[1])))


class Faulty(Backend):
    name = "faulty"
    options_model = FaultyOptions
    makes_engines = True

    def rewrites(self):
        return [Rule("spell_out_sub", "A difference became a sum.", ("failed",), ("Sub",), _spell_out_sub)]

    def join(self, producer, consumer):
        return (producer.op_type, consumer.op_type) != self.options.apart

    def compile(self, request):
        ops = [node.op_type for node in onnx.load(request.onnx, load_external_data=False).graph.node]
        options = self.options
        empty = any(0 in profile.min for profile in request.profiles[0].values())
        if (options.together and set(options.together) <= set(ops)) or len(ops) > options.most_nodes:
            if options.how == "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            if options.how == "hang":
                time.sleep(600)
            raise (MemoryError if options.how == "memory" else BuildError)("The compiler gave up.")
        if options.refuses_empty and empty:
            raise BuildError("An input may be empty.")
        request.engine.write_text(" ".join(ops))
